"""The folder of a run's checkpoints, on a mounted disk or in an object store."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from sparkdl_criteria.core.files import write_atomically


def checked_location(value: object) -> str:
    """A user's `checkpoint_dir` as a URI of pyarrow, or as a path that does not depend on the working directory."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"fit: checkpoint_dir is {value!r:.60}, expected the path or URI of a folder")
    text = os.fspath(value)
    if not re.match(r"[a-zA-Z][\w+.-]+:/", text):
        return os.path.abspath(os.path.expanduser(text))
    if "://" not in text and not text.startswith("file:"):  # Path() has swallowed a slash, or it is dbfs:/.
        shown = _without_secrets(text)
        raise ValueError(f"fit: checkpoint_dir is {shown}, expected a path, or a string like s3://bucket/run")
    return re.sub("^s3[an]://", "s3://", text)


def _without_secrets(location: str) -> str:
    """A URI may hold a password among its options, or before its host, where a slash in it may be unescaped."""
    if location[0] == "/":
        return location
    return re.sub(r"^([^:]+://?)[^/:]*:(?!\d+/).*?@", r"\1", location.partition("?")[0])


class Folder:
    """Reads and writes whole files by name. Each error names the folder and says what to do."""

    def __init__(self, location: str, private: bool = False) -> None:
        """A private folder is a temporary one, which the user never named."""
        self._location, self.name, self.private = location, _without_secrets(location), private
        #: What messages call the folder.
        self.subject = f"{'the temporary folder' if private else 'checkpoint_dir'} {self.name}"
        self._filesystem, self._path = fs.LocalFileSystem(), location
        if location[0] != "/":
            with self._explaining_errors("open"):
                self._filesystem, path = fs.FileSystem.from_uri(location)
            self._path = path.rstrip("/")
        self.is_mounted = isinstance(self._filesystem, fs.LocalFileSystem)

    def create(self) -> None:
        """Make the folder, unless it exists."""
        with self._explaining_errors("create"):
            self._filesystem.create_dir(self._path)

    def exists(self) -> bool:
        """Whether this machine sees the folder."""
        return self._filesystem.get_file_info(self._path).type == fs.FileType.Directory

    def names(self) -> list[str]:
        """The names of all files and folders in it."""
        with self._explaining_errors("list"):
            return [entry.base_name for entry in self._filesystem.get_file_info(fs.FileSelector(self._path))]

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[pa.NativeFile]:
        """A file to read. If it has been deleted since it was listed, the error is a plain `FileNotFoundError`."""
        with (
            self._explaining_errors(f"read {name} in", FileNotFoundError),
            self._filesystem.open_input_file(f"{self._path}/{name}") as file,
        ):
            yield file

    def write(self, name: str, data: bytes) -> None:
        """Write atomically: by renaming on a disk, and directly in an object store, which shows only whole files."""
        with self._explaining_errors("write into"):
            if self.is_mounted:
                write_atomically(Path(self._path, name), data)
            else:
                with self._filesystem.open_output_stream(f"{self._path}/{name}") as file:
                    file.write(data)

    def delete(self, name: str) -> None:
        """Remove a file, if it is still there."""
        with self._explaining_errors(f"delete {name} in"), contextlib.suppress(FileNotFoundError):
            self._filesystem.delete_file(f"{self._path}/{name}")

    @contextlib.contextmanager
    def _explaining_errors(self, action: str, *passed_on: type[Exception]) -> Iterator[None]:
        try:
            yield
        except passed_on:
            raise
        except (OSError, pa.ArrowException) as error:
            number = getattr(error, "errno", None)
            cause = os.strerror(number) if number else str(error).replace(self._location, self.name)
            remedy = (
                "mend that, or set spark.local.dir to a disk with room for three copies of the weights and the "
                "optimizer's state"
                if self.private
                else "mend that and call again, which continues from the checkpoints that are there, or choose "
                "another folder"
            )
            raise OSError(f"fit: cannot {action} {self.subject} ({cause}); {remedy}") from None
