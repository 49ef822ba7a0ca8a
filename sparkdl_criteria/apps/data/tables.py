"""A user's files as one table, whose rows can be named by their file and their number in it."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pyspark.sql import Column, DataFrame, Row, SparkSession, Window, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import column_files, delimited, lines, sentence_files
from sparkdl_criteria.apps.data.sources import HIDDEN, Kind, Source, reading, set_unless_set, shown
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.training.samples import ROW_BITS

#: The column of `Table.placed` that has a row's `file`, and its number there from 1 as `row`.
PLACE = "_place_in_file"
_CORRUPT, _ORIGIN = "_corrupt_record", re.compile(r"row (\d+) of partition (\d+)")
_UNITS = {Kind.TEXT: "line", Kind.CONLLU: "sentence"}


class Field(NamedTuple):
    """A column that a user has named."""

    name: str
    column: Column
    type: types.DataType
    metadata: dict[str, Any]


class Table(NamedTuple):
    """`placed` has the same rows in the same partitions as `rows`, but may need a pass of its own to number them."""

    source: Source
    rows: DataFrame
    placed: DataFrame

    def field(self, flag: str, given: str | None, *usual: str) -> Field:
        """The column that `flag` has `given`, or else the first of the `usual` that there is."""
        owner, present = self.source.owner, [name.lower() for name in self.rows.columns]
        if given is None and (given := next((name for name in usual if name in present), None)) is None:
            listed = ", ".join(f"{name} ({kind})" for name, kind in self.rows.dtypes)
            raise ValueError(
                f"{owner}: {self.source.path} has the columns {listed:.500}; expected {' or '.join(usual)}, "
                f"or another name with {flag}"
            )
        column, found = columns.find(owner, self.rows, flag, given)
        return Field(given, column, found.dataType, found.metadata)

    def has(self, name: str) -> bool:
        """Whether there is such a column, in any case of letters."""
        return name.lower() in map(str.lower, self.rows.columns)

    def describe(self, place: Row) -> str:
        """A value of `PLACE` in words."""
        return f"{_UNITS.get(self.source.kind, 'row')} {place.row} of {shown(place.file)}"

    def refuse(self, fault: Column, describe: Callable[[str], str] = str) -> None:
        """Raise for the first row whose `fault` is not null. `describe` makes of it a text that follows "has"."""
        with reading(self.source.owner, self.source.path):
            if self.rows.where(fault.isNotNull()).isEmpty():
                return
            faulty = self.placed.select(PLACE, fault.alias("fault")).where("fault is not null")
            place, text = faulty.orderBy(PLACE).take(1)[0]
        raise ValueError(f"{self.source.owner}: {self.describe(place)} has {' '.join(describe(text).split())}")

    @contextlib.contextmanager
    def naming_files(self) -> Iterator[None]:
        """Around a job on all rows. Its complaint about a row of a partition becomes one about a row of a file."""

        def in_file(match: re.Match[str]) -> str:
            origin = (int(match[2]) << ROW_BITS) + int(match[1])
            numbered = self.placed.select(PLACE, sql.monotonically_increasing_id().alias("origin"))
            return next((self.describe(row[0]) for row in numbered.where(f"origin = {origin}").take(1)), match[0])

        try:
            with reading(self.source.owner, self.source.path):
                yield
        except ValueError as error:
            raise ValueError(_ORIGIN.sub(in_file, str(error))) from None


def read(
    spark: SparkSession,
    owner: str,
    path: str,
    unnamed: Kind,
    wanted: Sequence[str],
    encoding: str | None = None,
    words: column_files.Choice | None = None,
) -> Table:
    """The rows of a file, folder or glob. A CSV file's header is the line with the most of the `wanted` columns.

    Plain text has the columns `file` and `text`, a column file has `words` and `tags`, and all those of CSV are
    strings. For a job that reads `words`, text or CSV that has a word to a line is a column file too.
    """
    source = Source.find(spark, owner, path, unnamed, encoding)
    with reading(owner, path):
        if source.kind == Kind.PARQUET:
            table = _parquet(source)
        elif source.kind in (Kind.CONLLU, Kind.COLUMNS):
            table = _sentences(source, words or column_files.Choice())
        else:
            table = _from_lines(source, wanted, words)
        if table.rows.isEmpty():
            raise ValueError(f"{owner}: {path} holds no {_UNITS.get(table.source.kind, 'row')}s ({HIDDEN})")
    return table


def _sentences(source: Source, words: column_files.Choice) -> Table:
    return _with_places(source._replace(kind=Kind.CONLLU), sentence_files.read(source, words))


def _from_lines(source: Source, wanted: Sequence[str], words: column_files.Choice | None) -> Table:
    as_text = source._replace(kind=Kind.TEXT)
    if source.encoding:
        text = _with_places(as_text, lines.read_encoded(source))
        file = sql.col(PLACE)["file"]
    else:
        text = _counted(as_text, lines.read_utf8(source))
        file = sql.col("_metadata.file_path")
    if source.kind == Kind.JSON:
        return _json(source, text)
    named = text.placed if source.encoding else text.rows
    if words and _is_column_file(source, named.where(source.is_data(file)), wanted, words):
        return _sentences(source, words)
    if source.kind == Kind.CSV:
        return _with_places(source, delimited.read(source, text.rows, wanted))
    of_folders = [columns.quoted(own) for own in text.rows.columns[1:] if own.lower() not in ("file", "text")]
    line: list[Column | str] = [sql.col("value").alias("text"), *of_folders]
    placed = text.placed.select(sql.col(PLACE)["file"].alias("file"), *line, PLACE)
    return Table(source, named.select(file.alias("file"), *line), placed)


def _is_column_file(source: Source, text: DataFrame, wanted: Sequence[str], words: column_files.Choice) -> bool:
    head = column_files.Head(row[0] for row in text.select(sql.substring("value", 1, 1000)).take(column_files.HEAD))
    if source.kind == Kind.CSV:
        if not head.has_tabs or words.sentences is not None:
            return False
        # A header's own names may be numbers, as those that pandas makes up are.
        return len(head.lengths) > 1 if words.is_by_number else not head.is_table(wanted) and head.is_column_file(words)
    if head.may_be_words_alone and not words.is_by_number:
        print(
            f"Warning: {source.path} is read with a sentence to a line; if it has a word to a line and blank lines "
            f"between its sentences, pass {words.words_flag} 1",
            flush=True,
        )
    return words.is_by_number or bool(set(head.names) & set(column_files.SENTENCES)) or head.is_column_file(words)


def _parquet(source: Source) -> Table:
    # Else Spark may refuse a whole file for one of pandas' timestamps, which it now reads as a number.
    set_unless_set(source.spark, "spark.sql.legacy.parquet.nanosAsLong", True)
    rows = source.reader.option("mergeSchema", True).parquet(source.path)
    return _with_places(source, rows.select("*", "_metadata.file_path", sql.col("_metadata.row_index") + 1))


def _json(source: Source, text: Table) -> Table:
    line = sql.col("value")
    rows = None if source.encoding else source.reader.option("columnNameOfCorruptRecord", _CORRUPT).json(source.path)
    if rows is None or _CORRUPT in rows.columns:
        # Spark answers no query for that column alone, so the lines are parsed again.
        parsed = sql.from_json(line, f"{_CORRUPT} string", {"columnNameOfCorruptRecord": _CORRUPT})
        fault = sql.format_string(
            "%.60s, expected JSON Lines: one whole object on each line, and no other text", parsed[_CORRUPT]
        )
        text.refuse(sql.when(parsed[_CORRUPT].isNotNull(), fault))
    if rows is not None:
        return _counted(source, rows)
    # Spark infers no types from a column of lines, so the values stay text, as those of CSV do.
    objects = text.placed.withColumn("value", sql.from_json(line, "map<string, string>")).where(line.isNotNull())
    keys = sorted(row[0] for row in objects.select(sql.explode(sql.map_keys(line))).distinct().collect())
    of_folders = [columns.quoted(name) for name in text.rows.columns[1:] if name not in keys]
    placed = objects.select(*(line[key].alias(key) for key in keys), *of_folders, PLACE)
    return Table(source, placed.drop(PLACE), placed)


def _with_places(source: Source, df: DataFrame) -> Table:
    """For rows whose last two columns are their file and their number."""
    df = df.toDF(*df.columns[:-2], "_file_of_row", "_row_in_file")
    place = sql.struct(sql.col("_file_of_row").alias("file"), sql.col("_row_in_file").alias("row"))
    rows, placed = (own.drop(*df.columns[-2:]) for own in (df, df.select("*", place.alias(PLACE))))
    return Table(source, rows, placed)


def _counted(source: Source, rows: DataFrame) -> Table:
    """Spark reads such files in blocks, and the rows of a block have consecutive ids."""
    keys = ["_file_of_row", "_block_of_row"]
    marked = rows.select("*", "_metadata.file_path", "_metadata.file_block_start", sql.monotonically_increasing_id())
    marked = marked.toDF(*rows.columns, *keys, "_id_of_row")
    blocks = marked.groupBy(*keys).agg(sql.max("_id_of_row").alias("last"), sql.count("*").alias("rows"))
    so_far = sql.sum("rows").over(Window.partitionBy(keys[0]).orderBy(keys[1]))
    shifts = blocks.select(*keys, (so_far - sql.col("last")).alias("_shift_of_row"))
    numbered = marked.join(sql.broadcast(shifts), keys, "left").select(
        *map(columns.quoted, rows.columns), keys[0], sql.col("_id_of_row") + sql.col("_shift_of_row")
    )
    return _with_places(source, numbered)._replace(rows=rows)
