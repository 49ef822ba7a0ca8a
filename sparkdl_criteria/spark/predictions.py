"""From scores to classes: probabilities, the likeliest label, and how often that is right."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

import sparkdl_criteria as sdc
from sparkdl_criteria.core.sequences import Batch, as_sequences, values_of
from sparkdl_criteria.criteria.engine.labels import LabelReader
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.data import arrow, batch_size, columns

_SKIPPING = "padding_value", "ignore_label"


class Reading(NamedTuple):
    """How a criterion over labels reads its input. Saved Spark ML models store the fields by name."""

    #: "logits", "log_probabilities", "probabilities", or "margins", which give no probabilities.
    scores: str
    index_base: int
    over_time: bool
    #: Whether a sample or step has one label, and not one for each pixel.
    flat: bool

    @classmethod
    def of(cls, criterion: sdc.Criterion) -> "Reading | None":
        """None unless the class with the highest score is the criterion's best guess."""
        if isinstance(criterion, sdc.TimeDistributedMaskCriterion | sdc.TimeDistributedCriterion):
            inner = cls.of(criterion.criterion) if getattr(criterion, "dimension", 2) == 2 else None
            return inner and inner._replace(over_time=True)
        if isinstance(criterion, sdc.MultiCriterion):
            found = {cls.of(part) for part, _ in criterion._parts} - {None}
            return found.pop() if len(found) == 1 else None
        if not isinstance(criterion, LabelReader) or isinstance(criterion, sdc.ClassSimplexCriterion):
            return None
        scores = "margins" if isinstance(criterion, sdc.MultiMarginCriterion) else "logits"
        if isinstance(criterion, sdc.ClassNLLCriterion | sdc.SpatialClassNLLCriterion):
            scores = "log_probabilities" if getattr(criterion, "logProbAsInput", True) else "probabilities"
        return cls(scores, criterion.index_base, False, criterion._plane_axes == ())

    def label_rank(self, rank: int) -> int:
        """The axes of `labels` for scores with so many."""
        return 1 + self.over_time if self.flat else rank - 1

    def labels(self, scores: Batch) -> Batch:
        """The likeliest label as a float, the lowest among equals, and NaN where a score is NaN."""
        values = self.by_class(scores)
        best = np.where(np.isnan(values).any(axis=1), np.nan, values.argmax(axis=1) + self.index_base)
        return as_sequences(scores)._with(best) if self.over_time else best

    def probabilities(self, scores: Batch) -> Batch:
        """In the shape of `scores`, as float64."""
        values = self.by_class(scores).astype(np.float64)
        with np.errstate(all="ignore"):
            if self.scores == "logits":
                values = np.exp(values - values.max(axis=1, keepdims=True))
                values /= values.sum(axis=1, keepdims=True)
            elif self.scores == "log_probabilities":
                values = np.exp(values)
        values = values.reshape(values_of(scores).shape)
        return values if isinstance(scores, np.ndarray) else scores._with(values)

    def centred(self, scores: Batch) -> Batch:
        """Two scores whose difference alone counts, as -m and m. Spark's binary evaluator ranks by the second alone."""
        if self.scores not in ("logits", "margins") or not isinstance(scores, np.ndarray) or scores.shape[1:] != (2,):
            return scores
        with np.errstate(all="ignore"):
            return scores - np.nan_to_num(scores.mean(axis=1, keepdims=True), nan=0, posinf=0, neginf=0)

    def by_class(self, scores: Batch) -> np.ndarray:
        """[samples or steps, classes, ...]"""
        if not (self.over_time or isinstance(scores, np.ndarray)):
            raise ValueError("predict: the rows' scores differ in length, expected one shape; pad or cut the rows")
        values = as_sequences(scores).values if self.over_time else values_of(scores)
        return values.reshape(len(values), math.prod(values.shape[1:])) if self.flat else values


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
