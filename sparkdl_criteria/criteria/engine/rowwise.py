"""The base of criteria that read a whole row at a time."""

import functools
import math
from typing import ClassVar

import numpy as np

from sparkdl_criteria.backend.jit import helper, named_after
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.thread_pool import ParallelKernel
from sparkdl_criteria.backend.tuples import rows_of
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tables import ActivityLike, shapes_of
from sparkdl_criteria.criteria.engine.advice import for_sequences, for_steps
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.formulas import Formula, FormulaCriterion
from sparkdl_criteria.criteria.engine.loops import Arrays, KernelLoss, ReductionLoop, buffered, loss_kernel
from sparkdl_criteria.criteria.engine.totals import Reduction


def _row_kernel(formula: Formula, _: type) -> ParallelKernel:
    @helper
    @named_after(formula)
    def block(
        first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, targets: Arrays, size: int,
        target_size: int, rows_per_sample: int, weights: np.ndarray, settings: tuple[float, ...],
    ) -> None:  # fmt: skip
        for k in range(len(losses)):
            row = first + k
            if len(weights) and weights[row // rows_per_sample] == 0:
                losses[k] = ZERO
            else:
                operands = rows_of(inputs, row, size) + rows_of(targets, row, target_size) + rows_of(grads, row, size)
                losses[k] = formula(*(operands + (np.float64(scales[k]),) + settings))  # noqa: RUF005

    return loss_kernel(buffered(block))


class RowCriterion(FormulaCriterion):
    """A subclass gives `formula(*input rows, target row, *gradient rows, scale, *settings)`.

    It returns the row's loss and, unless the gradient rows are empty, fills them with its derivative times `scale`.
    A vector is one sample. If the input is a pair, the target is one label for each row.
    """

    #: Whether rows run along the last axis. Otherwise all of a sample is one row.
    _last_axis: ClassVar[bool] = False

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        owner, paired = self._name, bool(self._input_names)
        checked_input, y = self._operands(owner, input, target, info.batched)
        inputs = checked_input if paired else [checked_input]
        x, expected = inputs[0], "two equal shapes and a label for each sample" if paired else "equal shapes"
        if isinstance(x, Sequences) or isinstance(inputs[-1], Sequences) or isinstance(y, Sequences):
            raise checks.BadShapes(owner, shapes_of(checked_input), shapes_of(y), expected, for_sequences(x, y))
        shape = x.shape if info.batched or x.ndim > 1 else (1, *x.shape)
        samples, sample_size = shape[0], math.prod(shape[1:])
        size = shape[-1] if self._last_axis and len(shape) > 1 else sample_size
        fits = checks.same_squeezed_shape(shape[:1] if paired else shape, y.shape) or samples == y.size == 0
        if not fits or not checks.same_squeezed_shape(x.shape, inputs[-1].shape) or (samples and not sample_size):
            expected += "" if sample_size else " that are not empty"
            advice = "" if paired else for_steps(x, y)
            raise checks.BadShapes(owner, shapes_of(checked_input), shapes_of(y), expected, advice)

        info = info.for_samples(owner, samples).with_padding_as_weights(y, samples)
        loop = ReductionLoop(info, samples, sample_size // (size or 1))
        loop.count_all(loop.per_sample)
        kernel, settings, _ = self._compiled(_row_kernel, 2 * len(inputs) + 2)
        targets = (y.ravel(),)
        args = targets, size, 1 if paired else size, loop.per_sample, info.weights, tuple(map(float, settings))
        reduction, prefetched = Reduction(self.size_average), () if paired else targets
        bound = KernelLoss(checked_input, loop, reduction, kernel, args, size, prefetched)
        bound.on_nan = functools.partial(self._check_domain, inputs, [y], info, samples)
        return bound
