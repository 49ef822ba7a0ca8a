"""A task's connection to a `Coordinator` or `KernelServer`. A message is a JSON list, then any frames of bytes."""

import json
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import zmq

from sparkdl_criteria.spark.cluster.tasks import Fault
from sparkdl_criteria.spark.transport import sockets
from sparkdl_criteria.spark.transport.addresses import Address

#: What the coordinator sends to a task to learn whether it is still connected.
PING = b""


class CoordinatorFault(Fault):
    """A task cannot reach the coordinator."""


class Reply(NamedTuple):
    """The answer to a request."""

    kind: str
    content: Any = None
    frames: Sequence[bytes] = ()


class Link:
    """It fails if the coordinator is silent for `timeout` seconds while a reply is due."""

    def __init__(self, context: zmq.Context, keys: sockets.Keys, address: Address, timeout: float) -> None:
        self._address, self.timeout = address, timeout
        self._socket = context.socket(zmq.DEALER)
        # The same name after a reconnection, which a driver that was suspended causes.
        self._socket.routing_id = uuid.uuid4().hex.encode()
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        try:
            sockets.connect(self._socket, keys, *address)
        except OSError:  # The name does not resolve here.
            self.close()
            raise self._fault() from None

    def request(self, kind: str, *arguments: object, frames: Sequence[bytes | memoryview] = ()) -> Reply:
        """Send a request, and wait for its reply."""
        self._socket.send_multipart([json.dumps([kind, *arguments]).encode(), *frames])
        while True:
            zmq.zmq_poll([(self._socket, zmq.POLLIN), (self._monitor, zmq.POLLIN)], sockets.milliseconds(self.timeout))
            try:
                head, *rest = self._socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                raise self._fault() from None
            if head != PING:
                kind, content = json.loads(head)
                return Reply(kind, content, rest)

    def close(self) -> None:
        """Every request has had its reply, so nothing is left to deliver."""
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close(linger=0)

    def _fault(self) -> CoordinatorFault:
        return CoordinatorFault(
            f"a worker cannot reach the coordinator at {self._address.host}, port {self._address.port}"
        )
