"""Negative log-likelihoods of a target under a distribution whose parameters the model predicts."""

import math

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of
from sparkdl_criteria.backend.simd.vector_math import (
    HALF,
    ONE,
    TWO,
    ZERO,
    clip,
    exp,
    exp_nonpositive,
    expm1,
    log,
    stirling,
)
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.core.tables import Activity, ActivityLike, leaves, map_arrays, shapes_of
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.columns import ColumnsLoss, split_columns
from sparkdl_criteria.criteria.engine.domains import OutOfDomain, nan_if, not_a_count
from sparkdl_criteria.criteria.engine.operands import one_array
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion

_LOG_TWO_PI = math.log(2 * math.pi)
# exp of it fits float32, and 1 added to that is lost even in float64.
_LARGE_EXPONENT = 80.0
# Within this range a dispersion and its inverse can be multiplied by any count in float32.
_MAX_LOG_DISPERSION = 40.0


def _exp(logs: Activity) -> Activity:
    with np.errstate(over="ignore"):
        return map_arrays(np.exp, logs)


class _TwoParameters(PointwiseCriterion):
    """A criterion whose table of two inputs may also come as one array of [..., 2]."""

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        if not self._input_names or isinstance(input, list | tuple):
            return super()._bind(input, target, info)
        x = one_array(self._name, "input", input, checks.floats, info.batched)
        values = values_of(x)
        if values.shape[-1:] == (2,) and values.ndim > (info.batched or values is not x):
            try:
                return ColumnsLoss(x, super()._bind(split_columns(x), target, info))
            except checks.BadShapes:
                pass  # It shows the shapes of the columns, which the user has not seen.
        expected = (
            f"the list [{', '.join(self._input_names)}] with both in the target's shape, "
            "or one array with the two along a further last axis"
        )
        y = one_array(self._name, "target", target, checks.targets, info.batched)
        raise checks.BadShapes(self._name, shapes_of(x), shapes_of(y), expected, self._for_one_parameter())

    def _predicted(self, input: Activity) -> Activity:
        is_joined = self._input_names and not isinstance(input, list)
        return map_arrays(lambda both: both[..., 0], input) if is_joined else leaves(input)[0]

    def _for_one_parameter(self) -> str:
        """What to do with a model that predicts only the mean."""
        raise NotImplementedError


class GaussianNLLCriterion(_TwoParameters):
    """The negative log-likelihood of y under N(mean, variance): (log variance + (y - mean)² / variance) / 2.

    The input is the list [mean, variance], both in the target's shape, or one array with the two along a further last
    axis. The loss is averaged over the targets. A negative variance is an error. BigDL has only `GaussianCriterion`,
    which takes the log variance, includes the constant, and sums.

    Parameters
    ----------
    size_average : bool, default True
        Whether to divide the sum by the number of targets.
    full : bool, default False
        Whether to add the constant log(2 pi) / 2.
    eps : float, default 1e-6
        A smaller variance is raised to this. The derivative in it is then 0, while PyTorch gives that at `eps`.
    log_variance : bool, default False
        Whether the second input is the logarithm of the variance, so that a model can end in `Linear(n, 2)`.

    Examples
    --------
    >>> mean, variance = np.array([1.0]), np.array([4.0])
    >>> round(sdc.GaussianNLLCriterion().forward([mean, variance], [5.0]), 4)  # (log 4 + 4² / 4) / 2
    2.6931
    >>> sdc.GaussianNLLCriterion(log_variance=True).forward_backward(np.array([[1.0, 0.0]]), [3.0])
    (2.0, array([[-2. , -1.5]]))
    """

    _input_names = ("mean", "variance")

    def __init__(
        self, size_average: bool = True, *, full: bool = False, eps: float = 1e-6, log_variance: bool = False
    ) -> None:
        super().__init__(size_average)
        self.full = checks.flag(self._name, "full", full)
        self.eps = checks.real_number(self._name, "eps", eps, "[0, inf)")
        self.log_variance = checks.flag(self._name, "log_variance", log_variance)

    @staticmethod
    def formula(mean: float, variance: float, y: float, full: float, eps: float) -> tuple[float, float, float]:
        raised = eps if variance < eps else variance
        precision = ONE / raised
        grad = (mean - y) * precision
        z_squared = (mean - y) * grad
        loss = HALF * (log(raised) + z_squared + full * as_type_of(_LOG_TWO_PI, y))
        return nan_if(variance < ZERO, loss), grad, ZERO if variance < eps else HALF * (ONE - z_squared) * precision

    @staticmethod
    def _log_formula(mean: float, log_variance: float, y: float, full: float, eps: float) -> tuple[float, float, float]:
        lowest = log(eps)
        raised = lowest if log_variance < lowest else log_variance
        grad = (mean - y) * exp(-raised)
        z_squared = (mean - y) * grad
        loss = HALF * (raised + z_squared + full * as_type_of(_LOG_TWO_PI, y))
        return loss, grad, ZERO if log_variance < lowest else HALF * (ONE - z_squared)

    def _formula_name(self, targets: int) -> str:
        return "_log_formula" if self.log_variance else "formula"

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        expected = "a variance of at least 0; for a model whose output has any sign, pass log_variance=True"
        return [] if self.log_variance else [OutOfDomain("input", inputs[1], inputs[1] < 0, expected)]

    def _for_one_parameter(self) -> str:
        return "if the model predicts no variance, use MSECriterion"


