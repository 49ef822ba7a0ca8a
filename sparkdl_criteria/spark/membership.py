"""A task's part in the group of workers: being let in, connecting to the others, and leaving."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import zmq

from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.cluster.tasks import Fault
from sparkdl_criteria.spark.transport.addresses import Address, Network
from sparkdl_criteria.spark.transport.link import CoordinatorFault, Link, Reply
from sparkdl_criteria.spark.transport.peers import Endpoints, Peers, Stopped, Timeouts
from sparkdl_criteria.spark.transport.sockets import Keys
from sparkdl_criteria.training.group import ProcessGroup

#: The wait for a reply that the run can do without.
_BRIEF_SECONDS = 5.0
# Enough for the task that has left to hand its result to Spark before its copy ends.
_HEAD_START_SECONDS = 5.0


class TurnedAway(Exception):
    """This task is not one of the workers. Its argument is the coordinator's reply."""


class Contact(NamedTuple):
    """How the tasks of one attempt reach their coordinator."""

    keys: Keys
    address: Address
    timeouts: Timeouts

    def link(self, context: zmq.Context, brief: bool = False) -> contextlib.AbstractContextManager[Link]:
        """A new connection."""
        timeout = _BRIEF_SECONDS if brief else max(self.timeouts.step, 60)
        return contextlib.closing(Link(context, self.keys, self.address, timeout))

    def ask(self, context: zmq.Context, request: str) -> Reply | None:
        """The reply, or None if there is none within some seconds."""
        with contextlib.suppress(CoordinatorFault), self.link(context, brief=True) as link:
            return link.request(request)
        return None


@contextlib.contextmanager
def joined(context: zmq.Context, contact: Contact, network: Network, rank: int) -> Iterator[ProcessGroup]:
    """Wait for all workers. An error in the block stops the others, and they raise `Stopped`."""
    with contact.link(context) as link:
        verdict: list[str | None] | None = None
        try:
            hosts = _started(link.request("join", rank, tasks.context().attemptNumber(), network.own_address()))
            with contextlib.closing(Peers(context, contact.keys, hosts, rank, contact.timeouts)) as peers:
                peers.join([Endpoints(*other) for other in _started(link.request("exchange", rank, peers.endpoints))])
                try:
                    yield peers
                except (Stopped, Fault):
                    raise
                except Exception:
                    peers.stop()
                    raise
        except Fault as fault:
            verdict = ["failed", str(fault)]
            raise
        except TurnedAway:
            raise
        except Exception:
            verdict = ["stopped"]
            raise
        finally:
            link.timeout = _BRIEF_SECONDS
            with contextlib.suppress(CoordinatorFault):
                link.request("leave", rank, verdict)


def _started(reply: Reply) -> list[Any]:
    if reply.kind == "start":
        return reply.content
    # A failed task, repeated often enough, makes Spark end the job, and with it a worker that hangs.
    if reply.kind == "failed":
        raise Fault(reply.content)
    if reply.kind == "repeated":
        time.sleep(_HEAD_START_SECONDS)
    raise TurnedAway(reply)
