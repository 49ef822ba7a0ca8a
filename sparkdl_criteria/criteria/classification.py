"""Criteria for one class label per sample."""

from typing import Any

import numpy as np

from sparkdl_criteria.criteria import softmax
from sparkdl_criteria.criteria.labels import SKIPPED, Coding, LabelCriterion, class_weight, read_classes, weigh
from sparkdl_criteria.criteria.scan import BLOCK, Kernel, summing
from sparkdl_criteria.runtime import checks
from sparkdl_criteria.runtime.intrinsics import scratch
from sparkdl_criteria.runtime.jit import helper
from sparkdl_criteria.runtime.vector_math import ZERO, log

_LEAST_PROBABILITY = 1e-8


@summing
@helper
def _negative_log_likelihood(
    first: int,
    scales: Any,
    losses: Any,
    gradient: Any,
    input: Any,
    target: Any,
    coding: Coding,
    size: int,
    weights: Any,
    logarithmic: bool,
) -> None:
    labels = scratch(BLOCK, np.int32(0))[: len(losses)]
    read_classes(target[first:], coding, labels)
    slopes = gradient[first * size : (first + len(losses)) * size]
    for k in range(len(slopes)):
        slopes[k] = ZERO
    for k, label in enumerate(labels):
        losses[k] = ZERO
        if label != SKIPPED:
            score, weight = np.float64(input[(first + k) * size + label]), class_weight(weights, label)
            if logarithmic:
                loss, slope = -score, -1.0
            elif score < _LEAST_PROBABILITY or score > 1:
                loss, slope = -log(_LEAST_PROBABILITY if score < 1 else 1.0), 0.0
            else:
                loss, slope = -log(score), -1 / score
            losses[k] = weigh(weight, loss)
            if len(slopes):
                slopes[k * size + label] = weight * slope * scales[k]


class ClassNLLCriterion(LabelCriterion):
    """-weights[y] * x[y], where x holds log-probabilities, divided by the summed weights of the labels.

    Input is [batch, classes] and target [batch], or [classes] and one number. Labels start at `index_base`; -1 is
    skipped, and if nothing is left the loss is 0. Only x[y] is read. With `logProbAsInput` false x holds
    probabilities, which are clipped to [1e-8, 1]; outside that range the derivative is 0.
    """

    def __init__(
        self, weights: Any = None, size_average: bool = True, logProbAsInput: bool = True, *, index_base: int = 1
    ) -> None:
        super().__init__(weights, size_average, index_base)
        self.logProbAsInput = checks.flag(self._name, "logProbAsInput", logProbAsInput)

    def _kernel(self, classes: int) -> tuple[Kernel, tuple[Any, ...]]:
        return _negative_log_likelihood, (self.logProbAsInput,)


class CrossEntropyCriterion(LabelCriterion):
    """-weights[y] * log(softmax(x)[y]), divided by the summed weights of the labels: LogSoftMax and ClassNLL in one.

    Input is [batch, classes] and target [batch], or [classes] and one number. Labels start at `index_base`; -1 is
    skipped, and if nothing is left the loss is 0. A score of -inf rules its class out.
    """

    def __init__(self, weights: Any = None, size_average: bool = True, *, index_base: int = 1) -> None:
        super().__init__(weights, size_average, index_base)

    def _kernel(self, classes: int) -> tuple[Kernel, tuple[Any, ...]]:
        return softmax.cross_entropy, ()