@helper
def _poisson(rate: float, log_rate: float, y: float) -> float:
    return nan_if(y < ZERO, rate if y == ZERO else rate - y * log_rate)


class PoissonNLLCriterion(PointwiseCriterion):
    """The Poisson negative log-likelihood of a log rate, without its constant: exp(x) - y x. Not in BigDL.

    Input and target have the same shape, and the loss is averaged over all elements. A negative count is an error.
    BigDL's `PoissonCriterion` takes the rate itself.

    Parameters
    ----------
    log_input : bool, default True
        If False, the input is the rate, which must not be negative, and the loss is x - y log(x + eps).
    full : bool, default False
        Whether to add Stirling's approximation of log y!, which is y log y - y + log(2 pi y) / 2, where y > 1.
    size_average : bool, default True
        Whether to divide the sum by the number of elements.
    eps : float, default 1e-8
        Keeps a rate of 0 from the logarithm. It is used only without `log_input`.

    Examples
    --------
    >>> sdc.PoissonNLLCriterion().forward_backward([0.0, 0.0], [3.0, 0.0])
    (1.0, array([-1. ,  0.5]))
    """

    def __init__(
        self, log_input: bool = True, full: bool = False, size_average: bool = True, eps: float = 1e-8
    ) -> None:
        super().__init__(size_average)
        self.log_input = checks.flag(self._name, "log_input", log_input)
        self.full = checks.flag(self._name, "full", full)
        self.eps = checks.real_number(self._name, "eps", eps, "[0, inf)")

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        rate = exp(x)
        return _poisson(rate, x, y), rate - y

    @staticmethod
    def _formula_with_options(x: float, y: float, log_input: float, full: float, eps: float) -> tuple[float, float]:
        """Apart from `formula`, which would take twice as long: a vectorised loop computes both sides of a branch."""
        rate, log_rate = (exp(x), x) if log_input else (x, log(x + eps))
        grad = rate - y if log_input else ONE - (ZERO if y == ZERO else y / (x + eps))
        log_y = log(y)
        # Grouped so that the terms of the size of y log y cancel before they are rounded.
        with_constant = (rate - y) - y * (log_rate - log_y) + HALF * (log_y + as_type_of(_LOG_TWO_PI, y))
        return nan_if(rate < ZERO, with_constant if full and y > ONE else _poisson(rate, log_rate, y)), grad

    def _predicted(self, input: Activity) -> Activity:
        return _exp(input) if self.log_input else input

    def _formula_name(self, targets: int) -> str:
        return "formula" if self.log_input and not self.full else "_formula_with_options"

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        expected = "a rate of at least 0; for a log rate, pass log_input=True"
        rates = [] if self.log_input else [OutOfDomain("input", inputs[0], inputs[0] < 0, expected)]
        return [*rates, not_a_count(targets[0])]


