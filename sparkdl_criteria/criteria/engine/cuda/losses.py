"""Launching the criteria's kernels on a GPU. Shapes, masks and totals are handled by the same code as on the CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparkdl_criteria.backend.cuda.arrays import Device
from sparkdl_criteria.backend.cuda.jit import MOST_THREADS
from sparkdl_criteria.core.devices import DeviceArray
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.cuda import kernels
from sparkdl_criteria.criteria.engine.cuda.tiles import Tiling, group_size
from sparkdl_criteria.criteria.engine.label_kernels import Labels
from sparkdl_criteria.criteria.engine.loops import ReductionLoop
from sparkdl_criteria.criteria.engine.totals import DIVISOR, SUM, Reduction, Totals

# A thread of a group takes at least so many classes of its row.
_CLASSES_PER_THREAD = 4


class CudaLoss(BoundLoss):
    """`launch(tiling, scaling, grad)` computes the sums of the segments, and fills `grad` unless that is empty."""

    def __init__(
        self, x: DeviceArray, loop: ReductionLoop, reduction: Reduction, launch: Callable[..., np.ndarray]
    ) -> None:
        self.input, self.totals = x, Totals._of([reduction], [loop.sums])
        self._loop, self._launch = loop, launch

    def run(self, grad_scales: GradScales | None = None, grad_input: Any = None, accumulate: bool = False) -> None:
        if self.input.size:
            tiling = _tiling(self.input.device, self._loop)
            grad = tiling.device.vector(0, self.input.dtype) if grad_input is None else values_of(grad_input).flat
            scaling = tiling.scaling(grad_scales[0] if grad_scales else None)
            self._loop.sums[SUM] = self._launch(tiling, scaling, grad)[0]


def bind_pointwise(
    formula: Callable[..., object], x: DeviceArray, y: Any, loop: ReductionLoop, reduction: Reduction
) -> CudaLoss:
    """For a formula of one input and one target."""
    kernel, (masked, padding) = kernels.pointwise(formula), loop.info.padding_for(y)
    if not masked:
        loop.count_all(loop.per_sample)
    elif x.size:
        _count(x.device, loop, kernels.count_unpadded, y.flat, padding)

    def launch(tiling: Tiling, scaling: tuple[object, ...], grad: object) -> np.ndarray:
        return tiling.sum(kernel, scaling, 1, x.flat, y.flat, grad, masked, padding)

    return CudaLoss(x, loop, reduction, launch)


def count_labels(device: Device, labels: Labels, loop: ReductionLoop) -> int:
    """Fill divisors and counts. Returns the index of the first bad label or -1, before any kernel uses a label."""
    if not (size := loop.samples * loop.per_sample):
        return -1
    _count(device, loop, kernels.count_labels, *labels)
    if not np.isnan(loop.sums[DIVISOR]).any():
        return -1
    first = device.upload(np.array([size]))
    device.launch(kernels.find_bad_label, size, tuple(labels), first)
    return bad if (bad := int(device.download(first)[0])) < size else -1


def bind_likelihood(x: DeviceArray, labels: Labels, loop: ReductionLoop, averages: bool, logs: bool) -> CudaLoss:
    """Negative log-likelihood of log-probabilities if `logs`, else of probabilities."""
    return _bind_labels(kernels.likelihood, logs, x, labels, loop, averages)


def bind_cross_entropy(
    x: DeviceArray,
    labels: Labels,
    loop: ReductionLoop,
    averages: bool,
    smoothing: tuple[float, float, np.ndarray] | None,
) -> CudaLoss:
    """Cross entropy, with the `Smoothing` of the CPU's kernels."""
    confidence, total, per_class = smoothing or (1.0, 0.0, np.empty(0))
    settings = confidence, total, x.device.upload(per_class)
    return _bind_labels(kernels.cross_entropy, settings, x, labels, loop, averages)


def _bind_labels(
    pair: tuple[object, object], settings: object, x: DeviceArray, labels: Labels, loop: ReductionLoop, averages: bool
) -> CudaLoss:
    (thread_per_label, group_per_row), plane = pair, loop.per_sample

    def launch(tiling: Tiling, scaling: tuple[object, ...], grad: object) -> np.ndarray:
        data = x.flat, grad, tuple(labels), plane, settings
        lanes = group_size(labels.n_classes // _CLASSES_PER_THREAD, MOST_THREADS) if plane == 1 else 1
        if lanes == 1:
            return tiling.sum(thread_per_label, scaling, labels.n_classes, *data)
        losses = tiling.device.vector(loop.samples)
        tiling.device.launch(
            group_per_row, loop.samples * lanes, lanes, tiling.width, scaling, losses, data, block=lanes
        )
        return tiling.sum(kernels.add_losses, scaling, 1, losses)

    return CudaLoss(x, loop, Reduction(averages), launch)


def _tiling(device: Device, loop: ReductionLoop) -> Tiling:
    if loop.cuda_tiling is None:
        loop.cuda_tiling = Tiling(device, loop.info, loop.samples, loop.per_sample)
    return loop.cuda_tiling


def _count(device: Device, loop: ReductionLoop, kernel: object, *data: object) -> None:
    tiling = _tiling(device, loop)
    loop.sums[DIVISOR:] = tiling.sum(kernel, tiling.scaling(), 1, *data)
