"""The DataFrame that the workers of `fit` read: each row with its hash, in the partition of its worker."""

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.training.store import SHARD_BITS, SHARDS


def with_hashes(
    df: DataFrame,
    selected: list[columns.Numeric],
    prefix: str,
    first_shard: int,
    skips_absent: bool = False,
    *others: Column,
) -> DataFrame:
    """Rows with a shard and a hash that follow from their content alone, and their origin for error messages.

    `skips_absent` drops those whose last selected column, the weight, is 0. `others` come along without being hashed.
    """
    data = [numeric.column for numeric in selected]
    # Spark's hash does not see where one array ends and the next begins, so the lengths are hashed too.
    content = sql.xxhash64(*data, *(sql.size(numeric.numbers) for numeric in selected if numeric.depth))
    rows = df.select(
        (sql.shiftrightunsigned(content, 64 - SHARD_BITS) + first_shard).alias("shard"),
        sql.monotonically_increasing_id().alias("origin"),
        content.alias("hash"),
        *(column.alias(f"{prefix}{k}") for k, column in enumerate([*data, *others])),
    )
    return rows.where(~sql.col(f"{prefix}{len(data) - 1}").cast("double").eqNullSafe(0.0)) if skips_absent else rows


def by_worker(rows: DataFrame, workers: int, virtual_workers: int | None) -> DataFrame:
    """Partition k has the rows of worker k. A virtual worker has a range of shards, a worker a range of those."""
    if workers == 1:
        return rows.repartition(1, "shard")
    parts = virtual_workers or workers
    # Spark partitions by hash(key) mod workers, so find a key that leads to each partition.
    key_of = {partition: key for key, partition in enumerate((int_hashes(30 * workers + 1) % workers).tolist())}
    keys = ", ".join(str(key_of[part * workers // parts]) for part in range(parts))
    return rows.repartition(workers, sql.expr(f"array({keys})[int(shard % {SHARDS} * {parts} DIV {SHARDS})]"))


def int_hashes(count: int) -> np.ndarray:
    """Spark's `hash` of the first integers, without a query. It is Murmur3 with seed 42, fixed by bucketed tables."""

    def rotated(bits: np.ndarray, by: int) -> np.ndarray:
        return bits << by | bits >> (32 - by)

    bits = rotated(np.arange(count, dtype=np.uint32) * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
    bits = (rotated(bits ^ 42, 13) * 5 + np.uint32(0xE6546B64)) ^ 4
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return bits.view(np.int32)
