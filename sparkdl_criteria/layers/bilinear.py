"""Resizing images by bilinear interpolation: first along the rows of the input, then between whole rows."""

import functools
import math
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.copying import copy_row
from sparkdl_criteria.backend.simd.streaming import finish_streams
from sparkdl_criteria.backend.simd.vector_math import ONE, ZERO
from sparkdl_criteria.backend.thread_pool import ParallelKernel, parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.batches import float_values
from sparkdl_criteria.layers.geometry import checked_sizes
from sparkdl_criteria.layers.shapes import checked_format, checked_planes


class _Taps(NamedTuple):
    """For each output position of an axis, the two input positions around it, and the share of the second."""

    lower: np.ndarray
    upper: np.ndarray
    share: np.ndarray


class _Grid(NamedTuple):
    """The input as [planes, height, width * channels], and the taps of both axes."""

    planes: int
    height: int
    width: int
    channels: int
    vertical: _Taps
    horizontal: _Taps


@functools.lru_cache(maxsize=64)
def _taps(size: int, outputs: int, align_corner: bool, half_pixel: bool, dtype: np.dtype) -> _Taps:
    scale = (size - 1) / max(outputs - 1, 1) if align_corner else size / outputs
    places = np.clip((np.arange(outputs) + half_pixel / 2) * scale - half_pixel / 2, 0, size - 1)
    return _Taps(places.astype(np.uint32), np.ceil(places).astype(np.uint32), (places % 1).astype(dtype))


@helper
def _blend(first: np.ndarray, second: np.ndarray, share: float, size: int, out: np.ndarray) -> None:
    for c in range(size):
        out[c] = (ONE - share) * first[c] + share * second[c]


@helper
def _add_share(grad: np.ndarray, share: float, size: int, sums: np.ndarray) -> None:
    for c in range(size):
        sums[c] += share * grad[c]


@helper
def _resize_row(grid: _Grid, row: np.ndarray, out: np.ndarray) -> None:
    (left, right, shares), channels = grid.horizontal, grid.channels
    if channels == 1:
        for w in range(len(shares)):
            out[w] = (ONE - shares[w]) * row[left[w]] + shares[w] * row[right[w]]
    else:
        for w in range(len(shares)):
            _blend(row[left[w] * channels :], row[right[w] * channels :], shares[w], channels, out[w * channels :])


@helper
def _resize_row_grad(grid: _Grid, grad: np.ndarray, row: np.ndarray) -> None:
    """The transpose of `_resize_row`."""
    (left, right, shares), channels = grid.horizontal, grid.channels
    for c in range(len(row)):
        row[c] = ZERO
    if channels == 1:
        for w in range(len(shares)):
            row[left[w]] += (ONE - shares[w]) * grad[w]
            row[right[w]] += shares[w] * grad[w]
    else:
        for w in range(len(shares)):
            _add_share(grad[w * channels :], ONE - shares[w], channels, row[left[w] * channels :])
            _add_share(grad[w * channels :], shares[w], channels, row[right[w] * channels :])


@parallel_kernel
def _resize_forward(
    chunk: int, start: int, stop: int, grid: _Grid, x: np.ndarray, y: np.ndarray, buffers: np.ndarray
) -> None:
    """The first two buffers hold the latest even and the latest odd row of the input, resized."""
    (above, below, shares), rows, size = grid.vertical, buffers[chunk], buffers.shape[2]
    for plane in range(start, stop):
        resized = 0
        for h in range(len(shares)):
            for source in range(max(resized, above[h]), below[h] + 1):
                _resize_row(grid, x[plane, source], rows[source % 2])
            resized = below[h] + 1
            _blend(rows[above[h] % 2], rows[below[h] % 2], shares[h], size, rows[2])
            copy_row(rows[2], 0, size, y, (plane * len(shares) + h) * size)
    finish_streams()


