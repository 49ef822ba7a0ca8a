"""Criteria for real-valued targets of the input's shape."""

import math

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of
from sparkdl_criteria.backend.simd.vector_math import HALF, ONE, TWO, ZERO, clip, log, log1p, sign
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.criteria.engine.domains import OutOfDomain, nan_if
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion
from sparkdl_criteria.criteria.engine.totals import Reduction

#: Keeps the criteria that BigDL took from Keras away from a division by 0 and the logarithm of 0.
KERAS_EPSILON = 1e-7


class MSECriterion(PointwiseCriterion):
    """Mean squared error: (x - y)², averaged over all elements.

    Input and target have the same shape.

    Parameters
    ----------
    size_average : bool, default True
        Whether to divide the sum by the number of elements. BigDL's class has no such argument.

    Examples
    --------
    >>> sdc.MSECriterion().forward_backward([1.0, 3.0], [0.0, 0.0])
    (5.0, array([1., 3.]))
    """

    _has_cuda_kernels = True

    def __init__(self, *, size_average: bool = True) -> None:
        super().__init__(size_average)

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        error = x - y
        return error * error, error + error


class AbsCriterion(PointwiseCriterion):
    """Mean absolute error: |x - y|, averaged over all elements.

    Input and target have the same shape. Where x equals y the derivative is 0; BigDL's is positive.

    Parameters
    ----------
    size_average : bool, default True
        Whether to divide the sum by the number of elements.

    Examples
    --------
    >>> sdc.AbsCriterion().forward_backward([3.0, 1.0], [0.0, 1.0])
    (1.5, array([0.5, 0. ]))
    """

    _has_cuda_kernels = True

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        return abs(x - y), sign(x - y)


class L1Cost(PointwiseCriterion):
    """The sum of |x| over an input of any shape.

    The derivative at 0 is 0. The target may be None, and is read only by a mask.

    Examples
    --------
    >>> sdc.L1Cost().forward_backward([-2.0, 0.0, 3.0], None)
    (5.0, array([-1., 0., 1.]))
    """

    _target_counts = (0,)

    def __init__(self) -> None:
        super().__init__(False)

    @staticmethod
    def formula(x: float) -> tuple[float, float]:
        return abs(x), sign(x)


@helper
def _smooth_l1(error: float, curvature: float) -> tuple[float, float]:
    """The loss and its derivative, without a branch. It is quadratic where |error| < 1 / curvature."""
    grad = clip(error * curvature, -ONE, ONE)
    return grad * (error - HALF * grad / curvature), grad


class SmoothL1Criterion(PointwiseCriterion):
    """The Huber loss: with d = x - y, d² / 2 where |d| < 1, else |d| - 1/2, averaged over all elements.

    Input and target have the same shape.

    Parameters
    ----------
    size_average : bool, default True
        Whether to divide the sum by the number of elements.

    Examples
    --------
    >>> sdc.SmoothL1Criterion(size_average=False).forward_backward([0.5, 3.0], [0.0, 0.0])  # 0.125 + 2.5
    (2.625, array([0.5, 1. ]))
    """

    _has_cuda_kernels = True

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        return _smooth_l1(x - y, ONE)


