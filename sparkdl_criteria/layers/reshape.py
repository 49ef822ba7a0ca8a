"""Giving each sample another shape, with its numbers in the same order."""

import math
from collections.abc import Iterable

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, like, values_of
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.shapes import (
    TIME_AXIS,
    axis_of,
    checked_axis,
    checked_dimension,
    rank_of,
    rank_without_axis,
)


class Reshape(Layer):
    """Gives each sample another shape, keeping the order of its elements: [batch, ...] to [batch, *size].

    Parameters
    ----------
    size : list of int
        The new shape of one sample.
    batch_mode : bool, optional
        Whether axis 0 counts samples. By default it does, unless the whole input has as many elements as `size` and
        its first axis is longer than 1. On Spark and inside `TimeDistributed` it always does.

    Examples
    --------
    >>> sdc.Reshape([2, 3]).forward(np.ones((4, 6))).shape
    (4, 2, 3)
    """

    _keeps_steps = False

    def __init__(self, size: Iterable[int], batch_mode: bool | None = None) -> None:
        if not isinstance(size, Iterable):
            raise TypeError(f"{self._name}: size is {size!r}, expected a list of lengths, such as [{size!r}]")
        self.size = [checks.whole_number(self._name, f"size[{k}]", length) for k, length in enumerate(size)]
        self.batch_mode = None if batch_mode is None else checks.flag(self._name, "batch_mode", batch_mode)

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(1 + len(self.size), spec.dtype)

    def _forward(self, x: Batch, context: Context) -> tuple[np.ndarray, None]:
        count = math.prod(self.size)
        if isinstance(x, Sequences):
            expected = f"samples of {count} numbers each; to reshape each step, put the layer in a TimeDistributed"
            raise checks.BadShape(self._name, describe_shape(x), expected)
        if context.batched and self.batch_mode is False:
            raise ValueError(f"{self._name}: batch_mode is False, but here the input is always a batch; leave it out")
        batched = self.batch_mode
        if batched is None:
            batched = context.batched or x.size != count or x.shape[:1] == (1,)
        batch_shape = x.shape[:1] if batched else ()
        if math.prod(x.shape[len(batch_shape) :]) != count:
            raise checks.BadShape(self._name, x.shape, f"{count} numbers{' per sample' * batched} for size {self.size}")
        return x.reshape((*batch_shape, *self.size)), None

    def _backward(self, x: np.ndarray, saved: None, grad_output: np.ndarray, needs_input_grad: bool) -> np.ndarray:
        return grad_output.reshape(x.shape)


class _UnitAxis(Layer):
    """Removes or adds an axis of length one."""

    def _backward(self, x: Batch, saved: None, grad_output: Batch, needs_input_grad: bool) -> Batch:
        return like(x, values_of(grad_output).reshape(values_of(x).shape))


class Squeeze(_UnitAxis):
    """Removes an axis of length one. Any other length is an error, so the number of axes never depends on the data.

    Parameters
    ----------
    dim : int
        The axis, counted from 1, or from the end if negative. `Sequences` have batch and time as two axes, which stay.
    num_input_dims : int
        The number of axes of one sample. If the input has one more, `dim` counts from after the batch axis.

    Examples
    --------
    >>> sdc.Squeeze(-1).forward(np.ones((4, 1))).shape
    (4,)
    """

    def __init__(self, dim: int, num_input_dims: int = -1) -> None:
        self.dim, self.num_input_dims = checked_dimension(self._name, dim, num_input_dims, ("dim", "num_input_dims"))
        self._keeps_steps = axis_of(self.dim, self.num_input_dims, rank=3) > TIME_AXIS

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(rank_without_axis(self._name, spec), spec.dtype)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, None]:
        axis, values = checked_axis(self._name, x, context, self.dim, self.num_input_dims), values_of(x)
        if isinstance(x, Sequences) and axis == TIME_AXIS:
            raise checks.BadShape(self._name, describe_shape(x), "an axis other than time; Select(2, 1) takes a step")
        if values.shape[values_axis := axis - isinstance(x, Sequences)] != 1:
            raise checks.BadShape(self._name, describe_shape(x), f"a length of 1 in dimension {axis + 1}")
        return like(x, values.squeeze(values_axis)), None


class Unsqueeze(_UnitAxis):
    """Adds an axis of length one. `Unsqueeze(-1)` turns single numbers into vectors of one feature.

    Parameters
    ----------
    pos : int
        The place of the new axis in the output, counted from 1, or from the end if negative. In `Sequences` it must
        come after batch and time.
    num_input_dims : int
        The number of axes of one sample. If the input has one more, `pos` counts from after the batch axis.

    Examples
    --------
    >>> sdc.Unsqueeze(2).forward(np.ones((4, 3))).shape
    (4, 1, 3)
    """

    def __init__(self, pos: int, num_input_dims: int = -1) -> None:
        self.pos, self.num_input_dims = checked_dimension(self._name, pos, num_input_dims, ("pos", "num_input_dims"))
        self._keeps_steps = self._axis(rank=3) > TIME_AXIS

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.rank + 1, spec.dtype)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, None]:
        rank, ragged, values = rank_of(x), isinstance(x, Sequences), values_of(x)
        axis, first = self._axis(rank), 2 if ragged else int(context.batched)
        if not first <= axis <= rank:
            after = ("", ", after the samples", ", after the samples and their steps")[first]
            expected = f"room for a new axis at pos {self.pos}; this input has it in {first + 1}..{rank + 1}{after}"
            raise checks.BadShape(self._name, describe_shape(x), expected)
        return like(x, values.reshape(*values.shape[: axis - ragged], 1, *values.shape[axis - ragged :])), None

    def _axis(self, rank: int) -> int:
        return axis_of(self.pos, self.num_input_dims, rank) + (self.pos < 0)
