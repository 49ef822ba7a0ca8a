"""Convolution along time, as matrix products over blocks of unfolded windows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sparkdl_criteria.backend.jit import kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.regularizers import Regularizer
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, describe_shape, like, offsets_of, values_of
from sparkdl_criteria.layers.base import float_values
from sparkdl_criteria.layers.linear import Affine

# Windows are unfolded in blocks of about this many numbers, but in enough rows for BLAS to reach its speed.
_BLOCK, _FEWEST_ROWS = 1 << 18, 256


@kernel
def _unfold(x: np.ndarray, starts: np.ndarray, firsts: np.ndarray, ends: np.ndarray, windows: np.ndarray) -> None:
    """Copy window k from flat `x[starts[k]:]`, with zeros outside its sequence `x[firsts[k] : ends[k]]`."""
    for k in range(len(windows)):
        window, low = windows[k], max(starts[k], firsts[k])
        inside = x[low : min(starts[k] + len(window), ends[k])]
        if len(inside) < len(window):
            for c in range(len(window)):
                window[c] = 0
        window = window[low - starts[k] :]
        for c in range(len(inside)):
            window[c] = inside[c]


@kernel
def _fold(x: np.ndarray, starts: np.ndarray, firsts: np.ndarray, ends: np.ndarray, windows: np.ndarray) -> None:
    """The transpose of `_unfold`: add each window to where it came from."""
    for k in range(len(windows)):
        low = max(starts[k], firsts[k])
        window, inside = windows[k][low - starts[k] :], x[low : min(starts[k] + windows.shape[1], ends[k])]
        for c in range(len(inside)):
            inside[c] += window[c]


class TemporalConvolution(Affine):
    """A linear layer on each window of `kernel_w` steps, taken every `stride_w` steps.

    Input is [batch, time, input_frame_size], `Sequences`, or one sequence of [time, input_frame_size]. A sequence of
    n steps gives (n - kernel_w) // stride_w + 1. With `same_length` it gives n, as if it lay between zeros (one more
    after it than before, for an even window). No window reaches into another sequence.

    The weight is (output_frame_size, kernel_w * input_frame_size), earliest step first. With `propagate_back` false
    the gradient of the input is 0.
    """

    def __init__(
        self,
        input_frame_size: int,
        output_frame_size: int,
        kernel_w: int,
        stride_w: int = 1,
        propagate_back: bool = True,
        weight_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        init_weight: Any = None,
        init_bias: Any = None,
        init_grad_weight: Any = None,
        init_grad_bias: Any = None,
        *,
        same_length: bool = False,
    ) -> None:
        owner = self._name
        self.input_frame_size = checks.whole_number(owner, "input_frame_size", input_frame_size)
        self.output_frame_size = checks.whole_number(owner, "output_frame_size", output_frame_size)
        self.kernel_w = checks.whole_number(owner, "kernel_w", kernel_w)
        self.stride_w = checks.whole_number(owner, "stride_w", stride_w, 1, 2**31)
        self.propagate_back = checks.flag(owner, "propagate_back", propagate_back)
        self.same_length = checks.flag(owner, "same_length", same_length)
        if self.same_length and self.stride_w != 1:
            raise ValueError(f"{owner}: stride_w is {stride_w}, expected 1 with same_length=True")
        self._keeps_steps = self.same_length or self.kernel_w == self.stride_w == 1
        self._mixes_steps = self.kernel_w > 1
        shape = self.output_frame_size, self.kernel_w * self.input_frame_size
        regularizers = {"weight_regularizer": weight_regularizer, "bias_regularizer": bias_regularizer}
        super().__init__(shape, shape[0], True, regularizers, init_weight, init_bias, init_grad_weight, init_grad_bias)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        values = float_values(x, self.weight.dtype)
        ranks = (2,) if isinstance(x, Sequences) else (3,) if context.batched else (2, 3)
        if values.ndim not in ranks or values.shape[-1] != self.input_frame_size:
            raise checks.BadShape(self._name, describe_shape(x), f"[batch, time, {self.input_frame_size}]")
        sequences = as_sequences(x if isinstance(x, Sequences) or x.ndim == 3 else x[None])
        offsets = offsets_of(self._output_length(sequences.lengths))
        bounds = self._bounds(sequences, offsets)
        y = np.empty((offsets[-1], self.output_frame_size), values.dtype)
        for block, windows in self._blocks(values, bounds):
            self._project(windows, y[block])
        if isinstance(x, Sequences):
            return Sequences._trusted(y, offsets), bounds
        steps = int(self._output_length(x.shape[-2]))
        # On Spark a batch is rectangular only by chance, and a short sequence must fare as it does in `Sequences`.
        if steps == 0 and not (self.same_length or context.replicated):
            expected = f"at least {self.kernel_w} time steps; or pass same_length=True"
            raise checks.BadShape(self._name, describe_shape(x), expected)
        return y.reshape(*x.shape[:-2], steps, self.output_frame_size), bounds

    def _backward(self, x: Batch, saved: Any, gradient: Batch, wanted: bool) -> Batch | None:
        slopes = values_of(gradient).reshape(-1, self.output_frame_size)
        values, wanted = values_of(x).astype(slopes.dtype, copy=False), wanted and self.propagate_back
        result = np.zeros(values.shape if wanted else 0, slopes.dtype)
        for block, windows in self._blocks(values, saved):
            back = self._project_back(windows, slopes[block], wanted)
            if back is not None:
                _fold(result.ravel(), saved[0][block], saved[1][block], saved[2][block], back)
        return like(x, result) if wanted else None

    def _output_length(self, length: Any) -> Any:
        return length if self.same_length else np.maximum((length - self.kernel_w) // self.stride_w + 1, 0)

    def _bounds(self, sequences: Sequences, output_offsets: np.ndarray) -> list[np.ndarray]:
        """For each window, where it starts in the flat input, and where its sequence starts and ends."""
        counts, size = np.diff(output_offsets), self.input_frame_size
        firsts, ends = (np.repeat(side * size, counts) for side in (sequences._offsets[:-1], sequences._offsets[1:]))
        steps = np.arange(output_offsets[-1]) - np.repeat(output_offsets[:-1], counts)
        before = (self.kernel_w - 1) // 2 if self.same_length else 0
        return [firsts + (steps * self.stride_w - before) * size, firsts, ends]

    def _blocks(self, values: np.ndarray, bounds: list[np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
        (starts, firsts, ends), size = bounds, self.weight.shape[1]
        rows = max(_BLOCK // size, _FEWEST_ROWS)
        room = np.empty((min(rows, len(starts)), size), values.dtype)
        for first in range(0, len(starts), rows):
            block, windows = slice(first, first + rows), room[: len(starts) - first]
            _unfold(values.ravel(), starts[block], firsts[block], ends[block], windows)
            yield block, windows
