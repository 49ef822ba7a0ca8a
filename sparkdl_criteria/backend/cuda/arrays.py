"""The caller's arrays, stream and allocator, whether they are numba's, CuPy's or PyTorch's."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from sparkdl_criteria.backend.cuda.jit import SIMULATED, CUDADispatcher, DeviceNDArray, device_kernel, specialized
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.devices import DeviceArray, is_on_gpu

#: The threads of a block, unless a kernel has a reason for more.
THREADS = 256
# numba warns of smaller grids. Blocks without work end at once.
_MIN_BLOCKS = 1 if SIMULATED else 128
_LEGACY_STREAM = 1


@device_kernel
def copy(source: DeviceNDArray, target: DeviceNDArray) -> None:
    """Copy between arrays of one size, in any strides and types."""
    k = np.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x
    if k < target.size:
        target.flat[k] = source.flat[k]


def _is_from(library: str, class_name: str, array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get(library), class_name, ()))


def _is_numba_array(array: object) -> bool:
    return hasattr(array, "__cuda_ndarray__")


def _device_of(array: Any) -> contextlib.AbstractContextManager[object]:
    return array.device if _is_from("cupy", "ndarray", array) else contextlib.nullcontext()


@functools.cache
def _empty(dtype: np.dtype) -> DeviceNDArray:
    """It has no memory, so it serves on every GPU."""
    return cuda.device_array(0, dtype)


class UserArray:
    """What `__cuda_array_interface__` tells of an array."""

    def __init__(self, owner: str, name: str, array: Any) -> None:
        self.name, self.array = name, array.detach() if _is_from("torch", "Tensor", array) else array
        try:
            with _device_of(array):  # CuPy names the stream of the current device.
                self.interface = self.array.__array_interface__ if SIMULATED else self.array.__cuda_array_interface__
        except AttributeError:
            raise TypeError(f"{owner}: {name} is {type(array)}, expected one dense array on the GPU") from None
        self.shape, self.dtype = tuple(self.interface["shape"]), np.dtype(self.interface["typestr"])
        if self.interface.get("mask") is not None:
            raise TypeError(f"{owner}: {name} is a masked array; fill it with the value you mean")
        if self.dtype.kind not in "fiub":
            shown = getattr(array, "dtype", self.dtype)
            raise TypeError(f"{owner}: {name} holds {shown}, expected real numbers; convert it to float32")
        self.size, (self.address, self.read_only) = math.prod(self.shape), self.interface["data"]
        self._contiguous_strides = tuple(
            self.dtype.itemsize * math.prod(self.shape[k + 1 :]) for k in range(len(self.shape))
        )
        # numba's interface calls a broadcast array contiguous.
        self._strides = (
            array.strides if _is_numba_array(array) else self.interface.get("strides") or self._contiguous_strides
        )

    @property
    def is_contiguous(self) -> bool:
        """Whether it is C-contiguous."""
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self._strides, self._contiguous_strides, strict=True)
        )

    @property
    def is_broadcast(self) -> bool:
        """Whether an axis repeats the same memory."""
        return bool(self.size) and any(n > 1 and not step for n, step in zip(self.shape, self._strides, strict=True))

    @property
    def stream(self) -> int:
        """The handle of the stream on which its library works. PyTorch's interface does not tell."""
        if _is_from("torch", "Tensor", self.array):
            return sys.modules["torch"].cuda.current_stream(self.array.device).cuda_stream or _LEGACY_STREAM
        return self.interface.get("stream") or _LEGACY_STREAM

    @property
    def gpu(self) -> int | None:
        """The number of its GPU. An empty array has no memory to tell by."""
        if SIMULATED or not self.size:
            return None
        from cuda.bindings import driver

        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        failure, number = driver.cuPointerGetAttribute(attribute, self.address)
        return None if failure else int(number)

    def overlaps(self, other: "UserArray") -> bool:
        """Whether the ranges of memory that the two span have a byte in common."""
        (low, high), (other_low, other_high) = self._span(), other._span()
        return bool(self.size and other.size) and low < other_high and other_low < high

    def _span(self) -> tuple[int, int]:
        offsets = [(length - 1) * stride for length, stride in zip(self.shape, self._strides, strict=True)]
        before, after = sum(min(offset, 0) for offset in offsets), sum(max(offset, 0) for offset in offsets)
        return self.address + before, self.address + after + self.dtype.itemsize

    def view(self) -> DeviceNDArray:
        """numba's array of the same memory, which is a vector if that is contiguous."""
        if SIMULATED:
            return self.array.reshape(-1) if self.is_contiguous else self.array
        layout = {"shape": (self.size,), "strides": None} if self.is_contiguous else {"strides": self._strides}
        return cuda.from_cuda_array_interface({**self.interface, **layout, "stream": None}, self.array, sync=False)


