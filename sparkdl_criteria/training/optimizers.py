"""Optimizers, each one fused pass over weight, gradient and state, and clipping by the global norm."""

import abc
import copy
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper, kernel, named_after
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.thread_pool import ParallelKernel, parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import Configurable, config_repr
from sparkdl_criteria.core.parameter import GradForm, Parameter
from sparkdl_criteria.core.trainable import Trainables, parameters_of
from sparkdl_criteria.layers.row_gradient import fetch_row
from sparkdl_criteria.training.schedules import LearningRateSchedule, checked_schedule

_ALL_ROWS = np.empty(0, np.int64)
# State that decays below this would soon be subnormal, where arithmetic is many times slower.
_NEGLIGIBLE = {np.dtype(real): float(np.finfo(real).smallest_normal) for real in (np.float32, np.float64)}


#: The scalars of one update in the weight's dtype. The last is the threshold from `_NEGLIGIBLE`.
Settings = tuple[float, ...]
Constructor = TypeVar("Constructor", bound=Callable[..., None])

_BIGDL_KEYWORDS = {
    "learningrate": "learning_rate",
    "learningrate_decay": "learning_rate_decay",
    "learningrate_power": "learning_rate_power",
    "leaningrate_schedule": "learning_rate_schedule",  # The misspelling is BigDL's.
    "weightdecay": "weight_decay",
    "decayrate": "decay_rate",
}


class ParameterState(NamedTuple):
    """What an optimizer keeps for one parameter. The arrays are flat, and empty if the optimizer does not use them."""

    steps: int
    #: The velocity of SGD, the first moment of Adam, the squares of Adagrad and RMSprop, or the linear term of Ftrl.
    first: np.ndarray
    #: The second moment of Adam, or the squares of Ftrl.
    second: np.ndarray
    #: In how many of the steps it was frozen or had no gradient. They count for the schedule, but not for the moments.
    skipped: int = 0


def with_bigdl_keywords(constructor: Constructor) -> Constructor:
    """Let an optimizer's constructor also take BigDL's spelling of its keywords, such as `learningrate`."""
    known = inspect.signature(constructor).parameters
    spellings = {spelling for spelling, name in _BIGDL_KEYWORDS.items() if name in known}

    @functools.wraps(constructor)
    def construct(self: "Optimizer", *arguments: object, **keywords: object) -> None:
        for spelling in sorted(keywords.keys() & spellings):
            if (name := _BIGDL_KEYWORDS[spelling]) in keywords:
                raise TypeError(f"{self._name}: {spelling} is another name for {name}; pass one of them")
            keywords[name] = keywords.pop(spelling)
        constructor(self, *arguments, **keywords)

    return cast(Constructor, construct)


def update_kernel(rule: Callable[..., None]) -> ParallelKernel:
    """The kernel around `rule(weight, grad, first state, second state, settings)`, which works on flat arrays.

    A sparse gradient has `size` numbers for each of `rows`. For a dense one `rows` is empty.
    """

    @parallel_kernel
    @named_after(rule)
    def update(
        _: int,
        start: int,
        stop: int,
        rows: np.ndarray,
        size: int,
        weight: np.ndarray,
        grad: np.ndarray,
        states: tuple[np.ndarray, np.ndarray],
        settings: Settings,
    ) -> None:
        for k in range(start, stop if len(rows) else start + 1):
            at, count = (rows[k] * size, size) if len(rows) else (start * size, (stop - start) * size)
            if len(rows):
                for array in (weight, states[0], states[1]):
                    fetch_row(array, size if len(array) else 0, rows, k)
            rule(weight[at:], grad[k * size : k * size + count], states[0][at:], states[1][at:], settings)

    return update


@helper
def flush_to_zero(state: float, negligible: float) -> float | np.float32:
    """A decaying state, or 0 before it becomes subnormal."""
    return ZERO if abs(state) < negligible else state