@helper
def _tweedie(log_mean: float, y: float, power: float) -> tuple[float, float]:
    """Half the deviance, and its derivative in the log mean.

    With a = 2 - power, b = 1 - power and t = log(mean / y), it is y^a (expm1(a t) / a - expm1(b t) / b). Unlike the
    usual three terms, these stay finite as the power nears 1 or 2.
    """
    a, b, log_y = TWO - power, ONE - power, log(y)
    t = log_mean - log_y
    above, below = expm1(a * t), expm1(b * t)
    difference = (t if a == ZERO else above * (ONE / a)) - (t if b == ZERO else below * (ONE / b))
    # Here only mean^a / a is left.
    is_negligible = (y == ZERO) | ((a > ZERO) & (a * t > as_type_of(_LARGE_EXPONENT, y)))
    size = exp(a * (log_mean if is_negligible else log_y))
    loss = size * (ONE / a if is_negligible else difference)
    return nan_if((y == ZERO) & (a <= ZERO), loss), size if is_negligible else size * (above - below)


class TweedieCriterion(PointwiseCriterion):
    """Half the Tweedie deviance, for amounts that are often exactly 0, such as claims or sales. Not in BigDL.

    With the mean m = exp(x) and p = `power`, an element costs

        y^(2-p) / ((1-p) (2-p)) - y m^(1-p) / (1-p) + m^(2-p) / (2-p),

    or the limit of that where p is 1 or 2. This is half of scikit-learn's `mean_tweedie_deviance`, and has the gradient
    of the objective in XGBoost and LightGBM. Input and target have the same shape, and the loss is averaged over all
    elements. A negative target is an error, and with a power of 2 or more so is 0.

    Parameters
    ----------
    power : float, default 1.5
        The variance grows with this power of the mean. It is at least 1, which is Poisson; 2 is gamma.
    size_average : bool, default True
        Whether to divide the sum by the number of elements.
    log_input : bool, default True
        If False, the input is the mean itself, which must be positive.

    Examples
    --------
    >>> round(sdc.TweedieCriterion().forward(np.log([4.0, 4.0]), [0.0, 4.0]), 4)  # (2 sqrt(4) + 0) / 2
    2.0
    """

    def __init__(self, power: float = 1.5, size_average: bool = True, *, log_input: bool = True) -> None:
        super().__init__(size_average)
        self.power = checks.real_number(self._name, "power", power, "[1, inf)")
        self.log_input = checks.flag(self._name, "log_input", log_input)

    @staticmethod
    def formula(x: float, y: float, power: float) -> tuple[float, float]:
        return _tweedie(x, y, power)

    @staticmethod
    def _mean_formula(x: float, y: float, power: float) -> tuple[float, float]:
        loss, grad = _tweedie(log(x), y, power)
        return nan_if(x <= ZERO, loss), grad / x

    def _predicted(self, input: Activity) -> Activity:
        return _exp(input) if self.log_input else input

    def _formula_name(self, targets: int) -> str:
        return "formula" if self.log_input else "_mean_formula"

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        x, y = inputs[0], targets[0]
        found = [OutOfDomain("target", y, y < 0, f"an amount of at least 0; {Remedy.MASK_TARGET.text()}")]
        if self.power >= 2:
            found.append(OutOfDomain("target", y, y == 0, "a positive amount; for zeros, pass a power below 2"))
        if not self.log_input:
            found.append(OutOfDomain("input", x, x <= 0, "a positive mean; for a log mean, pass log_input=True"))
        return found


@helper
def _log_of_ratio(excess: float, factor: float, exponent: float) -> float:
    """The logarithm of a number that is given twice: as 1 + excess, and as factor * exp(exponent).

    The first form is accurate near 1, and the second near 0.
    """
    whole, is_small = ONE + excess, excess < -HALF
    return log(factor if is_small else whole) + (exponent if is_small else (excess - (whole - ONE)) / whole)


