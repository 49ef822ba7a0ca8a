"""Convolution with a stride of 1 and vectors along the cells, straight from a padded copy of each sample.

In that copy, flattened, each weight meets the input at a fixed offset from the output. So a vector of outputs needs
only a load at each offset, and no window is unfolded. Outputs that fall on the padding are computed and thrown away.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.convolution import (
    CHANNEL_GROUP,
    TILE_COLUMNS,
    grad_weight_tile,
    output_tile,
    tile_shape,
)
from sparkdl_criteria.backend.simd.intrinsics import scratch
from sparkdl_criteria.backend.simd.streaming import until_aligned
from sparkdl_criteria.backend.simd.vectors import load, load_part, store, store_part, width
from sparkdl_criteria.backend.thread_pool import parallel_kernel

# The most cells in a row of a tile, and the most sums in a tile.
_TILE_CELLS, _TILE_SUMS = 16 * TILE_COLUMNS, CHANNEL_GROUP * TILE_COLUMNS
# So many cells of all channels stay in the cache while each weight is applied to them.
_BLOCK_CELLS = 16 * _TILE_CELLS
# The multiplications of a chunk. Fewer take no longer than clearing a thread's padded copies.
_GRAIN = 1 << 19


class _Geometry(NamedTuple):
    """A `Layout` as the kernels need it."""

    #: Channels, depth, height and width.
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    #: Of the channels, the depth and the height in a padded copy.
    strides: tuple[int, ...]
    #: Where the input begins in its padded copy.
    origin: int
    cells: int


@helper
def copy_rows(
    dense: np.ndarray,
    padded: np.ndarray,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    bias: np.ndarray,
    to_padded: bool,
) -> None:
    """Copy a sample into its padded form, or out of it while adding a bias for each channel."""
    at, lanes = 0, width(dense)
    for c in range(shape[0]):
        for t in range(shape[1]):
            for h in range(shape[2]):
                row = c * strides[0] + t * strides[1] + h * strides[2]
                for w in range(0, shape[3], lanes):
                    count = min(shape[3] - w, lanes)
                    if to_padded:
                        values = load(dense, at + w) if count == lanes else load_part(dense, at + w, count, 0)
                        store(padded, row + w, values)
                    elif count == lanes:
                        store(dense, at + w, load(padded, row + w) + bias[c])
                    else:
                        store_part(dense, at + w, count, load(padded, row + w) + bias[c])
                at += shape[3]


@helper
def _zeroed_copies(buffer: np.ndarray, geometry: _Geometry) -> tuple[np.ndarray, np.ndarray]:
    """The memory for the padded copies of input and output, filled with zeros. Each starts a cache line."""
    buffer, split = buffer[until_aligned(buffer) :], geometry.input_shape[0] * geometry.strides[0]
    for k in range(len(buffer)):
        buffer[k] = 0
    return buffer[:split], buffer[split:]


@parallel_kernel
def _convolve(
    chunk: int,
    start: int,
    stop: int,
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    offsets: np.ndarray,
    buffers: np.ndarray,
    geometry: _Geometry,
) -> None:
    (padded_x, padded_y), (rows, columns, lanes) = _zeroed_copies(buffers[chunk], geometry), tile_shape(y)
    taps, pitch, channels = len(offsets), geometry.strides[0], len(bias)
    # Only a build that checks bounds reads these.
    padded_x[offsets[-1] + geometry.cells - 1], padded_y[-(-channels // CHANNEL_GROUP) * CHANNEL_GROUP * pitch - 1]
    for sample in range(start, stop):
        copy_rows(x[sample], padded_x[geometry.origin :], geometry.input_shape, geometry.strides, bias, True)
        for at in range(0, geometry.cells, columns * lanes):
            for c in range(0, channels, rows):
                filters = weights[c // CHANNEL_GROUP * CHANNEL_GROUP * taps + c % CHANNEL_GROUP :]
                output_tile(padded_x[at:], offsets, filters, padded_y[c * pitch + at :], taps, pitch)
        copy_rows(y[sample], padded_y, geometry.output_shape, geometry.strides, bias, False)


@parallel_kernel
def _grad_weight(
    chunk: int,
    start: int,
    stop: int,
    x: np.ndarray,
    grad_output: np.ndarray,
    totals: np.ndarray,
    offsets: np.ndarray,
    buffers: np.ndarray,
    geometry: _Geometry,
) -> None:
    """Add to `totals`, of [chunks, channels, offsets]. The last two are rounded up to whole tiles."""
    (padded_x, padded_grad), (rows, columns, lanes) = _zeroed_copies(buffers[chunk], geometry), tile_shape(grad_output)
    grad, sums, pitch = totals[chunk], scratch(_TILE_SUMS, grad_output), geometry.strides[0]
    # Only a build that checks bounds reads these.
    padded_x[offsets[-TILE_COLUMNS] + geometry.cells - 1], padded_grad[len(grad) * pitch - 1]
    for sample in range(start, stop):
        copy_rows(x[sample], padded_x[geometry.origin :], geometry.input_shape, geometry.strides, sums, True)
        copy_rows(grad_output[sample], padded_grad, geometry.output_shape, geometry.strides, sums, True)
        for at in range(0, geometry.cells, _BLOCK_CELLS):
            vectors = min(geometry.cells - at, _BLOCK_CELLS) // lanes
            for c in range(0, geometry.output_shape[0], rows):
                for tap in range(0, len(offsets), columns):
                    grad_weight_tile(padded_x[at:], offsets[tap:], padded_grad[c * pitch + at :], sums, vectors, pitch)
                    for i in range(rows):
                        for j in range(columns):
                            grad[c + i, tap + j] += sums[i * columns + j]


class Layout(NamedTuple):
    """The padded form of one sample. Each size and pad is a triple for depth, height and width."""

    sizes: tuple[int, ...]
    window: tuple[int, ...]
    #: Before the input; what follows it is decided by the outputs.
    pads: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    @functools.lru_cache(maxsize=64)  # noqa: B019
    def reversed(self) -> "Layout":
        """That of the convolution which gives the input's gradient."""
        pads = tuple(size - 1 - pad for size, pad in zip(self.window, self.pads, strict=True))
        return Layout(self.outputs, self.window, pads, self.sizes)

    @property
    def _extents(self) -> list[int]:
        """The padded sizes. The padding after a row is also that before the next."""
        return [max(size + pad, out + window - 1 - pad, out) for size, window, pad, out in zip(*self, strict=True)]

    @property
    def cells(self) -> int:
        """The outputs that are computed, the useless ones included."""
        _, rows, columns = self._extents
        return _round_up(((self.outputs[0] - 1) * rows + self.outputs[1] - 1) * columns + self.outputs[2], _TILE_CELLS)

    @property
    def pitch(self) -> int:
        """The distance between channels: an odd number of cache lines, so that they do not compete for one set."""
        _, rows, columns = self._extents
        reach = (self.window[0] * rows + self.window[1]) * columns + self.window[2]
        return _round_up(max(self.cells, self.sizes[0] * rows * columns) + reach + 16, 32) + 16

    def efficiency(self, channels: int) -> float:
        """The useful part of a pass that gives so many channels."""
        return math.prod(self.outputs) / self.cells * channels / _round_up(channels, CHANNEL_GROUP)

    def convolve(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """[samples, inputs × cells] and [outputs, inputs, *window] to [samples, outputs × cells]."""
        y, taps = np.empty((len(x), len(weight) * math.prod(self.outputs)), x.dtype), weight[0].size
        filters = np.zeros((_round_up(len(weight), CHANNEL_GROUP), taps), x.dtype)
        filters[: len(weight)] = weight.reshape(len(weight), taps)
        packed = filters.reshape(-1, CHANNEL_GROUP, taps).swapaxes(1, 2).ravel()
        offsets, geometry = _plan(self, *weight.shape[:2])
        buffers = self._buffers(x, geometry)
        parallel.parallel_for(_convolve, len(x), len(buffers), x, y, packed, bias, offsets, buffers, geometry)
        return y

    def weight_grad(self, x: np.ndarray, grad_output: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The gradient of a weight of that shape, as [outputs, all other axes]."""
        offsets, geometry = _plan(self, *shape[:2])
        filled, buffers = np.resize(offsets, _round_up(len(offsets), TILE_COLUMNS)), self._buffers(x, geometry)
        totals = np.zeros((len(buffers), _round_up(shape[0], CHANNEL_GROUP), len(filled)), x.dtype)
        parallel.parallel_for(_grad_weight, len(x), len(buffers), x, grad_output, totals, filled, buffers, geometry)
        return totals.sum(axis=0)[: shape[0], : len(offsets)]

    def _buffers(self, x: np.ndarray, geometry: _Geometry) -> np.ndarray:
        """A row for the padded copies of each chunk."""
        inputs, outputs = geometry.input_shape[0], geometry.output_shape[0]
        chunks = parallel.chunk_count(len(x), inputs * outputs * math.prod(self.window) * geometry.cells, _GRAIN)
        size = (inputs + _round_up(outputs, CHANNEL_GROUP)) * geometry.strides[0] + 16
        return np.empty((min(chunks, parallel.get_num_threads()), size), x.dtype)


@functools.lru_cache(maxsize=64)
def _plan(layout: Layout, outputs: int, inputs: int) -> tuple[np.ndarray, _Geometry]:
    """The offset of each weight's input from its output, and the geometry for the kernels."""
    _, rows, columns = layout._extents
    strides = (layout.pitch, rows * columns, columns, 1)
    origin = int(np.dot(layout.pads, strides[1:]))
    offsets = np.dot(strides, np.indices((inputs, *layout.window)).reshape(4, -1))
    return offsets, _Geometry((inputs, *layout.sizes), (outputs, *layout.outputs), strides[:3], origin, layout.cells)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
