"""Cases from Parquet, each a row with two columns of nested arrays."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.segmenter.cases import OWNER, Case, Cases, Reader, checked_case, space_of
from sparkdl_criteria.apps.sources import parquet_reader
from sparkdl_criteria.spark import columns

_USUAL_NAMES = {"image": ("image", "features", "volume"), "label": ("label", "labels", "mask")}
# By default Spark decodes 4,096 rows at once, which as images would not fit its memory.
_READER_BATCH = "spark.sql.parquet.columnarReaderBatchSize"


def read(spark: SparkSession, path: str, files: list[str], image_col: str | None, label_col: str | None) -> Cases:
    """The rows of a file, folder or glob, which leads to `files`."""
    if spark.conf.get(_READER_BATCH, None) is None:
        spark.conf.set(_READER_BATCH, 4)
    table = parquet_reader(spark, files).parquet(path)
    image, label = _column(table, path, "image", image_col), _column(table, path, "label", label_col)
    if not {label.depth, image.depth} <= {2, 3, 4}:
        raise ValueError(
            f"{OWNER}: in {path} the image has {image.depth} levels of arrays and the label {label.depth}, "
            "expected labels of [height, width] or [depth, height, width], and images with channels or without"
        )
    name = sql.format_string("row %d of %s", "_metadata.row_index", "_metadata.file_name")
    rows = table.select(sql.xxhash64(image.column), name, image.column, label.column)
    return Cases(rows.toDF("key", "name", "image", "label"), Reader(_decode))


def _column(table: DataFrame, path: str, role: str, name: str | None) -> columns.Numeric:
    present = [own.lower() for own in table.columns]
    if name is None and (name := next((own for own in _USUAL_NAMES[role] if own in present), None)) is None:
        raise ValueError(
            f"{OWNER}: {path} has the columns {table.columns}; say which holds the {role} with --{role}-col"
        )
    return columns.numeric(OWNER, table, f"--{role}-col", name)


def _decode(batch: pa.RecordBatch) -> Iterator[Case]:
    for row, name in enumerate(batch["name"].to_pylist()):
        image, label = (_rectangle(name, role, batch[role].slice(row, 1)) for role in ("image", "label"))
        space, ours, theirs = space_of(label.shape), image.squeeze().shape, label.squeeze().shape
        if len(space) > 3:
            raise ValueError(
                f"{OWNER}: {name} has a label of shape {label.shape}, expected one number per voxel; "
                "store the class itself"
            )
        if theirs in (ours, ours[1:]):
            image = image.reshape(-1, *space)
        elif theirs == ours[:-1]:
            image = np.moveaxis(image.reshape(*space, -1), -1, 0)
        else:
            raise ValueError(
                f"{OWNER}: {name} has an image of shape {image.shape} and a label of {label.shape}, "
                "expected one shape, apart from the image's channels"
            )
        yield checked_case(name, image, label.reshape(space))


def _rectangle(name: str, role: str, array: pa.Array) -> np.ndarray:
    shape: list[int] = []
    while not array.null_count and pa.types.is_nested(array.type):
        lengths = array.value_lengths().to_numpy()
        if not lengths.min() == lengths.max() > 0:
            problem = f"arrays of {lengths.min()} and of {lengths.max()} elements" if lengths.any() else "empty arrays"
            raise ValueError(
                f"{OWNER}: {name} has {problem} on axis {len(shape)} of its {role}; repair or drop the row"
            )
        array, shape = array.flatten(), [*shape, int(lengths[0])]
    if array.null_count:
        raise ValueError(f"{OWNER}: {name} has a null in its {role}; fill it or drop the row")
    return array.to_numpy(zero_copy_only=False).reshape(shape)
