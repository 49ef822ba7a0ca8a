"""Pooling whose one window is the whole plane, with channels first. Each plane is then a contiguous row."""

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, prefetch, scratch
from sparkdl_criteria.backend.simd.streaming import finish_streams, is_large, stream_value
from sparkdl_criteria.backend.simd.strided import cast_vector
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.simd.vectors import (
    load,
    load_part,
    max_of,
    splat,
    store,
    store_part,
    sum_of,
    where,
    width,
)
from sparkdl_criteria.backend.thread_pool import parallel_kernel

# In elements.
_PREFETCH_DISTANCE = 1024
# The smallest plane that is mostly whole cache lines.
_MIN_STREAMED_CELLS = 256


@parallel_kernel
def average_forward(_: int, start: int, stop: int, size: int, x: np.ndarray, y: np.ndarray, factor: float) -> None:
    """The mean times `factor`, summed in float64."""
    last = (size - 1) & -width(x)
    for plane in range(start, stop):
        total = cast_vector(load_part(x, plane * size + last, size - last, 0), factor)
        for at in range(plane * size, plane * size + last, width(x)):
            prefetch(x, at + _PREFETCH_DISTANCE)
            total = total + cast_vector(load(x, at), factor)
        y[plane] = sum_of(total) * (factor / size)


@helper
def _fill(result: np.ndarray, plane: int, size: int, value: float) -> None:
    if size >= _MIN_STREAMED_CELLS and is_large(result):
        stream_value(value, result[plane * size : (plane + 1) * size])
        return
    last, values = (size - 1) & -width(result), splat(value, result)
    for at in range(plane * size, plane * size + last, width(result)):
        store(result, at, values)
    store_part(result, plane * size + last, size - last, values)


@parallel_kernel
def average_backward(
    _: int, start: int, stop: int, size: int, grad_input: np.ndarray, grad_output: np.ndarray, factor: float
) -> None:
    """Writes all of `grad_input`."""
    scale = as_type_of(factor / size, grad_input)
    for plane in range(start, stop):
        _fill(grad_input, plane, size, grad_output[plane] * scale)
    finish_streams()


@parallel_kernel
def scatter(
    _: int, start: int, stop: int, size: int, result: np.ndarray, values: np.ndarray, positions: np.ndarray
) -> None:
    """Each plane gets its value at its position, and 0 elsewhere."""
    for plane in range(start, stop):
        _fill(result, plane, size, ZERO)
        result[plane * size + positions[plane]] = values[plane]
    finish_streams()


@parallel_kernel
def max_forward(_: int, start: int, stop: int, size: int, x: np.ndarray, y: np.ndarray, positions: np.ndarray) -> None:
    """Ties and NaN as in `max_pool_forward`. Positions are counted in floats, so `Layout.is_global` limits `size`."""
    lanes, counting = width(x), scratch(16, x)
    for k in range(lanes):
        counting[k] = k
    last, lane_numbers = (size - 1) & -lanes, load(counting, 0)
    for plane in range(start, stop):
        at = plane * size
        best, best_cell, has_nan = splat(-np.inf, x), lane_numbers, splat(0, x)
        for c in range(0, size, lanes):
            prefetch(x, at + c + _PREFETCH_DISTANCE)
            value = load(x, at + c) if c < last else load_part(x, at + c, size - c, -np.inf)
            wins, has_nan = value > best, where(value != value, 1, has_nan)
            best, best_cell = where(wins, value, best), where(wins, lane_numbers + c, best_cell)
        maximum = max_of(best)
        position = int(-max_of(where(best < maximum, -np.inf, 0 - best_cell)))
        if max_of(has_nan):
            position = size - 1
            while x[at + position] == x[at + position]:
                position -= 1
        y[plane] = x[at + position]
        if len(positions):
            positions[plane] = position
