"""Hinge losses. At the hinge itself the derivative is 0."""

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, scratch
from sparkdl_criteria.backend.simd.rows import TERMS_PER_LANE
from sparkdl_criteria.backend.simd.strided import cast_vector, lane_indices
from sparkdl_criteria.backend.simd.vector_math import ONE, TWO, ZERO, sign
from sparkdl_criteria.backend.simd.vectors import load, load_part, splat, store_part, sum_of, where, width
from sparkdl_criteria.backend.thread_pool import ParallelKernel
from sparkdl_criteria.backend.tuples import rows_of
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.tables import Activity, map_arrays
from sparkdl_criteria.criteria.engine.domains import (
    SIGNS_EXPECTED,
    OutOfDomain,
    label_is_not_a_sign,
    nan_if,
    not_a_sign,
)
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels, class_weight, read_classes, weigh
from sparkdl_criteria.criteria.engine.labels import LabelCriterion
from sparkdl_criteria.criteria.engine.loops import BLOCK, Arrays, KernelArgs, buffered, clear, loss_kernel
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion
from sparkdl_criteria.criteria.engine.rowwise import RowCriterion
from sparkdl_criteria.criteria.engine.scores import ScoreKind


@helper
def hinge(violation: float, squared: float) -> tuple[float, float]:
    """max(violation, 0) or its square, and the derivative. NaN stays NaN."""
    loss = ZERO if violation <= ZERO else violation
    return (loss * loss if squared else loss), (TWO * loss if squared else sign(loss))


@helper
def _hinge_embedding(distance: float, label: float, margin: float) -> tuple[float, float]:
    """The distance for a label of 1, max(0, margin - distance) for -1 and NaN for any other, and the derivative."""
    loss, derivative = hinge(margin - distance, False)
    return (distance if label == ONE else nan_if(label != -ONE, loss)), (ONE if label == ONE else -derivative)


class MarginCriterion(PointwiseCriterion):
    """The hinge loss of a support vector machine: max(0, margin - x y), averaged over all elements.

    The target has the input's shape and holds 1 or -1; other labels get a warning. At the hinge the derivative is 0.

    Parameters
    ----------
    margin : float, default 1
        The value of x y from which an element costs nothing.
    size_average : bool, default True
        Whether to divide the sum by the number of elements.
    squared : bool, default False
        Whether to square each element's loss.

    Examples
    --------
    >>> sdc.MarginCriterion().forward([2.0, 0.5], [1, -1])  # (0 + 1.5) / 2
    0.75
    """

    _signed_labels = True
    _is_suspect, _warning = staticmethod(label_is_not_a_sign), SIGNS_EXPECTED

    def __init__(self, margin: float = 1.0, size_average: bool = True, squared: bool = False) -> None:
        super().__init__(size_average)
        self.margin = checks.real_number(self._name, "margin", margin)
        self.squared = checks.flag(self._name, "squared", squared)

    @staticmethod
    def formula(x: float, y: float, margin: float, squared: float) -> tuple[float, float]:
        loss, derivative = hinge(margin - x * y, squared)
        return loss, -y * derivative

    def _score_kind(self) -> ScoreKind:
        return "margins"


class _WithMargin(PointwiseCriterion):
    def __init__(self, margin: float = 1.0, size_average: bool = True) -> None:
        super().__init__(size_average)
        self.margin = checks.real_number(self._name, "margin", margin)


class MarginRankingCriterion(_WithMargin):
    """The hinge loss of a ranking: max(0, margin - y (a - b)), averaged over all elements.

    The input is the list [a, b], both of the target's shape. A y of 1 asks for a above b, and -1 for b above a; other
    labels get a warning. At the hinge the derivative is 0.

    Parameters
    ----------
    margin : float, default 1
        The difference from which a pair costs nothing.
    size_average : bool, default True
        Whether to divide the sum by the number of elements.

    Examples
    --------
    >>> a, b = np.array([3.0, 1.0]), np.array([1.0, 2.0])
    >>> sdc.MarginRankingCriterion().forward([a, b], [1, 1])  # (0 + 2) / 2
    1.0
    """

    _signed_labels = True
    _input_names = ("a", "b")
    _is_suspect, _warning = staticmethod(label_is_not_a_sign), SIGNS_EXPECTED

    @staticmethod
    def formula(a: float, b: float, y: float, margin: float) -> tuple[float, float, float]:
        loss, derivative = hinge(margin - y * (a - b), False)
        return loss, -y * derivative, y * derivative


