"""What might knock at a run's ports on loopback: other programs, and workers of another run."""

import contextlib
import socket

import numpy as np
import zmq

from sparkdl_criteria.spark.transport import sockets

_REPORT = b'["resumed", 424242]'
_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
#: All that ZeroMQ says before a handshake.
GREETING_BYTES = len(_GREETING)
_OPENINGS = [
    b"",
    b"GET / HTTP/1.1\r\n\r\n",
    np.random.default_rng(0).bytes(5000),
    # The two protocols before encryption, each with a message.
    b"\x01\x00" + bytes([len(_REPORT) + 1, 0]) + _REPORT,
    b"\xff" + bytes(7) + b"\x01\x7f\x01\x07\x00\x00" + bytes([0, len(_REPORT)]) + _REPORT,
    _GREETING + b"\x04\x05HELLO",
    _GREETING + b"\x06" + (1 << 40).to_bytes(8, "big"),
]


@contextlib.contextmanager
def visiting(ports):
    """Stay connected in every way. Gives a function that returns all that the strangers have been sent."""
    context, plain, queues = zmq.Context(), [], []
    with contextlib.ExitStack() as stack:
        stack.callback(context.destroy, 0)
        for port in ports:
            for opening in _OPENINGS:
                plain.append(stack.enter_context(socket.create_connection(("127.0.0.1", port))))
                plain[-1].sendall(opening)
                plain[-1].setblocking(False)
            for kind in (zmq.PULL, zmq.PUSH):
                queues += [context.socket(kind), context.socket(kind)]
                queues[-2].connect(f"tcp://127.0.0.1:{port}")
                sockets.connect(queues[-1], sockets.Keys.new(), "127.0.0.1", port)
        for sender in (own for own in queues if own.type == zmq.PUSH):
            with contextlib.suppress(zmq.Again):
                sender.send(_REPORT, zmq.NOBLOCK)

        def heard():
            assert not any(own.poll(0) for own in queues if own.type == zmq.PULL)
            data = []
            for own in plain:
                with contextlib.suppress(OSError):
                    data.append(own.recv(1 << 16))
            return data

        yield heard
