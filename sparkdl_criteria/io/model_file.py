"""Model and checkpoint files: safetensors with a JSON header. docs/reference/file-formats.md describes the format."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sparkdl_criteria.core.files import local_path, write_atomically
from sparkdl_criteria.core.trainable import Trainable
from sparkdl_criteria.io import checksums, tensor_file
from sparkdl_criteria.io.config import NeedsLike, TooNew, model_from_config, model_to_config
from sparkdl_criteria.io.graph import Arrays, Record, Tensors
from sparkdl_criteria.io.tensor_file import Piece, TensorFile

FORMAT_VERSION = 1
HEADER_KEY = "sparkdl_criteria"
#: What reading a damaged file may raise.
DAMAGE = ValueError, TypeError, LookupError, AttributeError, RecursionError


def save(model: Trainable, path: str | os.PathLike[str], over_write: bool) -> None:
    """Write a model file, which appears whole or not at all."""
    file = local_path("save", path)
    if file.exists() and not over_write:
        raise FileExistsError(f"save: {file} exists; choose another path or pass over_write=True")
    records, tensors = model_to_config(model)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, encode({"kind": "model", "layers": records}, tensors))


def encode(header: Record, tensors: Arrays) -> Iterable[Piece]:
    """A file's bytes. The header holds the checksum of the tensors, and a second entry that of the header."""
    checksum = checksums.of_tensors(sorted(tensors.items()))
    text = json.dumps({"format_version": FORMAT_VERSION, **header, checksums.KEY: checksum})
    return tensor_file.encode(tensors, {HEADER_KEY: text, checksums.KEY: checksums.of_text(text)})


def require_memory(size: int) -> None:
    """Raise `MemoryError` before time is spent on reading weights that cannot fit. No page is touched."""
    np.empty(size, np.uint8)


def load(path: str | os.PathLike[str], likes: Sequence[Trainable]) -> Any:
    """The model in a model file or a checkpoint. If it holds user code, it is a copy of one of `likes`."""
    file = local_path("load", path)
    if not file.is_file():
        raise FileNotFoundError(f"load: {file} is {'a folder' if file.is_dir() else 'missing'}, expected a model file")
    try:
        with file.open("rb") as opened:
            return _read(TensorFile.local(opened), likes)
    except NeedsLike as error:
        raise error.of(file, "pass it as like=") from None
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
        "if the model is not that large the file is damaged, and otherwise it needs a machine with more"
    )


def _read(stored: TensorFile, likes: Sequence[Trainable]) -> Any:
    header = json.loads(text := stored.metadata[HEADER_KEY])
    if header["format_version"] != FORMAT_VERSION:
        raise TooNew(f"format version {header['format_version']}")
    checksums.verify(stored.metadata.get(checksums.KEY), checksums.of_text(text), "header")
    everything, skipped = stored.tensors(), ("training.", "criterion.") if header["kind"] == "checkpoint" else ()
    tensors: Tensors = {name: tensor for name, tensor in everything.items() if not name.startswith(skipped)}
    require_memory(sum(tensor.nbytes for tensor in tensors.values()))
    checksums.verify(header.get(checksums.KEY), checksums.of_tensors(everything.items()), "weights")
    return model_from_config(header["layers"], tensors, likes)
