"""On the executors: collecting statistics of the cases, and cutting them into the patches that `fit` trains on."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparkdl_criteria.apps.segmenter.cases import OWNER, UNLABELLED, Case, Cases
from sparkdl_criteria.apps.segmenter.network import Scaling
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.data import arrow

MAX_CLASSES = 256
SIDES = {2: 32, 3: 16}
# Most of a scan is often empty space, and a few such patches are enough to learn it.
_BLANKS_PER_ONE_KEPT = 16
_PATCHES_PER_BATCH = 64


def windows(case: Case, side: int) -> Iterator[tuple[slice, ...]]:
    """A grid whose last patch on each axis is moved inwards, without unlabelled patches and most blank ones."""
    blanks: collections.Counter[int] = collections.Counter()
    starts = ([*range(0, size - side, side), max(size - side, 0)] for size in case.label.shape)
    for corner in itertools.product(*starts):
        window = tuple(slice(start, start + side) for start in corner)
        label = case.label[window]
        if (highest := int(label.max())) == UNLABELLED:
            continue
        if label.min() == highest and all(channel[window].min() == channel[window].max() for channel in case.image):
            blanks[highest] += 1
            if blanks[highest] % _BLANKS_PER_ONE_KEPT != 1:
                continue
        yield window


@dataclasses.dataclass
class CaseStats:
    """The statistics of some cases that are needed to build the model. `+` merges them."""

    #: The name of one case, and its channels followed by the largest size on each axis.
    example: str
    shape: list[int]
    labels: list[int]
    patches: int
    cells: int
    #: For each channel, the mean and the summed squared distances from it.
    means: list[float]
    squares: list[float]

    @classmethod
    def of(cls, case: Case, side: int | None) -> "CaseStats":
        """The statistics of one case."""
        labels, cells = np.unique(case.label), case.label.size
        means = [float(channel.mean(dtype=np.float64)) for channel in case.image]
        squares = [float(channel.var(dtype=np.float64)) * cells for channel in case.image]
        patches = sum(1 for _ in windows(case, side or SIDES[case.label.ndim]))
        known = _checked_labels(case.name, labels[labels != UNLABELLED].tolist())
        return cls(case.name, [*case.image.shape], known, patches, cells, means, squares)

    def __add__(self, other: "CaseStats") -> "CaseStats":
        if (len(self.shape), self.shape[0]) != (len(other.shape), other.shape[0]):
            first, second = (
                f"{stats.example} has {stats.shape[0]} channels and {stats.rank} axes" for stats in (self, other)
            )
            raise ValueError(f"{OWNER}: {first} but {second}, expected images of one kind")
        cells, gaps = self.cells + other.cells, np.subtract(other.means, self.means)
        squares = np.add(self.squares, other.squares) + gaps**2 * (self.cells * other.cells / cells)
        return CaseStats(
            self.example,
            list(map(max, self.shape, other.shape)),
            _checked_labels(other.example, sorted({*self.labels, *other.labels})),
            self.patches + other.patches,
            cells,
            (self.means + gaps * (other.cells / cells)).tolist(),
            squares.tolist(),
        )

    @property
    def rank(self) -> int:
        """2 for images, 3 for volumes."""
        return len(self.shape) - 1

    @property
    def scaling(self) -> Scaling:
        """Rounded to float32, so that the order in which the cases were added does not show in the patches."""
        deviations = np.sqrt(np.divide(self.squares, self.cells))
        return Scaling(np.array(self.means, np.float32).tolist(), deviations.astype(np.float32).tolist())


def _checked_labels(name: str, labels: list[int]) -> list[int]:
    if len(labels) > MAX_CLASSES:
        raise ValueError(
            f"{OWNER}: with {name} there are more than {MAX_CLASSES} different labels; "
            "check that image and label are not swapped, or merge classes"
        )
    return labels


def collect_stats(cases: Cases, side: int | None, source: str) -> CaseStats:
    """Read and check every case, and return their statistics."""
    reader = cases.reader

    def add_up(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        all_stats = (CaseStats.of(case, side) for case in reader(batches))
        for first in itertools.islice(all_stats, 1):
            yield json.dumps(dataclasses.asdict(sum(all_stats, first))).encode()

    parts = [CaseStats(**json.loads(data)) for data in tasks.collect(OWNER, cases.rows, add_up)]
    if not any(part.patches for part in parts):
        raise ValueError(f"{OWNER}: {source} holds no labelled pixel (Spark skips files whose names start with _ or .)")
    return sum(parts[1:], parts[0])


def cut(cases: Cases, stats: CaseStats, side: int, scaling: Scaling) -> DataFrame:
    """`features` and `label` of each patch, with classes from 0. A small case is padded with unlabelled pixels."""
    reader, shape = cases.reader, [min(size, side) for size in stats.shape[1:]]
    known = np.array([UNLABELLED, *stats.labels])

    def padded(patch: np.ndarray, value: int) -> np.ndarray:
        lacking = np.subtract([*patch.shape[: -len(shape)], *shape], patch.shape)
        return np.pad(patch, [(0, n) for n in lacking], constant_values=value) if lacking.any() else patch

    def patches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        pairs = (
            (
                padded(case.image[(slice(None), *window)], 0),
                padded(np.searchsorted(known, case.label[window]) - 1, UNLABELLED),
            )
            for case in reader(batches, scaling)
            for window in windows(case, side)
        )
        while chunk := list(itertools.islice(pairs, _PATCHES_PER_BATCH)):
            images, labels = map(np.stack, zip(*chunk, strict=True))
            yield pa.RecordBatch.from_pydict(
                {"features": arrow.to_arrow(images), "label": arrow.to_arrow(labels.astype(np.int32))}
            )

    nested = "array<" * stats.rank + "{}" + ">" * stats.rank
    return cases.rows.mapInArrow(patches, f"features array<{nested.format('float')}>, label {nested.format('int')}")
