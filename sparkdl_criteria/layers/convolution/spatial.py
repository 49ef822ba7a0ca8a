"""Convolution over images and volumes, directly where that pays, else as matrix products of unfolded windows."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper, kernel, named_after
from sparkdl_criteria.backend.simd.strided import add_strided, load_strided, store_strided
from sparkdl_criteria.backend.simd.vectors import width
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.regularizers import Regularizer
from sparkdl_criteria.core.sequences import Batch
from sparkdl_criteria.layers.base import float_values
from sparkdl_criteria.layers.convolution.direct import Layout
from sparkdl_criteria.layers.geometry import Misfit, Sliding, axis_names, checked_format, checked_planes, checked_sizes
from sparkdl_criteria.layers.linear import Affine, quietly, weight_slopes

# Windows are unfolded in blocks of about this many numbers, but in enough columns for BLAS to reach its speed.
_BLOCK, _FEWEST_COLUMNS = 1 << 17, 256
# Added to each row of a block, so that rows whose length is a power of two do not compete for one set of the cache.
_ROW_GAP = 16
_MOST_WASTE, _LARGEST_COPY = 1.5, 1 << 20
# With more channels to share it, unfolding costs little beside the product.
_MOST_DIRECT_OUTPUTS = 64


def _over_windows(move: Callable[..., None]) -> Callable[..., None]:
    """The kernel that pairs each number of a block with its place in `x`, a vector along the width at a time.

    Column k of `block` is the window of output cell `start + k`, counted through all samples. Its rows run through
    channels, then the window's depth, height and width. Each geometry argument is a triple for those three axes.
    """

    @helper
    @named_after(move)
    def strip(
        x: Any,
        at: int,
        step: int,
        block: Any,
        to: int,
        lanes: int,
        corner: Any,
        sizes: Any,
        window: Any,
        channels: int,
        pitch: int,
    ) -> None:
        plane, taps = sizes[0] * sizes[1] * sizes[2], window[0] * window[1] * window[2]
        for w in range(window[2]):
            low = max(-((corner[2] + w) // step), 0)
            high = min(-((corner[2] + w - sizes[2]) // step), lanes)
            for t in range(window[0]):
                for h in range(window[1]):
                    inside = 0 <= corner[0] + t < sizes[0] and 0 <= corner[1] + h < sizes[1] and low < high
                    source = at + ((corner[0] + t) * sizes[1] + corner[1] + h) * sizes[2] + corner[2] + w
                    row, end = to + ((t * window[1] + h) * window[2] + w) * pitch, high if inside else low
                    for c in range(channels):
                        move(x, source + c * plane, step, low, end, block, row + c * taps * pitch, lanes)

    @kernel
    @named_after(move)
    def windows(
        x: Any,
        block: Any,
        pitch: int,
        start: int,
        stop: int,
        channels: int,
        sizes: Any,
        outputs: Any,
        window: Any,
        strides: Any,
        pads: Any,
    ) -> None:
        row, w = divmod(start, outputs[2])
        row, h = divmod(row, outputs[1])
        sample, t = divmod(row, outputs[0])
        column = 0
        while column < stop - start:
            lanes = min(width(x), outputs[2] - w, stop - start - column)
            corner = t * strides[0] - pads[0], h * strides[1] - pads[1], w * strides[2] - pads[2]
            at = sample * channels * sizes[0] * sizes[1] * sizes[2]
            if strides[2] == 1:
                strip(x, at, 1, block, column, lanes, corner, sizes, window, channels, pitch)
            else:
                strip(x, at, strides[2], block, column, lanes, corner, sizes, window, channels, pitch)
            column, w = column + lanes, w + lanes
            if w == outputs[2]:
                w, h = 0, h + 1
                if h == outputs[1]:
                    h, t = 0, t + 1
                    if t == outputs[0]:
                        t, sample = 0, sample + 1

    return windows


@_over_windows
@helper
def _unfold(x: Any, at: int, step: int, low: int, high: int, block: Any, to: int, lanes: int) -> None:
    store_strided(block, to, 1, 0, lanes, load_strided(x, at, step, low, high))


@_over_windows
@helper
def _fold(x: Any, at: int, step: int, low: int, high: int, block: Any, to: int, lanes: int) -> None:
    add_strided(x, at, step, low, high, load_strided(block, to, 1, 0, lanes))


class _Block(NamedTuple):
    """Some whole samples, or some output cells of one, with room for their windows."""

    samples: slice
    cells: slice
    #: [groups, weights of one output, columns]
    windows: np.ndarray
    #: For the kernels, after the array that they unfold or fold into.
    arguments: tuple[Any, ...]

    def of(self, y: np.ndarray) -> np.ndarray:
        """A view of this part of [samples, channels, cells], as [channels, samples, cells]."""
        return y[self.samples, :, self.cells].transpose(1, 0, 2)


class _Plan(NamedTuple):
    """A convolution on one input, with an axis of length one in front if it is spatial."""

    samples: int
    channels: int
    sizes: tuple[int, ...]
    outputs: tuple[int, ...]
    window: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[int, ...]

    def blocks(self, first: int, last: int, weight: np.ndarray) -> Iterator[_Block]:
        """The blocks of the samples in `range(first, last)`. They share one buffer."""
        (groups, outputs, inputs), cells = weight.shape, math.prod(self.outputs)
        most = max(_BLOCK // (groups * max(inputs, outputs)) // 16 * 16, _FEWEST_COLUMNS)
        samples, columns = max(min(most // cells, last - first), 1), min(most, cells)
        pitch = samples * columns + _ROW_GAP
        room = np.empty((groups, inputs, pitch), weight.dtype)
        for sample in range(first, last, samples):
            end = min(sample + samples, last)
            for cell in range(0, cells, columns):
                start, stop = sample * cells + cell, (end - 1) * cells + min(cell + columns, cells)
                arguments = room.reshape(-1), pitch, start, stop, *self[1:]
                yield _Block(slice(sample, end), slice(cell, cell + columns), room[..., : stop - start], arguments)

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def direct(self, groups: int, outputs: int) -> Layout | None:
        """For a convolution that is faster without unfolding. Its two padded copies of a sample must stay small."""
        layout = Layout(self.sizes, self.window, self.pads, self.outputs)
        if groups > 1 or max(self.strides) > 1 or outputs > _MOST_DIRECT_OUTPUTS or min(layout.reversed.pads) < 0:
            return None
        wasteful = layout.cells > _MOST_WASTE * math.prod(self.outputs)
        return None if wasteful or layout.pitch * (self.channels + outputs) > _LARGEST_COPY else layout

    def split(self, task: Callable[[int, int], Any], weight: np.ndarray) -> list[Any]:
        """Call `task(first, last)` on the samples of each thread."""
        results = {}

        def run_chunk(chunk: int, first: int, last: int) -> None:
            results[chunk] = task(first, last)

        with parallel.blas_chunks(self.samples, math.prod(self.outputs) * weight.size // weight.shape[1]) as chunks:
            parallel.parallel_for(run_chunk, self.samples, chunks)
        return [results[chunk] for chunk in range(chunks)]

    def convolve(self, source: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """[samples, channels, cells], through unfolded windows."""
        y = np.empty((self.samples, len(bias), math.prod(self.outputs)), source.dtype)

        @quietly()
        def project(first: int, last: int) -> None:
            for block in self.blocks(first, last, weight):
                _unfold(source.reshape(-1), *block.arguments)
                np.add((weight @ block.windows).reshape(block.of(y).shape), bias[:, None, None], out=block.of(y))

        self.split(project, weight)
        return y

    def pull_back(self, source: Any, weight: np.ndarray, slopes: np.ndarray, result: np.ndarray | None) -> np.ndarray:
        """Add the input's gradient to `result`, and return that of the weight. Each is skipped if its array is None."""

        @quietly()
        def project_back(first: int, last: int) -> np.ndarray:
            total = np.zeros_like(weight)
            for block in self.blocks(first, last, weight):
                own = block.of(slopes).reshape(*weight.shape[:2], -1)
                if source is not None:
                    _unfold(source.reshape(-1), *block.arguments)
                    total += weight_slopes(own, block.windows.swapaxes(1, 2))
                if result is not None:
                    np.matmul(weight.swapaxes(1, 2), own, out=block.windows)
                    _fold(result.reshape(-1), *block.arguments)
            return total

        return np.sum(self.split(project_back, weight), axis=0)


