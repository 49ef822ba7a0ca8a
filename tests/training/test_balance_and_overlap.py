"""Even shares of a step, and the exchange that runs beside the backward pass."""

import contextlib
import threading
import tracemalloc

import numpy as np
import pytest
import replica
from hypothesis import given, settings
from hypothesis import strategies as st
from models import chain
from replica import in_threads, queued

import sparkdl_criteria as sdc
from sparkdl_criteria.training import balance, replicas
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.step import Stepper
from sparkdl_criteria.training.store import Store
from sparkdl_criteria.training.workers import Workers


def random_rows(random, steps, batch, workers):
    holders = np.sort(random.integers(workers, size=(steps, batch))).ravel()
    count = steps * batch
    return balance.Rows(np.arange(count) // batch, holders, random.geometric(1 / 16, count) - 1, np.arange(count))


@settings(max_examples=50)
@given(st.integers(1, 5), st.integers(1, 200), st.integers(2, 9), st.integers(0, 1000))
def test_no_share_exceeds_an_even_one_by_two_rows_and_other_steps_have_no_say(steps, batch, workers, seed):
    rows = random_rows(np.random.default_rng(seed), steps, batch, workers)
    takers = balance.by_surplus(rows, steps, workers)
    for step in range(steps):
        alone, given_to = rows.select(rows.steps == step), takers[rows.steps == step]
        loads = np.bincount(given_to, alone.lengths + 1, workers)
        assert len(loads) == workers
        assert loads.max() <= loads.mean() + 2 * (alone.lengths.max() + 1)
        np.testing.assert_array_equal(balance.by_surplus(alone._replace(steps=alone.steps * 0), 1, workers), given_to)


@pytest.mark.parametrize("workers", [2, 8])
def test_few_rows_move_and_most_of_the_wait_goes(workers, rng):
    rows = random_rows(rng, 50, 64 * workers, workers)
    takers = balance.by_surplus(rows, 50, workers)
    loads = (np.bincount(rows.steps * workers + ranks, rows.lengths) for ranks in (rows.holders, takers))
    before, after = (load.reshape(50, workers).max(axis=1).mean() / load.mean() - 1 for load in loads)
    assert after < before / 5
    assert (takers != rows.holders).mean() < 0.1


@pytest.mark.parametrize("block_rows", [1, 10, 1000])
def test_a_run_trains_on_even_shares_and_no_bit_depends_on_the_steps_balanced_at_once(block_rows, monkeypatch):
    def work(group):
        replica.train(plan := replica.new_plan(), group)
        return replica.bits(plan.model)

    expected, tokens, step = in_threads(queued(2), work), {}, Stepper.step

    def counted(self, shares, name):
        tokens.setdefault(name, []).append(shares[0][0].columns[0].lengths + 1)
        return step(self, shares, name)

    monkeypatch.setattr(Stepper, "step", counted)
    monkeypatch.setattr(balance, "_BLOCK_ROWS", block_rows)
    assert in_threads(queued(2), work) == expected
    assert all(abs(a.sum() - b.sum()) <= np.append(a, b).max() for a, b in tokens.values())


def deep_plan():
    shared, frozen = sdc.Linear(4, 4), sdc.Linear(4, 4).freeze()
    layers = sdc.LookupTable(30, 4), shared, sdc.Linear(4, 4), sdc.BatchNormalization(4), frozen, shared
    model = chain(*layers, sdc.Linear(4, 9), sdc.Tanh(), sdc.Linear(9, 3)).reset(seed=0)
    model.set_weights([weight.astype(np.float64) for weight in model.get_weights()])
    return replica.new_plan()._replace(model=model)


@pytest.mark.parametrize("size", [2, 3])
def test_the_exchange_beside_the_backward_pass_changes_no_bit(size, monkeypatch):
    def trained(spans_hosts):
        def work(group):
            group.spans_hosts = spans_hosts
            replica.train(plan := deep_plan(), group)
            return replica.bits(plan.model)

        threads.clear()
        return in_threads(queued(size), work), any("exchange" in name for name in threads)

    threads, sum_buckets = set(), replicas.sum_buckets
    monkeypatch.setattr(replicas, "_BUCKET_PER_WORKER", 5)
    monkeypatch.setattr(
        replicas, "sum_buckets", lambda *given: threads.add(threading.current_thread().name) or sum_buckets(*given)
    )
    (plain, plain_has_thread), (overlapped, has_thread) = trained(False), trained(True)
    assert (plain_has_thread, has_thread) == (False, True)
    assert overlapped == plain
    assert not any("exchange" in thread.name for thread in threading.enumerate())


def test_an_error_on_the_exchanges_thread_reaches_the_caller(monkeypatch):
    def work(group):
        group.spans_hosts = True
        with pytest.raises(replica.Halt):
            replica.train(deep_plan(), group)

    def fail(*_):
        calls.append(None)
        raise replica.Halt

    calls = []
    monkeypatch.setattr(replicas, "_BUCKET_PER_WORKER", 5)
    monkeypatch.setattr(replicas, "sum_buckets", fail)
    in_threads(queued(2), work)
    assert len(calls) == 2


def balanced_step(group, lengths, holders):
    """One step on rows whose numbers all equal the row's origin."""
    own = np.flatnonzero(holders == group.rank)
    column = sdc.Sequences(np.repeat(own.astype(np.float32), lengths[own]), lengths[own])
    plan, numbers = replica.new_plan()._replace(batch_size=len(lengths)), np.arange(len(own))
    with contextlib.closing(Store("fit", Roles("features"))) as store:
        store.append(samples := Samples(store.roles, [column], own), numbers)
        store.number()
        largest = samples._replace(columns=[np.empty((1, lengths.max()), np.float32)])
        balancer = balance.Balancer(plan, group, Workers(group, *plan.trained), store, largest)
        (((share, keys),),) = balancer.steps(iter([[(numbers, own.astype(np.uint64))]]))
    np.testing.assert_array_equal(keys, share.origins)
    return share


@settings(max_examples=20, deadline=None)
@given(st.integers(2, 11), st.integers(1, 40), st.sampled_from([1, 4, 5000]), st.integers(0, 1000))
def test_each_row_ends_whole_on_one_worker(size, rows, longest, seed):
    random = np.random.default_rng(seed)
    lengths, holders = random.integers(longest, size=rows), random.integers(random.integers(size) + 1, size=rows)
    shares = in_threads(queued(size), lambda group: balanced_step(group, lengths, holders))
    assert sorted(origin for share in shares for origin in share.origins) == list(range(rows))
    for share in (share for share in shares if len(share.origins)):
        np.testing.assert_array_equal(share.columns[0].lengths, lengths[share.origins])
        np.testing.assert_array_equal(share.columns[0].values, np.repeat(share.origins, lengths[share.origins]))


def test_a_row_that_moves_is_not_copied_to_all_workers():
    lengths, holders, groups = np.full(16, 100_000), np.arange(16) // 2 * 2, queued(16)
    shares = in_threads(groups, lambda group: balanced_step(group, lengths, holders))
    assert [len(share.origins) for share in shares] == [1] * 16
    assert sum(group.sent for group in groups) < 8 * 400_000 * np.log2(16)


def test_long_rows_are_taken_without_an_index_of_their_numbers():
    column = sdc.Sequences(np.ones(4_000_000, np.float32), [1_000_000] * 4)
    tracemalloc.start()
    try:
        taken, peak = balance._take(column, np.array([3, 1])), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert taken.values.nbytes == 8_000_000 > 0.9 * peak
