"""Layer normalisation. Each row has its own statistics, so nothing passes between rows or workers."""

import math

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.compiler import CACHE_LINE
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, prefetch
from sparkdl_criteria.backend.simd.rows import TERMS_PER_LANE
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.simd.vectors import load, load_part, splat, store, store_part, sum_of, where, width
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.core.sequences import Batch, describe_shape, like, values_of
from sparkdl_criteria.layers.arithmetic import allow_nonfinite
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.batches import float_type, float_values, has_features
from sparkdl_criteria.layers.normalization.initial import ones, zeros

# Each chunk of the backward pass has its own sums for the weights, so it should have many rows.
_MIN_CHUNK_ROWS = 32


@parallel_kernel
def _layer_norm_forward(
    _: int,
    start: int,
    stop: int,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    eps: float,
    y: np.ndarray,
    statistics: np.ndarray,
) -> None:
    """`statistics` gets each row's rounded mean, what that leaves of the mean in deviations, and 1 / deviation."""
    size = x.shape[1]
    for k in range(start, stop):
        row, out = x[k], y[k]
        # Measured from a number of the row, the two sums cannot cancel by more than a factor of its size.
        origin, total, squares = np.float64(row[0]), 0.0, 0.0
        for c in range(size):
            distance = row[c] - origin
            total, squares = accumulate(total, distance), accumulate(squares, distance * distance)
        shift = total / size
        variance = squares / size - shift * shift + eps
        mean = as_type_of(origin + shift, x)
        inverse = 0.0 if variance <= 0 else 1 / math.sqrt(variance)
        rest, scale = as_type_of((origin - mean + shift) * inverse, x), as_type_of(inverse, x)
        statistics[k, 0], statistics[k, 1], statistics[k, 2] = mean, rest, scale
        for c in range(0, size, width(x)):
            prefetch((row, out), size + c)
            count = min(size - c, width(x))
            normalized = (load_part(row, c, count, 0) - mean) * scale - rest
            store_part(out, c, count, normalized * load_part(weight, c, count, 0) + load_part(bias, c, count, 0))


@parallel_kernel
def _layer_norm_backward(
    chunk: int,
    start: int,
    stop: int,
    x: np.ndarray,
    weight: np.ndarray,
    statistics: np.ndarray,
    grad_output: np.ndarray,
    grad_input: np.ndarray,
    sums: tuple[np.ndarray, np.ndarray],
) -> None:
    """An empty `grad_input` is not written.

    `sums` are two arrays of [chunks, 2, size], for the gradients of weight and bias. The first collects a few rows in
    the input's type, and the second those parts in float64. The first and `weight` are padded to whole vectors.
    """
    size, lanes, zero, parts, totals = x.shape[1], width(x), splat(0, x), sums[0][chunk], sums[1][chunk]
    for k in range(start, stop):
        row, grads, total, dot = x[k], grad_output[k], 0.0, 0.0
        mean, rest, scale = statistics[k, 0], statistics[k, 1], statistics[k, 2]
        for first in range(0, size, TERMS_PER_LANE * lanes):
            lane_totals = lane_dots = zero
            for c in range(first, min(first + TERMS_PER_LANE * lanes, size), lanes):
                prefetch((row, grads), size + c)
                count = min(size - c, lanes)
                grad, factor = load_part(grads, c, count, 0), load(weight, c)
                product = where(grad != zero, grad * ((load_part(row, c, count, 0) - mean) * scale - rest), zero)
                store(parts[0], c, load(parts[0], c) + product)
                store(parts[1], c, load(parts[1], c) + grad)
                lane_totals, lane_dots = lane_totals + grad * factor, lane_dots + product * factor
            total, dot = total + sum_of(lane_totals), dot + sum_of(lane_dots)
        if (k + 1 - start) % TERMS_PER_LANE == 0 or k + 1 == stop:
            for j in range(2):
                part, whole = parts[j], totals[j]
                for c in range(size):
                    whole[c], part[c] = whole[c] + part[c], ZERO
        if len(grad_input):
            out, shift, slope = grad_input[k], as_type_of(total / size, x), as_type_of(dot / size, x)
            for c in range(0, size, lanes):
                prefetch(out, size + c)
                count = min(size - c, lanes)
                centred = load_part(grads, c, count, 0) * load(weight, c) - shift
                if slope != ZERO:
                    centred = centred - ((load_part(row, c, count, 0) - mean) * scale - rest) * slope
                store_part(out, c, count, where(centred != zero, centred * scale, zero))


