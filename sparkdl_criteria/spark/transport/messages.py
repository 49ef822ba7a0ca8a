"""Named arrays over a stream socket that never waits. Large arrays are not copied on either side.

A message is the lengths of its two parts, the arrays' bytes, and a JSON list of their names, types and shapes.
Packing the arrays into a file format, and out of it again, would take as long as sending them.
"""

import collections
import functools
import json
import math
import socket
import struct

import numpy as np

from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.spark.transport.connections import WOULD_BLOCK

_LENGTHS = struct.Struct("<QQ")
# Each array starts at a multiple of so many bytes.
_ALIGNMENT = 16
# Smaller arrays are joined, since copying them takes less time than a system call.
_SMALL_BYTES = 1 << 14

#: The name, the type and the shape of each array.
_Layout = tuple[tuple[str, np.dtype, tuple[int, ...]], ...]


class Sender:
    """The writing end of a connection. If the other end has gone, messages are dropped."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._unsent: collections.deque[memoryview] = collections.deque()

    def put(self, message: Message | None) -> None:
        """Queue a message, or None to tell of an error. The arrays must not change until `flush` has sent them."""
        arrays = {name: np.asarray(array, order="C") for name, array in (message or {}).items()}
        layout = tuple([(name, array.dtype, array.shape) for name, array in arrays.items()])
        header, size = (b"", 0) if message is None else _header(layout)
        small = [_LENGTHS.pack(size, len(header))]
        for array in arrays.values():
            if array.nbytes < _SMALL_BYTES:
                small.append(array.tobytes())
            else:
                self._unsent += filter(None, (memoryview(b"".join(small)), array.data.cast("B")))
                small = []
            small.append(bytes(-array.nbytes % _ALIGNMENT))
        self._unsent.append(memoryview(b"".join([*small, header])))

    def flush(self) -> bool:
        """Hand the system as much as it takes now. Returns whether that was all."""
        unsent = self._unsent
        try:
            while unsent:
                unsent[0] = unsent[0][self.connection.send(unsent[0]) :]
                if not unsent[0]:
                    unsent.popleft()
        except WOULD_BLOCK:
            return False
        except OSError:
            unsent.clear()
        return True


class Receiver:
    """The reading end of a connection."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.has_ended = connection, False
        #: Those that have arrived whole, the earliest first.
        self.messages: collections.deque[Message | None] = collections.deque()
        self._lengths = memoryview(bytearray(_LENGTHS.size))
        #: The arrays and the header of the message that is arriving, once its lengths are known.
        self._body: np.ndarray | None = None
        self._missing = self._lengths

    def read(self) -> None:
        """Read what has arrived, up to the end of a message."""
        try:
            if self._body is None:
                self._fill()
                self._body = np.empty(sum(_LENGTHS.unpack(self._lengths)), np.uint8)
                self._missing = self._body.data
            self._fill()
        except WOULD_BLOCK:
            return
        except OSError:
            self.has_ended = True
            return
        body, self._body, self._missing = self._body, None, self._lengths
        self.messages.append(_arrays(body, _LENGTHS.unpack(self._lengths)[0]) if len(body) else None)

    def _fill(self) -> None:
        while self._missing:
            if not (count := self.connection.recv_into(self._missing)):
                raise ConnectionResetError
            self._missing = self._missing[count:]


@functools.lru_cache(maxsize=64)
def _header(layout: _Layout) -> tuple[bytes, int]:
    """The JSON, and the bytes of the arrays."""
    described = [[name, _of_numbers(name, dtype).str, shape] for name, dtype, shape in layout]
    return json.dumps(described).encode(), sum(_padded_bytes(dtype, shape) for _, dtype, shape in layout)


@functools.lru_cache(maxsize=64)
def _layout(header: bytes) -> _Layout:
    return tuple((name, _of_numbers(name, np.dtype(dtype)), tuple(shape)) for name, dtype, shape in json.loads(header))


def _arrays(body: np.ndarray, size: int) -> Message:
    message, offset = {}, 0
    for name, dtype, shape in _layout(body[size:].tobytes()):
        message[name] = np.ndarray(shape, dtype, body, offset)
        offset += _padded_bytes(dtype, shape)
    return message


def _padded_bytes(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _of_numbers(name: str, dtype: np.dtype) -> np.dtype:
    if dtype.kind not in "biufc":
        raise TypeError(f"fit: the array {name.split()[-1]!r} for the other workers holds {dtype}, expected numbers")
    return dtype
