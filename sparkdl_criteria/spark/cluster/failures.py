"""On the driver: why a Spark job failed. Checked against Spark 3.5 and 4.3."""

import re
from typing import NamedTuple

# The class in an executor's JVM that reads from a Python worker.
_PYTHON_RUNNER = "org.apache.spark.api.python.BasePythonRunner"
_FAULTS = {"Fault", "CoordinatorFault", "ExecutorLostFailure", "FetchFailedException", "MetadataFetchFailedException"}
# These only choose what to quote to the user.
_SUMMARY = re.compile(
    r"\.(?:Coordinator)?Fault: (.+)|(Python worker exited unexpectedly)|(ExecutorLostFailure .+)|(\w+Error: .+)"
)
_MODULE_NAME = re.compile(r"No module named '(\w+)")


def is_cluster_fault(error: Exception) -> bool:
    """Whether an executor, its files or a Python worker were lost, or a task raised a `Fault`. A retry may then work.

    Any other exception, such as one in the user's DataFrame, would only come again.
    """
    types, thrown_in = _task_failure(error)
    # The runner throws a PythonException for an error that a worker reports, and another type if the worker is gone.
    worker_died = thrown_in == _PYTHON_RUNNER and "PythonException" not in types
    return worker_died or not _FAULTS.isdisjoint(types)


def missed_coordinator(error: Exception) -> bool:
    """Whether a task could not reach the coordinator."""
    return "CoordinatorFault" in _task_failure(error).types


def missing_module(owner: str, error: Exception) -> ModuleNotFoundError | None:
    """The error for the user, if a job failed because a worker could not import a module."""
    if not (name := _MODULE_NAME.search(_task_failure(error).types.get("ModuleNotFoundError", ""))):
        return None
    return no_module(owner, name[1])


def no_module(owner: str, name: str) -> ModuleNotFoundError:
    """The error for a module that a worker lacks."""
    return ModuleNotFoundError(
        f"{owner}: the executors' Python has no module {name}; install it there, choose another Python "
        "with spark.pyspark.python, or ship pure Python code in a zip with --py-files"
    )


def summary(error: Exception) -> str:
    """The most informative line of Spark's long message."""
    found = _SUMMARY.search(str(error))
    return (found[found.lastindex or 0].strip() if found else str(error).strip().splitlines()[0])[:300]


class _TaskFailure(NamedTuple):
    #: The names of the Python and Java types in the report, each with the rest of its line.
    types: dict[str, str]
    #: The Java class in the innermost frame of the task's stack trace.
    thrown_in: str | None


def _task_failure(error: Exception) -> _TaskFailure:
    """Read the type names from the stack trace of a failed task.

    This is the one place where a decision comes from an error's text, because Spark offers nothing else. A Python
    worker's exception reaches the JVM only as its printed traceback. For a lost executor the scheduler raises a bare
    SparkException, with no error condition and no cause, and prints the task's failure into it. A Spark Connect client
    gets no cause for a dead Python worker either. Nor can our code send the reason as data: its process has died, or
    could not import it.
    """
    text = str(error)
    types = re.findall(r"\b(\w+(?:Error|Exception|Failure)|(?<=\.)\w*Fault)\b(?=(.*))", text)
    frame = re.search(r"^\tat ([\w.]+)[.$]", text, re.MULTILINE)
    return _TaskFailure(dict(reversed(types)), frame[1] if frame else None)
