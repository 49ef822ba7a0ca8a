"""Which of three ways computes a pass of a convolution of images or volumes.

`direct.py` has its vectors along the cells, and `indirect.py` along the channels. A pass takes the one that leaves
fewer lanes unused. `im2col.py` serves groups, samples too large to copy, and passes that would leave most lanes unused.
"""

import functools
import math

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.simd.intrinsics import accumulate
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.layers.convolution import im2col, indirect, panels
from sparkdl_criteria.layers.convolution.direct import Layout
from sparkdl_criteria.layers.convolution.im2col import Geometry

DIRECT, INDIRECT, IM2COL = "direct", "indirect", "im2col"
# The most numbers in the padded copies of a sample, and the most cells, for which a table of offsets is kept.
_MAX_DIRECT_COPY, _MAX_INDIRECT_COPY, _MAX_INDIRECT_CELLS = 1 << 20, 1 << 22, 1 << 17
# The efficiencies below which unfolding is faster. That must first copy each window, but computes no useless lane.
_MIN_DIRECT, _MIN_INDIRECT = 0.08, 0.35
# For the weight's gradient, the direct route must add up the lanes of each sum.
_DIRECT_WEIGHT_GRAD = 0.75


def forward(geometry: Geometry, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """As `im2col.forward`."""
    route = _routes(geometry, weight.shape, x.dtype)[0]
    if route == DIRECT:
        return _layout(geometry).convolve(_by_sample(x, geometry), _as_filters(weight, geometry), bias)
    if route == INDIRECT:
        return indirect.forward(geometry, _by_sample(x, geometry), _as_filters(weight, geometry), bias)
    return im2col.forward(geometry, x, weight, bias)


def backward(
    geometry: Geometry,
    x: np.ndarray,
    weight: np.ndarray,
    grad_output: np.ndarray,
    needs_input_grad: bool,
    needs_weight_grad: bool,
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """As `im2col.backward`."""
    (_, for_input, for_weight), grad_input, grad_weight = _routes(geometry, weight.shape, x.dtype), None, None
    samples, grad = _by_sample(x, geometry), _by_sample(grad_output, geometry)
    if needs_weight_grad and for_weight == DIRECT:
        grad_weight = _layout(geometry).weight_grad(samples, grad, _as_filters(weight, geometry).shape)
    elif needs_weight_grad and for_weight == INDIRECT:
        grad_weight = indirect.weight_grad(geometry, samples, np.ascontiguousarray(grad_output))
    # Only im2col keeps a NaN of the input out of the weight's gradient where `grad_output` is 0.
    if grad_weight is not None and not np.isfinite(grad_weight.sum()):
        grad_weight = None
    if needs_input_grad and for_input == DIRECT:
        flipped, no_bias = _as_filters(weight, geometry)[..., ::-1, ::-1, ::-1], np.zeros(geometry.channels, x.dtype)
        grad_input = _layout(geometry).reversed.convolve(grad, flipped.swapaxes(0, 1), no_bias).reshape(x.shape)
    elif needs_input_grad and for_input == INDIRECT:
        grad_input = indirect.input_grad(geometry, grad, _as_filters(weight, geometry)).reshape(x.shape)
    missing = needs_input_grad and grad_input is None, needs_weight_grad and grad_weight is None
    if any(missing):
        unfolded = im2col.backward(geometry, x, weight, grad_output, *missing)
        return unfolded[0] if missing[0] else grad_input, unfolded[1] if missing[1] else grad_weight
    return grad_input, grad_weight


def bias_grad(grad_output: np.ndarray) -> np.ndarray:
    """The sum of each channel of [samples, channels, cells]."""
    samples, channels, cells = grad_output.shape
    sums, rows = np.empty(samples * channels), grad_output.reshape(samples * channels, cells)
    parallel.parallel_for(_row_sums, len(rows), parallel.chunk_count(len(rows), cells), rows, sums)
    return sums.reshape(samples, channels).sum(axis=0)


@parallel_kernel
def _row_sums(_: int, start: int, stop: int, rows: np.ndarray, sums: np.ndarray) -> None:
    for k in range(start, stop):
        total, row = 0.0, rows[k]
        for cell in range(len(row)):
            total = accumulate(total, row[cell])
        sums[k] = total


@functools.lru_cache(maxsize=64)
def _routes(geometry: Geometry, weight_shape: tuple[int, ...], dtype: np.dtype) -> tuple[str, str, str]:
    """Those of the output, of the input's gradient and of the weight's. They do not depend on the size of the batch."""
    (groups, outputs, _), inputs, layout = weight_shape, geometry.channels, _layout(geometry)
    padded = math.prod(map(sum, zip(geometry.sizes, geometry.window, geometry.pads, geometry.pads, strict=True)))
    copied = max(inputs * padded, outputs * padded // math.prod(geometry.strides))
    is_indirect = groups == 1 and copied <= _MAX_INDIRECT_COPY and padded <= _MAX_INDIRECT_CELLS
    is_direct = groups == 1 and max(geometry.strides) == 1 and min(layout.reversed.pads) >= 0
    is_direct = is_direct and layout.pitch * (inputs + outputs) <= _MAX_DIRECT_COPY

    def best(cells: Layout, channels: int, factor: float = 1) -> str:
        along_cells = factor * cells.efficiency(channels) if is_direct else 0
        along_channels = panels.efficiency(channels, dtype) if is_indirect else 0
        if along_channels >= max(along_cells, _MIN_INDIRECT):
            return INDIRECT
        return DIRECT if along_cells >= _MIN_DIRECT else IM2COL

    return best(layout, outputs), best(layout.reversed, inputs), best(layout, outputs, _DIRECT_WEIGHT_GRAD)


def _layout(geometry: Geometry) -> Layout:
    return Layout(geometry.sizes, geometry.window, geometry.pads, geometry.outputs)


def _by_sample(array: np.ndarray, geometry: Geometry) -> np.ndarray:
    return array.reshape(geometry.samples, array.size // max(geometry.samples, 1))


def _as_filters(weight: np.ndarray, geometry: Geometry) -> np.ndarray:
    """The weight of one group as [outputs, inputs, depth, height, width]."""
    return weight.reshape(-1, geometry.channels, *geometry.window)
