"""The loops that all criteria share on a GPU, as `scan.py` has them for the CPU.

A group of neighbouring threads takes a tile of positions from one sample, and adds up what they give. A second kernel
adds the tiles to the columns of the totals. No sum is atomic, and the groups depend on the shapes alone, so each run
gives the same bits. Groups meet in shared memory, since numba's simulator has no shuffles.
"""

from typing import Any

import numpy as np

from sparkdl_criteria.backend.cuda.arrays import THREADS, Device
from sparkdl_criteria.backend.cuda.jit import cuda, device_function, device_kernel
from sparkdl_criteria.core.checks import FLOAT64
from sparkdl_criteria.criteria.engine.batch import BatchInfo

# A thread takes about so many numbers, or more if a sample would otherwise have more tiles than this.
_NUMBERS_PER_THREAD, _MOST_TILES = 16, 8192
_NONE = np.empty(0, np.int64)


def group_size(items: int, most: int) -> int:
    """The threads for so many items: a power of two."""
    return min(1 << max(items - 1, 0).bit_length(), most)


@device_function
def own_place(lanes: int) -> tuple[int, int]:
    """The number of this thread's group, and its lane in that."""
    thread = np.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x
    return thread // lanes, thread & (lanes - 1)


@device_function
def across(value: float, lanes: int, largest: bool) -> float:
    """The sum or the largest of a group's values, for each of its threads. The whole block must call this."""
    if lanes == 1:
        return np.float64(value)
    shared = cuda.shared.array(0, FLOAT64)  # The launch gives a number for each thread.
    own = cuda.threadIdx.x
    lane, half = own & (lanes - 1), lanes // 2
    shared[own] = value
    cuda.syncthreads()
    while half:
        if lane < half:
            a, b = shared[own], shared[own + half]
            shared[own] = (a if a > b else b) if largest else a + b
        cuda.syncthreads()
        half //= 2
    result = shared[own - lane]
    cuda.syncthreads()
    return result


@device_function
def scale_of(sample: int, scaling: Any) -> tuple[float, bool]:
    """The coefficient of a sample's column times its weight, and whether that weight is above 0."""
    columns, period, weights, grad_scales, coefficient = scaling
    if len(grad_scales):
        coefficient = grad_scales[columns[sample % period] if len(columns) else sample % period]
    weight = weights[sample] if len(weights) else 1.0
    return coefficient * weight, weight != 0


def over_tiles(body: Any) -> Any:
    """The kernel that adds up the two numbers of `body(position, scale, present, data)`, a device function."""

    def tiles(geometry: Any, scaling: Any, sums: Any, data: Any) -> None:
        samples, width, per_sample, length, lanes = geometry
        tile, lane = own_place(lanes)
        sample, first, second = tile // per_sample, 0.0, 0.0
        if sample < samples:
            scale, present = scale_of(sample, scaling)
            start = sample * width + tile % per_sample * length
            for position in range(start + lane, min(start + length, (sample + 1) * width), lanes):
                a, b = body(position, scale, present, data)
                first, second = first + a, second + b
        first, second = across(first, lanes, False), across(second, lanes, False)
        if sample < samples and lane == 0:
            sums[2 * tile], sums[2 * tile + 1] = first, second

    return device_kernel(tiles)


@device_kernel
def add_columns(geometry: Any, order: Any, offsets: Any, weights: Any, sums: Any, table: Any) -> None:
    """Column c has the samples `order[offsets[c] : offsets[c + 1]]`, or else just c, and again in each period."""
    columns, period, repeats, per_sample, lanes = geometry
    column, lane = own_place(lanes)
    first, second = 0.0, 0.0
    if column < columns:
        members = offsets[column + 1] - offsets[column] if len(order) else 1
        for k in range(lane, members * repeats * per_sample, lanes):
            turn = k // per_sample
            sample = turn // members * period + (order[offsets[column] + turn % members] if len(order) else column)
            tile, weight = sample * per_sample + k % per_sample, weights[sample] if len(weights) else 1.0
            first, second = first + weight * sums[2 * tile], second + weight * sums[2 * tile + 1]
    first, second = across(first, lanes, False), across(second, lanes, False)
    if column < columns and lane == 0:
        table[column], table[columns + column] = first, second


class Tiling:
    """The samples of a batch that is not empty, with their weights and columns on the GPU."""

    def __init__(self, place: Device, info: BatchInfo, samples: int, width: int) -> None:
        self.place, self._count = place, info.n_segments
        columns = info.segments if self._count > 1 else np.arange(1)
        if self._count == 1 and not len(info.weights):  # Nothing tells the samples apart.
            samples, width = 1, samples * width
        self._samples, self.width, self._period = samples, width, len(columns)
        self._weights, self._members = place.upload(info.weights), 1
        if np.array_equal(columns, np.arange(self._count)):
            self._columns = self._order = self._offsets = place.upload(_NONE)
        else:
            sizes = np.bincount(columns, minlength=self._count)
            lists = columns, np.argsort(columns, kind="stable"), np.append(0, sizes.cumsum())
            self._columns, self._order, self._offsets = (place.upload(own.astype(np.int64)) for own in lists)
            self._members = int(sizes.max())

    def scaling(self, grad_scales: np.ndarray | None = None) -> tuple[Any, ...]:
        """For `scale_of`. A single coefficient travels as an argument."""
        given = np.zeros(1) if grad_scales is None else grad_scales
        several = self.place.upload(given if len(given) > 1 else given[:0])
        return self._columns, self._period, self._weights, several, float(given[0])

    def sum(self, kernel: Any, scaling: tuple[Any, ...], cost: int, *data: Any) -> np.ndarray:
        """[2, columns] from a kernel of `over_tiles`, whose positions each read about `cost` numbers."""
        place, samples, width = self.place, self._samples, self.width
        lanes = group_size(width, THREADS)
        length = lanes * max(_NUMBERS_PER_THREAD // cost, -(-width // (lanes * _MOST_TILES)))
        per_sample, repeats = -(-width // length), samples // self._period
        sums, table = place.vector(2 * samples * per_sample), place.vector(2 * self._count)
        geometry = samples, width, per_sample, length, lanes
        place.launch(kernel, samples * per_sample * lanes, geometry, scaling, sums, data)
        lanes = group_size(self._members * repeats * per_sample, THREADS)
        geometry = self._count, self._period, repeats, per_sample, lanes
        place.launch(add_columns, self._count * lanes, geometry, self._order, self._offsets, self._weights, sums, table)
        return place.download(table).reshape(2, -1)
