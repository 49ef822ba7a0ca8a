"""The folder of a run's checkpoints, on a mounted disk or in an object store."""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from sparkdl_criteria.core.files import temporary_name, write_atomically
from sparkdl_criteria.io.tensor_file import Piece

#: The stores in which a file appears only when its stream is closed. They rename by copying, S3 at most 5 GB.
_PUBLISH_ON_CLOSING = ("s3", "gcs")
#: Enough for several parts of an upload to travel at once.
_MOST_PENDING_BYTES = 1 << 26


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
    """Reads and writes files by name. Each error names the folder and says what to do."""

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
        """Make the folder on a disk, unless it exists. Elsewhere a folder comes with its first file."""
        if self.is_mounted:
            with self._explaining_errors("create"):
                self._filesystem.create_dir(self._path)

    def require_writable(self, name: str) -> None:
        """Write and delete a file of this name."""
        try:
            self.write(name, [b"\0"])
        except OSError as error:
            if self.is_mounted:
                raise
            # The bucket may be missing. This asks for it and for each parent, which rights to a prefix do not allow.
            try:
                self._filesystem.create_dir(self._path)
            except (OSError, pa.ArrowException):
                raise error from None
            self.write(name, [b"\0"])
        self.delete(name)

    def exists(self) -> bool:
        """Whether this machine sees the folder on its disks."""
        return self._filesystem.get_file_info(self._path).type == fs.FileType.Directory

    def names(self) -> list[str]:
        """The names of all files and folders in it."""
        # To tell an empty prefix from a missing one, pyarrow would ask for its name without the slash.
        selector = fs.FileSelector(self._path, allow_not_found=not self.is_mounted)
        with self._explaining_errors("list"):
            return [entry.base_name for entry in self._filesystem.get_file_info(selector)]

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[pa.NativeFile]:
        """A file to read. If it has been deleted since it was listed, the error is a plain `FileNotFoundError`."""
        with self._using("read", name), self._filesystem.open_input_file(f"{self._path}/{name}") as file:
            yield file

    def write(self, name: str, pieces: Iterable[Piece]) -> None:
        """Write a file that appears whole or not at all."""
        with self._explaining_errors("write into"):
            if self.is_mounted:
                write_atomically(Path(self._path, name), pieces)
            elif self._filesystem.type_name in _PUBLISH_ON_CLOSING:
                self._upload(f"{self._path}/{name}", pieces)
            else:
                self._upload_and_rename(name, pieces)

    def delete(self, name: str) -> None:
        """Remove a file, if it is still there."""
        with contextlib.suppress(FileNotFoundError), self._using("delete", name):
            self._filesystem.delete_file(f"{self._path}/{name}")

    def _upload(self, path: str, pieces: Iterable[Piece]) -> None:
        stream = self._filesystem.open_output_stream(path, compression=None)
        try:
            _send(stream, pieces)
        except BaseException:
            # Closing would publish what has been sent. pyarrow cannot abort a stream, and closes one that is freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(stream))
            raise
        stream.close()

    def _upload_and_rename(self, name: str, pieces: Iterable[Piece]) -> None:
        temporary = temporary_name(name)
        source, target = f"{self._path}/{temporary}", f"{self._path}/{name}"
        try:
            with self._filesystem.open_output_stream(source, compression=None) as stream:
                _send(stream, pieces)
            try:
                self._filesystem.move(source, target)
            except NotImplementedError:  # Azure without a hierarchical namespace.
                self._filesystem.copy_file(source, target)
        finally:
            with contextlib.suppress(OSError):
                self.delete(temporary)

    @contextlib.contextmanager
    def _using(self, action: str, name: str) -> Iterator[None]:
        """A file that is no longer listed gives `FileNotFoundError`, whatever the store has answered.

        With rights to one prefix, S3 answers 403 for a missing file. It may also refuse the folder's marker, which
        pyarrow writes after it has deleted a file.
        """
        try:
            with self._explaining_errors(f"{action} {name} in", FileNotFoundError):
                yield
        except OSError:
            if self.is_mounted or self._may_hold(name):
                raise
            raise FileNotFoundError(name) from None

    def _may_hold(self, name: str) -> bool:
        try:
            return name in self.names()
        except OSError:
            return True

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


def _send(stream: pa.NativeFile, pieces: Iterable[Piece]) -> None:
    """pyarrow copies what it is given and uploads it in the background, without a limit. A flush waits for that."""
    pending = 0
    for piece in pieces:
        stream.write(piece)
        if (pending := pending + len(piece)) >= _MOST_PENDING_BYTES:
            stream.flush()
            pending = 0
