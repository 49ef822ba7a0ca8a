"""The kernels that walk pooling windows. They see planes of [depth, height, width, channels], laid end to end.

Lower ranks have axes of length one, and with channels first each channel is a plane of its own. A cell is one place in
a plane with all its channels. A strip is a vector of outputs whose windows have one shape and lie evenly apart.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper, named_after
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, prefetch, scratch
from sparkdl_criteria.backend.simd.streaming import BUFFER_STEP, buffer_views, finish_streams, is_large, stream
from sparkdl_criteria.backend.simd.strided import (
    add_strided,
    cast_vector,
    doubled,
    lane_indices,
    load_strided_unmasked,
    store_strided,
)
from sparkdl_criteria.backend.simd.transpose import transpose_rows
from sparkdl_criteria.backend.simd.vectors import splat, store_part, where, width
from sparkdl_criteria.backend.thread_pool import ParallelKernel, parallel_kernel
from sparkdl_criteria.layers.geometry import Adaptive, Sliding, Windows, axis_names

# What the lanes of a strip run along.
_WIDTH, _CHANNELS, _PLANES = range(3)
LANES, _LONGEST_STEP = 16, 1 << 26
# In units of one cell of a strip: a cell whose lanes lie far apart, starting a strip, and scattering its outputs.
_GATHER_COST, _STRIP_COST, _SCATTER_COST = 4, 5, 8
# For strips across planes, a vector of planes with at most so many cells is turned on its side.
_MOST_TURNED = 4096
TURNED = _MOST_TURNED * LANES
# How far ahead of a window its memory is asked for, in numbers.
_AHEAD = 1024


class Grid(NamedTuple):
    """The windows of one plane, as kernels read them."""

    #: For each window along that axis: its first cell, its number of cells, and its factor of the divisor.
    depths: np.ndarray
    rows: np.ndarray
    #: The same for each run of like windows along the width, then the run's first output and its length.
    runs: np.ndarray
    stride: int
    #: The distance between two cells of a window along each axis.
    pitches: tuple[int, int, int]
    shape: tuple[int, ...]
    #: The most cells in one window.
    largest: int
    overlaps: bool
    #: Whether each cell lies in exactly one window.
    tiles: bool
    #: The vectors that one row of outputs takes.
    strips: int


@functools.lru_cache(maxsize=64)
def grid_of(axes: tuple[Sliding | Adaptive, ...], sizes: tuple[int, ...], counts_padding: bool) -> Grid:
    """The windows of `axes` in a plane of `sizes`. Raises `Misfit`."""
    given = [axis.windows(size, name) for axis, size, name in zip(axes, sizes, axis_names(len(axes)), strict=True)]
    depths, rows, columns = [Adaptive(1).windows(1, "")] * (3 - len(axes)) + given
    across = math.prod(sizes[-2:]), sizes[-1]

    def table(windows: Windows, pitch: int) -> np.ndarray:
        divisors = windows.padded_counts if counts_padding else windows.counts
        return np.stack([windows.firsts * pitch, windows.counts, divisors], axis=1)

    each = table(columns, 1)
    starts = np.flatnonzero(np.append(True, (np.diff(each, axis=0) != (columns.stride, 0, 0)).any(axis=1)))
    runs = np.column_stack([each[starts], starts, np.diff(starts, append=len(each))])
    pitches = depths.dilation * across[0], rows.dilation * across[1], columns.dilation
    overlaps = any((own.firsts[1:] <= (own.firsts + (own.counts - 1) * own.dilation)[:-1]).any() for own in given)
    shape = tuple(len(own.firsts) for own in given)
    tiles = not overlaps and tuple(own.counts.sum() for own in given) == sizes
    tables, largest = (
        (table(depths, across[0]), table(rows, across[1]), runs),
        math.prod(int(own.counts.max()) for own in given),
    )
    return Grid(*tables, columns.stride, pitches, shape, largest, overlaps, tiles, int((-(-runs[:, 4] // LANES)).sum()))


class Planes(NamedTuple):
    """Where each plane starts, and the last one ends, in the flat array before pooling and in the one after."""

    large: np.ndarray
    small: np.ndarray
    channels: int
    #: The most cells in a plane before pooling. Only sequences may have fewer, and then they have fewer windows.
    cells: int

    @property
    def are_alike(self) -> bool:
        """Whether all have the most cells."""
        return self.large[-1] == (len(self.large) - 1) * self.cells * self.channels

    def share(self, kernel: ParallelKernel, *arguments: Any, least: int = 1) -> None:
        """Run a kernel on groups of at least `least` planes. Planes have no memory in common."""
        count, numbers = len(self.large) - 1, self.large.item(-1) + self.small.item(-1)
        if self.large.item(-1):
            pieces = parallel.chunk_count(count, numbers // count, least * numbers // count)
            parallel.parallel_for(kernel, count, pieces, *arguments)


def _is_faster_across_planes(grid: Grid, planes: Planes) -> bool:
    outputs = math.prod(grid.shape)
    if planes.cells > _MOST_TURNED or outputs >= _LONGEST_STEP or not planes.are_alike:
        return False
    strip = grid.largest * (1 if grid.stride <= 3 else _GATHER_COST) + _STRIP_COST
    group = outputs * (grid.largest + _STRIP_COST + _SCATTER_COST) + planes.cells
    return group < min(len(planes.large) - 1, LANES) * strip * grid.strips * math.prod(grid.shape[:-1])


def pool(
    strips: ParallelKernel,
    grid: Grid,
    planes: Planes,
    large: np.ndarray,
    small: np.ndarray,
    extra: Any,
    clears: bool = False,
) -> None:
    """Run a kernel made by `_over_strips` on all planes. If it `clears`, each of `large` is first set to 0."""
    along = _CHANNELS
    if planes.channels == 1:
        along = _PLANES if _is_faster_across_planes(grid, planes) else _WIDTH
    arrays = large.reshape(-1), small.reshape(-1), extra
    geometry = grid.depths, grid.rows, grid.runs, min(grid.stride, planes.cells), grid.pitches, grid.shape[-1]
    if along == _WIDTH and geometry[3] >= _LONGEST_STEP:
        along = _CHANNELS
    planes.share(strips, *planes[:3], along, clears, *geometry, *arrays, least=4 * LANES if along == _PLANES else 1)


@helper
def is_staged(result: np.ndarray, size: int) -> bool:
    """Whether a plane of `size` numbers is made on a stage, and streamed to `result`."""
    return BUFFER_STEP <= size <= TURNED and is_large(result)


def _over_strips(body: Callable[..., None]) -> ParallelKernel:
    """The kernel that calls `body(large, at, step, small, small_at, small_step, lanes, window, cells, extra)`.

    Lane k is the window that starts at `large[at + k * step]`, and the output `small[small_at + k * small_step]`.
    `window` is its cells along each axis, their pitches, the channels and the divisor. It starts at the cell
    `cells[0] + k * cells[1]` of its plane.
    """

    @helper
    @named_after(body)
    def line(
        large: Any,
        at: int,
        step: int,
        small: Any,
        small_at: int,
        small_step: int,
        total: int,
        window: Any,
        cells: Any,
        extra: Any,
    ) -> None:
        k = 0
        while k < total:
            lanes, own = min(total - k, width(large)), (cells[0] + k * cells[1], cells[1])
            body(large, at + k * step, step, small, small_at + k * small_step, small_step, lanes, window, own, extra)
            k += width(large)

    @parallel_kernel
    @named_after(body)
    def strips(
        _: int, start: int, stop: int, offsets: Any, small_offsets: Any, channels: int, along: int, clears: bool,
        depths: Any, rows: Any, runs: Any, stride: int, pitches: Any, columns: int,
        whole: Any, small: Any, extra: Any,
    ) -> None:  # fmt: skip
        group, turned, members = width(whole) if along == _PLANES else 1, scratch(TURNED, whole), scratch(LANES, 0)
        for k in range(LANES):
            members[k] = k
        for plane in range(start, stop, group):
            base, row_at = offsets[plane], small_offsets[plane]
            size, small_size = offsets[plane + 1] - base, small_offsets[plane + 1] - row_at
            outputs, some = small_size // channels, members[: min(group, stop - plane)]
            stages = clears and along != _PLANES and is_staged(whole, size)
            large = buffer_views((whole,), turned, base, size)[0] if stages else whole
            if clears:  # Here it is still in the cache when the windows add to it.
                clear(turned[: size * group] if along == _PLANES else large[base : base + size])
            elif along == _PLANES:
                transpose_rows(large[base:], some, size, turned, group, True, large[base:])
            for t in range(len(depths)):
                for h in range(len(rows)):
                    for r in range(len(runs)):
                        divisor = depths[t, 2] * rows[h, 2] * runs[r, 2]
                        window = (depths[t, 1], rows[h, 1], runs[r, 1]), pitches, channels * group, divisor
                        first, length = depths[t, 0] + rows[h, 0] + runs[r, 0], min(runs[r, 4], outputs - runs[r, 3])
                        # Each call is compiled for its own constant steps.
                        if along == _WIDTH:
                            at, to, cells = base + first, row_at + runs[r, 3], (first, stride)
                            if stride == 1:
                                line(large, at, 1, small, to, 1, length, window, cells, extra)
                            elif stride == 3:
                                line(large, at, 3, small, to, 1, length, window, cells, extra)
                            elif stride == 2:
                                line(large, at, 2, small, to, 1, length, window, cells, extra)
                            else:
                                line(large, at, stride, small, to, 1, length, window, cells, extra)
                            continue
                        for k in range(length):
                            cells = first + k * stride, 0
                            at, to = base + cells[0] * channels, row_at + (runs[r, 3] + k) * channels
                            if along == _CHANNELS:
                                line(large, at, 1, small, to, 1, channels, window, cells, extra)
                            else:
                                body(
                                    turned, cells[0] * group, 1, small, to, small_size, len(some), window, cells, extra
                                )
                    row_at += columns * channels
            if clears and along == _PLANES:
                transpose_rows(large[base:], some, size, turned, group, False, large)
            if stages:
                stream(turned, whole[base : base + size], (), 0)
        finish_streams()

    return strips


@helper
def _next_cell(cell: int, w: int, h: int, window: Any) -> tuple[int, int, int]:
    """Step through a window in one loop, since three short ones would cost more than their work."""
    (_, rows, columns), pitches = window[0], window[1]
    cell, w = cell + pitches[2], w + 1
    if w == columns:
        cell, w, h = cell - columns * pitches[2] + pitches[1], 0, h + 1
        if h == rows:
            cell, h = cell - rows * pitches[1] + pitches[0], 0
    return cell, w, h


@helper
def _look_ahead(x: Any, at: int, step: int) -> None:
    """Windows zigzag through memory, which the processor's own prefetcher does not follow."""
    for k in range(step if step <= 3 else 0):
        prefetch(x, at + _AHEAD + k * width(x))


