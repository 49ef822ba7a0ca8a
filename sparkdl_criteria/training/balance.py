"""Moving rows between the workers, so that in each step all have about equally many tokens.

Rows fall to workers by their hashes. Of 128 sentences, one of two workers then has on average a tenth more tokens than
its half, and the other waits for it. Rows move for many steps at once, so that a step needs no further round. Where a
row goes depends on its own batch alone, so a run that resumes at any step computes the same bits.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.core.sequences import Batch, Sequences, offsets_of, values_of
from sparkdl_criteria.interop.module import groups
from sparkdl_criteria.interop.module.layer import TorchModule
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.samples import Samples
from sparkdl_criteria.training.store import Store
from sparkdl_criteria.training.workers import Workers

# The most rows and bytes, on all workers together, of the steps that are balanced at once.
_BLOCK_ROWS, _BLOCK_BYTES = 1 << 13, 1 << 24
# Longer sequences are copied one by one, since an index of all their steps could be larger than they are.
_LONG_ROW = 1024

#: For each worker of this process: its rows of one step, and a random key for each.
Shares = list[tuple[Samples, np.ndarray]]
#: The same with the rows' numbers in the store.
StoredShares = list[tuple[np.ndarray, np.ndarray]]


class Rows(NamedTuple):
    """What all workers know of each row of some steps."""

    steps: np.ndarray
    #: The worker that has the row in its store.
    holders: np.ndarray
    #: Of the first column, or 1.
    lengths: np.ndarray
    keys: np.ndarray

    def select(self, index: np.ndarray) -> "Rows":
        """Some of the rows."""
        return Rows(*(field[index] for field in self))


class Balancer:
    """Gives the workers of this process their rows. `largest_row` is the same in all processes."""

    def __init__(self, plan: Plan, group: ProcessGroup, workers: Workers, store: Store, largest_row: Samples) -> None:
        self._group, self._ranks, self._workers, self._store = group, workers.ranks, workers.size, store
        batch_bytes = plan.batch_size * sum(values_of(column).nbytes for column in largest_row.columns)
        self._steps_at_once = max(min(_BLOCK_ROWS // plan.batch_size, _BLOCK_BYTES // max(batch_bytes, 1)), 1)
        # PyTorch modules get padded rows. If they are large, it pays to move most rows, so that lengths are alike.
        modules = [member for member in plan.model._members() if isinstance(member, TorchModule)]
        module_bytes = sum(parameter.value.nbytes for module in modules for parameter in module._parameters())
        self._assign = by_length if 0 < 2 * batch_bytes <= module_bytes else by_surplus

    def steps(self, stored: Iterator[StoredShares]) -> Iterator[Shares]:
        """The shares of each step. All processes must take the same steps."""
        if self._workers == 1:
            yield from ([(self._store.take(rows), keys)] for ((rows, keys),) in stored)
        while block := list(itertools.islice(stored, self._steps_at_once)):
            samples, keys, counts = self._balanced(block)
            bounds = itertools.pairwise(offsets_of(counts).tolist())
            for _ in block:
                parts = [next(bounds) for _ in self._ranks]
                yield [(samples.copy_of(start, stop), keys[start:stop]) for start, stop in parts]

    def _balanced(self, block: list[StoredShares]) -> tuple[Samples, np.ndarray, np.ndarray]:
        """This process's rows and keys in the order of steps and workers, and how many rows each share has."""
        numbers, keys = zip(*itertools.chain(*block), strict=True)
        held, ranks = self._store.take(np.concatenate(numbers)), self._ranks
        steps, local = np.divmod(np.repeat(np.arange(len(numbers)), list(map(len, numbers))), len(ranks))
        lengths = held.columns[0].lengths if isinstance(held.columns[0], Sequences) else np.ones_like(steps)
        known = self._group.all_gather(Rows(steps, local + ranks.start, lengths, np.concatenate(keys))._asdict())
        rows = Rows(*(np.concatenate([message[name] for message in known]) for name in Rows._fields))
        # Sorted, the rows no longer tell how the workers are spread over processes.
        order = np.lexsort([rows.holders, rows.steps])
        takers = np.empty_like(order)  # For each row, the worker that will compute it.
        takers[order] = self._assign(rows.select(order), len(block), self._workers)

        is_held, is_taken = ((owners >= ranks.start) & (owners < ranks.stop) for owners in (rows.holders, takers))
        held = _joined(held, self._exchange(held, takers[is_held]))
        # Each row's place among those that were held, followed by those that have arrived.
        places = np.where(is_held, np.cumsum(is_held), len(steps) + np.cumsum(is_taken & ~is_held)) - 1
        taken = order[is_taken[order]]
        shares = rows.steps[taken] * len(ranks) + takers[taken] - ranks.start
        taken = taken[np.argsort(shares, kind="stable")]
        return _select(held, places[taken]), rows.keys[taken], np.bincount(shares, minlength=len(numbers))

    def _exchange(self, held: Samples, takers: np.ndarray) -> list[Message]:
        """Send each row to the process that runs its taker, and return the rows that other processes send."""
        processes = takers * self._group.size // self._workers
        others = set(processes.tolist()) - {self._group.rank}
        return self._group.all_to_all({k: _select(held, np.flatnonzero(processes == k)).to_message() for k in others})


