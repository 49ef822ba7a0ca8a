"""The fused kernels of softmax and negative log-likelihood.

With p = softmax(x), the loss of label y is log(sum(exp(x - max x))) + (max x - x[y]), and its derivative is p minus
the one-hot row of y. The exponentials are computed once and scaled while still in cache.

Label smoothing adds sum(shares[c] * -log p[c]), whose derivative is sum(shares) * p - shares. A focal `gamma` scales
loss and derivative by a factor each. Where either is None, its code is not compiled.
"""

from typing import Any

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
from sparkdl_criteria.criteria.engine.loops import BLOCK, clear, loss_kernel

_TILE, _TURNED, _LARGEST_TILE = 2048, 4096, 16384
# With more, a row fills its vectors well enough that turning it costs more than it gains.
FEW_CLASSES = 20
# How far ahead in a plane its scores are asked for, and how many terms are added before they join a float64 sum.
_AHEAD, _TERMS_AT_ONCE = 96, 16

#: What is left of the label's own weight, the sum of the shares, and each class's share.
Smoothing = tuple[float, float, np.ndarray]


@helper
def smoothed_loss(log_total: Any, gap: Any, pull: Any, shared: Any, spread: Any) -> Any:
    """From log(sum(exp(x - max x))), max x - x[y], the label's weight, the sum of the shares, and their spread."""
    return weigh(pull, log_total + gap) + (shared * log_total + spread)


@helper
def _finish(totals: Any, values: Any, pulls: Any, spreads: Any, smoothing: Any, gamma: Any) -> None:
    """Turn `values` from max x - x[y] into losses, and `pulls` from class weights into the factor of p - one-hot.

    `totals` are the sums of exponentials, and `spreads` those of shares * (max x - x). All have the input's type.
    """
    for k in range(len(totals)):
        log_total, pull = log(totals[k]), pulls[k]
        surprise = log_total + values[k]
        if smoothing is None:
            loss = weigh(pull, surprise)
        else:
            pull *= as_type_of(smoothing[0], pull)
            loss = smoothed_loss(log_total, values[k], pull, as_type_of(smoothing[1], pull), spreads[k])
        if gamma is not None:
            p = exp_nonpositive(-np.float64(surprise))
            focus = exp_nonpositive(gamma * log(1 - p))
            factor = 0.0 if p == 1 else focus * (1 + gamma * weigh(p, surprise) / (1 - p))
            loss, pull = as_type_of(loss * focus, pull), as_type_of(pull * factor, pull)
        values[k], pulls[k] = loss, pull
        interleave()


@helper
def _keep(labels: Any, kept_rows: Any, losses: Any, slopes: Any, size: int, streams: bool) -> int:
    """List the rows that count and return their number. Clear the losses and the slopes of the others."""
    kept, k = 0, 0
    while k < len(labels):
        start = k
        while k < len(labels) and labels[np.uintp(k)] == SKIPPED:
            k += 1
        if k > start:
            clear(losses[start:k])
            if streams:
                stream_value(0, slopes[start * size : k * size])
            else:
                clear(slopes[start * size : k * size])
        while k < len(labels) and labels[np.uintp(k)] != SKIPPED:
            kept_rows[np.uintp(kept)], kept, k = k, kept + 1, k + 1
    return kept


