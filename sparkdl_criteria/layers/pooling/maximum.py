"""The max pooling layers."""

from typing import NamedTuple

import numpy as np

from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, offsets_of, values_of
from sparkdl_criteria.layers.batches import float_values
from sparkdl_criteria.layers.geometry import Sliding, checked_sizes
from sparkdl_criteria.layers.pooling import global_kernels, kernels
from sparkdl_criteria.layers.pooling.base import Pooling, SlidingPooling, SpatialAdaptive, VolumetricAdaptive
from sparkdl_criteria.layers.pooling.indices import scatter
from sparkdl_criteria.layers.pooling.layout import BatchShape, Layout, Planes, grid_of
from sparkdl_criteria.layers.shapes import checked_format


class Maxima(NamedTuple):
    """What max pooling saves for its backward pass and for unpooling."""

    layout: Layout
    #: The cell of each maximum within its plane, or None if they were not kept.
    positions: np.ndarray | None


class MaxPooling(Pooling):
    """The first of tied maxima wins, and a NaN wins over any number. Padding never does."""

    #: Whether an unpooling layer reads the positions, which are then kept outside training too.
    _has_unpooling = False

    @property
    def indices(self) -> Batch | None:
        """Where each maximum of the latest `forward` lies in its plane, flat and counted from 0, as in PyTorch.

        None before that, and outside training unless an unpooling layer needs them.
        """
        if self._note is None or self._note.positions is None:
            return None
        return self._note.layout.output.wrap(self._note.positions.astype(np.int64))

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Maxima]:
        layout = self._layout(x, context)
        keep_positions = self._has_unpooling or (self._training and context.needs_grad)
        y, positions = _max_pool(layout, float_values(x), keep_positions)
        context.notes[self] = saved = Maxima(layout, positions.reshape(y.shape) if keep_positions else None)
        return layout.output.wrap(y), saved

    def _backward(self, x: Batch, saved: Maxima, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        if not needs_input_grad:
            return None
        layout, positions = saved
        if positions is None:
            _, positions = _max_pool(layout, float_values(x), keep_positions=True)
        return scatter(layout, positions, values_of(grad_output), accumulate=True)


def _max_pool(layout: Layout, x: np.ndarray, keep_positions: bool) -> tuple[np.ndarray, np.ndarray]:
    """The maxima, and a flat array of their positions, which is empty unless they are kept."""
    y = np.empty(layout.output.shape, x.dtype)
    positions = np.empty(y.size if keep_positions else 0, np.int32 if layout.planes.cells < 1 << 31 else np.int64)
    if layout.is_global:
        layout.run_global(global_kernels.max_forward, x, y, positions)
    else:
        layout.run_strips(kernels.max_pool_forward, x, y, positions)
    return y, positions


class TemporalMaxPooling(MaxPooling):
    """The maximum of each feature over windows of time steps.

    Input is [batch, time, features], one sequence, or `Sequences`. A sequence of n steps gives (n - k_w) // d_w + 1.
    No window reaches into another sequence. In `Sequences` and on Spark, one shorter than the window gives no step.

    Parameters
    ----------
    k_w : int
        The number of steps in a window.
    d_w : int
        The stride. -1 means `k_w`.

    Examples
    --------
    >>> sdc.TemporalMaxPooling(2).forward([[[1.0], [4.0], [3.0], [2.0]]]).tolist()
    [[[4.0], [3.0]]]
    """

    _rank, _mixes_steps, format = 1, True, "NHWC"

    def __init__(self, k_w: int, d_w: int = -1) -> None:
        self.k_w, self.d_w = checked_sizes(self._name, k_w=k_w, d_w=k_w if d_w == -1 else d_w)

    def _axes(self, sizes: tuple[int, ...]) -> tuple[Sliding]:
        return (Sliding(self.k_w, self.d_w),)

    def _layout(self, x: Batch, context: Context) -> Layout:
        shape = values_of(x).shape
        if isinstance(x, Sequences) and len(shape) == 2:
            lengths = x.lengths
        # On Spark a batch is rectangular only by chance, and a short sequence must be treated as in `Sequences`.
        elif isinstance(x, np.ndarray) and len(shape) == 3 and context.replicated:
            lengths = np.full(shape[0], shape[1])
        else:
            return super()._layout(x, context)
        longest, channels = max(int(lengths.max(initial=0)), self.k_w), shape[-1]
        offsets = offsets_of(np.maximum((lengths - self.k_w) // self.d_w + 1, 0))
        planes = Planes(offsets_of(lengths) * channels, offsets * channels, channels, longest)
        if isinstance(x, Sequences):
            output = BatchShape((int(offsets[-1]), channels), offsets)
        else:
            output = BatchShape((shape[0], int(offsets[-1]) // max(shape[0], 1), channels))
        return Layout.of(grid_of(self._axes(()), (longest,), False), planes, BatchShape.of(x), output)


class _SlidingMaxPooling(MaxPooling, SlidingPooling):
    _ceil_name = "to_ceil"


class SpatialMaxPooling(_SlidingMaxPooling):
    """The maximum of each window of [batch, channels, height, width], or of one image.

    An axis of n cells gives (n + 2 * pad - window) / stride + 1 outputs. Of tied maxima the first wins, a NaN wins
    over any number, and padding never wins. `indices` says where the maxima were.

    Parameters
    ----------
    kw, kh : int
        The width and the height of a window.
    dw, dh : int
        The strides along the width and the height.
    pad_w, pad_h : int
        The padding on each side, at most half the window. -1 means SAME: ceil(size / stride) outputs.
    to_ceil : bool
        Whether the number of outputs is rounded up instead of down, as after `ceil()`.
    format : {"NCHW", "NHWC"}
        With "NHWC" the channels come last.

    Examples
    --------
    >>> layer = sdc.SpatialMaxPooling(2, 2, 2, 2)
    >>> layer.forward([[[[1.0, 9.0, 4.0, 0.0], [2.0, 3.0, 5.0, 6.0]]]])
    array([[[[9., 6.]]]])
    >>> layer.indices
    array([[[[1, 7]]]])
    """

    def __init__(
        self,
        kw: int,
        kh: int,
        dw: int,
        dh: int,
        pad_w: int = 0,
        pad_h: int = 0,
        to_ceil: bool = False,
        format: str = "NCHW",
    ) -> None:
        self.format = checked_format(self._name, "format", format)
        self._set_windows(to_ceil, {"kh": kh, "dh": dh, "pad_h": pad_h}, {"kw": kw, "dw": dw, "pad_w": pad_w})


class SpatialDilatedMaxPooling(_SlidingMaxPooling):
    """`SpatialMaxPooling` of [batch, channels, height, width] with gaps between the cells of a window.

    A window of k cells spans (k - 1) * dilation + 1, and that span decides the number of outputs.

    Parameters
    ----------
    kw, kh : int
        The width and the height of a window.
    dw, dh : int
        The strides along the width and the height.
    pad_w, pad_h : int
        The padding on each side, at most half the span. -1 means SAME: ceil(size / stride) outputs.
    dilation_w, dilation_h : int
        The distance between two cells of a window.
    to_ceil : bool
        Whether the number of outputs is rounded up instead of down, as after `ceil()`.

    Examples
    --------
    >>> sdc.SpatialDilatedMaxPooling(2, 1, 1, 1, dilation_w=2).forward([[[[1.0, 9.0, 4.0, 0.0]]]])
    array([[[[4., 9.]]]])
    """

    def __init__(
        self,
        kw: int,
        kh: int,
        dw: int,
        dh: int,
        pad_w: int = 0,
        pad_h: int = 0,
        dilation_w: int = 1,
        dilation_h: int = 1,
        to_ceil: bool = False,
    ) -> None:
        self._set_windows(
            to_ceil,
            {"kh": kh, "dh": dh, "pad_h": pad_h, "dilation_h": dilation_h},
            {"kw": kw, "dw": dw, "pad_w": pad_w, "dilation_w": dilation_w},
        )


class VolumetricMaxPooling(_SlidingMaxPooling):
    """The maximum of each window of [batch, channels, depth, height, width], or of one volume.

    Output sizes, ties, NaN and `indices` are as in `SpatialMaxPooling`.

    Parameters
    ----------
    k_t, k_w, k_h : int
        The depth, the width and the height of a window.
    d_t, d_w, d_h : int
        The strides along those axes.
    pad_t, pad_w, pad_h : int
        The padding on each side, at most half the window. -1 means SAME: ceil(size / stride) outputs.
    to_ceil : bool
        Whether the number of outputs is rounded up instead of down, as after `ceil()`.

    Examples
    --------
    >>> sdc.VolumetricMaxPooling(2, 2, 2, 2, 2, 2).forward(np.arange(16.0).reshape(1, 1, 2, 2, 4))
    array([[[[[13., 15.]]]]])
    """

    def __init__(
        self,
        k_t: int,
        k_w: int,
        k_h: int,
        d_t: int,
        d_w: int,
        d_h: int,
        pad_t: int = 0,
        pad_w: int = 0,
        pad_h: int = 0,
        *,
        to_ceil: bool = False,
    ) -> None:
        self._set_windows(
            to_ceil,
            {"k_t": k_t, "d_t": d_t, "pad_t": pad_t},
            {"k_h": k_h, "d_h": d_h, "pad_h": pad_h},
            {"k_w": k_w, "d_w": d_w, "pad_w": pad_w},
        )


class VolumetricDilatedMaxPooling(_SlidingMaxPooling):
    """`VolumetricMaxPooling` of [batch, channels, depth, height, width] with gaps between the cells of a window.

    A window of k cells spans (k - 1) * dilation + 1, and that span decides the number of outputs.

    Parameters
    ----------
    k_t, k_w, k_h : int
        The depth, the width and the height of a window.
    d_t, d_w, d_h : int
        The strides along those axes.
    pad_t, pad_w, pad_h : int
        The padding on each side, at most half the span. -1 means SAME: ceil(size / stride) outputs.
    dilation_t, dilation_w, dilation_h : int
        The distance between two cells of a window.
    to_ceil : bool
        Whether the number of outputs is rounded up instead of down, as after `ceil()`.

    Examples
    --------
    >>> sdc.VolumetricDilatedMaxPooling(2, 2, 2, 1, 1, 1, dilation_w=2).forward(np.arange(16.0).reshape(1, 1, 2, 2, 4))
    array([[[[[14., 15.]]]]])
    """

    def __init__(
        self,
        k_t: int,
        k_w: int,
        k_h: int,
        d_t: int,
        d_w: int,
        d_h: int,
        pad_t: int = 0,
        pad_w: int = 0,
        pad_h: int = 0,
        dilation_t: int = 1,
        dilation_w: int = 1,
        dilation_h: int = 1,
        to_ceil: bool = False,
    ) -> None:
        self._set_windows(
            to_ceil,
            {"k_t": k_t, "d_t": d_t, "pad_t": pad_t, "dilation_t": dilation_t},
            {"k_h": k_h, "d_h": d_h, "pad_h": pad_h, "dilation_h": dilation_h},
            {"k_w": k_w, "d_w": d_w, "pad_w": pad_w, "dilation_w": dilation_w},
        )


class SpatialAdaptiveMaxPooling(MaxPooling, SpatialAdaptive):
    """Max pooling of [batch, channels, height, width] to [batch, channels, out_h, out_w].

    Along an axis of n cells and m outputs, window i runs from floor(i * n / m) to ceil((i + 1) * n / m).

    Parameters
    ----------
    out_w, out_h : int
        The width and the height of the output.

    Examples
    --------
    >>> sdc.SpatialAdaptiveMaxPooling(2, 1).forward(np.arange(8.0).reshape(1, 1, 2, 4))
    array([[[[5., 7.]]]])
    """


class VolumetricAdaptiveMaxPooling(MaxPooling, VolumetricAdaptive):
    """Max pooling of [batch, channels, depth, height, width] to [batch, channels, out_t, out_h, out_w].

    Along an axis of n cells and m outputs, window i runs from floor(i * n / m) to ceil((i + 1) * n / m).

    Parameters
    ----------
    out_t, out_w, out_h : int
        The depth, the width and the height of the output.

    Examples
    --------
    >>> sdc.VolumetricAdaptiveMaxPooling(1, 2, 1).forward(np.arange(16.0).reshape(1, 1, 2, 2, 4))
    array([[[[[13., 15.]]]]])
    """
