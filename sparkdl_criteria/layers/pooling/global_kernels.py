"""Pooling whose one window is the whole plane, with channels first. Each plane is then a contiguous row."""

from typing import Any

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

LARGEST_PLANE = 1 << 24
# In numbers: how far ahead memory is asked for, and the smallest plane that is mostly whole cache lines.
_AHEAD, _STREAMED_PLANE = 1024, 256


@parallel_kernel
def average_forward(_: int, start: int, stop: int, size: int, x: Any, y: Any, factor: float) -> None:
    """Sums in float64."""
    last = (size - 1) & -width(x)
    for plane in range(start, stop):
        total = cast_vector(load_part(x, plane * size + last, size - last, 0), factor)
        for at in range(plane * size, plane * size + last, width(x)):
            prefetch(x, at + _AHEAD)
            total = total + cast_vector(load(x, at), factor)
        y[plane] = sum_of(total) * (factor / size)


@helper
def _fill(result: np.ndarray, plane: int, size: int, value: Any) -> None:
    if size >= _STREAMED_PLANE and is_large(result):
        stream_value(value, result[plane * size : (plane + 1) * size])
        return
    last, values = (size - 1) & -width(result), splat(value, result)
    for at in range(plane * size, plane * size + last, width(result)):
        store(result, at, values)
    store_part(result, plane * size + last, size - last, values)


@parallel_kernel
def average_backward(_: int, start: int, stop: int, size: int, result: Any, slopes: Any, factor: float) -> None:
    """Writes all of `result`."""
    share = as_type_of(factor / size, result)
    for plane in range(start, stop):
        _fill(result, plane, size, slopes[plane] * share)
    finish_streams()


@parallel_kernel
def scatter(_: int, start: int, stop: int, size: int, result: Any, values: Any, positions: Any) -> None:
    """Each plane gets its value at its position, and 0 elsewhere."""
    for plane in range(start, stop):
        _fill(result, plane, size, ZERO)
        result[plane * size + positions[plane]] = values[plane]
    finish_streams()


@parallel_kernel
def max_forward(_: int, start: int, stop: int, size: int, x: Any, y: Any, positions: Any) -> None:
    """Ties and NaN as in `max_pool_forward`. Places are counted in floats, which are exact up to `LARGEST_PLANE`."""
    lanes, numbers = width(x), scratch(16, x)
    for k in range(lanes):
        numbers[k] = k
    last, places = (size - 1) & -lanes, load(numbers, 0)
    for plane in range(start, stop):
        at = plane * size
        best, chosen, faults = splat(-np.inf, x), places, splat(0, x)
        for c in range(0, size, lanes):
            prefetch(x, at + c + _AHEAD)
            value = load(x, at + c) if c < last else load_part(x, at + c, size - c, -np.inf)
            wins, faults = value > best, where(value != value, 1, faults)
            best, chosen = where(wins, value, best), where(wins, places + c, chosen)
        peak = max_of(best)
        place = int(-max_of(where(best < peak, -np.inf, 0 - chosen)))
        if max_of(faults):
            place = size - 1
            while x[at + place] == x[at + place]:
                place -= 1
        y[plane] = x[at + place]
        if len(positions):
            positions[plane] = place
