"""Facts about a Spark session, and temporary changes to its settings."""

import contextlib
import re
import threading
from collections.abc import Iterator

from pyspark.sql import SparkSession

_LEAF_PARALLELISM = "spark.sql.leafNodeDefaultParallelism"
_lock = threading.Lock()
#: For a session and a key, the user's value and the limits that calls in any thread have set over it.
_limits: dict[tuple[int, str], tuple[str | None, list[int]]] = {}


def is_connect(spark: SparkSession) -> bool:
    """Whether this process is a Spark Connect client, which may run on another machine than the driver."""
    return type(spark).__module__.startswith("pyspark.sql.connect")


def master_url(spark: SparkSession) -> str:
    """The setting `spark.master`, or "" if the session does not tell."""
    return spark.conf.get("spark.master", None) or ""


def is_local(spark: SparkSession) -> bool:
    """Whether Spark runs in local mode, with no executors apart from the driver."""
    return master_url(spark).partition("[")[0] == "local"


def default_splits(spark: SparkSession) -> int | None:
    """The number of cores that Spark has now (on a cluster at least two), read from how it would split a range.

    None if a setting fixes the number of splits.
    """
    if spark.conf.get("spark.default.parallelism", None) or spark.conf.get(_LEAF_PARALLELISM, None):
        return None
    return int(re.findall(r"splits=(\d+)", spark.sql("EXPLAIN SELECT * FROM range(1)").collect()[0][0])[0])


def steady_splits(spark: SparkSession) -> contextlib.AbstractContextManager[None]:
    """Keep the partitions of files the same while executors come and go.

    A seeded `rand` or `randomSplit` draws per partition, so other partitions would give a retry other rows.
    """
    if is_local(spark) or not (splits := default_splits(spark)):
        return contextlib.nullcontext()
    return at_most(spark, _LEAF_PARALLELISM, splits)


@contextlib.contextmanager
def at_most(spark: SparkSession, key: str, limit: int) -> Iterator[None]:
    """Within the block a setting is `limit`, unless the user or another call wants less."""
    with _lock:
        before, limits = _limits.setdefault((id(spark), key), (spark.conf.get(key, None), []))
        limits.append(limit)

    def apply() -> None:
        if limits and not (before is not None and 0 < _amount(before) <= min(limits)):
            spark.conf.set(key, str(min(limits)))
        elif before is None:
            spark.conf.unset(key)
        else:
            spark.conf.set(key, before)

    try:
        with _lock:
            apply()
        yield
    finally:
        with _lock, contextlib.suppress(Exception):  # If the session has stopped, let the error that says why pass.
            limits.remove(limit)
            if not limits:
                del _limits[id(spark), key]
            apply()


def _amount(setting: str) -> int:
    """Parse a number that Spark has validated. It may have a unit, as in "64m" or "64MB"."""
    number = setting.strip().lower().removesuffix("b")
    return int(number.rstrip("kmgtp")) * 1024 ** ("kmgtp".find(number[-1]) + 1)
