"""The softmax along any axis. The backward pass computes it again, since the output belongs to the caller."""

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, scratch
from sparkdl_criteria.backend.simd.rows import TERMS_PER_LANE, row_exp_sum, row_max, row_scale, row_softmax_grad
from sparkdl_criteria.backend.simd.vector_math import ZERO, exp_nonpositive
from sparkdl_criteria.backend.simd.vectors import load, load_part, splat, store, store_part, where, width
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, describe_shape, like, values_of
from sparkdl_criteria.layers.along_axis import AlongAxis
from sparkdl_criteria.layers.batches import float_values, has_features
from sparkdl_criteria.layers.segments import BLOCK, Segments, block_of
from sparkdl_criteria.layers.shapes import checked_axis_number, feature_axis

#: The segments. If they have several columns, also the maximum of each and the inverse of its sum, as two rows.
_Saved = tuple[Segments, np.ndarray]


@parallel_kernel
def _softmax_of_rows(
    _: int, start: int, stop: int, segments: Segments, x: np.ndarray, grad_output: np.ndarray, out: np.ndarray
) -> None:
    """For segments of one column. An empty `grad_output` asks for the forward pass."""
    for block in range(start, stop):
        at, size = block_of(segments, block)[:2]
        if size:
            total = row_exp_sum(x, at, size, row_max(x, at, size), out, at, out, at + size)
            if len(grad_output):
                row_softmax_grad(out, at, size, total, grad_output)
            else:
                row_scale(out, at, size, as_type_of(1 / total, x), out, at)


@helper
def _carry(parts: np.ndarray, totals: np.ndarray, columns: int, step: int, steps: int) -> None:
    """After every few steps, and after the last, move the sums in the input's type to those in float64."""
    if (step + 1) % TERMS_PER_LANE == 0 or step + 1 == steps:
        for c in range(columns):
            totals[c], parts[c] = totals[c] + parts[c], ZERO


@parallel_kernel
def _columns_forward(
    _: int, start: int, stop: int, segments: Segments, statistics: np.ndarray, x: np.ndarray, y: np.ndarray
) -> None:
    peaks, parts, totals, lanes = scratch(BLOCK, x), scratch(BLOCK, x), scratch(BLOCK, 0.0), width(x)
    for block in range(start, stop):
        first, steps, columns, column = block_of(segments, block)
        for c in range(columns + -columns % lanes):
            peaks[c], parts[c], totals[c] = -np.inf, ZERO, 0.0
        for t in range(steps):
            at = first + t * segments.inner
            for c in range(0, columns, lanes):
                value, peak = load_part(x, at + c, columns - c, 0), load(peaks, c)
                store(peaks, c, where(value > peak, value, peak))
        for t in range(steps):
            at = first + t * segments.inner
            for c in range(0, columns, lanes):
                term = exp_nonpositive(load_part(x, at + c, columns - c, 0) - load(peaks, c))
                store_part(y, at + c, columns - c, term)
                store(parts, c, load(parts, c) + term)
            _carry(parts, totals, columns, t, steps)
        maxima, scales = statistics[0, column:], statistics[1, column:]
        for c in range(columns):
            maxima[c], scales[c] = peaks[c], 1 / totals[c]
        for t in range(steps):
            terms = y[first + t * segments.inner :]
            for c in range(columns):
                terms[c] *= scales[c]


@parallel_kernel
def _columns_backward(
    _: int,
    start: int,
    stop: int,
    segments: Segments,
    statistics: np.ndarray,
    x: np.ndarray,
    grad_output: np.ndarray,
    out: np.ndarray,
) -> None:
    """Zeros in `grad_output` cancel even NaN."""
    parts, dots, lanes, zero = scratch(BLOCK, x), scratch(BLOCK, 0.0), width(x), splat(0, x)
    for block in range(start, stop):
        first, steps, columns, column = block_of(segments, block)
        maxima, scales = statistics[0, column:], statistics[1, column:]
        for c in range(columns + -columns % lanes):
            parts[c], dots[c] = ZERO, 0.0
        for t in range(steps):
            at = first + t * segments.inner
            for c in range(0, columns, lanes):
                rest = columns - c
                term = exp_nonpositive(load_part(x, at + c, rest, 0) - load_part(maxima, c, rest, 0))
                probability, grad = term * load_part(scales, c, rest, 0), load_part(grad_output, at + c, rest, 0)
                store_part(out, at + c, rest, probability)
                store(parts, c, load(parts, c) + where(grad != zero, grad * probability, zero))
            _carry(parts, dots, columns, t, steps)
        for c in range(columns):
            parts[c] = dots[c]
        for t in range(steps):
            row, grads = out[first + t * segments.inner :], grad_output[first + t * segments.inner :]
            for c in range(columns):
                centred, share = grads[c] - parts[c], row[c]
                row[c] = ZERO if centred == ZERO else centred * share


class SoftMax(AlongAxis):
    """exp(x) / sum(exp(x)) along the last axis. With four axes or more it is along the second, the channels.

    Parameters
    ----------
    dimension : int, optional
        Another axis, counted from 1, or from the end if negative. With 2, the real steps of each sequence share the
        probability, as the weights of attention do.

    Examples
    --------
    >>> sdc.SoftMax().forward([[0.0, np.log(3)]])
    array([[0.25, 0.75]])
    >>> sdc.SoftMax(dimension=2).forward(sdc.Sequences([5.0, 5.0, 1.0], [2, 1])).values
    array([0.5, 0.5, 1. ])
    """

    _reduces = False

    def __init__(self, *, dimension: int | None = None) -> None:
        self.dimension = None if dimension is None else checked_axis_number(self._name, "dimension", dimension)
        super().__init__(self.dimension or -1, -1)
        # After a plain vector of ids, dimension 2 is the features, so `Sequential` must not read it as one sequence.
        self._keeps_steps, self._mixes_steps = True, False

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, _Saved]:
        if self.dimension is None and not has_features(x, context):
            raise checks.BadShape(self._name, describe_shape(x), "an axis of classes; over time, pass dimension=2")
        axis = self._checked_axis(x, context) if self.dimension else feature_axis(self._name, x)
        segments, values = Segments.along(x, axis), float_values(x)
        y, flat = np.empty(values.shape, values.dtype), values.ravel()
        statistics = np.empty((2, segments.outer * segments.inner if segments.inner > 1 else 0), y.dtype)
        if segments.inner == 1:
            segments.run(_softmax_of_rows, y.size, flat, flat[:0], y.ravel())
        else:
            segments.run(_columns_forward, y.size, statistics, flat, y.ravel())
        return like(x, y), (segments, statistics)

    def _backward(self, x: Batch, saved: _Saved, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        if not needs_input_grad:
            return None
        (segments, statistics), grad = saved, values_of(grad_output)
        result = np.empty(grad.shape, grad.dtype)
        arrays = values_of(x).astype(grad.dtype, copy=False).ravel(), grad.ravel(), result.ravel()
        if segments.inner == 1:
            segments.run(_softmax_of_rows, grad.size, *arrays)
        else:
            segments.run(_columns_backward, grad.size, statistics, *arrays)
        return like(x, result)
