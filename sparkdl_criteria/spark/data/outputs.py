"""On the driver: the form of a model's output, which Spark needs for the schema before any row is run."""

import contextlib
import copy
import warnings
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Batch, Sequences, values_of
from sparkdl_criteria.core.tables import leaves, map_leaves
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.shapes import rank_of
from sparkdl_criteria.spark.cluster.cancelling import cancellable
from sparkdl_criteria.spark.data import arrow, columns
from sparkdl_criteria.training.loop import SCORING
from sparkdl_criteria.training.samples import Roles, Samples


class OutputForm(NamedTuple):
    """What a model gives for some columns."""

    #: An `ArraySpec`, or a table of them.
    specs: Any
    #: Whether an empty sequence gives an empty result, as it does unless the model pools its steps.
    keeps_empty: bool
    #: The size of the last axis of the first output, if a trial has shown that it is fixed.
    width: int | None = None


def form_of(owner: str, df: DataFrame, model: Layer, roles: Roles, sources: list[columns.Numeric]) -> OutputForm:
    """Built-in layers state their output. A model with user code is tried on the first row, which takes a small job."""
    specs = columns.input_specs(roles, sources)
    if not model._holds_user_code():
        return OutputForm(model._output_spec(specs), not model._pools_steps)
    if df.isStreaming:
        raise ValueError(
            f"{owner}: the types of this model's output come from a trial on a row, which a stream does not offer; "
            f"call {owner} inside foreachBatch"
        )
    if (row := _first_row(owner, df, roles, sources)) is None:
        return _without_a_row(model, specs)
    model = copy.deepcopy(model).evaluate()
    with row.naming_rows():
        y = model._call(row.input, SCORING)[0]
    keeps_empty = False
    with contextlib.suppress(ValueError, TypeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with_empty = Samples(roles, list(map(_with_empty_row, row.columns)), np.repeat(row.origins, 2))
        outputs = leaves(model._call(with_empty.input, SCORING)[0])
        keeps_empty = all(isinstance(output, Sequences) and not len(output[1]) for output in outputs)
    first = values_of(leaves(y)[0])
    return OutputForm(map_leaves(_spec_of, y), keeps_empty, None if keeps_empty else first.shape[-1])


def _first_row(owner: str, df: DataFrame, roles: Roles, sources: list[columns.Numeric]) -> Samples | None:
    """The first row that has no null and no empty array."""
    names = [f"c{k}" for k in range(len(sources))]
    rows = df.select(*(source.column for source in sources), sql.monotonically_increasing_id()).toDF(*names, "origin")
    for name, source in zip(names, sources, strict=True):
        rows = rows.where(sql.size(name) > 0 if source.depth else sql.isnotnull(name))
    with cancellable(df.sparkSession):
        found = rows.limit(1).collect()
    if not found:
        return None
    *cells, origin = found[0]
    arrays = [
        pa.array([cell]).cast(arrow.type_of(source.dtype, source.depth))
        for cell, source in zip(cells, sources, strict=True)
    ]
    return arrow.to_samples(owner, roles, arrays, np.array([origin]), lambda _: None)


def _without_a_row(model: Layer, specs: Any) -> OutputForm:
    """Without a row to try, a row of ones often does. If not, the guess is a vector of floats."""
    ones = map_leaves(lambda spec: np.ones((1,) * spec.rank, spec.dtype), specs)
    try:
        return OutputForm(map_leaves(_spec_of, copy.deepcopy(model).evaluate()._call(ones, SCORING)[0]), False)
    except (ValueError, TypeError):
        return OutputForm(ArraySpec(2, checks.FLOAT32), False)


def _with_empty_row(column: Batch) -> Batch:
    return Sequences(column.values, [len(column.values), 0]) if isinstance(column, Sequences) else np.repeat(column, 2)


def _spec_of(output: Batch) -> ArraySpec:
    dtype = values_of(output).dtype
    return ArraySpec(rank_of(output), np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(np.int64))
