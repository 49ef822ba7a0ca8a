"""One worker of `fit`: join the others, store its rows, train, and hand the weights back."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import zmq

from sparkdl_criteria.core.context import SCORING
from sparkdl_criteria.core.parameter import Buffer
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.spark import data_checks, membership
from sparkdl_criteria.spark.cluster import tasks, worker_warnings
from sparkdl_criteria.spark.cluster.shipping import Shipped
from sparkdl_criteria.spark.data import arrow
from sparkdl_criteria.spark.membership import Contact, TurnedAway
from sparkdl_criteria.spark.transport import files
from sparkdl_criteria.spark.transport.addresses import Address, Network
from sparkdl_criteria.spark.transport.peers import Stopped, Timeouts
from sparkdl_criteria.spark.transport.reports import Reporter
from sparkdl_criteria.spark.transport.sockets import Keys
from sparkdl_criteria.training.checkpoints import Checkpointing, file_name
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.loop import NoRows, Outcome, Replica
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.store import SHARDS, Store


class Job(NamedTuple):
    """What is the same in all attempts at a run."""

    plan: Shipped[Plan]
    roles: Roles
    validates: bool
    network: Network
    timeouts: Timeouts


class Attempt(NamedTuple):
    """The task of one attempt.

    Its columns are shard, origin, hash, the training data and perhaps the validation data, whose shards follow those of
    the training data. The first worker yields a JSON list of a kind and its content:

    - "trained", with the `Outcome`. The bytes of all parameters and buffers follow, unless they are uploaded;
    - "paused", with the `Outcome` and the number of spare slots;
    - "no rows".

    Any task that is turned away yields the coordinator's reply in that form.
    """

    job: Job
    keys: Keys
    #: Where progress is reported.
    driver: Address | None
    #: None for a single worker that needs no coordinator.
    contact: Contact | None
    uploads_weights: bool = False
    #: How often to upload a checkpoint within an epoch, if there is no `checkpoint_dir` but the run needs checkpoints.
    upload_seconds: float | None = None
    #: Whether to pause after an epoch if there are spare slots.
    may_grow: bool = False

    def run(self, batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        """The function of each task."""
        rank = tasks.context().partitionId()
        with contextlib.ExitStack() as cleanup, contextlib.suppress(Stopped):
            cleanup.callback((context := zmq.Context()).destroy)
            try:
                with (
                    membership.joined(context, self.contact, self.job.network, rank)
                    if self.contact
                    else contextlib.nullcontext(ProcessGroup())
                ) as group:
                    yield from self._work(context, group, batches)
            except TurnedAway as refusal:
                yield json.dumps(refusal.args[0][:2]).encode()
            except NoRows:
                yield json.dumps(["no rows", None]).encode()

    def _work(self, context: zmq.Context, group: ProcessGroup, batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        reporter = Reporter(context, self.keys, self.driver if group.rank == 0 else None, self.job.timeouts.heartbeat)
        with contextlib.closing(reporter), worker_warnings.forwarding(reporter.warned, pass_on=True):
            plan, spares = self.job.plan.unpack(), 0
            # The driver reads the bytes in these dtypes, even if a layer assigns another to its buffer.
            dtypes = {array: array.value.dtype for array in plan.state()}

            def has_spares() -> bool:
                nonlocal spares
                reply = self.contact and self.contact.ask(context, "count spares")
                return bool(spares := reply.content if reply else 0)

            with contextlib.ExitStack() as cleanup:
                stores = self._load(plan, group, batches, cleanup)  # First, since it explains an unusable local folder.
                if self.upload_seconds is not None:
                    plan = plan._replace(checkpointing=self._uploaded(context, group.rank, reporter, cleanup))
                outcome = Replica(plan, group, *stores).train(reporter, has_spares if self.may_grow else None)
            group.leave()
            if group.rank == 0:
                yield from self._results(context, outcome, spares, dtypes)

    def _results(
        self, context: zmq.Context, outcome: Outcome, spares: int, dtypes: dict[Buffer, np.dtype]
    ) -> Iterator[bytes]:
        if outcome.paused:
            yield json.dumps(["paused", [outcome, spares]]).encode()
            return
        yield json.dumps(["trained", outcome]).encode()
        arrays = (
            np.ascontiguousarray(array.value, dtype).reshape(-1).view(np.uint8) for array, dtype in dtypes.items()
        )
        size = files.PIECE_BYTES
        pieces = (data[start : start + size].tobytes() for data in arrays for start in range(0, len(data), size))
        if self.uploads_weights:
            self._upload(context, files.WEIGHTS, pieces)
        else:
            yield from pieces

    def _upload(self, context: zmq.Context, name: str, pieces: Iterable[bytes]) -> None:
        assert self.contact
        with self.contact.link(context) as link:
            files.upload(link, name, pieces)

    def _uploaded(
        self, context: zmq.Context, rank: int, reporter: Reporter, cleanup: contextlib.ExitStack
    ) -> Checkpointing:
        """A temporary folder that starts with the driver's checkpoint, and whose checkpoints go to the driver."""
        assert self.contact
        assert self.upload_seconds is not None
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=_local_folder())))

        def upload(name: str) -> None:
            with (folder / name).open("rb") as file:
                self._upload(context, files.CHECKPOINT, iter(functools.partial(file.read, files.PIECE_BYTES), b""))

        if rank == 0:
            with self.contact.link(context) as link, (first := folder / file_name(0)).open("wb") as file:
                file.writelines(files.download(link, files.CHECKPOINT))
            if not first.stat().st_size:
                first.unlink()
            reporter.before_saved = upload
        return Checkpointing(str(folder), self.upload_seconds, {}, private=True)

    def _load(
        self, plan: Plan, group: ProcessGroup, batches: Iterator[pa.RecordBatch], cleanup: contextlib.ExitStack
    ) -> tuple[Store, Store | None]:
        """Write this worker's training and validation rows to disk."""
        roles, validates, criterion = self.job.roles, self.job.validates, plan.criterion
        owners, width = ["fit", "fit, in validation"] if validates else ["fit"], len(roles.names)
        stores = [cleanup.enter_context(contextlib.closing(Store(owner, roles, _local_folder()))) for owner in owners]
        checks = [data_checks.TrueZeros(criterion) for _ in owners]
        for batch in batches:
            for k, store in enumerate(stores):
                part = batch.filter(batch.column(0).to_numpy() // SHARDS == k) if validates else batch
                if len(part):
                    data, (origins, hashes) = part.columns[3 + k * width :][:width], map(np.asarray, part.columns[1:3])
                    samples = arrow.to_samples(
                        owners[k], roles, data, origins, functools.partial(_bind, plan), criterion
                    )
                    store.append(samples, hashes)
                    if not samples.is_blank:
                        checks[k].add(samples)
        for store in stores:
            store.number()
        for check in checks:
            check.warn_with(group)
        return stores[0], stores[1] if validates else None


def _local_folder() -> str | None:
    """One of Spark's local directories."""
    folders = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")
    return folders[tasks.context().partitionId() % len(folders)] or None


def _bind(plan: Plan, samples: Samples) -> BoundLoss:
    """Only for the error about a null label, which asks the criterion what it would have accepted."""
    return samples.bind(plan.criterion, plan.model.evaluate()._call(samples.input, SCORING)[0])
