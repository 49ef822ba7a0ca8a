"""The coordinator and its tasks on real sockets, with threads as the tasks."""

import contextlib
import math
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import zmq
from tripwire import eventually

from sparkdl_criteria.spark.transport import files, sockets
from sparkdl_criteria.spark.transport.addresses import Address
from sparkdl_criteria.spark.transport.coordinator import Coordinator, Terms
from sparkdl_criteria.spark.transport.link import CoordinatorFault, Link
from sparkdl_criteria.spark.transport.rendezvous import Wait


class Meeting:
    def __init__(self, stack, size, spares=0, seconds=math.inf):
        self._stack, self.keys = stack, sockets.Keys.new()
        self._pool, self._context = stack.enter_context(ThreadPoolExecutor(9)), zmq.Context()
        store = stack.enter_context(contextlib.closing(files.Files()))
        server = Coordinator(self.keys, "127.0.0.1", Terms(size, spares, 60, Wait(size, seconds, math.inf)), store)
        stack.callback(self._context.destroy, 0)
        stack.enter_context(server.in_thread(lambda: None))
        self.state, self.address = server.rendezvous, Address("127.0.0.1", server.port)

    def link(self, keys=None):
        self._stack.callback(lambda: link._socket.closed or link.close())
        link = Link(self._context, keys or self.keys, self.address, 60)
        return link

    def asking(self, *request):
        """A link, and the future of its reply."""
        return (link := self.link()), self._pool.submit(lambda: link.request(*request)[:2])

    def started(self, size):
        tasks = [self.asking("join", rank, 0, f"host {rank}") for rank in range(size)]
        assert [reply.result() for _, reply in tasks] == [("start", [f"host {k}" for k in range(size)])] * size
        return [link for link, _ in tasks]


@pytest.fixture
def meeting():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: Meeting(stack, *arguments, **options)


def test_a_speculative_copy_ends_only_after_the_original(meeting):
    first, second = (run := meeting(2)).started(2)
    _, copy = run.asking("join", 0, 1, "elsewhere")
    second.request("leave", 1, None)
    assert wait([copy], 0.5).not_done
    first.request("leave", 0, None)
    assert copy.result() == ("repeated", None)


def test_the_retry_of_a_dead_worker_learns_that_the_attempt_has_failed(meeting):
    (run := meeting(2)).started(2)[1].close()
    assert run.asking("join", 1, 1, "elsewhere")[1].result() == ("failed", "worker 1 has gone")


def test_the_retry_of_a_task_that_died_waiting_takes_its_place(meeting):
    (dead := (run := meeting(2)).link())._socket.send_json(["join", 1, 0, "gone"])
    assert eventually(lambda: run.state._waiting)
    dead.close()
    assert eventually(lambda: not run.state._waiting)
    run.started(2)


def test_tasks_of_a_stage_that_spark_has_started_again_do_not_wait_beside_the_earlier_ones(meeting):
    _, earlier = (run := meeting(3)).asking("join", 0, 0, "")
    assert eventually(lambda: run.state.has_tasks)
    assert [run.link().request("join", 0, 0, "").kind, earlier.result()[0]] == ["failed"] * 2


def test_late_tasks_are_dismissed_like_those_that_waited(meeting):
    run = meeting(3, seconds=1)
    replies = [reply.result() for _, reply in [run.asking("join", rank, 1, "") for rank in (0, 2, 2)]]
    replies.append(run.asking("join", 1, 0, "")[1].result())
    assert [(kind, present) for kind, (present, _) in replies] == [("dismissed", 2)] * 4


def test_an_error_before_the_workers_are_connected_releases_the_others(meeting):
    first, second = (run := meeting(2)).started(2)
    waiting = run._pool.submit(first.request, "exchange", 0, "ports")
    second.request("leave", 1, ["stopped"])
    assert waiting.result().kind == "stopped"


def test_spare_slots_are_held_only_while_the_workers_train(meeting):
    run = meeting(1, spares=1)
    assert run.link().request("offer").kind == "early"
    (worker,), (_, spare) = run.started(1), run.asking("offer")
    assert eventually(lambda: worker.request("count spares").content == 1)
    assert (run.link().request("offer").kind, spare.done()) == ("enough", False)
    worker.request("leave", 0, None)
    assert spare.result() == ("enough", None)


def test_a_file_is_replaced_only_by_a_whole_one(meeting, rng, monkeypatch, tmp_path):
    link, pieces = meeting(1).link(), [rng.bytes(size) for size in (files.PIECE_BYTES, 0, 5, sockets.CHUNK_BYTES + 1)]
    assert not list(files.download(link, files.CHECKPOINT))
    files.upload(link, files.CHECKPOINT, pieces)
    link.request("put", files.CHECKPOINT, 0, frames=[b"cut short"])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(OSError, match="the driver cannot keep the checkpoint .*TMPDIR"):
        files.upload(link, files.CHECKPOINT, [b"new"])
    assert b"".join(files.download(link, files.CHECKPOINT)) == b"".join(pieces)


def test_a_task_of_another_attempt_gets_no_answer(meeting):
    with pytest.raises(CoordinatorFault, match="cannot reach the coordinator at 127.0.0.1, port"):
        meeting(1).link(sockets.Keys.new()).request("join", 0, 0, "")
