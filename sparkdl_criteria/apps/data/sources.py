"""Which of a user's files Spark reads and as what, and its complaints about reading and writing as one line."""

import codecs
import collections
import contextlib
import enum
import os
import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from py4j.protocol import Py4JJavaError
from pyspark.sql import Column, DataFrameReader, SparkSession
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import binary
from sparkdl_criteria.spark.cluster import tasks

HIDDEN = "Spark skips files whose names start with _ or ."
LONGEST_LINE_MIB = 16
TOO_LONG = (
    f"has a line of more than {LONGEST_LINE_MIB} MiB; split a text into paragraphs, and save JSON as JSON Lines, "
    "with one object on each line"
)
_COMPRESSION = r"\.(gz|bz2|snappy|lz4|zst|deflate)"
COMPRESSED = re.compile(f"{_COMPRESSION}$", re.IGNORECASE)
_SUFFIX = re.compile(rf"(\.\w+)({_COMPRESSION})?$", re.IGNORECASE)
_PROSE = re.compile(r"/(?!readme|licen[cs]e|notice)[^/]*\.txt(\.\w+)?$", re.IGNORECASE)
_NOTES = r"(?i)/(readme|licen[cs]e|notice)[^/]*$"
_PARTITIONS = re.compile(r"(.*?)((?:/[^/=]+=[^/]*)*)/[^/]*", re.DOTALL)
_OUR_ERROR = re.compile(r"^\s*(?:ValueError|TypeError|OSError): (\w+: .*)", re.MULTILINE)
# How the CSV parser reports a value beyond its maxCharsPerColumn.
_OVERFLOW = "exceeds the maximum number of characters"
_ADVICE = {
    "PARQUET_TYPE|Parquet type": "cast that column to a common type, such as float32 for float16, or drop it",
    "CANNOT_MERGE": "give each column one type in all files",
    "URISyntaxException": "rename the file, since Spark takes a colon for the end of a scheme",
}


class Kind(enum.Enum):
    """The formats, each with the endings of its names."""

    PARQUET = ".parquet", ".parq", ".pq"
    CONLLU = (".conllu",)
    JSON = ".jsonl", ".json", ".ndjson"
    CSV = ".csv", ".tsv"
    COLUMNS = ".conll", ".conll03", ".conll2003", ".iob", ".iob2", ".bio"
    TEXT = ()

    @classmethod
    def of(cls, name: str) -> "Kind | None":
        """By the ending, which may be followed by that of a compression."""
        suffix = _SUFFIX.search(name)
        return next((kind for kind in cls if suffix and suffix[1].lower() in kind.value), None)


class Source(NamedTuple):
    """The files of one kind behind a file's name, a folder or a glob."""

    spark: SparkSession
    owner: str
    path: str
    kind: Kind
    files: list[str]
    options: dict[str, str]
    #: Python's name for it, or None for UTF-8.
    encoding: str | None = None

    @classmethod
    def find(cls, spark: SparkSession, owner: str, path: str, unnamed: Kind, encoding: str | None = None) -> "Source":
        """Files whose names tell no format are taken as `unnamed`, or skipped if there are some whose names do."""
        if not path:
            raise ValueError(f"{owner}: the path of the input is empty, expected a file, a folder or a glob")
        path = os.path.expanduser(path)
        with reading(owner, path):
            files = sorted(spark.read.load(path, "binaryFile", recursiveFileLookup=True).inputFiles())
        if not files:
            raise ValueError(f"{owner}: {path} holds no data ({HIDDEN})")
        by_kind = collections.defaultdict(list)
        for file in files:
            by_kind[Kind.of(file)].append(file)
        if any(map(_PROSE.search, by_kind.get(None, ()))):  # Column files are often called train.txt.
            by_kind[None] = sorted(by_kind[None] + by_kind.pop(Kind.COLUMNS, []))
        kind = next((kind for kind in Kind if kind in by_kind), None)
        chosen, others = by_kind.pop(kind), sorted(file for own in by_kind.values() for file in own)
        for file in chosen if kind is None else ():
            if description := binary.by_name(file):
                raise ValueError(f"{owner}: {shown(file)} {description}")
        # Parquet and CoNLL-U come with notes and descriptions in the other formats. Among those, none is likelier.
        rivals = [file for file in others if Kind.of(file) not in (None, Kind.COLUMNS) or _PROSE.search(file)]
        if rivals and kind in (Kind.JSON, Kind.CSV):
            raise ValueError(
                f"{owner}: {path} holds files of two formats, such as {shown(chosen[0])} and {shown(rivals[0])}; "
                "choose one with a glob in quotes, as in 'folder/*.csv'"
            )
        base = None if chosen[0].endswith(path.rpartition("/")[2]) and len(files) == 1 else _partitioned_below(chosen)
        options = {"recursiveFileLookup": "true"} if base is None else {"basePath": base}
        # Else Spark would read the folders v=007 and v=7 as one number.
        set_unless_set(spark, "spark.sql.sources.partitionColumnTypeInference.enabled", False)
        if others:
            print(f"Skipping {len(others):,} of {len(files):,} files in other formats, such as {shown(others[0])}")
            options["pathGlobFilter"] = f"*{{{','.join({own[0] for own in map(_SUFFIX.search, chosen) if own})}}}"
        return cls(spark, owner, path, kind or unnamed, chosen, options, codec(encoding))

    def is_data(self, file: Column) -> Column:
        """Whether a file is neither a README nor a licence beside others."""
        return ~file.rlike(_NOTES) | sql.lit(all(re.search(_NOTES, name) for name in self.files))

    @property
    def reader(self) -> DataFrameReader:
        """Reads these files when it is given `path`."""
        return self.spark.read.options(**self.options)


