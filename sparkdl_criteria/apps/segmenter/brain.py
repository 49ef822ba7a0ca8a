"""The example: the MNI152 2009a T1 template at 1 mm, as the nilearn package ships it with its tissue maps."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession

from sparkdl_criteria.apps.segmenter.cases import OWNER, Case, Cases, Reader, checked_case

CLASSES = ["other", "grey matter", "white matter"]


def read(spark: SparkSession) -> Cases:
    """The brain as one case. Its last axis runs upwards, so the held-out slab is axial and has no mirror image."""
    _folder()
    return Cases(spark.range(1, numPartitions=1).toDF("key"), Reader(_decode))


def _folder() -> Path:
    package = importlib.util.find_spec("nilearn")  # Importing it would take seconds.
    if package is None or package.origin is None:
        raise FileNotFoundError(
            f"{OWNER}: the example brain comes with nilearn, which is not installed; "
            "pass --train, or pip install 'sparkdl-criteria[examples]' on the driver and the executors"
        )
    return Path(package.origin).parent / "datasets" / "data"


def _map(tissue: str) -> np.ndarray:
    """Scaled to 0..1, as nilearn's loaders do."""
    image: Any = nibabel.load(_folder() / f"mni_icbm152_{tissue}_tal_nlin_sym_09a_converted.nii.gz")
    values = image.get_fdata(dtype=np.float32)
    return values / values.max()


def _decode(batch: pa.RecordBatch) -> Iterator[Case]:
    for _ in range(len(batch)):
        grey, white = _map("gm"), _map("wm")
        yield checked_case("MNI152", _map("t1")[None], np.argmax([1 - grey - white, grey, white], axis=0))
