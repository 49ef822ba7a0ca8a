"""Layers that take a part of one axis. Over time they take it from each sequence. Ids pass through as integers."""

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.simd.copying import copy_row, fill_row
from sparkdl_criteria.backend.simd.streaming import finish_streams
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, like, offsets_of, values_of
from sparkdl_criteria.layers.along_axis import AlongAxis, resized_shape
from sparkdl_criteria.layers.base import ArraySpec
from sparkdl_criteria.layers.batches import as_bits, movable_values
from sparkdl_criteria.layers.segments import Segments, steps_of
from sparkdl_criteria.layers.shapes import (
    MAX_POSITION,
    TIME_AXIS,
    checked_axis_number,
    checked_position,
    rank_without_axis,
)

#: Flat numbers, their segments, and the first step of the part in each: from 0, or from the end if negative.
_Side = tuple[np.ndarray, Segments, int]
#: The segments of the input and of the output.
_Saved = tuple[Segments, Segments]


@parallel_kernel
def _copy_parts(_: int, start: int, stop: int, source: _Side, target: _Side) -> None:
    """Copy as many steps as both segments have from their first on. The rest of the target becomes 0."""
    (x, sources, source_first), (y, targets, target_first) = source, target
    step_size = targets.inner
    for k in range(start, stop):
        (at, available), (to, length) = steps_of(sources, k), steps_of(targets, k)
        skipped = min(source_first, available) if source_first >= 0 else max(available + source_first, 0)
        before = min(target_first, length) if target_first >= 0 else max(length + target_first, 0)
        count = min(available - skipped, length - before)
        fill_row(ZERO, before * step_size, y, to * step_size)
        copy_row(x, (at + skipped) * step_size, count * step_size, y, (to + before) * step_size)
        fill_row(ZERO, (length - before - count) * step_size, y, (to + before + count) * step_size)
    finish_streams()


def _copied(source: _Side, shape: tuple[int, ...], targets: Segments, target_first: int) -> np.ndarray:
    (x, sources, source_first), outer = source, targets.outer
    y = np.empty(shape, x.dtype)
    if y.size:
        sides = (as_bits(x), sources, source_first), (as_bits(y), targets, target_first)
        parallel.parallel_for(_copy_parts, outer, parallel.chunk_count(outer, y.size // outer), *sides)
    return y


class _Slice(AlongAxis):
    #: The first step of the part, from 0, or from the end if negative.
    _first: int
    #: How long the axis must be, unless it is time and empty.
    _least: int

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(rank_without_axis(self._name, spec) if self._reduces else spec.rank, spec.dtype)

    def _checked_segments(self, x: Batch, axis: int) -> Segments:
        segments = Segments.along(x, axis)
        if isinstance(x, Sequences) and axis == TIME_AXIS:
            if self._least > 1 and (is_short := ((lengths := x.lengths) > 0) & (lengths < self._least)).any():
                expected = f"at least {self._least} steps for {self!r}, or none; filter such rows out"
                raise checks.bad_element(self._name, "the length of input", lengths, int(is_short.argmax()), expected)
        elif segments.length < self._least and (segments.length or axis != TIME_AXIS):
            expected = f"a length of at least {self._least} in dimension {axis + 1} for {self!r}"
            raise checks.BadShape(self._name, describe_shape(x), expected)
        return segments

    def _backward(self, x: Batch, saved: _Saved, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        if not needs_input_grad:
            return None
        return like(x, _copied((values_of(grad_output), saved[1], 0), values_of(x).shape, saved[0], self._first))


class Select(_Slice):
    """One position of an axis, which is removed. `Select(2, -1)` takes the last step of each sequence.

    Over time, a sequence without steps gives 0, and any other that lacks the step is an error. Padded ids are treated
    as by `Mean`.

    Parameters
    ----------
    dim : int
        The axis, counted from 1, or from the end if negative. `Sequences` have batch and time as two axes.
    index : int
        The position, counted in the same way.

    Examples
    --------
    >>> sdc.Select(2, -1).forward(sdc.Sequences([[1.0], [3.0], [5.0]], [2, 0, 1])).tolist()
    [[3.0], [0.0], [5.0]]
    """

    def __init__(self, dim: int, index: int) -> None:
        self.dim = checked_axis_number(self._name, "dim", dim)
        self.index = checked_position(self._name, "index", index)
        self._first, self._least = self.index - (self.index > 0), abs(self.index)
        super().__init__(self.dim, -1)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, _Saved]:
        axis = self._checked_axis(x, context)
        segments = self._checked_segments(x, axis)
        parts = Segments(segments.outer, segments.inner, 1)
        y = _copied((movable_values(x), segments, self._first), resized_shape(x, axis), parts, 0)
        return y if axis == TIME_AXIS else like(x, y), (segments, parts)


class Narrow(_Slice):
    """Consecutive positions of an axis. `Narrow(2, 1, -2)` drops the last step of each sequence.

    Over time, a sequence without steps stays empty, and any other that is too short is an error.

    Parameters
    ----------
    dimension : int
        The axis, counted from 1, or from the end if negative. `Sequences` have batch and time as two axes.
    offset : int
        The first position, counted in the same way.
    length : int
        The number of positions. If negative, it is the last position instead, counted from the end.

    Examples
    --------
    >>> sdc.Narrow(2, 2, 2).forward([[1, 2, 3, 4]]).tolist()
    [[2, 3]]
    >>> [steps.tolist() for steps in sdc.Narrow(2, 2, -1).forward(sdc.Sequences([1, 2, 3, 4], [3, 1]))]
    [[2, 3], []]
    """

    _reduces = False

    def __init__(self, dimension: int, offset: int, length: int = 1) -> None:
        owner = self._name
        self.dimension = checked_axis_number(owner, "dimension", dimension)
        self.offset = checked_position(owner, "offset", offset)
        self.length = checks.whole_number(owner, "length", length, -MAX_POSITION, MAX_POSITION)
        if self.length == 0:
            raise ValueError(f"{owner}: length is 0, expected a number of positions, or -1 for all up to the last")
        if self.offset < 0 and not self.offset <= self.length <= -self.offset:
            raise ValueError(
                f"{owner}: length is {length}, expected one in {self.offset}..{-self.offset} after offset {offset}"
            )
        self._first = self.offset - (self.offset > 0)
        after = self.length if self.length > 0 else -self.length - 1
        self._least = -self.offset if self.offset < 0 else self._first + after
        super().__init__(self.dimension, -1)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, _Saved]:
        axis = self._checked_axis(x, context)
        segments, values = self._checked_segments(x, axis), movable_values(x)
        if isinstance(x, Sequences) and axis == TIME_AXIS:
            lengths = x.lengths
            parts = segments._replace(offsets=offsets_of(np.where(lengths, self._kept(lengths), 0)))
            y = _copied((values, segments, self._first), (parts.offsets[-1], *values.shape[1:]), parts, 0)
            return Sequences._trusted(y, parts.offsets), (segments, parts)
        parts = Segments(segments.outer, segments.inner, segments.length and int(self._kept(segments.length)))
        y = _copied((values, segments, self._first), resized_shape(x, axis, parts.length), parts, 0)
        return like(x, y), (segments, parts)

    def _kept(self, lengths: np.ndarray | int) -> np.ndarray | int:
        """How many positions are taken from axes that are long enough."""
        if self.length > 0:
            return self.length
        return self.length + 1 - self._first + (lengths if self._first >= 0 else 0)
