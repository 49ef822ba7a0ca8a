"""How many workers Spark can run at the same time."""

import contextlib
import math
import os
import re
import time
from collections.abc import Callable

from pyspark.sql import SparkSession

from sparkdl_criteria.spark.cluster.cancelling import TAG_PREFIX
from sparkdl_criteria.spark.cluster.sessions import default_splits, is_connect, is_local, master_url
from sparkdl_criteria.spark.cluster.settings import setting, task_cpus

# The executors of an application start at about the same time. A replacement may take longer.
_NEXT_EXECUTOR_SECONDS, _REPLACEMENT_SECONDS = 15, 60


def check_slots(spark: SparkSession, workers: int, min_workers: int | None = None) -> int:
    """The most workers, up to `workers`, that the settings allow. Raises if that is too few."""
    needed = min_workers or workers
    if workers == 1:
        return 1
    per_task = task_cpus(spark)
    cores, remedy = _cores(spark, math.ceil(needed * per_task))
    slots = sum(_slots(count, per_task) for count in cores) if cores else workers
    if needed > slots:
        name = argument(workers, needed)
        raise ValueError(
            f"fit: {name} is {needed}, but Spark has slots for {slots} ({sum(cores)} cores, "
            f"spark.task.cpus={per_task:g}); lower {name}, or {remedy}"
        )
    return min(workers, slots)


def argument(workers: int, needed: int) -> str:
    """The argument of `fit` that says how many workers it needs."""
    return "num_workers" if needed == workers else "min_workers"


def await_executors(
    spark: SparkSession, name: str, needed: int, after_fault: bool, show: Callable[[int], None]
) -> None:
    """A standalone cluster may grant fewer cores than the settings ask for. Raise if too few come, and no more."""
    if is_dynamic(spark) or not master_url(spark).startswith("spark://"):
        return
    slots, since = 0, time.monotonic()
    while (now := live_slots(spark)) and now < needed:
        if now != slots:
            slots, since = now, time.monotonic()
        if time.monotonic() - since > (_REPLACEMENT_SECONDS if after_fault else _NEXT_EXECUTOR_SECONDS):
            raise ValueError(
                f"fit: {name} is {needed}, but the executors have slots for {slots} (spark.task.cpus="
                f"{task_cpus(spark):g}); lower {name} or spark.task.cpus, give the application more executors or "
                "cores, or pass start_timeout to wait for them"
            )
        show(slots)
        time.sleep(0.2)


def live_slots(spark: SparkSession) -> int | None:
    """The slots of the running executors, busy or free. A Spark Connect client gets only an upper bound, or None."""
    if is_connect(spark):
        return (cores := default_splits(spark)) and _slots(cores, task_cpus(spark))
    try:
        context = spark.sparkContext._jsc.sc()
        return context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile())
    except Exception:  # A managed runtime may refuse calls into the JVM.
        return None


def has_other_jobs(spark: SparkSession) -> bool:
    """Whether a job may have or want a slot, beside those of one attempt. A Spark Connect client cannot know."""
    own = 2 if tasks_to_ask_for(spark, 1) > 1 else 1
    try:
        return len(spark.sparkContext.statusTracker().getActiveJobsIds()) > own
    except Exception:
        return True


def starvation_check(spark: SparkSession) -> Callable[[], bool] | None:
    """In a `cancellable` block: a function that says whether its jobs have had no slot since the last call.

    None under Spark Connect, whose client cannot see jobs.
    """
    try:
        context, ended = spark.sparkContext, -1
        tags, tracker = [tag for tag in context.getJobTags() if tag.startswith(TAG_PREFIX)], context.statusTracker()
    except Exception:
        return None

    def is_starved() -> bool:
        nonlocal ended
        with contextlib.suppress(Exception):  # The session may have stopped.
            ours = {job for tag in tags for job in context._jsc.sc().statusTracker().getJobIdsForTag(tag)}
            jobs = filter(None, map(tracker.getJobInfo, ours.intersection(tracker.getActiveJobsIds())))
            stages = [info for job in jobs for stage in job.stageIds if (info := tracker.getStageInfo(stage))]
            before, ended = ended, sum(stage.numCompletedTasks + stage.numFailedTasks for stage in stages)
            return bool(stages) and before == ended and not any(stage.numActiveTasks for stage in stages)
        return False

    return is_starved


def is_dynamic(spark: SparkSession) -> bool:
    """Whether Spark adds executors for tasks that wait."""
    return (setting(spark, "spark.dynamicAllocation.enabled") or "").strip().lower() == "true" and not is_local(spark)


def tasks_to_ask_for(spark: SparkSession, slots: int) -> int:
    """How many tasks must run or wait, for dynamic allocation to provide so many slots."""
    ratio = setting(spark, "spark.dynamicAllocation.executorAllocationRatio") if is_dynamic(spark) else None
    return math.ceil(slots / float(ratio or 1))


def _slots(cores: int, per_task: float) -> int:
    return int(round(cores / per_task, 6))


def _cores(spark: SparkSession, needed: int) -> tuple[list[int], str]:
    """The most cores of each executor, or none if the settings do not tell, and how to get more."""
    master, each = master_url(spark), _number(spark, "spark.executor.cores")
    if local := re.fullmatch(r"local(?:\[(\d+|\*)(?:\s*,\s*\d+)?\])?", master):
        count = (default_splits(spark) or os.cpu_count() or 1) if local[1] == "*" else int(local[1] or 1)
        return [count], f"set the master to local[{needed}]"
    limits: list[tuple[list[int], str]] = []
    if cluster := re.match(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)", master):
        limits.append(([int(cluster[2])] * int(cluster[1]), "give local-cluster more workers"))
        each = each or int(cluster[2])
    if master.startswith("spark://") and (most := _number(spark, "spark.cores.max")):
        limits.append(([most], f"set spark.cores.max={needed}"))
    key = "spark.dynamicAllocation.maxExecutors" if is_dynamic(spark) else "spark.executor.instances"
    if each and (is_dynamic(spark) or not (cluster or master.startswith("spark://"))):
        # A limit that is never reached, such as the default of 2**31 - 1, must not become a list.
        limits.append(([each] * min(_number(spark, key), 1 << 16), f"raise {key} or spark.executor.cores"))
    return min((limit for limit in limits if limit[0]), key=lambda limit: sum(limit[0]), default=([], ""))


def _number(spark: SparkSession, key: str) -> int:
    return int(setting(spark, key) or 0)
