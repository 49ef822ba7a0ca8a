"""A model's output, or a criterion's loss, as a new column."""

import copy
from collections.abc import Sequence

import numpy as np
from pyspark.sql import DataFrame

from sparkdl_criteria.criteria.base import Criterion, checked_criterion
from sparkdl_criteria.layers.base import Layer, checked_layer
from sparkdl_criteria.runtime import checks
from sparkdl_criteria.spark import columns
from sparkdl_criteria.spark.append import NewColumn, append
from sparkdl_criteria.training.loop import SCORING
from sparkdl_criteria.training.samples import Roles, Samples


def predict(df: DataFrame, model: Layer, input_col: str = "features", output_col: str = "prediction") -> DataFrame:
    """`df` with the output of `model` for each row, dropout switched off. As always in Spark, it runs when used."""
    columns.checked_frame("predict", "df", df)
    model = copy.deepcopy(checked_layer("predict", "model", model)).evaluate()
    source = columns.numeric("predict", df, "input_col", input_col)
    rank, dtype = model._output_type(source.depth + 1, source.dtype)
    output = NewColumn(output_col, dtype, rank - 1, lambda samples: model._forward(samples.input, SCORING)[0])
    return append("predict", df, Roles(input_col), [source], output)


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

    return append("with_loss", df, roles, sources, NewColumn(output_col, checks.FLOAT64, 0, losses))
