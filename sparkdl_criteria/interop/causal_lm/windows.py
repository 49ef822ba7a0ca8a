"""Cutting texts into windows that fit a model's context, and grouping windows of like length into batches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# For each thread. distilgpt2 is no faster with up to 2,048, and a little slower with 256.
_BATCH_TOKENS = 512
# One more call of a model takes about as long as so many tokens, since it reads all the weights again.
_MAX_PADDING = 32


class Window(NamedTuple):
    """Consecutive tokens of one text."""

    text: int
    ids: np.ndarray
    #: How many tokens at the start are only context: the begin token, or those that an earlier window has scored.
    context: int


def sliding_windows(text: int, ids: np.ndarray, size: int, stride: int) -> Iterator[Window]:
    """Windows of up to `size` tokens that start every `stride` tokens, and score each token but the first once."""
    start, scored = 0, 1
    while scored < len(ids):
        yield Window(text, ids[start : start + size], scored - start)
        start, scored = start + stride, start + size


def batches(windows: list[Window], threads: int, alone_above: int) -> Iterator[list[Window]]:
    """The windows in batches, each with its longest first. One of more than `alone_above` tokens gets its own."""
    batch: list[Window] = []
    padding = 0
    for window in sorted(windows, key=lambda window: -len(window.ids)):
        if batch:
            longest = len(batch[0].ids)
            padding += longest - len(window.ids)
            if longest * (len(batch) + 1) > _BATCH_TOKENS * threads or padding > _MAX_PADDING or longest > alone_above:
                yield batch
                batch, padding = [], 0
        batch.append(window)
    if batch:
        yield batch
