"""A worker's rows on its local disk, mapped into memory, so that a shard may be larger than memory.

The files have no name, so the system reclaims them however the process ends.
"""

import contextlib
import itertools
import math
import os
import tempfile
from collections.abc import Iterator

import numpy as np

from sparkdl_criteria.core.hashing import derive
from sparkdl_criteria.core.sequences import Batch, Sequences, offsets_of
from sparkdl_criteria.core.tables import leaves
from sparkdl_criteria.training.samples import Roles, Samples, describe_origin

#: A row's shard is the first bits of its hash.
SHARD_BITS = 12
SHARDS = 1 << SHARD_BITS
# Rows with more numbers are read one by one. Mapped, they would soon fill the resident memory by which YARN judges
# a process, and an index of all their steps could be larger than they are.
_LONG_ROW = 1024
_ROWS_AT_ONCE = 1 << 16
_MORE_SPACE = "give spark.local.dir (or SPARK_LOCAL_DIRS) a writable disk with more room"


class _DiskArray:
    """An array in a temporary file, which can grow along axis 0."""

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        with self._explaining_errors():
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._mapped: np.ndarray | None = None
        self.length = 0
        #: No rows, but their shape and dtype.
        self.template = np.empty(0)

    def append(self, array: np.ndarray) -> None:
        if not self.length:
            self.template = np.empty((0, *array.shape[1:]), array.dtype)
        with self._explaining_errors():
            self._file.seek(0, os.SEEK_END)
            self._file.write(array.reshape(-1).view(np.uint8).data)
            self._file.flush()
        self.length, self._mapped = self.length + len(array), None

    @property
    def array(self) -> np.ndarray:
        if self._mapped is None:
            shape, dtype = (self.length, *self.template.shape[1:]), self.template.dtype
            with self._explaining_errors(
                "spark.executor.pyspark.memory counts mapped files, so use memoryOverhead instead"
            ):
                self._mapped = np.asarray(
                    np.memmap(self._file, dtype, "r+", 0, shape) if math.prod(shape) else np.empty(shape, dtype)
                )
        return self._mapped

    def read(self, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The slices that begin at `starts`, copied to `offsets` of one array without mapping the file."""
        joined = np.empty((offsets[-1], *self.template.shape[1:]), self.template.dtype)
        data, size = joined.reshape(-1).view(np.uint8).data, joined[0].nbytes
        with self._explaining_errors():
            for start, (first, last) in zip(starts.tolist(), itertools.pairwise(offsets.tolist()), strict=True):
                self._file.seek(start * size)
                self._file.readinto(data[first * size : last * size])
        return joined

    def close(self) -> None:
        self._mapped = None
        with contextlib.suppress(OSError):  # It tries again to write what a full disk has refused.
            self._file.close()

    @contextlib.contextmanager
    def _explaining_errors(self, remedy: str = _MORE_SPACE) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = self._folder or tempfile.tempdir or "a temporary folder"  # `gettempdir` may be what has failed.
            raise OSError(
                f"fit: a worker cannot keep its rows in {folder} ({error.strerror}); {remedy}, or raise num_workers"
            ) from None


class Store:
    """Rows are appended in any order, then numbered in the order of their hashes, then taken by number."""

    def __init__(self, owner: str, roles: Roles, folder: str | None = None) -> None:
        self._owner, self.roles = owner, roles
        self._origins, self._hashes = _DiskArray(folder), _DiskArray(folder)
        #: For each row number, the row's position in the order of appending.
        self._positions = _DiskArray(folder)
        self._values = [_DiskArray(folder) for _ in roles.names]
        #: Where each row starts in the values; empty for a column of plain numbers.
        self._offsets = [_DiskArray(folder) for _ in roles.names]
        #: The sum of the rows' hashes modulo 2**64, which identifies these rows whatever their order.
        self.checksum = 0
        self.shard_sizes = np.zeros(SHARDS, np.int64)
        #: The size, the hash and the position of the largest row.
        self._largest = -1, 0, 0

    def __len__(self) -> int:
        return self._origins.length

    def append(self, samples: Samples, hashes: np.ndarray) -> None:
        """Add rows, with an int64 hash for each. Their steps must have the shape of those before."""
        self.shard_sizes += np.bincount(_shards(hashes), minlength=SHARDS)
        self.checksum = int(np.append(hashes, self.checksum).sum())
        self._hashes.append(hashes := hashes ^ _places_of_nan(samples))
        # Written now, when a full disk raises an exception. A write to a mapped file would kill the process.
        self._positions.append(np.zeros(len(hashes), np.int64))
        first, sizes = len(self), self._append_columns(samples)
        if len(sizes):  # Ties go by the hash, so that the order of the rows does not matter.
            row = (ties := np.flatnonzero(sizes == sizes.max()))[hashes[ties].argmax()]
            self._largest = max(self._largest, (int(sizes[row]), int(hashes[row]), first + int(row)))

    def append_copies(self, samples: Samples) -> range:
        """After `number`: add rows that belong to no shard, and return their numbers."""
        numbers = range(len(self), len(self) + len(samples.origins))
        self._positions.append(np.array(numbers, np.int64))
        self._append_columns(samples)
        return numbers

    def _append_columns(self, samples: Samples) -> np.ndarray:
        """Returns how many numbers each row has in its arrays."""
        sizes = np.zeros(len(samples.origins), np.int64)
        for name, column, values, offsets in zip(
            self.roles.names, samples.columns, self._values, self._offsets, strict=True
        ):
            if isinstance(column, Sequences):
                shapes = column.values.shape[1:], values.template.shape[1:]
                if values.length and len(column.values) and shapes[0] != shapes[1]:
                    origin = describe_origin(samples.origins[np.argmax(column.lengths > 0)])
                    raise ValueError(
                        f"{self._owner}: {name} has inner arrays of shape {shapes[0]} ({origin}) and of {shapes[1]}; "
                        "only the outermost array may vary in length"
                    )
                offsets.append(column._offsets[1 if offsets.length else 0 :] + values.length)
                sizes += column.lengths * math.prod(shapes[0])
                column = column.values
            values.append(column)
        self._origins.append(samples.origins)
        return sizes

    def number(self) -> None:
        """Sort the rows by hash: first by shard and then within each, so that only a small part is in memory."""
        hashes, positions, starts = self._hashes.array, self._positions.array, offsets_of(self.shard_sizes)
        free = starts[:-1].copy()
        for first in range(0, len(self), _ROWS_AT_ONCE):
            shards = _shards(hashes[first : first + _ROWS_AT_ONCE])
            order, counts = np.argsort(shards), np.bincount(shards, minlength=SHARDS)
            positions[(free - offsets_of(counts)[:-1])[shards[order]] + np.arange(len(order))] = first + order
            free += counts
        for shard in np.flatnonzero(self.shard_sizes > 1):
            in_shard = positions[starts[shard] : starts[shard + 1]]
            in_shard[:] = in_shard[hashes[in_shard].argsort()]

    def repeated(self, least: int) -> tuple[np.ndarray, np.ndarray]:
        """The first number and the length of each run of at least so many rows with one hash."""
        rows, start, runs = self._hashes.length, 0, [np.empty((2, 0), np.int64)]
        for first in range(0, rows, _ROWS_AT_ONCE):
            hashes = self._hashes.array.take(self._positions.array[first : min(first + _ROWS_AT_ONCE + 1, rows)])
            ends = first + 1 + np.flatnonzero(hashes[1:] != hashes[:-1])
            bounds = np.concatenate([[start], ends, np.full(int(first + _ROWS_AT_ONCE >= rows), rows)])
            runs.append(np.array([bounds[:-1], lengths := np.diff(bounds)])[:, lengths >= least])
            start = bounds[-1]
        starts, lengths = np.hstack(runs)
        return starts, lengths

    def take(self, numbers: np.ndarray) -> Samples:
        """Copies of some rows."""
        return self._at(self._positions.array.take(numbers) if len(numbers) else numbers)

    def largest_row(self) -> tuple[Samples, int]:
        """A copy of the row that holds the most numbers, and its hash. The store must not be empty."""
        _, row_hash, position = self._largest
        return self._at(np.array([position])), row_hash

    def adopt_step_shapes(self, example: Samples) -> None:
        """A column of only empty sequences does not show the shape of its steps. Take it from a rectangular row."""
        for values, offsets, column in zip(self._values, self._offsets, example.columns, strict=True):
            if offsets.length and not values.length and isinstance(column, np.ndarray):
                values.append(column[0, :0])

    def close(self) -> None:
        """Give the disk space back."""
        for array in (self._origins, self._hashes, self._positions, *self._values, *self._offsets):
            array.close()

    def _at(self, positions: np.ndarray) -> Samples:
        columns = [
            _take(values, offsets, positions) for values, offsets in zip(self._values, self._offsets, strict=True)
        ]
        return Samples(self.roles, columns, self._origins.array.take(positions))


def _places_of_nan(samples: Samples) -> np.ndarray:
    """For each row a hash of where its targets have NaN, or 0. It is short, so as not to change the order of hashes.

    Spark's hash skips nulls, which are read as NaN if that is the padding. [1, null] and [null, 1] must not pass for
    identical rows.
    """
    bits, first = np.zeros(len(samples.origins), np.uint64), len(leaves(samples.roles.input))
    for k, column in enumerate(samples.columns[first:][: len(leaves(samples.roles.target))]):
        if isinstance(column, Sequences) and column.values.dtype.kind == "f":
            places, starts = np.flatnonzero(np.isnan(column.values)), column._offsets * column.values[:1].size
            rows = np.searchsorted(starts, places, side="right") - 1
            np.add.at(bits, rows, derive(np.array([k], np.uint64), places - starts[rows]))
    return (bits >> np.uint64(32)).view(np.int64)


def _shards(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> (64 - SHARD_BITS)) & (SHARDS - 1)


def _take(values: _DiskArray, offsets: _DiskArray, rows: np.ndarray) -> Batch:
    if not offsets.length:
        return values.array.take(rows, 0)
    starts = offsets.array.take(rows)
    lengths = offsets.array.take(rows + 1) - starts
    taken = offsets_of(lengths)
    if taken[-1] * math.prod(values.template.shape[1:]) > _LONG_ROW * len(rows):
        return Sequences._trusted(values.read(starts, taken), taken)
    steps = np.repeat(starts - taken[:-1], lengths) + np.arange(taken[-1])
    return Sequences._trusted(values.array.take(steps, 0), taken)
