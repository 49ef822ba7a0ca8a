"""Trainable arrays and their gradients, dense or by touched rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.intrinsics import prefetch
from sparkdl_criteria.backend.jit import helper, kernel
from sparkdl_criteria.backend.simd.vectors import width
from sparkdl_criteria.backend.thread_pool import shared
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.regularizers import Regularizer

Initialiser = Callable[[np.random.Generator, tuple[int, ...], Any], np.ndarray]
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


@shared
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
        parts = parallel.pieces_for(parallel.get_num_threads(), addends.size // parallel.get_num_threads())
        addends = addends.astype(self.dtype, copy=False)
        parallel.share(_add_rows, parts, parts, parts, slots, addends, self._values)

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


class Parameter:
    """A contiguous float array of a fixed shape, with a gradient that is made when first needed."""

    #: Backward passes leave the gradient alone, and so change nothing in the layer.
    frozen = False
    regularizer: Regularizer = None

    def __init__(self, owner: str, name: str, shape: tuple[int, ...], initialiser: Initialiser, given: Any) -> None:
        self.owner, self.name, self.shape, self._initialiser = owner, name, shape, initialiser
        self._gradient: Any = None
        self.value = initialiser(random_source(), shape, np.float32) if given is None else self.checked(given)
        #: The value is a draw without a seed of its own, for which any other draw would do.
        self.arbitrary = given is None

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_gradient": self._gradient if self._gradient is not None and self.entries.any() else None,
        }

    @property
    def gradient(self) -> Any:
        """The sum of all backward passes since `zero_gradient`."""
        if self._gradient is None:
            self._gradient = self._new_gradient()
        return self._gradient

    @property
    def entries(self) -> np.ndarray:
        """A view of the part of the gradient that can differ from 0."""
        return self.gradient

    def zero_gradient(self) -> None:
        """Start a new sum."""
        if self._gradient is not None:
            self._gradient[...] = 0

    def regularize(self) -> None:
        """Add the regulariser's part to the gradient."""
        if self.regularizer is not None and not self.frozen:
            self.entries[...] += self.regularizer._slopes(self.value)

    def checked(self, value: Any) -> np.ndarray:
        """A copy of a user's array that can stand here. float64 stays float64, all else becomes float32."""
        array = checks.numeric(self.owner, self.name, value)
        if not checks.same_apart_from_ones(array.shape, self.shape):
            raise ValueError(f"{self.owner}: {self.name} has shape {array.shape}, expected {self.shape}")
        return array.reshape(self.shape).astype(
            np.float64 if array.dtype.kind == "f" and array.itemsize > 4 else np.float32
        )

    def adopt(self, value: np.ndarray) -> None:
        """Take an array from `checked`. A change of dtype discards the gradient."""
        if value.dtype != self.value.dtype:
            self._gradient = None
        self.value, self.arbitrary = value, False

    def reset(self, random: np.random.Generator, seeded: bool) -> None:
        """Draw new initial values."""
        self.value, self.arbitrary = self._initialiser(random, self.shape, self.value.dtype), not seeded

    def _new_gradient(self) -> Any:
        return np.zeros(self.shape, self.value.dtype)


class TableParameter(Parameter):
    """A parameter whose gradient is a `RowGradient`."""

    @property
    def entries(self) -> np.ndarray:
        """A view of the touched rows."""
        return self.gradient.values

    def zero_gradient(self) -> None:
        """Start a new sum, in time that follows the touched rows."""
        if self._gradient is not None:
            self._gradient._clear()

    def _new_gradient(self) -> Any:
        return RowGradient(self.shape, self.value.dtype)


def random_source() -> np.random.Generator:
    """A generator that follows `np.random.seed`."""
    return np.random.default_rng(np.random.randint(1 << 62, dtype=np.int64))


def uniform(bound: float, random: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An `Initialiser` once given its bound."""
    return random.uniform(-bound, bound, shape).astype(dtype)


def standard_normal(random: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An `Initialiser`."""
    return random.standard_normal(shape, dtype)