@parallel_kernel
def _resize_backward(
    chunk: int, start: int, stop: int, grid: _Grid, grad_input: np.ndarray, grad_output: np.ndarray, buffers: np.ndarray
) -> None:
    (above, below, shares), sums, size = grid.vertical, buffers[chunk, 0], buffers.shape[2]
    for plane in range(start, stop):
        first = 0
        for source in range(grid.height):
            for c in range(size):
                sums[c] = ZERO
            while first < len(shares) and below[first] < source:
                first += 1
            for h in range(first, len(shares)):
                if above[h] > source:
                    break
                share = ONE - shares[h] if above[h] == source else shares[h]
                _add_share(grad_output[(plane * len(shares) + h) * size :], share, size, sums)
            _resize_row_grad(grid, sums, grad_input[plane, source])


def _run(kernel: ParallelKernel, grid: _Grid, input: np.ndarray, output: np.ndarray) -> None:
    if output.size:
        chunks = parallel.chunk_count(grid.planes, (input.size + output.size) // grid.planes)
        buffers = np.empty((chunks, 3, len(grid.horizontal.share) * grid.channels), output.dtype)
        rows = input.reshape(grid.planes, grid.height, grid.width * grid.channels)
        parallel.parallel_for(kernel, grid.planes, chunks, grid, rows, output.ravel(), buffers)


class ResizeBilinear(Layer):
    """Resizes [batch, channels, height, width], or one image, by interpolating between the four nearest pixels.

    By default, as in BigDL, output pixel i lies at i * inputs / outputs of the input.

    Parameters
    ----------
    output_height, output_width : int
        The size of the output.
    align_corner : bool
        Whether the first and the last pixels of input and output coincide instead.
    data_format : {"NCHW", "NHWC"}
        With "NHWC" the channels come last.
    half_pixel : bool
        Whether the outer edges of the two images coincide instead, as by default in PyTorch.

    Examples
    --------
    >>> sdc.ResizeBilinear(1, 4).forward([[[0.0, 4.0]]]).tolist()
    [[[0.0, 2.0, 4.0, 4.0]]]
    >>> sdc.ResizeBilinear(1, 4, half_pixel=True).forward([[[0.0, 4.0]]]).tolist()
    [[[0.0, 1.0, 3.0, 4.0]]]
    """

    _keeps_steps = False

    def __init__(
        self,
        output_height: int,
        output_width: int,
        align_corner: bool = False,
        data_format: str = "NCHW",
        *,
        half_pixel: bool = False,
    ) -> None:
        owner = self._name
        sizes = checked_sizes(owner, output_height=output_height, output_width=output_width)
        self.output_height, self.output_width = sizes
        self.align_corner = checks.flag(owner, "align_corner", align_corner)
        self.data_format = checked_format(owner, "data_format", data_format)
        self.half_pixel = checks.flag(owner, "half_pixel", half_pixel)
        if self.align_corner and self.half_pixel:
            raise ValueError(f"{owner}: align_corner and half_pixel are both true, expected at most one of them")

    def _forward(self, x: Batch, context: Context) -> tuple[np.ndarray, _Grid]:
        channels_last = self.data_format == "NHWC"
        values = float_values(checked_planes(self._name, x, context, 2, channels_last))
        axis = values.ndim - 2 - channels_last
        planes, (height, width, *last) = values.shape[:axis], values.shape[axis:]
        if not height * width:
            raise checks.BadShape(self._name, values.shape, "a height and a width of at least 1")
        options = self.align_corner, self.half_pixel, values.dtype
        taps = _taps(height, self.output_height, *options), _taps(width, self.output_width, *options)
        saved = _Grid(math.prod(planes), height, width, math.prod(last), *taps)
        y = np.empty((*planes, self.output_height, self.output_width, *last), values.dtype)
        _run(_resize_forward, saved, values, y)
        return y, saved

    def _backward(
        self, x: np.ndarray, saved: _Grid, grad_output: np.ndarray, needs_input_grad: bool
    ) -> np.ndarray | None:
        if not needs_input_grad:
            return None
        _run(_resize_backward, saved, result := np.empty(x.shape, grad_output.dtype), grad_output)
        return result
