"""Running the workers of `fit` until they have finished: again after a fault, and with fewer or more of them.

An attempt is one Spark job with a fixed number of workers, and reads the DataFrame anew.
"""

import contextlib
import io
import json
import math
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from pyspark.sql import DataFrame

from sparkdl_criteria.spark import gathering, sharding, waiting
from sparkdl_criteria.spark.cluster import cancelling, failures, slots, tasks
from sparkdl_criteria.spark.cluster.sessions import is_connect, is_local, steady_splits
from sparkdl_criteria.spark.cluster.settings import setting
from sparkdl_criteria.spark.progress import Display
from sparkdl_criteria.spark.transport import addresses, sockets
from sparkdl_criteria.spark.transport.coordinator import Terms
from sparkdl_criteria.spark.transport.files import CHECKPOINT, PIECE_BYTES, WEIGHTS, Files
from sparkdl_criteria.spark.transport.link import Reply
from sparkdl_criteria.spark.transport.reports import Monitor
from sparkdl_criteria.spark.worker import Attempt, Job
from sparkdl_criteria.training.loop import Outcome
from sparkdl_criteria.training.plan import Plan

# A task's result is one array on the heap of the executor and of the driver. Larger weights are not sent as one.
_RESULT_BYTES = 4 * PIECE_BYTES


class GaveUp(RuntimeError):
    """Too many attempts in a row have failed."""


class Sizes(NamedTuple):
    """The arguments of `fit` about the number of workers, checked."""

    num_workers: int
    min_workers: int
    #: `num_workers`, or fewer if the settings allow no more.
    most: int
    start_timeout: float | None


