"""The CRC-32 checksums by which stored files show damage. docs/reference/file-formats.md says where they are kept.

Files of the first release have none, apart from checkpoints, so a checksum that is absent passes.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sparkdl_criteria.core.files import write_atomically
from sparkdl_criteria.io.tensor_file import StoredTensor, Tensor, pieces_of

KEY = "checksum"


def of_tensors(tensors: Iterable[tuple[str, Tensor]], out: Mapping[str, np.ndarray] | None = None) -> int:
    """Over names, types, shapes and bytes. The tensors come sorted by name.

    A stored tensor is also copied to the array of its name in `out`, so the checksum is that of what was copied.
    """
    total = 0
    for name, tensor in tensors:
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        for piece in tensor.pieces((out or {}).get(name)) if isinstance(tensor, StoredTensor) else pieces_of(tensor):
            total = zlib.crc32(piece, total)
    return total


def of_text(text: str) -> str:
    """As a string, which is all that the metadata of safetensors can hold."""
    return str(zlib.crc32(text.encode()))


def of_json(value: object) -> int:
    """Over the content, so that indenting a file or reordering its keys does no harm."""
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def verify(stored: object, computed: object, part: str) -> None:
    """Raise a `ValueError` if there is a stored checksum and it differs."""
    if stored is not None and stored != computed:
        raise ValueError(f"the checksum of its {part} does not match")


def write_json(path: Path, content: Mapping[str, object]) -> None:
    """Write an object with its checksum."""
    write_atomically(path, json.dumps({**content, KEY: of_json(content)}, ensure_ascii=False).encode())


def read_json(owner: str, path: Path, version: int, writer: str) -> dict[str, Any]:
    """The object that the job `writer` stored with `write_json`, which must have this `format_version`."""
    try:
        content = json.loads(path.read_bytes())
        stored, found = content.pop(KEY, None), content["format_version"]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise damaged(owner, path, writer) from None
    if found != version:
        raise ValueError(
            f"{owner}: {path} has format version {found!r:.20}; upgrade sparkdl_criteria, or if the file is damaged, "
            "copy it again"
        )
    if stored is not None and stored != of_json(content):
        raise ValueError(
            f"{owner}: {path} is damaged, since its checksum does not match; copy it again, or if you edited it on "
            f'purpose, remove its entry "{KEY}"'
        )
    return content


def damaged(owner: str, path: Path, writer: str) -> ValueError:
    """The error for a JSON file that lacks what it should hold."""
    return ValueError(f"{owner}: {path} is damaged or was not written by {writer}; copy it again")
