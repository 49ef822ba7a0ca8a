"""A model's output as a new column."""

import copy
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, types

from sparkdl_criteria.layers.base import Layer, checked_layer
from sparkdl_criteria.runtime import threads
from sparkdl_criteria.spark import arrow, columns, tasks
from sparkdl_criteria.training.loop import SCORING
from sparkdl_criteria.training.samples import Roles, Samples


def predict(df: DataFrame, model: Layer, input_col: str = "features", output_col: str = "prediction") -> DataFrame:
    """`df` with the output of `model` for each row, dropout switched off. As always in Spark, it runs when used."""
    columns.checked_frame("predict", "df", df)
    model = copy.deepcopy(checked_layer("predict", "model", model)).evaluate()
    source = columns.numeric("predict", df, "input_col", input_col)
    if not isinstance(output_col, str):
        raise TypeError(f"predict: output_col is {output_col!r:.60}, expected a name for the new column")
    if output_col.lower() in (name.lower() for name in df.columns):
        raise ValueError(f"predict: there is already a column {output_col!r}; drop it or pass another output_col")
    rank, dtype = model._output_type(source.depth + 1, source.dtype)
    element = {"float32": types.FloatType(), "float64": types.DoubleType()}.get(dtype.name, types.LongType())
    fields = [*df.schema.fields, types.StructField(output_col, columns.nested(element, rank - 1))]
    # Positions stand in for the names, which may repeat or hold dots.
    names = [f"c{k}" for k in range(len(fields))]
    schema = [
        types.StructField(name, own.dataType, own.nullable, own.metadata)
        for name, own in zip(names, fields, strict=True)
    ]

    def add_output(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        output_type, rows = pa.from_numpy_dtype(dtype), 0
        for _ in range(rank - 1):
            output_type = pa.list_(output_type)
        with threads.limited_to(tasks.context().cpus()):
            for batch in batches:
                origins, start = arrow.origins(tasks.context().partitionId(), rows, len(batch)), 0
                for piece in arrow.to_samples("predict", Roles(input_col), batch.columns[-1:], origins).pieces():
                    kept = batch.slice(start, len(piece.origins)).columns[:-1]
                    yield pa.RecordBatch.from_arrays([*kept, _output(model, piece, output_type)], names)
                    start += len(piece.origins)
                rows += len(batch)

    extended = df.select("*", source.column).toDF(*names)
    return extended.mapInArrow(add_output, types.StructType(schema)).toDF(*(field.name for field in fields))


def _output(model: Layer, samples: Samples, output_type: pa.DataType) -> pa.Array:
    if samples.is_blank:
        return pa.ListArray.from_arrays(
            np.zeros(len(samples.origins) + 1, np.int32), pa.array([], output_type.value_type)
        )
    with samples.naming_rows():
        return arrow.to_arrow(model._forward(samples.input, SCORING)[0]).cast(output_type)
