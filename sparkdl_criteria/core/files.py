"""Local files, written so that no reader ever sees half of one."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path


def local_path(owner: str, path: str | os.PathLike[str]) -> Path:
    """A user's path. A URI is refused, since `Path` would quietly make a folder called "s3:" of it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{owner}: the path is {path!r:.60}, expected a string or a Path")
    if "://" in os.fspath(path):
        raise ValueError(f"{owner}: {path} is a URI, expected a path on this machine's own or mounted disks")
    return Path(path).expanduser()


def temporary_folder(size: int) -> str | None:
    """The system's folder for temporary files, or None if none can be written or it lacks room for `size` bytes."""
    try:
        return folder if shutil.disk_usage(folder := tempfile.gettempdir()).free > size else None
    except OSError:
        return None


def temporary_name(name: str) -> str:
    """What a file is called until it is whole."""
    return f".{name[:40]}.{uuid.uuid4().hex}.tmp"


def write_atomically(path: Path, data: bytes | Iterable[bytes | memoryview]) -> None:
    """Write whole or in pieces under a temporary name, then rename. On failure an earlier file is left as it was."""
    temporary = path.with_name(temporary_name(path.name))
    try:
        with temporary.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)
