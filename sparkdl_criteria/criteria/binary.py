"""Criteria for targets that are each a yes or a no, or the probability of a yes."""

from typing import Any

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of
from sparkdl_criteria.backend.simd.vector_math import ONE, ZERO, exp_nonpositive, log, log1p_of_fraction
from sparkdl_criteria.criteria.engine.batch import weight_array
from sparkdl_criteria.criteria.engine.domains import (
    SIGNS_EXPECTED,
    OutOfDomain,
    has_no_sign,
    is_no_probability,
    nan_if,
    not_binary,
)
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion

_GUARD = 1e-12


class _Weighted(PointwiseCriterion):
    """`weights` has the shape of the input or of its last axes, and does not change the divisor."""

    def __init__(self, weights: Any = None, size_average: bool = True) -> None:
        super().__init__(size_average)
        self.weights = None if weights is None else weight_array(self._name, "weights", weights)

    def _element_weights(self) -> np.ndarray | None:
        return None if self.weights is None else np.asarray(self.weights, np.float64)


class BCECriterion(_Weighted):
    """-weights * (y log(x + 1e-12) + (1 - y) log(1 - x + 1e-12)) for probabilities x, averaged over all elements.

    The target lies in [0, 1]. `weights` has one entry for each class, or the shape of the input. It does not change
    the divisor, and a weight of 0 masks its element.
    """

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        guard, rest = as_type_of(_GUARD, x), ONE - x
        # Near x = 0 the loss is tiny, so what rounding took from the sum is put back.
        log_rest = log(rest + guard) + (((ONE - rest) - x) + (guard - ((rest + guard) - rest)))
        loss = -(y * log(x + guard) + (ONE - y) * log_rest)
        loss = nan_if((x < ZERO) | (x > ONE) | is_no_probability(y), loss)
        return loss, (ONE - y) / (rest + guard) - y / (x + guard)

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        expected = "a probability in [0, 1]; for raw scores use BCEWithLogitsCriterion"
        return [OutOfDomain("input", inputs[0], (inputs[0] < 0) | (inputs[0] > 1), expected), not_binary(targets[0])]


@helper
def _logistic(x: Any, y: Any) -> tuple[Any, Any]:
    """-(y log(sigmoid(x)) + (1 - y) log(sigmoid(-x))) and its derivative, with no overflow and no cancellation."""
    small, against = exp_nonpositive(-abs(x)), (y if x < ZERO else ONE - y)
    slope = against - small / (ONE + small)
    return (ZERO if against == ZERO else against * abs(x)) + log1p_of_fraction(small), -slope if x < ZERO else slope


class BCEWithLogitsCriterion(_Weighted):
    """`BCECriterion` of sigmoid(x), exact for scores of any size. Not in BigDL."""

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        loss, slope = _logistic(x, y)
        return nan_if(is_no_probability(y), loss), slope

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        return [not_binary(targets[0])]

    def _reads_binary_logits(self) -> bool:
        return True


class MultiLabelSoftMarginCriterion(BCEWithLogitsCriterion):
    """BigDL's name for `BCEWithLogitsCriterion`. With `size_average` false it sums, which BigDL's does not."""


class SoftMarginCriterion(PointwiseCriterion):
    """log(1 + exp(-x y)) for y of 1 or -1, averaged over all elements."""

    _signed_labels = True
    _is_suspect, _warning = staticmethod(has_no_sign), SIGNS_EXPECTED

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        loss, slope = _logistic(x * y, ONE)
        return loss, slope * y
