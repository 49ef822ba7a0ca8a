"""Batch normalisation as functions of arrays, with statistics over the batch of all workers.

Arrays are [samples, channels, positions] in float32 or float64; channels last is one position. `weight` and `bias` have
a number for each channel, or are None. `sample_weights` say how often each sample counts. A sample of weight 0 is
absent: it is never read, and its output and its gradient are 0. Sums are in float64, and no bit of them depends on the
number of threads. Every worker must make the same calls, also one without samples.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.core.collective import SINGLE_WORKER, Collective
from sparkdl_criteria.layers.arithmetic import allow_nonfinite
from sparkdl_criteria.layers.normalization import kernels

_ALL_ONES = np.empty(0)
# Each chunk has its own sums for all channels. With fewer values of a channel, these would cost more than the values.
_MIN_VALUES_PER_CHUNK = 32
# Smaller planes are mostly masked lanes, so each of their positions is handled as a channel.
_MIN_POSITIONS = 32


@dataclasses.dataclass(frozen=True)
class Statistics:
    """The moments of each channel over the batch of all workers, in float64. They are 0 if there are no values."""

    mean: np.ndarray
    #: Biased: divided by `count`.
    variance: np.ndarray
    #: The number of values in a channel, each counted by its sample's weight.
    count: float
    #: The same, but with weights below 1 counted as 1.
    observations: float

    def update_running(self, running_mean: np.ndarray, running_var: np.ndarray, momentum: float) -> None:
        """Move both in place towards the mean and the unbiased variance. One value has no variance, and moves neither.

        The correction uses `observations`, since with small weights `count` can be 1 or less in a batch of any size.
        """
        if self.observations > 1:
            unbiased = self.variance * (self.observations / (self.observations - 1))
            with allow_nonfinite():
                running_mean[...] = (1 - momentum) * running_mean.astype(np.float64) + momentum * self.mean
                running_var[...] = (1 - momentum) * running_var.astype(np.float64) + momentum * unbiased


class Gradients(NamedTuple):
    """The result of a backward pass. Those of weight and bias are in float64, and sum over this worker's samples."""

    input: np.ndarray | None
    weight: np.ndarray
    bias: np.ndarray


def training_forward(
    x: np.ndarray,
    weight: np.ndarray | None,
    bias: np.ndarray | None,
    eps: float,
    sample_weights: np.ndarray | None = None,
    collective: Collective = SINGLE_WORKER,
) -> tuple[np.ndarray, Statistics]:
    """`x` normalised by the statistics of the batch, and those. A batch of one value gives the bias."""
    with allow_nonfinite():
        statistics = _local_statistics(x, sample_weights)
        if collective.size > 1:
            statistics = _merged(statistics, collective)
    return normalize(x, statistics.mean, statistics.variance, weight, bias, eps, sample_weights), statistics


def training_backward(
    x: np.ndarray,
    grad_output: np.ndarray,
    statistics: Statistics,
    weight: np.ndarray | None,
    eps: float,
    sample_weights: np.ndarray | None = None,
    collective: Collective = SINGLE_WORKER,
    needs_input_grad: bool = True,
) -> Gradients:
    """The derivative of `training_forward`. The gradient of a sample of weight 2 is the sum of those of two copies.

    That holds for `grad_output` too, as it comes from a weighted loss. All workers must agree on `needs_input_grad`.
    """
    mean, inverse_std = statistics.mean, _inverse_std(statistics.variance, eps)
    with allow_nonfinite():
        grad_weight, grad_bias = _parameter_grads(x, grad_output, mean, inverse_std, sample_weights)
        if not needs_input_grad:
            return Gradients(None, grad_weight, grad_bias)
        collective.all_reduce(totals := np.concatenate([grad_weight, grad_bias]))
        gain = inverse_std if weight is None else inverse_std * weight
        through_variance, through_mean = totals.reshape(2, -1) * (gain / -(statistics.count or 1))
        factors = through_variance * inverse_std, through_mean, gain
        return Gradients(_linear(x, grad_output, sample_weights, mean, *factors), grad_weight, grad_bias)


def normalize(
    x: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    weight: np.ndarray | None,
    bias: np.ndarray | None,
    eps: float,
    sample_weights: np.ndarray | None = None,
) -> np.ndarray:
    """(x - mean) / sqrt(variance + eps) * weight + bias"""
    inverse_std = _inverse_std(variance, eps)
    with allow_nonfinite():
        scale = inverse_std if weight is None else inverse_std * weight
        return _linear(x, None, sample_weights, mean, scale, 0.0 if bias is None else bias, 0.0)


def normalize_backward(
    x: np.ndarray,
    grad_output: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    weight: np.ndarray | None,
    eps: float,
    sample_weights: np.ndarray | None = None,
    needs_input_grad: bool = True,
) -> Gradients:
    """The derivative of `normalize`, whose mean and variance are constants."""
    with allow_nonfinite():
        grad_weight, grad_bias = _parameter_grads(x, grad_output, mean, _inverse_std(variance, eps), sample_weights)
    zeros = np.zeros_like(mean)
    grad_input = (
        normalize(grad_output, zeros, variance, weight, None, eps, sample_weights) if needs_input_grad else None
    )
    return Gradients(grad_input, grad_weight, grad_bias)


