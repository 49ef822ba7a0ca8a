"""The mean over one axis, which over time gives one vector for each sequence."""

from typing import Any

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, like, values_of
from sparkdl_criteria.core.warn import WarnOnce
from sparkdl_criteria.layers.base import PADDED, ArraySpec, Layer, float_type, float_values
from sparkdl_criteria.layers.linear import quietly

_COUNTS_PADDING = (
    "Mean: the zeros of a LookupTable's padding count in this mean, so padding changes it; pass ids without padding, "
    "as Sequences or ragged rows, or start a Sequential with that table and put its Mean(2) in it"
)


class Mean(Layer):
    """The mean over one axis. `Mean(2)` turns [batch, time, ...] or `Sequences` into [batch, ...].

    It then averages each sequence's own steps. If a `LookupTable` with `mask_zero` starts the same `Sequential`,
    padding at either end of a row is left out; any other padding of such a table counts, with a warning. A sequence
    without steps has no mean, and is refused.

    Args:
        dimension: The axis, counted from 1, or from the end if negative. `Sequences` have batch and time as two axes.
        n_input_dims: The number of axes of one sample. If the input has one more, the count starts after the batch.
        squeeze: Whether the axis is removed, or stays with length one.

    Example:
        >>> Mean(2).forward(Sequences([[1.0], [3.0], [5.0]], [2, 1])).tolist()
        [[2.0], [5.0]]
    """

    def __init__(self, dimension: int = 1, n_input_dims: int = -1, squeeze: bool = True) -> None:
        self.dimension = checks.whole_number(self._name, "dimension", dimension, -64, 64)
        self.n_input_dims = checks.whole_number(self._name, "n_input_dims", n_input_dims, -1, 64)
        self.squeeze = checks.flag(self._name, "squeeze", squeeze)
        if self.dimension == 0:
            raise ValueError(f"{self._name}: dimension is 0, expected an axis counted from 1, or -1 for the last")
        self._warn_once = WarnOnce()
        # For the [batch, time, features] that follow a lookup table.
        self._keeps_steps, self._pools_steps = self._axis(3) > 1, self._axis(3) == 1

    def _axis(self, rank: int) -> int:
        """Counted from 0."""
        return rank + self.dimension if self.dimension < 0 else self.dimension - 1 + (0 < self.n_input_dims == rank - 1)

    def _infer_output(self, kind: ArraySpec) -> ArraySpec:
        return ArraySpec(kind.rank - self.squeeze, float_type(kind.dtype, checks.FLOAT32))

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        values, ragged = float_values(x), isinstance(x, Sequences)
        axis = self._axis(values.ndim + ragged)
        if not 0 <= axis < values.ndim + ragged:
            raise checks.BadShape(self._name, describe_shape(x), f"a dimension {self.dimension}")
        if axis == 0 and (context.batched or ragged):
            expected = "a dimension other than that of the samples; Mean(2) averages over time"
            raise checks.BadShape(self._name, describe_shape(x), expected)
        if axis < values.ndim + ragged - 1 and any(note is PADDED for note in context.notes.values()):
            self._warn_once(_COUNTS_PADDING)
        if isinstance(x, Sequences) and axis == 1:
            self._require_steps(x.lengths)
            with quietly():
                sums = np.add.reduceat(values, x._offsets[:-1], dtype=np.float64) if len(x) else values
                y = (sums.T / x.lengths).T.astype(values.dtype, order="C")
            return (y if self.squeeze else y[:, None]), axis
        if not values.shape[axis - ragged]:
            self._require_steps(np.zeros(len(values) if axis == 1 else 0))
            raise checks.BadShape(self._name, describe_shape(x), f"a dimension {self.dimension} that is not empty")
        with quietly():
            y = values.mean(axis - ragged, np.float64, keepdims=not self.squeeze)
        return like(x, np.asarray(y, values.dtype)), axis

    def _backward(self, x: Batch, saved: int, gradient: Batch, wanted: bool) -> Batch | None:
        if not wanted:
            return None
        shape, grad_output = values_of(x).shape, values_of(gradient)
        if isinstance(x, Sequences) and saved == 1:
            shares = grad_output.reshape(len(x), *shape[1:]).T / x.lengths.astype(grad_output.dtype)
            return x._with(np.repeat(shares.T, x.lengths, 0))
        axis = saved - isinstance(x, Sequences)
        shares = grad_output.reshape(*shape[:axis], 1, *shape[axis + 1 :]) / shape[axis]
        return like(x, np.repeat(shares, shape[axis], axis))

    def _require_steps(self, lengths: np.ndarray) -> None:
        if not lengths.all():
            expected = "a sequence with at least one step that is not padding; filter such rows out"
            raise checks.BadElement(self._name, "the length of input", (int(lengths.argmin()),), 0, expected)
