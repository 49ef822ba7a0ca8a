"""On the driver: the form of a model's output, which Spark needs for the schema before any row is run."""

import contextlib
import copy
import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import SCORING
from sparkdl_criteria.core.sequences import Batch, Sequences, values_of
from sparkdl_criteria.core.tables import Activity, leaves, map_leaves
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.shapes import rank_of
from sparkdl_criteria.spark.cluster.cancelling import cancellable
from sparkdl_criteria.spark.data import arrow, columns
from sparkdl_criteria.spark.data.selection import Selection
from sparkdl_criteria.spark.data.step_shapes import reads_empty_sequences
from sparkdl_criteria.training.samples import Roles, Samples

_GUESSED_LENGTH = 32


class OutputForm(NamedTuple):
    """What a model gives for some columns."""

    #: An `ArraySpec`, or a table of them.
    specs: Any
    #: Whether an empty sequence gives an empty result, as it does unless the model pools its steps.
    keeps_empty: bool
    #: The size of the last axis of the first output, if a trial has shown that it is fixed.
    width: int | None = None


def form_of(owner: str, df: DataFrame, model: Layer, selection: Selection) -> OutputForm:
    """Built-in layers state their output. A model with user code is tried on the first row, which takes a small job."""
    specs = selection.input_specs
    if not model._holds_user_code():
        return OutputForm(model._output_spec(specs), not reads_empty_sequences(model))
    if df.isStreaming:
        raise ValueError(
            f"{owner}: the types of this model's output come from a trial on a row, which a stream does not offer; "
            f"call {owner} inside foreachBatch"
        )
    model = copy.deepcopy(model).evaluate()
    if (row := _first_row(owner, df, *selection)) is None:
        return _without_a_row(model, specs)
    with (twice := _beside(row, 1)).naming_rows():
        y = model._call(twice.input, SCORING)[0]
    with_empty, with_longer = (leaves(_tried(model, _beside(row, repeats).input)) for repeats in (0, 2))
    keeps_empty = bool(with_empty) and all(
        isinstance(output, Sequences) and not len(output[1]) for output in with_empty
    )
    has_width = not any(isinstance(output, Sequences) for output in with_longer)
    return OutputForm(map_leaves(_spec_of, y), keeps_empty, values_of(leaves(y)[0]).shape[-1] if has_width else None)


def _beside(row: Samples, repeats: int) -> Samples:
    """The row, and a second whose arrays are those of the first so many times over."""
    doubled: list[Batch] = [
        Sequences(np.concatenate([column.values] * (1 + repeats)), [len(column.values), repeats * len(column.values)])
        if isinstance(column, Sequences)
        else np.repeat(column, 2)
        for column in row.columns
    ]
    return Samples(row.roles, doubled, np.repeat(row.origins, 2))


def _tried(model: Layer, x: Activity) -> "Activity | None":
    """The output for a made-up input, or None if the model does not take it."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return model._call(x, SCORING)[0]
    return None


def _first_row(owner: str, df: DataFrame, roles: Roles, sources: list[columns.Numeric]) -> Samples | None:
    """The first row that has no null and no empty array."""
    names = [f"c{k}" for k in range(len(sources))]
    rows = df.select(*(source.column for source in sources), sql.monotonically_increasing_id()).toDF(*names, "origin")
    for name, source in zip(names, sources, strict=True):
        numbers = source._replace(column=sql.col(name)).numbers
        rows = rows.where(sql.size(numbers) > 0 if source.depth and not source.is_sparse else numbers.isNotNull())
    with cancellable(df.sparkSession):
        found = rows.limit(1).collect()
    if not found:
        return None
    *cells, origin = found[0]
    arrays = [
        pa.array([cell.asDict()], arrow.VECTOR_FIELDS)
        if source.is_sparse
        else pa.array([cell]).cast(arrow.type_of(source.dtype, source.depth))
        for cell, source in zip(cells, sources, strict=True)
    ]
    return arrow.to_samples(owner, roles, arrays, np.array([origin]), lambda _: None)


def _without_a_row(model: Layer, specs: Any) -> OutputForm:
    """Try rows of ones, as wide as the inputs of the first weights. If none will do, guess a vector of floats."""
    widths = dict.fromkeys(parameter.shape[1] for parameter in model._parameters() if len(parameter.shape) > 1)
    for width, channels_first in itertools.product([*list(widths)[:2], 1], (False, True)):

        def ones(spec: ArraySpec, width: int = width, channels_first: bool = channels_first) -> np.ndarray:
            shape = [width, *[_GUESSED_LENGTH] * (spec.rank - 2)][: spec.rank - 1]
            return np.ones((2, *(shape if channels_first else shape[::-1])), spec.dtype)

        if (y := _tried(model, map_leaves(ones, specs))) is not None:
            return OutputForm(map_leaves(_spec_of, y), False, values_of(leaves(y)[0]).shape[-1])
    return OutputForm(ArraySpec(2, checks.FLOAT32), False)


def _spec_of(output: Batch) -> ArraySpec:
    dtype = values_of(output).dtype
    return ArraySpec(rank_of(output), np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(np.int64))