class HingeEmbeddingCriterion(_WithMargin):
    """A loss on distances x: x where y is 1, and max(0, margin - x) where y is -1, averaged over all elements.

    The target has the input's shape and holds 1 (alike) or -1 (different); other labels are an error. At the hinge the
    derivative is 0.

    Parameters
    ----------
    margin : float, default 1
        The distance from which a pair with the label -1 costs nothing.
    size_average : bool, default True
        Whether to divide the sum by the number of elements.

    Examples
    --------
    >>> sdc.HingeEmbeddingCriterion().forward_backward([0.5, 0.25], [1, -1])  # (0.5 + 0.75) / 2
    (0.625, array([ 0.5, -0.5]))
    """

    _signed_labels = True

    @staticmethod
    def formula(x: float, y: float, margin: float) -> tuple[float, float]:
        return _hinge_embedding(x, y, margin)

    def _predicted(self, input: Activity) -> Activity:
        return map_arrays(lambda distances: self.margin / 2 - distances.astype(np.float64), input)

    def _score_kind(self) -> ScoreKind:
        return "margins"

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        return [not_a_sign(targets[0])]


class L1HingeEmbeddingCriterion(RowCriterion):
    """With the distance d = sum(|a - b|) of a pair: d where y is 1, and max(0, margin - d) where y is -1.

    The input is the list [a, b] of two vectors, and the target 1 (alike) or -1 (different); other labels are an error.
    Unlike BigDL's, it also takes a batch of pairs, each [batch, ...] with a target of [batch], and sums their losses.
    At the hinge, and where a equals b, the derivative is 0.

    Parameters
    ----------
    margin : float, default 1
        The distance from which a pair with the label -1 costs nothing.

    Examples
    --------
    >>> a, b = np.array([1.0, 2.0]), np.zeros(2)
    >>> sdc.L1HingeEmbeddingCriterion(margin=5).forward([a, b], -1)  # 5 - 3
    2.0
    """

    _signed_labels = True
    _input_names = ("a", "b")

    def __init__(self, margin: float = 1.0) -> None:
        super().__init__(False)
        self.margin = checks.real_number(self._name, "margin", margin)

    @staticmethod
    def formula(
        a: np.ndarray, b: np.ndarray, y: np.ndarray, grad_a: np.ndarray, grad_b: np.ndarray, scale: float, margin: float
    ) -> float:
        distance = 0.0
        for c in range(len(a)):
            distance = accumulate(distance, abs(np.float64(a[c]) - b[c]))
        loss, derivative = _hinge_embedding(distance, np.float64(y[0]), margin)
        factor = as_type_of(scale * derivative, a)
        for c in range(len(grad_a)):
            grad_a[c] = value = factor * sign(a[c] - b[c])
            grad_b[c] = -value
        return loss

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        return [not_a_sign(targets[0])]


@helper
def _sum_hinges(
    x: np.ndarray, label_score: float, margin: float, squared: bool, label: int, factor: float, grad: np.ndarray
) -> tuple[float, float]:
    """The sums of `hinge` and of its derivative over all classes but `label`. `grad` gets each, times `factor`."""
    total, derivative_sum, lanes, zero = 0.0, 0.0, width(x), splat(0, x)
    for start in range(0, len(x), TERMS_PER_LANE * lanes):
        losses, derivatives = zero, zero
        for c in range(start, min(start + TERMS_PER_LANE * lanes, len(x)), lanes):
            count = min(len(x) - c, lanes)
            if count == lanes and not c <= label < c + lanes:
                violation = margin + (load(x, c) - label_score)
            else:
                lane, violation = lane_indices(x, x), margin + (load_part(x, c, count, 0) - label_score)
                violation = where(lane < count, where(lane != label - c, violation, zero), zero)
            loss = where(violation < ZERO, ZERO, violation)
            derivative = TWO * loss if squared else where(loss > ZERO, ONE, loss)
            losses, derivatives = losses + (loss * loss if squared else loss), derivatives + derivative
            if len(grad):
                store_part(grad, c, count, derivative * factor)
        total += sum_of(cast_vector(losses, total))
        derivative_sum += sum_of(cast_vector(derivatives, derivative_sum))
    return total, derivative_sum


@loss_kernel
@buffered
@helper
def _multi_margin(
    first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, labels: Labels, margin: float,
    squared: bool,
) -> None:  # fmt: skip
    size, weights = labels.n_classes, labels.weights
    classes = read_classes(labels, first, scratch(BLOCK, np.int32(0))[: len(losses)])
    for k, label in enumerate(classes):
        x, grad = rows_of(inputs + grads, first + k, size)
        if label == SKIPPED:
            losses[k] = ZERO
            clear(grad)
            continue
        weight, label_score = class_weight(weights, label) / size, x[label]
        factor = as_type_of(weight * scales[k], x)
        total, derivative_sum = _sum_hinges(x, label_score, as_type_of(margin, x), squared, label, factor, grad)
        losses[k] = weigh(weight, total) if label_score == label_score else label_score
        if len(grad):
            grad[label] = -factor * derivative_sum


