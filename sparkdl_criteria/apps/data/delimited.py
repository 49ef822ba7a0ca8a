"""CSV files as rows of strings. The columns that a job needs tell which line is the header, and so the separator."""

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

from sparkdl_criteria.apps.data.sources import LONGEST_LINE_MIB, Source, set_unless_set, shown
from sparkdl_criteria.spark.data.columns import quoted

#: The header must be among so many first rows of each file.
HEADER_ROWS = 20
_LONGEST_HEADER = 100_000


def read(source: Source, lines: DataFrame, wanted: Sequence[str]) -> DataFrame:
    """The header's columns and those of the folders, then each row's `file` and its number below the header."""
    separator, names = _header(source, lines, wanted)
    rows = _rows(source, names, sep=separator)
    found = _survey(rows, len(names))
    # Spark takes the first line's end for that of all. And many programs that write tabs use no quotes.
    for options in ({"lineSep": "\n"}, *[{"quote": ""}] * (separator == "\t")):
        if (found.too_wide or found.spanning) and ("quote" not in options or _all_lines_are_rows(lines, len(names))):
            other = _survey(candidate := _rows(source, names, sep=separator, **options), len(names))
            if not (other.headless or other.too_wide or other.spanning):
                rows, found = candidate, other
    _report(source.owner, found, len(names))
    of_folders = [own for own in rows.columns[len(names) + 1 : -3] if own.lower() not in map(str.lower, names)]
    kept = rows.where(~_is_blank(len(names))).select(
        *rows.columns[: len(names)], *map(quoted, of_folders), "_file", "_row"
    )
    return kept.toDF(*names, *of_folders, "_file", "_row")


def _cells(count: int) -> list[str]:
    """One more than the header has, to catch rows with too many fields."""
    return [f"_cell{k}" for k in range(count + 1)]


def _rows(source: Source, names: list[str], **options: str) -> DataFrame:
    reader = source.reader.options(**options, ignoreLeadingWhiteSpace=True, ignoreTrailingWhiteSpace=True)
    reader = reader.options(maxCharsPerColumn=LONGEST_LINE_MIB << 20, encoding=_charset(source))
    raw = reader.csv(source.path, ", ".join(f"{own} string" for own in _cells(len(names))), multiLine=True, escape='"')
    raw = raw.select("*", sql.col("_metadata.file_path").alias("_file"))
    schema = raw.select("*", sql.lit(0).cast("long").alias("_row"), sql.lit("").alias("_fault")).schema
    nullable = types.StructType([types.StructField(own.name, own.dataType) for own in schema])
    return raw.mapInArrow(functools.partial(_below_headers, names), nullable)


def _charset(source: Source) -> str:
    """Java's name for the encoding. It takes most of Python's, but means IBM's code page by cp932 and its kin."""
    if source.encoding is None:
        return "UTF-8"
    set_unless_set(source.spark, "spark.sql.legacy.javaCharsets", True)
    return re.sub(r"-(?=[lb]e$)|(?<=^mac)-", "", re.sub(r"^cp(?=874|932|949|950)", "ms", source.encoding))


def _is_blank(count: int) -> Column:
    """In a single column, an empty cell is a row's value."""
    return (sql.btrim(sql.concat_ws("", *_cells(count))) == "") & sql.lit(count > 1)


def _all_lines_are_rows(lines: DataFrame, count: int) -> bool:
    cells = sql.size(sql.split("value", "\t"))
    return count > 1 and lines.where((cells != count) & (sql.btrim("value") != "")).isEmpty()


