"""Arrow batches of a few megabytes, however wide the rows are. By default Spark sends up to 10,000 rows at once."""

import contextlib
import re
from collections.abc import Iterator

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkdl_criteria.spark.cluster.cancelling import cancellable
from sparkdl_criteria.spark.cluster.settings import at_most
from sparkdl_criteria.spark.data.columns import Numeric

_BYTES, _ROWS = "spark.sql.execution.arrow.maxBytesPerBatch", "spark.sql.execution.arrow.maxRecordsPerBatch"
_BATCH_BYTES = 1 << 22
_SAMPLED_ROWS = 100


@contextlib.contextmanager
def by_bytes(spark: SparkSession, *sources: tuple[DataFrame, list[Numeric]]) -> Iterator[None]:
    """Limit the batches of the jobs in the block, which send `sources` to Python. Then restore the settings."""
    if tuple(map(int, re.findall(r"\d+", spark.version)[:2])) >= (4, 1):
        with at_most(spark, _BYTES, _BATCH_BYTES):
            yield
        return
    # Earlier releases count only rows for mapInArrow, so the size of a row is estimated from the first rows.
    with at_most(spark, _ROWS, 4), cancellable(spark):
        widest = max(_widest_row(*source) for source in sources)
    with at_most(spark, _ROWS, min(max(_BATCH_BYTES // widest, 1), 10_000)):
        yield


def _widest_row(df: DataFrame, selected: list[Numeric]) -> int:
    if not any(source.depth for source in selected):
        return 1
    size = sum((_count(source.numbers, source.depth) * source.dtype.itemsize for source in selected), sql.lit(1))
    return max((row[0] for row in df.select(size).limit(_SAMPLED_ROWS).collect()), default=1)


def _count(column: Column, depth: int) -> Column:
    """How many numbers a cell holds, taking the first inner array as typical."""
    if not depth:
        return sql.lit(1).cast("long")
    return sql.greatest(sql.size(column), sql.lit(0)) * _count(sql.when(sql.size(column) > 0, column[0]), depth - 1)
