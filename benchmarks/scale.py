"""Time and peak memory of `evaluate` and `fit` with ten times the rows, on two executor processes.

Usage: python benchmarks/scale.py

Memory is the anonymous part of the resident set, so without mapped files, sampled 20 times a second. Each case has a
new cluster, and runs the smaller size once unmeasured. The kernels are compiled beforehand, by other workers, since the
compiler's memory would hide any growth.

A second table, which `scale.py files` prints alone, has the memory that storing a table of 400 MB takes for a while:
the kernel's peak of the resident set, less the larger of its sizes before and after. It needs Linux.
"""

import collections
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import race
import safetensors.numpy
from pyspark.sql import DataFrame, SparkSession

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import evaluate, fit
from sparkdl_criteria.training.checkpoints import Checkpointing, Checkpoints, Position
from sparkdl_criteria.training.group import ProcessGroup

MASKED = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion())
ROLES = ("Python worker", "Python driver", "executor JVM", "driver JVM")
MEGABYTE = "array_repeat(id / 1000d, 131072) x"
SENTENCE = "transform(sequence(0, id % 19), k -> int(pmod(hash(id, k), 5000)) + 1) x", "array_repeat(1, size(x)) y"


def tagger(df: DataFrame) -> object:
    model = sdc.Sequential().add(sdc.LookupTable(5000, 16)).add(sdc.Linear(16, 17))
    return fit(df, model, MASKED, "x", "y", batch_size=512, epochs=1, num_workers=2, progress=False)


def regression(df: DataFrame) -> object:
    settings = {"batch_size": 8, "epochs": 1, "num_workers": 2, "progress": False}
    return fit(df, sdc.Linear(131072, 1), sdc.AbsCriterion(), "x", "y", **settings)


CASES: dict[str, tuple[int, tuple[str, ...], Callable[[DataFrame], object]]] = {
    "`evaluate`, sequences": (
        1_000_000,
        ("array_repeat(array_repeat(float(id % 7), 17), int(id % 19) + 1) x", "array_repeat(1, size(x)) y"),
        lambda df: evaluate(df, MASKED, "x", "y"),
    ),
    "`evaluate`, rows of 1 MB": (
        1000,
        (MEGABYTE, "1 y"),
        lambda df: evaluate(df, sdc.CrossEntropyCriterion(), "x", "y"),
    ),
    "`fit`, sequences": (500_000, SENTENCE, tagger),
    "`fit`, rows of 1 MB": (500, (MEGABYTE, "array(1d) y"), regression),
}


def role(process: psutil.Process) -> str | None:
    command = " ".join(process.cmdline())
    marks = {"pyspark.daemon": 0, "scale.py": 1, "CoarseGrainedExecutorBackend": 2, "SparkSubmit": 3}
    return next((ROLES[k] for mark, k in marks.items() if mark in command), None)


def measured(call: Callable[[], object]) -> tuple[float, dict[str | None, int]]:
    peaks: dict[str | None, int] = collections.defaultdict(int)
    roles, finished = {}, threading.Event()

    def sample() -> None:
        while not finished.wait(0.05):
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    name, memory = roles.get(process) or roles.setdefault(process, role(process)), process.memory_info()
                    peaks[name] = max(peaks[name], memory.rss - memory.shared)

    (sampler := threading.Thread(target=sample)).start()
    started = time.perf_counter()
    try:
        call()
    finally:
        finished.set()
        sampler.join()
    return time.perf_counter() - started, peaks


def session(master: str) -> SparkSession:
    os.environ["PYSPARK_PYTHON"] = sys.executable
    settings = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false", "spark.log.level": "ERROR"}
    return SparkSession.builder.master(master).config(map=settings).getOrCreate()


def run(name: str) -> None:
    spark, (rows, columns, call) = session("local-cluster[2,1,1024]"), CASES[name]
    frames = [spark.range(0, size, 1, 2).selectExpr(*columns) for size in (rows, rows, 10 * rows)]
    _, (short, few), (long, many) = (measured(lambda df=df: call(df)) for df in frames)
    memory = [f"{few[process] / 1e6:.0f} MB, {many[process] / few[process] - 1:+.0%}" for process in ROLES]
    print(f"| {name} | {rows:,} | {short:.1f} s, {long / short:.1f}× | {' | '.join(memory)} |", flush=True)
    spark.stop()


def passing_memory(call: Callable[[], object]) -> str:
    def megabytes(entry: str) -> float:
        return int(re.findall(rf"{entry}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, _result = megabytes("VmRSS"), call()
    lasting = max(before, megabytes("VmRSS"))
    return f"{megabytes('VmHWM') - lasting:,.0f} MB"


def files(folder: Path) -> None:
    model, optimizer = sdc.LookupTable(1_000_000, 100), sdc.Adam()
    model.forward(ids := np.arange(1, 1_000_001, 5))
    model.backward(ids, np.ones((len(ids), 100), np.float32))
    optimizer.step(model)
    settings = Checkpointing(str(folder), 0, {})
    checkpoints = Checkpoints(settings, (model, sdc.MSECriterion()), optimizer, 1, ProcessGroup())
    weights, state = {"weight": model.weight}, optimizer._states[model._weight]
    everything = weights | {"first": state.first, "second": state.second}
    ours, theirs = folder / "ours", folder / "theirs"
    cases = {
        "`save`": (lambda: model.save(ours), lambda: safetensors.numpy.save_file(weights, theirs)),
        "`load`": (lambda: sdc.load(ours), lambda: safetensors.numpy.load_file(theirs)),
        "Write a checkpoint with Adam's state": (
            lambda: checkpoints.save_if_due(Position(1), 1),
            lambda: safetensors.numpy.save_file(everything, theirs),
        ),
        "Restore it": (checkpoints.restore, lambda: safetensors.numpy.load_file(theirs)),
    }
    print("\n| Case | Extra memory | With safetensors alone |\n|---|---|---|")
    for name, calls in cases.items():
        print(f"| {name} | {' | '.join(map(passing_memory, calls))} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["files"]:
        with tempfile.TemporaryDirectory() as temporary:
            files(Path(temporary))
    elif sys.argv[1:]:
        run(sys.argv[1])
    else:
        print(race.machine(), end="\n\n")
        print(f"| Case | Rows | Time | {' | '.join(ROLES)} |\n{'|---' * 7}|", flush=True)
        with session("local[2]") as spark:
            for _, columns, call in CASES.values():
                call(spark.range(40).selectExpr(*columns))
        for case in (*CASES, "files"):
            subprocess.run([sys.executable, __file__, case], check=True)
