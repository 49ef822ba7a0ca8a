"""The optimizers that divide by past squared gradients and keep no momentum, which suits sparse features."""

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of
from sparkdl_criteria.training.optimizers import Optimizer, Settings, flush_to_zero, update_kernel, with_bigdl_keywords
from sparkdl_criteria.training.schedules import LearningRateSchedule

_ADAGRAD_EPSILON = 1e-10


@update_kernel
@helper
def _adagrad(weight: np.ndarray, grad: np.ndarray, squares: np.ndarray, _: np.ndarray, settings: Settings) -> None:
    rate, weight_decay, kept, added, epsilon, negligible = settings
    for c in range(len(grad)):
        g = grad[c] + weight_decay * weight[c] if weight_decay else grad[c]
        squares[c] = v = flush_to_zero(kept * squares[c] + added * g * g, negligible)
        weight[c] -= rate * g / (as_type_of(np.sqrt(v), weight) + epsilon)


@update_kernel
@helper
def _ftrl(weight: np.ndarray, grad: np.ndarray, linear: np.ndarray, squares: np.ndarray, settings: Settings) -> None:
    rate, power, initial, l1, l2, shrinkage, _ = settings
    for c in range(len(grad) if rate else 0):
        # In float64, since the two roots nearly cancel once the sum of squares is large.
        g, w, before = np.float64(grad[c]), np.float64(weight[c]), np.float64(squares[c]) + initial
        after = before + g * g
        old, new = (np.sqrt(before), np.sqrt(after)) if power == 0.5 else (before**power, after**power)
        z = linear[c] + g + 2 * shrinkage * w - (new - old) / rate * w
        linear[c], squares[c] = z, squares[c] + g * g
        curvature = new / rate + 2 * l2
        weight[c] = 0 if abs(z) <= l1 or curvature == 0 else (np.copysign(l1, z) - z) / curvature


