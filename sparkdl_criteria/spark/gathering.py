"""The coordinator of one attempt, as the caller of `fit` sees it, and the small jobs that serve it."""

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
import zmq
from pyspark.sql import SparkSession

from sparkdl_criteria.spark.cluster import cancelling, tasks
from sparkdl_criteria.spark.membership import Contact
from sparkdl_criteria.spark.transport import coordinator
from sparkdl_criteria.spark.transport.addresses import Address, Hosts, Network
from sparkdl_criteria.spark.transport.files import Files
from sparkdl_criteria.spark.transport.link import CoordinatorFault
from sparkdl_criteria.spark.transport.peers import Timeouts
from sparkdl_criteria.spark.transport.rendezvous import Rendezvous, Wait
from sparkdl_criteria.spark.transport.sockets import Keys

_SECONDS_BETWEEN_OFFERS = 2.0


class Gathering(NamedTuple):
    """Where the tasks of an attempt meet."""

    contact: Contact
    #: None if the coordinator runs beside an executor.
    rendezvous: Rendezvous | None


class Setup(NamedTuple):
    """What it takes to start a coordinator."""

    keys: Keys
    terms: coordinator.Terms
    network: Network
    timeouts: Timeouts


@contextlib.contextmanager
def listening(
    setup: Setup, hosts: Hosts | None, files: Files, cancel: Callable[[], None]
) -> Iterator[Gathering | None]:
    """A coordinator in this process, if it can listen. It calls `cancel` when the attempt cannot succeed."""
    server = None
    with contextlib.suppress(OSError, zmq.ZMQError):
        server = hosts and coordinator.Coordinator(setup.keys, hosts.bound, setup.terms, files)
    if not (server and hosts):
        yield None
        return
    with server.in_thread(cancel):
        yield Gathering(Contact(setup.keys, Address(hosts.announced, server.port), setup.timeouts), server.rendezvous)


def reachable(spark: SparkSession, setup: Setup, local: Gathering | None) -> Gathering:
    """Run one task, which tries to reach the `local` coordinator, and else starts one beside its executor."""
    wait = setup.terms.wait
    plain = setup._replace(terms=setup.terms._replace(wait=Wait(wait.min_workers, wait.seconds_left, wait.patience)))
    task = functools.partial(_try_coordinator, plain, local and local.contact)
    if not (answer := _run_tasks(spark, 1, task)) and local:
        return local
    return Gathering(Contact(setup.keys, Address(*json.loads(answer[0])), setup.timeouts), None)


def _try_coordinator(setup: Setup, contact: Contact | None) -> Iterator[bytes]:
    host = setup.network.own_address()
    with zmq.Context() as context:
        if not (contact and contact.ask(context, "hello")):
            yield json.dumps(coordinator.start_process(setup.keys, host, setup.terms)).encode()


def dismiss(spark: SparkSession, contact: Contact) -> None:
    """End a coordinator that runs beside an executor. If no slot is free for that at once, it ends later."""

    def run() -> None:
        with contextlib.suppress(Exception):
            _run_tasks(spark, 1, functools.partial(_quit, contact))

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(5)


def _quit(contact: Contact) -> list[bytes]:
    with zmq.Context() as context:
        contact.ask(context, "quit")
    return []


@contextlib.contextmanager
def asking_for_slots(spark: SparkSession, gathering: Gathering, count: int) -> Iterator[None]:
    """During the block, keep so many more tasks waiting. Dynamic allocation adds executors for them.

    One that gets a slot while the workers train holds it as a spare. Earlier it ends at once, and is offered again.
    """
    if not count:
        yield
        return
    done, cancels = threading.Event(), list[Callable[[], None]]()

    def offer() -> None:
        # A run that gets no more workers is still right, and its own job reports whatever is wrong with the session.
        with contextlib.suppress(Exception), cancelling.cancellable(spark) as cancel:
            cancels.append(cancel)
            pause, task = 0.1, functools.partial(_hold_slot, gathering.contact)
            while not done.wait(pause):
                if gathering.rendezvous is None or gathering.rendezvous.has_tasks:
                    if set(_run_tasks(spark, count, task)) == {b"enough"}:
                        return
                    pause = _SECONDS_BETWEEN_OFFERS

    (thread := threading.Thread(target=offer, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join(1)  # Tasks that end by themselves leave no warning in Spark's log.
        for cancel in cancels:
            cancel()
        thread.join(10)


def _hold_slot(contact: Contact) -> Iterator[bytes]:
    with zmq.Context() as context, contextlib.suppress(CoordinatorFault), contact.link(context) as link:
        yield link.request("offer").kind.encode()


def _run_tasks(spark: SparkSession, count: int, function: Callable[[], Iterable[bytes]]) -> list[bytes]:
    def task(batches: Iterator[pa.RecordBatch]) -> Iterable[bytes]:
        list(batches)  # Spark replaces a Python worker that leaves input unread, which takes seconds.
        return function()

    return tasks.collect("fit", spark.range(0, count, 1, count), task)
