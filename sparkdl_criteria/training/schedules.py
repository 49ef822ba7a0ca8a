"""How the learning rate changes from step to step."""

import abc
import copy
import math

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import Configurable, Part, config_repr


class LearningRateSchedule(Configurable, abc.ABC):
    """The base class of what an optimizer takes as `learning_rate_schedule`. A subclass defines `rate`.

    A schedule keeps no state, so a checkpoint needs none from it.

    Examples
    --------
    >>> class InverseSquareRoot(sdc.LearningRateSchedule):
    ...     def rate(self, learning_rate, step):
    ...         return learning_rate / (step + 1) ** 0.5
    >>> optimizer = sdc.Adam(0.1, learning_rate_schedule=InverseSquareRoot())
    >>> optimizer.learning_rate_schedule.rate(0.1, 3)
    0.05
    """

    _repr_shows_defaults = True
    __repr__ = config_repr

    @abc.abstractmethod
    def rate(self, learning_rate: float, step: int) -> float:
        """The learning rate of one step.

        Parameters
        ----------
        learning_rate : float
            The rate that the optimizer was given.
        step : int
            The number of steps taken before this one.
        """


class Step(LearningRateSchedule):
    """Multiplies the rate by `gamma` after every `step_size` steps.

    ::

        rate = learning_rate * gamma ** (step // step_size)

    Parameters
    ----------
    step_size : int
        The number of steps between two changes.
    gamma : float
        The factor, in (0, 1].

    Examples
    --------
    >>> [sdc.Step(2, 0.5).rate(1.0, step) for step in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    def __init__(self, step_size: int, gamma: float) -> None:
        self.step_size = checks.whole_number("Step", "step_size", step_size)
        self.gamma = checks.real_number("Step", "gamma", gamma, "(0, 1]")

    def rate(self, learning_rate: float, step: int) -> float:
        return learning_rate * self.gamma ** (step // self.step_size)


class Warmup(LearningRateSchedule):
    """Raises the rate linearly. Pass either `delta` or `steps`.

    Parameters
    ----------
    delta : float, optional
        What each step adds, without end, as in BigDL: rate = learning_rate + delta * step.
    steps : int, optional
        The steps in which it rises to the optimizer's rate: rate = learning_rate * min((step + 1) / steps, 1).

    Examples
    --------
    >>> [sdc.Warmup(steps=4).rate(1.0, step) for step in range(5)]
    [0.25, 0.5, 0.75, 1.0, 1.0]
    """

    def __init__(self, delta: float | None = None, *, steps: int | None = None) -> None:
        if (delta is None) == (steps is None):
            raise ValueError(f"Warmup: delta is {delta} and steps is {steps}, expected one, as in Warmup(steps=100)")
        if isinstance(delta, int) and delta > 1:
            raise ValueError(f"Warmup: delta is {delta}, which each step would add to the rate; pass steps={delta}")
        self.delta = None if delta is None else checks.real_number("Warmup", "delta", delta, "[0, inf)")
        self.steps = None if steps is None else checks.whole_number("Warmup", "steps", steps)

    def rate(self, learning_rate: float, step: int) -> float:
        if self.steps is not None:
            return learning_rate * min((step + 1) / self.steps, 1)
        return learning_rate + (self.delta or 0) * step


class Cosine(LearningRateSchedule):
    """Cosine annealing: the rate falls to `min_lr` in `max_iteration` steps, and stays there. Not in BigDL.

    ::

        rate = min_lr + (learning_rate - min_lr) * (1 + cos(pi * step / max_iteration)) / 2

    Parameters
    ----------
    max_iteration : int
        The number of steps in which the rate falls.
    min_lr : float
        The final rate.

    Examples
    --------
    >>> [sdc.Cosine(100).rate(1.0, step) for step in (0, 50, 100, 150)]
    [1.0, 0.5, 0.0, 0.0]
    """

    def __init__(self, max_iteration: int, min_lr: float = 0.0) -> None:
        self.max_iteration = checks.whole_number("Cosine", "max_iteration", max_iteration)
        self.min_lr = checks.real_number("Cosine", "min_lr", min_lr, "[0, inf)")

    def rate(self, learning_rate: float, step: int) -> float:
        cosine = math.cos(math.pi * min(step / self.max_iteration, 1))
        return self.min_lr + (learning_rate - self.min_lr) * (1 + cosine) / 2


class SequentialSchedule(LearningRateSchedule):
    """Schedules one after another. Each counts its steps from 0, and starts from the rate that the one before reached.

    The last one goes on for ever.

    Parameters
    ----------
    iteration_per_epoch : int
        Accepted as in BigDL, but unused: no schedule here counts epochs.

    Examples
    --------
    >>> schedule = sdc.SequentialSchedule().add(sdc.Warmup(steps=2), 2).add(sdc.Step(1, 0.5), 10)
    >>> [schedule.rate(1.0, step) for step in range(5)]
    [0.5, 1.0, 1.0, 0.5, 0.25]
    """

    def __init__(self, iteration_per_epoch: int = 1) -> None:
        self.iteration_per_epoch = checks.whole_number("SequentialSchedule", "iteration_per_epoch", iteration_per_epoch)
        self._parts: list[tuple[LearningRateSchedule, int]] = []

    def add(self, scheduler: LearningRateSchedule, max_iteration: int) -> "SequentialSchedule":
        """Append a copy of a schedule, and return this object.

        Parameters
        ----------
        scheduler : LearningRateSchedule
            The schedule to append.
        max_iteration : int
            The number of steps that it lasts.
        """
        part = checked_schedule("SequentialSchedule", "scheduler", scheduler)
        self._parts.append(
            (copy.deepcopy(part), checks.whole_number("SequentialSchedule", "max_iteration", max_iteration))
        )
        return self

    def rate(self, learning_rate: float, step: int) -> float:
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
