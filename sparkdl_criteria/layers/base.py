"""The layer contract: the calls that every layer has, and the methods that a layer defines."""

import abc
import dataclasses
import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import config_repr, is_built_in
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import Buffer, Parameter
from sparkdl_criteria.core.sequences import Sequences, values_of
from sparkdl_criteria.core.sparse import SparseRows, from_scipy
from sparkdl_criteria.core.tables import (
    Activity,
    ActivityLike,
    converted,
    is_table,
    leaves,
    map_leaves,
    shapes_of,
)
from sparkdl_criteria.core.trainable import Trainable
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.io import model_file
from sparkdl_criteria.layers import attributes, custom
from sparkdl_criteria.layers.batches import float_type, in_type_of, same_form, shapes_only, unshared, with_zeros

AnyLayer = TypeVar("AnyLayer", bound="Layer")
_GRADIENT_ARGUMENTS = "input, saved, grad_output, context"
#: Each turns another framework's model into a layer, and gives None for anything else. `interop` adds PyTorch's.
WRAPPERS: list[Callable[[object], "Layer | None"]] = []
#: The note of a layer whose output has zeros that stand for padding.
PADDED = object()


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """The number of axes, the batch axis included, and the dtype of an array that does not exist yet."""

    rank: int
    dtype: np.dtype


class _Pass(NamedTuple):
    """A forward pass whose backward pass a user will ask for. Input and output are kept for their shapes alone."""

    input: Any
    output: Any
    saved: Any


