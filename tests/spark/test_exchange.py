"""Sums across workers: the rounds for any number of them, and the sockets that carry them."""

import collections
import contextlib
import multiprocessing
import os
import tempfile

import numpy as np
import psutil
import pytest
import replica
import safetensors.numpy
import strangers
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from replica import in_threads, queued

import sparkdl_criteria as sdc
from sparkdl_criteria.spark.cluster.tasks import Fault
from sparkdl_criteria.spark.transport import sockets
from sparkdl_criteria.spark.transport.peers import Peers, Stopped, Timeouts
from sparkdl_criteria.training.replicas import all_reduce_gradients, all_reduce_totals

PATIENT = Timeouts(120, 240)


@contextlib.contextmanager
def listening(size, timeouts=PATIENT, executors=None):
    keys, contexts = sockets.Keys.new(), [zmq.Context() for _ in range(size)]
    try:
        together = [[k for k in range(size) if executors and executors[k] == executors[rank]] for rank in range(size)]
        yield [Peers(contexts[k], keys, ["127.0.0.1"] * size, k, timeouts, together[k]) for k in range(size)]
    finally:
        for context in contexts:
            context.destroy()


def join(groups):
    in_threads(groups, lambda group: group.join([peer.ports for peer in groups], [peer.paths for peer in groups]))


@settings(max_examples=30)
@given(st.integers(1, 40), st.integers(0, 100))
def test_every_call_for_any_number_of_workers(size, length):
    def work(group):
        vector, local = np.full(length, 1 << group.rank) + np.arange(length), {"a b": np.arange(group.rank)}
        group.all_reduce(vector)
        merged = group.all_merge(local, lambda first, second: {"a b": np.append(first["a b"], second["a b"])})
        gathered = [len(message["a b"]) for message in group.all_gather(local)]
        return (
            vector.tolist(),
            collections.Counter(merged["a b"].tolist()),
            gathered,
            len(group.broadcast(local)["a b"]),
        )

    sums, counts = [2**size - 1 + size * k for k in range(length)], {k: size - 1 - k for k in range(size - 1)}
    groups = queued(size)
    assert in_threads(groups, work) == [(sums, counts, list(range(size)), 0)] * size
    assert all(link.empty() for link in groups[0].queues.values())


@pytest.mark.parametrize("size", [2, 3, 4, 8, 16, 64, 256])
def test_a_step_sends_about_twice_a_dense_gradient_at_most(size):
    totals = sdc.TimeDistributedMaskCriterion(sdc.MSECriterion()).totals(np.zeros((1, 64)), np.ones((1, 64)))

    def work(group):
        layer = sdc.Linear(500, 200, False, init_weight=np.zeros((200, 500), np.float32))
        all_reduce_totals(group, totals)
        assert all_reduce_gradients(group, layer._parameters(), totals).count == 64 * size
        return group.sent

    assert 400_000 < max(in_threads(queued(size), work)) < 2.1 * 400_000


def test_an_embedding_sends_only_its_touched_rows():
    def work(group):
        table, ids = sdc.LookupTable(1_000_000, 2), np.arange(1, 101) * (group.rank + 1)
        table.backward(ids, table.forward(ids))
        all_reduce_gradients(group, table._parameters(), sdc.Totals())
        return group.sent, len(table.grad_weight.rows)

    for sent, rows in in_threads(queued(2), work):
        assert (sent < 4000, rows) == (True, 150)


def _take_part(rank, keys, ports, barrier, results):
    for size in range(2, 17):
        context = zmq.Context()
        if rank < size:
            group = Peers(context, keys, ["127.0.0.1"] * size, rank, PATIENT)
            ports[4 * rank : 4 * rank + len(group.ports)] = group.ports
        barrier.wait(240)
        if rank < size:
            group.join([ports[4 * other : 4 * other + 4] for other in range(size)])
            outcome = replica.train(plan := replica.new_plan(), group)
            group.leave()
            results.put((size, replica.bits(plan.model), replica.untimed(outcome.history)))
        context.destroy()
        barrier.wait(240)


def test_2_to_16_processes_train_as_one_and_agree_to_the_bit():
    alone = replica.train(plan := replica.new_plan())
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    shared = sockets.Keys.new(), context.Array("i", 64), context.Barrier(16), context.Queue()
    processes = [context.Process(target=_take_part, args=(rank, *shared), daemon=True) for rank in range(16)]
    try:
        for process in processes:
            process.start()
        results = [shared[-1].get(timeout=240) for _ in range(sum(range(2, 17)))]
    finally:
        for process in processes:
            process.kill()
    for size in range(2, 17):
        first, *others = [result for result in results if result[0] == size]
        assert others == [first] * (size - 1)
        for data, expected in zip(first[1], plan.model.get_weights(), strict=True):
            np.testing.assert_allclose(np.frombuffer(data), expected.ravel(), rtol=0, atol=1e-12)
        assert first[2] == [pytest.approx(record, rel=1e-12) for record in replica.untimed(alone.history)]


