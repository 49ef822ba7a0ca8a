"""Which rows make up each step, whatever the number of workers.

Rows are hashed into a fixed number of shards and sorted within each, and a worker holds whole shards. So each row has
a number that does not depend on the workers. An epoch is a seeded permutation of these numbers, which any worker can
evaluate at any position without storing it, and step k takes positions k * batch_size onwards.
"""

from collections.abc import Iterator

import numpy as np

from sparkdl_criteria.core.hashing import derive, draw
from sparkdl_criteria.core.sequences import offsets_of

SHARD_BITS = 12
SHARDS = 1 << SHARD_BITS
_ROUNDS = 8
_POSITIONS_AT_ONCE = 1 << 14


class BatchSampler:
    """One worker's share of every batch."""

    def __init__(self, all_sizes: np.ndarray, local_sizes: np.ndarray, batch_size: int, seed: int) -> None:
        """The sizes count the rows of each shard: on all workers together, and in this worker's store."""
        self._starts, self._local_starts = offsets_of(all_sizes), offsets_of(local_sizes)
        self._is_local = local_sizes > 0
        self._seed = np.array([seed % 2**64], np.uint64)
        self.rows = int(self._starts[-1])
        self._batch_size = min(batch_size, max(self.rows, 1))
        self.steps_per_epoch = -(-self.rows // self._batch_size)

    def epoch(self, number: int, done: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each step after the first `done`: this worker's rows (perhaps none), and a random key for each."""
        order_key, row_key = derive(derive(self._seed, number), np.arange(2))[:, None]
        stride = max(_POSITIONS_AT_ONCE // self._batch_size, 1) * self._batch_size
        for first in range(done * self._batch_size, self.rows, stride):
            rows = permuted(np.arange(first, min(first + stride, self.rows)), self.rows, order_key)
            shards = np.searchsorted(self._starts, rows, side="right") - 1
            stored, keys = rows - self._starts[shards] + self._local_starts[shards], derive(row_key, rows)
            for start in range(0, len(rows), self._batch_size):
                local = start + np.flatnonzero(self._is_local[shards[start : start + self._batch_size]])
                yield stored[local], keys[local]


def permuted(positions: np.ndarray, size: int, key: np.ndarray) -> np.ndarray:
    """The values at `positions` of a random permutation of `range(size)`.

    A Feistel network permutes a range of 4**n numbers; a value that falls outside goes through it again.
    """
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask, round_keys = (np.uint64(1) << half) - np.uint64(1), derive(key, np.arange(_ROUNDS))[:, None]
    values, waiting = positions.astype(np.uint64), np.arange(len(positions))
    while len(waiting):
        left, right = values[waiting] >> half, values[waiting] & mask
        for round_key in round_keys:
            left, right = right, left ^ (draw(round_key, right) & mask)
        values[waiting] = left << half | right
        waiting = waiting[values[waiting] >= size]
    return values.astype(np.int64)
