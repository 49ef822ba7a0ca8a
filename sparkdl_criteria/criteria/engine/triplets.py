"""The kernels of the triplet margin loss.

Of the three distances, `near` is from the anchor to the positive and `far` from the anchor to the negative. `swapped`
is from the positive to the negative, and infinite unless the criterion may use it.
"""

import math

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, from_bits, scratch, to_bits
from sparkdl_criteria.backend.simd.rows import TERMS_PER_LANE
from sparkdl_criteria.backend.simd.transpose import transpose_rows
from sparkdl_criteria.backend.simd.vector_math import HALF, ONE, ZERO, exp, exp_nonpositive, log, sign
from sparkdl_criteria.backend.simd.vectors import load, load_part, splat, store, store_part, sum_of, width
from sparkdl_criteria.criteria.engine.loops import BLOCK, Arrays, buffered, clear, loss_kernel
from sparkdl_criteria.criteria.engine.rowwise import list_counted_rows

#: Up to here `short_rows` is faster than `formula_for_p_2`: with 10 features it takes 60% of the time.
FEW_FEATURES = 20
# The numbers in a tile of transposed rows.
_TILE = 1024


@helper
def _triplet(near: float, far: float, swapped: float, margin: float, scale: float) -> tuple[float, float, float, float]:
    """The loss, and its derivatives in the three distances times `scale`. Two equal distances share theirs."""
    violation = near - (swapped if swapped < far else far) + margin
    loss = ZERO if violation <= ZERO else violation
    scale *= sign(loss)
    swapped_scale = scale if swapped < far else (HALF * scale if swapped == far else ZERO)
    return loss, scale, swapped_scale - scale, -swapped_scale


@helper
def _difference(a: np.ndarray, b: np.ndarray, at: int, eps: float) -> float:
    """A vector of a - b + eps from `at` on, with 0 beyond the end of the rows."""
    if at + width(a) <= len(a):
        return load(a, at) - load(b, at) + eps
    return load_part(a, at, len(a) - at, 0) - load_part(b, at, len(a) - at, eps) + eps


@helper
def _over_distance(scale: float, distance: float) -> float:
    return ZERO if distance == ZERO else scale / distance


@helper
def _distance(a: np.ndarray, b: np.ndarray, p: float, eps: float) -> float:
    """The p-norm of a - b + eps."""
    total = 0.0
    if p == 1:
        for c in range(len(a)):
            total = accumulate(total, abs(a[c] - b[c] + eps))
        return total
    # LLVM vectorises only a maximum of integers. The bits of floats from 0 up have the same order, with NaN last.
    max_bits = to_bits(as_type_of(0, a))
    for c in range(len(a)):
        max_bits = max(max_bits, to_bits(abs(a[c] - b[c] + eps)))
    largest, exponent = from_bits(max_bits, eps), as_type_of(p, a)
    if p == math.inf or not 0 < largest < math.inf:
        return largest
    for c in range(len(a)):  # Relative to the largest, so that no power overflows.
        total = accumulate(total, exp_nonpositive(exponent * log(abs(a[c] - b[c] + eps) / largest)))
    return largest * total ** (1 / p)


@helper
def _add_distance_grad(
    a: np.ndarray, b: np.ndarray, distance: float, p: float, eps: float, scale: float, grad_a: np.ndarray,
    grad_b: np.ndarray,
) -> None:  # fmt: skip
    """Add the derivatives of `_distance`, times `scale`. Under the maximum norm, equal differences share theirs."""
    if scale == 0 or distance == 0:
        return
    norm, exponent, ties = as_type_of(distance, a), as_type_of(p - 1, a), 0
    for c in range(len(a) if p == math.inf else 0):
        ties += abs(a[c] - b[c] + eps) == norm
    factor = as_type_of(scale / max(ties, 1), a)
    if p == 1:
        for c in range(len(a)):
            grad = factor * sign(a[c] - b[c] + eps)
            grad_a[c], grad_b[c] = grad_a[c] + grad, grad_b[c] - grad
        return
    for c in range(len(a)):
        difference = a[c] - b[c] + eps
        power = exp(exponent * log(abs(difference) / norm))
        grad = factor * sign(difference) * (ONE if (abs(difference) == norm) | (difference == ZERO) else power)
        grad_a[c], grad_b[c] = grad_a[c] + grad, grad_b[c] - grad


