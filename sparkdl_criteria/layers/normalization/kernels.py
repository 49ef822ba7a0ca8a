"""The two passes of batch normalisation over a flat [samples, channels, positions], each for two layouts.

One pass adds up two sums for each channel, and the other writes a linear function of the input. Both serve the forward
and the backward pass. Vectors run along the positions in `*_planes`, and along the channels in `*_rows`, which are for
a single position.
"""

from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, prefetch, scratch
from sparkdl_criteria.backend.simd.streaming import BUFFER_STEP, finish_streams, is_large, stream, until_aligned
from sparkdl_criteria.backend.simd.strided import cast_vector, store_strided
from sparkdl_criteria.backend.simd.vectors import Vector, load, load_part, splat, store, store_part, sum_of, width
from sparkdl_criteria.backend.thread_pool import parallel_kernel

#: The most lanes of a vector. Each row of `sums` has so many spare cells at its end.
LANES = 16
# The sums over so many rows stay in registers. More rows, at a stride of 4 kB, would evict each other from the cache.
_BLOCK_ROWS = 8
# In elements.
_PREFETCH_DISTANCE = 1024


class Operands(NamedTuple):
    """What all kernels read."""

    x: np.ndarray
    #: The gradient of the output. It is empty in the forward pass.
    grad: np.ndarray
    #: A float64 for each sample, or empty for all ones. A sample of weight 0 is never read.
    weights: np.ndarray
    #: For each channel a number near its values, in the type of `x`. Subtracting it first avoids cancellation.
    centre: np.ndarray
    positions: int


@helper
def _load(array: np.ndarray, at: int, count: int, fill: float) -> Vector:
    return load(array, at) if count >= width(array) else load_part(array, at, count, fill)


@helper
def _add_terms(
    data: Operands, at: int, count: int, fill: float, centre: Vector, weight: float, first: Vector, second: Vector
) -> tuple[Vector, Vector]:
    """Add t and t * (x - centre) in float64. Forward, t is weight * (x - centre), and backward it is grad."""
    centred = cast_vector(_load(data.x, at, count, fill), weight) - centre
    term = cast_vector(_load(data.grad, at, count, 0), weight) if len(data.grad) else centred * weight
    return first + term, second + term * centred


@helper
def _add_lanes(sums: np.ndarray, at: int, lanes: Vector, count: int) -> None:
    """Add `count` float64 lanes, which may be two loads' worth, to `sums[at:]`."""
    buffer = scratch(LANES, sums)
    store_strided(buffer, 0, 1, 0, count, lanes)
    for k in range(0, count, width(sums)):
        store(sums, at + k, load(sums, at + k) + load(buffer, k))


@parallel_kernel
def sum_planes(chunk: int, start: int, stop: int, data: Operands, sums: np.ndarray) -> None:
    """Add the terms of `_add_terms` for a range of planes to `sums[chunk]`, which is [2, channels + LANES]."""
    x, size, channels = data.x, data.positions, len(data.centre)
    sample, channel = start // channels, start % channels
    for plane in range(start, stop):
        weight = data.weights[sample] if len(data.weights) else 1.0
        if weight != 0:
            fill, end = data.centre[channel], (plane + 1) * size
            centre, first = cast_vector(splat(fill, x), weight), cast_vector(splat(0, x), weight)
            second, at = first, plane * size
            while at < end:
                prefetch((x, data.grad), at + _PREFETCH_DISTANCE)
                first, second = _add_terms(data, at, end - at, fill, centre, weight, first, second)
                at += width(x)
            sums[chunk, 0, channel] += sum_of(first)
            sums[chunk, 1, channel] += sum_of(second)
        sample, channel = (sample + 1, 0) if channel + 1 == channels else (sample, channel + 1)


