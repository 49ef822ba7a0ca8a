"""A model's output, or a criterion's loss, as a new column."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from pyspark.sql import DataFrame

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion
from sparkdl_criteria.layers.base import ArraySpec, Layer, checked_layer
from sparkdl_criteria.layers.branches import Identity
from sparkdl_criteria.spark import survey
from sparkdl_criteria.spark.cluster import worker_warnings
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.append import NewColumns, append
from sparkdl_criteria.training.loop import SCORING
from sparkdl_criteria.training.samples import Samples


def predict(
    df: DataFrame,
    model: Layer,
    input_col: str | Sequence[str] = "features",
    output_col: str | Sequence[str] = "prediction",
    *,
    criterion: Criterion | None = None,
    top_k: int | None = None,
    score_col: str | None = None,
) -> DataFrame:
    """`df` with the output of `model` for each row, dropout switched off. As always in Spark, it runs when used.

    A model that takes or gives a table has a list of columns in its place.

    With a `criterion` that is or holds a `LinearCrossEntropyCriterion`, the output is the `top_k` likeliest labels (by
    default one) along a last axis, the likeliest first. `score_col` then gets their log-probabilities.
    """
    columns.checked_frame("predict", "df", df)
    model = copy.deepcopy(checked_layer("predict", "model", model)).evaluate()
    roles, sources = columns.select_roles("predict", df, input_col, None, None)
    kinds = model._output_spec(columns.input_specs(roles, sources))
    output = NewColumns(
        output_col, kinds, lambda samples: model._call(samples.input, SCORING)[0], keeps_empty=not model._pools_steps
    )
    if criterion is not None:
        output = _decoded(output, checked_criterion("predict", criterion), top_k, score_col)
    elif top_k is not None or score_col is not None:
        raise ValueError(
            "predict: top_k and score_col need a LinearCrossEntropyCriterion; pass criterion=run.criterion"
        )
    return append("predict", df, roles, sources, output)


def _decoded(hidden: NewColumns, criterion: Criterion, top_k: int | None, score_col: str | None) -> NewColumns:
    """The columns of labels, and perhaps of their scores, that `criterion` makes of the model's output."""
    decoder = copy.deepcopy(criterion._decoder("predict"))
    classes, count = decoder._ranked_classes(), 1 if score_col is None else 2
    if not classes and (top_k is not None or score_col is not None):
        raise ValueError(f"predict: {decoder._name} gives only the likeliest labels; leave out top_k and score_col")
    k = checks.whole_number("predict", "top_k", 1 if top_k is None else top_k, 1, classes or 1)
    if isinstance(hidden.kinds, list):
        raise TypeError("predict: the model gives a table, expected the one array that the criterion reads")
    labels = ArraySpec(hidden.kinds.rank if classes else hidden.kinds.rank - 1, np.dtype(np.int64))
    scores = (decoder._output_layer() or Identity())._output_spec(hidden.kinds)

    def decode(samples: Samples) -> list[Any]:
        states = hidden.compute(samples)
        try:
            return list(decoder._top_k(states, k)[:count]) if classes else [decoder.decode(states)]
        except checks.BadShape as error:
            error.source = "model"
            raise

    names = [hidden.names, score_col]
    return NewColumns(names[:count], [labels, scores][:count], decode, keeps_empty=hidden.keeps_empty)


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
    forwarding, check = worker_warnings.lazy_forwarding(df.sparkSession), survey.of_targets(criterion)

    def losses(samples: Samples) -> np.ndarray:
        rows = len(samples.origins)
        with forwarding():
            work = samples.bind(criterion, samples.input, np.arange(rows))
            work.run()
            check.add(samples)
            if warning := check.warning():
                warn(warning)
        return work.totals._group_losses(work.group_offsets())

    return append(
        "with_loss", df, roles, sources, NewColumns(output_col, ArraySpec(1, checks.FLOAT64), losses, criterion)
    )
