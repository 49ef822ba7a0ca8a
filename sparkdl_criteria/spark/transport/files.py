"""Files that the first worker leaves with the caller of `fit`: large weights, and the state of an elastic run.

They travel in pieces, and pass through no JVM, so neither Spark's heap nor `spark.driver.maxResultSize` limits them.
"""

import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from sparkdl_criteria.spark.transport.link import Link, Reply
from sparkdl_criteria.spark.transport.sockets import CHUNK_BYTES

#: The most bytes of one request, or of one row if Spark carries them.
PIECE_BYTES = 16 * CHUNK_BYTES
WEIGHTS, CHECKPOINT = "weights", "checkpoint"


class Files:
    """With the caller: nameless temporary files. One replaces its earlier version only once it is whole."""

    def __init__(self) -> None:
        self.whole: dict[str, IO[bytes]] = {}
        self._arriving: dict[str, IO[bytes]] = {}

    def put(self, name: str, offset: int, frames: Sequence[bytes]) -> Reply:
        """Store a piece. One without bytes ends the file."""
        try:
            if not offset:
                _replace(self._arriving, name, tempfile.TemporaryFile())  # noqa: SIM115
            self._arriving[name].writelines(frames)
            self._arriving[name].flush()
        except OSError as error:
            return Reply("refused", error.strerror)
        if not frames:
            _replace(self.whole, name, self._arriving.pop(name))
        return Reply("stored")

    def get(self, name: str, offset: int) -> Reply:
        """The piece at an offset. It has no bytes at the end of the file, or if there is no such file."""
        if name not in self.whole:
            return Reply("piece")
        self.whole[name].seek(offset)
        return Reply("piece", frames=[bytes(frame) for frame in _frames(self.whole[name].read(PIECE_BYTES))])

    def close(self) -> None:
        """Give the disk space back."""
        for file in (*self.whole.values(), *self._arriving.values()):
            with contextlib.suppress(OSError):  # It tries again to write what a full disk has refused.
                file.close()


def upload(link: Link, name: str, pieces: Iterable[bytes]) -> None:
    """On a worker: send a file, in pieces of at most `PIECE_BYTES`."""
    offset = 0
    for piece in itertools.chain(filter(None, pieces), [b""]):
        if (reply := link.request("put", name, offset, frames=_frames(piece))).kind == "refused":
            raise OSError(
                f"fit: the driver cannot keep the {name} in its temporary folder ({reply.content}); "
                "set its TMPDIR to a writable disk with more room"
            )
        offset += len(piece)


def download(link: Link, name: str) -> Iterator[bytes]:
    """On a worker: the bytes of a file, or none if there is no such file."""
    offset = 0
    while frames := link.request("get", name, offset).frames:
        yield from frames
        offset += sum(map(len, frames))


def _frames(piece: bytes) -> list[memoryview]:
    return [memoryview(piece)[start : start + CHUNK_BYTES] for start in range(0, len(piece), CHUNK_BYTES)]


def _replace(files: dict[str, IO[bytes]], name: str, file: IO[bytes]) -> None:
    if name in files:
        with contextlib.suppress(OSError):
            files[name].close()
    files[name] = file
