"""Telling that an array lives on a GPU, without loading CUDA."""

import dataclasses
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


@dataclasses.dataclass(frozen=True)
class DeviceArray:
    """A checked, contiguous array on a GPU, with as much of NumPy's interface as the checks of shapes need."""

    #: numba's vector of all its numbers.
    flat: Any
    shape: tuple[int, ...]
    #: The GPU and stream of the call, as a `backend.cuda.arrays.Device`.
    device: Any

    @property
    def dtype(self) -> np.dtype:
        """One that kernels are compiled for."""
        return self.flat.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: int) -> "DeviceArray":
        """The same memory, in a shape of the same size."""
        return DeviceArray(self.flat, shape, self.device)
