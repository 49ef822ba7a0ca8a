"""The softmax of `queries @ keys.T` in which each query has one positive key, without ever holding that matrix.

The queries go through in blocks. A block's logits lie in tiles of [keys, queries], so that vectors run along the
queries and the keys are read as they are stored. Threads split the keys, and so write to different rows of the keys'
gradient.

The positives are kept out of the sums of exponentials and join them in float64. So a loss near 0 and its gradient
keep their relative precision.
"""

from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.gemm import NEGLIGIBLE, PANEL, aligned_empty, gemm, pack
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.parallel import chunk_count, parallel_for
from sparkdl_criteria.backend.simd.vector_math import ZERO, exp_nonpositive
from sparkdl_criteria.backend.simd.vectors import load, max_of, splat, store, sum_of, where, width
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core.collective import Collective

# A tile has so many keys and one `PANEL` of queries.
_TILE_KEYS = 96
_TILE = _TILE_KEYS * PANEL
# A block has at most so many logits and queries, but at least one panel of queries.
_BLOCK_LOGITS, _MAX_BLOCK_QUERIES = 1 << 22, 256
# Each split of the keys has a buffer for the gradient of the block's queries.
_MAX_SPLITS, _MIN_SPLIT_PRODUCTS = 16, 1 << 19


class _Block(NamedTuple):
    """Some queries against all keys. The arrays are flat."""

    #: The packed transpose of the queries, and the keys as [keys, features].
    queries: np.ndarray
    keys: np.ndarray
    #: The logarithms of the weights, which the other side adds to its logits. Queries fill whole panels with -inf.
    query_bias: np.ndarray
    key_bias: np.ndarray
    #: From [tiles, panels, _TILE_KEYS, PANEL], with -inf in place of the positives.
    logits: np.ndarray
    #: The logit of each query's positive, which for query k is the key `first_key + k`.
    positives: np.ndarray
    first_key: int


class _ExpSums(NamedTuple):
    """Over the negatives: the largest biased logit, and the sum of exp(biased logits - that)."""

    maxima: np.ndarray
    sums: np.ndarray

    @classmethod
    def of_nothing(cls, shape: tuple[int, ...], dtype: np.dtype) -> "_ExpSums":
        """The maxima are not -inf, which may be all that they meet."""
        return cls(np.full(shape, np.finfo(dtype).min, dtype), np.zeros(shape, dtype))

    def merged(self) -> "_ExpSums":
        """Those of all parts along axis 0 together."""
        maxima = self.maxima.max(axis=0)
        return _ExpSums(maxima, (self.sums * np.exp(self.maxima - maxima)).sum(axis=0, dtype=np.float64))


class _Softmax(NamedTuple):
    """One direction's weighted gradient in the logits. For a negative it is factor * exp(biased logit - maximum)."""

    maxima: np.ndarray
    factors: np.ndarray


@helper
def _multiply_tile(block: _Block, number: int, tile: np.ndarray) -> None:
    """Fill the logits of one tile of keys, for all panels, and take the positives out of them."""
    features, first, count = len(block.keys) // len(block.key_bias), number * _TILE_KEYS, len(block.positives)
    n_keys, keys = min(len(block.key_bias) - first, _TILE_KEYS), (block.keys[first * features :], features, 1)
    for query in range(0, count, PANEL):
        out, columns = tile[query * _TILE_KEYS :], (min(count - query, PANEL) + width(tile) - 1) & -width(tile)
        gemm(n_keys, columns, features, keys, (block.queries[query * features :], 0), (out, PANEL), False, out[:_TILE])
    for query in range(max(first - block.first_key, 0), min(first + n_keys - block.first_key, count)):
        at = _offset(query) + (block.first_key + query - first) * PANEL
        block.positives[query], tile[at] = tile[at], -np.inf


@helper
def _offset(query: int) -> int:
    """Where a query's logit for the first key of a tile is."""
    return (query & -PANEL) * _TILE_KEYS + (query & (PANEL - 1))


