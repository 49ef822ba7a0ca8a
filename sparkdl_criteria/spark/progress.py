"""Showing a run's progress on standard error."""

import math
import sys
import time

from tqdm import tqdm

from sparkdl_criteria.spark.cluster.worker_warnings import Relay
from sparkdl_criteria.spark.tensorboard import TensorBoardWriter
from sparkdl_criteria.training.loop import Progress

_SECONDS_BETWEEN_LINES = 5.0


class Display:
    """Shows a progress bar on a terminal. In a log, or the pipe that spark-submit reads, prints a line at times."""

    def __init__(self, shown: bool, tensorboard: TensorBoardWriter | None = None) -> None:
        self._shown, self._next_line, self.tensorboard = shown, -math.inf, tensorboard
        self.relay, self._said = Relay(), set[str]()
        self._bar = tqdm(total=1, bar_format="{desc} |{bar}|", disable=None if shown else True, leave=False)

    def say(self, line: str, always: bool = False) -> None:
        """Print a line above the bar, with `always` even if progress is not shown."""
        if self._shown or always:
            tqdm.write(line, sys.stderr)
            sys.stderr.flush()

    def say_once(self, line: str) -> None:
        """Print a line unless this has printed it before."""
        if line not in self._said:
            self._said.add(line)
            self.say(line)

    def show(self, state: Progress) -> None:
        """Move the bar, and print a line if one is due."""
        if self.tensorboard:
            self.tensorboard.stepped(state)
        self._bar.n = state.step / state.steps
        self._bar.set_description_str(_line(state))
        # With many short epochs, only about ten of them get a line.
        milestone = state.ends_epoch and (state.epochs - state.epoch) % -(-state.epochs // 10) == 0
        if milestone or (self._bar.disable and time.monotonic() >= self._next_line):
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            self.say(_line(state))

    def close(self) -> None:
        """Remove the bar, and close the TensorBoard log."""
        self._bar.close()
        if self.tensorboard:
            self.tensorboard.close()


def _line(state: Progress) -> str:
    parts = [f"epoch {state.epoch}/{state.epochs}", f"step {state.step}/{state.steps}", f"loss {state.loss:.4g}"]
    if state.validation_loss is not None:
        parts.append(f"validation {state.validation_loss:.4g}")
    parts += [f"{name} {value:.4g}" for name, value in (state.validation_metrics or {}).items()]
    if state.timed:
        parts += [f"{state.targets_per_second:,.0f} targets/s", f"{tqdm.format_interval(state.seconds_left)} left"]
    return "  ".join(parts)
