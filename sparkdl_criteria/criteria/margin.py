"""Hinge losses. At the hinge itself the derivative is 0."""

from typing import Any

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, scratch
from sparkdl_criteria.backend.simd.rows import TERMS_PER_LANE
from sparkdl_criteria.backend.simd.strided import cast_vector, lane_indices
from sparkdl_criteria.backend.simd.vector_math import ONE, TWO, ZERO, sign
from sparkdl_criteria.backend.simd.vectors import load, load_part, splat, store_part, sum_of, where, width
from sparkdl_criteria.backend.thread_pool import ParallelKernel
from sparkdl_criteria.backend.tuples import rows_of
from sparkdl_criteria.core import checks
from sparkdl_criteria.criteria.engine.domains import SIGNS_EXPECTED, OutOfDomain, has_no_sign, nan_if, not_a_sign
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels, class_weight, read_classes, weigh
from sparkdl_criteria.criteria.engine.labels import LabelCriterion
from sparkdl_criteria.criteria.engine.loops import BLOCK, buffered, clear, loss_kernel
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion
from sparkdl_criteria.criteria.engine.rowwise import RowCriterion


@helper
def hinge(shortfall: Any, squared: Any) -> tuple[Any, Any]:
    """max(shortfall, 0) or its square, and the derivative. NaN stays NaN."""
    loss = ZERO if shortfall <= ZERO else shortfall
    return (loss * loss if squared else loss), (TWO * loss if squared else sign(loss))


@helper
def _pull_or_push(distance: Any, label: Any, margin: Any) -> tuple[Any, Any]:
    """The distance for a label of 1, its shortfall from the margin for -1, and NaN for any other."""
    loss, slope = hinge(margin - distance, False)
    return (distance if label == ONE else nan_if(label != -ONE, loss)), (ONE if label == ONE else -slope)


class MarginCriterion(PointwiseCriterion):
    """max(0, margin - x y) for y of 1 or -1, squared if `squared`, averaged over all elements."""

    _signed_labels = True
    _is_suspect, _warning = staticmethod(has_no_sign), SIGNS_EXPECTED

    def __init__(self, margin: float = 1.0, size_average: bool = True, squared: bool = False) -> None:
        super().__init__(size_average)
        self.margin = checks.real_number(self._name, "margin", margin)
        self.squared = checks.flag(self._name, "squared", squared)

    @staticmethod
    def formula(x: float, y: float, margin: float, squared: float) -> tuple[float, float]:
        loss, slope = hinge(margin - x * y, squared)
        return loss, -y * slope


class _WithMargin(PointwiseCriterion):
    def __init__(self, margin: float = 1.0, size_average: bool = True) -> None:
        super().__init__(size_average)
        self.margin = checks.real_number(self._name, "margin", margin)


class MarginRankingCriterion(_WithMargin):
    """max(0, margin - y (a - b)) for the input [a, b], averaged over all elements. A y of 1 asks for a above b."""

    _signed_labels = True
    _input_names = ("a", "b")
    _is_suspect, _warning = staticmethod(has_no_sign), SIGNS_EXPECTED

    @staticmethod
    def formula(a: float, b: float, y: float, margin: float) -> tuple[float, float, float]:
        loss, slope = hinge(margin - y * (a - b), False)
        return loss, -y * slope, y * slope


class HingeEmbeddingCriterion(_WithMargin):
    """For distances x: x where y is 1, and max(0, margin - x) where y is -1, averaged over all elements."""

    _signed_labels = True

    @staticmethod
    def formula(x: float, y: float, margin: float) -> tuple[float, float]:
        return _pull_or_push(x, y, margin)

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        return [not_a_sign(targets[0])]


class L1HingeEmbeddingCriterion(RowCriterion):
    """`HingeEmbeddingCriterion` of the distance sum(|a - b|), for the input [a, b] and a label of 1 or -1.

    BigDL takes one pair. Here a batch of pairs is taken too, and their losses are summed.
    """

    _signed_labels = True
    _input_names = ("a", "b")

    def __init__(self, margin: float = 1.0) -> None:
        super().__init__(False)
        self.margin = checks.real_number(self._name, "margin", margin)

    @staticmethod
    def formula(a: Any, b: Any, y: Any, slopes_a: Any, slopes_b: Any, scale: float, margin: float) -> float:
        distance = 0.0
        for c in range(len(a)):
            distance = accumulate(distance, abs(np.float64(a[c]) - b[c]))
        loss, slope = _pull_or_push(distance, np.float64(y[0]), margin)
        factor = as_type_of(scale * slope, a)
        for c in range(len(slopes_a)):
            slopes_a[c] = own = factor * sign(a[c] - b[c])
            slopes_b[c] = -own
        return loss

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        return [not_a_sign(targets[0])]


