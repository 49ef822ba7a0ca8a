"""Running a function on each partition, and bringing its bytes, its warnings or its error back to the driver.

An exception that leaves a Python worker reaches the user inside pages of stack trace, and only after Spark has
retried the task. So it is sent as a row of the result, and raised again on the driver.
"""

import dis
import json
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark import TaskContext
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.core import remedies
from sparkdl_criteria.spark.cluster import overhead
from sparkdl_criteria.spark.cluster.failures import missing_module, no_module
from sparkdl_criteria.spark.cluster.java import arrow_error
from sparkdl_criteria.spark.cluster.worker_warnings import Relay, forwarding

Task = Callable[[Iterator[pa.RecordBatch]], Iterable[bytes]]
#: What a task calls before its first row.
Setup = Callable[[], None]
#: What a failed job raises on the driver.
SPARK_ERRORS = (Py4JJavaError, PySparkException)

_SCHEMA = "tag byte, number long, data binary"
_RESULT, _WARNING, _ERROR = _TAGS = range(3)
# These errors keep their type on the driver. Any other becomes a RuntimeError.
_KEPT_TYPES = {
    cls.__name__: cls for cls in (ValueError, TypeError, FloatingPointError, MemoryError, OSError, ModuleNotFoundError)
}
_setup_makers: list[Callable[[SparkSession], Setup]] = []


class Fault(Exception):
    """A fault of the cluster and not of the job. It fails the task, and `fit` tries again."""


def context() -> TaskContext:
    """Spark's context of the running task."""
    running = TaskContext.get()
    assert running is not None
    return running


def register_setup(make: Callable[[SparkSession], Setup]) -> None:
    """Add to `setup_for`. This is how `transport`, which imports this package, takes part in every task."""
    _setup_makers.append(make)


def setup_for(spark: SparkSession) -> Setup:
    """On the driver: the function that a task of this session calls before it runs a kernel."""
    steps = [make(spark) for make in _setup_makers]

    def set_up() -> None:
        overhead.forget_zip_importers()
        overhead.freeze_new_modules()
        for step in steps:
            step()

    return set_up


def collect(owner: str, df: DataFrame, task: Task, relay: Relay | None = None, parts: int = 1) -> list[bytes]:
    """All that `task` yields, in the order of the partitions. If it warns or raises, so does this.

    With several `parts`, a shuffle spreads the results, so that Spark never holds those of a task in one piece.
    """
    wording, set_up = remedies.current_wording(), setup_for(df.sparkSession)

    def tagged(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, bytes]]:
        warned: list[str] = []
        set_up()
        try:
            with parallel.limited_to(context().cpus()), forwarding(warned.append), remedies.worded(wording):
                for data in task(iter(batches)):
                    yield _RESULT, data
        except Fault:
            raise
        except Exception as error:
            yield _ERROR, _encode_error(owner, error)
        yield from ((_WARNING, encoded.encode()) for encoded in warned)

    def guarded(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for number, (tag, data) in enumerate(tagged(batches), context().partitionId() << 32):
            yield pa.RecordBatch.from_pydict({"tag": pa.array([tag], pa.int8()), "number": [number], "data": [data]})

    try:
        output = df.mapInArrow(guarded, _SCHEMA)
        rows = output.repartition(parts, "number").toLocalIterator() if parts > 1 else output.collect()
        received = sorted((row.number, row.tag, bytes(row.data)) for row in rows)
    except SPARK_ERRORS as error:
        if explained := missing_module(owner, error) or arrow_error(owner, df.sparkSession, error):
            raise explained from None
        raise
    results, warnings, errors = ([data for _, tag, data in received if tag == wanted] for wanted in _TAGS)
    relay = relay or Relay()
    for encoded in warnings:
        relay.issue(encoded.decode())
    if errors:
        raise _decode_error(errors[0])
    return results


def _encode_error(owner: str, error: Exception) -> bytes:
    """This package's errors are written for the user and stay as they are. Any other also says where it was raised."""
    if isinstance(cause := error.__cause__, ModuleNotFoundError) and cause.name:
        return json.dumps([ModuleNotFoundError.__name__, str(no_module(owner, cause.name.partition(".")[0]))]).encode()
    type_name = next((name for name, cls in _KEPT_TYPES.items() if isinstance(error, cls)), None)
    message, last = " ".join(str(error).split()), error.__traceback__
    assert last is not None
    while last.tb_next:
        last = last.tb_next
    if not (type_name and _is_our_raise_statement(last)):
        place = f"{last.tb_frame.f_code.co_filename}, line {last.tb_lineno}"
        message = f"{owner}: a worker raised {type(error).__name__}: {message} ({place})"
    return json.dumps([type_name, message]).encode()


def _is_our_raise_statement(last: TracebackType) -> bool:
    """Compiled code has no frames, so the traceback of an error from NumPy ends in this package too, but at a call."""
    frame = last.tb_frame
    in_package = frame.f_globals.get("__name__", "").startswith("sparkdl_criteria.")
    return in_package and dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _decode_error(encoded: bytes) -> Exception:
    type_name, message = json.loads(encoded)
    return _KEPT_TYPES.get(type_name, RuntimeError)(message)
