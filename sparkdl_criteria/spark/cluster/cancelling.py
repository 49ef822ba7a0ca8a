"""Cancelling the Spark jobs that this package starts, on request or on Ctrl-C."""

import contextlib
import queue
import signal
import threading
import uuid
from collections.abc import Callable, Iterator

from pyspark.sql import SparkSession

from sparkdl_criteria.spark.cluster.sessions import is_connect

TAG_PREFIX = "sparkdl_criteria-"
_SECONDS_BETWEEN_TRIES = 0.2


@contextlib.contextmanager
def cancellable(spark: SparkSession) -> Iterator[Callable[[], None]]:
    """A function with which any thread can cancel the jobs that this one starts in the block. Ctrl-C does so too.

    On a runtime that refuses to tag jobs the function does nothing, and Ctrl-C is left to that runtime.
    """
    tag, requests = TAG_PREFIX + uuid.uuid4().hex, queue.SimpleQueue[bool]()
    if not (functions := _add_tag(spark, tag)):
        yield lambda: None
        return
    remove, cancel = functions

    def cancel_on_request() -> None:
        """Repeat until the block ends, since a job that is still being planned cannot be cancelled."""
        wanted = requests.get()
        while wanted:
            with contextlib.suppress(Exception):  # A terminal's Ctrl-C may have ended the JVM already.
                cancel(tag)
            with contextlib.suppress(queue.Empty):
                wanted = requests.get(timeout=_SECONDS_BETWEEN_TRIES)

    threading.Thread(target=cancel_on_request, daemon=True).start()
    try:
        with _deferred_interrupt(lambda: requests.put(True)):
            yield lambda: requests.put(True)
    except BaseException:  # A signal handler of the user's may have raised while a job runs.
        requests.put(True)
        raise
    finally:
        requests.put(False)
        with contextlib.suppress(Exception):
            remove(tag)


def _add_tag(spark: SparkSession, tag: str) -> tuple[Callable[[str], object], Callable[[str], object]] | None:
    """Tag this thread's jobs. Returns the functions that remove a tag and that cancel its jobs, or None if refused."""
    try:
        if is_connect(spark):
            spark.addTag(tag)
            return spark.removeTag, spark.interruptTag
        context = spark.sparkContext  # A classic session has no tags before Spark 4.
        context.addJobTag(tag)
        return context.removeJobTag, context.cancelJobsWithTag
    except Exception:
        return None


@contextlib.contextmanager
def _deferred_interrupt(end_block: Callable[[], None]) -> Iterator[None]:
    """The first Ctrl-C calls `end_block`, and is raised once the block has ended. A second is raised at once.

    A KeyboardInterrupt inside a call to the JVM breaks py4j's connection and can get lost. So can the cancelling that
    PySpark's signal handler does.
    """
    previous, interrupted = signal.getsignal(signal.SIGINT), False
    is_default = previous is signal.default_int_handler or getattr(previous, "__module__", "").startswith("pyspark")
    if not is_default or threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        end_block()

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if interrupted:
            raise KeyboardInterrupt from None
