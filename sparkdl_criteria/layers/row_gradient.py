"""The sparse gradient of an embedding: only the rows that were looked up.

Each such row has a slot, which is its index in the compact arrays that hold the rows' numbers, sums and counts.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper, kernel
from sparkdl_criteria.backend.simd.intrinsics import prefetch
from sparkdl_criteria.backend.simd.vectors import width
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.core.parameter import GradForm, Parameter

_PREFETCH_ROWS_AHEAD, _MAX_PREFETCHED_ELEMENTS = 8, 128
# In place of the counts, if each lookup counts once.
_NO_COUNTS = np.empty(0)


@helper
def fetch_row(matrix: np.ndarray, size: int, rows: np.ndarray, k: int) -> None:
    """Prefetch the start of the row that comes a little after `rows[k]`, which the processor cannot guess."""
    at = rows[min(k + _PREFETCH_ROWS_AHEAD, len(rows) - 1)] * size
    for c in range(0, min(size, _MAX_PREFETCHED_ELEMENTS), width(matrix)):
        prefetch(matrix, at + c)


class _SlotIndex(NamedTuple):
    #: Counted from 1, so that fresh zeroed memory means that no row has a slot.
    slot_of_row: np.ndarray
    row_of_slot: np.ndarray
    count_of_slot: np.ndarray


@kernel
def _assign_slots(rows: np.ndarray, counts: np.ndarray, index: _SlotIndex, used: int, slots: np.ndarray) -> int:
    """Write each row's slot to `slots`, as ~slot if it is new, and count its lookups. Returns the slots now in use."""
    slot_of_row, row_of_slot, count_of_slot = index
    for k in range(len(rows)):
        row, count = rows[k], counts[k] if len(counts) else 1.0
        prefetch(slot_of_row, rows[min(k + 2 * _PREFETCH_ROWS_AHEAD, len(rows) - 1)])
        if slot_of_row[row] == 0:
            row_of_slot[used], count_of_slot[used], slots[k] = row, count, ~used
            used += 1
            slot_of_row[row] = used
        else:
            slots[k] = slot_of_row[row] - 1
            count_of_slot[slots[k]] += count
    return used


@parallel_kernel
def _add_rows(
    _: int, chunk: int, __: int, chunks: int, slots: np.ndarray, addends: np.ndarray, sums: np.ndarray
) -> None:
    """Add up the slots that belong to one chunk. Each is summed in the order given, however many threads there are."""
    for k in range(len(slots)):
        slot = max(slots[k], ~slots[k])
        if chunks == 1 or (slot >> 3) % chunks == chunk:
            total, addend = sums[slot], addends[k]
            if slots[k] < 0:
                for c in range(len(addend)):
                    total[c] = addend[c]
            else:
                for c in range(len(addend)):
                    total[c] += addend[c]


