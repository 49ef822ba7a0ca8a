"""Interpreting the values in a set of PNG masks. One mask alone cannot tell a class from a void or a smoothed edge."""

import collections
import json
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparkdl_criteria.apps.segmenter import png
from sparkdl_criteria.apps.segmenter.cases import OWNER, Cases
from sparkdl_criteria.apps.segmenter.patches import MAX_CLASSES
from sparkdl_criteria.spark.cluster import tasks

#: What Pascal VOC and Cityscapes give to pixels without a label.
VOID = 255
# Consecutively numbered classes stay below this value, unless there are many. Greys meant to be visible do not.
_DARKEST_SHADE = 24
# Fewer values that occur only in thin lines give a warning, and not an error.
_MIN_EDGE_VALUES = 3


class Mask(NamedTuple):
    """The summary of one file."""

    file: str
    values: list[int]
    #: The values that fill a square of 3×3 pixels somewhere.
    solid: list[int]
    #: The RGB of each value, if there is a palette.
    colours: list[list[int]]


def check(splits: list[Cases], classes: list[str] | None, ignore_label: int | None) -> tuple[list[int], list[int]]:
    """The palette and the void labels of the training and held-out masks. Other formats have neither."""
    if not (masks := [mask for split in splits if split.pixel_format for mask in _summaries(split.rows)]):
        return [], []
    ignored = {label for split in splits for label in split.reader.ignored}
    known = ignored.union(*(split.names for split in splits))
    if len(classes or ()) == len(values := set(_values(masks)) - ignored):
        known |= values
    palette = _palette(masks)
    _check_values(masks, known)
    return palette, [VOID] if VOID not in known and _has_void(masks, ignore_label) else []


def _summaries(rows: DataFrame) -> list[Mask]:
    """The summaries of the files in the column `label`."""

    def summarise(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        for batch in batches:
            yield json.dumps([_summary(file) for file in batch["label"].to_pylist()]).encode()

    return sorted(Mask(*fields) for data in tasks.collect(OWNER, rows, summarise) for fields in json.loads(data))


def _summary(file: str) -> Mask:
    labels, palette = png.mask(file)
    (height, width), centres = labels.shape, labels[1:-1, 1:-1]
    is_solid = np.ones(centres.shape, bool)
    for down, right in np.ndindex(3, 3) if centres.size else ():
        is_solid &= labels[down : height - 2 + down, right : width - 2 + right] == centres
    # One value above the limit is enough to raise the error later.
    values, solid = (np.unique(part)[: MAX_CLASSES + 1].tolist() for part in (labels, centres[is_solid]))
    return Mask(file, values, solid, [palette[3 * value : 3 * value + 3] for value in values] if palette else [])


def _values(masks: list[Mask]) -> list[int]:
    """From the lowest to the highest."""
    return sorted({value for mask in masks for value in mask.values})


def _palette(masks: list[Mask]) -> list[int]:
    """The colours of the labels as Pillow lists them, or none for grey masks."""
    files: dict[tuple[int, tuple[int, ...]], str] = {}
    for mask in masks:
        for index, rgb in zip(mask.values, mask.colours, strict=False):
            files.setdefault((index, tuple(rgb)), mask.file)
    uses, colours = collections.Counter(colour for _, colour in files), dict[int, tuple[int, ...]]()
    for (index, colour), file in files.items():
        # Tools that shrink a PNG give a colour another index in each file. One that only recolours does no harm.
        if (first := colours.setdefault(index, colour)) != colour and max(uses[first], uses[colour]) > 1:
            raise ValueError(
                f"{OWNER}: index {index} is the colour {first} in {files[index, first]} but {colour} in {file}; "
                "save all masks with one palette, or as grey PNG with one value for each class"
            )
    if all(colour == (index,) * 3 for index, colour in colours.items()):
        return []
    return [part for index in range(256) for part in colours.get(index) or (index,) * 3]


def _check_values(masks: list[Mask], known: Collection[int]) -> None:
    """Raise for values that are unlikely to be classes, apart from those that the user has named or ignored."""
    values, solid = _values(masks), {value for mask in masks for value in mask.solid}

    def file_with(value: int) -> str:
        return next(mask.file for mask in masks if value in mask.values)

    between = [value for value in values[1:-1] if value not in known]
    thin = [value for value in between if value not in solid]
    if thin and not _are_numbered(values[:-1]) and not _palette(masks):
        finding = (
            f"masks such as {file_with(thin[-1])} have grey values such as {thin[-1]} only in thin lines or specks"
        )
        if len(thin) >= max(_MIN_EDGE_VALUES, len(between) / 2):
            raise ValueError(
                f"{OWNER}: {finding} ({len(thin)} values), as after smoothing; threshold the masks and resize them "
                f"only by nearest neighbour, or if all {len(values)} values are classes, name them with --classes"
            )
        print(f"Warning: {finding}. They are learnt as classes; if they are smoothed edges, threshold the masks")
    is_mixed = values[-2:] == [1, 255] and not any(mask.values[-2:] == [1, 255] for mask in masks)
    if is_mixed and 255 not in known:
        raise ValueError(
            f"{OWNER}: {file_with(1)} marks its pixels with 1 but {file_with(255)} with 255; save all masks alike, "
            "or pass --ignore-label 255 if that is a void, or name the classes with --classes if they differ"
        )


def _has_void(masks: list[Mask], ignore_label: int | None) -> bool:
    """Whether 255 means "no label", as it does beside classes that are numbered."""
    *others, highest = _values(masks)
    if highest != VOID or len(others) < 2:
        return False
    if ignore_label is None and (_are_numbered(others) or _palette(masks)):
        print(f"Taking {VOID} in the masks for a void, as in Pascal VOC; if it is a class, pass --ignore-label -1")
        return True
    print(f"Learning {VOID} in the masks as a class; if it is a void, pass --ignore-label {VOID}")
    return False


def _are_numbered(values: list[int]) -> bool:
    """Whether they are like 0, 1, 2: neither greys such as 0, 85, 170, nor all values up to white from smoothing."""
    return values[-1] < max(_DARKEST_SHADE, min(2 * len(values), 200))
