"""Sending a model to the executors: its weights travel once to each, and are unpacked once in each Python worker.

Spark would copy a model in a task's function to Python, and unpickle it there, for every task. Under Spark Connect it
would also have to fit one message, and there are no broadcast variables. So large arrays go as a file of raw numbers,
which the workers of an executor map into memory together. Only the rest, which holds the user's classes, is pickled
into the function.
"""

import atexit
import functools
import hashlib
import io
import os
import pickle
import shutil
import sys
import tempfile
import threading
import uuid
import weakref
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from pyspark import Accumulator, Broadcast, SparkFiles, cloudpickle
from pyspark.sql import DataFrame, SparkSession

from sparkdl_criteria.spark.cluster.sessions import is_connect
from sparkdl_criteria.spark.cluster.tasks import Fault

Value = TypeVar("Value")
#: Fewer bytes of arrays stay in the function, since Spark keeps a file on every executor until the session ends.
FILE_THRESHOLD = 1 << 23
_ALIGNMENT = 64
_lock = threading.Lock()
#: On the driver: the names of the files that each session has.
_sent: "weakref.WeakKeyDictionary[object, set[str]]" = weakref.WeakKeyDictionary()
#: On a worker: the values that were used last, by their ids. A task may need a model and a criterion.
_VALUES_KEPT = 2
_unpacked: dict[uuid.UUID, Any] = {}


class Shipped(Generic[Value]):
    """A value for a task's function to hold. This base class leaves it to Spark, which pickles it with the function."""

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def value(self) -> Value:
        """In a task: the value, which later tasks of this worker may get too. So it must not be trained."""
        return self._value

    def unpack(self) -> Value:
        """In a task: a copy of the value for this task alone."""
        return self._value


class _Packed(Shipped[Value]):
    def __init__(self, pickled: bytes, sizes: list[int], arrays: bytes | str) -> None:
        """`arrays` has the contents of the arrays, or is the name of the file that has them."""
        self._id, self._pickled, self._sizes, self._arrays = uuid.uuid4(), pickled, sizes, arrays

    @property
    def value(self) -> Value:
        if (value := _unpacked.pop(self._id, None)) is None:
            for oldest in list(_unpacked)[: 1 - _VALUES_KEPT]:
                del _unpacked[oldest]
            value = self.unpack()
        _unpacked[self._id] = value
        return value

    def unpack(self) -> Value:
        if isinstance(self._arrays, str):
            data = np.memmap(SparkFiles.get(self._arrays), np.uint8, "c").view(np.ndarray)
        else:
            # MKL's rounding can depend on alignment, and a continued run must end on the same bits.
            spare = np.empty(len(self._arrays) + _ALIGNMENT, np.uint8)
            data = spare[-spare.ctypes.data % _ALIGNMENT :][: len(self._arrays)]
            data[:] = np.frombuffer(self._arrays, np.uint8)
        starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in self._sizes)])
        buffers = (data[start : start + size].data for start, size in zip(starts, self._sizes, strict=False))
        try:
            return pickle.loads(self._pickled, buffers=buffers)
        except Exception as error:  # The task must fail, or the workers that have the module would wait for this one.
            raise Fault(
                f"an executor cannot rebuild the model or the criterion ({type(error).__name__}: {error}); give it the "
                "driver's libraries, and your own modules with --py-files"
            ) from error


def ship(df: DataFrame, value: Value) -> Shipped[Value]:
    """On the driver: a snapshot of `value` that the tasks on `df` can unpack."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        _Pickler(pickled := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(value)
    except _SharedVariable:
        return Shipped(value)
    arrays = [buffer.raw() for buffer in buffers]
    sizes, parts = list(map(len, arrays)), [part for data in arrays for part in (data, bytes(-len(data) % _ALIGNMENT))]
    # Spark Connect runs a stream in a copy of the session, which lacks its files.
    in_function = sum(sizes) < FILE_THRESHOLD or (is_connect(df.sparkSession) and df.isStreaming)
    return _Packed(pickled.getvalue(), sizes, b"".join(parts) if in_function else _send(df.sparkSession, parts))


class _SharedVariable(Exception):
    """The value holds an accumulator or a broadcast variable, which work only if each task unpickles them."""


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Accumulator | Broadcast):
            raise _SharedVariable
        if "torch" in sys.modules:
            from sparkdl_criteria.interop.torch_pickle import reduce

            if reduced := reduce(value):
                return reduced
        return super().reducer_override(value)


def _send(spark: SparkSession, parts: list[memoryview | bytes]) -> str:
    """Add a file to the session unless it has one with these contents, and return its name."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    name, session = (
        f"sparkdl-criteria-{digest.hexdigest()[:32]}.bin",
        spark if is_connect(spark) else spark.sparkContext,
    )
    with _lock:
        if name not in _sent.setdefault(session, set()):
            with (path := _folder() / name).open("wb") as file:
                file.writelines(parts)
            if is_connect(spark):
                spark.addArtifacts(os.fspath(path), file=True)
                path.unlink()
            else:  # Executors fetch it from here when they first need it.
                spark.sparkContext.addFile(os.fspath(path))
            _sent[session].add(name)
    return name


@functools.cache
def _folder() -> Path:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="sparkdl-criteria-"), ignore_errors=True)
    return Path(folder)
