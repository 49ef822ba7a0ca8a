"""Resizing images by bilinear interpolation: first along the rows of the input, then between whole rows."""

import functools
import math
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper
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


class _Saved(NamedTuple):
    #: The input as [planes, height, width * channels].
    shape: tuple[int, int, int]
    vertical: _Taps
    #: These count the numbers of a row, so channels that come last are among them.
    horizontal: _Taps


@functools.lru_cache(maxsize=64)
def _taps(size: int, outputs: int, channels: int, align_corner: bool, half_pixel: bool, dtype: np.dtype) -> _Taps:
    scale = (size - 1) / max(outputs - 1, 1) if align_corner else size / outputs
    places = np.clip((np.arange(outputs) + half_pixel / 2) * scale - half_pixel / 2, 0, size - 1)
    lower = places.astype(np.int64)
    pair = ((cells[:, None] * channels + np.arange(channels)).ravel() for cells in (lower, np.ceil(places)))
    lower_numbers, upper_numbers = (numbers.astype(np.uintp) for numbers in pair)
    return _Taps(lower_numbers, upper_numbers, np.repeat(places - lower, channels).astype(dtype))


@helper
def _blend(first: float, second: float, share: float) -> float:
    return (ONE - share) * first + share * second


@parallel_kernel
def _resize_forward(
    chunk: int, start: int, stop: int, taps: tuple[_Taps, _Taps], x: np.ndarray, y: np.ndarray, buffers: np.ndarray
) -> None:
    (above, below, lower_share), (left, right, right_share), resized = *taps, buffers[chunk]
    for plane in range(start, stop):
        for h in range(x.shape[1]):
            row, out = x[plane, h], resized[h]
            for c in range(len(out)):
                out[c] = _blend(row[left[c]], row[right[c]], right_share[c])
        for h in range(y.shape[1]):
            first, second, share, out = resized[above[h]], resized[below[h]], lower_share[h], y[plane, h]
            for c in range(len(out)):
                out[c] = _blend(first[c], second[c], share)


@parallel_kernel
def _resize_backward(
    chunk: int,
    start: int,
    stop: int,
    taps: tuple[_Taps, _Taps],
    grad_input: np.ndarray,
    grad_output: np.ndarray,
    buffers: np.ndarray,
) -> None:
    (above, below, lower_share), (left, right, right_share), resized = *taps, buffers[chunk]
    for plane in range(start, stop):
        resized[:] = ZERO
        for h in range(grad_output.shape[1]):
            grad = grad_output[plane, h]
            for position, share in ((above[h], ONE - lower_share[h]), (below[h], lower_share[h])):
                sums = resized[position]
                for c in range(len(grad)):
                    sums[c] += share * grad[c]
        for h in range(grad_input.shape[1]):
            row, grad = grad_input[plane, h], resized[h]
            row[:] = ZERO
            for c in range(len(grad)):
                row[left[c]] += (ONE - right_share[c]) * grad[c]
                row[right[c]] += right_share[c] * grad[c]


def _run(kernel: ParallelKernel, saved: _Saved, input: np.ndarray, output: np.ndarray) -> None:
    (planes, height, _), taps = saved.shape, (saved.vertical, saved.horizontal)
    if output.size:
        output = output.reshape(planes, len(saved.vertical.share), -1)
        chunks = parallel.chunk_count(planes, (input.size + output.size) // planes)
        buffers = np.empty((chunks, height, output.shape[2]), output.dtype)
        parallel.parallel_for(kernel, planes, chunks, taps, input.reshape(saved.shape), output, buffers)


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

    def _forward(self, x: Batch, context: Context) -> tuple[np.ndarray, _Saved]:
        channels_last = self.data_format == "NHWC"
        values = float_values(checked_planes(self._name, x, context, 2, channels_last))
        axis = values.ndim - 2 - channels_last
        planes, (height, width, *last) = values.shape[:axis], values.shape[axis:]
        if not height * width:
            raise checks.BadShape(self._name, values.shape, "a height and a width of at least 1")
        channels, options = math.prod(last), (self.align_corner, self.half_pixel, values.dtype)
        saved = _Saved(
            (math.prod(planes), height, width * channels),
            _taps(height, self.output_height, 1, *options),
            _taps(width, self.output_width, channels, *options),
        )
        y = np.empty((*planes, self.output_height, self.output_width, *last), values.dtype)
        _run(_resize_forward, saved, values, y)
        return y, saved

    def _backward(
        self, x: np.ndarray, saved: _Saved, grad_output: np.ndarray, needs_input_grad: bool
    ) -> np.ndarray | None:
        if not needs_input_grad:
            return None
        _run(_resize_backward, saved, result := np.empty(x.shape, grad_output.dtype), grad_output)
        return result
