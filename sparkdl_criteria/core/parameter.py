"""The arrays that layers and criteria hold: parameters, which are trained, and buffers, which are only saved."""

import enum
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.core.regularizers import Regularizer

Initialiser = Callable[[np.random.Generator, tuple[int, ...], DTypeLike], np.ndarray]
AnyParameter = TypeVar("AnyParameter", bound="Parameter")


def checked_weights(owner: str, name: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """A copy of a user's array in `shape`. float64 stays float64, and all else becomes float32."""
    array = checks.numeric(owner, name, value)
    if not checks.same_squeezed_shape(array.shape, shape):
        raise ValueError(f"{owner}: {name} has shape {array.shape}, expected {shape}")
    return array.reshape(shape).astype(np.float64 if array.dtype.kind == "f" and array.itemsize > 4 else np.float32)


class GradForm(enum.IntEnum):
    """How a parameter holds its gradient. The sum of several gradients has the highest of their forms."""

    #: The parameter is frozen, or no backward pass has reached it. As in PyTorch, optimizers then skip it.
    ABSENT = 0
    ROWS = 1
    DENSE = 2


class Buffer:
    """An array that is saved with a layer but not trained, such as a running mean.

    A `Layer` finds the buffers among its attributes. In `fit`, all workers must give a buffer the same value: compute
    it with `context.collective`.

    Parameters
    ----------
    value : array-like
        The first value, which is copied. It fixes the shape and the dtype.

    Examples
    --------
    >>> calls = sdc.Buffer(0)
    >>> calls.value += 1
    >>> calls.value
    array(1)
    """

    #: For messages: the class that holds the array, and its name there.
    _owner, _name = "", "value"
    #: Whether the value is a random draw without a seed, so that a checkpoint of a run that drew another may replace
    #: it. None if the user's code made the value.
    _unseeded: bool | None = None

    def __init__(self, value: ArrayLike) -> None:
        array = checks.numeric(type(self).__name__, "value", value)
        self._value = checked_weights("", "", array, array.shape) if array.dtype.kind == "f" else array.copy()

    @property
    def value(self) -> np.ndarray:
        """The array itself, not a copy. An assignment writes into it."""
        return self._value

    @value.setter
    def value(self, value: ArrayLike) -> None:
        if value is not self._value:
            self.value[...] = self._checked(value)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `value`."""
        return self.value.shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value.dtype} of shape {self.shape})"

    def _checked(self, value: ArrayLike) -> np.ndarray:
        """A copy of a user's array, fit for `_assign`."""
        owner = self._owner or type(self).__name__
        array = checked_weights(owner, self._name, value, self.shape)
        if self.value.dtype.kind == "f":
            return array
        if (array != np.floor(array)).any():
            raise ValueError(f"{owner}: {self._name} holds {self.value.dtype}, but got fractions; make it of floats")
        return np.array(value, self.value.dtype).reshape(self.shape)

    def _assign(self, value: np.ndarray) -> None:
        """Replace the value by an array from `_checked`, whose float type may be another."""
        self._value = value


class Parameter(Buffer):
    """A trained array and its gradient. A `Layer` finds the parameters among its attributes.

    Parameters
    ----------
    value : array-like
        The first value, which is copied. float64 stays float64, and all else becomes float32.
    initialiser : callable, optional
        Gives a new value to `Layer.reset`, when called with a `numpy.random.Generator`, the shape and the dtype.
        Without one, `reset` leaves the value as it is.

    Attributes
    ----------
    frozen : bool
        Whether optimizers leave the value alone. `Layer.freeze` sets it. A layer need not compute a frozen gradient.

    Examples
    --------
    >>> weight = sdc.Parameter([1.0, 2.0])
    >>> weight.grad += 0.5 * weight.value
    >>> weight.grad
    array([0.5, 1. ])
    """

    frozen = False
    _rate_scale = 1.0
    _regularizer: Regularizer = None
    #: Whether `_grad_form` is the same on all workers of a run.
    _has_fixed_form = True
    #: Whether a step may leave out the rows without a gradient, with their state in the optimizer.
    _has_sparse_updates = False
    #: Allocated when first needed.
    _grad: Any = None

    def __init__(self, value: ArrayLike, initialiser: Initialiser | None = None) -> None:
        if not (initialiser is None or callable(initialiser)):
            raise TypeError(f"Parameter: initialiser is {initialiser!r:.60}, expected a function or None")
        array = checks.numeric("Parameter", "value", value)
        self._value, self._initialiser = checked_weights("", "", array, array.shape), initialiser

    @classmethod
    def _drawn(
        cls: type[AnyParameter],
        owner: str,
        name: str,
        shape: tuple[int, ...],
        initialiser: Initialiser,
        given: ArrayLike | None = None,
    ) -> AnyParameter:
        """A parameter of a built-in layer: a copy of `given`, or if that is None a random draw."""
        parameter = cls((), initialiser)
        parameter._owner, parameter._name, parameter._unseeded = owner, name, given is None
        parameter._value = (
            initialiser(random_source(), shape, np.float32)
            if given is None
            else checked_weights(owner, name, given, shape)
        )
        return parameter

    @classmethod
    def _from(cls: type[AnyParameter], other: "Parameter") -> AnyParameter:
        """A parameter of this class, with the memory and the settings of `other` and no gradient."""
        parameter = cls.__new__(cls)
        vars(parameter).update(vars(other), _grad=None)
        return parameter

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_grad": self._grad if self._grad is not None and self._grad_values.any() else None}

    @property
    def grad(self) -> Any:
        """The sum of the gradients since `zero_grad_parameters`, in the shape of `value`. Add to it with `+=`."""
        if self._grad is None:
            self._grad = self._new_grad()
        return self._grad

    @grad.setter
    def grad(self, grad: ArrayLike) -> None:
        if grad is not self._grad:
            self.grad[...] = checked_weights(self._owner or "Parameter", f"{self._name}.grad", grad, self.shape)

    @property
    def _grad_values(self) -> np.ndarray:
        """A view of the part of the gradient that can differ from 0."""
        return self.grad

    @property
    def _grad_form(self) -> GradForm:
        return GradForm.ABSENT if self.frozen else GradForm.DENSE

    @property
    def _grad_rows(self) -> np.ndarray:
        """In the form `ROWS`, the rows of `value` that `_grad_values` belong to, each once."""
        raise NotImplementedError

    @property
    def _grad_shape(self) -> tuple[int, ...]:
        """The shape of the matrix whose rows `_grad_rows` counts."""
        return self.shape

    def _grad_slices(self) -> tuple[np.ndarray, int]:
        """In the form `ROWS`, which equal slices of the flat value `_grad_values` belong to, and their size."""
        return self._grad_rows, self.shape[1]

    def _take_rows(self) -> Message:
        """In the form `ROWS`, remove the gradient and return its "rows", "values" and whatever `_add_rows` needs."""
        raise NotImplementedError

    def _add_rows(self, part: Message) -> None:
        """Add a result of `_take_rows`, whose rows the caller has checked."""
        raise NotImplementedError

    def _share_value(self, memo: dict[int, object]) -> None:
        """Make a deep copy with this `memo` use the memory of the value. It gets a gradient of its own."""
        memo[id(self._value)] = self._value

    def _follow(self, original: "Parameter") -> None:
        """As such a copy, use the memory that the original has now."""
        self._value = original._value

    def _dense_grad(self) -> np.ndarray:
        """A copy of the gradient as an array."""
        if self._grad_form is not GradForm.ROWS:
            return np.array(self.grad)
        dense = np.zeros(self.shape, self.value.dtype)
        dense[self._grad_rows] = self._grad_values
        return dense

    def _add_dense(self, grad: np.ndarray) -> None:
        """Add to the gradient an array in the shape of the value."""
        self._grad_values[...] += grad

    def _zero_grad(self) -> None:
        if self._grad is not None:
            self._grad[...] = 0

    def _finish_grad(self) -> None:
        """Add the regulariser's part to the gradient, or discard what a user's layer has added to a frozen one."""
        if self.frozen:
            self._zero_grad()
        elif self._regularizer is not None:
            self._grad_values[...] += self._regularizer._grad(self.value)

    def _assign(self, value: np.ndarray) -> None:
        if value.dtype != self.value.dtype:
            self._grad = None
        self._value = value
        self._mark_changed()

    def _mark_changed(self) -> None:
        """The value is no longer the first draw."""
        if self._unseeded:
            self._unseeded = False

    def _reset(self, random: np.random.Generator, seeded: bool) -> None:
        if self._initialiser is not None:
            drawn = self._checked(self._initialiser(random, self.shape, self.value.dtype))
            self._value, self._unseeded = drawn.astype(self.value.dtype, copy=False), not seeded

    def _new_grad(self) -> object:
        return np.zeros(self.shape, self.value.dtype)


def random_source() -> np.random.Generator:
    """A generator that follows `np.random.seed`."""
    return np.random.default_rng(np.random.randint(1 << 62, dtype=np.int64))


def uniform(bound: float, random: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An `Initialiser` once given its bound."""
    return random.uniform(-bound, bound, shape).astype(dtype)


def standard_normal(random: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An `Initialiser`."""
    return random.standard_normal(shape, np.dtype(dtype))  # type: ignore[arg-type]
