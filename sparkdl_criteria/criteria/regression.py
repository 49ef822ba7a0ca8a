"""Criteria for real-valued targets of the input's shape."""

from typing import Any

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
GUARD = 1e-7


class MSECriterion(PointwiseCriterion):
    """(x - y)², averaged over all elements, or summed if `size_average` is false."""

    _has_cuda_kernels = True

    def __init__(self, *, size_average: bool = True) -> None:
        super().__init__(size_average)

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        error = x - y
        return error * error, error + error


class AbsCriterion(PointwiseCriterion):
    """|x - y|, averaged over all elements. Where x equals y the derivative is 0; BigDL's is positive."""

    _has_cuda_kernels = True

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        return abs(x - y), sign(x - y)


class L1Cost(PointwiseCriterion):
    """The sum of |x|, with derivative 0 at 0. The target may be None, and is read only by a mask."""

    _target_counts = (0,)

    def __init__(self) -> None:
        super().__init__(False)

    @staticmethod
    def formula(x: float) -> tuple[float, float]:
        return abs(x), sign(x)


@helper
def _smooth_l1(error: Any, curvature: Any) -> tuple[Any, Any]:
    slope = clip(error * curvature, -ONE, ONE)
    return slope * (error - HALF * slope / curvature), slope


class SmoothL1Criterion(PointwiseCriterion):
    """With d = x - y: d² / 2 where |d| < 1, else |d| - 1/2, averaged over all elements."""

    _has_cuda_kernels = True

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        return _smooth_l1(x - y, ONE)


class SmoothL1CriterionWithWeights(PointwiseCriterion):
    """Fast R-CNN's box loss. The target is t, [t], or [t, inside, outside], all of the input's shape.

    With d = inside * (x - t), an element costs outside * (sigma² d² / 2 where |d| < 1 / sigma², else
    |d| - 1 / (2 sigma²)). The sum is divided by `num`, or by the length of axis 0 if that is 0.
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
        loss, slope = _smooth_l1(inside * (x - y), sigma * sigma)
        return outside * loss, outside * inside * slope

    def _formula_name(self, targets: int) -> str:
        return "formula" if targets == 1 else "_weighted_formula"

    def _reduction(self) -> Reduction:
        return Reduction(self.num == 0, 1 / (self.num or 1))


class MeanAbsolutePercentageCriterion(PointwiseCriterion):
    """100 |x - y| / max(|y|, 1e-7), averaged over all elements."""

    _warning = (
        "the target has zeros, whose error is divided by 1e-7 and swamps all others; leave those rows out, "
        "or use AbsCriterion"
    )

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def _is_suspect(x: Any, y: Any) -> Any:
        return y == ZERO

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        factor = as_type_of(100, x) / max(abs(y), as_type_of(GUARD, x))
        return factor * abs(x - y), factor * sign(x - y)


class MeanSquaredLogarithmicCriterion(PointwiseCriterion):
    """(log(1 + x) - log(1 + y))², averaged over all elements. Both are first raised to at least 1e-7."""

    _warning = "the target has negative values, which all count as 0; for targets of either sign use MSECriterion"

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def _is_suspect(x: Any, y: Any) -> Any:
        return y < ZERO

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        guard = as_type_of(GUARD, x)
        error = log1p(guard if x < guard else x) - log1p(guard if y < guard else y)
        return error * error, ZERO if x < guard else TWO * error / (ONE + x)


class PoissonCriterion(PointwiseCriterion):
    """x - y log(x + 1e-7) for a rate x and a count y, averaged over all elements."""

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        rate = x + as_type_of(GUARD, x)
        return nan_if(y < ZERO, x - y * log(rate)), ONE - y / rate

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        count = f"a count of at least 0; {Remedy.MASK_TARGET.text()}"
        return [
            OutOfDomain(
                "input", inputs[0], inputs[0] < 0, "a rate of at least 0; for a log rate, pass its exponential"
            ),
            OutOfDomain("target", targets[0], targets[0] < 0, count),
        ]