@parallel_kernel
def _sum_exps(split: int, start: int, stop: int, block: _Block, by_query: _ExpSums, by_key: _ExpSums) -> None:
    """Compute the logits of some tiles. Add them to `by_query[split]`, and to `by_key` unless that is empty."""
    count, lanes, maxima, sums = len(block.positives), width(block.keys), by_query.maxima[split], by_query.sums[split]
    for number in range(start, stop):
        first, tile = number * _TILE_KEYS, block.logits[number * _TILE_KEYS * len(block.query_bias) :]
        bias = block.key_bias[first : first + _TILE_KEYS]
        _multiply_tile(block, number, tile)
        for k in range(0, count, lanes):
            logits, before = tile[_offset(k) :], load(maxima, k)
            maximum, total = before, splat(0, tile)
            for c in range(len(bias)):
                biased = load(logits, c * PANEL) + bias[c]
                maximum = where(biased > maximum, biased, maximum)
            for c in range(len(bias)):
                total = total + exp_nonpositive(load(logits, c * PANEL) + bias[c] - maximum)
            store(maxima, k, maximum)
            store(sums, k, load(sums, k) * exp_nonpositive(before - maximum) + total)
        for c in range(len(bias) if len(by_key.sums) else 0):
            logits, earlier_peak = tile[c * PANEL :], by_key.maxima[first + c]
            maximum, total = splat(earlier_peak, tile), splat(0, tile)
            for k in range(0, count, lanes):
                biased = load(logits, _offset(k)) + load(block.query_bias, k)
                maximum = where(biased > maximum, biased, maximum)
            by_key.maxima[first + c] = peak = max_of(maximum)
            for k in range(0, count, lanes):
                total = total + exp_nonpositive(load(logits, _offset(k)) + load(block.query_bias, k) - peak)
            by_key.sums[first + c] = by_key.sums[first + c] * exp_nonpositive(earlier_peak - peak) + sum_of(total)


