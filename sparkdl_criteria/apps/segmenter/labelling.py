"""Applying a stored segmenter to new images."""

import collections
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession, types
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.data import datasets, output
from sparkdl_criteria.apps.segmenter import folders, nifti, pairing, png, tabular
from sparkdl_criteria.apps.segmenter.cases import PixelFormat, spatial_shape
from sparkdl_criteria.apps.segmenter.network import PngFormat, Segmenter
from sparkdl_criteria.core.files import local_path, write_atomically
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.data import arrow, columns
from sparkdl_criteria.spark.data.append import with_columns

_OWNER, _IMAGE = "predict", "--input-col"


def run(
    spark: SparkSession, segmenter: Segmenter, path: str, out: str, image_col: str | None, encoding: str | None
) -> None:
    """Image files give a folder of masks, and tabular data gains the column `prediction`."""
    if not path:  # It would mean the current folder.
        raise ValueError(f"{_OWNER}: the path of the input is empty, expected a file, a folder or a glob")
    local = folders.local(path)
    folder, files = (local, folders.walk(local)) if local.is_dir() else (local.parent, [local] * local.is_file())
    if volumes := nifti.among(files):
        folders.print_skipped(png.among(files), "NIfTI")
        _label_nifti(spark, segmenter, folder, volumes, out)
    elif (images := png.among(files)) and not tabular.is_tabular(spark, path, files, image_col, encoding):
        _label_png(spark, segmenter, folder, images, out)
    else:
        _label_rows(spark, segmenter, path, out, image_col, encoding)


def _label_nifti(spark: SparkSession, segmenter: Segmenter, folder: Path, files: list[Path], out: str) -> None:
    cases = pairing.unlabelled(folder, files, segmenter._channel_files, _OWNER)
    for images in cases:
        nifti.check_images(images, _OWNER)

    def mask(images: list[str]) -> bytes:
        labels = _segmented(segmenter, nifti.channels_of(images, _OWNER), images[0])
        dtype = np.uint8 if max(segmenter.classes) < 256 else np.int32
        return nifti.encode_labels(labels.astype(dtype), images[0], _OWNER)

    _write_masks(spark, folder, cases, mask, nifti.LABEL_SUFFIX, out)


def _label_png(spark: SparkSession, segmenter: Segmenter, folder: Path, files: list[Path], out: str) -> None:
    if segmenter._rank != 2:
        raise ValueError(f"{_OWNER}: {files[0]} is a 2-D image, but the model was trained on volumes; pass NIfTI files")
    if (highest := max(segmenter.classes)) > png.MAX_LABEL:
        raise ValueError(f"{_OWNER}: the model has the label {highest}, too high for a PNG; pass NIfTI or a table")
    cases = pairing.unlabelled(folder, files, segmenter._channel_files, _OWNER)
    stored = segmenter._png or PngFormat(palette=[], bits=[])
    wanted = PixelFormat(segmenter._channels, stored["bits"])
    png.print_conversions(png.check_images(cases, _OWNER), wanted)

    def mask(images: list[str]) -> bytes:
        labels = _segmented(segmenter, png.channels_of(images, wanted, _OWNER), images[0])
        return png.encode_labels(labels.astype(np.min_scalar_type(highest)), stored["palette"])

    _write_masks(spark, folder, cases, mask, png.LABEL_SUFFIX, out)


def _write_masks(
    spark: SparkSession,
    folder: Path,
    cases: list[list[Path]],
    mask: Callable[[list[str]], bytes],
    suffix: str,
    out: str,
) -> None:
    """Executors compute the `mask` of each case, and write it atomically."""
    target = local_path(_OWNER, out).absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{_OWNER}: {out} exists; choose an --out that does not")
    names = [pairing.stem(str(images[0].relative_to(folder))) + suffix for images in cases]
    for name, count in collections.Counter(names).most_common(1):
        if count > 1:
            raise ValueError(f"{_OWNER}: two images would both be labelled in {name}; keep one")

    def label(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        for row in (row for batch in batches for row in batch.to_pylist()):
            data, file = mask(row["images"]), target / row["name"]
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, data)
        yield b""

    rows = [(name, [str(file.absolute()) for file in images]) for name, images in zip(names, cases, strict=True)]
    df = spark.createDataFrame(rows, "name string, images array<string>")
    tasks.collect(_OWNER, df.repartition(min(len(rows), folders.MAX_TASKS)), label)
    if not (target / names[0]).exists():
        raise OSError(
            f"{_OWNER}: the executors wrote {out} on their own disks; choose a folder that all machines mount"
        )
    print(f"Images    {len(names):,}, such as {names[0]}\nResult    {out}", flush=True)


def _label_rows(
    spark: SparkSession, segmenter: Segmenter, path: str, out: str, image_col: str | None, encoding: str | None
) -> None:
    output.check_free(spark, _OWNER, out)
    tabular.reject_image_files(spark, path, _OWNER)
    dataset = tabular.open_dataset(spark, path, image_col, encoding=encoding, owner=_OWNER)
    image, depth = tabular.column(dataset, "image", image_col, "--input-col")
    if depth < 2:
        raise ValueError(f"{_OWNER}: in {path} the image has {depth} levels of arrays, expected two or more")

    def label(_: int, given: list[pa.Array]) -> Iterator[list[pa.Array]]:
        for row, name in enumerate(given[1].to_pylist()):
            pixels = _channels_first(segmenter, tabular.to_ndarray(name, "image", given[0].slice(row, 1), _OWNER))
            yield [arrow.to_arrow(_segmented(segmenter, pixels, name)[None])]

    field = types.StructField("prediction", columns.nested(types.IntegerType(), segmenter._rank))
    rows = output.rename_clashing(dataset.located.select("*", image.alias(_IMAGE)), [field.name])
    labelled = with_columns(_OWNER, rows, [sql.col(_IMAGE), tabular.row_name()], [field], label)
    output.print_result(output.write(_OWNER, labelled.drop(datasets.LOCATION, _IMAGE), out), out, [])


def _channels_first(segmenter: Segmenter, image: np.ndarray) -> np.ndarray:
    if segmenter._channels == 1:
        return image if image.ndim == segmenter._rank else image.reshape(spatial_shape(image.shape))
    image = image.squeeze() if image.ndim > segmenter._rank + 1 else image
    return np.moveaxis(image, -1, 0) if image.shape[-1] == segmenter._channels != image.shape[0] else image


def _segmented(segmenter: Segmenter, image: np.ndarray, name: str) -> np.ndarray:
    try:
        return segmenter.segment(image)
    except ValueError as error:
        raise ValueError(f"{error} ({name})") from None