@helper
def _load(x: Any, at: int, step: int, lanes: int) -> Any:
    _look_ahead(x, at, step)
    return load_strided_unmasked(x, at, step, lanes, x)


@helper
def _add(x: Any, at: int, lanes: int, addends: Any) -> None:
    store_part(x, at, lanes, load_strided_unmasked(x, at, 1, lanes, x) + addends)


@helper
def _cell_count(window: Any) -> int:
    return window[0][0] * window[0][1] * window[0][2]


@_over_strips
@helper
def max_pool_forward(
    x: Any, at: int, step: int, y: Any, to: int, y_step: int, lanes: int, window: Any, cells: Any, positions: Any
) -> None:
    """The first of tied maxima wins, and as in PyTorch the last NaN. Positions are kept unless there is no room."""
    numbers, best = lane_indices(x, positions), _load(x, at, step, lanes)
    chosen, cell, w, h = numbers * 0, 0, 0, 0
    for _ in range(1, _cell_count(window)):
        cell, w, h = _next_cell(cell, w, h, window)
        value = _load(x, at + cell * window[2], step, lanes)
        wins = (value > best) | (value != value)
        best, chosen = where(wins, value, best), where(wins, cell, chosen)
    store_strided(y, to, y_step, 0, lanes, best)
    if len(positions):
        store_strided(positions, to, y_step, 0, lanes, chosen + cells[0] + numbers * cells[1])