@functools.lru_cache(maxsize=64)
def _plan_of(shape: tuple[int, ...], axes: tuple[Sliding, ...], last: bool, wanted_channels: int) -> _Plan:
    rank = len(axes)
    channels, sizes = (shape[-1], shape[-3:-1]) if last else (shape[-rank - 1], shape[-rank:])
    if channels != wanted_channels:
        where = "the last axis" if last else f"the axis before the {axis_names(rank)[0]}"
        raise Misfit(f"{wanted_channels} channels on {where}")
    outputs = tuple(map(Sliding.outputs, axes, sizes, axis_names(rank)))
    ones, axes = (1,) * (3 - rank), (Sliding(1),) * (3 - rank) + axes
    window, strides = tuple(axis.kernel for axis in axes), tuple(axis.stride for axis in axes)
    pads = tuple(axis.padding(size)[0] for axis, size in zip(axes, ones + sizes, strict=True))
    return _Plan(math.prod(shape[: -rank - 1]), channels, ones + sizes, ones + outputs, window, strides, pads)


def _by_sample(array: np.ndarray, plan: _Plan) -> np.ndarray:
    return array.reshape(plan.samples, array.size // max(plan.samples, 1))


class _Convolution(Affine):
    """Cross-correlation with zero padding, as in BigDL and PyTorch."""

    _keeps_steps = False
    n_input_plane: int
    n_output_plane: int
    n_group, propagate_back, data_format = 1, True, "NCHW"
    #: In the order of the array's axes.
    _axes: tuple[Sliding, ...]

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        rank = len(self._axes)
        values = float_values(checked_planes(self._name, x, context, rank, self._channels_last), self.weight.dtype)
        plan, source, weight = self._plan(values), self._channels_first(values), self._matrix(self.weight, values.dtype)
        bias = np.zeros(self.n_output_plane, values.dtype) if self.bias is None else self.bias.astype(values.dtype)
        if direct := plan.direct(*weight.shape[:2]):
            y = direct.convolve(_by_sample(source, plan), weight.reshape(-1, plan.channels, *plan.window), bias)
        else:
            y = plan.convolve(source, weight, bias)
        return self._as_given(y.reshape(*values.shape[: -rank - 1], self.n_output_plane, *plan.outputs[-rank:])), plan

    def _backward(self, x: np.ndarray, saved: _Plan, gradient: np.ndarray, wanted: bool) -> np.ndarray | None:
        source = self._channels_first(x.astype(gradient.dtype, copy=False))
        weight, trains = self._matrix(self.weight, gradient.dtype), not self._weight.frozen
        slopes = self._channels_first(gradient).reshape(saved.samples, self.n_output_plane, math.prod(saved.outputs))
        result, total, wanted = None, None, wanted and self.propagate_back
        with quietly():
            if direct := saved.direct(*weight.shape[:2]):
                windows, flat = weight.reshape(-1, saved.channels, *saved.window), _by_sample(slopes, saved)
                total = direct.weight_slopes(_by_sample(source, saved), flat, windows.shape) if trains else None
                if wanted:
                    turned, nothing = (
                        windows[..., ::-1, ::-1, ::-1].swapaxes(0, 1),
                        np.zeros(saved.channels, flat.dtype),
                    )
                    result = direct.reversed.convolve(flat, turned, nothing).reshape(source.shape)
            # Only the unfolded way keeps a NaN of the input out of the weights' gradient where nothing flows back.
            if not direct or (total is not None and not np.isfinite(total.sum())):
                result = np.zeros(source.shape, source.dtype) if wanted else None
                total = saved.pull_back(source if trains else None, weight, slopes, result)
            if trains and total is not None:
                into = self._weight_view(self._weight.grad_values)
                into += total.reshape(into.shape)
            if self._bias and not self._bias.frozen:
                self._bias.grad_values[...] += slopes.sum(axis=2).sum(axis=0, dtype=np.float64)
        return None if result is None else self._as_given(result)

    def _plan(self, x: np.ndarray) -> _Plan:
        try:
            return _plan_of(x.shape, self._axes, self._channels_last, self.n_input_plane)
        except Misfit as error:
            raise checks.BadShape(self._name, x.shape, error) from None

    @property
    def _channels_last(self) -> bool:
        return self.data_format == "NHWC"

    def _channels_first(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.moveaxis(array, -1, -3)) if self._channels_last else array

    def _as_given(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.moveaxis(array, -3, -1)) if self._channels_last else array

    def _weight_view(self, weight: np.ndarray) -> np.ndarray:
        """With outputs before inputs before the window."""
        return weight.transpose(0, 4, 3, 1, 2) if self._channels_last else weight

    def _matrix(self, weight: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """[groups, outputs, weights of one output]"""
        matrix = np.ascontiguousarray(self._weight_view(weight), dtype)
        return matrix.reshape(self.n_group, self.n_output_plane // self.n_group, -1)


class SpatialConvolution(_Convolution):
    """Convolves [batch, n_input_plane, height, width], or one image, with windows of `kernel_h` × `kernel_w`.

    A pad of -1 means SAME. Each of `n_group` groups of output channels reads its own group of input channels. The
    weight is BigDL's (n_group, outputs / n_group, inputs / n_group, kernel_h, kernel_w). With `data_format="NHWC"` the
    channels come last and the weight is (1, kernel_h, kernel_w, inputs, outputs).
    """

    def __init__(
        self,
        n_input_plane: int,
        n_output_plane: int,
        kernel_w: int,
        kernel_h: int,
        stride_w: int = 1,
        stride_h: int = 1,
        pad_w: int = 0,
        pad_h: int = 0,
        n_group: int = 1,
        propagate_back: bool = True,
        wRegularizer: Regularizer = None,
        bRegularizer: Regularizer = None,
        init_weight: Any = None,
        init_bias: Any = None,
        init_grad_weight: Any = None,
        init_grad_bias: Any = None,
        with_bias: bool = True,
        data_format: str = "NCHW",
    ) -> None:
        owner = self._name
        inputs, outputs, groups = checked_sizes(
            owner, n_input_plane=n_input_plane, n_output_plane=n_output_plane, n_group=n_group
        )
        self.n_input_plane, self.n_output_plane, self.n_group = inputs, outputs, groups
        self.kernel_w, self.stride_w, self.pad_w = checked_sizes(
            owner, kernel_w=kernel_w, stride_w=stride_w, pad_w=pad_w
        )
        self.kernel_h, self.stride_h, self.pad_h = checked_sizes(
            owner, kernel_h=kernel_h, stride_h=stride_h, pad_h=pad_h
        )
        self._axes = (
            Sliding(self.kernel_h, self.stride_h, self.pad_h),
            Sliding(self.kernel_w, self.stride_w, self.pad_w),
        )
        self.propagate_back = checks.flag(owner, "propagate_back", propagate_back)
        self.with_bias = checks.flag(owner, "with_bias", with_bias)
        self.data_format = checked_format(owner, "data_format", data_format)
        if inputs % groups or outputs % groups or (groups > 1 and self._channels_last):
            expected = "1 with NHWC" if self._channels_last else f"a divisor of both {inputs} and {outputs} planes"
            raise ValueError(f"{owner}: n_group is {groups}, expected {expected}")
        window = self.kernel_h, self.kernel_w
        shape = (
            (1, *window, inputs, outputs)
            if self._channels_last
            else (groups, outputs // groups, inputs // groups, *window)
        )
        regularizers = {"wRegularizer": wRegularizer, "bRegularizer": bRegularizer}
        initial = init_weight, init_bias, init_grad_weight, init_grad_bias
        super().__init__(shape, outputs, self.with_bias, regularizers, *initial)


class VolumetricConvolution(_Convolution):
    """Convolves [batch, n_input_plane, depth, height, width], or one volume, with windows of `k_t` × `k_h` × `k_w`.

    A pad of -1 means SAME. The weight is (outputs, inputs, k_t, k_h, k_w).
    """

    def __init__(
        self,
        n_input_plane: int,
        n_output_plane: int,
        k_t: int,
        k_w: int,
        k_h: int,
        d_t: int = 1,
        d_w: int = 1,
        d_h: int = 1,
        pad_t: int = 0,
        pad_w: int = 0,
        pad_h: int = 0,
        with_bias: bool = True,
        wRegularizer: Regularizer = None,
        bRegularizer: Regularizer = None,
        *,
        init_weight: Any = None,
        init_bias: Any = None,
    ) -> None:
        owner = self._name
        inputs, outputs = checked_sizes(owner, n_input_plane=n_input_plane, n_output_plane=n_output_plane)
        self.n_input_plane, self.n_output_plane = inputs, outputs
        self.k_t, self.d_t, self.pad_t = depth = checked_sizes(owner, k_t=k_t, d_t=d_t, pad_t=pad_t)
        self.k_w, self.d_w, self.pad_w = across = checked_sizes(owner, k_w=k_w, d_w=d_w, pad_w=pad_w)
        self.k_h, self.d_h, self.pad_h = height = checked_sizes(owner, k_h=k_h, d_h=d_h, pad_h=pad_h)
        self._axes = tuple(Sliding(size, stride, pad) for size, stride, pad in (depth, height, across))
        self.with_bias = checks.flag(owner, "with_bias", with_bias)
        shape = outputs, inputs, self.k_t, self.k_h, self.k_w
        regularizers = {"wRegularizer": wRegularizer, "bRegularizer": bRegularizer}
        super().__init__(shape, outputs, self.with_bias, regularizers, init_weight, init_bias, None, None)
