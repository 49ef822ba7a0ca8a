"""Cases from a folder of PNG files, or of the other 2-D formats that Pillow reads. Executors decode them."""

import contextlib
import functools
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from PIL import ExifTags, Image, ImageMode, ImageOps
from pyspark.sql import SparkSession

from sparkdl_criteria.apps.segmenter import dataset_json, folders, network, picture
from sparkdl_criteria.apps.segmenter.cases import MAX_IMAGE_SIZE, OWNER, Case, Cases, PixelFormat, Reader, checked_case
from sparkdl_criteria.apps.segmenter.pairing import pair

SUFFIX = re.compile(r"\.(png|jpe?g|tiff?|bmp|gif|webp|p[bgp]m)$", re.IGNORECASE)
LABEL_SUFFIX = "_seg.png"
MAX_LABEL = 65535
# Cameras write MPO, which is a JPEG with previews after it.
_JPEG = "JPEG", "MPO"


def among(files: list[Path]) -> list[Path]:
    """The image files, without the picture that a training job has saved beside its model."""
    pictures = {file.with_name(picture.FILE) for file in files if file.name in network.FILES}
    return [file for file in files if SUFFIX.search(file.name) and file not in pictures]


def read(spark: SparkSession, folder: Path, files: list[Path], wanted: PixelFormat | None) -> Cases:
    """Held-out images are converted to the `wanted` format of the training images."""
    pairs, channel_files = pair(folder, files)
    headers = check_images(list(pairs.values()))
    for label in pairs:
        _header(label, OWNER)
    columns = list(zip(*headers, strict=True))
    # A grey image among colour ones loses nothing as RGB.
    wanted = wanted or PixelFormat(
        sum(max(header.channels for header in column) for column in columns),
        [min(header.bits for header in column) for column in columns],
    )
    print_conversions(headers, wanted)
    reader, names = Reader(functools.partial(_decode, wanted)), dataset_json.names(folder, pairs)
    return Cases(folders.rows(spark, folder, pairs), reader, channel_files, names, wanted)


class Header(NamedTuple):
    """What is known of a file without decoding it."""

    file: Path
    channels: int
    bits: int
    numbers: int
    is_rotated: bool


def check_images(cases: list[list[Path]], owner: str = OWNER) -> list[list[Header]]:
    """The headers of each case's files. Raises for an image that is too large."""
    headers = [[_header(file, owner) for file in files] for files in cases]
    for case in headers:
        if (numbers := sum(header.numbers for header in case)) > MAX_IMAGE_SIZE:
            raise ValueError(
                f"{owner}: {case[0].file} makes an image of {numbers:,} numbers, above {MAX_IMAGE_SIZE:,}; cut it up"
            )
    if rotated := [header.file for case in headers for header in case if header.is_rotated]:
        print(f"Turning {len(rotated):,} images such as {rotated[0]} upright by their EXIF tags, as viewers do")
    return headers


def print_conversions(headers: list[list[Header]], wanted: PixelFormat) -> None:
    """Say where `channels_of` will drop colours or meet another range of values."""
    grey = [header.file for case in headers if len(case) == wanted.channels for header in case if header.channels > 1]
    if grey:
        print(f"Converting {len(grey):,} colour images such as {grey[0]} to grey, as the training images are")
    depths = (depth for case in headers for depth in zip(case, wanted.bits, strict=False))
    if others := [(header, bits) for header, bits in depths if header.bits != bits]:
        header, bits = others[0]
        action = (
            "Their values are kept" if _gain(header.bits, bits) == 1 else "They are scaled so that white stays white"
        )
        print(
            f"Warning: {len(others):,} images such as {header.file} have {header.bits} bits per value, and the model "
            f"takes {bits}. {action}; if their brightness then differs, train with --scale-each"
        )


def _gain(bits: int, wanted: int) -> float:
    """The factor that converts between bit depths. Only 8 and 16 bits have a fixed value for white."""
    return (2**wanted - 1) / (2**bits - 1) if {bits, wanted} == {8, 16} else 1


@contextlib.contextmanager
def _opened(file: str | Path, owner: str) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_IMAGE_SIZE is the limit here.
            with Image.open(file) as image:
                yield image
    except Image.DecompressionBombError as error:
        raise ValueError(f"{owner}: {file} is too large ({str(error).partition(',')[0]}); cut it up") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise OSError(
            f"{owner}: cannot read {file} as an image ({error}); copy it again, to a disk that all machines mount"
        ) from None


