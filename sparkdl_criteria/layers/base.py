"""The calls that every layer has."""

import abc
import dataclasses
import inspect
import os
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.hashing import derive
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.core.sequences import Batch, Sequences, like, same_layout, values_of
from sparkdl_criteria.core.tables import converted, is_table, leaves, map_arrays, map_leaves, shapes_of
from sparkdl_criteria.core.trainable import Trainable

AnyLayer = TypeVar("AnyLayer", bound="Layer")
_INITIAL_ARRAYS = ("init_weight", "init_bias", "init_grad")
_NOTHING = bytes(16)
#: The note of a layer whose output has zeros that stand for padding.
PADDED = object()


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
    #: How many times each sample counts, or None for once.
    weights: np.ndarray | None = None
    #: What layers of this pass left for later ones, as max pooling does for its unpooling. `_call` starts it.
    notes: Any = None

    def branch(self, number: int) -> "Context":
        """The context of a container's member, whose random draws must differ from those of the others."""
        return self if self.keys is None else self._replace(keys=derive(self.keys, number))


@dataclasses.dataclass(frozen=True)
class Kind:
    """The number of axes, that of the samples included, and the dtype of an array that does not exist yet."""

    rank: int
    dtype: np.dtype


class _Pass(NamedTuple):
    """The latest `forward`. Input and output are kept for their shapes alone."""

    input: Any
    output: Any
    memo: Any


