"""Running `fit` again after a fault of the cluster, since Spark never repeats a barrier stage that ends a job."""

import re
import sys

from pyspark.sql import DataFrame, SparkSession

from sparkdl_criteria.spark.cluster import cancelling, slots, tasks
from sparkdl_criteria.spark.progress import Display
from sparkdl_criteria.spark.transport import sockets
from sparkdl_criteria.spark.transport.reports import Watch
from sparkdl_criteria.spark.worker import Job

# How Spark words the failure of a task in a barrier stage, and the end of a worker that is not in one.
_FAULT = re.compile("failed barrier ResultStage|Python worker exited unexpectedly|ExecutorLostFailure")
_CAUSE = re.compile(r"tasks\.Fault: (.+)|(Python worker exited unexpectedly)|(ExecutorLostFailure .+)|(\w+Error: .+)")
_TOO_FEW_SLOTS = "SPARK-24819"


class GaveUp(RuntimeError):
    """Too many attempts in a row have failed."""


def run(spark: SparkSession, shards: DataFrame, job: Job, display: Display) -> list[bytes]:
    """What an attempt of `job` yields. An attempt that stored a checkpoint starts the count of failures anew."""
    allowed, failures = int(spark.conf.get("spark.stage.maxConsecutiveAttempts", None) or 4), 0
    while True:
        # New keys, so that a worker of an earlier attempt that wakes up is a stranger.
        keys = sockets.Keys.new()
        with cancelling.cancellable(spark) as cancel:
            watch = Watch(display, job.timeouts.heartbeat, cancel)
            try:
                with watch.listening(spark, keys) as address:
                    return tasks.collect("fit", shards, job.attempt(keys, address), job.workers > 1, display.relay)
            except tasks.SPARK_ERRORS as error:
                if _TOO_FEW_SLOTS in str(error):
                    raise slots.too_few(job.workers) from None
                if not (watch.cancelled or _FAULT.search(str(error))):
                    raise
                silence = f"worker 0 had no heartbeat for {job.timeouts.heartbeat:g} seconds"
                failures, cause = 1 if watch.saved else failures + 1, silence if watch.cancelled else _cause(error)
                if failures >= allowed:
                    raise GaveUp(_giving_up(job, failures, cause)) from error
        start = "the first step" if job.plan.checkpointing is None else "the latest checkpoint"
        print(f"fit: attempt {failures} of {allowed} failed: {cause}; trying again from {start}", file=sys.stderr)
        slots.check_slots(spark, job.workers, after_fault=True)


def _cause(error: Exception) -> str:
    found = _CAUSE.search(str(error))
    return found[found.lastindex or 0].strip()[:300] if found else str(error).strip().splitlines()[0][:300]


def _giving_up(job: Job, failures: int, cause: str) -> str:
    remedy = (
        "pass checkpoint_dir to keep the work of each attempt"
        if job.plan.checkpointing is None
        else "then call again to continue from the latest checkpoint"
    )
    return (
        f"fit: attempt {failures} of {failures} failed: {cause}; look for the reason in the executors' logs "
        f"(a worker that is killed often lacks memory), and {remedy}"
    )
