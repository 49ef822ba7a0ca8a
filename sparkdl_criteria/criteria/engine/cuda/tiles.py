"""The reduction loops that all criteria share on a GPU, as `engine/loops.py` has them for the CPU.

A group of neighbouring threads takes a tile of positions from one sample, and adds up their results. A second kernel
adds the tiles of each segment. No sum is atomic, and the groups depend on the shapes alone, so each run gives the same
bits. Groups reduce in shared memory, since numba's simulator has no warp shuffles.

Launches pass plain tuples, which the device code unpacks.
"""

from collections.abc import Callable

import numpy as np

from sparkdl_criteria.backend.cuda.arrays import THREADS, Device
from sparkdl_criteria.backend.cuda.jit import CUDADispatcher, cuda, device_function, device_kernel
from sparkdl_criteria.core.checks import FLOAT64
from sparkdl_criteria.criteria.engine.batch import BatchInfo

#: What `Tiling.scaling` makes and `sample_scale` reads: (segments, their period, weights, grad_scales, single scale).
Scaling = tuple[np.ndarray, int, np.ndarray, np.ndarray, float]

# A thread takes about so many numbers, or more if a sample would otherwise have more tiles than this.
_NUMBERS_PER_THREAD, _MAX_TILES = 16, 8192
_NO_INDICES = np.empty(0, np.int64)


def group_size(items: int, limit: int) -> int:
    """The number of threads for so many items: a power of two, up to `limit`."""
    return min(1 << max(items - 1, 0).bit_length(), limit)


@device_function
def group_and_lane(lanes: int) -> tuple[int, int]:
    """The number of this thread's group, and its lane in that group."""
    thread = np.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x
    return thread // lanes, thread & (lanes - 1)


@device_function
def group_reduce(value: float, lanes: int, is_max: bool) -> float:
    """The sum or the maximum of a group's values, for each of its threads. The whole block must call this."""
    if lanes == 1:
        return np.float64(value)
    shared = cuda.shared.array(0, FLOAT64)  # The launch allocates a number for each thread.
    thread = cuda.threadIdx.x
    lane, half = thread & (lanes - 1), lanes // 2
    shared[thread] = value
    cuda.syncthreads()
    while half:
        if lane < half:
            a, b = shared[thread], shared[thread + half]
            shared[thread] = (a if a > b else b) if is_max else a + b
        cuda.syncthreads()
        half //= 2
    result = shared[thread - lane]
    cuda.syncthreads()
    return result


@device_function
def sample_scale(sample: int, scaling: Scaling) -> tuple[float, bool]:
    """The gradient scale of a sample's segment times the sample's weight, and whether that weight is above 0."""
    segments, period, weights, grad_scales, scale = scaling
    if len(grad_scales):
        scale = grad_scales[segments[sample % period] if len(segments) else sample % period]
    weight = weights[sample] if len(weights) else 1.0
    return scale * weight, weight != 0


def tile_kernel(body: Callable[..., tuple[float, float]]) -> CUDADispatcher:
    """The kernel that sums, over each tile, the two results of the device function `body`.

    It is called as `body(position, scale, present, args)`, where `present` is false for a sample of weight 0.
    """

    def tiles(geometry: tuple[int, ...], scaling: Scaling, tile_sums: np.ndarray, args: tuple[object, ...]) -> None:
        samples, width, tiles_per_sample, tile_length, lanes = geometry
        tile, lane = group_and_lane(lanes)
        sample, first, second = tile // tiles_per_sample, 0.0, 0.0
        if sample < samples:
            scale, present = sample_scale(sample, scaling)
            start = sample * width + tile % tiles_per_sample * tile_length
            for position in range(start + lane, min(start + tile_length, (sample + 1) * width), lanes):
                a, b = body(position, scale, present, args)
                first, second = first + a, second + b
        first, second = group_reduce(first, lanes, False), group_reduce(second, lanes, False)
        if sample < samples and lane == 0:
            tile_sums[2 * tile], tile_sums[2 * tile + 1] = first, second

    return device_kernel(tiles)


