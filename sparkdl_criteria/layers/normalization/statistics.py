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
from sparkdl_criteria.layers.normalization import channels, kernels
from sparkdl_criteria.layers.normalization.channels import Channels

_ABSENT, _NO_GRADS = np.empty(0), np.empty((0, 0))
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
        assert running_mean.shape == running_var.shape == self.mean.shape
        if (n := self.observations) > 1:
            channels.move_average(running_mean, float(momentum), self.mean, 1.0)
            channels.move_average(running_var, float(momentum), self.variance, n / (n - 1))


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
    statistics = _local_statistics(x, sample_weights)
    if collective.size > 1:
        with allow_nonfinite():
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
    constants = _channels(x, statistics.mean, statistics.variance, weight, eps)
    grads, grad_input = _parameter_grads(x, grad_output, sample_weights, constants), None
    if needs_input_grad:
        collective.all_reduce((totals := grads.copy()).ravel())
        factors = _factors(x, constants, _ABSENT, totals, statistics.count or 1.0)
        grad_input = _linear(x, grad_output, sample_weights, factors)
    return Gradients(grad_input, grads[0], grads[1])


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
    factors = _factors(x, _channels(x, mean, variance, weight, eps), _vector(bias, x.shape[1]), _NO_GRADS, 1.0)
    return _linear(x, None, sample_weights, factors)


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
    grads = _parameter_grads(x, grad_output, sample_weights, _channels(x, mean, variance, weight, eps))
    grad_input = None
    if needs_input_grad:
        grad_input = normalize(grad_output, np.zeros(len(mean)), variance, weight, None, eps, sample_weights)
    return Gradients(grad_input, grads[0], grads[1])


def _local_statistics(x: np.ndarray, sample_weights: np.ndarray | None) -> Statistics:
    samples, size, positions = x.shape
    count = observations = float(samples * positions)
    if sample_weights is not None:
        count = positions * float(sample_weights.sum(dtype=np.float64))
        observations = positions * float(np.maximum(sample_weights, sample_weights != 0).sum(dtype=np.float64))
    if not count:
        return Statistics(np.zeros(size), np.zeros(size), 0.0, 0.0)
    # A value of the heaviest sample lies within sqrt(values) standard deviations of the mean, so one pass is enough.
    centre = x[0 if sample_weights is None else sample_weights.argmax(), :, 0]
    mean, variance, repeats = centre.astype(np.float64), np.empty(size), _repeats(x)
    channels.moments(_sums(_operands(x, None, sample_weights, centre.repeat(repeats))), repeats, count, mean, variance)
    return Statistics(mean, variance, count, observations)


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
    x: np.ndarray, grad_output: np.ndarray, sample_weights: np.ndarray | None, constants: Channels
) -> np.ndarray:
    """[2, channels]: the gradients of weight and bias."""
    grads, repeats = np.zeros((2, x.shape[1])), _repeats(x)
    if not x.size:
        return grads
    with allow_nonfinite():
        data = _operands(x, grad_output, sample_weights, constants.mean.astype(x.dtype).repeat(repeats))
        if not channels.parameter_grads(_sums(data), repeats, data.centre, constants, grads):
            # Padding may hold NaN, which its gradient of 0 does not cancel.
            used = (grad_output != 0) & (True if sample_weights is None else sample_weights[:, None, None] != 0)
            normalized = normalize(x, constants.mean, constants.variance, None, None, constants.eps)
            grads[0] = (grad_output * normalized).sum(axis=(0, 2), dtype=np.float64, where=used)
    return grads


def _repeats(x: np.ndarray) -> int:
    """As how many columns the kernels see each channel."""
    return x.shape[2] if 0 < x.shape[2] < _MIN_POSITIONS else 1


def _vector(values: np.ndarray | None, size: int) -> np.ndarray:
    """An optional argument of a kernel, which checks no index."""
    if values is None:
        return _ABSENT
    assert values.shape == (size,)
    return np.ascontiguousarray(values, np.float64)


def _channels(x: np.ndarray, mean: np.ndarray, variance: np.ndarray, weight: np.ndarray | None, eps: float) -> Channels:
    size = x.shape[1]
    return Channels(_vector(mean, size), _vector(variance, size), _vector(weight, size), float(eps))


def _operands(
    x: np.ndarray, grad: np.ndarray | None, sample_weights: np.ndarray | None, centre: np.ndarray
) -> kernels.Operands:
    assert grad is None or grad.shape == x.shape
    flat = x.ravel()
    flat_grad = flat[:0] if grad is None else np.ascontiguousarray(grad, x.dtype).ravel()
    return kernels.Operands(flat, flat_grad, _vector(sample_weights, len(x)), centre, x.shape[2] // _repeats(x))


def _sums(data: kernels.Operands) -> np.ndarray:
    """For each chunk, the weighted sums of x - centre and of its square, or those of grad and grad * (x - centre)."""
    columns = len(data.centre)
    kernel, cost = (kernels.sum_rows, columns) if data.positions == 1 else (kernels.sum_planes, data.positions)
    chunks = parallel.chunk_count(size := len(data.x) // cost, cost, _MIN_VALUES_PER_CHUNK * columns)
    parallel.parallel_for(kernel, size, chunks, data, sums := np.zeros((chunks, 2, columns + kernels.LANES)))
    return sums


def _factors(x: np.ndarray, constants: Channels, bias: np.ndarray, grads: np.ndarray, count: float) -> np.ndarray:
    channels.linear_factors(constants, bias, grads, count, factors := np.empty((4, x.shape[1] * _repeats(x)), x.dtype))
    return factors


def _linear(
    x: np.ndarray, grad: np.ndarray | None, sample_weights: np.ndarray | None, factors: np.ndarray
) -> np.ndarray:
    out, data = np.empty(x.shape, x.dtype), _operands(x, grad, sample_weights, factors[0])
    parallel.parallel_for(kernels.write_linear, x.size, parallel.chunk_count(x.size, 1), data, factors, out.ravel())
    return out
