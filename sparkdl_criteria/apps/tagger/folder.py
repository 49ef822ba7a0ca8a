"""The files of a trained tagger. docs/reference/file-formats.md describes them."""

import contextlib
import functools
import json
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.tagger import networks
from sparkdl_criteria.apps.vocabulary import AnyVocabulary, PieceVocabulary, Vocabulary
from sparkdl_criteria.io import checksums

if TYPE_CHECKING:
    from sparkdl_criteria.interop.word_encoder.checkpoint import Checkpoint

#: Every tagger has these.
FILES = _MODEL, _VOCABULARY = "model.safetensors", "vocabulary.json"
CRF, ENCODER = "crf.safetensors", "encoder"
# The first release would overlook a CRF or an encoder. A tagger without them keeps the version that it can read.
_PLAIN_VERSION, _VERSION = 1, 2
_CRF_WEIGHTS = "transitions", "start", "end"
_OWNER, _WRITER = "Tagger", "train_tagger"


def save(
    folder: Path,
    model: sdc.Layer,
    vocabulary: AnyVocabulary,
    crf: sdc.CRFCriterion | None,
    encoder: "Checkpoint | None",
) -> None:
    """Fill a folder. If the model was built on an `encoder`, that is saved with the model's weights in it."""
    stored: dict[str, object] = {"format_version": _PLAIN_VERSION, "tags": vocabulary.tags, "words": vocabulary.words}
    written = [folder / _MODEL]
    if isinstance(vocabulary, Vocabulary):
        model.save(folder / _MODEL)
        stored["shapes"] = vocabulary.shapes
    else:
        assert encoder
        assert isinstance(model, sdc.Sequential)
        layer, *_, head = model.layers
        encoder.save(folder / ENCODER, layer)
        head.save(folder / _MODEL)
        stored["encoder"] = {"max_window": encoder.layer.window, "max_pieces": encoder.pieces.max_pieces}
        written += sorted((folder / ENCODER).iterdir())
    if crf is not None:
        (folder / CRF).write_bytes(safetensors.numpy.save(dict(zip(_CRF_WEIGHTS, crf.get_weights(), strict=True))))
        stored["crf"] = {"constrained": crf.tags is not None}
        written.append(folder / CRF)
    if written[1:]:
        files = {file.relative_to(folder).as_posix(): _checksum(file) for file in written}
        stored |= {"format_version": _VERSION, "files": files}
    checksums.write_json(folder / _VOCABULARY, stored)


def load(folder: Path) -> tuple[sdc.Layer, AnyVocabulary, sdc.CRFCriterion | None]:
    """Read what `save` wrote. Only vocabulary.json says which other files count."""
    stored = read_vocabulary(_OWNER, folder / _VOCABULARY, _WRITER)
    _verify_files(folder, _entry(folder, stored, "files", dict, int) if "files" in stored else {})
    words, tags = (_entry(folder, stored, name, list, str) for name in ("words", "tags"))
    model = sdc.load(folder / _MODEL)
    vocabulary: AnyVocabulary
    if "encoder" in stored:
        limits = _entry(folder, stored, "encoder", dict, int)
        if sorted(limits) != ["max_pieces", "max_window"] or min(limits.values()) < 1:
            raise checksums.damaged(_OWNER, folder / _VOCABULARY, _WRITER)
        encoder = networks.load_encoder(_OWNER, folder / ENCODER, **limits)
        fits = isinstance(model, sdc.Linear) and (model.input_size, model.output_size) == (encoder.width, len(tags))
        model, vocabulary = networks.with_head(encoder, model).evaluate(), PieceVocabulary(encoder.pieces, tags, words)
    else:
        vocabulary = Vocabulary(words, _entry(folder, stored, "shapes", list, str), tags)
        fits = _fits(model, vocabulary)
    if not fits:
        raise ValueError(f"{_OWNER}: {_MODEL} and {_VOCABULARY} in {folder} do not match; copy both from one run")
    if "crf" not in stored:
        return model, vocabulary, None
    return model, vocabulary, _load_crf(folder / CRF, tags, _entry(folder, stored, "crf", dict, bool))


def read_vocabulary(owner: str, path: Path, writer: str) -> dict[str, Any]:
    """The contents of a vocabulary.json, which may also be that of a language model."""
    version = _VERSION if _unchecked(path).get("format_version") == _VERSION else _PLAIN_VERSION
    return checksums.read_json(owner, path, version, writer)


def optional_files(folder: Path) -> list[str]:
    """The files of the CRF and the encoder of any tagger in a folder. Those that a user added are not listed."""
    listed = _unchecked(folder / _VOCABULARY).get("files")
    return [name for name in listed if _is_optional(name)] if isinstance(listed, dict) else []


def _is_optional(name: str) -> bool:
    return name == CRF or (Path(name).parent == Path(ENCODER) and Path(name).name != "..")


def _unchecked(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def _entry(folder: Path, stored: dict[str, Any], name: str, container: type, member: type) -> Any:
    """An entry of vocabulary.json that is a list or a dict of members of one type."""
    value: Any = stored.get(name)
    members = value.values() if isinstance(value, dict) else value
    if type(value) is not container or not all(type(item) is member for item in members):
        raise checksums.damaged(_OWNER, folder / _VOCABULARY, _WRITER)
    return value


def _checksum(path: Path) -> int:
    with path.open("rb") as file:
        return functools.reduce(lambda total, data: zlib.crc32(data, total), iter(lambda: file.read(1 << 23), b""), 0)


def _verify_files(folder: Path, files: dict[str, int]) -> None:
    for name, checksum in files.items():
        if name != _MODEL and not _is_optional(name):
            raise checksums.damaged(_OWNER, folder / _VOCABULARY, _WRITER)
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{_OWNER}: {folder / name} is missing; copy the whole folder of the training job")
        if _checksum(folder / name) != checksum:
            raise ValueError(
                f"{_OWNER}: {folder / name} is damaged or from another run than {_VOCABULARY}, since its checksum "
                "does not match; copy the whole folder again"
            )


def _fits(model: sdc.Layer, vocabulary: Vocabulary) -> bool:
    match model.layers if isinstance(model, sdc.Sequential) else []:
        case [sdc.LookupTable(n_index=vocabulary.size), *_, sdc.Linear(output_size=outputs)]:
            return outputs == len(vocabulary.tags)
    return False


def _load_crf(path: Path, tags: list[str], settings: dict[str, bool]) -> sdc.CRFCriterion:
    try:
        crf = sdc.CRFCriterion(len(tags), tags=tags if settings["constrained"] else None)
        weights: dict[str, np.ndarray] = safetensors.numpy.load(path.read_bytes())
        crf.set_weights([weights[name] for name in _CRF_WEIGHTS])
    except (ValueError, KeyError, safetensors.SafetensorError):
        raise checksums.damaged(_OWNER, path, _WRITER) from None
    return crf
