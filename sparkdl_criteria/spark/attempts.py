"""Running `fit` again after a fault of the cluster, since Spark never retries a barrier stage that ends a job."""

import sys

from pyspark.sql import DataFrame, SparkSession

from sparkdl_criteria.spark.cluster import cancelling, failures, slots, tasks
from sparkdl_criteria.spark.progress import Display
from sparkdl_criteria.spark.transport import sockets
from sparkdl_criteria.spark.transport.reports import Monitor
from sparkdl_criteria.spark.worker import Job


class GaveUp(RuntimeError):
    """Too many attempts in a row have failed."""


def run(spark: SparkSession, shards: DataFrame, job: Job, display: Display) -> list[bytes]:
    """What the first successful attempt of `job` yields. Storing a checkpoint resets the count of failed attempts."""
    allowed, failed = int(spark.conf.get("spark.stage.maxConsecutiveAttempts", None) or 4), 0
    barrier = job.workers > 1
    while True:
        # New keys, so that a worker of an earlier attempt that wakes up cannot connect.
        keys = sockets.Keys.new()
        with cancelling.cancellable(spark) as cancel:
            monitor = Monitor(display, job.timeouts.heartbeat, cancel)
            try:
                with monitor.listening(spark, keys) as address:
                    return tasks.collect("fit", shards, job.attempt(keys, address), barrier, display.relay)
            except tasks.SPARK_ERRORS as error:
                if failures.lacks_slots(error):
                    raise slots.too_few(job.workers) from None
                if monitor.cancelled:
                    cause = f"worker 0 had no heartbeat for {job.timeouts.heartbeat:g} seconds"
                elif failures.is_cluster_fault(error, barrier):
                    cause = failures.summary(error)
                else:
                    raise
                failed = 1 if monitor.saved else failed + 1
                if failed >= allowed:
                    raise _gave_up(job, failed, cause) from error
        start = "the latest checkpoint" if job.has_checkpoints else "the first step"
        print(f"fit: attempt {failed} of {allowed} failed: {cause}; trying again from {start}", file=sys.stderr)
        slots.check_slots(spark, job.workers, after_fault=True)


def _gave_up(job: Job, attempts: int, cause: str) -> GaveUp:
    remedy = (
        "pass checkpoint_dir to keep the work of each attempt"
        if not job.has_checkpoints
        else "then call again to continue from the latest checkpoint"
    )
    return GaveUp(
        f"fit: attempt {attempts} of {attempts} failed: {cause}; look for the reason in the executors' logs "
        f"(a worker that is killed often lacks memory), and {remedy}"
    )
