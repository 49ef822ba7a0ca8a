"""CSV files as rows of strings. The header and the separator are found by the column names that a job needs."""

import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, Row, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data.messages import HIDDEN, MAX_LINE_MIB, display_path
from sparkdl_criteria.apps.data.sources import Source
from sparkdl_criteria.spark.cluster.settings import set_default
from sparkdl_criteria.spark.data.columns import quoted

#: The header must be among this many first rows of each file.
HEADER_ROWS = 20
_MAX_HEADER_LENGTH = 100_000
# The separators of a file without a header. The first ones are the least likely to be part of a value.
_BY_RARITY = "\t", "::", ";", "|", ",", " "


class NoHeader(ValueError):
    """No line has a wanted column. A job with a flag for files without a header words its own advice."""

    def __init__(self, message: str, first_line: str = "") -> None:
        super().__init__(message)
        self.first_line = first_line

    @property
    def first_row(self) -> list[str]:
        """The fields of the first line that is not empty."""
        return next(iter(_splits(self.first_line).values()))


def read(source: Source, lines: DataFrame, wanted: Sequence[str], given: Sequence[str] | None = None) -> DataFrame:
    """The header's columns, the partition columns, and each row's `_file` and its number below the header, `_row`.

    If the names of the columns are `given`, the files have no header.
    """
    first = [row[0] for row in lines.select(sql.substring("value", 1, _MAX_HEADER_LENGTH)).take(2 * HEADER_ROWS)]
    separator, names = (_separator(source, first, given, wanted), [*given]) if given else _header(source, first, wanted)
    rows = _rows(source, names, not given, sep=separator)
    found = _find_problems(rows, len(names))
    # Spark assumes that all lines end as the first does, and many programs that write tabs use no quotes. Try both.
    for options in ({"lineSep": "\n"}, *[{"quote": ""}] * (separator == "\t")):
        if (found.too_wide or found.multiline) and ("quote" not in options or _all_lines_are_rows(lines, len(names))):
            other = _find_problems(candidate := _rows(source, names, not given, sep=separator, **options), len(names))
            if not (other.no_header or other.too_wide or other.multiline):
                rows, found = candidate, other
    _report_problems(source.owner, found, len(names), "first row" if given else "header")
    if found.total == found.blank:
        raise ValueError(f"{source.owner}: {source.path} holds no rows ({HIDDEN})")
    partition_cols = [name for name in rows.columns[len(names) + 1 : -3] if name.lower() not in map(str.lower, names)]
    kept = rows.where(~_is_blank(len(names))).select(
        *rows.columns[: len(names)], *map(quoted, partition_cols), "_file", "_row"
    )
    return kept.toDF(*names, *partition_cols, "_file", "_row")


def _cells(count: int) -> list[str]:
    """One more than the header has, to catch rows with too many fields."""
    return [f"_cell{k}" for k in range(count + 1)]


def _rows(source: Source, names: list[str], has_header: bool, **options: str) -> DataFrame:
    reader = source.reader.options(**options, ignoreLeadingWhiteSpace=True, ignoreTrailingWhiteSpace=True)
    reader = reader.options(maxCharsPerColumn=MAX_LINE_MIB << 20, encoding=_charset(source))
    raw = reader.csv(
        source.path, ", ".join(f"{cell} string" for cell in _cells(len(names))), multiLine=True, escape='"'
    )
    raw = raw.select("*", sql.col("_metadata.file_path").alias("_file"))
    if not has_header:
        raw = raw.withColumn("_cell0", sql.regexp_replace("_cell0", '^\ufeff(?:"(.*)"$)?', "$1"))
    schema = raw.select("*", sql.lit(0).cast("long").alias("_row"), sql.lit("").alias("_problem")).schema
    nullable = types.StructType([types.StructField(field.name, field.dataType) for field in schema])
    return raw.mapInArrow(functools.partial(_below_headers, names, has_header), nullable)


def _charset(source: Source) -> str:
    """Java's name for the encoding. Java accepts most of Python's, but takes cp932 and the like for IBM code pages."""
    if source.encoding is None:
        return "UTF-8"
    set_default(source.spark, "spark.sql.legacy.javaCharsets", True)
    return re.sub(r"-(?=[lb]e$)|(?<=^mac)-", "", re.sub(r"^cp(?=874|932|949|950)", "ms", source.encoding))


def _is_blank(count: int) -> Column:
    """Whether all cells are empty. In a file of one column, that is a missing value and not a blank row."""
    return (sql.btrim(sql.concat_ws("", *_cells(count))) == "") & sql.lit(count > 1)


def _all_lines_are_rows(lines: DataFrame, count: int) -> bool:
    cells = sql.size(sql.split("value", "\t"))
    return count > 1 and lines.where((cells != count) & (sql.btrim("value") != "")).isEmpty()


def _fields(line: str, separator: str) -> list[str]:
    if len(separator) > 1:
        return list(map(_stripped, line.split(separator)))
    return list(map(_stripped, next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])))


def _splits(line: str) -> dict[str, list[str]]:
    """The fields of a line for each separator that it has, or else the line as one field."""
    rows = {separator: _fields(line.strip(" "), separator) for separator in _BY_RARITY}
    return {separator: row for separator, row in rows.items() if len(row) > 1} or {",": rows[","]}


def _first_filled(first: list[str]) -> str:
    return next((line for line in first if line.strip("\ufeff" + "".join(_BY_RARITY))), "")


