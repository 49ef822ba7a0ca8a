"""On the driver: a `KernelServer` for each Spark application, so that its executors compile each kernel once.

A server lasts as long as its application's session, since a lazy DataFrame may run at any time. Each has keys and
uploads of its own, so no code passes from one cluster to another.
"""

import contextlib
import functools
import os
import threading
import weakref

import zmq
from pyspark.sql import SparkSession

from sparkdl_criteria.backend import cache
from sparkdl_criteria.spark.cluster import sessions, tasks
from sparkdl_criteria.spark.cluster.settings import setting
from sparkdl_criteria.spark.transport import addresses, sockets
from sparkdl_criteria.spark.transport.kernel_store import KernelClient, KernelServer

SHARING_SETTING = "spark.sparkdl_criteria.shareKernels"

_lock = threading.Lock()
#: For each application, how to reach its server, or None if it has none.
_clients: "weakref.WeakKeyDictionary[object, KernelClient | None]" = weakref.WeakKeyDictionary()


def setup_for(spark: SparkSession) -> tasks.Setup:
    """The function with which a task points its kernel cache at this session's server, or at none."""
    return functools.partial(cache.set_remote, _client(spark) if _is_wanted(spark) else None)


def _is_wanted(spark: SparkSession) -> bool:
    value = setting(spark, SHARING_SETTING) or "true"
    if (word := value.strip().lower()) not in ("true", "false"):
        raise ValueError(f"sparkdl_criteria: the setting {SHARING_SETTING} is {value!r:.60}, expected true or false")
    return word == "true"


def _client(spark: SparkSession) -> KernelClient | None:
    application: object = spark
    with contextlib.suppress(Exception):  # Spark Connect has no context, and a managed runtime may hide it.
        application = spark.sparkContext
    with _lock:
        if application not in _clients:
            _clients[application] = _start_server(spark, application)
        return _clients[application]


def _start_server(spark: SparkSession, application: object) -> KernelClient | None:
    # Local workers share a folder. Where a runtime hides its settings, the user could not turn the server off.
    if sessions.is_local(spark) or not sessions.master_url(spark):
        return None
    keys, hosts = sockets.Keys.new(), addresses.of_caller(spark)
    try:
        server = KernelServer(keys, hosts.bound)
    except (OSError, zmq.ZMQError):
        return None
    weakref.finalize(application, server.close)
    return KernelClient(keys, addresses.Address(hosts.announced, server.port))


def _forget_servers() -> None:
    """A forked child has none of its parent's threads, one of which may have held the lock."""
    global _lock
    _lock = threading.Lock()
    _clients.clear()


os.register_at_fork(after_in_child=_forget_servers)
