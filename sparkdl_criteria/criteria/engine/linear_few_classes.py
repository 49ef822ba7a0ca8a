"""A linear layer and its cross entropy, where the classes are few.

The logits of one panel of tokens then fit the cache, so the panel goes through all three matrix products at once, and
threads split the tokens. `linear_softmax.py` splits the classes, and would spend most of its time moving the input.
"""

from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.gemm import NEGLIGIBLE, PANEL, aligned_empty, gemm, pack
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import accumulate
from sparkdl_criteria.backend.simd.transpose import transpose_rows
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.simd.vectors import load, load_part, store, width
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.criteria.engine.linear_softmax import Projection
from sparkdl_criteria.criteria.engine.softmax import Planes, Smoothing, across_positions

#: The most classes and weights for which this is the faster way.
MAX_CLASSES, MAX_WEIGHTS = 512, 1 << 18
# Each chunk has its own gradient of the weight, which must stay small beside its work.
_MAX_CHUNKS, _MIN_CHUNK_PANELS = 16, 4


class Tokens(NamedTuple):
    """The tokens that count."""

    #: Each one's row in the input.
    rows: np.ndarray
    #: Counted from 0, in int32.
    classes: np.ndarray
    #: The factor of each one's gradient, in the input's type.
    scales: np.ndarray


class _Grads(NamedTuple):
    """All are empty if no gradient is wanted."""

    #: Flat.
    input: np.ndarray
    #: With a flat row for each chunk.
    weight: np.ndarray
    bias: np.ndarray
    #: The weight, packed for `gemm`.
    packed_weight: np.ndarray


@helper
def _pack_rows(x: np.ndarray, rows: np.ndarray, features: int, panels: np.ndarray) -> None:
    """Copy at most `PANEL` rows to the layout of `pack`, with a depth of `PANEL`."""
    whole = features & -width(x)
    for k in range(len(rows)):
        at = rows[k] * features
        for c in range(0, whole, width(x)):
            store(panels, ((c & -PANEL) + k) * PANEL + (c & (PANEL - 1)), load(x, at + c))
        if whole < features:
            rest = load_part(x, at + whole, features - whole, 0)
            store(panels, ((whole & -PANEL) + k) * PANEL + (whole & (PANEL - 1)), rest)


@parallel_kernel
def _panels(
    chunk: int, start: int, stop: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, tokens: Tokens,
    class_weights: np.ndarray, smoothing: Smoothing | None, losses: np.ndarray, grads: _Grads, add: bool,
    buffers: np.ndarray, negligible: float,
) -> None:  # fmt: skip
    n_classes, features, nothing = len(bias), len(weight) // len(bias), x[:0]
    tile, buffer = buffers[chunk][: n_classes * PANEL], buffers[chunk][n_classes * PANEL :]
    logits, grad = Planes(tile, PANEL), Planes(tile if len(grads.input) else nothing, PANEL)
    for first in range(start * PANEL, stop * PANEL, PANEL):
        rows = tokens.rows[first : first + PANEL]
        count, following = len(rows), (rows[-1] + 1) * features
        transpose_rows(x, rows, features, buffer, PANEL, True, nothing)
        for c in range(n_classes):
            for k in range(PANEL):
                tile[c * PANEL + k] = bias[c]
        next_input = x[following : following + PANEL * features]
        gemm(n_classes, count, features, (weight, features, 1), (buffer, 0), (tile, PANEL), True, next_input)
        across_positions(
            logits, logits, grad, n_classes, tokens.classes[first : first + count], class_weights,
            tokens.scales[first:], losses[first:], False, smoothing, None,
        )  # fmt: skip
        if len(grads.input):
            for c in range(n_classes):
                total, row = 0.0, tile[c * PANEL :]
                for k in range(count):
                    row[k] = ZERO if abs(row[k]) < negligible else row[k]
                    total = accumulate(total, row[k])
                grads.bias[chunk, c] += total
            _pack_rows(x, rows, features, buffer)
            packed_x, grad_weight = (buffer, PANEL * PANEL), (grads.weight[chunk], features)
            grad_rows = grads.input[rows[0] * features : following][: PANEL * features]
            gemm(n_classes, features, count, (tile, PANEL, 1), packed_x, grad_weight, True, grad_rows)
            done, packed_weight = 0, (grads.packed_weight, n_classes * PANEL)
            while done < count:  # For each run of adjacent rows.
                run, out = 1, (grads.input[rows[done] * features :], features)
                while done + run < count and rows[done + run] == rows[done] + run:
                    run += 1
                gemm(run, features, n_classes, (tile[done:], 1, PANEL), packed_weight, out, add, nothing)
                done += run


def losses_and_grads(
    projection: Projection, x: np.ndarray, tokens: Tokens, class_weights: np.ndarray, smoothing: Smoothing | None,
    grads: list[np.ndarray], add: bool,
) -> np.ndarray:  # fmt: skip
    """Each token's loss, for `x` of [rows, features].

    `grads` is empty, or has the flat gradients of `x`, the weight and the bias. It adds to the last two, and writes the
    tokens' rows of the first, or with `add` adds to them.
    """
    (weight, bias, _), dtype, panels = projection, x.dtype, -(-len(tokens.rows) // PANEL)
    losses, features = np.empty(len(tokens.rows), dtype), x.shape[1]
    chunks = parallel.chunk_count(min(panels // _MIN_CHUNK_PANELS, _MAX_CHUNKS), _MIN_CHUNK_PANELS * weight.size * 8)
    buffers = aligned_empty((chunks, (len(bias) + features + -features % PANEL) * PANEL), dtype)
    with_grads = chunks if grads else 0
    partial = _Grads(
        grads[0] if grads else losses[:0],
        np.zeros((with_grads, weight.size), dtype),
        np.zeros((with_grads, len(bias))),
        pack(weight.reshape(-1, features), dtype).ravel() if grads else losses[:0],
    )
    arguments = x.ravel(), weight, bias, tokens, class_weights, smoothing, losses, partial, add, buffers
    parallel.parallel_for(_panels, panels, chunks, *arguments, NEGLIGIBLE[dtype])
    for total, parts in zip(grads[1:], (partial.weight, partial.bias), strict=False):
        total += parts.sum(axis=0)
    return losses
