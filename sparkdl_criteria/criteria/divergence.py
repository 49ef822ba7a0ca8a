"""Criteria that compare distributions."""

import math

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, from_bits, to_bits
from sparkdl_criteria.backend.simd.vector_math import HALF, ONE, ZERO, clip, exp, log, log_of_normal
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.tables import Activity, ActivityLike, leaves
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.domains import ROUNDING, OutOfDomain
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion
from sparkdl_criteria.criteria.engine.predictions import Predictions, of_distributions
from sparkdl_criteria.criteria.engine.rowwise import RowCriterion
from sparkdl_criteria.criteria.regression import KERAS_EPSILON

_LOG_TWO_PI = math.log(2 * math.pi)


@helper
def _zero_unless_nan(x: float) -> float:
    """The loss where the target is 0, even if the logarithm is infinite."""
    return ZERO if x == x else x


class DistKLDivCriterion(PointwiseCriterion):
    """The Kullback-Leibler divergence from log-probabilities: y (log y - x), and 0 where y <= 0.

    The input holds log-probabilities and the target probabilities, in the same shape; other values get a warning. The
    loss is averaged over all elements, not over samples.

    Parameters
    ----------
    size_average : bool, default True
        Whether to divide the sum by the number of elements.

    Examples
    --------
    >>> round(sdc.DistKLDivCriterion().forward(np.log([[0.25, 0.75]]), [[1.0, 0.0]]), 4)  # (log 4 + 0) / 2
    0.6931
    """

    _warning = (
        "the input has positive values or the target some outside [0, 1], expected log-probabilities as input and "
        "probabilities as target; end the model with LogSoftMax, and make each row of the target sum to 1"
    )

    @staticmethod
    def _is_suspect(x: float, y: float) -> bool:
        return (x > ROUNDING) | (abs(y - HALF) > HALF + ROUNDING)

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        loss = y * (log(y) - x)
        return (_zero_unless_nan(x) if y <= ZERO else loss), (ZERO if y <= ZERO else -y)

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        return of_distributions(self._name, input, target, info, "log_probabilities")


class KullbackLeiblerDivergenceCriterion(PointwiseCriterion):
    """The Kullback-Leibler divergence from probabilities: the sum of y log(y / x), averaged over samples.

    Input and target are both [batch, ...], and a vector is one sample. Both are first clipped to [1e-7, 1], and outside
    that range the derivative is 0. Values outside [0, 1] get a warning.

    Examples
    --------
    >>> round(sdc.KullbackLeiblerDivergenceCriterion().forward([0.5, 0.5], [1.0, 0.0]), 4)  # log 2
    0.6931
    """

    elementwise, _vector_is_sample = False, True
    _warning = (
        "the input or the target has values outside [0, 1], which are clipped; pass probabilities for both, "
        "or for an input of log-probabilities use DistKLDivCriterion"
    )

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def _is_suspect(x: float, y: float) -> bool:
        return (abs(x - HALF) > HALF + ROUNDING) | (abs(y - HALF) > HALF + ROUNDING)

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        epsilon = as_type_of(KERAS_EPSILON, x)
        target = clip(y, epsilon, ONE)
        ratio = target / clip(x, epsilon, ONE)
        return target * log_of_normal(ratio), ZERO if (x < epsilon) | (x > ONE) else -ratio

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        return of_distributions(self._name, input, target, info, "probabilities")


class PGCriterion(PointwiseCriterion):
    """The policy gradient loss: the sum of -y log x.

    The input holds the probabilities of the actions, as [batch, actions]. The target has its shape, with the reward at
    the action taken and 0 elsewhere. A vector is one sample. A negative input is an error unless its target is 0,
    and one above 1 gets a warning.

    Parameters
    ----------
    sizeAverage : bool, default False
        Whether to divide the sum by the number of samples. BigDL's class ignores it.

    Examples
    --------
    >>> loss, grad = sdc.PGCriterion().forward_backward([0.5, 0.5], [0.0, 2.0])
    >>> round(loss, 4), grad  # 2 log 2
    (1.3863, array([ 0., -4.]))
    """

    elementwise, _vector_is_sample = False, True

    _warning = "the input has values above 1, expected probabilities; end the model with a layer that gives them"

    def __init__(self, sizeAverage: bool = False) -> None:
        super().__init__(sizeAverage)

    @staticmethod
    def _is_suspect(x: float, y: float) -> bool:
        return x > ONE + ROUNDING

    @property
    def sizeAverage(self) -> bool:
        """BigDL's spelling of `size_average` in this class."""
        return self.size_average

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        loss, grad = -y * log(x), -y / x
        return (_zero_unless_nan(x) if y == ZERO else loss), (ZERO if y == ZERO else grad)

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        return [OutOfDomain("input", inputs[0], inputs[0] < 0, "a probability, not its logarithm")]


