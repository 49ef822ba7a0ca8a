"""The store of rows, and their schedule."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkdl_criteria as sdc
from sparkdl_criteria.training.batching import BatchSampler, permuted
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.store import Store


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.integers(1, 40), st.integers(1, 4), st.integers(-5, 5))
def test_workers_share_out_the_batches_of_one_worker(sizes, batch_size, workers, seed):
    sizes = np.array(sizes)
    owners = np.random.default_rng(workers).integers(workers, size=len(sizes))
    alone = list(BatchSampler(sizes, sizes, batch_size, seed).epoch(1))
    assert sorted(row for rows, _ in alone for row in rows) == list(range(sizes.sum()))
    assert {len(rows) for rows, _ in alone[:-1]} <= {batch_size}
    joined = [{} for _ in alone]
    for worker in range(workers):
        stored = np.flatnonzero(np.repeat(owners, sizes) == worker)
        steps = BatchSampler(sizes, sizes * (owners == worker), batch_size, seed).epoch(1)
        for batch, (rows, keys) in zip(joined, steps, strict=True):
            batch.update(zip(stored[rows], keys, strict=True))
    assert joined == [dict(zip(*step, strict=True)) for step in alone]


def test_epochs_and_seeds_shuffle_differently():
    sizes = np.array([40_000])
    orders = [
        np.concatenate([rows for rows, _ in BatchSampler(sizes, sizes, 999, seed).epoch(epoch)])
        for seed, epoch in ((0, 1), (0, 2), (1, 1))
    ]
    assert all(len(set(order)) == len(order) == 40_000 for order in orders)
    assert np.abs(np.corrcoef([*orders, np.arange(40_000)]) - np.eye(4)).max() < 0.02


def test_each_row_is_equally_likely_at_each_place():
    places = np.array([permuted(np.arange(5), 5, np.array([key], np.uint64)) for key in range(1500)])
    assert np.abs((places[:, :, None] == np.arange(5)).mean(axis=0) - 0.2).max() < 0.04


@given(st.lists(st.sampled_from([0, 1, 5, 300, 2000]), min_size=2, max_size=8), st.data())
def test_a_store_gives_back_short_and_long_rows(lengths, data):
    rows = [np.arange(2.0 * length).reshape(-1, 2) + k for k, length in enumerate(lengths)]
    chosen = data.draw(st.lists(st.integers(0, len(rows) - 1), max_size=6))
    with contextlib.closing(Store("fit", Roles("features"))) as store:
        for part in np.array_split(np.arange(len(rows)), 2):
            column = sdc.Sequences(np.concatenate([rows[k] for k in part]), [lengths[k] for k in part])
            store.append(Samples(Roles("features"), [column], part), 2**62 + part)
        store.number()
        taken = store.take(np.array(chosen, np.int64))
        assert [row.tolist() for row in taken.columns[0]] == [rows[k].tolist() for k in chosen]
        assert taken.origins.tolist() == chosen


@pytest.mark.parametrize("rows", [1, 5000, 150_000])
def test_a_store_numbers_rows_by_their_hashes(rng, rows):
    hashes = rng.choice(rng.integers(2**64, size=rows, dtype=np.uint64), rows)
    with contextlib.closing(Store("fit", Roles("features"))) as store:
        for part in np.array_split(hashes.view(np.int64), min(rows, 7)):
            store.append(Samples(Roles("features"), [part], part), part)
        store.number()
        np.testing.assert_array_equal(store.take(np.arange(rows)).columns[0].view(np.uint64), np.sort(hashes))
        np.testing.assert_array_equal(store.shard_sizes, np.histogram(hashes / 2**64, 4096, (0, 1))[0])
        assert store.checksum % 2**64 == sum(hashes.tolist()) % 2**64
