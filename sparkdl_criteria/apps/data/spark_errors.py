"""Spark's exceptions about reading and writing, as one-line errors with advice."""

import contextlib
import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

from py4j.java_gateway import JavaObject
from py4j.protocol import Py4JError, Py4JJavaError

from sparkdl_criteria.apps.data.messages import TOO_LONG, display_path
from sparkdl_criteria.spark.cluster import failures, tasks

# The default of the CSV reader's option maxColumns.
_MAX_CSV_COLUMNS = 20480


class _Problem(enum.Enum):
    NOT_FOUND = enum.auto()
    LINE_TOO_LONG = enum.auto()
    PARQUET_TYPE = enum.auto()
    MIXED_TYPES = enum.auto()
    COLON_IN_NAME = enum.auto()


_ADVICE = {
    _Problem.PARQUET_TYPE: "cast that column to a common type, such as float32 for float16, or drop it",
    _Problem.MIXED_TYPES: "give each column one type in all files",
    _Problem.COLON_IN_NAME: "rename the file, since Spark takes a colon for the end of a scheme",
}


class _Diagnosis(NamedTuple):
    problem: _Problem | None = None
    #: The URI of the file that Spark was reading.
    file: str | None = None
    #: The message of an error that this package raised in a Python worker.
    worker_message: str | None = None


@contextlib.contextmanager
def reading(owner: str, path: str) -> Iterator[None]:
    """Turn Spark's exceptions into errors for the user, around the calls that first read `path`."""
    try:
        yield
    except tasks.SPARK_ERRORS as error:
        # PySpark keeps the JVM's exception as `_origin` when it converts one to a class of its own.
        java = error.java_exception if isinstance(error, Py4JJavaError) else getattr(error, "_origin", None)
        problem, file, _ = _from_message(error) if java is None else _from_java(java)
        if problem is _Problem.NOT_FOUND:
            raise FileNotFoundError(
                f"{owner}: Spark finds nothing at {path}; check the path, in which * ? [ and {{ make a glob"
            ) from None
        if problem is _Problem.LINE_TOO_LONG:
            where = display_path(file) if file else path
            raise ValueError(f"{owner}: {where} {TOO_LONG}; in CSV, look for a quote that is not closed") from None
        failure = user_error(owner, error, f"Spark cannot read {path}")
        raise (type(failure)(f"{failure}; {_ADVICE[problem]}") if problem else failure) from None


def user_error(owner: str, error: Exception, failure: str) -> Exception:
    """The error that a worker raised about the data, or else `failure` with Spark's reason."""
    if message := _from_message(error).worker_message:
        return ValueError(message)
    return failures.missing_module(owner, error) or OSError(f"{owner}: {failure}: {summary(error)}")


def summary(error: Exception) -> str:
    """The first line of Spark's message, followed by that of its root cause."""
    text = error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else error
    first, causes = str(text).strip().partition("\n")[0][:400], re.findall("^Caused by: (.+)", str(error), re.MULTILINE)
    return first if not causes or causes[-1][:60] in first else f"{first} ({causes[-1]:.200})"


def _from_java(exception: JavaObject) -> _Diagnosis:
    """Go through a JVM exception and its causes, by their classes, error conditions and parameters."""
    file = None
    while exception is not None:
        name, condition, parameters = exception.getClass().getSimpleName(), "", {}
        with contextlib.suppress(Py4JError):  # Only Spark's exceptions have these methods.
            condition, parameters = exception.getErrorClass() or "", dict(exception.getMessageParameters())
        file, cause = parameters.get("path", file), exception.getCause()
        if condition == "PATH_NOT_FOUND":
            return _Diagnosis(_Problem.NOT_FOUND)
        if "parquetType" in parameters:  # Spark 3.5 has no stable names for these conditions.
            return _Diagnosis(_Problem.PARQUET_TYPE)
        if condition.startswith("CANNOT_MERGE"):
            return _Diagnosis(_Problem.MIXED_TYPES)
        if name == "URISyntaxException":
            return _Diagnosis(_Problem.COLON_IN_NAME)
        if name == "TextParsingException" and cause is not None:
            # The CSV parser overruns an array for a value beyond maxCharsPerColumn, and for too many columns.
            overran = cause.getClass().getSimpleName() == "ArrayIndexOutOfBoundsException"
            if overran and exception.getColumnIndex() < _MAX_CSV_COLUMNS:
                return _Diagnosis(_Problem.LINE_TOO_LONG, file)
        exception = cause
    return _Diagnosis()


def _from_message(error: Exception) -> _Diagnosis:
    """The only function of the jobs that decides by a message, for the two cases in which Spark offers nothing else.

    A Python worker's exception reaches the driver as the text of its traceback. And Spark Connect passes on the causes
    of an exception only as text; in Spark 3.5 the error condition too.
    """
    text, brief = str(error), summary(error)
    signs = {
        _Problem.NOT_FOUND: "PATH_NOT_FOUND" in brief,
        _Problem.LINE_TOO_LONG: "exceeds the maximum number of characters" in text,
        _Problem.PARQUET_TYPE: "PARQUET_TYPE" in brief or "Parquet type" in brief,
        _Problem.MIXED_TYPES: "CANNOT_MERGE" in brief,
        _Problem.COLON_IN_NAME: "URISyntaxException" in brief,
    }
    file = re.search(r"reading file (\S+?)\.\s", text)
    ours = re.search(r"^\s*(?:ValueError|TypeError|OSError): (\w+: .*)", text, re.MULTILINE)
    return _Diagnosis(next(filter(signs.get, signs), None), file[1] if file else None, ours[1] if ours else None)