class MultiMarginCriterion(LabelCriterion):
    """The multi-class hinge loss, averaged over the labels.

        weights[y] * sum(max(0, margin - x[y] + x[c]) ** p for every other class c) / classes

    Input is [batch, classes] and target [batch], or [classes] and one number. A label of -1 is skipped, and if nothing
    is left the loss is 0. At the hinge the derivative is 0.

    Parameters
    ----------
    p : {1, 2}, default 1
        The power of each term.
    weights : array-like of shape [classes], optional
        A weight of at least 0 for each class. By default all are 1. They do not change the divisor.
    margin : float, default 1
        By how much the label's score must exceed another to cost nothing.
    size_average : bool, default True
        Whether to divide the sum by the number of labels that are not skipped.
    index_base : {0, 1}, default 1
        The label of the first class.

    Examples
    --------
    >>> sdc.MultiMarginCriterion().forward([[2.0, 3.0, 2.0, 0.0]], [1])  # (2 + 1 + 0) / 4
    0.75
    """

    _weights_divide, _buffered = False, True

    def __init__(
        self,
        p: int = 1,
        weights: ArrayLike | None = None,
        margin: float = 1.0,
        size_average: bool = True,
        *,
        index_base: int = 1,
    ) -> None:
        super().__init__(weights, size_average, index_base)
        self.p = checks.whole_number(self._name, "p", p, 1, 2)
        self.margin = checks.real_number(self._name, "margin", margin)

    def _kernel(self, classes: int, plane: int, weights: np.ndarray) -> tuple[ParallelKernel, KernelArgs]:
        return _multi_margin, (float(self.margin), self.p == 2)

    def _score_kind(self) -> ScoreKind:
        return "margins"


class MultiLabelMarginCriterion(RowCriterion):
    """The hinge loss for several labels in a row, averaged over rows.

        sum(max(0, 1 - x[t] + x[c]) for each label t and each class c that is not a label) / classes

    Input and target are both [..., classes]. A row of the target lists the labels up to the first 0 or -1. At the hinge
    the derivative is 0.

    Parameters
    ----------
    size_average : bool, default True
        Whether to divide the sum by the number of rows.
    index_base : {0, 1}, default 1
        The label of the first class. With 0, only -1 ends the list, as in PyTorch.

    Examples
    --------
    >>> x, labels = [[2.0, 3.0, 2.5, 0.0]], [[1, 2, 0, 0]]
    >>> sdc.MultiLabelMarginCriterion().forward(x, labels)  # Only class 3 is too close: (1.5 + 0.5) / 4
    0.5
    """

    _last_axis = True

    def __init__(self, size_average: bool = True, *, index_base: int = 1) -> None:
        super().__init__(size_average)
        self.index_base = checks.whole_number(self._name, "index_base", index_base, 0, 1)

    def _predicted(self, input: Activity) -> Activity:
        raise ValueError(
            f"{self._name}: its target lists labels, but a metric needs a 1 or a 0 for each class; "
            "pass such a target, and no criterion"
        )

    @staticmethod
    def formula(x: np.ndarray, y: np.ndarray, grad: np.ndarray, scale: float, index_base: float) -> float:
        size, count = len(x), 0
        while count < size and y[count] != index_base - 1 and y[count] != SKIPPED:
            if not (index_base <= y[count] < index_base + size and y[count] == np.floor(y[count])):
                return np.nan
            count += 1
        clear(grad)
        total, factor, is_label = 0.0, as_type_of(scale / size, x), scratch(BLOCK, x)
        for c in range(size if count == 0 or count == size else 0):  # No pair is compared, which would hide a NaN.
            if x[c] != x[c]:
                return np.nan
        for start in range(0, size if count else 0, BLOCK):
            others, others_grad = x[start : start + BLOCK], grad[start:]
            clear(is_label[: len(others)])
            for t in range(count):
                at = np.int64(y[t] - index_base) - start
                if at >= 0 and at < BLOCK:
                    is_label[at] = ONE
            for t in range(count):
                label, derivative_sum = np.int64(y[t] - index_base), 0.0
                label_score = x[label]
                for c in range(len(others)):
                    loss, derivative = hinge(ZERO if is_label[c] else ONE + (others[c] - label_score), False)
                    total, derivative_sum = accumulate(total, loss), accumulate(derivative_sum, derivative)
                    if len(grad):
                        others_grad[c] += factor * derivative
                if len(grad):
                    grad[label] -= factor * derivative_sum
        return total / size

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        x, base = inputs[0], self.index_base
        size = x.shape[-1] if x.ndim else 1
        y = targets[0].reshape(-1, size)
        listed = ~np.logical_or.accumulate((y == base - 1) | (y == SKIPPED), axis=-1)
        expected = f"a label in {base}..{base + size - 1}, or {base - 1} to end the list"
        return [OutOfDomain("target", targets[0], listed & ~np.isin(y, np.arange(base, base + size)), expected)]
