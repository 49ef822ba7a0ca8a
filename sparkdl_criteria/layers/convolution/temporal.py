"""Convolution along time, as matrix products over blocks of unfolded windows (im2col)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.backend.jit import helper, kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.regularizers import Regularizer
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, describe_shape, like, offsets_of, values_of
from sparkdl_criteria.layers.affine import Affine, InitialValues
from sparkdl_criteria.layers.batches import float_values
from sparkdl_criteria.layers.geometry import checked_sizes
from sparkdl_criteria.layers.shapes import check_sequence_input

# Windows are unfolded in blocks of about this many elements, but in enough rows for BLAS to reach its speed.
_BLOCK_SIZE, _MIN_BLOCK_ROWS = 1 << 18, 256


class _Bounds(NamedTuple):
    """For each window, where it starts in the flat input, and where its sequence starts and ends."""

    starts: np.ndarray
    sequence_starts: np.ndarray
    sequence_ends: np.ndarray

    def select(self, rows: slice) -> "_Bounds":
        return _Bounds(self.starts[rows], self.sequence_starts[rows], self.sequence_ends[rows])


@helper
def _inside(x: np.ndarray, bounds: _Bounds, k: int, start: int, size: int) -> tuple[np.ndarray, int]:
    """The part of `x[start : start + size]` that lies in the sequence of window k, and how much comes before it."""
    low = max(start, bounds.sequence_starts[k])
    return x[low : max(min(start + size, bounds.sequence_ends[k]), low)], low - start


@kernel
def _unfold(x: np.ndarray, bounds: _Bounds, distance: int, windows: np.ndarray) -> None:
    """Copy each window from the flat `x`, with zeros where it lies outside its sequence.

    `windows` is [windows, pieces, size]. The numbers of a piece are adjacent in `x`, and pieces are `distance` apart.
    """
    for k in range(len(windows)):
        for j in range(windows.shape[1]):
            piece = windows[k, j]
            inside, before = _inside(x, bounds, k, bounds.starts[k] + j * distance, len(piece))
            if len(inside) < len(piece):
                for c in range(len(piece)):
                    piece[c] = 0
            piece = piece[before:]
            for c in range(len(inside)):
                piece[c] = inside[c]


@kernel
def _fold(x: np.ndarray, bounds: _Bounds, distance: int, windows: np.ndarray) -> None:
    """The transpose of `_unfold`: add each window to where it came from."""
    for k in range(len(windows)):
        for j in range(windows.shape[1]):
            inside, before = _inside(x, bounds, k, bounds.starts[k] + j * distance, windows.shape[2])
            piece = windows[k, j][before:]
            for c in range(len(inside)):
                inside[c] += piece[c]


class TemporalConvolution(Affine):
    """A linear layer on each window of time steps of [batch, time, input_frame_size].

    The input may also be `Sequences` or one sequence. A window spans (kernel_w - 1) * dilation + 1 steps, a sequence of
    n steps gives (n - span) // stride_w + 1, and no window reaches into another sequence.

    Parameters
    ----------
    input_frame_size, output_frame_size : int
        The number of features of a step before and after.
    kernel_w, stride_w : int
        The number of steps in a window, and from one window to the next.
    propagate_back : bool
        If false, the gradient of the input is 0.
    weight_regularizer, bias_regularizer : L1L2Regularizer, optional
        The regularisers of the weight and of the bias.
    init_weight, init_bias : array-like, optional
        The first weight, (output_frame_size, kernel_w * input_frame_size) with the earliest step first, and bias. By
        default both are drawn uniformly from ±1 / sqrt(kernel_w * input_frame_size).
    init_grad_weight, init_grad_bias : array-like, optional
        The first values of their gradients, by default 0.
    same_length : bool
        Whether n steps give n, as if the sequence lay between zeros (one more after it than before, for an even
        span). It needs a stride of 1.
    causal : bool
        Whether all those zeros come before the sequence, so that no output depends on a later step. Then n steps give
        n, or with a stride the outputs of steps 1, 1 + stride_w and so on.
    dilation : int
        The distance between the steps of a window.

    Examples
    --------
    >>> layer = sdc.TemporalConvolution(1, 1, 2, init_weight=[[-1, 1]], init_bias=[0])
    >>> layer.forward([[[1.0], [4.0], [9.0]]]).tolist()
    [[[3.0], [5.0]]]
    >>> layer = sdc.TemporalConvolution(1, 1, 2, init_weight=[[-1, 1]], init_bias=[0], causal=True, dilation=2)
    >>> layer.forward([[[1.0], [4.0], [9.0]]]).tolist()
    [[[1.0], [4.0], [8.0]]]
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
        init_weight: ArrayLike | None = None,
        init_bias: ArrayLike | None = None,
        init_grad_weight: ArrayLike | None = None,
        init_grad_bias: ArrayLike | None = None,
        *,
        same_length: bool = False,
        causal: bool = False,
        dilation: int = 1,
    ) -> None:
        owner = self._name
        self.input_frame_size = checks.whole_number(owner, "input_frame_size", input_frame_size)
        self.output_frame_size = checks.whole_number(owner, "output_frame_size", output_frame_size)
        self.kernel_w = checks.whole_number(owner, "kernel_w", kernel_w)
        self.stride_w = checks.whole_number(owner, "stride_w", stride_w, 1, 2**31)
        self.propagate_back = checks.flag(owner, "propagate_back", propagate_back)
        self.same_length = checks.flag(owner, "same_length", same_length)
        self.causal = checks.flag(owner, "causal", causal)
        (self.dilation,) = checked_sizes(owner, dilation=dilation)
        if self.same_length and self.stride_w != 1:
            raise ValueError(f"{owner}: stride_w is {stride_w}, expected 1 with same_length=True")
        self._keeps_steps = self.stride_w == 1 and (self.same_length or self.causal or self.kernel_w == 1)
        self._mixes_steps = self.kernel_w > 1
        shape = self.output_frame_size, self.kernel_w * self.input_frame_size
        regularizers = {"weight_regularizer": weight_regularizer, "bias_regularizer": bias_regularizer}
        initial = InitialValues(init_weight, init_bias, init_grad_weight, init_grad_bias)
        super().__init__(shape, self.output_frame_size, True, initial, **regularizers)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, _Bounds]:
        check_sequence_input(self._name, x, context, self.input_frame_size)
        values = float_values(x, self.weight.dtype)
        sequences = as_sequences(x if isinstance(x, Sequences) or x.ndim == 3 else x[None])
        offsets = offsets_of(self._output_lengths(sequences.lengths))
        bounds = self._bounds(sequences, offsets)
        y = np.empty((offsets[-1], self.output_frame_size), values.dtype)
        for rows, windows in self._unfolded_blocks(values, bounds):
            self._linear_forward(windows, y[rows])
        if isinstance(x, Sequences):
            return Sequences._trusted(y, offsets), bounds
        steps = int(self._output_lengths(x.shape[-2]))
        # On Spark a batch is rectangular only by chance, and a short sequence must be treated as in `Sequences`.
        if steps == 0 and not (self.same_length or self.causal or context.replicated):
            expected = f"at least {self._span} time steps; or pass same_length=True"
            raise checks.BadShape(self._name, describe_shape(x), expected)
        return y.reshape(*x.shape[:-2], steps, self.output_frame_size), bounds

    def _backward(self, x: Batch, saved: _Bounds, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        needs_input_grad = needs_input_grad and self.propagate_back
        grad = values_of(grad_output).reshape(-1, self.output_frame_size)
        values = values_of(x).astype(grad.dtype, copy=False)
        grad_input = np.zeros(values.shape if needs_input_grad else 0, grad.dtype)
        for rows, windows in self._unfolded_blocks(values, saved):
            grad_windows = self._linear_backward(windows, grad[rows], needs_input_grad)
            if grad_windows is not None:
                _fold(grad_input.ravel(), saved.select(rows), *self._in_pieces(grad_windows))
        return like(x, grad_input) if needs_input_grad else None

    @property
    def _span(self) -> int:
        return (self.kernel_w - 1) * self.dilation + 1

    def _output_lengths(self, lengths: np.ndarray | int) -> np.ndarray:
        least = 1 if self.same_length or self.causal else self._span
        return np.maximum((lengths - least) // self.stride_w + 1, 0)

    def _in_pieces(self, windows: np.ndarray) -> tuple[int, np.ndarray]:
        """The last arguments of `_unfold`. Without dilation a window is one piece."""
        pieces = self.kernel_w if self.dilation > 1 else 1
        return self.dilation * self.input_frame_size, windows.reshape(len(windows), pieces, -1)

    def _bounds(self, sequences: Sequences, output_offsets: np.ndarray) -> _Bounds:
        counts, size = np.diff(output_offsets), self.input_frame_size
        starts, ends = (np.repeat(edge * size, counts) for edge in (sequences._offsets[:-1], sequences._offsets[1:]))
        steps = np.arange(output_offsets[-1]) - np.repeat(output_offsets[:-1], counts)
        pad = self._span - 1 if self.causal else (self._span - 1) // 2 if self.same_length else 0
        return _Bounds(starts + (steps * self.stride_w - pad) * size, starts, ends)

    def _unfolded_blocks(self, values: np.ndarray, bounds: _Bounds) -> Iterator[tuple[slice, np.ndarray]]:
        """Some rows of the output and their windows at a time. The blocks share one buffer."""
        count, window_size = len(bounds.starts), self.weight.shape[1]
        block_rows = max(_BLOCK_SIZE // window_size, _MIN_BLOCK_ROWS)
        buffer = np.empty((min(block_rows, count), window_size), values.dtype)
        for first in range(0, count, block_rows):
            rows, windows = slice(first, first + block_rows), buffer[: count - first]
            _unfold(values.ravel(), bounds.select(rows), *self._in_pieces(windows))
            yield rows, windows
