"""The base of criteria that compare each input element with one target element."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from sparkdl_criteria.backend.compiler import interleave
from sparkdl_criteria.backend.jit import CompileError, helper, named_after
from sparkdl_criteria.backend.simd.intrinsics import as_type_of
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.tuples import elements, store_scaled
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.devices import DeviceArray
from sparkdl_criteria.core.tables import leaves, shapes_of
from sparkdl_criteria.core.warn import WarnOnce
from sparkdl_criteria.criteria.engine import plain
from sparkdl_criteria.criteria.engine.advice import for_sequences, for_steps
from sparkdl_criteria.criteria.engine.batch import WHOLE, BatchInfo, cuda_binding, is_padding
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.formulas import FormulaCriterion, defining_class
from sparkdl_criteria.criteria.engine.loops import BLOCK, Kernel, Rows, ScanWork, counting, staged, summing
from sparkdl_criteria.criteria.engine.time_steps import TimeSteps
from sparkdl_criteria.criteria.engine.totals import Reduction

_ARRAYS = frozenset((np.ndarray, DeviceArray))


@counting
@helper
def _count_unpadded(first: int, divisors: Any, counts: Any, target: np.ndarray, padding: float) -> int:
    y = target[first:]
    for k in range(len(counts)):
        divisors[k] = counts[k] = 0.0 if is_padding(y[k], padding) else 1.0
    return -1


def _loop(formula: Kernel, home: type["PointwiseCriterion"]) -> Kernel:
    is_suspect: Any = helper(home._is_suspect) if "_is_suspect" in vars(home) else None

    @helper
    @named_after(formula)
    def block(
        first: int,
        scales: Any,
        losses: Any,
        gradients: Any,
        inputs: Any,
        targets: Any,
        settings: Any,
        mask: np.ndarray,
        padding: float,
        weights: Any,
        period: int,
        found: Any,
    ) -> None:
        operands, y, masked = inputs + targets, mask[first:], len(mask) > 0
        suspect, rounded_padding = False, as_type_of(padding, losses)
        if weights is not None:
            factors = weights[first % period :]
        # Two loops, so that the forward one computes no derivative.
        if len(gradients[0]):
            for k in range(len(losses)):
                values = elements(operands, first + k, losses)
                if found is not None:
                    suspect |= is_suspect(values[0], values[-1]) & (values[-1] != rounded_padding)
                result, scale = formula(*(values + settings)), scales[k]
                loss, skipped = result[0], masked and is_padding(y[k], padding)
                if weights is not None:
                    factor = as_type_of(factors[k], losses)
                    loss, scale, skipped = loss * factor, scale * factor, skipped | (factor == ZERO)
                losses[k] = ZERO if skipped else loss
                store_scaled(gradients, first + k, result[1:], scale, skipped)
                interleave()
        else:
            for k in range(len(losses)):
                values = elements(operands, first + k, losses)
                if found is not None:
                    suspect |= is_suspect(values[0], values[-1]) & (values[-1] != rounded_padding)
                loss, skipped = formula(*(values + settings))[0], masked and is_padding(y[k], padding)
                if weights is not None:
                    factor = as_type_of(factors[k], losses)
                    loss, skipped = loss * factor, skipped | (factor == ZERO)
                losses[k] = ZERO if skipped else loss
                interleave()
        if found is not None:  # noqa: SIM102
            if suspect:
                found[0] = True

    return summing(staged(block))


class PointwiseCriterion(FormulaCriterion):
    """A compiled loss from a static method `formula(x, y)` that returns one element's loss and its derivative in x.

    Further parameters of the formula are read from the attributes of the same names. Input and target share a shape.
    The loss is the mean over all elements, or their sum if `size_average` is false.
    """

    elementwise = True
    #: For a criterion that is not `elementwise`, and so averages and masks by sample: whether a vector is one sample.
    _vector_is_sample: ClassVar[bool] = False
    #: Beside a formula, a static method of (x, y) may tell values that give a number but are almost surely a mistake.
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

    def _rule(self) -> Reduction:
        return Reduction(self.size_average)

    def _formula_name(self, targets: int) -> str:
        return "formula"

    def _if_plain(self, input: Any, target: Any, differentiates: bool) -> plain.Result:
        x = self._plain_input(input)
        if x is None or not (self.elementwise or x.ndim > 1) or self._element_weights() is not None:
            return None
        if 1 in self._target_counts and plain.is_target(target, x.shape):
            flat: tuple[np.ndarray, ...] = (target.ravel(),)
        elif self._target_counts == (0,) and target is None:
            flat = ()
        else:
            return None
        operands, no_mask = (len(self._input_names) or 1) + len(flat), (flat[0] if flat else x.ravel())[:0]
        kernel, settings = self._compiled(_loop, operands, self._formula_name(len(flat)))
        found = self._suspect_flag()
        data = flat, tuple(map(x.dtype.type, settings)), no_mask, math.nan, None, 1, found
        table = plain.with_divisor(x.size if self.elementwise else len(x))
        try:
            result = plain.summed(kernel, self._rule(), table, WHOLE, input, x.size, differentiates, data, (1, flat))
        except CompileError:
            return None
        if found is not None and found[0]:
            self._warn_once(f"{self._name}: {self._warning}")
        return result

    def _bind(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        owner, (whole, given) = self._name, self._operands(input, target, frame)
        uses_target = self._target_counts != (0,)
        x, y, steps = whole, given if uses_target or frame.padding is not None else None, None
        inputs, targets = leaves(x), leaves(y)
        if not _ARRAYS.issuperset(map(type, inputs + targets)):
            if not self.elementwise:
                raise checks.BadShapes(owner, shapes_of(whole), shapes_of(given), "arrays", for_sequences(x, y))
            steps = TimeSteps(owner, x, y)
            x, y, frame = steps.folded_input, steps.folded_target, frame.repeated(owner, steps.lengths)
            inputs, targets = leaves(x), leaves(y)
        first, targets = inputs[0], targets if uses_target else []
        for other in inputs[1:] + targets:
            if not _alike(first, other):
                raise checks.BadShapes(owner, shapes_of(whole), shapes_of(given), "equal shapes", for_steps(x, y))
        samples = 1 if first.ndim <= (self._vector_is_sample and not frame.batched) else len(first)
        frame, width = frame.sized(owner, samples), first.size // (samples or 1)
        if type(first) is DeviceArray:
            return cuda_binding(owner).PointwiseWork(self, first, targets[0], frame, samples, width)
        mask, padding = first.ravel()[:0], math.nan
        if frame.padding is not None:
            padding = frame.padding_for(marks := leaves(y)[0])[1]
            if self.elementwise and _alike(first, marks):
                mask = marks.ravel()
            else:
                frame = frame.masking_samples(marks, samples)
        kernel, settings = self._compiled(_loop, len(inputs + targets), self._formula_name(len(targets)))
        # Without a mask, an empty array of the target's type picks the same compiled variant as with one.
        mask = targets[0].ravel()[:0] if targets and not len(mask) else mask
        flat, found = tuple(map(np.ndarray.ravel, targets)), self._suspect_flag()
        data = flat, tuple(map(first.dtype.type, settings)), mask, padding, *self._cycle(first, frame), found
        work = _PointwiseWork(self._rule(), whole, frame, samples, width, kernel, data, Rows(1, flat))
        work.owner, work.steps = owner, steps
        work.explain_nan = functools.partial(self._explain_nan, inputs, targets, frame, samples)
        if found is not None:
            work.warn = functools.partial(self._warn_if_found, found, first, targets[0], frame, samples)
        if len(mask):
            work.count(_count_unpadded, (mask, padding))
        else:
            work.count_all(width if self.elementwise else 1)
        return work

    def _suspect_flag(self) -> np.ndarray | None:
        """Where the kernel notes a suspect value, if the formula has any."""
        return np.zeros(1, np.bool_) if "_is_suspect" in vars(defining_class(type(self), "formula")) else None

    def _warn_if_found(self, found: np.ndarray, x: np.ndarray, y: np.ndarray, frame: BatchInfo, samples: int) -> None:
        """The kernel's check does not know which samples have the weight 0."""
        if found[0] and self._warn_once.is_due:
            suspects = type(self)._is_suspect(x.reshape(samples, -1), y.reshape(samples, -1))
            if self._counted(suspects, [y], frame).any():
                self._warn_once(f"{self._name}: {self._warning}")

    def _counted(self, marks: np.ndarray, targets: list[np.ndarray], frame: BatchInfo) -> np.ndarray:
        if (weights := self._element_weights()) is not None:
            marks = marks & np.resize(weights > 0, marks.shape)
        return super()._counted(marks, targets, frame)

    def _cycle(self, x: np.ndarray, frame: BatchInfo) -> tuple[np.ndarray | None, int]:
        """The element weights, continued so that no block has to wrap around, and their period."""
        if (weights := self._element_weights()) is None:
            return None, 1
        fitting = [x.shape[start:] for start in range(frame.batched, x.ndim + 1)]
        if x.size and not any(checks.same_squeezed_shape(weights.shape, shape) for shape in fitting[:-1] or fitting):
            raise ValueError(
                f"{self._name}: weights has shape {weights.shape}, expected that of the last axes of a "
                f"{'sample' if frame.batched else 'batch'}, which has {fitting[0]}"
            )
        flat = weights.ravel()
        return flat if flat.size == x.size else np.resize(flat, flat.size + BLOCK), flat.size


class _PointwiseWork(ScanWork):
    """Words the errors and the warning that show only when the kernel runs."""

    owner: str
    steps: TimeSteps | None
    warn: Callable[[], None] | None = None

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None, add: bool = False) -> None:
        try:
            super().run(coefficients, gradient, add)
        except checks.BadElement as error:
            raise (self.steps.reindex_error(error) if self.steps else error) from None
        except CompileError as error:
            raise TypeError(
                f"{self.owner}: numba cannot compile formula; it must use plain arithmetic and the math module, "
                "and return the pair (loss, derivative)"
            ) from error
        if self.warn:
            self.warn()


def _alike(first: np.ndarray, second: np.ndarray) -> bool:
    return checks.same_squeezed_shape(first.shape, second.shape) or first.size == second.size == 0
