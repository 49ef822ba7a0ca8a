"""Bringing the warnings of Python workers, which Spark leaves in the executors' logs, to the user on the driver."""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator

from pyspark import AccumulatorParam
from pyspark.sql import SparkSession

from sparkdl_criteria.core.warn import warn

# Only warnings about the data are forwarded. Those about deprecations and resources concern the installation.
_CATEGORIES = {cls.__name__: cls for cls in (UserWarning, RuntimeWarning)}
# User code may issue a different warning at every step.
_MAX_WARNINGS = 20


@contextlib.contextmanager
def forwarding(send: Callable[[str], object], pass_on: bool = False) -> Iterator[None]:
    """On a worker: pass each distinct warning in the block to `send`. With `pass_on` it is also shown as usual."""
    sent: set[str] = set()
    show_as_usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *details: object) -> None:
        name = next((name for name, cls in _CATEGORIES.items() if issubclass(category, cls)), None)
        if name and len(sent) < _MAX_WARNINGS and (encoded := json.dumps([name, str(message)])) not in sent:
            sent.add(encoded)
            send(encoded)
        if pass_on or not name:
            show_as_usual(message, category, *details)  # type: ignore[arg-type]

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


class Relay:
    """On the driver: issues each warning of one call once, however many workers and attempts send it."""

    def __init__(self) -> None:
        self._issued: set[str] = set()

    def issue(self, encoded: str) -> None:
        """Issue a warning that `forwarding` encoded. This raises if the user has turned warnings into errors."""
        if encoded not in self._issued and len(self._issued) < _MAX_WARNINGS:
            name, message = json.loads(encoded)
            warn(_CATEGORIES[name](message))
            self._issued.add(encoded)

    def warn(self, message: str) -> None:
        """Issue a warning that arose on the driver, unless a worker has sent the same one."""
        self.issue(json.dumps([UserWarning.__name__, message]))

    def issue_in_background(self, encoded: str) -> None:
        """`issue` for a thread that must not raise. A warning that is an error is left for a later `issue`."""
        with contextlib.suppress(Warning):
            self.issue(encoded)


class _RelayingAccumulator(AccumulatorParam[list[str]]):
    """Issues warnings when Spark merges a finished task's value on the driver. Copies on workers have no relay."""

    def __init__(self, relay: Relay | None) -> None:
        self._relay = relay

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return _RelayingAccumulator, (None,)

    def zero(self, value: list[str]) -> list[str]:
        return []

    def addInPlace(self, value1: list[str], value2: list[str]) -> list[str]:
        if self._relay:
            for encoded in value2:
                self._relay.issue_in_background(encoded)
        return list(dict.fromkeys(value1 + value2))[:_MAX_WARNINGS]


def lazy_forwarding(spark: SparkSession) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """`forwarding` for a lazy transformation, by an accumulator. Spark Connect and some runtimes offer none."""
    try:
        accumulator = spark.sparkContext.accumulator(list[str](), _RelayingAccumulator(Relay()))
    except Exception:
        return contextlib.nullcontext
    return lambda: forwarding(lambda encoded: accumulator.add([encoded]))
