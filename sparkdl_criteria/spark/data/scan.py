"""On the driver: a DataFrame whose arrays of numbers the workers may read from its Parquet files themselves.

Spark turns Parquet into rows and rows into Arrow one number at a time, which for arrays is nine tenths of the time of
`evaluate`. So for a path, Spark sends each row's file and number in place of its arrays. It still lists the files,
cuts them into tasks and reads all other columns, so the rows, their order and their partitions are the DataFrame's.
Where only sums are wanted, `select_in_runs` spares Spark most rows too.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyspark.errors import AnalysisException, PySparkRuntimeError
from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as sql

from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.cluster.cancelling import cancellable
from sparkdl_criteria.spark.cluster.settings import setting
from sparkdl_criteria.spark.data import columns, logged_tables, row_groups

#: In a task: turns the batches that Spark sends into those of all selected columns.
Complete: TypeAlias = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]

_ELEMENTS: dict[types.DataType, pa.DataType] = {
    types.FloatType(): pa.float32(),
    types.DoubleType(): pa.float64(),
    types.LongType(): pa.int64(),
    types.IntegerType(): pa.int32(),
    types.ShortType(): pa.int16(),
    types.ByteType(): pa.int8(),
    types.BooleanType(): pa.bool_(),
}
_FILE, _ROW = "_metadata.file_path", "_metadata.row_index"
#: With these, Spark reads a file in a way that pyarrow does not.
_OTHER_READING = "spark.sql.files.ignoreCorruptFiles", "spark.sql.parquet.fieldId.read.enabled"
_S3_ENDPOINTS = "spark.hadoop.fs.s3a.endpoint", "fs.s3a.endpoint"


class Scan(NamedTuple):
    """Rows to score, and which of their columns are stored arrays."""

    df: DataFrame
    #: The field in the files for each such column of `df`, by the column's name in lower case.
    arrays: dict[str, pa.Field]
    #: The files as Spark reads them. `df` comes from this by `select` and `where` alone.
    stored: DataFrame
    is_local: bool = False
    #: As `arrays`, for the columns of single numbers. Those of partition folders are not in the files.
    numbers: Mapping[str, pa.Field] = {}

    @classmethod
    def of(cls, owner: str, data: DataFrame | str | os.PathLike[str]) -> "Scan":
        """Check a user's argument. A path is read with the active session."""
        if isinstance(data, str | os.PathLike):
            scan = _read(owner, os.path.expanduser(os.fsdecode(data)))
        else:
            scan = cls.through_spark(data)
        columns.checked_frame(owner, "df", scan.df)
        return scan

    @classmethod
    def through_spark(cls, df: DataFrame) -> "Scan":
        """Spark reads every column."""
        return cls(df, {}, df)

    @classmethod
    def of_parquet(cls, df: DataFrame, files: list[str]) -> "Scan":
        """For a DataFrame that comes straight from Spark's Parquet reader."""
        spark, names = df.sparkSession, [name.lower() for name in df.columns]
        schemes = {urlsplit(file).scheme for file in files}
        if (
            not schemes <= row_groups.SCHEMES.keys()
            or "_metadata" in names
            # Only the first version of the reader has `_metadata`.
            or "parquet" not in _lower(setting(spark, "spark.sql.sources.useV1SourceList"), "parquet")
            or any(_lower(setting(spark, key), "false") == "true" for key in _OTHER_READING)
            # pyarrow would look for the bucket at AWS.
            or (schemes & {"s3", "s3a"} and any(setting(spark, key) for key in _S3_ENDPOINTS))
        ):
            return cls.through_spark(df)
        arrays: dict[str, pa.Field] = {}
        numbers: dict[str, pa.Field] = {}
        folders = {unquote(unquote(part)).lower() for file in files for part in re.findall("/([^/=]+)=", file)}
        for name, field in zip(names, df.schema.fields, strict=True):
            element, depth = columns.element_of(field.dataType)
            if element in _ELEMENTS and names.count(name) == 1 and name not in folders:
                (arrays if depth else numbers)[name] = pa.field(field.name, _arrow_type(field.dataType))
        return cls(df, arrays, df, schemes == {"file"}, numbers)

    def derived(self, df: DataFrame, copies: Mapping[str, str]) -> "Scan":
        """For a DataFrame that `select` and `where` make of this one. `copies` has the origin of unchanged columns."""
        names = [name.lower() for name in df.columns]
        arrays = {
            name.lower(): self.arrays[origin.lower()]
            for name, origin in copies.items()
            if self.reads(origin) and names.count(name.lower()) == 1
        }
        return self._replace(df=df, arrays=arrays)

    def reads(self, name: str | None) -> bool:
        """Whether the workers read that column."""
        return name is not None and name.lower() in self.arrays

    def checked(self, owner: str, names: Sequence[str | None]) -> "Scan":
        """This scan if the workers can read these columns of every file, which a small job tries. Else Spark reads."""
        if not (wanted := self._schema(names)):
            return self.through_spark(self.df)

        def unreadable(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
            files = [file for batch in batches for file in zip(*batch.to_pydict().values(), strict=True)]
            if not all(row_groups.can_read(uri, size, modified, wanted) for uri, size, modified in files):
                yield b""

        modified = sql.unix_seconds("_metadata.file_modification_time").alias("modified")
        files = self.stored.where(sql.col(_ROW) == 0).select(_FILE, "_metadata.file_size", modified)
        try:
            with cancellable(self.df.sparkSession):
                return self.through_spark(self.df) if tasks.collect(owner, files, unreadable) else self
        except tasks.SPARK_ERRORS:  # The job that needs the rows reports it, in the words for a DataFrame.
            return self.through_spark(self.df)

    def select(self, selected: Sequence[Column | str], names: Sequence[str | None]) -> tuple[DataFrame, Complete]:
        """What Spark sends to the tasks, and the function that adds the rest there.

        `names` has an entry for each column that `selected` gives: its name in `df` if it is unchanged, else None.
        """
        numbered = [f"c{k}" for k in range(len(names))]
        if not (wanted := self._schema(names)):
            return self.df.select(*selected).toDF(*numbered), iter
        read = {
            k: self.arrays[name.lower()].name
            for k, name in zip(numbered, names, strict=True)
            if name and self.reads(name)
        }

        def complete(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for sent, table in row_groups.with_arrays(batches, wanted):
                (arrays,) = table.combine_chunks().to_batches()
                yield pa.RecordBatch.from_arrays(
                    [arrays[read[k]] if k in read else sent[k] for k in numbered], numbered
                )

        return self.df.select(*selected, _FILE, _ROW).toDF(*numbered, "file", "row").drop(*read), complete

    def select_in_runs(self, names: Sequence[str | None]) -> tuple[DataFrame, Complete] | None:
        """As `select`, if the workers can read all these columns and some are arrays. Spark then names only few rows.

        That takes a third off the time, but near the end of a partition a row may go to another than its own.
        """
        stored = {**self.numbers, **self.arrays}
        fields = [stored[name.lower()] for name in names if name and name.lower() in stored]
        if self.df is not self.stored or len(fields) < len(names) or not self._schema(names):
            return None
        wanted, numbered = pa.schema(list(dict.fromkeys(fields))), [f"c{k}" for k in range(len(names))]

        def complete(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for table in row_groups.in_runs(batches, wanted):
                (read,) = table.combine_chunks().to_batches()
                yield pa.RecordBatch.from_arrays([read[field.name] for field in fields], numbered)

        return self.df.where(sql.col(_ROW) % row_groups.RUN == 0).select(_FILE, _ROW), complete

    def _schema(self, names: Sequence[str | None]) -> pa.Schema:
        return pa.schema(list(dict.fromkeys(self.arrays[name.lower()] for name in names if name and self.reads(name))))


def _read(owner: str, path: str) -> Scan:
    if not path:
        raise ValueError(f"{owner}: the path is empty, expected a Parquet file, a folder or a glob")
    try:
        spark = SparkSession.active()
    except PySparkRuntimeError:
        raise RuntimeError(
            f"{owner}: there is no active Spark session to read {path} with; "
            "start one with SparkSession.builder.getOrCreate()"
        ) from None
    try:
        files = (df := spark.read.parquet(path)).inputFiles()
    except tasks.SPARK_ERRORS as error:
        if isinstance(error, AnalysisException) and "PATH_NOT_FOUND" in str(error):
            raise FileNotFoundError(
                f"{owner}: Spark finds nothing at {path}; check the path, in which * ? [ and {{ make a glob"
            ) from None
        # The folders of a table need not look like those of plain Parquet.
        files = spark.read.load(path, "binaryFile", recursiveFileLookup=True).inputFiles()
        if table_format := logged_tables.format_of(owner, spark, path, files):
            return Scan.through_spark(logged_tables.read(owner, spark, path, table_format))
        raise
    if table_format := logged_tables.format_of(owner, spark, path, files):
        return Scan.through_spark(logged_tables.read(owner, spark, path, table_format))
    return Scan.of_parquet(df, files)


def _lower(value: str | None, default: str) -> str:
    return default if value is None else value.strip().lower()


def _arrow_type(data_type: types.DataType) -> pa.DataType:
    if isinstance(data_type, types.ArrayType):
        return pa.list_(pa.field("element", _arrow_type(data_type.elementType)))
    return _ELEMENTS[data_type]
