"""Totals, masks and sample weights for a criterion that has only `forward` and `backward`."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tables import clear, converted, copy_or_add, leaves, map_arrays, shapes_of
from sparkdl_criteria.criteria.engine.advice import for_sequences, for_steps
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.totals import COUNT, DIVISOR, SUM, Reduction, Totals

if TYPE_CHECKING:
    from sparkdl_criteria.criteria.engine.base import Criterion


class _Call(NamedTuple):
    """Samples that share a column and a weight, and so can go through the user's code together."""

    column: int
    weight: float
    index: Any
    size: int

    @property
    def rows(self) -> np.ndarray | None:
        return self.index if isinstance(self.index, np.ndarray) else None


class CustomWork(BoundLoss):
    """Calls the user's code once for each column and distinct sample weight."""

    def __init__(self, criterion: "Criterion", input: Any, target: Any, frame: BatchInfo) -> None:
        self._criterion, owner = criterion, criterion._name
        self.input = converted(owner, "input", input, checks.floats)
        self._target = converted(owner, "target", target, checks.numeric)
        if any(isinstance(leaf, Sequences) for leaf in leaves([self.input, self._target])):
            shapes = shapes_of(self.input), shapes_of(self._target)
            raise checks.BadShapes(owner, *shapes, "rows that do not differ in length", for_sequences(input, target))
        first = leaves(self.input)[0]
        samples = len(first) if first.ndim else 1
        if criterion.elementwise and samples:  # The user's arithmetic would broadcast [n, 1] against [n].
            if not all(
                checks.same_squeezed_shape(first.shape, own.shape) for own in leaves([self.input, self._target])
            ):
                shapes = shapes_of(self.input), shapes_of(self._target)
                raise checks.BadShapes(owner, *shapes, "equal shapes", for_steps(self.input, self._target))
            self._target = map_arrays(lambda array: array.reshape(first.shape), self._target)
        frame = frame.sized(owner, samples)
        if len(frame.weights):
            criterion._require_additive("sample_weights")
        self._calls = self._plan(frame, samples)
        self._table = np.zeros((3, frame.n_columns))
        self._divisors = []
        for call in self._calls:
            with checks.reindexing_errors(call.rows):
                divisor = criterion._divisor(
                    _select(self.input, call.index), _select(self._target, call.index), call.size
                )
            self._divisors.append(call.weight * divisor)
            self._table[[DIVISOR, COUNT], call.column] += call.weight * divisor, call.weight * call.size
        self.totals = Totals._of([Reduction(criterion.size_average)], [self._table])

    def _plan(self, frame: BatchInfo, samples: int) -> list[_Call]:
        arrays, elementwise = leaves([self.input, self._target]), self._criterion.elementwise
        if not samples:
            return []
        if frame.padding is None and not len(frame.weights) and frame.n_columns == 1:
            return [_Call(0, 1.0, ..., arrays[0].size if elementwise else samples)]
        if any(array.shape[:1] != (samples,) for array in arrays):
            shapes = shapes_of(self.input), shapes_of(self._target)
            raise checks.BadShapes(self._criterion._name, *shapes, "as many targets as samples")
        kept = ~frame.is_padding((leaves(self._target) or arrays)[0]).reshape(samples, -1)
        weights = frame.weights if len(frame.weights) else np.ones(samples)
        columns = frame.each_column(samples)
        rows = np.flatnonzero(kept.any(axis=1) & (weights > 0))
        rows = rows[np.lexsort((weights[rows], columns[rows]))]
        starts = np.flatnonzero((np.diff(columns[rows]) != 0) | (np.diff(weights[rows]) != 0)) + 1
        calls = []
        for group in np.split(rows, starts) if len(rows) else []:
            index: Any = group
            size = len(group)
            if elementwise and frame.padding is None:
                size *= arrays[0].size // samples
            elif elementwise:
                row, element = np.nonzero(kept[group])
                index, size = (group[row], element), len(row)
            calls.append(_Call(columns[group[0]], weights[group[0]], index, size))
        return calls

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None, add: bool = False) -> None:
        criterion = self._criterion
        if not add:
            clear(gradient)
        for call, divisor in zip(self._calls, self._divisors, strict=True):
            input, target = _select(self.input, call.index), _select(self._target, call.index)
            factor = divisor if criterion.size_average else call.weight
            with checks.reindexing_errors(call.rows):
                self._table[SUM, call.column] += factor * float(criterion.forward(input, target))
            if coefficients is None:
                continue
            result = criterion.backward(input, target)
            parts = leaves(result) if isinstance(input, list) else [result]
            shapes, expected = [np.shape(part) for part in parts], [array.shape for array in leaves(input)]
            if shapes != expected:
                raise ValueError(
                    f"{criterion._name}: backward returned shapes {shapes}, expected the input's {expected}"
                )
            scale = float(factor * coefficients[0][call.column])
            rooms = [_indexable(array, call.index) for array in leaves(gradient)]
            copy_or_add(rooms, [scale * np.asarray(part) for part in parts], add, call.index)


def _indexable(array: np.ndarray, index: Any) -> np.ndarray:
    return array.reshape(len(array), -1) if isinstance(index, tuple) else array


def _select(tree: Any, index: Any) -> Any:
    return map_arrays(lambda array: _indexable(array, index)[index], tree)
