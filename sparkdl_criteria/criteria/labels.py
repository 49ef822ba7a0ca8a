"""The base of criteria whose targets are class labels: shapes, label checks, class weights and divisors."""

import abc
from typing import Any

import numpy as np

from sparkdl_criteria.criteria.base import BuiltInCriterion
from sparkdl_criteria.criteria.scan import Kernel, ScanWork, counting, is_padding
from sparkdl_criteria.criteria.totals import Rule
from sparkdl_criteria.criteria.work import Frame, Work, weight_vector
from sparkdl_criteria.runtime import checks
from sparkdl_criteria.runtime.jit import helper
from sparkdl_criteria.runtime.sequences import Sequences, describe_shape

SKIPPED = -1
_EQUAL_WEIGHTS = np.empty(0)
_USE_TIME_DISTRIBUTED = "for sequences, wrap it in TimeDistributedMaskCriterion"

#: How to read a label: the first class, the label that is skipped, whether there is a mask, and its padding value.
Coding = tuple[float, float, bool, float]


@helper
def read_classes(labels: np.ndarray, coding: Coding, classes: np.ndarray) -> None:
    """Turn labels that `_count_labels` has checked into classes counted from 0, or SKIPPED."""
    base, ignored, masked, padding = coding
    for k in range(len(classes)):
        label = np.float64(labels[k])
        skipped = (label == ignored) | (masked & is_padding(label, padding))
        classes[k] = np.int32(SKIPPED if skipped else label - base)


@helper
def class_weight(weights: np.ndarray, label: int) -> float:
    """The weight of a class counted from 0."""
    return weights[label] if len(weights) else 1.0


@helper
def weigh(weight: float, loss: float) -> float:
    """The product, with 0 for an infinite loss of weight 0. NaN stays NaN."""
    return 0.0 if (weight == 0) & (abs(loss) == np.inf) else weight * loss


@counting
@helper
def _count_labels(first: int, divisors: Any, counts: Any, target: Any, coding: Coding, size: int, weights: Any) -> int:
    base, ignored, masked, padding = coding
    labels, wrong = target[first:], 0
    for k in range(len(counts)):
        label = np.float64(labels[k])
        padded = masked & is_padding(label, padding)
        skipped = padded | (label == ignored)
        valid = (label >= base) & (label < base + size) & (label == np.floor(label))
        divisors[k] = 0.0 if skipped else (1.0 if valid else -1.0)
        counts[k] = 0.0 if (padded if masked else skipped) else 1.0
        wrong += not (skipped | valid)
    if wrong or len(weights):
        for k in range(len(counts)):
            if divisors[k] < 0:
                return first + k
            if divisors[k] > 0 and len(weights):
                divisors[k] = weights[np.int64(labels[k] - base)]
    return -1


class LabelCriterion(BuiltInCriterion):
    """Input is [batch, classes], or [classes] for one sample; the target has a label per sample, and -1 is skipped."""

    def __init__(self, weights: Any, size_average: bool, index_base: int) -> None:
        self.weights = None if weights is None else weight_vector(self._name, "weights", weights)
        self.size_average = checks.flag(self._name, "size_average", size_average)
        self.index_base = checks.whole_number(self._name, "index_base", index_base, 0, 1)

    @abc.abstractmethod
    def _kernel(self, classes: int) -> tuple[Kernel, tuple[Any, ...]]:
        """A `summing` kernel and its settings.

        Its block takes (first, scales, losses, gradient, input, target, coding, classes, weights, *settings).
        """

    def _bind(self, input: Any, target: Any, frame: Frame) -> Work:
        owner = self._name
        expected = "[batch, classes] and [batch]"
        if isinstance(input, Sequences) or isinstance(target, Sequences):
            shapes = (
                describe_shape(side) if isinstance(side, Sequences) else np.shape(side) for side in (input, target)
            )
            raise checks.BadShapes(owner, next(shapes), next(shapes), f"{expected}; {_USE_TIME_DISTRIBUTED}")
        x, y = checks.floats(owner, "input", input), checks.targets(owner, "target", target)
        shape = x.shape if frame.batched or x.ndim > 1 else (1, *x.shape)
        if len(shape) > 2:
            shape = (shape[0], *([length for length in shape[1:] if length != 1] or [1]))
        fits = len(shape) == 2 and checks.same_apart_from_ones(shape[:1], y.shape) and (shape[1] > 0 or y.size == 0)
        if not fits:
            hint = f"; {_USE_TIME_DISTRIBUTED}" if x.ndim > 2 else ""
            raise checks.BadShapes(owner, x.shape, y.shape, expected + hint)
        samples, classes = shape
        frame.check_samples(owner, samples)
        weights = (
            _EQUAL_WEIGHTS if self.weights is None else checks.floats(owner, "weights", self.weights, checks.FLOAT64)
        )
        if self.weights is not None and weights.shape != (classes,) and samples:
            raise ValueError(f"{owner}: weights has {weights.size} entries, expected one for each of {classes} classes")
        coding = (float(self.index_base), -1.0, *frame.padding_for(y))
        data = (y.ravel(), coding, classes, weights)
        kernel, settings = self._kernel(classes)
        work = ScanWork(Rule(self.size_average), x, frame, samples, 1, kernel, data + settings)
        bad = work.count(_count_labels, data)
        if bad >= 0:
            raise checks.bad_index(owner, "target", y, bad, "a label", self.index_base, classes)
        return work