@_over_strips
@helper
def spread(
    large: Any,
    at: int,
    step: int,
    small: Any,
    to: int,
    small_step: int,
    lanes: int,
    window: Any,
    cells: Any,
    extra: Any,
) -> None:
    """`pool_positions.scatter` across many channels: each cell of a window takes the lanes whose maximum it holds."""
    (positions, adds), cell, w, h = extra, 0, 0, 0
    prefetch(small, to + _AHEAD)
    prefetch(positions, to + _AHEAD)
    values, places = (
        load_strided_unmasked(small, to, 1, lanes, small),
        load_strided_unmasked(positions, to, 1, lanes, small) - cells[0],
    )
    for _ in range(_cell_count(window)):
        own, place = where(places != cell, 0, values), at + cell * window[2]
        _look_ahead(large, place, 1)
        store_part(large, place, lanes, load_strided_unmasked(large, place, 1, lanes, large) + own if adds else own)
        cell, w, h = _next_cell(cell, w, h, window)


@_over_strips
@helper
def average_pool_forward(
    x: Any, at: int, step: int, y: Any, to: int, y_step: int, lanes: int, window: Any, _: Any, factor: float
) -> None:
    """Sums in float64, since a window may be a whole plane."""
    total, cell, w, h = cast_vector(splat(0, x), factor), 0, 0, 0
    for _ in range(_cell_count(window)):
        total = total + cast_vector(_load(x, at + cell * window[2], step, lanes), factor)
        cell, w, h = _next_cell(cell, w, h, window)
    store_strided(y, to, y_step, 0, lanes, cast_vector(total * (factor / window[3]), y))


