"""A pooling layer's windows on one input, in the form that kernels read.

Kernels see planes of [depth, height, width, channels], laid end to end in a flat array. Lower ranks have axes of length
one, and with channels first each channel is a plane by itself. A cell is one position in a plane with all its channels.
A strip is one SIMD vector of outputs whose windows have the same shape and lie evenly apart.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.thread_pool import ParallelKernel
from sparkdl_criteria.core.sequences import Batch, Sequences, values_of
from sparkdl_criteria.layers.geometry import Adaptive, Sliding, Windows
from sparkdl_criteria.layers.shapes import axis_names

#: The most lanes in a vector.
LANES = 16
#: What the lanes of a strip run along.
ALONG_WIDTH, ALONG_CHANNELS, ALONG_PLANES = range(3)
#: Strips along planes first transpose a vector's worth of planes, which may have at most this many cells each.
MAX_TRANSPOSED_CELLS = 4096
# The largest distance between two lanes of a strip.
_MAX_LANE_STEP = 1 << 26
# Global max pooling counts positions in floats, which are exact up to here.
_MAX_GLOBAL_CELLS = 1 << 24
# In units of one cell of a strip: a cell whose lanes lie far apart, starting a strip, and scattering its outputs.
_GATHER_COST, _STRIP_COST, _SCATTER_COST = 4, 5, 8


class Grid(NamedTuple):
    """The windows of one plane."""

    #: A row for each window along that axis: its first cell, its number of cells, and its factor of the divisor.
    depths: np.ndarray
    rows: np.ndarray
    #: The same for each run of equal windows along the width, followed by the run's first output and its length.
    runs: np.ndarray
    #: The distance between two windows of a run.
    stride: int
    #: The distance between two cells of a window along each axis.
    pitches: tuple[int, int, int]
    output_shape: tuple[int, ...]
    max_window_cells: int
    overlaps: bool
    #: Whether each cell lies in exactly one window.
    tiles_plane: bool
    #: The number of strips along the width that one row of outputs takes.
    strips_per_row: int


class Planes(NamedTuple):
    """Where each plane starts, and the last one ends, in the flat arrays before and after pooling."""

    input_offsets: np.ndarray
    output_offsets: np.ndarray
    channels: int
    #: The most cells in a plane before pooling. Only sequences may have fewer, and then they have fewer windows.
    cells: int

    @property
    def are_equal_in_size(self) -> bool:
        """Whether all planes have `cells` cells."""
        return self.input_offsets[-1] == (len(self.input_offsets) - 1) * self.cells * self.channels

    def run(self, kernel: ParallelKernel, *args: object, min_planes: int = 1) -> None:
        """Run a kernel on chunks of at least `min_planes` planes. Planes have no memory in common."""
        count, elements = len(self.input_offsets) - 1, self.input_offsets.item(-1) + self.output_offsets.item(-1)
        if self.input_offsets.item(-1):
            chunks = parallel.chunk_count(count, elements // count, min_planes * elements // count)
            parallel.parallel_for(kernel, count, chunks, *args)


class Geometry(NamedTuple):
    """All that the loop over strips needs to know. Most fields are those of `Planes` and `Grid`."""

    input_offsets: np.ndarray
    output_offsets: np.ndarray
    channels: int
    depths: np.ndarray
    rows: np.ndarray
    runs: np.ndarray
    stride: int
    pitches: tuple[int, int, int]
    output_width: int
    #: `ALONG_WIDTH`, `ALONG_CHANNELS` or `ALONG_PLANES`.
    along: int


class BatchShape(NamedTuple):
    """The shape of a batch's values, and the offsets of its sequences if it is `Sequences`."""

    shape: tuple[int, ...]
    offsets: np.ndarray | None = None

    @classmethod
    def of(cls, batch: Batch) -> "BatchShape":
        """The shape of `batch`."""
        return cls(values_of(batch).shape, batch._offsets if isinstance(batch, Sequences) else None)

    def wrap(self, values: np.ndarray) -> Batch:
        """`values` as a batch of this shape."""
        return values if self.offsets is None else Sequences._trusted(values, self.offsets)


