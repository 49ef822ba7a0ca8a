"""A user's files as one DataFrame, whose rows can be traced back to their file and their number in it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pyspark.sql import Column, DataFrame, Row, SparkSession, Window, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import column_files, delimited, lines, sentence_files
from sparkdl_criteria.apps.data.messages import HIDDEN, display_path
from sparkdl_criteria.apps.data.sources import FileFormat, Source
from sparkdl_criteria.apps.data.spark_errors import reading
from sparkdl_criteria.spark.cluster.settings import set_default
from sparkdl_criteria.spark.data import columns, logged_tables
from sparkdl_criteria.spark.data.scan import Scan
from sparkdl_criteria.training.samples import describe_origin, replace_origins

#: The column of `Dataset.located` that has a row's `file`, and its number there from 1 as `row`.
LOCATION = "_place_in_file"
_CORRUPT = "_corrupt_record"
_UNITS = {FileFormat.TEXT: "line", FileFormat.CONLLU: "sentence"}


class Field(NamedTuple):
    """A column that a user has named."""

    name: str
    column: Column
    type: types.DataType
    metadata: dict[str, Any]


class Dataset(NamedTuple):
    """The rows of a user's files.

    `located` has the same rows in the same partitions as `rows`, and also the column `LOCATION`. Numbering the rows may
    cost an extra pass, so use it only where a location is needed.
    """

    source: Source
    rows: DataFrame
    located: DataFrame
    #: Set for plain Parquet files, whose arrays the workers can read themselves.
    parquet: Scan | None = None

    def scan(self, df: DataFrame, copies: Mapping[str, str]) -> Scan:
        """`df`, which selects from `rows` or `located`, for scoring. `copies` has the origin of unchanged columns."""
        columns.checked_frame(self.source.owner, "df", df)
        return Scan.through_spark(df) if self.parquet is None else self.parquet.derived(df, copies)

    def field(self, flag: str, given: str | None, *usual: str) -> Field:
        """The column that was `given` with `flag`, or by default the first of the `usual` names that exists."""
        owner, present = self.source.owner, [name.lower() for name in self.rows.columns]
        if given is None and (given := next((name for name in usual if name in present), None)) is None:
            listed = ", ".join(f"{name} ({dtype})" for name, dtype in self.rows.dtypes)
            raise ValueError(
                f"{owner}: {self.source.path} has the columns {listed:.500}; expected {' or '.join(usual)}, "
                f"or another name with {flag}"
            )
        column, found = columns.find(owner, self.rows, flag, given)
        return Field(given, column, found.dataType, found.metadata)

    def has(self, name: str) -> bool:
        """Whether there is such a column, ignoring case."""
        return name.lower() in map(str.lower, self.rows.columns)

    def describe(self, location: Row) -> str:
        """A value of `LOCATION` as text, such as "row 3 of a.csv"."""
        return f"{_UNITS.get(self.source.format, 'row')} {location.row} of {display_path(location.file)}"

    def reject(self, problem: Column, describe: Callable[[str], str] = str) -> None:
        """Raise for the first row whose `problem` is not null, saying that it "has" `describe(problem)`."""
        with reading(self.source.owner, self.source.path):
            if self.rows.where(problem.isNotNull()).isEmpty():
                return
            bad_rows = self.located.select(LOCATION, problem.alias("problem")).where("problem is not null")
            location, text = bad_rows.orderBy(LOCATION).take(1)[0]
        raise ValueError(f"{self.source.owner}: {self.describe(location)} has {' '.join(describe(text).split())}")

    @contextlib.contextmanager
    def naming_files(self) -> Iterator[None]:
        """Make the errors of a job on `rows` name a row of a file, and not a row of a partition."""

        def in_file(origin: int) -> str:
            numbered = self.located.select(LOCATION, sql.monotonically_increasing_id().alias("origin"))
            found = numbered.where(f"origin = {origin}").take(1)
            return self.describe(found[0][0]) if found else describe_origin(origin)

        try:
            with reading(self.source.owner, self.source.path):
                yield
        except ValueError as error:
            raise ValueError(replace_origins(str(error), in_file)) from None


def read(
    spark: SparkSession,
    owner: str,
    path: str,
    default_format: FileFormat,
    wanted: Sequence[str],
    encoding: str | None = None,
    words: column_files.ColumnChoice | None = None,
    names: Sequence[str] | None = None,
) -> Dataset:
    """The rows of a file, folder or glob. A CSV file's header is the line with the most of the `wanted` columns.

    Plain text has the columns `file` and `text`, a column file has `words` and `tags`, and all those of CSV are
    strings. For a job that reads `words`, text or CSV that has a word to a line is a column file too. `names`
    are those of the columns of CSV without a header.
    """
    source = Source.find(spark, owner, path, default_format, encoding)
    if names and source.format != FileFormat.CSV:
        raise ValueError(f"{owner}: --columns is for CSV without a header, and {path} is not CSV; leave it out")
    with reading(owner, path):
        if source.format == FileFormat.PARQUET:
            dataset = _parquet(source)
        elif source.format in (FileFormat.CONLLU, FileFormat.COLUMNS):
            dataset = _sentences(source, words or column_files.ColumnChoice())
        else:
            dataset = _from_lines(source, wanted, words, names)
        # CSV has been counted. `isEmpty` would cut off the Python worker that reads it, which then prints a traceback.
        if dataset.source.format != FileFormat.CSV and dataset.rows.isEmpty():
            raise ValueError(f"{owner}: {path} holds no {_UNITS.get(dataset.source.format, 'row')}s ({HIDDEN})")
    return dataset


def _sentences(source: Source, words: column_files.ColumnChoice) -> Dataset:
    return _with_locations(source._replace(format=FileFormat.CONLLU), sentence_files.read(source, words))


def _from_lines(
    source: Source, wanted: Sequence[str], words: column_files.ColumnChoice | None, names: Sequence[str] | None
) -> Dataset:
    """JSON Lines, CSV or plain text. Each is first read as lines, which validates their encoding and length."""
    as_text = source._replace(format=FileFormat.TEXT)
    decoded = _with_locations(as_text, lines.read_encoded(source)) if source.encoding else None
    rows = decoded.rows if decoded else lines.read_utf8(source)
    with_file = decoded.located if decoded else rows
    file = sql.col(LOCATION)["file"] if decoded else sql.col("_metadata.file_path")
    if source.format == FileFormat.JSON:
        return _json(source, decoded or _numbered_in_files(as_text, rows))
    if words and _is_column_file(source, with_file.where(source.is_data(file)), wanted, words):
        return _sentences(source, words)
    if source.format == FileFormat.CSV:
        return _with_locations(source, delimited.read(source, rows, wanted, names))
    partition_cols = [columns.quoted(name) for name in rows.columns[1:] if name.lower() not in ("file", "text")]
    line: list[Column | str] = [sql.col("value").alias("text"), *partition_cols]
    located = (decoded or _numbered_in_files(as_text, rows)).located.select(
        sql.col(LOCATION)["file"].alias("file"), *line, LOCATION
    )
    return Dataset(source, with_file.select(file.alias("file"), *line), located)


def _is_column_file(source: Source, text: DataFrame, wanted: Sequence[str], words: column_files.ColumnChoice) -> bool:
    head = column_files.Head(
        row[0] for row in text.select(sql.substring("value", 1, 1000)).take(column_files.HEAD_LINES)
    )
    if source.format == FileFormat.CSV:
        if not head.has_tabs or words.sentences is not None:
            return False
        # The names in a header may be numbers too, as pandas' default names are.
        return (
            len(head.lengths) > 1 if words.is_by_number else not head.is_tabular(wanted) and head.is_column_file(words)
        )
    if head.may_be_words_alone and not words.is_by_number:
        print(
            f"Warning: {source.path} is read with a sentence to a line; if it has a word to a line and blank lines "
            f"between its sentences, pass {words.words_flag} 1",
            flush=True,
        )
    return words.is_by_number or bool(set(head.names) & set(column_files.SENTENCES)) or head.is_column_file(words)


def _parquet(source: Source) -> Dataset:
    # Spark rejects a file with pandas' nanosecond timestamps, unless it may read them as numbers.
    set_default(source.spark, "spark.sql.legacy.parquet.nanosAsLong", True)
    file, row, scan = "_metadata.file_path", "_metadata.row_index", None
    if table_format := logged_tables.format_of(source.owner, source.spark, source.path, source.files):
        rows = logged_tables.read(source.owner, source.spark, source.path, table_format, mergeSchema="true")
        file, row = ("_file", "_pos") if table_format == "iceberg" else (file, row)
    else:
        rows = source.reader.option("mergeSchema", True).parquet(source.path)
        scan = Scan.of_parquet(rows, source.files)
    return _with_locations(source, rows.select("*", file, sql.col(row) + 1))._replace(parquet=scan)


def _json(source: Source, text: Dataset) -> Dataset:
    line = sql.col("value")
    rows = None if source.encoding else source.reader.option("columnNameOfCorruptRecord", _CORRUPT).json(source.path)
    if rows is None or _CORRUPT in rows.columns:
        # Spark allows no query of that column alone, so the lines are parsed again.
        parsed = sql.from_json(line, f"{_CORRUPT} string", {"columnNameOfCorruptRecord": _CORRUPT})
        problem = sql.format_string(
            "%.60s, expected JSON Lines: one whole object on each line, and no other text", parsed[_CORRUPT]
        )
        text.reject(sql.when(parsed[_CORRUPT].isNotNull(), problem))
    if rows is not None:
        return _numbered_in_files(source, rows)
    # Spark infers no types from a column of lines, so the values stay text, as those of CSV do.
    objects = text.located.withColumn("value", sql.from_json(line, "map<string, string>")).where(line.isNotNull())
    keys = sorted(row[0] for row in objects.select(sql.explode(sql.map_keys(line))).distinct().collect())
    partition_cols = [columns.quoted(name) for name in text.rows.columns[1:] if name not in keys]
    located = objects.select(*(line[key].alias(key) for key in keys), *partition_cols, LOCATION)
    return Dataset(source, located.drop(LOCATION), located)


def _with_locations(source: Source, df: DataFrame) -> Dataset:
    """The dataset of a DataFrame whose last two columns are each row's file and number."""
    df = df.toDF(*df.columns[:-2], "_file_of_row", "_row_in_file")
    location = sql.struct(sql.col("_file_of_row").alias("file"), sql.col("_row_in_file").alias("row"))
    rows, located = (frame.drop(*df.columns[-2:]) for frame in (df, df.select("*", location.alias(LOCATION))))
    return Dataset(source, rows, located)


def _numbered_in_files(source: Source, rows: DataFrame) -> Dataset:
    """Number the rows within each file. Spark reads a file in blocks, whose rows have consecutive ids."""
    keys = ["_file_of_row", "_block_of_row"]
    marked = rows.select("*", "_metadata.file_path", "_metadata.file_block_start", sql.monotonically_increasing_id())
    marked = marked.toDF(*rows.columns, *keys, "_id_of_row")
    blocks = marked.groupBy(*keys).agg(sql.max("_id_of_row").alias("last"), sql.count("*").alias("rows"))
    so_far = sql.sum("rows").over(Window.partitionBy(keys[0]).orderBy(keys[1]))
    shifts = blocks.select(*keys, (so_far - sql.col("last")).alias("_shift_of_row"))
    numbered = marked.join(sql.broadcast(shifts), keys, "left").select(
        *map(columns.quoted, rows.columns), keys[0], sql.col("_id_of_row") + sql.col("_shift_of_row")
    )
    return _with_locations(source, numbered)._replace(rows=rows)
