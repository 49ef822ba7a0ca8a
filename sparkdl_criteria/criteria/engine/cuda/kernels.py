"""What each criterion does at one position on a GPU. The formulas are those of the CPU's kernels.

Class c of a label lies at `x[first + c * plane]`. A thread for each position reads neighbouring numbers if there is a
plane. Without one, a group of threads shares each row. An empty `slopes` asks for the loss alone.
"""

import functools
from typing import Any

import numpy as np

from sparkdl_criteria.backend.cuda.jit import cuda, device_function, device_kernel, exp, log, ported
from sparkdl_criteria.criteria.engine import batch, label_kernels, softmax
from sparkdl_criteria.criteria.engine.cuda.tiles import across, over_tiles, own_place, scale_of
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels
from sparkdl_criteria.criteria.engine.likelihood import likelihood as cpu_likelihood

_is_padding, _weigh, _class_weight = (
    ported(batch.is_padding),
    ported(label_kernels.weigh),
    ported(label_kernels.class_weight),
)
_judge, _likelihood = ported(label_kernels.label_status), ported(cpu_likelihood)
_smoothed_loss = ported(softmax.smoothed_loss)


@over_tiles
@device_function
def count_unpadded(position: int, scale: float, present: bool, data: Any) -> tuple[float, float]:
    """Divisor and count of a pointwise criterion under a mask."""
    count = 0.0 if _is_padding(np.float64(data[0][position]), data[1]) else 1.0
    return count, count


@functools.cache
def pointwise(formula: Any) -> Any:
    """The kernel of a formula of (x, y)."""
    on_device = ported(formula)

    def element(position: int, scale: float, present: bool, data: Any) -> tuple[float, float]:
        x, y, slopes, masked, padding = data
        real, target, score = x.dtype.type, y[position], x[position]
        loss, slope = on_device(score, real(target))
        counts = present and not (masked and _is_padding(np.float64(target), padding))
        if len(slopes):
            slopes[position] = slope * real(scale) if counts else real(0)
        return np.float64(loss) if counts else 0.0, 0.0

    return over_tiles(device_function(element))


@over_tiles
@device_function
def count_labels(position: int, scale: float, present: bool, given: Any) -> tuple[float, float]:
    """Divisor and count. A label out of range makes the divisor NaN, whatever the weight of its sample."""
    labels = Labels(*given)
    label = np.float64(labels.target[position])
    counted, skipped, valid = _judge(label, labels)
    divisor = 0.0 if skipped else _class_weight(labels.weights, np.int64(label - labels.base)) if valid else np.nan
    return divisor, 1.0 if counted else 0.0


@device_kernel
def find_bad_label(given: Any, first: Any) -> None:
    """Lower `first[0]` to the position of each label that is out of range."""
    position = own_place(1)[0]
    if position < len(given[0]):
        _, skipped, valid = _judge(np.float64(given[0][position]), Labels(*given))
        if not (skipped or valid):
            cuda.atomic.min(first, 0, position)


@device_function
def _class_at(position: int, present: bool, given: Any) -> Any:
    """Counted from 0, or SKIPPED. The labels have been checked."""
    label = np.float64(given[0][position])
    return SKIPPED if _judge(label, Labels(*given))[1] or not present else np.int64(label - Labels(*given).base)


@device_function
def _likelihood_of(first: int, lane: int, lanes: int, label: int, scale: float, data: Any) -> float:
    x, slopes, given, plane, logarithmic = data
    loss, slope = 0.0, 0.0
    if label != SKIPPED:
        weight = _class_weight(Labels(*given).weights, label)
        loss, slope = _likelihood(np.float64(x[first + label * plane]), logarithmic)
        loss, slope = _weigh(weight, loss), weight * slope * scale
    for c in range(lane, Labels(*given).n_classes if len(slopes) else 0, lanes):
        slopes[first + c * plane] = x.dtype.type(slope if c == label else 0.0)
    return loss


