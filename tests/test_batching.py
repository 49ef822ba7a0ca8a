"""The schedule of rows, and the ring that adds up gradients."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_criteria.spark import sockets
from sparkdl_criteria.spark.ring import Ring, Stopped
from sparkdl_criteria.training.batching import Schedule, permuted


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.integers(1, 40), st.integers(1, 4), st.integers(-5, 5))
def test_workers_share_out_the_batches_of_one_worker(sizes, batch_size, workers, seed):
    sizes = np.array(sizes)
    owners = np.random.default_rng(workers).integers(workers, size=len(sizes))
    alone = list(Schedule(sizes, sizes, batch_size, seed).epoch(1))
    assert sorted(row for rows, _ in alone for row in rows) == list(range(sizes.sum()))
    assert {len(rows) for rows, _ in alone[:-1]} <= {batch_size}
    joined = [{} for _ in alone]
    for worker in range(workers):
        stored = np.flatnonzero(np.repeat(owners, sizes) == worker)
        steps = Schedule(sizes, sizes * (owners == worker), batch_size, seed).epoch(1)
        for batch, (rows, keys) in zip(joined, steps, strict=True):
            batch.update(zip(stored[rows], keys, strict=True))
    assert joined == [dict(zip(*step, strict=True)) for step in alone]


def test_epochs_and_seeds_shuffle_differently():
    sizes = np.array([40_000])
    orders = [
        np.concatenate([rows for rows, _ in Schedule(sizes, sizes, 999, seed).epoch(epoch)])
        for seed, epoch in ((0, 1), (0, 2), (1, 1))
    ]
    assert all(len(set(order)) == len(order) == 40_000 for order in orders)
    assert np.abs(np.corrcoef([*orders, np.arange(40_000)]) - np.eye(4)).max() < 0.02


def test_each_row_is_equally_likely_at_each_place():
    places = np.array([permuted(np.arange(5), 5, np.array([key], np.uint64)) for key in range(1500)])
    assert np.abs((places[:, :, None] == np.arange(5)).mean(axis=0) - 0.2).max() < 0.04


def in_a_ring(size, work):
    context, keys = zmq.Context(), sockets.Keys.new()
    rings = [Ring(context, keys, "127.0.0.1", rank, size) for rank in range(size)]
    for rank, ring in enumerate(rings):
        ring.join("127.0.0.1", rings[(rank + 1) % size].port)
    try:
        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(work, range(size), rings))
    finally:
        context.destroy()


@pytest.mark.parametrize(("size", "length"), [(2, 1001), (3, 2), (5, 1001)])
def test_all_workers_get_the_same_sum(size, length, rng):
    vectors = rng.standard_normal((size, length))
    expected = vectors.sum(axis=0)

    def work(rank, ring):
        ring.all_reduce(vectors[rank])
        return [message["own"].tolist() for message in ring.all_gather({"own": np.arange(rank)})]

    assert in_a_ring(size, work) == [[list(range(rank)) for rank in range(size)]] * size
    assert (vectors == vectors[0]).all()
    np.testing.assert_allclose(vectors[0], expected, atol=1e-14)


def test_a_worker_that_stops_releases_all_others():
    def work(rank, ring):
        if rank == 1:
            return ring.stop()
        with pytest.raises(Stopped):
            ring.all_reduce(np.ones(8))
        return "released"

    assert in_a_ring(4, work) == ["released", None, "released", "released"]
