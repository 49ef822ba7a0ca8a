"""From scores to classes: probabilities, the likeliest label, and how often that is right."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

import sparkdl_criteria as sdc
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.criteria.engine.scores import ScoreFormat
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.data import arrow, batch_size, columns

_SKIPPING = "padding_value", "ignore_label"


class Reading(ScoreFormat):
    @classmethod
    def of(cls, criterion: sdc.Criterion) -> "Reading | None":
        found = criterion._score_format()
        return found and cls(*found)


class ClassCounts(NamedTuple):
    """How often a class is the label, the guess, and both."""

    true: int
    guessed: int
    right: int

    def figures(self) -> dict[str, Any]:
        """A share of nothing is None. F1 is also the Dice score."""
        parts = {"precision": self.guessed, "recall": self.true, "f1": (self.true + self.guessed) / 2}
        return {"count": self.true} | {name: self.right / whole if whole else None for name, whole in parts.items()}


def skipped_labels(criterion: sdc.Criterion) -> list[float]:
    """Those that name no class."""
    settings = [getattr(member, name, None) for member in criterion._members() for name in _SKIPPING]
    return [-1, *(float(label) for label in settings if label is not None)]


def count_classes(df: DataFrame, criterion: sdc.Criterion, input_col: str, target_col: str) -> dict[int, ClassCounts]:
    """For each label that occurs or is guessed, in rows that `evaluate` has accepted. Empty for other criteria."""
    if (reading := Reading.of(criterion)) is None:
        return {}
    roles, selected = columns.select_roles("evaluate", df, input_col, target_col, None)
    skipped = skipped_labels(criterion)

    def count(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        total = np.zeros((3, 0), np.int64)
        for batch in batches:
            origins = np.zeros(len(batch), int)
            samples = arrow.to_samples("evaluate", roles, batch.columns, origins, lambda _: None, criterion)
            if not samples.is_blank:
                truth, guess = values_of(samples.columns[1]).ravel(), values_of(reading.labels(samples.input)).ravel()
                kept = ~(np.isin(truth, skipped) | np.isnan(truth))
                sides = [own[kept & ~np.isnan(own)].astype(np.int64) for own in (truth, guess)]
                total = _added(
                    total, [np.bincount(own) for own in (*sides, truth[kept & (truth == guess)].astype(int))]
                )
        yield total.tobytes()

    total, narrowed = np.zeros((3, 0), np.int64), df.select(*(own.column for own in selected)).toDF("x", "y")
    with batch_size.by_bytes(df.sparkSession, (df, selected)):
        for data in tasks.collect("evaluate", narrowed, count):
            total = _added(total, np.split(np.frombuffer(data, np.int64), 3))
    return {int(label): ClassCounts(*total[:, label].tolist()) for label in np.flatnonzero(total.any(axis=0))}


def _added(total: np.ndarray, rows: list[np.ndarray]) -> np.ndarray:
    total = np.pad(total, ((0, 0), (0, max(*map(len, rows), total.shape[1]) - total.shape[1])))
    for sums, row in zip(total, rows, strict=True):
        sums[: len(row)] += row
    return total
