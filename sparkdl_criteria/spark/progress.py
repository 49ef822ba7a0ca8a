"""Live progress. A barrier stage returns nothing until it ends, so the first worker reports over a socket."""

import contextlib
import json
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import zmq
from pyspark.sql import SparkSession
from tqdm import tqdm

from sparkdl_criteria.spark import sockets
from sparkdl_criteria.training.loop import Progress

_SECONDS_BETWEEN_REPORTS, _SECONDS_BETWEEN_LINES = 0.2, 5.0
_POLL_MILLISECONDS = 50


class Listener(NamedTuple):
    """Where the driver waits for reports."""

    keys: sockets.Keys
    host: str
    port: int


@contextlib.contextmanager
def showing(spark: SparkSession, keys: sockets.Keys) -> Iterator[Listener | None]:
    """On the driver: print what arrives to standard error, until the block ends."""
    host = spark.conf.get("spark.driver.host", "localhost") or "localhost"
    context, finished = zmq.Context(), threading.Event()
    try:
        try:
            receiver, port = sockets.listen(context, keys, spark.conf.get("spark.driver.bindAddress", host) or host)
        except (OSError, zmq.ZMQError):
            print(f"fit: no live progress, since this process is not on the driver's host {host}", file=sys.stderr)
            yield None
            return
        printer = threading.Thread(target=_show, args=(receiver, finished), daemon=True)
        printer.start()
        try:
            yield Listener(keys, host, port)
        finally:
            finished.set()
            printer.join()
    finally:
        context.destroy()


def reporter(context: zmq.Context, listener: Listener | None) -> Callable[[Progress], None]:
    """On a worker: a function that sends progress now and then. A driver out of reach never holds training up."""
    if listener is None:
        return lambda state: None
    sender, due = sockets.connect(context, *listener, linger=500), 0.0

    def report(state: Progress) -> None:
        nonlocal due
        if time.monotonic() >= due or _ends_epoch(state):
            due = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            with contextlib.suppress(zmq.Again):
                sender.send_json(state, zmq.NOBLOCK)

    return report


def _show(receiver: zmq.Socket, finished: threading.Event) -> None:
    """A terminal gets a bar. A log, or the pipe that spark-submit reads, gets a line now and then."""
    due = -math.inf
    with tqdm(total=1, bar_format="{desc} |{bar}|", disable=None, leave=False) as bar:
        while (waiting := receiver.poll(_POLL_MILLISECONDS)) or not finished.is_set():
            if not waiting:
                continue
            state = Progress(*json.loads(receiver.recv()))
            bar.n = state.step / state.steps
            bar.set_description_str(_line(state))
            # With many short epochs, only about ten of them earn a line.
            milestone = _ends_epoch(state) and (state.epochs - state.epoch) % -(-state.epochs // 10) == 0
            if milestone or (bar.disable and time.monotonic() >= due):
                due = time.monotonic() + _SECONDS_BETWEEN_LINES
                tqdm.write(_line(state), sys.stderr)
                sys.stderr.flush()


def _ends_epoch(state: Progress) -> bool:
    return state.step * state.epochs == state.steps * state.epoch


def _line(state: Progress) -> str:
    parts = [f"epoch {state.epoch}/{state.epochs}", f"step {state.step}/{state.steps}", f"loss {state.loss:.4g}"]
    if state.validation_loss is not None:
        parts.append(f"validation {state.validation_loss:.4g}")
    if state.step > 1 or state.steps == 1:  # The first step's time says nothing about the rest.
        parts += [f"{state.targets_per_second:,.0f} targets/s", f"{tqdm.format_interval(state.seconds_left)} left"]
    return "  ".join(parts)
