"""Optimizers, each one fused pass over weight, gradient and state, and clipping by the global norm."""

import abc
import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper, kernel, named_after
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.thread_pool import ParallelKernel, parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import Configurable
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.core.trainable import Trainables, parameters_of
from sparkdl_criteria.layers.row_gradient import EmbeddingParameter, fetch_row
from sparkdl_criteria.training.schedules import LearningRateSchedule, checked_schedule

_ALL_ROWS = np.empty(0, np.int64)
# State that decays below this would soon be subnormal, where arithmetic is many times slower.
_NEGLIGIBLE = {np.dtype(real): float(np.finfo(real).smallest_normal) for real in (np.float32, np.float64)}


def _updating(rule: Callable[..., None]) -> ParallelKernel:
    """The kernel around `rule(weight, gradient, first state, second state, settings)`, which works on flat arrays."""

    @parallel_kernel
    @named_after(rule)
    def update(
        _: int, start: int, stop: int, rows: Any, size: int, weight: Any, gradient: Any, states: Any, settings: Any
    ) -> None:
        for k in range(start, stop if len(rows) else start + 1):
            at, count = (rows[k] * size, size) if len(rows) else (start * size, (stop - start) * size)
            if len(rows):
                for array in (weight, states[0], states[1]):
                    fetch_row(array, size if len(array) else 0, rows, k)
            rule(weight[at:], gradient[k * size : k * size + count], states[0][at:], states[1][at:], settings)

    return update


@helper
def _flushed(state: Any, negligible: Any) -> Any:
    return ZERO if abs(state) < negligible else state


@_updating
@helper
def _descend(weight: np.ndarray, gradient: np.ndarray, velocity: np.ndarray, _: np.ndarray, settings: Any) -> None:
    rate, decay, momentum, admitted, nesterov, negligible = settings
    for c in range(len(gradient)):
        slope = gradient[c] + decay * weight[c] if decay else gradient[c]
        if momentum:
            velocity[c] = speed = _flushed(momentum * velocity[c] + admitted * slope, negligible)
            slope = slope + momentum * speed if nesterov else speed
        weight[c] -= rate * slope


@_updating
@helper
def _adam(weight: np.ndarray, gradient: np.ndarray, mean: np.ndarray, square: np.ndarray, settings: Any) -> None:
    rate, mean_share, square_share, correction, epsilon, negligible = settings
    for c in range(len(gradient)):
        slope = gradient[c]
        mean[c] = first = _flushed(mean[c] + mean_share * (slope - mean[c]), negligible)
        square[c] = second = _flushed(square[c] + square_share * (slope * slope - square[c]), negligible)
        weight[c] -= rate * first / (as_type_of(np.sqrt(second), weight) * correction + epsilon)


class Optimizer(Configurable, abc.ABC):
    """Turns a model's gradients into a change of its weights. Step t, from 0, has the learning rate

        learning_rate / (1 + t * learning_rate_decay),

    where a `learning_rate_schedule` puts its own rate in the place of `learning_rate`.

    Of a lookup table only the touched rows move and update their state, unless there is weight decay.
    """

    _repr_shows_defaults = True

    _kernel: ClassVar[ParallelKernel]

    def __init__(self, learning_rate: float, learning_rate_decay: float, schedule: LearningRateSchedule | None) -> None:
        self.learning_rate = self._checked("learning_rate", learning_rate)
        self.learning_rate_decay = self._checked("learning_rate_decay", learning_rate_decay)
        self.learning_rate_schedule = (
            None if schedule is None else checked_schedule(type(self).__name__, "learning_rate_schedule", schedule)
        )
        #: For each parameter, the steps it has taken and two flat arrays of state, empty where unused.
        self._states: dict[Parameter, tuple[int, tuple[np.ndarray, np.ndarray]]] = {}

    def step(self, model: Trainables) -> None:
        """Update the weights of a layer, a criterion or a list of them. Gradients stay until `zero_grad_parameters`."""
        for parameter in parameters_of(type(self).__name__, model):
            self._update(parameter)

    @abc.abstractmethod
    def _settings(self, rate: float, steps: int) -> tuple[float, ...]:
        """The kernel's settings for a parameter that has taken `steps` steps."""

    @abc.abstractmethod
    def _state_count(self) -> int:
        """How many arrays of state the kernel uses."""

    def _moves_every_row(self) -> bool:
        return False

    def _rate(self, steps: int) -> float:
        rate = self.learning_rate
        if self.learning_rate_schedule is not None:
            rate = self._checked(f"the schedule's rate at step {steps}", self.learning_rate_schedule.rate(rate, steps))
        return rate / (1 + steps * self.learning_rate_decay)

    def _fresh(self) -> "Optimizer":
        """The same settings, without state."""
        fresh = copy.copy(self)
        fresh._states = {}
        return fresh

    def _checked(self, name: str, value: Any, interval: str = "[0, inf)") -> float:
        return checks.real_number(type(self).__name__, name, value, interval)

    def _update(self, parameter: Parameter) -> None:
        weight = parameter.value.reshape(-1)
        steps, before = self._states.get(parameter, (0, (weight[:0], weight[:0])))
        rate = self._rate(steps)
        first, second = (
            np.zeros(len(weight), weight.dtype) if k < self._state_count() and not len(state) else state
            for k, state in enumerate(state.astype(weight.dtype, copy=False) for state in before)
        )
        self._states[parameter], parameter.unseeded = (steps + 1, (first, second)), False
        if isinstance(parameter, EmbeddingParameter) and not self._moves_every_row():
            rows, gradient, size = parameter.grad.rows, parameter.grad_values.reshape(-1), parameter.shape[1]
        else:
            rows, gradient, size = _ALL_ROWS, np.asarray(parameter.grad).reshape(-1), 1
        with np.errstate(over="ignore"):
            settings = tuple(np.array([*self._settings(rate, steps), _NEGLIGIBLE[weight.dtype]], weight.dtype))
        count, arguments = len(gradient) // size, (rows, size, weight, gradient, (first, second), settings)
        parallel.parallel_for(type(self)._kernel, count, parallel.chunk_count(count, size), *arguments)