class SmoothL1CriterionWithWeights(PointwiseCriterion):
    """Fast R-CNN's box loss: smooth L1 with weights inside and outside it.

    The target is t, [t], or [t, inside, outside], all of the input's shape. With d = inside * (x - t), an element costs

        outside * (sigma² d² / 2 where |d| < 1 / sigma², else |d| - 1 / (2 sigma²)).

    Parameters
    ----------
    sigma : float
        Sets where the loss turns from quadratic to linear. 1 gives the formula of `SmoothL1Criterion`.
    num : int, default 0
        The divisor of the sum. With 0 it is the length of axis 0.

    Examples
    --------
    >>> x, t, inside, outside = np.array([[[3.0, 9.0]], [[0.0, 0.0]], [[1.0, 0.0]], [[2.0, 2.0]]])
    >>> sdc.SmoothL1CriterionWithWeights(1.0).forward(x, [t, inside, outside])  # 2 * (3 - 1/2) + 0
    5.0
    """

    elementwise = False
    _target_counts = (1, 3)

    def __init__(self, sigma: float, num: int = 0) -> None:
        self.sigma = checks.real_number(self._name, "sigma", sigma, "[1e-15, 1e15]")
        self.num = checks.whole_number(self._name, "num", num, 0)
        super().__init__(self.num == 0)

    @staticmethod
    def formula(x: float, y: float, sigma: float) -> tuple[float, float]:
        return _smooth_l1(x - y, sigma * sigma)

    @staticmethod
    def _weighted_formula(x: float, y: float, inside: float, outside: float, sigma: float) -> tuple[float, float]:
        loss, grad = _smooth_l1(inside * (x - y), sigma * sigma)
        return outside * loss, outside * inside * grad

    def _formula_name(self, targets: int) -> str:
        return "formula" if targets == 1 else "_weighted_formula"

    def _reduction(self) -> Reduction:
        return Reduction(self.num == 0, 1 / (self.num or 1))


class MeanAbsolutePercentageCriterion(PointwiseCriterion):
    """The error in percent of the target: 100 |x - y| / max(|y|, 1e-7), averaged over all elements.

    Input and target have the same shape. Where x equals y the derivative is 0. A target of 0 gets a warning.

    Examples
    --------
    >>> sdc.MeanAbsolutePercentageCriterion().forward([5.0, 1.0], [4.0, 2.0])  # (25 + 50) / 2
    37.5
    """

    _warning = (
        "the target has zeros, whose error is divided by 1e-7 and swamps all others; leave those rows out, "
        "or use AbsCriterion"
    )

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def _is_suspect(x: float, y: float) -> bool:
        return y == ZERO

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        factor = as_type_of(100, x) / max(abs(y), as_type_of(KERAS_EPSILON, x))
        return factor * abs(x - y), factor * sign(x - y)


class MeanSquaredLogarithmicCriterion(PointwiseCriterion):
    """The squared error of logarithms: (log(1 + x) - log(1 + y))², averaged over all elements.

    Input and target have the same shape. Both are first raised to at least 1e-7, and below that the derivative is 0. A
    negative target gets a warning.

    Examples
    --------
    >>> round(sdc.MeanSquaredLogarithmicCriterion().forward(np.expm1([3.0]), np.expm1([1.0])), 4)  # (3 - 1)²
    4.0
    """

    _warning = "the target has negative values, which all count as 0; for targets of either sign use MSECriterion"

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def _is_suspect(x: float, y: float) -> bool:
        return y < ZERO

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        epsilon = as_type_of(KERAS_EPSILON, x)
        a, b = epsilon if x < epsilon else x, epsilon if y < epsilon else y
        error = math.copysign(log1p(abs(a - b) / (ONE + (a if a < b else b))), a - b)  # One logarithm, not two.
        return error * error, ZERO if x < epsilon else TWO * error / (ONE + x)


class PoissonCriterion(PointwiseCriterion):
    """The Poisson negative log-likelihood without its constant: x - y log(x + 1e-7), averaged over all elements.

    The input holds rates and the target counts, in the same shape. A negative count is an error, and so is a rate for
    which the logarithm is undefined.

    Examples
    --------
    >>> round(sdc.PoissonCriterion().forward([1.0, 3.0], [5.0, 0.0]), 4)  # ((1 - 5 log 1) + 3) / 2
    2.0
    """

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        rate = x + as_type_of(KERAS_EPSILON, x)
        return nan_if(y < ZERO, x - y * log(rate)), ONE - y / rate

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        count = f"a count of at least 0; {Remedy.MASK_TARGET.text()}"
        return [
            OutOfDomain(
                "input", inputs[0], inputs[0] < 0, "a rate of at least 0; for a log rate, pass its exponential"
            ),
            OutOfDomain("target", targets[0], targets[0] < 0, count),
        ]
