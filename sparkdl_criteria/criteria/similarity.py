"""Criteria on the angle or the overlap of two rows."""

import math
from typing import Any

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, to_bits
from sparkdl_criteria.backend.simd.vector_math import ONE, ZERO
from sparkdl_criteria.core import checks
from sparkdl_criteria.criteria.engine.domains import (
    OutOfDomain,
    is_no_probability,
    not_a_probability,
    not_a_sign,
    not_binary,
)
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion
from sparkdl_criteria.criteria.engine.rowwise import RowCriterion
from sparkdl_criteria.criteria.margin import hinge

# Added to each squared length, so that a row of zeros has a cosine of 0.
_GUARD = 1e-12


@helper
def _cosine(a: np.ndarray, b: np.ndarray) -> tuple[float, float, float]:
    """The cosine, and the inverse of each row's length."""
    dot, square_a, square_b = 0.0, 0.0, 0.0
    for c in range(len(a)):
        left, right = np.float64(a[c]), np.float64(b[c])
        dot = accumulate(dot, left * right)
        square_a, square_b = accumulate(square_a, left * left), accumulate(square_b, right * right)
    inverse_a, inverse_b = 1 / math.sqrt(square_a + _GUARD), 1 / math.sqrt(square_b + _GUARD)
    return dot * inverse_a * inverse_b, inverse_a, inverse_b


@helper
def _cosine_slopes(
    a: Any, b: Any, cosine: float, inverse_a: float, inverse_b: float, scale: float, slopes: Any
) -> None:
    """The derivative of the cosine in `a`, times `scale`."""
    along_b, along_a = scale * inverse_a * inverse_b, scale * cosine * inverse_a * inverse_a
    for c in range(len(slopes)):
        slopes[c] = along_b * b[c] - along_a * a[c]


class CosineDistanceCriterion(RowCriterion):
    """1 - cos(x, y) of each sample, averaged over samples. A vector is one sample."""

    @staticmethod
    def formula(x: np.ndarray, y: np.ndarray, slopes: np.ndarray, scale: float) -> float:
        cosine, inverse_x, inverse_y = _cosine(x, y)
        _cosine_slopes(x, y, cosine, inverse_x, inverse_y, -scale, slopes)
        return 1 - cosine


class CosineProximityCriterion(RowCriterion):
    """-cos(x, y) along the last axis, summed and divided by the number of elements."""

    _last_axis = True

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def formula(x: np.ndarray, y: np.ndarray, slopes: np.ndarray, scale: float) -> float:
        cosine, inverse_x, inverse_y = _cosine(x, y)
        _cosine_slopes(x, y, cosine, inverse_x, inverse_y, -scale / len(x), slopes)
        return -cosine / len(x)


class CosineEmbeddingCriterion(RowCriterion):
    """For the input [a, b]: 1 - cos(a, b) where y is 1, max(0, cos(a, b) - margin) where -1, averaged over samples."""

    _signed_labels = True
    _input_names = ("a", "b")

    def __init__(self, margin: float = 0.0, size_average: bool = True) -> None:
        super().__init__(size_average)
        self.margin = checks.real_number(self._name, "margin", margin)

    @staticmethod
    def formula(a: Any, b: Any, y: Any, slopes_a: Any, slopes_b: Any, scale: float, margin: float) -> float:
        cosine, inverse_a, inverse_b = _cosine(a, b)
        loss, slope = (1 - cosine, -1.0) if y[0] == 1 else hinge(cosine - margin, False)
        _cosine_slopes(a, b, cosine, inverse_a, inverse_b, scale * slope, slopes_a)
        _cosine_slopes(b, a, cosine, inverse_b, inverse_a, scale * slope, slopes_b)
        return loss if y[0] == 1 or y[0] == -1 else np.nan

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        return [not_a_sign(targets[0])]


class DotProductCriterion(PointwiseCriterion):
    """The sum of x y, divided by the number of samples if `size_average`. A vector is one sample."""

    elementwise, _vector_is_sample = False, True

    def __init__(self, size_average: bool = False) -> None:
        super().__init__(size_average)

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        return x * y, y


@helper
def _bits(value: Any) -> Any:
    """Above those of 1 for all outside [0, 1]. Their maximum is one instruction; comparing slows Dice by half."""
    return np.uint32(to_bits(np.float32(value)))


class DiceCoefficientCriterion(RowCriterion):
    """1 - (2 sum(x y) + epsilon) / (sum(x) + sum(y) + epsilon) of each sample, averaged. A vector is one sample.

    Input and target lie in [0, 1].
    """

    def __init__(self, size_average: bool = True, epsilon: float = 1.0) -> None:
        super().__init__(size_average)
        self.epsilon = checks.real_number(self._name, "epsilon", epsilon, "[0, inf)")

    @staticmethod
    def formula(x: np.ndarray, y: np.ndarray, slopes: np.ndarray, scale: float, epsilon: float) -> float:
        overlap, size, highest = 0.0, 0.0, _bits(ZERO)
        for c in range(len(x)):
            overlap, size = accumulate(overlap, np.float64(x[c]) * y[c]), accumulate(size, np.float64(x[c]) + y[c])
            highest = max(highest, _bits(x[c]), _bits(y[c]))
        outside = False
        for c in range(len(x) if highest > _bits(ONE) else 0):
            outside |= is_no_probability(x[c]) | is_no_probability(as_type_of(y[c], x))
        dice, factor = (2 * overlap + epsilon) / (size + epsilon), scale / (size + epsilon)
        for c in range(len(slopes)):
            slopes[c] = factor * (dice - 2.0 * y[c])
        return np.nan if outside else 1 - dice

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        way_to_mask = "if it marks cells to leave out, set both input and target to 0 there"
        return [
            not_binary(targets[0], way_to_mask),
            not_a_probability("input", inputs[0], "end the model with Sigmoid"),
        ]
