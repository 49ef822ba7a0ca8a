"""Folding [batch, time, ...] into [batch * time, ...], so that an inner criterion sees each time step as a sample."""

import functools
from typing import Any

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, offsets_of
from sparkdl_criteria.core.tables import Activity, ActivityLike, converted, leaves, shapes_of
from sparkdl_criteria.criteria.engine.advice import for_steps
from sparkdl_criteria.criteria.engine.batch import BatchInfo


class TimeSteps:
    """An input and a target (arrays, `Sequences`, or lists of them) whose sequences are checked to be equally long."""

    def __init__(self, owner: str, input: ActivityLike, target: "ActivityLike | None", time_axis: int = 1) -> None:
        self._owner, self._axis = owner, time_axis
        #: The input in the caller's form, in floats.
        self.input = converted(owner, "input", input, checks.floats)
        self._target = converted(owner, "target", target, checks.targets)
        first = leaves(self.input)[0]
        self.is_rectangular = not isinstance(first, Sequences)
        if self.is_rectangular and first.ndim <= max(time_axis, 1):
            raise self.bad_shapes(f"a batch axis, and time on axis {time_axis + 1} (counted from 1)")
        self._first: Any = self._time_second(first)
        self.n_sequences = len(self._first)
        self.folded_input, self.folded_target = self.fold(self.input), self.fold(self._target)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The number of steps of each sequence."""
        return self._sequences.lengths

    @property
    def _sequences(self) -> Sequences:
        return as_sequences(np.empty((*self._first.shape[:2], 0))) if self.is_rectangular else self._first

    def step_info(self, outer: BatchInfo, padding: float | None) -> tuple[BatchInfo, np.ndarray | None]:
        """The info of the folded batch, which has a segment for each time step of each of the caller's groups.

        With it comes where each group's segments start, or None if the whole batch is one group.
        """
        info = outer.for_samples(self._owner, self.n_sequences)
        weighted, cyclic = len(info.weights) > 0, info.n_segments == 1 and self.is_rectangular
        if weighted or not cyclic:
            info = info.for_steps(self._owner, self.lengths)
        if cyclic:  # Every sequence repeats the segments of the first.
            count = self._first.shape[1] if self.n_sequences else 0
            count = min(count, 1) if weighted and not info.weights.any() else count
            return BatchInfo(True, info.weights, np.arange(count), count, padding, info.collective), None
        steps = self._sequences._steps()
        if weighted:  # A sequence of weight 0 must add no time step.
            steps[info.weights == 0] = 0
        if info.n_segments == 1:
            return info._replace(segments=steps, n_segments=int(steps.max(initial=-1)) + 1, padding=padding), None
        np.maximum.at(longest := np.zeros(info.n_segments, np.int64), info.segments, steps + 1)
        offsets = offsets_of(longest)
        segments = offsets[info.segments] + steps
        return info._replace(segments=segments, n_segments=int(offsets[-1]), padding=padding), offsets

    def fold(self, activity: "Activity | None") -> Any:
        """Merge batch and time. The result is a view if time is the second axis."""
        if activity is None:
            return None
        if isinstance(activity, (list, tuple)):
            return [self.fold(member) for member in activity]
        batch: Any = activity
        if self._axis != 1:
            batch = np.ascontiguousarray(self._time_second(batch))
        if self.is_rectangular and not isinstance(batch, Sequences):
            lead, shape = self._first.shape[:2], batch.shape
            if shape[:2] == lead:
                return batch.reshape(lead[0] * lead[1], *shape[2:])
            # Axes of length one may be missing or extra.
            wanted, given = [n for n in lead if n != 1], [n for n in shape if n != 1]
            if given[: len(wanted)] == wanted and self._axis == 1 and (len(shape) < 2 or not given[len(wanted) :]):
                return batch.reshape(lead[0] * lead[1], *given[len(wanted) :])
            if len(shape) > 1 and shape[0] == lead[0] == 0:  # Without sequences, the lengths cannot disagree.
                return batch.reshape(0, *shape[2:])
        elif (isinstance(batch, Sequences) or batch.ndim > 1) and len(batch) == self.n_sequences:
            sequences = as_sequences(batch)
            uneven = np.flatnonzero(sequences.lengths != self.lengths)
            if not len(uneven):
                return sequences.values
            # An array in the shape of one step is not a sequence of the wrong length.
            if isinstance(batch, Sequences) or batch.shape[1:] != self._sequences.values.shape[1:]:
                row = int(uneven[0])
                expected = f"{self.lengths[row]} like the input"
                raise checks.BadElement(self._owner, "the length of target", (row,), sequences.lengths[row], expected)
        pooling = for_steps(self.input, batch, not self.is_rectangular) if self._axis == 1 else ""
        raise self.bad_shapes("the same batch and time axes", pooling and f"{pooling}, and use no criterion over time")

    def unfold_into(self, grad_input: "Activity | None", folded: "Activity | None") -> None:
        """Finish writing a gradient whose `fold` was a copy."""
        if self._axis != 1:
            for array, steps in zip(leaves(grad_input), leaves(folded), strict=True):
                moved = np.moveaxis(array, self._axis, 1)
                moved[...] = steps.reshape(moved.shape)

    def bad_shapes(self, expected: str, advice: str = "") -> checks.BadShapes:
        """An error that shows the shapes as the caller gave them."""
        if isinstance(self.input, list):
            advice = advice or "a list of arrays is read as a table, so join sequences with Sequences.from_list"
        return checks.BadShapes(self._owner, shapes_of(self.input), shapes_of(self._target), expected, advice)

    def reindex_error(self, error: checks.BadElement) -> checks.BadElement:
        """Turn an error's position in the folded array into one in the caller's array."""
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
