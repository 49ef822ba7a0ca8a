"""The layer contract: the calls that every layer has, and the two methods that a layer defines."""

import abc
import dataclasses
import os
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import config_repr
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, like, same_layout, values_of
from sparkdl_criteria.core.tables import (
    Activity,
    ActivityLike,
    converted,
    is_table,
    leaves,
    map_arrays,
    map_leaves,
    shapes_of,
)
from sparkdl_criteria.core.trainable import Trainable
from sparkdl_criteria.io import model_file

AnyLayer = TypeVar("AnyLayer", bound="Layer")
_ZERO_BYTES = bytes(16)
#: The note of a layer whose output has zeros that stand for padding.
PADDED = object()


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """The number of axes, the batch axis included, and the dtype of an array that does not exist yet."""

    rank: int
    dtype: np.dtype


class _LatestPass(NamedTuple):
    """The latest `forward`. Input and output are kept for their shapes alone."""

    input: Any
    output: Any
    saved: Any


class Layer(Trainable, abc.ABC):
    """The base of all layers: a differentiable function of an array, `Sequences` or a list of them.

    Inputs are never written to and results belong to the caller. The output has the float type of the input.

    Examples
    --------
    >>> layer, x = sdc.Linear(2, 1, init_weight=[[3.0, 4.0]], init_bias=[0.5]), np.ones((1, 2))
    >>> layer.forward(x)
    array([[7.5]])
    >>> layer.backward(x, np.ones((1, 1)))
    array([[3., 4.]])
    >>> layer.get_gradients()
    [array([[1., 1.]]), array([1.])]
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
    _by_reference = True
    _training = True
    _latest: _LatestPass | None = None
    #: What this layer added to `Context.notes` in the latest `forward` of itself or of a container around it.
    _note: Any = None

    def forward(self, input: ActivityLike) -> Any:
        """The output of the layer.

        Parameters
        ----------
        input : array-like, Sequences, or a list of them
            In the shape that the class states.
        """
        x, context = self._checked("input", input, self._takes_tables), Context(notes={})
        self._latest = None
        y, saved = self._call(x, context)
        for layer, note in context.notes.items():
            layer._note = note
        self._latest = _LatestPass(_shapes_only(x), _shapes_only(y), saved)
        return _unshared(y, x)

    def backward(self, input: ActivityLike, grad_output: ActivityLike) -> Any:
        """The gradient of the input. The gradients of the weights add up until `zero_grad_parameters`.

        Parameters
        ----------
        input : array-like, Sequences, or a list of them
            The input of the latest `forward`.
        grad_output : array-like, Sequences, or a list of them
            The gradient of the loss in the output, in the output's shape.
        """
        x, latest = self._checked("input", input, self._takes_tables), self._latest
        if latest is None:
            raise ValueError(f"{self._name}: backward belongs to a forward pass; call forward(input) first")
        grad = self._checked("grad_output", grad_output, isinstance(latest.output, list))
        for name, given, expected in (("input", x, latest.input), ("grad_output", grad, latest.output)):
            if not same_form(given, expected):
                raise ValueError(
                    f"{self._name}: {name} has shape {shapes_of(given)}, expected {shapes_of(expected)} "
                    f"{'and the lengths ' if isinstance(expected, Sequences) else ''}as in the latest forward"
                )
        grad = map_leaves(in_type_of, grad, latest.output)
        result = self._backward(x, latest.saved, grad, True)
        self._finish_backward(replicated=False)
        return _unshared(with_zeros(result, x, values_of(leaves(grad)[0]).dtype), grad)

    def training(self: AnyLayer, is_training: bool = True) -> AnyLayer:
        """Switch training mode on or off, and return this layer. A new layer is in training mode.

        Parameters
        ----------
        is_training : bool, default True
            In training mode dropout is on, and max pooling keeps its `indices`.
        """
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
        """Write structure and weights to one file, which appears whole or not at all. `load` reads it.

        Parameters
        ----------
        path : str or path-like
            A file on a local or mounted disk. Missing folders are made.
        over_write : bool, default True
            Whether an existing file is replaced.
        """
        model_file.save(self, path, checks.flag(self._name, "over_write", over_write))

    __repr__ = config_repr

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None, "_note": None}

    def _call(self, x: Activity, context: Context) -> tuple[Any, Any]:
        """Check the input and run `_forward`. Containers and the training step call this."""
        self._check_nesting(x)
        return self._forward(x, context._replace(notes={}) if context.notes is None else context)

    # Any, so that a layer can narrow the types to those that it takes.
    @abc.abstractmethod
    def _forward(self, x: Any, context: Context) -> tuple[Any, Any]:
        """The output, which may be `x` itself, and whatever `_backward` needs saved. The layer itself keeps nothing."""

    @abc.abstractmethod
    def _backward(self, x: Any, saved: Any, grad_output: Any, needs_input_grad: bool) -> Any:
        """Add to the weights' gradients, and return that of `x`, or None where it is 0 or not needed."""

    def _finish_backward(self, replicated: bool) -> None:
        """Do what is done once for the whole batch. If `replicated`, all replicas' gradients have been added up."""
        for member in self._members():
            member._finalize_grad(replicated)
            for parameter in member._local_parameters():
                parameter.regularize()

    def _finalize_grad(self, replicated: bool) -> None:
        """This layer's part of `_finish_backward`, without its children."""

    def _output_spec(self, spec: Any) -> Any:
        """The `ArraySpec` of the output, or a table of them. Spark needs it for the schema, before any row is run."""
        self._check_nesting(spec)
        return self._infer_output(spec)

    def _infer_output(self, spec: Any) -> Any:
        return ArraySpec(spec.rank, float_type(spec.dtype, checks.FLOAT32))

    def _check_nesting(self, x: Any) -> None:
        """Refuse an input, or its `ArraySpec`, that has the wrong nesting."""
        if isinstance(x, list) and not self._takes_tables:
            raise TypeError(
                f"{self._name}: input is a table of {len(x)}, expected one array; "
                "merge the members with JoinTable or CAddTable, or give each its own layer in a ParallelTable"
            )

    def _checked(self, name: str, value: object, may_be_table: bool) -> Any:
        """A user's argument. Where no table can be meant, a list of arrays is the rows of one."""
        if isinstance(value, Sequences) or (may_be_table and is_table(value)):
            return converted(self._name, name, value, checks.numeric)
        return checks.numeric(self._name, name, value)