@_over_strips
@helper
def average_pool_backward(
    result: Any,
    at: int,
    step: int,
    slopes: Any,
    to: int,
    slope_step: int,
    lanes: int,
    window: Any,
    _: Any,
    factor: float,
) -> None:
    """Adds to `result`."""
    share, cell, w, h = as_type_of(factor / window[3], result), 0, 0, 0
    if step <= 3:
        shares = load_strided_unmasked(slopes, to, slope_step, lanes, slopes) * share
        pairs = step == 2 and window[0][2] == 2
        for _ in range(_cell_count(window)):
            place = at + cell * window[2]
            _look_ahead(result, place, step)
            if step == 1:
                _add(result, place, lanes, shares)
            elif not pairs:
                add_strided(result, place, step, 0, lanes, shares)
            elif w == 0:
                first, second = doubled(shares)
                _add(result, place, min(2 * lanes, width(result)), first)
                if 2 * lanes > width(result):
                    _add(result, place + width(result), 2 * lanes - width(result), second)
            cell, w, h = _next_cell(cell, w, h, window)
        return
    # A scatter is slower than this. There is one channel here, and no dilation.
    (depths, rows, columns), pitches = window[0], window[1]
    for k in range(lanes):
        own = slopes[to + k * slope_step] * share
        for t in range(depths):
            for h in range(rows):
                row = at + k * step + t * pitches[0] + h * pitches[1]
                for w in range(columns):
                    result[np.uintp(row + w)] += own


@helper
def clear(vector: np.ndarray) -> None:
    """Fill with zeros."""
    for k in range(len(vector)):
        vector[k] = 0
