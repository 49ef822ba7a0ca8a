"""Writing a DataFrame to a new folder."""

import contextlib
import os
from collections.abc import Iterable

from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import spark_errors
from sparkdl_criteria.apps.data.sources import FileFormat
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.data import columns

_MICROSECONDS = {
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}


def classes_column(scores: str) -> str:
    """The name of the column that lists the classes of the column `scores`, in their order."""
    return f"{scores}_classes"


def check_free(spark: SparkSession, owner: str, path: str) -> None:
    """Raise if `path` is taken. A folder without files is accepted, since a failed job leaves one."""
    if not path or set(path) & set("*?[{"):
        raise ValueError(f"{owner}: --out is {path!r}, expected the path of a new folder, without * ? [ or {{")
    if FileFormat.of(path) == FileFormat.CONLLU:
        raise ValueError(f"{owner}: --out is {path}, but only tables are written; end it in .jsonl, .csv or .parquet")
    with contextlib.suppress(AnalysisException):
        if spark.read.load(os.path.expanduser(path), "binaryFile", recursiveFileLookup=True).inputFiles():
            raise FileExistsError(f"{owner}: {path} exists; choose an --out that does not")


def rename_clashing(df: DataFrame, added: Iterable[str]) -> DataFrame:
    """`df` with the prefix input_ on each column whose name is about to be `added`."""
    names, added = list(df.columns), set(added)
    for k, name in enumerate(df.columns):
        if name.lower() in added:
            while names[k].lower() in map(str.lower, [*df.columns, *added]):
                names[k] = f"input_{names[k]}"
            print(f"The input's column {name} becomes {names[k]}", flush=True)
    return df.toDF(*names)


def write(owner: str, df: DataFrame, path: str) -> DataFrame:
    """Write JSON Lines or CSV if `path` has that extension, else Parquet. Returns the rows, read back from there."""
    spark, file_format = df.sparkSession, FileFormat.of(path := os.path.expanduser(path).rstrip("/"))
    options: dict[str, str | bool] = {"ignoreNullFields": False} if file_format == FileFormat.JSON else {}
    if file_format == FileFormat.CSV:
        df = df.select(*map(_in_one_cell, df.schema.fields))
        options = {"header": True, "escape": '"', "multiLine": True, "sep": "\t" if ".tsv" in path.lower() else ","}
        options |= {"ignoreLeadingWhiteSpace": False, "ignoreTrailingWhiteSpace": False}
    if file_format in (FileFormat.JSON, FileFormat.CSV):
        options |= _MICROSECONDS | ({"compression": "gzip"} if path.lower().endswith(".gz") else {})
    name = {FileFormat.JSON: "json", FileFormat.CSV: "csv"}.get(file_format or FileFormat.PARQUET, "parquet")
    try:
        df.write.options(**options).save(path, name, "append")
    except tasks.SPARK_ERRORS as error:
        raise spark_errors.user_error(owner, error, f"Spark cannot write {path}") from None
    return spark.read.options(**options).load(path, name, df.schema)


def _in_one_cell(field: types.StructField) -> Column:
    column = sql.col(columns.quoted(field.name))
    if type(field.dataType).__name__ == "VectorUDT":
        from pyspark.ml.functions import vector_to_array

        column = sql.when(column.isNotNull(), vector_to_array(column))
    return column if isinstance(field.dataType, types.AtomicType) else sql.to_json(column).alias(field.name)


def print_result(written: DataFrame, path: str, added: list[str]) -> None:
    """Print the `added` columns of the first rows, the number of rows, and the path."""
    for row in written.select(sql.to_json(sql.struct(*added)).substr(1, 200)).take(3) if added else ():
        print(row[0])
    print(f"Rows      {written.count():,}\nResult    {path}", flush=True)
