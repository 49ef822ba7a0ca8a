"""The fused kernels of softmax and negative log-likelihood.

With p = softmax(x), the loss of label y is log(sum(exp(x - max x))) + (max x - x[y]), and its derivative is p minus
the one-hot row of y. The exponentials are computed once and scaled while still in cache.

Label smoothing adds sum(shares[c] * -log p[c]), whose derivative is sum(shares) * p - shares. A focal `gamma` scales
loss and derivative by a factor each. Where either is None, its code is not compiled.
"""

from typing import Any

import numpy as np

from sparkdl_criteria.criteria.labels import SKIPPED, Labels, class_weight, plane_run, read_classes, weigh
from sparkdl_criteria.criteria.scan import BLOCK, clear, summing
from sparkdl_criteria.runtime.intrinsics import accumulate, as_type_of, prefetch, scratch, use_widest_vectors
from sparkdl_criteria.runtime.jit import helper
from sparkdl_criteria.runtime.lanes import width
from sparkdl_criteria.runtime.rows import row_exp_sum, row_max, row_scale
from sparkdl_criteria.runtime.vector_math import ZERO, exp_nonpositive, log

_TILE = 2048

#: What is left of the label's own weight, the sum of the shares, and each class's share.
Smoothing = tuple[float, float, np.ndarray]


@helper
def _finish(totals: Any, values: Any, pulls: Any, spreads: Any, smoothing: Any, gamma: Any) -> None:
    """Turn `values` from max x - x[y] into losses, and `pulls` from class weights into the factor of p - one-hot.

    `totals` are the sums of exponentials, and `spreads` those of shares * (max x - x).
    """
    use_widest_vectors()
    for k in range(len(totals)):
        log_total, pull = log(totals[k]), pulls[k]
        surprise = log_total + values[k]
        if smoothing is not None:
            pull *= smoothing[0]
        loss = weigh(pull, surprise)
        if smoothing is not None:
            loss += smoothing[1] * log_total + spreads[k]
        if gamma is not None:
            p = exp_nonpositive(-surprise)
            focus = exp_nonpositive(gamma * log(1 - p))
            loss, pull = loss * focus, pull * (0.0 if p == 1 else focus * (1 + gamma * weigh(p, surprise) / (1 - p)))
        values[k], pulls[k] = loss, pull


@summing
@helper
def rows(
    first: int, scales: Any, losses: Any, gradients: Any, inputs: Any, given: Labels, smoothing: Any, gamma: Any
) -> None:
    """For [batch, classes], with vectors along the classes. Skipped rows are never read.

    Short rows go through each pass a tile at a time: the processor then overlaps neighbouring rows, whose own steps
    all wait for each other, and the logarithms and divisions are vectorised across rows.
    """
    _, _, size, weights = given
    labels, kept_rows = (
        read_classes(given, first, scratch(BLOCK, np.int32(0))[: len(losses)]),
        scratch(BLOCK, 0),
    )
    x, slopes = inputs[0][first * size :], gradients[0][first * size :]
    kept = 0
    for k in range(len(labels)):
        kept_rows[kept] = k
        if labels[k] == SKIPPED:
            losses[k] = ZERO
            clear(slopes[k * size : (k + 1) * size])
        else:
            kept += 1

    stride = (size + width(x) - 1) & -width(x)
    # The exponentials of a row that is too long for the tile wait in the gradient.
    long, tile_rows = stride > _TILE, max(_TILE // stride, 1)
    terms = slopes if long or not len(slopes) else scratch(_TILE, x)
    peaks, totals, values = scratch(BLOCK, x), scratch(BLOCK, 0.0), scratch(BLOCK, 0.0)
    pulls, spreads = scratch(BLOCK, 0.0), scratch(BLOCK, 0.0)
    for start in range(0, kept, tile_rows):
        tile = kept_rows[start : min(start + tile_rows, kept)]
        for k, row in enumerate(tile):
            peaks[k] = peak = row_max(x, row * size, size)
            values[k] = np.float64(peak) - x[row * size + labels[row]]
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
def _side_by_side(
    x: Any,
    slopes: Any,
    size: int,
    plane: int,
    labels: Any,
    weights: Any,
    scales: Any,
    losses: Any,
    smoothing: Any,
    gamma: Any,
) -> None:
    """Neighbouring positions of one sample, class c of position k being `x[c * plane + k]`."""
    use_widest_vectors()
    count, peaks, factors = len(labels), scratch(BLOCK, x), scratch(BLOCK, x)
    totals, values, pulls, spreads = scratch(BLOCK, 0.0), scratch(BLOCK, 0.0), scratch(BLOCK, 0.0), scratch(BLOCK, 0.0)
    for k in range(count):
        peaks[k], factors[k], totals[k], spreads[k] = x[k], x[k], 0.0, 0.0
    for c in range(1, size):  # Choosing the label's score on the way is cheaper than gathering it afterwards.
        scores = x[c * plane :]
        for k in range(count):
            score = scores[k]
            peaks[k], factors[k] = (
                score if score > peaks[k] else peaks[k],
                score if labels[k] == np.int32(c) else factors[k],
            )
    for k in range(count):
        values[k], pulls[k] = np.float64(peaks[k]) - factors[k], 1.0
    for k in range(count if len(weights) else 0):
        pulls[k] = weights[max(labels[k], 0)]
    for c in range(size):
        scores, terms = x[c * plane :], slopes[c * plane :] if len(slopes) else factors
        for k in range(count, 2 * count, width(x)):  # The processor does not follow this many streams by itself.
            prefetch(scores, k)
            prefetch(terms, k)
        for k in range(count):
            terms[k] = term = exp_nonpositive(scores[k] - peaks[k])
            totals[k] += term
            if smoothing is not None:
                spreads[k] += weigh(smoothing[2][c], np.float64(peaks[k]) - scores[k])
    _finish(totals[:count], values, pulls, spreads, smoothing, gamma)
    for k in range(count):
        losses[k] = ZERO if labels[k] == SKIPPED else values[k]
    if not len(slopes):
        return
    shared, own_pulls = 0.0, peaks
    if smoothing is not None:
        shared = smoothing[1]
    for k in range(count):
        factors[k], own_pulls[k] = scales[k] * (pulls[k] + shared) / totals[k], scales[k] * pulls[k]
    for c in range(size):
        terms = slopes[c * plane :]
        for k in range(count):
            slope = terms[k] * factors[k] - (own_pulls[k] if labels[k] == np.int32(c) else ZERO)
            if smoothing is not None:
                slope -= scales[k] * as_type_of(smoothing[2][c], x)
            terms[k] = ZERO if labels[k] == SKIPPED else slope


@summing
@helper
def planes(
    first: int,
    scales: Any,
    losses: Any,
    gradients: Any,
    inputs: Any,
    given: Labels,
    smoothing: Any,
    gamma: Any,
    plane: int,
) -> None:
    """For [batch, classes, plane], with vectors along the plane."""
    _, _, size, weights = given
    labels, done = read_classes(given, first, scratch(BLOCK, np.int32(0))[: len(losses)]), 0
    while done < len(labels):
        at, run = plane_run(first, done, labels, size, plane)
        x, slopes = inputs[0][at:], gradients[0][at:]
        _side_by_side(x, slopes, size, plane, run, weights, scales[done:], losses[done:], smoothing, gamma)
        done += len(run)
