"""A DataFrame as a new folder of files."""

import contextlib
import os
from collections.abc import Iterable

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data.sources import Kind, restated
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.data import columns

_MICROSECONDS = {
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}


def classes_column(scores: str) -> str:
    """The column that has the classes in the order of the scores in another."""
    return f"{scores}_classes"


def check_free(spark: SparkSession, owner: str, path: str) -> None:
    """A folder without files will do, since a job that fails leaves one."""
    if not path or set(path) & set("*?[{"):
        raise ValueError(f"{owner}: --out is {path!r}, expected the path of a new folder, without * ? [ or {{")
    if Kind.of(path) == Kind.CONLLU:
        raise ValueError(f"{owner}: --out is {path}, but only tables are written; end it in .jsonl, .csv or .parquet")
    with contextlib.suppress(AnalysisException):
        if spark.read.load(os.path.expanduser(path), "binaryFile", recursiveFileLookup=True).inputFiles():
            raise FileExistsError(f"{owner}: {path} exists; choose an --out that does not")


def with_room(df: DataFrame, added: Iterable[str]) -> DataFrame:
    """`df`, with input_ before the name of each column that is about to be `added`."""
    names, added = list(df.columns), set(added)
    for k, name in enumerate(df.columns):
        if name.lower() in added:
            while names[k].lower() in map(str.lower, [*df.columns, *added]):
                names[k] = f"input_{names[k]}"
            print(f"The input's column {name} becomes {names[k]}", flush=True)
    return df.toDF(*names)


def write(owner: str, df: DataFrame, path: str) -> DataFrame:
    """As JSON Lines or CSV if `path` ends so, and else as Parquet. Returns the rows as they are read from there."""
    spark, kind = df.sparkSession, Kind.of(path := os.path.expanduser(path).rstrip("/"))
    options: dict[str, str | bool] = {"ignoreNullFields": False} if kind == Kind.JSON else {}
    if kind == Kind.CSV:
        df = df.select(*map(_in_one_cell, df.schema.fields))
        options = {"header": True, "escape": '"', "multiLine": True, "sep": "\t" if ".tsv" in path.lower() else ","}
        options |= {"ignoreLeadingWhiteSpace": False, "ignoreTrailingWhiteSpace": False}
    if kind in (Kind.JSON, Kind.CSV):
        options |= _MICROSECONDS | ({"compression": "gzip"} if path.lower().endswith(".gz") else {})
    name = {Kind.JSON: "json", Kind.CSV: "csv"}.get(kind or Kind.PARQUET, "parquet")
    try:
        df.write.options(**options).save(path, name, "append")
    except tasks.SPARK_ERRORS as error:
        raise restated(owner, error, f"Spark cannot write {path}") from None
    return spark.read.options(**options).load(path, name, df.schema)


def _in_one_cell(field: types.StructField) -> Column:
    column = sql.col(columns.quoted(field.name))
    if type(field.dataType).__name__ == "VectorUDT":
        from pyspark.ml.functions import vector_to_array

        column = sql.when(column.isNotNull(), vector_to_array(column))
    return column if isinstance(field.dataType, types.AtomicType) else sql.to_json(column).alias(field.name)


def announce(written: DataFrame, path: str, added: list[str]) -> None:
    """Say what `write` has made, and show how its first rows end."""
    for row in written.select(sql.to_json(sql.struct(*added)).substr(1, 200)).take(3) if added else ():
        print(row[0])
    print(f"Rows      {written.count():,}\nResult    {path}", flush=True)
