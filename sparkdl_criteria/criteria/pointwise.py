"""The base of criteria that compare each input element with one target element."""

from typing import Any, ClassVar

import numpy as np

from sparkdl_criteria.criteria.base import BuiltInCriterion
from sparkdl_criteria.criteria.scan import Kernel, ScanWork, counting, is_padding, summing
from sparkdl_criteria.criteria.time_steps import TimeSteps
from sparkdl_criteria.criteria.totals import Rule
from sparkdl_criteria.criteria.work import Frame, Work
from sparkdl_criteria.runtime import checks
from sparkdl_criteria.runtime.intrinsics import as_type_of
from sparkdl_criteria.runtime.jit import helper, made_from
from sparkdl_criteria.runtime.sequences import Batch, Sequences, describe_shape, like
from sparkdl_criteria.runtime.vector_math import ZERO


@counting
@helper
def _count_unpadded(first: int, divisors: Any, counts: Any, target: np.ndarray, padding: float) -> int:
    y = target[first:]
    for k in range(len(counts)):
        divisors[k] = counts[k] = 0.0 if is_padding(y[k], padding) else 1.0
    return -1


def _pointwise(formula: Kernel) -> Kernel:
    @helper
    @made_from(formula)
    def block(
        first: int, scales: Any, losses: Any, gradient: Any, input: Any, target: Any, masked: bool, padding: float
    ) -> None:
        x, y = input[first:], target[first:]
        slopes = gradient[first:]
        if len(gradient):
            for k in range(len(losses)):
                loss, slope = formula(x[k], as_type_of(y[k], x))
                skipped = masked and is_padding(y[k], padding)
                losses[k] = ZERO if skipped else loss
                slopes[k] = ZERO if skipped else slope * scales[k]
        else:
            for k in range(len(losses)):
                loss, _ = formula(x[k], as_type_of(y[k], x))
                losses[k] = ZERO if masked and is_padding(y[k], padding) else loss

    return summing(block)


class PointwiseCriterion(BuiltInCriterion):
    """A subclass gives `formula(x, y)`, a static method that returns one element's loss and its derivative in x."""

    elementwise = True
    _kernel: ClassVar[Kernel]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "formula" in vars(cls):
            cls._kernel = staticmethod(_pointwise(helper(cls.formula)))  # type: ignore[attr-defined]

    def __init__(self, size_average: bool = True) -> None:
        self.size_average = checks.flag(self._name, "size_average", size_average)

    def _bind(self, input: Any, target: Any, frame: Frame) -> Work:
        owner = self._name
        whole: Batch
        if isinstance(input, Sequences) or isinstance(target, Sequences):
            steps = TimeSteps(owner, input, target)
            whole, x, y = steps.input, steps.folded_input, steps.folded_target
            frame = frame.repeated(owner, steps.lengths)
        else:
            whole = x = checks.floats(owner, "input", input)
            y = checks.targets(owner, "target", target)
        if not checks.same_apart_from_ones(x.shape, y.shape) and (x.size or y.size):
            raise checks.BadShapes(owner, describe_shape(whole), describe_shape(like(whole, y)), "equal shapes")
        samples = len(x) if x.ndim else 1
        frame.check_samples(owner, samples)
        masked, padding = frame.padding_for(y)
        y = y.ravel()
        rule, width = Rule(self.size_average), x.size // (samples or 1)
        work = ScanWork(rule, whole, frame, samples, width, self._kernel, (y, masked, padding))
        if masked:
            work.count(_count_unpadded, (y, padding))
        else:
            work.count_all()
        return work
