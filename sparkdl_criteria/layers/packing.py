"""Turning padded ids into `Sequences` and back, so that a `Sequential` does no work on padding."""

from typing import NamedTuple

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, like, offsets_of, values_of


class Packing(NamedTuple):
    """Which steps of a batch of ids lie between the first and the last id of their row that is not padding."""

    #: The ids as they were given: `Sequences`, one unbatched row, or [batch, time].
    ids: Batch
    #: The flat positions of those steps.
    kept: np.ndarray
    #: Where each row starts in `kept`, and where the last one ends.
    offsets: np.ndarray

    @classmethod
    def of(cls, ids: Batch, padding_value: int) -> "Packing | None":
        """The packing of `ids`, or None if they hold no padding."""
        rows = as_sequences(ids if isinstance(ids, Sequences) else np.atleast_2d(ids))
        is_real = rows.values != padding_value
        if is_real.all():
            return None
        real_before = offsets_of(is_real)
        at_row_start = np.repeat(real_before[rows._offsets[:-1]], rows.lengths)
        at_row_end = np.repeat(real_before[rows._offsets[1:]], rows.lengths)
        is_kept = (real_before[1:] > at_row_start) & (real_before[:-1] < at_row_end)
        return cls(ids, np.flatnonzero(is_kept), offsets_of(is_kept)[rows._offsets])

    def pack(self, batch: Batch) -> Sequences:
        """The kept steps of a batch that has a value for each id."""
        values = values_of(batch)
        step_shape = values.shape[values_of(self.ids).ndim :]
        return Sequences._trusted(values.reshape(-1, *step_shape)[self.kept], self.offsets)

    def has_steps(self, batch: Batch) -> bool:
        """Whether a batch has a value for each kept step."""
        return isinstance(batch, Sequences) and np.array_equal(batch._offsets, self.offsets)

    def unpack(self, batch: Batch) -> Batch:
        """The inverse of `pack`, with zeros at the steps that were cut off."""
        packed, ids = values_of(batch), values_of(self.ids)
        y = np.zeros((ids.size, *packed.shape[1:]), packed.dtype)
        y[self.kept] = packed
        return like(self.ids, y.reshape(*ids.shape, *packed.shape[1:]))

    def reindex_error(self, error: checks.BadElement) -> checks.BadElement:
        """Turn a position in the packed batch into one in `ids`."""
        if len(error.position) < 2:
            return error
        row, step = error.position[:2]
        error = error.at(*map(int, np.unravel_index(self.kept[self.offsets[row] + step], values_of(self.ids).shape)))
        return self.ids._reindex_error(error) if isinstance(self.ids, Sequences) else error
