"""The base of criteria that compare each input element with one target element."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from sparkdl_criteria.backend.compiler import interleave
from sparkdl_criteria.backend.jit import helper, named_after
from sparkdl_criteria.backend.simd.intrinsics import as_type_of
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.thread_pool import ParallelKernel
from sparkdl_criteria.backend.tuples import elements, store_scaled
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.devices import DeviceArray
from sparkdl_criteria.core.tables import ActivityLike, leaves, shapes_of
from sparkdl_criteria.core.warn import WarnOnce
from sparkdl_criteria.criteria.engine.advice import for_sequences, for_steps
from sparkdl_criteria.criteria.engine.batch import BatchInfo, is_padding
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.formulas import Formula, FormulaCriterion
from sparkdl_criteria.criteria.engine.loops import (
    BLOCK,
    Arrays,
    KernelLoss,
    ReductionLoop,
    buffered,
    count_kernel,
    loss_kernel,
)
from sparkdl_criteria.criteria.engine.time_steps import TimeSteps
from sparkdl_criteria.criteria.engine.totals import Reduction

_ARRAY_TYPES = frozenset((np.ndarray, DeviceArray))


@count_kernel
@helper
def count_unpadded(first: int, divisors: np.ndarray, counts: np.ndarray, target: np.ndarray, padding: float) -> int:
    """Each target that is not padding counts once."""
    y = target[first:]
    for k in range(len(counts)):
        divisors[k] = counts[k] = 0.0 if is_padding(y[k], padding) else 1.0
    return -1


def _pointwise_kernel(formula: Formula, cls: type) -> ParallelKernel:
    is_suspect: Any = helper(vars(cls)["_is_suspect"].__func__) if "_is_suspect" in vars(cls) else None

    @helper
    @named_after(formula)
    def block(
        first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, targets: Arrays,
        settings: tuple[float, ...], mask: np.ndarray, padding: float, weights: np.ndarray | None, period: int,
        found_suspect: np.ndarray | None,
    ) -> None:  # fmt: skip
        """Where `weights` or `found_suspect` is None, numba leaves out the code that uses it."""
        operands, y, masked = inputs + targets, mask[first:], len(mask) > 0
        suspect, rounded_padding = False, as_type_of(padding, losses)
        if weights is not None:
            factors = weights[first % period :]
        # Two loops, so that the forward one computes no derivative.
        if len(grads[0]):
            for k in range(len(losses)):
                values = elements(operands, first + k, losses)
                if found_suspect is not None:
                    suspect |= is_suspect(values[0], values[-1]) & (values[-1] != rounded_padding)
                result, scale = formula(*(values + settings)), scales[k]
                loss, skipped = result[0], masked and is_padding(y[k], padding)
                if weights is not None:
                    factor = as_type_of(factors[k], losses)
                    loss, scale, skipped = loss * factor, scale * factor, skipped | (factor == ZERO)
                losses[k] = ZERO if skipped else loss
                store_scaled(grads, first + k, result[1:], scale, skipped)
                interleave()
        else:
            for k in range(len(losses)):
                values = elements(operands, first + k, losses)
                if found_suspect is not None:
                    suspect |= is_suspect(values[0], values[-1]) & (values[-1] != rounded_padding)
                loss, skipped = formula(*(values + settings))[0], masked and is_padding(y[k], padding)
                if weights is not None:
                    factor = as_type_of(factors[k], losses)
                    loss, skipped = loss * factor, skipped | (factor == ZERO)
                losses[k] = ZERO if skipped else loss
                interleave()
        if found_suspect is not None:  # noqa: SIM102
            if suspect:
                found_suspect[0] = True

    return loss_kernel(buffered(block))


class PointwiseCriterion(FormulaCriterion):
    """The base of a compiled loss that compares each input element with one target element.

    A subclass gives the static method `formula(x, y)`, which returns one element's loss and its derivative in x. It
    may use arithmetic and the `math` module. Further parameters of the formula are read from the attributes of the
    same names. Input and target share a shape.

    Parameters
    ----------
    size_average : bool, default True
        Whether the loss is the mean over all elements, or their sum.

    Examples
    --------
    >>> class Pinball(sdc.PointwiseCriterion):
    ...     def __init__(self, quantile):
    ...         super().__init__()
    ...         self.quantile = quantile
    ...     @staticmethod
    ...     def formula(x, y, quantile):
    ...         grad = 1 - quantile if x > y else -quantile
    ...         return grad * (x - y), grad
    >>> Pinball(0.75).forward_backward([2.0, 0.0], [1.0, 1.0])
    (0.5, array([ 0.125, -0.375]))
    """

    elementwise = True
    #: For a criterion that is not `elementwise`, and so averages and masks by sample: whether a vector is one sample.
    _vector_is_sample: ClassVar[bool] = False
    #: Beside a formula, a static method of (x, y) may mark values that give a number but are almost surely a mistake.
    #: It runs in the kernel and on NumPy arrays, and such a value gets the `_warning`.
    _is_suspect: ClassVar[Callable[..., Any]]
    _warning: ClassVar[str]
    _warn_once = WarnOnce()  # For a subclass that does not call this constructor.

    def __init__(self, size_average: bool = True) -> None:
        super().__init__(size_average)
        self._warn_once = WarnOnce()

    def _element_weights(self) -> np.ndarray | None:
        """Weights in the shape of the input's last axes."""
        return None

    def _reduction(self) -> Reduction:
        return Reduction(self.size_average)

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        owner, reads_target = self._name, self._target_counts != (0,)
        input, target = self._operands(owner, input, target, info.batched)
        x, y, steps = input, target if reads_target or info.padding is not None else None, None
        inputs, all_targets = leaves(x), leaves(y)
        if not _ARRAY_TYPES.issuperset(map(type, inputs + all_targets)):  # There are Sequences.
            if not self.elementwise:
                raise checks.BadShapes(owner, shapes_of(input), shapes_of(target), "arrays", for_sequences(x, y))
            steps = TimeSteps(owner, x, y)
            x, y, info = steps.folded_input, steps.folded_target, info.for_steps(owner, steps.lengths)
            inputs, all_targets = leaves(x), leaves(y)
        first, targets = inputs[0], all_targets if reads_target else []
        for other in inputs[1:] + targets:
            if other.shape != first.shape and not _same_shape(first, other):
                raise checks.BadShapes(owner, shapes_of(input), shapes_of(target), "equal shapes", for_steps(x, y))
        samples = 1 if first.ndim <= (self._vector_is_sample and not info.batched) else len(first)
        info, per_sample = info.for_samples(owner, samples), first.size // (samples or 1)
        if type(first) is DeviceArray:
            from sparkdl_criteria.criteria.engine.cuda.losses import bind_pointwise  # Importing it loads CUDA.

            loop = ReductionLoop(info, samples, per_sample)
            return bind_pointwise(type(self).formula, first, targets[0], loop, self._reduction())

        flat_targets = tuple(map(np.ndarray.ravel, targets))
        # Without a mask, an empty array of the target's dtype picks the same compiled variant as with one.
        mask, padding = (flat_targets[0] if targets else first.ravel())[:0], math.nan
        if info.padding is not None:
            padding = info.padding_for(all_targets[0])[1]
            if self.elementwise and _same_shape(first, all_targets[0]):
                mask = all_targets[0].ravel()
            else:
                info = info.with_padding_as_weights(all_targets[0], samples)
        name = self._formula_name(len(targets))
        kernel, settings, can_warn = self._compiled(_pointwise_kernel, len(inputs) + len(targets), name)
        found_suspect = np.zeros(1, np.bool_) if can_warn else None
        weights, period = self._repeating_weights(first, info.batched)
        args = flat_targets, tuple(map(first.dtype.type, settings)), mask, padding, weights, period, found_suspect
        loop = ReductionLoop(info, samples, per_sample)
        if len(mask):
            loop.count(count_unpadded, (mask, padding))
        else:
            loop.count_all(per_sample if self.elementwise else 1)

        bound = KernelLoss(input, loop, self._reduction(), kernel, args, 1, flat_targets)
        bound.formula_owner = owner
        bound.on_nan = functools.partial(self._check_folded_domain, steps, inputs, targets, info, samples)
        if found_suspect is not None:
            bound.on_done = functools.partial(self._warn_of_suspects, found_suspect, first, targets[0], info, samples)
        return bound

    def _check_folded_domain(
        self,
        steps: TimeSteps | None,
        inputs: list[np.ndarray],
        targets: list[np.ndarray],
        info: BatchInfo,
        samples: int,
    ) -> None:
        try:
            self._check_domain(inputs, targets, info, samples)
        except checks.BadElement as error:
            raise (steps.reindex_error(error) if steps else error) from None

    def _warn_of_suspects(self, found: np.ndarray, x: np.ndarray, y: np.ndarray, info: BatchInfo, samples: int) -> None:
        """Look again in NumPy, since the kernel's test does not know which samples and elements have weight 0."""
        if found[0] and self._warn_once.is_due:
            suspects = type(self)._is_suspect(x.reshape(samples, -1), y.reshape(samples, -1))
            if self._only_counted(suspects, [y], info).any():
                self._warn_once(f"{self._name}: {self._warning}")

    def _only_counted(self, marks: np.ndarray, targets: list[np.ndarray], info: BatchInfo) -> np.ndarray:
        if (weights := self._element_weights()) is not None:
            marks = marks & np.resize(weights > 0, marks.shape)
        return super()._only_counted(marks, targets, info)

    def _repeating_weights(self, x: np.ndarray, batched: bool) -> tuple[np.ndarray | None, int]:
        """The element weights, repeated so far that no block has to wrap around, and their period."""
        if (weights := self._element_weights()) is None:
            return None, 1
        fitting = [x.shape[start:] for start in range(batched, x.ndim + 1)]
        if x.size and not any(checks.same_squeezed_shape(weights.shape, shape) for shape in fitting[:-1] or fitting):
            raise ValueError(
                f"{self._name}: weights has shape {weights.shape}, expected that of the last axes of a "
                f"{'sample' if batched else 'batch'}, which has {fitting[0]}"
            )
        flat = weights.ravel()
        return flat if flat.size == x.size else np.resize(flat, flat.size + BLOCK), flat.size


def _same_shape(first: np.ndarray, second: np.ndarray) -> bool:
    return checks.same_squeezed_shape(first.shape, second.shape) or first.size == second.size == 0
