"""Bringing the warnings of Python workers, which Spark leaves in the executors' logs, to the user on the driver."""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from pyspark import AccumulatorParam
from pyspark.sql import SparkSession

from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.spark.cluster.sessions import is_connect

# Warnings about the data. Those about deprecations and resources concern the executors' installation.
_CATEGORIES = {kind.__name__: kind for kind in (UserWarning, RuntimeWarning)}
# User code may word a new warning at every step.
_MOST = 20


@contextlib.contextmanager
def forwarding(send: Callable[[str], object], pass_on: bool = False) -> Iterator[None]:
    """On a worker: each different warning in the block goes to `send`, and with `pass_on` the usual way too."""
    sent: set[str] = set()
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *details: Any) -> None:
        name = next((name for name, kind in _CATEGORIES.items() if issubclass(category, kind)), None)
        if name and len(sent) < _MOST and (encoded := json.dumps([name, str(message)])) not in sent:
            sent.add(encoded)
            send(encoded)
        if pass_on or not name:
            usual(message, category, *details)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


class Relay:
    """On the driver: issues each warning of one call once, however many workers and attempts send it."""

    def __init__(self) -> None:
        self._issued: set[str] = set()

    def issue(self, encoded: str) -> None:
        """One from `forwarding`. It raises if the user has made such warnings errors."""
        if encoded not in self._issued and len(self._issued) < _MOST:
            name, message = json.loads(encoded)
            warn(_CATEGORIES[name](message))
            self._issued.add(encoded)

    def warn(self, message: str) -> None:
        """One of the driver's own, unless a worker has said the same."""
        self.issue(json.dumps([UserWarning.__name__, message]))

    def issue_in_background(self, encoded: str) -> None:
        """For a thread that must not fail. A warning that is an error is left for `issue`."""
        with contextlib.suppress(Warning):
            self.issue(encoded)


class _Issuing(AccumulatorParam[list[str]]):
    """Spark merges each task's value on the driver as the task ends."""

    def __init__(self, relay: Relay | None) -> None:
        self._relay = relay

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return _Issuing, (None,)

    def zero(self, value: list[str]) -> list[str]:
        return []

    def addInPlace(self, value1: list[str], value2: list[str]) -> list[str]:
        for encoded in value2 if self._relay else ():
            self._relay.issue_in_background(encoded)  # type: ignore[union-attr]
        return list(dict.fromkeys(value1 + value2))[:_MOST]


def lazy_forwarding(spark: SparkSession) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """`forwarding` for code that runs only when the user's own action needs it. Spark Connect has no way back."""
    if is_connect(spark):
        return contextlib.nullcontext
    accumulator = spark.sparkContext.accumulator(list[str](), _Issuing(Relay()))
    return lambda: forwarding(lambda encoded: accumulator.add([encoded]))