def _inverse_std(variance: np.ndarray, eps: float) -> np.ndarray:
    """With an eps of 0 a constant channel gets 0, so that its output is the bias."""
    std = np.sqrt(np.add(variance, eps, dtype=np.float64))
    return 1 / (std if eps else np.where(std == 0, np.inf, std))


def _local_statistics(x: np.ndarray, sample_weights: np.ndarray | None) -> Statistics:
    samples, channels, positions = x.shape
    count = observations = float(samples * positions)
    if sample_weights is not None:
        count = positions * float(sample_weights.sum(dtype=np.float64))
        observations = positions * float(np.maximum(sample_weights, sample_weights != 0).sum(dtype=np.float64))
    if not count:
        return Statistics(np.zeros(channels), np.zeros(channels), 0.0, 0.0)
    # A value of the heaviest sample lies within sqrt(values) standard deviations of the mean, so one pass is enough.
    centre = x[0 if sample_weights is None else sample_weights.argmax(), :, 0]
    offset, square = _sums(x, None, sample_weights, centre) / count
    return Statistics(centre + offset, np.maximum(square - offset * offset, 0), count, observations)


def _merged(local: Statistics, collective: Collective) -> Statistics:
    """Raw sums of squares would cancel, so the workers exchange their moments, and each merges them in rank order."""
    message = {"moments": np.concatenate([[local.count, local.observations], local.mean, local.variance])}
    table = np.array([received["moments"] for received in collective.all_gather(message)])
    table = table[table[:, 0] != 0]
    if not len(table):
        return local
    (count, observations), (means, variances) = table[:, :2].sum(axis=0).tolist(), np.hsplit(table[:, 2:], 2)
    shares = table[:, :1] / count
    mean = means[0] + (shares * (means - means[0])).sum(axis=0)
    return Statistics(mean, (shares * (variances + (means - mean) ** 2)).sum(axis=0), count, observations)


def _parameter_grads(
    x: np.ndarray, grad_output: np.ndarray, mean: np.ndarray, inverse_std: np.ndarray, sample_weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    centre = mean.astype(x.dtype)
    grad_bias, products = _sums(x, grad_output, sample_weights, centre)
    grad_weight = (products - (mean - centre) * grad_bias) * inverse_std
    if not np.isfinite(grad_weight).all():
        # Padding may hold NaN, which its gradient of 0 does not cancel.
        used = (grad_output != 0) & (True if sample_weights is None else sample_weights[:, None, None] != 0)
        terms = grad_output * (x - mean[:, None].astype(np.float64)) * inverse_std[:, None]
        grad_weight = terms.sum(axis=(0, 2), where=used)
    return grad_weight, grad_bias


def _operands(
    x: np.ndarray, grad: np.ndarray | None, sample_weights: np.ndarray | None, centre: np.ndarray
) -> tuple[kernels.Operands, int]:
    """The kernels' arguments, and as how many channels they see each channel. Kernels check no index."""
    samples, channels, positions = x.shape
    assert centre.shape == (channels,)
    assert grad is None or grad.shape == x.shape
    assert sample_weights is None or sample_weights.shape == (samples,)
    repeats, flat = positions if positions < _MIN_POSITIONS else 1, x.ravel()
    flat_grad = flat[:0] if grad is None else np.ascontiguousarray(grad, x.dtype).ravel()
    weights = _ALL_ONES if sample_weights is None else np.ascontiguousarray(sample_weights, np.float64)
    return kernels.Operands(flat, flat_grad, weights, centre.repeat(repeats), positions // repeats), repeats


def _sums(x: np.ndarray, grad: np.ndarray | None, sample_weights: np.ndarray | None, centre: np.ndarray) -> np.ndarray:
    """[2, channels]: the weighted sums of x - centre and of its square, or the sums of grad and grad * (x - centre)."""
    if not x.size:
        return np.zeros((2, len(centre)))
    data, repeats = _operands(x, grad, sample_weights, centre)
    columns = len(data.centre)
    kernel, size = (kernels.sum_rows, len(x)) if data.positions == 1 else (kernels.sum_planes, len(x) * columns)
    chunks = parallel.chunk_count(size, x.size // size, _MIN_VALUES_PER_CHUNK * columns)
    parallel.parallel_for(kernel, size, chunks, data, sums := np.zeros((chunks, 2, columns + kernels.LANES)))
    totals = (sums.sum(axis=0) if chunks > 1 else sums[0])[:, :columns]
    return totals if repeats == 1 else totals.reshape(2, -1, repeats).sum(axis=2)


def _linear(
    x: np.ndarray,
    grad: np.ndarray | None,
    sample_weights: np.ndarray | None,
    mean: np.ndarray,
    scale: np.ndarray,
    shift: np.ndarray | float,
    gain: np.ndarray | float,
) -> np.ndarray:
    """(x - mean) * scale + shift, or with `grad` that times the sample's weight, plus grad * gain."""
    out = np.empty(x.shape, x.dtype)
    if not x.size:
        return out
    # Subtracting the rounded mean is exact for values near it, and what the rounding lost goes into the shift.
    centre, factors = mean.astype(x.dtype), np.empty((3, len(mean)), x.dtype)
    factors[0], factors[1], factors[2] = scale, shift - (mean - centre) * scale, gain
    data, repeats = _operands(x, grad, sample_weights, centre)
    args = data, factors.repeat(repeats, 1) if repeats > 1 else factors, out.ravel()
    parallel.parallel_for(kernels.write_linear, x.size, parallel.chunk_count(x.size, 1), *args)
    return out
