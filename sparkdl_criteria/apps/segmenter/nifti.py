"""Cases from a folder of NIfTI files. The driver pairs their names and checks their headers; executors read them."""

import collections
import contextlib
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pyarrow as pa
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.segmenter.cases import LARGEST_IMAGE, OWNER, Case, Cases, Reader, checked_case

SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
_LABEL_WORD = re.compile(r"(label|lbl|mask|seg|segmentation|gt|truth|groundtruth)s?(tr|ts)?")
_IMAGE_WORD = re.compile(r"(image|img|imaging|volume|vol|scan)s?(tr|ts)?")
_NAMING = "name them as in images/a.nii.gz with labels/a.nii.gz, or a.nii.gz with a_label.nii.gz"
_MOST_TASKS = 256


def files_in(folder: Path) -> list[Path]:
    """The NIfTI files at any depth, without hidden ones such as those that macOS adds to archives."""
    found = (file for file in folder.rglob("*") if SUFFIX.search(file.name) and not file.is_dir())
    return sorted(file for file in found if not any(part.startswith(".") for part in file.relative_to(folder).parts))


def read(spark: SparkSession, folder: Path, files: list[Path]) -> Cases:
    """Executors must see the folder under the same path."""
    rows = []
    for label, images in pair(folder, files).items():
        _check_headers(label, images)
        rows.append((str(label.relative_to(folder)), str(label.absolute()), [str(own.absolute()) for own in images]))
    table = spark.createDataFrame(rows, "name string, label string, images array<string>")
    return Cases(
        table.repartition(min(len(rows), _MOST_TASKS)).withColumn("key", sql.xxhash64("name")), Reader(_decode)
    )


def pair(folder: Path, files: list[Path]) -> dict[Path, list[Path]]:
    """The images of each label, which are its channels.

    Words such as "label" and "image" are dropped from each path. An image then belongs to the label whose remaining
    words start its own, so that a_t1 and a_t2 both go with a_seg.
    """
    labels: dict[tuple[str, ...], Path] = {}
    images: list[tuple[tuple[str, ...], Path]] = []
    for file in files:
        words = re.findall(r"\d+|[^\W\d_]+", SUFFIX.sub("", str(file.relative_to(folder))).lower())
        key = tuple(word for word in words if not (_LABEL_WORD.fullmatch(word) or _IMAGE_WORD.fullmatch(word)))
        if not any(map(_LABEL_WORD.fullmatch, words)):
            images.append((key, file))
        elif labels.setdefault(key, file) != file:
            raise ValueError(f"{OWNER}: {labels[key]} and {file} both look like the label of one image; keep one")
    channels: dict[Path, dict[tuple[str, ...], Path]] = collections.defaultdict(dict)
    for key, file in images:
        length = next((n for n in range(len(key), -1, -1) if key[:n] in labels), None)
        if length is None:
            raise ValueError(f"{OWNER}: {file} has no label; move it out of the folder, or {_NAMING}")
        if (other := channels[labels[key[:length]]].setdefault(key[length:], file)) != file:
            raise ValueError(f"{OWNER}: {other} and {file} look like the same image; keep one")
    first = next(iter(labels.values()))
    for label in labels.values():
        if not channels[label]:
            raise ValueError(f"{OWNER}: {label} has no image; move it out of the folder, or {_NAMING}")
        if channels[label].keys() != channels[first].keys():
            names = [", ".join(file.name for file in channels[own].values()) for own in (first, label)]
            raise ValueError(
                f"{OWNER}: {first} goes with {names[0]} but {label} with {names[1]}, expected like channels"
            )
    return {label: [own[key] for key in sorted(own)] for label, own in channels.items()}


@contextlib.contextmanager
def _opened(file: str | Path) -> Iterator[Any]:
    try:
        yield nibabel.load(file)
    except (OSError, EOFError, ImageFileError, HeaderDataError, zlib.error) as error:
        cause = " ".join(str(error).split())
        raise OSError(
            f"{OWNER}: cannot read {file} as NIfTI ({cause}); copy it again, to a disk that all machines mount"
        ) from None


def _check_headers(label: Path, images: list[Path]) -> None:
    with _opened(label) as truth:
        shape, numbers = _space(label, truth), 0
    if math.prod(truth.shape) != math.prod(shape):
        raise ValueError(
            f"{OWNER}: {label} has shape {truth.shape}, expected one number per voxel; store the class itself"
        )
    for file in images:
        with _opened(file) as image:
            numbers += math.prod(image.shape)
        if _space(file, image) != shape:
            raise ValueError(f"{OWNER}: {file} has shape {image.shape} and {label} {truth.shape}; resample one of them")
        # Labels made from a bare array are often saved with the identity, which says nothing about their orientation.
        turned = ["".join(map(str, nibabel.aff2axcodes(own.affine))) for own in (image, truth)]
        if turned[0] != turned[1] and not np.array_equal(truth.affine, np.eye(4)):
            raise ValueError(
                f"{OWNER}: {file} has orientation {turned[0]} and {label} {turned[1]}; reorient one of them"
            )
        if numbers > LARGEST_IMAGE:
            raise ValueError(
                f"{OWNER}: {file} makes an image of {numbers:,} numbers, above {LARGEST_IMAGE:,}; cut it up"
            )


def _space(file: Path, image: Any) -> tuple[int, ...]:
    """The shape without the channels, which NIfTI keeps after the third axis."""
    if len(image.shape) < 2 or min(image.shape) < 1 or image.get_data_dtype().kind not in "fiu":
        found = f"shape {image.shape} and type {image.get_data_dtype()}"
        raise ValueError(f"{OWNER}: {file} has {found}, expected an image or a volume of real numbers")
    return tuple(image.shape[:3])


def _voxels(file: str) -> np.ndarray:
    with _opened(file) as image:
        return np.asarray(image.dataobj)


def _decode(batch: pa.RecordBatch) -> Iterator[Case]:
    for row in batch.to_pylist():
        label = _voxels(row["label"])
        label = label.reshape(label.shape[:3])
        channels = [np.moveaxis(_voxels(file).reshape(*label.shape, -1), -1, 0) for file in row["images"]]
        yield checked_case(row["label"], np.concatenate(channels), label)
