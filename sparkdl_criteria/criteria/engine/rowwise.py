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


@helper
def list_counted_rows(
    first: int, rows_per_sample: int, weights: np.ndarray, losses: np.ndarray, out: np.ndarray
) -> int:
    """List a block's rows whose weight is not 0 in `out`, and return their number. It also clears `losses`."""
    count = 0
    for k in range(len(losses)):
        losses[k], out[np.uintp(count)] = ZERO, k
        count += len(weights) == 0 or weights[(first + k) // rows_per_sample] != 0
    return count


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
    A vector is one sample. If the input is a table, the target is one label for each row, or is not read at all.
    """

    #: Whether rows run along the last axis. Otherwise all of a sample is one row.
    _last_axis: ClassVar[bool] = False

    def _kernel_across_rows(self, size: int) -> ParallelKernel | None:
        """For rows of this size, a faster kernel than the formula's, with the same arguments."""
        return None

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        owner, is_table, reads_target = self._name, bool(self._input_names), self._target_counts != (0,)
        checked_input, y = self._operands(owner, input, target, info.batched)
        inputs, targets = checked_input if is_table else [checked_input], [y] if reads_target else []
        x = inputs[0]
        expected = "two equal shapes and a label for each sample" if is_table and reads_target else "equal shapes"
        if any(isinstance(operand, Sequences) for operand in inputs + targets):
            raise checks.BadShapes(owner, shapes_of(checked_input), shapes_of(y), expected, for_sequences(x, y))
        shape = x.shape if info.batched or x.ndim > 1 else (1, *x.shape)
        samples, sample_size = shape[0], math.prod(shape[1:])
        size = shape[-1] if self._last_axis and len(shape) > 1 else sample_size
        target_shape = shape[:1] if is_table else shape
        fits = not reads_target or checks.same_squeezed_shape(target_shape, y.shape) or samples == y.size == 0
        for other in inputs[1:]:
            fits = fits and checks.same_squeezed_shape(x.shape, other.shape)
        if not fits or (samples and not sample_size):
            expected += "" if sample_size else " that are not empty"
            advice = "" if is_table else for_steps(x, y)
            raise checks.BadShapes(owner, shapes_of(checked_input), shapes_of(y), expected, advice)

        info = info.for_samples(owner, samples).with_padding_as_weights(y, samples)
        loop = ReductionLoop(info, samples, sample_size // (size or 1))
        loop.count_all(loop.per_sample)
        operands = 2 * len(inputs) + len(targets) + 1
        kernel, settings, _ = self._compiled(_row_kernel, operands, self._formula_name(len(targets)))
        kernel = self._kernel_across_rows(size) or kernel
        flat_targets = tuple(map(np.ndarray.ravel, targets))
        args = flat_targets, size, 1 if is_table else size, loop.per_sample, info.weights, tuple(map(float, settings))
        reduction, prefetched = Reduction(self.size_average), () if is_table else flat_targets
        bound = KernelLoss(checked_input, loop, reduction, kernel, args, size, prefetched)
        bound.on_nan = functools.partial(self._check_domain, inputs, targets, info, samples)
        return bound