class SGD(Optimizer):
    """Stochastic gradient descent, with the arithmetic of PyTorch's.

    With g = gradient + weight_decay * weight, the velocity v becomes momentum * v + (1 - dampening) * g (plain g at
    first), and the weight moves against v, or with `nesterov` against g + momentum * v.
    """

    _kernel = _descend

    def __init__(
        self,
        learning_rate: float = 1e-3,
        learning_rate_decay: float = 0.0,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        learning_rate_schedule: LearningRateSchedule | None = None,
    ) -> None:
        super().__init__(learning_rate, learning_rate_decay, learning_rate_schedule)
        self.weight_decay = self._checked("weight_decay", weight_decay)
        self.momentum = self._checked("momentum", momentum, "[0, 1)")
        self.dampening = self._checked("dampening", dampening, "[0, 1]")
        self.nesterov = checks.flag("SGD", "nesterov", nesterov)
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError(f"SGD: nesterov needs a momentum above 0 and no dampening, got {momentum} and {dampening}")

    def _settings(self, rate: float, steps: int) -> tuple[float, ...]:
        return rate, self.weight_decay, self.momentum, 1 - self.dampening if steps else 1, self.nesterov

    def _state_count(self) -> int:
        return 1 if self.momentum else 0

    def _moves_every_row(self) -> bool:
        return self.weight_decay > 0


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with the arithmetic of PyTorch's."""

    _kernel = _adam

    def __init__(
        self,
        learning_rate: float = 1e-3,
        learning_rate_decay: float = 0.0,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        learning_rate_schedule: LearningRateSchedule | None = None,
    ) -> None:
        super().__init__(learning_rate, learning_rate_decay, learning_rate_schedule)
        self.beta1, self.beta2 = self._checked("beta1", beta1, "[0, 1)"), self._checked("beta2", beta2, "[0, 1)")
        self.epsilon = self._checked("epsilon", epsilon, "(0, inf)")

    def _settings(self, rate: float, steps: int) -> tuple[float, ...]:
        correction = 1 / math.sqrt(1 - self.beta2 ** (steps + 1))
        return rate / (1 - self.beta1 ** (steps + 1)), 1 - self.beta1, 1 - self.beta2, correction, self.epsilon

    def _state_count(self) -> int:
        return 2


@kernel
def _sum_of_squares(vector: np.ndarray) -> float:
    total = 0.0
    for k in range(len(vector)):
        total = accumulate(total, np.float64(vector[k]) * vector[k])
    return total


def clip_gradient_norm(model: Trainables, max_norm: float) -> float:
    """Scale all gradients by one factor so that their joint norm is at most `max_norm`. Returns the norm before.

    `model` may be a list, such as [model, criterion]. Gradients whose norm is not finite are left as they are.
    """
    max_norm = checks.real_number("clip_gradient_norm", "max_norm", max_norm, "(0, inf]")
    parameters = parameters_of("clip_gradient_norm", model)
    norm = math.sqrt(sum(_sum_of_squares(parameter.grad_values.reshape(-1)) for parameter in parameters))
    if max_norm < norm < math.inf:
        for parameter in parameters:
            parameter.grad_values[...] *= max_norm / norm
    return norm