@update_kernel
@helper
def _sgd(weight: np.ndarray, grad: np.ndarray, velocity: np.ndarray, _: np.ndarray, settings: Settings) -> None:
    rate, weight_decay, momentum, one_minus_dampening, nesterov, negligible = settings
    for c in range(len(grad)):
        g = grad[c] + weight_decay * weight[c] if weight_decay else grad[c]
        if momentum:
            velocity[c] = v = flush_to_zero(momentum * velocity[c] + one_minus_dampening * g, negligible)
            g = g + momentum * v if nesterov else v
        weight[c] -= rate * g


@update_kernel
@helper
def _adam(weight: np.ndarray, grad: np.ndarray, first: np.ndarray, second: np.ndarray, settings: Settings) -> None:
    rate, one_minus_beta1, one_minus_beta2, correction, epsilon, kept, negligible = settings
    for c in range(len(grad)):
        g = grad[c]
        first[c] = m = flush_to_zero(first[c] + one_minus_beta1 * (g - first[c]), negligible)
        second[c] = v = flush_to_zero(second[c] + one_minus_beta2 * (g * g - second[c]), negligible)
        weight[c] = kept * weight[c] - rate * m / (as_type_of(np.sqrt(v), weight) * correction + epsilon)


class Optimizer(Configurable, abc.ABC):
    """The base class of `SGD`, `Adam` and the others, which turn gradients into a change of the weights.

    Step t, counted from 0, has the learning rate::

        learning_rate / (1 + t * learning_rate_decay)

    Of a `LookupTable`, only the rows that have a gradient move and update their state, unless there is weight decay.
    The same goes for the columns of a `SparseLinear`. Frozen weights do not move, and `Layer.scale_learning_rate`
    gives a layer its own rate. BigDL's spellings of the keywords, such as `learningrate`, work in all subclasses.

    Parameters
    ----------
    learning_rate : float
        The rate of the first step.
    learning_rate_decay : float
        See the formula.
    schedule : LearningRateSchedule or None
        Its rate takes the place of `learning_rate` in the formula.

    Examples
    --------
    >>> model, criterion, optimizer = sdc.Linear(1, 1), sdc.MSECriterion(), sdc.SGD(0.1)
    >>> x, y = np.array([[1.0], [-1.0]]), np.array([[3.0], [-1.0]])
    >>> for _ in range(100):
    ...     model.zero_grad_parameters()
    ...     _ = model.backward(x, criterion.backward(model.forward(x), y))
    ...     optimizer.step(model)
    >>> model.weight.round(3).tolist(), model.bias.round(3).tolist()
    ([[2.0]], [1.0])
    """

    _repr_shows_defaults = True
    __repr__ = config_repr

    _kernel: ClassVar[ParallelKernel]

    def __init__(self, learning_rate: float, learning_rate_decay: float, schedule: LearningRateSchedule | None) -> None:
        self.learning_rate = self._checked("learning_rate", learning_rate)
        self.learning_rate_decay = self._checked("learning_rate_decay", learning_rate_decay)
        self.learning_rate_schedule = (
            None if schedule is None else checked_schedule(type(self).__name__, "learning_rate_schedule", schedule)
        )
        self._states: dict[Parameter, ParameterState] = {}

    @functools.wraps(__init__, assigned=())  # type: ignore[misc]  # For the signature that `help` shows.
    def __new__(cls, *arguments: object, **keywords: object) -> Any:
        if cls is not Optimizer:
            return super().__new__(cls)
        raise TypeError(
            "Optimizer: this is the base class of SGD and Adam, and not BigDL's training loop; in place of "
            "Optimizer(model, training_rdd, criterion, end_trigger, batch_size, optim_method).optimize(), call "
            "sparkdl_criteria.spark.fit(df, model, criterion, optimizer=..., batch_size=..., epochs=...).model"
        )

    def step(self, model: Trainables) -> None:
        """Update the weights once. The gradients stay until `zero_grad_parameters`.

        Parameters
        ----------
        model : Layer, Criterion or list of them
            What holds the weights and their gradients.
        """
        for parameter in parameters_of(type(self).__name__, model):
            self._update(parameter)

    @abc.abstractmethod
    def _settings(self, rate: float, steps: int) -> Settings:
        """The kernel's settings for a parameter that has taken `steps` steps."""

    @abc.abstractmethod
    def _state_count(self) -> int:
        """How many arrays of state the kernel uses."""

    def _moves_every_row(self) -> bool:
        """Whether rows of an embedding change even if they have no gradient."""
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

    def _checked(self, name: str, value: float, interval: str = "[0, inf)") -> float:
        return checks.real_number(type(self).__name__, name, value, interval)

    def _update(self, parameter: Parameter) -> None:
        weight = parameter.value.reshape(-1)
        steps, first, second, skipped = self._states.get(parameter) or ParameterState(
            0, *np.empty((2, 0), weight.dtype)
        )
        if (form := parameter._grad_form) is GradForm.ABSENT:
            self._states[parameter] = ParameterState(steps + 1, first, second, skipped + 1)
            return
        rate = self._rate(steps) * parameter._rate_scale
        first, second = (
            np.zeros(len(weight), weight.dtype) if k < self._state_count() and not len(state) else state
            for k, state in enumerate(state.astype(weight.dtype, copy=False) for state in (first, second))
        )
        self._states[parameter] = ParameterState(steps + 1, first, second, skipped)
        parameter._mark_changed()
        if form is GradForm.DENSE:
            rows, grad, size = _ALL_ROWS, parameter._grad_values.reshape(-1), 1
        elif parameter._has_sparse_updates and not self._moves_every_row():
            (rows, size), grad = parameter._grad_slices(), parameter._grad_values.reshape(-1)
        else:
            rows, grad, size = _ALL_ROWS, parameter._dense_grad().reshape(-1), 1
        with np.errstate(over="ignore"):
            settings = tuple(
                np.array([*self._settings(rate, steps - skipped), _NEGLIGIBLE[weight.dtype]], weight.dtype)
            )
        count, arguments = len(grad) // size, (rows, size, weight, grad, (first, second), settings)
        parallel.parallel_for(type(self)._kernel, count, parallel.chunk_count(count, size), *arguments)


