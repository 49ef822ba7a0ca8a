"""The rows to train on and those to score."""

from typing import NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql


class Split(NamedTuple):
    """Each side alone, and both for a pass that counts."""

    training: DataFrame
    held_out: DataFrame
    #: With the boolean column `held_out`.
    both: DataFrame


def given(training: DataFrame, held_out: DataFrame) -> Split:
    """For two DataFrames with the same columns."""
    both = training.withColumn("held_out", sql.lit(False)).union(held_out.withColumn("held_out", sql.lit(True)))
    return Split(training, held_out, both)


def tenth(rows: DataFrame, column: str) -> Split:
    """Split by a hash of a column, so that duplicates are never on both sides."""
    is_held_out = sql.pmod(sql.xxhash64(column), sql.lit(10)) == 0
    return Split(rows.where(~is_held_out), rows.where(is_held_out), rows.withColumn("held_out", is_held_out))
