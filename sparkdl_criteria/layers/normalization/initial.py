"""The first weight and bias of a normalisation, which change nothing."""

import numpy as np
from numpy.typing import DTypeLike


def ones(random: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An `Initialiser`."""
    return np.ones(shape, dtype)


def zeros(random: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An `Initialiser`."""
    return np.zeros(shape, dtype)
