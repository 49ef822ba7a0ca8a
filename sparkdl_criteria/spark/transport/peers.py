"""A `ProcessGroup` over sockets that notices a dead, frozen or unreachable worker.

Each link carries messages one way, and is read and written by the thread that trains, since passing a message to
another thread takes longer than sending it. Heartbeats have connections of their own, on which ZeroMQ's thread answers
however busy Python is.
"""

import contextlib
import os
import select
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.spark.cluster.tasks import Fault
from sparkdl_criteria.spark.transport import connections, sockets
from sparkdl_criteria.spark.transport.addresses import INTERFACE_SETTING
from sparkdl_criteria.spark.transport.messages import Receiver, Sender
from sparkdl_criteria.training.group import ProcessGroup

# A wait polls for so long before it sleeps.
_SPIN_SECONDS = 0.002
# Heartbeats are looked at after so much silence. A worker that leaves may close their connection before its last
# message has arrived.
_SILENCE_MILLISECONDS = 1000
_OPEN_THE_NETWORK = (
    f"executors must accept each other's TCP connections, on the network that {INTERFACE_SETTING} chooses"
)


class Timeouts(NamedTuple):
    """How many seconds to wait for a worker's heartbeat, and for the next message of a worker that is alive."""

    heartbeat: float
    step: float


class Endpoints(NamedTuple):
    """Where a worker listens."""

    heartbeat_port: int
    port: int
    #: Of a Unix socket, for the workers on its host. It may be empty.
    path: str


class Stopped(Exception):
    """Another worker has failed, and reports the cause itself."""


