"""Upsampling by repeating steps, pixels or voxels. All ranks are the volumetric case, with axes of length one."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.copying import copy_row, fill_row
from sparkdl_criteria.backend.simd.streaming import finish_streams
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.thread_pool import ParallelKernel, parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, like, values_of
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.batches import float_values
from sparkdl_criteria.layers.shapes import checked_format, checked_planes, rank_of

_MAX_FACTOR = 1 << 16


class _Grid(NamedTuple):
    """The input as rows of [width, channels], of which `height` make a plane, and the factor of each axis."""

    height: int
    width: int
    channels: int
    depth_factor: int
    height_factor: int
    width_factor: int


@helper
def _output_row(grid: _Grid, plane: int, row: int, down: int, deep: int) -> int:
    """Where one of the copies of an input row starts."""
    number = ((plane * grid.depth_factor + deep) * grid.height + row) * grid.height_factor + down
    return number * grid.width * grid.width_factor * grid.channels


@helper
def _widen(grid: _Grid, x: np.ndarray, at: int, y: np.ndarray, to: int) -> None:
    channels, factor = grid.channels, grid.width_factor
    if channels > 1:
        for w in range(grid.width):
            for copy in range(factor):
                copy_row(x, at + w * channels, channels, y, to + (w * factor + copy) * channels)
    elif factor == 2:  # As a constant, the usual factor vectorises.
        row, out = x[at:], y[to:]
        for w in range(grid.width):
            out[2 * w] = out[2 * w + 1] = row[w]
    else:
        for w in range(grid.width):
            fill_row(x[at + w], factor, y, to + w * factor)


@helper
def _add_narrowed(grid: _Grid, wide: np.ndarray, row: np.ndarray) -> None:
    """The transpose of `_widen`."""
    channels, factor = grid.channels, grid.width_factor
    if channels > 1:
        for w in range(grid.width):
            for copy in range(factor):
                pixel, part = row[w * channels :], wide[(w * factor + copy) * channels :]
                for c in range(channels):
                    pixel[c] += part[c]
    elif factor == 2:
        for w in range(grid.width):
            row[w] += wide[2 * w] + wide[2 * w + 1]
    else:
        for copy in range(factor):
            for w in range(grid.width):
                row[w] += wide[np.uintp(w * factor + copy)]


@parallel_kernel
def _upsample_forward(_: int, start: int, stop: int, grid: _Grid, x: np.ndarray, y: np.ndarray) -> None:
    plane, row, size = start // grid.height, start % grid.height, grid.width * grid.channels
    for k in range(start, stop):
        for deep in range(grid.depth_factor):
            for down in range(grid.height_factor):
                _widen(grid, x, k * size, y, _output_row(grid, plane, row, down, deep))
        plane, row = (plane + 1, 0) if row + 1 == grid.height else (plane, row + 1)
    finish_streams()


@parallel_kernel
def _upsample_backward(_: int, start: int, stop: int, grid: _Grid, grad: np.ndarray, grad_output: np.ndarray) -> None:
    plane, row, size = start // grid.height, start % grid.height, grid.width * grid.channels
    for k in range(start, stop):
        sums = grad[k * size : (k + 1) * size]
        fill_row(ZERO, size, sums, 0)
        for deep in range(grid.depth_factor):
            for down in range(grid.height_factor):
                _add_narrowed(grid, grad_output[_output_row(grid, plane, row, down, deep) :], sums)
        plane, row = (plane + 1, 0) if row + 1 == grid.height else (plane, row + 1)
    finish_streams()


def _run(kernel: ParallelKernel, grid: _Grid, small: np.ndarray, large: np.ndarray) -> None:
    if small.size:
        rows = small.size // (grid.width * grid.channels)
        parallel.parallel_for(
            kernel, rows, parallel.chunk_count(rows, large.size // rows), grid, small.ravel(), large.ravel()
        )


class _UpSampling(Layer):
    _keeps_steps = False

    def _upsampled(self, x: Batch, grid: _Grid, shape: tuple[int, ...]) -> np.ndarray:
        values = float_values(x)
        _run(_upsample_forward, grid, values, y := np.empty(shape, values.dtype))
        return y

    def _backward(self, x: Batch, saved: _Grid, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        if not needs_input_grad:
            return None
        grad = values_of(grad_output)
        _run(_upsample_backward, saved, result := np.empty(values_of(x).shape, grad.dtype), grad)
        return like(x, result)

    def _checked_factors(self, size: Iterable[int], count: int) -> list[int]:
        if not isinstance(size, Iterable) or len(factors := list(size)) != count:
            raise TypeError(f"{self._name}: size is {size!r:.60}, expected {count} factors, such as {[2] * count}")
        return [checks.whole_number(self._name, f"size[{k}]", factors[k], 1, _MAX_FACTOR) for k in range(count)]


class UpSampling1D(_UpSampling):
    """Repeats each step of [batch, time, ...] or `Sequences`, so that n steps give n * length.

    Parameters
    ----------
    length : int
        How many times each step appears.

    Examples
    --------
    >>> sdc.UpSampling1D(2).forward([[[1.0], [4.0]]]).tolist()
    [[[1.0], [1.0], [4.0], [4.0]]]
    """

    _mixes_steps = True

    def __init__(self, length: int) -> None:
        self.length = checks.whole_number(self._name, "length", length, 1, _MAX_FACTOR)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, _Grid]:
        if rank_of(x) < 2:
            raise checks.BadShape(self._name, describe_shape(x), "[batch, time, ...]")
        shape, axis = values_of(x).shape, int(isinstance(x, np.ndarray))
        grid = _Grid(1, 1, math.prod(shape[axis + 1 :]), 1, 1, self.length)
        y = self._upsampled(x, grid, (*shape[:axis], shape[axis] * self.length, *shape[axis + 1 :]))
        return Sequences._trusted(y, x._offsets * self.length) if isinstance(x, Sequences) else y, grid


class UpSampling2D(_UpSampling):
    """Repeats each pixel of [batch, channels, height, width], or of one image.

    Parameters
    ----------
    size : (int, int)
        The factors of the height and of the width, in this order.
    data_format : {"NCHW", "NHWC"}
        With "NHWC" the channels come last.

    Examples
    --------
    >>> sdc.UpSampling2D([1, 2]).forward([[[[1.0, 4.0]]]]).tolist()
    [[[[1.0, 1.0, 4.0, 4.0]]]]
    """

    def __init__(self, size: Iterable[int], data_format: str = "NCHW") -> None:
        self.size = self._checked_factors(size, 2)
        self.data_format = checked_format(self._name, "data_format", data_format)

    def _forward(self, x: Batch, context: Context) -> tuple[np.ndarray, _Grid]:
        channels_last, (down, across) = self.data_format == "NHWC", self.size
        shape = checked_planes(self._name, x, context, 2, channels_last).shape
        axis = len(shape) - 2 - channels_last
        height, width, *channels = shape[axis:]
        grid = _Grid(height, width, math.prod(channels), 1, down, across)
        return self._upsampled(x, grid, (*shape[:axis], height * down, width * across, *channels)), grid


class UpSampling3D(_UpSampling):
    """Repeats each voxel of [batch, channels, depth, height, width], or of one volume.

    Parameters
    ----------
    size : (int, int, int)
        The factors of the depth, of the height and of the width, in this order.

    Examples
    --------
    >>> sdc.UpSampling3D([1, 2, 3]).forward(np.ones((8, 4, 5, 5, 5))).shape
    (8, 4, 5, 10, 15)
    """

    def __init__(self, size: Iterable[int]) -> None:
        self.size = self._checked_factors(size, 3)

    def _forward(self, x: Batch, context: Context) -> tuple[np.ndarray, _Grid]:
        *planes, depth, height, width = checked_planes(self._name, x, context, 3, False).shape
        deep, down, across = self.size
        grid = _Grid(height, width, 1, deep, down, across)
        return self._upsampled(x, grid, (*planes, depth * deep, height * down, width * across)), grid