def codec(encoding: str | None) -> str | None:
    """Python's own name for the `--encoding` of a user, or None for UTF-8."""
    try:
        "".encode(name := codecs.lookup(encoding or "utf-8").name)
    except (LookupError, ValueError):
        raise ValueError(
            f"--encoding is {encoding!r:.60}, expected the name of one, such as utf-8, windows-1252 or utf-16"
        ) from None
    return None if name.startswith("utf-8") else name


def _partitioned_below(files: list[str]) -> str | None:
    """The folder below which all files lie in like folders such as year=2020, which stand for columns."""
    layouts = {
        re.sub(r"=[^/]*", "=", own[2]) + own[1] for own in map(_PARTITIONS.fullmatch, map(unquote, files)) if own
    }
    first = _PARTITIONS.fullmatch(unquote(files[0]))
    return first[1] if first and first[2] and len(layouts) == 1 else None


def set_unless_set(spark: SparkSession, key: str, value: bool | int) -> None:
    """For the rest of a job's session."""
    if spark.conf.get(key, None) is None:
        spark.conf.set(key, value)


def shown(uri: str) -> str:
    """A file as its owner would name it."""
    return re.sub("^file:(//)?", "", unquote(uri))


@contextlib.contextmanager
def reading(owner: str, path: str) -> Iterator[None]:
    """Around the calls that first read `path`."""
    try:
        yield
    except tasks.SPARK_ERRORS as error:
        if "PATH_NOT_FOUND" in cause(error):
            raise FileNotFoundError(
                f"{owner}: Spark finds nothing at {path}; check the path, in which * ? [ and {{ make a glob"
            ) from None
        if _OVERFLOW in str(error):
            file = re.search(r"reading file (\S+?)\.\s", str(error))
            raise ValueError(
                f"{owner}: {shown(file[1]) if file else path} {TOO_LONG}; in CSV, look for a quote that is not closed"
            ) from None
        advice = next((f"; {text}" for sign, text in _ADVICE.items() if re.search(sign, cause(error))), "")
        failure = restated(owner, error, f"Spark cannot read {path}")
        raise type(failure)(f"{failure}{advice}") from None


def restated(owner: str, error: Exception, failure: str) -> Exception:
    """What a worker has said about the data, or else the `failure` with Spark's reason."""
    if ours := _OUR_ERROR.search(str(error)):
        return ValueError(ours[1])
    return tasks.missing_module(owner, error) or OSError(f"{owner}: {failure}: {cause(error)}")


def cause(error: Exception) -> str:
    """The first line of Spark's message, and that of what lies at the bottom of it."""
    text = error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else error
    first, causes = str(text).strip().partition("\n")[0][:400], re.findall("^Caused by: (.+)", str(error), re.MULTILINE)
    return first if not causes or causes[-1][:60] in first else f"{first} ({causes[-1]:.200})"
