"""The arithmetic on each channel between the passes of `kernels`. In NumPy it would take most of a small batch's time.

The passes may see a channel as several adjacent columns, one for each position. `sums` and `factors` have such columns.
"""

import math
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.jit import helper, kernel
from sparkdl_criteria.backend.simd.intrinsics import as_type_of


class Channels(NamedTuple):
    """float64 vectors with a number for each channel, and what is added to the variance."""

    mean: np.ndarray
    variance: np.ndarray
    #: Empty for all ones.
    weight: np.ndarray
    eps: float


@helper
def _inverse_std(channels: Channels, c: int) -> float:
    """With an eps of 0 a constant channel gets 0, so that its output is the bias."""
    variance = channels.variance[c] + channels.eps
    return 1 / math.sqrt(variance) if variance != 0 else 0.0


@helper
def _totals(sums: np.ndarray, c: int, repeats: int) -> tuple[float, float]:
    first, second = 0.0, 0.0
    for chunk in range(len(sums)):
        for column in range(c * repeats, (c + 1) * repeats):
            first, second = first + sums[chunk, 0, column], second + sums[chunk, 1, column]
    return first, second


@kernel
def moments(sums: np.ndarray, repeats: int, count: float, mean: np.ndarray, variance: np.ndarray) -> None:
    """Turn the sums of the forward pass into mean and variance. `mean` starts as the centre of those sums."""
    for c in range(len(mean)):
        first, second = _totals(sums, c, repeats)
        offset = first / count
        square = second / count - offset * offset
        mean[c], variance[c] = mean[c] + offset, 0.0 if square < 0 else square


@kernel
def parameter_grads(sums: np.ndarray, repeats: int, centre: np.ndarray, channels: Channels, grads: np.ndarray) -> bool:
    """Turn the sums of the backward pass into the gradients of weight and bias. Returns whether they are finite."""
    is_finite = True
    for c in range(len(channels.mean)):
        grad_bias, products = _totals(sums, c, repeats)
        grad_weight = (products - (channels.mean[c] - centre[c * repeats]) * grad_bias) * _inverse_std(channels, c)
        grads[0, c], grads[1, c], is_finite = grad_weight, grad_bias, is_finite and math.isfinite(grad_weight)
    return is_finite


@kernel
def linear_factors(channels: Channels, bias: np.ndarray, grads: np.ndarray, count: float, factors: np.ndarray) -> None:
    """Fill the rows of `factors` with centre, scale, shift and gain.

    They give the output if `grads` is empty. Else they give the input's gradient in training, from the gradients of
    weight and bias over the whole batch.
    """
    repeats = factors.shape[1] // len(channels.mean)
    for c in range(len(channels.mean)):
        inverse_std = _inverse_std(channels, c)
        gain = inverse_std * channels.weight[c] if len(channels.weight) else inverse_std
        if len(grads):
            scale, shift = -gain / count * grads[0, c] * inverse_std, -gain / count * grads[1, c]
        else:
            scale, shift = gain, bias[c] if len(bias) else 0.0
        # Subtracting the rounded mean is exact for values near it, and what the rounding lost goes into the shift.
        centre = as_type_of(channels.mean[c], factors)
        shift -= (channels.mean[c] - centre) * scale
        for k in range(c * repeats, (c + 1) * repeats):
            factors[0, k], factors[1, k], factors[2, k], factors[3, k] = centre, scale, shift, gain


@kernel
def move_average(average: np.ndarray, momentum: float, values: np.ndarray, factor: float) -> None:
    """Move a running statistic towards `values * factor`."""
    for c in range(len(average)):
        average[c] = (1 - momentum) * average[c] + momentum * (values[c] * factor)
