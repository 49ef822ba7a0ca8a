"""The calls on weights that layers share with criteria."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.parameter import Parameter, random_source

AnyTrainable = TypeVar("AnyTrainable", bound="Trainable")


class Trainable:
    """Something that may have weights."""

    def get_weights(self) -> list[np.ndarray]:
        """Copies of all weights, layer by layer, a weight before its bias."""
        return [parameter.value.copy() for parameter in self._parameters()]

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Copy in arrays ordered as by `get_weights`. float64 arrays make float64 weights, others float32."""
        parameters, arrays = self._parameters(), list(weights)
        if len(arrays) != len(parameters):
            shapes = [parameter.shape for parameter in parameters]
            raise ValueError(
                f"{self._name}: set_weights got {len(arrays)} arrays, expected a list with shapes {shapes}"
            )
        checked = list(map(Parameter.checked, parameters, arrays))
        for parameter, array in zip(parameters, checked, strict=True):
            parameter.adopt(array)

    def get_gradients(self) -> list[np.ndarray]:
        """Dense copies of the gradients of `get_weights`."""
        return [np.array(parameter.gradient) for parameter in self._parameters()]

    def zero_grad_parameters(self) -> None:
        """Set the gradients of all weights to 0."""
        for parameter in self._parameters():
            parameter.zero_gradient()

    def reset(self: AnyTrainable, *, seed: int | None = None) -> AnyTrainable:
        """Draw all weights anew, from `seed` or else from NumPy's global random state."""
        if seed is not None:
            seed = checks.whole_number(self._name, "seed", seed, 0)
        random = random_source() if seed is None else np.random.default_rng(seed)
        for parameter in self._parameters():
            parameter.reset(random, seed is not None)
        return self

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _parameters(self) -> list[Parameter]:
        """Each once."""
        raise NotImplementedError


Trainables = Trainable | Sequence[Trainable]


def parameters_of(owner: str, model: Any) -> list[Parameter]:
    """The parameters of a layer, a criterion or a list of them, each once."""
    members = model if isinstance(model, list | tuple) else [model]
    if not all(isinstance(member, Trainable) for member in members):
        raise TypeError(
            f"{owner}: model is {model!r:.80}, expected an instance of a layer, such as Sequential(), "
            "or a list of layers and criteria"
        )
    return list(dict.fromkeys(parameter for member in members for parameter in member._parameters()))
