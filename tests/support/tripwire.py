"""A small run in which a chosen worker does something drastic in the middle of the second epoch, and only once.

`cluster_job.py` sends this module along with its tasks, as if it were part of the script.
"""

import contextlib
import os
import re
import time
from pathlib import Path

import numpy as np
import psutil
from pyspark import TaskContext

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import fit

STEPS_PER_EPOCH, TRIPPING_STEP = 4, 7
SETTINGS = {"optimizer": sdc.Adam(0.05), "batch_size": 50, "epochs": 3, "checkpoint_seconds": 0}


class Squares(sdc.Criterion):
    size_average = True

    def __init__(self, action=None, mark=None, rank=0):
        self._action, self._mark, self._rank, self._steps = action, mark, rank, 0

    def forward(self, input, target):
        return float(((input - target) ** 2).sum() / len(input))

    def backward(self, input, target):
        self._steps += 1
        if self._action and self._steps == TRIPPING_STEP and TaskContext.get().partitionId() == self._rank:
            with contextlib.suppress(FileExistsError):
                with open(self._mark, "x") as mark:
                    mark.write(str(os.getpid()))
                self._action()
        return 2 * (input - target) / len(input)


def new_model():
    return sdc.Sequential().add(sdc.LookupTable(20, 4)).add(sdc.Dropout(0.2)).add(sdc.Linear(4, 2)).reset(seed=0)


def rows(spark):
    return spark.range(0, 200, 1, 2).selectExpr("id % 20 + 1 features", "array(float(id % 2), float(id / 200)) label")


def train(spark, folder=None, action=None, rank=0, **settings):
    criterion = Squares(action, f"{folder}.tripped", rank)
    return fit(rows(spark), new_model(), criterion, checkpoint_dir=folder, **SETTINGS | settings)


def result(run):
    """All of a run that must not depend on faults."""
    history = [[record[key] for key in ("step", "loss", "rows", "targets")] for record in run.history]
    return [np.concatenate([weight.ravel() for weight in run.model.get_weights()]).tolist(), history]


def tripped(folder):
    """The id of the process that ran the action."""
    return int(Path(f"{folder}.tripped").read_text())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (answer := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return answer


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def remains(processes):
    """ZeroMQ's threads, which live as long as any socket does, and nameless files that are open or mapped."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            if process.name() != "java":
                home = Path(f"/proc/{process.pid}")
                found += [name for task in home.glob("task/*/comm") if "ZMQ" in (name := task.read_text())]
                files = [*map(os.path.realpath, home.glob("fd/*")), *(home / "maps").read_text().splitlines()]
                found += [file for file in files if re.search(r"/(blockmgr|spark)-.* \(deleted\)$", file)]
    return found
