"""Launching the criteria's kernels on a GPU. Shapes, masks and totals are handled by the same code as on the CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparkdl_criteria.backend.cuda.device import THREADS
from sparkdl_criteria.backend.cuda.driver import MIN_BLOCKS
from sparkdl_criteria.backend.cuda.jit import MOST_THREADS, CUDADispatcher
from sparkdl_criteria.core.devices import DeviceArray
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.cuda import kernels
from sparkdl_criteria.criteria.engine.label_kernels import Labels
from sparkdl_criteria.criteria.engine.loops import ReductionLoop
from sparkdl_criteria.criteria.engine.totals import DIVISOR, SUM, OverTime, Reduction, Totals

# A thread of a group takes at least so many classes of its row.
_CLASSES_PER_THREAD = 4
# A thread takes about so many numbers, or more if the batch would otherwise have more tiles than this. The host adds
# up all tiles, and each block of the loss kernel those of the count kernel.
_NUMBERS_PER_THREAD, _MAX_TILES, _MAX_COUNT_TILES = 16, 4096, 1024
_NO_ORDER, _NO_SMOOTHING = np.empty(0, np.int64), (1.0, 0.0, np.empty(0))

# From the uploaded tables: the kernels' `target`, and what follows x and the gradient in their `args`.
_Arguments = Callable[..., tuple[tuple[object, ...], tuple[object, ...]]]


class CudaLoss(BoundLoss):
    """A batch that takes at most two launches, one copy each way and one wait.

    Without a `count` kernel, `loop` has counted its divisors. `tables` are vectors on the host that the kernels read,
    and `lanes` threads share each position.
    """

    #: For labels: makes the error from the target, a position in it, the number of classes and whether it is masked.
    bad_label: Callable[[np.ndarray, int, int, bool], Exception]

    def __init__(
        self, x: DeviceArray, loop: ReductionLoop, reduction: Reduction, count: "CUDADispatcher | None",
        loss: CUDADispatcher, arguments: _Arguments, tables: tuple[np.ndarray, ...] = (), lanes: int = 1,
    ) -> None:  # fmt: skip
        self.input, self.totals = x, Totals._of([reduction], [loop.sums])
        self._loop, self._count, self._loss = loop, count, loss
        self._arguments, self._tables, self._lanes = arguments, tables, lanes

    def run(self, grad_scales: Any = None, grad_input: Any = None, accumulate: bool = False) -> None:
        """Fill all of `totals`. In place of the gradient's scales it takes the `Reduction` that they follow from."""
        x, loop, lanes = self.input, self._loop, self._lanes
        if not x.size:
            return
        device, info, n_segments = x.device, loop.info, loop.info.n_segments
        members, width, longest, order = _segments(info, loop.samples, loop.per_sample)
        block, cost = max(lanes, THREADS), x.size // (loop.samples * loop.per_sample)
        count_tiles, count_threads = _tiles(longest, longest, THREADS, _MAX_COUNT_TILES // n_segments)
        tiles, threads = _tiles(longest * lanes, longest * cost, block, _MAX_TILES // n_segments)
        count_tiles = count_tiles if self._count else 0
        counted, grad = n_segments * count_tiles, x.part(0, 0) if grad_input is None else values_of(grad_input)
        size, tables = 2 * counted + n_segments * tiles, [order, info.weights, *self._tables]
        with device.activate(), device.scratch(size, tables) as (sums, order_there, weights, *uploaded):
            layout = n_segments, members, width, order_there, weights, weights.size, sums
            target, settings = self._arguments(*uploaded)
            if self._count:
                blocks = -(-counted * count_threads // THREADS)
                device.launch(self._count, blocks, THREADS, (*layout, count_tiles, count_threads), target)
            blocks = min(-(-n_segments * tiles * threads // block), _MAX_TILES)
            scaling, args = (lanes, count_tiles, *self._scaling(grad_scales)), (x, grad, grad.size, *settings)
            device.launch(self._loss, blocks, block, (*layout, tiles, threads), scaling, target, args)
            results = device.download(sums)
            if counted and np.isnan(results[counted : 2 * counted]).any():
                raise self._find_bad_label(target)
        with np.errstate(invalid="ignore", over="ignore"):
            if counted:
                np.add.reduce(results[: 2 * counted].reshape(2, n_segments, -1), 2, out=loop.sums[DIVISOR:])
            np.add.reduce(results[2 * counted :].reshape(n_segments, -1), 1, out=loop.sums[SUM])

    def _scaling(self, reductions: list[Reduction] | None) -> tuple[int, float, int]:
        """Whether the kernel divides by a segment's divisor, a factor, and whether it divides by the count of all."""
        if reductions is None:
            return 0, 0.0, 0
        (reduction,) = reductions
        if not self._count:
            return 0, reduction.grad_scales(self._loop.sums).item(), 0
        return int(bool(reduction.averages)), float(reduction.weight), int(reduction.over_time is OverTime.MASKED)

    def _find_bad_label(self, target: tuple[Any, ...]) -> Exception:
        device, (y, classes, _, _, _, masked, *_) = self.input.device, target
        shape, dtype = (MIN_BLOCKS * THREADS,), np.dtype(np.int64)
        found = device.wrap(device.new(shape, dtype), shape, dtype)
        device.launch(kernels.find_bad_label, MIN_BLOCKS, THREADS, target, (y.size, found))
        if (position := int(device.download(found).min())) == y.size:
            return RuntimeError("The target changed during the call; finish writing it first")
        shown = np.broadcast_to(device.download(y.part(position, 1))[0], y.shape)
        return self.bad_label(shown, position, classes, bool(masked))


def bind_pointwise(
    formula: Callable[..., object], x: DeviceArray, y: Any, loop: ReductionLoop, reduction: Reduction
) -> CudaLoss:
    """For a formula of one input and one target."""
    masked, padding = loop.info.padding_for(y)
    if not masked:
        loop.count_all(loop.per_sample)
    count = kernels.count_unpadded if masked else None
    return CudaLoss(x, loop, reduction, count, kernels.pointwise(formula), lambda: ((y, int(masked), padding), ()))


def bind_likelihood(x: DeviceArray, labels: Labels, loop: ReductionLoop, averages: bool, logs: bool) -> CudaLoss:
    """Negative log-likelihood of log-probabilities if `logs`, else of probabilities."""
    return _bind_labels(kernels.likelihood, x, labels, loop, averages, lambda: (int(bool(logs)),))


def bind_cross_entropy(
    x: DeviceArray,
    labels: Labels,
    loop: ReductionLoop,
    averages: bool,
    smoothing: tuple[float, float, np.ndarray] | None,
) -> CudaLoss:
    """Cross entropy, with the `Smoothing` of the CPU's kernels."""
    confidence, total, per_class = smoothing or _NO_SMOOTHING

    def settings(uploaded: DeviceArray) -> tuple[object, ...]:
        return float(confidence), total, uploaded, uploaded.size

    return _bind_labels(kernels.cross_entropy, x, labels, loop, averages, settings, per_class)


def _bind_labels(
    kernel: CUDADispatcher, x: DeviceArray, labels: Labels, loop: ReductionLoop, averages: bool,
    settings: Callable[..., tuple[object, ...]], *tables: np.ndarray,
) -> CudaLoss:  # fmt: skip
    def arguments(weights: DeviceArray, *uploaded: DeviceArray) -> tuple[tuple[object, ...], tuple[object, ...]]:
        y, classes, _, base, ignored, masked, padding = labels
        target = y, classes, weights, int(base), float(ignored), int(masked), padding, weights.size
        return target, (loop.per_sample, *settings(*uploaded))

    lanes = _group_size(labels.n_classes // _CLASSES_PER_THREAD, MOST_THREADS) if loop.per_sample == 1 else 1
    tables = labels.weights, *tables
    return CudaLoss(x, loop, Reduction(averages), kernels.count_labels, kernel, arguments, tables, lanes)


def _segments(info: BatchInfo, samples: int, width: int) -> tuple[int, int, int, np.ndarray]:
    """A `Layout`'s samples in each segment and positions in a sample, the most positions in a segment, its order."""
    n_segments = info.n_segments
    if n_segments == 1 and not len(info.weights):  # Nothing tells the samples apart.
        return 1, samples * width, samples * width, _NO_ORDER
    is_cyclic = len(info.segments) == n_segments and (info.segments == np.arange(n_segments)).all()
    if n_segments == 1 or (is_cyclic and not samples % n_segments):
        return samples // n_segments, width, samples // n_segments * width, _NO_ORDER
    segments = info.segment_ids(samples)
    sizes = np.bincount(segments, minlength=n_segments)
    offsets = np.append(0, sizes).cumsum() + n_segments + 1
    order = np.concatenate([offsets, np.argsort(segments, kind="stable")], dtype=np.int64)
    return 0, width, int(sizes.max()) * width, order


def _tiles(most_threads: int, numbers: int, block: int, limit: int) -> tuple[int, int]:
    """The tiles of a segment and the threads of each, given how many threads and numbers the largest can use."""
    wanted = min(-(-most_threads // block), -(-numbers // (block * _NUMBERS_PER_THREAD)))
    return max(min(wanted, limit), 1), _group_size(most_threads, block)


def _group_size(items: int, limit: int) -> int:
    """The number of threads for so many items: a power of two, up to `limit`."""
    return min(1 << max(items - 1, 0).bit_length(), limit)
