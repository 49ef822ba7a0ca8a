"""The reduction loops that all criteria share on a GPU, as `engine/loops.py` has them for the CPU.

The positions of each segment are dealt out to a few tiles. Neighbouring threads of one block take a tile and write its
sum. A count kernel does so for the divisors and counts. The loss kernel follows it on the stream and adds those up for
the gradient's scale, so the host need not wait in between. Last, the host adds the tiles of each segment.

No sum is atomic, no block reads what another block of its kernel writes, and the tiles depend on the shapes alone, so
each run gives the same bits. Groups reduce in shared memory, since numba's simulator has no warp shuffles.
"""

from collections.abc import Callable

import numpy as np

from sparkdl_criteria.backend.cuda.jit import CUDADispatcher, Pointer, cuda, device_function, device_kernel, ported
from sparkdl_criteria.core.checks import FLOAT64
from sparkdl_criteria.criteria.engine import totals

#: (segments, samples in each, positions in a sample, order, weights, whether there are weights, sums, tiles of a
#: segment, threads of a tile). Sample i is in segment i % segments. But if the samples in each are given as 0, those
#: of segment s are `order[order[s] : order[s + 1]]`. `sums` has the tiles' divisors, then counts, then losses.
Layout = tuple[int, int, int, Pointer, Pointer, int, Pointer, int, int]
#: (threads of a position, the count kernel's tiles of a segment or 0, then `step_factor`'s averages, weight, masked)
Scaling = tuple[int, int, int, float, int]
#: What a group of threads gets in place of a position beyond the last.
NO_POSITION = -1

_step_factor = ported(totals.step_factor)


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
def quotient(a: int, b: int) -> int:
    """`a // b` for numbers that are not negative. Like `while` in place of `range`, it saves a kernel registers."""
    return np.int64(np.uint64(a) // np.uint64(b))  # type: ignore[return-value]


@device_function
def _group_sum(values: Pointer, start: int, length: int, lanes: int) -> float:
    total = 0.0
    for k in range(cuda.threadIdx.x & (lanes - 1), length, lanes):
        total += values[start + k]
    return group_reduce(total, lanes, False)


@device_function
def _segment_size(segment: int, layout: Layout) -> int:
    """Its number of positions, which is 0 beyond the last segment."""
    n_segments, members, width, order = layout[:4]
    if segment >= n_segments:
        return 0
    return width * (members if members else order[segment + 1] - order[segment])


@device_function
def _locate(segment: int, k: int, layout: Layout) -> tuple[int, float]:
    """Where position k of a segment lies in the batch, and the weight of its sample."""
    n_segments, members, width, order, weights, weighted = layout[:6]
    nth = quotient(k, width) if k >= width else 0
    sample = nth * n_segments + segment if members else order[order[segment] + nth]
    return (sample - nth) * width + k, weights[sample] if weighted else 1.0


def count_kernel(body: Callable[..., tuple[float, float]]) -> CUDADispatcher:
    """The kernel that sums the divisor and the count that `body(position, target)` gives. A NaN count marks an error.

    Its grid must have the threads of all tiles.
    """

    def count(layout: Layout, target: tuple[object, ...]) -> None:
        n_segments, (sums, tiles, threads) = layout[0], layout[6:]
        thread = np.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x
        tile = thread // threads
        segment, divisor, count = tile // tiles, 0.0, 0.0
        for k in range(thread - segment * tiles * threads, _segment_size(segment, layout), tiles * threads):
            position, weight = _locate(segment, k, layout)
            a, b = body(position, target)
            divisor, count = divisor + weight * a, count + weight * b
        divisor, count = group_reduce(divisor, threads, False), group_reduce(count, threads, False)
        if segment < n_segments and thread == tile * threads:
            sums[tile], sums[n_segments * tiles + tile] = divisor, count

    return device_kernel(count)


def loss_kernel(body: Callable[..., float], has_groups: bool) -> CUDADispatcher:
    """The kernel that sums `body(position, lane, lanes, scale, present, target, args)`.

    `args` starts with x, the gradient and whether that is wanted. If it is and a count is NaN, nothing is written.
    If it `has_groups`, `lanes` threads share each position. `present` is false for a sample of weight 0. All threads of
    a block call `body` equally often, so it may use `group_reduce`.
    """

    def loss(layout: Layout, scaling: Scaling, target: tuple[object, ...], args: tuple[object, ...]) -> None:
        n_segments, (sums, tiles, threads) = layout[0], layout[6:]
        lanes, (count_tiles, averages, factor, masked) = scaling[0] if has_groups else 1, scaling[1:]
        block, thread, counted = np.int64(cuda.blockDim.x), np.int64(cuda.threadIdx.x), n_segments * count_tiles
        tile, groups = quotient(cuda.blockIdx.x * block + thread, threads), quotient(threads, lanes)
        first, lane = quotient(cuda.blockIdx.x * block, threads), thread & (lanes - 1)
        if first >= n_segments * tiles:
            return
        total = _group_sum(sums, counted, counted, block) if counted and args[2] else 0.0
        if total != total:  # Every block finds this, so the gradient stays as it was.
            return
        while first < n_segments * tiles:  # The first tile of the block.
            segment, scale, tile_sum = quotient(tile, tiles), factor, 0.0
            if averages:
                start, length = segment * count_tiles, count_tiles if segment < n_segments else 0
                divisor = _group_sum(sums, start, length, threads)
                count = _group_sum(sums, counted + start, length, threads) if masked else 0.0
                scale = _step_factor(divisor, count, True, factor, masked != 0)
            if masked and total != 0:
                scale /= total
            size, done = _segment_size(segment, layout), 0
            offset = (tile - segment * tiles) * groups + quotient(thread & (threads - 1), lanes)
            # Tiles share a block only if one round covers any segment, so all its threads take the same rounds.
            while done < max(size, 1):
                position, weight = NO_POSITION, 0.0
                if done + offset < size:
                    position, weight = _locate(segment, done + offset, layout)
                value = body(position, lane, lanes, scale * weight, weight != 0, target, args)
                tile_sum, done = tile_sum + (weight * value if lane == 0 else 0.0), done + tiles * groups
            tile_sum = group_reduce(tile_sum, threads, False)
            if segment < n_segments and thread & (threads - 1) == 0:
                sums[2 * counted + tile] = tile_sum
            step = quotient(cuda.gridDim.x * block, threads)
            first, tile = first + step, tile + step

    return device_kernel(loss)
