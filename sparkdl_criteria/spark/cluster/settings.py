"""Reading and changing a session's settings. All of the package does so here, because a runtime may refuse.

Databricks' serverless and shared clusters raise CONFIG_NOT_AVAILABLE for most settings, even if `get` has a default. A
refusal's type depends on the runtime and on its client library, so any exception counts as one. If the session itself
is broken, the job that follows says so.
"""

import contextlib
import threading
from collections.abc import Iterator

from pyspark.sql import SparkSession

_lock = threading.Lock()
#: For a session and a key, the user's value and the limits that calls in any thread have set over it.
_limits: dict[tuple[int, str], tuple[str | None, list[int]]] = {}


def setting(spark: SparkSession, key: str) -> str | None:
    """The value of a setting, or None if it is not set or the runtime does not tell."""
    try:
        return spark.conf.get(key, None)
    except Exception:
        return None


def task_cpus(spark: SparkSession) -> float:
    """The cores of a task, 1 unless the session says otherwise. From Spark 4.3 this may be a fraction, such as 0.5."""
    return float(setting(spark, "spark.task.cpus") or 1)


def set_default(spark: SparkSession, key: str, value: bool | int | str) -> None:
    """Change a setting for the rest of the session, unless the user has set it or the runtime refuses."""
    with contextlib.suppress(Exception):
        if spark.conf.get(key, None) is None:
            spark.conf.set(key, value)


@contextlib.contextmanager
def at_most(spark: SparkSession, key: str, limit: int) -> Iterator[None]:
    """Within the block a setting is `limit`, unless the user or another call wants less, or the runtime refuses."""
    entry = None
    # A setting that cannot be read is left alone, since it could not be restored.
    with _lock, contextlib.suppress(Exception):
        entry = _limits.setdefault((id(spark), key), (spark.conf.get(key, None), []))
        entry[1].append(limit)
        _apply(spark, key, *entry)
    try:
        yield
    finally:
        if entry:
            before, limits = entry
            with _lock, contextlib.suppress(Exception):  # If the session has stopped, let the error that says why pass.
                limits.remove(limit)
                if not limits:
                    del _limits[id(spark), key]
                _apply(spark, key, before, limits)


def _apply(spark: SparkSession, key: str, before: str | None, limits: list[int]) -> None:
    if limits and not (before is not None and 0 < _amount(before) <= min(limits)):
        spark.conf.set(key, str(min(limits)))
    elif before is None:
        spark.conf.unset(key)
    else:
        spark.conf.set(key, before)


def _amount(value: str) -> int:
    """Parse a number that Spark has validated. It may have a unit, as in "64m" or "64MB"."""
    number = value.strip().lower().removesuffix("b")
    return int(number.rstrip("kmgtp")) * 1024 ** ("kmgtp".find(number[-1]) + 1)
