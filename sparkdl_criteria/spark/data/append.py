"""Adding computed columns to a DataFrame."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark.sql import Column, DataFrame, types

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.core.tables import leaves
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.layers.base import ArraySpec
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.data import arrow, columns
from sparkdl_criteria.training.samples import PIECE, Roles, Samples

# A piece's output has about this many bytes at most, unless one row alone has more.
_LARGEST_OUTPUT = 1 << 24
_FLOATS = {"float32": types.FloatType(), "float64": types.DoubleType()}


class NewColumns(NamedTuple):
    """The name, the `ArraySpec` and the way to compute a column, or a table of columns."""

    names: Any
    kinds: Any
    compute: Callable[[Samples], Any]
    #: The criterion that reads the targets, if there are any.
    criterion: Criterion | None = None
    #: Whether an empty sequence gives an empty result, as it does unless a model pools its steps.
    keeps_empty: bool = True

    def fields(self, owner: str, taken: list[str]) -> list[types.StructField]:
        """The checked names with their types."""
        names, kinds, taken = leaves(self.names), leaves(self.kinds), [name.lower() for name in taken]
        if len(names) != len(kinds) or not all(isinstance(name, str) for name in names):
            expected = (
                "a name for the new column" if len(kinds) == 1 else f"a list of {len(kinds)} names, one per output"
            )
            raise TypeError(f"{owner}: output_col is {self.names!r:.60}, expected {expected}")
        for name in names:
            if name.lower() in taken:
                raise ValueError(f"{owner}: there is already a column {name!r}; drop it or pass another output_col")
            taken.append(name.lower())
        return [
            types.StructField(name, columns.nested(_FLOATS.get(kind.dtype.name, types.LongType()), kind.rank - 1))
            for name, kind in zip(names, kinds, strict=True)
        ]

    def of(self, samples: Samples) -> list[pa.Array]:
        """The values for some rows. Rows without any number get an empty array, or 0."""
        kinds = [_arrow_type(kind) for kind in leaves(self.kinds)]
        if samples.is_blank and self.keeps_empty:
            return [pa.repeat(pa.scalar([] if own.num_fields else 0, own), len(samples.origins)) for own in kinds]
        with samples.naming_rows():
            return [arrow.to_arrow(y).cast(own) for y, own in zip(leaves(self.compute(samples)), kinds, strict=True)]


def _arrow_type(kind: ArraySpec) -> pa.DataType:
    return (
        pa.list_(_arrow_type(ArraySpec(kind.rank - 1, kind.dtype)))
        if kind.rank > 1
        else pa.from_numpy_dtype(kind.dtype)
    )


def append(owner: str, df: DataFrame, roles: Roles, sources: list[columns.Numeric], new: NewColumns) -> DataFrame:
    """`df` with more columns, computed from `sources`."""
    size = 1

    def compute(first_row: int, given: list[pa.Array]) -> Iterator[list[pa.Array]]:
        nonlocal size
        origins = arrow.origins(tasks.context().partitionId(), first_row, len(given[0]))
        samples = arrow.to_samples(owner, roles, given, origins, new.compute, new.criterion)
        for piece in samples.pieces(lambda: size):  # noqa: B023
            yield (added := new.of(piece))
            if numbers := values_of(piece.columns[0]).size:
                size = min(numbers * _LARGEST_OUTPUT // max(sum(own.nbytes for own in added), 1), PIECE)

    return with_columns(owner, df, [source.column for source in sources], new.fields(owner, df.columns), compute)


def with_columns(
    owner: str,
    df: DataFrame,
    sources: list[Column],
    added: list[types.StructField],
    compute: Callable[[int, list[pa.Array]], Iterable[list[pa.Array]]],
) -> DataFrame:
    """`df` with `added` columns. `compute(first row's number, sources)` gives them for runs of rows in turn."""
    if taken := [field.name for field in added if field.name.lower() in map(str.lower, df.columns)]:
        raise ValueError(f"{owner}: there is already a column {taken[0]!r}; rename or drop it")
    fields, kept = [*df.schema.fields, *added], len(df.columns)
    # Positions stand in for the names, which may repeat or hold dots.
    names = [f"c{k}" for k in range(max(kept + len(sources), len(fields)))]
    schema = [types.StructField(names[k], own.dataType, own.nullable, own.metadata) for k, own in enumerate(fields)]

    def extend(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        rows = 0
        with parallel.limited_to(tasks.context().cpus()):
            for batch in filter(len, batches):
                start = 0
                for arrays in compute(rows, batch.columns[kept:]):
                    before = batch.slice(start, len(arrays[0])).columns[:kept]
                    yield pa.RecordBatch.from_arrays([*before, *arrays], names[: len(fields)])
                    start += len(arrays[0])
                rows += len(batch)

    extended = df.select("*", *sources).toDF(*names[: kept + len(sources)])
    return extended.mapInArrow(extend, types.StructType(schema)).toDF(*(field.name for field in fields))
