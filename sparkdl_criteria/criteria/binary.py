"""Criteria for binary classification: each target is one of two classes, or the probability of the positive one."""

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of
from sparkdl_criteria.backend.simd.vector_math import ONE, ZERO, exp_nonpositive, log1p_of_fraction, log_of_normal
from sparkdl_criteria.criteria.engine.batch import weight_array
from sparkdl_criteria.criteria.engine.domains import (
    SIGNS_EXPECTED,
    OutOfDomain,
    label_is_not_a_sign,
    nan_if,
    not_binary,
    outside_unit_interval,
)
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion
from sparkdl_criteria.criteria.engine.scores import BinaryKind, ScoreKind

_EPSILON = 1e-12


class _Weighted(PointwiseCriterion):
    """A pointwise loss with `weights` in the shape of the input or of its last axes."""

    def __init__(self, weights: ArrayLike | None = None, size_average: bool = True) -> None:
        super().__init__(size_average)
        self.weights = None if weights is None else weight_array(self._name, "weights", weights)

    def _element_weights(self) -> np.ndarray | None:
        return None if self.weights is None else np.asarray(self.weights, np.float64)


class BCECriterion(_Weighted):
    """Binary cross entropy of probabilities, averaged over all elements.

        -weights * (y log(x + 1e-12) + (1 - y) log(1 - x + 1e-12))

    Input and target have the same shape and lie in [0, 1]; other values are an error. For raw scores use
    `BCEWithLogitsCriterion`.

    Parameters
    ----------
    weights : array-like, optional
        Weights in the shape of the input or of its last axes, such as [classes]. They do not change the divisor, and a
        weight of 0 masks its element.
    size_average : bool, default True
        Whether to divide the sum by the number of elements.

    Examples
    --------
    >>> round(sdc.BCECriterion().forward([0.5, 0.5], [1.0, 0.0]), 4)  # log 2
    0.6931
    """

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        epsilon, rest = as_type_of(_EPSILON, x), ONE - x
        positive, negative = x + epsilon, rest + epsilon
        # Near x = 0 the loss is tiny, so the rounding error of 1 - x + epsilon is added back.
        log_negative = log_of_normal(negative) + (((ONE - rest) - x) + (epsilon - (negative - rest)))
        loss = -(y * log_of_normal(positive) + (ONE - y) * log_negative)
        loss = nan_if((x < ZERO) | (x > ONE) | outside_unit_interval(y), loss)
        return loss, ((ONE - y) * positive - y * negative) / (positive * negative)

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        expected = "a probability in [0, 1]; for raw scores use BCEWithLogitsCriterion"
        return [OutOfDomain("input", inputs[0], (inputs[0] < 0) | (inputs[0] > 1), expected), not_binary(targets[0])]

    def _score_kind(self) -> ScoreKind:
        return "probabilities"

    def _binary_kind(self) -> BinaryKind:
        return "probabilities"


@helper
def _logistic(x: float, y: float) -> tuple[float, float]:
    """-(y log(sigmoid(x)) + (1 - y) log(sigmoid(-x))) and its derivative, with no overflow and no cancellation."""
    # The odds and the target of the class that x makes the less likely one.
    odds, target = exp_nonpositive(-abs(x)), (y if x < ZERO else ONE - y)
    grad = target - odds / (ONE + odds)
    return (ZERO if target == ZERO else target * abs(x)) + log1p_of_fraction(odds), -grad if x < ZERO else grad


class BCEWithLogitsCriterion(_Weighted):
    """Binary cross entropy of raw scores, averaged over all elements. Not in BigDL.

        -weights * (y log(sigmoid(x)) + (1 - y) log(sigmoid(-x)))

    This is `BCECriterion` of sigmoid(x), but exact for scores of any size. The target has the input's shape and lies in
    [0, 1]; other values are an error.

    Parameters
    ----------
    weights : array-like, optional
        Weights in the shape of the input or of its last axes, such as [classes]. They do not change the divisor, and a
        weight of 0 masks its element.
    size_average : bool, default True
        Whether to divide the sum by the number of elements.

    Examples
    --------
    >>> sdc.BCEWithLogitsCriterion().forward_backward([1000.0, -1000.0], [0.0, 1.0])
    (1000.0, array([ 0.5, -0.5]))
    """

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        loss, grad = _logistic(x, y)
        return nan_if(outside_unit_interval(y), loss), grad

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        return [not_binary(targets[0])]

    def _binary_kind(self) -> BinaryKind:
        return "logits"


class MultiLabelSoftMarginCriterion(BCEWithLogitsCriterion):
    """BigDL's name for `BCEWithLogitsCriterion`: a separate yes or no for each class.

        -weights * (y log(sigmoid(x)) + (1 - y) log(sigmoid(-x))), averaged over all elements

    The input holds raw scores, usually [batch, classes]. The target has its shape and lies in [0, 1].

    Parameters
    ----------
    weights : array-like, optional
        Weights in the shape of the input or of its last axes, such as [classes]. They do not change the divisor, and a
        weight of 0 masks its element.
    size_average : bool, default True
        Whether to divide the sum by the number of elements. BigDL's class divides either way.

    Examples
    --------
    >>> round(sdc.MultiLabelSoftMarginCriterion(size_average=False).forward([[0.0, 0.0]], [[1, 0]]), 4)  # 2 log 2
    1.3863
    """


class SoftMarginCriterion(PointwiseCriterion):
    """The logistic loss: log(1 + exp(-x y)), averaged over all elements.

    The input holds raw scores of any size. The target has its shape and holds 1 or -1; other labels get a warning.

    Parameters
    ----------
    size_average : bool, default True
        Whether to divide the sum by the number of elements.

    Examples
    --------
    >>> loss, grad = sdc.SoftMarginCriterion().forward_backward([0.0, 0.0], [1, -1])
    >>> round(loss, 4), grad  # log 2
    (0.6931, array([-0.25, 0.25]))
    """

    _signed_labels = True
    _is_suspect, _warning = staticmethod(label_is_not_a_sign), SIGNS_EXPECTED

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        loss, grad = _logistic(x * y, ONE)
        return loss, grad * y

    def _score_kind(self) -> ScoreKind:
        return "margins"
