"""Which of a user's files Spark reads, and its complaints about them as one line."""

import contextlib
from collections.abc import Iterator
from pathlib import PurePosixPath

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrameReader, SparkSession

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


def parquet_reader(spark: SparkSession, files: list[str]) -> DataFrameReader:
    """For a path that leads to `files`. If some are named as Parquet, the others, such as a README, are left out."""
    reader = spark.read.option("recursiveFileLookup", True)
    suffixes = {file: PurePosixPath(file).suffix for file in files}
    others = [file for file, suffix in suffixes.items() if suffix.lower() not in PARQUET_SUFFIXES]
    if len(others) in (0, len(files)):
        return reader
    print(f"Skipping {len(others):,} of {len(files):,} files that are not named as Parquet, such as {min(others)}")
    wanted = {suffix for suffix in suffixes.values() if suffix.lower() in PARQUET_SUFFIXES}
    return reader.option("pathGlobFilter", f"*{{{','.join(wanted)}}}")


@contextlib.contextmanager
def reading(owner: str, path: str) -> Iterator[None]:
    """Around the calls that first read `path`."""
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        cause = error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else str(error)
        if "PATH_NOT_FOUND" in cause:
            raise FileNotFoundError(
                f"{owner}: Spark finds nothing at {path}; check the path, in which * ? [ and {{ make a glob"
            ) from None
        raise OSError(f"{owner}: Spark cannot read {path}: {cause.strip().splitlines()[0][:400]}") from None