class Attempts:
    """The attempts at one run."""

    def __init__(
        self, rows: DataFrame, job: Job, plan: Plan, sizes: Sizes, checkpoint_seconds: float, display: Display
    ) -> None:
        self._spark, self._rows, self._job, self._plan, self._sizes = rows.sparkSession, rows, job, plan, sizes
        self._checkpoint_seconds, self._display, self._files = checkpoint_seconds, display, Files()
        self._is_elastic, self._bytes = sizes.min_workers < sizes.most, sum(a.value.nbytes for a in plan.state())
        #: By default a single worker waits for its slot as long as any Spark task does.
        self._limits_wait = sizes.most > 1 or sizes.start_timeout is not None
        #: Where this process listens. None once the executors have failed to reach it there.
        self._hosts: addresses.Hosts | None = addresses.of_caller(self._spark)
        self._size, self._wait = sizes.most, self._new_wait()
        #: The failed attempts since a checkpoint was last stored.
        self._failed = 0

    def run(self) -> tuple[Outcome, IO[bytes]] | None:
        """The outcome and a file of the weights, which is open until `close`. None if there are no rows."""
        self._await_executors()
        with steady_splits(self._spark):
            return self._run()

    def _run(self) -> tuple[Outcome, IO[bytes]] | None:
        paused: Outcome | None = None
        while True:
            kind, content, pieces = self._attempt()
            if kind == "no rows":
                return None
            if kind == "dismissed":
                self._after_dismissal(*content)
                continue
            self._wait = self._new_wait()
            if kind == "paused":
                paused = paused or Outcome(*content[0])
                self._size, self._failed = self._size + content[1], 0
                self._display.say(f"fit: more slots have come; going on with {self._size} workers")
            elif kind == "trained":
                outcome = Outcome(*content)
                if paused:  # Going on after a pause is not what the user knows as resuming.
                    outcome = paused._replace(history=outcome.history, damaged=paused.damaged + outcome.damaged)
                weights = io.BytesIO(b"".join(pieces)) if pieces else self._files.whole.get(WEIGHTS, io.BytesIO())
                weights.seek(0)
                return outcome, weights

    def close(self) -> None:
        """Give the disk space back."""
        self._files.close()

    def _new_wait(self) -> waiting.ShownWait:
        sizes, name = self._sizes, slots.argument(self._sizes.num_workers, self._sizes.min_workers)
        # A Python worker may take many seconds to start, however short the steps are.
        timeout = sizes.start_timeout or min(max(self._job.timeouts.step, 60), 600)
        return waiting.ShownWait(self._spark, self._display, name, sizes.min_workers, timeout)

    def _await_executors(self) -> None:
        if self._sizes.start_timeout is None and (wait := self._wait).min_workers > 1:
            slots.await_executors(self._spark, wait.name, wait.min_workers, bool(self._failed), wait.show)

    def _after_dismissal(self, present: int, seconds_left: float) -> None:
        self._wait.seconds_left = min(self._wait.seconds_left, seconds_left)
        if present >= self._sizes.min_workers:
            self._size, self._wait = present, self._new_wait()
            self._display.say(
                f"fit: {present} of {self._sizes.num_workers} workers have a task slot; starting with those"
            )
        elif self._wait.seconds_left <= 0:
            raise self._wait.error(present)
        else:
            self._wait.back_off()
            self._wait.show(present)

    def _attempt(self) -> Reply:
        """What the tasks have said, in the terms of `Attempt`, or "failed" if it is worth another attempt."""
        # New keys, so that a worker of an earlier attempt that wakes up cannot connect.
        keys, met = sockets.Keys.new(), None
        with contextlib.ExitStack() as stack:
            cancel = stack.enter_context(cancelling.cancellable(self._spark))
            monitor = Monitor(self._display, self._job.timeouts.heartbeat, cancel)
            try:
                met = self._meeting_place(keys, cancel, stack)
                attempt = self._task(keys, stack.enter_context(monitor.listening(self._hosts, keys)), met)
                return self._collect(attempt, met, cancel)
            except tasks.SPARK_ERRORS as error:
                failure, verdict = error, met and met.rendezvous and met.rendezvous.verdict
        if verdict and verdict.kind == "dismissed":
            return verdict
        if monitor.cancelled:
            cause = f"worker 0 had no heartbeat for {self._job.timeouts.heartbeat:g} seconds"
        elif verdict and verdict.kind == "failed":
            cause = verdict.content
        elif failures.is_cluster_fault(failure):
            cause = failures.summary(failure)
            self._hosts = None if failures.missed_coordinator(failure) else self._hosts
        else:
            raise failure
        self._after_fault(cause, monitor.saved, failure)
        return Reply("failed")

    def _meeting_place(
        self, keys: sockets.Keys, cancel: Callable[[], None], stack: contextlib.ExitStack
    ) -> gathering.Gathering | None:
        """Start a coordinator, unless one worker has only a small result to return and may wait for ever."""
        sizes, wait, job = self._sizes, self._wait, self._job
        if not self._limits_wait and self._bytes <= _RESULT_BYTES:
            return None
        wait.wanted = self._size
        terms = Terms(self._size, sizes.most - self._size, job.timeouts.heartbeat, wait)
        setup = gathering.Setup(keys, terms, job.network, job.timeouts)
        local = stack.enter_context(gathering.listening(setup, self._hosts, self._files, cancel))
        if local and self._is_surely_reachable():
            return local
        with wait.for_first_slot(cancel, lambda: True) if self._limits_wait else contextlib.nullcontext():
            met = gathering.reachable(self._spark, setup, local)
        self._await_executors()
        if not met.rendezvous:
            stack.callback(gathering.dismiss, self._spark, met.contact)
            self._hosts = None
            wait.show(0)
        return met

    def _is_surely_reachable(self) -> bool:
        """Whether the tasks run on this machine and dial the very address that is bound, so that none need try it."""
        is_direct = self._hosts is not None and self._hosts.bound == self._hosts.announced
        return is_direct and is_local(self._spark) and not is_connect(self._spark)

    def _task(self, keys: sockets.Keys, driver: addresses.Address | None, met: gathering.Gathering | None) -> Attempt:
        is_direct, has_folder = bool(met and met.rendezvous), self._plan.checkpointing is not None
        if driver is None:
            self._display.say_once("fit: no live progress, since the executors cannot connect to this process")
        if self._is_elastic and not (is_direct or has_folder):
            self._display.relay.warn(
                "fit: the executors cannot connect to this process, so without checkpoint_dir the run takes no more "
                "workers once it has started, and starts anew after a loss; pass checkpoint_dir"
            )
        return Attempt(
            self._job,
            keys,
            driver,
            met and met.contact,
            uploads_weights=is_direct and self._bytes > _RESULT_BYTES,
            upload_seconds=self._checkpoint_seconds if self._is_elastic and is_direct and not has_folder else None,
            may_grow=self._size < self._sizes.most and self._plan.epochs > 1 and (is_direct or has_folder),
        )

    def _collect(self, attempt: Attempt, met: gathering.Gathering | None, cancel: Callable[[], None]) -> Reply:
        shards = sharding.by_worker(self._rows, self._size, self._plan.virtual_workers)
        parts = 1 if attempt.uploads_weights else math.ceil(self._bytes / _RESULT_BYTES)
        state = met and met.rendezvous
        with contextlib.ExitStack() as stack:
            stack.enter_context(waiting.holding_slots(lambda: not met or bool(state and state.is_training)))
            if self._limits_wait:
                # Once a task has joined, the coordinator keeps the time.
                is_starved = slots.starvation_check(self._spark) or waiting.is_queued
                stack.enter_context(
                    self._wait.for_first_slot(cancel, lambda: not (state and state.has_tasks) and is_starved())
                )
            if met and self._sizes.most > 1:
                wanted = slots.tasks_to_ask_for(self._spark, self._sizes.most if attempt.may_grow else self._size)
                stack.enter_context(gathering.asking_for_slots(self._spark, met, wanted - self._size))
            results = tasks.collect("fit", shards, attempt.run, self._display.relay, parts)
        if not results:  # Spark runs no task for a DataFrame that is known to be empty.
            return Reply("no rows")
        head: list[Any] = json.loads(results[0])
        if head[0] in ("repeated", "stopped"):
            self._after_fault("Spark lost a task's input or its result", False, None)
        return Reply(head[0], head[1], () if attempt.uploads_weights else results[1:])

    def _after_fault(self, cause: str, has_saved: bool, error: Exception | None) -> None:
        allowed = int(setting(self._spark, "spark.stage.maxConsecutiveAttempts") or 4)
        self._failed = 1 if has_saved else self._failed + 1
        has_folder = self._plan.checkpointing is not None
        if self._failed >= allowed:
            remedy = (
                "then call again to continue from the latest checkpoint"
                if has_folder
                else "pass checkpoint_dir to keep the work of each attempt"
            )
            raise GaveUp(
                f"fit: attempt {self._failed} of {self._failed} failed: {cause}; look for the reason in the executors' "
                f"logs (a worker that is killed often lacks memory), and {remedy}"
            ) from error
        has_upload = self._hosts and CHECKPOINT in self._files.whole
        start = "the latest checkpoint" if has_folder or has_upload else "the first step"
        self._display.say(f"fit: attempt {self._failed} of {allowed} failed: {cause}; trying again from {start}", True)
        if self._is_elastic:
            self._size = min(
                max(slots.live_slots(self._spark) or self._size, self._sizes.min_workers), self._sizes.most
            )
