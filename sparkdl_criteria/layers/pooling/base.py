"""What all pooling layers share: placing their windows on an input."""

import abc
import functools
import math
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sparkdl_criteria.backend.thread_pool import ParallelKernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, values_of
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.geometry import Adaptive, Misfit, Sliding, checked_planes, checked_sizes
from sparkdl_criteria.layers.pooling.global_kernels import LARGEST_PLANE
from sparkdl_criteria.layers.pooling.kernels import Grid, Planes, grid_of

AnyPooling = TypeVar("AnyPooling", bound="SlidingPooling")


class Side(NamedTuple):
    """The form of a batch before or after pooling."""

    shape: tuple[int, ...]
    #: Those of `Sequences`.
    offsets: np.ndarray | None = None

    @classmethod
    def of(cls, batch: Batch) -> "Side":
        """The form of `batch`."""
        return cls(values_of(batch).shape, batch._offsets if isinstance(batch, Sequences) else None)

    def around(self, values: np.ndarray) -> Batch:
        """`values` as a batch of this form."""
        return values if self.offsets is None else Sequences._trusted(values, self.offsets)


class Layout(NamedTuple):
    """A pooling layer's windows on one input."""

    grid: Grid
    planes: Planes
    large: Side
    small: Side

    @property
    def is_global(self) -> bool:
        """Whether each plane is one contiguous window that fills a vector, and no padding counts."""
        planes, grid = self.planes, self.grid
        whole = planes.channels == 1 and 16 <= grid.largest == planes.cells <= LARGEST_PLANE
        single = whole and math.prod(grid.shape) == 1 and planes.are_alike
        return single and grid.depths.item(2) * grid.rows.item(2) * grid.runs.item(2) == planes.cells

    def over_planes(self, kernel: ParallelKernel, large: np.ndarray, small: np.ndarray, extra: Any) -> None:
        """Run a kernel of `global_pooling`."""
        self.planes.share(kernel, self.planes.cells, large.reshape(-1), small.reshape(-1), extra)


class Pooling(Layer):
    """Input is a batch or one sample. A subclass states the windows along each of its axes."""

    _keeps_steps = False
    _rank: int
    format = "NCHW"
    count_include_pad = False

    @abc.abstractmethod
    def _axes(self, sizes: tuple[int, ...]) -> tuple[Sliding | Adaptive, ...]:
        """In the order of the array's axes."""

    def _layout(self, x: Batch, context: Context) -> Layout:
        last, rank = self.format == "NHWC", self._rank
        shape = checked_planes(self._name, x, context, rank, last).shape
        sizes = shape[len(shape) - rank - last :][:rank]
        try:
            return _layout_of(shape, last, self._axes(sizes), self.count_include_pad)
        except Misfit as error:
            raise checks.BadShape(self._name, shape, error) from None


@functools.lru_cache(maxsize=32)
def _layout_of(shape: tuple[int, ...], last: bool, axes: tuple[Sliding | Adaptive, ...], counts_pad: bool) -> Layout:
    cut = len(shape) - len(axes) - last
    before, sizes, after = shape[:cut], shape[cut : cut + len(axes)], shape[cut + len(axes) :]
    grid, channels, cells = grid_of(axes, sizes, counts_pad), math.prod(after), math.prod(sizes)
    starts = np.arange(math.prod(before) + 1) * channels
    planes = Planes(starts * cells, starts * math.prod(grid.shape), channels, cells)
    return Layout(grid, planes, Side(shape), Side((*before, *grid.shape, *after)))


class SlidingPooling(Pooling):
    """Windows of a fixed size, whose number is rounded down or up."""

    #: The attribute that says which.
    _ceil_name: str
    #: In the order of the array's axes.
    _windows: tuple[Sliding, ...]

    def ceil(self: AnyPooling) -> AnyPooling:
        """Keep a last window that reaches beyond the padded input, if it starts inside the input."""
        setattr(self, self._ceil_name, True)
        return self

    def floor(self: AnyPooling) -> AnyPooling:
        """Keep only windows that lie wholly inside the padded input."""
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
