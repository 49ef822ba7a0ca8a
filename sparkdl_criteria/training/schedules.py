"""How the learning rate changes from step to step."""

import abc
import copy
import math

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import Configurable, Part


class LearningRateSchedule(Configurable, abc.ABC):
    """What an optimizer takes as `learning_rate_schedule`. It keeps no state, so a resumed run needs none from it."""

    _repr_shows_defaults = True

    @abc.abstractmethod
    def rate(self, learning_rate: float, step: int) -> float:
        """The rate after `step` steps, for an optimizer that was given `learning_rate`."""


class Step(LearningRateSchedule):
    """Multiplies the rate by `gamma` after every `step_size` steps."""

    def __init__(self, step_size: int, gamma: float) -> None:
        self.step_size = checks.whole_number("Step", "step_size", step_size)
        self.gamma = checks.real_number("Step", "gamma", gamma, "(0, 1]")

    def rate(self, learning_rate: float, step: int) -> float:
        """learning_rate * gamma ** (step // step_size)."""
        return learning_rate * self.gamma ** (step // self.step_size)


class Warmup(LearningRateSchedule):
    """Adds `delta` to the rate with each step, as in BigDL. Or rises to the optimizer's rate in `steps` equal steps."""

    def __init__(self, delta: float | None = None, *, steps: int | None = None) -> None:
        if (delta is None) == (steps is None):
            raise ValueError(f"Warmup: delta is {delta} and steps is {steps}, expected one, as in Warmup(steps=100)")
        if isinstance(delta, int) and delta > 1:
            raise ValueError(f"Warmup: delta is {delta}, which each step would add to the rate; pass steps={delta}")
        self.delta = None if delta is None else checks.real_number("Warmup", "delta", delta, "[0, inf)")
        self.steps = None if steps is None else checks.whole_number("Warmup", "steps", steps)

    def rate(self, learning_rate: float, step: int) -> float:
        """learning_rate + delta * step, or learning_rate * min((step + 1) / steps, 1)."""
        if self.steps is not None:
            return learning_rate * min((step + 1) / self.steps, 1)
        return learning_rate + (self.delta or 0) * step


class Cosine(LearningRateSchedule):
    """Falls along half a cosine wave to `min_lr` in `max_iteration` steps, and stays there. Not in BigDL."""

    def __init__(self, max_iteration: int, min_lr: float = 0.0) -> None:
        self.max_iteration = checks.whole_number("Cosine", "max_iteration", max_iteration)
        self.min_lr = checks.real_number("Cosine", "min_lr", min_lr, "[0, inf)")

    def rate(self, learning_rate: float, step: int) -> float:
        """min_lr + (learning_rate - min_lr) * (1 + cos(pi * step / max_iteration)) / 2."""
        wave = math.cos(math.pi * min(step / self.max_iteration, 1))
        return self.min_lr + (learning_rate - self.min_lr) * (1 + wave) / 2


class SequentialSchedule(LearningRateSchedule):
    """Schedules one after another. Each counts its steps from 0, and starts from the rate that the one before reached.

    The last one goes on for ever. BigDL's `iteration_per_epoch` is accepted, but no schedule here counts epochs.
    """

    def __init__(self, iteration_per_epoch: int = 1) -> None:
        self.iteration_per_epoch = checks.whole_number("SequentialSchedule", "iteration_per_epoch", iteration_per_epoch)
        self._parts: list[tuple[LearningRateSchedule, int]] = []

    def add(self, scheduler: LearningRateSchedule, max_iteration: int) -> "SequentialSchedule":
        """Append a schedule that lasts `max_iteration` steps, and return this one."""
        part = checked_schedule("SequentialSchedule", "scheduler", scheduler)
        self._parts.append(
            (copy.deepcopy(part), checks.whole_number("SequentialSchedule", "max_iteration", max_iteration))
        )
        return self

    def rate(self, learning_rate: float, step: int) -> float:
        """That of the schedule whose turn it is."""
        for number, (part, length) in enumerate(self._parts, 1):
            if step < length or number == len(self._parts):
                return part.rate(learning_rate, step)
            learning_rate, step = part.rate(learning_rate, length), step - length
        return learning_rate

    def _added_parts(self) -> list[Part]:
        return [Part(schedule, {"max_iteration": length}) for schedule, length in self._parts]


def checked_schedule(owner: str, name: str, value: object) -> LearningRateSchedule:
    """An argument that must be a schedule."""
    if not isinstance(value, LearningRateSchedule):
        raise TypeError(
            f"{owner}: {name} is {value!r:.60}, expected an instance such as Cosine(1000) or Step(100, 0.5)"
        )
    return value
