"""Cases from a table, each a row with two columns of nested arrays."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, SparkSession, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import tables, values
from sparkdl_criteria.apps.data.sources import Kind, reading, set_unless_set
from sparkdl_criteria.apps.segmenter import dataset_json, nifti, png
from sparkdl_criteria.apps.segmenter.cases import OWNER, Case, Cases, Reader, checked_case, space_of
from sparkdl_criteria.spark.data import columns

_USUAL_NAMES = {"image": ("image", "features", "volume"), "label": ("label", "labels", "mask")}
# By default Spark decodes 4,096 rows at once, which as images would not fit its memory.
_READER_BATCH = "spark.sql.parquet.columnarReaderBatchSize"


def read(
    spark: SparkSession, path: str, image_col: str | None, label_col: str | None, encoding: str | None = None
) -> Cases:
    """The rows of a file, folder or glob."""
    table = open_table(spark, path, image_col, label_col, encoding=encoding)
    image, label = column(table, "image", image_col, "--image-col"), column(table, "label", label_col, "--label-col")
    if not {label[1], image[1]} <= {2, 3, 4}:
        raise ValueError(
            f"{OWNER}: in {path} the image has {image[1]} levels of arrays and the label {label[1]}, "
            "expected labels of [height, width] or [depth, height, width], and images with channels or without"
        )
    rows = table.placed.select(sql.xxhash64(image[0]), row_name(), image[0], label[0])
    return Cases(rows.toDF("key", "name", "image", "label"), Reader(_decode))


def is_table(spark: SparkSession, path: str, files: list[Path], image_col: str | None, encoding: str | None) -> bool:
    """Whether a folder's images are in a table. Image files often come with JSON or CSV that only describes them."""
    kinds = {Kind.of(file.name) for file in files if file.name != dataset_json.FILE}
    if kinds.isdisjoint({Kind.JSON, Kind.CSV}) or Kind.PARQUET in kinds:
        return Kind.PARQUET in kinds
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # It would announce that the image files are skipped.
            table = open_table(spark, path, image_col, encoding=encoding)
            return column(table, "image", image_col, "--image-col")[1] >= 2
    except (ValueError, TypeError, OSError):
        return False


def refuse_image_files(spark: SparkSession, path: str) -> None:
    """Behind a glob or a URI they would be taken for damaged Parquet."""
    with reading(OWNER, path):
        names = spark.read.load(os.path.expanduser(path), "binaryFile", recursiveFileLookup=True).inputFiles()
    are_nifti = any(map(nifti.SUFFIX.search, names))
    if are_nifti or (any(map(png.SUFFIX.search, names)) and not any(map(Kind.of, names))):
        raise ValueError(
            f"{OWNER}: {path} leads to {'NIfTI' if are_nifti else 'image'} files; "
            "pass their folder, on a disk that all machines mount"
        )


def open_table(spark: SparkSession, path: str, *names: str | None, encoding: str | None = None) -> tables.Table:
    """Whose rows may be large."""
    set_unless_set(spark, _READER_BATCH, 4)
    wanted = [*filter(None, names), *_USUAL_NAMES["image"], *_USUAL_NAMES["label"]]
    return tables.read(spark, OWNER, path, Kind.PARQUET, wanted, encoding)


def column(table: tables.Table, role: str, name: str | None, flag: str) -> tuple[Column, int]:
    """The numbers of the images or the labels, and their levels of arrays."""
    field = table.field(flag, name, *_USUAL_NAMES[role])
    numbers = values.numbers(table, field)
    found = columns.numeric(OWNER, table.rows.select(numbers.alias(field.name)), flag, field.name)
    # Arrow gives NumPy no decimals.
    is_float = found.dtype == np.float64
    return numbers.cast(columns.nested(types.DoubleType(), found.depth)) if is_float else numbers, found.depth


def row_name() -> Column:
    """For the table's `placed` rows."""
    place = sql.col(tables.PLACE)
    return sql.format_string("row %d of %s", place["row"], sql.substring_index(place["file"], "/", -1))


def _decode(batch: pa.RecordBatch) -> Iterator[Case]:
    for row, name in enumerate(batch["name"].to_pylist()):
        image, label = (rectangle(name, role, batch[role].slice(row, 1)) for role in ("image", "label"))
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


def rectangle(name: str, role: str, array: pa.Array) -> np.ndarray:
    """The one row of `array`."""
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
