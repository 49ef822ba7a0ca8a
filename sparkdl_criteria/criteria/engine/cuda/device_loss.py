"""Bringing a caller's arrays to the GPU, and the gradient back in the caller's own array type."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sparkdl_criteria.backend.cuda.arrays import UserArray
from sparkdl_criteria.backend.cuda.device import Device
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.devices import DeviceArray, is_on_gpu
from sparkdl_criteria.core.sequences import Sequences, describe_shape, like, same_layout, values_of
from sparkdl_criteria.core.tables import Activity, is_table
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.operands import one_array


class DeviceLoss(BoundLoss):
    """Turns input and target into `DeviceArray`s, and binds those with the criterion's usual `_bind`.

    All kernels have finished when a call returns, so the gradient can be used on any stream.
    """

    def __init__(self, owner: str, bind: Callable[..., BoundLoss], input: Any, target: Any, info: BatchInfo) -> None:
        target = target[0] if is_table(target) and len(target) == 1 else target
        x = UserArray(owner, "input", values_of(input)) if info.gpu is None or is_on_gpu(input) else None
        y = UserArray(owner, "target", values_of(target)) if is_on_gpu(target) else None
        device = Device(owner, x, info.gpu)
        self._owner, self._device, self._given = owner, device, (x, y)
        self._out: UserArray | None = None
        self.input = one_array(
            owner, "input", input, functools.partial(device.to_device, checks.floats, x), info.batched
        )
        target = one_array(
            owner, "target", target, functools.partial(device.to_device, checks.targets, y), info.batched
        )
        self._inner = bind(self.input, target, info if info.gpu is None else info._replace(gpu=None))
        self.totals = self._inner.totals

    def new_grad_input(self) -> Activity:
        """An array of the input's library."""
        x = values_of(self.input)
        return like(self.input, self._device.new(x.shape, x.dtype))

    def check_out(self, owner: str, target: object, out: Any) -> bool:
        x = values_of(self.input)
        if not is_on_gpu(out):
            raise TypeError(f"{owner}: out is {out!r:.60}, expected an array on the GPU like the input")
        array = self._out = UserArray(owner, "out", values_of(out))
        form = like(out, self._with_layout(array))
        has_lengths = isinstance(form, Sequences) or isinstance(self.input, Sequences)
        if not (same_layout(form, self.input) if has_lengths else array.shape == x.shape) or array.dtype != x.dtype:
            raise ValueError(
                f"{owner}: out is {array.dtype} of shape {describe_shape(form)}, "
                f"expected {x.dtype} of shape {describe_shape(self.input)} like the input"
            )
        if array.read_only or array.is_broadcast:
            raise ValueError(f"{owner}: out is read-only or broadcast; pass a writable array with memory of its own")
        if any(given and array.overlaps(given) for given in self._given):
            raise ValueError(f"{owner}: out overlaps the input or the target; pass a separate array")
        self._device.wait_for(array)
        return True

    def run(self, grad_scales: GradScales | None = None, grad_input: Any = None, accumulate: bool = False) -> None:
        """The loss alone. No divisor is known before this, so a gradient comes only from `loss_and_grad`."""
        if grad_scales is not None:
            raise NotImplementedError(f"{self._owner}: on a GPU, only a batch's own divisors scale its gradient")
        self._inner.run()

    def _run_alone(self, grad_input: Any) -> None:
        device, x, out = self._device, values_of(self.input), self._out
        # The kernel derives the scales, so it is given the reductions in their place.
        reductions: Any = self.totals._reductions
        if out is not None and out.strides is None:
            self._inner.run(reductions, like(self.input, self._with_layout(out)))
            return
        array = values_of(grad_input) if out is None else device.new((x.size,), x.dtype)
        grad: Any = device.wrap(array, x.shape, x.dtype)
        self._inner.run(reductions, like(self.input, grad))
        if out is not None:
            device.copy(UserArray(self._owner, "gradient", array), out, wait=True)

    def _with_layout(self, array: UserArray) -> Any:
        """Its address and shape, which a kernel can use only if it is contiguous."""
        return DeviceArray(array.address, array.shape, array.dtype, self._device, array.array)

    def group_offsets(self) -> list[np.ndarray]:
        return self._inner.group_offsets()
