"""Machine code on disk, safe to share between the workers of an executor.

numba's own cache is not used: it keeps a shared index without a lock, misses edits to a kernel's helpers, fails in
archives and read-only folders, and is made of pickles. Here an entry is one checksummed safetensors file that appears
by rename. The cache is optional: whatever goes wrong with it, the kernel is compiled instead.
"""

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from sparkdl_criteria.core.files import write_atomically

_PACKAGES_WITH_KERNELS = ("core", "backend", "criteria", "layers", "training")


class MachineCode(NamedTuple):
    """One compiled variant of a kernel, with the two symbols needed to call it."""

    object_code: bytes
    bitcode: bytes
    entry_symbol: bytes
    environment_symbol: bytes


@contextlib.contextmanager
def claim(key: str) -> Iterator[MachineCode | None]:
    """The entry stored under `key`. If there is none, the caller compiles and writes it during the block."""
    yield read(key)


def read(key: str) -> MachineCode | None:
    """The entry stored under `key`, or None if it is missing or damaged."""
    folder = _folder()
    if folder is None:
        return None
    try:
        fields = safetensors.numpy.load((folder / _file_name(key)).read_bytes())
        code = MachineCode(*(fields[name].tobytes() for name in MachineCode._fields))
        return code if fields["checksum"].tobytes() == _checksum(code) else None
    except (OSError, KeyError, safetensors.SafetensorError):
        return None


def write(key: str, code: MachineCode) -> None:
    """Store an entry if the disk allows it."""
    folder = _folder()
    if folder is not None:
        fields = {**code._asdict(), "checksum": _checksum(code)}
        data = safetensors.numpy.save({name: np.frombuffer(value, np.uint8) for name, value in fields.items()})
        with contextlib.suppress(OSError):
            write_atomically(folder / _file_name(key), data)


def state() -> tuple[str | None, int]:
    """The folder in use, if any, and how many kernels it holds, those of other releases included."""
    return (str(folder), len(list(folder.glob("*.kernel")))) if (folder := _folder()) else (None, 0)


def _checksum(code: MachineCode) -> bytes:
    return hashlib.sha256(b"".join(code)).digest()


def _file_name(key: str) -> str:
    return hashlib.sha256(_source_digest() + key.encode()).hexdigest()[:40] + ".kernel"


@functools.cache
def _source_digest() -> bytes:
    """A digest of all source that can end up inside a kernel, wherever the package lies (a zip included)."""
    digest = hashlib.sha256()
    pending = [resources.files("sparkdl_criteria") / package for package in _PACKAGES_WITH_KERNELS]
    while pending:
        entry = pending.pop()
        if entry.is_dir() and entry.name != "__pycache__":
            pending += sorted(entry.iterdir(), key=lambda member: member.name)
        elif entry.name.endswith((".py", ".pyc")):
            digest.update(entry.read_bytes())
    return digest.digest()


@functools.cache
def _folder() -> Path | None:
    """The folder that the user chose, else the first default one that nobody else can put code into."""
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    if chosen:
        folder = Path(chosen, "sparkdl_criteria")
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            return folder
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if _make_private(folder := Path(home, "sparkdl_criteria")):
        return folder
    with contextlib.suppress(OSError):  # `gettempdir` raises if it can write nowhere.
        if _make_private(folder := Path(tempfile.gettempdir(), f"sparkdl_criteria-{os.getuid()}")):
            return folder
    return None


def _make_private(folder: Path) -> bool:
    """Create the folder if it is missing. Returns whether this user, and no other, can write into it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return False
    private = status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return private and os.access(folder, os.W_OK)
