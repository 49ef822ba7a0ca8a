"""The sparse gradient of an embedding: only the rows that were looked up."""

from typing import Any

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper, kernel
from sparkdl_criteria.backend.simd.intrinsics import prefetch
from sparkdl_criteria.backend.simd.vectors import width
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core.parameter import Parameter

_ROWS_AHEAD, _MOST_FETCHED = 8, 128
_ONCE_EACH = np.empty(0)


@helper
def fetch_row(table: np.ndarray, size: int, rows: np.ndarray, k: int) -> None:
    """Ask for the start of the row that comes a little after `rows[k]`, which the processor cannot guess."""
    at = rows[min(k + _ROWS_AHEAD, len(rows) - 1)] * size
    for c in range(0, min(size, _MOST_FETCHED), width(table)):
        prefetch(table, at + c)


@kernel
def _assign_slots(rows: np.ndarray, counts: np.ndarray, book: Any, used: int, slots: np.ndarray) -> int:
    """Find or make a slot for each row, and count its uses. A slot's first use is marked by ~slot.

    `slot_of_row` counts from 1, so that fresh zeroed memory means untouched.
    """
    slot_of_row, touched, uses = book
    for k in range(len(rows)):
        row, count = rows[k], counts[k] if len(counts) else 1.0
        prefetch(slot_of_row, rows[min(k + 2 * _ROWS_AHEAD, len(rows) - 1)])
        if slot_of_row[row] == 0:
            touched[used], uses[used], slots[k] = row, count, ~used
            used += 1
            slot_of_row[row] = used
        else:
            slots[k] = slot_of_row[row] - 1
            uses[slots[k]] += count
    return used


@parallel_kernel
def _add_rows(_: int, part: int, __: int, parts: int, slots: np.ndarray, addends: np.ndarray, sums: np.ndarray) -> None:
    """Add up the slots that belong to one thread. Each is summed in the order given, however many threads there are."""
    for k in range(len(slots)):
        slot = max(slots[k], ~slots[k])
        if parts == 1 or (slot >> 3) % parts == part:
            total, addend = sums[slot], addends[k]
            if slots[k] < 0:
                for c in range(len(addend)):
                    total[c] = addend[c]
            else:
                for c in range(len(addend)):
                    total[c] += addend[c]


class RowGradient:
    """The gradient of a table, as the rows that were looked up. `np.asarray` gives the dense one."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self._slot_of_row = np.zeros(shape[0], np.int64)
        self._rows, self._values, self._uses = np.empty(0, np.int64), np.empty((0, shape[1]), dtype), np.empty(0)
        self._used = 0

    @property
    def rows(self) -> np.ndarray:
        """The rows of the weight that were touched, counted from 0, each once."""
        return self._rows[: self._used]

    @property
    def values(self) -> np.ndarray:
        """The gradient of each of `rows`."""
        return self._values[: self._used]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        dense = np.zeros(self.shape, dtype or self.dtype)
        dense[self.rows] = self.values
        return dense

    def __repr__(self) -> str:
        return f"RowGradient({self._used} rows of shape {self.shape})"

    @property
    def _counts(self) -> np.ndarray:
        """How often each of `rows` was looked up."""
        return self._uses[: self._used]

    def _add(self, rows: np.ndarray, addends: np.ndarray, counts: np.ndarray | None = None) -> None:
        """Add `addends[k]` to row `rows[k]`. The caller has checked the rows, which may repeat."""
        room = min(self._used + len(rows), self.shape[0])
        if room > len(self._rows):
            self._grow(min(max(room, 2 * len(self._rows)), self.shape[0]))
        slots, book = np.empty(len(rows), np.int64), (self._slot_of_row, self._rows, self._uses)
        self._used = _assign_slots(rows, _ONCE_EACH if counts is None else counts, book, self._used, slots)
        parts = parallel.chunk_count(parallel.get_num_threads(), addends.size // parallel.get_num_threads())
        addends = addends.astype(self.dtype, copy=False)
        parallel.parallel_for(_add_rows, parts, parts, parts, slots, addends, self._values)

    def _zero_row(self, row: int) -> None:
        if self._slot_of_row[row]:
            self._values[self._slot_of_row[row] - 1] = 0

    def _clear(self) -> None:
        self._slot_of_row[self.rows] = 0
        self._used = 0

    def _grow(self, room: int) -> None:
        kept = self.rows, self.values, self._counts
        self._rows, self._uses = np.empty(room, np.int64), np.empty(room)
        self._values = np.empty((room, self.shape[1]), self.dtype)
        self.rows[...], self.values[...], self._counts[...] = kept


class EmbeddingParameter(Parameter):
    """A parameter whose gradient is a `RowGradient`."""

    @property
    def grad_values(self) -> np.ndarray:
        """A view of the touched rows."""
        return self.grad.values

    def zero_grad(self) -> None:
        """Start a new sum, in time that follows the touched rows."""
        if self._grad is not None:
            self._grad._clear()

    def _new_grad(self) -> RowGradient:
        return RowGradient(self.shape, self.value.dtype)
