"""Writing to and reading from the positions of maxima, for the gradient of max pooling and for unpooling."""

import numpy as np

from sparkdl_criteria.backend.simd.intrinsics import scratch
from sparkdl_criteria.backend.simd.streaming import buffer_views, finish_streams, stream
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core.sequences import Batch
from sparkdl_criteria.layers.pooling import global_kernels, kernels
from sparkdl_criteria.layers.pooling.layout import LANES, Layout, Planes
from sparkdl_criteria.layers.pooling.strips import PLANE_BUFFER_SIZE, fill_zeros, is_buffered

# Values are scattered in blocks, each into memory that was zeroed just before and so is still in the cache.
_SCATTER_BLOCK, _ZERO_BLOCK = 512, 2048


def scatter(layout: Layout, positions: np.ndarray, pooled: np.ndarray, accumulate: bool) -> Batch:
    """A batch shaped like the layer's input, with `pooled` at `positions` and 0 elsewhere.

    Values that share a position add up if `accumulate` is true. Otherwise the last one wins.
    """
    grid, planes, positions = layout.grid, layout.planes, positions.reshape(-1)
    out, accumulate = np.empty(layout.input.shape, pooled.dtype), accumulate and grid.overlaps
    if layout.is_global:
        layout.run_global(global_kernels.scatter, out, pooled, positions)
    elif planes.channels >= LANES and grid.max_window_cells <= LANES and (accumulate or not grid.overlaps):
        writes_all = grid.tiles_plane and planes.are_equal_in_size
        layout.run_strips(kernels.scatter_along_channels, out, pooled, (positions, accumulate), not writes_all)
    else:
        planes.run(_scatter, planes, positions, pooled.reshape(-1), out.reshape(-1), accumulate)
    return layout.input.wrap(out)


def gather(layout: Layout, positions: np.ndarray, unpooled: np.ndarray) -> np.ndarray:
    """The derivative of a `scatter` that does not accumulate: of outputs that share a position, the last reads it."""
    out, overlaps = np.empty(layout.output.shape, unpooled.dtype), layout.grid.overlaps
    source = unpooled.flatten() if overlaps else unpooled.reshape(-1)
    layout.planes.run(_gather, layout.planes, positions.reshape(-1), out.reshape(-1), source, overlaps)
    return out


@parallel_kernel
def _scatter(
    _: int,
    start: int,
    stop: int,
    planes: Planes,
    positions: np.ndarray,
    pooled: np.ndarray,
    result: np.ndarray,
    accumulate: bool,
) -> None:
    offsets, pooled_offsets, channels = planes.input_offsets, planes.output_offsets, planes.channels
    block, buffer = max(_SCATTER_BLOCK // channels, 1) * channels, scratch(PLANE_BUFFER_SIZE, result)
    zeroed_to = offsets[start]
    for plane in range(start, stop):
        base, first, end = offsets[plane], pooled_offsets[plane], pooled_offsets[plane + 1]
        out, size = result, offsets[plane + 1] - base
        if buffered := zeroed_to == base and is_buffered(result, size):
            out, zeroed_to = buffer_views((result,), buffer, base, size)[0], base + size
            fill_zeros(buffer[:size])
        while first < end:
            count, needed_to = min(block, end - first), offsets[plane + 1]
            if needed_to - zeroed_to > _ZERO_BLOCK:
                last = positions[np.uintp(first)]
                for k in range(first, first + count):
                    last = max(last, positions[np.uintp(k)])
                needed_to = base + (last + 1) * channels
            if needed_to > zeroed_to:
                needed_to = min(max(needed_to, zeroed_to + _ZERO_BLOCK), offsets[stop])
                fill_zeros(out[zeroed_to:needed_to])
                zeroed_to = needed_to
            c = 0
            for k in range(first, first + count):
                if channels == 1:
                    at = np.uintp(base + positions[np.uintp(k)])
                else:
                    at, c = np.uintp(base + positions[np.uintp(k)] * channels + c), (0 if c + 1 == channels else c + 1)
                out[at] = out[at] + pooled[np.uintp(k)] if accumulate else pooled[np.uintp(k)]
            first += count
        if buffered:
            stream(buffer, result[base : base + size], (), 0)
    fill_zeros(result[zeroed_to : offsets[stop]])
    finish_streams()


@parallel_kernel
def _gather(
    _: int,
    start: int,
    stop: int,
    planes: Planes,
    positions: np.ndarray,
    out: np.ndarray,
    unpooled: np.ndarray,
    read_once: bool,
) -> None:
    """Goes from the last output to the first. With `read_once`, it zeroes what it has read in `unpooled`."""
    offsets, pooled_offsets, channels = planes.input_offsets, planes.output_offsets, planes.channels
    for plane in range(start, stop):
        source, c = unpooled[offsets[plane] :], channels - 1
        for k in range(pooled_offsets[plane + 1] - 1, pooled_offsets[plane] - 1, -1):
            at = np.uintp(positions[np.uintp(k)] * channels + c)
            out[np.uintp(k)] = source[at]
            if read_once:
                source[at] = 0
            c = (c if c else channels) - 1
