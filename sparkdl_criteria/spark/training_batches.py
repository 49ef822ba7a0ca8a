"""Shuffling rows into the batches that `fit` would form, so that `evaluate` can score each batch in one task."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql

from sparkdl_criteria.core.sequences import offsets_of
from sparkdl_criteria.spark import sharding
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.training.batching import scoring_positions
from sparkdl_criteria.training.store import SHARDS


def shuffled(
    df: DataFrame, selected: list[columns.Numeric], others: list[Column], has_weights: bool, batch_size: int
) -> DataFrame:
    """The selected columns and the `others`, then each row's origin and its batch. A batch's rows are adjacent."""
    rows, sizes = sharding.with_hashes(df, selected, "c", 0, has_weights, *others), np.zeros(SHARDS, np.int64)
    for shard, size in rows.groupBy("shard").count().collect():
        sizes[shard] = size
    starts, data = offsets_of(sizes), rows.columns[3:]
    total = max(int(starts[-1]), 1)

    def add_positions(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            numbers = starts[batch["shard"].to_numpy()] + batch["position"].to_numpy() - 1
            # A DataFrame that is random may have more rows by now.
            positions = scoring_positions(np.minimum(numbers, total - 1), total)
            yield pa.RecordBatch.from_arrays([*batch.columns[:-1], pa.array(positions)], batch.schema.names)

    # Rows are numbered by hash, as in `Placement`. Equal rows may still differ in their other columns.
    in_shard = Window.partitionBy("shard").orderBy("hash", *data[len(selected) :])
    numbered = rows.withColumn("position", sql.row_number().over(in_shard).cast("long"))
    placed = numbered.mapInArrow(add_positions, numbered.schema)
    batched = placed.withColumn("batch", sql.expr(f"position DIV {min(batch_size, total)}"))
    return batched.repartition("batch").sortWithinPartitions("position").select(*data, "origin", "batch")


def of_task(arrow_batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Each batch of a partition of `shuffled` in one piece, with the origins of its rows."""

    def pieces() -> Iterator[pa.RecordBatch]:
        for rows in arrow_batches:
            starts = np.flatnonzero(np.diff(rows["batch"].to_numpy(), prepend=-1)).tolist()
            yield from (rows[start:end] for start, end in itertools.pairwise([*starts, len(rows)]))

    for _, parts in itertools.groupby(pieces(), lambda piece: piece["batch"][0].as_py()):
        (batch,) = pa.Table.from_batches(list(parts)).combine_chunks().to_batches()
        yield batch, batch["origin"].to_numpy()
