"""What each criterion does at one position on a GPU. The formulas are those of the CPU's kernels.

Class c of a label lies at `x[first + c * plane]`. A thread for each position reads neighbouring numbers if there is a
plane. Without one, a group of threads shares each row.
"""

import functools
from collections.abc import Callable

import numpy as np

from sparkdl_criteria.backend.cuda.jit import (
    CUDADispatcher,
    Pointer,
    cuda,
    device_function,
    device_kernel,
    exp,
    log,
    ported,
)
from sparkdl_criteria.criteria.engine import batch, label_kernels, softmax
from sparkdl_criteria.criteria.engine.cuda.tiles import NO_POSITION, count_kernel, group_reduce, loss_kernel, quotient
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels
from sparkdl_criteria.criteria.engine.likelihood import likelihood as cpu_likelihood

# (y, masked, padding)
_Values = tuple[Pointer, int, float]
# The fields of `Labels`, and whether it has weights.
_Labels = tuple[Pointer, int, Pointer, int, float, int, float, int]
# (x, grad, whether grad is wanted)
_PointwiseArgs = tuple[Pointer, Pointer, int]
# The same, then (plane, whether x holds logarithms).
_LikelihoodArgs = tuple[Pointer, Pointer, int, int, int]
# The same, then the plane, the fields of `softmax.Smoothing`, and whether there is smoothing.
_CrossEntropyArgs = tuple[Pointer, Pointer, int, int, float, float, Pointer, int]

_is_padding = ported(batch.is_padding)
_weigh = ported(label_kernels.weigh)
_label_status = ported(label_kernels.label_status)
_likelihood = ported(cpu_likelihood)
_smoothed_loss = ported(softmax.smoothed_loss)


@count_kernel
@device_function
def count_unpadded(position: int, target: _Values) -> tuple[float, float]:
    """Divisor and count of a pointwise criterion under a mask."""
    y, _, padding = target
    count = 0.0 if _is_padding(np.float64(y[position]), padding) else 1.0
    return count, count


@functools.cache
def pointwise(formula: Callable[..., object]) -> CUDADispatcher:
    """The kernel of a formula of (x, y)."""
    on_device = ported(formula)

    def element(
        position: int, lane: int, lanes: int, scale: float, present: bool, target: _Values, args: _PointwiseArgs
    ) -> float:
        if position == NO_POSITION:
            return 0.0
        (y, masked, padding), (x, grad, wants_grad) = target, args
        score, value = x[position], y[position]
        real = type(score)
        loss, derivative = on_device(score, real(value))
        is_kept = present and not (masked != 0 and _is_padding(np.float64(value), padding))
        if wants_grad:
            grad[position] = derivative * real(scale) if is_kept else real(0)
        return np.float64(loss) if is_kept else 0.0

    return loss_kernel(device_function(element), has_groups=False)


@device_function
def _read_label(position: int, target: _Labels) -> tuple[int | np.int64, bool, bool]:
    """A label's class, counted from 0, or SKIPPED if it names none; whether it is counted; and whether it is bad."""
    y, n_classes, weights, base, ignored, masked, padding, _ = target
    label = np.float64(y[position])
    counted, skipped, valid = _label_status(label, Labels(y, n_classes, weights, base, ignored, masked != 0, padding))
    return np.int64(label - base) if valid and not skipped else SKIPPED, counted, not (skipped or valid)


@device_function
def _class_weight(label: int, target: _Labels) -> float:
    return target[2][label] if target[7] else 1.0


@count_kernel
@device_function
def count_labels(position: int, target: _Labels) -> tuple[float, float]:
    """Divisor and count. A label out of range makes the count NaN, whatever the weight of its sample."""
    label, counted, is_bad = _read_label(position, target)
    return 0.0 if label == SKIPPED else _class_weight(label, target), np.nan if is_bad else 1.0 if counted else 0.0


@device_kernel
def find_bad_label(target: _Labels, args: tuple[int, Pointer]) -> None:
    """Each thread writes the first position of a bad label among those that it reads, or else `size`."""
    (size, found), thread = args, np.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x
    position = thread
    while position < size and not _read_label(position, target)[2]:
        position += cuda.gridDim.x * cuda.blockDim.x
    found[thread] = min(position, size)


