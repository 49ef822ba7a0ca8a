"""One worker of `fit`: meet the others, store the shard, train."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import zmq
from pyspark import BarrierTaskContext

from sparkdl_criteria.spark import arrow, progress, sockets, tasks
from sparkdl_criteria.spark.ring import Ring, Stopped
from sparkdl_criteria.training.batching import SHARDS
from sparkdl_criteria.training.loop import Plan, Replica
from sparkdl_criteria.training.replicas import Alone, Group
from sparkdl_criteria.training.samples import Roles
from sparkdl_criteria.training.store import Store

# Weights return in rows of this many bytes, far below the 2 GB that one Arrow or JVM array can hold.
_CHUNK = 1 << 24


class Job(NamedTuple):
    """What the driver sends to every worker."""

    plan: Plan
    roles: Roles
    validates: bool
    workers: int
    keys: sockets.Keys
    listener: progress.Listener | None

    def run(self, batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        """The first worker yields the history as JSON, then the bytes of all weights. The others yield nothing.

        The columns are shard, origin, the training data and perhaps the validation data, whose shards follow those of
        the training data. Rows come sorted by shard.
        """
        rank = tasks.context().partitionId()
        with contextlib.ExitStack() as cleanup, contextlib.suppress(Stopped):
            context = zmq.Context()
            cleanup.callback(context.destroy)
            report = progress.reporter(context, self.listener if rank == 0 else None)
            with self._meeting(context, rank) as (group, meet):
                store, shard_sizes, validation = self._load(batches, cleanup)
                meet()
                history = Replica(self.plan, group, store, shard_sizes, validation).train(report)
            cleanup.close()
            if rank == 0:
                yield json.dumps(history).encode()
                for parameter in self.plan.model._parameters():
                    data = parameter.value.reshape(-1).view(np.uint8)
                    yield from (data[start : start + _CHUNK].tobytes() for start in range(0, len(data), _CHUNK))

    @contextlib.contextmanager
    def _meeting(self, context: zmq.Context, rank: int) -> Iterator[tuple[Group, Callable[[], None]]]:
        """The group, and a function that waits until it can be used. An error in the block stops the others."""
        if self.workers == 1:
            yield Alone(), lambda: None
            return
        barrier = BarrierTaskContext.get()
        hosts = [task.address.rpartition(":")[0] for task in barrier.getTaskInfos()]
        ring, following = Ring(context, self.keys, hosts[rank], rank, self.workers), (rank + 1) % self.workers

        def join() -> None:
            ring.join(hosts[following], int(barrier.allGather(str(ring.port))[following]))

        # allGather takes a second, in which the shard can be read.
        with ThreadPoolExecutor(1) as background:
            joined = background.submit(join)
            try:
                yield ring, joined.result
            except (Stopped, tasks.Retry):
                raise
            except Exception:
                joined.result()
                ring.stop()
                raise

    def _load(
        self, batches: Iterator[pa.RecordBatch], cleanup: contextlib.ExitStack
    ) -> tuple[Store, np.ndarray, Store | None]:
        folders = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")
        folder, width = folders[tasks.context().partitionId() % len(folders)] or None, len(self.roles.names)
        owners = ["fit", "fit, in validation"] if self.validates else ["fit"]
        stores = [cleanup.enter_context(contextlib.closing(Store(owner, self.roles, folder))) for owner in owners]
        sizes = np.zeros(SHARDS, np.int64)
        for batch in batches:
            shards = batch.column(0).to_numpy()
            training = int(np.searchsorted(shards, SHARDS))
            sizes += np.bincount(shards[:training], minlength=SHARDS)
            for k, part in enumerate((batch.slice(0, training), batch.slice(training))):
                if len(part):
                    data, origins = part.columns[2 + k * width :][:width], part.column(1).to_numpy()
                    stores[k].append(arrow.to_samples(owners[k], self.roles, data, origins, self.plan.scoring))
        return stores[0], sizes, stores[1] if self.validates else None
