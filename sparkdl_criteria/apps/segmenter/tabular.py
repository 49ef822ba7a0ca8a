"""Cases from tabular data, each a row with two columns of nested arrays."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, SparkSession, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import datasets, values
from sparkdl_criteria.apps.data.sources import FileFormat
from sparkdl_criteria.apps.data.spark_errors import reading
from sparkdl_criteria.apps.segmenter import dataset_json, nifti, png
from sparkdl_criteria.apps.segmenter.cases import OWNER, Case, Cases, Reader, checked_case, spatial_shape
from sparkdl_criteria.spark.cluster.settings import set_default
from sparkdl_criteria.spark.data import columns

_USUAL_NAMES = {"image": ("image", "features", "volume"), "label": ("label", "labels", "mask")}
# By default Spark decodes 4,096 rows at once, which as images would not fit its memory.
_READER_BATCH = "spark.sql.parquet.columnarReaderBatchSize"


def read(
    spark: SparkSession, path: str, image_col: str | None, label_col: str | None, encoding: str | None = None
) -> Cases:
    """The rows of a file, folder or glob."""
    dataset = open_dataset(spark, path, image_col, label_col, encoding=encoding)
    image, label = (
        column(dataset, "image", image_col, "--image-col"),
        column(dataset, "label", label_col, "--label-col"),
    )
    if not {label[1], image[1]} <= {2, 3, 4}:
        raise ValueError(
            f"{OWNER}: in {path} the image has {image[1]} levels of arrays and the label {label[1]}, "
            "expected labels of [height, width] or [depth, height, width], and images with channels or without"
        )
    rows = dataset.located.select(sql.xxhash64(image[0]), row_name(), image[0], label[0])
    return Cases(rows.toDF("key", "name", "image", "label"), Reader(_decode))


def is_tabular(spark: SparkSession, path: str, files: list[Path], image_col: str | None, encoding: str | None) -> bool:
    """Whether a folder's images are in tabular files. Image files often come with JSON or CSV that describes them."""
    formats = {FileFormat.of(file.name) for file in files if file.name != dataset_json.FILE}
    if formats.isdisjoint({FileFormat.JSON, FileFormat.CSV}) or FileFormat.PARQUET in formats:
        return FileFormat.PARQUET in formats
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # It would print that the image files are skipped.
            dataset = open_dataset(spark, path, image_col, encoding=encoding)
            return column(dataset, "image", image_col, "--image-col")[1] >= 2
    except (ValueError, TypeError, OSError):
        return False


def reject_image_files(spark: SparkSession, path: str, owner: str = OWNER) -> None:
    """Raise if a glob or a URI leads to image files, which would otherwise be taken for damaged Parquet."""
    with reading(owner, path):
        names = spark.read.load(os.path.expanduser(path), "binaryFile", recursiveFileLookup=True).inputFiles()
    are_nifti = any(map(nifti.SUFFIX.search, names))
    if are_nifti or (any(map(png.SUFFIX.search, names)) and not any(map(FileFormat.of, names))):
        raise ValueError(
            f"{owner}: {path} leads to {'NIfTI' if are_nifti else 'image'} files; "
            "pass their folder, on a disk that all machines mount"
        )


def open_dataset(
    spark: SparkSession, path: str, *names: str | None, encoding: str | None = None, owner: str = OWNER
) -> datasets.Dataset:
    """Read tabular files whose rows may be large."""
    set_default(spark, _READER_BATCH, 4)
    wanted = [*filter(None, names), *_USUAL_NAMES["image"], *_USUAL_NAMES["label"]]
    return datasets.read(spark, owner, path, FileFormat.PARQUET, wanted, encoding)


def column(dataset: datasets.Dataset, role: str, name: str | None, flag: str) -> tuple[Column, int]:
    """The numbers of the images or the labels, and their levels of arrays."""
    field = dataset.field(flag, name, *_USUAL_NAMES[role])
    numbers = values.numbers(dataset, field)
    found = columns.numeric(dataset.source.owner, dataset.rows.select(numbers.alias(field.name)), flag, field.name)
    # Arrow cannot convert decimals to NumPy floats.
    is_float = found.dtype == np.float64
    return numbers.cast(columns.nested(types.DoubleType(), found.depth)) if is_float else numbers, found.depth


def row_name() -> Column:
    """Such as "row 3 of a.parquet", for a dataset's `located` rows."""
    location = sql.col(datasets.LOCATION)
    return sql.format_string("row %d of %s", location["row"], sql.substring_index(location["file"], "/", -1))


def _decode(batch: pa.RecordBatch) -> Iterator[Case]:
    for row, name in enumerate(batch["name"].to_pylist()):
        image, label = (to_ndarray(name, role, batch[role].slice(row, 1)) for role in ("image", "label"))
        space, image_shape, label_shape = spatial_shape(label.shape), image.squeeze().shape, label.squeeze().shape
        if len(space) > 3:
            raise ValueError(
                f"{OWNER}: {name} has a label of shape {label.shape}, expected one number per voxel; "
                "store the class itself"
            )
        if label_shape in (image_shape, image_shape[1:]):
            image = image.reshape(-1, *space)
        elif label_shape == image_shape[:-1]:
            image = np.moveaxis(image.reshape(*space, -1), -1, 0)
        else:
            raise ValueError(
                f"{OWNER}: {name} has an image of shape {image.shape} and a label of {label.shape}, "
                "expected one shape, apart from the image's channels"
            )
        yield checked_case(name, image, label.reshape(space))


def to_ndarray(name: str, role: str, array: pa.Array, owner: str = OWNER) -> np.ndarray:
    """The single row of `array` as a NumPy array. Raises if it is ragged or has nulls."""
    shape: list[int] = []
    while not array.null_count and pa.types.is_nested(array.type):
        lengths = array.value_lengths().to_numpy()
        if not lengths.min() == lengths.max() > 0:
            problem = f"arrays of {lengths.min()} and of {lengths.max()} elements" if lengths.any() else "empty arrays"
            raise ValueError(
                f"{owner}: {name} has {problem} on axis {len(shape)} of its {role}; repair or drop the row"
            )
        array, shape = array.flatten(), [*shape, int(lengths[0])]
    if array.null_count:
        raise ValueError(f"{owner}: {name} has a null in its {role}; fill it or drop the row")
    return array.to_numpy(zero_copy_only=False).reshape(shape)
