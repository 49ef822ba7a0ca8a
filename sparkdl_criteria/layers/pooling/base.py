"""What all pooling layers share: placing their windows on an input."""

import abc
from typing import TypeVar

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.geometry import Adaptive, ShapeMismatch, Sliding, checked_sizes
from sparkdl_criteria.layers.pooling.layout import Layout, layout_of
from sparkdl_criteria.layers.shapes import checked_planes

AnyPooling = TypeVar("AnyPooling", bound="SlidingPooling")


class Pooling(Layer):
    """Input is a batch or one sample. A subclass states the windows along each of its axes."""

    _keeps_steps = False
    #: The number of axes that are pooled.
    _rank: int
    format = "NCHW"
    count_include_pad = False

    @abc.abstractmethod
    def _axes(self, sizes: tuple[int, ...]) -> tuple[Sliding | Adaptive, ...]:
        """The windows along each pooled axis, in the order of the array's axes, whose lengths are `sizes`."""

    def _layout(self, x: Batch, context: Context) -> Layout:
        channels_last, rank = self.format == "NHWC", self._rank
        shape = checked_planes(self._name, x, context, rank, channels_last).shape
        sizes = shape[len(shape) - rank - channels_last :][:rank]
        try:
            return layout_of(shape, channels_last, self._axes(sizes), self.count_include_pad)
        except ShapeMismatch as error:
            raise checks.BadShape(self._name, shape, error) from None


class SlidingPooling(Pooling):
    """Windows of a fixed size, whose number is rounded down or up."""

    #: The name of the argument that chooses the rounding, which differs between BigDL's layers.
    _ceil_name: str
    #: In the order of the array's axes.
    _windows: tuple[Sliding, ...]

    def ceil(self: AnyPooling) -> AnyPooling:
        """Keep a last window that reaches beyond the padded input, if it starts inside the input. Returns the layer."""
        setattr(self, self._ceil_name, True)
        return self

    def floor(self: AnyPooling) -> AnyPooling:
        """Keep only windows that lie wholly inside the padded input. Returns the layer."""
        setattr(self, self._ceil_name, False)
        return self

    def _set_windows(self, ceil: bool, *axes: dict[str, int]) -> None:
        """Check and keep the size, stride, pad and perhaps dilation of each axis, under their arguments' names."""
        setattr(self, self._ceil_name, checks.flag(self._name, self._ceil_name, ceil))
        self._rank, self._windows = len(axes), ()
        for settings in axes:
            size, stride, pad, *dilation = values = checked_sizes(self._name, **settings)
            vars(self).update(zip(settings, values, strict=True))
            axis = Sliding(size, stride, pad, dilation[0] if dilation else 1)
            if pad > axis.span // 2:
                dilated = f" ({size} dilated by {axis.dilation})" if axis.dilation > 1 else ""
                raise ValueError(
                    f"{self._name}: {list(settings)[2]} is {pad}, expected at most {axis.span // 2}, "
                    f"half the window of {axis.span}{dilated}"
                )
            self._windows += (axis,)

    def _axes(self, sizes: tuple[int, ...]) -> tuple[Sliding, ...]:
        return tuple(Sliding(*axis[:4], getattr(self, self._ceil_name)) for axis in self._windows)


class SpatialAdaptive(Pooling):
    """A fixed number of windows in an image."""

    _rank = 2

    def __init__(self, out_w: int, out_h: int) -> None:
        self.out_w, self.out_h = checked_sizes(self._name, out_w=out_w, out_h=out_h)

    def _axes(self, sizes: tuple[int, ...]) -> tuple[Adaptive, ...]:
        return Adaptive(self.out_h), Adaptive(self.out_w)


class VolumetricAdaptive(Pooling):
    """A fixed number of windows in a volume."""

    _rank = 3

    def __init__(self, out_t: int, out_w: int, out_h: int) -> None:
        self.out_t, self.out_w, self.out_h = checked_sizes(self._name, out_t=out_t, out_w=out_w, out_h=out_h)

    def _axes(self, sizes: tuple[int, ...]) -> tuple[Adaptive, ...]:
        return Adaptive(self.out_t), Adaptive(self.out_h), Adaptive(self.out_w)
