"""Text files that Python decodes and parses, each in one task: formats and encodings that Spark cannot read."""

import bz2
import functools
import gzip
import io
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
from pyspark.sql import DataFrame, types
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import to_arrow_schema

from sparkdl_criteria.apps.data import binary
from sparkdl_criteria.apps.data.messages import MAX_LINE_MIB, TOO_LONG, display_path
from sparkdl_criteria.apps.data.sources import Source
from sparkdl_criteria.spark.cluster.sessions import cached, uncache
from sparkdl_criteria.spark.data.columns import quoted

# Each file reaches one task as a single value.
MAX_FILE_MIB = 128
_ROWS_PER_BATCH, _CHARACTERS_PER_BATCH = 2048, 1 << 22

#: Maps a file's name and lines to its rows, each with its number as `_row`.
Parser = Callable[[str, Iterator[str]], Iterator[dict[str, Any]]]


class ParseError(Exception):
    """What is wrong with a file. The message is appended to the file's name."""


def parse(
    source: Source, parser: Parser, fields: dict[str, types.DataType], remedy: str, skips_notes: bool = False
) -> DataFrame:
    """The validated and cached rows: the parser's `fields`, the partition columns, `_file` and `_row`.

    `remedy` says what to do about a file that is too large. With `skips_notes`, a README or licence is left out.
    """
    files = source.reader.load(source.path, "binaryFile")
    files = files.where(source.is_data(sql.col("path"))) if skips_notes else files
    for file in files.where(sql.col("length") > MAX_FILE_MIB << 20).select("path").take(1):
        raise ValueError(f"{source.owner}: {display_path(file.path)} is larger than {MAX_FILE_MIB} MiB; {remedy}")
    partition_cols = [name for name in files.columns[4:] if name.lower() not in fields]
    fields = (
        fields | dict.fromkeys([*partition_cols, "_file", "_problem"], types.StringType()) | {"_row": types.LongType()}
    )
    schema = types.StructType([types.StructField(name, dtype) for name, dtype in fields.items()])
    given = files.select(
        "content", sql.col("path").alias("_file"), *(sql.col(quoted(name)).cast("string") for name in partition_cols)
    )
    rows = given.mapInArrow(functools.partial(_parse_files, parser, source.encoding, to_arrow_schema(schema)), schema)
    if problem := cached(rows).agg(sql.min("_problem")).collect()[0][0]:
        uncache(rows)
        raise ValueError(f"{source.owner}: {problem}")
    return rows.drop("_problem")


def _parse_files(
    parser: Parser, encoding: str | None, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for file in (file for batch in batches for k in range(len(batch)) for file in batch.slice(k, 1).to_pylist()):
        text, rows = _Text(display_path(file["_file"]), file.pop("content"), encoding), []
        for row in text.parsed(parser):
            rows.append(row | file)
            if len(rows) == _ROWS_PER_BATCH or text.characters > _CHARACTERS_PER_BATCH:
                yield pa.RecordBatch.from_pylist(rows, schema)
                rows, text.characters = [], 0
        if rows:
            yield pa.RecordBatch.from_pylist(rows, schema)


class _Text:
    """The lines of one file. An overlong line, which even a small compressed file can hold, is an error."""

    def __init__(self, name: str, content: bytes, encoding: str | None) -> None:
        self._name, self._content, self._encoding = name, content, encoding
        #: The characters read since the caller last reset this.
        self.characters = 0

    def parsed(self, parser: Parser) -> Iterator[dict[str, Any]]:
        """The parser's rows. At the first error, a last row that describes it as `_problem`."""
        try:
            yield from parser(self._name, self._lines())
        except UnicodeError:
            yield {"_problem": f"{self._name} {binary.not_text(self._open().readline(80), self._encoding)}"}
        except (OSError, EOFError, zlib.error) as error:
            compression, ending = ("gzip", ".gz") if self._name.lower().endswith(".gz") else ("bzip2", ".bz2")
            advice = f"copy it again, or drop the {ending} from its name"
            yield {"_problem": f"{self._name} is not a whole {compression} file ({error}); {advice}"}
        except ParseError as error:
            yield {"_problem": f"{self._name}{error}"}

    def _open(self) -> IO[bytes]:
        openers: dict[str, Any] = {"gz": gzip.open, "bz2": bz2.open}
        return openers.get(self._name.lower().rpartition(".")[2], lambda stream: stream)(io.BytesIO(self._content))

    def _lines(self) -> Iterator[str]:
        text, longest = io.TextIOWrapper(self._open(), self._encoding or "utf-8"), MAX_LINE_MIB << 20
        lines = iter(functools.partial(text.readline, longest + 2), "")
        for line in itertools.chain((first.removeprefix("\ufeff") for first in itertools.islice(lines, 1)), lines):
            if "\0" in line:  # UTF-16 without its byte-order mark is valid in most other encodings.
                raise UnicodeError
            self.characters += len(line)
            yield (line := line.removesuffix("\n"))
            if len(line) > longest:
                raise ParseError(f" {TOO_LONG}")
