"""Arithmetic on float arrays of one shape and type. Unlike NumPy's, it uses the threads and streams large results."""

from collections.abc import Callable

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper, named_after
from sparkdl_criteria.backend.simd.intrinsics import scratch
from sparkdl_criteria.backend.simd.streaming import BUFFER_STEP, finish_streams, is_large, stream
from sparkdl_criteria.backend.thread_pool import parallel_kernel


def _elementwise(formula: Callable[[float, float], float]) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Turn a formula of two numbers into a function of two arrays."""
    compiled = helper(formula)

    @parallel_kernel
    @named_after(formula)
    def apply(_: int, start: int, stop: int, first: np.ndarray, second: np.ndarray, result: np.ndarray) -> None:
        buffer, buffered = scratch(BUFFER_STEP, result), is_large(result)
        for at in range(start, stop, BUFFER_STEP):
            a, b = first[at : min(at + BUFFER_STEP, stop)], second[at:]
            out = buffer if buffered else result[at:]
            for k in range(len(a)):
                out[k] = compiled(a[k], b[k])
            if buffered:
                stream(buffer, result[at : at + len(a)], (a, b), BUFFER_STEP)
        finish_streams()

    def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        y = np.empty(a.shape, a.dtype)
        parallel.parallel_for(apply, y.size, parallel.chunk_count(y.size, 1), a.ravel(), b.ravel(), y.ravel())
        return y

    return run


@_elementwise
def difference(a: float, b: float) -> float:
    """a - b"""
    return a - b


@_elementwise
def product(a: float, b: float) -> float:
    """a * b"""
    return a * b


@_elementwise
def _negative(a: float, _: float) -> float:
    return -a


@_elementwise
def _same(a: float, _: float) -> float:
    return a


def negative(a: np.ndarray) -> np.ndarray:
    """-a"""
    return _negative(a, a)


def copied(a: np.ndarray) -> np.ndarray:
    """A contiguous copy of any array. NumPy makes those too small to share between threads."""
    return _same(a, a) if a.size >= parallel.PYTHON_GRAIN and a.dtype in (np.float32, np.float64) else a.copy()
