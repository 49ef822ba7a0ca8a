"""Scaling vectors to a norm of 1. Sums are formed in float64, so no power of a float32 overflows."""

import math
import sys

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.compiler import interleave
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, from_bits, to_bits
from sparkdl_criteria.backend.simd.vector_math import ONE, ZERO, exp, log, sign
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, describe_shape, like, values_of
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.batches import float_values, has_features
from sparkdl_criteria.layers.shapes import feature_axis, rank_of
from sparkdl_criteria.layers.transpose import permuted

#: BigDL's p for the maximum norm. Unlike infinity, JSON can hold it.
_MAXIMUM = sys.float_info.max


@helper
def _largest(row: np.ndarray) -> float:
    """The greatest size of a number, or NaN. Sizes have the order of their bits, whose maximum vectorises."""
    best = to_bits(abs(row[0]))
    for c in range(len(row)):
        best = max(best, to_bits(abs(row[c])))
    return from_bits(best, row[0])


@helper
def _power(fraction: float, p: float, row: np.ndarray) -> float:
    """fraction^p for a fraction in (0, 1], computed in the type of `row`. It is 0 at 0, whatever p is."""
    base = as_type_of(fraction, row)
    power = exp(as_type_of(p, row) * log(base))
    return ZERO if base == ZERO else ONE if base >= ONE else power


@helper
def _norm(row: np.ndarray, p: float, eps: float) -> float:
    total = 0.0
    if p == 2:
        for c in range(len(row)):
            total = accumulate(total, np.float64(row[c]) * np.float64(row[c]))
        return math.sqrt(total + eps)
    if p == 1:
        for c in range(len(row)):
            total = accumulate(total, abs(row[c]))
        return total + eps
    largest = np.float64(_largest(row))
    if p == _MAXIMUM:
        return largest + eps
    # Powers are taken relative to the largest term, of which eps is one, so that a large p overflows nothing.
    root_of_eps = eps ** (1 / p)
    unit = max(largest, root_of_eps)
    if unit == 0:
        return 0.0
    for c in range(len(row)):
        total = accumulate(total, _power(abs(row[c]) / unit, p, row))
        interleave()
    return unit * (total + (root_of_eps / unit) ** p) ** (1 / p)


@parallel_kernel
def _normalize_forward(
    _: int, start: int, stop: int, x: np.ndarray, p: float, eps: float, y: np.ndarray, inverse_norms: np.ndarray
) -> None:
    for k in range(start, stop):
        row, out, norm = x[k], y[k], _norm(x[k], p, eps)
        inverse_norms[k] = inverse = 0.0 if norm == 0 else 1 / norm
        for c in range(len(row)):
            out[c] = row[c] * inverse


@parallel_kernel
def _normalize_backward(
    _: int,
    start: int,
    stop: int,
    x: np.ndarray,
    p: float,
    inverse_norms: np.ndarray,
    grad_output: np.ndarray,
    grad_input: np.ndarray,
) -> None:
    """(grad - (grad · y) * the derivative of the norm) / norm. That derivative is sign(y) |y|^(p - 1)."""
    for k in range(start, stop):
        row, grad, out, inverse, dot = x[k], grad_output[k], grad_input[k], inverse_norms[k], 0.0
        for c in range(len(row)):
            product = np.float64(grad[c]) * row[c]
            dot = accumulate(dot, 0.0 if grad[c] == ZERO else product)
        along = dot * inverse
        if dot == 0 or p == _MAXIMUM:
            for c in range(len(row)):
                out[c] = 0.0 if grad[c] == ZERO else grad[c] * inverse
            if dot != 0:
                peak, largest = 0, _largest(row)
                while peak + 1 < len(row) and abs(row[peak]) != largest:
                    peak += 1
                out[peak] = (grad[peak] - along * sign(row[peak])) * inverse
        elif p == 2:
            for c in range(len(row)):
                out[c] = (grad[c] - along * (row[c] * inverse)) * inverse
        elif p == 1:
            for c in range(len(row)):
                out[c] = (grad[c] - along * sign(row[c])) * inverse
        else:
            for c in range(len(row)):
                slope = sign(row[c]) * _power(abs(row[c]) * inverse, p - 1, row)
                out[c] = (grad[c] - along * slope) * inverse
                interleave()


class Normalize(Layer):
    """x / (sum(|x|^p) + eps)^(1 / p) along the last axis. With four axes or more it is along the second, the channels.

    A vector of zeros stays one. The derivative of |x|^p at 0 is taken as 0.

    Parameters
    ----------
    p : float
        The norm, above 0. Infinity gives x / (max(|x|) + eps).
    eps : float
        Keeps the divisor above 0.

    Examples
    --------
    >>> sdc.Normalize(2).forward([[3.0, 4.0], [0.0, 0.0]]).round(4).tolist()
    [[0.6, 0.8], [0.0, 0.0]]
    """

    def __init__(self, p: float, eps: float = 1e-10) -> None:
        self.p = min(checks.real_number(self._name, "p", p, "(0, inf]"), _MAXIMUM)
        self.eps = checks.real_number(self._name, "eps", eps, "[0, inf)")

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, np.ndarray]:
        if not has_features(x, context) or (values := _features_last(self._name, x, float_values(x))).shape[-1] == 0:
            raise checks.BadShape(self._name, describe_shape(x), "an axis of features")
        rows = values.reshape(-1, values.shape[-1])
        y, inverse_norms, chunks = (
            np.empty(rows.shape, rows.dtype),
            np.empty(len(rows)),
            parallel.chunk_count(*rows.shape),
        )
        parallel.parallel_for(_normalize_forward, len(rows), chunks, rows, self.p, self.eps, y, inverse_norms)
        return _in_layout_of(x, y.reshape(values.shape)), inverse_norms

    def _backward(self, x: Batch, saved: np.ndarray, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        if not needs_input_grad:
            return None
        grad = _features_last(self._name, x, values_of(grad_output))
        shape = len(saved), grad.shape[-1]
        rows = _features_last(self._name, x, values_of(x).astype(grad.dtype, copy=False)).reshape(shape)
        result, chunks = np.empty(shape, grad.dtype), parallel.chunk_count(*shape)
        parallel.parallel_for(_normalize_backward, len(rows), chunks, rows, self.p, saved, grad.reshape(shape), result)
        return _in_layout_of(x, result.reshape(grad.shape))


def _features_last(owner: str, x: Batch, values: np.ndarray) -> np.ndarray:
    return values if feature_axis(owner, x) == rank_of(x) - 1 else permuted(values, (0, *range(2, values.ndim), 1))


def _in_layout_of(x: Batch, values: np.ndarray) -> Batch:
    """The inverse of `_features_last`."""
    last = values.ndim - 1
    return permuted(values, (0, last, *range(1, last))) if last >= 3 else like(x, values)