def _header(file: Path, owner: str) -> Header:
    with _opened(file, owner) as image:
        is_stack = image.format not in _JPEG and getattr(image, "is_animated", False)
        # Asking a PNG for tags that its header lacks would decode it.
        is_rotated = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in range(2, 9)
    if is_stack:
        raise ValueError(f"{owner}: {file} has several frames, expected one; save each by itself, or all as NIfTI")
    channels = 3 if _is_colour(image) else 1
    return Header(file, channels, _bits(image), image.width * image.height * channels, is_rotated)


def _is_colour(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) != "L"


def _bits(image: Image.Image) -> int:
    """The bits per value, as Pillow decodes them. Older releases widen a PNG of 16 bits to 32."""
    bits = 8 * np.dtype(ImageMode.getmode(image.mode).typestr).itemsize
    return min(bits, 16) if image.format == "PNG" else bits


def _upright(file: str, owner: str) -> Image.Image:
    with _opened(file, owner) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return image


def _pixels(image: Image.Image, is_colour: bool) -> np.ndarray:
    """[channels, height, width], without transparency."""
    if _bits(image) == 8:
        image.info.pop("transparency", None)
        image = image.convert("RGB" if is_colour else "L")
    # Grey of 16 or 32 bits is left as it is, since Pillow would clip it at 255.
    pixels = np.moveaxis(np.atleast_3d(np.asarray(image)), -1, 0)
    return np.broadcast_to(pixels, (3 if is_colour else 1, *pixels.shape[1:]))


def channels_of(files: list[str], wanted: PixelFormat, owner: str = OWNER) -> np.ndarray:
    """The files of one case as [channels, height, width], all as grey or all as RGB if that gives the wanted count."""
    images = [_upright(file, owner) for file in files]
    for file, image in zip(files, images, strict=True):
        _check_size(files[0], images[0].size, file, image.size, owner)
    choices = {len(files): [False] * len(files), 3 * len(files): [True] * len(files)}
    arrays = list(map(_pixels, images, choices.get(wanted.channels) or map(_is_colour, images)))
    for k, (image, bits) in enumerate(zip(images, wanted.bits, strict=False)):
        arrays[k] = np.multiply(arrays[k], _gain(_bits(image), bits), dtype=np.float32)
    return np.concatenate(arrays)


def _check_size(file: str, size: tuple[int, ...], other: str, other_size: tuple[int, ...], owner: str) -> None:
    if size != other_size:
        advice = "rotate one of them" if size == other_size[::-1] else "resize one of them, a mask by nearest neighbour"
        raise ValueError(
            f"{owner}: {file} is shown {size[0]} wide and {size[1]} high, "
            f"but {other} {other_size[0]} and {other_size[1]}; {advice}"
        )


def mask(file: str) -> tuple[np.ndarray, list[int] | None]:
    """The labels, which are grey values or indices into a palette, and that palette."""
    image = _upright(file, OWNER)
    if image.format in _JPEG:
        raise ValueError(
            f"{OWNER}: the mask {file} is a JPEG, whose compression changes labels; "
            "save it as a grey PNG with one value for each class, after a threshold if there are two"
        )
    if image.mode == "P":
        return np.asarray(image), image.getpalette()
    pixels = _pixels(image, _is_colour(image))
    if (coloured := (pixels != pixels[0]).any(axis=0)).any():
        raise ValueError(
            f"{OWNER}: the mask {file} has colours such as {pixels[:, coloured][:, 0].tolist()}, expected one number "
            "per pixel; save the masks as grey PNG with one value for each class, or all with one palette"
        )
    if "A" in image.getbands() and not np.ptp(pixels) and np.ptp(np.asarray(image.getchannel("A"))):
        raise ValueError(
            f"{OWNER}: the mask {file} is drawn only in its alpha channel; save that channel as a grey PNG"
        )
    return pixels[0], None


def encode_labels(labels: np.ndarray, palette: Sequence[int]) -> bytes:
    """A PNG from which `mask` reads these labels."""
    image = Image.fromarray(labels)
    if palette and image.mode == "L":
        image.putpalette(palette)
    image.save(data := io.BytesIO(), "png")
    return data.getvalue()


def _decode(wanted: PixelFormat, batch: pa.RecordBatch) -> Iterator[Case]:
    for row in batch.to_pylist():
        image, (label, _) = channels_of(row["images"], wanted), mask(row["label"])
        _check_size(row["images"][0], image.shape[:0:-1], row["label"], label.shape[::-1], OWNER)
        yield checked_case(row["label"], image, label)
