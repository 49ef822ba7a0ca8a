"""The loss of a whole DataFrame."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparkdl_criteria.criteria.base import Criterion, checked_criterion
from sparkdl_criteria.criteria.totals import StepLoss, Totals
from sparkdl_criteria.spark import arrow, columns, tasks
from sparkdl_criteria.training.loop import score


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found."""

    #: The criterion's `forward` on all rows at once.
    loss: float
    rows: int
    #: Loss and count of each time step; empty unless the criterion is time-distributed.
    per_step: list[StepLoss] = dataclasses.field(repr=False)
    #: Adds to the totals of other data.
    totals: Totals = dataclasses.field(repr=False, compare=False)


def evaluate(
    df: DataFrame,
    criterion: Criterion,
    input_col: str | Sequence[str] = "prediction",
    target_col: str | Sequence[str] | None = "label",
    weight_col: str | None = None,
) -> Evaluation:
    """Score `input_col` against `target_col`, a sample to a row. The result does not depend on the partitions.

    A row of weight 2 in `weight_col` counts as that row twice. A criterion that takes a table takes a list of columns.
    """
    columns.checked_frame("evaluate", "df", df)
    checked_criterion("evaluate", criterion)._require_additive("evaluate")
    roles, selected = columns.select_roles("evaluate", df, input_col, target_col, weight_col)

    def add_up(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        totals, rows = Totals(), 0
        for batch in batches:
            origins = arrow.origins(tasks.context().partitionId(), rows, len(batch))
            totals += score(arrow.to_samples("evaluate", roles, batch.columns, origins), criterion)
            rows += len(batch)
        yield np.append(totals._encode(), rows).tobytes()

    chosen = df.select(*(own.column.alias(f"c{k}") for k, own in enumerate(selected)))
    parts = [np.frombuffer(data) for data in tasks.collect("evaluate", chosen, add_up)]
    totals = sum((Totals._decode(part[:-1]) for part in parts), Totals())
    return Evaluation(totals.loss, sum(int(part[-1]) for part in parts), totals.per_step, totals)