class Device:
    """Where a call works: on the GPU, the stream and the allocator of its input, or else on the given GPU."""

    def __init__(self, owner: str, input: UserArray | None, gpu: int | None = None) -> None:
        self._owner = owner
        self._like: Any = input and input.array
        self._gpu, self._handle = (input.gpu, input.stream) if input else (gpu, _LEGACY_STREAM)
        count = len(cuda.gpus) if cuda.is_available() else 0
        if (self._gpu or 0) >= count:
            raise ValueError(
                f"{owner}: GPU {self._gpu or 0} is asked for, but numba finds {count}; check the driver, "
                "CUDA_VISIBLE_DEVICES, and that numba-cuda was installed for this version of CUDA"
            )
        with self.activate():
            self._stream = cuda.default_stream() if SIMULATED else cuda.external_stream(self._handle)

    def activate(self) -> contextlib.AbstractContextManager[object]:
        """The context in which the other methods may be called."""
        return contextlib.nullcontext() if self._gpu is None else cuda.gpus[self._gpu]

    def launch(self, kernel: CUDADispatcher, threads: int, *arguments: object, block: int = 0) -> None:
        """Start at least so many threads, in blocks of at least `THREADS`, with a shared float64 for each."""
        block, kernel = max(block, THREADS), specialized(kernel, self._gpu, arguments)
        kernel[max(-(-threads // block), _MIN_BLOCKS), block, self._stream, 8 * block](*arguments)

    def new(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """An uninitialised array of the input's library, whose allocator is faster than the driver's."""
        if _is_from("torch", "Tensor", self._like):
            return self._like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
        if _is_from("cupy", "ndarray", self._like):
            with _device_of(self._like):
                return sys.modules["cupy"].empty(shape, dtype)
        # Our stream is only a handle, which a gradient could outlive.
        return cuda.device_array(shape, dtype, stream=self._like.stream if _is_numba_array(self._like) else 0)

    def vector(self, size: int, dtype: np.dtype = checks.FLOAT64) -> DeviceNDArray:
        """An uninitialised buffer of one axis, for a kernel."""
        return UserArray(self._owner, "buffer", self.new((size,), dtype)).view() if size else _empty(dtype)

    def upload(self, array: np.ndarray) -> DeviceNDArray:
        """A vector with the numbers of a contiguous array."""
        vector = self.vector(array.size, array.dtype)
        if array.size:
            vector.copy_to_device(np.require(array.ravel(), requirements="W"), stream=self._stream)
        return vector

    def download(self, vector: DeviceNDArray) -> np.ndarray:
        """Copy to the host, after the work queued on the stream."""
        result = vector.copy_to_host(stream=self._stream)
        self.wait()
        return result

    def wait(self) -> None:
        """Wait for the work queued on the stream."""
        self._stream.synchronize()

    def wait_for(self, array: UserArray) -> None:
        """Make another array of the caller safe to use on this stream."""
        if None not in (array.gpu, self._gpu) and array.gpu != self._gpu:
            raise ValueError(
                f"{self._owner}: {array.name} is on GPU {array.gpu} and the input on GPU {self._gpu}; move one of them"
            )
        if array.stream != self._handle:
            cuda.external_stream(array.stream).synchronize()

    def to_device(self, convert: Callable[..., np.ndarray], owner: str, name: str, value: object) -> Any:
        """`value` as a `DeviceArray`, in the type that `convert` would give it on the host."""
        if not is_on_gpu(value):
            array = convert(owner, name, value)
            return DeviceArray(self.upload(array), array.shape, self)
        given = UserArray(owner, name, value)
        self.wait_for(given)
        dtype = convert(owner, name, np.empty(0, given.dtype)).dtype
        if given.is_contiguous and dtype == given.dtype:
            return DeviceArray(given.view(), given.shape, self)
        flat = self.vector(given.size, dtype)
        if given.size:
            self.launch(copy, given.size, given.view(), flat)
        return DeviceArray(flat, given.shape, self)
