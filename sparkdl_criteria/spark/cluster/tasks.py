"""Running a function on each partition, and bringing its bytes, its warnings or its error back to the driver.

An exception that leaves a Python worker reaches the user inside pages of stack trace, and only after Spark has
tried the task again. So it travels as data, and is raised anew on the driver.
"""

import json
import re
import traceback
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark import TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.core import remedies
from sparkdl_criteria.spark.cluster.worker_warnings import Relay, forwarding

Task = Callable[[Iterator[pa.RecordBatch]], Iterable[bytes]]
#: What a failed job raises on the driver.
SPARK_ERRORS = (Py4JJavaError, PySparkException)

_SCHEMA = "kind byte, data binary"
_RESULT, _WARNING, _ERROR = range(3)
_KEPT_TYPES = (ValueError, TypeError, FloatingPointError, MemoryError, OSError)


class Fault(Exception):
    """A fault of the cluster and not of the job. It fails the task, so that Spark ends the other workers too."""


def context() -> TaskContext:
    """Spark's context of the running task."""
    running = TaskContext.get()
    assert running is not None
    return running


def collect(owner: str, df: DataFrame, task: Task, barrier: bool = False, relay: Relay | None = None) -> list[bytes]:
    """All that `task` yields, in the order of the partitions. If it warns or raises, so does this."""
    wording = remedies.current_wording()

    def guarded(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        warned: list[str] = []
        try:
            with parallel.limited_to(context().cpus()), forwarding(warned.append), remedies.worded(wording):
                for data in task(iter(batches)):
                    yield _row(_RESULT, data)
        except Fault:
            raise
        except Exception as error:
            yield _row(_ERROR, _describe(owner, error))
        yield from (_row(_WARNING, encoded.encode()) for encoded in warned)

    try:
        rows = df.mapInArrow(guarded, _SCHEMA, barrier).collect()
    except SPARK_ERRORS as error:
        if missing := missing_module(owner, error):
            raise missing from None
        raise
    results, warnings, errors = ([bytes(row.data) for row in rows if row.kind == kind] for kind in range(3))
    relay = relay or Relay()
    for encoded in warnings:
        relay.issue(encoded.decode())
    if errors:
        raise _rebuild(errors[0])
    return results


def missing_module(owner: str, error: Exception) -> ModuleNotFoundError | None:
    """The error for the user, if a job failed because a worker could not import something."""
    if not (missing := re.search(r"ModuleNotFoundError: No module named '(\w+)", str(error))):
        return None
    return ModuleNotFoundError(
        f"{owner}: the executors' Python has no module {missing[1]}; install it there, choose another Python "
        "with spark.pyspark.python, or ship pure Python code in a zip with --py-files"
    )


def _row(kind: int, data: bytes) -> pa.RecordBatch:
    return pa.RecordBatch.from_pydict({"kind": pa.array([kind], pa.int8()), "data": [data]})


def _describe(owner: str, error: Exception) -> bytes:
    kind = next((kind.__name__ for kind in _KEPT_TYPES if isinstance(error, kind)), None)
    message = " ".join(str(error).split())
    if not (kind and message.partition(": ")[0].isidentifier() and ": " in message):
        last = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{owner}: a worker raised {type(error).__name__}: {message} ({last.filename}, line {last.lineno})"
    return json.dumps([kind, message]).encode()


def _rebuild(description: bytes) -> Exception:
    name, message = json.loads(description)
    return next((kind for kind in _KEPT_TYPES if kind.__name__ == name), RuntimeError)(message)
