"""Refusing quickly a number of workers for which Spark would wait ten minutes and then fail."""

import os
import re
import time

from pyspark.sql import SparkSession

from sparkdl_criteria.spark.cluster.sessions import default_splits, is_connect

# The executors of an application start at about the same time. The first one, or a replacement, may take longer.
_SETTLING_SECONDS, _PATIENCE_SECONDS = 15, 60


def check_slots(spark: SparkSession, workers: int, after_fault: bool = False) -> None:
    """All workers of a barrier stage must run at the same time."""
    if workers == 1:
        return
    master = spark.conf.get("spark.master", "") or ""
    dynamic = (spark.conf.get("spark.dynamicAllocation.enabled", "") or "").lower() == "true"
    if dynamic and not re.match(r"local($|\[)", master):
        raise ValueError(
            f"fit: num_workers is {workers}, but Spark cannot start workers together under dynamic allocation; "
            "set spark.dynamicAllocation.enabled=false, or pass num_workers=1"
        )
    per_task = _number(spark, "spark.task.cpus") or 1
    cores, remedy = _cores(spark, master, workers * per_task)
    if cores and workers > (slots := sum(own // per_task for own in cores)):
        raise ValueError(
            f"fit: num_workers is {workers}, but Spark has slots for {slots} ({sum(cores)} cores, "
            f"spark.task.cpus={per_task}); lower num_workers, or {remedy}"
        )
    if master.startswith("spark://"):  # Only there do the settings not bind the cluster.
        _await_executors(spark, workers, per_task, _PATIENCE_SECONDS if after_fault else _SETTLING_SECONDS)


def too_few(workers: int, found: str = "too few free slots") -> ValueError:
    """The refusal for a cluster that turns out to be too small."""
    return ValueError(
        f"fit: num_workers is {workers}, but the executors have {found}; lower num_workers or spark.task.cpus, "
        "or give the application more executors or cores"
    )


def _await_executors(spark: SparkSession, workers: int, per_task: int, settling: float) -> None:
    """Refuse once no new slot has come for a while. An application without any is queued, and is left to wait."""
    slots, since = -1, time.monotonic()
    while (now := _live_slots(spark, per_task)) is not None and now < workers:
        if now != slots:
            slots, since = now, time.monotonic()
        if time.monotonic() - since > (settling if slots else _PATIENCE_SECONDS):
            if slots:
                raise too_few(workers, f"slots for {slots} (spark.task.cpus={per_task})")
            return
        time.sleep(0.2)


def _live_slots(spark: SparkSession, per_task: int) -> int | None:
    """A client of Spark Connect learns an upper bound at best."""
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
