"""The picture of held-out slices: image, truth and prediction side by side."""

import colorsys
import io
import itertools
import unicodedata
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFont

from sparkdl_criteria.apps.segmenter.cases import OWNER, UNLABELLED, Case, Cases
from sparkdl_criteria.apps.segmenter.network import Segmenter
from sparkdl_criteria.spark.cluster import tasks

FILE = "slices.png"
_ROWS, _PANEL, _GAP, _LINE = 3, 320, 8, 24
_WIDTH = 3 * _PANEL + 4 * _GAP
_TITLES = "Image", "Truth", "Prediction"
_UNLABELLED_COLOUR = 128, 128, 128
_Colours = dict[int, tuple[int, ...]]


def draw(cases: Cases, segmenter: Segmenter, names: dict[int, str]) -> Image.Image:
    """Three slices of a volume, or three images. Only the finished rows reach the driver."""
    colours = {label: _colour(number) for number, label in enumerate(names)}
    reader, wanted = cases.reader, _ROWS if segmenter._rank == 2 else 1

    def strips(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        for case in itertools.islice(reader(batches, segmenter._scaling), wanted):
            for image, truth, predicted in _slices(case, segmenter._labels(case.image)):
                _strip(image, truth, predicted, colours).save(data := io.BytesIO(), "png")
                yield data.getvalue()

    rows = [Image.open(io.BytesIO(data)) for data in tasks.collect(OWNER, cases.first(wanted).rows, strips)[:_ROWS]]
    legend = [(_drawable(label, name), colours[label]) for label, name in names.items()]
    legend.append(("no label", _UNLABELLED_COLOUR))
    tops = list(itertools.accumulate((row.height + _GAP for row in rows), initial=_LINE + _GAP))
    page = Image.new("RGB", (_WIDTH, tops[-1] + -(-len(legend) // 6) * _LINE + _GAP), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(16)
    for k, title in enumerate(_TITLES):
        pen.text((_GAP + k * (_PANEL + _GAP) + _PANEL // 2, _GAP), title, "black", font, "mt")
    for row, top in zip(rows, tops, strict=False):
        page.paste(row, (0, top))
    for k, (name, colour) in enumerate(legend):
        left, top = _GAP + k % 6 * (_WIDTH // 6), tops[-1] + k // 6 * _LINE
        pen.rectangle((left, top + 2, left + 16, top + 18), colour)
        pen.text((left + 22, top), name[:16], "black", font)
    return page


def _drawable(label: int, name: str) -> str:
    """A name for the legend. Pillow's default font has little but ASCII, so other names get the label as a prefix."""
    return (
        name if name.isascii() else f"{label} {unicodedata.normalize('NFKD', name).encode('ascii', 'ignore').decode()}"
    )


def _colour(number: int) -> tuple[int, ...]:
    """Black for the first class, which is mostly the background. Steps of the golden angle keep the others apart."""
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb((number * 0.618 + 0.47) % 1, 0.7, 0.95 * bool(number))
    )


def _slices(case: Case, predicted: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """A volume is cut across its shortest axis, among the slices that hold more than one class."""
    arrays = case.image[0], case.label, predicted
    if predicted.ndim == 2:
        yield arrays
        return
    axis = 2 - int(np.argmin(predicted.shape[::-1]))
    image, truth, predicted = (np.moveaxis(array, axis, 0) for array in arrays)
    mixed = np.flatnonzero(truth.min(axis=(1, 2)) < truth.max(axis=(1, 2)))
    choice = mixed if len(mixed) else np.arange(len(truth))
    for index in np.unique(choice[(2 * np.arange(_ROWS) + 1) * len(choice) // (2 * _ROWS)]):
        # Scans run left to right and then back to front, and are shown with the front at the top.
        yield tuple(np.rot90(array[index]) for array in (image, truth, predicted))


def _strip(image: np.ndarray, truth: np.ndarray, predicted: np.ndarray, colours: _Colours) -> Image.Image:
    labels, palette = [UNLABELLED, *colours], np.array([_UNLABELLED_COLOUR, *colours.values()], np.uint8)
    low, high = np.percentile(image, [0.5, 99.5])
    grey = np.clip((image - low) * 255 / (high - low or 1), 0, 255).astype(np.uint8)
    height, width = (max(size * _PANEL // max(image.shape), 1) for size in image.shape)
    strip = Image.new("RGB", (_WIDTH, height), "white")
    for k, pixels in enumerate([grey, *(palette[np.searchsorted(labels, mask)] for mask in (truth, predicted))]):
        panel = Image.fromarray(np.ascontiguousarray(pixels)).resize((width, height), Image.Resampling.NEAREST)
        strip.paste(panel, (_GAP + k * (_PANEL + _GAP) + (_PANEL - width) // 2, 0))
    return strip
