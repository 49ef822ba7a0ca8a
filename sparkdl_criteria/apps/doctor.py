"""The `doctor` command: versions, cores, vector instructions and kernel cache of the driver and each executor."""

import json
import time
from collections.abc import Callable
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import libraries
from sparkdl_criteria.apps.data import spark_errors
from sparkdl_criteria.spark.cluster import java, sessions, tasks

Facts = dict[str, Any]
# The search for executors ends after this many rounds, or after this many in a row that find no new one.
_MAX_ROUNDS, _QUIET_ROUNDS = 10, 2
_PACKAGE = "sparkdl_criteria"


def _probe() -> tuple[Callable[[], Facts], Callable[[int], str]]:
    """The check, and a function for Spark that runs it.

    Both are nested and import what they use, so they are pickled by value and run where this package is missing.
    """
    modules = [_PACKAGE, "pyspark", *libraries.LIBRARIES]

    def facts() -> dict[str, Any]:
        import importlib.metadata
        import math
        import os
        import platform
        import sys

        found: dict[str, Any] = {"host": platform.node(), "python": platform.python_version(), "at": sys.executable}
        found["cores"] = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        found["versions"], found["errors"], found["faults"] = {}, {}, []
        for name in modules:
            try:
                version = getattr(importlib.import_module(name), "__version__", None)
                found["versions"][name] = version or importlib.metadata.version(name)
            except Exception as error:
                found["errors"][name] = " ".join(str(error).split())[:200]
        if "sparkdl_criteria" in found["errors"]:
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

    def task(_: int) -> str:
        import json
        import os
        import time

        from pyspark import TaskContext

        time.sleep(0.5)  # So that the other tasks go to other slots.
        # Each executor has local folders of its own.
        executor = {"id": os.environ.get("SPARK_LOCAL_DIRS"), "threads": TaskContext.get().cpus()}  # type: ignore[union-attr]
        return json.dumps(facts() | executor)

    return facts, task


def show_driver() -> Facts:
    """Print the driver's facts. This comes before Spark is started, since starting it may be what fails."""
    _show("Driver", facts := _judged(_probe()[0]()))
    return facts


def show_executors(spark: SparkSession, driver: Facts) -> list[str]:
    """Print each executor's facts, and return all faults."""
    print(f"\nSpark {spark.version} on {sessions.master_url(spark) or 'a server that hides its master'}", flush=True)
    faults = [f"the driver {fault}" for fault in driver["faults"]]
    try:
        executors = _find_executors(spark)
        for number, facts in enumerate(map(_judged, executors), 1):
            _show(f"\nExecutor {number} of {len(executors)}", facts)
            faults += [f"executor {number} on {facts['host']} {fault}" for fault in facts["faults"]]
        if not faults:
            spark.range(1, numPartitions=1).mapInArrow(lambda batches: batches, "id long").collect()
    except tasks.SPARK_ERRORS as error:
        raise _explained(spark, error) from None
    return faults


def _find_executors(spark: SparkSession) -> list[Facts]:
    """Spark cannot send a task to a given executor, so rounds of tasks are run until no new executor answers."""
    executors: dict[tuple[str, str], Facts] = {}
    quiet, is_local = 0, sessions.is_local(spark)
    probe = sql.udf(_probe()[1], "string", useArrow=False)  # pyarrow may be what is broken.
    for _ in range(1 if is_local else _MAX_ROUNDS):
        count, known = 1 if is_local else sessions.default_splits(spark) or 2, len(executors)
        answers = [json.loads(row[0]) for row in spark.range(count, numPartitions=count).select(probe("id")).collect()]
        executors = {(facts["host"], facts["id"] or ""): facts for facts in answers} | executors
        quiet = quiet + 1 if len(executors) == known else 0
        if quiet == _QUIET_ROUNDS:
            break
        time.sleep(not is_local)
    return [executors[key] for key in sorted(executors)]


def _judged(facts: Facts) -> Facts:
    """The facts with the faults that follow from the versions, and a note on what only the jobs would miss."""
    python, versions, errors = facts["at"], facts["versions"], facts["errors"]
    faults = list(filter(None, [libraries.advice(python, versions, errors, for_jobs=False)]))
    if _PACKAGE in errors and (not faults or _PACKAGE in errors[_PACKAGE].partition("No module named")[2]):
        faults.append(
            f"cannot import {_PACKAGE} ({errors[_PACKAGE]}); install it for {python}, or send it with --py-files"
        )
    if (theirs := versions.get(_PACKAGE)) not in (None, sdc.__version__):
        faults.append(f"has {_PACKAGE} {theirs} and the driver {sdc.__version__}; install the same")
    return facts | {
        "faults": faults + facts["faults"],
        "jobs": libraries.advice(python, versions, errors, for_jobs=True),
    }


def _explained(spark: SparkSession, error: Exception) -> Exception:
    if "PYTHON_VERSION_MISMATCH" in str(error):
        return OSError(
            "doctor: the executors have another version of Python than the driver, whose version is above; "
            "set spark.pyspark.python to the path of that version on the executors"
        )
    return java.arrow_error("doctor", spark, error) or spark_errors.user_error(
        "doctor", error, "the executors cannot run Python"
    )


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
    if facts["jobs"]:
        lines["Jobs"] = f"may fail, since this Python {facts['jobs']}"
    print(f"{title}, on {facts['host']}")
    for name, text in [*lines.items(), *(("FAULT", fault) for fault in facts["faults"])]:
        print(f"  {name:10}{text}", flush=True)