def _header(source: Source, lines: DataFrame, wanted: Sequence[str]) -> tuple[str, list[str]]:
    first = [row[0] for row in lines.select(sql.substring("value", 1, _LONGEST_HEADER)).take(2 * HEADER_ROWS)]
    separators, names = "\t,;|" if ".tsv" in source.files[0].lower() else ",;\t|", {own.lower() for own in wanted}
    candidates = [
        (separator, list(map(_bare, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))))
        for line in first
        for separator in separators
    ]
    separator, header = max(candidates, key=lambda own: len(names & set(map(str.lower, own[1]))), default=("", []))
    if not names & set(map(str.lower, header)):
        raise ValueError(
            f"{source.owner}: {source.path} starts with {first[:1]!r:.200}, expected a header with columns among "
            f"{list(dict.fromkeys(wanted))}; add one, or name the columns with the flags that end in -col"
        )
    return separator, [name or f"column {k}" for k, name in enumerate(header, 1)]


def _bare(cell: str | None) -> str:
    return (cell or "").lstrip("\ufeff").strip().strip('"').strip()


def _below_headers(names: list[str], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Each file comes whole and in order, since Spark does not split one whose fields may hold line breaks."""
    for _, pieces in itertools.groupby(_by_file(batches), lambda piece: piece["_file"][0].as_py()):
        order, number = None, 0
        for piece in pieces:
            while order is None and len(piece) and number < HEADER_ROWS:
                order = _order(names, [column[0].as_py() for column in piece.columns[: len(names)]])
                last, piece, number = piece.slice(0, 1), piece.slice(1), number + 1 if order is None else 0
            if order is not None and len(piece):
                cells = [*(piece.column(k) for k in order), *piece.columns[len(names) :]]
                yield _numbered(pa.RecordBatch.from_arrays(cells, piece.schema.names), number, None)
                number += len(piece)
        if order is None:
            yield _numbered(last, 0, f"has no header with the columns {names!r:.200} in its first {HEADER_ROWS} rows")


def _by_file(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in filter(len, batches):
        ends = pc.run_end_encode(batch["_file"]).run_ends.to_pylist()
        yield from (batch.slice(start, stop - start) for start, stop in itertools.pairwise([0, *ends]))


def _order(names: list[str], cells: list[str | None]) -> list[int] | None:
    """Where each name stands in this row, if it is a header."""
    found = [(_bare(cell) or f"column {k}").lower() for k, cell in enumerate(cells, 1)]
    if found == (wanted := [name.lower() for name in names]):
        return list(range(len(names)))
    return list(map(found.index, wanted)) if sorted(found) == sorted(set(wanted)) == sorted(wanted) else None


def _numbered(piece: pa.RecordBatch, before: int, fault: str | None) -> pa.RecordBatch:
    added = pa.array(np.arange(len(piece)) + before + 1), pa.repeat(pa.scalar(fault, pa.string()), len(piece))
    return pa.RecordBatch.from_arrays([*piece.columns, *added], [*piece.schema.names, "_row", "_fault"])


def _survey(rows: DataFrame, count: int) -> Row:
    """The first row with each kind of fault, and the number of blank ones."""
    place, cells = sql.struct("_file", "_row", "_fault"), _cells(count)
    tests = {
        "headless": sql.col("_fault").isNotNull(),
        "too_wide": sql.btrim(sql.col(cells[-1])) != "",
        "spanning": sql.concat_ws("", *cells).rlike("[\r\n]"),
    }
    firsts = [sql.min(sql.when(test, place)).alias(name) for name, test in tests.items()]
    return rows.agg(*firsts, sql.count_if(_is_blank(count)).alias("blank")).collect()[0]


def _report(owner: str, found: Row, count: int) -> None:
    if place := found.headless:
        raise ValueError(f"{owner}: {shown(place[0])} {place[2]}; give all files one header and one separator")
    if place := found.too_wide:
        raise ValueError(
            f"{owner}: row {place[1]} of {shown(place[0])} has more fields than the {count} of the header; "
            'put "quotes" around a value that holds the separator'
        )
    if place := found.spanning:
        print(
            f"Warning: row {place[1]} of {shown(place[0])} is the first that spans several lines. "
            "If it should not, a quote there is not closed",
            flush=True,
        )
    if found.blank:
        print(f"Skipping {found.blank:,} rows in which every cell is empty", flush=True)
