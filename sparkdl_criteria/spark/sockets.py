"""ZeroMQ sockets that only the members of one run can use."""

import socket
from typing import NamedTuple

import zmq

# How long a closing socket may take to deliver its last messages.
_LINGER_MILLISECONDS = 5000


class Keys(NamedTuple):
    """One CURVE key pair for all ends of a run. A handshake needs the public half, so that is kept secret too."""

    public: bytes
    secret: bytes

    @classmethod
    def new(cls) -> "Keys":
        """A pair for one run."""
        return cls(*zmq.curve_keypair())

    def __repr__(self) -> str:
        return "Keys(hidden)"


def listen(context: zmq.Context, keys: Keys, host: str) -> tuple[zmq.Socket, int]:
    """A receiving socket on a free port of `host` alone, and that port."""
    endpoint = _endpoint(host)
    receiver = context.socket(zmq.PULL)
    receiver.ipv6, receiver.linger = "[" in endpoint, 0
    receiver.curve_server, receiver.curve_secretkey = True, keys.secret
    return receiver, receiver.bind_to_random_port(endpoint)


def connect(context: zmq.Context, keys: Keys, host: str, port: int, linger: int = _LINGER_MILLISECONDS) -> zmq.Socket:
    """A socket that sends to a listening one."""
    endpoint = _endpoint(host)
    sender = context.socket(zmq.PUSH)
    sender.ipv6, sender.linger = "[" in endpoint, linger
    sender.curve_serverkey, sender.curve_publickey, sender.curve_secretkey = keys.public, keys.public, keys.secret
    sender.connect(f"{endpoint}:{port}")
    return sender


def _endpoint(host: str) -> str:
    """ZeroMQ binds to addresses and not to names."""
    family, _, _, _, address = min(socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM))
    return f"tcp://[{address[0]}]" if family == socket.AF_INET6 else f"tcp://{address[0]}"
