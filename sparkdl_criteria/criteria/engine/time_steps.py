"""Folding [batch, time, ...] into [cells, ...], so that an inner criterion sees each time step as a sample."""

from typing import Any

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, offsets_of
from sparkdl_criteria.core.tables import converted, leaves, shapes_of
from sparkdl_criteria.criteria.engine.advice import for_steps
from sparkdl_criteria.criteria.engine.batch import BatchInfo


class TimeSteps:
    """An input and a target (arrays, `Sequences`, or lists of them) whose sequences are checked to be equally long."""

    def __init__(self, owner: str, input: Any, target: Any, time_axis: int = 1) -> None:
        self._owner, self._axis = owner, time_axis
        #: The input in its own form, in floats.
        self.input = converted(owner, "input", input, checks.floats)
        self._target = converted(owner, "target", target, checks.targets)
        first = leaves(self.input)[0]
        if not isinstance(first, Sequences) and first.ndim <= max(time_axis, 1):
            raise self.bad_shapes(f"a batch axis, and time on axis {time_axis + 1} (counted from 1)")
        self.is_rectangular = not isinstance(first, Sequences)
        self._first = first = self._time_second(first)
        self.lengths = first.lengths if isinstance(first, Sequences) else np.full(len(first), first.shape[1])
        self.longest = int(self.lengths.max(initial=0))
        self.folded_input, self.folded_target = self.fold(self.input), self.fold(self._target)

    @property
    def _sequences(self) -> Sequences:
        first = self._first
        return first if isinstance(first, Sequences) else as_sequences(np.empty((*first.shape[:2], 0)))

    def frame(self, outer: BatchInfo) -> tuple[BatchInfo, np.ndarray]:
        """The frame of the cells, with a column for each step of each of the caller's groups, and where those start."""
        frame = outer.repeated(self._owner, self.lengths)
        if frame.n_columns == 1 and self.is_rectangular:  # The steps of the first sequence are read in a cycle.
            steps = np.arange(self.longest if not len(frame.weights) or frame.weights.any() else min(self.longest, 1))
            return BatchInfo(True, frame.weights, steps, len(steps)), np.array([0, len(steps)])
        steps = self._sequences._steps()
        if len(frame.weights):  # A sequence of weight 0 must add no time step.
            steps[frame.weights == 0] = 0
        if frame.n_columns == 1:
            longest, columns = np.array([steps.max(initial=-1) + 1]), steps
        else:
            np.maximum.at(longest := np.zeros(frame.n_columns, np.int64), frame.columns, steps + 1)
            columns = offsets_of(longest)[frame.columns] + steps
        return frame._replace(columns=columns, n_columns=int(longest.sum())), offsets_of(longest)

    def fold(self, tree: Any) -> Any:
        """Merge batch and time. This is a view if time is the second axis."""
        if tree is None:
            return None
        if isinstance(tree, list | tuple):
            return [self.fold(member) for member in tree]
        batch = self._time_second(tree)
        if self._axis != 1:
            batch = np.ascontiguousarray(batch)
        if not isinstance(batch, Sequences) and self.is_rectangular:
            lead = (len(self.lengths), self.longest)
            if batch.shape[:2] == lead or (batch.ndim > 1 and len(batch) == 0 == lead[0]):
                return batch.reshape(lead[0] * lead[1], *batch.shape[2:])
            # Axes of length one may be missing or extra.
            wanted, given = [n for n in lead if n != 1], [n for n in batch.shape if n != 1]
            if given[: len(wanted)] == wanted and self._axis == 1 and (batch.ndim < 2 or not given[len(wanted) :]):
                return batch.reshape(lead[0] * lead[1], *given[len(wanted) :])
        elif (isinstance(batch, Sequences) or batch.ndim > 1) and len(batch) == len(self.lengths):
            sequences = as_sequences(batch)
            uneven = np.flatnonzero(sequences.lengths != self.lengths)
            if not len(uneven):
                return sequences.values
            # An array in the shape of one step is no sequence of the wrong length.
            if isinstance(batch, Sequences) or batch.shape[1:] != self._sequences.values.shape[1:]:
                row = int(uneven[0])
                expected = f"{self.lengths[row]} like the input"
                raise checks.BadElement(self._owner, "the length of target", (row,), sequences.lengths[row], expected)
        pooling = for_steps(self.input, batch, not self.is_rectangular) if self._axis == 1 else ""
        raise self.bad_shapes("the same batch and time axes", pooling and f"{pooling}, and use no criterion over time")

    def unfold_into(self, gradient: Any, folded: Any) -> None:
        """Finish writing a gradient whose `fold` was a copy."""
        if self._axis != 1:
            for array, cells in zip(leaves(gradient), leaves(folded), strict=True):
                moved = np.moveaxis(array, self._axis, 1)
                moved[...] = cells.reshape(moved.shape)

    def bad_shapes(self, expected: str, advice: str = "") -> checks.BadShapes:
        """A complaint that shows the shapes as the caller gave them."""
        if isinstance(self.input, list):
            advice = advice or "a list of arrays is read as a table, so join sequences with Sequences.from_list"
        return checks.BadShapes(self._owner, shapes_of(self.input), shapes_of(self._target), expected, advice)

    def reindex_error(self, error: checks.BadElement) -> checks.BadElement:
        """Turn a position among the cells into one in the caller's array."""
        row, step, *rest = self._sequences._reindex_error(error).position
        position = [row, *rest]
        position.insert(self._axis, step)
        return error.at(*position)

    def _time_second(self, batch: Batch) -> Batch:
        if self._axis == 1:
            return batch
        if isinstance(batch, Sequences):
            raise ValueError(f"{self._owner}: dimension is {self._axis + 1}, but Sequences need the default of 2")
        if batch.ndim <= max(self._axis, 1):
            raise self.bad_shapes(f"a batch axis, and time on axis {self._axis + 1} (counted from 1), in both")
        return np.moveaxis(batch, self._axis, 1)
