"""The calls that every layer has."""

import abc
import inspect
import os
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from sparkdl_criteria.layers.parameters import Parameter, random_source
from sparkdl_criteria.runtime import checks
from sparkdl_criteria.runtime.hashing import derive
from sparkdl_criteria.runtime.sequences import Batch, Sequences, describe_shape, like, same_layout, values_of

AnyLayer = TypeVar("AnyLayer", bound="Layer")


class Context(NamedTuple):
    """What a layer is told about a pass beside the numbers in it."""

    #: Axis 0 is known to count samples, so the input is not one unbatched sample.
    batched: bool = False
    #: Other processes hold the rest of the batch. Weights then change only in `_settle`, and so stay alike.
    replicated: bool = False
    #: A backward pass may follow.
    remember: bool = True
    #: A random key for each sample, or None to draw from NumPy's global state.
    keys: np.ndarray | None = None

    def branch(self, number: int) -> "Context":
        """The context of a container's member, whose random draws must differ from those of the others."""
        return self if self.keys is None else self._replace(keys=derive(self.keys, number))


class _Pass(NamedTuple):
    """The latest `forward`. Input and output are kept for their shapes alone."""

    input: Batch
    output: Batch
    memo: Any


class Layer(abc.ABC):
    """A differentiable function of an array or of `Sequences`, perhaps with weights.

    Inputs are never written to and results belong to the caller. The output has the float type of the input.
    """

    #: Whether step t of the output belongs to step t of the input, in sequences of unchanged length.
    _keeps_steps: bool = True
    #: Whether the output at one step depends on the input at others.
    _mixes_steps: bool = False
    #: Whether training draws random numbers.
    _random: ClassVar[bool] = False
    _training = True
    _latest: _Pass | None = None

    def forward(self, input: Any) -> Any:
        """The output."""
        x = _batch(self._name, "input", input)
        self._latest = None
        y, memo = self._forward(x, Context())
        self._latest = _Pass(_outline(x), _outline(y), memo)
        return _unshared(y, x)

    def backward(self, input: Any, grad_output: Any) -> Any:
        """The gradient of the input of the latest `forward`. Those of the weights add up until they are zeroed."""
        x, latest = _batch(self._name, "input", input), self._latest
        if latest is None:
            raise ValueError(f"{self._name}: backward belongs to a forward pass; call forward(input) first")
        gradient = _batch(self._name, "grad_output", grad_output)
        for name, given, expected in (("input", x, latest.input), ("grad_output", gradient, latest.output)):
            if not same_layout(given, expected):
                raise ValueError(
                    f"{self._name}: {name} has shape {describe_shape(given)}, expected {describe_shape(expected)} "
                    f"{'and the lengths ' if isinstance(expected, Sequences) else ''}as in the latest forward"
                )
        gradient = like(gradient, values_of(gradient).astype(values_of(latest.output).dtype, copy=False))
        result = self._backward(x, latest.memo, gradient, True)
        if result is None:
            return like(x, np.zeros(values_of(x).shape, float_type(values_of(x).dtype, values_of(gradient).dtype)))
        return _unshared(result, gradient)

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

    def reset(self: AnyLayer, *, seed: int | None = None) -> AnyLayer:
        """Draw all weights anew, from `seed` or else from NumPy's global random state."""
        if seed is not None:
            seed = checks.whole_number(self._name, "seed", seed, 0)
        random = random_source() if seed is None else np.random.default_rng(seed)
        for parameter in self._parameters():
            parameter.reset(random)
        return self

    def training(self: AnyLayer, is_training: bool = True) -> AnyLayer:
        """Switch dropout on, as it is in a new layer, or off."""
        for member in self._members():
            member._training = checks.flag(self._name, "is_training", is_training)
        return self

    def evaluate(self: AnyLayer) -> AnyLayer:
        """The same as `training(False)`."""
        return self.training(False)

    def is_training(self) -> bool:
        """Whether dropout is on."""
        return self._training

    def save(self, path: str | os.PathLike[str], *, over_write: bool = True) -> None:
        """Write structure and weights to one file, which appears whole or not at all. `load` reads it."""
        from sparkdl_criteria.layers import model_file  # It imports every layer, and so this module.

        model_file.save(self, path, checks.flag(self._name, "over_write", over_write))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def __repr__(self) -> str:
        parameters = inspect.signature(type(self)).parameters
        changed = [f"{name}={value!r}" for name, value in self._settings().items() if value != parameters[name].default]
        return f"{self._name}({', '.join(changed)})"

    @abc.abstractmethod
    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        """The output, which may be `x` itself, and a memo for `_backward`. The layer itself keeps nothing."""

    @abc.abstractmethod
    def _backward(self, x: Batch, memo: Any, gradient: Batch, wanted: bool) -> Batch | None:
        """Add to the gradients of the weights. Return that of `x`, or None if it is 0 or not `wanted`."""

    def _settle(self) -> None:  # noqa: B027
        """Do what a replicated pass put off, now that the gradients of all replicas have been added up."""

    def _output_type(self, rank: int, dtype: np.dtype) -> tuple[int, np.dtype]:
        """The number of axes and the dtype of the output, which Spark must be told before there is any."""
        return rank, float_type(dtype, checks.FLOAT32)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments, weights apart."""
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if name not in ("init_weight", "init_bias")}

    def _children(self) -> list["Layer"]:
        return []

    def _own_parameters(self) -> list[Parameter]:
        return []

    def _members(self) -> Iterator["Layer"]:
        """This layer and all inside it. One that is used twice comes once."""
        seen, waiting = set(), [self]
        while waiting:
            if (layer := waiting.pop()) not in seen:
                seen.add(layer)
                yield layer
                waiting.extend(reversed(layer._children()))

    def _parameters(self) -> list[Parameter]:
        return [parameter for member in self._members() for parameter in member._own_parameters()]


def checked_layer(owner: str, name: str, value: Any) -> Layer:
    """An argument that must be a layer."""
    if not isinstance(value, Layer):
        raise TypeError(f"{owner}: {name} is {value!r:.80}, expected an instance of a layer, such as Sequential()")
    return value


def float_type(dtype: np.dtype, for_integers: np.dtype) -> np.dtype:
    """The type that a layer computes in."""
    return for_integers if dtype.kind != "f" else checks.FLOAT32 if dtype.itemsize <= 4 else checks.FLOAT64


def float_values(x: Batch, for_integers: np.dtype = checks.FLOAT32) -> np.ndarray:
    """The numbers of `x` in `float_type`."""
    values = values_of(x)
    return values.astype(float_type(values.dtype, for_integers), copy=False)


def has_features(x: Batch, context: Context) -> bool:
    """Whether the last axis is something other than the samples or the steps of sequences."""
    return values_of(x).ndim > (context.batched or isinstance(x, Sequences))


def _batch(owner: str, name: str, value: Any) -> Batch:
    return value if isinstance(value, Sequences) else checks.numeric(owner, name, value)


def _outline(batch: Batch) -> Batch:
    values = values_of(batch)
    return like(batch, np.broadcast_to(np.zeros((), values.dtype), values.shape))


def _unshared(result: Batch, given: Batch) -> Batch:
    return (
        like(result, values_of(result).copy()) if np.may_share_memory(values_of(result), values_of(given)) else result
    )
