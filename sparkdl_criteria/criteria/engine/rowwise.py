"""The base of criteria that read a whole row at a time."""

import functools
import math
from typing import Any, ClassVar

import numpy as np

from sparkdl_criteria.backend.jit import helper, named_after
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.tuples import rows_of
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tables import leaves, shapes_of
from sparkdl_criteria.criteria.engine import plain
from sparkdl_criteria.criteria.engine.advice import for_sequences, for_steps
from sparkdl_criteria.criteria.engine.batch import WHOLE, BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.formulas import FormulaCriterion
from sparkdl_criteria.criteria.engine.loops import Kernel, Rows, ScanWork, staged, summing
from sparkdl_criteria.criteria.engine.totals import Reduction


def _loop(formula: Kernel, _: type) -> Kernel:
    @helper
    @named_after(formula)
    def block(
        first: int,
        scales: Any,
        losses: Any,
        gradients: Any,
        inputs: Any,
        targets: Any,
        sizes: Any,
        weights: Any,
        settings: Any,
    ) -> None:
        size, target_size, rows_per_sample = sizes
        for k in range(len(losses)):
            row = first + k
            if len(weights) and weights[row // rows_per_sample] == 0:
                losses[k] = ZERO
            else:
                operands = (
                    rows_of(inputs, row, size) + rows_of(targets, row, target_size) + rows_of(gradients, row, size)
                )
                losses[k] = formula(*(operands + (np.float64(scales[k]),) + settings))  # noqa: RUF005

    return summing(staged(block))


class RowCriterion(FormulaCriterion):
    """A subclass gives `formula(*input rows, target row, *gradient rows, scale, *settings)`.

    It returns the row's loss and, unless the gradient rows are empty, fills them with its derivative times `scale`.
    A vector is one sample. If the input is a pair, the target is one label for each row.
    """

    #: Whether rows run along the last axis. Otherwise all of a sample is one row.
    _last_axis: ClassVar[bool] = False

    def _if_plain(self, input: Any, target: Any, differentiates: bool) -> plain.Result:
        x, paired = self._plain_input(input), bool(self._input_names)
        if x is None or x.ndim != 2 or not plain.is_target(target, x.shape[:1] if paired else x.shape):
            return None
        (samples, size), flat = x.shape, (target.ravel(),)
        kernel, settings = self._compiled(_loop, 6 if paired else 4)
        data = flat, (size, 1 if paired else size, 1), WHOLE.weights, tuple(map(float, settings))
        rule, table, rows = Reduction(self.size_average), plain.with_divisor(samples), (size, () if paired else flat)
        return plain.summed(kernel, rule, table, WHOLE, input, samples, differentiates, data, rows)

    def _bind(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        owner, (whole, y) = self._name, self._operands(input, target, frame)
        inputs, paired = leaves(whole), bool(self._input_names)
        expected = "two equal shapes and a label for each sample" if paired else "equal shapes"
        if any(isinstance(leaf, Sequences) for leaf in [*inputs, y]):
            raise checks.BadShapes(owner, shapes_of(whole), shapes_of(y), expected, for_sequences(inputs[0], y))
        x = inputs[0]
        shape = x.shape if frame.batched or x.ndim > 1 else (1, *x.shape)
        samples, per_sample = shape[0], math.prod(shape[1:])
        size = shape[-1] if self._last_axis and len(shape) > 1 else per_sample
        fits = checks.same_squeezed_shape(shape[:1] if paired else shape, y.shape) or samples == y.size == 0
        if not fits or not checks.same_squeezed_shape(x.shape, inputs[-1].shape) or (samples and not per_sample):
            expected += "" if per_sample else " that are not empty"
            raise checks.BadShapes(owner, shapes_of(whole), shapes_of(y), expected, "" if paired else for_steps(x, y))
        frame, width = frame.sized(owner, samples).masking_samples(y, samples), per_sample // (size or 1)
        kernel, settings = self._compiled(_loop, 2 * len(inputs) + 2)
        data = (y.ravel(),), (size, 1 if paired else size, width), frame.weights, tuple(map(float, settings))
        rows = Rows(size, () if paired else data[0])
        work = ScanWork(Reduction(self.size_average), whole, frame, samples, width, kernel, data, rows)
        work.explain_nan = functools.partial(self._explain_nan, inputs, [y], frame, samples)
        work.count_all(width)
        return work
