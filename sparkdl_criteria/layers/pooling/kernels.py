"""What each pooling kernel does with one strip of windows. `strips.py` supplies the loop around it."""

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, prefetch
from sparkdl_criteria.backend.simd.strided import (
    add_strided,
    cast_vector,
    doubled,
    lane_indices,
    load_strided_unmasked,
    store_strided,
)
from sparkdl_criteria.backend.simd.vectors import Vector, splat, store_part, where, width
from sparkdl_criteria.layers.pooling.strips import Strip, Window, over_strips

# In elements.
_PREFETCH_DISTANCE = 1024


@helper
def _cell_count(window: Window) -> int:
    return window.shape[0] * window.shape[1] * window.shape[2]


@helper
def _next_cell(cell: int, w: int, h: int, window: Window) -> tuple[int, int, int]:
    """Step through a window in one loop, since three short ones would cost more than their work."""
    (_, rows, columns), pitches = window.shape, window.pitches
    cell, w = cell + pitches[2], w + 1
    if w == columns:
        cell, w, h = cell - columns * pitches[2] + pitches[1], 0, h + 1
        if h == rows:
            cell, h = cell - rows * pitches[1] + pitches[0], 0
    return cell, w, h


@helper
def _prefetch_ahead(x: np.ndarray, at: int, step: int) -> None:
    """Windows zigzag through memory, which the processor's prefetcher does not follow."""
    for k in range(step if step <= 3 else 0):
        prefetch(x, at + _PREFETCH_DISTANCE + k * width(x))


@helper
def _load(x: np.ndarray, at: int, step: int, lanes: int) -> Vector:
    _prefetch_ahead(x, at, step)
    return load_strided_unmasked(x, at, step, lanes, x)


@helper
def _add(x: np.ndarray, at: int, lanes: int, addends: Vector) -> None:
    store_part(x, at, lanes, load_strided_unmasked(x, at, 1, lanes, x) + addends)


@over_strips
@helper
def max_pool_forward(x: np.ndarray, y: np.ndarray, strip: Strip, window: Window, positions: np.ndarray) -> None:
    """The first of tied maxima wins, and as in PyTorch the last NaN. `positions` is filled unless it is empty."""
    lanes, at, step, y_at, y_step, first_cell, cell_step = strip
    lane_numbers, best = lane_indices(x, positions), _load(x, at, step, lanes)
    best_cell, cell, w, h = lane_numbers * 0, 0, 0, 0
    for _ in range(1, _cell_count(window)):
        cell, w, h = _next_cell(cell, w, h, window)
        value = _load(x, at + cell * window.cell_size, step, lanes)
        wins = (value > best) | (value != value)
        best, best_cell = where(wins, value, best), where(wins, cell, best_cell)
    store_strided(y, y_at, y_step, 0, lanes, best)
    if len(positions):
        store_strided(positions, y_at, y_step, 0, lanes, best_cell + first_cell + lane_numbers * cell_step)


@over_strips
@helper
def scatter_along_channels(
    out: np.ndarray, pooled: np.ndarray, strip: Strip, window: Window, extra: tuple[np.ndarray, bool]
) -> None:
    """`indices.scatter` for many channels: each cell of a window takes the lanes whose maximum it holds."""
    (positions, accumulate), lanes, pooled_at = extra, strip.lanes, strip.pooled_at
    prefetch(pooled, pooled_at + _PREFETCH_DISTANCE)
    prefetch(positions, pooled_at + _PREFETCH_DISTANCE)
    values = load_strided_unmasked(pooled, pooled_at, 1, lanes, pooled)
    best_cell = load_strided_unmasked(positions, pooled_at, 1, lanes, pooled) - strip.cell
    cell, w, h = 0, 0, 0
    for _ in range(_cell_count(window)):
        taken, at = where(best_cell != cell, 0, values), strip.at + cell * window.cell_size
        _prefetch_ahead(out, at, 1)
        store_part(out, at, lanes, load_strided_unmasked(out, at, 1, lanes, out) + taken if accumulate else taken)
        cell, w, h = _next_cell(cell, w, h, window)


@over_strips
@helper
def average_pool_forward(x: np.ndarray, y: np.ndarray, strip: Strip, window: Window, factor: float) -> None:
    """The mean times `factor`. Sums in float64, since a window may be a whole plane."""
    total, cell, w, h = cast_vector(splat(0, x), factor), 0, 0, 0
    for _ in range(_cell_count(window)):
        total = total + cast_vector(_load(x, strip.at + cell * window.cell_size, strip.step, strip.lanes), factor)
        cell, w, h = _next_cell(cell, w, h, window)
    mean = cast_vector(total * (factor / window.divisor), y)
    store_strided(y, strip.pooled_at, strip.pooled_step, 0, strip.lanes, mean)


@over_strips
@helper
def average_pool_backward(
    grad_input: np.ndarray, grad_output: np.ndarray, strip: Strip, window: Window, factor: float
) -> None:
    """Adds to `grad_input`."""
    lanes, step = strip.lanes, strip.step
    scale, cell, w, h = as_type_of(factor / window.divisor, grad_input), 0, 0, 0
    if step <= 3:
        grads = load_strided_unmasked(grad_output, strip.pooled_at, strip.pooled_step, lanes, grad_output) * scale
        # Windows of two columns at a stride of two cover a contiguous range, which needs no strided store.
        in_pairs = step == 2 and window.shape[2] == 2
        for _ in range(_cell_count(window)):
            at = strip.at + cell * window.cell_size
            _prefetch_ahead(grad_input, at, step)
            if step == 1:
                _add(grad_input, at, lanes, grads)
            elif not in_pairs:
                add_strided(grad_input, at, step, 0, lanes, grads)
            elif w == 0:
                first, second = doubled(grads)
                _add(grad_input, at, min(2 * lanes, width(grad_input)), first)
                if 2 * lanes > width(grad_input):
                    _add(grad_input, at + width(grad_input), 2 * lanes - width(grad_input), second)
            cell, w, h = _next_cell(cell, w, h, window)
        return
    # A scatter is slower than these scalar loops. There is one channel here, and no dilation.
    (depths, rows, columns), pitches = window.shape, window.pitches
    for k in range(lanes):
        grad = grad_output[strip.pooled_at + k * strip.pooled_step] * scale
        for t in range(depths):
            for h in range(rows):
                row = strip.at + k * step + t * pitches[0] + h * pitches[1]
                for w in range(columns):
                    grad_input[np.uintp(row + w)] += grad
