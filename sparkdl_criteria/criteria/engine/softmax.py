"""The fused kernels of softmax and negative log-likelihood.

With p = softmax(x), the loss of label y is log(sum(exp(x - max x))) + (max x - x[y]), and its derivative is p minus
the one-hot row of y. The exponentials are computed once and scaled while still in cache. Below, `exp_sum` is the sum
of the exponentials and `gap` is max x - x[y].

Label smoothing adds sum(u[c] * -log p[c]), whose derivative is sum(u) * p - u, where u is `Smoothing.per_class`. For
that, `smoothing_sum` is sum(u * (max x - x)). A focal `gamma` scales loss and derivative by a factor each. Where
`smoothing` or `gamma` is None, its code is not compiled.
"""

from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.compiler import interleave
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, opaque, prefetch, scratch
from sparkdl_criteria.backend.simd.rows import row_exp_sum, row_max, row_scale
from sparkdl_criteria.backend.simd.streaming import is_large, stream_value
from sparkdl_criteria.backend.simd.strided import cast_vector
from sparkdl_criteria.backend.simd.transpose import transpose_rows
from sparkdl_criteria.backend.simd.vector_math import exp_nonpositive, log
from sparkdl_criteria.backend.simd.vectors import where, width
from sparkdl_criteria.backend.simd.wide import WIDE, load_wide, splat_wide, store_wide
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels, class_weight, plane_run, read_classes, weigh
from sparkdl_criteria.criteria.engine.loops import BLOCK, Arrays, clear, loss_kernel

# The numbers in a tile of rows, and in a tile of [classes, positions], which may grow if there are many classes.
_ROW_TILE, _CLASS_TILE, _MAX_CLASS_TILE = 2048, 4096, 16384
#: With more classes, a row fills its vectors well enough that transposing it costs more than it gains.
FEW_CLASSES = 20
# How many scores ahead a plane is prefetched.
_PREFETCH_DISTANCE = 96
# How many exponentials are added in the input's type before they join a float64 sum.
_PARTIAL_SUM_TERMS = 16


class Smoothing(NamedTuple):
    """Label smoothing by epsilon."""

    #: 1 - epsilon, the factor of the label's loss.
    confidence: float
    #: The sum of `per_class`.
    total: float
    #: The factor of each class's -log p: its class weight times epsilon / classes.
    per_class: np.ndarray

    @classmethod
    def of(cls, epsilon: float, n_classes: int, weights: np.ndarray) -> "Smoothing":
        """From the class weights, which are empty if they are equal."""
        per_class = (weights if len(weights) else np.ones(n_classes)) * (epsilon / n_classes)
        return cls(1.0 - epsilon, float(per_class.sum()), per_class)


class Planes(NamedTuple):
    """A matrix of [classes, positions]. Class c of position k is `flat[c * stride + k]`."""

    flat: np.ndarray
    stride: int


@helper
def smoothed_loss(
    log_exp_sum: float, gap: float, label_weight: float, smoothing_total: float, smoothing_sum: float
) -> float:
    """The loss of one label with label smoothing. `label_weight` includes the confidence."""
    return weigh(label_weight, log_exp_sum + gap) + (smoothing_total * log_exp_sum + smoothing_sum)


@helper
def _gaps_to_losses(
    exp_sums: np.ndarray, gaps: np.ndarray, label_weights: np.ndarray, smoothing_sums: np.ndarray,
    smoothing: Smoothing | None, gamma: float | None,
) -> None:  # fmt: skip
    """Overwrite `gaps` with the losses, and the class weights in `label_weights` with the factors of p - one-hot.

    All arrays have the input's type.
    """
    for k in range(len(exp_sums)):
        log_exp_sum, weight = log(exp_sums[k]), label_weights[k]
        nll = log_exp_sum + gaps[k]
        if smoothing is None:
            loss = weigh(weight, nll)
        else:
            weight *= as_type_of(smoothing.confidence, weight)
            loss = smoothed_loss(log_exp_sum, gaps[k], weight, as_type_of(smoothing.total, weight), smoothing_sums[k])
        if gamma is not None:
            p = exp_nonpositive(-np.float64(nll))
            loss_factor = exp_nonpositive(gamma * log(1 - p))
            grad_factor = 0.0 if p == 1 else loss_factor * (1 + gamma * weigh(p, nll) / (1 - p))
            loss, weight = as_type_of(loss * loss_factor, weight), as_type_of(weight * grad_factor, weight)
        gaps[k], label_weights[k] = loss, weight
        interleave()


