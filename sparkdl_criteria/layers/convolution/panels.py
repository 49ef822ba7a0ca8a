"""Bringing weights and offsets into the form that `add_indirect_product` takes, and its sums out of it."""

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.compiler import CACHE_LINE
from sparkdl_criteria.backend.gemm import aligned_empty
from sparkdl_criteria.backend.jit import large_helper
from sparkdl_criteria.backend.simd.indirect_gemm import TILE_ROWS, panel_columns
from sparkdl_criteria.backend.simd.transpose import transpose_tile
from sparkdl_criteria.backend.thread_pool import parallel_kernel


@large_helper
def transpose(x: np.ndarray, x_pitch: int, rows: int, columns: int, y: np.ndarray, y_pitch: int) -> None:
    """`transpose_tile`, compiled once for all that call it."""
    transpose_tile(x, x_pitch, rows, columns, y, y_pitch)


@parallel_kernel
def _pack(_: int, start: int, stop: int, filters: np.ndarray, shape: tuple[int, ...], panels: np.ndarray) -> None:
    (parts, channels, taps), c = shape, 0
    columns = len(panels) // (parts * taps)
    while c < columns:
        count = panel_columns(columns - c, filters)
        for part in range(parts if start <= c < stop else 0):
            source, to = filters[(part * channels + c) * taps :], (c * parts + part * count) * taps
            transpose(source, taps, min(count, channels - c), taps, panels[to:], count)
        c += count


@parallel_kernel
def _sum_and_transpose(_: int, start: int, stop: int, totals: np.ndarray, columns: int, out: np.ndarray) -> None:
    for tap in range(start, stop, 64):
        count = min(stop - tap, 64)
        total = totals[0][tap * columns : (tap + count) * columns]
        for chunk in range(1, len(totals)):
            other = totals[chunk][tap * columns :]
            for k in range(len(total)):
                total[k] += other[k]
        transpose(total, columns, count, len(out), out.reshape(-1)[tap:], out.shape[1])


def efficiency(channels: int, dtype: np.dtype) -> float:
    """The useful part of a pass that gives so many channels. A tile of a single vector waits for its loads."""
    columns = whole_vectors(channels, dtype)
    return channels / columns * (0.75 if columns * dtype.itemsize == CACHE_LINE else 1)


def whole_vectors(channels: int, dtype: np.dtype) -> int:
    """The columns that are computed for so many channels."""
    return channels + -channels % (CACHE_LINE // dtype.itemsize)


def in_whole_vectors(bias: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """With a zero for each further column."""
    padded = np.zeros(whole_vectors(len(bias), dtype), dtype)
    padded[: len(bias)] = bias
    return padded


def in_whole_tiles(offsets: np.ndarray) -> np.ndarray:
    """With the last one repeated, as the rows of a product."""
    return np.concatenate([offsets, offsets[-1:].repeat(-len(offsets) % TILE_ROWS)])


def pack_transposed(filters: np.ndarray, chunks: int) -> np.ndarray:
    """From [parts, channels, taps] to panels of the channels, whose steps are the taps of each part."""
    parts, channels, taps = filters.shape
    columns = whole_vectors(channels, filters.dtype)
    panels = aligned_empty((parts * taps * columns,), filters.dtype)
    if columns > channels:
        panels.fill(0)
    parallel.parallel_for(_pack, columns, chunks, filters.ravel(), filters.shape, panels)
    return panels


def summed_and_transposed(totals: np.ndarray, outputs: int, taps: int) -> np.ndarray:
    """A weight's gradient of [outputs, taps], from a flat [taps, columns] for each chunk. It overwrites the first."""
    grad = np.empty((outputs, taps), totals.dtype)
    parallel.parallel_for(_sum_and_transpose, taps, len(totals), totals, whole_vectors(outputs, totals.dtype), grad)
    return grad
