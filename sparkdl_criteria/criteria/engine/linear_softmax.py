"""A linear layer and a softmax for a block of tokens, a tile of classes and tokens at a time.

Tokens lie along the vectors, so a softmax needs no sum across lanes and the weight is read as it is stored. Each tile
is exponentiated against its own maximum while it is in the cache. When all of a token's tiles are known, one factor for
each turns them into the gradient of the logits, which goes straight into both products of the backward pass. Computing
the tiles again instead of keeping them would add a fourth product to the three.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.gemm import NEGLIGIBLE, PANEL, aligned_empty, gemm, pack
from sparkdl_criteria.backend.jit import helper, kernel
from sparkdl_criteria.backend.simd.intrinsics import scratch
from sparkdl_criteria.backend.simd.vector_math import ZERO, exp_nonpositive
from sparkdl_criteria.backend.simd.vectors import load, splat, store, sum_of, where, width

_CLASSES = 96
_TILE, _WIDEST = _CLASSES * PANEL, 16
_CLASS_SUMS = _CLASSES * _WIDEST
# A block has about this many logits, but at least one panel of tokens.
_BLOCK, _MOST_TOKENS = 1 << 23, 2048
# A thread's piece of the classes has its own sum for the input's gradient, which must stay small beside the piece.
_MOST_PIECES, _FEWEST_TILES, _FEWEST_PRODUCTS = 16, 4, 1 << 22
_NO_CLASSES = np.empty(0, np.int64)


class Head(NamedTuple):
    """The weight, the bias, and each class's share of label smoothing or an empty array, all in one float type."""

    weight: np.ndarray
    bias: np.ndarray
    shares: np.ndarray

    def blocks(self, tokens: int) -> Iterator[slice]:
        """Runs of about equal length."""
        most = min(max(_BLOCK // len(self.bias) // PANEL, 1) * PANEL, _MOST_TOKENS)
        size = PANEL * math.ceil(tokens / max(math.ceil(tokens / most), 1) / PANEL)
        return (slice(first, first + size) for first in range(0, tokens, size or 1))


@helper
def _ranks_below(score: Any, label: int, other_score: Any, other_label: int) -> bool:
    return score < other_score or (score == other_score and label > other_label)


@helper
def _offer(score: Any, label: int, scores: np.ndarray, labels: np.ndarray) -> None:
    """Let a class replace the worst of a heap, which has that at its root, if it is better."""
    if _ranks_below(scores[0], labels[0], score, label):
        at, child = 0, 1
        while child < len(scores):
            if child + 1 < len(scores):
                child += _ranks_below(scores[child + 1], labels[child + 1], scores[child], labels[child])
            if not _ranks_below(scores[child], labels[child], score, label):
                break
            scores[at], labels[at], at, child = scores[child], labels[child], child, 2 * child + 1
        scores[at], labels[at] = score, label


@kernel
def _exponentiate(
    ranges: Any, head: Any, x: np.ndarray, tokens: int, sums: Any, kept: np.ndarray, picks: Any, lowest: float
) -> None:
    """Fill `sums`: for each tile and token the maximum, the sum of exponentials, and that of shares * logits.

    The exponentials go to `kept` unless that is empty. `picks` is a label for each token and room for its logit, and a
    heap of scores and classes for each token; either pair may be empty.
    """
    (weight, bias, shares), (labels, picked, best_scores, best_labels) = head, picks
    size, tile, (peaks, totals, spreads) = len(weight) // len(bias), scratch(_TILE, x), sums
    panels, lanes = len(x) // (size * PANEL), width(x)
    for number in range(ranges[0], ranges[1]):
        first = number * _CLASSES
        classes, rows = min(len(bias) - first, _CLASSES), (weight[first * size :], size, 1)
        for panel in range(ranges[2], ranges[3]):
            start, at = panel * PANEL, (number * panels + panel) * PANEL
            out, count = kept[at * _CLASSES :][:_TILE] if len(kept) else tile, min(tokens - start, PANEL)
            columns = (count + lanes - 1) & -lanes
            gemm(classes, columns, size, rows, (x[start * size :], 0), (tile, PANEL), False, out)
            for k in range(0, columns, lanes):
                peak, spread = splat(lowest, x), splat(0, x)  # Not -inf, which may be all that the tile holds.
                for c in range(classes):
                    logits = load(tile, c * PANEL + k) + bias[first + c]
                    store(tile, c * PANEL + k, logits)
                    peak = where(logits > peak, logits, peak)
                for c in range(classes if len(shares) else 0):
                    if shares[first + c] != ZERO:
                        spread = spread + load(tile, c * PANEL + k) * shares[first + c]
                store(peaks, at + k, peak)
                store(spreads, at + k, spread)
            for k in range(count if len(labels) else 0):
                if first <= labels[start + k] < first + classes:
                    picked[start + k] = tile[(labels[start + k] - first) * PANEL + k]
            for k in range(count if len(best_scores) else 0):
                heap = best_scores[start + k], best_labels[start + k]
                for c in range(classes if peaks[at + k] >= heap[0][0] else 0):
                    logit = tile[c * PANEL + k]
                    _offer(logit if logit == logit else -np.inf, first + c, *heap)
            for k in range(0, columns, lanes):
                peak, total = load(peaks, at + k), splat(0, x)
                for c in range(classes):
                    terms = exp_nonpositive(load(tile, c * PANEL + k) - peak)
                    store(out, c * PANEL + k, terms)
                    total = total + terms
                store(totals, at + k, total)


@kernel
def _differentiate(
    start: int, stop: int, head: Any, x: Any, kept: Any, factors: Any, per_token: Any, gradients: Any, least: Any
) -> None:
    """Add to `gradients` what follows from factors * kept - pulls * one-hot - scales * shares, that of the logits."""
    (weight, bias, shares), (labels, pulls, scales), (x_slopes, weight_slopes, bias_slopes) = head, per_token, gradients
    size, tokens, panels = len(weight) // len(bias), len(labels), len(scales) // PANEL
    tile, class_sums, lanes = scratch(_TILE, x), scratch(_CLASS_SUMS, x), width(x)
    for number in range(start, stop):
        first = number * _CLASSES
        classes, share = min(len(bias) - first, _CLASSES), _CLASSES * size // panels
        for c in range(classes):
            store(class_sums, c * lanes, splat(0, x))
        for panel in range(panels):
            token, at = panel * PANEL, (number * panels + panel) * PANEL
            terms, count = kept[at * _CLASSES :], min(tokens - token, PANEL)
            columns = (count + lanes - 1) & -lanes
            for k in range(0, columns, lanes):
                factor, scale = load(factors, at + k), load(scales, token + k)
                floor = least / math.copysign(factor, 1)
                for c in range(classes):
                    term = load(terms, c * PANEL + k)
                    slopes = where(term < floor, ZERO, term) * factor
                    slopes = slopes - scale * shares[first + c] if len(shares) else slopes
                    store(tile, c * PANEL + k, slopes)
                    store(class_sums, c * lanes, load(class_sums, c * lanes) + slopes)
            for k in range(count):
                c = labels[token + k] - first
                if c >= 0 and c < classes:
                    tile[c * PANEL + k] -= pulls[token + k]
                    class_sums[c * lanes + k % lanes] -= pulls[token + k]
            pair, result = ((weight[first * size :], 1, size), (tile, 0)), (x_slopes[token * size :], PANEL)
            gemm(size, columns, classes, *pair, result, number > start, terms[_TILE : 2 * _TILE])
            pair, result = (
                ((tile, PANEL, 1), (x[token * PANEL :], tokens * PANEL)),
                (weight_slopes[first * size :], size),
            )
            gemm(classes, size, count, *pair, result, True, weight[(first + classes) * size + panel * share :][:share])
        for c in range(classes):
            bias_slopes[first + c] += sum_of(load(class_sums, c * lanes))


class Block:
    """The softmax of some tokens."""

    def __init__(self, head: Head, x: np.ndarray) -> None:
        self._head, self._x = head, x
        self._tiles, self._panels = -(-len(head.bias) // _CLASSES), -(-len(x) // PANEL)
        self._flat_head, self._columns = tuple(array.ravel() for array in head), pack(x.T, x.dtype).ravel()
        self._sums = aligned_empty((3, self._tiles, self._panels * PANEL), x.dtype)

    def new_room(self) -> np.ndarray:
        """For the exponentials of this block or a shorter one."""
        return aligned_empty((self._tiles * self._panels * _TILE,), self._x.dtype)

    def score(self, labels: np.ndarray, room: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """-log p of each token's label, and the sum of shares * -log p. With `room`, `differentiate` may follow."""
        self._kept, picked = self._columns[:0] if room is None else room, np.empty(len(labels), self._x.dtype)
        picks = labels, picked, picked[:0].reshape(0, 1), _NO_CLASSES.reshape(0, 1)
        self._over_tiles(lambda start, stop: self._run((start, stop, 0, self._panels), picks))
        top, log_totals = self._normalise()
        spreads = self._sums[2, :, : len(labels)].sum(axis=0, dtype=np.float64) if len(self._head.shares) else 0.0
        return (top - picked) + log_totals, self._head.shares.sum(dtype=np.float64) * (top + log_totals) - spreads

    def rank(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest classes of each token, the lower one first among equals, and their log-probabilities."""
        self._kept, shape = self._columns[:0], (len(self._x), count)
        scores, labels = np.full(shape, -np.inf, self._x.dtype), np.full(shape, len(self._head.bias))
        picks, cost = (_NO_CLASSES, self._kept, scores, labels), self._head.weight.size * PANEL
        chunks = parallel.chunk_count(self._panels, cost, _FEWEST_PRODUCTS)
        parallel.parallel_for(
            lambda _, start, stop: self._run((0, self._tiles, start, stop), picks), self._panels, chunks
        )
        (top, log_totals), order = self._normalise(), np.lexsort((labels, -scores))
        labels, scores = (np.take_along_axis(own, order, 1) for own in (labels, scores))
        return labels, (scores - top[:, None]) - log_totals[:, None]

    def differentiate(self, labels: np.ndarray, pulls: np.ndarray, scales: np.ndarray, *gradients: Any) -> np.ndarray:
        """For the loss scales * (pulls * the first result of `score` + its second).

        Adds to the flat `gradients` of weight and bias, and returns that of the input.
        """
        (tokens, size), dtype = self._x.shape, self._x.dtype
        factors, padded = np.zeros(self._sums.shape[1:], dtype), np.zeros(self._panels * PANEL, dtype)
        pushes = scales * (pulls + self._head.shares.sum(dtype=np.float64)) / self._totals
        factors[:, :tokens], padded[:tokens] = self._factors * pushes.astype(dtype), scales
        per_token, rows = (labels, (scales * pulls).astype(dtype), padded), pack(self._x, dtype).ravel()
        least = NEGLIGIBLE[dtype]

        def piece(start: int, stop: int) -> np.ndarray:
            own = aligned_empty((self._panels, size, PANEL), dtype)
            outputs = own.ravel(), *gradients
            _differentiate(start, stop, self._flat_head, rows, self._kept, factors.ravel(), per_token, outputs, least)
            return own

        total, *others = self._over_tiles(piece)
        for other in others:
            total += other
        return total.swapaxes(1, 2).reshape(-1, size)[:tokens]

    def _run(self, ranges: tuple[int, ...], picks: tuple[np.ndarray, ...]) -> None:
        sums, lowest = tuple(self._sums.reshape(3, -1)), float(np.finfo(self._x.dtype).min)
        _exponentiate(ranges, self._flat_head, self._columns, len(self._x), sums, self._kept, picks, lowest)

    def _over_tiles(self, task: Any) -> list[Any]:
        cost = _CLASSES * self._x.size
        smallest = max(max(self._tiles // _MOST_PIECES, _FEWEST_TILES) * cost, _FEWEST_PRODUCTS)
        results = [None] * parallel.chunk_count(self._tiles, cost, smallest)

        def run_chunk(chunk: int, start: int, stop: int) -> None:
            results[chunk] = task(start, stop)

        parallel.parallel_for(run_chunk, self._tiles, len(results))
        return results

    def _normalise(self) -> tuple[np.ndarray, np.ndarray]:
        """Each token's largest logit, and the log of the sum of exp(logits - that)."""
        peaks, totals, _ = self._sums[:, :, : len(self._x)]
        top = peaks.max(axis=0)
        self._factors = np.exp(peaks - top)
        self._totals = (self._factors * totals).sum(axis=0, dtype=np.float64)
        return top.astype(np.float64), np.log(self._totals)