class Layout(NamedTuple):
    """A pooling layer's windows on one input."""

    grid: Grid
    planes: Planes
    geometry: Geometry
    input: BatchShape
    output: BatchShape

    @classmethod
    def of(cls, grid: Grid, planes: Planes, input: BatchShape, output: BatchShape) -> "Layout":
        """The layout with the direction of strips that should be fastest."""
        stride = min(grid.stride, planes.cells)
        if planes.channels == 1 and _is_faster_along_planes(grid, planes):
            along = ALONG_PLANES
        else:
            along = ALONG_WIDTH if planes.channels == 1 and stride < _MAX_LANE_STEP else ALONG_CHANNELS
        windows = grid.depths, grid.rows, grid.runs, stride, grid.pitches, grid.output_shape[-1]
        geometry = Geometry(planes.input_offsets, planes.output_offsets, planes.channels, *windows, along)
        return cls(grid, planes, geometry, input, output)

    @property
    def is_global(self) -> bool:
        """Whether each plane is one contiguous window that fills a vector, and no padding counts."""
        planes, grid = self.planes, self.grid
        return (
            planes.channels == 1
            and LANES <= grid.max_window_cells == planes.cells <= _MAX_GLOBAL_CELLS
            and math.prod(grid.output_shape) == 1
            and planes.are_equal_in_size
            and grid.depths.item(2) * grid.rows.item(2) * grid.runs.item(2) == planes.cells
        )

    def run_global(self, kernel: ParallelKernel, unpooled: np.ndarray, pooled: np.ndarray, extra: object) -> None:
        """Run one of `global_kernels`, on arrays shaped like the input and like the output."""
        self.planes.run(kernel, self.planes.cells, unpooled.reshape(-1), pooled.reshape(-1), extra)

    def run_strips(
        self, kernel: ParallelKernel, unpooled: np.ndarray, pooled: np.ndarray, extra: object, zero_first: bool = False
    ) -> None:
        """Run one of `kernels` likewise. With `zero_first`, each plane of `unpooled` is first set to 0."""
        args = self.geometry, zero_first, unpooled.reshape(-1), pooled.reshape(-1), extra
        self.planes.run(kernel, *args, min_planes=4 * LANES if self.geometry.along == ALONG_PLANES else 1)


@functools.lru_cache(maxsize=32)
def layout_of(
    shape: tuple[int, ...], channels_last: bool, axes: tuple[Sliding | Adaptive, ...], count_include_pad: bool
) -> Layout:
    """The windows of `axes` on an array of `shape`. Raises `ShapeMismatch`."""
    first = len(shape) - len(axes) - channels_last
    before, sizes, after = shape[:first], shape[first : first + len(axes)], shape[first + len(axes) :]
    grid, channels, cells = grid_of(axes, sizes, count_include_pad), math.prod(after), math.prod(sizes)
    starts = np.arange(math.prod(before) + 1) * channels
    planes = Planes(starts * cells, starts * math.prod(grid.output_shape), channels, cells)
    return Layout.of(grid, planes, BatchShape(shape), BatchShape((*before, *grid.output_shape, *after)))


@functools.lru_cache(maxsize=64)
def grid_of(axes: tuple[Sliding | Adaptive, ...], sizes: tuple[int, ...], count_include_pad: bool) -> Grid:
    """The windows of `axes` in a plane of `sizes`. Raises `ShapeMismatch`."""
    placed = [axis.windows(size, name) for axis, size, name in zip(axes, sizes, axis_names(len(axes)), strict=True)]
    depths, rows, columns = [Adaptive(1).windows(1, "")] * (3 - len(axes)) + placed
    depth_pitch, row_pitch = math.prod(sizes[-2:]), sizes[-1]

    def as_matrix(windows: Windows, pitch: int) -> np.ndarray:
        divisors = windows.padded_counts if count_include_pad else windows.counts
        return np.stack([windows.starts * pitch, windows.counts, divisors], axis=1)

    along_width = as_matrix(columns, 1)
    breaks_run = (np.diff(along_width, axis=0) != (columns.stride, 0, 0)).any(axis=1)
    run_starts = np.flatnonzero(np.append(True, breaks_run))
    run_lengths = np.diff(run_starts, append=len(along_width))
    overlaps = any((axis.starts[1:] <= (axis.starts + (axis.counts - 1) * axis.dilation)[:-1]).any() for axis in placed)
    return Grid(
        depths=as_matrix(depths, depth_pitch),
        rows=as_matrix(rows, row_pitch),
        runs=np.column_stack([along_width[run_starts], run_starts, run_lengths]),
        stride=columns.stride,
        pitches=(depths.dilation * depth_pitch, rows.dilation * row_pitch, columns.dilation),
        output_shape=tuple(len(axis.starts) for axis in placed),
        max_window_cells=math.prod(int(axis.counts.max()) for axis in placed),
        overlaps=overlaps,
        tiles_plane=not overlaps and tuple(axis.counts.sum() for axis in placed) == sizes,
        strips_per_row=int((-(-run_lengths // LANES)).sum()),
    )


def _is_faster_along_planes(grid: Grid, planes: Planes) -> bool:
    """Compare the estimated costs of a vector's worth of planes, with strips along planes and along the width."""
    outputs = math.prod(grid.output_shape)
    if planes.cells > MAX_TRANSPOSED_CELLS or outputs >= _MAX_LANE_STEP or not planes.are_equal_in_size:
        return False
    along_planes = outputs * (grid.max_window_cells + _STRIP_COST + _SCATTER_COST) + planes.cells
    strip_cost = grid.max_window_cells * (1 if grid.stride <= 3 else _GATHER_COST) + _STRIP_COST
    strips_per_plane = grid.strips_per_row * math.prod(grid.output_shape[:-1])
    return along_planes < min(len(planes.input_offsets) - 1, LANES) * strips_per_plane * strip_cost
