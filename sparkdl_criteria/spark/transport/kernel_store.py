"""A server of compiled kernels, and the client through which a worker's kernel cache asks it.

The first worker that asks for a missing kernel is told to compile and upload it. The others ask again until it is
there, or until one of them takes over. The server only passes uploads on: it never runs them or writes them to disk.
"""

import contextlib
import functools
import json
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import zmq

from sparkdl_criteria.backend import cache
from sparkdl_criteria.spark.transport import sockets
from sparkdl_criteria.spark.transport.addresses import Address
from sparkdl_criteria.spark.transport.link import PING, CoordinatorFault, Link, Reply

#: The most bytes of one kernel, and of all uploads that a server keeps.
MAX_KERNEL_BYTES, MAX_STORED_BYTES = 1 << 24, 1 << 28
#: How long a worker waits for a reply. After one such wait its process does without that server.
REPLY_SECONDS = 5.0
_SECONDS_BETWEEN_REQUESTS, _HEARTBEAT_SECONDS, _SECONDS_TO_CLOSE = 0.1, 30.0, 1.0
_unreachable: set["KernelClient"] = set()


class _Claim(NamedTuple):
    worker: bytes
    expires: float


class KernelServer:
    """Serves this process's kernel cache and the workers' uploads, from a daemon thread, until `close`."""

    def __init__(self, keys: sockets.Keys, host: str) -> None:
        self._uploads: dict[str, bytes] = {}
        self._claims: dict[str, _Claim] = {}
        self._closed, self._context = threading.Event(), zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_mandatory = self._socket.router_handover = True
        sockets.use_heartbeats(self._socket, _HEARTBEAT_SECONDS)
        try:
            self.port = sockets.listen(self._socket, keys, host)
        except (OSError, zmq.ZMQError):
            self._context.destroy()
            raise
        threading.Thread(target=self._serve, name="sparkdl_criteria kernel server", daemon=True).start()

    def close(self) -> None:
        """Let the thread end. Any thread may call this."""
        self._closed.set()

    def _serve(self) -> None:
        try:
            while not self._closed.is_set():
                if self._socket.poll(sockets.milliseconds(_SECONDS_TO_CLOSE)):
                    worker, head, *frames = self._socket.recv_multipart()
                    reply = self._answer(worker, head, frames)
                    self._send(worker, json.dumps(reply[:2]).encode(), *reply.frames)
        finally:
            self._context.destroy(linger=0)

    def _answer(self, worker: bytes, head: bytes, frames: Sequence[bytes]) -> Reply:
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(head):
                case ["claim", str(name)] if cache.is_file_name(name):
                    return self._claim(worker, name)
                case ["upload", str(name)] if cache.is_file_name(name) and sum(map(len, frames)) <= MAX_KERNEL_BYTES:
                    return self._store(name, b"".join(frames))
        return Reply("refused")

    def _claim(self, worker: bytes, name: str) -> Reply:
        code = cache.read_file(name)
        if data := code.encode() if code else self._uploads.get(name):
            return Reply("code", frames=_frames(data))
        now = time.monotonic()
        self._claims = {other: claim for other, claim in self._claims.items() if claim.expires > now}
        # A worker that has died or given up is disconnected, so that nothing can be sent to it.
        if (claim := self._claims.get(name)) and self._send(claim.worker, PING):
            return Reply("wait")
        self._claims[name] = _Claim(worker, now + cache.WAIT_SECONDS)
        return Reply("compile")

    def _store(self, name: str, data: bytes) -> Reply:
        if cache.MachineCode.decode(data) is None:
            return Reply("refused")
        self._uploads.setdefault(name, data)
        self._claims.pop(name, None)
        while sum(map(len, self._uploads.values())) > MAX_STORED_BYTES:
            del self._uploads[next(iter(self._uploads))]
        return Reply("stored")

    def _send(self, worker: bytes, *frames: bytes) -> bool:
        try:
            self._socket.send_multipart([worker, *frames], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True


class KernelClient(NamedTuple):
    """A `cache.RemoteStore`. It is connected only during a claim, and no fault of the network leaves it."""

    keys: sockets.Keys
    address: Address

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[cache.MachineCode | cache.Upload | None]:
        """As `cache.RemoteStore.claim`."""
        with contextlib.ExitStack() as stack:
            answer = None
            if self not in _unreachable:
                with self._giving_up_on_a_fault():
                    stack.callback((context := zmq.Context()).destroy, linger=0)
                    stack.callback((link := Link(context, self.keys, self.address, REPLY_SECONDS)).close)
                    answer = self._ask(link, name)
            yield answer

    def _ask(self, link: Link, name: str) -> cache.MachineCode | cache.Upload | None:
        # Long enough for one claim to expire, and for the worker that takes over.
        deadline = time.monotonic() + 2 * cache.WAIT_SECONDS
        while (reply := link.request("claim", name)).kind == "wait" and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_REQUESTS)
        if reply.kind == "compile":
            return functools.partial(self._upload, link, name)
        return cache.MachineCode.decode(b"".join(reply.frames)) if reply.kind == "code" else None

    def _upload(self, link: Link, name: str, code: cache.MachineCode) -> None:
        if len(data := code.encode()) <= MAX_KERNEL_BYTES:
            with self._giving_up_on_a_fault():
                link.request("upload", name, frames=_frames(data))

    @contextlib.contextmanager
    def _giving_up_on_a_fault(self) -> Iterator[None]:
        try:
            yield
        except (CoordinatorFault, zmq.ZMQError):
            _unreachable.add(self)


def _frames(data: bytes) -> list[bytes]:
    return [data[start : start + sockets.CHUNK_BYTES] for start in range(0, len(data), sockets.CHUNK_BYTES)]
