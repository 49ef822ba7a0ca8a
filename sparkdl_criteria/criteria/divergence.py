"""Criteria that compare distributions."""

import math
from typing import Any

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, from_bits, to_bits
from sparkdl_criteria.backend.simd.vector_math import HALF, ONE, ZERO, clip, exp, log
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.criteria.engine.domains import ROUNDING, OutOfDomain
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion
from sparkdl_criteria.criteria.engine.rowwise import RowCriterion
from sparkdl_criteria.criteria.regression import GUARD

_LOG_TWO_PI = math.log(2 * math.pi)
# A row is searched so many numbers at a time.
_STRETCH = 32


@helper
def _nothing_unless_nan(x: Any) -> Any:
    """The loss of a target of 0, also against an infinite logarithm."""
    return ZERO if x == x else x


class DistKLDivCriterion(PointwiseCriterion):
    """y (log y - x) for log-probabilities x, and 0 where y <= 0, averaged over all elements (not over samples)."""

    _warning = (
        "the input has positive values or the target some outside [0, 1], expected log-probabilities as input and "
        "probabilities as target; end the model with LogSoftMax, and make each row of the target sum to 1"
    )

    @staticmethod
    def _is_suspect(x: Any, y: Any) -> Any:
        return (x > ROUNDING) | (abs(y - HALF) > HALF + ROUNDING)

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        loss = y * (log(y) - x)
        return (_nothing_unless_nan(x) if y <= ZERO else loss), (ZERO if y <= ZERO else -y)


class KullbackLeiblerDivergenceCriterion(PointwiseCriterion):
    """y log(y / x) for probabilities, summed in each sample and averaged over samples. A vector is one sample.

    Both are first clipped to [1e-7, 1], and outside that range the derivative is 0.
    """

    elementwise, _vector_is_sample = False, True
    _warning = (
        "the input or the target has values outside [0, 1], which are clipped; pass probabilities for both, "
        "or for an input of log-probabilities use DistKLDivCriterion"
    )

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def _is_suspect(x: Any, y: Any) -> Any:
        return (abs(x - HALF) > HALF + ROUNDING) | (abs(y - HALF) > HALF + ROUNDING)

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        guard = as_type_of(GUARD, x)
        target = clip(y, guard, ONE)
        ratio = target / clip(x, guard, ONE)
        return target * log(ratio), ZERO if (x < guard) | (x > ONE) else -ratio


class PGCriterion(PointwiseCriterion):
    """The policy gradient's -y log x, for action probabilities x and a y that holds the reward at the action taken.

    The loss is the sum, or the mean over samples if `sizeAverage`. A vector is one sample.
    """

    elementwise, _vector_is_sample = False, True

    _warning = "the input has values above 1, expected probabilities; end the model with a layer that gives them"

    def __init__(self, sizeAverage: bool = False) -> None:
        super().__init__(sizeAverage)

    @staticmethod
    def _is_suspect(x: Any, y: Any) -> Any:
        return x > ONE + ROUNDING

    @property
    def sizeAverage(self) -> bool:
        """BigDL's spelling of `size_average` in this class."""
        return self.size_average

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        loss, slope = -y * log(x), -y / x
        return (_nothing_unless_nan(x) if y == ZERO else loss), (ZERO if y == ZERO else slope)

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        return [OutOfDomain("input", inputs[0], inputs[0] < 0, "a probability, not its logarithm")]


@helper
def _first_largest(row: np.ndarray) -> int:
    """Or -1 if there is a NaN. LLVM vectorises only a maximum of integers, and the bits of floats from 0 up serve."""
    like = row[0] * ONE
    most, unordered = to_bits(as_type_of(0, like)), False
    for c in range(len(row)):
        most, unordered = max(most, to_bits(row[c] * ONE)), unordered | (row[c] != row[c])
    if unordered:
        return -1
    best, place = from_bits(most, like), 0
    for c in range(0 if best else len(row)):
        best = row[c] * ONE if c == 0 or row[c] > best else best
    while place + _STRETCH < len(row):
        some, found = row[place:], False
        for c in range(_STRETCH):
            found |= some[c] * ONE == best
        if found:
            break
        place += _STRETCH
    while row[place] * ONE != best:
        place += 1
    return place


@helper
def _names_no_class(row: np.ndarray, largest: int) -> bool:
    """Whether a target is all zeros or all padding, which would pass for the first class."""
    if largest > 0 or row[0] > 0:
        return False
    for c in range(len(row)):  # noqa: SIM110
        if row[c] != row[0]:
            return False
    return True


class CategoricalCrossEntropy(RowCriterion):
    """-log(x[k] / sum(x)) along the last axis, where y[k] is the first largest target, averaged over rows."""

    _last_axis = True

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def formula(x: np.ndarray, y: np.ndarray, slopes: np.ndarray, scale: float) -> float:
        total, negative, label = 0.0, False, _first_largest(y)
        for c in range(len(x)):
            total, negative = accumulate(total, x[c]), negative | (x[c] < ZERO)
        shared = as_type_of(scale / total, x)
        for c in range(len(slopes)):
            slopes[c] = shared
        if len(slopes):
            slopes[label] = scale * (x[label] / total - 1) / x[label]
        return np.nan if negative or label < 0 or _names_no_class(y, label) else -math.log(x[label] / total)

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        x, y = inputs[0], targets[0].reshape(np.atleast_1d(inputs[0]).shape)
        flat = np.broadcast_to(((y == y[..., :1]) & (y <= 0)).all(axis=-1, keepdims=True), y.shape)
        return [
            OutOfDomain("input", x, x < 0, "a probability; for raw scores use CrossEntropyCriterion"),
            OutOfDomain(
                "target",
                targets[0],
                flat,
                "a row with a 1 at its class, but it is that throughout; " + Remedy.MASK_TARGET.text(),
            ),
        ]


class KLDCriterion(PointwiseCriterion):
    """The divergence of N(mean, exp(v)) from N(0, 1), for the input [mean, v]: (mean² + exp(v) - 1 - v) / 2.

    The sum is divided by the length of axis 0 if `size_average`. The target may be None, and is read only by a mask.
    """

    elementwise, _input_names, _target_counts = False, ("mean", "log variance"), (0,)

    @staticmethod
    def formula(mean: float, log_variance: float) -> tuple[float, float, float]:
        excess = exp(log_variance) - ONE
        return HALF * (mean * mean + (excess - log_variance)), mean, HALF * excess


class GaussianCriterion(PointwiseCriterion):
    """The summed negative log-density of y under N(mean, exp(v)), for the input [mean, v]."""

    _input_names = ("mean", "log variance")

    def __init__(self) -> None:
        super().__init__(False)

    @staticmethod
    def formula(mean: float, log_variance: float, y: float) -> tuple[float, float, float]:
        # In two factors, so that a tiny variance overflows only if the result does.
        inverse_deviation = exp(-HALF * log_variance)
        z = (mean - y) * inverse_deviation
        loss = HALF * (as_type_of(_LOG_TWO_PI, y) + log_variance + z * z)
        return loss, z * inverse_deviation, HALF * (ONE - z * z)
