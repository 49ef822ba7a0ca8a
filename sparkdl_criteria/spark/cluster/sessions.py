"""Asking a session what it is, and changing its settings for a while."""

import contextlib
import re
import threading
from collections.abc import Iterator

from pyspark.sql import SparkSession

_LEAF_PARALLELISM = "spark.sql.leafNodeDefaultParallelism"
_lock = threading.Lock()
#: For a session and a key, the user's own value and the limits that calls in any thread have set over it.
_limits: dict[tuple[int, str], tuple[str | None, list[int]]] = {}


def is_connect(spark: SparkSession) -> bool:
    """Whether this process is a client of the driver, and perhaps far from it."""
    return type(spark).__module__.startswith("pyspark.sql.connect")


def default_splits(spark: SparkSession) -> int | None:
    """The cores that Spark has now, on a cluster at least two, from how it splits a range. None if that is set."""
    if spark.conf.get("spark.default.parallelism", None) or spark.conf.get(_LEAF_PARALLELISM, None):
        return None
    return int(re.findall(r"splits=(\d+)", spark.sql("EXPLAIN SELECT * FROM range(1)").collect()[0][0])[0])


def steady_splits(spark: SparkSession) -> contextlib.AbstractContextManager[None]:
    """Split files alike while executors come and go. A seeded `rand` or `randomSplit` draws for each partition."""
    if re.match(r"local($|\[)", spark.conf.get("spark.master", None) or "") or not (splits := default_splits(spark)):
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
        with _lock, contextlib.suppress(Exception):  # A session that has ended must not hide why.
            limits.remove(limit)
            if not limits:
                del _limits[id(spark), key]
            apply()


def _amount(setting: str) -> int:
    """Spark has checked that it is a number, perhaps with a unit as in "64m" or "64MB"."""
    number = setting.strip().lower().removesuffix("b")
    return int(number.rstrip("kmgtp")) * 1024 ** ("kmgtp".find(number[-1]) + 1)
