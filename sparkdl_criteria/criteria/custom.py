"""Totals, masks and sample weights for a criterion that has only `forward` and `backward`."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sparkdl_criteria.criteria.totals import COUNT, DIVISOR, SUM, Rule, Totals
from sparkdl_criteria.criteria.work import Frame, Work, is_table, leaves, map_arrays
from sparkdl_criteria.runtime import checks
from sparkdl_criteria.runtime.sequences import Sequences

if TYPE_CHECKING:
    from sparkdl_criteria.criteria.base import Criterion


class _Call(NamedTuple):
    """Samples that share a column and a weight, and so can go through the user's code together."""

    column: int
    weight: float
    index: Any
    size: int


class CustomWork(Work):
    """Calls the user's code once for each column and distinct sample weight."""

    def __init__(self, criterion: "Criterion", input: Any, target: Any, frame: Frame) -> None:
        self._criterion, owner = criterion, criterion._name
        self.input = _arrays(owner, "input", input, checks.floats)
        self._target = _arrays(owner, "target", target, checks.numeric)
        if len(frame.weights):
            criterion._require_additive("sample_weights")
        self._calls = self._plan(frame)
        self._table = np.zeros((3, frame.n_columns))
        for call in self._calls:
            self._table[[DIVISOR, COUNT], call.column] += call.weight * call.size
        self.totals = Totals._of([Rule(criterion.size_average)], [self._table])

    def _plan(self, frame: Frame) -> list[_Call]:
        first, owner = leaves(self.input)[0], self._criterion._name
        samples = len(first) if first.ndim else 1
        frame.check_samples(owner, samples)
        elementwise = self._criterion.elementwise
        if frame.padding is None and not len(frame.weights) and frame.n_columns == 1:
            return [_Call(0, 1.0, ..., first.size if elementwise else samples)] if samples else []
        target = leaves(self._target)[0]
        if elementwise and not checks.same_apart_from_ones(first.shape, target.shape):
            raise checks.BadShapes(owner, first.shape, target.shape, "equal shapes")
        if any(array.shape[:1] != (samples,) for array in leaves([self.input, self._target])):
            raise checks.BadShapes(owner, first.shape, target.shape, "as many targets as samples")
        if not samples:
            return []
        kept = ~frame.is_padding(target).reshape(samples, -1)
        weights = frame.weights if len(frame.weights) else np.ones(samples)
        columns = np.resize(frame.columns, samples)
        rows = np.flatnonzero(kept.any(axis=1) & (weights > 0))
        rows = rows[np.lexsort((weights[rows], columns[rows]))]
        starts = np.flatnonzero((np.diff(columns[rows]) != 0) | (np.diff(weights[rows]) != 0)) + 1
        calls = []
        for group in np.split(rows, starts) if len(rows) else []:
            index: Any = group
            size = len(group)
            if elementwise:
                row, element = np.nonzero(kept[group])
                index, size = (group[row], element), len(row)
            calls.append(_Call(columns[group[0]], weights[group[0]], index, size))
        return calls

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None) -> None:
        criterion = self._criterion
        if coefficients is not None:
            for array in leaves(gradient):
                array[...] = 0
        for call in self._calls:
            input, target = _select(self.input, call.index), _select(self._target, call.index)
            factor = call.weight * (call.size if criterion.size_average else 1)
            try:
                self._table[SUM, call.column] += factor * float(criterion.forward(input, target))
            except checks.BadElement as error:
                raise (
                    error.at(call.index[error.position[0]], *error.position[1:]) if _by_rows(call, error) else error
                ) from None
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
            for array, part in zip(leaves(gradient), parts, strict=True):
                _indexable(array, call.index)[call.index] = scale * np.asarray(part)


def _by_rows(call: _Call, error: checks.BadElement) -> bool:
    return isinstance(call.index, np.ndarray) and bool(error.position)


def _arrays(owner: str, name: str, value: Any, convert: Any) -> Any:
    if is_table(value):
        return [_arrays(owner, name, member, convert) for member in value]
    if isinstance(value, Sequences):
        raise ValueError(f"{owner}: the rows of {name} differ in length; wrap it in TimeDistributedMaskCriterion")
    return convert(owner, name, value)


def _indexable(array: np.ndarray, index: Any) -> np.ndarray:
    return array.reshape(len(array), -1) if isinstance(index, tuple) else array


def _select(tree: Any, index: Any) -> Any:
    return map_arrays(lambda array: _indexable(array, index)[index], tree)
