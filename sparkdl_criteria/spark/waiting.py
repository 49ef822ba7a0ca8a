"""The wait for workers, as the caller of `fit` sees it: what it shows, and when it ends."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator

from pyspark.sql import SparkSession

from sparkdl_criteria.spark.cluster import slots
from sparkdl_criteria.spark.progress import Display
from sparkdl_criteria.spark.transport.rendezvous import Wait

_FIRST_PATIENCE_SECONDS = 15.0
_SECONDS_BEFORE_FIRST_LINE, _SECONDS_BETWEEN_LINES = 5.0, 30.0
#: For each attempt that this process runs, a function that says whether it is training.
_attempts: set[Callable[[], bool]] = set()


@contextlib.contextmanager
def holding_slots(is_training: Callable[[], bool]) -> Iterator[None]:
    """While this attempt trains, the time does not count for other runs, which are in the queue behind it."""
    _attempts.add(is_training)
    try:
        yield
    finally:
        _attempts.discard(is_training)


class ShownWait(Wait):
    """One run's wait, over all the attempts that it takes to gather its workers."""

    def __init__(self, spark: SparkSession, display: Display, name: str, min_workers: int, timeout: float) -> None:
        """`name` is the argument of `fit` that gave `min_workers`."""
        super().__init__(min_workers, timeout, _FIRST_PATIENCE_SECONDS)
        self._spark, self._display, self.name, self._timeout = spark, display, name, timeout
        #: The workers that the attempt asks for.
        self.wanted = min_workers
        self._since, self._next_line, self._most_present = time.monotonic(), _SECONDS_BEFORE_FIRST_LINE, 0
        self._hold_until = 0.0
        self.back_off()

    def back_off(self) -> None:
        """Wait longer next time, and not as long as a rival does. The user's seed must not make the two agree."""
        self.patience *= random.SystemRandom().uniform(1, 2)

    def gives_up(self, present: int, quiet: float, elapsed: float) -> bool:
        self.show(present)
        if not super().gives_up(present, quiet, 0 if is_queued() else elapsed):
            return False
        if self.seconds_left <= 0 or present >= self.min_workers:
            return True
        # Starting again would compute the rows again, so tasks that are in nobody's way stay.
        if time.monotonic() >= self._hold_until and not slots.has_other_jobs(self._spark):
            self._hold_until = time.monotonic() + self.patience
        return time.monotonic() >= self._hold_until

    @contextlib.contextmanager
    def for_first_slot(self, cancel: Callable[[], None], lacks_slot: Callable[[], bool]) -> Iterator[None]:
        """Count the time in which the block's jobs have no slot at all, and cancel them once it is up."""
        done, expired, tick = threading.Event(), threading.Event(), 0.5

        def watch() -> None:
            while not (done.wait(tick) or expired.is_set()):
                if lacks_slot():
                    self.show(0)
                    self.seconds_left -= 0 if is_queued() else tick
                    if self.seconds_left <= 0:
                        expired.set()
                        cancel()

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        except Exception:
            if expired.is_set():
                raise self.error(0) from None
            raise
        finally:
            done.set()
            watcher.join()

    def show(self, present: int) -> None:
        """Say what the run waits for, if a line is due."""
        self._most_present = max(self._most_present, present)
        if (waited := time.monotonic() - self._since) < self._next_line:
            return
        self._next_line = waited + _SECONDS_BETWEEN_LINES
        if is_queued():
            end = "another fit is using the slots"
        else:
            enough = f"{self.min_workers} would do; " * (self.min_workers < self.wanted)
            end = f"{enough}the wait ends in {max(self.seconds_left, 0):.0f} seconds (start_timeout)"
        line = f"fit: waiting for task slots: {present} of {self.wanted} workers have one; {end}"
        self._display.say(line, always=waited > _SECONDS_BETWEEN_LINES)

    def error(self, present: int) -> ValueError:
        """The error for a wait whose time is up."""
        present, existing = max(present, self._most_present), slots.live_slots(self._spark)
        if existing is not None and existing >= self.min_workers:
            cause = f"other jobs were using the executors' {existing} slots; run fit when they have ended"
        else:
            limits = " (see spark.dynamicAllocation.maxExecutors)" * slots.is_dynamic(self._spark)
            cause = f"give the application more executors{limits}"
        fewer = f"pass min_workers={present} to train with those that there are, " * bool(present)
        return ValueError(
            f"fit: {self.name} is {self.min_workers}, but after {self._timeout:g} seconds only {present} had a task "
            f"slot; {cause}, {fewer}or raise start_timeout"
        )


def is_queued() -> bool:
    """Whether a run of this process is training."""
    return any(is_training() for is_training in list(_attempts))
