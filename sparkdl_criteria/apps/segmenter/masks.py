"""What the values in a set of PNG masks mean. One mask cannot tell a class from a void or from a smoothed edge."""

import collections
import json
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparkdl_criteria.apps.segmenter import png
from sparkdl_criteria.apps.segmenter.cases import OWNER, Cases
from sparkdl_criteria.apps.segmenter.patches import MOST_CLASSES
from sparkdl_criteria.spark.cluster import tasks

#: What Pascal VOC and Cityscapes give to pixels without a label.
VOID = 255
# Classes that are numbered one by one stay below this, unless there are many. Shades that are meant to be seen do not.
_DARKEST_SHADE = 24
_FEWEST_FRINGES = 3


class Mask(NamedTuple):
    """The summary of one file."""

    file: str
    values: list[int]
    #: The values that fill a square of 3×3 pixels somewhere.
    solid: list[int]
    #: The RGB of each value, if there is a palette.
    colours: list[list[int]]


def check(sides: list[Cases], classes: list[str] | None, ignore_label: int | None) -> tuple[list[int], list[int]]:
    """The palette and the void labels of the training and held-out masks. Other formats have neither."""
    if not (masks := [mask for side in sides if side.pixel_format for mask in _survey(side.rows)]):
        return [], []
    ignored = {label for side in sides for label in side.reader.ignored}
    known = ignored.union(*(side.names for side in sides))
    if len(classes or ()) == len(values := set(_values(masks)) - ignored):
        known |= values
    palette = _palette(masks)
    _check_values(masks, known)
    return palette, [VOID] if VOID not in known and _has_void(masks, ignore_label) else []


def _survey(rows: DataFrame) -> list[Mask]:
    """Of the files in the column `label`."""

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
    # One more than may be trained on is enough for the refusal.
    values, solid = (np.unique(part)[: MOST_CLASSES + 1].tolist() for part in (labels, centres[is_solid]))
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
    """Refuse values that are unlikely to be classes, apart from those that the user has named or ignored."""
    values, solid = _values(masks), {value for mask in masks for value in mask.solid}

    def holder(value: int) -> str:
        return next(mask.file for mask in masks if value in mask.values)

    between = [value for value in values[1:-1] if value not in known]
    thin = [value for value in between if value not in solid]
    if thin and not _are_numbered(values[:-1]) and not _palette(masks):
        finding = f"masks such as {holder(thin[-1])} have grey values such as {thin[-1]} only in thin lines or specks"
        if len(thin) >= max(_FEWEST_FRINGES, len(between) / 2):
            raise ValueError(
                f"{OWNER}: {finding} ({len(thin)} values), as after smoothing; threshold the masks and resize them "
                f"only by nearest neighbour, or if all {len(values)} values are classes, name them with --classes"
            )
        print(f"Warning: {finding}. They are learnt as classes; if they are smoothed edges, threshold the masks")
    is_mixed = values[-2:] == [1, 255] and not any(mask.values[-2:] == [1, 255] for mask in masks)
    if is_mixed and 255 not in known:
        raise ValueError(
            f"{OWNER}: {holder(1)} marks its pixels with 1 but {holder(255)} with 255; save all masks alike, "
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
    """As 0, 1, 2 are, and not the shades 0, 85, 170. Smoothing also leaves every value, but up to white."""
    return values[-1] < max(_DARKEST_SHADE, min(2 * len(values), 200))
