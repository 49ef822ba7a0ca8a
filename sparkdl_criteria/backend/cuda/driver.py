"""Launches, copies and waits, on addresses and stream handles. In the simulator the addresses are the host's.

They go through NVIDIA's cuda.core and cuda.bindings, as numba's do. numba's own device arrays and launches take
several times as many Python calls: see benchmarks/gpu_host.py.
"""

import contextlib
import ctypes
import functools
from typing import Any

import numpy as np
from numba import cuda

from sparkdl_criteria.backend.cuda.jit import SIMULATED, CUDADispatcher, compiled
from sparkdl_criteria.core.devices import DeviceArray

if not SIMULATED:  # The simulator needs none of NVIDIA's packages.
    from cuda import core
    from cuda.bindings import driver

LEGACY_STREAM = 1
#: numba warns of smaller grids. Blocks without work end at once.
MIN_BLOCKS = 1 if SIMULATED else 128


@functools.cache
def gpu_count() -> int:
    """How many GPUs numba can use."""
    return len(cuda.gpus) if cuda.is_available() else 0


def activated(gpu: int) -> contextlib.AbstractContextManager[object]:
    """Make the GPU's primary context the current one for a while, unless it is already."""
    is_current = SIMULATED or int(driver.cuCtxGetCurrent()[1]) == _primary_context(gpu)
    return contextlib.nullcontext() if is_current else cuda.gpus[gpu]


@functools.cache
def _primary_context(gpu: int) -> int:
    with cuda.gpus[gpu]:
        return int(driver.cuCtxGetCurrent()[1])


def gpu_of(address: int) -> int | None:
    """The number of the GPU that holds an address, if one does."""
    if SIMULATED:
        return None
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    failure, number = driver.cuPointerGetAttribute(attribute, address)
    return None if failure else int(number)


def allocation_id(address: int) -> int | None:
    """A number that no other allocation of the process ever has, or None if the address is not allocated."""
    if SIMULATED:
        return address
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
    failure, number = driver.cuPointerGetAttribute(attribute, address)
    return None if failure else int(number)


def launch(kernel: CUDADispatcher, gpu: int, stream: int, blocks: int, threads: int, *groups: tuple[Any, ...]) -> None:
    """Start at least so many blocks, with a shared float64 for each thread.

    The kernel takes flat tuples of `int`s, `float`s and `DeviceArray`s, which arrive as pointers. The caller keeps
    those alive until it has waited.
    """
    blocks = max(blocks, MIN_BLOCKS)
    if SIMULATED:
        arguments = [tuple(_on_host(a) if type(a) is DeviceArray else a for a in group) for group in groups]
        kernel[blocks, threads, 0, 8 * threads](*arguments)
        return
    kinds: Any = tuple([tuple([a.dtype if type(a) is DeviceArray else type(a) for a in group]) for group in groups])
    parameters = [a.address if type(a) is DeviceArray else a for group in groups for a in group]
    config = core.LaunchConfig(grid=blocks, block=threads, shmem_size=8 * threads)
    core.launch(core.Stream.from_handle(stream), config, compiled(kernel, gpu, kinds), *parameters)


def numba_stream(handle: int) -> object:
    """numba's object for a stream, which does not own it."""
    return 0 if SIMULATED else cuda.external_stream(handle)


def upload(source: np.ndarray, target: DeviceArray, stream: int) -> None:
    """Queue a copy of a contiguous array to one of its size and type. The caller keeps both alive until it waits."""
    if SIMULATED:
        _on_host(target)[:] = source.ravel()
    else:
        _check(driver.cuMemcpyHtoDAsync(target.address, source.ctypes.data, source.nbytes, stream))


def download(source: DeviceArray, stream: int) -> np.ndarray:
    """Wait for the work queued on the stream, and return the numbers as a vector."""
    if SIMULATED:
        return _on_host(source).copy()
    result = np.empty(source.size, source.dtype)
    _check(driver.cuMemcpyDtoHAsync(result, source.address, result.nbytes, stream))
    wait(stream)
    return result


def wait(stream: int) -> None:
    """Wait for the work queued on the stream."""
    if not SIMULATED:
        _check(driver.cuStreamSynchronize(stream))


def _check(result: tuple[Any]) -> None:
    if result[0]:
        raise RuntimeError(f"CUDA: a copy or an earlier kernel failed with {result[0].name}")


def _on_host(array: DeviceArray) -> np.ndarray:
    memory = (ctypes.c_char * (array.size * array.dtype.itemsize)).from_address(array.address)
    return np.frombuffer(memoryview(memory), array.dtype) if array.size else np.empty(0, array.dtype)