class Layer(Trainable, abc.ABC):
    """The base of all layers: a differentiable function of an array, `Sequences` or a list of them.

    Inputs are never written to and results belong to the caller. A built-in layer's output has its input's float type.

    For a layer of your own, define `compute_output` and `compute_gradient`. Attributes that are a `Parameter`, a
    `Buffer` or a `Layer` are found, also inside lists, tuples and dicts, and so are trained and saved.

    Examples
    --------
    >>> class Scale(sdc.Layer):
    ...     def __init__(self, size):
    ...         super().__init__()
    ...         self.weight = sdc.Parameter(np.ones(size, np.float32))
    ...
    ...     def compute_output(self, input, context):
    ...         return input * self.weight.value, None
    ...
    ...     def compute_gradient(self, input, saved, grad_output, context):
    ...         self.weight.grad += (input * grad_output).sum(axis=0)
    ...         return grad_output * self.weight.value
    >>> layer, x = Scale(2), np.array([[3.0, 4.0]])
    >>> layer.forward(x)
    array([[3., 4.]])
    >>> layer.backward(x, np.ones((1, 2)))
    array([[1., 1.]])
    >>> layer.get_gradients()
    [array([3., 4.], dtype=float32)]
    """

    #: Whether step t of the output belongs to step t of the input, in sequences of unchanged length.
    _keeps_steps: bool = True
    #: Whether all steps of a sequence become one output.
    _pools_steps: bool = False
    #: Whether the output at one step depends on the input at others.
    _mixes_steps: bool = False
    #: Whether training draws random numbers.
    _random: bool = False
    #: Whether the input may hold `SparseRows`.
    _takes_sparse: bool = False
    _by_reference = True
    _training = True
    _latest: _Pass | None = None
    #: What this layer added to `Context.notes` in the latest `forward` of itself or of a container around it.
    _note: Any = None

    def forward(self, input: ActivityLike) -> Any:
        """The output of the layer.

        Parameters
        ----------
        input : array-like, Sequences, or a list of them
            In the shape that the class states. `Linear` and the sparse layers also take a SciPy sparse matrix.
        """
        x, context = self._checked("input", input, self._takes_tables), Context(notes={})
        self._latest = None
        y, saved = self._call(x, context)
        for layer, note in context.notes.items():
            layer._note = note
        self._latest = _Pass(shapes_only(x), shapes_only(y), saved)
        return unshared(y, x)

    def backward(self, input: ActivityLike, grad_output: ActivityLike) -> Any:
        """The gradient of the input. The gradients of the weights add up until `zero_grad_parameters`.

        Parameters
        ----------
        input : array-like, Sequences, or a list of them
            The input of the latest `forward`.
        grad_output : array-like, Sequences, or a list of them
            The gradient of the loss in the output, in the output's shape.
        """
        x = self._checked("input", input, self._takes_tables)
        if self._latest is None:
            raise ValueError(f"{self._name}: backward belongs to a forward pass; call forward(input) first")
        grad = self._checked_grad_output(x, self._latest, grad_output)
        result = self._call_backward(x, self._latest.saved, grad, True)
        self._finish_backward(replicated=False)
        return unshared(with_zeros(result, x, values_of(leaves(grad)[0]).dtype), grad)

    def compute_output(self, input: Any, context: Context) -> tuple[Any, Any]:
        """The forward pass. Define it in your layer, and call it on the layers that yours holds.

        Keep nothing of the pass in the layer, which may be used twice in one model. `is_training` gives the mode.

        Parameters
        ----------
        input : array, Sequences, or a list of them
            Read-only. On Spark axis 0 counts the rows, of which a worker may have none in a step, and rows that differ
            in length are `Sequences`.
        context : object
            Pass it on to inner layers. In `fit`, its `collective` has `all_reduce(vector)` and `all_gather(dict)` over
            the workers, `keys` has a random uint64 for each row, and `weights` the rows' weights or None.

        Returns
        -------
        output : array, Sequences, or a list of them
        saved : object
            Anything that `compute_gradient` needs, or None.
        """
        x = self._checked("input", input, self._takes_tables)
        self._check_form(x)
        y, saved = self._forward(
            x, context if context.inner_calls is None else context.branch(next(context.inner_calls))
        )
        return unshared(y, x), _Pass(shapes_only(x), shapes_only(y), saved)

    def compute_gradient(self, input: Any, saved: Any, grad_output: Any, context: Context) -> Any:
        """The backward pass. Add to the `grad` of each parameter, and return the gradient of the input.

        Parameters
        ----------
        input, context : object
            As `compute_output` got them.
        saved : object
            What it returned beside the output.
        grad_output : array, Sequences, or a list of them
            Read-only. The gradient of the loss in the output.

        Returns
        -------
        array, Sequences, a list of them, or None
            In the shape of the input. None stands for zeros, as for ids.
        """
        if type(self)._backward is Layer._backward:
            raise TypeError(f"{self._name}: it has no gradient; define compute_gradient(self, {_GRADIENT_ARGUMENTS})")
        if not isinstance(saved, _Pass):
            raise TypeError(f"{self._name}: saved is {saved!r:.60}, expected what its compute_output returned second")
        x = self._checked("input", input, self._takes_tables)
        grad = self._checked_grad_output(x, saved, grad_output)
        result = self._backward(x, saved.saved, grad, True)
        return unshared(with_zeros(result, x, values_of(leaves(grad)[0]).dtype), grad)

    def freeze(self: AnyLayer, *names: str) -> AnyLayer:
        """Stop training this layer's weights and those inside it, and return the layer.

        Nothing moves a frozen weight, weight decay included. Running statistics are no weights, and go on changing.

        Parameters
        ----------
        *names : str
            Only the weights with one of these names, such as "bias", or in a layer named so by `set_name`. For a
            `TorchModule` they are the names of `named_parameters`, of submodules, or patterns such as "*.LayerNorm.*".
        """
        for parameter in self._named(names):
            parameter.frozen = True
        return self

    def unfreeze(self: AnyLayer, *names: str) -> AnyLayer:
        """Undo `freeze`, and return this layer.

        Parameters
        ----------
        *names : str
            As for `freeze`.
        """
        for parameter in self._named(names):
            parameter.frozen = False
        return self

    def scale_learning_rate(self: AnyLayer, factor: float, *names: str) -> AnyLayer:
        """Give this layer's weights and those inside it their own learning rate, and return the layer.

        Parameters
        ----------
        factor : float
            Their rate is the optimizer's, schedule included, times this. It replaces an earlier factor.
        *names : str
            As for `freeze`.
        """
        factor = checks.real_number(self._name, "factor", factor, "[0, inf)")
        for parameter in self._named(names):
            parameter._rate_scale = factor
        return self

    def set_name(self: AnyLayer, name: str) -> AnyLayer:
        """Name this layer, and return it. Model files keep the name.

        Parameters
        ----------
        name : str
            With it, `freeze`, `unfreeze` and `scale_learning_rate` of a model around this layer select its weights.
        """
        if not isinstance(name, str):
            raise TypeError(f"{self._name}: name is {name!r:.60}, expected a string")
        self._given_name = name
        return self

    def name(self) -> str:
        """The name from `set_name`, or else that of the class."""
        return self._given_name or self._name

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

        No code is stored, so `load` needs `like=` if the model holds a `TorchModule` or a layer of your own.

        Parameters
        ----------
        path : str or path-like
            A file on a local or mounted disk. Missing folders are made.
        over_write : bool, default True
            Whether an existing file is replaced.
        """
        for problem in untrained_attributes(self):
            warn(f"save: {problem}")
        model_file.save(self, path, checks.flag(self._name, "over_write", over_write))

    __repr__ = config_repr

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None, "_note": None}

    @property
    def _is_custom(self) -> bool:
        """Whether a user's class defines the passes."""
        cls = type(self)
        return cls.compute_output is not Layer.compute_output or cls.compute_gradient is not Layer.compute_gradient

    @property
    def _runs_user_code(self) -> bool:
        """If so, it may draw random numbers, and only a trial shows the form of its output."""
        return self._is_custom

    def _holds_user_code(self) -> bool:
        return any(member._runs_user_code for member in self._members())

    @property
    def _takes_tables(self) -> bool:
        """Whether the input may be a table."""
        return type(self)._forward is Layer._forward

    def _local_state(self) -> dict[str, Buffer]:
        state = attributes.find(self, Buffer, nested=self._is_custom)
        for name, array in state.items():
            if not array._owner:
                array._owner, array._name = self._name, name
        return state

    def _local_parameters(self) -> list[Parameter]:
        return [array for array in dict.fromkeys(self._local_state().values()) if isinstance(array, Parameter)]

    def _local_buffers(self) -> list[Buffer]:
        return [array for array in dict.fromkeys(self._local_state().values()) if not isinstance(array, Parameter)]

    def _child_members(self) -> list["Layer"]:
        return list(attributes.find(self, Layer).values()) if self._is_custom else self._inner_layers()

    def _inner_layers(self) -> list["Layer"]:
        """The children of a built-in container."""
        return []

    def _named(self, names: tuple[str, ...]) -> list[Parameter]:
        """The parameters that `names` select, or all if there are none."""
        members, chosen = self._members(), []
        known = [
            entry for member in members for entry in member._local_state().items() if isinstance(entry[1], Parameter)
        ]
        known += [
            (f"{member._given_name}.{name}", array)
            for member in members
            if member._given_name
            for inner in member._members()
            for name, array in inner._local_state().items()
            if isinstance(array, Parameter)
        ]
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"{self._name}: a name is {name!r:.60}, expected a string; pass several one by one")
            # A name such as "fc[1]" stands for itself before it is read as a pattern.
            found = [array for full, array in known if f"{full}.".startswith(f"{name}.")] or [
                array for full, array in known if fnmatchcase(full, name) or fnmatchcase(full, f"{name}.*")
            ]
            if not found:
                starts = dict.fromkeys(".".join(full.split(".")[:2]) for full, _ in known)
                raise ValueError(f"{self._name}: no weight has the name {name!r}, expected one like {[*starts]!r:.400}")
            chosen += found
        return chosen if names else self._parameters()

    def _call(self, x: Activity, context: Context) -> tuple[Any, Any]:
        """Check the input and run the forward pass. Containers and the training step call this."""
        self._check_form(x)
        context = context._replace(notes={}) if context.notes is None else context
        return custom.forward(self, x, context) if self._is_custom else self._forward(x, context)

    def _call_backward(self, x: Activity, saved: Any, grad_output: Activity, needs_input_grad: bool) -> Any:
        """The backward pass of `_call`."""
        if self._is_custom:
            return custom.backward(self, x, saved, grad_output, needs_input_grad)
        return self._backward(x, saved, grad_output, needs_input_grad)

    # Built-in layers define these two, which trust their arguments. Any, so that a layer can narrow the types.
    def _forward(self, x: Any, context: Context) -> tuple[Any, Any]:
        """The output, which may be `x` itself, and whatever `_backward` needs saved. The layer itself keeps nothing."""
        raise TypeError(f"{self._name}: it has no forward pass; define compute_output(self, input, context)")

    def _backward(self, x: Any, saved: Any, grad_output: Any, needs_input_grad: bool) -> Any:
        """Add to the weights' gradients, and return that of `x`, or None where it is 0 or not needed."""
        raise NotImplementedError

    def _checked_grad_output(self, x: Activity, forward: _Pass, grad_output: ActivityLike) -> Any:
        """A user's `grad_output` in the output's dtype, if it and `x` fit the forward pass."""
        grad = self._checked("grad_output", grad_output, isinstance(forward.output, list))
        for name, given, expected in (("input", x, forward.input), ("grad_output", grad, forward.output)):
            if not same_form(given, expected):
                raise ValueError(
                    f"{self._name}: {name} has shape {shapes_of(given)}, expected {shapes_of(expected)} "
                    f"{'and the lengths ' if isinstance(expected, Sequences) else ''}as in the latest forward"
                )
        return map_leaves(in_type_of, grad, forward.output)

    def _finish_backward(self, replicated: bool) -> None:
        """Do what is done once for the whole batch. If `replicated`, all replicas' gradients have been added up."""
        for member in self._members():
            member._finalize_grad(replicated)
            for parameter in member._local_parameters():
                parameter._finish_grad()

    def _finalize_grad(self, replicated: bool) -> None:
        """This layer's part of `_finish_backward`, without its children."""

    def _output_spec(self, spec: Any) -> Any:
        """The `ArraySpec` of the output, or a table of them. Spark needs it for the schema, before any row is run."""
        self._check_nesting(spec)
        return self._infer_output(spec)

    def _check_input(self, spec: Any) -> None:
        """Refuse a table that the model cannot take, as far as that is known before a row is run."""
        (self._check_nesting if self._holds_user_code() else self._output_spec)(spec)

    def _infer_output(self, spec: Any) -> Any:
        return ArraySpec(spec.rank, float_type(spec.dtype, checks.FLOAT32))

    def _check_form(self, x: Activity) -> None:
        """Refuse a table or sparse vectors that this layer cannot take."""
        self._check_nesting(x)
        if (
            type(x) is not np.ndarray
            and SparseRows in map(type, leaves(x))
            and (self._is_custom or not self._takes_sparse)
        ):
            raise TypeError(
                f"{self._name}: input is a sparse matrix, expected an array; start with SparseLinear or "
                "LookupTableSparse, or pass its toarray()"
            )

    def _check_nesting(self, x: Any) -> None:
        """Refuse an input, or its `ArraySpec`, that has the wrong nesting."""
        if isinstance(x, list) and not self._takes_tables:
            raise TypeError(
                f"{self._name}: input is a table of {len(x)}, expected one array; "
                "merge the members with JoinTable or CAddTable, or give each its own layer in a ParallelTable"
            )

    def _checked(self, name: str, value: object, may_be_table: bool) -> Any:
        """A user's argument. Where no table can be meant, a list of arrays is the rows of one."""
        if type(value) is not np.ndarray and name == "input":
            value = from_scipy(self._name, name, value)
        if isinstance(value, Sequences) or (may_be_table and is_table(value)):
            return converted(self._name, name, value, checks.numeric)
        return checks.numeric(self._name, name, value)


