"""What layers and criteria have in common: a tree of members, each of which may hold parameters and buffers."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import Configurable
from sparkdl_criteria.core.parameter import Buffer, Parameter, random_source

AnyTrainable = TypeVar("AnyTrainable", bound="Trainable")


class Trainable(Configurable):
    """Something that may have weights."""

    #: From `Layer.set_name`.
    _given_name = ""

    def get_weights(self) -> list[np.ndarray]:
        """Copies of all weights, layer by layer, a weight before its bias."""
        return [parameter.value.copy() for parameter in self._parameters()]

    def set_weights(self, weights: Iterable[ArrayLike]) -> None:
        """Replace all weights by copies of the given arrays.

        Parameters
        ----------
        weights : list of array-like
            In the order and the shapes of `get_weights`. float64 arrays make float64 weights, all others float32.
        """
        parameters, arrays = self._parameters(), list(weights)
        if len(arrays) != len(parameters):
            shapes = [parameter.shape for parameter in parameters]
            raise ValueError(
                f"{self._name}: set_weights got {len(arrays)} arrays, expected a list with shapes {shapes}"
            )
        checked = [parameter._checked(array) for parameter, array in zip(parameters, arrays, strict=True)]
        for parameter, array in zip(parameters, checked, strict=True):
            parameter._assign(array)

    def get_gradients(self) -> list[np.ndarray]:
        """Dense copies of the gradients of `get_weights`."""
        return [parameter._dense_grad() for parameter in self._parameters()]

    def zero_grad_parameters(self) -> None:
        """Set the gradients of all weights to 0."""
        for parameter in self._parameters():
            parameter._zero_grad()

    def reset(self: AnyTrainable, *, seed: int | None = None) -> AnyTrainable:
        """Draw the weights anew, and return this object.

        Those of a `TorchModule`, and a `Parameter` without an initialiser, stay as they are.

        Parameters
        ----------
        seed : int, optional
            The seed of the draw. By default it follows NumPy's global random state.
        """
        if seed is not None:
            seed = checks.whole_number(self._name, "seed", seed, 0)
        random = random_source() if seed is None else np.random.default_rng(seed)
        for parameter in self._parameters():
            parameter._reset(random, seed is not None)
        return self

    def _child_members(self) -> Sequence[Any]:
        """The layers directly inside a layer, or the criteria directly inside a criterion."""
        return ()

    def _local_parameters(self) -> list[Parameter]:
        """The parameters of this object, without those of its children."""
        return []

    def _local_buffers(self) -> list[Buffer]:
        """The buffers of this object, without those of its children."""
        return []

    def _local_state(self) -> dict[str, Buffer]:
        """The local parameters and buffers, by their names in a file. One array may have several names."""
        return {array._name: array for array in (*self._local_parameters(), *self._local_buffers())}

    def _stored_options(self) -> dict[str, Any]:
        """Of a layer that holds user code, the attributes that a file keeps. They are JSON."""
        return {}

    def _foreign_code(self) -> str | None:
        """A text that changes with the structure of another framework's model inside this object, if there is one."""
        return None

    def _parameter_holders(self) -> dict[str, "Trainable"]:
        """By attribute, the layers through which a user reaches `_local_parameters`, if there are any."""
        return {}

    def _members(self) -> list[Any]:
        """This object and all inside it, outer ones first. One that is used twice comes once."""
        found, waiting = {id(self): self}, [*reversed(self._child_members())]
        while waiting:
            if id(member := waiting.pop()) not in found:
                found[id(member)] = member
                waiting.extend(reversed(member._child_members()))
        return list(found.values())

    def _parameters(self) -> list[Parameter]:
        """The parameters of all members, each once."""
        return list(dict.fromkeys(parameter for member in self._members() for parameter in member._local_parameters()))

    def _all_buffers(self) -> list[Buffer]:
        """The buffers of all members, each once."""
        return list(dict.fromkeys(buffer for member in self._members() for buffer in member._local_buffers()))


Trainables = Trainable | Sequence[Trainable]


def parameters_of(owner: str, model: Trainables) -> list[Parameter]:
    """The parameters of a layer, a criterion or a list of them, each once."""
    members: Sequence[Any] = model if isinstance(model, list | tuple) else [model]
    if not all(isinstance(member, Trainable) for member in members):
        raise TypeError(
            f"{owner}: model is {model!r:.80}, expected an instance of a layer, such as Sequential(), "
            "or a list of layers and criteria"
        )
    return list(dict.fromkeys(parameter for member in members for parameter in member._parameters()))