class Peers(ProcessGroup):
    """One worker's connections. Create it, send `endpoints` to the other workers, call `join`, and finally `close`."""

    def __init__(
        self, context: zmq.Context, keys: sockets.Keys, hosts: list[str], rank: int, timeouts: Timeouts
    ) -> None:
        super().__init__(rank, len(hosts))
        self._context, self._keys, self._hosts, self._timeouts = context, keys, hosts, timeouts
        self.spans_hosts = len(set(hosts)) > 1
        #: By distance.
        self._senders: dict[int, Sender] = {}
        self._receivers: dict[int, Receiver] = {}
        #: By rank: a socket that gets a message when the heartbeats of that worker end.
        self._monitors: dict[int, zmq.Socket] = {}
        self._heartbeats = [context.socket(zmq.PUSH)]
        with _as_fault(f"{self._name(rank)} cannot listen at that address", f"choose another with {INTERFACE_SETTING}"):
            heartbeat_port = sockets.listen(self._heartbeats[0], keys, hosts[rank])
            self._listener = connections.Listener(keys, hosts[rank])
        self.endpoints = Endpoints(heartbeat_port, self._listener.port, self._listener.path)

    def join(self, endpoints: Sequence[Endpoints]) -> None:
        """Connect, given the `endpoints` of every worker, and wait for the others to do so."""
        distances, timeout = [distance for distance, _ in self._rounds], self._timeouts.heartbeat
        with contextlib.closing(self._listener), ThreadPoolExecutor(1) as pool:
            connecting = pool.submit(self._connect, endpoints, distances)
            accepted = self._listener.accept(len(distances), timeout, lambda: connecting.done() and connecting.result())
            self._senders = {distances[link]: Sender(connection) for link, connection in accepted.items()}
            connecting.result()
        for distance in set(distances) - self._senders.keys():
            raise Fault(
                f"{self._name(self.rank + distance)} did not reach port {self.endpoints.port} of "
                f"{self._name(self.rank)} in {timeout:g} seconds; {_OPEN_THE_NETWORK}"
            )
        for rank in {(self.rank + sign * distance) % self.size for distance in distances for sign in (1, -1)}:
            self._watch(rank, endpoints[rank].heartbeat_port)
        for rank, monitor in self._monitors.items():  # Every later event means that the worker has gone.
            event = recv_monitor_message(monitor)["event"] if monitor.poll(sockets.milliseconds(timeout)) else None
            if event == zmq.EVENT_DISCONNECTED:
                raise self._gone(rank)
            if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                raise Fault(f"{self._name(self.rank)} cannot connect to {self._name(rank)}; {_OPEN_THE_NETWORK}")
        self.all_gather({})  # Else a worker that fails and closes at once would seem never to have connected.

    def close(self) -> None:
        """Close all but the heartbeats' sockets, which close with their context."""
        self._listener.close()
        for sender in self._senders.values():
            sender.connection.close()
        for receiver in self._receivers.values():
            receiver.connection.close()

    def stop(self) -> None:
        """Make the others raise `Stopped`, each passing it on, so that none waits for this worker."""
        for distance in self._senders:
            with contextlib.suppress(Fault):
                self._send(distance, None)

    def leave(self) -> None:
        """Wait until the others have received all that they need, since closing a connection can cut it short."""
        with contextlib.suppress(Fault):
            self.all_gather({})

    def _connect(self, endpoints: Sequence[Endpoints], distances: list[int]) -> None:
        for link, distance in enumerate(distances):
            rank = (self.rank - distance) % self.size
            host, (_, port, path) = self._hosts[rank], endpoints[rank]
            path = path if host == self._hosts[self.rank] else ""
            with _as_fault(f"{self._name(self.rank)} cannot connect to {self._name(rank)}", _OPEN_THE_NETWORK):
                connection = connections.connect(self._keys, host, port, path, link, self._timeouts.heartbeat)
            self._receivers[distance] = Receiver(connection)

    def _watch(self, rank: int, port: int) -> None:
        """On a connection that this worker opens itself, so that no stranger at its port can pass for a loss."""
        self._heartbeats.append(watcher := self._context.socket(zmq.PULL))
        sockets.use_heartbeats(watcher, self._timeouts.heartbeat)
        watcher.handshake_ivl = watcher.connect_timeout = sockets.milliseconds(self._timeouts.heartbeat)
        watcher.reconnect_ivl = sockets.NEVER_MILLISECONDS
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._monitors[rank] = watcher.get_monitor_socket(events)
        self._monitors[rank].linger = 0
        with _as_fault(f"{self._name(self.rank)} cannot look up {self._name(rank)}", _OPEN_THE_NETWORK):
            sockets.connect(watcher, self._keys, self._hosts[rank], port)

    def _send(self, distance: int, message: Message | None) -> None:
        """If the receiver has gone, the workers that wait for it will report that."""
        (sender := self._senders[distance]).put(message)
        if not sender.flush():
            self._wait(sender.flush, (self.rank + distance) % self.size, sender)

    def _receive(self, distance: int) -> Message:
        receiver, rank = self._receivers[distance], (self.rank - distance) % self.size
        if not receiver.messages:
            receiver.read()
        if not receiver.messages:
            self._wait(lambda: bool(receiver.messages) or receiver.has_ended, rank)
        if not receiver.messages:
            raise self._gone(rank)
        if (message := receiver.messages.popleft()) is None:
            self.stop()
            raise Stopped
        return message

    def _wait(self, is_done: Callable[[], bool], rank: int, sender: Sender | None = None) -> None:
        """Wait for the worker of that rank. All links are read meanwhile, since all workers may be sending at once."""
        poller, started = select.poll(), time.monotonic()
        receivers = {r.connection.fileno(): r for r in self._receivers.values() if not r.has_ended}
        for descriptor in receivers:
            poller.register(descriptor, select.POLLIN)
        if sender:
            poller.register(sender.connection, select.POLLOUT)
        while not is_done():
            spin_until = started + _SPIN_SECONDS * (not self.is_computing)
            while not (events := poller.poll(0)) and time.monotonic() < spin_until:
                os.sched_yield()
            while not (events := events or poller.poll(_SILENCE_MILLISECONDS)):
                self._check_silence(rank, time.monotonic() - started)
            for receiver in (receivers[descriptor] for descriptor, _ in events if descriptor in receivers):
                receiver.read()
                if receiver.has_ended:
                    poller.unregister(receiver.connection)
            started = time.monotonic()

    def _check_silence(self, rank: int, seconds: float) -> None:
        if self._monitors[rank].poll(0):
            raise self._gone(rank)
        if seconds >= self._timeouts.step:
            raise Fault(f"{self._name(rank)} lives but sent nothing for {self._timeouts.step:g} seconds (step_timeout)")

    def _gone(self, rank: int) -> Fault:
        return Fault(f"{self._name(rank)} has gone, or had no heartbeat for {self._timeouts.heartbeat:g} seconds")

    def _name(self, rank: int) -> str:
        return f"worker {rank % self.size} on {self._hosts[rank % self.size]}"


@contextlib.contextmanager
def _as_fault(problem: str, remedy: str) -> Iterator[None]:
    """Turn a socket error into a `Fault`. The others are not connected yet, so only a failed task stops them."""
    try:
        yield
    except (OSError, zmq.ZMQError) as error:
        raise Fault(f"{problem} ({error}); {remedy}") from None