def load(path: str | os.PathLike[str], like: object = None) -> Layer:
    """Read a model that `Layer.save` wrote, or the model in a checkpoint. Nothing in the file is run.

    Parameters
    ----------
    path : str or path-like
        A file on a local or mounted disk.
    like : Layer or torch.nn.Module, optional
        A model built by the same code as the saved one. A copy of it gets the file's weights and buffers. It is needed
        if the model holds a `TorchModule` or a layer of your own, since a file never names code to import.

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
    return model_file.load(path, [] if like is None else [checked_layer("load", "like", like)]).evaluate()


def as_layer(value: object) -> Layer | None:
    """A layer itself, a `TorchModule` around a PyTorch module, and None for anything else."""
    return value if isinstance(value, Layer) else next(filter(None, (wrap(value) for wrap in WRAPPERS)), None)


def checked_layer(owner: str, name: str, value: object) -> Layer:
    """An argument that must be a layer or a PyTorch module."""
    if (layer := as_layer(value)) is None:
        raise TypeError(f"{owner}: {name} is {value!r:.80}, expected an instance of a layer, such as Sequential()")
    return layer


def untrained_attributes(model: Layer) -> list[str]:
    """A sentence for each attribute of a user's layer that looks like weights, but is neither trained nor saved."""
    found = []
    for layer in model._members():
        if layer._is_custom or not is_built_in(type(layer)._forward):
            found += [
                f"{layer._name}.{name} is a plain array, which is neither trained nor saved; "
                "make it an sdc.Parameter to train it, or an sdc.Buffer to save it as it is"
                for name in attributes.plain_weights(layer, bool(layer._local_parameters()))
            ]
            found += [
                f"{layer._name}.{name} is neither trained nor saved; wrap it in sdc.TorchModule"
                for name, value in attributes.find(layer, cast(type[object], Callable)).items()
                if not isinstance(value, Layer) and (wrapped := as_layer(value)) and wrapped._parameters()
            ]
    return found
