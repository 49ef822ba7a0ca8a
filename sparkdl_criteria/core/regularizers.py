"""Penalties on weights. As in BigDL they add to a gradient, and never to a loss."""

from typing import Any

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import Configurable


class L1L2Regularizer(Configurable):
    """Adds l1 * sign(w) + l2 * w, the derivative of l1 * |w| + l2 / 2 * w², once for each backward pass."""

    def __init__(self, l1: float, l2: float) -> None:
        self.l1 = checks.real_number(type(self).__name__, "l1", l1, "[0, inf)")
        self.l2 = checks.real_number(type(self).__name__, "l2", l2, "[0, inf)")

    def _grad(self, weight: np.ndarray) -> np.ndarray:
        slopes = self.l2 * weight if self.l2 else np.zeros_like(weight)
        if self.l1:
            slopes += self.l1 * np.sign(weight)
        return slopes


class L1Regularizer(L1L2Regularizer):
    """Adds l1 * sign(w)."""

    def __init__(self, l1: float) -> None:
        super().__init__(l1, 0.0)


class L2Regularizer(L1L2Regularizer):
    """Adds l2 * w."""

    def __init__(self, l2: float) -> None:
        super().__init__(0.0, l2)


Regularizer = L1L2Regularizer | None


def checked_regularizer(owner: str, name: str, value: Any) -> Regularizer:
    """An argument that must be a regulariser or None."""
    if not isinstance(value, Regularizer):
        raise TypeError(f"{owner}: {name} is {value!r:.60}, expected None or an instance such as L2Regularizer(1e-4)")
    return value
