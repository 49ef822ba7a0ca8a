"""One worker of `fit`: connect to the others, store its rows, train."""

import contextlib
import functools
import json
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import zmq
from pyspark import BarrierTaskContext

from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.spark import data_checks
from sparkdl_criteria.spark.cluster import tasks, worker_warnings
from sparkdl_criteria.spark.cluster.shipping import Shipped
from sparkdl_criteria.spark.data import arrow
from sparkdl_criteria.spark.transport.peers import Peers, Stopped, Timeouts
from sparkdl_criteria.spark.transport.reports import Address, Reporter
from sparkdl_criteria.spark.transport.sockets import Keys
from sparkdl_criteria.training.batching import SHARDS
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.loop import SCORING, NoRows, Plan, Replica
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.store import Store

# Weights return in rows of this many bytes, far below the 2 GB that one Arrow or JVM array can hold.
_CHUNK = 1 << 24


class Job(NamedTuple):
    """What the driver sends to every worker."""

    plan: Shipped[Plan]
    roles: Roles
    validates: bool
    workers: int
    timeouts: Timeouts
    has_checkpoints: bool

    def attempt(self, keys: Keys, driver: Address | None) -> tasks.Task:
        """The task of one attempt at the run.

        The first worker yields the `Outcome` as JSON, then the bytes of all parameters and buffers. The others yield
        nothing, nor does the first if there are no rows.

        The columns are shard, origin, hash, the training data and perhaps the validation data, whose shards follow
        those of the training data.
        """
        return functools.partial(self._run, keys, driver)

    def _run(self, keys: Keys, driver: Address | None, batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        rank, plan = tasks.context().partitionId(), self.plan.unpack()
        # The driver reads the bytes in these dtypes, even if a layer assigns another to its buffer.
        dtypes = {array: array.value.dtype for array in plan.state()}
        with contextlib.ExitStack() as cleanup, contextlib.suppress(Stopped, NoRows):
            context = zmq.Context()
            cleanup.callback(context.destroy)
            reporter = Reporter(context, keys, driver if rank == 0 else None, self.timeouts.heartbeat)
            cleanup.callback(reporter.close)
            cleanup.enter_context(worker_warnings.forwarding(reporter.warned, pass_on=True))
            with self._process_group(context, keys, rank) as (group, wait_for_peers), contextlib.ExitStack() as stores:
                checks = [data_checks.TrueZeros(plan.criterion) for _ in range(1 + self.validates)]
                store, validation = self._load(plan, batches, stores, checks)
                wait_for_peers()
                for check in checks:
                    check.warn_with(group)
                outcome = Replica(plan, group, store, validation).train(reporter)
            if rank == 0:
                yield json.dumps(outcome).encode()
                for array, dtype in dtypes.items():
                    data = np.ascontiguousarray(array.value, dtype).reshape(-1).view(np.uint8)
                    yield from (data[start : start + _CHUNK].tobytes() for start in range(0, len(data), _CHUNK))

    @contextlib.contextmanager
    def _process_group(
        self, context: zmq.Context, keys: Keys, rank: int
    ) -> Iterator[tuple[ProcessGroup, Callable[[], None]]]:
        """The group, and a function that waits until it can be used. An error in the block stops the others."""
        if self.workers == 1:
            yield ProcessGroup(), lambda: None
            return
        barrier = BarrierTaskContext.get()
        executors = [task.address for task in barrier.getTaskInfos()]
        hosts = [address.rpartition(":")[0] for address in executors]
        in_executor = [other for other, address in enumerate(executors) if address == executors[rank]]
        peers, gathered = Peers(context, keys, hosts, rank, self.timeouts, in_executor), threading.Event()

        def join() -> None:
            try:
                answers = list(map(json.loads, barrier.allGather(json.dumps([peers.ports, peers.paths]))))
            finally:
                gathered.set()
            peers.join([ports for ports, _ in answers], [paths for _, paths in answers])

        def wait_for_peers() -> None:
            # Spark itself would wait a year for a worker that never starts.
            if not gathered.wait(min(self.timeouts.step, threading.TIMEOUT_MAX)):
                raise tasks.Fault(f"not all workers had started after {self.timeouts.step:g} seconds (step_timeout)")
            joined.result()

        # allGather takes a second, in which the rows can be read. A worker that reads longer must not keep the others
        # from connecting.
        background = ThreadPoolExecutor(1)
        joined = background.submit(join)
        background.shutdown(wait=False)
        try:
            yield peers, wait_for_peers
        except (Stopped, tasks.Fault):
            raise
        except Exception:
            wait_for_peers()
            peers.stop()
            raise
        peers.leave()

    def _load(
        self,
        plan: Plan,
        batches: Iterator[pa.RecordBatch],
        cleanup: contextlib.ExitStack,
        checks: list[data_checks.TrueZeros],
    ) -> tuple[Store, Store | None]:
        """Write this worker's training and validation rows to disk."""
        folders = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")
        folder, width = folders[tasks.context().partitionId() % len(folders)] or None, len(self.roles.names)
        criterion, owners = plan.criterion, ["fit", "fit, in validation"] if self.validates else ["fit"]
        stores = [cleanup.enter_context(contextlib.closing(Store(owner, self.roles, folder))) for owner in owners]
        for batch in batches:
            for k, store in enumerate(stores):
                part = batch.filter(batch.column(0).to_numpy() // SHARDS == k) if self.validates else batch
                if len(part):
                    data, (origins, hashes) = part.columns[3 + k * width :][:width], map(np.asarray, part.columns[1:3])
                    samples = arrow.to_samples(
                        owners[k], self.roles, data, origins, functools.partial(_bind, plan), criterion
                    )
                    store.append(samples, hashes)
                    if not samples.is_blank:
                        checks[k].add(samples)
        for store in stores:
            store.number()
        return stores[0], stores[1] if self.validates else None


def _bind(plan: Plan, samples: Samples) -> BoundLoss:
    """Only for the error about a null label, which asks the criterion what it would have accepted."""
    return samples.bind(plan.criterion, plan.model.evaluate()._call(samples.input, SCORING)[0])
