"""The fused kernel of softmax and negative log-likelihood.

With p = softmax(x), the loss of label y is log(sum(exp(x - max x))) + (max x - x[y]), and its derivative is p minus
the one-hot row of y. The exponentials are computed once, into the gradient, and scaled there while still in cache.
"""

from typing import Any

import numpy as np

from sparkdl_criteria.criteria.labels import SKIPPED, Coding, class_weight, read_classes, weigh
from sparkdl_criteria.criteria.scan import BLOCK, summing
from sparkdl_criteria.runtime.intrinsics import accumulate, as_type_of, prefetch, scratch
from sparkdl_criteria.runtime.jit import helper
from sparkdl_criteria.runtime.vector_math import ZERO, exp_nonpositive, largest, log

# Rows up to this long are transposed into a tile, so that vectors run across rows.
SHORT_ROW = 64
_TILE = 4096
_STRETCH = 1024


@helper
def _clear(vector: np.ndarray) -> None:
    for k in range(len(vector)):
        vector[k] = ZERO


@helper
def _exponentials(row: np.ndarray, peak: Any, out: np.ndarray, ahead: int) -> float:
    """The sum of exp(row - peak), whose terms also go to `out` unless that is empty.

    The arithmetic leaves memory idle, so the row that lies `ahead` is fetched meanwhile.
    """
    total = 0.0
    for start in range(0, len(row), _STRETCH):
        x, terms = row[start : start + _STRETCH], out[start:]
        for k in range(0, len(x), 64 // row.itemsize):
            prefetch(x, ahead + k)
        if len(out):
            for k in range(len(x)):
                terms[k] = term = exp_nonpositive(x[k] - peak)
                total = accumulate(total, term)
        else:
            for k in range(len(x)):
                total = accumulate(total, exp_nonpositive(x[k] - peak))
    return total


@summing
@helper
def long_rows(
    first: int,
    scales: Any,
    losses: Any,
    gradient: Any,
    input: Any,
    target: Any,
    coding: Coding,
    size: int,
    weights: Any,
) -> None:
    """One row at a time, with vectors along the classes."""
    labels = scratch(BLOCK, np.int32(0))[: len(losses)]
    read_classes(target[first:], coding, labels)
    for k, label in enumerate(labels):
        start = (first + k) * size
        row, slopes = input[start : start + size], gradient[start : start + size]
        if label == SKIPPED:
            losses[k] = ZERO
            _clear(slopes)
            continue
        peak, weight = largest(row), class_weight(weights, label)
        total = _exponentials(row, peak, slopes, size)
        losses[k] = weigh(weight, log(total) + (np.float64(peak) - row[label]))
        if len(slopes):
            scale, own = weight * scales[k], slopes[label]
            factor = as_type_of(scale / total, row)
            for c in range(size):
                slopes[c] *= factor
            slopes[label] = scale * (own / total - 1)


@helper
def _columns(
    scores: Any, stride: int, size: int, labels: Any, weights: Any, scales: Any, losses: Any, slopes: Any
) -> None:
    """Cross entropy of `len(labels)` positions side by side, class c of position k being `scores[c * stride + k]`."""
    count = len(labels)
    peaks, factors, totals = scratch(BLOCK, scores), scratch(BLOCK, scores), scratch(BLOCK, 0.0)
    gaps, label_weights = scratch(BLOCK, 0.0), scratch(BLOCK, 0.0)
    for k in range(count):
        peaks[k], totals[k] = scores[k], 0.0
    for c in range(1, size):
        x = scores[c * stride :]
        for k in range(count):
            peaks[k] = x[k] if x[k] > peaks[k] else peaks[k]
    for c in range(size):
        x, terms = scores[c * stride :], slopes[c * stride :]
        for k in range(count):
            terms[k] = term = exp_nonpositive(x[k] - peaks[k])
            totals[k] += term
    for k in range(count):
        gaps[k] = np.float64(peaks[k]) - scores[labels[k] * stride + k]
        label_weights[k] = class_weight(weights, labels[k])
    for k in range(count):
        losses[k] = weigh(label_weights[k], log(totals[k]) + gaps[k])
        factors[k] = label_weights[k] * scales[k] / totals[k]
    for k in range(count):
        slopes[labels[k] * stride + k] -= totals[k]
    for c in range(size):
        terms = slopes[c * stride :]
        for k in range(count):
            terms[k] *= factors[k]


@summing
@helper
def short_rows(
    first: int,
    scales: Any,
    losses: Any,
    gradient: Any,
    input: Any,
    target: Any,
    coding: Coding,
    size: int,
    weights: Any,
) -> None:
    """Unpadded rows are gathered into a transposed tile, so padding is never read and costs only its zeros."""
    all_labels = scratch(BLOCK, np.int32(0))[: len(losses)]
    read_classes(target[first:], coding, all_labels)
    rows, labels = scratch(BLOCK, np.int32(0)), scratch(BLOCK, np.int32(0))
    kept_scales, kept_losses = scratch(BLOCK, input), scratch(BLOCK, input)
    kept = 0
    for k, label in enumerate(all_labels):
        rows[kept], labels[kept], kept_scales[kept] = k, label, scales[k] if len(gradient) else ZERO
        kept += label != SKIPPED
    x, slopes = input[first * size :], gradient[first * size : (first + len(losses)) * size]
    if kept < len(losses):
        _clear(losses)
        _clear(slopes)
    scores, tile = scratch(_TILE, input), scratch(_TILE, input)
    stride = min(_TILE // size // 64 * 64, 256)
    for start in range(0, kept, stride):
        count = min(stride, kept - start)
        for k in range(count):
            at = np.uint64(rows[start + k] * size)
            for c in range(size):
                scores[np.uint64(c * stride + k)] = x[at + np.uint64(c)]
        _columns(scores, stride, size, labels[start : start + count], weights, kept_scales[start:], kept_losses, tile)
        for k in range(count):
            losses[rows[start + k]] = kept_losses[k]
        for k in range(count if len(slopes) else 0):
            at = np.uint64(rows[start + k] * size)
            for c in range(size):
                slopes[at + np.uint64(c)] = tile[np.uint64(c * stride + k)]
