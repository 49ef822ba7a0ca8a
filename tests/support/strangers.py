"""What might connect to a run's ports on loopback: other programs, and workers of another run."""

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
            for socket_type in (zmq.PULL, zmq.PUSH):
                queues += [context.socket(socket_type), context.socket(socket_type)]
                queues[-2].connect(f"tcp://127.0.0.1:{port}")
                sockets.connect(queues[-1], sockets.Keys.new(), "127.0.0.1", port)
        for sender in (queue for queue in queues if queue.type == zmq.PUSH):
            with contextlib.suppress(zmq.Again):
                sender.send(_REPORT, zmq.NOBLOCK)

        def heard():
            assert not any(queue.poll(0) for queue in queues if queue.type == zmq.PULL)
            data = []
            for connection in plain:
                with contextlib.suppress(OSError):
                    data.append(connection.recv(1 << 16))
            return data

        yield heard
