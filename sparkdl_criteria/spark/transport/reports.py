"""What the first worker tells the driver while it trains. A Spark stage returns nothing until it ends."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import zmq

from sparkdl_criteria.spark.progress import Display
from sparkdl_criteria.spark.transport import sockets
from sparkdl_criteria.spark.transport.addresses import Address, Hosts
from sparkdl_criteria.training.loop import Progress

_SECONDS_BETWEEN_STEPS, _SECONDS_FOR_LAST_REPORTS = 0.2, 0.5
_POLL_MILLISECONDS = 50
# The most reports that are queued while the driver is unreachable.
_BACKLOG = 1000


class Reporter:
    """On a worker: a `Listener` that sends events and heartbeats to the driver. It never waits for the driver."""

    def __init__(self, context: zmq.Context, keys: sockets.Keys, address: Address | None, timeout: float) -> None:
        self._sender, self._next_report = None, 0.0
        #: Called with the name of each new checkpoint, before it counts as stored.
        self.before_saved: Callable[[str], None] = lambda file: None
        self._lock, self._closed = threading.Lock(), threading.Event()
        if address is not None:
            sender = context.socket(zmq.PUSH)
            with contextlib.suppress(OSError):  # The driver's host name may not resolve here.
                sockets.connect(sender, keys, *address, queue=_BACKLOG)
                self._sender, sender.linger = sender, 500
                self._send("alive")
                threading.Thread(target=self._send_heartbeats, args=(min(timeout / 4, 60),), daemon=True).start()

    def stepped(self, state: Progress) -> None:
        """Report a few steps a second, and the last of each epoch."""
        if time.monotonic() >= self._next_report or state.ends_epoch:
            self._next_report = time.monotonic() + _SECONDS_BETWEEN_STEPS
            self._send("stepped", state)

    def resumed(self, step: int) -> None:
        """The steps up to this one came from a checkpoint."""
        self._send("resumed", step)

    def saved(self, file: str) -> None:
        """A new checkpoint is stored."""
        self.before_saved(file)
        self._send("saved")

    def warned(self, encoded: str) -> None:
        """Send a warning now, while the user can still stop the run. It also returns with the task's results."""
        self._send("warned", encoded)

    def close(self) -> None:
        """Tell the driver to expect no more heartbeats."""
        self._closed.set()
        self._send("done")

    def _send_heartbeats(self, seconds: float) -> None:
        while not self._closed.wait(seconds):
            self._send("alive")

    def _send(self, event: str, content: object = None) -> None:
        with self._lock, contextlib.suppress(zmq.Again):
            if self._sender is not None:
                self._sender.send_json([event, content], zmq.NOBLOCK)
                self._sender = None if event == "done" else self._sender


class Monitor:
    """On the driver: shows the reports, and cancels the run if the first worker's heartbeats start and then stop."""

    def __init__(self, display: Display, timeout: float, cancel: Callable[[], object]) -> None:
        self._display, self._timeout, self._cancel = display, timeout, cancel
        self.saved = self.cancelled = False

    @contextlib.contextmanager
    def listening(self, hosts: Hosts | None, keys: sockets.Keys) -> Iterator[Address | None]:
        """Receive reports until the block ends, if this process can listen."""
        with zmq.Context() as context, context.socket(zmq.PULL) as receiver:
            port = None
            with contextlib.suppress(OSError, zmq.ZMQError):
                port = hosts and sockets.listen(receiver, keys, hosts.bound)
            if not (hosts and port):
                yield None
                return
            finished = threading.Event()
            reader = threading.Thread(target=self._read, args=(receiver, finished), daemon=True)
            reader.start()
            try:
                yield Address(hosts.announced, port)
            finally:
                finished.set()
                reader.join()

    def _read(self, receiver: zmq.Socket, finished: threading.Event) -> None:
        # The timeout counts polls and not clock time, so that it does not expire while the driver is suspended.
        polls_left, deadline = math.inf, math.inf
        while ((waiting := receiver.poll(_POLL_MILLISECONDS)) or not finished.is_set()) and time.monotonic() < deadline:
            if finished.is_set():  # A cancelled worker goes on reporting until Spark has killed it.
                deadline = min(deadline, time.monotonic() + _SECONDS_FOR_LAST_REPORTS)
            if waiting:
                report: Any = receiver.recv_json()
                polls_left = math.inf if report[0] == "done" else self._timeout * 1000 / _POLL_MILLISECONDS
                self._handle(*report)
            elif (polls_left := polls_left - 1) < 0:
                polls_left, self.cancelled = math.inf, True
                self._cancel()

    def _handle(self, event: str, content: Any) -> None:
        if event == "stepped":
            self._display.show(Progress(*content))
        elif event == "resumed":
            self._display.say(f"fit: continuing from the checkpoint of step {content}")
        elif event == "warned":
            self._display.relay.issue_in_background(content)
        elif event == "saved":
            self.saved = True
