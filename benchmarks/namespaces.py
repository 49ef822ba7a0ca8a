"""Hosts in network namespaces, joined by links with a delay and a limited rate. It needs Linux, root and `ip`.

Each host has a TUN device, and one process carries the packets between them. That works on kernels without netem.
"""

import contextlib
import ctypes
import fcntl
import heapq
import itertools
import multiprocessing
import os
import select
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Iterator

_TUNSETIFF, _TUN_WITHOUT_HEADER, _CLONE_NEWNET = 0x400454CA, 0x1001, 0x40000000
# Large packets keep the carrying process's share of the cores small.
_MTU = 65_000
_DESTINATION = slice(16, 20)


@contextlib.contextmanager
def hosts(count: int, delay: float, bytes_per_second: float) -> Iterator[tuple[list[str], Callable[[int], None]]]:
    """Their addresses, and the function that moves the calling process to a host. `delay` is one way, in seconds."""
    names, addresses = [f"sdc{os.getpid()}x{k}" for k in range(count)], [f"10.0.0.{k + 1}" for k in range(count)]
    with contextlib.ExitStack() as stack:
        devices = []
        for name, address in zip(names, addresses, strict=True):
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
            devices.append(os.open("/dev/net/tun", os.O_RDWR))
            stack.callback(os.close, devices[-1])
            fcntl.ioctl(devices[-1], _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
            _ip(f"link set {name} netns {name}")
            _ip(f"-n {name} address add {address}/24 dev {name}")
            _ip(f"-n {name} link set {name} mtu {_MTU} up")
        arguments = dict(zip(map(socket.inet_aton, addresses), devices, strict=True)), delay, bytes_per_second
        (carrier := multiprocessing.get_context("fork").Process(target=_carry, args=arguments, daemon=True)).start()
        stack.callback(carrier.join)
        stack.callback(carrier.kill)
        yield addresses, lambda k: _enter(names[k])


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def _enter(name: str) -> None:
    with open(f"/run/netns/{name}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter the namespace {name}")


def _carry(devices: dict[bytes, int], delay: float, bytes_per_second: float) -> None:
    os.nice(-20)  # Or it would wait for a core that a worker has.
    on_the_way: list[tuple[float, int, bytes]] = []
    free_at, numbers = dict.fromkeys(devices.values(), 0.0), itertools.count()
    while True:
        timeout = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else None
        for device in select.select(list(free_at), [], [], timeout)[0]:
            if (packet := os.read(device, _MTU))[0] >> 4 == 4 and packet[_DESTINATION] in devices:  # IPv4
                free_at[device] = max(free_at[device], time.monotonic()) + len(packet) / bytes_per_second
                heapq.heappush(on_the_way, (free_at[device] + delay, next(numbers), packet))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            packet = heapq.heappop(on_the_way)[2]
            os.write(devices[packet[_DESTINATION]], packet)
