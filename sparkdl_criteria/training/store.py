"""A worker's rows on its local disk, mapped into memory, so that a shard may be larger than memory.

The files have no name, so the system reclaims them however the process ends.
"""

import math
import tempfile

import numpy as np

from sparkdl_criteria.runtime.sequences import Batch, Sequences, offsets_of
from sparkdl_criteria.training.samples import Roles, Samples, describe_origin


class _Spool:
    """An array that grows along axis 0 and is then read."""

    def __init__(self, folder: str | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._mapped: np.ndarray | None = None
        self.length = 0
        self.example = np.empty(0)

    def append(self, array: np.ndarray) -> None:
        if not self.length:
            self.example = np.empty((0, *array.shape[1:]), array.dtype)
        self._file.write(array.reshape(-1).view(np.uint8).data)
        self.length += len(array)

    @property
    def array(self) -> np.ndarray:
        if self._mapped is None:
            self._file.flush()
            shape, dtype = (self.length, *self.example.shape[1:]), self.example.dtype
            self._mapped = np.asarray(
                np.memmap(self._file, dtype, "r", 0, shape) if math.prod(shape) else np.empty(shape, dtype)
            )
        return self._mapped

    def close(self) -> None:
        self._mapped = None
        self._file.close()


class Store:
    """Rows are appended, then taken by number in any order."""

    def __init__(self, owner: str, roles: Roles, folder: str | None = None) -> None:
        self._owner, self._roles = owner, roles
        self._origins = _Spool(folder)
        self._values = [_Spool(folder) for _ in roles.names]
        #: Where each row starts in the values; empty for a column of plain numbers.
        self._offsets = [_Spool(folder) for _ in roles.names]

    def __len__(self) -> int:
        return self._origins.length

    def append(self, samples: Samples) -> None:
        """Add rows. Their steps must have the shape of those before."""
        self._origins.append(samples.origins)
        for name, column, values, offsets in zip(
            self._roles.names, samples.columns, self._values, self._offsets, strict=True
        ):
            if isinstance(column, Sequences):
                shapes = column.values.shape[1:], values.example.shape[1:]
                if values.length and len(column.values) and shapes[0] != shapes[1]:
                    origin = describe_origin(samples.origins[np.argmax(column.lengths > 0)])
                    raise ValueError(
                        f"{self._owner}: {name} has inner arrays of shape {shapes[0]} ({origin}) and of {shapes[1]}; "
                        "only the outermost array may vary in length"
                    )
                offsets.append(column._offsets[1 if offsets.length else 0 :] + values.length)
                column = column.values
            values.append(column)

    def take(self, rows: np.ndarray) -> Samples:
        """Copies of some rows."""
        columns = [_take(values, offsets, rows) for values, offsets in zip(self._values, self._offsets, strict=True)]
        return Samples(self._roles, columns, self._origins.array.take(rows))

    def close(self) -> None:
        """Give the disk space back."""
        for spool in (self._origins, *self._values, *self._offsets):
            spool.close()


def _take(values: _Spool, offsets: _Spool, rows: np.ndarray) -> Batch:
    if not offsets.length:
        return values.array.take(rows, 0)
    starts = offsets.array.take(rows)
    lengths = offsets.array.take(rows + 1) - starts
    taken = offsets_of(lengths)
    steps = np.repeat(starts - taken[:-1], lengths) + np.arange(taken[-1])
    return Sequences._trusted(values.array.take(steps, 0), taken)
