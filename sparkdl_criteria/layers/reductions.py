"""The sum, mean or maximum over one axis, which over time gives one vector for each sequence."""

import numpy as np

from sparkdl_criteria.backend.simd.copying import fill_row
from sparkdl_criteria.backend.simd.intrinsics import scratch
from sparkdl_criteria.backend.simd.rows import row_argmax
from sparkdl_criteria.backend.simd.streaming import finish_streams
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, describe_shape, like, values_of
from sparkdl_criteria.layers.along_axis import AlongAxis, resized_shape
from sparkdl_criteria.layers.base import ArraySpec
from sparkdl_criteria.layers.batches import float_type, float_values
from sparkdl_criteria.layers.segments import BLOCK, Segments, block_of, repeat_step, sum_steps
from sparkdl_criteria.layers.shapes import TIME_AXIS, checked_dimension, rank_without_axis


class _Reduction(AlongAxis):
    """Gives floats, and 0 for a sequence without steps."""

    squeeze = True

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        rank = rank_without_axis(self._name, spec) if self.squeeze else spec.rank
        return ArraySpec(rank, float_type(spec.dtype, checks.FLOAT32))

    def _layout(self, x: Batch, context: Context) -> tuple[int, Segments, tuple[int, ...]]:
        """The axis, its segments, and the shape of the output's values."""
        axis = self._checked_axis(x, context)
        segments = Segments.along(x, axis)
        if axis != TIME_AXIS and segments.length == 0:
            raise checks.BadShape(self._name, describe_shape(x), f"a dimension {self._named_axis[0]} that is not empty")
        return axis, segments, resized_shape(x, axis) if self.squeeze else resized_shape(x, axis, 1)


class Sum(_Reduction):
    """The sum over one axis. `Sum(2)` turns [batch, time, ...] or `Sequences` into [batch, ...].

    Over time, a sequence without steps gives 0. Padded ids are treated as by `Mean`.

    Parameters
    ----------
    dimension : int
        The axis, counted from 1, or from the end if negative. `Sequences` have batch and time as two axes.
    n_input_dims : int
        The number of axes of one sample. If the input has one more, `dimension` counts from after the batch axis.
    size_average : bool
        Whether to divide by the number of terms, as `Mean` does.
    squeeze : bool
        Whether the axis is removed, or stays with length one.

    Examples
    --------
    >>> sdc.Sum(2).forward(sdc.Sequences([[1.0], [3.0], [5.0]], [2, 0, 1])).tolist()
    [[4.0], [0.0], [5.0]]
    """

    def __init__(
        self, dimension: int = 1, n_input_dims: int = -1, size_average: bool = False, squeeze: bool = True
    ) -> None:
        self.dimension, self.n_input_dims = checked_dimension(self._name, dimension, n_input_dims)
        self.size_average = checks.flag(self._name, "size_average", size_average)
        self.squeeze = checks.flag(self._name, "squeeze", squeeze)
        super().__init__(self.dimension, self.n_input_dims)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Segments]:
        axis, segments, shape = self._layout(x, context)
        y = sum_steps(segments, float_values(x), shape, self.size_average)
        return y if axis == TIME_AXIS else like(x, y), segments

    def _backward(self, x: Batch, saved: Segments, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        if not needs_input_grad:
            return None
        return like(x, repeat_step(saved, values_of(grad_output), values_of(x).shape, self.size_average))


class Mean(Sum):
    """The mean over one axis. `Mean(2)` turns [batch, time, ...] or `Sequences` into [batch, ...].

    Over time, each sequence is divided by its length, and one without steps gives 0. If a `LookupTable` with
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
    >>> sdc.Mean(2).forward(sdc.Sequences([[1.0], [3.0], [5.0]], [2, 0, 1])).tolist()
    [[2.0], [0.0], [5.0]]
    """

    def __init__(self, dimension: int = 1, n_input_dims: int = -1, squeeze: bool = True) -> None:
        super().__init__(dimension, n_input_dims, True, squeeze)


@parallel_kernel
def _max_forward(
    _: int, start: int, stop: int, segments: Segments, x: np.ndarray, y: np.ndarray, positions: np.ndarray
) -> None:
    peaks, steps_of_peaks = scratch(BLOCK, x), scratch(BLOCK, positions)
    for block in range(start, stop):
        at, steps, columns, to = block_of(segments, block)
        if segments.inner == 1:
            positions[to] = row_argmax(x, at, steps) if steps else 0
            y[to] = x[at + positions[to]] if steps else ZERO
            continue
        for c in range(columns):
            peaks[c], steps_of_peaks[c] = -np.inf if steps else 0.0, 0
        for t in range(steps):
            row = x[at + t * segments.inner :]
            for c in range(columns):
                value, peak, step = row[c], peaks[c], steps_of_peaks[c]
                wins = (value > peak) | ((value != value) & (peak == peak))
                peaks[c], steps_of_peaks[c] = value if wins else peak, t if wins else step
        out, found = y[to:], positions[to:]
        for c in range(columns):
            out[c], found[c] = peaks[c], steps_of_peaks[c]


@parallel_kernel
def _max_backward(
    _: int, start: int, stop: int, segments: Segments, grad_output: np.ndarray, positions: np.ndarray, grad: np.ndarray
) -> None:
    for block in range(start, stop):
        to, steps, columns, at = block_of(segments, block)
        if columns == segments.inner:
            fill_row(ZERO, steps * columns, grad, to)
        else:
            for t in range(steps):
                fill_row(ZERO, columns, grad, to + t * segments.inner)
        for c in range(columns if steps else 0):
            grad[to + positions[at + c] * segments.inner + c] = grad_output[at + c]
    finish_streams()


class Max(_Reduction):
    """The maximum over one axis, which is removed. `Max(2)` turns [batch, time, ...] or `Sequences` into [batch, ...].

    The first of tied maxima gets the gradient, and NaN wins over any number. Over time, a sequence without steps gives
    0. Padded ids are treated as by `Mean`.

    Parameters
    ----------
    dim : int
        The axis, counted from 1, or from the end if negative. `Sequences` have batch and time as two axes.
    num_input_dims : int
        The number of axes of one sample. If the input has one more, `dim` counts from after the batch axis.

    Examples
    --------
    >>> sdc.Max(2).forward(sdc.Sequences([[1.0], [3.0], [-5.0]], [2, 0, 1])).tolist()
    [[3.0], [0.0], [-5.0]]
    """

    def __init__(self, dim: int, num_input_dims: int = -1) -> None:
        self.dim, self.num_input_dims = checked_dimension(self._name, dim, num_input_dims, ("dim", "num_input_dims"))
        super().__init__(self.dim, self.num_input_dims)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, tuple[Segments, np.ndarray]]:
        axis, segments, shape = self._layout(x, context)
        values = float_values(x)
        y = np.empty(shape, values.dtype)
        positions = np.empty(y.size, np.int64)
        segments.run(_max_forward, values.size, values.ravel(), y.ravel(), positions)
        return y if axis == TIME_AXIS else like(x, y), (segments, positions)

    def _backward(
        self, x: Batch, saved: tuple[Segments, np.ndarray], grad_output: Batch, needs_input_grad: bool
    ) -> Batch | None:
        if not needs_input_grad:
            return None
        (segments, positions), grad = saved, values_of(grad_output)
        result = np.empty(values_of(x).shape, grad.dtype)
        segments.run(_max_backward, result.size, grad.ravel(), positions, result.ravel())
        return like(x, result)
