"""Machine code on disk, compiled once by the processes that share a folder or a remote store.

numba's own cache is not used: it keeps a shared index without a lock, misses edits to a kernel's helpers, fails in
archives and read-only folders, and is made of pickles. Here an entry is one checksummed safetensors file that appears
by rename. The cache is optional: whatever goes wrong with it, the kernel is compiled instead.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import safetensors.numpy

from sparkdl_criteria.core.files import write_atomically

#: How long to wait for another process that compiles a kernel. It may be frozen.
WAIT_SECONDS = 60.0
_SECONDS_BETWEEN_TRIES = 0.02
_PACKAGES_WITH_KERNELS = ("core", "backend", "criteria", "layers", "metrics", "training", "apps/recommender")


class MachineCode(NamedTuple):
    """One compiled variant of a kernel, with the two symbols needed to call it."""

    object_code: bytes
    bitcode: bytes
    entry_symbol: bytes
    environment_symbol: bytes

    def encode(self) -> bytes:
        """The contents of its file."""
        fields = {**self._asdict(), "checksum": _checksum(self)}
        return safetensors.numpy.save({name: np.frombuffer(value, np.uint8) for name, value in fields.items()})

    @classmethod
    def decode(cls, data: bytes) -> "MachineCode | None":
        """The inverse of `encode`, or None if the bytes are damaged."""
        try:
            fields = safetensors.numpy.load(data)
            code = cls(*(fields[name].tobytes() for name in cls._fields))
            return code if fields["checksum"].tobytes() == _checksum(code) else None
        except (KeyError, ValueError, safetensors.SafetensorError):
            return None


#: Hands new code to a remote store.
Upload = Callable[[MachineCode], None]


class RemoteStore(Protocol):
    """Entries that other machines have compiled. Its code is run, so it must be trusted."""

    def claim(self, name: str) -> contextlib.AbstractContextManager[MachineCode | Upload | None]:
        """The entry with this file name, or an `Upload` for which others wait during the block, or else None."""


class _Folders(NamedTuple):
    #: Read-only folders, and then the writable one.
    searched: list[Path]
    writable: Path | None


_remote: RemoteStore | None = None
#: For the keys that this process has claimed at the remote store.
_uploads: dict[str, Upload] = {}


def set_remote(store: RemoteStore | None) -> None:
    """Choose what this process asks for an entry that its folders lack."""
    global _remote
    _remote = store


@contextlib.contextmanager
def claim(key: str) -> Iterator[MachineCode | None]:
    """The entry stored under `key`. If there is none, the caller compiles and writes it during the block.

    Other processes that claim the key meanwhile wait for that. The threads of one process must take turns.
    """
    name = _file_name(key)
    with contextlib.ExitStack() as stack:
        if (code := read_file(name)) is None:
            _lock(name, stack)
            code = read_file(name)
        if code is None and _remote is not None:
            answer = stack.enter_context(_remote.claim(name))
            if isinstance(answer, MachineCode):
                _write_file(name, code := answer)
            elif answer is not None:
                _uploads[key] = answer
                stack.callback(_uploads.pop, key)
        yield code


def write(key: str, code: MachineCode) -> None:
    """Store an entry if the disk allows it, and hand it to the remote store if that waits for it."""
    _write_file(_file_name(key), code)
    if upload := _uploads.get(key):
        upload(code)


def is_file_name(name: str) -> bool:
    """Whether an entry could have this name. Any other must not become part of a path."""
    return re.fullmatch(r"[0-9a-f]{40}\.kernel", name) is not None


def read_file(name: str) -> MachineCode | None:
    """The entry with this file name, or None if it is missing or damaged."""
    for folder in _folders().searched if is_file_name(name) else ():
        with contextlib.suppress(OSError):
            if code := MachineCode.decode((folder / name).read_bytes()):
                return code
    return None


def writable_folder() -> Path | None:
    """Where new entries go."""
    return _folders().writable


def state() -> tuple[str | None, int]:
    """The folders in use, if any, and how many kernels they hold, those of other releases included."""
    folders = _folders().searched
    return " and ".join(map(str, folders)) or None, sum(len(list(folder.glob("*.kernel"))) for folder in folders)


def _write_file(name: str, code: MachineCode) -> None:
    if folder := writable_folder():
        with contextlib.suppress(OSError):
            write_atomically(folder / name, code.encode())


def _lock(name: str, stack: contextlib.ExitStack) -> None:
    """Lock an entry until `stack` closes, unless it appears, the wait is too long, or the disk has no locks.

    A POSIX record lock ends with its process and works on NFS. Unlike one from `flock`, no forked child inherits it.
    """
    if (folder := writable_folder()) is None:
        return
    path, deadline = folder / f"{name}.lock", time.monotonic() + WAIT_SECONDS
    while time.monotonic() < deadline and read_file(name) is None:
        with contextlib.ExitStack() as attempt:
            try:
                file = attempt.enter_context(path.open("ab"))
            except OSError:
                return
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder may have removed the file since it was opened.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    attempt.callback(_remove, path)
                    stack.push(attempt.pop_all())
                    return
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOENT, errno.ESTALE):
                    _remove(path)
                    return
        time.sleep(_SECONDS_BETWEEN_TRIES)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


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
def _folders() -> _Folders:
    """The trusted folders, up to the first that can be written. One before it may have been filled in an image."""
    searched = []
    for folder in _trusted_folders():
        searched.append(folder)
        if os.access(folder, os.W_OK):
            return _Folders(searched, folder)
    return _Folders(searched, None)


def _trusted_folders() -> Iterator[Path]:
    """The folder that the user chose, and then the default ones that nobody else can put code into."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        with contextlib.suppress(OSError):
            (folder := Path(chosen, "sparkdl_criteria")).mkdir(parents=True, exist_ok=True)
            yield folder
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if _make_private(folder := Path(home, "sparkdl_criteria")):
        yield folder
    with contextlib.suppress(OSError):  # `gettempdir` raises if it can write nowhere.
        if _make_private(folder := Path(tempfile.gettempdir(), f"sparkdl_criteria-{os.getuid()}")):
            yield folder


def _make_private(folder: Path) -> bool:
    """Create the folder if it is missing. Returns whether it is this user's, and no other can write into it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
