"""The mean over one axis, which over time gives one vector for each sequence."""

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, like, values_of
from sparkdl_criteria.core.warn import WarnOnce
from sparkdl_criteria.layers.arithmetic import allow_nonfinite
from sparkdl_criteria.layers.base import PADDED, ArraySpec, Layer
from sparkdl_criteria.layers.batches import float_type, float_values
from sparkdl_criteria.layers.shapes import axis_of, checked_dimension, rank_of

_BATCH_AXIS, _TIME_AXIS = 0, 1
_PADDING_WARNING = (
    "Mean: the zeros of a LookupTable's padding count in this mean, so padding changes it; pass ids without padding, "
    "as Sequences or ragged rows, or start a Sequential with that table and put its Mean(2) in it"
)


class Mean(Layer):
    """The mean over one axis. `Mean(2)` turns [batch, time, ...] or `Sequences` into [batch, ...].

    Over time, each sequence is divided by its length, and one without steps is refused. If a `LookupTable` with
    `mask_zero` starts the same `Sequential`, padding at either end of a row is left out. Any other padding from such a
    layer counts, with a warning.

    Parameters
    ----------
    dimension : int
        The axis, counted from 1, or from the end if negative. `Sequences` have batch and time as two axes.
    n_input_dims : int
        The number of axes of one sample. If the input has one more, `dimension` counts from after the batch axis.
    squeeze : bool
        Whether the axis is removed, or stays with length one.

    Examples
    --------
    >>> sdc.Mean(2).forward(sdc.Sequences([[1.0], [3.0], [5.0]], [2, 1])).tolist()
    [[2.0], [5.0]]
    """

    def __init__(self, dimension: int = 1, n_input_dims: int = -1, squeeze: bool = True) -> None:
        self.dimension, self.n_input_dims = checked_dimension(self._name, dimension, n_input_dims)
        self.squeeze = checks.flag(self._name, "squeeze", squeeze)
        self._warn_once = WarnOnce()
        # `Sequential` asks what becomes of the steps in the [batch, time, features] that follow a `LookupTable`.
        axis = axis_of(self.dimension, self.n_input_dims, rank=3)
        self._keeps_steps, self._pools_steps = axis > _TIME_AXIS, axis == _TIME_AXIS

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.rank - self.squeeze, float_type(spec.dtype, checks.FLOAT32))

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, int]:
        axis = self._checked_axis(x, context)
        if axis < rank_of(x) - 1 and any(note is PADDED for note in context.notes.values()):
            self._warn_once(_PADDING_WARNING)
        with allow_nonfinite():
            y = self._mean_of_sequences(x) if isinstance(x, Sequences) and axis == _TIME_AXIS else self._mean(x, axis)
        return y, axis

    def _backward(self, x: Batch, saved: int, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        if not needs_input_grad:
            return None
        shape, grad = values_of(x).shape, values_of(grad_output)
        if isinstance(x, Sequences) and saved == _TIME_AXIS:
            grad = (grad.reshape(len(x), *shape[1:]).T / x.lengths.astype(grad.dtype)).T
            return like(x, np.repeat(grad, x.lengths, axis=0))
        axis = _axis_in_values(x, saved)
        grad = grad.reshape(*shape[:axis], 1, *shape[axis + 1 :]) / shape[axis]
        return like(x, np.repeat(grad, shape[axis], axis))

    def _mean(self, x: Batch, axis: int) -> Batch:
        values, values_axis = float_values(x), _axis_in_values(x, axis)
        if values.shape[values_axis] == 0:
            if axis == _TIME_AXIS:
                self._check_lengths(np.zeros(len(values)))
            raise checks.BadShape(self._name, describe_shape(x), f"a dimension {self.dimension} that is not empty")
        y = values.mean(values_axis, np.float64, keepdims=not self.squeeze)
        return like(x, np.asarray(y, values.dtype))

    def _mean_of_sequences(self, x: Sequences) -> np.ndarray:
        self._check_lengths(x.lengths)
        values = float_values(x)
        sums = np.add.reduceat(values, x._offsets[:-1], dtype=np.float64) if len(x) else values
        y = (sums.T / x.lengths).T.astype(values.dtype, order="C")
        return y if self.squeeze else y[:, None]

    def _checked_axis(self, x: Batch, context: Context) -> int:
        axis = axis_of(self.dimension, self.n_input_dims, rank_of(x))
        if not 0 <= axis < rank_of(x):
            raise checks.BadShape(self._name, describe_shape(x), f"a dimension {self.dimension}")
        if axis == _BATCH_AXIS and (context.batched or isinstance(x, Sequences)):
            expected = "a dimension other than that of the samples; Mean(2) averages over time"
            raise checks.BadShape(self._name, describe_shape(x), expected)
        return axis

    def _check_lengths(self, lengths: np.ndarray) -> None:
        if not lengths.all():
            expected = "a sequence with at least one step that is not padding; filter such rows out"
            raise checks.BadElement(self._name, "the length of input", (int(lengths.argmin()),), 0, expected)


def _axis_in_values(x: Batch, axis: int) -> int:
    """The values of `Sequences` have batch and time in one axis."""
    return axis - 1 if isinstance(x, Sequences) else axis