def by_surplus(rows: Rows, steps: int, workers: int) -> np.ndarray:
    """The worker for each row, so that few move. Each keeps rows up to an even share, and the rest fill the gaps.

    The rows are sorted by step and holder. A row costs its length and one more.
    """
    costs, shares = (rows.lengths + 1) * workers, rows.steps * workers + rows.holders
    even = np.bincount(rows.steps, costs, steps) / workers
    before = _sums_before(costs, shares)
    is_surplus = (before > 0) & (before + costs / 2 > even[rows.steps])
    kept = np.bincount(shares, costs * ~is_surplus, steps * workers).reshape(steps, workers)
    gap_ends = np.maximum(even[:, None] - kept, 0).cumsum(axis=1)
    at, costs = rows.steps[is_surplus], costs[is_surplus]
    middles = (_sums_before(costs, at) + costs / 2) / np.bincount(at, costs)[at] * gap_ends[at, -1]
    takers = rows.holders.copy()
    takers[is_surplus] = (gap_ends[at] < middles[:, None]).sum(axis=1)
    return takers


def by_length(rows: Rows, steps: int, workers: int) -> np.ndarray:
    """The worker for each row, so that each has rows of similar length and the first has the shortest."""
    order, takers = np.lexsort([rows.keys, rows.lengths, rows.steps]), np.empty_like(rows.holders)
    for batch in np.split(order, np.searchsorted(rows.steps, np.arange(1, steps))):
        takers[batch] = np.repeat(np.arange(workers), np.diff(groups.even_shares(rows.lengths[batch], workers)))
    return takers


def _sums_before(values: np.ndarray, sorted_ids: np.ndarray) -> np.ndarray:
    """For each value, the sum of the earlier ones that have its id."""
    sums = np.cumsum(values) - values
    return sums - sums[np.searchsorted(sorted_ids, sorted_ids)]


def _joined(held: Samples, messages: list[Message]) -> Samples:
    if not messages:
        return held
    parts = [part for part in (held.to_message(), *messages) if len(part["origins"])]
    columns = [_joined_column(name, k, parts) for k, name in enumerate(held.roles.names)]
    return Samples(held.roles, columns, np.concatenate([part["origins"] for part in parts]))


def _joined_column(name: str, k: int, parts: list[Message]) -> Batch:
    arrays = [part[f"values {k}"] for part in parts]
    # Empty sequences may not tell their steps' shape.
    filled = [array for array in arrays if len(array)] or [max(arrays, key=np.ndim)]
    if len(shapes := sorted({array.shape[1:] for array in filled})) > 1:
        raise ValueError(
            f"fit: {name} has inner arrays of shape {shapes[0]} and of {shapes[1]}; only the outermost array may vary "
            "in length"
        )
    if f"lengths {k}" not in parts[0]:
        return np.concatenate(filled)
    return Sequences(np.concatenate(filled), np.concatenate([part[f"lengths {k}"] for part in parts]))


def _select(samples: Samples, rows: np.ndarray) -> Samples:
    """Copies of some rows."""
    return Samples(samples.roles, [_take(column, rows) for column in samples.columns], samples.origins[rows])


def _take(column: Batch, rows: np.ndarray) -> Batch:
    if isinstance(column, np.ndarray):
        return column.take(rows, 0)
    starts = column._offsets[rows]
    offsets = offsets_of(lengths := column._offsets[rows + 1] - starts)
    if offsets[-1] > _LONG_ROW * len(rows):
        parts = [column.values[start:][:length] for start, length in zip(starts, lengths, strict=True)]
        return Sequences._trusted(np.concatenate(parts), offsets)
    steps = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return Sequences._trusted(column.values.take(steps, 0), offsets)
