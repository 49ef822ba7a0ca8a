"""Adding computed columns to a DataFrame."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, types

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.core.tables import Activity, leaves
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.layers.base import ArraySpec
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.cluster.shipping import Shipped
from sparkdl_criteria.spark.data import arrow, columns
from sparkdl_criteria.spark.data.chunks import Chunks
from sparkdl_criteria.spark.data.scan import Scan
from sparkdl_criteria.training.samples import Roles, Samples

_FLOATS = {"float32": types.FloatType(), "float64": types.DoubleType()}
_Compute = Callable[[int, list[pa.Array]], Iterable[list[pa.Array]]]


class NewColumns(NamedTuple):
    """How to compute a column. For several columns, `names`, `specs` and the result of `compute` are lists."""

    names: columns.Names
    specs: ArraySpec | list[Any]
    compute: Callable[[Samples, Chunks], Activity]
    #: The criterion that reads the targets, if there are any.
    criterion: Shipped[Criterion] | None = None
    #: Whether an empty sequence gives an empty result, as it does unless a model pools its steps.
    keeps_empty: bool = True

    def fields(self, owner: str, taken: list[str]) -> list[types.StructField]:
        """The schema of the new columns. Their names must not be `taken`."""
        names, specs, taken = leaves(self.names), leaves(self.specs), [name.lower() for name in taken]
        if len(names) != len(specs) or not all(isinstance(name, str) for name in names):
            expected = (
                "a name for the new column" if len(specs) == 1 else f"a list of {len(specs)} names, one per output"
            )
            raise TypeError(f"{owner}: output_col is {self.names!r:.60}, expected {expected}")
        for name in names:
            if name.lower() in taken:
                raise ValueError(f"{owner}: there is already a column {name!r}; drop it or pass another output_col")
            taken.append(name.lower())
        return [
            types.StructField(name, columns.nested(_FLOATS.get(spec.dtype.name, types.LongType()), spec.rank - 1))
            for name, spec in zip(names, specs, strict=True)
        ]

    @property
    def arrow_types(self) -> list[pa.DataType]:
        """Those of the new columns."""
        return [arrow.type_of(spec.dtype, spec.rank - 1) for spec in leaves(self.specs)]

    def of(self, samples: Samples, chunks: Chunks) -> list[pa.Array]:
        """The values for some rows. Rows without any number get an empty array, or 0."""
        arrow_types = self.arrow_types
        if samples.is_blank and self.keeps_empty:
            blanks = (pa.scalar([] if arrow_type.num_fields else 0, arrow_type) for arrow_type in arrow_types)
            return [pa.repeat(blank, len(samples.origins)) for blank in blanks]
        with samples.naming_rows():
            outputs = zip(leaves(self.compute(samples, chunks)), arrow_types, strict=True)
            return [arrow.to_arrow(output).cast(arrow_type) for output, arrow_type in outputs]


def append(
    owner: str,
    df: DataFrame | Scan,
    roles: Roles,
    sources: list[columns.Numeric],
    new: NewColumns,
    where: Column | None = None,
    kept: Sequence[str] | None = None,
) -> DataFrame:
    """`df`, or its `kept` columns, with more that are computed from `sources`. They are null unless `where` is true."""
    scan = df if isinstance(df, Scan) else Scan.through_spark(df)
    chunks, width = Chunks(), len(sources)

    def computed(given: list[pa.Array], origins: np.ndarray) -> Iterator[list[pa.Array]]:
        criterion = None if new.criterion is None else new.criterion.value
        samples = arrow.to_samples(owner, roles, given, origins, lambda row: new.compute(row, chunks), criterion)
        for chunk in chunks.of(samples):
            yield (added := new.of(chunk, chunks))
            chunks.made(sum(array.nbytes for array in added))

    def compute(first_row: int, given: list[pa.Array]) -> Iterator[list[pa.Array]]:
        origins = arrow.origins(tasks.context().partitionId(), first_row, len(given[0]))
        if len(given) == width:
            yield from computed(given, origins)
            return
        chosen, start = np.flatnonzero(given[width].to_numpy(zero_copy_only=False)), 0
        for added in (
            computed([column.take(chosen) for column in given[:width]], origins[chosen]) if len(chosen) else ()
        ):
            rows, chosen = np.split(chosen, [len(added[0])])
            places = np.full(rows[-1] + 1 - start, -1)
            places[rows - start], start = np.arange(len(rows)), rows[-1] + 1
            yield [array.take(pa.array(places, mask=places < 0)) for array in added]
        if start < len(origins):
            yield [pa.nulls(len(origins) - start, arrow_type) for arrow_type in new.arrow_types]

    read = [(source.column, source.name) for source in sources] + ([] if where is None else [(where, None)])
    return _extended(owner, scan, kept, read, new.fields(owner, scan.df.columns), compute)


def with_columns(
    owner: str,
    df: DataFrame,
    sources: list[Column],
    added: list[types.StructField],
    compute: _Compute,
) -> DataFrame:
    """`df` with `added` columns.

    `compute(first_row, arrays)` gets one Arrow batch of `sources` and the number of its first row in the partition.
    It yields the new columns for consecutive chunks of those rows.
    """
    if taken := [field.name for field in added if field.name.lower() in map(str.lower, df.columns)]:
        raise ValueError(f"{owner}: there is already a column {taken[0]!r}; rename or drop it")
    return _extended(owner, Scan.through_spark(df), None, [(source, None) for source in sources], added, compute)


def _extended(
    owner: str,
    scan: Scan,
    kept_names: Sequence[str] | None,
    sources: list[tuple[Column, str | None]],
    added: list[types.StructField],
    compute: _Compute,
) -> DataFrame:
    """Each source comes with its name in the DataFrame if it is unchanged."""
    first = ["*"] if kept_names is None else list(map(columns.quoted, kept_names))
    present = (scan.df if kept_names is None else scan.df.select(*first)).schema.fields
    fields, kept = [*present, *added], len(present)
    unchanged = [*(field.name for field in present), *(name for _, name in sources)]
    sent, complete = scan.checked(owner, unchanged).select([*first, *(column for column, _ in sources)], unchanged)
    # Columns go by position and not by their names, which may repeat or hold dots.
    names = [f"c{k}" for k in range(len(fields))]
    schema = [
        types.StructField(names[k], field.dataType, field.nullable, field.metadata) for k, field in enumerate(fields)
    ]
    set_up = tasks.setup_for(scan.df.sparkSession)

    def extend(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        set_up()
        rows = 0
        with parallel.limited_to(tasks.context().cpus()):
            for batch in filter(len, complete(batches)):
                start = 0
                for arrays in compute(rows, batch.columns[kept:]):
                    before = batch.slice(start, len(arrays[0])).columns[:kept]
                    yield pa.RecordBatch.from_arrays([*before, *arrays], names)
                    start += len(arrays[0])
                rows += len(batch)

    return sent.mapInArrow(extend, types.StructType(schema)).toDF(*(field.name for field in fields))