@helper
def _negative_binomial(log_mean: float, log_dispersion: float, y: float) -> tuple[float, float, float]:
    """The loss and its two derivatives. With r = 1 / dispersion, n = r + y, p = r / (r + mean) and q = 1 - p, it is

        lgamma(r) + lgamma(y + 1) - lgamma(n) - r log p - y log q.

    For a large r or y those terms are far larger than their sum. So `stirling` takes each lgamma apart. With R, Y and N
    for r, y and n plus its shift, the large parts join to -r log(N p / R) - y log(N q / Y), where both ratios are near
    1 for a likely count.
    """
    r, logit = exp(-log_dispersion), log_mean + log_dispersion
    odds = exp_nonpositive(-abs(logit))
    larger = ONE / (ONE + odds)
    p, q = (odds * larger, larger) if logit > ZERO else (larger, odds * larger)
    grad, n = r * q - y * p, r + y

    shift, product_r, series_r, rest_r = stirling(r)
    _, product_y, series_y, _ = stirling(y)
    _, product_n, series_n, rest_n = stirling(n)
    # At a count of 0 the lgammas cancel. Without a shift the first term is then the whole loss, however small.
    shift_r = ZERO if y == ZERO else shift
    inverse_r, inverse_y, shifted_n = ONE / (r + shift_r), ONE / (y + shift), n + shift_r
    r_term = -r * _log_of_ratio(-(grad + shift_r * q) * inverse_r, shifted_n * inverse_r * larger, min(-logit, ZERO))
    y_term = -y * _log_of_ratio((grad - shift * p) * inverse_y, shifted_n * inverse_y * larger, min(logit, ZERO))
    ratio = product_n * n / (product_r * product_y * r) * math.sqrt((y + shift) / (shifted_n * inverse_r))
    remainder = ZERO if y == ZERO else y_term + log(ratio) + (series_r + series_y - series_n)
    remainder_grad = ZERO if y == ZERO else y / n - r * (rest_r - rest_n)
    return nan_if(y < ZERO, r_term + remainder), grad, grad - r_term + remainder_grad


class NegativeBinomialCriterion(_TwoParameters):
    """The negative log-likelihood of counts that vary more than Poisson counts do, with all constants. Not in BigDL.

    The input is the logarithm of the mean m, and the variance is m + dispersion m². With r = 1 / dispersion, a count y
    costs

        lgamma(r) + lgamma(y + 1) - lgamma(r + y) + r log(1 + m / r) + y log(1 + r / m).

    This is SciPy's `nbinom(r, r / (r + m))`. The loss is averaged over the targets. A negative count is an error.

    Parameters
    ----------
    dispersion : float, optional
        A fixed dispersion; the input then has the target's shape. Without one, the model predicts it: the input is the
        list [log mean, log dispersion], both in the target's shape, or one array with the two along a further last
        axis. A log dispersion is clipped to [-40, 40].
    size_average : bool, default True
        Whether to divide the sum by the number of targets.

    Examples
    --------
    >>> round(sdc.NegativeBinomialCriterion(1.0).forward([0.0], [2]), 4)  # A geometric distribution: -log(1/8)
    2.0794
    >>> round(sdc.NegativeBinomialCriterion().forward(np.array([[0.0, 0.0]]), [2]), 4)
    2.0794
    """

    def __init__(self, dispersion: float | None = None, size_average: bool = True) -> None:
        super().__init__(size_average)
        if dispersion is not None:
            dispersion = checks.real_number(self._name, "dispersion", dispersion, "[1e-17, 1e17]")
        self.dispersion = dispersion

    @property
    def _input_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("log mean", "log dispersion") if self.dispersion is None else ()

    @staticmethod
    def formula(log_mean: float, log_dispersion: float, y: float) -> tuple[float, float, float]:
        limit = as_type_of(_MAX_LOG_DISPERSION, y)
        loss, grad, dispersion_grad = _negative_binomial(log_mean, clip(log_dispersion, -limit, limit), y)
        return loss, grad, ZERO if abs(log_dispersion) > limit else dispersion_grad

    @staticmethod
    def _fixed_formula(log_mean: float, y: float, dispersion: float) -> tuple[float, float]:
        return _negative_binomial(log_mean, log(dispersion), y)[:2]

    def _predicted(self, input: Activity) -> Activity:
        return _exp(super()._predicted(input))

    def _formula_name(self, targets: int) -> str:
        return "formula" if self.dispersion is None else "_fixed_formula"

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        return [not_a_count(targets[0])]

    def _for_one_parameter(self) -> str:
        return "if the model predicts only the log mean, fix the dispersion, as with dispersion=1"
