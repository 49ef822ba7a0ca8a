"""The convolution layers for images and volumes. `routes.py` computes their passes."""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.regularizers import Regularizer
from sparkdl_criteria.core.sequences import Batch
from sparkdl_criteria.layers.affine import Affine, InitialValues
from sparkdl_criteria.layers.arithmetic import allow_nonfinite
from sparkdl_criteria.layers.batches import float_values
from sparkdl_criteria.layers.convolution import routes
from sparkdl_criteria.layers.convolution.im2col import Geometry
from sparkdl_criteria.layers.geometry import ShapeMismatch, Sliding, checked_sizes
from sparkdl_criteria.layers.shapes import axis_names, checked_format, checked_planes


class _Convolution(Affine):
    """Cross-correlation with zero padding, as in BigDL and PyTorch."""

    _keeps_steps = False
    n_input_plane: int
    n_output_plane: int
    n_group, propagate_back, data_format = 1, True, "NCHW"
    #: In the order of the array's axes.
    _axes: tuple[Sliding, ...]

    def _forward(self, x: Batch, context: Context) -> tuple[np.ndarray, Geometry]:
        rank = len(self._axes)
        values = float_values(checked_planes(self._name, x, context, rank, self._channels_last), self.weight.dtype)
        try:
            geometry = _geometry_of(values.shape, self._axes, self._channels_last, self.n_input_plane)
        except ShapeMismatch as error:
            raise checks.BadShape(self._name, values.shape, error) from None
        input, weight = self._to_channels_first(values), self._weight_matrices(values.dtype)
        bias = np.zeros(self.n_output_plane, values.dtype) if self.bias is None else self.bias.astype(values.dtype)
        y = routes.forward(geometry, input, weight, bias)
        y = y.reshape(*values.shape[: -rank - 1], self.n_output_plane, *geometry.outputs[-rank:])
        return self._from_channels_first(y), geometry

    def _backward(
        self, x: np.ndarray, saved: Geometry, grad_output: np.ndarray, needs_input_grad: bool
    ) -> np.ndarray | None:
        input = self._to_channels_first(x.astype(grad_output.dtype, copy=False))
        grad = self._to_channels_first(grad_output).reshape(saved.samples, self.n_output_plane, saved.output_cells)
        with allow_nonfinite():
            weight, needs = self._weight_matrices(grad.dtype), needs_input_grad and self.propagate_back
            grad_input, grad_weight = routes.backward(saved, input, weight, grad, needs, not self._weight.frozen)
            if grad_weight is not None:
                total = self._outputs_first(self._weight._grad_values)
                total += grad_weight.reshape(total.shape)
            if self._bias and not self._bias.frozen:
                self._bias._grad_values[...] += routes.bias_grad(grad)
        return None if grad_input is None else self._from_channels_first(grad_input)

    @property
    def _channels_last(self) -> bool:
        return self.data_format == "NHWC"

    def _to_channels_first(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.moveaxis(array, -1, -3)) if self._channels_last else array

    def _from_channels_first(self, array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.moveaxis(array, -3, -1)) if self._channels_last else array

    def _outputs_first(self, weight: np.ndarray) -> np.ndarray:
        """A view of the weight or its gradient, with outputs before inputs before the window."""
        return weight.transpose(0, 4, 3, 1, 2) if self._channels_last else weight

    def _weight_matrices(self, dtype: np.dtype) -> np.ndarray:
        """The weight as [groups, outputs of a group, weights of an output]."""
        weight = np.ascontiguousarray(self._outputs_first(self.weight), dtype)
        return weight.reshape(self.n_group, self.n_output_plane // self.n_group, -1)


class SpatialConvolution(_Convolution):
    """Convolves [batch, n_input_plane, height, width], or one image, to [batch, n_output_plane, height', width'].

    It is a cross-correlation, as in PyTorch. An axis of n cells gives (n + 2 * pad - kernel) // stride + 1 outputs.

    Parameters
    ----------
    n_input_plane, n_output_plane : int
        The number of channels before and after.
    kernel_w, kernel_h : int
        The width and the height of a window.
    stride_w, stride_h : int
        The strides along the width and the height.
    pad_w, pad_h : int
        The zeros added on each side. -1 means SAME: ceil(size / stride) outputs.
    n_group : int
        The channels form this many groups, and each group of outputs reads only its group of inputs.
    propagate_back : bool
        If false, the gradient of the input is 0.
    wRegularizer, bRegularizer : L1L2Regularizer, optional
        The regularisers of the weight and of the bias.
    init_weight, init_bias : array-like, optional
        The first weight and bias. By default both are drawn uniformly from ±1 / sqrt(fan-in). The weight has BigDL's
        shape, (n_group, n_output_plane / n_group, n_input_plane / n_group, kernel_h, kernel_w).
    init_grad_weight, init_grad_bias : array-like, optional
        The first values of their gradients, by default 0.
    with_bias : bool
        Whether to add a bias.
    data_format : {"NCHW", "NHWC"}
        With "NHWC" the channels come last, `n_group` must be 1, and the weight is
        (1, kernel_h, kernel_w, n_input_plane, n_output_plane).

    Examples
    --------
    >>> sdc.SpatialConvolution(3, 8, 3, 3, pad_w=1, pad_h=1).forward(np.ones((2, 3, 10, 12))).shape
    (2, 8, 10, 12)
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
        init_weight: ArrayLike | None = None,
        init_bias: ArrayLike | None = None,
        init_grad_weight: ArrayLike | None = None,
        init_grad_bias: ArrayLike | None = None,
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
        if self._channels_last:
            shape = 1, *window, inputs, outputs
        else:
            shape = groups, outputs // groups, inputs // groups, *window
        initial = InitialValues(init_weight, init_bias, init_grad_weight, init_grad_bias)
        super().__init__(shape, outputs, self.with_bias, initial, wRegularizer=wRegularizer, bRegularizer=bRegularizer)


class VolumetricConvolution(_Convolution):
    """Convolves [batch, n_input_plane, depth, height, width], or one volume, as `SpatialConvolution` does images.

    Parameters
    ----------
    n_input_plane, n_output_plane : int
        The number of channels before and after.
    k_t, k_w, k_h : int
        The depth, the width and the height of a window.
    d_t, d_w, d_h : int
        The strides along those axes.
    pad_t, pad_w, pad_h : int
        The zeros added on each side. -1 means SAME: ceil(size / stride) outputs.
    with_bias : bool
        Whether to add a bias.
    wRegularizer, bRegularizer : L1L2Regularizer, optional
        The regularisers of the weight and of the bias.
    init_weight, init_bias : array-like, optional
        The first weight, (n_output_plane, n_input_plane, k_t, k_h, k_w), and bias. By default both are drawn uniformly
        from ±1 / sqrt(fan-in).

    Examples
    --------
    >>> sdc.VolumetricConvolution(1, 4, 3, 3, 3).forward(np.ones((2, 1, 5, 6, 7))).shape
    (2, 4, 3, 4, 5)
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
        init_weight: ArrayLike | None = None,
        init_bias: ArrayLike | None = None,
    ) -> None:
        owner = self._name
        inputs, outputs = checked_sizes(owner, n_input_plane=n_input_plane, n_output_plane=n_output_plane)
        self.n_input_plane, self.n_output_plane = inputs, outputs
        self.k_t, self.d_t, self.pad_t = depth = checked_sizes(owner, k_t=k_t, d_t=d_t, pad_t=pad_t)
        self.k_w, self.d_w, self.pad_w = width = checked_sizes(owner, k_w=k_w, d_w=d_w, pad_w=pad_w)
        self.k_h, self.d_h, self.pad_h = height = checked_sizes(owner, k_h=k_h, d_h=d_h, pad_h=pad_h)
        self._axes = tuple(Sliding(size, stride, pad) for size, stride, pad in (depth, height, width))
        self.with_bias = checks.flag(owner, "with_bias", with_bias)
        shape = outputs, inputs, self.k_t, self.k_h, self.k_w
        initial = InitialValues(init_weight, init_bias)
        super().__init__(shape, outputs, self.with_bias, initial, wRegularizer=wRegularizer, bRegularizer=bRegularizer)


@functools.lru_cache(maxsize=64)
def _geometry_of(shape: tuple[int, ...], axes: tuple[Sliding, ...], channels_last: bool, n_channels: int) -> Geometry:
    """The windows of `axes` on an array of `shape`, which must have `n_channels`. Raises `ShapeMismatch`."""
    rank = len(axes)
    channels, sizes = (shape[-1], shape[-3:-1]) if channels_last else (shape[-rank - 1], shape[-rank:])
    if channels != n_channels:
        where = "the last axis" if channels_last else f"the axis before the {axis_names(rank)[0]}"
        raise ShapeMismatch(f"{n_channels} channels on {where}")
    outputs = tuple(map(Sliding.output_size, axes, sizes, axis_names(rank)))
    if rank == 2:
        axes, sizes, outputs = (Sliding(1), *axes), (1, *sizes), (1, *outputs)
    window, strides = tuple(axis.kernel for axis in axes), tuple(axis.stride for axis in axes)
    pads = tuple(axis.padding(size)[0] for axis, size in zip(axes, sizes, strict=True))
    return Geometry(math.prod(shape[: -rank - 1]), channels, sizes, outputs, window, strides, pads)
