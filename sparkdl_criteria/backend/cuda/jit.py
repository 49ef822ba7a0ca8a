"""The numba policy for the GPU, and how a formula written for the CPU is compiled for it."""

import functools
import importlib
import math
import re
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numba
import numpy as np
from numba import config, cuda

from sparkdl_criteria.backend.simd import intrinsics, vector_math

if TYPE_CHECKING:
    from numba.cuda.cudadrv.devicearray import DeviceNDArray
    from numba.cuda.dispatcher import CUDADispatcher
else:  # Only annotations name these, and the simulator has other classes.
    CUDADispatcher = DeviceNDArray = object

#: An address that a kernel indexes. In the simulator it is an array, which checks the bounds.
Pointer = np.ndarray
#: For each tuple that a kernel takes, the dtype of each pointer and the class of each number.
Kinds = tuple[tuple[np.dtype | type, ...], ...]

SIMULATED = bool(config.ENABLE_CUDASIM)
#: The most threads of a block.
MOST_THREADS = 1024
# Such a block can start only if its threads fit the 65,536 registers of a multiprocessor.
_MOST_REGISTERS = 65_536 // MOST_THREADS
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
    """For code that the host starts."""
    return cuda.jit(**{} if SIMULATED else {"max_registers": _MOST_REGISTERS})(function)


def signature_of(kinds: Kinds) -> tuple[object, ...]:
    """numba's types for tuples of pointers and numbers. Each has 8 bytes, so a flag must be given as an `int`."""
    numbers: dict[object, object] = {int: numba.int64, float: numba.float64}

    def numba_type(kind: np.dtype | type) -> object:
        return numba.types.CPointer(numba.from_dtype(kind)) if isinstance(kind, np.dtype) else numbers[kind]

    return tuple(numba.types.Tuple([numba_type(kind) for kind in group]) for group in kinds)


@functools.cache
def compiled(kernel: CUDADispatcher, gpu: int, kinds: Kinds) -> object:
    """`kernel` for the GPU of this number, which must be the current one. Each member of a tuple is a parameter.

    These are the steps that numba takes, but the result can be launched without its work on each argument.
    """
    from cuda import core  # The simulator needs none of NVIDIA's packages.

    major, minor = cuda.get_current_device().compute_capability
    ptx, _ = cuda.compile_ptx(kernel.py_func, signature_of(kinds), cc=(major, minor))
    (name,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    options = core.LinkerOptions(arch=f"sm_{major}{minor}", max_register_count=_MOST_REGISTERS)
    return core.Linker(core.ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin").get_kernel(name)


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
