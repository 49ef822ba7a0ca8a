"""The checked lines of text files. Spark would replace bytes that it cannot decode, and die of an endless line."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import binary, whole_files
from sparkdl_criteria.apps.data.sources import COMPRESSED, LONGEST_LINE_MIB, TOO_LONG, Source, shown

_LONGEST = LONGEST_LINE_MIB << 20
# Hadoop then holds no more of a line, but passes over a longer one in silence. The few bytes are for its end.
_CAPPED = {"mapreduce.input.linerecordreader.line.maxlength": str(_LONGEST + 16)}


def read_utf8(source: Source) -> DataFrame:
    """Spark's own `value` of each line, and the columns of the folders."""
    text, file = source.reader.options(**_CAPPED).text(source.path), sql.col("_metadata.file_path")
    unread = _check(source.owner, text, file, sql.col("value"), sql.col("_metadata.file_size"))
    whole = [name for name, size in unread.items() if size <= _LONGEST and not COMPRESSED.search(name)]
    if len(whole) < len(source.files):
        # A line may have been passed over. Only the CSV parser stops at one, but it takes a whole file in one task.
        options = {"sep": "\uffff", "quote": "", "encoding": "ISO-8859-1", "maxCharsPerColumn": str(_LONGEST)}
        cells = source.reader.options(**options).csv(source.path, "line string", multiLine=True)
        cells.where(~file.isin(whole)).agg(sql.max(sql.length("line"))).collect()
    return text


def read_encoded(source: Source) -> DataFrame:
    """The same in the source's own encoding, followed by each line's file and number."""
    remedy = f"convert it to UTF-8, as with iconv -f {source.encoding} -t UTF-8, and leave --encoding out"
    return whole_files.parse(source, _numbered, {"value": types.StringType()}, remedy)


def check(owner: str, df: DataFrame, file: Column, text: Column) -> None:
    """Refuse texts that are not UTF-8 or too long."""
    _check(owner, df, file, text, sql.lit(0))


def _numbered(name: str, lines: Iterator[str]) -> Iterator[dict[str, Any]]:
    return ({"value": line, "_row": number} for number, line in enumerate(lines, 1))


def _check(owner: str, df: DataFrame, file: Column, text: Column, file_size: Column) -> dict[str, int]:
    """For each file that has lines, how many of its bytes are not in them, if each ends in one byte."""
    size = sql.length(data := text.cast("binary"))
    rows = df.select(file, file_size.cast("long"), size, sql.when(size <= _LONGEST, data))
    found = rows.toDF("file", "file_size", "size", "data").mapInArrow(
        _survey, "file string, file_size long, size long, fault string"
    )
    unread = sql.max("file_size") - sql.sum("size")
    files = found.groupBy("file").agg(sql.min("fault").alias("fault"), unread.alias("unread")).collect()
    for row in sorted(row for row in files if row.fault):
        raise ValueError(f"{owner}: {shown(row.file)} {row.fault}")
    return {row.file: row.unread or 0 for row in files}


def _survey(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The bytes of each file in each batch, until a fault."""
    schema = pa.schema({"file": pa.string(), "file_size": pa.int64(), "size": pa.int64(), "fault": pa.string()})
    for batch in filter(len, batches):
        for row in range(len(batch)) if _fault(batch) else ():
            if fault := _fault(batch.slice(row, 1)):
                yield pa.RecordBatch.from_pylist([{"file": batch["file"][row].as_py(), "fault": fault}], schema)
                return
        sums = pa.table(batch).group_by(["file", "file_size"], use_threads=False)
        sizes = sums.aggregate([("size", "sum"), ("size", "count")]).to_pylist()
        rows = [row | {"size": (row["size_sum"] or 0) + row["size_count"]} for row in sizes]
        yield pa.RecordBatch.from_pylist(rows, schema)


def _fault(rows: pa.RecordBatch) -> str | None:
    if (pc.max(rows["size"]).as_py() or 0) > _LONGEST:
        return TOO_LONG
    try:
        if not pc.any(pc.match_substring(rows["data"].cast(pa.large_string()), "\0")).as_py():
            return None
    except pa.ArrowInvalid:
        pass
    return binary.not_text(rows["data"][0].as_py() or b"")