@loss_kernel
@helper
def rows(
    first: int, scales: Any, losses: Any, grads: Any, inputs: Any, given: Labels, smoothing: Any, gamma: Any
) -> None:
    """For [batch, classes], with vectors along the classes. Skipped rows are never read.

    Short rows go through each pass a tile at a time: the processor then overlaps neighbouring rows, whose own steps
    all wait for each other, and the logarithms and divisions are vectorised across rows.
    """
    size, weights = given.n_classes, given.weights
    labels, kept_rows = (
        read_classes(given, first, scratch(BLOCK, np.int32(0))[: len(losses)]),
        scratch(BLOCK, 0),
    )
    x, slopes = inputs[0][first * size :], grads[0][first * size :]
    kept = _keep(labels, kept_rows, losses, slopes, size, is_large(grads[0]))

    stride = (size + width(x) - 1) & -width(x)
    # The exponentials of a row that is too long for the tile wait in the gradient.
    long, tile_rows = stride > _TILE, max(_TILE // stride, 1)
    terms = slopes if long or not len(slopes) else scratch(_TILE, x)
    peaks, totals, values = scratch(BLOCK, x), scratch(BLOCK, x), scratch(BLOCK, x)
    pulls, spreads = scratch(BLOCK, x), scratch(BLOCK, x)
    for start in range(0, kept, tile_rows):
        tile = kept_rows[start : min(start + tile_rows, kept)]
        for k, row in enumerate(tile):
            peaks[k] = peak = row_max(x, row * size, size)
            values[k] = peak - x[row * size + labels[row]]
            pulls[k] = class_weight(weights, labels[row])
            if smoothing is not None:
                scores, spread = x[row * size :], 0.0
                for c in range(size):
                    spread = accumulate(spread, weigh(smoothing[2][c], np.float64(peak) - scores[c]))
                spreads[k] = spread
        for k, row in enumerate(tile):
            later = start + k + tile_rows
            ahead = (kept_rows[later] if later < kept else row + tile_rows) * size
            terms_at = row * size if long else k * stride
            totals[k] = row_exp_sum(x, row * size, size, peaks[k], terms, terms_at, slopes, ahead)
        _finish(totals[: len(tile)], values, pulls, spreads, smoothing, gamma)
        for k, row in enumerate(tile):
            losses[row] = values[k]
            if len(slopes):
                terms_at, unit, shared = row * size if long else k * stride, scales[row] / totals[k], 0.0
                if smoothing is not None:
                    shared = smoothing[1]
                own = terms[terms_at + labels[row]]
                row_scale(terms, terms_at, size, unit * (pulls[k] + shared), slopes, row * size)
                slopes[row * size + labels[row]] = unit * (pulls[k] * (own - totals[k]) + shared * own)
                if smoothing is not None:
                    result, scale = slopes[row * size :], scales[row]
                    for c in range(size):
                        result[c] -= scale * smoothing[2][c]


@helper
def _exponentiate(
    x: Any, terms: Any, size: int, labels: Any, count: int, sums: Any, smoothing: Any, ahead: Any
) -> None:
    """For up to `WIDE` positions, whose sums stay in registers while the classes pass.

    `x`, `terms` and the array to fetch `ahead` are each a flat array and the distance between two of its classes.
    """
    (totals, values, spreads), peak = sums, load_wide(x[0], 0, count)
    own, classes, source = peak, load_wide(labels, 0, count), terms if len(terms[0]) else x
    for c in range(size):
        score = load_wide(x[0], c * x[1], count)
        if len(terms[0]):  # Planes that lie a power of two apart would push each other out of the cache.
            store_wide(terms[0], c * terms[1], count, score)
        peak, own = where(score > peak, score, peak), where(classes != c, own, score)
    total, part, spread = splat_wide(0, 0.0), splat_wide(0, x[0]), splat_wide(0, 0.0)
    for c in range(size):
        for k in range(0, WIDE if ahead[1] else 0, width(x[0])):  # The processor does not follow so many streams.
            prefetch(x[0], c * x[1] + _AHEAD + k)
            prefetch(ahead[0], c * ahead[1] + k)
        score = load_wide(source[0], c * source[1], count)
        term = exp_nonpositive(score - peak)
        if len(terms[0]):
            store_wide(terms[0], c * terms[1], count, term)
        part = part + term
        if c % _TERMS_AT_ONCE == _TERMS_AT_ONCE - 1:
            total, part = total + cast_vector(part, 0.0), splat_wide(0, x[0])
        if smoothing is not None:
            share, gap = smoothing[2][c], cast_vector(peak, 0.0) - cast_vector(score, 0.0)
            spread = spread + gap * share if share else spread
    if size >= _TERMS_AT_ONCE:
        part = cast_vector(total + cast_vector(part, 0.0), totals)
    store_wide(totals, 0, WIDE, part)
    store_wide(values, 0, WIDE, peak - own)
    if smoothing is not None:
        store_wide(spreads, 0, WIDE, cast_vector(spread, spreads))


@helper
def _side_by_side(
    x: Any, terms: Any, slopes: Any, size: int, labels: Any, weights: Any, scales: Any, losses: Any, fetches: bool,
    smoothing: Any, gamma: Any,
) -> None:  # fmt: skip
    """Neighbouring positions, class c of position k being `x[0][c * x[1] + k]`. So are `terms` and `slopes`.

    The exponentials wait in `terms`, which may be `x` or `slopes`, or empty if `slopes` is.
    """
    count, pulls, spreads = len(labels), scratch(BLOCK, losses), scratch(BLOCK, losses)
    totals, values, whole = scratch(BLOCK, losses), scratch(BLOCK, losses), -(-count // WIDE) * WIDE
    for k in range(0, count, WIDE):
        sums, ahead = (totals[k:], values[k:], spreads[k:]), (slopes[0][k:], slopes[1] * fetches)
        own = terms[0][k:], terms[1]
        _exponentiate((x[0][k:], x[1]), own, size, labels[k:], min(count - k, WIDE), sums, smoothing, ahead)
    for k in range(whole):
        pulls[k] = 1.0
    for k in range(count if len(weights) else 0):
        pulls[k] = weights[max(labels[k], 0)]
    _finish(totals[:whole], values, pulls, spreads, smoothing, gamma)
    shared = 0.0
    if smoothing is not None:
        shared = smoothing[1]
    for k in range(0, count, WIDE):
        lanes = min(count - k, WIDE)
        classes, pull = load_wide(labels, k, lanes), load_wide(pulls, k, WIDE)
        counts, zero, scale = classes != SKIPPED, splat_wide(0, losses), load_wide(scales, k, lanes)
        store_wide(losses, k, lanes, where(counts, load_wide(values, k, WIDE), zero))
        factor, own_pull = scale * (pull + shared) / load_wide(totals, k, WIDE), scale * pull
        for c in range(size if len(slopes[0]) else 0):
            slope = load_wide(terms[0], c * terms[1] + k, lanes) * factor - where(classes != c, zero, own_pull)
            if smoothing is not None:
                slope = slope - scale * smoothing[2][c]
            store_wide(slopes[0], c * slopes[1] + k, lanes, where(counts, slope, zero))


@loss_kernel
@helper
def planes(
    first: int, scales: Any, losses: Any, grads: Any, inputs: Any, given: Labels, smoothing: Any, gamma: Any,
    plane: int,
) -> None:  # fmt: skip
    """For [batch, classes, plane], with vectors along the plane."""
    size, weights = given.n_classes, given.weights
    labels, done = read_classes(given, first, scratch(BLOCK, np.int32(0))[: len(losses)]), 0
    tile, pitch = scratch(_LARGEST_TILE, inputs[0]), min(max(_TURNED // size, WIDE), _LARGEST_TILE // size) & -WIDE
    while done < len(labels):
        at, run = plane_run(first, done, labels, size, plane)
        x, slopes, run = (inputs[0][at:], plane), (grads[0][at:], plane), run[: pitch or WIDE]
        terms = (tile, pitch) if pitch else slopes
        _side_by_side(x, terms, slopes, size, run, weights, scales[done:], losses[done:], True, smoothing, gamma)
        done += len(run)


@loss_kernel
@helper
def short_rows(
    first: int, scales: Any, losses: Any, grads: Any, inputs: Any, given: Labels, smoothing: Any, gamma: Any
) -> None:
    """For [batch, classes] with up to `FEW_CLASSES`. Tiles of rows are turned on their side and treated as planes."""
    size, weights = given.n_classes, given.weights
    labels, kept_rows = read_classes(given, first, scratch(BLOCK, np.int32(0))[: len(losses)]), scratch(BLOCK, 0)
    x, slopes = inputs[0][first * size :], grads[0][first * size :]
    kept = _keep(labels, kept_rows, losses, slopes, size, is_large(grads[0]))
    pitch = min(_TURNED // size & -WIDE, BLOCK)
    turned, own_labels, own_scales, own_losses = scratch(_TURNED, x), labels, scales, losses
    if kept < len(labels):
        own_labels, own_scales, own_losses = scratch(BLOCK, labels), scratch(BLOCK, x), scratch(BLOCK, x)
        for k in range(kept):
            own_labels[k], own_scales[k] = labels[np.uintp(kept_rows[k])], scales[np.uintp(kept_rows[k])]
    both, results = (turned, pitch), (turned[: _TURNED if len(slopes) else 0], pitch)
    for start in range(0, kept, pitch):
        tile = kept_rows[start : min(start + pitch, kept)]
        transpose_rows(x, tile, size, turned, pitch, True, slopes)
        run, parts = own_labels[start : start + len(tile)], (own_scales[start:], own_losses[start:])
        _side_by_side(both, both, results, size, run, weights, *parts, False, smoothing, gamma)
        if len(slopes):
            transpose_rows(slopes, tile, size, turned, pitch, False, slopes)
    for k in range(kept if kept < len(labels) else 0):
        losses[np.uintp(opaque(kept_rows[k]))] = own_losses[k]
