"""Finding the files behind a user's path, and their format."""

import codecs
import collections
import enum
import os
import re
from typing import NamedTuple
from urllib.parse import unquote

from pyspark.sql import Column, DataFrameReader, SparkSession
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import binary, spark_errors
from sparkdl_criteria.apps.data.messages import HIDDEN, display_path
from sparkdl_criteria.spark.cluster.settings import set_default

_COMPRESSION = r"\.(gz|bz2|snappy|lz4|zst|deflate)"
COMPRESSED = re.compile(f"{_COMPRESSION}$", re.IGNORECASE)
_SUFFIX = re.compile(rf"(\.\w+)({_COMPRESSION})?$", re.IGNORECASE)
_PROSE = re.compile(r"/(?!readme|licen[cs]e|notice)[^/]*\.txt(\.\w+)?$", re.IGNORECASE)
_NOTES = r"(?i)/(readme|licen[cs]e|notice)[^/]*$"
_PARTITIONS = re.compile(r"(.*?)((?:/[^/=]+=[^/]*)*)/[^/]*", re.DOTALL)


class FileFormat(enum.Enum):
    """The supported formats, each with its extensions."""

    PARQUET = ".parquet", ".parq", ".pq"
    CONLLU = (".conllu",)
    JSON = ".jsonl", ".json", ".ndjson"
    CSV = ".csv", ".tsv"
    COLUMNS = ".conll", ".conll03", ".conll2003", ".iob", ".iob2", ".bio"
    TEXT = ()

    @classmethod
    def of(cls, name: str) -> "FileFormat | None":
        """The format by the extension, which may be followed by that of a compression."""
        suffix = _SUFFIX.search(name)
        return next((member for member in cls if suffix and suffix[1].lower() in member.value), None)


class Source(NamedTuple):
    """The files of one format behind a file name, a folder or a glob."""

    spark: SparkSession
    owner: str
    path: str
    format: FileFormat
    files: list[str]
    options: dict[str, str]
    #: Python's name for the encoding, or None for UTF-8.
    encoding: str | None = None

    @classmethod
    def find(
        cls, spark: SparkSession, owner: str, path: str, default_format: FileFormat, encoding: str | None = None
    ) -> "Source":
        """Files with no known extension are read as `default_format`, or skipped if others have a known one."""
        if not path:
            raise ValueError(f"{owner}: the path of the input is empty, expected a file, a folder or a glob")
        path = os.path.expanduser(path)
        with spark_errors.reading(owner, path):
            files = sorted(spark.read.load(path, "binaryFile", recursiveFileLookup=True).inputFiles())
        if not files:
            raise ValueError(f"{owner}: {path} holds no data ({HIDDEN})")
        by_format = collections.defaultdict(list)
        for file in files:
            by_format[FileFormat.of(file)].append(file)
        if any(map(_PROSE.search, by_format.get(None, ()))):  # Column files are often called train.txt.
            by_format[None] = sorted(by_format[None] + by_format.pop(FileFormat.COLUMNS, []))
        file_format = next((member for member in FileFormat if member in by_format), None)
        chosen, others = by_format.pop(file_format), sorted(file for group in by_format.values() for file in group)
        for file in chosen if file_format is None else ():
            if description := binary.by_name(file):
                raise ValueError(f"{owner}: {display_path(file)} {description}")
        # Parquet and CoNLL-U often come with metadata in other formats. Among JSON, CSV and text, none takes priority.
        conflicting = [
            file for file in others if FileFormat.of(file) not in (None, FileFormat.COLUMNS) or _PROSE.search(file)
        ]
        if conflicting and file_format in (FileFormat.JSON, FileFormat.CSV):
            raise ValueError(
                f"{owner}: {path} holds files of two formats, such as {display_path(chosen[0])} and "
                f"{display_path(conflicting[0])}; choose one with a glob in quotes, as in 'folder/*.csv'"
            )
        base = None if chosen[0].endswith(path.rpartition("/")[2]) and len(files) == 1 else _partitioned_below(chosen)
        options = {"recursiveFileLookup": "true"} if base is None else {"basePath": base}
        # Otherwise Spark would read the partition folders v=007 and v=7 as one number.
        set_default(spark, "spark.sql.sources.partitionColumnTypeInference.enabled", False)
        if others:
            print(
                f"Skipping {len(others):,} of {len(files):,} files in other formats, such as {display_path(others[0])}"
            )
            extensions = {match[0] for match in map(_SUFFIX.search, chosen) if match}
            options["pathGlobFilter"] = f"*{{{','.join(extensions)}}}"
        return cls(spark, owner, path, file_format or default_format, chosen, options, codec(encoding))

    def is_data(self, file: Column) -> Column:
        """Whether a file is data: a README or a licence is not, unless there is nothing else."""
        return ~file.rlike(_NOTES) | sql.lit(all(re.search(_NOTES, name) for name in self.files))

    @property
    def reader(self) -> DataFrameReader:
        """A reader that selects these files when it is given `path`."""
        return self.spark.read.options(**self.options)


def codec(encoding: str | None) -> str | None:
    """Python's canonical name for an `--encoding`, or None for UTF-8."""
    try:
        "".encode(name := codecs.lookup(encoding or "utf-8").name)
    except (LookupError, ValueError):
        raise ValueError(
            f"--encoding is {encoding!r:.60}, expected the name of one, such as utf-8, windows-1252 or utf-16"
        ) from None
    return None if name.startswith("utf-8") else name


def _partitioned_below(files: list[str]) -> str | None:
    """The base path, if all files lie below it in partition folders such as year=2020 with the same keys."""
    matches = filter(None, map(_PARTITIONS.fullmatch, map(unquote, files)))
    layouts = {re.sub(r"=[^/]*", "=", match[2]) + match[1] for match in matches}
    first = _PARTITIONS.fullmatch(unquote(files[0]))
    return first[1] if first and first[2] and len(layouts) == 1 else None
