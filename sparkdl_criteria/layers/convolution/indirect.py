"""Convolution with vectors along the output channels, straight from padded copies of a few samples.

Each of the three passes is an `add_indirect_product`. The output has a row for each cell and a step for each weight of
a filter. The weight's gradient has those the other way round. The input's gradient is a convolution of `grad_output`,
one for each remainder of the strides.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.compiler import CACHE_LINE
from sparkdl_criteria.backend.gemm import aligned_empty
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.indirect_gemm import TILE_ROWS, Runs, add_indirect_product, panel_columns
from sparkdl_criteria.backend.simd.intrinsics import opaque
from sparkdl_criteria.backend.simd.vectors import load, store, width
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.layers.convolution.direct import copy_rows
from sparkdl_criteria.layers.convolution.im2col import Geometry
from sparkdl_criteria.layers.convolution.panels import (
    in_whole_tiles,
    in_whole_vectors,
    pack_transposed,
    summed_and_transposed,
    transpose,
    whole_vectors,
)

# The output cells of one product. Small samples are stacked to reach it, since each product reads all the weights.
_BLOCK_CELLS = 40 * TILE_ROWS
# The most numbers in the copy of several samples.
_STACK_SIZE = 1 << 18
# The multiplications of a chunk.
_GRAIN = 1 << 20
_PREFETCH_RUN = 128


class _Windows(NamedTuple):
    """Where the windows lie in the padded copy of a stack of samples."""

    #: A sample's channels, depth, height and width, and the strides of the first three in the copy.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    #: Where a sample begins in its copy.
    origin: int
    #: The samples of a stack, and the windows of a sample.
    stack: int
    cells: int
    #: Where each window of a stack starts, and where each element lies from there. Both repeat their last entry up to
    #: a whole tile.
    cell_offsets: np.ndarray
    tap_offsets: np.ndarray
    taps: int
    #: Where each window's result goes in its channel, or empty if they go one after the other.
    places: np.ndarray


class _Work(NamedTuple):
    """The blocks of cells in a batch, and each chunk's zeroed buffers for the padded copies and for one block."""

    windows: _Windows
    blocks: int
    chunks: int
    buffers: tuple[np.ndarray, np.ndarray]

    @classmethod
    def of(cls, windows: _Windows, x: np.ndarray, columns: int) -> "_Work":
        """The stacks are made a little smaller, if each thread then gets as many."""
        threads, size = parallel.get_num_threads(), windows.stack * windows.shape[0] * windows.strides[0]
        if stacks := -(-len(x) // (windows.stack * threads)) * threads:
            windows = windows._replace(stack=-(-len(x) // stacks))
        blocks = -(-len(x) // windows.stack) * -(-windows.cells // _BLOCK_CELLS)
        cost = min(windows.stack * windows.cells, _BLOCK_CELLS) * windows.taps * columns
        chunks = min(parallel.chunk_count(blocks, cost, _GRAIN), threads)
        (sums := aligned_empty((chunks, _BLOCK_CELLS * columns), x.dtype)).fill(0)
        return cls(windows, blocks, chunks, (np.zeros((chunks, size + CACHE_LINE), x.dtype), sums))


@helper
def _load_block(x: np.ndarray, windows: _Windows, block: int, is_first: bool, copy: np.ndarray) -> tuple[int, ...]:
    """Copy the block's stack, unless that is there. Returns its first sample and cell, and how many of each it has."""
    stack, part = divmod(block, -(-windows.cells // _BLOCK_CELLS))
    first, cell = stack * windows.stack, part * _BLOCK_CELLS
    samples = min(windows.stack, len(x) - first)
    for k in range(samples if is_first or part == 0 else 0):
        to = k * windows.shape[0] * windows.strides[0] + windows.origin
        copy_rows(x[first + k], copy[to:], windows.shape, windows.strides, copy, True)
    return first, cell, samples, min(windows.cells - cell, _BLOCK_CELLS)


@helper
def _next_input(x: np.ndarray, windows: _Windows, block: int) -> Runs:
    """The share of the next stack that this block prefetches."""
    blocks = -(-windows.cells // _BLOCK_CELLS)
    size = windows.stack * x.shape[1] // blocks
    run = np.int64(_PREFETCH_RUN)
    return Runs(x.reshape(-1)[(block + blocks) * size :], size // run, run, run)  # type: ignore[arg-type]


@helper
def _block_of(y: np.ndarray, windows: _Windows, block: int) -> Runs:
    """The output cells of a block, in each channel."""
    stack, part = divmod(block, -(-windows.cells // _BLOCK_CELLS))
    rest = y.reshape(-1)[stack * windows.stack * y.shape[1] * y.shape[2] + part * _BLOCK_CELLS :]
    return Runs(rest, windows.stack * y.shape[1], min(windows.cells, _BLOCK_CELLS), y.shape[2])


@parallel_kernel
def _convolve(
    chunk: int, start: int, stop: int, x: np.ndarray, y: np.ndarray, panels: np.ndarray, bias: np.ndarray,
    windows: _Windows, buffers: tuple[np.ndarray, np.ndarray],
) -> None:  # fmt: skip
    """`y` is [samples, outputs, cells], and `bias` has an entry for each column of the panels."""
    copy, sums, columns, outputs = buffers[0][chunk], buffers[1][chunk], len(bias), y.shape[1]
    for block in range(start, stop):
        first, cell, samples, cells = _load_block(x, windows, block, block == start, copy)
        rows = -(-samples * cells // TILE_ROWS) * TILE_ROWS
        for row in range(rows):
            for c in range(0, columns, width(x)):
                store(sums, row * columns + c, load(bias, c))
        starts, taps = windows.cell_offsets[cell : cell + rows], windows.tap_offsets[: windows.taps]
        prefetched = _next_input(x, windows, block), _block_of(y, windows, block)
        add_indirect_product(copy, starts, taps, panels, sums, columns, prefetched)
        for k in range(samples):
            results, places = sums[k * cells * columns :], windows.places[cell : cell + cells]
            if not len(places):
                transpose(results, columns, cells, outputs, y[first + k].reshape(-1)[cell:], windows.cells)
            for c in range(outputs if len(places) else 0):
                channel = y[first + k, c]
                for at in range(cells):
                    channel[np.uintp(places[at])] = results[np.uintp(opaque(at) * columns + c)]


@parallel_kernel
def _grad_weight(
    chunk: int, start: int, stop: int, x: np.ndarray, grad_output: np.ndarray, totals: np.ndarray, windows: _Windows,
    buffers: tuple[np.ndarray, np.ndarray],
) -> None:  # fmt: skip
    """Fill `totals`, which has a flat [taps, columns] for each chunk."""
    copy, panels, total = buffers[0][chunk], buffers[1][chunk], totals[chunk]
    columns, outputs = len(panels) // _BLOCK_CELLS, grad_output.shape[1]
    for k in range(len(total)):
        total[k] = 0
    for block in range(start, stop):
        first, cell, samples, cells = _load_block(x, windows, block, block == start, copy)
        c = 0
        while c < columns:
            count = panel_columns(columns - c, x)
            for k in range(samples):
                grad = grad_output[first + k].reshape(-1)[c * windows.cells + cell :]
                to = (c * samples + k * count) * cells
                transpose(grad, windows.cells, min(count, outputs - c), cells, panels[to:], count)
            c += count
        starts = windows.cell_offsets[cell : cell + samples * cells]
        prefetched = _next_input(x, windows, block), _block_of(grad_output, windows, block + 1)
        add_indirect_product(copy, windows.tap_offsets, starts, panels, total, columns, prefetched)


def forward(geometry: Geometry, x: np.ndarray, filters: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """[samples, inputs × cells] and [outputs, inputs, *window] to [samples, outputs, cells]."""
    y = np.empty((len(x), len(bias), geometry.output_cells), x.dtype)
    _fill(y, x, _forward_windows(geometry._replace(samples=1)), filters.reshape(1, len(filters), -1), bias)
    return y


def weight_grad(geometry: Geometry, x: np.ndarray, grad_output: np.ndarray) -> np.ndarray:
    """The gradient of the weight, as [outputs, all other axes]. `grad_output` is [samples, outputs, cells]."""
    columns = whole_vectors(outputs := grad_output.shape[1], x.dtype)
    windows, blocks, chunks, buffers = _Work.of(_forward_windows(geometry._replace(samples=1)), x, columns)
    totals = aligned_empty((chunks, len(windows.tap_offsets) * columns), x.dtype)
    parallel.parallel_for(_grad_weight, blocks, chunks, x, grad_output, totals, windows, buffers)
    return summed_and_transposed(totals, outputs, windows.taps)


def input_grad(geometry: Geometry, grad_output: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """From [samples, outputs × cells], the gradient of the input as [samples, inputs, cells]."""
    has_gaps = any(stride > window for stride, window in zip(geometry.strides, geometry.window, strict=True))
    shape, no_bias = (geometry.samples, geometry.channels, math.prod(geometry.sizes)), np.zeros(geometry.channels)
    grad = (np.zeros if has_gaps else np.empty)(shape, filters.dtype)
    for taps, windows in _backward_windows(geometry._replace(samples=1), len(filters)):
        used = np.ascontiguousarray(filters[:, :, taps[0], taps[1], taps[2]]).reshape(*filters.shape[:2], -1)
        _fill(grad, grad_output, windows, used, no_bias)
    return grad


def _fill(y: np.ndarray, x: np.ndarray, windows: _Windows, filters: np.ndarray, bias: np.ndarray) -> None:
    """`filters` are as `pack_transposed` takes them."""
    columns = whole_vectors(len(bias), x.dtype)
    windows, blocks, chunks, buffers = _Work.of(windows, x, columns)
    panels, padded_bias = pack_transposed(filters, chunks), in_whole_vectors(bias, x.dtype)
    parallel.parallel_for(_convolve, blocks, chunks, x, y, panels, padded_bias, windows, buffers)


@functools.lru_cache(maxsize=32)
def _forward_windows(geometry: Geometry) -> _Windows:
    _, channels, sizes, outputs, window, strides, pads = geometry
    starts = [np.arange(count) * stride for count, stride in zip(outputs, strides, strict=True)]
    return _windows((channels, *sizes), pads, starts, list(map(np.arange, window)))


@functools.lru_cache(maxsize=32)
def _backward_windows(geometry: Geometry, outputs: int) -> list[tuple[tuple[slice, ...], _Windows]]:
    """For each remainder of the strides: the taps that reach its input cells, and their windows in the output."""
    axes = []
    for size, window, stride, pad in zip(geometry.sizes, geometry.window, geometry.strides, geometry.pads, strict=True):
        firsts = ((tap, (tap - pad) % stride) for tap in range(min(stride, window)))
        axes.append([(slice(cell, size, stride), slice(tap, window, stride)) for tap, cell in firsts if cell < size])
    phases = []
    for phase in itertools.product(*axes):
        cells, taps = zip(*phase, strict=True)
        # Tap number j of a cell has met the output j places before the one that its first tap has met.
        offsets = [np.arange(len(range(tap.start, tap.stop, tap.step)))[::-1] for tap in taps]
        starts = [(np.r_[cell] + pad) // cell.step for cell, pad in zip(cells, geometry.pads, strict=True)]
        pads = [len(offset) - 1 for offset in offsets]
        windows = _windows((outputs, *geometry.outputs), pads, starts, offsets)
        if max(geometry.strides) > 1:
            places = np.ravel_multi_index(np.ix_(*(np.r_[cell] for cell in cells)), geometry.sizes)
            windows = windows._replace(places=places.ravel())
        phases.append((taps, windows))
    return phases


def _windows(shape: tuple[int, ...], pads: Sequence[int], starts: list[np.ndarray], taps: list[np.ndarray]) -> _Windows:
    """Along each axis: the padding before a sample, where windows start in the copy, and their elements from there."""
    depth, height, row = (
        max(size + pad, int(start.max() + tap.max()) + 1)
        for size, pad, start, tap in zip(shape[1:], pads, starts, taps, strict=True)
    )
    # An odd number of cache lines, so that the channels do not compete for one set.
    strides, cells = ((depth * height * row + 15) // 16 * 16 | 16, height * row, row), math.prod(map(len, starts))
    stack = max(min(_BLOCK_CELLS // cells, _STACK_SIZE // (shape[0] * strides[0])), 1)

    def offsets(outer: np.ndarray, inner: list[np.ndarray]) -> np.ndarray:
        axes = outer, inner[0] * strides[1], inner[1] * strides[2], inner[2]
        return in_whole_tiles(functools.reduce(np.add.outer, axes).ravel())

    cell_offsets = offsets(np.arange(stack) * shape[0] * strides[0], starts)
    tap_offsets, origin = offsets(np.arange(shape[0]) * strides[0], taps), int(np.dot(pads, (*strides[1:], 1)))
    count = shape[0] * math.prod(map(len, taps))
    return _Windows(shape, strides, origin, stack, cells, cell_offsets, tap_offsets, count, cell_offsets[:0])