class SGD(Optimizer):
    """Stochastic gradient descent, with the arithmetic of `torch.optim.SGD`.

    ::

        g = grad + weight_decay * weight
        v = momentum * v + (1 - dampening) * g      # v = g in the first step, and always without momentum
        weight -= rate * (g + momentum * v if nesterov else v)

    Parameters
    ----------
    learning_rate : float
        The rate of the first step.
    learning_rate_decay : float
        Step t, counted from 0, divides the rate by 1 + t * learning_rate_decay.
    weight_decay : float
        The factor of the L2 penalty's gradient. Above 0, every row of a `LookupTable` moves in every step.
    momentum : float
        In [0, 1).
    dampening : float
        In [0, 1]. It has an effect only with momentum.
    nesterov : bool
        Whether to use Nesterov's momentum, which needs a `momentum` above 0 and no `dampening`.
    learning_rate_schedule : LearningRateSchedule, optional
        Gives the rate of each step, before the decay.

    Examples
    --------
    >>> layer = sdc.Linear(1, 1, with_bias=False, init_weight=[[1.0]])
    >>> _ = layer.forward([[2.0]]), layer.backward([[2.0]], [[1.0]])    # The weight's gradient is 2.
    >>> sdc.SGD(0.25).step(layer)
    >>> layer.weight.tolist()
    [[0.5]]
    """

    _kernel = _sgd

    @with_bigdl_keywords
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

    def _settings(self, rate: float, steps: int) -> Settings:
        return rate, self.weight_decay, self.momentum, 1 - self.dampening if steps else 1, self.nesterov

    def _state_count(self) -> int:
        return 1 if self.momentum else 0

    def _moves_every_row(self) -> bool:
        return self.weight_decay > 0


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with the arithmetic of `torch.optim.Adam`.

    In step n, counted from 1::

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad ** 2
        weight -= rate * m / (1 - beta1 ** n) / (sqrt(v / (1 - beta2 ** n)) + epsilon)

    Of a `LookupTable`, only the rows that have a gradient move and update m and v.

    Parameters
    ----------
    learning_rate : float
        The rate of the first step.
    learning_rate_decay : float
        Step t, counted from 0, divides the rate by 1 + t * learning_rate_decay.
    beta1, beta2 : float
        The decay rates of the first and the second moment, in [0, 1).
    epsilon : float
        Keeps the divisor above 0.
    learning_rate_schedule : LearningRateSchedule, optional
        Gives the rate of each step, before the decay.

    Examples
    --------
    >>> layer = sdc.Linear(1, 1, with_bias=False, init_weight=[[1.0]])
    >>> _ = layer.forward([[2.0]]), layer.backward([[2.0]], [[1.0]])
    >>> sdc.Adam(0.25).step(layer)      # The first step has the size of the rate, whatever the gradient's.
    >>> layer.weight.round(6).tolist()
    [[0.75]]
    """

    _kernel = _adam

    @with_bigdl_keywords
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

    def _settings(self, rate: float, steps: int) -> Settings:
        correction = 1 / math.sqrt(1 - self.beta2 ** (steps + 1))
        return rate / (1 - self.beta1 ** (steps + 1)), 1 - self.beta1, 1 - self.beta2, correction, self.epsilon, 1

    def _state_count(self) -> int:
        return 2


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), with the arithmetic of `torch.optim.AdamW`.

    Each step multiplies the weights by 1 - rate * weight_decay, and then does what `Adam` does. Not in BigDL.

    Parameters
    ----------
    learning_rate, learning_rate_decay, beta1, beta2, epsilon : float
        As for `Adam`.
    weight_decay : float
        Above 0, every row of a `LookupTable` moves in every step.
    learning_rate_schedule : LearningRateSchedule, optional
        Gives the rate of each step, before the decay.

    Examples
    --------
    >>> layer = sdc.Linear(1, 1, with_bias=False, init_weight=[[1.0]])
    >>> sdc.AdamW(0.25, weight_decay=0.5).step(layer)       # The gradient is 0.
    >>> layer.weight.tolist()
    [[0.875]]
    """

    @with_bigdl_keywords
    def __init__(
        self,
        learning_rate: float = 1e-3,
        learning_rate_decay: float = 0.0,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        weight_decay: float = 0.01,
        learning_rate_schedule: LearningRateSchedule | None = None,
    ) -> None:
        super().__init__(
            learning_rate, learning_rate_decay, beta1, beta2, epsilon, learning_rate_schedule=learning_rate_schedule
        )
        self.weight_decay = self._checked("weight_decay", weight_decay)

    def _settings(self, rate: float, steps: int) -> Settings:
        return *super()._settings(rate, steps)[:-1], 1 - rate * self.weight_decay

    def _moves_every_row(self) -> bool:
        return self.weight_decay > 0


