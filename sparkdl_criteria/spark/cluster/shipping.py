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
from pyspark import SparkFiles, cloudpickle
from pyspark.sql import SparkSession

from sparkdl_criteria.spark.cluster.sessions import is_connect

Value = TypeVar("Value")
#: Fewer bytes of arrays stay in the function, since Spark keeps a file on every executor until the session ends.
FILE_THRESHOLD = 1 << 23
_ALIGNMENT = 64
_lock = threading.Lock()
#: On the driver: the names of the files that each session has.
_sent: "weakref.WeakKeyDictionary[object, set[str]]" = weakref.WeakKeyDictionary()
#: On a worker: the value that was used last, by its id.
_unpacked: dict[uuid.UUID, Any] = {}


class Shipped(Generic[Value]):
    """A snapshot of a value, for a task's function to hold."""

    def __init__(self, pickled: bytes, sizes: list[int], arrays: bytes | str) -> None:
        """`arrays` has the contents of the arrays, or is the name of the file that has them."""
        self._id, self._pickled, self._sizes, self._arrays = uuid.uuid4(), pickled, sizes, arrays

    @property
    def value(self) -> Value:
        """In a task: the value, which later tasks of this worker get too. So it must not be changed."""
        if self._id not in _unpacked:
            _unpacked.clear()
            _unpacked[self._id] = self.unpack()
        return _unpacked[self._id]

    def unpack(self) -> Value:
        """In a task: a copy of the value, which may be changed."""
        if isinstance(self._arrays, str):
            data = np.memmap(SparkFiles.get(self._arrays), np.uint8, "c").view(np.ndarray)
        else:
            # MKL's rounding can depend on alignment, and a continued run must end on the same bits.
            spare = np.empty(len(self._arrays) + _ALIGNMENT, np.uint8)
            data = spare[-spare.ctypes.data % _ALIGNMENT :][: len(self._arrays)]
            data[:] = np.frombuffer(self._arrays, np.uint8)
        starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in self._sizes)])
        buffers = (data[start : start + size].data for start, size in zip(starts, self._sizes, strict=False))
        return pickle.loads(self._pickled, buffers=buffers)


def ship(spark: SparkSession, value: Value) -> Shipped[Value]:
    """On the driver: a snapshot of `value` that the tasks of this session can unpack."""
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(pickled := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(value)
    arrays = [buffer.raw() for buffer in buffers]
    sizes, parts = list(map(len, arrays)), [part for data in arrays for part in (data, bytes(-len(data) % _ALIGNMENT))]
    return Shipped(pickled.getvalue(), sizes, b"".join(parts) if sum(sizes) < FILE_THRESHOLD else _send(spark, parts))


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: object) -> Any:
        if "torch" in sys.modules:
            from sparkdl_criteria.interop.torch_pickle import reduce_tensor

            if reduced := reduce_tensor(value):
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
