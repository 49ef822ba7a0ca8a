"""Checking `num_workers` against the task slots early. Spark itself would wait ten minutes and then fail."""

import os
import re
import time

from pyspark.sql import SparkSession

from sparkdl_criteria.spark.cluster.sessions import default_splits, is_connect, is_local, master_url

# The executors of an application start at about the same time. The first one, or a replacement, may take longer.
_NEXT_EXECUTOR_SECONDS, _FIRST_EXECUTOR_SECONDS = 15, 60


def check_slots(spark: SparkSession, workers: int, after_fault: bool = False) -> None:
    """Raise unless all workers can run at the same time, as a barrier stage requires."""
    if workers == 1:
        return
    master = master_url(spark)
    dynamic = (spark.conf.get("spark.dynamicAllocation.enabled", "") or "").lower() == "true"
    if dynamic and not is_local(spark):
        raise ValueError(
            f"fit: num_workers is {workers}, but Spark cannot start workers together under dynamic allocation; "
            "set spark.dynamicAllocation.enabled=false, or pass num_workers=1"
        )
    per_task = _number(spark, "spark.task.cpus") or 1
    cores, remedy = _cores(spark, master, workers * per_task)
    if cores and workers > (slots := sum(count // per_task for count in cores)):
        raise ValueError(
            f"fit: num_workers is {workers}, but Spark has slots for {slots} ({sum(cores)} cores, "
            f"spark.task.cpus={per_task}); lower num_workers, or {remedy}"
        )
    if master.startswith("spark://"):  # A standalone cluster may grant fewer cores than the settings ask for.
        _await_executors(spark, workers, per_task, _FIRST_EXECUTOR_SECONDS if after_fault else _NEXT_EXECUTOR_SECONDS)


def too_few(workers: int, found: str = "too few free slots") -> ValueError:
    """The error for a cluster that turns out to be too small."""
    return ValueError(
        f"fit: num_workers is {workers}, but the executors have {found}; lower num_workers or spark.task.cpus, "
        "or give the application more executors or cores"
    )


def _await_executors(spark: SparkSession, workers: int, per_task: int, timeout: float) -> None:
    """Raise if no slot has been added for `timeout` seconds. An application with none is queued, and may wait."""
    slots, since = -1, time.monotonic()
    while (now := _live_slots(spark, per_task)) is not None and now < workers:
        if now != slots:
            slots, since = now, time.monotonic()
        if time.monotonic() - since > (timeout if slots else _FIRST_EXECUTOR_SECONDS):
            if slots:
                raise too_few(workers, f"slots for {slots} (spark.task.cpus={per_task})")
            return
        time.sleep(0.2)


def _live_slots(spark: SparkSession, per_task: int) -> int | None:
    """The slots of the running executors. A Spark Connect client gets only an upper bound, or None."""
    if is_connect(spark):
        return (cores := default_splits(spark)) and cores // per_task
    context = spark.sparkContext._jsc.sc()
    return context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile())


def _cores(spark: SparkSession, master: str, needed: int) -> tuple[list[int], str]:
    """The cores of each executor, or none if the settings do not tell, and how to get more."""
    if local := re.fullmatch(r"local(?:\[(\d+|\*)(?:\s*,\s*\d+)?\])?", master):
        count = (default_splits(spark) or os.cpu_count() or 1) if local[1] == "*" else int(local[1] or 1)
        return [count], f"set the master to local[{needed}]"
    if cluster := re.match(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)", master):
        return [int(cluster[2])] * int(cluster[1]), "give local-cluster more workers"
    if master.startswith("spark://"):
        limit = _number(spark, "spark.cores.max")
        return [limit] if limit else [], f"set spark.cores.max={needed}"
    executors, each = _number(spark, "spark.executor.instances"), _number(spark, "spark.executor.cores")
    return [each] * executors if each else [], "raise spark.executor.instances or spark.executor.cores"


def _number(spark: SparkSession, key: str) -> int:
    return int(spark.conf.get(key, None) or 0)
