"""The step loop on given arrays, with threads as the workers."""

import contextlib
import copy

import numpy as np
import pytest
from replica import Listener, in_threads, queued

import sparkdl_criteria as sdc
from sparkdl_criteria.core.tables import leaves, map_leaves
from sparkdl_criteria.training import balance
from sparkdl_criteria.training.batching import BatchSampler
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.loop import Replica
from sparkdl_criteria.training.placement import Placement
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.store import SHARD_BITS, Store


def taken(column, rows):
    """As they come from Arrow, where empty sequences do not tell the shape of their steps."""
    if not np.ndim(column[0]):
        return column[rows]
    sequences = sdc.Sequences.from_list([column[k] for k in rows])
    return sequences if len(sequences.values) else sequences._with(np.empty((0,) * sequences.values.ndim))


def stored(data, rows):
    """A store of some rows of (input, target, weights). Row k is shard k, so it has the number k."""
    names = (f"column{k}" for k in range(9))
    roles = Roles(*map_leaves(lambda _: next(names), data))
    store = Store("fit", roles)
    if len(rows):
        columns = [taken(column, rows) for column in leaves(data)]
        store.append(Samples(roles, columns, rows), rows << (64 - SHARD_BITS))
    store.number()
    return contextlib.closing(store)


def train(plan, data, ranks, workers, validation=None, listener=Listener, balanced=False):
    """Each worker's trained copy of `plan`, and its outcome. Row k of the data is on worker `ranks[k]`.

    Unless `balanced`, no surplus row moves, so that a test can leave a worker idle.
    """

    def work(group):
        replica, rows = copy.deepcopy(plan), np.flatnonzero(np.array(ranks) == group.rank)
        with stored(data, rows) as store, stored(validation or data, rows) as held_out:
            try:
                return replica, Replica(replica, group, store, validation and held_out).train(listener())
            except Exception:
                group.stop()
                raise

    with pytest.MonkeyPatch.context() as patch:
        if not balanced:
            patch.setattr(balance, "by_surplus", lambda rows, *_: rows.holders)
        return in_threads(queued(workers), work)


def batch_rows(rows, batch_size, epochs):
    """The rows of each step of `train`, for the seed 0."""
    with stored((np.arange(rows),), np.arange(rows)) as store:
        sampler = sampler_of(store, batch_size)
    return [batch for epoch in range(1, epochs + 1) for ((batch, _),) in sampler.epoch(epoch)]


def sampler_of(store, batch_size, seed=0, group=None):
    group = group or ProcessGroup()
    placement = Placement(group, store, range(group.rank, group.rank + 1), group.size, batch_size)
    return BatchSampler(placement, batch_size, seed)
