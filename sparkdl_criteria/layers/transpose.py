"""Exchanging axes."""

import functools
import math
from collections.abc import Iterable, Sequence, Sized
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.simd.copying import copy_row
from sparkdl_criteria.backend.simd.streaming import finish_streams
from sparkdl_criteria.backend.simd.transpose import transpose_tile
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, like, values_of
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.batches import as_bits, movable_values
from sparkdl_criteria.layers.shapes import TIME_AXIS, axis_of, checked_axis, checked_axis_number, rank_of

#: A matrix is transposed in squares of this side, which stay in the cache.
_SIDE = 64


class _Matrices(NamedTuple):
    """A permutation as matrices to transpose. An entry is `run` adjacent numbers that stay together."""

    run: int
    #: The matrix in the input, the distance between its rows, and that between the rows of the result.
    rows: int
    columns: int
    input_pitch: int
    output_pitch: int
    #: For each other axis its length, and its strides in the input and in the result.
    others: np.ndarray


@functools.lru_cache(maxsize=64)
def _matrices(shape: tuple[int, ...], order: tuple[int, ...]) -> _Matrices | None:
    """None if the permutation moves no number."""
    axes: list[list[int]] = []  # In the order of the result, with neighbours merged that the input has too.
    for k, axis in enumerate(order):
        strides = [math.prod(shape[axis + 1 :]), math.prod(shape[later] for later in order[k + 1 :])]
        if axes and axes[-1][1] == shape[axis] * strides[0]:
            axes[-1] = [axes[-1][0] * shape[axis], *strides]
        elif shape[axis] > 1:
            axes.append([shape[axis], *strides])
    if len(axes) < 2:
        return None
    run = axes.pop()[0] if axes[-1][1] == 1 else 1
    rows, input_pitch, _ = axes.pop()
    columns, _, output_pitch = axes.pop([stride for _, stride, _ in axes].index(run))
    return _Matrices(run, rows, columns, input_pitch, output_pitch, np.array(axes[::-1], np.int64).reshape(-1, 3))


@parallel_kernel
def _transpose(_: int, start: int, stop: int, matrices: _Matrices, x: np.ndarray, y: np.ndarray) -> None:
    run, rows, columns, input_pitch, output_pitch, others = matrices
    down, across = (rows + _SIDE - 1) // _SIDE, (columns + _SIDE - 1) // _SIDE
    for square in range(start, stop):
        row, column, rest = square % down * _SIDE, square // down % across * _SIDE, square // (down * across)
        at, to = row * input_pitch + column * run, column * output_pitch + row * run
        for axis in range(len(others)):
            index, rest = rest % others[axis, 0], rest // others[axis, 0]
            at, to = at + index * others[axis, 1], to + index * others[axis, 2]
        height, width = min(rows - row, _SIDE), min(columns - column, _SIDE)
        if run == 1:
            transpose_tile(x[at:], input_pitch, height, width, y[to:], output_pitch)
            continue
        for c in range(width):
            for r in range(height):
                copy_row(x, at + r * input_pitch + c * run, run, y, to + c * output_pitch + r * run)
    finish_streams()


def permuted(x: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
    """`x.transpose(order)` as a contiguous array, for numbers of 4 or 8 bytes. It may be a view."""
    shape = [x.shape[axis] for axis in order]
    if not x.size or (matrices := _matrices(x.shape, order)) is None:
        return x.reshape(shape)
    y, (run, rows, columns, *_) = np.empty(shape, x.dtype), matrices
    squares = x.size // (run * rows * columns) * -(-rows // _SIDE) * -(-columns // _SIDE)
    chunks = parallel.chunk_count(squares, x.size // squares)
    parallel.parallel_for(_transpose, squares, chunks, matrices, as_bits(x), as_bits(y))
    return y


class Transpose(Layer):
    """Exchanges pairs of axes, one pair after another. In `Sequences`, batch and time must stay where they are.

    Parameters
    ----------
    permutations : list of (int, int)
        The pairs of axes, counted from 1, or from the end if negative.

    Examples
    --------
    >>> sdc.Transpose([(2, 3), (3, 4)]).forward(np.ones((8, 3, 5, 7))).shape
    (8, 5, 7, 3)
    """

    def __init__(self, permutations: Iterable[Sequence[int]]) -> None:
        pairs = list(permutations) if isinstance(permutations, Iterable) else []
        if not (pairs and all(isinstance(pair, Sized) and len(pair) == 2 for pair in pairs)):
            raise TypeError(
                f"{self._name}: permutations is {permutations!r:.60}, expected a list of pairs, such as [(2, 3)]"
            )
        self.permutations = [
            [checked_axis_number(self._name, f"permutations[{k}][{j}]", axis) for j, axis in enumerate(pair)]
            for k, pair in enumerate(pairs)
        ]
        self._keeps_steps = all(axis_of(axis, -1, 3) > TIME_AXIS for pair in self.permutations for axis in pair)

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return spec

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, list[int]]:
        order = list(range(rank_of(x)))
        for pair in self.permutations:
            first, second = (checked_axis(self._name, x, context, dimension) for dimension in pair)
            order[first], order[second] = order[second], order[first]
        if isinstance(x, Sequences):
            if order[TIME_AXIS] != TIME_AXIS:
                raise checks.BadShape(self._name, describe_shape(x), "sequences of one length, since time is moved")
            order = [axis - 1 for axis in order[1:]]
        return like(x, permuted(movable_values(x), tuple(order))), order

    def _backward(self, x: Batch, saved: list[int], grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        if not needs_input_grad:
            return None
        return like(x, permuted(values_of(grad_output), tuple(map(saved.index, range(len(saved))))))