def _label_kernel(loss_at: Callable[..., float]) -> CUDADispatcher:
    def row(
        position: int, lane: int, lanes: int, scale: float, present: bool, target: _Labels, args: _LikelihoodArgs
    ) -> float:
        n_classes, plane = target[1], args[3]
        # A group without a position must still reach every `syncthreads`. It starts beyond the last class.
        first, first_class, label = 0, n_classes, SKIPPED
        if position != NO_POSITION:
            first, first_class = position + quotient(position, plane) * (n_classes - 1) * plane, lane
            label = _read_label(position, target)[0] if present else SKIPPED
        return loss_at(first, first_class, lanes, label, scale, target, args)

    return loss_kernel(device_function(row), has_groups=True)


@_label_kernel
@device_function
def likelihood(
    first: int, lane: int, lanes: int, label: int, scale: float, target: _Labels, args: _LikelihoodArgs
) -> float:
    """The negative log-likelihood."""
    x, grad, wants_grad, plane, is_log = args
    loss, label_grad = 0.0, 0.0
    if label != SKIPPED:
        weight = _class_weight(label, target)
        loss, label_grad = _likelihood(np.float64(x[first + label * plane]), is_log != 0)
        loss, label_grad = _weigh(weight, loss), weight * label_grad * scale
    for c in range(lane, target[1] if wants_grad else 0, lanes):
        grad[first + c * plane] = label_grad if c == label else 0.0
    return loss


@device_function
def _larger(a: float, b: float) -> float:
    return a if a > b else b


@device_function
def _max_and_exp_sum(x: Pointer, start: int, stop: int, step: int) -> tuple[float, float]:
    """The largest score and the sum of exp(score - largest), in one pass with four loads in flight at a time."""
    real = type(x[0])
    lowest = real(-np.inf)
    maximum, total = lowest, 0.0
    for at in range(start, stop, 4 * step):
        a = x[at]
        b = x[at + step] if at + step < stop else lowest
        c = x[at + 2 * step] if at + 2 * step < stop else lowest
        d = x[at + 3 * step] if at + 3 * step < stop else lowest
        largest = _larger(_larger(a, b), _larger(c, d))
        if largest > maximum:
            maximum, total = largest, total * exp(maximum - largest)
        shift = maximum if maximum > lowest else real(0)
        total += (exp(a - shift) + exp(b - shift)) + (exp(c - shift) + exp(d - shift))
    return maximum, total


@_label_kernel
@device_function
def cross_entropy(
    first: int, lane: int, lanes: int, label: int, scale: float, target: _Labels, args: _CrossEntropyArgs
) -> float:
    """Skipped rows are never read. The scores are read again for the gradient, mostly from the cache."""
    x, grad, wants_grad, plane, confidence, smoothing_total, smoothing, smooths = args
    real, size, is_kept = type(x[0]), target[1], label != SKIPPED
    lane_max, exp_sum = _max_and_exp_sum(x, first + lane * plane, first + size * plane * is_kept, lanes * plane)
    maximum = real(group_reduce(lane_max, lanes, True))
    exp_sum = group_reduce(exp_sum * exp(lane_max - maximum) if lane_max != maximum else exp_sum, lanes, False)
    weight, gap, smoothing_sum = 0.0, 0.0, 0.0
    if is_kept:
        weight, gap = confidence * _class_weight(label, target), np.float64(maximum - x[first + label * plane])
    factor, one_hot = real(scale * (weight + smoothing_total) / exp_sum if is_kept else 0.0), real(scale * weight)
    for c in range(lane, size if wants_grad or smooths else 0, lanes):
        class_grad = real(0)
        if is_kept:
            score = x[first + c * plane]
            class_grad = exp(score - maximum) * factor - (one_hot if c == label else real(0))
            if smooths:
                smoothing_sum += _weigh(smoothing[c], np.float64(maximum) - np.float64(score))
                class_grad -= real(scale * smoothing[c])
        if wants_grad:
            grad[first + c * plane] = class_grad
    if smooths:
        smoothing_sum = group_reduce(smoothing_sum, lanes, False)
    if not is_kept:
        return 0.0
    return _smoothed_loss(np.float64(log(real(exp_sum))), gap, weight, smoothing_total, smoothing_sum)