def _matches(cells: list[str], wanted: Sequence[str]) -> int:
    return len(set(map(str.lower, wanted)) & set(map(str.lower, cells)))


def _separator(source: Source, first: list[str], names: Sequence[str], wanted: Sequence[str]) -> str:
    """For files without a header: the one that gives the first row a field for each name."""
    rows = _splits(line := _first_filled(first))
    if len(names) == 1 and list(rows) == [" "]:
        rows = {",": _fields(line, ",")}
    if any(_matches(row, wanted) >= min(len(names), 2) for row in rows.values()):
        raise ValueError(f"{source.owner}: {source.path} starts with the header {line!r:.200}; leave --columns out")
    for separator, row in rows.items():
        if len(row) == len(names):
            return separator
    raise ValueError(
        f"{source.owner}: {source.path} starts with {line!r:.200}, expected {len(names)} fields as in --columns; "
        "name every column there, also those that the job does not need"
    )


def _header(source: Source, first: list[str], wanted: Sequence[str]) -> tuple[str, list[str]]:
    separators = *("\t,;|" if ".tsv" in source.files[0].lower() else ",;\t|"), "::"
    candidates = [(separator, _fields(line, separator)) for line in first for separator in separators]
    separator, header = max(candidates, key=lambda pair: _matches(pair[1], wanted), default=("", []))
    # Any title or text has spaces, so those count only as a last resort.
    if not _matches(header, wanted) and _matches(spaced := _fields(_first_filled(first).strip(), " "), wanted) > 1:
        separator, header = " ", spaced
    if not _matches(header, wanted):
        raise NoHeader(
            f"{source.owner}: {source.path} starts with {first[:1]!r:.200}, expected a header with columns among "
            f"{list(dict.fromkeys(wanted))}; add one, or name the columns with the flags that end in -col",
            _first_filled(first),
        )
    return separator, [name or f"column {k}" for k, name in enumerate(header, 1)]


def _stripped(cell: str | None) -> str:
    return (cell or "").lstrip("\ufeff").strip().strip('"').strip()


def _below_headers(names: list[str], has_header: bool, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The numbered rows below each file's header, with the columns in the order of `names`.

    Each file arrives whole and in order, since Spark does not split one whose fields may hold line breaks.
    """
    for _, chunks in itertools.groupby(_by_file(batches), lambda chunk: chunk["_file"][0].as_py()):
        order, number = None if has_header else list(range(len(names))), 0
        for chunk in chunks:
            while order is None and len(chunk) and number < HEADER_ROWS:
                order = _order(names, [column[0].as_py() for column in chunk.columns[: len(names)]])
                last, chunk, number = chunk.slice(0, 1), chunk.slice(1), number + 1 if order is None else 0
            if order is not None and len(chunk):
                cells = [*(chunk.column(k) for k in order), *chunk.columns[len(names) :]]
                yield _numbered(pa.RecordBatch.from_arrays(cells, chunk.schema.names), number, None)
                number += len(chunk)
        if order is None:
            yield _numbered(last, 0, f"has no header with the columns {names!r:.200} in its first {HEADER_ROWS} rows")


def _by_file(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in filter(len, batches):
        ends = pc.run_end_encode(batch["_file"]).run_ends.to_pylist()
        yield from (batch.slice(start, stop - start) for start, stop in itertools.pairwise([0, *ends]))


def _order(names: list[str], cells: list[str | None]) -> list[int] | None:
    """Where each name stands in this row, if it is a header."""
    found = [(_stripped(cell) or f"column {k}").lower() for k, cell in enumerate(cells, 1)]
    if found == (wanted := [name.lower() for name in names]):
        return list(range(len(names)))
    return list(map(found.index, wanted)) if sorted(found) == sorted(set(wanted)) == sorted(wanted) else None


def _numbered(chunk: pa.RecordBatch, before: int, problem: str | None) -> pa.RecordBatch:
    added = pa.array(np.arange(len(chunk)) + before + 1), pa.repeat(pa.scalar(problem, pa.string()), len(chunk))
    return pa.RecordBatch.from_arrays([*chunk.columns, *added], [*chunk.schema.names, "_row", "_problem"])


def _find_problems(rows: DataFrame, count: int) -> Row:
    """The first row with each type of problem, and the numbers of blank rows and of all."""
    location, cells = sql.struct("_file", "_row", "_problem"), _cells(count)
    tests = {
        "no_header": sql.col("_problem").isNotNull(),
        "too_wide": sql.btrim(sql.col(cells[-1])) != "",
        "multiline": sql.concat_ws("", *cells).rlike("[\r\n]"),
    }
    firsts = [sql.min(sql.when(test, location)).alias(name) for name, test in tests.items()]
    return rows.agg(*firsts, sql.count_if(_is_blank(count)).alias("blank"), sql.count("*").alias("total")).collect()[0]


def _report_problems(owner: str, found: Row, count: int, model_row: str) -> None:
    if location := found.no_header:
        raise ValueError(
            f"{owner}: {display_path(location[0])} {location[2]}; give all files one header and one separator"
        )
    if location := found.too_wide:
        raise ValueError(
            f"{owner}: row {location[1]} of {display_path(location[0])} has more fields than the {count} of the "
            f'{model_row}; put "quotes" around a value that holds the separator'
        )
    if location := found.multiline:
        print(
            f"Warning: row {location[1]} of {display_path(location[0])} is the first that spans several lines. "
            "If it should not, a quote there is not closed",
            flush=True,
        )
    if found.blank:
        print(f"Skipping {found.blank:,} rows in which every cell is empty", flush=True)
