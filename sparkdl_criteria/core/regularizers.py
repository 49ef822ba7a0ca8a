"""Penalties on weights. As in BigDL they add to a gradient, and never to a loss."""

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import Configurable, config_repr


class L1L2Regularizer(Configurable):
    """Adds l1 * sign(w) + l2 * w to the gradient of a weight w, once for each backward pass.

    That is the derivative of l1 * |w| + l2 / 2 * w². As in BigDL, the penalty is not added to the loss.

    Parameters
    ----------
    l1, l2 : float
        The strengths of the two penalties, at least 0.

    Examples
    --------
    >>> layer = sdc.Linear(2, 1, with_bias=False, wRegularizer=sdc.L1L2Regularizer(1, 0.5), init_weight=[[3.0, -4.0]])
    >>> _ = layer.backward(np.zeros(2), layer.forward(np.zeros(2)))
    >>> layer.get_gradients()
    [array([[ 2.5, -3. ]])]
    """

    def __init__(self, l1: float, l2: float) -> None:
        self.l1 = checks.real_number(self._name, "l1", l1, "[0, inf)")
        self.l2 = checks.real_number(self._name, "l2", l2, "[0, inf)")

    __repr__ = config_repr

    def _grad(self, weight: np.ndarray) -> np.ndarray:
        grad = self.l2 * weight if self.l2 else np.zeros_like(weight)
        if self.l1:
            grad += self.l1 * np.sign(weight)
        return grad


class L1Regularizer(L1L2Regularizer):
    """Adds l1 * sign(w) to the gradient of a weight w, once for each backward pass.

    Parameters
    ----------
    l1 : float
        The strength, at least 0.

    Examples
    --------
    >>> layer = sdc.Linear(2, 1, with_bias=False, wRegularizer=sdc.L1Regularizer(0.5), init_weight=[[3.0, -4.0]])
    >>> _ = layer.backward(np.zeros(2), layer.forward(np.zeros(2)))
    >>> layer.get_gradients()
    [array([[ 0.5, -0.5]])]
    """

    def __init__(self, l1: float) -> None:
        super().__init__(l1, 0.0)


class L2Regularizer(L1L2Regularizer):
    """Adds l2 * w to the gradient of a weight w, once for each backward pass.

    Parameters
    ----------
    l2 : float
        The strength, at least 0.

    Examples
    --------
    >>> layer = sdc.Linear(2, 1, with_bias=False, wRegularizer=sdc.L2Regularizer(0.5), init_weight=[[3.0, -4.0]])
    >>> _ = layer.backward(np.zeros(2), layer.forward(np.zeros(2)))
    >>> layer.get_gradients()
    [array([[ 1.5, -2. ]])]
    """

    def __init__(self, l2: float) -> None:
        super().__init__(0.0, l2)


Regularizer = L1L2Regularizer | None


def checked_regularizer(owner: str, name: str, value: object) -> Regularizer:
    """An argument that must be a regulariser or None."""
    if not isinstance(value, Regularizer):
        raise TypeError(f"{owner}: {name} is {value!r:.60}, expected None or an instance such as L2Regularizer(1e-4)")
    return value
