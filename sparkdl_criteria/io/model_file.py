"""Model files: safetensors, with the structure as JSON in the header. docs/model-files.md describes the format."""

import inspect
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from sparkdl_criteria.core.files import local_path, write_atomically
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.core.regularizers import L1L2Regularizer
from sparkdl_criteria.io import checksums
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.containers import Container

FORMAT_VERSION = 1
HEADER_KEY = "sparkdl_criteria"
MOST_LAYERS = 10_000
#: What reading a damaged file may raise.
DAMAGE = safetensors.SafetensorError, ValueError, TypeError, LookupError, AttributeError, RecursionError


def _public_layer(name: str) -> Any:
    """The package's layer class of that name, or None. No other class is ever stored or made."""
    kind = vars(sys.modules["sparkdl_criteria"]).get(name)
    return kind if isinstance(kind, type) and issubclass(kind, Layer) and kind is not Layer else None


def _is_public(layer: Layer) -> bool:
    return _public_layer(layer._name) is type(layer)


def save(model: Layer, path: str | os.PathLike[str], over_write: bool) -> None:
    """The body of `Layer.save`."""
    file = local_path("save", path)
    if file.exists() and not over_write:
        raise FileExistsError(f"save: {file} exists; choose another path or pass over_write=True")
    records, tensors = contents(model)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, encode({"kind": "model", "layers": records}, tensors))


def encode(header: dict[str, Any], tensors: dict[str, np.ndarray]) -> bytes:
    """A file's bytes. The header has the checksum of the tensors, and beside it stands its own."""
    checksum = checksums.of_tensors(sorted(tensors.items()))
    text = json.dumps({"format_version": FORMAT_VERSION, **header, checksums.KEY: checksum})
    return safetensors.numpy.save(tensors, {HEADER_KEY: text, checksums.KEY: checksums.of_text(text)})


def decode(data: bytes) -> dict[str, np.ndarray]:
    """The tensors in a file's bytes."""
    _require_memory(len(data))
    return safetensors.numpy.load(data)


def _require_memory(size: int) -> None:
    """Raise a `MemoryError` now. Where safetensors is refused memory, it panics. No page is touched."""
    np.empty(size, np.uint8)


def contents(model: Layer) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """The records and the tensors of a model that `rebuild` can make again."""
    for layer in model._members():
        if not _is_public(layer):
            raise TypeError(f"save: {layer._name} is not a layer of this package; store get_weights() yourself")
    records, parameters = structure(model)
    _check_size("save", records)
    return records, {name: parameter.value for name, parameter in parameters.items()}


def structure(model: Layer) -> tuple[list[dict[str, Any]], dict[str, Parameter]]:
    """The records of the layers, and the parameters by their names in a file. A user's own layer is only named."""
    numbers: dict[Layer, int] = {}
    records: list[dict[str, Any]] = []
    parameters: dict[str, Parameter] = {}

    def enter(layer: Layer) -> int:
        if layer in numbers:
            return numbers[layer]
        record: dict[str, Any] = {"class": layer._name, "settings": None}
        if _is_public(layer):
            record["settings"] = {name: _reference(value) for name, value in layer._settings().items()}
        for member in layer._children():
            enter(member)
        if isinstance(layer, Container):
            record["members"] = [numbers[member] for member in layer.layers]
        numbers[layer] = len(records)
        records.append(record)
        parameters.update({f"{numbers[layer]}.{own.name}": own for own in layer._own_parameters()})
        return numbers[layer]

    def _reference(value: Any) -> Any:
        if isinstance(value, L1L2Regularizer):
            return {"l1": value.l1, "l2": value.l2}
        return {"layer": enter(value)} if isinstance(value, Layer) else value

    enter(model)
    return records, parameters