def load(path: str | os.PathLike[str]) -> Layer:
    """Read a model that `Layer.save` wrote, or the model in a checkpoint. Nothing in the file is run.

    Parameters
    ----------
    path : str or path-like
        A file on a local or mounted disk.

    Returns
    -------
    Layer
        The model, in evaluation mode.

    Examples
    --------
    >>> sdc.Linear(3, 2).save("model.safetensors")
    >>> sdc.load("model.safetensors")
    Linear(input_size=3, output_size=2)
    """
    return model_file.load(path).evaluate()


def checked_layer(owner: str, name: str, value: object) -> Layer:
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


def in_type_of(grad: Batch, x: Batch) -> Batch:
    """`grad` in the float type of `x`."""
    values = values_of(grad)
    dtype = float_type(values_of(x).dtype, float_type(values.dtype, checks.FLOAT32))
    return like(grad, values.astype(dtype, copy=False))


def same_form(first: Any, second: Activity) -> bool:
    """Whether two arrays, `Sequences` or tables have the same members, shapes and lengths."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_form, first, second))
    return isinstance(second, np.ndarray | Sequences) and same_layout(first, second)


def with_zeros(grad: object, x: Any, for_integers: np.dtype) -> Any:
    """The gradient of `x` from `_backward`, with zeros in place of each None."""
    if grad is None:
        return map_arrays(lambda array: np.zeros(array.shape, float_type(array.dtype, for_integers)), x)
    if isinstance(grad, list):
        return [with_zeros(part, member, for_integers) for part, member in zip(grad, x, strict=True)]
    return grad


def _shapes_only(activity: Activity) -> Any:
    """The same shapes and dtypes, in arrays that take no memory."""
    return map_arrays(lambda array: np.ndarray(array.shape, array.dtype, _ZERO_BYTES, 0, (0,) * array.ndim), activity)


def _unshared(result: Activity, given: Activity) -> Any:
    """`result`, in arrays that overlap neither those of `given` nor each other."""
    if isinstance(result, np.ndarray) and isinstance(given, np.ndarray):
        return result.copy() if np.may_share_memory(result, given) else result
    taken = [values_of(batch) for batch in leaves(given)]

    def separate(array: np.ndarray) -> np.ndarray:
        taken.append(array.copy() if any(np.may_share_memory(array, other) for other in taken) else array)
        return taken[-1]

    return map_arrays(separate, result)