@kernel
def _sum_of_squares(vector: np.ndarray) -> float:
    total = 0.0
    for k in range(len(vector)):
        total = accumulate(total, np.float64(vector[k]) * vector[k])
    return total


def clip_gradient_norm(model: Trainables, max_norm: float) -> float:
    """Scale all gradients by one factor, so that their joint L2 norm is at most `max_norm`.

    Gradients whose norm is not finite are left as they are.

    Parameters
    ----------
    model : Layer, Criterion or list of them
        What holds the gradients, such as `[model, criterion]`.
    max_norm : float
        The largest norm that is left unchanged.

    Returns
    -------
    float
        The norm before clipping.

    Examples
    --------
    >>> layer = sdc.Linear(2, 1, with_bias=False)
    >>> _ = layer.forward([[3.0, 4.0]]), layer.backward([[3.0, 4.0]], [[1.0]])
    >>> sdc.clip_gradient_norm(layer, 2.5)
    5.0
    >>> layer.get_gradients()[0].tolist()
    [[1.5, 2.0]]
    """
    max_norm = checks.real_number("clip_gradient_norm", "max_norm", max_norm, "(0, inf]")
    return clip_parameters(parameters_of("clip_gradient_norm", model), max_norm)


def clip_parameters(candidates: list[Parameter], max_norm: float) -> float:
    """`clip_gradient_norm` for checked arguments."""
    parameters = [found for found in candidates if found._grad_form]
    norm = math.sqrt(sum(_sum_of_squares(parameter._grad_values.reshape(-1)) for parameter in parameters))
    if max_norm < norm < math.inf:
        for parameter in parameters:
            parameter._grad_values[...] *= max_norm / norm
    return norm
