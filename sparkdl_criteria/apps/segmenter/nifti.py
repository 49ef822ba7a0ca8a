"""Cases from a folder of NIfTI files. The driver pairs their names and checks their headers; executors read them."""

import contextlib
import gzip
import itertools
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

from sparkdl_criteria.apps.segmenter import dataset_json, folders
from sparkdl_criteria.apps.segmenter.cases import LARGEST_IMAGE, OWNER, Case, Cases, Reader, checked_case, space_of
from sparkdl_criteria.apps.segmenter.pairing import pair

SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
LABEL_SUFFIX = "_seg.nii.gz"
# All that places the voxels. The qform takes its voxel sizes and its handedness from pixdim.
_GEOMETRY = (
    *("pixdim", "xyzt_units", "dim_info"),
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)
# In voxels. Affines are kept in float32, and tools round them differently.
_FARTHEST = 0.5


def among(files: list[Path]) -> list[Path]:
    """The NIfTI files."""
    return [file for file in files if SUFFIX.search(file.name)]


def files_in(folder: Path) -> list[Path]:
    """The NIfTI files to train on."""
    return folders.for_training(among(folders.walk(folder)))


def read(spark: SparkSession, folder: Path, files: list[Path]) -> Cases:
    """Executors must see the folder under the same path."""
    pairs, channel_files = pair(folder, files)
    apart = [label for label, images in pairs.items() if _check_headers(label, images) > _FARTHEST]
    if apart:
        print(
            f"Warning: by their affines, {len(apart)} labels such as {apart[0]} lie elsewhere than their images. "
            "They are matched voxel by voxel; if that is wrong, resample them first",
            flush=True,
        )
    return Cases(folders.rows(spark, folder, pairs), Reader(_decode), channel_files, dataset_json.names(folder, pairs))


@contextlib.contextmanager
def _opened(file: str | Path) -> Iterator[Any]:
    try:
        yield nibabel.load(file)
    except (OSError, EOFError, ImageFileError, HeaderDataError, zlib.error) as error:
        cause = " ".join(str(error).split())
        raise OSError(
            f"{OWNER}: cannot read {file} as NIfTI ({cause}); copy it again, to a disk that all machines mount"
        ) from None


def check_images(images: list[Path]) -> None:
    """Refuse, by their headers, channels that do not fit each other or the memory."""
    _check_headers(images[0], images)


def _check_headers(label: Path, images: list[Path]) -> float:
    """Returns how many voxels the label lies from its images, by their affines."""
    with _opened(label) as truth:
        shape, numbers, distance = _space(label, truth), 0, 0.0
    if label not in images and math.prod(truth.shape) != math.prod(shape):
        raise ValueError(
            f"{OWNER}: {label} has shape {truth.shape}, expected one number per voxel; store the class itself"
        )
    for file in images:
        with _opened(file) as image:
            numbers += math.prod(image.shape)
        if _space(file, image) != shape:
            raise ValueError(f"{OWNER}: {file} has shape {image.shape} and {label} {truth.shape}; resample one of them")
        if _is_placed(image) and _is_placed(truth):
            turned = ["".join(map(str, nibabel.aff2axcodes(own.affine))) for own in (image, truth)]
            if turned[0] != turned[1]:
                raise ValueError(
                    f"{OWNER}: {file} has orientation {turned[0]} and {label} {turned[1]}; reorient one of them"
                )
            corners = np.array([*itertools.product(*((0, size - 1) for size in (*image.shape, 1)[:3]), [1])]).T
            gaps = np.linalg.pinv(image.affine) @ (truth.affine - image.affine) @ corners
            distance = max(distance, float(np.abs(gaps).max()))
        if numbers > LARGEST_IMAGE:
            raise ValueError(
                f"{OWNER}: {file} makes an image of {numbers:,} numbers, above {LARGEST_IMAGE:,}; cut it up"
            )
    return distance


def _is_placed(image: Any) -> bool:
    """A bare array is saved with the identity or with no affine, which says nothing about where it lies."""
    coded = image.header["sform_code"] or image.header["qform_code"]
    return bool(coded and np.isfinite(image.affine).all()) and not np.array_equal(image.affine, np.eye(4))


def _space(file: Path, image: Any) -> tuple[int, ...]:
    """The shape without the channels, which NIfTI keeps after the third axis."""
    if len(image.shape) < 2 or min(image.shape) < 1 or image.get_data_dtype().kind not in "fiu":
        found = f"shape {image.shape} and type {image.get_data_dtype()}"
        raise ValueError(f"{OWNER}: {file} has {found}, expected an image or a volume of real numbers")
    return space_of(image.shape[:3])


def _voxels(file: str) -> np.ndarray:
    with _opened(file) as image:
        return np.asarray(image.dataobj)


def _labels(file: str) -> np.ndarray:
    """Floats saved under an integer header are scaled to fill its type, and come back up to half a step off."""
    with _opened(file) as image:
        labels, step = np.asarray(image.dataobj), abs(image.dataobj.slope)
    if labels.dtype.kind == "f" and image.get_data_dtype().kind != "f":
        nearest = labels.round()
        np.copyto(labels, nearest, where=np.abs(labels - nearest) < min(step + 1e-4, 0.5))
    return labels.reshape(space_of(labels.shape[:3]))


def channels_of(files: list[str]) -> np.ndarray:
    """The files of one case as [channels, ...]."""
    arrays = map(_voxels, files)
    return np.concatenate([np.moveaxis(own.reshape(*space_of(own.shape[:3]), -1), -1, 0) for own in arrays])


def encode_labels(labels: np.ndarray, image: str) -> bytes:
    """A .nii.gz that lies where the image does, by whichever transform a viewer goes.

    The header is a new one, since the image's scaling, display range, intent and extensions do not hold for labels.
    """
    with _opened(image) as original:
        labelled = type(original)(labels.reshape(original.shape[:3]), None)
    for field in _GEOMETRY:
        labelled.header[field] = original.header[field]
    return gzip.compress(labelled.to_bytes(), 1)


def _decode(batch: pa.RecordBatch) -> Iterator[Case]:
    for row in batch.to_pylist():
        yield checked_case(row["label"], channels_of(row["images"]), _labels(row["label"]))
