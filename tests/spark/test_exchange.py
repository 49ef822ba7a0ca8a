"""Sums across workers: the rounds for any number of them, and the sockets that carry them."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import socket
import ssl
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import replica
import strangers
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from replica import in_threads, queued

import sparkdl_criteria as sdc
from sparkdl_criteria.spark.cluster.tasks import Fault
from sparkdl_criteria.spark.transport import connections, sockets, tls
from sparkdl_criteria.spark.transport.peers import Endpoints, Peers, Stopped, Timeouts
from sparkdl_criteria.training.replicas import all_reduce_gradients, all_reduce_totals

PATIENT = Timeouts(120, 240)
AES_GCM = "TLS_AES_256_GCM_SHA384", "TLSv1.3"


@contextlib.contextmanager
def listening(size, timeouts=PATIENT):
    keys = sockets.Keys.new()
    with contextlib.ExitStack() as stack:
        groups = [Peers(zmq.Context(), keys, ["127.0.0.1"] * size, rank, timeouts) for rank in range(size)]
        for group in groups:
            stack.callback(end, group)
        yield groups


def end(group):
    group.close()
    group._context.destroy()


def over_tls(groups):
    return [group.endpoints._replace(path="") for group in groups]


def join(groups, tls=True):
    in_threads(groups, lambda group: group.join(over_tls(groups) if tls else [peer.endpoints for peer in groups]))


def cipher(group):
    connection = group._senders[1].connection
    return connection.cipher()[:2] if isinstance(connection, ssl.SSLSocket) else connection.family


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


@pytest.mark.parametrize("size", [1, 2, 3, 6, 7, 13])
def test_each_message_of_all_to_all_reaches_its_worker_alone(size, rng):
    def work(group):
        sent = {k: {"a b": np.array([group.rank, k])} for k in np.flatnonzero(links[group.rank])}
        return [message["a b"].tolist() for message in group.all_to_all(sent)]

    links = rng.random((size, size)) < 0.7
    assert in_threads(queued(size), work) == [[[k, to] for k in np.flatnonzero(links[:, to])] for to in range(size)]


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
            ports[2 * rank : 2 * rank + 2] = group.endpoints[:2]
        barrier.wait(240)
        if rank < size:
            group.join([Endpoints(*ports[2 * other : 2 * other + 2], "") for other in range(size)])
            outcome = replica.train(plan := replica.new_plan(), group)
            group.leave()
            group.close()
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


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("size", [2, 3])
def test_all_send_more_than_the_sockets_hold_at_once_and_any_array_arrives(size, tls, rng):
    message = {
        "large": rng.integers(256, size=20_000_001, dtype=np.uint8),
        "scalar": np.array(True),
        "empty": np.empty((0, 3), np.float16),
        "strided": rng.random((300, 300)).T[::2],
        "swapped": np.arange(5000, dtype=">u4"),
    }
    with listening(size) as groups:
        join(groups, tls)
        for gathered in in_threads(groups, lambda group: group.all_gather(message)):
            for received, name in itertools.product(gathered, message):
                np.testing.assert_array_equal(received[name], message[name], strict=True)
                assert received[name].flags.aligned


@pytest.mark.parametrize(("heartbeat", "seconds"), [(60, 15), (np.inf, 32767)])
def test_an_idle_connection_is_probed_so_that_no_firewall_forgets_it(heartbeat, seconds):
    with listening(2, Timeouts(heartbeat, np.inf)) as groups:
        join(groups)
        option = groups[0]._receivers[1].connection.getsockopt
        assert option(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert [option(socket.IPPROTO_TCP, k) for k in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL)] == [seconds] * 2


def test_objects_are_not_sent():
    with listening(2) as groups:
        join(groups)
        with pytest.raises(TypeError, match="the array 'words' for the other workers holds object"):
            groups[0].all_gather({"words": np.array(["a", None])})


@pytest.mark.parametrize("failing", [{0}, {3}, {1, 2}, {0, 1, 2, 3}])
def test_workers_that_stop_and_close_right_after_joining_release_all_others(failing):
    def work(group):
        group.join(over_tls(groups))
        if group.rank in failing:
            group.stop()
        else:
            with pytest.raises(Stopped):
                group.all_reduce(np.ones(8))
        end(group)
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
        end(first)
        assert list(second.broadcast({})) == ["last"]
        with pytest.raises(Fault, match="worker 0 on 127.0.0.1 has gone"):
            second.broadcast({})


@pytest.mark.parametrize("sends", [False, True])
def test_a_worker_without_heartbeats_is_not_waited_for_although_its_connection_is_open(sends):
    with listening(2) as (first, second):
        join([first, second])
        second._context.destroy()
        with pytest.raises(Fault, match="worker 1 on 127.0.0.1 has gone, or had no heartbeat"):
            first.all_gather({"data": np.zeros(10**7 * sends)})


def test_a_closed_heartbeat_port_is_found_while_joining():
    with listening(2, Timeouts(5, 5)) as groups, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        endpoints = [groups[0].endpoints, groups[1].endpoints._replace(heartbeat_port=unused.getsockname()[1])]
        with ThreadPoolExecutor(1) as pool:
            pool.submit(groups[1].join, endpoints)
            with pytest.raises(Fault, match="worker 0 .* cannot connect to worker 1 .* TCP"):
                groups[0].join(endpoints)
            groups[0].close()


@pytest.mark.parametrize(("tls", "problem"), [(True, "0 .* cannot connect to worker 1"), (False, "1 .* did not reach")])
def test_a_worker_that_cannot_be_reached_is_named(tls, problem):
    with listening(2, Timeouts(1, 1)) as groups, pytest.raises(Fault, match=f"worker {problem} .* TCP"):
        groups[0].join(over_tls(groups) if tls else [peer.endpoints for peer in groups])


@pytest.mark.parametrize("has_certificate", [False, True])
def test_a_client_with_another_key_or_none_is_not_accepted_even_if_it_trusts_the_server(has_certificate):
    keys = sockets.Keys.new()
    stranger = tls.context(sockets.Keys.new(), False) if has_certificate else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
    with contextlib.closing(connections.Listener(keys, "127.0.0.1")) as listener, ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(listener.accept, 1, 60, lambda: None)
        with stranger.wrap_socket(socket.create_connection(("127.0.0.1", listener.port))) as connection:
            with contextlib.suppress(OSError):
                connection.send(b"\0")
            with pytest.raises(OSError, match="CERTIFICATE_REQUIRED|UNKNOWN_CA|DECRYPT_ERROR|EOF|reset"):
                connection.recv(1)
        with pytest.raises(ssl.SSLCertVerificationError):
            connections.connect(sockets.Keys.new(), "127.0.0.1", listener.port, "", 0, 60)
        with connections.connect(keys, "127.0.0.1", listener.port, "", 7, 60):
            ((number, connection),) = accepted.result().items()
            connection.close()
        assert number == 7


def test_a_worker_that_cannot_listen_fails_its_task():
    with zmq.Context() as context, pytest.raises(Fault, match="worker 0 on  cannot listen at that address"):
        Peers(context, sockets.Keys.new(), ["", ""], 0, PATIENT)


def test_strangers_who_come_first_get_nothing_and_change_nothing():
    def work(group):
        group.all_reduce(vector := np.full(1000, 0.5))
        return set(vector)

    with listening(3) as groups, strangers.visiting([port for peer in groups for port in peer.endpoints[:2]]) as heard:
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
def test_workers_of_one_host_use_a_private_socket_if_they_can(hidden):
    def work(group):
        group.all_reduce(vector := np.arange(8.0)[::2])
        return vector.tolist(), cipher(group)

    with listening(3) as groups:
        folder = os.path.dirname(groups[0].endpoints.path)
        assert os.stat(folder).st_mode & 0o777 == 0o700
        if hidden:
            os.unlink(f"{folder}/s")
        join(groups, tls=False)
        assert not os.path.exists(folder)
        links = [AES_GCM if hidden else socket.AF_UNIX, socket.AF_UNIX, socket.AF_UNIX]
        assert in_threads(groups, work) == [([0, 6, 12, 18], link) for link in links]


def test_a_temporary_folder_too_deep_for_a_socket_leaves_tls(tmp_path, monkeypatch):
    (deep := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with listening(2) as groups:
        join(groups, tls=False)
        assert list(map(cipher, groups)) == [AES_GCM] * 2
