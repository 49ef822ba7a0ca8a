"""Writing to and reading from the positions of maxima, for the gradient of max pooling and for unpooling."""

from typing import Any

import numpy as np

from sparkdl_criteria.backend.simd.intrinsics import scratch
from sparkdl_criteria.backend.simd.streaming import buffer_views, finish_streams, stream
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.layers.pooling.kernels import LANES, TURNED, Grid, Planes, clear, is_staged, pool, spread

# Outputs that are scattered at once, into memory that was cleared just before and so is still in the cache.
_SCATTERED, _CLEARED = 512, 2048


@parallel_kernel
def _scatter(
    _: int,
    start: int,
    stop: int,
    offsets: Any,
    small_offsets: Any,
    channels: int,
    positions: Any,
    small: Any,
    whole: Any,
    adds: bool,
) -> None:
    chunk, cleared, stage = max(_SCATTERED // channels, 1) * channels, offsets[start], scratch(TURNED, whole)
    for plane in range(start, stop):
        base, first, end = offsets[plane], small_offsets[plane], small_offsets[plane + 1]
        large, size = whole, offsets[plane + 1] - base
        if stages := cleared == base and is_staged(whole, size):
            large, cleared = buffer_views((whole,), stage, base, size)[0], base + size
            clear(stage[:size])
        while first < end:
            count, reach = min(chunk, end - first), offsets[plane + 1]
            if reach - cleared > _CLEARED:
                last = positions[np.uintp(first)]
                for k in range(first, first + count):
                    last = max(last, positions[np.uintp(k)])
                reach = base + (last + 1) * channels
            if reach > cleared:
                reach = min(max(reach, cleared + _CLEARED), offsets[stop])
                clear(large[cleared:reach])
                cleared = reach
            c = 0
            for k in range(first, first + count):
                if channels == 1:
                    at = np.uintp(base + positions[np.uintp(k)])
                else:
                    at, c = np.uintp(base + positions[np.uintp(k)] * channels + c), (0 if c + 1 == channels else c + 1)
                large[at] = large[at] + small[np.uintp(k)] if adds else small[np.uintp(k)]
            first += count
        if stages:
            stream(stage, whole[base : base + size], (), 0)
    clear(whole[cleared : offsets[stop]])
    finish_streams()


@parallel_kernel
def _gather(
    _: int,
    start: int,
    stop: int,
    offsets: Any,
    small_offsets: Any,
    channels: int,
    positions: Any,
    small: Any,
    large: Any,
    takes: bool,
) -> None:
    for plane in range(start, stop):
        source, c = large[offsets[plane] :], channels - 1
        for k in range(small_offsets[plane + 1] - 1, small_offsets[plane] - 1, -1):
            at = np.uintp(positions[np.uintp(k)] * channels + c)
            small[np.uintp(k)] = source[at]
            if takes:
                source[at] = 0
            c = (c if c else channels) - 1


def scatter(
    grid: Grid, planes: Planes, positions: np.ndarray, small: np.ndarray, large: np.ndarray, adds: bool
) -> None:
    """Fill `large` with `small` at `positions`, and 0 elsewhere. Values that share a place add up, or the last wins."""
    adds = adds and grid.overlaps
    if planes.channels >= LANES and grid.largest <= LANES and (adds or not grid.overlaps):
        pool(spread, grid, planes, large, small, (positions.reshape(-1), adds), not (grid.tiles and planes.are_alike))
        return
    planes.share(_scatter, *planes[:3], positions.reshape(-1), small.reshape(-1), large.reshape(-1), adds)


def gather(planes: Planes, positions: np.ndarray, small: np.ndarray, large: np.ndarray, overlaps: bool) -> None:
    """The derivative of a `scatter` that does not add: of outputs that share a place, the last alone reads it."""
    source = large.flatten() if overlaps else large.reshape(-1)
    planes.share(_gather, *planes[:3], positions.reshape(-1), small.reshape(-1), source, overlaps)
