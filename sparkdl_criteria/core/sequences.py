"""A batch of sequences of different lengths, stored without padding."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.devices import Holder, is_on_gpu


class Sequences(Holder):
    """A batch of sequences of different lengths, laid end to end without padding.

    Layers and time-distributed criteria take this wherever they take [batch, time, ...], and return `Sequences` for
    it. `batch[i]` is the array of sequence i.

    Parameters
    ----------
    values : array-like of shape [steps of all sequences, ...]
    lengths : array-like of int, of shape [batch]
        The number of steps of each sequence. They add up to `len(values)`.

    Examples
    --------
    >>> batch = sdc.Sequences([5, 6, 7, 8], lengths=[3, 1])
    >>> batch[1]
    array([8])
    >>> batch.to_padded()
    array([[5, 6, 7],
           [8, 0, 0]])
    """

    __slots__ = ("_offsets", "_values")

    def __init__(self, values: ArrayLike, lengths: ArrayLike) -> None:
        on_gpu = hasattr(values, "shape") and is_on_gpu(values)
        self._values = values if on_gpu else checks.numeric("Sequences", "values", values)
        if self._values.ndim == 0:
            raise ValueError("Sequences: values is one number, expected the steps of all sequences along axis 0")
        self._offsets = offsets_of(_checked_lengths(lengths, len(self._values)))
        if self._offsets[-1] != len(self._values):
            raise ValueError(
                f"Sequences: lengths add up to {self._offsets[-1]}, but values has {len(self._values)} steps"
            )

    @classmethod
    def from_list(cls, sequences: Iterable[ArrayLike]) -> "Sequences":
        """Join a list of sequences.

        Parameters
        ----------
        sequences : iterable of array-like
            Each of shape [time, ...]. They may differ only in time.
        """
        arrays = [checks.numeric("Sequences", f"sequence {i}", sequence) for i, sequence in enumerate(sequences)]
        filled = [array for array in arrays if array.shape != (0,)]
        for i, array in enumerate(arrays):
            if array.ndim == 0:
                raise ValueError(f"Sequences: sequence {i} is one number, expected an array of steps")
            if array.shape != (0,) and array.shape[1:] != filled[0].shape[1:]:
                raise ValueError(
                    f"Sequences: sequence {i} has steps of shape {array.shape[1:]}, earlier ones {filled[0].shape[1:]}"
                )
        return cls(np.concatenate(filled) if filled else np.empty(0), [len(array) for array in arrays])

    @classmethod
    def from_padded(cls, padded: ArrayLike, lengths: ArrayLike) -> "Sequences":
        """Drop the padding of a rectangular batch.

        Parameters
        ----------
        padded : array-like of shape [batch, time, ...]
        lengths : array-like of int, of shape [batch]
            How many steps to keep from the start of each row.
        """
        array = checks.numeric("Sequences", "padded", padded)
        if array.ndim < 2 or np.shape(lengths) != array.shape[:1]:
            raise ValueError(
                f"Sequences: padded has shape {array.shape} and lengths {np.shape(lengths)}, "
                "expected [batch, time, ...] and [batch]"
            )
        counts = _checked_lengths(lengths, array.shape[1])
        return cls(array[np.arange(array.shape[1]) < counts[:, None]], counts)

    def to_padded(self, padding_value: float = 0) -> np.ndarray:
        """The batch as one array of shape [batch, longest length, ...].

        Parameters
        ----------
        padding_value : float, default 0
            What fills each row after the end of its sequence.
        """
        lengths, values = self.lengths, checks.numeric("Sequences", "values", self._values)
        dtype = np.result_type(values.dtype, np.min_scalar_type(padding_value))
        padded = np.full((len(self), lengths.max(initial=0), *self._values.shape[1:]), padding_value, dtype)
        padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
        return padded

    @property
    def values(self) -> np.ndarray:
        """The steps of all sequences, in order."""
        return self._values

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each sequence."""
        return self._offsets[1:] - self._offsets[:-1]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        if isinstance(index, slice):
            raise TypeError("Sequences: the index is a slice, expected one number; from_list joins several sequences")
        index = range(len(self))[index]
        return self._values[self._offsets[index] : self._offsets[index + 1]]

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        raise TypeError("Sequences: this is not a rectangular array; use its values, or to_padded()")

    def __repr__(self) -> str:
        return f"Sequences(values={self._values!r}, lengths={self.lengths!r})"

    @classmethod
    def _trusted(cls, values: np.ndarray, offsets: np.ndarray) -> "Sequences":
        """For int64 offsets that this package made itself, rising from 0 to `len(values)`."""
        sequences = cls.__new__(cls)
        sequences._values, sequences._offsets = values, offsets
        return sequences

    @property
    def _shape(self) -> tuple[object, ...]:
        """With "time" for the axis of varying length."""
        return len(self), "time", *self._values.shape[1:]

    def _with(self, values: np.ndarray) -> "Sequences":
        """The same lengths around other values."""
        return self._trusted(values, self._offsets)

    def _steps(self) -> np.ndarray:
        """For each value, its time step within its sequence."""
        return np.arange(len(self._values)) - np.repeat(self._offsets[:-1], self.lengths)

    def _reindex_error(self, error: checks.BadElement) -> checks.BadElement:
        """Turn a position in `values` into one of [sequence, step, ...]."""
        row = int(np.searchsorted(self._offsets, error.position[0], side="right")) - 1
        return error.at(row, error.position[0] - int(self._offsets[row]), *error.position[1:])


Batch = np.ndarray | Sequences


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each sequence starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def as_sequences(batch: Batch) -> Sequences:
    """A view of [batch, time, ...] as sequences of equal length."""
    if isinstance(batch, Sequences):
        return batch
    rows, steps, *rest = batch.shape
    return Sequences._trusted(batch.reshape(rows * steps, *rest), np.arange(rows + 1, dtype=np.int64) * steps)


def values_of(batch: Batch) -> np.ndarray:
    """The array that holds the numbers."""
    return batch._values if isinstance(batch, Sequences) else batch


def like(batch: Batch, values: np.ndarray) -> Batch:
    """`values`, with the lengths of `batch` if it has any."""
    return batch._with(values) if isinstance(batch, Sequences) else values


def describe_shape(batch: Batch) -> str:
    """The shape for messages, with "time" for an axis of varying length."""
    if isinstance(batch, Sequences):
        return f"({', '.join(map(str, batch._shape))})"
    return str(batch.shape)


def same_layout(first: Batch, second: Batch) -> bool:
    """Whether two batches are of one kind and have the same shape and lengths."""
    if isinstance(first, Sequences) and isinstance(second, Sequences):
        return first._shape == second._shape and np.array_equal(first._offsets, second._offsets)
    return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and first.shape == second.shape


def _checked_lengths(lengths: ArrayLike, longest: int) -> np.ndarray:
    counts = checks.numeric("Sequences", "lengths", lengths)
    if counts.ndim != 1:
        raise ValueError(f"Sequences: lengths has shape {counts.shape}, expected one number per sequence")
    wrong = np.flatnonzero(~((counts >= 0) & (counts <= longest) & (counts == np.floor(counts))))
    if len(wrong):
        raise checks.bad_element("Sequences", "lengths", counts, wrong[0], f"a whole number in 0..{longest}")
    return counts.astype(np.int64)
