"""The arrays that layers and criteria hold: parameters, which are trained, and buffers, which are only saved."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.regularizers import Regularizer

Initialiser = Callable[[np.random.Generator, tuple[int, ...], DTypeLike], np.ndarray]


def checked_weights(owner: str, name: str, value: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """A copy of a user's array in `shape`. float64 stays float64, and all else becomes float32."""
    array = checks.numeric(owner, name, value)
    if not checks.same_squeezed_shape(array.shape, shape):
        raise ValueError(f"{owner}: {name} has shape {array.shape}, expected {shape}")
    return array.reshape(shape).astype(np.float64 if array.dtype.kind == "f" and array.itemsize > 4 else np.float32)


class Buffer:
    """A contiguous float array of a fixed shape, such as a running mean. Files hold it, and no optimizer sees it.

    `owner` is the name of the class that holds it, for messages.
    """

    value: np.ndarray

    def __init__(self, owner: str, name: str, value: np.ndarray) -> None:
        self.owner, self.name, self.shape, self.value = owner, name, value.shape, value

    def checked(self, value: ArrayLike) -> np.ndarray:
        """A copy of a user's array, fit for `assign`."""
        return checked_weights(self.owner, self.name, value, self.shape)

    def assign(self, value: np.ndarray) -> None:
        """Replace the value by an array from `checked`."""
        self.value = value


class Parameter(Buffer):
    """A trained array and its gradient, which is allocated when first needed.

    It starts as a copy of `given`, or if that is None as a random draw from `initialiser`.
    """

    #: If true, backward passes leave the gradient alone.
    frozen = False
    regularizer: Regularizer = None

    def __init__(
        self, owner: str, name: str, shape: tuple[int, ...], initialiser: Initialiser, given: ArrayLike | None = None
    ) -> None:
        self.owner, self.name, self.shape, self._initialiser = owner, name, shape, initialiser
        self._grad: Any = None
        self.value = initialiser(random_source(), shape, np.float32) if given is None else self.checked(given)
        #: The value is a random draw without a seed, so a checkpoint of a run that drew another one may replace it.
        self.unseeded = given is None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_grad": self._grad if self._grad is not None and self.grad_values.any() else None}

    @property
    def grad(self) -> Any:
        """The sum of all backward passes since `zero_grad`: an array, or for an embedding a `RowGradient`."""
        if self._grad is None:
            self._grad = self._new_grad()
        return self._grad

    @property
    def grad_values(self) -> np.ndarray:
        """A view of the part of the gradient that can differ from 0."""
        return self.grad

    def zero_grad(self) -> None:
        """Set the gradient to 0."""
        if self._grad is not None:
            self._grad[...] = 0

    def regularize(self) -> None:
        """Add the regulariser's part to the gradient."""
        if self.regularizer is not None and not self.frozen:
            self.grad_values[...] += self.regularizer._grad(self.value)

    def assign(self, value: np.ndarray) -> None:
        """Replace the value by an array from `checked`. A change of dtype discards the gradient."""
        if value.dtype != self.value.dtype:
            self._grad = None
        self.value, self.unseeded = value, False

    def reset(self, random: np.random.Generator, seeded: bool) -> None:
        """Draw new initial values."""
        self.value, self.unseeded = self._initialiser(random, self.shape, self.value.dtype), not seeded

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
