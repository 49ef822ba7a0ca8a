"""The `doctor` command: versions, cores, vector instructions and kernel cache of the driver and each executor."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pyspark.sql import SparkSession

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.data import spark_errors
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.cluster.sessions import default_splits

Facts = dict[str, Any]
# The search for executors ends after this many rounds, or after this many in a row that find no new one.
_MAX_ROUNDS, _QUIET_ROUNDS = 10, 2


def _probe() -> tuple[Callable[[], Facts], Callable[..., Any]]:
    """The check, and a Spark task that runs it.

    Both are nested and import what they use, so they are pickled by value and run where this package is missing.
    """

    def facts() -> dict[str, Any]:
        import importlib
        import math
        import os
        import platform
        import sys

        found: dict[str, Any] = {"host": platform.node(), "python": platform.python_version(), "at": sys.executable}
        found["cores"] = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        found["versions"], found["faults"] = {}, []
        for name in "sparkdl_criteria pyspark numba numpy pyarrow pandas zmq safetensors threadpoolctl tqdm".split():  # noqa: SIM905
            try:
                found["versions"][name] = importlib.import_module(name).__version__
            except Exception as error:
                found["faults"].append(f"cannot import {name} ({error}); install it for {sys.executable}")
        if found["faults"]:
            return found
        import sparkdl_criteria as sdc
        from sparkdl_criteria.backend import cache, jit

        toolchain, vectors = jit.toolchain(), ("sse4.2", "avx", "avx2", "fma", "avx512f", "neon", "sve")
        found["processor"] = toolchain.processor
        found["vectors"], found["cache"] = (
            [name for name in vectors if name in toolchain.features],
            cache.state(),
        )
        if not math.isclose(loss := sdc.CrossEntropyCriterion().forward([[0.0, 0.0]], [1]), math.log(2)):
            found["faults"].append(f"a kernel gives {loss} for ln 2; delete the kernel cache, and report this")
        return found

    def task(batches: Iterable[Any]) -> Iterator[Any]:
        import json
        import os
        import time

        import pyarrow
        from pyspark import TaskContext

        for _ in batches:
            time.sleep(0.5)  # So that the other tasks go to other slots.
        # Each executor has local folders of its own.
        executor = {"id": os.environ.get("SPARK_LOCAL_DIRS"), "threads": TaskContext.get().cpus()}  # type: ignore[union-attr]
        yield pyarrow.RecordBatch.from_pydict({"facts": [json.dumps(facts() | executor)]})

    return facts, task


def show_driver() -> Facts:
    """Print the driver's facts. This comes before Spark is started, since starting it may be what fails."""
    _show("Driver", facts := _probe()[0]())
    return facts


def show_executors(spark: SparkSession, driver: Facts) -> list[str]:
    """Print each executor's facts, and return all faults.

    Spark cannot send a task to a given executor, so rounds of tasks are run until no new executor answers.
    """
    print(f"\nSpark {spark.version} on {spark.conf.get('spark.master', None) or 'a Connect server'}", flush=True)
    executors: dict[tuple[str, str], Facts] = {}
    quiet, is_local = 0, (spark.conf.get("spark.master", None) or "").partition("[")[0] == "local"
    for _ in range(1 if is_local else _MAX_ROUNDS):
        count, known = 1 if is_local else default_splits(spark) or 2, len(executors)
        try:
            rows = spark.range(count, numPartitions=count).mapInArrow(_probe()[1], "facts string").collect()
        except tasks.SPARK_ERRORS as error:
            raise spark_errors.user_error("doctor", error, "the executors cannot run Python") from None
        answers = [json.loads(row.facts) for row in rows]
        executors = {(facts["host"], facts["id"]): facts for facts in answers} | executors
        quiet = quiet + 1 if len(executors) == known else 0
        if quiet == _QUIET_ROUNDS:
            break
        time.sleep(not is_local)
    faults = [f"the driver {fault}" for fault in driver["faults"]]
    for number, (_, facts) in enumerate(sorted(executors.items()), 1):
        if (theirs := facts["versions"].get("sparkdl_criteria")) not in (None, ours := sdc.__version__):
            facts["faults"].append(f"has sparkdl_criteria {theirs} and the driver {ours}; install the same")
        _show(f"\nExecutor {number} of {len(executors)}", facts)
        faults += [f"executor {number} on {facts['host']} {fault}" for fault in facts["faults"]]
    return faults


def _show(title: str, facts: Facts) -> None:
    lines = {
        "Python": f"{facts['python']} at {facts['at']}",
        "Packages": ", ".join(f"{name} {version}" for name, version in facts["versions"].items()),
        "Cores": f"{facts['cores']}" + (f", and {facts['threads']} for a task" if "threads" in facts else ""),
    }
    if "cache" in facts:
        folder, kernels = facts["cache"]
        lines["Vectors"] = f"{', '.join(facts['vectors']) or 'none beyond the baseline'} ({facts['processor']})"
        lines["Cache"] = f"{kernels} kernels in {folder}" if folder else "none, so each process compiles anew"
    print(f"{title}, on {facts['host']}")
    for name, text in [*lines.items(), *(("FAULT", fault) for fault in facts["faults"])]:
        print(f"  {name:10}{text}", flush=True)
