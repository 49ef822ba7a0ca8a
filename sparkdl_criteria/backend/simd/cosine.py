"""The cosine of two rows and its gradient, in float64."""

import math

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import accumulate

# Added to each squared length, so that a row of zeros has a cosine of 0.
_EPSILON = 1e-12


@helper
def row_cosine(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """The cosine, and the inverse of each row's length."""
    dot, square_a, square_b = 0.0, 0.0, 0.0
    for c in range(len(a)):
        left, right = np.float64(a[c]), np.float64(b[c])
        dot = accumulate(dot, left * right)
        square_a, square_b = accumulate(square_a, left * left), accumulate(square_b, right * right)
    inverse_a, inverse_b = 1 / math.sqrt(square_a + _EPSILON), 1 / math.sqrt(square_b + _EPSILON)
    return dot * inverse_a * inverse_b, inverse_a, inverse_b


@helper
def row_cosine_grad(
    a: np.ndarray, b: np.ndarray, cosine: float, inverse_a: float, inverse_b: float, scale: float, grad: np.ndarray
) -> None:
    """Fill `grad` with the derivative of the cosine in `a`, times `scale`."""
    along_b, along_a = scale * inverse_a * inverse_b, scale * cosine * inverse_a * inverse_a
    for c in range(len(grad)):
        grad[c] = along_b * b[c] - along_a * a[c]
