"""A user's script under dynamic allocation, on three executors at most. It writes what it saw to FOLDER/seen.json.

Usage: elastic_job.py FOLDER WORKERS none
"""

import json
import os
import sys
import time
from pathlib import Path

import psutil
import slot_holder
import tripwire
from pyspark import TaskContext, cloudpickle
from pyspark.sql import SparkSession

from sparkdl_criteria.spark import fit
from sparkdl_criteria.spark.transport import addresses, rendezvous

cloudpickle.register_pickle_by_value(tripwire)
cloudpickle.register_pickle_by_value(slot_holder)
folder, workers = Path(sys.argv[1]), int(sys.argv[2])


def executor():
    return next(process for process in psutil.Process().parents() if process.name() == "java")


def lose_executor():
    executor().kill()
    time.sleep(600)


class Witness(tripwire.Squares):
    def backward(self, input, target):
        (folder / f"executor-{executor().pid}").touch()
        return super().backward(input, target)


def train(name, action=None, rank=0, **settings):
    criterion, settings = Witness(action, folder / name, rank), tripwire.SETTINGS | settings
    run = fit(tripwire.rows(spark), tripwire.new_model(), criterion, num_workers=workers, virtual_workers=4, **settings)
    executors = len(list(folder.glob("executor-*")))
    seen[name] = [tripwire.result(run), [record["workers"] for record in run.history], run.resumed_steps, executors]


def wait_for_a_copy():
    """Spark copies a task that takes long, and logs it."""
    assert tripwire.eventually(lambda: "as speculatable" in (folder / "driver.log").read_text(), 120)
    time.sleep(8)
    assert TaskContext.get().attemptNumber() == 0


spark, seen = SparkSession.builder.getOrCreate(), {}
if os.environ.get("UNREACHABLE"):
    addresses.of_caller = lambda _: addresses.Hosts("127.0.0.1", "127.0.0.2")
    gate = folder / "gate"
    with slot_holder.holding(spark, gate):
        train("grown", lambda: (gate.touch(), time.sleep(10)), min_workers=2, checkpoint_dir=folder / "grown.run")
    train("lost", lose_executor, 1, min_workers=2, checkpoint_dir=folder / "lost.run")
elif spark.conf.get("spark.speculation", None):
    train("copied", wait_for_a_copy)
else:
    train("from none")
    gate, spare = folder / "gate", folder / "spare"
    rendezvous._GRACE_SECONDS = 5
    rendezvous.Rendezvous.offer = slot_holder.noting_spares(rendezvous.Rendezvous.offer, spare)
    with slot_holder.holding(spark, gate):
        train("grown", lambda: (gate.touch(), tripwire.eventually(spare.exists)), min_workers=2)
    train("lost", lose_executor, min_workers=2)
(folder / "seen.json").write_text(json.dumps(seen))
