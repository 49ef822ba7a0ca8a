"""Totals, masks and sample weights for a user's criterion, which has only `forward` and `backward`."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tables import Activity, Index, clear, converted, copy_or_add, leaves, map_arrays, shapes_of
from sparkdl_criteria.criteria.engine.advice import for_sequences, for_steps
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.totals import COUNT, DIVISOR, SUM, Reduction, Totals


class _UserCriterion(Protocol):
    """What is used here of a `Criterion`."""

    size_average: bool | None
    elementwise: bool

    @property
    def _name(self) -> str: ...
    def forward(self, input: Activity, target: Activity) -> float: ...
    def backward(self, input: Activity, target: Activity) -> Any: ...
    def _divisor(self, input: Activity, target: Activity, count: int) -> float: ...
    def _require_additive(self, owner: str) -> None: ...
    def _local_parameters(self) -> list[Parameter]: ...


class _Call(NamedTuple):
    """Samples that share a segment and a weight, and so can go through the user's code together."""

    segment: int
    weight: float
    selection: Index
    size: int

    @property
    def rows(self) -> np.ndarray | None:
        return self.selection if isinstance(self.selection, np.ndarray) else None


class NumPyLoss(BoundLoss):
    """Calls the user's code once for each segment and distinct sample weight, and never with an empty batch."""

    def __init__(self, criterion: _UserCriterion, input: object, target: object, info: BatchInfo) -> None:
        self._criterion, owner = criterion, criterion._name
        if criterion._local_parameters():
            parent = next(cls.__name__ for cls in type(criterion).__mro__ if getattr(cls, "_built_in", False))
            raise TypeError(
                f"{owner}: a subclass that redefines forward or backward cannot scale its weights' gradient for "
                f"other batches or steps; add your own term beside a {parent} in a MultiCriterion"
            )
        self.input = converted(owner, "input", input, checks.floats)
        self._target = converted(owner, "target", target, checks.numeric)
        arrays = leaves([self.input, self._target])
        if any(isinstance(array, Sequences) for array in arrays):
            raise self._bad_shapes("rows that do not differ in length", for_sequences(input, target))
        first = arrays[0]
        samples = len(first) if first.ndim else 1
        if criterion.elementwise and samples:  # The user's arithmetic would broadcast [n, 1] against [n].
            if not all(checks.same_squeezed_shape(first.shape, array.shape) for array in arrays):
                raise self._bad_shapes("equal shapes", for_steps(self.input, self._target))
            self._target = map_arrays(lambda array: array.reshape(first.shape), self._target)
        info = info.for_samples(owner, samples)
        if len(info.weights):
            criterion._require_additive("sample_weights")
        self._calls, self._sums, self._divisors = self._plan_calls(info, samples), np.zeros((3, info.n_segments)), []
        for call in self._calls:
            with checks.reindexing_errors(call.rows):
                x, y = self._operands(call)
                divisor = call.weight * criterion._divisor(x, y, call.size)
            self._divisors.append(divisor)
            self._sums[[DIVISOR, COUNT], call.segment] += divisor, call.weight * call.size
        self.totals = Totals._of([Reduction(criterion.size_average)], [self._sums])

    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        criterion = self._criterion
        if not accumulate:
            clear(grad_input)
        for call, divisor in zip(self._calls, self._divisors, strict=True):
            (input, target), factor = self._operands(call), divisor if criterion.size_average else call.weight
            with checks.reindexing_errors(call.rows):
                self._sums[SUM, call.segment] += factor * float(criterion.forward(input, target))
            if grad_scales is None:
                continue
            result = criterion.backward(input, target)
            grads = leaves(result) if isinstance(input, list) else [result]
            shapes, expected = [np.shape(grad) for grad in grads], [array.shape for array in leaves(input)]
            if shapes != expected:
                raise ValueError(
                    f"{criterion._name}: backward returned shapes {shapes}, expected the input's {expected}"
                )
            scale = float(factor * grad_scales[0][call.segment])
            outs = [_indexable(array, call.selection) for array in leaves(grad_input)]
            copy_or_add(outs, [scale * np.asarray(grad) for grad in grads], accumulate, call.selection)

    def _plan_calls(self, info: BatchInfo, samples: int) -> list[_Call]:
        arrays, elementwise = leaves([self.input, self._target]), self._criterion.elementwise
        if not samples:
            return []
        if info.padding is None and not len(info.weights) and info.n_segments == 1:
            return [_Call(0, 1.0, ..., arrays[0].size if elementwise else samples)]
        if any(array.shape[:1] != (samples,) for array in arrays):
            raise self._bad_shapes("as many targets as samples")
        kept = ~info.is_padding((leaves(self._target) or arrays)[0]).reshape(samples, -1)
        weights, segments = info.weights if len(info.weights) else np.ones(samples), info.segment_ids(samples)
        rows = np.flatnonzero(kept.any(axis=1) & (weights > 0))
        rows = rows[np.lexsort((weights[rows], segments[rows]))]
        starts = np.flatnonzero((np.diff(segments[rows]) != 0) | (np.diff(weights[rows]) != 0)) + 1
        calls = []
        for group in np.split(rows, starts) if len(rows) else []:
            selection: Index = group
            size = len(group)
            if elementwise and info.padding is None:
                size *= arrays[0].size // samples
            elif elementwise:
                row, element = np.nonzero(kept[group])
                selection, size = (group[row], element), len(row)
            calls.append(_Call(segments[group[0]], weights[group[0]], selection, size))
        return calls

    def _operands(self, call: _Call) -> list[Any]:
        """The input and the target of one call."""
        return map_arrays(lambda array: _indexable(array, call.selection)[call.selection], [self.input, self._target])

    def _bad_shapes(self, expected: str, advice: str = "") -> checks.BadShapes:
        return checks.BadShapes(self._criterion._name, shapes_of(self.input), shapes_of(self._target), expected, advice)


def _indexable(array: np.ndarray, selection: Index) -> np.ndarray:
    return array.reshape(len(array), -1) if isinstance(selection, tuple) else array
