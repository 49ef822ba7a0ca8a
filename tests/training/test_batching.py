"""The store of rows, and their schedule."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from replica import in_threads, queued
from threaded_fit import sampler_of

import sparkdl_criteria as sdc
from sparkdl_criteria.training.batching import permuted
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.store import Store


@contextlib.contextmanager
def store_of(hashes):
    """Each row holds its hash."""
    with contextlib.closing(Store("fit", roles := Roles("features"))) as store:
        if len(hashes):
            store.append(Samples(roles, [sdc.Sequences(hashes.repeat(2), [2] * len(hashes))], hashes), hashes)
        store.number()
        yield store


def shares(hashes, owners, workers, batch_size, seed=0):
    """For each worker and step of an epoch, its rows by their keys."""

    def work(group):
        with store_of(hashes[owners == group.rank]) as store:
            steps = [share for (share,) in sampler_of(store, batch_size, seed, group).epoch(1)]
            return [
                dict(zip(keys, store.take(rows).columns[0].values[::2], strict=True)) if len(rows) else {}
                for rows, keys in steps
            ]

    return in_threads(queued(workers), work)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.integers(1, 40), st.integers(1, 4), st.integers(-5, 5))
def test_workers_share_out_the_batches_of_one_worker(repeats, batch_size, workers, seed):
    rng = np.random.default_rng(workers)
    values = rng.permutation(np.repeat(np.arange(len(repeats)), repeats))
    hashes, owners = values << 51, rng.integers(workers, size=len(repeats))[values // 2]
    (alone,) = shares(hashes, 0 * owners, 1, batch_size, seed)
    assert sorted(row for batch in alone for row in batch.values()) == sorted(hashes)
    assert {len(batch) for batch in alone[:-1]} <= {batch_size}
    for whole, *parts in zip(alone, *shares(hashes, owners, workers, batch_size, seed), strict=True):
        assert sorted(item for part in parts for item in part.items()) == sorted(whole.items())


@pytest.mark.parametrize("workers", [2, 3, 5])
def test_identical_rows_are_spread_evenly(rng, workers):
    hashes = rng.choice(rng.integers(2**63, size=8), 20_000, p=[0.65, *[0.05] * 7])
    counts = [sum(map(len, steps)) for steps in shares(hashes, 0 * hashes, workers, 500)]
    assert sum(counts) == 20_000
    assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize("lengths", [[], [1], [65_536], [65_535, 2, 1, 65_534, 3], [1, 140_000, 1]])
def test_a_store_finds_its_runs_of_equal_hashes(lengths):
    with store_of(np.repeat(np.arange(len(lengths)), lengths)[::-1].copy()) as store:
        runs = [(sum(lengths[:k]), length) for k, length in enumerate(lengths) if length >= 2]
        assert list(zip(*store.repeated(2), strict=True)) == runs


def test_epochs_and_seeds_shuffle_differently():
    with store_of(np.arange(40_000)) as store:
        orders = [
            np.concatenate([rows for ((rows, _),) in sampler_of(store, 999, seed).epoch(epoch)])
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
