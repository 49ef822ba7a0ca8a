"""The `BoundLoss` of a criterion on a GPU. Shapes, masks and totals are handled by the same code as on the CPU."""

import functools
from typing import Any

import numpy as np

from sparkdl_criteria.backend.cuda.arrays import Device, UserArray, copy
from sparkdl_criteria.backend.cuda.jit import MOST_THREADS
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.devices import DeviceArray, is_on_gpu
from sparkdl_criteria.core.sequences import describe_shape, like, same_layout, values_of
from sparkdl_criteria.core.tables import is_table
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.cuda import kernels
from sparkdl_criteria.criteria.engine.cuda.tiles import Tiling, group_size
from sparkdl_criteria.criteria.engine.formulas import one_array
from sparkdl_criteria.criteria.engine.loops import CountedWork
from sparkdl_criteria.criteria.engine.totals import DIVISOR, SUM, Reduction

# A thread of a group takes at least so many classes of its row.
_CLASSES_PER_THREAD = 4


class Call(BoundLoss):
    """A criterion bound to the caller's arrays, which are brought to the GPU if they are not there yet."""

    on_gpu = True

    def __init__(self, criterion: Any, input: Any, target: Any, frame: BatchInfo, gpu: int | None) -> None:
        owner = self._owner = criterion._name
        target = target[0] if is_table(target) and len(target) == 1 else target
        self._given = [values_of(input), values_of(target)]
        first = UserArray(owner, "input", self._given[0]) if is_on_gpu(input) else None
        place = self._place = Device(owner, first, gpu)
        with place.entered():
            self.input = one_array(owner, "input", input, functools.partial(place.taken, checks.floats), frame)
            target = one_array(owner, "target", target, functools.partial(place.taken, checks.targets), frame)
            self._inner = criterion._work(self.input, target, frame)
        self.totals = self._inner.totals

    def new_grad_input(self) -> Any:
        """An array of the input's library."""
        x = values_of(self.input)
        with self._place.entered():
            return like(self.input, self._place.new(x.shape, x.dtype))

    def check_out(self, out: Any) -> None:
        """Refuse an `out` that cannot take the gradient."""
        owner, x = self._owner, values_of(self.input)
        if not is_on_gpu(out):
            raise TypeError(f"{owner}: out is {out!r:.60}, expected an array on the GPU like the input")
        room = UserArray(owner, "out", values_of(out))
        form = like(out, np.broadcast_to(0, room.shape))
        if not same_layout(form, like(self.input, np.broadcast_to(0, x.shape))) or room.dtype != x.dtype:
            raise ValueError(
                f"{owner}: out is {room.dtype} of shape {describe_shape(form)}, "
                f"expected {x.dtype} of shape {describe_shape(self.input)} like the input"
            )
        if room.read_only or room.is_broadcast:
            raise ValueError(f"{owner}: out is read-only or broadcast; pass a writable array with memory of its own")
        if any(room.overlaps(UserArray(owner, "input", own)) for own in self._given if is_on_gpu(own)):
            raise ValueError(f"{owner}: out overlaps the input or the target; pass a separate array")

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None, add: bool = False) -> None:
        """All is finished when this returns, so the gradient can be used on any stream."""
        place = self._place
        with place.entered():
            if coefficients is None:
                self._inner.run()
                return
            room = UserArray(self._owner, "out", values_of(gradient))
            place.admit(room)
            flat = room.view() if room.is_contiguous else place.vector(room.size, room.dtype)
            slopes: Any = DeviceArray(flat, values_of(self.input).shape, place)
            self._inner.run(coefficients, like(self.input, slopes))
            if room.size and not room.is_contiguous:
                place.launch(copy, room.size, flat, room.view())
                place.wait()

    def group_offsets(self) -> list[np.ndarray]:
        """Those of the criterion."""
        return self._inner.group_offsets()


