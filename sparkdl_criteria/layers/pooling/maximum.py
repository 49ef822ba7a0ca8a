"""Max pooling, and the unpooling that puts values back where the maxima were.

Arguments run (width, height) and (depth, width, height), as in BigDL, but arrays run (depth, height, width).
"""

from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, offsets_of, same_layout, values_of
from sparkdl_criteria.layers.base import Layer, float_values
from sparkdl_criteria.layers.geometry import Sliding, checked_format, checked_sizes
from sparkdl_criteria.layers.pooling import global_kernels, indices, kernels
from sparkdl_criteria.layers.pooling.base import (
    Layout,
    Pooling,
    Side,
    SlidingPooling,
    SpatialAdaptive,
    VolumetricAdaptive,
)


class _Maxima(NamedTuple):
    layout: Layout
    #: The cell of each maximum within its plane, or None if they were not kept.
    positions: np.ndarray | None


class _MaxPooling(Pooling):
    """The first of tied maxima wins, and a NaN wins over any number. Padding never does."""

    #: An unpooling layer reads the positions, so they are kept outside training too.
    _linked = False

    @property
    def indices(self) -> Any:
        """Where each maximum of the latest `forward` lies in its plane, flat and counted from 0, as in PyTorch.

        None before that, and outside training unless an unpooling layer needs them.
        """
        if self._note is None or self._note.positions is None:
            return None
        return self._note.layout.small.around(self._note.positions.astype(np.int64))

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        layout = self._layout(x, context)
        y, positions = _pool(layout, float_values(x), self._linked or (self._training and context.needs_grad))
        context.notes[self] = saved = _Maxima(layout, positions)
        return layout.small.around(y), saved

    def _backward(self, x: Batch, saved: _Maxima, gradient: Batch, wanted: bool) -> Batch | None:
        if not wanted:
            return None
        positions = _pool(saved.layout, float_values(x), True)[1] if saved.positions is None else saved.positions
        return _scattered(saved.layout, positions, values_of(gradient), adds=True)


def _pool(layout: Layout, x: np.ndarray, keeps_positions: bool) -> tuple[np.ndarray, Any]:
    y = np.empty(layout.small.shape, x.dtype)
    positions = np.empty(y.size * keeps_positions, np.int32 if layout.planes.cells < 1 << 31 else np.int64)
    if layout.is_global:
        layout.over_planes(global_kernels.max_forward, x, y, positions)
    else:
        kernels.pool(kernels.max_pool_forward, layout.grid, layout.planes, x, y, positions)
    return y, positions.reshape(y.shape) if keeps_positions else None


def _scattered(layout: Layout, positions: np.ndarray, values: np.ndarray, adds: bool) -> Batch:
    result = np.empty(layout.large.shape, values.dtype)
    if layout.is_global:
        layout.over_planes(global_kernels.scatter, result, values, positions.reshape(-1))
    else:
        indices.scatter(layout.grid, layout.planes, positions, values, result, adds)
    return layout.large.around(result)


class TemporalMaxPooling(_MaxPooling):
    """The maximum of each feature over `k_w` steps, taken every `d_w` steps (by default `k_w`).

    Input is [batch, time, features], one sequence, or `Sequences`. No window reaches into another sequence, and in
    `Sequences` one that is shorter than the window gives no step.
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
        # On Spark a batch is rectangular only by chance, and a short sequence must fare as it does in `Sequences`.
        elif isinstance(x, np.ndarray) and len(shape) == 3 and context.replicated:
            lengths = np.full(shape[0], shape[1])
        else:
            return super()._layout(x, context)
        longest, channels = max(int(lengths.max(initial=0)), self.k_w), shape[-1]
        offsets = offsets_of(np.maximum((lengths - self.k_w) // self.d_w + 1, 0))
        planes = kernels.Planes(offsets_of(lengths) * channels, offsets * channels, channels, longest)
        if isinstance(x, Sequences):
            small = Side((int(offsets[-1]), channels), offsets)
        else:
            small = Side((shape[0], int(offsets[-1]) // max(shape[0], 1), channels))
        return Layout(kernels.grid_of(self._axes(()), (longest,), False), planes, Side.of(x), small)


class _SlidingMaxPooling(_MaxPooling, SlidingPooling):
    _ceil_name = "to_ceil"


class SpatialMaxPooling(_SlidingMaxPooling):
    """The maximum of each `kh` × `kw` window of [batch, channels, height, width], taken every `dh` and `dw` cells.

    A pad of -1 means SAME. With `format="NHWC"` the channels come last.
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
    """`SpatialMaxPooling` whose windows take every `dilation_h`-th row and every `dilation_w`-th column."""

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
    """The maximum of each `k_t` × `k_h` × `k_w` window of [batch, channels, depth, height, width]."""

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
    """`VolumetricMaxPooling` whose windows take cells that lie the dilations apart."""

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


class SpatialAdaptiveMaxPooling(_MaxPooling, SpatialAdaptive):
    """Max pooling of [batch, channels, height, width] to `out_h` × `out_w`, whatever the size of the input."""


class VolumetricAdaptiveMaxPooling(_MaxPooling, VolumetricAdaptive):
    """Max pooling of [batch, channels, depth, height, width] to `out_t` × `out_h` × `out_w`."""


class _MaxUnpooling(Layer):
    """Zeros in the shape of the latest input of `pooling_layer`, with each value where that found its maximum.

    Where windows overlap and share a maximum, the last value is written, and it alone gets a gradient.
    """

    _keeps_steps = False
    _rank: int

    def __init__(self, pooling_layer: Layer) -> None:
        if not (isinstance(pooling_layer, _MaxPooling) and pooling_layer._rank == self._rank):
            expected = f"the max pooling layer to undo, such as a {self._name.replace('Unpooling', 'Pooling')}"
            raise TypeError(f"{self._name}: pooling_layer is {pooling_layer!r:.80}, expected {expected}")
        self.pooling_layer, pooling_layer._linked = pooling_layer, True

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        # On Spark an earlier pass is one on other rows.
        maxima = context.notes.get(self.pooling_layer, None if context.replicated else self.pooling_layer._note)
        if maxima is None or maxima.positions is None:
            raise ValueError(
                f"{self._name}: its pooling layer has no positions yet; put that very object earlier in the same "
                f"model{'' if context.replicated else ', or call its forward first'}"
            )
        if not same_layout(x, maxima.positions):
            expected = f"{maxima.positions.shape}, that of its pooling layer's latest output"
            raise checks.BadShape(self._name, describe_shape(x), expected)
        return _scattered(maxima.layout, maxima.positions, float_values(x), adds=False), maxima

    def _backward(self, x: np.ndarray, saved: Any, gradient: np.ndarray, wanted: bool) -> np.ndarray | None:
        if not wanted:
            return None
        (layout, positions), result = saved, np.empty(x.shape, gradient.dtype)
        indices.gather(layout.planes, positions, result, gradient, layout.grid.overlaps)
        return result


class SpatialMaxUnpooling(_MaxUnpooling):
    """Undoes a spatial max pooling layer, be it plain, dilated or adaptive: values return to where the maxima were."""

    _rank = 2


class VolumetricMaxUnpooling(_MaxUnpooling):
    """Undoes a volumetric max pooling layer, be it plain, dilated or adaptive."""

    _rank = 3
