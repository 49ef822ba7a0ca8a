"""The safetensors format, written and read in pieces, so that a file of any size takes a few megabytes of memory.

The library takes only a whole file's bytes, which it copies, or a local path, whose pages it maps and then copies.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

#: The most bytes that are read, written or sent at once. A request of this size repays an object store's latency.
PIECE_BYTES = 1 << 23
LONGEST_HEADER = 100_000_000  # As in the library.
#: In the order in which the library stores them, the widest first, which keeps each tensor aligned.
_DTYPES = {
    code: np.dtype(name)
    for code, name in {
        "U64": "<u8", "I64": "<i8", "F64": "<f8", "C64": "<c8", "F32": "<f4", "U32": "<u4", "I32": "<i4",
        "F16": "<f2", "U16": "<u2", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "?",
    }.items()
}  # fmt: skip
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_METADATA = "__metadata__"

#: Consecutive bytes of a file.
Piece = bytes | memoryview


def flat(array: np.ndarray) -> "np.ndarray | np.flatiter[Any]":
    """The elements in row-major order, to slice and to assign to. No copy is made, whatever the layout."""
    return array.reshape(-1) if array.flags.c_contiguous else array.flat


def slices(size: int, dtype: np.dtype) -> Iterator[slice]:
    """Cut so many elements into pieces."""
    step = PIECE_BYTES // dtype.itemsize
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def pieces_of(array: np.ndarray) -> Iterator[Piece]:
    """The bytes of an array in row-major order."""
    return (flat(array)[part].view(np.uint8).data for part in slices(array.size, array.dtype))


def encode(tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None) -> Iterable[Piece]:
    """A file's bytes. A tensor that it cannot hold is refused at once, and the others are read as the pieces are."""
    for name, tensor in tensors.items():
        if tensor.dtype not in _CODES:
            raise TypeError(f"save: {name} is {tensor.dtype}, which safetensors cannot store; use a narrower type")
    names = sorted(tensors, key=lambda name: (list(_CODES).index(tensors[name].dtype), name))
    header: dict[str, object] = {_METADATA: metadata} if metadata else {}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)

    def pieces() -> Iterator[Piece]:
        yield len(text).to_bytes(8, "little") + text
        for name in names:
            yield from pieces_of(tensors[name])

    return pieces()


class StoredTensor(NamedTuple):
    """A tensor that is read on demand, while its file is open."""

    file: "TensorFile"
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes."""
        return self.size * self.dtype.itemsize

    def pieces(self, out: np.ndarray | None = None) -> Iterator[Piece]:
        """Its bytes. On the way they overwrite `out`, which has as many elements in any dtype and layout."""
        width = self.dtype.itemsize
        for part in slices(self.size, self.dtype):
            piece = self.file._bytes(self.dtype, self.start + part.start * width, (part.stop - part.start) * width)
            if out is not None:
                flat(out)[part] = np.frombuffer(piece, self.dtype)
            yield piece

    def read_into(self, out: np.ndarray) -> None:
        """Overwrite an array that has as many elements."""
        for _ in self.pieces(out):
            pass

    def read(self) -> np.ndarray:
        """A new array."""
        self.read_into(out := np.empty(self.shape, self.dtype))
        return out


#: An array in memory, or one that is still in its file.
Tensor = np.ndarray | StoredTensor


def in_memory(tensor: Tensor) -> np.ndarray:
    """The array, which is read if need be."""
    return tensor.read() if isinstance(tensor, StoredTensor) else tensor


class TensorFile:
    """The header of an open file. Damage raises `ValueError`, or what misshapen JSON does, such as `TypeError`."""

    def __init__(self, read_at: Callable[[int, int], bytes], size: int) -> None:
        """`read_at` takes a count and a position, as in pyarrow."""
        self._read_at, self.size = read_at, size
        #: For each dtype, the position and the bytes of the last read.
        self._read_ahead: dict[np.dtype, tuple[int, bytes]] = {}
        length = int.from_bytes(self._read(0, 8), "little")
        if not 0 < length <= min(self.size - 8, LONGEST_HEADER):
            raise ValueError("its header is cut short")
        self._entries: dict[str, Any] = json.loads(self._read(8, length).decode())
        self._data_start = 8 + length
        self.metadata: dict[str, str] = self._entries.pop(_METADATA, None) or {}

    @classmethod
    def local(cls, file: IO[bytes]) -> "TensorFile":
        """Of a file that Python has opened."""

        def read_at(count: int, position: int) -> bytes:
            file.seek(position)
            return file.read(count)

        return cls(read_at, file.seek(0, os.SEEK_END))

    def tensors(self) -> dict[str, StoredTensor]:
        """All tensors, sorted by name. They must fill the rest of the file exactly, so none claims more than that."""
        tensors, end = {}, 0
        for name, entry in sorted(self._entries.items(), key=lambda item: item[1]["data_offsets"]):
            shape, dtype = tuple(entry["shape"]), _DTYPES.get(entry["dtype"])
            if dtype is None or not all(type(length) is int and length >= 0 for length in shape):
                raise ValueError(f"its {name!r:.60} is {entry['dtype']!r:.20} of shape {shape!r:.60}")
            tensors[name] = tensor = StoredTensor(self, dtype, shape, self._data_start + end)
            start, end = end, end + tensor.nbytes
            if entry["data_offsets"] != [start, end]:
                raise ValueError(f"its {name!r:.60} is not where the header says")
        if self._data_start + end != self.size:
            raise ValueError(f"it has {self.size:,} bytes, and its header describes {self._data_start + end:,}")
        return {name: tensors[name] for name in sorted(tensors)}

    def _bytes(self, dtype: np.dtype, start: int, count: int) -> Piece:
        """Tensors are stored by dtype and then by name. So reading ahead for each dtype saves a request for each."""
        position, data = self._read_ahead.pop(dtype, (0, b""))
        if not position <= start <= position + len(data) - count:
            del data
            position, data = start, self._read(start, min(PIECE_BYTES, self.size - start))
        self._read_ahead[dtype] = position, data
        return memoryview(data)[start - position :][:count]

    def _read(self, start: int, count: int) -> bytes:
        if start + count <= self.size and len(data := self._read_at(count, start)) == count:
            return data
        raise ValueError("it is cut short")
