"""The fused kernel of softmax and negative log-likelihood.

With p = softmax(x), the loss of label y is log(sum(exp(x - max x))) + (max x - x[y]), and its derivative is p minus
the one-hot row of y. The exponentials are computed once and scaled while still in cache.

Short rows go through each pass a tile at a time: the processor then overlaps neighbouring rows, whose own steps all
wait for each other, and the logarithms and divisions are vectorised across rows. Skipped rows are never read.
"""

from typing import Any

import numpy as np

from sparkdl_criteria.criteria.labels import SKIPPED, Coding, class_weight, read_classes, weigh
from sparkdl_criteria.criteria.scan import BLOCK, summing
from sparkdl_criteria.runtime.intrinsics import scratch
from sparkdl_criteria.runtime.jit import helper
from sparkdl_criteria.runtime.lanes import width
from sparkdl_criteria.runtime.rows import row_affine, row_exp_sum, row_max
from sparkdl_criteria.runtime.vector_math import ZERO, log

_TILE = 2048


@helper
def _clear(vector: np.ndarray) -> None:
    for k in range(len(vector)):
        vector[k] = ZERO


@summing
@helper
def cross_entropy(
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
    """The block of `CrossEntropyCriterion`."""
    labels, rows = scratch(BLOCK, np.int32(0))[: len(losses)], scratch(BLOCK, 0)
    read_classes(target[first:], coding, labels)
    x, slopes = input[first * size :], gradient[first * size :]
    kept = 0
    for k in range(len(labels)):
        rows[kept] = k
        if labels[k] == SKIPPED:
            losses[k] = ZERO
            _clear(slopes[k * size : (k + 1) * size])
        else:
            kept += 1

    stride = (size + width(x) - 1) & -width(x)
    # The exponentials of a row that is too long for the tile wait in the gradient.
    long, tile_rows = stride > _TILE, max(_TILE // stride, 1)
    terms = slopes if long or not len(slopes) else scratch(_TILE, x)
    peaks, factors = scratch(BLOCK, x), scratch(BLOCK, x)
    totals, values, label_weights = scratch(BLOCK, 0.0), scratch(BLOCK, 0.0), scratch(BLOCK, 0.0)
    for start in range(0, kept, tile_rows):
        tile = rows[start : min(start + tile_rows, kept)]
        for k, row in enumerate(tile):
            peaks[k] = peak = row_max(x, row * size, size)
            values[k] = np.float64(peak) - x[row * size + labels[row]]
            label_weights[k] = class_weight(weights, labels[row])
        for k, row in enumerate(tile):
            later = start + k + tile_rows
            ahead = (rows[later] if later < kept else row + tile_rows) * size
            terms_at = row * size if long else k * stride
            totals[k] = row_exp_sum(x, row * size, size, peaks[k], terms, terms_at, slopes, ahead)
        for k in range(len(tile)):
            values[k] = weigh(label_weights[k], log(totals[k]) + values[k])
            factors[k] = label_weights[k] / totals[k]
        for k, row in enumerate(tile):
            losses[row] = values[k]
            if len(slopes):
                terms_at, factor = row * size if long else k * stride, factors[k] * scales[row]
                own = terms[terms_at + labels[row]]
                row_affine(terms, terms_at, size, factor, -ZERO, slopes, row * size)
                slopes[row * size + labels[row]] = factor * (own - totals[k])