@helper
def _hinges(x: Any, own: Any, gap: Any, squared: bool, label: int, factor: Any, slopes: Any) -> tuple[float, float]:
    """The sums of `hinge` and of its derivative over the classes but `label`. `slopes` gets each times `factor`."""
    total, pull, lanes, zero = 0.0, 0.0, width(x), splat(0, x)
    for start in range(0, len(x), TERMS_PER_LANE * lanes):
        losses, pulls = zero, zero
        for c in range(start, min(start + TERMS_PER_LANE * lanes, len(x)), lanes):
            count = min(len(x) - c, lanes)
            if count == lanes and not c <= label < c + lanes:
                shortfall = gap + (load(x, c) - own)
            else:
                numbers, shortfall = lane_indices(x, x), gap + (load_part(x, c, count, 0) - own)
                shortfall = where(numbers < count, where(numbers != label - c, shortfall, zero), zero)
            loss = where(shortfall < ZERO, ZERO, shortfall)
            slope = TWO * loss if squared else where(loss > ZERO, ONE, loss)
            losses, pulls = losses + (loss * loss if squared else loss), pulls + slope
            if len(slopes):
                store_part(slopes, c, count, slope * factor)
        total, pull = total + sum_of(cast_vector(losses, total)), pull + sum_of(cast_vector(pulls, pull))
    return total, pull


@loss_kernel
@buffered
@helper
def _multi_margin(
    first: int, scales: Any, losses: Any, grads: Any, inputs: Any, given: Labels, margin: float, squared: bool
) -> None:
    size, weights = given.n_classes, given.weights
    labels = read_classes(given, first, scratch(BLOCK, np.int32(0))[: len(losses)])
    for k, label in enumerate(labels):
        x, slopes = rows_of(inputs + grads, first + k, size)
        if label == SKIPPED:
            losses[k] = ZERO
            clear(slopes)
            continue
        weight, own, gap = class_weight(weights, label) / size, x[label], as_type_of(margin, x)
        factor = as_type_of(weight * scales[k], x)
        total, pull = _hinges(x, own, gap, squared, label, factor, slopes)
        losses[k] = weigh(weight, total) if own == own else own
        if len(slopes):
            slopes[label] = -factor * pull


class MultiMarginCriterion(LabelCriterion):
    """weights[y] * sum(max(0, margin - x[y] + x[c]) ** p for every other class c) / classes, averaged over samples.

    Input is [batch, classes] and target [batch], or [classes] and one number. p is 1 or 2. Labels start at
    `index_base`, and -1 is skipped. The weights do not change the divisor.
    """

    _weights_divide, _buffered = False, True

    def __init__(
        self, p: int = 1, weights: Any = None, margin: float = 1.0, size_average: bool = True, *, index_base: int = 1
    ) -> None:
        super().__init__(weights, size_average, index_base)
        self.p = checks.whole_number(self._name, "p", p, 1, 2)
        self.margin = checks.real_number(self._name, "margin", margin)

    def _kernel(self, classes: int, plane: int, weights: np.ndarray) -> tuple[ParallelKernel, tuple[Any, ...]]:
        return _multi_margin, (float(self.margin), self.p == 2)

    def _scores(self) -> str:
        return "margins"


class MultiLabelMarginCriterion(RowCriterion):
    """sum(max(0, 1 - x[t] + x[c]) for each label t and each class c that is no label) / classes, averaged over rows.

    A row of the target has the length of the input's, and lists the labels up to the first 0 or -1. With
    `index_base=0` only -1 ends the list, as in PyTorch.
    """

    _last_axis = True

    def __init__(self, size_average: bool = True, *, index_base: int = 1) -> None:
        super().__init__(size_average)
        self.index_base = checks.whole_number(self._name, "index_base", index_base, 0, 1)

    @staticmethod
    def formula(x: np.ndarray, y: np.ndarray, slopes: np.ndarray, scale: float, index_base: float) -> float:
        size, count = len(x), 0
        while count < size and y[count] != index_base - 1 and y[count] != SKIPPED:
            if not (index_base <= y[count] < index_base + size and y[count] == np.floor(y[count])):
                return np.nan
            count += 1
        clear(slopes)
        total, factor, is_label = 0.0, as_type_of(scale / size, x), scratch(BLOCK, x)
        for c in range(size if count == 0 or count == size else 0):  # No pair is compared, which would hide a NaN.
            if x[c] != x[c]:
                return np.nan
        for start in range(0, size if count else 0, BLOCK):
            others, their_slopes = x[start : start + BLOCK], slopes[start:]
            clear(is_label[: len(others)])
            for t in range(count):
                place = np.int64(y[t] - index_base) - start
                if place >= 0 and place < BLOCK:
                    is_label[place] = ONE
            for t in range(count):
                label, pull = np.int64(y[t] - index_base), 0.0
                own = x[label]
                for c in range(len(others)):
                    loss, slope = hinge(ZERO if is_label[c] else ONE + (others[c] - own), False)
                    total, pull = accumulate(total, loss), accumulate(pull, slope)
                    if len(slopes):
                        their_slopes[c] += factor * slope
                if len(slopes):
                    slopes[label] -= factor * pull
        return total / size

    def _out_of_domain(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> list[OutOfDomain]:
        x, base = inputs[0], self.index_base
        size = x.shape[-1] if x.ndim else 1
        y = targets[0].reshape(-1, size)
        listed = ~np.logical_or.accumulate((y == base - 1) | (y == SKIPPED), axis=-1)
        expected = f"a label in {base}..{base + size - 1}, or {base - 1} to end the list"
        return [OutOfDomain("target", targets[0], listed & ~np.isin(y, np.arange(base, base + size)), expected)]
