"""Adding a computed column to a DataFrame."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, types

from sparkdl_criteria.runtime import threads
from sparkdl_criteria.runtime.sequences import Batch, values_of
from sparkdl_criteria.spark import arrow, columns, tasks
from sparkdl_criteria.training.samples import PIECE, Roles, Samples

# A piece's output has about this many numbers at most, unless one row alone has more.
_LARGEST_OUTPUT = 1 << 22


class NewColumn(NamedTuple):
    """A column of numbers inside `depth` levels of arrays, and how to compute it."""

    name: Any
    dtype: np.dtype
    depth: int
    compute: Callable[[Samples], Batch]

    def of(self, samples: Samples) -> pa.Array:
        """The values for some rows. Rows without any number get an empty array, or 0."""
        kind, rows = pa.from_numpy_dtype(self.dtype), len(samples.origins)
        for _ in range(self.depth):
            kind = pa.list_(kind)
        if samples.is_blank:
            return pa.repeat(pa.scalar([] if self.depth else 0, kind), rows)
        with samples.naming_rows():
            return arrow.to_arrow(self.compute(samples)).cast(kind)


def append(owner: str, df: DataFrame, roles: Roles, sources: list[columns.Numeric], new: NewColumn) -> DataFrame:
    """`df` with one more column, computed from `sources`."""
    if not isinstance(new.name, str):
        raise TypeError(f"{owner}: output_col is {new.name!r:.60}, expected a name for the new column")
    if new.name.lower() in (name.lower() for name in df.columns):
        raise ValueError(f"{owner}: there is already a column {new.name!r}; drop it or pass another output_col")
    element = {"float32": types.FloatType(), "float64": types.DoubleType()}.get(new.dtype.name, types.LongType())
    fields, kept = [*df.schema.fields, types.StructField(new.name, columns.nested(element, new.depth))], len(df.columns)
    # Positions stand in for the names, which may repeat or hold dots.
    names = [f"c{k}" for k in range(kept + len(sources))]
    schema = [types.StructField(names[k], own.dataType, own.nullable, own.metadata) for k, own in enumerate(fields)]

    def extend(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        rows, size = 0, 1
        with threads.limited_to(tasks.context().cpus()):
            for batch in batches:
                origins, start = arrow.origins(tasks.context().partitionId(), rows, len(batch)), 0
                samples = arrow.to_samples(owner, roles, batch.columns[kept:], origins, new.compute)
                for piece in samples.pieces(lambda: size):  # noqa: B023
                    before = batch.slice(start, len(piece.origins)).columns[:kept]
                    column = new.of(piece)
                    yield pa.RecordBatch.from_arrays([*before, column], names[: kept + 1])
                    if given := values_of(piece.columns[0]).size:
                        size = min(given * _LARGEST_OUTPUT * new.dtype.itemsize // max(column.nbytes, 1), PIECE)
                    start += len(piece.origins)
                rows += len(batch)

    extended = df.select("*", *(source.column for source in sources)).toDF(*names)
    return extended.mapInArrow(extend, types.StructType(schema)).toDF(*(field.name for field in fields))
