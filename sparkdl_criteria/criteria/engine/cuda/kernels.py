"""What each criterion does at one position on a GPU. The formulas are those of the CPU's kernels.

Class c of a label lies at `x[first + c * plane]`. A thread for each position reads neighbouring numbers if there is a
plane. Without one, a group of threads shares each row. An empty `grad` asks for the loss alone.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from sparkdl_criteria.backend.cuda.jit import CUDADispatcher, cuda, device_function, device_kernel, exp, log, ported
from sparkdl_criteria.criteria.engine import batch, label_kernels, softmax
from sparkdl_criteria.criteria.engine.cuda.tiles import Scaling, group_and_lane, group_reduce, sample_scale, tile_kernel
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels
from sparkdl_criteria.criteria.engine.likelihood import likelihood as cpu_likelihood

# Launches pass plain tuples. These are the fields of `Labels` and of `softmax.Smoothing`.
_LabelFields = tuple[np.ndarray, int, np.ndarray, float, float, bool, float]
_SmoothingFields = tuple[float, float, np.ndarray]
_Settings = TypeVar("_Settings")
# (x, grad, labels, plane, settings)
_LabelArgs = tuple[np.ndarray, np.ndarray, _LabelFields, int, _Settings]
# (x, y, grad, masked, padding)
_PointwiseArgs = tuple[np.ndarray, np.ndarray, np.ndarray, bool, float]

_is_padding = ported(batch.is_padding)
_weigh = ported(label_kernels.weigh)
_class_weight = ported(label_kernels.class_weight)
_label_status = ported(label_kernels.label_status)
_likelihood = ported(cpu_likelihood)
_smoothed_loss = ported(softmax.smoothed_loss)


@tile_kernel
@device_function
def count_unpadded(position: int, scale: float, present: bool, args: tuple[np.ndarray, float]) -> tuple[float, float]:
    """Divisor and count of a pointwise criterion under a mask."""
    target, padding = args
    count = 0.0 if _is_padding(np.float64(target[position]), padding) else 1.0
    return count, count


@functools.cache
def pointwise(formula: Callable[..., object]) -> CUDADispatcher:
    """The kernel of a formula of (x, y)."""
    on_device = ported(formula)

    def element(position: int, scale: float, present: bool, args: _PointwiseArgs) -> tuple[float, float]:
        x, y, grad, masked, padding = args
        real, target, score = x.dtype.type, y[position], x[position]
        loss, derivative = on_device(score, real(target))
        is_kept = present and not (masked and _is_padding(np.float64(target), padding))
        if len(grad):
            grad[position] = derivative * real(scale) if is_kept else real(0)
        return np.float64(loss) if is_kept else 0.0, 0.0

    return tile_kernel(device_function(element))


@tile_kernel
@device_function
def count_labels(position: int, scale: float, present: bool, fields: _LabelFields) -> tuple[float, float]:
    """Divisor and count. A label out of range makes the divisor NaN, whatever the weight of its sample."""
    labels = Labels(*fields)
    label = np.float64(labels.target[position])
    counted, skipped, valid = _label_status(label, labels)
    divisor = 0.0 if skipped else _class_weight(labels.weights, np.int64(label - labels.base)) if valid else np.nan
    return divisor, 1.0 if counted else 0.0


@device_kernel
def find_bad_label(fields: _LabelFields, first: np.ndarray) -> None:
    """Lower `first[0]` to the position of each label that is out of range."""
    labels, position = Labels(*fields), group_and_lane(1)[0]
    if position < len(labels.target):
        _, skipped, valid = _label_status(np.float64(labels.target[position]), labels)
        if not (skipped or valid):
            cuda.atomic.min(first, 0, position)


@device_function
def _class_at(position: int, present: bool, labels: Labels) -> int | np.int64:
    """The class of a checked label, counted from 0, or SKIPPED."""
    label = np.float64(labels.target[position])
    return SKIPPED if _label_status(label, labels)[1] or not present else np.int64(label - labels.base)


@device_function
def _likelihood_at(first: int, lane: int, lanes: int, label: int, scale: float, args: _LabelArgs[bool]) -> float:
    x, grad, fields, plane, is_log = args
    labels, loss, label_grad = Labels(*fields), 0.0, 0.0
    if label != SKIPPED:
        weight = _class_weight(labels.weights, label)
        loss, label_grad = _likelihood(np.float64(x[first + label * plane]), is_log)
        loss, label_grad = _weigh(weight, loss), weight * label_grad * scale
    for c in range(lane, labels.n_classes if len(grad) else 0, lanes):
        grad[first + c * plane] = x.dtype.type(label_grad if c == label else 0.0)
    return loss


@device_function
def _larger(a: float, b: float) -> float:
    return a if a > b else b


@device_function
def _max_and_exp_sum(x: np.ndarray, start: int, stop: int, step: int) -> tuple[float, float]:
    """The largest score and the sum of exp(score - largest), in one pass with four loads in flight at a time."""
    lowest = x.dtype.type(-np.inf)
    maximum, total = lowest, 0.0
    for at in range(start, stop, 4 * step):
        a = x[at]
        b = x[at + step] if at + step < stop else lowest
        c = x[at + 2 * step] if at + 2 * step < stop else lowest
        d = x[at + 3 * step] if at + 3 * step < stop else lowest
        largest = _larger(_larger(a, b), _larger(c, d))
        if largest > maximum:
            maximum, total = largest, total * exp(maximum - largest)
        shift = maximum if maximum > lowest else x.dtype.type(0)
        total += (exp(a - shift) + exp(b - shift)) + (exp(c - shift) + exp(d - shift))
    return maximum, total


@device_function
def _cross_entropy_at(
    first: int, lane: int, lanes: int, label: int, scale: float, args: _LabelArgs[_SmoothingFields]
) -> float:
    """Skipped rows are never read. The scores are read again for the gradient, mostly from the cache."""
    x, grad, fields, plane, (confidence, smoothing_total, smoothing) = args
    labels = Labels(*fields)
    real, size, is_kept = x.dtype.type, labels.n_classes, label != SKIPPED
    lane_max, exp_sum = _max_and_exp_sum(x, first + lane * plane, first + size * plane * is_kept, lanes * plane)
    maximum = real(group_reduce(lane_max, lanes, True))
    exp_sum = group_reduce(exp_sum * exp(lane_max - maximum) if lane_max != maximum else exp_sum, lanes, False)
    weight, gap, smoothing_sum = 0.0, 0.0, 0.0
    if is_kept:
        weight, gap = confidence * _class_weight(labels.weights, label), np.float64(maximum - x[first + label * plane])
    factor, one_hot = real(scale * (weight + smoothing_total) / exp_sum if is_kept else 0.0), real(scale * weight)
    for c in range(lane, size if len(grad) or len(smoothing) else 0, lanes):
        class_grad = real(0)
        if is_kept:
            score = x[first + c * plane]
            class_grad = exp(score - maximum) * factor - (one_hot if c == label else real(0))
            if len(smoothing):
                smoothing_sum += _weigh(smoothing[c], np.float64(maximum) - np.float64(score))
                class_grad -= real(scale * smoothing[c])
        if len(grad):
            grad[first + c * plane] = class_grad
    if len(smoothing):
        smoothing_sum = group_reduce(smoothing_sum, lanes, False)
    if not is_kept:
        return 0.0
    return _smoothed_loss(np.float64(log(real(exp_sum))), gap, weight, smoothing_total, smoothing_sum)


def _label_kernels(loss_at: Callable[..., float]) -> tuple[CUDADispatcher, CUDADispatcher]:
    """Two kernels for one loss: with a thread for each label, and with a group of threads for each row."""

    def thread_per_label(position: int, scale: float, present: bool, args: _LabelArgs[object]) -> tuple[float, float]:
        labels, plane = Labels(*args[2]), args[3]
        first = position + position // plane * (labels.n_classes - 1) * plane
        return loss_at(first, 0, 1, _class_at(position, present, labels), scale, args), 0.0

    def group_per_row(lanes: int, width: int, scaling: Scaling, losses: np.ndarray, args: _LabelArgs[object]) -> None:
        row, lane = group_and_lane(lanes)
        labels = Labels(*args[2])
        label, scale, size = SKIPPED, 0.0, labels.n_classes
        if row < len(losses):
            scale, present = sample_scale(row // width, scaling)
            label = _class_at(row, present, labels)
        # A group beyond the last row must still reach every `syncthreads`. It starts beyond the last class.
        loss = loss_at(row * size, lane if row < len(losses) else size, lanes, label, scale, args)
        if row < len(losses) and lane == 0:
            losses[row] = loss

    return tile_kernel(device_function(thread_per_label)), device_kernel(group_per_row)


likelihood, cross_entropy = _label_kernels(_likelihood_at), _label_kernels(_cross_entropy_at)


@tile_kernel
@device_function
def add_losses(position: int, scale: float, present: bool, args: tuple[np.ndarray]) -> tuple[float, float]:
    """Sum the losses that `group_per_row` has written."""
    return args[0][position], 0.0
