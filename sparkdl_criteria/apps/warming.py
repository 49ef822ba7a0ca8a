"""Filling the kernel cache before the workers need it, by training on a few made-up rows without Spark."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.loop import Progress, Replica
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.store import Store

#: The rows of `sentences`.
ROWS = 8


def sentences(n_ids: int, n_labels: int) -> Samples:
    """Sequences of ids and of labels, of different lengths and in the types that Spark's `array<int>` gives."""
    lengths = 5 * np.arange(1, ROWS + 1)
    steps = np.arange(lengths.sum(), dtype=np.int32)
    return Samples(
        Roles("features", "label"), [Sequences(steps % n + 1, lengths) for n in (n_ids, n_labels)], np.arange(ROWS)
    )


def train(plan: Plan, rows: Samples) -> None:
    """Train and validate on `rows`, as a worker of `fit` does."""
    with contextlib.closing(Store("warm_up", rows.roles)) as store:
        store.append(rows, rows.origins)
        store.number()
        Replica(plan, ProcessGroup(), store, store).train(_Silent())


@contextlib.contextmanager
def in_background(warm_up: Callable[[], None]) -> Iterator[None]:
    """During the block, run `warm_up` in a child process. Enter it before Spark starts.

    A thread would hold the GIL while numba compiles, and so delay each call to the JVM. A fork has no imports to
    repeat, but is safe only while Python has one thread. The child prints nothing: a worker will meet the same error.
    """
    if threading.active_count() > 1:
        yield
        return
    child = multiprocessing.get_context("fork").Process(target=_run_quietly, args=[warm_up], daemon=True)
    with contextlib.suppress(OSError):  # The system may have no room for another process.
        child.start()
    try:
        yield
    finally:
        if child.pid:
            child.kill()  # A cache entry appears by rename, so none is left half written.
            child.join()


def _run_quietly(warm_up: Callable[[], None]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(nowhere, stream)
    with contextlib.suppress(Exception), parallel.limited_to(1):
        warm_up()


class _Silent:
    """A `Listener` that shows nothing."""

    def stepped(self, state: Progress) -> None: ...

    def resumed(self, step: int) -> None: ...

    def saved(self, file: str) -> None: ...
