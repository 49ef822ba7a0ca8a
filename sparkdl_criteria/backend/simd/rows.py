"""The passes of a softmax along one row, `array[at : at + size]` with a size of at least 1."""

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, prefetch
from sparkdl_criteria.backend.simd.vector_math import exp_nonpositive
from sparkdl_criteria.backend.simd.vectors import (
    load,
    load_part,
    max_of,
    splat,
    store,
    store_part,
    sum_of,
    where,
    width,
)

#: A lane adds up this many terms in the row's dtype before they join a float64 sum.
TERMS_PER_LANE = 16


@helper
def _last_load(array: np.ndarray, size: int) -> int:
    """Where the row's last load starts. That one is masked, and never empty."""
    return (size - 1) & -width(array)


@helper
def row_max(array: np.ndarray, at: int, size: int) -> float:
    """The largest number. A NaN may be returned or ignored."""
    last = _last_load(array, size)
    best = load_part(array, at + last, size - last, -np.inf)
    c = 0
    while c < last:
        x = load(array, at + c)
        best = where(x > best, x, best)
        c += width(array)
    return max_of(best)


@helper
def row_argmax(array: np.ndarray, at: int, size: int) -> int:
    """The position in the row of the first NaN, or without one of the first largest number."""
    peak, row, first_nan, first_peak = row_max(array, at, size), array[at:], size, size
    for c in range(size):
        first_nan = min(first_nan, c if row[c] != row[c] else size)
        first_peak = min(first_peak, c if row[c] == peak else size)
    return first_nan if first_nan < size else first_peak


@helper
def row_exp_sum(
    array: np.ndarray, at: int, size: int, peak: float, terms: np.ndarray, terms_at: int, output: np.ndarray, ahead: int
) -> float:
    """The sum of exp(row - peak), whose terms also go to `terms[terms_at:]` unless that is empty.

    The arithmetic leaves memory idle, so the row at `ahead` is fetched meanwhile, of `array` and of `output`.
    """
    last, total, c = _last_load(array, size), 0.0, 0
    part = splat(0, array)
    while c < last:
        prefetch(array, ahead + c)
        term = exp_nonpositive(load(array, at + c) - peak)
        if len(terms):
            prefetch(output, ahead + c)
            store(terms, terms_at + c, term)
        part = part + term
        c += width(array)
        if c & (TERMS_PER_LANE * width(array) - 1) == 0:
            total, part = total + sum_of(part), splat(0, array)
    prefetch(array, ahead + last)
    term = exp_nonpositive(load_part(array, at + last, size - last, -np.inf) - peak)
    if len(terms):
        prefetch(output, ahead + last)
        store_part(terms, terms_at + last, size - last, term)
    return total + sum_of(part + term)


@helper
def row_scale(array: np.ndarray, at: int, size: int, factor: float, out: np.ndarray, out_at: int) -> None:
    """Write `row * factor` to `out[out_at:]`, which may be the row itself."""
    last, c = _last_load(array, size), 0
    while c < last:
        store(out, out_at + c, load(array, at + c) * factor)
        c += width(array)
    store_part(out, out_at + last, size - last, load_part(array, at + last, size - last, 0) * factor)


@helper
def row_softmax_grad(terms: np.ndarray, at: int, size: int, total: float, grad_output: np.ndarray) -> None:
    """Turn the terms and the sum from `row_exp_sum` into the gradient. Zeros in `grad_output` cancel even NaN."""
    last, dot, c = _last_load(terms, size), 0.0, 0
    zero = part = splat(0, terms)
    while c < last:
        grad = load(grad_output, at + c)
        part = part + where(grad != zero, grad * load(terms, at + c), zero)
        c += width(terms)
        if c & (TERMS_PER_LANE * width(terms) - 1) == 0:
            dot, part = dot + sum_of(part), zero
    last_grad, last_terms = load_part(grad_output, at + c, size - c, 0), load_part(terms, at + c, size - c, 0)
    dot += sum_of(part + where(last_grad != zero, last_grad * last_terms, zero))
    mean, scale, c = as_type_of(0.0 if dot == 0 else dot / total, terms), as_type_of(1 / total, terms), 0
    while c < last:
        centred = load(grad_output, at + c) - mean
        store(terms, at + c, where(centred != zero, centred * (load(terms, at + c) * scale), zero))
        c += width(terms)
    centred = last_grad - mean
    store_part(terms, at + c, size - c, where(centred != zero, centred * (last_terms * scale), zero))
