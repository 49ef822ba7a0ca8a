"""Where the windows of pooling and convolution lie, one axis at a time. A cell is one position along the axis."""

from typing import NamedTuple

import numpy as np

from sparkdl_criteria.core import checks

#: As padding: as much as makes ceil(size / stride) windows. If that is odd, the extra cell goes at the end.
SAME = -1
_MAX_SETTING = 1 << 26


class ShapeMismatch(ValueError):
    """Says what the input was expected to be. The layer adds its name and the input's shape."""


class Windows(NamedTuple):
    """The windows along one axis, clipped to the input. Window k has `counts[k]` cells, from `starts[k]` on."""

    starts: np.ndarray
    counts: np.ndarray
    #: The number of cells if padding counts.
    padded_counts: np.ndarray
    #: The usual distance between two windows.
    stride: int
    #: The distance between two cells of one window.
    dilation: int


class Sliding(NamedTuple):
    """Windows of one size at even distances."""

    kernel: int
    stride: int = 1
    pad: int = 0
    dilation: int = 1
    ceil: bool = False

    @property
    def span(self) -> int:
        """The length from the first cell of a window to its last."""
        return (self.kernel - 1) * self.dilation + 1

    def padding(self, size: int) -> tuple[int, int]:
        """The cells added before and after an axis of `size`."""
        if self.pad != SAME:
            return self.pad, self.pad
        total = max((size - 1) // self.stride * self.stride + self.span - size, 0)
        return total // 2, total - total // 2

    def output_size(self, size: int, axis_name: str) -> int:
        """The number of windows. One that would start beyond the input is dropped in ceil mode, as in PyTorch."""
        before, after = self.padding(size)
        rounding = self.stride - 1 if self.ceil and self.pad != SAME else 0
        count = (size + before + after - self.span + rounding) // self.stride + 1
        if rounding and (count - 1) * self.stride >= size + before:
            count -= 1
        if size < 1 or count < 1:
            min_size = 1 if self.pad == SAME else max(self.span - before - after - rounding, 1)
            raise ShapeMismatch(f"a {axis_name} of at least {min_size}, not {size}, for {self._describe()}")
        return count

    def windows(self, size: int, axis_name: str) -> Windows:
        """The windows on an axis of `size`. Each must hold a cell of the input."""
        before, after = self.padding(size)
        starts = np.arange(self.output_size(size, axis_name)) * self.stride - before
        skipped = -(np.minimum(starts, 0) // self.dilation)
        reached, padded = (np.minimum(-((starts - end) // self.dilation), self.kernel) for end in (size, size + after))
        if (reached <= skipped).any():
            raise ShapeMismatch(f"a {axis_name} above {size}, at which {self._describe()} covers only padding")
        return Windows(starts + skipped * self.dilation, reached - skipped, padded, self.stride, self.dilation)

    def _describe(self) -> str:
        dilation = f", dilation {self.dilation}" if self.dilation > 1 else ""
        return f"a window of {self.kernel}{dilation} and padding {'SAME' if self.pad == SAME else self.pad}"


class Adaptive(NamedTuple):
    """A fixed number of windows. Window k runs from floor(k * size / outputs) to ceil((k + 1) * size / outputs)."""

    outputs: int

    def windows(self, size: int, axis_name: str) -> Windows:
        """The windows on an axis of `size`. They overlap unless `outputs` divides `size`."""
        if size < 1:
            raise ShapeMismatch(f"a {axis_name} of at least 1")
        edges = np.arange(self.outputs + 1) * size
        starts = edges[:-1] // self.outputs
        counts = -(-edges[1:] // self.outputs) - starts
        return Windows(starts, counts, counts, max(size // self.outputs, 1), 1)


def checked_sizes(owner: str, **settings: int) -> tuple[int, ...]:
    """Sizes, strides, dilations and pads, in the order given. A pad may also be 0 or `SAME`."""
    return tuple(
        checks.whole_number(owner, name, value, SAME if name.startswith("pad_") else 1, _MAX_SETTING)
        for name, value in settings.items()
    )
