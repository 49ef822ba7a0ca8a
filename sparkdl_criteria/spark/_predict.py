"""A model's output, or a criterion's loss, as a new column."""

import copy
from collections.abc import Sequence

import numpy as np
from pyspark.sql import DataFrame

from sparkdl_criteria.criteria.base import Criterion, checked_criterion
from sparkdl_criteria.layers.base import Kind, Layer, checked_layer
from sparkdl_criteria.runtime import checks
from sparkdl_criteria.spark import columns
from sparkdl_criteria.spark.append import NewColumns, append
from sparkdl_criteria.training.loop import SCORING
from sparkdl_criteria.training.samples import Samples


def predict(
    df: DataFrame,
    model: Layer,
    input_col: str | Sequence[str] = "features",
    output_col: str | Sequence[str] = "prediction",
) -> DataFrame:
    """`df` with the output of `model` for each row, dropout switched off. As always in Spark, it runs when used.

    A model that takes or gives a table has a list of columns in its place.
    """
    columns.checked_frame("predict", "df", df)
    model = copy.deepcopy(checked_layer("predict", "model", model)).evaluate()
    roles, sources = columns.select_roles("predict", df, input_col, None, None)
    kinds = model._output_kind(columns.input_kinds(roles, sources))
    output = NewColumns(output_col, kinds, lambda samples: model._call(samples.input, SCORING)[0])
    return append("predict", df, roles, sources, output)


def with_loss(
    df: DataFrame,
    criterion: Criterion,
    input_col: str | Sequence[str] = "prediction",
    target_col: str | Sequence[str] | None = "label",
    output_col: str = "loss",
) -> DataFrame:
    """`df` with the loss that each row would have alone. Sort by it to find the worst rows."""
    columns.checked_frame("with_loss", "df", df)
    checked_criterion("with_loss", criterion)
    roles, sources = columns.select_roles("with_loss", df, input_col, target_col, None)

    def losses(samples: Samples) -> np.ndarray:
        rows = len(samples.origins)
        work = samples.bind(criterion, samples.input, np.arange(rows))
        work.run()
        return work.totals._group_losses(work.group_offsets())

    return append("with_loss", df, roles, sources, NewColumns(output_col, Kind(1, checks.FLOAT64), losses))
