"""The softmax along any axis. The backward pass computes it again, since the output belongs to the caller."""

import numpy as np

from sparkdl_criteria.backend.compiler import interleave
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, scratch
from sparkdl_criteria.backend.simd.rows import row_exp_sum, row_max, row_scale, row_softmax_grad
from sparkdl_criteria.backend.simd.vector_math import ZERO, exp_nonpositive
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, describe_shape, like, values_of
from sparkdl_criteria.layers.along_axis import AlongAxis
from sparkdl_criteria.layers.batches import float_values, has_features
from sparkdl_criteria.layers.segments import BLOCK, Segments, block_of
from sparkdl_criteria.layers.shapes import checked_axis_number, feature_axis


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
def _exp_of_columns(x: np.ndarray, steps: int, columns: int, pitch: int, out: np.ndarray, totals: np.ndarray) -> None:
    """Write exp(x - the column's maximum) to `out`, and the sum of each column to `totals`."""
    peaks = scratch(BLOCK, x)
    for c in range(columns):
        peaks[c], totals[c] = -np.inf, 0.0
    for t in range(steps):
        row = x[t * pitch :]
        for c in range(columns):
            value, peak = row[c], peaks[c]
            peaks[c] = value if value > peak else peak
    for t in range(steps):
        row, terms = x[t * pitch :], out[t * pitch :]
        for c in range(columns):
            terms[c] = term = exp_nonpositive(row[c] - peaks[c])
            totals[c] += term
            interleave()


@parallel_kernel
def _softmax_of_columns(
    _: int, start: int, stop: int, segments: Segments, x: np.ndarray, grad_output: np.ndarray, out: np.ndarray
) -> None:
    totals, dots, pitch = scratch(BLOCK, 0.0), scratch(BLOCK, 0.0), segments.inner
    scales, means = scratch(BLOCK, x), scratch(BLOCK, x)
    for block in range(start, stop):
        at, steps, columns = block_of(segments, block)[:3]
        _exp_of_columns(x[at:], steps, columns, pitch, out[at:], totals)
        for c in range(columns):
            scales[c], dots[c] = 1 / totals[c], 0.0
        if not len(grad_output):
            for t in range(steps):
                terms = out[at + t * pitch :]
                for c in range(columns):
                    terms[c] *= scales[c]
            continue
        for t in range(steps):
            terms, grad = out[at + t * pitch :], grad_output[at + t * pitch :]
            for c in range(columns):
                product = grad[c] * terms[c]
                dots[c] += ZERO if grad[c] == ZERO else product
        for c in range(columns):
            means[c] = 0.0 if dots[c] == 0 else dots[c] / totals[c]
        for t in range(steps):
            terms, grad = out[at + t * pitch :], grad_output[at + t * pitch :]
            for c in range(columns):
                centred, probability = grad[c] - means[c], terms[c] * scales[c]
                terms[c] = ZERO if centred == ZERO else centred * probability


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

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Segments]:
        if self.dimension is None and not has_features(x, context):
            raise checks.BadShape(self._name, describe_shape(x), "an axis of classes; over time, pass dimension=2")
        axis = self._checked_axis(x, context) if self.dimension else feature_axis(self._name, x)
        segments, values = Segments.along(x, axis), float_values(x)
        return like(x, _run(segments, values, values.ravel()[:0])), segments

    def _backward(self, x: Batch, saved: Segments, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        if not needs_input_grad:
            return None
        grad = values_of(grad_output)
        return like(x, _run(saved, values_of(x).astype(grad.dtype, copy=False), grad.ravel()))


def _run(segments: Segments, x: np.ndarray, grad_output: np.ndarray) -> np.ndarray:
    out, kernel = np.empty(x.shape, x.dtype), _softmax_of_rows if segments.inner == 1 else _softmax_of_columns
    segments.run(kernel, x.size, x.ravel(), grad_output, out.ravel())
    return out
