"""Spark's complaints about a user's files, as one line."""

import contextlib
from collections.abc import Iterator

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException


@contextlib.contextmanager
def reading(owner: str, path: str) -> Iterator[None]:
    """Around the calls that first read `path`."""
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        cause = error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else str(error)
        if "PATH_NOT_FOUND" in cause:
            raise FileNotFoundError(
                f"{owner}: Spark finds nothing at {path}; check the path, in which * ? [ and {{ make a glob"
            ) from None
        raise OSError(f"{owner}: Spark cannot read {path}: {cause.strip().splitlines()[0][:400]}") from None
