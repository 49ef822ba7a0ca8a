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
from sparkdl_criteria.apps.segmenter.cases import (
    MAX_IMAGE_SIZE,
    OWNER,
    Case,
    Cases,
    Reader,
    checked_case,
    spatial_shape,
)
from sparkdl_criteria.apps.segmenter.pairing import pair

SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
LABEL_SUFFIX = "_seg.nii.gz"
# The header fields that place the voxels in space. The qform takes its voxel sizes and its handedness from pixdim.
_GEOMETRY = (
    *("pixdim", "xyzt_units", "dim_info"),
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z"),
)
# How far a label may lie from its image, in voxels. Affines are stored in float32, and tools round them differently.
_MAX_OFFSET = 0.5


def among(files: list[Path]) -> list[Path]:
    """The NIfTI files."""
    return [file for file in files if SUFFIX.search(file.name)]


def files_in(folder: Path) -> list[Path]:
    """The NIfTI files to train on."""
    return folders.for_training(among(folders.walk(folder)))


def read(spark: SparkSession, folder: Path, files: list[Path]) -> Cases:
    """The cases in these files. Executors must see the folder under the same path."""
    pairs, channel_files = pair(folder, files)
    apart = [label for label, images in pairs.items() if _check_headers(label, images, OWNER) > _MAX_OFFSET]
    if apart:
        print(
            f"Warning: by their affines, {len(apart)} labels such as {apart[0]} lie elsewhere than their images. "
            "They are matched voxel by voxel; if that is wrong, resample them first",
            flush=True,
        )
    return Cases(folders.rows(spark, folder, pairs), Reader(_decode), channel_files, dataset_json.names(folder, pairs))


@contextlib.contextmanager
def _opened(file: str | Path, owner: str) -> Iterator[Any]:
    try:
        yield nibabel.load(file)
    except (OSError, EOFError, ImageFileError, HeaderDataError, zlib.error) as error:
        cause = " ".join(str(error).split())
        raise OSError(
            f"{owner}: cannot read {file} as NIfTI ({cause}); copy it again, to a disk that all machines mount"
        ) from None


def check_images(images: list[Path], owner: str) -> None:
    """Raise if the headers show channels of different geometry, or an image that is too large."""
    _check_headers(images[0], images, owner)


def _check_headers(label: Path, images: list[Path], owner: str) -> float:
    """Returns how many voxels the label lies from its images, by their affines."""
    with _opened(label, owner) as truth:
        shape, numbers, distance = _checked_shape(label, truth, owner), 0, 0.0
    if label not in images and math.prod(truth.shape) != math.prod(shape):
        raise ValueError(
            f"{owner}: {label} has shape {truth.shape}, expected one number per voxel; store the class itself"
        )
    for file in images:
        with _opened(file, owner) as image:
            numbers += math.prod(image.shape)
        if _checked_shape(file, image, owner) != shape:
            raise ValueError(f"{owner}: {file} has shape {image.shape} and {label} {truth.shape}; resample one of them")
        if _has_affine(image) and _has_affine(truth):
            orientations = ["".join(map(str, nibabel.aff2axcodes(volume.affine))) for volume in (image, truth)]
            if orientations[0] != orientations[1]:
                raise ValueError(
                    f"{owner}: {file} has orientation {orientations[0]} and {label} {orientations[1]}; "
                    "reorient one of them"
                )
            corners = np.array([*itertools.product(*((0, size - 1) for size in (*image.shape, 1)[:3]), [1])]).T
            gaps = np.linalg.pinv(image.affine) @ (truth.affine - image.affine) @ corners
            distance = max(distance, float(np.abs(gaps).max()))
        if numbers > MAX_IMAGE_SIZE:
            raise ValueError(
                f"{owner}: {file} makes an image of {numbers:,} numbers, above {MAX_IMAGE_SIZE:,}; cut it up"
            )
    return distance


def _has_affine(image: nibabel.Nifti1Image) -> bool:
    """Whether it has a real affine. A bare array is saved with the identity or with none."""
    coded = image.header["sform_code"] or image.header["qform_code"]
    return bool(coded and np.isfinite(image.affine).all()) and not np.array_equal(image.affine, np.eye(4))


def _checked_shape(file: Path, image: nibabel.Nifti1Image, owner: str) -> tuple[int, ...]:
    """The shape without the channels, which NIfTI keeps after the third axis."""
    if len(image.shape) < 2 or min(image.shape) < 1 or image.get_data_dtype().kind not in "fiu":
        found = f"shape {image.shape} and type {image.get_data_dtype()}"
        raise ValueError(f"{owner}: {file} has {found}, expected an image or a volume of real numbers")
    return spatial_shape(image.shape[:3])


def _voxels(file: str, owner: str) -> np.ndarray:
    with _opened(file, owner) as image:
        return np.asarray(image.dataobj)


def _labels(file: str) -> np.ndarray:
    """The labels. Floats saved with an integer type were rescaled, and are up to half a step off, so round them."""
    with _opened(file, OWNER) as image:
        labels, step = np.asarray(image.dataobj), abs(image.dataobj.slope)
    if labels.dtype.kind == "f" and image.get_data_dtype().kind != "f":
        nearest = labels.round()
        np.copyto(labels, nearest, where=np.abs(labels - nearest) < min(step + 1e-4, 0.5))
    return labels.reshape(spatial_shape(labels.shape[:3]))


def channels_of(files: list[str], owner: str = OWNER) -> np.ndarray:
    """The files of one case as [channels, ...]."""
    arrays = (_voxels(file, owner) for file in files)
    return np.concatenate([np.moveaxis(array.reshape(*spatial_shape(array.shape[:3]), -1), -1, 0) for array in arrays])


def encode_labels(labels: np.ndarray, image: str, owner: str = OWNER) -> bytes:
    """A .nii.gz that is aligned with the image, whether a viewer uses the qform or the sform.

    The header is a new one, since the image's scaling, display range, intent and extensions do not hold for labels.
    """
    with _opened(image, owner) as original:
        labelled = type(original)(labels.reshape(original.shape[:3]), None)
    for field in _GEOMETRY:
        labelled.header[field] = original.header[field]
    return gzip.compress(labelled.to_bytes(), 1)


def _decode(batch: pa.RecordBatch) -> Iterator[Case]:
    for row in batch.to_pylist():
        yield checked_case(row["label"], channels_of(row["images"]), _labels(row["label"]))
