"""Where a call works: the GPU, the stream and the allocator of its input."""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from sparkdl_criteria.backend.cuda import driver
from sparkdl_criteria.backend.cuda.arrays import UserArray, interface_of
from sparkdl_criteria.backend.cuda.jit import SIMULATED, CUDADispatcher, DeviceNDArray, device_kernel
from sparkdl_criteria.core.checks import FLOAT64
from sparkdl_criteria.core.devices import DeviceArray

#: The threads of a block, unless a kernel has a reason for more.
THREADS = 256
# The numbers in a scratch buffer, which is 1 MiB. A call that needs more allocates its own.
_SCRATCH_SIZE = 2**17


class _Scratch(NamedTuple):
    array: object
    address: int
    #: It tells if a reset of the GPU's context has freed the memory.
    allocation_id: int | None


# For each GPU, the buffers that no call holds and no queued work uses. So any thread and stream may take one.
_spare_scratch: dict[int, collections.deque[_Scratch]] = collections.defaultdict(collections.deque)


@device_kernel
def copy(source: DeviceNDArray, target: DeviceNDArray) -> None:
    """Copy between arrays of one size, in any strides and types."""
    k = np.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x
    if k < target.size:
        target.flat[k] = source.flat[k]


@functools.cache
def _converted_type(convert: Callable[..., np.ndarray], dtype: np.dtype) -> np.dtype:
    return convert("", "", np.empty(0, dtype)).dtype


class Device:
    """The GPU, the stream and the allocator of a call's input, or else the given GPU."""

    def __init__(self, owner: str, input: UserArray | None, gpu: int | None = None) -> None:
        self._owner, self._input = owner, input
        gpu, self._stream = (input.gpu, input.stream) if input else (gpu, driver.LEGACY_STREAM)
        if (gpu or 0) >= driver.gpu_count():
            raise ValueError(
                f"{owner}: GPU {gpu or 0} is asked for, but numba finds {driver.gpu_count()}; check the driver, "
                "CUDA_VISIBLE_DEVICES, and that numba-cuda was installed for this version of CUDA"
            )
        self._is_stated = gpu is not None
        self._gpu: int = (gpu or 0) if self._is_stated or SIMULATED else int(cuda.get_current_device().id)

    def activate(self) -> contextlib.AbstractContextManager[object]:
        """The context in which `scratch`, `launch` and `download` may be called."""
        return driver.activated(self._gpu)

    def launch(self, kernel: CUDADispatcher, blocks: int, threads: int, *groups: tuple[object, ...]) -> None:
        """As `driver.launch`."""
        driver.launch(kernel, self._gpu, self._stream, blocks, threads, *groups)

    def download(self, array: DeviceArray) -> np.ndarray:
        """Wait for the work queued on the stream, and return the numbers as a vector."""
        return driver.download(array, self._stream)

    @contextlib.contextmanager
    def scratch(self, size: int, tables: list[np.ndarray]) -> Iterator[list[DeviceArray]]:
        """`size` uninitialised float64, then vectors of float64 or int64 that go to the GPU in one copy.

        The block must end with a `download`. After an error the memory may be in use, so it is not lent again.
        """
        filled = [table.view(FLOAT64) for table in tables if len(table)]
        total = size + sum(map(len, filled))
        buffer = self._take_scratch(total)
        address = buffer.address
        parts = [DeviceArray(address, (size,), FLOAT64, self, buffer)]
        address += 8 * size
        if filled:
            packed = np.concatenate(filled)
            driver.upload(packed, DeviceArray(address, packed.shape, FLOAT64, self, buffer), self._stream)
        for table in tables:
            parts.append(DeviceArray(address, table.shape, table.dtype, self, buffer))
            address += table.nbytes
        yield parts
        if total <= _SCRATCH_SIZE:
            _spare_scratch[self._gpu].append(buffer)

    def _take_scratch(self, size: int) -> _Scratch:
        if size > _SCRATCH_SIZE:
            array = self.new((size,), FLOAT64)
        else:
            with contextlib.suppress(IndexError):
                spare = _spare_scratch[self._gpu].pop()
                if spare.allocation_id is not None and driver.allocation_id(spare.address) == spare.allocation_id:
                    return spare
            array = cuda.device_array(_SCRATCH_SIZE, FLOAT64)
        address = interface_of(array)["data"][0]
        return _Scratch(array, address, driver.allocation_id(address))

    def new(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """An uninitialised array of the input's library, whose allocator is faster than the driver's."""
        library = self._input and self._input.library
        like: Any = self._input and self._input.array
        if library == "torch":
            return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
        if library == "cupy":
            with like.device:
                return sys.modules["cupy"].empty(shape, dtype)
        with self.activate():  # Our stream is only a handle, which a gradient could outlive.
            return cuda.device_array(shape, dtype, stream=like.stream if library == "numba" else 0)

    def wrap(self, array: Any, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        """An array that `new` has made, for a kernel."""
        return DeviceArray(interface_of(array)["data"][0], shape, dtype, self, array)

    def copy(self, source: UserArray, target: UserArray, wait: bool = False) -> None:
        """Copy between arrays of one size, in any strides and types."""
        if source.size:
            with self.activate():
                views, blocks = (source.view(), target.view()), max(-(-source.size // THREADS), driver.MIN_BLOCKS)
                copy.specialize(*views)[blocks, THREADS, driver.numba_stream(self._stream)](*views)
                if wait:
                    driver.wait(self._stream)

    def wait_for(self, array: UserArray) -> None:
        """Make another array of the caller safe to use on this stream."""
        if self._is_stated and array.gpu not in (None, self._gpu):
            raise ValueError(
                f"{self._owner}: {array.name} is on GPU {array.gpu} and the input on GPU {self._gpu}; move one of them"
            )
        if array.stream != self._stream:
            with self.activate():
                driver.wait(array.stream)

    def to_device(
        self, convert: Callable[..., np.ndarray], given: UserArray | None, owner: str, name: str, value: object
    ) -> Any:
        """`value`, which is `given` if it is on a GPU, in the type that `convert` would give it on the host."""
        if given is None:
            array = convert(owner, name, value)
            result = self.wrap(self.new((array.size,), array.dtype), array.shape, array.dtype)
            result.owner = result.owner, array
            if array.size:
                with self.activate():
                    driver.upload(array, result, self._stream)
            return result
        self.wait_for(given)
        dtype = _converted_type(convert, given.dtype)
        if given.strides is None and dtype == given.dtype:
            return DeviceArray(given.address, given.shape, dtype, self, given.array)
        flat = self.new((given.size,), dtype)
        self.copy(given, UserArray(owner, name, flat))
        return self.wrap(flat, given.shape, dtype)
