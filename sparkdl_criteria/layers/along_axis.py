"""The base of the layers that work along one axis, which may be time."""

from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, values_of
from sparkdl_criteria.core.warn import WarnOnce
from sparkdl_criteria.layers.base import PADDED, Layer
from sparkdl_criteria.layers.shapes import TIME_AXIS, axis_of, checked_axis, rank_of


class AlongAxis(Layer):
    """A layer that removes an axis, or changes its length."""

    #: Whether one step is left of the axis, so that over time each sequence gives one output.
    _reduces = True

    def __init__(self, dimension: int, n_input_dims: int) -> None:
        """Both arguments have been checked."""
        self._named_axis, self._warn_once = (dimension, n_input_dims), WarnOnce()
        # `Sequential` asks what becomes of the steps in the [batch, time, features] that follow a `LookupTable`.
        axis = axis_of(dimension, n_input_dims, rank=3)
        self._keeps_steps = axis > TIME_AXIS
        self._pools_steps = axis == TIME_AXIS and self._reduces
        self._mixes_steps = axis == TIME_AXIS and not self._reduces

    def _checked_axis(self, x: Batch, context: Context) -> int:
        """The axis in `x`, counted from 0. It warns if that axis holds padding."""
        axis = checked_axis(self._name, x, context, *self._named_axis)
        if context.notes and axis < rank_of(x) - 1 and any(note is PADDED for note in context.notes.values()):
            self._warn_once(
                f"{self._name}: the zeros of a LookupTable's padding count as steps here, so padding changes the "
                "result; pass ids without padding, as Sequences or ragged rows, or start a Sequential with that table "
                "and put its Mean, Sum, Max or Select over time in it"
            )
        return axis


def resized_shape(x: Batch, axis: int, *length: int) -> tuple[int, ...]:
    """The shape of the values once the axis has another length, or without the axis. Over time it is an array's."""
    shape = values_of(x).shape
    if isinstance(x, Sequences):
        if axis == TIME_AXIS:
            return len(x), *length, *shape[1:]
        axis -= 1
    return *shape[:axis], *length, *shape[axis + 1 :]
