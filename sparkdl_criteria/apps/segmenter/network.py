"""The segmentation network, and a trained one with its classes and its input scaling."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import ArrayLike

import sparkdl_criteria as sdc
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import SCORING
from sparkdl_criteria.core.files import local_path
from sparkdl_criteria.io import checksums

FILES = _MODEL, _DESCRIPTION = "model.safetensors", "segmenter.json"
FORMAT_VERSION = 1
# An output depends on pixels up to 7 away. The margin is even, so that a tile is pooled as the whole image would be.
_MARGIN = 8
_TILE = {2: 256, 3: 64}


def new_model(rank: int, channels: int, classes: int, width: int, seed: int) -> sdc.Sequential:
    """A U-Net of one level that upsamples by SegNet's max unpooling. The output has the size of the input."""

    def convolution(inputs: int, outputs: int, window: int = 3) -> sdc.Layer:
        cls: Any = sdc.SpatialConvolution if rank == 2 else sdc.VolumetricConvolution
        return cls(inputs, outputs, *[window] * rank, *[1] * rank, *[window // 2] * rank)

    pool = (sdc.SpatialMaxPooling(2, 2, 2, 2) if rank == 2 else sdc.VolumetricMaxPooling(2, 2, 2, 2, 2, 2)).ceil()
    coarse = sdc.Sequential().add(pool).add(convolution(width, 2 * width)).add(sdc.ReLU())
    coarse.add(convolution(2 * width, width))
    coarse.add((sdc.SpatialMaxUnpooling if rank == 2 else sdc.VolumetricMaxUnpooling)(pool))
    model = sdc.Sequential().add(convolution(channels, width)).add(sdc.ReLU())
    model.add(sdc.ConcatTable().add(sdc.Identity()).add(coarse)).add(sdc.CAddTable())
    return model.add(convolution(width, width)).add(sdc.ReLU()).add(convolution(width, classes, 1)).reset(seed=seed)


class Scaling(NamedTuple):
    """The mean and the standard deviation of each channel, or None to compute them per image."""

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
    """The format of the training files: the palette of the masks, if any, and the bits per value of the images."""

    palette: list[int]
    bits: list[int]


class Segmenter:
    """A trained network that gives each pixel or voxel of an image a class. It needs no Spark session.

    Get one with `Segmenter.load` from the folder that ``sparkdl-criteria train-segmenter`` wrote.

    Parameters
    ----------
    model : Layer
        Maps images of shape [N, channels, ...] to logits of shape [N, classes, ...]. Kept as the attribute `model`.
    classes : dict of int to str
        The name of each label, in the order of the model's output channels. Kept as the attribute `classes`.
    rank : int
        2 for images, 3 for volumes.
    channels : int
        The number of input channels.
    scaling : Scaling
        The means and standard deviations by which the channels are standardised.
    channel_files : sequence of str
        If each channel is a file, the endings of their names, in the order of the channels.
    png : dict, optional
        The ``palette`` of the training masks and the ``bits`` per value of the training images, if those were PNG.

    Examples
    --------
    After ``sparkdl-criteria train-segmenter --out demo``, which learns the tissues of a brain:

    >>> from sparkdl_criteria.apps.segmenter import Segmenter
    >>> segmenter = Segmenter.load("demo")  # doctest: +SKIP
    >>> segmenter.classes  # doctest: +SKIP
    {0: 'other', 1: 'grey matter', 2: 'white matter'}
    >>> segmenter.segment(np.zeros((20, 30, 40))).shape  # doctest: +SKIP
    (20, 30, 40)
    """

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
        """Read a segmenter that the training job saved.

        Parameters
        ----------
        folder : str or path-like
            The job's ``--out``, with model.safetensors and segmenter.json.
        """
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
        """Label one image of any size.

        Parameters
        ----------
        image : array-like
            Unscaled values of shape [height, width] or [depth, height, width]. Several channels come first.

        Returns
        -------
        ndarray of int32
            The likeliest label of each pixel or voxel, in the image's shape without the channels.
        """
        array = checks.floats("Segmenter", "image", image)
        if not np.isfinite(array).all():
            raise checks.bad_element("Segmenter", "image", array, int(np.isfinite(array).argmin()), "a finite number")
        channels = array[None] if array.ndim == self._rank else array
        if channels.ndim != self._rank + 1 or len(channels) != self._channels or not array.size:
            axes = ", ".join([str(self._channels)] * (self._channels > 1) + ["depth", "height", "width"][-self._rank :])
            raise ValueError(f"Segmenter: image has shape {array.shape}, expected [{axes}]")
        return self._labels(self._scaling.apply(channels))

    def _labels(self, scaled: np.ndarray) -> np.ndarray:
        """Computed in overlapping tiles, which bounds the network's memory and gives the result of a single pass."""
        labels, result, tile = np.array(list(self.classes)), np.empty(scaled.shape[1:], np.int32), _TILE[self._rank]
        for corner in itertools.product(*(range(0, size, tile) for size in scaled.shape[1:])):
            target = tuple(slice(start, start + tile) for start in corner)
            padded = [slice(max(axis.start - _MARGIN, 0), axis.stop + _MARGIN) for axis in target]
            inside = [slice(a.start - b.start, a.stop - b.start) for a, b in zip(target, padded, strict=True)]
            scores = self.model._call(np.ascontiguousarray(scaled[(None, ..., *padded)]), SCORING)[0][0]
            result[target] = labels[scores[(..., *inside)].argmax(axis=0)]
        return result

    def _save(self, folder: Path) -> None:
        self.model.save(folder / _MODEL)
        description: dict[str, Any] = {"format_version": FORMAT_VERSION, "rank": self._rank, "channels": self._channels}
        description["channel_files"], description["png"] = self._channel_files, self._png
        classes = {"labels": list(self.classes), "names": list(self.classes.values())}
        checksums.write_json(folder / _DESCRIPTION, description | classes | self._scaling._asdict())