class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011), with the arithmetic of `torch.optim.Adagrad`.

    A weight's steps shrink as its gradients add up, so rare features keep learning when frequent ones have settled::

        g = grad + weight_decay * weight
        v += g ** 2
        weight -= rate * g / (sqrt(v) + 1e-10)

    Parameters
    ----------
    learning_rate : float
        The size of a weight's first step. 0.01 to 0.5 usually suits better than BigDL's default.
    learning_rate_decay : float
        Step t, counted from 0, divides the rate by 1 + t * learning_rate_decay.
    weight_decay : float
        The factor of the L2 penalty's gradient. Above 0, every row of a `LookupTable` moves in every step.
    learning_rate_schedule : LearningRateSchedule, optional
        Gives the rate of each step, before the decay.

    Examples
    --------
    >>> layer = sdc.Linear(1, 1, with_bias=False, init_weight=[[1.0]], init_grad_weight=[[8.0]])
    >>> sdc.Adagrad(0.25).step(layer)
    >>> layer.weight.round(6).tolist()
    [[0.75]]
    """

    _kernel = _adagrad

    @with_bigdl_keywords
    def __init__(
        self,
        learning_rate: float = 1e-3,
        learning_rate_decay: float = 0.0,
        weight_decay: float = 0.0,
        *,
        learning_rate_schedule: LearningRateSchedule | None = None,
    ) -> None:
        super().__init__(learning_rate, learning_rate_decay, learning_rate_schedule)
        self.weight_decay = self._checked("weight_decay", weight_decay)

    def _settings(self, rate: float, steps: int) -> Settings:
        return rate, self.weight_decay, 1, 1, _ADAGRAD_EPSILON

    def _state_count(self) -> int:
        return 1

    def _moves_every_row(self) -> bool:
        return self.weight_decay > 0


class RMSprop(Optimizer):
    """RMSprop (Tieleman and Hinton, 2012), with the arithmetic of `torch.optim.RMSprop`.

    ::

        v = decay_rate * v + (1 - decay_rate) * grad ** 2
        weight -= rate * grad / (sqrt(v) + epsilon)

    Of a `LookupTable`, only the rows that have a gradient move and update v.

    Parameters
    ----------
    learning_rate : float
        The rate of the first step.
    learning_rate_decay : float
        Step t, counted from 0, divides the rate by 1 + t * learning_rate_decay.
    decay_rate : float
        PyTorch's `alpha`, in [0, 1).
    epsilon : float
        Keeps the divisor above 0.
    learning_rate_schedule : LearningRateSchedule, optional
        Gives the rate of each step, before the decay.

    Examples
    --------
    >>> layer = sdc.Linear(1, 1, with_bias=False, init_weight=[[1.0]], init_grad_weight=[[8.0]])
    >>> sdc.RMSprop(0.25, decay_rate=0.75).step(layer)
    >>> layer.weight.round(6).tolist()
    [[0.5]]
    """

    _kernel = _adagrad

    @with_bigdl_keywords
    def __init__(
        self,
        learning_rate: float = 1e-2,
        learning_rate_decay: float = 0.0,
        decay_rate: float = 0.99,
        epsilon: float = 1e-8,
        *,
        learning_rate_schedule: LearningRateSchedule | None = None,
    ) -> None:
        super().__init__(learning_rate, learning_rate_decay, learning_rate_schedule)
        self.decay_rate = self._checked("decay_rate", decay_rate, "[0, 1)")
        self.epsilon = self._checked("epsilon", epsilon, "(0, inf)")

    def _settings(self, rate: float, steps: int) -> Settings:
        return rate, 0, self.decay_rate, 1 - self.decay_rate, self.epsilon

    def _state_count(self) -> int:
        return 1


class Ftrl(Optimizer):
    """Follow the regularised leader (McMahan et al., 2013), as BigDL and TensorFlow define it, for linear models.

    Its penalties cost nothing for features that a batch lacks, and the L1 penalty gives weights of exactly 0. With
    p = -learning_rate_power, and v starting at `initial_accumulator_value`::

        z += grad + 2 * l2_shrinkage * weight - ((v + grad ** 2) ** p - v ** p) / rate * weight
        v += grad ** 2
        weight = (sign(z) * l1 - z) / (v ** p / rate + 2 * l2) if abs(z) > l1 else 0

    A weight is computed anew from z, so its first step all but forgets its initial value. A rate of 0 changes nothing.
    The weight of a sparse feature that no batch has keeps its initial value, so start from zeros for a sparse model.

    Parameters
    ----------
    learning_rate : float
        The rate in the formula.
    learning_rate_power : float
        At most 0. -0.5 shrinks the steps as `Adagrad` does, and 0 keeps their rate.
    initial_accumulator_value : float
        The first v. It damps the steps until the squared gradients outweigh it. A loss that averages over a large batch
        has small gradients, and needs a value far below the default.
    l1_regularization_strength, l2_regularization_strength : float
        l1 and l2 in the formula. They weigh against the sum of all steps' gradients.
    l2_shrinkage_regularization_strength : float
        l2_shrinkage in the formula: an L2 penalty that is added to each step's gradient.
    learning_rate_schedule : LearningRateSchedule, optional
        Gives the rate of each step.

    Examples
    --------
    >>> layer = sdc.Linear(2, 1, with_bias=False, init_weight=[[0.0, 0.0]], init_grad_weight=[[4.0, 0.5]])
    >>> sdc.Ftrl(1, initial_accumulator_value=0, l1_regularization_strength=1).step(layer)
    >>> layer.weight.tolist()
    [[-0.75, 0.0]]
    """

    _kernel = _ftrl

    @with_bigdl_keywords
    def __init__(
        self,
        learning_rate: float = 1e-3,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        *,
        learning_rate_schedule: LearningRateSchedule | None = None,
    ) -> None:
        super().__init__(learning_rate, 0, learning_rate_schedule)
        self.learning_rate_power = self._checked("learning_rate_power", learning_rate_power, "(-inf, 0]")
        self.initial_accumulator_value = self._checked("initial_accumulator_value", initial_accumulator_value)
        self.l1_regularization_strength = self._checked("l1_regularization_strength", l1_regularization_strength)
        self.l2_regularization_strength = self._checked("l2_regularization_strength", l2_regularization_strength)
        self.l2_shrinkage_regularization_strength = self._checked(
            "l2_shrinkage_regularization_strength", l2_shrinkage_regularization_strength
        )

    def _settings(self, rate: float, steps: int) -> Settings:
        return (
            rate,
            -self.learning_rate_power,
            self.initial_accumulator_value,
            self.l1_regularization_strength,
            self.l2_regularization_strength,
            self.l2_shrinkage_regularization_strength,
        )

    def _state_count(self) -> int:
        return 2
