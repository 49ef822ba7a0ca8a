"""A `ProcessGroup` over ZeroMQ that notices a dead, frozen or unreachable worker.

A worker listens for those it sends to, and connects to those it receives from. So it waits only on connections of its
own making, whose fate no stranger can affect.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import safetensors.numpy
import zmq
from zmq.utils.monitor import recv_monitor_message

from sparkdl_criteria.spark.cluster.tasks import Fault
from sparkdl_criteria.spark.transport import sockets
from sparkdl_criteria.training.group import Message, ProcessGroup

# Shorter than any message.
_STOP = b"stop"
# A connection that broke may have lost a message, so it must stay broken. Turning reconnection off would also discard
# the messages that did arrive.
_NEVER_MILLISECONDS = 2**30


class Timeouts(NamedTuple):
    """The seconds after which a process without a heartbeat, or a living one that sends nothing, is given up."""

    heartbeat: float
    step: float


class Stopped(Exception):
    """Another worker has failed, and reports the cause itself."""


class _Source(NamedTuple):
    socket: zmq.Socket
    #: Gets a message when the connection ends.
    monitor: zmq.Socket
    both: zmq.Poller
    name: str


class Peers(ProcessGroup):
    """Make it, tell the others `ports`, then `join` them."""

    def __init__(
        self, context: zmq.Context, keys: sockets.Keys, hosts: list[str], rank: int, timeouts: Timeouts
    ) -> None:
        super().__init__(rank, len(hosts))
        self._context, self._keys, self._hosts, self._timeouts = context, keys, hosts, timeouts
        self._senders = {distance: context.socket(zmq.PUSH) for distance, _ in self._rounds}
        self._sources: dict[int, _Source] = {}
        with _as_fault(f"{self._name(rank)} cannot listen at that address, by which Spark knows its executor"):
            self.ports = [sockets.listen(sender, keys, hosts[rank]) for sender in self._senders.values()]

    def join(self, ports: list[list[int]]) -> None:
        """Connect, given the `ports` of every worker, and wait for the others to do so."""
        patience = _milliseconds(self._timeouts.heartbeat)
        for link, distance in enumerate(self._senders):
            rank, receiver, both = (self.rank - distance) % self.size, self._context.socket(zmq.PULL), zmq.Poller()
            # ZeroMQ's own thread answers heartbeats, however long a step takes.
            receiver.heartbeat_ivl, receiver.heartbeat_timeout = max(patience // 4, 1), patience
            receiver.handshake_ivl = receiver.connect_timeout = patience
            receiver.reconnect_ivl = _NEVER_MILLISECONDS
            monitor = receiver.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
            monitor.linger = 0
            with _as_fault(f"{self._name(self.rank)} cannot look up {self._name(rank)}"):
                sockets.connect(receiver, self._keys, self._hosts[rank], ports[rank][link])
            both.register(receiver, zmq.POLLIN)
            both.register(monitor, zmq.POLLIN)
            self._sources[distance] = _Source(receiver, monitor, both, self._name(rank))
        for (distance, sender), port in zip(self._senders.items(), self.ports, strict=True):
            if not sender.poll(patience, zmq.POLLOUT):
                raise Fault(
                    f"{self._name(self.rank + distance)} did not reach port {port} of {self._name(self.rank)} in "
                    f"{self._timeouts.heartbeat:g} seconds; executors must accept each other's TCP connections"
                )
        self.all_gather({})  # One that failed and closed before this would seem never to have come.

    def stop(self) -> None:
        """Make the others raise `Stopped`, each passing it on, so that none waits for this worker."""
        for sender in self._senders.values():
            _offer(sender, _STOP)

    def leave(self) -> None:
        """Wait until the others have received all that they need, since closing a connection can cut it short."""
        with contextlib.suppress(Fault):
            self.all_gather({})

    def _send(self, distance: int, message: Message) -> None:
        data = memoryview(safetensors.numpy.save(message))
        # The first piece that is not full ends a message.
        for start in range(0, len(data) + 1, sockets.PIECE):
            _offer(self._senders[distance], data[start : start + sockets.PIECE])

    def _receive(self, distance: int) -> Message:
        pieces: list[bytes] = []
        while not pieces or len(pieces[-1]) == sockets.PIECE:
            pieces.append(self._next_piece(self._sources[distance]))
        if pieces == [_STOP]:
            self.stop()
            raise Stopped
        return safetensors.numpy.load(b"".join(pieces))

    def _next_piece(self, source: _Source) -> bytes:
        if not source.both.poll(_milliseconds(self._timeouts.step)):
            raise Fault(f"{source.name} lives but sent nothing for {self._timeouts.step:g} seconds (step_timeout)")
        try:
            return source.socket.recv(zmq.NOBLOCK)
        except zmq.Again:
            if recv_monitor_message(source.monitor)["event"] == zmq.EVENT_CONNECT_RETRIED:
                raise Fault(f"{self._name(self.rank)} cannot connect to {source.name}") from None
            raise Fault(
                f"{source.name} has gone, or had no heartbeat for {self._timeouts.heartbeat:g} seconds"
            ) from None

    def _name(self, rank: int) -> str:
        return f"worker {rank % self.size} on {self._hosts[rank % self.size]}"


@contextlib.contextmanager
def _as_fault(problem: str) -> Iterator[None]:
    """The others cannot be told to stop yet, so only a failed task ends their waiting."""
    try:
        yield
    except (OSError, zmq.ZMQError) as error:
        raise Fault(f"{problem} ({error})") from None


def _offer(sender: zmq.Socket, data: bytes | memoryview) -> None:
    """If the receiver has gone, those who wait for it will say so."""
    with contextlib.suppress(zmq.Again):
        sender.send(data, zmq.NOBLOCK, copy=False)


def _milliseconds(seconds: float) -> int:
    return max(round(min(seconds * 1000, _NEVER_MILLISECONDS)), 1)
