"""A `ProcessGroup` over ZeroMQ that notices a dead, frozen or unreachable worker.

A worker listens for those it sends to, and connects to those it receives from. So it waits only on connections that
it opened itself, which no other process can disturb by connecting to its ports.

Workers in one executor use a Unix socket in a private folder instead, without encryption. Encryption and TCP are two
thirds of the time of exchanging a large gradient.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import zmq
from zmq.utils.monitor import recv_monitor_message

from sparkdl_criteria.spark.cluster.tasks import Fault
from sparkdl_criteria.spark.transport import sockets
from sparkdl_criteria.spark.transport.addresses import INTERFACE_SETTING
from sparkdl_criteria.training.group import Message, ProcessGroup

# Shorter than any real message, so it cannot be mistaken for one.
_STOP = b"stop"


class Timeouts(NamedTuple):
    """How many seconds to wait for a worker's heartbeat, and for the next message of a worker that is alive."""

    heartbeat: float
    step: float


class Stopped(Exception):
    """Another worker has failed, and reports the cause itself."""


class _Source(NamedTuple):
    socket: zmq.Socket
    #: Gets a message when the connection ends.
    monitor: zmq.Socket
    #: Waits for the socket and the monitor together.
    poller: zmq.Poller
    name: str


class Peers(ProcessGroup):
    """One worker's connections. Create it, send `ports` and `paths` to the other workers, then call `join`."""

    def __init__(
        self,
        context: zmq.Context,
        keys: sockets.Keys,
        hosts: list[str],
        rank: int,
        timeouts: Timeouts,
        in_executor: Collection[int] = (),
    ) -> None:
        """`in_executor` has the ranks of the workers in this one's executor."""
        super().__init__(rank, len(hosts))
        self._context, self._keys, self._hosts, self._timeouts = context, keys, hosts, timeouts
        self._senders = {distance: context.socket(zmq.PUSH) for distance, _ in self._rounds}
        self._sources: dict[int, _Source] = {}
        #: Also the senders that no receiver chose, which close with the context.
        self._offered: list[zmq.Socket] = []
        with _as_fault(f"{self._name(rank)} cannot listen at that address; choose another with {INTERFACE_SETTING}"):
            self.ports = [sockets.listen(sender, keys, hosts[rank]) for sender in self._senders.values()]
        self._in_executor, self._while_joining = in_executor, contextlib.ExitStack()
        #: For each link whose receiver is in this executor, a second sender. The receiver chooses between the two.
        self._local_senders = {
            distance: context.socket(zmq.PUSH)
            for distance in self._senders
            if (rank + distance) % self.size in in_executor
        }
        self.paths = [
            self._while_joining.enter_context(sockets.listening_locally(self._local_senders[distance]))
            if distance in self._local_senders
            else ""
            for distance in self._senders
        ]

    def join(self, ports: Sequence[list[int]], paths: Sequence[list[str]] = ()) -> None:
        """Connect, given the `ports` and `paths` of every worker, and wait for the others to do so."""
        with self._while_joining:
            self._connect(ports, paths)
            self._await_receivers()
        self.all_gather({})  # Else a worker that fails and closes at once would seem never to have connected.

    def _connect(self, ports: Sequence[list[int]], paths: Sequence[list[str]]) -> None:
        timeout = sockets.milliseconds(self._timeouts.heartbeat)
        for link, distance in enumerate(self._senders):
            rank, receiver, poller = (self.rank - distance) % self.size, self._context.socket(zmq.PULL), zmq.Poller()
            sockets.use_heartbeats(receiver, self._timeouts.heartbeat)
            receiver.handshake_ivl = receiver.connect_timeout = timeout
            # A connection that broke may have lost a message, so it must stay broken. Turning reconnection off would
            # also discard the messages that did arrive.
            receiver.reconnect_ivl = sockets.NEVER_MILLISECONDS
            monitor = receiver.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
            monitor.linger = 0
            with _as_fault(f"{self._name(self.rank)} cannot look up {self._name(rank)}"):
                if not (rank in self._in_executor and sockets.connect_locally(receiver, paths[rank][link])):
                    sockets.connect(receiver, self._keys, self._hosts[rank], ports[rank][link])
            poller.register(receiver, zmq.POLLIN)
            poller.register(monitor, zmq.POLLIN)
            self._sources[distance] = _Source(receiver, monitor, poller, self._name(rank))

    def _await_receivers(self) -> None:
        for distance, port in zip(self._senders, self.ports, strict=True):
            offered = [senders[distance] for senders in (self._senders, self._local_senders) if distance in senders]
            if not (
                ready := zmq.zmq_poll(
                    [(sender, zmq.POLLOUT) for sender in offered], sockets.milliseconds(self._timeouts.heartbeat)
                )
            ):
                raise Fault(
                    f"{self._name(self.rank + distance)} did not reach port {port} of {self._name(self.rank)} in "
                    f"{self._timeouts.heartbeat:g} seconds; executors must accept each other's TCP connections, on "
                    f"the network that {INTERFACE_SETTING} chooses"
                )
            self._senders[distance] = ready[0][0]
            self._offered += offered

    def close(self) -> None:
        """Remove the folders of the Unix sockets, as `join` does."""
        self._while_joining.close()

    def stop(self) -> None:
        """Make the others raise `Stopped`, each passing it on, so that none waits for this worker."""
        for sender in self._senders.values():
            _try_send(sender, _STOP)

    def leave(self) -> None:
        """Wait until the others have received all that they need, since closing a connection can cut it short."""
        with contextlib.suppress(Fault):
            self.all_gather({})

    def _send(self, distance: int, message: Message) -> None:
        # safetensors would read a strided array, such as a user's layer may send, as if it were contiguous.
        data = memoryview(
            safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in message.items()})
        )
        # The first chunk that is not full ends a message.
        for start in range(0, len(data) + 1, sockets.CHUNK_BYTES):
            _try_send(self._senders[distance], data[start : start + sockets.CHUNK_BYTES])

    def _receive(self, distance: int) -> Message:
        chunks: list[bytes] = []
        while not chunks or len(chunks[-1]) == sockets.CHUNK_BYTES:
            chunks.append(self._next_chunk(self._sources[distance]))
        if chunks == [_STOP]:
            self.stop()
            raise Stopped
        return safetensors.numpy.load(b"".join(chunks))

    def _next_chunk(self, source: _Source) -> bytes:
        if not source.poller.poll(sockets.milliseconds(self._timeouts.step)):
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
    """Turn a socket error into a `Fault`. The others are not connected yet, so only a failed task stops them."""
    try:
        yield
    except (OSError, zmq.ZMQError) as error:
        raise Fault(f"{problem} ({error})") from None


def _try_send(sender: zmq.Socket, data: bytes | memoryview) -> None:
    """Send without blocking. If the receiver has gone, the workers that wait for it will report that."""
    with contextlib.suppress(zmq.Again):
        sender.send(data, zmq.NOBLOCK, copy=False)