@helper
def _list_kept_rows(
    classes: np.ndarray, kept_rows: np.ndarray, losses: np.ndarray, grad: np.ndarray, n_classes: int, streams: bool
) -> int:
    """List the rows that are not skipped and return their number. Clear the losses and gradients of the others."""
    kept, k = 0, 0
    while k < len(classes):
        start = k
        while k < len(classes) and classes[np.uintp(k)] == SKIPPED:
            k += 1
        if k > start:
            clear(losses[start:k])
            if streams:
                stream_value(0, grad[start * n_classes : k * n_classes])
            else:
                clear(grad[start * n_classes : k * n_classes])
        while k < len(classes) and classes[np.uintp(k)] != SKIPPED:
            kept_rows[np.uintp(kept)], kept, k = k, kept + 1, k + 1
    return kept


@loss_kernel
@helper
def rows(
    first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, labels: Labels,
    smoothing: Smoothing | None, gamma: float | None,
) -> None:  # fmt: skip
    """For [batch, classes], with vectors along the classes. Skipped rows are never read.

    Short rows go through each pass a tile at a time. The steps of one row all wait for each other, so this lets the
    processor overlap neighbouring rows, and the logarithms and divisions are vectorised across rows.
    """
    size, weights = labels.n_classes, labels.weights
    classes = read_classes(labels, first, scratch(BLOCK, np.int32(0))[: len(losses)])
    kept_rows = scratch(BLOCK, 0)
    x, grad = inputs[0][first * size :], grads[0][first * size :]
    kept = _list_kept_rows(classes, kept_rows, losses, grad, size, is_large(grads[0]))

    stride = (size + width(x) - 1) & -width(x)
    # A row that is too long for the tile keeps its exponentials in the gradient.
    is_long, tile_rows = stride > _ROW_TILE, max(_ROW_TILE // stride, 1)
    exps = grad if is_long or not len(grad) else scratch(_ROW_TILE, x)
    maxima, exp_sums, gaps = scratch(BLOCK, x), scratch(BLOCK, x), scratch(BLOCK, x)
    label_weights, smoothing_sums = scratch(BLOCK, x), scratch(BLOCK, x)
    for start in range(0, kept, tile_rows):
        tile = kept_rows[start : min(start + tile_rows, kept)]
        for k, row in enumerate(tile):
            maxima[k] = maximum = row_max(x, row * size, size)
            gaps[k] = maximum - x[row * size + classes[row]]
            label_weights[k] = class_weight(weights, classes[row])
            if smoothing is not None:
                scores, total = x[row * size :], 0.0
                for c in range(size):
                    total = accumulate(total, weigh(smoothing.per_class[c], np.float64(maximum) - scores[c]))
                smoothing_sums[k] = total
        for k, row in enumerate(tile):
            later = start + k + tile_rows
            prefetch_at = (kept_rows[later] if later < kept else row + tile_rows) * size
            exps_at = row * size if is_long else k * stride
            exp_sums[k] = row_exp_sum(x, row * size, size, maxima[k], exps, exps_at, grad, prefetch_at)
        _gaps_to_losses(exp_sums[: len(tile)], gaps, label_weights, smoothing_sums, smoothing, gamma)
        for k, row in enumerate(tile):
            losses[row] = gaps[k]
            if len(grad):
                exps_at, factor, smoothing_total = row * size if is_long else k * stride, scales[row] / exp_sums[k], 0.0
                if smoothing is not None:
                    smoothing_total = smoothing.total
                label_exp = exps[exps_at + classes[row]]
                row_scale(exps, exps_at, size, factor * (label_weights[k] + smoothing_total), grad, row * size)
                grad[row * size + classes[row]] = factor * (
                    label_weights[k] * (label_exp - exp_sums[k]) + smoothing_total * label_exp
                )
                if smoothing is not None:
                    row_grad, scale = grad[row * size :], scales[row]
                    for c in range(size):
                        row_grad[c] -= scale * smoothing.per_class[c]


@helper
def _exponentiate(
    x: Planes, exps: Planes, n_classes: int, classes: np.ndarray, count: int, exp_sums: np.ndarray, gaps: np.ndarray,
    smoothing_sums: np.ndarray, smoothing: Smoothing | None, prefetched: Planes,
) -> None:  # fmt: skip
    """Fill `exps`, the gaps and the sums for `count` positions, at most `WIDE`, so that the sums stay in registers.

    Nothing is prefetched if the stride of `prefetched` is 0.
    """
    maximum = load_wide(x.flat, 0, count)
    label_score, label, source = maximum, load_wide(classes, 0, count), exps if len(exps.flat) else x
    for c in range(n_classes):
        score = load_wide(x.flat, c * x.stride, count)
        if len(exps.flat):  # A copy, since planes that lie a power of two apart would evict each other from the cache.
            store_wide(exps.flat, c * exps.stride, count, score)
        maximum, label_score = where(score > maximum, score, maximum), where(label != c, label_score, score)
    total, partial, smoothing_sum = splat_wide(0, 0.0), splat_wide(0, x.flat), splat_wide(0, 0.0)
    for c in range(n_classes):
        # The hardware prefetcher does not follow so many streams.
        for k in range(0, WIDE if prefetched.stride else 0, width(x.flat)):
            prefetch(x.flat, c * x.stride + _PREFETCH_DISTANCE + k)
            prefetch(prefetched.flat, c * prefetched.stride + k)
        score = load_wide(source.flat, c * source.stride, count)
        term = exp_nonpositive(score - maximum)
        if len(exps.flat):
            store_wide(exps.flat, c * exps.stride, count, term)
        partial = partial + term
        if c % _PARTIAL_SUM_TERMS == _PARTIAL_SUM_TERMS - 1:
            total, partial = total + cast_vector(partial, 0.0), splat_wide(0, x.flat)
        if smoothing is not None:
            weight, gap = smoothing.per_class[c], cast_vector(maximum, 0.0) - cast_vector(score, 0.0)
            smoothing_sum = smoothing_sum + gap * weight if weight else smoothing_sum
    if n_classes >= _PARTIAL_SUM_TERMS:
        partial = cast_vector(total + cast_vector(partial, 0.0), exp_sums)
    store_wide(exp_sums, 0, WIDE, partial)
    store_wide(gaps, 0, WIDE, maximum - label_score)
    if smoothing is not None:
        store_wide(smoothing_sums, 0, WIDE, cast_vector(smoothing_sum, smoothing_sums))


@helper
def across_positions(
    x: Planes, exps: Planes, grad: Planes, n_classes: int, classes: np.ndarray, weights: np.ndarray,
    scales: np.ndarray, losses: np.ndarray, prefetches: bool, smoothing: Smoothing | None, gamma: float | None,
) -> None:  # fmt: skip
    """The losses and gradients of neighbouring positions, with vectors along the positions.

    `exps` is a buffer for the exponentials. It may be `x` or `grad`, or empty if `grad` is.
    """
    count, label_weights, smoothing_sums = len(classes), scratch(BLOCK, losses), scratch(BLOCK, losses)
    exp_sums, gaps, padded_count = scratch(BLOCK, losses), scratch(BLOCK, losses), -(-count // WIDE) * WIDE
    for k in range(0, count, WIDE):
        _exponentiate(
            Planes(x.flat[k:], x.stride), Planes(exps.flat[k:], exps.stride), n_classes, classes[k:],
            min(count - k, WIDE), exp_sums[k:], gaps[k:], smoothing_sums[k:], smoothing,
            Planes(grad.flat[k:], grad.stride * prefetches),
        )  # fmt: skip
    for k in range(padded_count):
        label_weights[k] = 1.0
    for k in range(count if len(weights) else 0):
        label_weights[k] = weights[max(classes[k], 0)]
    _gaps_to_losses(exp_sums[:padded_count], gaps, label_weights, smoothing_sums, smoothing, gamma)
    smoothing_total = 0.0
    if smoothing is not None:
        smoothing_total = smoothing.total
    for k in range(0, count, WIDE):
        lanes = min(count - k, WIDE)
        label, weight = load_wide(classes, k, lanes), load_wide(label_weights, k, WIDE)
        is_kept, zero, scale = label != SKIPPED, splat_wide(0, losses), load_wide(scales, k, lanes)
        store_wide(losses, k, lanes, where(is_kept, load_wide(gaps, k, WIDE), zero))
        factor, one_hot = scale * (weight + smoothing_total) / load_wide(exp_sums, k, WIDE), scale * weight
        for c in range(n_classes if len(grad.flat) else 0):
            class_grad = load_wide(exps.flat, c * exps.stride + k, lanes) * factor - where(label != c, zero, one_hot)
            if smoothing is not None:
                class_grad = class_grad - scale * smoothing.per_class[c]
            store_wide(grad.flat, c * grad.stride + k, lanes, where(is_kept, class_grad, zero))


@loss_kernel
@helper
def planes(
    first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, labels: Labels,
    smoothing: Smoothing | None, gamma: float | None, plane: int,
) -> None:  # fmt: skip
    """For [batch, classes, plane], with vectors along the plane."""
    size, weights = labels.n_classes, labels.weights
    classes, done = read_classes(labels, first, scratch(BLOCK, np.int32(0))[: len(losses)]), 0
    tile = scratch(_MAX_CLASS_TILE, inputs[0])
    # It is 0 if the classes do not fit the tile. The exponentials are then kept in the gradient.
    stride = min(max(_CLASS_TILE // size, WIDE), _MAX_CLASS_TILE // size) & -WIDE
    while done < len(classes):
        at, run = plane_run(first, done, classes, size, plane)
        x, grad, run = Planes(inputs[0][at:], plane), Planes(grads[0][at:], plane), run[: stride or WIDE]
        exps = Planes(tile, stride) if stride else grad
        across_positions(x, exps, grad, size, run, weights, scales[done:], losses[done:], True, smoothing, gamma)
        done += len(run)


@loss_kernel
@helper
def short_rows(
    first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, labels: Labels,
    smoothing: Smoothing | None, gamma: float | None,
) -> None:  # fmt: skip
    """For [batch, classes] with up to `FEW_CLASSES`. Tiles of rows are transposed and treated as planes."""
    size, weights = labels.n_classes, labels.weights
    classes, kept_rows = read_classes(labels, first, scratch(BLOCK, np.int32(0))[: len(losses)]), scratch(BLOCK, 0)
    x, grad = inputs[0][first * size :], grads[0][first * size :]
    kept = _list_kept_rows(classes, kept_rows, losses, grad, size, is_large(grads[0]))
    stride = min(_CLASS_TILE // size & -WIDE, BLOCK)
    transposed, kept_classes, kept_scales, kept_losses = scratch(_CLASS_TILE, x), classes, scales, losses
    if kept < len(classes):
        kept_classes, kept_scales, kept_losses = scratch(BLOCK, classes), scratch(BLOCK, x), scratch(BLOCK, x)
        for k in range(kept):
            kept_classes[k], kept_scales[k] = classes[np.uintp(kept_rows[k])], scales[np.uintp(kept_rows[k])]
    # One buffer holds the scores, then their exponentials, then the gradient.
    scores, tile_grad = Planes(transposed, stride), Planes(transposed[: _CLASS_TILE if len(grad) else 0], stride)
    for start in range(0, kept, stride):
        tile = kept_rows[start : min(start + stride, kept)]
        transpose_rows(x, tile, size, transposed, stride, True, grad)
        across_positions(
            scores, scores, tile_grad, size, kept_classes[start : start + len(tile)], weights, kept_scales[start:],
            kept_losses[start:], False, smoothing, gamma,
        )  # fmt: skip
        if len(grad):
            transpose_rows(grad, tile, size, transposed, stride, False, grad)
    for k in range(kept if kept < len(classes) else 0):
        losses[np.uintp(opaque(kept_rows[k]))] = kept_losses[k]
