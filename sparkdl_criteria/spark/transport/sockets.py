"""ZeroMQ sockets that only the members of one run can use."""

import socket
from typing import NamedTuple

import zmq

#: The most bytes to send at once. Heartbeats pass between chunks. A peer that announces much more is disconnected.
CHUNK_BYTES = 1 << 18
# How long a closing socket may take to deliver its last messages.
_LINGER_MILLISECONDS = 2000
#: The longest time that ZeroMQ is given.
NEVER_MILLISECONDS = 2**30


class Keys(NamedTuple):
    """One CURVE key pair for all sockets of a run. A handshake needs the public half, so that is kept secret too."""

    public: bytes
    secret: bytes

    @classmethod
    def new(cls) -> "Keys":
        """A pair for one run."""
        return cls(*zmq.curve_keypair())

    def __repr__(self) -> str:
        return "Keys(hidden)"


def listen(sock: zmq.Socket, keys: Keys, host: str) -> int:
    """Bind to a free port of `host` alone, and return that port."""
    endpoint = _prepare(sock, host)
    sock.curve_server, sock.curve_secretkey = True, keys.secret
    return sock.bind_to_random_port(endpoint)


def connect(sock: zmq.Socket, keys: Keys, host: str, port: int, queue: int = 0) -> None:
    """Connect to a listening socket. Unless it is 0, `queue` limits the messages that may wait to be sent."""
    endpoint, sock.sndhwm = _prepare(sock, host), queue
    sock.curve_serverkey, sock.curve_publickey, sock.curve_secretkey = keys.public, keys.public, keys.secret
    sock.connect(f"{endpoint}:{port}")


def use_heartbeats(sock: zmq.Socket, seconds: float) -> None:
    """Drop a connection that is silent for so long. ZeroMQ's I/O thread answers heartbeats, however busy Python is."""
    sock.heartbeat_ivl, sock.heartbeat_timeout = milliseconds(seconds / 4), milliseconds(seconds)


def milliseconds(seconds: float) -> int:
    """A time as ZeroMQ takes it. It is never 0, which would turn an option off."""
    return max(round(min(seconds * 1000, NEVER_MILLISECONDS)), 1)


def resolved(host: str) -> tuple[socket.AddressFamily, str]:
    """The address of a name, in IPv4 if it has one."""
    family, _, _, _, address = min(socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM))
    return family, str(address[0])


def _prepare(sock: zmq.Socket, host: str) -> str:
    """Set the options that all sockets share, and return the address of `host`, since ZeroMQ does not bind to names."""
    family, address = resolved(host)
    sock.ipv6, sock.linger, sock.maxmsgsize = family == socket.AF_INET6, _LINGER_MILLISECONDS, 2 * CHUNK_BYTES
    # Requests wait for their replies, which bounds the queues. A full one would block heartbeats, and crash libzmq 4.3.
    sock.hwm = 0
    return f"tcp://[{address}]" if family == socket.AF_INET6 else f"tcp://{address}"
