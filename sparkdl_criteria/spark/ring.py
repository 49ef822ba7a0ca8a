"""The workers of a run as a ring: each sends to the next and listens to the one before."""

import numpy as np
import safetensors.numpy
import zmq

from sparkdl_criteria.spark import sockets
from sparkdl_criteria.spark.tasks import Retry
from sparkdl_criteria.training.replicas import Message

# Spark stops a stage when one of its workers dies, so this is only for one that lives and is silent. It must outlast
# the slowest worker's reading of its shard.
_PATIENCE_SECONDS = 1800
_DATA, _STOP = b"data", b"stop"


class Stopped(Exception):
    """Another worker has failed, and reports the cause itself."""


class Ring:
    """A `Group` over ZeroMQ. Make it, tell the others `port`, then `join` the next worker."""

    def __init__(self, context: zmq.Context, keys: sockets.Keys, host: str, rank: int, size: int) -> None:
        self._context, self._keys, self._rank, self.size = context, keys, rank, size
        self._receiver, self.port = sockets.listen(context, keys, host)
        self._receiver.rcvtimeo = _PATIENCE_SECONDS * 1000

    def join(self, host: str, port: int) -> None:
        """Connect to the worker of the next rank."""
        self._sender = sockets.connect(self._context, self._keys, host, port)

    def all_gather(self, message: Message) -> list[Message]:
        """Every worker's message, by rank."""
        messages, data = [message] * self.size, safetensors.numpy.save(message)
        for hop in range(1, self.size):
            data = self._pass_on(data)
            messages[self._rank - hop] = safetensors.numpy.load(data)
        return messages

    def all_reduce(self, vector: np.ndarray) -> None:
        """Replace a vector by its sum. Each part is summed once and then copied, so all workers get the same bits."""
        parts = np.array_split(vector, self.size)
        for hop in range(2 * (self.size - 1)):
            sent, due = (parts[(self._rank - hop - k) % self.size] for k in (0, 1))
            received = np.frombuffer(self._pass_on(sent.tobytes()), vector.dtype)
            with np.errstate(over="ignore", invalid="ignore"):
                due[:] = due + received if hop < self.size - 1 else received

    def stop(self) -> None:
        """Make the others raise `Stopped`, each passing it on, so that none waits for this worker."""
        self._sender.send_multipart([_STOP, self._rank.to_bytes(4, "little")])

    def _pass_on(self, data: bytes) -> bytes:
        self._sender.send_multipart([_DATA, data], copy=False)
        try:
            kind, received = self._receiver.recv_multipart()
        except zmq.Again:
            silent = (self._rank - 1) % self.size
            raise Retry(f"fit: worker {silent} sent nothing for {_PATIENCE_SECONDS} seconds") from None
        if kind == _STOP:
            if int.from_bytes(received, "little") != (self._rank + 1) % self.size:
                self._sender.send_multipart([_STOP, received])
            raise Stopped
        return received
