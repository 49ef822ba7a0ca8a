"""Validated lines of text files. Unchecked, Spark replaces bytes it cannot decode, and a huge line kills it."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import binary, whole_files
from sparkdl_criteria.apps.data.messages import MAX_LINE_MIB, TOO_LONG, display_path
from sparkdl_criteria.apps.data.sources import COMPRESSED, Source

_MAX_LINE_BYTES = MAX_LINE_MIB << 20
# Hadoop then buffers no more of a line, but silently skips a longer one. The extra bytes are for the line break.
_CAPPED = {"mapreduce.input.linerecordreader.line.maxlength": str(_MAX_LINE_BYTES + 16)}


def read_utf8(source: Source) -> DataFrame:
    """Each line as `value`, and the partition columns."""
    text, file = source.reader.options(**_CAPPED).text(source.path), sql.col("_metadata.file_path")
    unread = _check(source.owner, text, file, sql.col("value"), sql.col("_metadata.file_size"))
    whole = [name for name, size in unread.items() if size <= _MAX_LINE_BYTES and not COMPRESSED.search(name)]
    if len(whole) < len(source.files):
        # A line may have been skipped. Only the CSV parser fails on one, but it reads a whole file in one task.
        options = {"sep": "\uffff", "quote": "", "encoding": "ISO-8859-1", "maxCharsPerColumn": str(_MAX_LINE_BYTES)}
        cells = source.reader.options(**options).csv(source.path, "line string", multiLine=True)
        cells.where(~file.isin(whole)).agg(sql.max(sql.length("line"))).collect()
    return text


def read_encoded(source: Source) -> DataFrame:
    """As `read_utf8` for the source's encoding, followed by each line's file and number."""
    remedy = f"convert it to UTF-8, as with iconv -f {source.encoding} -t UTF-8, and leave --encoding out"
    return whole_files.parse(source, _numbered, {"value": types.StringType()}, remedy)


def check(owner: str, df: DataFrame, file: Column, text: Column) -> None:
    """Raise if a text is not UTF-8 or too long."""
    _check(owner, df, file, text, sql.lit(0))


def _numbered(name: str, lines: Iterator[str]) -> Iterator[dict[str, Any]]:
    return ({"value": line, "_row": number} for number, line in enumerate(lines, 1))


def _check(owner: str, df: DataFrame, file: Column, text: Column, file_size: Column) -> dict[str, int]:
    """Raise for a bad line. Returns each file's bytes that its lines do not account for, at one per line break."""
    size = sql.length(data := text.cast("binary"))
    rows = df.select(file, file_size.cast("long"), size, sql.when(size <= _MAX_LINE_BYTES, data))
    found = rows.toDF("file", "file_size", "size", "data").mapInArrow(
        _scan_lines, "file string, file_size long, size long, problem string"
    )
    unread = sql.max("file_size") - sql.sum("size")
    files = found.groupBy("file").agg(sql.min("problem").alias("problem"), unread.alias("unread")).collect()
    for row in sorted(row for row in files if row.problem):
        raise ValueError(f"{owner}: {display_path(row.file)} {row.problem}")
    return {row.file: row.unread or 0 for row in files}


def _scan_lines(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The number of bytes of each file in each batch. It stops at the first bad line, and describes it."""
    schema = pa.schema({"file": pa.string(), "file_size": pa.int64(), "size": pa.int64(), "problem": pa.string()})
    for batch in filter(len, batches):
        for row in range(len(batch)) if _problem(batch) else ():
            if problem := _problem(batch.slice(row, 1)):
                yield pa.RecordBatch.from_pylist([{"file": batch["file"][row].as_py(), "problem": problem}], schema)
                return
        sums = pa.table(batch).group_by(["file", "file_size"], use_threads=False)
        sizes = sums.aggregate([("size", "sum"), ("size", "count")]).to_pylist()
        rows = [row | {"size": (row["size_sum"] or 0) + row["size_count"]} for row in sizes]
        yield pa.RecordBatch.from_pylist(rows, schema)


def _problem(rows: pa.RecordBatch) -> str | None:
    if (pc.max(rows["size"]).as_py() or 0) > _MAX_LINE_BYTES:
        return TOO_LONG
    try:
        if not pc.any(pc.match_substring(rows["data"].cast(pa.large_string()), "\0")).as_py():
            return None
    except pa.ArrowInvalid:
        pass
    return binary.not_text(rows["data"][0].as_py() or b"")
