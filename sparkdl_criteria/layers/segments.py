"""One axis of an array or of `Sequences` as segments, so that one kernel serves any axis, and time as well.

A segment is [steps, inner] in the flat values. An array of [outer, steps, inner] has segments of one length. Along
time, each sequence is a segment.
"""

import math
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.copying import copy_row, fill_row
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, scratch
from sparkdl_criteria.backend.simd.streaming import finish_streams
from sparkdl_criteria.backend.thread_pool import ParallelKernel, parallel_kernel
from sparkdl_criteria.core.sequences import Batch, Sequences
from sparkdl_criteria.layers.shapes import TIME_AXIS

#: Kernels work on so many columns of a segment at a time, with their sums on the stack.
BLOCK = 1024
_EVEN = np.empty(0, np.int64)


class Segments(NamedTuple):
    """Where the segments lie."""

    #: The number of segments, and of the numbers in one step.
    outer: int
    inner: int
    #: The steps of each segment, if `offsets` is empty.
    length: int
    #: The first step of each segment, and the end of the last.
    offsets: np.ndarray = _EVEN

    @classmethod
    def along(cls, x: Batch, axis: int) -> "Segments":
        """For an axis of `x`, counted from 0. In `Sequences` it must not be that of the batch."""
        if isinstance(x, Sequences):
            if axis == TIME_AXIS:
                return cls(len(x), math.prod(x.values.shape[1:]), 0, x._offsets)
            x, axis = x.values, axis - 1
        return cls(math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :]), x.shape[axis])

    def run(self, kernel: ParallelKernel, size: int, *args: object) -> None:
        """Run `kernel(chunk, start, stop, self, *args)` on the numbers of all blocks. Together they hold `size`."""
        if blocks := self.outer * -(-self.inner // BLOCK):
            parallel.parallel_for(kernel, blocks, parallel.chunk_count(blocks, size // blocks), self, *args)


@helper
def steps_of(segments: Segments, k: int) -> tuple[int, int]:
    """The first step of segment k, and the number of its steps."""
    if len(segments.offsets):
        return segments.offsets[k], segments.offsets[k + 1] - segments.offsets[k]
    return k * segments.length, segments.length


@helper
def block_of(segments: Segments, block: int) -> tuple[int, int, int, int]:
    """Where a block starts, its steps, its columns, and where those start in an array of [outer, inner]."""
    k, column, inner = block, 0, segments.inner
    if inner > BLOCK:
        per_segment = (inner + BLOCK - 1) // BLOCK
        k, column = block // per_segment, block % per_segment * BLOCK
    first, steps = steps_of(segments, k)
    return first * inner + column, steps, min(inner - column, BLOCK), k * inner + column


@parallel_kernel
def _sum(_: int, start: int, stop: int, segments: Segments, x: np.ndarray, average: bool, y: np.ndarray) -> None:
    sums = scratch(BLOCK, 0.0)
    for block in range(start, stop):
        at, steps, columns, to = block_of(segments, block)
        divisor = max(steps, 1) if average else 1
        if segments.inner == 1:
            row, total = x[at:], 0.0
            for t in range(steps):
                total = accumulate(total, row[t])
            y[to] = total / divisor
            continue
        fill_row(0.0, columns, sums, 0)
        for t in range(steps):
            row = x[at + t * segments.inner :]
            for c in range(columns):
                sums[c] += row[c]
        out = y[to:]
        for c in range(columns):
            out[c] = sums[c] / divisor


@parallel_kernel
def _repeat(_: int, start: int, stop: int, segments: Segments, x: np.ndarray, average: bool, y: np.ndarray) -> None:
    step = scratch(BLOCK, x)
    for block in range(start, stop):
        to, steps, columns, at = block_of(segments, block)
        divisor, row = as_type_of(max(steps, 1) if average else 1, x), x[at:]
        if segments.inner == 1:
            fill_row(row[0] / divisor, steps, y, to)
            continue
        for c in range(columns):
            step[c] = row[c] / divisor
        for t in range(steps):
            copy_row(step, 0, columns, y, to + t * segments.inner)
    finish_streams()


def sum_steps(segments: Segments, x: np.ndarray, shape: tuple[int, ...], average: bool = False) -> np.ndarray:
    """The sum or the mean of each segment, in `shape`. It is formed in float64, and is 0 without steps."""
    y = np.empty(shape, x.dtype)
    segments.run(_sum, x.size, x.ravel(), average, y.ravel())
    return y


def repeat_step(segments: Segments, x: np.ndarray, shape: tuple[int, ...], average: bool = False) -> np.ndarray:
    """The transpose of `sum_steps`: segments in `shape`, each of whose steps is its row of `x`."""
    y = np.empty(shape, x.dtype)
    segments.run(_repeat, y.size, x.ravel(), average, y.ravel())
    return y
