"""A batch of sparse vectors, in the layout of a CSR matrix."""

from typing import Any

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Sequences


class SparseRows(Sequences):
    """Vectors of `size` numbers. Each is the sequence of its stored values, and `indices` has their positions.

    An index may repeat within a row, and its values then add up. All indices are in range.
    """

    __slots__ = ("indices", "size")
    indices: np.ndarray
    size: int

    @classmethod
    def of(cls, entries: Sequences, indices: np.ndarray, size: int) -> "SparseRows":
        """From the values of each row, and an int64 index for each value that the caller has checked."""
        rows = cls.__new__(cls)
        rows._values, rows._offsets, rows.indices, rows.size = entries.values, entries._offsets, indices, size
        return rows

    @classmethod
    def checked(cls, owner: str, name: str, entries: Sequences, indices: np.ndarray, size: int) -> "SparseRows":
        """The same from a user's indices."""
        if len(indices) and not 0 <= indices.min() <= indices.max() < size:
            entry = int(np.argmin((indices >= 0) & (indices < size)))
            row = entries._reindex_error(checks.bad_element(owner, name, indices, entry, "")).position[0]
            given, expected = f"a vector with the index {indices[entry]:.0f}", f"indices in 0..{size - 1}"
            raise checks.BadElement(owner, name, (row,), given, expected)
        return cls.of(entries, indices.astype(np.int64), size)

    @property
    def rows(self) -> np.ndarray:
        """The row of each value."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def to_dense(self) -> np.ndarray:
        """All numbers, as [rows, size]."""
        sums = np.bincount(self.rows * self.size + self.indices, self._values, len(self) * self.size)
        return sums.reshape(len(self), self.size).astype(self._values.dtype, copy=False)

    def __getitem__(self, index: int) -> np.ndarray:
        """One row with its zeros."""
        values, start = super().__getitem__(index), self._offsets[:-1][index]
        return np.bincount(self.indices[start : start + len(values)], values, self.size)

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        raise TypeError(
            "SparseRows: sparse matrices stand where an array is expected; make one batch of several with "
            "scipy.sparse.vstack, or make them dense"
        )

    def __repr__(self) -> str:
        return f"SparseRows({len(self._values)} values in the shape {self._shape})"

    @property
    def _shape(self) -> tuple[object, ...]:
        return len(self), self.size

    def _with(self, values: np.ndarray) -> "SparseRows":
        return self.of(Sequences._trusted(values, self._offsets), self.indices, self.size)


def from_scipy(owner: str, name: str, value: Any) -> Any:
    """A user's argument, with `SparseRows` in place of each SciPy matrix in it."""
    if isinstance(value, list | tuple) and value and not np.isscalar(value[0]):
        return [from_scipy(owner, name, member) for member in value]
    if not hasattr(value, "tocsr"):
        return value
    if value.ndim > 2:
        raise ValueError(
            f"{owner}: {name} is a sparse array of shape {value.shape}, expected [batch, features]; reshape it, or "
            "pass its toarray()"
        )
    matrix = value.reshape(-1, value.shape[-1]).tocsr()
    entries = Sequences(matrix.data[: matrix.nnz], np.diff(matrix.indptr))
    return SparseRows.checked(owner, name, entries, matrix.indices[: matrix.nnz], matrix.shape[1])