@parallel_kernel
def sum_rows(chunk: int, start: int, stop: int, data: Operands, sums: np.ndarray) -> None:
    """`sum_planes` for a range of rows."""
    x, channels, firsts, seconds = data.x, len(data.centre), sums[chunk, 0], sums[chunk, 1]
    for top in range(start, stop, _BLOCK_ROWS):
        ahead = top * channels + max(_BLOCK_ROWS * channels, _PREFETCH_DISTANCE)
        for channel in range(0, channels, width(x)):
            count = channels - channel
            centre, first = cast_vector(_load(data.centre, channel, count, 0), sums), cast_vector(splat(0, x), sums)
            second = first
            for row in range(top, min(top + _BLOCK_ROWS, stop)):
                prefetch((x, data.grad), ahead)  # The next block, in the order of memory.
                ahead += min(count, width(x))
                weight = data.weights[row] if len(data.weights) else 1.0
                if weight != 0:
                    at = row * channels + channel
                    first, second = _add_terms(data, at, count, 0, centre, weight, first, second)
            _add_lanes(firsts, channel, first, width(x))
            _add_lanes(seconds, channel, second, width(x))


@helper
def _linear(
    data: Operands, at: int, count: int, factors: tuple[Vector, Vector, Vector, Vector], weight: float
) -> Vector:
    """(x - centre) * scale + shift, and backward that times the weight, plus grad * gain. Weight 0 gives zeros."""
    centre, scale, shift, gain = factors
    if weight == 0:
        return splat(0, data.x)
    result = (_load(data.x, at, count, 0) - centre) * scale + shift
    return _load(data.grad, at, count, 0) * gain + result * as_type_of(weight, data.x) if len(data.grad) else result


@helper
def _store(array: np.ndarray, at: int, count: int, lanes: Vector) -> None:
    if count >= width(array):
        store(array, at, lanes)
    else:
        store_part(array, at, count, lanes)


@helper
def _fill_from_planes(data: Operands, factors: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
    """Write `_linear` of the elements in `range(start, stop)` to the start of `out`."""
    size, channels, at = data.positions, len(data.centre), start
    plane = start // size
    sample, c = plane // channels, plane % channels
    while at < stop:
        weight, end = data.weights[sample] if len(data.weights) else 1.0, min((plane + 1) * size, stop)
        scale, shift, gain = splat(factors[1, c], out), splat(factors[2, c], out), splat(factors[3, c], out)
        vectors = splat(data.centre[c], out), scale, shift, gain
        while at < end:
            _store(out, at - start, end - at, _linear(data, at, end - at, vectors, weight))
            at += width(out)
        at, plane = end, plane + 1
        sample, c = (sample + 1, 0) if c + 1 == channels else (sample, c + 1)


@helper
def _fill_from_rows(data: Operands, factors: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
    channels, scales, shifts, gains, at = len(data.centre), factors[1], factors[2], factors[3], start
    row = start // channels
    while at < stop:
        weight, end = data.weights[row] if len(data.weights) else 1.0, min((row + 1) * channels, stop)
        while at < end:
            c, n = at - row * channels, end - at
            vectors = _load(data.centre, c, n, 0), _load(scales, c, n, 0), _load(shifts, c, n, 0), _load(gains, c, n, 0)
            _store(out, at - start, n, _linear(data, at, n, vectors, weight))
            at += width(out)
        at, row = end, row + 1


@parallel_kernel
def write_linear(_: int, start: int, stop: int, data: Operands, factors: np.ndarray, out: np.ndarray) -> None:
    """Write `_linear` of a range of elements. `factors` is [4, channels]: centre, scale, shift and gain."""
    buffer, buffered = scratch(BUFFER_STEP, out), is_large(out)
    while start < stop:
        end = stop
        if buffered:  # Each piece ends with a cache line.
            end = min(start + (until_aligned(out[start:]) or BUFFER_STEP), stop)
        target = buffer if buffered else out[start:end]
        if data.positions == 1:
            _fill_from_rows(data, factors, start, end, target)
        else:
            _fill_from_planes(data, factors, start, end, target)
        if buffered:
            stream(buffer, out[start:end], (data.x, data.grad), end)
        start = end
    finish_streams()