def formula_for_p_2(
    anchor: np.ndarray, positive: np.ndarray, negative: np.ndarray, grad_anchor: np.ndarray,
    grad_positive: np.ndarray, grad_negative: np.ndarray, scale: float, margin: float, p: float, eps: float,
    swap: float,
) -> float:  # fmt: skip
    """In two passes over a row, which take about two thirds of the time of `formula_for_any_p`."""
    size, step = len(anchor), width(anchor)
    near = far = swapped = 0.0
    for start in range(0, size, TERMS_PER_LANE * step):
        near_part = far_part = swapped_part = splat(0, anchor)
        for c in range(start, min(start + TERMS_PER_LANE * step, size), step):
            u, v = _difference(anchor, positive, c, eps), _difference(anchor, negative, c, eps)
            near_part, far_part = near_part + u * u, far_part + v * v
            if swap:
                w = _difference(positive, negative, c, eps)
                swapped_part = swapped_part + w * w
        near, far = near + sum_of(near_part), far + sum_of(far_part)
        swapped += sum_of(swapped_part) if swap else 0.0
    near, far, swapped = math.sqrt(near), math.sqrt(far), math.sqrt(swapped) if swap else math.inf
    loss, near_scale, far_scale, swapped_scale = _triplet(near, far, swapped, margin, scale)
    near_scale, far_scale = _over_distance(near_scale, near), _over_distance(far_scale, far)
    swapped_scale = _over_distance(swapped_scale, swapped) if swap else 0.0
    for c in range(0, len(grad_anchor), step):
        u = _difference(anchor, positive, c, eps) * near_scale
        v = _difference(anchor, negative, c, eps) * far_scale
        w = _difference(positive, negative, c, eps) * swapped_scale if swap else splat(0, anchor)
        store_part(grad_anchor, c, min(size - c, step), u + v)
        store_part(grad_positive, c, min(size - c, step), w - u)
        store_part(grad_negative, c, min(size - c, step), 0 - (v + w))
    return loss


def formula_for_any_p(
    anchor: np.ndarray, positive: np.ndarray, negative: np.ndarray, grad_anchor: np.ndarray,
    grad_positive: np.ndarray, grad_negative: np.ndarray, scale: float, margin: float, p: float, eps: float,
    swap: float,
) -> float:  # fmt: skip
    """Each distance and each of its derivatives takes its own passes over the row."""
    offset = as_type_of(eps, anchor)
    near, far = _distance(anchor, positive, p, offset), _distance(anchor, negative, p, offset)
    swapped = _distance(positive, negative, p, offset) if swap else math.inf
    loss, near_scale, far_scale, swapped_scale = _triplet(near, far, swapped, margin, scale)
    if len(grad_anchor):
        for grad in (grad_anchor, grad_positive, grad_negative):
            clear(grad)
        _add_distance_grad(anchor, positive, near, p, offset, near_scale, grad_anchor, grad_positive)
        _add_distance_grad(anchor, negative, far, p, offset, far_scale, grad_anchor, grad_negative)
        _add_distance_grad(positive, negative, swapped, p, offset, swapped_scale, grad_positive, grad_negative)
    return loss


@loss_kernel
@buffered
@helper
def short_rows(
    first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, _targets: Arrays, size: int,
    _target_size: int, rows_per_sample: int, weights: np.ndarray, settings: tuple[float, float, float, float],
) -> None:  # fmt: skip
    """For p = 2 and up to `FEW_FEATURES`. Tiles of rows are transposed, so that vectors run across the rows."""
    margin, _, eps, swap = settings
    rows = scratch(BLOCK, 0)
    count = list_counted_rows(first, rows_per_sample, weights, losses, rows)
    stride = min(_TILE // size & -width(losses), BLOCK)
    tiles = anchor, positive, negative = scratch(_TILE, losses), scratch(_TILE, losses), scratch(_TILE, losses)
    # For each row the squared distances, and then what their differences are multiplied by in the gradient.
    near, far, swapped = scratch(BLOCK, losses), scratch(BLOCK, losses), scratch(BLOCK, losses)
    results = scratch(BLOCK, losses)
    for start in range(0, count, stride):
        tile = rows[start : min(start + stride, count)]
        for member in range(3):
            x, grad = inputs[member][first * size :], grads[member][first * size :]
            transpose_rows(x, tile, size, tiles[member], stride, True, grad)
        for k in range(0, len(tile), width(losses)):
            near_sum = far_sum = swapped_sum = splat(0, losses)
            for at in range(k, size * stride, stride):
                a, p, n = load(anchor, at), load(positive, at), load(negative, at)
                u, v, w = a - p + eps, a - n + eps, p - n + eps
                near_sum, far_sum, swapped_sum = near_sum + u * u, far_sum + v * v, swapped_sum + w * w
                store(anchor, at, u)
                store(positive, at, v)
                store(negative, at, w)
            store(near, k, near_sum)
            store(far, k, far_sum)
            store(swapped, k, swapped_sum if swap else splat(math.inf, losses))
        for k in range(len(tile)):
            results[k] = scales[np.uintp(tile[k])] if len(grads[0]) else ZERO
        for k in range(len(tile)):
            distances = math.sqrt(near[k]), math.sqrt(far[k]), math.sqrt(swapped[k])
            results[k], near_scale, far_scale, swapped_scale = _triplet(
                distances[0], distances[1], distances[2], as_type_of(margin, losses), results[k]
            )
            near[k], far[k] = _over_distance(near_scale, distances[0]), _over_distance(far_scale, distances[1])
            swapped[k] = _over_distance(swapped_scale, distances[2])
        for k in range(len(tile)):
            losses[np.uintp(tile[k])] = results[k]
        for k in range(0, len(tile) if len(grads[0]) else 0, width(losses)):
            for at in range(k, size * stride, stride):
                u, v = load(anchor, at) * load(near, k), load(positive, at) * load(far, k)
                w = load(negative, at) * load(swapped, k)
                store(anchor, at, u + v)
                store(positive, at, w - u)
                store(negative, at, 0 - (v + w))
        for member in range(3 if len(grads[0]) else 0):
            grad = grads[member][first * size :]
            transpose_rows(grad, tile, size, tiles[member], stride, False, grad)
