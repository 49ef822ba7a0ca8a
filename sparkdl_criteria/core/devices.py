"""Telling that an array lives on a GPU, without loading CUDA."""

import math
from typing import Any

import numpy as np


class Holder:
    """The base of `Sequences`, which are on a GPU if their values are."""

    __slots__ = ()
    _values: Any


def is_on_gpu(value: object) -> bool:
    """Whether the value or any member of it is on a GPU. A list that begins with a number is not searched."""
    if type(value) is np.ndarray:
        return False
    if isinstance(value, (list, tuple)):
        return bool(value) and not isinstance(value[0], (int, float, np.generic)) and any(map(is_on_gpu, value))
    if isinstance(value, Holder):
        return is_on_gpu(value._values)
    # A tensor that requires a gradient raises when asked for its interface, and numba's simulator has none.
    if getattr(value, "is_cuda", None) is True or hasattr(type(value), "__cuda_ndarray__"):
        return True
    return hasattr(value, "__cuda_array_interface__")


class DeviceArray:
    """A checked, contiguous array on a GPU, with as much of NumPy's interface as the checks of shapes need."""

    __slots__ = ("address", "device", "dtype", "ndim", "owner", "shape", "size")

    def __init__(self, address: int, shape: tuple[int, ...], dtype: np.dtype, device: Any, owner: object) -> None:
        self.address, self.shape, self.dtype = address, shape, dtype
        self.ndim, self.size = len(shape), math.prod(shape)
        #: The GPU and stream of the call, as a `backend.cuda.device.Device`.
        self.device = device
        #: What keeps the memory alive.
        self.owner = owner

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: int) -> "DeviceArray":
        """The same memory, in a shape of the same size."""
        return DeviceArray(self.address, shape, self.dtype, self.device, self.owner)

    def part(self, start: int, size: int) -> "DeviceArray":
        """A vector of `size` of its numbers, from `start` on."""
        return DeviceArray(self.address + start * self.dtype.itemsize, (size,), self.dtype, self.device, self.owner)
