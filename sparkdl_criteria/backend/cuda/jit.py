"""The numba policy for the GPU, and how a formula written for the CPU is compiled for it."""

import functools
import importlib
import math
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numba import config, cuda

from sparkdl_criteria.backend.simd import intrinsics, vector_math

if TYPE_CHECKING:
    from numba.cuda.cudadrv.devicearray import DeviceNDArray
    from numba.cuda.dispatcher import CUDADispatcher
else:  # Only annotations name these, and the simulator has other classes.
    CUDADispatcher = DeviceNDArray = object

SIMULATED = bool(config.ENABLE_CUDASIM)
#: The most threads of a block.
MOST_THREADS = 1024
# Compiled, math's functions keep the float type and raise nothing. In the simulator only NumPy's do.
exp: Any = np.exp if SIMULATED else math.exp
log: Any = np.log if SIMULATED else math.log


if not SIMULATED and not hasattr(np, "row_stack"):
    # numba-cuda 0.30 registers this function, which NumPy 2.5 has removed, and so could compile nothing.
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]


def device_function(function: Callable[..., object]) -> Any:
    """For code that kernels call."""
    return cuda.jit(device=True)(function)


def device_kernel(function: Callable[..., object]) -> Any:
    """A block of `MOST_THREADS` can start only if they fit the 65,536 registers of a multiprocessor."""
    return cuda.jit(**{} if SIMULATED else {"max_registers": 65_536 // MOST_THREADS})(function)


_specialized: dict[tuple[object, ...], CUDADispatcher] = {}


def specialized(kernel: CUDADispatcher, gpu: int | None, arguments: tuple[object, ...]) -> CUDADispatcher:
    """`kernel` for arguments of these types, which numba would take longer to find than the launch takes."""
    if SIMULATED:
        return kernel
    if (key := (kernel, gpu, _type_key(arguments))) not in _specialized:
        _specialized[key] = kernel.specialize(*arguments)
    return _specialized[key]


def _type_key(value: object) -> object:
    return tuple(map(_type_key, value)) if type(value) is tuple else getattr(value, "_numba_type_", type(value))


@device_function
def _is_whole(number: float) -> bool:
    return number % 1 == 0


# The GPU's versions of functions that are written with the CPU's intrinsics.
_COUNTERPARTS = {id(vector_math.log): log, id(intrinsics.is_whole): _is_whole}


@functools.cache
def ported(helper: Callable[..., object]) -> Any:
    """A formula or `helper` as a device function. The helpers that it calls are ported with it."""
    function = getattr(helper, "py_func", helper)
    names = {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}
    for name, value in names.items():
        names[name] = _COUNTERPARTS.get(id(value)) or (ported(value) if hasattr(value, "py_func") else value)
    return device_function(types.FunctionType(function.__code__, {**names, "__name__": function.__module__}))
