"""On the driver: noticing a table with a log, whose folders also hold Parquet files of deleted or uncommitted rows."""

import glob
import os
import re
from urllib.parse import unquote

from pyspark.sql import DataFrame, SparkSession

from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.cluster.sessions import is_connect

#: Spark's name for the format, by the folder of its log. The Parquet reader itself follows that of a stream.
_FORMATS = {"_delta_log": "delta", ".hoodie": "hudi", "metadata": "iceberg", "_spark_metadata": "parquet"}
_NAMES = {"delta": "Delta table", "hudi": "Hudi table", "iceberg": "Iceberg table"}
#: Iceberg starts the name with a version or a UUID, as in v3.metadata.json and 00003-<uuid>.gz.metadata.json.
_ICEBERG_METADATA = re.compile(r"(^|/)(v?\d|[0-9a-f]{8}-)[^/]*\.metadata\.json[^/]*$")
# Each costs a call to Spark for each kind of log.
_MAX_REMOTE_FOLDERS = 16


def format_of(owner: str, spark: SparkSession, path: str, files: list[str]) -> str | None:
    """The format of the table at `path`, or None if its `files` belong to none. A part of a table is refused."""
    for folder in _folders_above(spark, files):
        for log, table_format in _FORMATS.items():
            names = _names_in(spark, f"{folder}/{log}")
            if names is None or (log == "metadata" and not any(map(_ICEBERG_METADATA.search, names))):
                continue
            if set(path) & set("*?[{") or folder.rpartition("/")[2] != os.path.basename(os.path.abspath(path)):
                if table_format == "parquet":  # A stream deletes no row, and Spark too reads a part as plain files.
                    continue
                raise ValueError(
                    f"{owner}: {path} has files of the {_NAMES[table_format]} at {folder}, and only its log says "
                    "which rows count; pass that folder, or export the rows that you want as Parquet"
                )
            return table_format
    return None


def read(owner: str, spark: SparkSession, path: str, table_format: str, **options: str) -> DataFrame:
    """The table's present rows, from the reader of its format."""
    try:
        df = spark.read.options(**options).load(path, table_format)
        df.schema  # noqa: B018 (Spark Connect looks for the reader only now)
    except tasks.SPARK_ERRORS as error:
        if "DATA_SOURCE_NOT_FOUND" not in str(error):
            raise
        raise ValueError(
            f"{owner}: the {_NAMES[table_format]} at {path} needs Spark's reader for the format {table_format!r}, "
            "since only its log says which rows count; start Spark with that package, or export the table as Parquet"
        ) from None
    return df


def _folders_above(spark: SparkSession, files: list[str]) -> list[str]:
    """All that are at hand. Of remote ones, which may be thousands, those above one file and the outermost others."""
    found: dict[str, bool] = {}
    for k, folder in enumerate(sorted({unquote(file.rpartition("/")[0]) for file in files})):
        while not re.fullmatch(r"[^/]*/?", folder):  # Until only the scheme is left.
            found.setdefault(folder, not k or _is_at_hand(spark, folder))
            folder = folder.rpartition("/")[0]
    others = sorted((folder for folder in found if not found[folder]), key=lambda folder: folder.count("/"))
    return [folder for folder in found if found[folder]] + others[:_MAX_REMOTE_FOLDERS]


def _is_at_hand(spark: SparkSession, folder: str) -> bool:
    """Whether Python can look at it without a call to the JVM."""
    return folder.startswith("file:") and not is_connect(spark)


def _names_in(spark: SparkSession, folder: str) -> list[str] | None:
    """None for a folder that is missing or out of reach."""
    if _is_at_hand(spark, folder):
        local = "/" + folder.removeprefix("file:").lstrip("/")
        return glob.glob("*", root_dir=local) if os.path.isdir(local) else None
    try:
        # Given a single path that is missing, Spark would log a stack trace.
        return spark.read.option("__globPaths__", False).load([folder, folder], "binaryFile").inputFiles()
    except tasks.SPARK_ERRORS:
        return None
