"""The caller's arrays, whether they are numba's, CuPy's or PyTorch's."""

import math
import sys
from typing import Any

import numpy as np
from numba import cuda

from sparkdl_criteria.backend.cuda import driver
from sparkdl_criteria.backend.cuda.jit import SIMULATED, DeviceNDArray


def library_of(array: object) -> str | None:
    """The name of the module whose array this is: numba, torch or cupy."""
    if hasattr(type(array), "__cuda_ndarray__"):
        return "numba"
    for library, class_name in (("torch", "Tensor"), ("cupy", "ndarray")):
        if isinstance(array, getattr(sys.modules.get(library), class_name, ())):
            return library
    return None


def interface_of(array: Any) -> dict[str, Any]:
    """Its `__cuda_array_interface__`, which the simulator's arrays lack."""
    return array.__array_interface__ if SIMULATED else array.__cuda_array_interface__


class UserArray:
    """What `__cuda_array_interface__` tells of an array."""

    def __init__(self, owner: str, name: str, array: Any) -> None:
        self.name, self.library = name, library_of(array)
        self.array = array.detach() if self.library == "torch" else array
        try:
            if self.library == "cupy":
                with array.device:  # CuPy names the stream of the current device.
                    interface = interface_of(array)
            else:
                interface = interface_of(self.array)
        except AttributeError:
            raise TypeError(f"{owner}: {name} is {type(array)}, expected one dense array on the GPU") from None
        self._interface = interface
        self.shape, self.dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
        if interface.get("mask") is not None:
            raise TypeError(f"{owner}: {name} is a masked array; fill it with the value you mean")
        if self.dtype.kind not in "fiub":
            shown = getattr(array, "dtype", self.dtype)
            raise TypeError(f"{owner}: {name} holds {shown}, expected real numbers; convert it to float32")
        self.size, self.address, self.read_only = math.prod(self.shape), int(interface["data"][0]), interface["data"][1]
        # numba's interface calls a broadcast array contiguous.
        strides = array.strides if self.library == "numba" else interface.get("strides")
        #: In bytes, or None if it is C-contiguous.
        self.strides = strides if strides and not self._is_contiguous(strides) else None
        #: The number of its GPU. An empty array has no memory to tell by.
        self.gpu = driver.gpu_of(self.address) if self.size else None
        #: The handle of the stream on which its library works. PyTorch's interface does not tell.
        self.stream: int = (
            sys.modules["torch"].cuda.current_stream(array.device).cuda_stream
            if self.library == "torch"
            else interface.get("stream")
        ) or driver.LEGACY_STREAM

    @property
    def is_broadcast(self) -> bool:
        """Whether an axis repeats the same memory."""
        return bool(self.size and self.strides) and any(
            n > 1 and not step for n, step in zip(self.shape, self.strides or (), strict=True)
        )

    def overlaps(self, other: "UserArray") -> bool:
        """Whether the ranges of memory that the two span have a byte in common."""
        (low, high), (other_low, other_high) = self._span(), other._span()
        return bool(self.size and other.size) and low < other_high and other_low < high

    def view(self) -> DeviceNDArray:
        """numba's array of the same memory."""
        if SIMULATED:
            return self.array
        interface = {**self._interface, "strides": self.strides, "stream": None}
        return cuda.from_cuda_array_interface(interface, self.array, sync=False)

    def _is_contiguous(self, strides: tuple[int, ...]) -> bool:
        expected = self.dtype.itemsize
        for length, stride in zip(self.shape[::-1], strides[::-1], strict=True):
            if length != 1 and stride != expected:
                return False
            expected *= length
        return True

    def _span(self) -> tuple[int, int]:
        if self.strides is None:
            return self.address, self.address + self.size * self.dtype.itemsize
        offsets = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        before, after = sum(min(offset, 0) for offset in offsets), sum(max(offset, 0) for offset in offsets)
        return self.address + before, self.address + after + self.dtype.itemsize