@helper
def _first_largest(row: np.ndarray, max_bits: int) -> int:
    """The index of the first largest number of a row without NaN. `max_bits` are those of max(row.max(), 0)."""
    best, index = from_bits(max_bits, row[0] * ONE), len(row)
    for c in range(0 if best else len(row)):
        best = row[c] * ONE if c == 0 or row[c] > best else best
    for c in range(len(row)):  # A loop that ends early would not vectorise.
        index = min(index, c if row[c] * ONE == best else len(row))
    return index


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
    """Keras's cross entropy of probabilities and one-hot targets: -log(x[k] / sum(x)), averaged over rows.

    Input and target have the same shape, and rows run along the last axis. k is the position of the first largest
    target in the row. A negative input is an error, and so is a target row of zeros or of one negative number.

    Examples
    --------
    >>> round(sdc.CategoricalCrossEntropy().forward([[0.25, 0.75]], [[1, 0]]), 4)  # log 4
    1.3863
    """

    _last_axis = True

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def formula(x: np.ndarray, y: np.ndarray, grad: np.ndarray, scale: float) -> float:
        total, is_bad, max_bits = 0.0, False, to_bits(as_type_of(0, y[0] * ONE))
        for c in range(len(x)):
            total, is_bad = accumulate(total, x[c]), is_bad | (x[c] < ZERO) | (y[c] != y[c])
            # LLVM vectorises only a maximum of integers. The bits of floats from 0 up have the same order.
            max_bits = max(max_bits, to_bits(y[c] * ONE))
        label = 0 if is_bad else _first_largest(y, max_bits)
        common_grad = as_type_of(scale / total, x)
        for c in range(len(grad)):
            grad[c] = common_grad
        if len(grad):
            grad[label] = scale * (x[label] / total - 1) / x[label]
        return np.nan if is_bad or _names_no_class(y, label) else -math.log(x[label] / total)

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        x, y = inputs[0], targets[0].reshape(np.atleast_1d(inputs[0]).shape)
        no_class = np.broadcast_to(((y == y[..., :1]) & (y <= 0)).all(axis=-1, keepdims=True), y.shape)
        one_hot = f"a row with a 1 at its class, but it is that throughout; {Remedy.MASK_TARGET.text()}"
        return [
            OutOfDomain("input", x, x < 0, "a probability; for raw scores use CrossEntropyCriterion"),
            OutOfDomain("target", targets[0], no_class, one_hot),
        ]

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        return of_distributions(self._name, input, target, info, "probabilities")


class KLDCriterion(PointwiseCriterion):
    """The divergence of N(mean, exp(v)) from N(0, 1), as in a VAE: the sum of (mean² + exp(v) - 1 - v) / 2.

    The input is the list [mean, v] of two arrays of one shape, where v is the log variance. The target may be None, and
    is read only by a mask.

    Parameters
    ----------
    size_average : bool, default True
        Whether to divide the sum by the length of axis 0.

    Examples
    --------
    >>> mean, log_variance = np.array([[1.0, 3.0]]), np.zeros((1, 2))
    >>> sdc.KLDCriterion().forward([mean, log_variance], None)  # (1² + 3²) / 2
    5.0
    """

    elementwise, _input_names, _target_counts = False, ("mean", "log variance"), (0,)

    @staticmethod
    def formula(mean: float, log_variance: float) -> tuple[float, float, float]:
        variance_minus_one = exp(log_variance) - ONE
        return HALF * (mean * mean + (variance_minus_one - log_variance)), mean, HALF * variance_minus_one


class GaussianCriterion(PointwiseCriterion):
    """The negative log-density of y under N(mean, exp(v)): the sum of (log(2 pi) + v + (y - mean)² / exp(v)) / 2.

    The input is the list [mean, v], where v is the log variance. Both have the shape of the target.

    Examples
    --------
    >>> round(sdc.GaussianCriterion().forward([np.zeros(1), np.zeros(1)], [2.0]), 4)  # (log(2 pi) + 2²) / 2
    2.9189
    """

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

    def _predicted(self, input: Activity) -> Activity:
        return leaves(input)[0]
