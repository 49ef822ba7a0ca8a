"""Where windows lie. Pooling and convolution of every rank check and place theirs here, one axis at a time."""

from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape

#: As padding: as much as makes ceil(size / stride) windows, with the odd cell last.
SAME = -1
_LARGEST_SETTING = 1 << 26
_AXIS_NAMES = ("depth", "height", "width")


class Misfit(ValueError):
    """What an input was expected to be. The layer adds its own name and the input's shape."""


class Windows(NamedTuple):
    """The windows along one axis, cut to the input. Window k has `counts[k]` cells, from `firsts[k]` on."""

    firsts: np.ndarray
    counts: np.ndarray
    #: The number of cells if padding counts.
    padded_counts: np.ndarray
    #: The usual distance between two windows, and that between two cells of one.
    stride: int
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
        """From the first cell of a window to its last."""
        return (self.kernel - 1) * self.dilation + 1

    def padding(self, size: int) -> tuple[int, int]:
        """The cells added before and after an axis of `size`."""
        if self.pad != SAME:
            return self.pad, self.pad
        total = max((size - 1) // self.stride * self.stride + self.span - size, 0)
        return total // 2, total - total // 2

    def outputs(self, size: int, axis: str) -> int:
        """The number of windows. One that would start beyond the input is dropped in ceil mode, as in PyTorch."""
        before, after = self.padding(size)
        rounding = self.stride - 1 if self.ceil and self.pad != SAME else 0
        count = (size + before + after - self.span + rounding) // self.stride + 1
        if rounding and (count - 1) * self.stride >= size + before:
            count -= 1
        if size < 1 or count < 1:
            least = 1 if self.pad == SAME else max(self.span - before - after - rounding, 1)
            raise Misfit(f"a {axis} of at least {least}, not {size}, for {self._described()}")
        return count

    def windows(self, size: int, axis: str) -> Windows:
        """Each window must hold a cell of the input."""
        before, after = self.padding(size)
        starts = np.arange(self.outputs(size, axis)) * self.stride - before
        skipped = -(np.minimum(starts, 0) // self.dilation)
        reached, padded = (np.minimum(-((starts - end) // self.dilation), self.kernel) for end in (size, size + after))
        if (reached <= skipped).any():
            raise Misfit(f"a {axis} above {size}, at which {self._described()} covers only padding")
        return Windows(starts + skipped * self.dilation, reached - skipped, padded, self.stride, self.dilation)

    def _described(self) -> str:
        dilation = f", dilation {self.dilation}" if self.dilation > 1 else ""
        return f"a window of {self.kernel}{dilation} and padding {'SAME' if self.pad == SAME else self.pad}"


class Adaptive(NamedTuple):
    """A fixed number of windows. Window k runs from floor(k * size / outputs) to ceil((k + 1) * size / outputs)."""

    outputs: int

    def windows(self, size: int, axis: str) -> Windows:
        """They overlap unless `outputs` divides `size`."""
        if size < 1:
            raise Misfit(f"a {axis} of at least 1")
        edges = np.arange(self.outputs + 1) * size
        firsts = edges[:-1] // self.outputs
        counts = -(-edges[1:] // self.outputs) - firsts
        return Windows(firsts, counts, counts, max(size // self.outputs, 1), 1)


def checked_sizes(owner: str, **settings: Any) -> tuple[int, ...]:
    """Sizes, strides, dilations and pads, in the order given."""
    return tuple(
        checks.whole_number(owner, name, value, SAME if name.startswith("pad_") else 1, _LARGEST_SETTING)
        for name, value in settings.items()
    )


def checked_format(owner: str, name: str, value: Any) -> str:
    """BigDL's name for the order of an image's axes."""
    if not (isinstance(value, str) and value.upper() in ("NCHW", "NHWC")):
        raise ValueError(f"{owner}: {name} is {value!r:.60}, expected 'NCHW' or 'NHWC'")
    return value.upper()


def axis_names(rank: int) -> tuple[str, ...]:
    """For messages, in the order of an array's axes."""
    return ("length",) if rank == 1 else _AXIS_NAMES[-rank:]


def checked_planes(owner: str, x: Batch, context: Context, rank: int, channels_last: bool) -> np.ndarray:
    """`x`, if it is a batch or one sample with channels and `rank` more axes."""
    if isinstance(x, Sequences) or x.ndim not in (rank + 2, rank + 1 + context.batched):
        axes = ", ".join((*axis_names(rank), "channels") if channels_last else ("channels", *axis_names(rank)))
        raise checks.BadShape(owner, describe_shape(x), f"[batch, {axes}]{'' if context.batched else f' or [{axes}]'}")
    return x
