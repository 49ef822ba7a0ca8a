"""Cases, which are images with their labels, from any source. Only executors ever hold the pixels."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.apps.segmenter.network import Scaling
from sparkdl_criteria.core import checks

#: The job that errors name. The functions that `predict` uses too take an `owner` argument.
OWNER = "train_segmenter"
UNLABELLED = -1
#: The limit on the numbers in one image, all channels together.
MAX_IMAGE_SIZE = 1 << 28
# One part in this many is held out.
_PARTS = 5
_A_LABEL = "a whole number of at least 0, or -1 for no label"


class Case(NamedTuple):
    """An image of [channels, ...] in float32, and its labels in int32."""

    name: str
    image: np.ndarray
    label: np.ndarray


def spatial_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A label's shape without its axes of length one, as long as two axes are left."""
    kept = list(shape)
    while len(kept) > 2 and 1 in kept:
        kept.remove(1)
    return tuple(kept)


def checked_case(name: str, image: np.ndarray, label: np.ndarray) -> Case:
    """A case with finite pixels and whole labels. Negative labels are left to `Reader`, which may ignore them."""
    with np.errstate(over="ignore"):
        image = image.astype(np.float32, copy=False)
    whole = (label >= np.int64(-1 << 31)) & (label < np.int64(1 << 31))
    if label.dtype.kind == "f":
        whole &= label == np.floor(label)
    for role, array, valid, expected in (
        ("image", image if len(image) > 1 else image[0], np.isfinite(image), "a finite number; replace it first"),
        ("label", label, whole, _A_LABEL),
    ):
        if not valid.all():
            raise ValueError(f"{checks.bad_element(OWNER, role, array, int(valid.argmin()), expected)} ({name})")
    return Case(name, image, label.astype(np.int32))


def _whole(case: Case) -> list[Case]:
    return [case]


def _split_at_slab(case: Case) -> list[Case]:
    """What lies before the middle fifth of the last axis, that slab, and what lies after it."""
    axis = next((axis for axis in range(-1, -case.label.ndim - 1, -1) if case.label.shape[axis] >= _PARTS), None)
    if axis is None:
        raise ValueError(
            f"{OWNER}: {case.name} has shape {case.label.shape}, too small to hold out a slab; pass --valid"
        )
    cuts = [case.label.shape[axis] * k // _PARTS for k in (2, 3)]
    return [Case(case.name, *part) for part in zip(*(np.split(array, cuts, axis) for array in case[1:]), strict=True)]


class Reader(NamedTuple):
    """How an executor turns rows into cases."""

    decode: Callable[[pa.RecordBatch], Iterable[Case]]
    parts: Callable[[Case], list[Case]] = _whole
    #: Labels that are replaced by `UNLABELLED`.
    ignored: frozenset[int] = frozenset()

    def __call__(self, batches: Iterable[pa.RecordBatch], scaling: Scaling | None = None) -> Iterator[Case]:
        for batch in batches:
            for case in self.decode(batch):
                for label in self.ignored:
                    case.label[case.label == label] = UNLABELLED
                if (lowest := case.label.min()) < UNLABELLED:
                    expected = f"{_A_LABEL}; if it marks cells to ignore, pass --ignore-label {lowest}"
                    error = checks.bad_element(OWNER, "label", case.label, int(case.label.argmin()), expected)
                    raise ValueError(f"{error} ({case.name})")
                yield from self.parts(case if scaling is None else case._replace(image=scaling.apply(case.image)))


class PixelFormat(NamedTuple):
    """The total channels of a case, and the bits per value in each of its files, if they are known."""

    channels: int
    bits: list[int]


class Cases(NamedTuple):
    """A row for each case, and its reader. The column `key` is a hash, which is the same for the same case."""

    rows: DataFrame
    reader: Reader
    #: What the names of a case's image files end with, in the order of its channels.
    channel_files: tuple[str, ...] = ()
    #: What the data set calls its labels.
    names: Mapping[int, str] = {}
    #: Only for PNG and its like: what the images are converted to.
    pixel_format: PixelFormat | None = None

    def ignoring(self, labels: Iterable[int]) -> "Cases":
        """The same cases, with these labels also left out of training and scoring."""
        return self._replace(reader=self.reader._replace(ignored=self.reader.ignored.union(labels)))

    def split(self) -> tuple["Cases", "Cases"]:
        """Training and held-out data: a fifth of the cases, or if there are fewer than five, a slab of each."""
        keys = self.rows.select("key").distinct()
        if not (held := keys.count() // _PARTS):
            rest, slab = (lambda case: _split_at_slab(case)[::2]), (lambda case: _split_at_slab(case)[1:2])
            training, held_out = (self._replace(reader=self.reader._replace(parts=parts)) for parts in (rest, slab))
            return training, held_out
        is_held_out = sql.col("key") <= keys.orderBy("key").limit(held).agg(sql.max("key")).collect()[0][0]
        return self._replace(rows=self.rows.where(~is_held_out)), self._replace(rows=self.rows.where(is_held_out))

    def first(self, count: int) -> "Cases":
        """A few cases, the same ones in each run."""
        keys = [row.key for row in self.rows.select("key").distinct().orderBy("key").take(count)]
        return self._replace(rows=self.rows.where(sql.col("key").isin(keys)))
