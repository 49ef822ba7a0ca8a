"""Refusing at once a number of workers for which Spark would wait ten minutes and then fail."""

import os
import re

from pyspark.sql import SparkSession


def check_slots(spark: SparkSession, workers: int) -> None:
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


def _cores(spark: SparkSession, master: str, needed: int) -> tuple[list[int], str]:
    """The cores of each executor, or none if the settings do not tell, and how to get more."""
    if local := re.fullmatch(r"local(?:\[(\d+|\*)(?:\s*,\s*\d+)?\])?", master):
        count = _visible_cores(spark) if local[1] == "*" else int(local[1] or 1)
        return [count], f"set the master to local[{needed}]"
    if cluster := re.match(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)", master):
        return [int(cluster[2])] * int(cluster[1]), "give local-cluster more workers"
    if master.startswith("spark://"):
        limit = _number(spark, "spark.cores.max")
        return [limit] if limit else [], f"set spark.cores.max={needed}"
    executors, each = _number(spark, "spark.executor.instances"), _number(spark, "spark.executor.cores")
    return [each] * executors if each else [], "raise spark.executor.instances or spark.executor.cores"


def _visible_cores(spark: SparkSession) -> int:
    """In a container Java sees fewer cores than the machine has. Spark splits a range into as many parts."""
    if _number(spark, "spark.default.parallelism") or _number(spark, "spark.sql.leafNodeDefaultParallelism"):
        return os.cpu_count() or 1
    return int(re.findall(r"splits=(\d+)", spark.sql("EXPLAIN SELECT * FROM range(1)").collect()[0][0])[0])


def _number(spark: SparkSession, key: str) -> int:
    return int(spark.conf.get(key, None) or 0)