class RowGradient:
    """The sparse `grad_weight` of a `LookupTable`: the rows that were looked up. `np.asarray` makes it dense.

    Parameters
    ----------
    shape : tuple of int
        The shape of the weight, (rows, columns).
    dtype : numpy.dtype
        The float type of the weight.

    Examples
    --------
    >>> embedding, ids = sdc.LookupTable(1000, 2), [7, 3, 7]
    >>> _ = embedding.backward(ids, np.ones_like(embedding.forward(ids)))
    >>> embedding.grad_weight.rows.tolist(), embedding.grad_weight.values.tolist()
    ([6, 2], [[2.0, 2.0], [1.0, 1.0]])
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        self._slot_of_row = np.zeros(shape[0], np.int64)
        self._used = 0
        self._allocate(0)

    @property
    def rows(self) -> np.ndarray:
        """The rows of the weight that were looked up, counted from 0, each once."""
        return self._row_of_slot[: self._used]

    @property
    def values(self) -> np.ndarray:
        """The gradient of each of `rows`."""
        return self._sum_of_slot[: self._used]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        dense = np.zeros(self.shape, dtype or self.dtype)
        dense[self.rows] = self.values
        return dense

    def __repr__(self) -> str:
        return f"RowGradient({self._used} rows of shape {self.shape})"

    @property
    def _counts(self) -> np.ndarray:
        """How often each of `rows` was looked up."""
        return self._count_of_slot[: self._used]

    def _add(self, rows: np.ndarray, addends: np.ndarray, counts: np.ndarray | None = None) -> None:
        """Add `addends[k]` to row `rows[k]`. The caller has checked the rows, which may repeat."""
        slots = self._slots(rows, counts)
        chunks = parallel.chunk_count(parallel.get_num_threads(), addends.size // parallel.get_num_threads())
        addends = addends.astype(self.dtype, copy=False)
        parallel.parallel_for(_add_rows, chunks, chunks, chunks, slots, addends, self._sum_of_slot)

    def _slots(self, rows: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
        """The slot of each of these checked rows. A new slot is given once as ~slot, and its sum is not yet set."""
        needed, capacity = min(self._used + len(rows), self.shape[0]), len(self._row_of_slot)
        if needed > capacity:
            contents = self.rows, self.values, self._counts
            self._allocate(min(max(needed, 2 * capacity), self.shape[0]))
            self.rows[...], self.values[...], self._counts[...] = contents
        slots = np.empty(len(rows), np.int64)
        index = _SlotIndex(self._slot_of_row, self._row_of_slot, self._count_of_slot)
        self._used = _assign_slots(rows, _NO_COUNTS if counts is None else counts, index, self._used, slots)
        return slots

    def _zero_row(self, row: int) -> None:
        if self._slot_of_row[row]:
            self._sum_of_slot[self._slot_of_row[row] - 1] = 0

    def _clear(self) -> None:
        self._slot_of_row[self.rows] = 0
        self._used = 0

    def _allocate(self, capacity: int) -> None:
        self._row_of_slot, self._count_of_slot = np.empty(capacity, np.int64), np.empty(capacity)
        self._sum_of_slot = np.empty((capacity, self.shape[1]), self.dtype)


class EmbeddingParameter(Parameter):
    """A parameter whose gradient is a `RowGradient`."""

    _has_sparse_updates = True

    @property
    def _grad_form(self) -> GradForm:
        return GradForm.ABSENT if self.frozen else GradForm.ROWS

    @property
    def _grad_rows(self) -> np.ndarray:
        return self.grad.rows

    @property
    def _grad_values(self) -> np.ndarray:
        return self.grad.values

    def _take_rows(self) -> Message:
        grad = self.grad
        part = {"rows": grad.rows.copy(), "values": grad.values.copy(), "counts": grad._counts.copy()}
        grad._clear()
        return part

    def _add_rows(self, part: Message) -> None:
        self.grad._add(part["rows"], part["values"], part["counts"])

    def _zero_grad(self) -> None:
        """It takes time in proportion to the rows that were looked up."""
        if self._grad is not None:
            self._grad._clear()

    def _new_grad(self) -> RowGradient:
        return RowGradient(self._grad_shape, self.value.dtype)


class ColumnParameter(EmbeddingParameter):
    """A weight of (outputs, inputs) with a gradient for only some inputs: a `RowGradient` of its transpose."""

    @property
    def _grad_shape(self) -> tuple[int, ...]:
        return self.shape[::-1]

    def _grad_slices(self) -> tuple[np.ndarray, int]:
        outputs, inputs = self.shape
        return np.add.outer(self._grad_rows, np.arange(outputs) * inputs).ravel(), 1

    def _dense_grad(self) -> np.ndarray:
        return np.ascontiguousarray(np.asarray(self.grad).T)

    def _add_dense(self, grad: np.ndarray) -> None:
        self.grad._add(np.arange(self.shape[1]), np.ascontiguousarray(grad.T))

    def _finish_grad(self) -> None:
        if self._regularizer is not None and not self.frozen:
            self._add_dense(self._regularizer._grad(self.value))
