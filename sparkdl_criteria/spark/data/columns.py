"""On the driver: finding the user's columns and checking their types before any job starts."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from sparkdl_criteria.spark.cluster import java

#: A column's name, or a list of names (perhaps nested) that stands for a table of arrays.
Names: TypeAlias = "str | Sequence[Names]"

WIDEST_VECTOR = 1 << 22
_NUMBERS = (types.NumericType, types.BooleanType, types.NullType)
#: PySpark calls these atomic, but they cannot be grouped. They go by name, since Spark 3.5 has none of them.
_COMPOSITE_TYPES = {
    "VariantType": "cast it to string, or take a field out of it with variant_get",
    "GeometryType": "convert it with st_asbinary",
    "GeographyType": "convert it with st_asbinary",
}


class Numeric(NamedTuple):
    """A column of numbers or nested arrays of them, in types that Arrow hands to NumPy."""

    column: Column
    #: The levels of arrays around the numbers.
    depth: int
    dtype: np.dtype
    #: Whether the column holds the `arrow.VECTOR_FIELDS` of vectors, in place of an array of all their numbers.
    is_sparse: bool = False
    #: The user's name for the column, if it is read unchanged.
    name: str | None = None

    @property
    def numbers(self) -> Column:
        """The numbers that a row stores."""
        return self.column["values"] if self.is_sparse else self.column


def checked_frame(owner: str, name: str, df: DataFrame, *, needs_arrow: bool = True) -> DataFrame:
    """An argument that must be a Spark DataFrame, classic or Connect, whose rows Spark can send to Python."""
    if not hasattr(df, "mapInArrow"):
        raise TypeError(
            f"{owner}: {name} is a {type(df).__module__}.{type(df).__name__}, expected a Spark DataFrame; "
            "make one with spark.createDataFrame"
        )
    if needs_arrow:
        java.check_arrow(owner, df.sparkSession)
    return df


def find(owner: str, df: DataFrame, argument: str, name: object) -> tuple[Column, types.StructField]:
    """The column called `name`, or the struct field that a dotted name leads to."""
    if not isinstance(name, str):
        raise TypeError(f"{owner}: {argument} is {name!r:.60}, expected the name of a column")
    is_plain = name.lower() in map(str.lower, df.columns)
    # PySpark logs a stack trace for each name that it cannot resolve, so only try those that may be paths.
    if is_plain or "." in name or "`" in name:
        with contextlib.suppress(AnalysisException, ValueError):
            (field,) = df.select(column := sql.col(quoted(name) if is_plain else name)).schema.fields
            return column, field
    raise ValueError(f"{owner}: {argument} is {name!r}, expected exactly one of the columns {df.columns!r:.1000}")


def key(owner: str, df: DataFrame, argument: str, name: object) -> Column:
    """A column to group by."""
    column, field = find(owner, df, argument, name)
    remedy = _COMPOSITE_TYPES.get(type(field.dataType).__name__)
    if remedy or not isinstance(field.dataType, types.AtomicType):
        raise TypeError(
            f"{owner}: {argument} column {name!r} is {field.dataType.simpleString():.200}, expected single values "
            f"such as strings, numbers or dates; {remedy or 'make such a column from it'}"
        )
    return column


def numeric(owner: str, df: DataFrame, argument: str, name: object) -> Numeric:
    """A column to compute with."""
    column, field = find(owner, df, argument, name)
    if is_vector(field):
        if (size := field.metadata.get("ml_attr", {}).get("num_attrs", 0)) > WIDEST_VECTOR:
            raise ValueError(
                f"{owner}: column {name!r} has vectors of {size:,} numbers, above {WIDEST_VECTOR:,}, which would be "
                "made dense; hash into fewer features, or let only SparseLinear or LookupTableSparse read the column"
            )
        from pyspark.ml.functions import vector_to_array  # Importing pyspark.ml is slow, and workers never need it.

        return Numeric(sql.when(column.isNotNull(), vector_to_array(column)), 1, np.dtype(np.float64))
    element, depth = element_of(field.dataType)
    if not isinstance(element, _NUMBERS):
        raise TypeError(
            f"{owner}: column {name!r} is {field.dataType.simpleString()}, expected numbers, nested arrays of numbers "
            "or Spark ML vectors; cast it, or turn names into ids first"
        )
    if isinstance(element, types.DecimalType | types.NullType):
        return Numeric(column.cast(nested(types.DoubleType(), depth)), depth, np.dtype(np.float64))
    dtypes: dict[types.DataType, str] = {types.FloatType(): "float32", types.DoubleType(): "float64"}
    return Numeric(column, depth, np.dtype(dtypes.get(element, "int64")), name=str(name))


def sparse(owner: str, df: DataFrame, argument: str, name: str) -> Numeric:
    """A column of vectors, or of flat arrays, with only the numbers that it stores."""
    column, field = find(owner, df, argument, name)
    if is_vector(field):
        fields = [sql.unwrap_udt(column)[part] for part in ("size", "indices", "values")]
    elif (dense := numeric(owner, df, argument, name)).depth == 1:
        fields = [sql.lit(None).cast("int"), sql.lit(None).cast("array<int>"), dense.column.cast("array<double>")]
    else:
        raise TypeError(f"{owner}: column {name!r} is {field.dataType.simpleString()}, expected Spark ML vectors")
    size, indices, values = fields
    joined = sql.struct(size.alias("size"), indices.alias("indices"), values.alias("values"))
    return Numeric(joined, 1, np.dtype(np.float64), is_sparse=True)


def is_vector(field: types.StructField) -> bool:
    """Whether a column holds Spark ML vectors."""
    return type(field.dataType).__name__ == "VectorUDT"


def element_of(data_type: types.DataType) -> tuple[types.DataType, int]:
    """The type inside all levels of arrays, and the number of levels."""
    depth = 0
    while isinstance(data_type, types.ArrayType):
        data_type, depth = data_type.elementType, depth + 1
    return data_type, depth


def nested(element: types.DataType, depth: int) -> types.DataType:
    """`element` inside `depth` levels of arrays."""
    return types.ArrayType(nested(element, depth - 1)) if depth else element


def quoted(name: str) -> str:
    """A column's name in backticks, so that Spark does not read a dot in it as a path into a struct."""
    return "`{}`".format(name.replace("`", "``"))
