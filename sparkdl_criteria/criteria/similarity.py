"""Criteria on the angle or the overlap of two rows."""

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.cosine import row_cosine, row_cosine_grad
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, to_bits
from sparkdl_criteria.backend.simd.vector_math import ONE, ZERO
from sparkdl_criteria.core import checks
from sparkdl_criteria.criteria.engine.domains import (
    OutOfDomain,
    not_a_probability,
    not_a_sign,
    not_binary,
    outside_unit_interval,
)
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion
from sparkdl_criteria.criteria.engine.rowwise import RowCriterion
from sparkdl_criteria.criteria.margin import hinge


class CosineDistanceCriterion(RowCriterion):
    """1 - cos(x, y) of each sample, averaged over samples.

    Input and target are both [batch, ...], and a vector is one sample. 1e-12 is added to each squared length, so that a
    row of zeros has a cosine of 0.

    Parameters
    ----------
    size_average : bool, default True
        Whether to divide the sum by the number of samples.

    Examples
    --------
    >>> round(sdc.CosineDistanceCriterion().forward([3.0, 4.0], [1.0, 0.0]), 4)  # 1 - 3/5
    0.4
    """

    @staticmethod
    def formula(x: np.ndarray, y: np.ndarray, grad: np.ndarray, scale: float) -> float:
        cosine, inverse_x, inverse_y = row_cosine(x, y)
        row_cosine_grad(x, y, cosine, inverse_x, inverse_y, -scale, grad)
        return 1 - cosine


class CosineProximityCriterion(RowCriterion):
    """Keras's cosine proximity: -cos(x, y) along the last axis, summed and divided by the number of elements.

    Input and target have the same shape. 1e-12 is added to each squared length, so that a row of zeros has a cosine of
    0.

    Examples
    --------
    >>> round(sdc.CosineProximityCriterion().forward([[3.0, 4.0]], [[1.0, 0.0]]), 4)  # -(3/5) / 2
    -0.3
    """

    _last_axis = True

    def __init__(self) -> None:
        super().__init__()

    @staticmethod
    def formula(x: np.ndarray, y: np.ndarray, grad: np.ndarray, scale: float) -> float:
        cosine, inverse_x, inverse_y = row_cosine(x, y)
        row_cosine_grad(x, y, cosine, inverse_x, inverse_y, -scale / len(x), grad)
        return -cosine / len(x)


class CosineEmbeddingCriterion(RowCriterion):
    """1 - cos(a, b) where y is 1, and max(0, cos(a, b) - margin) where y is -1, averaged over samples.

    The input is the list [a, b], each [batch, ...] or one vector. The target has a 1 (alike) or -1 (different) for each
    sample; other labels are an error. At the hinge the derivative is 0. 1e-12 is added to each squared length, so that
    a row of zeros has a cosine of 0.

    Parameters
    ----------
    margin : float, default 0
        The cosine up to which a pair with the label -1 costs nothing.
    size_average : bool, default True
        Whether to divide the sum by the number of samples.

    Examples
    --------
    >>> a, b = np.array([[3.0, 4.0]]), np.array([[1.0, 0.0]])
    >>> round(sdc.CosineEmbeddingCriterion(margin=0.5).forward([a, b], [-1]), 4)  # 3/5 - 0.5
    0.1
    """

    _signed_labels = True
    _input_names = ("a", "b")

    def __init__(self, margin: float = 0.0, size_average: bool = True) -> None:
        super().__init__(size_average)
        self.margin = checks.real_number(self._name, "margin", margin)

    @staticmethod
    def formula(
        a: np.ndarray, b: np.ndarray, y: np.ndarray, grad_a: np.ndarray, grad_b: np.ndarray, scale: float, margin: float
    ) -> float:
        cosine, inverse_a, inverse_b = row_cosine(a, b)
        loss, derivative = (1 - cosine, -1.0) if y[0] == 1 else hinge(cosine - margin, False)
        row_cosine_grad(a, b, cosine, inverse_a, inverse_b, scale * derivative, grad_a)
        row_cosine_grad(b, a, cosine, inverse_b, inverse_a, scale * derivative, grad_b)
        return loss if y[0] == 1 or y[0] == -1 else np.nan

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        return [not_a_sign(targets[0])]


class DotProductCriterion(PointwiseCriterion):
    """The sum of x y, whose gradient is the target.

    Input and target are both [batch, ...], and a vector is one sample.

    Parameters
    ----------
    size_average : bool, default False
        Whether to divide the sum by the number of samples. BigDL's class ignores it.

    Examples
    --------
    >>> sdc.DotProductCriterion().forward_backward([1.0, 2.0], [3.0, 4.0])
    (11.0, array([3., 4.]))
    """

    elementwise, _vector_is_sample = False, True

    def __init__(self, size_average: bool = False) -> None:
        super().__init__(size_average)

    @staticmethod
    def formula(x: float, y: float) -> tuple[float, float]:
        return x * y, y


@helper
def _bits(value: float) -> np.uint32:
    """The bits of a float32, which exceed those of 1 for every value outside [0, 1].

    Their maximum is one instruction, while comparing the floats slows Dice by half.
    """
    return np.uint32(to_bits(np.float32(value)))


class DiceCoefficientCriterion(RowCriterion):
    """The Dice loss: 1 - (2 sum(x y) + epsilon) / (sum(x) + sum(y) + epsilon) of each sample, averaged over samples.

    Input and target are both [batch, ...] and lie in [0, 1]; other values are an error. A vector is one sample.

    Parameters
    ----------
    size_average : bool, default True
        Whether to divide the sum by the number of samples.
    epsilon : float, default 1
        The smoothing term, at least 0. It keeps the loss defined where input and target are all zeros.

    Examples
    --------
    >>> sdc.DiceCoefficientCriterion().forward([1.0, 1.0], [1.0, 0.0])  # 1 - (2 + 1) / (2 + 1 + 1)
    0.25
    """

    def __init__(self, size_average: bool = True, epsilon: float = 1.0) -> None:
        super().__init__(size_average)
        self.epsilon = checks.real_number(self._name, "epsilon", epsilon, "[0, inf)")

    @staticmethod
    def formula(x: np.ndarray, y: np.ndarray, grad: np.ndarray, scale: float, epsilon: float) -> float:
        overlap, size, max_bits = 0.0, 0.0, _bits(ZERO)
        for c in range(len(x)):
            overlap, size = accumulate(overlap, np.float64(x[c]) * y[c]), accumulate(size, np.float64(x[c]) + y[c])
            max_bits = max(max_bits, _bits(x[c]), _bits(y[c]))
        outside = False
        for c in range(len(x) if max_bits > _bits(ONE) else 0):
            outside |= outside_unit_interval(x[c]) | outside_unit_interval(as_type_of(y[c], x))
        dice, factor = (2 * overlap + epsilon) / (size + epsilon), scale / (size + epsilon)
        for c in range(len(grad)):
            grad[c] = factor * (dice - 2.0 * y[c])
        return np.nan if outside else 1 - dice

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        mask_advice = "if it marks cells to leave out, set both input and target to 0 there"
        return [
            not_binary(targets[0], mask_advice),
            not_a_probability("input", inputs[0], "end the model with Sigmoid"),
        ]
