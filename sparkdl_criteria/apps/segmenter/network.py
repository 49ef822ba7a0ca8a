"""The network, and the stored form of a trained one with its classes and its scaling."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike

import sparkdl_criteria as sdc
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.files import local_path
from sparkdl_criteria.io import checksums
from sparkdl_criteria.training.loop import SCORING

FILES = _MODEL, _DESCRIPTION = "model.safetensors", "segmenter.json"
FORMAT_VERSION = 1
# An output depends on cells up to 7 away. The margin is even, so that every tile is pooled as the whole would be.
_MARGIN = 8
_TILE = {2: 256, 3: 64}


def new_model(rank: int, channels: int, classes: int, width: int, seed: int) -> sdc.Sequential:
    """One level of a U-Net whose way up is SegNet's unpooling. It takes any size, and keeps it."""

    def convolution(inputs: int, outputs: int, window: int = 3) -> sdc.Layer:
        kind: Any = sdc.SpatialConvolution if rank == 2 else sdc.VolumetricConvolution
        return kind(inputs, outputs, *[window] * rank, *[1] * rank, *[window // 2] * rank)

    pool = (sdc.SpatialMaxPooling(2, 2, 2, 2) if rank == 2 else sdc.VolumetricMaxPooling(2, 2, 2, 2, 2, 2)).ceil()
    coarse = sdc.Sequential().add(pool).add(convolution(width, 2 * width)).add(sdc.ReLU())
    coarse.add(convolution(2 * width, width))
    coarse.add((sdc.SpatialMaxUnpooling if rank == 2 else sdc.VolumetricMaxUnpooling)(pool))
    model = sdc.Sequential().add(convolution(channels, width)).add(sdc.ReLU())
    model.add(sdc.ConcatTable().add(sdc.Identity()).add(coarse)).add(sdc.CAddTable())
    return model.add(convolution(width, width)).add(sdc.ReLU()).add(convolution(width, classes, 1)).reset(seed=seed)


class Scaling(NamedTuple):
    """The mean and the standard deviation of each channel, or None to take each image's own."""

    means: list[float] | None
    deviations: list[float] | None

    def apply(self, image: np.ndarray) -> np.ndarray:
        """[channels, ...] with mean 0 and deviation 1, in float32."""
        result = np.empty(image.shape, np.float32)
        for k, channel in enumerate(image):
            if self.means is None or self.deviations is None:
                mean, deviation = channel.mean(dtype=np.float64), channel.std(dtype=np.float64)
            else:
                mean, deviation = self.means[k], self.deviations[k]
            np.divide(channel - np.float64(mean), deviation or 1.0, out=result[k], casting="same_kind")
        return result


class PngFormat(TypedDict):
    """Of the files that were trained on: the palette of the masks, if any, and the bits per value of the images."""

    palette: list[int]
    bits: list[int]


class Segmenter:
    """`Segmenter.load(folder).segment(image)` uses what the job wrote, and starts no Spark."""

    def __init__(
        self,
        model: sdc.Layer,
        classes: dict[int, str],
        rank: int,
        channels: int,
        scaling: Scaling,
        channel_files: Sequence[str] = (),
        png: PngFormat | None = None,
    ) -> None:
        self.model = model
        #: The name of each label, in the order of the model's output channels.
        self.classes = classes
        self._rank, self._channels, self._scaling = rank, channels, scaling
        self._channel_files, self._png = list(channel_files), png

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Segmenter":
        """Read the folder that was the job's `--out`."""
        path = local_path("Segmenter", folder)
        model, file = sdc.load(path / _MODEL), path / _DESCRIPTION
        stored = checksums.read_json("Segmenter", file, FORMAT_VERSION, "train_segmenter")
        try:
            classes = dict(zip(stored["labels"], stored["names"], strict=True))
            scaling = Scaling(stored["means"], stored["deviations"])
            files = stored.get("channel_files", ()), stored.get("png")
            return cls(model, classes, stored["rank"], stored["channels"], scaling, *files)
        except (ValueError, TypeError, KeyError):
            raise checksums.damaged("Segmenter", file, "train_segmenter") from None

    def segment(self, image: ArrayLike) -> np.ndarray:
        """The likeliest label of each pixel or voxel of one image. Channels come first, if there are several."""
        array = checks.floats("Segmenter", "image", image)
        if not np.isfinite(array).all():
            raise checks.bad_element("Segmenter", "image", array, int(np.isfinite(array).argmin()), "a finite number")
        channels = array[None] if array.ndim == self._rank else array
        if channels.ndim != self._rank + 1 or len(channels) != self._channels or not array.size:
            axes = ", ".join([str(self._channels)] * (self._channels > 1) + ["depth", "height", "width"][-self._rank :])
            raise ValueError(f"Segmenter: image has shape {array.shape}, expected [{axes}]")
        return self._labels(self._scaling.apply(channels))

    def _labels(self, scaled: np.ndarray) -> np.ndarray:
        """Tile by tile, so that the network's memory does not grow with the image. The seams leave no trace."""
        labels, result, tile = np.array(list(self.classes)), np.empty(scaled.shape[1:], np.int32), _TILE[self._rank]
        for corner in itertools.product(*(range(0, size, tile) for size in scaled.shape[1:])):
            around = [slice(max(start - _MARGIN, 0), start + tile + _MARGIN) for start in corner]
            inside = [
                slice(start - own.start, start - own.start + tile) for start, own in zip(corner, around, strict=True)
            ]
            scores = self.model._call(np.ascontiguousarray(scaled[(None, ..., *around)]), SCORING)[0][0]
            result[tuple(slice(start, start + tile) for start in corner)] = labels[
                scores[(..., *inside)].argmax(axis=0)
            ]
        return result

    def _save(self, folder: Path) -> None:
        self.model.save(folder / _MODEL)
        description: dict[str, Any] = {"format_version": FORMAT_VERSION, "rank": self._rank, "channels": self._channels}
        description["channel_files"], description["png"] = self._channel_files, self._png
        classes = {"labels": list(self.classes), "names": list(self.classes.values())}
        checksums.write_json(folder / _DESCRIPTION, description | classes | self._scaling._asdict())
