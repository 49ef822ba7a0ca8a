"""Adding probabilities that are kept as vectors of their logarithms."""

from collections.abc import Callable

import numpy as np
from numba import types

from sparkdl_criteria.backend.jit import helper, helper_by_type
from sparkdl_criteria.backend.simd.strided import cast_vector
from sparkdl_criteria.backend.simd.vector_math import TWO, exp_nonpositive
from sparkdl_criteria.backend.simd.vectors import element_type, splat, where

# A probability so far below another would add less than 5e-18 to its logarithm.
_NEGLIGIBLE = -40.0


@helper_by_type
def _log1p(x: types.Type) -> Callable[[float], object]:
    """log(1 + x) of a `Vector` in [0, 1], as 2 atanh(x / (2 + x)).

    A recursion waits for each result, so the even and the odd terms of the series are summed side by side.
    """
    real = np.dtype(element_type(x).name).type
    atanh = tuple(real(2 / k) for k in range(17 if real is np.float32 else 33, 1, -2))
    # Added to the square, `floor` changes no result, and keeps the higher powers from being subnormal, which is slow.
    degree, floor = len(atanh), real(1e-18)

    def implementation(x: float) -> float:
        s = x / (TWO + x)
        square = s * s + floor
        fourth = square * square
        odd, even = fourth * atanh[0] + atanh[2], fourth * atanh[1] + atanh[3]
        for k in range(4, degree, 2):
            odd, even = odd * fourth + atanh[k], even * fourth + atanh[k + 1]
        return TWO * s + (s * square) * (odd * square + even)

    return implementation


@helper
def logaddexp(a: np.ndarray, b: np.ndarray, like: np.ndarray) -> np.ndarray:
    """log(exp(a) + exp(b)) of two float64 vectors without NaN.

    What it adds to the larger is at most log 2, and is computed in the float type of `like`. So float32 can serve
    there while the sums grow large in float64.
    """
    larger = where(a > b, a, b)
    gap = where(a < b, a, b) - larger  # NaN if both are -inf.
    term = exp_nonpositive(cast_vector(where(gap > _NEGLIGIBLE, gap, splat(-np.inf, gap)), like))
    return larger + cast_vector(_log1p(term), larger)
