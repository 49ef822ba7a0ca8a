"""Finding the shape of a column's steps, which Arrow does not show for a batch that has only empty sequences.

A model that pools over time gives zeros for such rows, and must know how many. The first layer that has a size
usually tells. Otherwise a small job looks for a row with a step.
"""

from typing import Any

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch
from sparkdl_criteria.core.tables import Activity, map_leaves
from sparkdl_criteria.layers.activations import _Activation
from sparkdl_criteria.layers.along_axis import AlongAxis
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.branches import ParallelTable
from sparkdl_criteria.layers.containers import Sequential
from sparkdl_criteria.layers.dropout import Dropout
from sparkdl_criteria.layers.repeat import RepeatOverTime
from sparkdl_criteria.layers.time_distributed import TimeDistributed
from sparkdl_criteria.spark.cluster.cancelling import cancellable
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.selection import Selection

#: The settings in which built-in layers state the size of their input's last axis.
_SIZE_SETTINGS = ("input_size", "input_frame_size", "hidden_size")
_Shape = tuple[int, ...]


class _WithStepShapes(Layer):
    """Scores with `model`, after it has given their steps' shape to the columns that have no steps."""

    _takes_tables = _takes_sparse = True

    def __init__(self, model: Layer, shapes: list[_Shape | None]) -> None:
        self.model, self.shapes = model, shapes

    def _inner_layers(self) -> list[Layer]:
        return [self.model]

    def _forward(self, x: Activity, context: Context) -> tuple[Activity, object]:
        shapes = iter(self.shapes)

        def shaped(column: Batch) -> Batch:
            if (shape := next(shapes)) and isinstance(column, np.ndarray) and column.shape[1] == 0:
                return column.reshape(len(column), 0, *shape)
            return column

        return self.model._call(map_leaves(shaped, x), context)


def reads_empty_sequences(model: Layer) -> bool:
    """Whether a row that has an empty sequence may give an output that is not empty."""
    if isinstance(model, AlongAxis | RepeatOverTime):
        return isinstance(model, RepeatOverTime) or not model._keeps_steps
    return not isinstance(model, TimeDistributed) and any(map(reads_empty_sequences, model._child_members()))


def with_step_shapes(df: DataFrame, model: Layer, selection: Selection) -> Layer:
    """On the driver: the model to score `df` with."""
    if not reads_empty_sequences(model):
        return model
    shapes: list[_Shape | None] = []
    for path, source in zip(_paths(selection.roles.input), selection.sources, strict=False):
        if source.depth == 2 and (size := _stated_size(model, path)):
            shapes.append((size,))
        else:
            shapes.append(_first_step_shape(df, source) if source.depth > 1 and not df.isStreaming else None)
    return _WithStepShapes(model, shapes) if any(shapes) else model


def _paths(role: Any) -> list[tuple[int, ...]]:
    """For each column, the indices that lead to it in the table."""
    if isinstance(role, str):
        return [()]
    return [(k, *path) for k, member in enumerate(role) for path in _paths(member)]


def _stated_size(layer: Layer, path: tuple[int, ...]) -> int | None:
    """The number of features that `layer` needs in that member of its input, if its settings tell."""
    if layer._runs_user_code:
        return None
    inner = layer._inner_layers()
    if isinstance(layer, Sequential):
        inner = [member for member in inner if not _keeps_features(member)][:1]
    elif isinstance(layer, ParallelTable):
        return _stated_size(inner[path[0]], path[1:]) if path and path[0] < len(inner) else None
    sizes = (_stated_size(member, path) for member in inner) if inner else map(vars(layer).get, _SIZE_SETTINGS)
    return next(filter(None, sizes), None)


def _keeps_features(layer: Layer) -> bool:
    return isinstance(layer, _Activation | Dropout) or (isinstance(layer, AlongAxis) and layer._pools_steps)


def _first_step_shape(df: DataFrame, source: columns.Numeric) -> _Shape | None:
    with cancellable(df.sparkSession):
        rows = df.select(sql.get(source.column, 0).alias("step")).where(sql.isnotnull("step")).limit(1).collect()
    shape, step = [], rows[0].step if rows else None
    while isinstance(step, list):
        shape.append(len(step))
        step = step[0] if step else None
    return tuple(shape) if len(shape) == source.depth - 1 else None
