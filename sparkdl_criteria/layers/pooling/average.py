"""The average pooling layers."""

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch
from sparkdl_criteria.layers.batches import float_values
from sparkdl_criteria.layers.geometry import Sliding
from sparkdl_criteria.layers.pooling import global_kernels, kernels
from sparkdl_criteria.layers.pooling.base import Pooling, SlidingPooling, SpatialAdaptive, VolumetricAdaptive
from sparkdl_criteria.layers.pooling.layout import Layout
from sparkdl_criteria.layers.shapes import checked_format


class _AveragePooling(Pooling):
    def _factor(self, cells: int) -> float:
        """What the averages in a plane of `cells` are multiplied by."""
        return 1.0

    def _forward(self, x: Batch, context: Context) -> tuple[np.ndarray, tuple[Layout, float]]:
        layout, values = self._layout(x, context), float_values(x)
        y, factor = np.empty(layout.output.shape, values.dtype), self._factor(layout.planes.cells)
        if layout.is_global:
            layout.run_global(global_kernels.average_forward, values, y, factor)
        else:
            layout.run_strips(kernels.average_pool_forward, values, y, factor)
        return y, (layout, factor)

    def _backward(
        self, x: np.ndarray, saved: tuple[Layout, float], grad_output: np.ndarray, needs_input_grad: bool
    ) -> np.ndarray | None:
        if not needs_input_grad:
            return None
        (layout, factor), grad_input = saved, np.empty(x.shape, grad_output.dtype)
        if layout.is_global:
            layout.run_global(global_kernels.average_backward, grad_input, grad_output, factor)
        else:
            layout.run_strips(kernels.average_pool_backward, grad_input, grad_output, factor, zero_first=True)
        return grad_input


class SpatialAveragePooling(_AveragePooling, SlidingPooling):
    """The mean of each window of [batch, channels, height, width], or of one image.

    An axis of n cells gives (n + 2 * pad - window) / stride + 1 outputs.

    Parameters
    ----------
    kw, kh : int
        The width and the height of a window.
    dw, dh : int
        The strides along the width and the height.
    pad_w, pad_h : int
        The padding on each side, at most half the window. -1 means SAME: ceil(size / stride) outputs.
    global_pooling : bool
        Whether the window is the whole plane, whatever `kw` and `kh` are.
    ceil_mode : bool
        Whether the number of outputs is rounded up instead of down, as after `ceil()`.
    count_include_pad : bool
        Whether the divisor is the window's size clipped to the padded input, or clipped to the input itself.
    divide : bool
        If false, the mean is multiplied by the window's full size.
    format : {"NCHW", "NHWC"}
        With "NHWC" the channels come last.

    Examples
    --------
    >>> sdc.SpatialAveragePooling(2, 2, 2, 2).forward(np.arange(8.0).reshape(1, 1, 2, 4))
    array([[[[2.5, 4.5]]]])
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
    """The mean of each window of [batch, channels, depth, height, width], or of one volume.

    An axis of n cells gives (n + 2 * pad - window) / stride + 1 outputs.

    Parameters
    ----------
    k_t, k_w, k_h : int
        The depth, the width and the height of a window.
    d_t, d_w, d_h : int
        The strides along those axes.
    pad_t, pad_w, pad_h : int
        The padding on each side, at most half the window. -1 means SAME: ceil(size / stride) outputs.
    count_include_pad : bool
        Whether the divisor is the window's size clipped to the padded input, or clipped to the input itself.
    ceil_mode : bool
        Whether the number of outputs is rounded up instead of down, as after `ceil()`.

    Examples
    --------
    >>> sdc.VolumetricAveragePooling(2, 2, 2, 2, 2, 2).forward(np.arange(16.0).reshape(1, 1, 2, 2, 4))
    array([[[[[6.5, 8.5]]]]])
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
    """Average pooling of [batch, channels, height, width] to [batch, channels, out_h, out_w].

    Along an axis of n cells and m outputs, window i runs from floor(i * n / m) to ceil((i + 1) * n / m).

    Parameters
    ----------
    out_w, out_h : int
        The width and the height of the output.

    Examples
    --------
    >>> sdc.SpatialAdaptiveAveragePooling(2, 1).forward(np.arange(8.0).reshape(1, 1, 2, 4))
    array([[[[2.5, 4.5]]]])
    """


class VolumetricAdaptiveAveragePooling(_AveragePooling, VolumetricAdaptive):
    """Average pooling of [batch, channels, depth, height, width] to [batch, channels, out_t, out_h, out_w].

    Along an axis of n cells and m outputs, window i runs from floor(i * n / m) to ceil((i + 1) * n / m).

    Parameters
    ----------
    out_t, out_w, out_h : int
        The depth, the width and the height of the output.

    Examples
    --------
    >>> sdc.VolumetricAdaptiveAveragePooling(1, 2, 1).forward(np.arange(16.0).reshape(1, 1, 2, 2, 4))
    array([[[[[6.5, 8.5]]]]])
    """
