"""On the driver: files that the executors of a session fetch. Equal contents are sent once.

Spark cannot take a file back, and an executor that starts later fetches all that were ever added. So a file that no
task can need any more is emptied. A Spark Connect server keeps its copies out of our reach, until the session ends.
"""

import atexit
import dataclasses
import functools
import hashlib
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Sequence
from pathlib import Path

from pyspark import SparkFiles
from pyspark.sql import SparkSession

from sparkdl_criteria.io.tensor_file import Piece
from sparkdl_criteria.spark.cluster.sessions import is_connect

#: So many unused files stay whole, since a search over settings sends the same first weights again and again.
UNUSED_KEPT = 2
_lock = threading.Lock()


@dataclasses.dataclass
class _File:
    path: Path
    #: The objects that need it. It is unused once they have all been freed.
    users: "weakref.WeakSet[object]" = dataclasses.field(default_factory=weakref.WeakSet)


#: For each session, its files by their digests, the one that was needed last at the end.
_files: "weakref.WeakKeyDictionary[object, dict[bytes, _File]]" = weakref.WeakKeyDictionary()


def add(spark: SparkSession, pieces: Sequence[Piece], user: object | None) -> str:
    """The name for `SparkFiles.get` of a file with these bytes. It lasts as long as `user`, or else the session."""
    digest, session = hashlib.sha256(), spark if is_connect(spark) else spark.sparkContext
    for piece in pieces:
        digest.update(piece)
    with _lock:
        files, key = _files.setdefault(session, {}), digest.digest()
        file = files.pop(key) if key in files else _File(_send(spark, pieces))
        files[key] = file
        file.users.add(session if user is None else user)
        if not is_connect(spark):
            for unused in [other for other in files if not files[other].users][:-UNUSED_KEPT]:
                _empty(files.pop(unused).path)
    return file.path.name


def _send(spark: SparkSession, pieces: Sequence[Piece]) -> Path:
    path = _folder(spark) / f"sparkdl-criteria-{uuid.uuid4().hex}.bin"
    try:
        with path.open("wb") as file:
            file.writelines(pieces)
        if is_connect(spark):
            spark.addArtifacts(os.fspath(path), file=True)
            path.unlink()
        else:  # Executors fetch it from here before their next task.
            spark.sparkContext.addFile(os.fspath(path))
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return path


def _empty(path: Path) -> None:
    """A missing file would fail every task on a new executor. Truncating would break a mapping that is still open."""
    (empty := path.with_suffix(".empty")).touch()
    empty.replace(path)


def _folder(spark: SparkSession) -> Path:
    """Spark copies an added file to its own folder, unless it lies there already. It also removes that folder."""
    if not is_connect(spark) and os.access(folder := SparkFiles.getRootDirectory(), os.W_OK):
        return Path(folder)
    return _temporary_folder()


@functools.cache
def _temporary_folder() -> Path:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="sparkdl-criteria-"), ignore_errors=True)
    return Path(folder)
