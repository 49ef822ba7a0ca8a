"""A small labelled volume, and ways to write it and to read it as the segmenter does."""

import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_criteria.apps.segmenter import job

LABEL = np.arange(60).reshape(3, 4, 5) % 3
IMAGE = LABEL + 0.5


def save(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    array = np.asarray(array)
    affine = np.diag([2, 2, 2, 1]) if affine is None else affine
    nibabel.save(nibabel.Nifti1Image(array.astype(np.int16 if array.dtype.kind == "i" else np.float32), affine), path)


def write_parquet(path, **columns):
    pq.write_table(
        pa.table(
            {
                name: [row.tolist() if isinstance(row, np.ndarray) else row for row in rows]
                for name, rows in columns.items()
            }
        ),
        path,
    )


def decoded(source):
    return list(source.reader(source.rows._collect_as_arrow()))  # Spark 3.5 has no toArrow.


def read(spark, path, **settings):
    return decoded(job.read(spark, str(path), job.Settings(**settings)))
