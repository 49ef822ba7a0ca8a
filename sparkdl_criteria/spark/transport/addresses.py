"""The addresses at which the workers and the caller of `fit` listen. Each process finds its own.

The address that Spark's driver has for an executor is the one that it sees, which behind NAT or a proxy is not the
executor's.
"""

import contextlib
import ipaddress
import os
import socket
from typing import NamedTuple

from pyspark.sql import SparkSession

from sparkdl_criteria.spark.cluster.sessions import is_connect
from sparkdl_criteria.spark.cluster.settings import setting

INTERFACE_SETTING = "spark.sparkdl_criteria.interface"


class Address(NamedTuple):
    """Where a socket listens."""

    host: str
    port: int


class Hosts(NamedTuple):
    """The address that a process binds, and the one that it tells others to dial."""

    bound: str
    announced: str


class Network(NamedTuple):
    """What the settings say about the network of the executors."""

    #: The name of an interface, or a network such as 10.0.0.0/8.
    interface: str | None
    driver_host: str | None

    @classmethod
    def of(cls, spark: SparkSession) -> "Network":
        """On the driver: read the settings."""
        return cls(setting(spark, INTERFACE_SETTING), setting(spark, "spark.driver.host"))

    def own_address(self) -> str:
        """On an executor: the address for the other workers to dial."""
        if self.interface:
            return _of_interface(self.interface.strip())
        # Spark binds SPARK_LOCAL_IP too. In containers it is often 0.0.0.0, which nobody can dial.
        if (chosen := os.environ.get("SPARK_LOCAL_IP", "").strip("[]")) not in ("", "0.0.0.0", "::"):
            with contextlib.suppress(OSError):
                return _resolved(chosen)[-1][0]
        return _toward(self.driver_host)


def of_caller(spark: SparkSession) -> Hosts:
    """Where the process that calls `fit` listens. Executors may be unable to reach it there."""
    host = setting(spark, "spark.driver.host")
    if not is_connect(spark):
        host = host or _toward(None)
        return Hosts(setting(spark, "spark.driver.bindAddress") or host, host)
    # The settings are the server's, and hold for a client only if it runs on the same machine.
    if not (host and _can_bind(host)):
        host = _toward(spark.client.host)
    return Hosts(host, host)


def _toward(host: str | None) -> str:
    """This machine's address on the route to `host`, or if there is none, its name."""
    with contextlib.suppress(OSError):
        family, kind, _, _, address = _resolved(host or "")
        with socket.socket(family, kind) as route:
            route.connect(address)  # With UDP this only looks the route up, and sends nothing.
            return route.getsockname()[0]
    return socket.gethostname()


def _can_bind(host: str) -> bool:
    with contextlib.suppress(OSError):
        family, kind, _, _, address = _resolved(host)
        with socket.socket(family, kind) as trial:
            trial.bind((address[0], 0))
            return True
    return False


def _resolved(host: str) -> tuple[socket.AddressFamily, socket.SocketKind, int, str, tuple]:
    return min(socket.getaddrinfo(host.strip("[]"), 9, type=socket.SOCK_DGRAM))


def _of_interface(wanted: str) -> str:
    import psutil

    # IPv4 comes first. A link-local IPv6 address ends with % and its interface, and means nothing on another machine.
    found = sorted(
        (entry.family, name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    )
    try:
        network = ipaddress.ip_network(wanted, strict=False)
    except ValueError:
        network = None
    for _, name, address in found:
        if name == wanted or (network and ipaddress.ip_address(address) in network):
            return address
    raise ValueError(
        f"fit: {INTERFACE_SETTING} is {wanted!r:.60}, but {socket.gethostname()} has only "
        f"{', '.join(f'{name} ({address})' for _, name, address in found)}; name an interface that all executors have, "
        "or their network as in 10.0.0.0/8"
    )
