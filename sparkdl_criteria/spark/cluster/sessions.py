"""Facts about a Spark session, as far as its runtime tells them."""

import contextlib
import re

from pyspark.sql import DataFrame, SparkSession

from sparkdl_criteria.spark.cluster.settings import at_most, setting

_LEAF_PARALLELISM = "spark.sql.leafNodeDefaultParallelism"


def is_connect(spark: SparkSession) -> bool:
    """Whether this process is a Spark Connect client, which may run on another machine than the driver."""
    return any(cls.__module__.startswith("pyspark.sql.connect") for cls in type(spark).__mro__)


def master_url(spark: SparkSession) -> str:
    """The setting `spark.master`, or "" if the session does not tell."""
    return setting(spark, "spark.master") or ""


def is_local(spark: SparkSession) -> bool:
    """Whether Spark runs in local mode, with no executors apart from the driver."""
    return master_url(spark).partition("[")[0] == "local"


def default_splits(spark: SparkSession) -> int | None:
    """The number of cores that Spark has now (on a cluster at least two), read from how it would split a range.

    None if a setting fixes the number of splits, or if the runtime shows no such plan.
    """
    if setting(spark, "spark.default.parallelism") or setting(spark, _LEAF_PARALLELISM):
        return None
    try:
        return int(re.findall(r"splits=(\d+)", spark.sql("EXPLAIN SELECT * FROM range(1)").collect()[0][0])[0])
    except Exception:  # The statement may be refused, and another engine prints another plan.
        return None


def steady_splits(spark: SparkSession) -> contextlib.AbstractContextManager[None]:
    """Keep the partitions of files the same while executors come and go.

    A seeded `rand` or `randomSplit` draws per partition, so other partitions would give a retry other rows.
    """
    if is_local(spark) or not (splits := default_splits(spark)):
        return contextlib.nullcontext()
    return at_most(spark, _LEAF_PARALLELISM, splits)


def cached(df: DataFrame) -> DataFrame:
    """`df.cache()`, or `df` on a runtime without a cache, such as Databricks' serverless one."""
    with contextlib.suppress(Exception):
        df.cache()
    return df


def uncache(df: DataFrame) -> None:
    """Undo `cached`."""
    with contextlib.suppress(Exception):
        df.unpersist()
