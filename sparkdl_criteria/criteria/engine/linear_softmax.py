"""A linear layer and a softmax for a chunk of tokens, computed in tiles of [classes, tokens].

Vectors run along the tokens, so a softmax needs no sum across lanes and the weight is read as it is stored. Each tile
is exponentiated against its own maximum while it is in cache. When all of a token's tiles are known, one factor for
each turns them into the gradient of the logits, which goes straight into both matrix products of the backward pass.
Recomputing the tiles instead of saving them would add a fourth product to the three.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.gemm import NEGLIGIBLE, PANEL, aligned_empty, gemm, pack
from sparkdl_criteria.backend.jit import helper, kernel
from sparkdl_criteria.backend.simd.intrinsics import scratch
from sparkdl_criteria.backend.simd.vector_math import ZERO, exp_nonpositive
from sparkdl_criteria.backend.simd.vectors import load, splat, store, sum_of, where, width

_Result = TypeVar("_Result")

# A tile has so many classes and one `PANEL` of tokens.
_TILE_CLASSES, _MAX_LANES = 96, 16
_TILE, _CLASS_SUMS = _TILE_CLASSES * PANEL, _TILE_CLASSES * _MAX_LANES
# A chunk of tokens has about so many logits, but at least one panel of tokens.
_CHUNK_LOGITS, _MAX_CHUNK_TOKENS = 1 << 23, 2048
# Threads split the classes. Each split has a buffer for the input's gradient, which must stay small beside its work.
_MAX_SPLITS, _MIN_SPLIT_TILES, _MIN_SPLIT_PRODUCTS = 16, 4, 1 << 22
_NO_CLASSES = np.empty(0, np.int64)


class Projection(NamedTuple):
    """The linear layer and the label smoothing, all in one float type."""

    #: Flat, from [classes, features].
    weight: np.ndarray
    bias: np.ndarray
    #: As `softmax.Smoothing.per_class`, or empty.
    smoothing: np.ndarray

    def chunks(self, tokens: int) -> Iterator[slice]:
        """Split the tokens into chunks of about equal length."""
        longest = min(max(_CHUNK_LOGITS // len(self.bias) // PANEL, 1) * PANEL, _MAX_CHUNK_TOKENS)
        size = PANEL * math.ceil(tokens / max(math.ceil(tokens / longest), 1) / PANEL)
        return (slice(first, first + size) for first in range(0, tokens, size or 1))


class _TileSums(NamedTuple):
    """Each is flat, from [tiles of classes, tokens]."""

    maxima: np.ndarray
    #: Of exp(logits - maximum).
    exp_sums: np.ndarray
    #: Of smoothing * logits.
    smoothing_sums: np.ndarray


class _Gather(NamedTuple):
    """The logits to take from the tiles. Either the first two arrays or the last two are empty."""

    #: A class for each token, and where its logit goes.
    classes: np.ndarray
    logits: np.ndarray
    #: For each token a heap of its k largest logits, and their classes.
    top_logits: np.ndarray
    top_classes: np.ndarray


class _LogitGrad(NamedTuple):
    """The gradient of the logits, as factors * exps - label_scales * one-hot(classes) - scales * smoothing."""

    exps: np.ndarray
    #: Flat, from [tiles of classes, tokens].
    factors: np.ndarray
    classes: np.ndarray
    label_scales: np.ndarray
    #: Padded to whole panels.
    scales: np.ndarray


@helper
def _ranks_below(logit: float, label: int, other_logit: float, other_label: int) -> bool:
    return logit < other_logit or (logit == other_logit and label > other_label)


@helper
def _heap_push_pop(logit: float, label: int, logits: np.ndarray, classes: np.ndarray) -> None:
    """Replace the root of a min-heap, if the new class ranks above it."""
    if _ranks_below(logits[0], classes[0], logit, label):
        at, child = 0, 1
        while child < len(logits):
            if child + 1 < len(logits):
                child += _ranks_below(logits[child + 1], classes[child + 1], logits[child], classes[child])
            if not _ranks_below(logits[child], classes[child], logit, label):
                break
            logits[at], classes[at], at, child = logits[child], classes[child], child, 2 * child + 1
        logits[at], classes[at] = logit, label


@kernel
def _forward_tiles(
    tile_range: tuple[int, int], panel_range: tuple[int, int], projection: Projection, x: np.ndarray, tokens: int,
    sums: _TileSums, exps: np.ndarray, gather: _Gather, lowest: float,
) -> None:  # fmt: skip
    """Fill `sums` and `gather` from the packed transpose `x`. The exponentials go to `exps` unless that is empty."""
    (weight, bias, smoothing), (classes, label_logits, top_logits, top_classes) = projection, gather
    features, tile, (maxima, exp_sums, smoothing_sums) = len(weight) // len(bias), scratch(_TILE, x), sums
    panels, lanes = len(x) // (features * PANEL), width(x)
    for number in range(tile_range[0], tile_range[1]):
        first = number * _TILE_CLASSES
        n_classes, weight_rows = min(len(bias) - first, _TILE_CLASSES), (weight[first * features :], features, 1)
        for panel in range(panel_range[0], panel_range[1]):
            token, at = panel * PANEL, (number * panels + panel) * PANEL
            out, count = exps[at * _TILE_CLASSES :][:_TILE] if len(exps) else tile, min(tokens - token, PANEL)
            columns = (count + lanes - 1) & -lanes
            gemm(n_classes, columns, features, weight_rows, (x[token * features :], 0), (tile, PANEL), False, out)
            for k in range(0, columns, lanes):
                maximum, smoothing_sum = splat(lowest, x), splat(0, x)  # Not -inf, which may be all the tile holds.
                for c in range(n_classes):
                    logits = load(tile, c * PANEL + k) + bias[first + c]
                    store(tile, c * PANEL + k, logits)
                    maximum = where(logits > maximum, logits, maximum)
                for c in range(n_classes if len(smoothing) else 0):
                    if smoothing[first + c] != ZERO:
                        smoothing_sum = smoothing_sum + load(tile, c * PANEL + k) * smoothing[first + c]
                store(maxima, at + k, maximum)
                store(smoothing_sums, at + k, smoothing_sum)
            for k in range(count if len(classes) else 0):
                if first <= classes[token + k] < first + n_classes:
                    label_logits[token + k] = tile[(classes[token + k] - first) * PANEL + k]
            for k in range(count if len(top_logits) else 0):
                heap = top_logits[token + k], top_classes[token + k]
                for c in range(n_classes if maxima[at + k] >= heap[0][0] else 0):
                    logit = tile[c * PANEL + k]
                    _heap_push_pop(logit if logit == logit else -np.inf, first + c, *heap)
            for k in range(0, columns, lanes):
                maximum, total = load(maxima, at + k), splat(0, x)
                for c in range(n_classes):
                    terms = exp_nonpositive(load(tile, c * PANEL + k) - maximum)
                    store(out, c * PANEL + k, terms)
                    total = total + terms
                store(exp_sums, at + k, total)


@kernel
def _backward_tiles(
    start: int, stop: int, projection: Projection, x: np.ndarray, logit_grad: _LogitGrad, grad_input: np.ndarray,
    grad_weight: np.ndarray, grad_bias: np.ndarray, negligible: np.floating,
) -> None:  # fmt: skip
    """For the tiles from `start` to `stop` and the packed `x`: write `grad_input`, and add to the other gradients."""
    (weight, bias, smoothing), (exps, factors, classes, label_scales, scales) = projection, logit_grad
    features, tokens, panels = len(weight) // len(bias), len(classes), len(scales) // PANEL
    tile, class_sums, lanes = scratch(_TILE, x), scratch(_CLASS_SUMS, x), width(x)
    for number in range(start, stop):
        first = number * _TILE_CLASSES
        n_classes, prefetch_size = min(len(bias) - first, _TILE_CLASSES), _TILE_CLASSES * features // panels
        for c in range(n_classes):
            store(class_sums, c * lanes, splat(0, x))
        for panel in range(panels):
            token, at = panel * PANEL, (number * panels + panel) * PANEL
            tile_exps, count = exps[at * _TILE_CLASSES :], min(tokens - token, PANEL)
            columns = (count + lanes - 1) & -lanes
            for k in range(0, columns, lanes):
                factor, scale = load(factors, at + k), load(scales, token + k)
                floor = negligible / math.copysign(factor, 1)
                for c in range(n_classes):
                    term = load(tile_exps, c * PANEL + k)
                    grad = where(term < floor, ZERO, term) * factor
                    grad = grad - scale * smoothing[first + c] if len(smoothing) else grad
                    store(tile, c * PANEL + k, grad)
                    store(class_sums, c * lanes, load(class_sums, c * lanes) + grad)
            for k in range(count):
                c = classes[token + k] - first
                if c >= 0 and c < n_classes:
                    tile[c * PANEL + k] -= label_scales[token + k]
                    class_sums[c * lanes + k % lanes] -= label_scales[token + k]
            # Meanwhile the first product prefetches the next exponentials, and the second a part of the next weights.
            gemm(
                features, columns, n_classes, (weight[first * features :], 1, features), (tile, 0),
                (grad_input[token * features :], PANEL), number > start, tile_exps[_TILE : 2 * _TILE],
            )  # fmt: skip
            gemm(
                n_classes, features, count, (tile, PANEL, 1), (x[token * PANEL :], tokens * PANEL),
                (grad_weight[first * features :], features), True,
                weight[(first + n_classes) * features + panel * prefetch_size :][:prefetch_size],
            )  # fmt: skip
        for c in range(n_classes):
            grad_bias[first + c] += sum_of(load(class_sums, c * lanes))


class ChunkSoftmax:
    """The softmax of one chunk of tokens, `x` of [tokens, features]."""

    def __init__(self, projection: Projection, x: np.ndarray) -> None:
        self._projection, self._x, self._packed_transpose = projection, x, pack(x.T, x.dtype).ravel()
        self._tiles, self._panels = -(-len(projection.bias) // _TILE_CLASSES), -(-len(x) // PANEL)
        self._sums = aligned_empty((3, self._tiles, self._panels * PANEL), x.dtype)
        self._exps = self._packed_transpose[:0]

    def new_buffer(self) -> np.ndarray:
        """A buffer for the exponentials of this chunk or a shorter one."""
        return aligned_empty((self._tiles * self._panels * _TILE,), self._x.dtype)

    def forward(self, classes: np.ndarray, buffer: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """For each token, -log p of its class and sum(smoothing * -log p). With a `buffer`, `backward` may follow."""
        if buffer is not None:
            self._exps = buffer
        logits, smoothing = np.empty(len(classes), self._x.dtype), self._projection.smoothing
        gather = _Gather(classes, logits, logits[:0].reshape(0, 1), _NO_CLASSES.reshape(0, 1))
        self._split_classes(lambda start, stop: self._run((start, stop), (0, self._panels), gather))
        maxima, log_sums = self._combine_tiles()
        smoothing_sums = self._sums[2, :, : len(classes)].sum(axis=0, dtype=np.float64) if len(smoothing) else 0.0
        return (maxima - logits) + log_sums, smoothing.sum(dtype=np.float64) * (maxima + log_sums) - smoothing_sums

    def top_k(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The `k` likeliest classes of each token, the lower one first among equals, and their log-probabilities."""
        shape = len(self._x), k
        logits, classes = np.full(shape, -np.inf, self._x.dtype), np.full(shape, len(self._projection.bias))
        gather = _Gather(_NO_CLASSES, self._exps[:0], logits, classes)
        splits = parallel.chunk_count(self._panels, self._projection.weight.size * PANEL, _MIN_SPLIT_PRODUCTS)
        parallel.parallel_for(
            lambda _, start, stop: self._run((0, self._tiles), (start, stop), gather), self._panels, splits
        )
        (maxima, log_sums), order = self._combine_tiles(), np.lexsort((classes, -logits))
        classes, logits = np.take_along_axis(classes, order, 1), np.take_along_axis(logits, order, 1)
        return classes, (logits - maxima[:, None]) - log_sums[:, None]

    def backward(
        self, classes: np.ndarray, label_weights: np.ndarray, scales: np.ndarray, grad_weight: np.ndarray,
        grad_bias: np.ndarray,
    ) -> np.ndarray:  # fmt: skip
        """The input's gradient, for the loss scales * (label_weights * the first result of `forward` + its second).

        It also adds to the flat `grad_weight` and `grad_bias`.
        """
        (tokens, features), dtype, projection = self._x.shape, self._x.dtype, self._projection
        factors, padded_scales = np.zeros(self._sums.shape[1:], dtype), np.zeros(self._panels * PANEL, dtype)
        token_factors = scales * (label_weights + projection.smoothing.sum(dtype=np.float64)) / self._exp_sums
        factors[:, :tokens], padded_scales[:tokens] = self._tile_factors * token_factors.astype(dtype), scales
        label_scales, x = (scales * label_weights).astype(dtype), pack(self._x, dtype).ravel()
        logit_grad = _LogitGrad(self._exps, factors.ravel(), classes, label_scales, padded_scales)

        def partial_grad_input(start: int, stop: int) -> np.ndarray:
            grad = aligned_empty((self._panels, features, PANEL), dtype)
            _backward_tiles(
                start, stop, projection, x, logit_grad, grad.ravel(), grad_weight, grad_bias, NEGLIGIBLE[dtype]
            )
            return grad

        total, *others = self._split_classes(partial_grad_input)
        for other in others:
            total += other
        return total.swapaxes(1, 2).reshape(-1, features)[:tokens]

    def _run(self, tiles: tuple[int, int], panels: tuple[int, int], gather: _Gather) -> None:
        x, sums, lowest = self._packed_transpose, _TileSums(*self._sums.reshape(3, -1)), np.finfo(self._x.dtype).min
        _forward_tiles(tiles, panels, self._projection, x, len(self._x), sums, self._exps, gather, float(lowest))

    def _split_classes(self, task: Callable[[int, int], _Result]) -> list[_Result]:
        """Run `task(start, stop)` on ranges of the tiles in parallel, and return its results in order."""
        cost = _TILE_CLASSES * self._x.size
        grain = max(max(self._tiles // _MAX_SPLITS, _MIN_SPLIT_TILES) * cost, _MIN_SPLIT_PRODUCTS)
        splits, results = parallel.chunk_count(self._tiles, cost, grain), {}

        def run_split(split: int, start: int, stop: int) -> None:
            results[split] = task(start, stop)

        parallel.parallel_for(run_split, self._tiles, splits)
        return [results[split] for split in range(splits)]

    def _combine_tiles(self) -> tuple[np.ndarray, np.ndarray]:
        """Each token's largest logit, and the log of the sum of exp(logits - that)."""
        tile_maxima, tile_exp_sums, _ = self._sums[:, :, : len(self._x)]
        maxima = tile_maxima.max(axis=0)
        self._tile_factors = np.exp(tile_maxima - maxima)
        self._exp_sums = (self._tile_factors * tile_exp_sums).sum(axis=0, dtype=np.float64)
        return maxima.astype(np.float64), np.log(self._exp_sums)
