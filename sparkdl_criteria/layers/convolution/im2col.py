"""Convolution of images and volumes as matrix products: windows are unfolded into columns, one block at a time.

Arrays have their channels first, and the weight is [groups, outputs of a group, weights of an output].
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper, kernel, named_after
from sparkdl_criteria.backend.simd.strided import add_strided, load_strided, store_strided
from sparkdl_criteria.backend.simd.vectors import width
from sparkdl_criteria.layers.arithmetic import allow_nonfinite, weight_grad

_Result = TypeVar("_Result")

# Windows are unfolded in blocks of about this many elements, but in enough columns for BLAS to reach its speed.
_BLOCK_SIZE, _MIN_BLOCK_COLUMNS = 1 << 17, 256
# Added to each row of a block, so that rows whose length is a power of two do not compete for one set of the cache.
_ROW_GAP = 16


class Geometry(NamedTuple):
    """A convolution on one input. Each tuple is (depth, height, width), and images have a depth of 1."""

    samples: int
    channels: int
    sizes: tuple[int, ...]
    outputs: tuple[int, ...]
    window: tuple[int, ...]
    strides: tuple[int, ...]
    #: The padding before each axis.
    pads: tuple[int, ...]

    @property
    def output_cells(self) -> int:
        """The number of outputs of one channel of one sample."""
        return math.prod(self.outputs)


def forward(geometry: Geometry, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """The output, as [samples, channels, cells]."""
    y = np.empty((geometry.samples, len(bias), geometry.output_cells), x.dtype)

    @allow_nonfinite()
    def convolve(first: int, last: int) -> None:
        for block in _blocks(geometry, first, last, weight):
            block.run(_unfold, x, geometry)
            out = block.part_of(y)
            np.add((weight @ block.columns).reshape(out.shape), bias[:, None, None], out=out)

    _map_over_samples(convolve, geometry, weight)
    return y


def backward(
    geometry: Geometry,
    x: np.ndarray,
    weight: np.ndarray,
    grad_output: np.ndarray,
    needs_input_grad: bool,
    needs_weight_grad: bool,
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The gradients of `x` and of `weight`, each None if not needed. `grad_output` is [samples, channels, cells]."""
    grad_input = np.zeros(x.shape, x.dtype) if needs_input_grad else None

    @allow_nonfinite()
    def accumulate(first: int, last: int) -> np.ndarray:
        grad_weight = np.zeros_like(weight)
        for block in _blocks(geometry, first, last, weight):
            grad = block.part_of(grad_output).reshape(*weight.shape[:2], -1)
            if needs_weight_grad:
                block.run(_unfold, x, geometry)
                grad_weight += weight_grad(grad, block.columns.swapaxes(1, 2))
            if grad_input is not None:
                np.matmul(weight.swapaxes(1, 2), grad, out=block.columns)
                block.run(_fold, grad_input, geometry)
        return grad_weight

    partial_sums = _map_over_samples(accumulate, geometry, weight)
    return grad_input, np.sum(partial_sums, axis=0) if needs_weight_grad else None


