"""Sending a model to the executors: its weights travel once to each, and are unpacked once in each Python worker.

Spark would copy a model in a task's function to Python, and unpickle it there, for every task. Under Spark Connect it
would also have to fit one message, and there are no broadcast variables. So large arrays go as files of raw numbers,
which the workers of an executor map into memory together. Only the rest, which holds the user's classes, is pickled
into the function.
"""

import io
import pickle
import sys
import uuid
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from pyspark import Accumulator, Broadcast, SparkFiles, cloudpickle
from pyspark.sql import DataFrame

from sparkdl_criteria.spark.cluster import overhead, session_files
from sparkdl_criteria.spark.cluster.sessions import is_connect

Value = TypeVar("Value")
#: Fewer bytes of arrays stay in the function, since an executor keeps a file until it ends.
FILE_THRESHOLD = 1 << 23
#: An array of this size has a file to itself, so that models which share a frozen table send it once.
OWN_FILE_THRESHOLD = 1 << 26
_ALIGNMENT = 64
#: A task may need a model and a criterion.
_VALUES_KEPT = 2


class _Kept(NamedTuple):
    value: Any
    is_large: bool


#: On a worker: the values that were used last, by their ids.
_unpacked: dict[uuid.UUID, _Kept] = {}


class Shipped(Generic[Value]):
    """A value for a task's function to hold. This base class holds it as it is, and `ship` packs it."""

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def value(self) -> Value:
        """In a task: the value, which later tasks of this worker may get too. So it must not be trained."""
        return self._value

    def unpack(self) -> Value:
        """In a task: a copy of the value for this task alone."""
        return self._value


class _Block(NamedTuple):
    """The bytes of some arrays, one after the other."""

    #: For each array, its number among the pickle's buffers and its size.
    sizes: dict[int, int]
    #: The bytes, or the name of the file that has them.
    contents: bytes | str

    def buffers(self) -> dict[int, memoryview]:
        """In a task: a private, writable copy of each array. That of a file takes memory only where it is written."""
        if isinstance(self.contents, str):
            data = np.memmap(SparkFiles.get(self.contents), np.uint8, "c").view(np.ndarray)
        else:
            # MKL's rounding can depend on alignment, and a continued run must end on the same bits.
            spare = np.empty(len(self.contents) + _ALIGNMENT, np.uint8)
            data = spare[-spare.ctypes.data % _ALIGNMENT :][: len(self.contents)]
            data[:] = np.frombuffer(self.contents, np.uint8)
        starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in self.sizes.values())])
        return {
            k: data[start : start + size].data for start, (k, size) in zip(starts, self.sizes.items(), strict=False)
        }


class _Packed(Shipped[Value]):
    def __init__(self, pickled: bytes, variables: list[Accumulator | Broadcast]) -> None:
        self._id, self._pickled, self._variables = uuid.uuid4(), pickled, variables
        self.blocks: list[_Block] = []
        #: Takes the place of `_unpacked` if there are Spark variables, since these belong to one task.
        self._unpacked_in_task: dict[uuid.UUID, _Kept] = {}

    @property
    def value(self) -> Value:
        unpacked = self._unpacked_in_task if self._variables else _unpacked
        if (kept := unpacked.pop(self._id, None)) is None:
            for oldest in list(unpacked)[: 1 - _VALUES_KEPT]:
                if unpacked.pop(oldest).is_large:
                    overhead.unfreeze()
            size = len(self._pickled) + sum(sum(block.sizes.values()) for block in self.blocks)
            kept = _Kept(self.unpack(), size >= FILE_THRESHOLD)
        unpacked[self._id] = kept
        return kept.value

    def unpack(self) -> Value:
        buffers = {k: buffer for block in self.blocks for k, buffer in block.buffers().items()}
        unpickler = _Unpickler(io.BytesIO(self._pickled), buffers=[buffers[k] for k in range(len(buffers))])
        unpickler.variables = self._variables
        try:
            return unpickler.load()
        except Exception as error:
            raise ValueError(
                f"an executor cannot rebuild the model or the criterion ({type(error).__name__}: {error}); give it the "
                "driver's libraries, and your own modules with --py-files"
            ) from error


def ship(df: DataFrame, value: Value, lazy: bool = True) -> Shipped[Value]:
    """On the driver: a snapshot of `value` that the tasks on `df` can unpack.

    With `lazy=False` the caller keeps the result until its last task has ended, after which the files may be emptied.
    """
    buffers: list[pickle.PickleBuffer] = []
    (pickler := _Pickler(pickled := io.BytesIO(), buffers)).dump(value)
    packed: _Packed[Value] = _Packed(pickled.getvalue(), pickler.variables)
    arrays = dict(enumerate(buffer.raw() for buffer in buffers))
    large = [{k: arrays.pop(k)} for k, array in list(arrays.items()) if len(array) >= OWN_FILE_THRESHOLD]
    packed.blocks = [_block(df, group, None if lazy else packed) for group in (*large, arrays)]
    return packed


def _block(df: DataFrame, arrays: dict[int, memoryview], user: object | None) -> _Block:
    sizes = {k: len(array) for k, array in arrays.items()}
    pieces = [piece for array in arrays.values() for piece in (array, bytes(-len(array) % _ALIGNMENT))]
    size = sum(sizes.values())
    # Spark Connect runs a stream in a copy of the session, which lacks its files.
    if size >= FILE_THRESHOLD and not (is_connect(spark := df.sparkSession) and df.isStreaming):
        try:
            return _Block(sizes, session_files.add(spark, pieces, user))
        except OSError as error:
            if size >= OWN_FILE_THRESHOLD:  # Less can do without a disk.
                setting = "the variable TMPDIR" if is_connect(spark) else "spark.local.dir"
                raise OSError(
                    f"{size / 1e6:,.0f} MB of weights reach the executors as a file, which this machine cannot write "
                    f"({error}); set {setting} to a folder with room for it, and start again"
                ) from None
    return _Block(sizes, b"".join(pieces))


class _Pickler(cloudpickle.CloudPickler):
    """Leaves out the arrays' bytes, and accumulators and broadcast variables, which only Spark can send to a task."""

    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self.variables: list[Accumulator | Broadcast] = []

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Accumulator | Broadcast):
            return None
        self.variables.append(value)
        return len(self.variables) - 1

    def reducer_override(self, value: object) -> Any:
        if "torch" in sys.modules:
            from sparkdl_criteria.interop.torch_pickle import reduce

            if reduced := reduce(value):
                return reduced
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    variables: list[Accumulator | Broadcast]

    def persistent_load(self, number: int) -> Accumulator | Broadcast:
        return self.variables[number]
