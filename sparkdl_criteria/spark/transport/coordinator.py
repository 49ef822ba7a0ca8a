"""The server at which the tasks of one attempt meet.

It is a thread of the process that calls `fit`. If the executors cannot reach that process, as with a Spark Connect
client on a laptop, it is a small process beside an executor instead.
"""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import zmq

from sparkdl_criteria.spark.cluster.tasks import Fault
from sparkdl_criteria.spark.transport import sockets
from sparkdl_criteria.spark.transport.addresses import Address
from sparkdl_criteria.spark.transport.files import Files
from sparkdl_criteria.spark.transport.link import PING, Reply
from sparkdl_criteria.spark.transport.rendezvous import Rendezvous, Wait

_SECONDS_BETWEEN_UPDATES = 0.1
# A process of its own whose caller has died ends after two such times without a task. At first it must outlast the
# stages that make the rows.
_IDLE_SECONDS, _IDLE_SECONDS_AT_FIRST = 60, 6 * 3600


class Terms(NamedTuple):
    """What a coordinator must know of its attempt."""

    size: int
    max_spares: int
    heartbeat_timeout: float
    wait: Wait


class Coordinator:
    """Listens from its creation on, and answers while `serve` runs."""

    def __init__(self, keys: sockets.Keys, host: str, terms: Terms, files: Files) -> None:
        self._context, self._files, self._is_dismissed = zmq.Context(), files, False
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_mandatory = self._socket.router_handover = True
        sockets.use_heartbeats(self._socket, terms.heartbeat_timeout)
        self.rendezvous = Rendezvous(terms.size, terms.max_spares, terms.wait, self._send)
        try:
            self.port = sockets.listen(self._socket, keys, host)
        except (OSError, zmq.ZMQError):
            self._context.destroy()
            raise

    def serve(self, is_done: Callable[[], bool]) -> None:
        """Answer requests until `is_done`, which is asked after each update. Then close."""
        try:
            while not (self._is_dismissed or is_done()):
                due = time.monotonic() + _SECONDS_BETWEEN_UPDATES
                while time.monotonic() < due and self._socket.poll(sockets.milliseconds(due - time.monotonic())):
                    self._handle(*self._socket.recv_multipart())
                self.rendezvous.update()
        finally:
            self._context.destroy(linger=100)

    @contextlib.contextmanager
    def in_thread(self, on_verdict: Callable[[], object]) -> Iterator[None]:
        """Serve during the block. `on_verdict` is called when the workers have failed or been dismissed."""
        finished = threading.Event()

        def is_done() -> bool:
            if (verdict := self.rendezvous.verdict) and verdict.kind != "stopped":
                on_verdict()
            return finished.is_set()

        (thread := threading.Thread(target=self.serve, args=(is_done,), daemon=True)).start()
        try:
            yield
        finally:
            finished.set()
            thread.join()

    def _handle(self, task: bytes, head: bytes, *frames: bytes) -> None:
        match json.loads(head):
            case ["hello"]:
                self._send(task, Reply("hello"))
            case ["quit"]:
                self._is_dismissed = True
                self._send(task, Reply("quit"))
            case ["join", rank, attempt_number, announcement]:
                self.rendezvous.join(task, rank, attempt_number, announcement)
            case ["exchange", rank, value]:
                self.rendezvous.exchange(rank, value)
            case ["leave", rank, verdict]:
                self.rendezvous.leave(task, rank, verdict)
            case ["offer"]:
                self.rendezvous.offer(task)
            case ["count spares"]:
                self.rendezvous.count_spares(task)
            case ["put", name, offset]:
                self._send(task, self._files.put(name, offset, frames))
            case ["get", name, offset]:
                self._send(task, self._files.get(name, offset))

    def _send(self, task: bytes, reply: Reply | None) -> bool:
        frames = [PING] if reply is None else [json.dumps(reply[:2]).encode(), *reply.frames]
        try:
            self._socket.send_multipart([task, *frames], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True


def start_process(keys: sockets.Keys, host: str, terms: Terms) -> Address:
    """In a task: start a coordinator that outlives the task. It ends with the executor, or when its attempt is over."""
    command = [sys.executable, "-c", f"import {__name__} as module; module.main()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)
    assert process.stdin
    assert process.stdout
    with process.stdin:  # Not as arguments, which other users could read.
        json.dump([[key.decode() for key in keys], host, terms[:-1], dataclasses.astuple(terms.wait)], process.stdin)
    with process.stdout:
        port = process.stdout.readline()
    threading.Thread(target=process.wait, daemon=True).start()
    if not port:
        raise Fault(f"no coordinator could be started at {host}")
    return Address(host, int(port))


def main() -> None:
    """The process of `start_process`."""
    (public, secret), host, (size, max_spares, timeout), wait = json.load(sys.stdin)
    terms = Terms(size, max_spares, timeout, Wait(*wait))
    coordinator = Coordinator(sockets.Keys(public.encode(), secret.encode()), host, terms, Files())
    print(coordinator.port, flush=True)
    checked, was_idle = time.monotonic(), False

    def is_done() -> bool:
        nonlocal checked, was_idle
        if time.monotonic() - checked < (_IDLE_SECONDS if coordinator.rendezvous.has_tasks else _IDLE_SECONDS_AT_FIRST):
            return False
        is_idle = not coordinator.rendezvous.has_connections()
        checked, was_idle, done = time.monotonic(), is_idle, is_idle and was_idle
        return done

    coordinator.serve(is_done)