def _map_over_samples(task: Callable[[int, int], _Result], geometry: Geometry, weight: np.ndarray) -> list[_Result]:
    """The results of `task(first, last)` on the samples of each thread, in order."""
    results = {}

    def run_chunk(chunk: int, first: int, last: int) -> None:
        results[chunk] = task(first, last)

    with parallel.blas_chunks(geometry.samples, geometry.output_cells * weight.size // weight.shape[1]) as chunks:
        parallel.parallel_for(run_chunk, geometry.samples, chunks)
    return [results[chunk] for chunk in range(chunks)]


class _Block(NamedTuple):
    """Some whole samples, or some output cells of one, and a buffer for their windows."""

    samples: slice
    cells: slice
    #: The same output cells, counted through all samples.
    start: int
    stop: int
    #: [groups, weights of an output, at least as many columns]
    buffer: np.ndarray

    @property
    def columns(self) -> np.ndarray:
        """The part of the buffer that holds a window in each column."""
        return self.buffer[..., : self.stop - self.start]

    def part_of(self, y: np.ndarray) -> np.ndarray:
        """A view of this block in [samples, channels, cells], as [channels, samples, cells]."""
        return y[self.samples, :, self.cells].transpose(1, 0, 2)

    def run(self, move: Callable[..., None], x: np.ndarray, geometry: Geometry) -> None:
        """Call `_unfold` or `_fold`."""
        move(x.reshape(-1), self.buffer.reshape(-1), self.buffer.shape[-1], self.start, self.stop, geometry)


def _blocks(geometry: Geometry, first: int, last: int, weight: np.ndarray) -> Iterator[_Block]:
    """The blocks of the samples in `range(first, last)`. They share one buffer."""
    (groups, outputs, inputs), cells = weight.shape, geometry.output_cells
    max_columns = max(_BLOCK_SIZE // (groups * max(inputs, outputs)) // 16 * 16, _MIN_BLOCK_COLUMNS)
    samples, columns = max(min(max_columns // cells, last - first), 1), min(max_columns, cells)
    buffer = np.empty((groups, inputs, samples * columns + _ROW_GAP), weight.dtype)
    for sample in range(first, last, samples):
        end = min(sample + samples, last)
        for cell in range(0, cells, columns):
            start, stop = sample * cells + cell, (end - 1) * cells + min(cell + columns, cells)
            yield _Block(slice(sample, end), slice(cell, cell + columns), start, stop, buffer)


def _over_windows(move: Callable[..., None]) -> Callable[..., None]:
    """The kernel that pairs each element of a block with its place in `x`, one vector along the width at a time.

    Column k of `block` is the window of output cell `start + k`. Its rows are `pitch` apart, and run through channels,
    then the window's depth, height and width. In `move(x, at, step, low, high, block, to, lanes)`, lane k pairs
    `block[to + k]` with `x[at + k * step]`, and the lanes outside `range(low, high)` fall on padding.
    """

    @helper
    @named_after(move)
    def move_vector(
        x: np.ndarray,
        at: int,
        step: int,
        block: np.ndarray,
        to: int,
        lanes: int,
        pitch: int,
        corner: tuple[int, int, int],
        geometry: Geometry,
    ) -> None:
        channels, sizes, window = geometry.channels, geometry.sizes, geometry.window
        plane, taps = sizes[0] * sizes[1] * sizes[2], window[0] * window[1] * window[2]
        for w in range(window[2]):
            low = max(-((corner[2] + w) // step), 0)
            high = min(-((corner[2] + w - sizes[2]) // step), lanes)
            for t in range(window[0]):
                for h in range(window[1]):
                    inside = 0 <= corner[0] + t < sizes[0] and 0 <= corner[1] + h < sizes[1] and low < high
                    source = at + ((corner[0] + t) * sizes[1] + corner[1] + h) * sizes[2] + corner[2] + w
                    row, end = to + ((t * window[1] + h) * window[2] + w) * pitch, high if inside else low
                    for c in range(channels):
                        move(x, source + c * plane, step, low, end, block, row + c * taps * pitch, lanes)

    @kernel
    @named_after(move)
    def move_block(x: np.ndarray, block: np.ndarray, pitch: int, start: int, stop: int, geometry: Geometry) -> None:
        _samples, channels, sizes, outputs, _window, strides, pads = geometry
        row, w = divmod(start, outputs[2])
        row, h = divmod(row, outputs[1])
        sample, t = divmod(row, outputs[0])
        column = 0
        while column < stop - start:
            lanes = min(width(x), outputs[2] - w, stop - start - column)
            corner = t * strides[0] - pads[0], h * strides[1] - pads[1], w * strides[2] - pads[2]
            at = sample * channels * sizes[0] * sizes[1] * sizes[2]
            if strides[2] == 1:  # This call is inlined, and so compiled for its constant step.
                move_vector(x, at, 1, block, column, lanes, pitch, corner, geometry)
            else:
                move_vector(x, at, strides[2], block, column, lanes, pitch, corner, geometry)
            column, w = column + lanes, w + lanes
            if w == outputs[2]:
                w, h = 0, h + 1
                if h == outputs[1]:
                    h, t = 0, t + 1
                    if t == outputs[0]:
                        t, sample = 0, sample + 1

    return move_block


@_over_windows
@helper
def _unfold(x: np.ndarray, at: int, step: int, low: int, high: int, block: np.ndarray, to: int, lanes: int) -> None:
    store_strided(block, to, 1, 0, lanes, load_strided(x, at, step, low, high))


@_over_windows
@helper
def _fold(x: np.ndarray, at: int, step: int, low: int, high: int, block: np.ndarray, to: int, lanes: int) -> None:
    add_strided(x, at, step, low, high, load_strided(block, to, 1, 0, lanes))