def load(path: str | os.PathLike[str]) -> Layer:
    """Read what `save` wrote, or the model in a checkpoint, with dropout switched off. Nothing in the file is run."""
    file = local_path("load", path)
    if not file.is_file():
        raise FileNotFoundError(f"load: {file} is {'a folder' if file.is_dir() else 'missing'}, expected a model file")
    try:
        return _read(file).evaluate()
    except TooNew as error:
        raise error.of(file) from None
    except MemoryError:
        raise too_large(file, file.stat().st_size) from None
    except DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"load: {file} is damaged or was not written by save ({cause}); copy it again, or load an earlier one"
        ) from None


def too_large(file: object, size: int) -> ValueError:
    """The error for a file whose weights do not fit the memory."""
    return ValueError(
        f"load: {file} claims {size / 1e6:,.0f} MB of weights, which is more memory than this process can get; "
        "if the model is not that large the file is damaged, and otherwise it needs twice that memory"
    )


class TooNew(Exception):
    """What a sound file from a later release has."""

    def of(self, file: object) -> ValueError:
        """The error for the user."""
        return ValueError(
            f"load: {file} has {self}, which this release does not know; upgrade sparkdl_criteria, or if the file is "
            "damaged, copy it again"
        )


def _check_size(owner: str, records: list[dict[str, Any]]) -> None:
    """A few records that each use the one before twice would take for ever to run."""
    uses: list[int] = []
    for record in records:
        inner = [
            own["layer"] for own in (record["settings"] or {}).values() if isinstance(own, dict) and "layer" in own
        ]
        uses.append(1 + sum(uses[number] for number in [*inner, *record.get("members", [])]))
        if max(uses[-1], len(uses)) > MOST_LAYERS:
            raise ValueError(f"{owner}: the model has more than {MOST_LAYERS:,} layers, each use of one counted")


def _setting(value: Any, layers: dict[int, Layer]) -> Any:
    if not isinstance(value, dict):
        return value
    return layers[value["layer"]] if "layer" in value else L1L2Regularizer(**value)


def _read(file: Path) -> Layer:
    with safetensors.safe_open(file, "np") as stored:
        metadata = stored.metadata() or {}
        header = json.loads(text := metadata[HEADER_KEY])
        if header["format_version"] != FORMAT_VERSION:
            raise TooNew(f"format version {header['format_version']}")
        checksums.verify(metadata.get(checksums.KEY), checksums.of_text(text), "header")
        _require_memory(file.stat().st_size)
        names = sorted(stored.keys())
        tensors = {name: stored.get_tensor(name) for name in names if not name.startswith(("training.", "criterion."))}
        everything = ((name, tensors[name] if name in tensors else stored.get_tensor(name)) for name in names)
        checksums.verify(header.get(checksums.KEY), checksums.of_tensors(everything), "weights")
    return rebuild(header["layers"], tensors)


def rebuild(records: list[dict[str, Any]], tensors: dict[str, np.ndarray]) -> Layer:
    """The model whose `contents` these are. It empties `tensors`."""
    _check_size("load", records)
    layers: dict[int, Layer] = {}
    for number, record in enumerate(records):
        if record["settings"] is None:
            raise ValueError(f"{record['class']!r:.60} is not a layer of this package")
        if (kind := _public_layer(record["class"])) is None:
            raise TooNew(f"a layer of class {record['class']!r:.60}")
        settings = {name: _setting(value, layers) for name, value in record["settings"].items()}
        # The constructor compares the stored weights with the stated sizes before it allocates anything.
        for name in inspect.signature(kind).parameters:
            if name.startswith(("init_weight", "init_bias") if settings.get("with_bias", True) else "init_weight"):
                settings[name] = tensors.pop(f"{number}.{name.removeprefix('init_')}")
        layer = kind(**settings)
        for member in record.get("members", []):
            layer.add(layers[member])
        layers[number] = layer
    if tensors:
        raise ValueError(f"no layer owns {min(tensors)!r:.60}")
    return layers[len(layers) - 1]