@parallel_kernel
def _add_gradients(
    split: int, start: int, stop: int, block: _Block, has_logits: bool, packed_queries: np.ndarray, by_query: _Softmax,
    by_key: _Softmax, positive_grads: np.ndarray, grad_queries: np.ndarray, grad_keys: np.ndarray, negligible: float,
) -> None:  # fmt: skip
    """Turn some tiles into the logits' gradient. Write their part to `grad_queries[split]`, and add to `grad_keys`."""
    features, count, lanes = len(block.keys) // len(block.key_bias), len(block.positives), width(block.keys)
    for number in range(start, stop):
        first, tile = number * _TILE_KEYS, block.logits[number * _TILE_KEYS * len(block.query_bias) :]
        bias, keys = block.key_bias[first : first + _TILE_KEYS], block.keys[first * features :]
        if not has_logits:
            _multiply_tile(block, number, tile)
        for query in range(0, count, PANEL):
            panel, size = tile[query * _TILE_KEYS :], min(count - query, PANEL)
            for k in range(0, size, lanes):
                maximum, factor = load(by_query.maxima, query + k), load(by_query.factors, query + k)
                query_bias = load(block.query_bias, query + k)
                for c in range(len(bias)):
                    logits = load(panel, c * PANEL + k)
                    grad = exp_nonpositive(logits + bias[c] - maximum) * factor
                    if len(by_key.factors):
                        term = exp_nonpositive(logits + query_bias - by_key.maxima[first + c])
                        grad = grad + term * by_key.factors[first + c]
                    store(panel, c * PANEL + k, where(grad < negligible, ZERO, grad))
            for k in range(size):
                c = block.first_key + query + k - first
                if c >= 0 and c < len(bias):
                    panel[c * PANEL + k] = positive_grads[query + k]
            # Meanwhile the products prefetch the next logits, and a part of the next keys.
            gemm(
                features, (size + lanes - 1) & -lanes, len(bias), (keys, 1, features), (panel, 0),
                (grad_queries[split][query * features :], PANEL), number > start, panel[_TILE : 2 * _TILE],
            )  # fmt: skip
            share = _TILE * features // len(block.query_bias)
            gemm(
                len(bias), features, size, (panel, PANEL, 1), (packed_queries[query * PANEL :], count * PANEL),
                (grad_keys[first * features :], features), True,
                keys[len(bias) * features + query // PANEL * share :][:share],
            )  # fmt: skip


class PairSoftmax:
    """One worker's queries against the keys of all workers. The positive of query k is the key `first_key + k`.

    A pair counts `weights[key]` times, among the losses and among the negatives. No weight is 0 or above 1. If
    `symmetric`, each key also has a softmax over the queries of all workers, and a pair's loss is the sum of the two.
    """

    def __init__(
        self, queries: np.ndarray, keys: np.ndarray, weights: np.ndarray, first_key: int, symmetric: bool,
        collective: Collective,
    ) -> None:  # fmt: skip
        self._queries, self._keys, self._weights, self._first_key = queries, keys, weights, first_key
        self._symmetric, self._collective, dtype = symmetric, collective, keys.dtype
        self._bias, self._positives = np.log(weights).astype(dtype), np.empty(len(queries), dtype)
        size = min(max(_BLOCK_LOGITS // len(keys) & -PANEL, PANEL), _MAX_BLOCK_QUERIES, _whole_panels(len(queries)))
        self._blocks = [slice(k, min(k + size, len(queries))) for k in range(0, len(queries), size or 1)]
        self._tiles = -(-len(keys) // _TILE_KEYS)
        products = _TILE_KEYS * size * keys.shape[1]
        self._splits = min(chunk_count(self._tiles, products, _MIN_SPLIT_PRODUCTS), _MAX_SPLITS)
        self._logits = aligned_empty((self._tiles * _TILE_KEYS * size,), dtype)
        self._grad_queries = aligned_empty((self._splits, size * keys.shape[1]), dtype)

    def run(self, grad_keys: np.ndarray | None) -> np.ndarray:
        """For each local pair, -log of the share that the positive and its repeats have in the softmax.

        Given `grad_keys`, it adds to that the gradient of the local queries' logits, for the weighted sum of all
        losses, and overwrites the queries with their gradient.
        """
        losses, dtype = np.empty(len(self._queries)), self._keys.dtype
        key_sums = _ExpSums.of_nothing((len(self._keys) * self._symmetric,), dtype)
        by_key, waiting = _Softmax(self._bias[:0], self._bias[:0]), []
        for rows in self._blocks:
            block = self._block(rows)
            query_sums = _ExpSums.of_nothing((self._splits, len(block.query_bias)), dtype)
            parallel_for(_sum_exps, self._tiles, self._splits, block, query_sums, key_sums)
            losses[rows], by_query = self._softmax(query_sums.merged(), block.positives, self._keys_of(rows))
            if self._symmetric:
                waiting.append((rows, by_query))
            elif grad_keys is not None:
                self._backward(rows, block, True, by_query, by_key, [losses[rows]], grad_keys)
        if not self._symmetric:
            return losses
        # A key's softmax is known only after all blocks, so with more than one the logits are computed again.
        key_losses, by_key = self._softmax_of_keys(key_sums)
        if grad_keys is not None:
            for rows, by_query in waiting:
                both = [losses[rows], key_losses[self._keys_of(rows)]]
                block = block if len(waiting) == 1 else self._block(rows)
                self._backward(rows, block, len(waiting) == 1, by_query, by_key, both, grad_keys)
        return losses + key_losses[self._first_key :][: len(losses)]

    def _keys_of(self, rows: slice) -> slice:
        return slice(self._first_key + rows.start, self._first_key + rows.stop)

    def _block(self, rows: slice) -> _Block:
        queries, own_keys = self._queries[rows], self._keys_of(rows)
        bias = np.full(_whole_panels(len(queries)), -np.inf, queries.dtype)
        bias[: len(queries)] = self._bias[own_keys]
        packed = pack(queries.T, queries.dtype).ravel()
        return _Block(packed, self._keys.ravel(), bias, self._bias, self._logits, self._positives[rows], own_keys.start)

    def _softmax(self, negatives: _ExpSums, positives: np.ndarray, pairs: slice) -> tuple[np.ndarray, _Softmax]:
        """The losses of some pairs in one direction. `negatives` may be padded."""
        count, weights, factors = len(positives), self._weights[pairs], np.zeros_like(negatives.maxima)
        with np.errstate(divide="ignore", invalid="ignore"):
            gaps = negatives.maxima[:count].astype(np.float64) - positives - self._bias[pairs]
            losses = np.logaddexp(0, gaps + np.log(negatives.sums[:count]))
            factors[:count] = weights * np.exp(gaps - losses)
        return losses, _Softmax(negatives.maxima, factors)

    def _softmax_of_keys(self, local: _ExpSums) -> tuple[np.ndarray, _Softmax]:
        messages = self._collective.all_gather(local._asdict() | {"positives": self._positives})
        maxima, sums, positives = ([message[name] for message in messages] for name in (*local._fields, "positives"))
        negatives = _ExpSums(np.stack(maxima), np.stack(sums)).merged()
        return self._softmax(negatives, np.concatenate(positives), slice(None))

    def _backward(
        self, rows: slice, block: _Block, has_logits: bool, by_query: _Softmax, by_key: _Softmax,
        losses: list[np.ndarray], grad_keys: np.ndarray,
    ) -> None:  # fmt: skip
        queries, dtype = self._queries[rows], self._keys.dtype
        positive_grads = (self._weights[self._keys_of(rows)] * np.expm1(np.negative(losses)).sum(axis=0)).astype(dtype)
        positive_grads[abs(positive_grads) < NEGLIGIBLE[dtype]] = 0
        parallel_for(
            _add_gradients, self._tiles, self._splits, block, has_logits, pack(queries, dtype).ravel(), by_query,
            by_key, positive_grads, self._grad_queries, grad_keys.ravel(), float(NEGLIGIBLE[dtype]),
        )  # fmt: skip
        panels = self._grad_queries.reshape(self._splits, -1, queries.shape[1], PANEL)
        for number, first in enumerate(range(0, len(queries), PANEL)):
            part = queries[first : first + PANEL]
            part[...] = panels[:, number, :, : len(part)].sum(axis=0).T


def _whole_panels(count: int) -> int:
    return -(-count // PANEL) * PANEL
