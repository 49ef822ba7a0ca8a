"""Which rows make up each step, whatever the number of workers.

An epoch is a seeded permutation of the rows' numbers, which any worker can evaluate at any position without storing
it, and step k takes positions k * batch_size onwards.
"""

from collections.abc import Iterator

import numpy as np

from sparkdl_criteria.core.hashing import derive, draw
from sparkdl_criteria.training.placement import Placement

#: Validation and `evaluate` form the batches of this epoch and seed, for a criterion that needs batches.
SCORING_EPOCH, SCORING_SEED = 1, 0
_ROUNDS = 8
_POSITIONS_AT_ONCE = 1 << 14


class BatchSampler:
    """The share of every batch that each worker of this process has, as numbers in its store."""

    def __init__(self, placement: Placement, batch_size: int, seed: int) -> None:
        self._placement, self.rows, self._seed = placement, placement.rows, seed
        self._batch_size = min(batch_size, max(self.rows, 1))
        self._stride = max(_POSITIONS_AT_ONCE // self._batch_size, 1) * self._batch_size
        self.steps_per_epoch = -(-self.rows // self._batch_size)

    def epoch(self, number: int, done: int = 0) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
        """For each step after the first `done`, and each worker: its rows (perhaps none), and a random key for each."""
        order_key, row_key = _keys(self._seed, number)
        for first in range(done * self._batch_size, self.rows, self._stride):
            rows = permuted(np.arange(first, min(first + self._stride, self.rows)), self.rows, order_key)
            (masks, stored), keys = self._placement.locate(rows), derive(row_key, rows)
            for start in range(0, len(rows), self._batch_size):
                shares = (start + np.flatnonzero(mask[start : start + self._batch_size]) for mask in masks)
                yield [(stored[share], keys[share]) for share in shares]

    def in_order(self) -> Iterator[tuple[int, np.ndarray]]:
        """All rows for scoring: the index of a worker, and a batch of its rows."""
        for first in range(0, self.rows, self._stride):
            masks, stored = self._placement.locate(np.arange(first, min(first + self._stride, self.rows)))
            for k, rows in enumerate(stored[mask] for mask in masks):
                yield from ((k, rows[start:][: self._batch_size]) for start in range(0, len(rows), self._batch_size))


def scoring_positions(numbers: np.ndarray, rows: int) -> np.ndarray:
    """Where the rows of these numbers stand in the order in which validation forms batches."""
    return permuted(numbers, rows, _keys(SCORING_SEED, SCORING_EPOCH)[0], inverse=True)


def permuted(positions: np.ndarray, size: int, key: np.ndarray, inverse: bool = False) -> np.ndarray:
    """The values at `positions` of a random permutation of `range(size)`, or of its inverse.

    A Feistel network permutes a range of 4**n numbers; a value that falls outside goes through it again.
    """
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask, round_keys = (np.uint64(1) << half) - np.uint64(1), derive(key, np.arange(_ROUNDS))[:, None]
    values, waiting = positions.astype(np.uint64), np.arange(len(positions))
    direction = -1 if inverse else 1  # The inverse swaps the halves and takes the rounds backwards.
    while len(waiting):
        left, right = (values[waiting] >> half, values[waiting] & mask)[::direction]
        for round_key in round_keys[::direction]:
            left, right = right, left ^ (draw(round_key, right) & mask)
        high, low = (left, right)[::direction]
        values[waiting] = high << half | low
        waiting = waiting[values[waiting] >= size]
    return values.astype(np.int64)


def _keys(seed: int, epoch: int) -> np.ndarray:
    """The key of an epoch's order, and that of its rows' random numbers."""
    return derive(derive(np.array([seed % 2**64], np.uint64), epoch), np.arange(2))[:, None]