@device_kernel
def add_segments(
    geometry: tuple[int, ...], order: np.ndarray, offsets: np.ndarray, weights: np.ndarray, tile_sums: np.ndarray,
    out: np.ndarray,
) -> None:  # fmt: skip
    """Add the weighted sums of the tiles into `out`, which is [2, segments] and so has a column for each segment.

    In each period, segment s has the samples `order[offsets[s] : offsets[s + 1]]`, or just s if `order` is empty.
    """
    n_segments, period, repeats, tiles_per_sample, lanes = geometry
    segment, lane = group_and_lane(lanes)
    first, second = 0.0, 0.0
    if segment < n_segments:
        members = offsets[segment + 1] - offsets[segment] if len(order) else 1
        for k in range(lane, members * repeats * tiles_per_sample, lanes):
            nth = k // tiles_per_sample
            sample = nth // members * period + (order[offsets[segment] + nth % members] if len(order) else segment)
            tile, weight = sample * tiles_per_sample + k % tiles_per_sample, weights[sample] if len(weights) else 1.0
            first, second = first + weight * tile_sums[2 * tile], second + weight * tile_sums[2 * tile + 1]
    first, second = group_reduce(first, lanes, False), group_reduce(second, lanes, False)
    if segment < n_segments and lane == 0:
        out[segment], out[n_segments + segment] = first, second


class Tiling:
    """A batch that is not empty, of samples with `width` positions each, with their weights and segments on the GPU."""

    def __init__(self, device: Device, info: BatchInfo, samples: int, width: int) -> None:
        self.device, self._n_segments = device, info.n_segments
        segments = info.segments if info.n_segments > 1 else np.arange(1)
        if info.n_segments == 1 and not len(info.weights):  # Nothing tells the samples apart.
            samples, width = 1, samples * width
        self._samples, self.width, self._period = samples, width, len(segments)
        self._weights, self._max_members = device.upload(info.weights), 1
        if np.array_equal(segments, np.arange(info.n_segments)):
            self._segments = self._order = self._offsets = device.upload(_NO_INDICES)
        else:
            sizes = np.bincount(segments, minlength=info.n_segments)
            arrays = segments, np.argsort(segments, kind="stable"), np.append(0, sizes.cumsum())
            self._segments, self._order, self._offsets = (device.upload(array.astype(np.int64)) for array in arrays)
            self._max_members = int(sizes.max())

    def scaling(self, grad_scales: np.ndarray | None = None) -> Scaling:
        """The argument of `sample_scale`. A single scale is passed by value, which saves a copy to the GPU."""
        scales = np.zeros(1) if grad_scales is None else grad_scales
        uploaded = self.device.upload(scales if len(scales) > 1 else scales[:0])
        return self._segments, self._period, self._weights, uploaded, float(scales[0])

    def sum(self, kernel: CUDADispatcher, scaling: tuple[object, ...], cost: int, *args: object) -> np.ndarray:
        """The sums, as [2, segments], of a `tile_kernel` whose positions each read about `cost` numbers."""
        device, samples, width, n_segments = self.device, self._samples, self.width, self._n_segments
        lanes = group_size(width, THREADS)
        tile_length = lanes * max(_NUMBERS_PER_THREAD // cost, -(-width // (lanes * _MAX_TILES)))
        tiles_per_sample, repeats = -(-width // tile_length), samples // self._period
        tile_sums, out = device.vector(2 * samples * tiles_per_sample), device.vector(2 * n_segments)
        geometry = samples, width, tiles_per_sample, tile_length, lanes
        device.launch(kernel, samples * tiles_per_sample * lanes, geometry, scaling, tile_sums, args)
        lanes = group_size(self._max_members * repeats * tiles_per_sample, THREADS)
        geometry = n_segments, self._period, repeats, tiles_per_sample, lanes
        device.launch(
            add_segments, n_segments * lanes, geometry, self._order, self._offsets, self._weights, tile_sums, out
        )
        return device.download(out).reshape(2, -1)