def test_messages_around_the_size_of_a_piece(rng):
    payload = sockets.CHUNK_BYTES - 99
    header = len(safetensors.numpy.save({"data": np.zeros(payload, np.uint8)})) - payload
    with listening(2) as (first, second):
        join([first, second])
        for length in (0, *(sockets.CHUNK_BYTES - header + k for k in (-1, 0, 1)), 5 * sockets.CHUNK_BYTES):
            first.broadcast({"data": (data := rng.integers(256, size=length, dtype=np.uint8))})
            np.testing.assert_array_equal(second.broadcast({})["data"], data)


@pytest.mark.parametrize("failing", [{0}, {3}, {1, 2}, {0, 1, 2, 3}])
def test_workers_that_stop_and_close_right_after_joining_release_all_others(failing):
    def work(group):
        group.join([peer.ports for peer in groups])
        if group.rank in failing:
            group.stop()
        else:
            with pytest.raises(Stopped):
                group.all_reduce(np.ones(8))
        group._context.destroy()
        return group.rank

    for _ in range(10):
        with listening(5) as groups:
            assert in_threads(groups, work) == list(range(5))


def test_a_slow_worker_is_waited_for_until_the_step_timeout_and_one_that_has_gone_is_not():
    with listening(2, Timeouts(2, 5)) as (first, second):
        join([first, second])
        with pytest.raises(Fault, match=r"worker 0 on 127.0.0.1 lives but sent nothing for 5 seconds \(step_timeout\)"):
            second.broadcast({})
        first.broadcast({"last": np.ones(1)})
        first._context.destroy()
        assert list(second.broadcast({})) == ["last"]
        with pytest.raises(Fault, match="worker 0 on 127.0.0.1 has gone"):
            second.broadcast({})


def test_a_worker_that_cannot_be_reached_is_named():
    with listening(2, Timeouts(1, 1)) as groups, pytest.raises(Fault, match="worker 1 .* did not reach .* TCP"):
        groups[0].join([peer.ports for peer in groups])


def test_a_worker_that_cannot_listen_fails_its_task():
    with zmq.Context() as context, pytest.raises(Fault, match="worker 0 on  cannot listen at that address"):
        Peers(context, sockets.Keys.new(), ["", ""], 0, PATIENT)


def test_strangers_who_come_first_get_nothing_and_change_nothing():
    def work(group):
        group.all_reduce(vector := np.full(1000, 0.5))
        return set(vector)

    with listening(3) as groups, strangers.visiting([port for peer in groups for port in peer.ports]) as heard:
        join(groups)
        for _ in range(10):
            assert in_threads(groups, work) == [{1.5}] * 3
        assert 0 < max(map(len, heard())) <= strangers.GREETING_BYTES


def test_a_socket_listens_on_the_given_address_alone():
    with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
        port = sockets.listen(sender, sockets.Keys.new(), "localhost")
        addresses = [connection.laddr for connection in psutil.Process().net_connections()]
        assert [address.ip for address in addresses if address.port == port] == ["127.0.0.1"]


@pytest.mark.parametrize("size", [2, 3])
def test_gradients_that_fill_several_buckets(size):
    def work(group):
        parameters = [sdc.Parameter(np.zeros(count)) for count in (5, 1_000_000, 0, size << 17, 7)]
        for parameter in parameters:
            parameter.grad += np.arange(len(parameter.value)) * 10**group.rank
        all_reduce_gradients(group, parameters, sdc.Totals())
        return [np.array_equal(p.grad, np.arange(len(p.value)) * int("1" * size)) for p in parameters]

    assert in_threads(queued(size), work) == [[True] * 5] * size


@pytest.mark.parametrize("hidden", [False, True])
def test_workers_of_one_executor_use_a_private_socket_if_they_can(hidden):
    def work(group):
        group.all_reduce(vector := np.arange(8.0)[::2])
        return vector.tolist(), group._senders[1].last_endpoint[:3]

    with listening(3, executors="aab") as groups:
        ((folder,), _, _) = ([os.path.dirname(path) for path in group.paths if path] for group in groups)
        assert os.stat(folder).st_mode & 0o777 == 0o700
        if hidden:
            os.unlink(f"{folder}/s")
        join(groups)
        assert not os.path.exists(folder)
        links = [b"tcp" if hidden else b"ipc", b"tcp", b"tcp"]
        assert in_threads(groups, work) == [([0, 6, 12, 18], link) for link in links]


def test_a_temporary_folder_too_deep_for_a_socket_leaves_tcp(tmp_path, monkeypatch):
    (deep := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with listening(2, executors="aa") as groups:
        join(groups)
        assert [group._senders[1].last_endpoint[:3] for group in groups] == [b"tcp"] * 2
