"""Local files, written so that no reader ever sees half of one."""

import os
import uuid
from pathlib import Path


def local_path(owner: str, path: str | os.PathLike[str]) -> Path:
    """A user's path. A URI is refused, since `Path` would quietly make a folder called "s3:" of it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{owner}: the path is {path!r:.60}, expected a string or a Path")
    if "://" in os.fspath(path):
        raise ValueError(f"{owner}: {path} is a URI, expected a path on this machine's own or mounted disks")
    return Path(path).expanduser()


def write_atomically(path: Path, data: bytes) -> None:
    """Write under a temporary name, then rename. On failure an earlier file at `path` is left as it was."""
    temporary = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)
