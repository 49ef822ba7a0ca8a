"""How often each class is predicted, and how often correctly, over a DataFrame of scores and labels."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.data import arrow, batch_size, columns

_SKIPPING_SETTINGS = "padding_value", "ignore_label"


class ClassCounts(NamedTuple):
    """How often a class is the label, the prediction, and both."""

    true: int
    predicted: int
    correct: int

    def figures(self) -> dict[str, float | None]:
        """Count, precision, recall and F1, which is also the Dice score. A ratio without a divisor is None."""
        parts = {"precision": self.predicted, "recall": self.true, "f1": (self.true + self.predicted) / 2}
        return {"count": self.true, **{name: self.correct / n if n else None for name, n in parts.items()}}


def skipped_labels(criterion: Criterion) -> list[float]:
    """The labels that name no class."""
    settings = [getattr(member, name, None) for member in criterion._members() for name in _SKIPPING_SETTINGS]
    return [-1, *(float(label) for label in settings if label is not None)]


def count_classes(df: DataFrame, criterion: Criterion, input_col: str, target_col: str) -> dict[int, ClassCounts]:
    """For each label that occurs or is predicted, in rows that `evaluate` has accepted. Empty without class scores."""
    if (score_format := criterion._score_format()) is None:
        return {}
    roles, selected = columns.select_roles("evaluate", df, input_col, target_col, None)
    skipped = skipped_labels(criterion)

    def count(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        total = np.zeros((3, 0), np.int64)
        for batch in batches:
            origins = np.zeros(len(batch), int)
            samples = arrow.to_samples("evaluate", roles, batch.columns, origins, lambda _: None, criterion)
            if not samples.is_blank:
                truth, predicted = (
                    values_of(samples.columns[1]).ravel(),
                    values_of(score_format.labels(samples.input)).ravel(),
                )
                kept = ~(np.isin(truth, skipped) | np.isnan(truth))
                sides = [labels[kept & ~np.isnan(labels)].astype(np.int64) for labels in (truth, predicted)]
                total = _add_counts(
                    total, [np.bincount(labels) for labels in (*sides, truth[kept & (truth == predicted)].astype(int))]
                )
        yield total.tobytes()

    total, narrowed = np.zeros((3, 0), np.int64), df.select(*(source.column for source in selected)).toDF("x", "y")
    with batch_size.by_bytes(df.sparkSession, (df, selected)):
        for data in tasks.collect("evaluate", narrowed, count):
            total = _add_counts(total, np.split(np.frombuffer(data, np.int64), 3))
    return {int(label): ClassCounts(*total[:, label].tolist()) for label in np.flatnonzero(total.any(axis=0))}


def _add_counts(total: np.ndarray, rows: list[np.ndarray]) -> np.ndarray:
    total = np.pad(total, ((0, 0), (0, max(*map(len, rows), total.shape[1]) - total.shape[1])))
    for sums, row in zip(total, rows, strict=True):
        sums[: len(row)] += row
    return total
