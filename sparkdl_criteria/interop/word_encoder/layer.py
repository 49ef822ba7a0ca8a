"""The layer that runs an encoder over sentences of any length, and picks the first piece of each word."""

import math
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, offsets_of, values_of
from sparkdl_criteria.interop.module.layer import TorchModule
from sparkdl_criteria.interop.word_encoder.pieces import NO_PIECE
from sparkdl_criteria.layers.base import Layer

# Neighbouring windows share at least this part of their pieces, so a word sees half as many on each side.
_OVERLAP = 0.25


class _Saved(NamedTuple):
    windows: Sequences
    #: For each word, the place of its first piece among the values of `windows`.
    places: np.ndarray
    by_encoder: object


class WordEncoder(Layer):
    """Maps the result of `WordPieces.ids`, as [batch, words, pieces] or `Sequences`, to a vector for each word.

    A sentence of more than `window` pieces, `frame` included, is cut into overlapping windows. Each word takes its
    vector from the one in which it is nearest to the middle, so the layers after this see whole sentences.
    """

    _mixes_steps = True

    def __init__(self, encoder: TorchModule, window: int, frame: tuple[list[int], list[int]]) -> None:
        super().__init__()
        self.encoder, self.window, self.frame = encoder, window, frame

    def compute_output(self, input: Batch, context: Context) -> tuple[Batch, _Saved]:
        windows, places = self._windows(as_sequences(input))
        states, saved = self.encoder.compute_output(windows, context)
        vectors = states.values[places]
        if isinstance(input, Sequences):
            return input._with(vectors), _Saved(windows, places, saved)
        return vectors.reshape(*input.shape[:2], vectors.shape[1]), _Saved(windows, places, saved)

    def compute_gradient(self, input: Batch, saved: _Saved, grad_output: Batch, context: Context) -> None:
        grad = values_of(grad_output)
        spread = np.zeros((len(saved.windows.values), grad.shape[-1]), grad.dtype)
        spread[saved.places] = grad.reshape(-1, grad.shape[-1])
        self.encoder.compute_gradient(saved.windows, saved.by_encoder, saved.windows._with(spread), context)

    def _windows(self, sentences: Sequences) -> tuple[Sequences, np.ndarray]:
        """The encoder's input, and the place in it of each word's first piece."""
        before, after = (np.array(ids, np.int64) for ids in self.frame)
        size, windows, places, done = self.window - len(before) - len(after), [], [], 0
        for words in filter(len, (sentences[k] for k in range(len(sentences)))):
            is_piece = words != NO_PIECE
            pieces, firsts = words[is_piece], offsets_of(is_piece.sum(axis=1))[:-1]
            starts = window_starts(len(pieces), size)
            windows += [np.concatenate([before, pieces[start : start + size], after]) for start in starts]
            # A word goes to the next window from the middle of their overlap on.
            chosen = np.searchsorted((starts[:-1] + size + starts[1:]) // 2, firsts, side="right")
            places.append(done + chosen * self.window + len(before) + firsts - starts[chosen])
            done += len(starts) * len(windows[-1])
        nothing = np.empty(0, np.int64)
        joined = Sequences(np.concatenate([nothing, *windows]), [len(window) for window in windows])
        return joined, np.concatenate([nothing, *places])


def window_starts(pieces: int, size: int) -> np.ndarray:
    """Where the fewest windows of `size` start that cover so many pieces, evenly spread and overlapping."""
    beyond = max(pieces - size, 0)
    steps = math.ceil(beyond / max(int(size * (1 - _OVERLAP)), 1))
    return np.arange(steps + 1) * beyond // max(steps, 1)
