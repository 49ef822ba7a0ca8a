"""Bringing a caller's arrays to the GPU, and the gradient back in the caller's own array type."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sparkdl_criteria.backend.cuda.arrays import Device, UserArray, copy
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.devices import DeviceArray, is_on_gpu
from sparkdl_criteria.core.sequences import describe_shape, like, same_layout, values_of
from sparkdl_criteria.core.tables import Activity, is_table
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.operands import one_array


class DeviceLoss(BoundLoss):
    """Turns input and target into `DeviceArray`s, and binds those with the criterion's usual `_bind`."""

    def __init__(self, owner: str, bind: Callable[..., BoundLoss], input: Any, target: Any, info: BatchInfo) -> None:
        target = target[0] if is_table(target) and len(target) == 1 else target
        self._owner, self._given = owner, [values_of(input), values_of(target)]
        first = UserArray(owner, "input", self._given[0]) if is_on_gpu(input) else None
        device = self._device = Device(owner, first, info.gpu)
        with device.activate():
            self.input = one_array(
                owner, "input", input, functools.partial(device.to_device, checks.floats), info.batched
            )
            target = one_array(
                owner, "target", target, functools.partial(device.to_device, checks.targets), info.batched
            )
            self._inner = bind(self.input, target, info._replace(gpu=None))
        self.totals = self._inner.totals

    def new_grad_input(self) -> Activity:
        """An array of the input's library."""
        x = values_of(self.input)
        with self._device.activate():
            return like(self.input, self._device.new(x.shape, x.dtype))

    def check_out(self, owner: str, target: object, out: Any) -> bool:
        x = values_of(self.input)
        if not is_on_gpu(out):
            raise TypeError(f"{owner}: out is {out!r:.60}, expected an array on the GPU like the input")
        array = UserArray(owner, "out", values_of(out))
        form = like(out, np.broadcast_to(0, array.shape))
        if not same_layout(form, like(self.input, np.broadcast_to(0, x.shape))) or array.dtype != x.dtype:
            raise ValueError(
                f"{owner}: out is {array.dtype} of shape {describe_shape(form)}, "
                f"expected {x.dtype} of shape {describe_shape(self.input)} like the input"
            )
        if array.read_only or array.is_broadcast:
            raise ValueError(f"{owner}: out is read-only or broadcast; pass a writable array with memory of its own")
        if any(array.overlaps(UserArray(owner, "input", given)) for given in self._given if is_on_gpu(given)):
            raise ValueError(f"{owner}: out overlaps the input or the target; pass a separate array")
        return True

    def run(self, grad_scales: GradScales | None = None, grad_input: Any = None, accumulate: bool = False) -> None:
        """All kernels have finished when this returns, so the gradient can be used on any stream."""
        device = self._device
        with device.activate():
            if grad_scales is None:
                self._inner.run()
                return
            out = UserArray(self._owner, "out", values_of(grad_input))
            device.wait_for(out)
            flat = out.view() if out.is_contiguous else device.vector(out.size, out.dtype)
            grad: Any = DeviceArray(flat, values_of(self.input).shape, device)
            self._inner.run(grad_scales, like(self.input, grad))
            if out.size and not out.is_contiguous:
                device.launch(copy, out.size, flat, out.view())
                device.wait()

    def group_offsets(self) -> list[np.ndarray]:
        return self._inner.group_offsets()