@device_function
def _larger(a: Any, b: Any) -> Any:
    return a if a > b else b


@device_function
def _peak_and_total(x: Any, start: int, stop: int, step: int) -> tuple[Any, float]:
    """The largest score and the sum of exp(score - largest), in one pass with four loads under way at a time."""
    nothing = x.dtype.type(-np.inf)
    peak, total = nothing, 0.0
    for at in range(start, stop, 4 * step):
        a = x[at]
        b = x[at + step] if at + step < stop else nothing
        c = x[at + 2 * step] if at + 2 * step < stop else nothing
        d = x[at + 3 * step] if at + 3 * step < stop else nothing
        top = _larger(_larger(a, b), _larger(c, d))
        if top > peak:
            peak, total = top, total * exp(peak - top)
        shift = peak if peak > nothing else x.dtype.type(0)
        total += (exp(a - shift) + exp(b - shift)) + (exp(c - shift) + exp(d - shift))
    return peak, total


@device_function
def _cross_entropy_of(first: int, lane: int, lanes: int, label: int, scale: float, data: Any) -> float:
    """Skipped rows are never read. The scores are read again for the gradient, mostly from the cache."""
    x, slopes, given, plane, (kept, shared, shares) = data
    real, size, counts = x.dtype.type, Labels(*given).n_classes, label != SKIPPED
    own_peak, total = _peak_and_total(x, first + lane * plane, first + size * plane * counts, lanes * plane)
    peak = real(across(own_peak, lanes, True))
    total = across(total * exp(own_peak - peak) if own_peak != peak else total, lanes, False)
    pull, gap, spread = 0.0, 0.0, 0.0
    if counts:
        pull, gap = kept * _class_weight(Labels(*given).weights, label), np.float64(peak - x[first + label * plane])
    factor, own_pull = real(scale * (pull + shared) / total if counts else 0.0), real(scale * pull)
    for c in range(lane, size if len(slopes) or len(shares) else 0, lanes):
        slope = real(0)
        if counts:
            score = x[first + c * plane]
            slope = exp(score - peak) * factor - (own_pull if c == label else real(0))
            if len(shares):
                spread += _weigh(shares[c], np.float64(peak) - np.float64(score))
                slope -= real(scale * shares[c])
        if len(slopes):
            slopes[first + c * plane] = slope
    if len(shares):
        spread = across(spread, lanes, False)
    return _smoothed_loss(np.float64(log(real(total))), gap, pull, shared, spread) if counts else 0.0


def _label_kernels(loss_of: Any) -> tuple[Any, Any]:
    """With a thread for each position, and with a group for each row. `data` is (x, slopes, labels, plane, more)."""

    def alone(position: int, scale: float, present: bool, data: Any) -> tuple[float, float]:
        size, plane = Labels(*data[2]).n_classes, data[3]
        first = position + position // plane * (size - 1) * plane
        return loss_of(first, 0, 1, _class_at(position, present, data[2]), scale, data), 0.0

    def in_groups(lanes: int, width: int, scaling: Any, losses: Any, data: Any) -> None:
        row, lane = own_place(lanes)
        label, scale, size = SKIPPED, 0.0, Labels(*data[2]).n_classes
        if row < len(losses):
            scale, present = scale_of(row // width, scaling)
            label = _class_at(row, present, data[2])
        # A group beyond the last row must meet the others too. It starts beyond the last class.
        loss = loss_of(row * size, lane if row < len(losses) else size, lanes, label, scale, data)
        if row < len(losses) and lane == 0:
            losses[row] = loss

    return over_tiles(device_function(alone)), device_kernel(in_groups)


likelihood, cross_entropy = _label_kernels(_likelihood_of), _label_kernels(_cross_entropy_of)


@over_tiles
@device_function
def add_losses(position: int, scale: float, present: bool, data: Any) -> tuple[float, float]:
    """Those that the groups have left."""
    return data[0][position], 0.0