class LayerNormalization(Layer):
    """(x - mean) / sqrt(variance + eps) * weight + bias, with the mean and the biased variance of the last axis.

    The input is [..., hidden_size] or `Sequences` of it. Training and evaluation compute the same.

    Parameters
    ----------
    hidden_size : int
        The length of the last axis.
    eps : float
        Added to the variance. The default is BigDL's, where PyTorch has 1e-5.
    init_weight, init_bias : array-like, optional
        The first weight and bias, each (hidden_size,), by default 1 and 0.

    Examples
    --------
    >>> sdc.LayerNormalization(2).forward([[1.0, 5.0], [7.0, 7.0]]).round(3).tolist()
    [[-1.0, 1.0], [0.0, 0.0]]
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        eps: float = 1e-6,
        init_weight: ArrayLike | None = None,
        init_bias: ArrayLike | None = None,
    ) -> None:
        self.hidden_size = checks.whole_number(self._name, "hidden_size", hidden_size)
        self.eps = checks.real_number(self._name, "eps", eps, "[0, inf)")
        self._weight = Parameter._drawn(self._name, "weight", (self.hidden_size,), ones, init_weight)
        self._bias = Parameter._drawn(self._name, "bias", (self.hidden_size,), zeros, init_bias)

    @property
    def weight(self) -> np.ndarray:
        """The weight itself, not a copy."""
        return self._weight.value

    @property
    def bias(self) -> np.ndarray:
        """The bias itself, not a copy."""
        return self._bias.value

    @property
    def grad_weight(self) -> np.ndarray:
        """The gradient of the weight, summed over the backward passes since `zero_grad_parameters`."""
        return self._weight.grad

    @property
    def grad_bias(self) -> np.ndarray:
        """The gradient of the bias, summed over the backward passes since `zero_grad_parameters`."""
        return self._bias.grad

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.rank, float_type(spec.dtype, self.weight.dtype))

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, np.ndarray]:
        values, size = float_values(x, self.weight.dtype), self.hidden_size
        if not has_features(x, context) or values.shape[-1] != size:
            raise checks.BadShape(self._name, describe_shape(x), f"a last axis of {size} features")
        rows, dtype = values.reshape(-1, size), values.dtype
        y, statistics = np.empty(rows.shape, dtype), np.empty((len(rows), 3), dtype)
        weights = self.weight.astype(dtype, copy=False), self.bias.astype(dtype, copy=False)
        chunks = parallel.chunk_count(len(rows), size)
        parallel.parallel_for(_layer_norm_forward, len(rows), chunks, rows, *weights, self.eps, y, statistics)
        return like(x, y.reshape(values.shape)), statistics

    def _backward(self, x: Batch, saved: np.ndarray, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        values, size = values_of(x), self.hidden_size
        grad = values_of(grad_output).reshape(-1, size)
        rows = values.astype(grad.dtype, copy=False).reshape(-1, size)
        weight = np.zeros(size + -size % (CACHE_LINE // grad.itemsize), grad.dtype)
        weight[:size] = self.weight
        chunks = parallel.chunk_count(len(rows), size, _MIN_CHUNK_ROWS * size)
        result = np.empty((len(rows) * needs_input_grad, size), grad.dtype)
        sums = np.zeros((chunks, 2, len(weight)), grad.dtype), np.zeros((chunks, 2, size))
        parallel.parallel_for(_layer_norm_backward, len(rows), chunks, rows, weight, saved, grad, result, sums)
        with allow_nonfinite():
            for parameter, part in zip((self._weight, self._bias), sums[1].sum(axis=0), strict=True):
                if not parameter.frozen:
                    parameter.grad += part
        return like(x, result.reshape(values.shape)) if needs_input_grad else None