class _TiledWork(CountedWork):
    def __init__(self, rule: Reduction, x: DeviceArray, frame: BatchInfo, samples: int, width: int) -> None:
        super().__init__(rule, x, frame, samples, width)
        self._tiling = Tiling(x.place, frame, samples, width) if x.size else None

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None, add: bool = False) -> None:
        if tiling := self._tiling:
            slopes = tiling.place.vector(0, self.input.dtype) if gradient is None else values_of(gradient).flat
            self._table[SUM] = self._sums(tiling, tiling.scaling(coefficients[0] if coefficients else None), slopes)[0]

    def _count_with(self, kernel: Any, *data: Any) -> None:
        if tiling := self._tiling:
            self._table[DIVISOR:] = tiling.sum(kernel, tiling.scaling(), 1, *data)

    def _sums(self, tiling: Tiling, scaling: Any, slopes: Any) -> np.ndarray:
        raise NotImplementedError


class PointwiseWork(_TiledWork):
    """For a formula of one input and one target."""

    def __init__(self, criterion: Any, x: Any, y: Any, frame: BatchInfo, samples: int, width: int) -> None:
        super().__init__(criterion._rule(), x, frame, samples, width)
        self._kernel, self._y, self._mask = kernels.pointwise(criterion.formula), y.flat, frame.padding_for(y)
        if self._mask[0]:
            self._count_with(kernels.count_unpadded, y.flat, self._mask[1])
        else:
            self.count_all(width)

    def _sums(self, tiling: Tiling, scaling: Any, slopes: Any) -> np.ndarray:
        return tiling.sum(self._kernel, scaling, 1, self.input.flat, self._y, slopes, *self._mask)


class LabelWork(_TiledWork):
    """For negative log-likelihood and cross entropy. No kernel uses a label before all have been checked."""

    _settings: Any

    def __init__(self, criterion: Any, x: Any, y: Any, frame: BatchInfo, layout: tuple[int, ...], weights: Any) -> None:
        (samples, classes, self._plane), place = layout, x.place
        super().__init__(Reduction(criterion.size_average), x, frame, samples, self._plane)
        coding = float(criterion.index_base), float(criterion._ignored()), *frame.padding_for(y)
        self._labels = y.flat, coding, classes, place.upload(weights)
        self._count_with(kernels.count_labels, *self._labels)
        if np.isnan(self._table[DIVISOR]).any():
            self._refuse_bad_label(criterion, y)
        if hasattr(criterion, "label_smoothing"):
            kept, shared, shares = criterion._smoothing(classes, weights) or (1.0, 0.0, np.empty(0))
            self._kernels, self._settings = kernels.cross_entropy, (kept, shared, place.upload(shares))
        else:
            self._kernels, self._settings = kernels.likelihood, getattr(criterion, "logProbAsInput", True)

    def _refuse_bad_label(self, criterion: Any, y: DeviceArray) -> None:
        place, first = y.place, y.place.upload(np.array([y.size]))
        place.launch(kernels.find_bad_label, y.size, self._labels, first)
        if (bad := int(place.download(first)[0])) < y.size:
            shown = np.broadcast_to(place.download(y.flat[bad : bad + 1])[0], y.shape)
            raise criterion._bad_label(shown, bad, self._labels[2], self._frame)

    def _sums(self, tiling: Tiling, scaling: Any, slopes: Any) -> np.ndarray:
        data, classes = (self.input.flat, slopes, self._labels, self._plane, self._settings), self._labels[2]
        lanes = group_size(classes // _CLASSES_PER_THREAD, MOST_THREADS) if self._plane == 1 else 1
        if lanes == 1:
            return tiling.sum(self._kernels[0], scaling, classes, *data)
        losses = tiling.place.vector(self._samples)
        tiling.place.launch(
            self._kernels[1], self._samples * lanes, lanes, tiling.width, scaling, losses, data, block=lanes
        )
        return tiling.sum(kernels.add_losses, scaling, 1, losses)