class Layer(Trainable, abc.ABC):
    """A differentiable function of an array, `Sequences` or a list of them, perhaps with weights.

    Inputs are never written to and results belong to the caller. The output has the float type of the input.
    """

    #: Whether step t of the output belongs to step t of the input, in sequences of unchanged length.
    _keeps_steps: bool = True
    #: Whether all steps of a sequence become one output.
    _pools_steps: bool = False
    #: Whether the output at one step depends on the input at others.
    _mixes_steps: bool = False
    #: Whether training draws random numbers.
    _random: bool = False
    #: Whether the input may be a table.
    _takes_tables: bool = False
    _training = True
    _latest: _Pass | None = None
    #: What this layer added to `Context.notes` in the latest `forward` of itself or of a container around it.
    _note: Any = None

    def forward(self, input: Any) -> Any:
        """The output."""
        x, context = self._checked("input", input, self._takes_tables), Context(notes={})
        self._latest = None
        y, memo = self._call(x, context)
        for layer, note in context.notes.items():
            layer._note = note
        self._latest = _Pass(_outline(x), _outline(y), memo)
        return _unshared(y, x)

    def backward(self, input: Any, grad_output: Any) -> Any:
        """The gradient of the input of the latest `forward`. Those of the weights add up until they are zeroed."""
        x, latest = self._checked("input", input, self._takes_tables), self._latest
        if latest is None:
            raise ValueError(f"{self._name}: backward belongs to a forward pass; call forward(input) first")
        gradient = self._checked("grad_output", grad_output, isinstance(latest.output, list))
        for name, given, expected in (("input", x, latest.input), ("grad_output", gradient, latest.output)):
            if not same_form(given, expected):
                raise ValueError(
                    f"{self._name}: {name} has shape {shapes_of(given)}, expected {shapes_of(expected)} "
                    f"{'and the lengths ' if isinstance(expected, Sequences) else ''}as in the latest forward"
                )
        gradient = map_leaves(in_type_of, gradient, latest.output)
        result = self._backward(x, latest.memo, gradient, True)
        self._finish_backward(replicated=False)
        return _unshared(with_zeros(result, x, values_of(leaves(gradient)[0]).dtype), gradient)

    def training(self: AnyLayer, is_training: bool = True) -> AnyLayer:
        """Switch to training, as in a new layer, or out of it: dropout is on, and max pooling keeps its `indices`."""
        for member in self._members():
            member._training = checks.flag(self._name, "is_training", is_training)
        return self

    def evaluate(self: AnyLayer) -> AnyLayer:
        """The same as `training(False)`."""
        return self.training(False)

    def is_training(self) -> bool:
        """Whether the layer is in training mode."""
        return self._training

    def save(self, path: str | os.PathLike[str], *, over_write: bool = True) -> None:
        """Write structure and weights to one file, which appears whole or not at all. `load` reads it."""
        from sparkdl_criteria.io import model_file

        model_file.save(self, path, checks.flag(self._name, "over_write", over_write))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None, "_note": None}

    def __repr__(self) -> str:
        parameters = inspect.signature(type(self)).parameters
        changed = [f"{name}={value!r}" for name, value in self._settings().items() if value != parameters[name].default]
        return f"{self._name}({', '.join(changed)})"

    def _call(self, x: Any, context: Context) -> tuple[Any, Any]:
        """`_forward`, for callers outside the layer."""
        self._admit(x)
        return self._forward(x, context._replace(notes={}) if context.notes is None else context)

    @abc.abstractmethod
    def _forward(self, x: Any, context: Context) -> tuple[Any, Any]:
        """The output, which may be `x` itself, and a memo for `_backward`. The layer itself keeps nothing."""

    @abc.abstractmethod
    def _backward(self, x: Any, memo: Any, gradient: Any, wanted: bool) -> Any:
        """Add to the gradients of the weights. Return that of `x`, with None for all that is 0 or not `wanted`."""

    def _finish_backward(self, replicated: bool) -> None:
        """Do what is done once for the whole batch. If `replicated`, all replicas' gradients have been added up."""
        for member in self._members():
            member._settle(replicated)
            for parameter in member._own_parameters():
                parameter.regularize()

    def _settle(self, replicated: bool) -> None:
        """This layer's own part of `_finish_backward`."""

    def _output_kind(self, kind: Any) -> Any:
        """The `Kind` of the output, or a table of them, which Spark must be told before there is any."""
        self._admit(kind)
        return self._kind_after(kind)

    def _kind_after(self, kind: Any) -> Any:
        return Kind(kind.rank, float_type(kind.dtype, checks.FLOAT32))

    def _admit(self, x: Any) -> None:
        if isinstance(x, list) and not self._takes_tables:
            raise TypeError(
                f"{self._name}: input is a table of {len(x)}, expected one array; "
                "merge the members with JoinTable or CAddTable, or give each its own layer in a ParallelTable"
            )

    def _checked(self, name: str, value: Any, may_be_table: bool) -> Any:
        """A user's argument. Where no table can be meant, a list of arrays is the rows of one."""
        if isinstance(value, Sequences) or (may_be_table and is_table(value)):
            return converted(self._name, name, value, checks.numeric)
        return checks.numeric(self._name, name, value)

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments, weights apart."""
        names = inspect.signature(type(self)).parameters
        return {name: getattr(self, name) for name in names if not name.startswith(_INITIAL_ARRAYS)}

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


def in_type_of(gradient: Batch, x: Batch) -> Batch:
    """`gradient` in the float type of `x`."""
    values = values_of(gradient)
    dtype = float_type(values_of(x).dtype, float_type(values.dtype, checks.FLOAT32))
    return like(gradient, values.astype(dtype, copy=False))


def same_form(first: Any, second: Any) -> bool:
    """Whether two arrays, `Sequences` or tables have the same members, shapes and lengths."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_form, first, second))
    return same_layout(first, second)


def with_zeros(gradient: Any, x: Any, for_integers: np.dtype) -> Any:
    """The gradient of `x` from `_backward`, with zeros in place of each None."""
    if gradient is None:
        return map_arrays(lambda array: np.zeros(array.shape, float_type(array.dtype, for_integers)), x)
    if isinstance(gradient, list):
        return [with_zeros(own, member, for_integers) for own, member in zip(gradient, x, strict=True)]
    return gradient


def _outline(tree: Any) -> Any:
    return map_arrays(lambda array: np.ndarray(array.shape, array.dtype, _NOTHING, 0, (0,) * array.ndim), tree)


def _unshared(result: Any, given: Any) -> Any:
    """`result`, in arrays that overlap neither those of `given` nor each other."""
    if isinstance(result, np.ndarray) and isinstance(given, np.ndarray):
        return result.copy() if np.may_share_memory(result, given) else result
    taken = [values_of(batch) for batch in leaves(given)]

    def own(array: np.ndarray) -> np.ndarray:
        taken.append(array.copy() if any(np.may_share_memory(array, other) for other in taken) else array)
        return taken[-1]

    return map_arrays(own, result)
