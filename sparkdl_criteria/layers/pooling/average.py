"""Average pooling. Arguments run (width, height) and (depth, width, height), and arrays (depth, height, width)."""

from typing import Any

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch
from sparkdl_criteria.layers.base import float_values
from sparkdl_criteria.layers.geometry import Sliding, checked_format
from sparkdl_criteria.layers.pooling import global_kernels, kernels
from sparkdl_criteria.layers.pooling.base import Pooling, SlidingPooling, SpatialAdaptive, VolumetricAdaptive


class _AveragePooling(Pooling):
    def _factor(self, cells: int) -> float:
        """What the averages in a plane of `cells` are multiplied by."""
        return 1.0

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        layout, values = self._layout(x, context), float_values(x)
        y, factor = np.empty(layout.small.shape, values.dtype), self._factor(layout.planes.cells)
        if layout.is_global:
            layout.over_planes(global_kernels.average_forward, values, y, factor)
        else:
            kernels.pool(kernels.average_pool_forward, layout.grid, layout.planes, values, y, factor)
        return y, (layout, factor)

    def _backward(self, x: np.ndarray, saved: Any, gradient: np.ndarray, wanted: bool) -> np.ndarray | None:
        if not wanted:
            return None
        (layout, factor), result = saved, np.empty(x.shape, gradient.dtype)
        if layout.is_global:
            layout.over_planes(global_kernels.average_backward, result, gradient, factor)
        else:
            kernels.pool(kernels.average_pool_backward, layout.grid, layout.planes, result, gradient, factor, True)
        return result


class SpatialAveragePooling(_AveragePooling, SlidingPooling):
    """The mean of each `kh` × `kw` window of [batch, channels, height, width], taken every `dh` and `dw` cells.

    The divisor is the size of the window cut to the padded input, or without `count_include_pad` to the input itself.
    With `global_pooling` the window is the whole plane. Without `divide` the mean is multiplied by the window's full
    size. A pad of -1 means SAME, and with `format="NHWC"` the channels come last.
    """

    _ceil_name = "ceil_mode"

    def __init__(
        self,
        kw: int,
        kh: int,
        dw: int = 1,
        dh: int = 1,
        pad_w: int = 0,
        pad_h: int = 0,
        global_pooling: bool = False,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divide: bool = True,
        format: str = "NCHW",
    ) -> None:
        self._set_windows(ceil_mode, {"kh": kh, "dh": dh, "pad_h": pad_h}, {"kw": kw, "dw": dw, "pad_w": pad_w})
        self.global_pooling = checks.flag(self._name, "global_pooling", global_pooling)
        self.count_include_pad = checks.flag(self._name, "count_include_pad", count_include_pad)
        self.divide = checks.flag(self._name, "divide", divide)
        if self.global_pooling and max(pad_w, pad_h) > 0:
            raise ValueError(f"{self._name}: the pads are {pad_w} and {pad_h}, expected 0 with global_pooling=True")
        self.format = checked_format(self._name, "format", format)

    def _axes(self, sizes: tuple[int, ...]) -> tuple[Sliding, ...]:
        return tuple(map(Sliding, sizes)) if self.global_pooling else super()._axes(sizes)

    def _factor(self, cells: int) -> float:
        full = cells if self.global_pooling else self._windows[0].kernel * self._windows[1].kernel
        return 1.0 if self.divide else float(full)


class VolumetricAveragePooling(_AveragePooling, SlidingPooling):
    """The mean of each `k_t` × `k_h` × `k_w` window of [batch, channels, depth, height, width].

    The divisor is the size of the window cut to the padded input, or without `count_include_pad` to the input itself.
    """

    _ceil_name = "ceil_mode"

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
        count_include_pad: bool = True,
        ceil_mode: bool = False,
    ) -> None:
        self._set_windows(
            ceil_mode,
            {"k_t": k_t, "d_t": d_t, "pad_t": pad_t},
            {"k_h": k_h, "d_h": d_h, "pad_h": pad_h},
            {"k_w": k_w, "d_w": d_w, "pad_w": pad_w},
        )
        self.count_include_pad = checks.flag(self._name, "count_include_pad", count_include_pad)


class SpatialAdaptiveAveragePooling(_AveragePooling, SpatialAdaptive):
    """Average pooling of [batch, channels, height, width] to `out_h` × `out_w`, whatever the size of the input."""


class VolumetricAdaptiveAveragePooling(_AveragePooling, VolumetricAdaptive):
    """Average pooling of [batch, channels, depth, height, width] to `out_t` × `out_h` × `out_w`."""
