"""The loop that takes a pooling kernel through all windows, one strip at a time. `layout.py` defines the terms."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.jit import helper, named_after
from sparkdl_criteria.backend.simd.intrinsics import scratch
from sparkdl_criteria.backend.simd.streaming import BUFFER_STEP, buffer_views, finish_streams, is_large, stream
from sparkdl_criteria.backend.simd.transpose import transpose_rows
from sparkdl_criteria.backend.simd.vectors import width
from sparkdl_criteria.backend.thread_pool import ParallelKernel, parallel_kernel
from sparkdl_criteria.layers.pooling.layout import (
    ALONG_CHANNELS,
    ALONG_PLANES,
    ALONG_WIDTH,
    LANES,
    MAX_TRANSPOSED_CELLS,
    Geometry,
)

#: The size of the buffer that holds transposed planes, or a plane on its way to a large result.
PLANE_BUFFER_SIZE = MAX_TRANSPOSED_CELLS * LANES


class Strip(NamedTuple):
    """Where the lanes of a strip lie."""

    lanes: int
    #: The window of lane k starts at `unpooled[at + k * step]`,
    at: int
    step: int
    #: its output is `pooled[pooled_at + k * pooled_step]`,
    pooled_at: int
    pooled_step: int
    #: and its first cell is number `cell + k * cell_step` of its plane.
    cell: int
    cell_step: int


class Window(NamedTuple):
    """The shape that all windows of a strip have."""

    #: The number of cells along depth, height and width, and the distance between two of them.
    shape: tuple[int, int, int]
    pitches: tuple[int, int, int]
    #: The number of elements in a cell.
    cell_size: int
    divisor: int


def over_strips(body: Callable[..., None]) -> ParallelKernel:
    """The kernel that calls `body(unpooled, pooled, strip, window, extra)` for each strip.

    `unpooled` and `pooled` are flat arrays, shaped like the layer's input and output. `extra` is passed through.
    """

    @helper
    @named_after(body)
    def long_strip(unpooled: np.ndarray, pooled: np.ndarray, whole: Strip, window: Window, extra: object) -> None:
        """Call `body` for a strip that may have more lanes than a vector."""
        total, at, step, pooled_at, pooled_step, cell, cell_step = whole
        k = 0
        while k < total:
            lanes, first_cell = min(total - k, width(unpooled)), cell + k * cell_step
            strip = Strip(lanes, at + k * step, step, pooled_at + k * pooled_step, pooled_step, first_cell, cell_step)
            body(unpooled, pooled, strip, window, extra)
            k += width(unpooled)

    @parallel_kernel
    @named_after(body)
    def strips(
        _: int,
        start: int,
        stop: int,
        geometry: Geometry,
        zero_first: bool,
        unpooled: np.ndarray,
        pooled: np.ndarray,
        extra: object,
    ) -> None:
        offsets, pooled_offsets, channels, depths, rows, runs, stride, pitches, output_width, along = geometry
        group = width(unpooled) if along == ALONG_PLANES else 1
        buffer, lane_numbers = scratch(PLANE_BUFFER_SIZE, unpooled), scratch(LANES, 0)
        for k in range(LANES):
            lane_numbers[k] = k
        for plane in range(start, stop, group):
            base, row_at = offsets[plane], pooled_offsets[plane]
            size, pooled_size = offsets[plane + 1] - base, pooled_offsets[plane + 1] - row_at
            outputs, members = pooled_size // channels, lane_numbers[: min(group, stop - plane)]
            buffered = zero_first and along != ALONG_PLANES and is_buffered(unpooled, size)
            data = buffer_views((unpooled,), buffer, base, size)[0] if buffered else unpooled
            if zero_first:  # Zeroed here, a plane is still in the cache when the windows add to it.
                fill_zeros(buffer[: size * group] if along == ALONG_PLANES else data[base : base + size])
            elif along == ALONG_PLANES:
                transpose_rows(data[base:], members, size, buffer, group, True, data[base:])
            for t in range(len(depths)):
                for h in range(len(rows)):
                    for r in range(len(runs)):
                        divisor = depths[t, 2] * rows[h, 2] * runs[r, 2]
                        window = Window((depths[t, 1], rows[h, 1], runs[r, 1]), pitches, channels * group, divisor)
                        first, length = depths[t, 0] + rows[h, 0] + runs[r, 0], min(runs[r, 4], outputs - runs[r, 3])
                        if along == ALONG_WIDTH:
                            at, to = base + first, row_at + runs[r, 3]
                            # Each call is inlined, and so compiled for its constant step.
                            if stride == 1:
                                long_strip(data, pooled, Strip(length, at, 1, to, 1, first, stride), window, extra)
                            elif stride == 3:
                                long_strip(data, pooled, Strip(length, at, 3, to, 1, first, stride), window, extra)
                            elif stride == 2:
                                long_strip(data, pooled, Strip(length, at, 2, to, 1, first, stride), window, extra)
                            else:
                                long_strip(data, pooled, Strip(length, at, stride, to, 1, first, stride), window, extra)
                            continue
                        for k in range(length):
                            cell = first + k * stride
                            at, to = base + cell * channels, row_at + (runs[r, 3] + k) * channels
                            if along == ALONG_CHANNELS:
                                long_strip(data, pooled, Strip(channels, at, 1, to, 1, cell, 0), window, extra)
                            else:
                                strip = Strip(len(members), cell * group, 1, to, pooled_size, cell, 0)
                                body(buffer, pooled, strip, window, extra)
                    row_at += output_width * channels
            if zero_first and along == ALONG_PLANES:
                transpose_rows(data[base:], members, size, buffer, group, False, data)
            if buffered:
                stream(buffer, unpooled[base : base + size], (), 0)
        finish_streams()

    return strips


@helper
def is_buffered(result: np.ndarray, size: int) -> bool:
    """Whether a plane of `size` elements is computed in a buffer, and then streamed to `result`."""
    return BUFFER_STEP <= size <= PLANE_BUFFER_SIZE and is_large(result)


@helper
def fill_zeros(array: np.ndarray) -> None:
    """`array[:] = 0`"""
    for k in range(len(array)):
        array[k] = 0
