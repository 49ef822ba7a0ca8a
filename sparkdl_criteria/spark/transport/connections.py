"""Opening the connections that carry gradients: TLS between hosts, and a private Unix socket within one."""

import contextlib
import functools
import math
import os
import selectors
import socket
import ssl
import sys
import tempfile
import time
from collections.abc import Callable

from sparkdl_criteria.spark.transport import sockets, tls

#: What a socket raises instead of waiting.
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
# The system lowers this to its limit. Unlike TCP's buffers, that of a Unix socket does not grow by itself.
_UNIX_BUFFER_BYTES = 1 << 22
_MAX_KEEPALIVE_SECONDS = 32767  # Linux refuses more.


class Listener:
    """Listens on a free port of `host`, and at a path that only this user can open, which is "" if none can be had."""

    def __init__(self, keys: sockets.Keys, host: str) -> None:
        self._tls = functools.cache(lambda: tls.context(keys, server=True))
        self._cleanup, (family, address) = contextlib.ExitStack(), sockets.resolved(host)
        self._servers = [self._cleanup.enter_context(socket.create_server((address, 0), family=family))]
        self.port, self.path = self._servers[0].getsockname()[1], ""
        #: The connections that have yet to prove that they are a worker's.
        self._unknown: set[socket.socket] = set()
        with contextlib.suppress(OSError):  # Such a path has at most 107 bytes, which YARN's folders can exceed.
            path = os.path.join(self._cleanup.enter_context(tempfile.TemporaryDirectory()), "s")
            self._servers.append(self._cleanup.enter_context(socket.create_server(path, family=socket.AF_UNIX)))
            self.path = path

    def accept(self, count: int, timeout: float, check: Callable[[], object]) -> dict[int, socket.socket]:
        """The connections of `count` workers by the numbers that they gave to `connect`, or fewer if time runs out.

        No step waits, so a stranger who says nothing delays nobody. `check` is called often, and may raise.
        """
        accepted: dict[int, socket.socket] = {}
        deadline = time.monotonic() + timeout
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as on_error:
            for server in self._servers:
                server.setblocking(False)
                selector.register(server, selectors.EVENT_READ, server)
            while len(accepted) < count and time.monotonic() < deadline:
                check()
                for ready in (key.data for key, _ in selector.select(0.1)):
                    if ready in self._servers:
                        with contextlib.suppress(OSError):
                            self._unknown.add(connection := self._next_connection(ready))
                            selector.register(connection, selectors.EVENT_READ, connection)
                    elif (greeting := _greeting(ready)) is not None:
                        selector.unregister(ready)
                        self._unknown.remove(ready)
                        if greeting:
                            accepted[greeting[0]] = on_error.enter_context(ready)
                        else:
                            ready.close()
            on_error.pop_all()
        return accepted

    def close(self) -> None:
        """Stop listening, and remove the path. Accepted connections stay open."""
        self._cleanup.close()
        while self._unknown:
            self._unknown.pop().close()

    def _next_connection(self, server: socket.socket) -> socket.socket:
        connection, _ = server.accept()
        connection.setblocking(False)
        if connection.family == socket.AF_UNIX:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER_BYTES)
            return connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._tls().wrap_socket(connection, server_side=True, do_handshake_on_connect=False)


def _greeting(connection: socket.socket) -> bytes | None:
    """The first byte, which also drives the TLS handshake. It is None if still to come, and empty if it never will."""
    try:
        return connection.recv(1)
    except WOULD_BLOCK:
        return None
    except OSError:
        return b""


def connect(keys: sockets.Keys, host: str, port: int, path: str, number: int, timeout: float) -> socket.socket:
    """Connect to a `Listener`: at its `path` if that is given and no sandbox hides it, and otherwise with TLS."""
    with contextlib.ExitStack() as on_error:
        timeout = sockets.milliseconds(timeout) / 1000
        if os.access(path, os.W_OK):
            connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(path)
        else:
            connection = on_error.enter_context(socket.create_connection((sockets.resolved(host)[1], port), timeout))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _keep_alive(connection, timeout / 4)
            connection = on_error.enter_context(tls.context(keys, server=False).wrap_socket(connection))
        connection.sendall(bytes([number]))
        connection.setblocking(False)
        on_error.pop_all()
        return connection


def _keep_alive(connection: socket.socket, seconds: float) -> None:
    """Probe an idle connection so often. Firewalls forget idle connections, which the heartbeats would not notice."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, min(math.ceil(seconds), _MAX_KEEPALIVE_SECONDS))
