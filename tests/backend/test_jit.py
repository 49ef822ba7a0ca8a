"""What kernels accept as arguments, and what they are compiled for."""

from typing import NamedTuple

import numpy as np
from numba.core.registry import cpu_target

from sparkdl_criteria.backend import jit
from sparkdl_criteria.backend.parallel import parallel_for
from sparkdl_criteria.backend.thread_pool import parallel_kernel


class Window(NamedTuple):
    size: int
    stride: int


class Geometry(NamedTuple):
    window: Window
    weights: np.ndarray
    pads: tuple[int, int]
    scale: float


@jit.helper
def weighted(geometry, k):
    return geometry.scale * geometry.weights[k] * geometry.window.size + geometry.window.stride - geometry.pads[1]


def test_a_kernel_reads_nested_named_tuples_by_field():
    kernel, weights = jit.kernel(lambda geometry: weighted(geometry, 1)), np.array([1.0, 5.0])
    assert kernel(Geometry(Window(3, 2), weights, (0, 1), 0.5)) == 8.5
    weights.flags.writeable = False
    assert kernel(Geometry(Window(3, 2), weights, (0, 1), 0.5)) == 8.5


def test_a_parallel_kernel_takes_named_tuples():
    @parallel_kernel
    def fill(chunk, start, stop, geometry, out):
        for k in range(start, stop):
            out[k] = weighted(geometry, k)

    weights = np.arange(1000.0)
    for chunks in (1, 7):
        out = np.zeros(1000)
        parallel_for(fill, 1000, chunks, Geometry(Window(3, 2), weights, (0, 1), 0.5), out)
        assert np.array_equal(out, 1.5 * weights + 1)


def test_the_toolchain_names_the_processor_that_numba_compiles_for():
    _, processor, features = cpu_target.target_context.codegen().magic_tuple()
    assert jit.toolchain().processor == processor
    assert jit.toolchain().features == tuple(flag[1:] for flag in features.split(",") if flag.startswith("+"))
