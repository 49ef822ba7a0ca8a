"""Layers that make and carry tables, for skip connections and for models with several inputs or outputs."""

import abc
import functools
from typing import Any, TypeVar

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.tables import Activity
from sparkdl_criteria.layers.arithmetic import add_activities
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.containers import Container
from sparkdl_criteria.layers.merge import TableInputLayer
from sparkdl_criteria.layers.shapes import Spec, checked_position

#: An input, or the spec of one.
_Input = TypeVar("_Input")
#: Each branch, with what it saved.
_Saved = list[tuple[Layer, object]]


class Identity(Layer):
    """The input itself, be it an array or a table. In a `ConcatTable` it is a skip connection.

    Examples
    --------
    >>> sdc.Identity().forward([1.0, 2.0])
    array([1., 2.])
    """

    _takes_tables = _takes_sparse = True

    def __init__(self) -> None:
        pass

    def _infer_output(self, spec: Spec) -> Spec:
        return spec

    def _forward(self, x: Activity, context: Context) -> tuple[Activity, None]:
        return x, None

    def _backward(self, x: Activity, saved: None, grad_output: Activity, needs_input_grad: bool) -> Activity:
        return grad_output


class SelectTable(TableInputLayer):
    """One member of a table, which may be a table itself. The others get a gradient of 0.

    Parameters
    ----------
    index : int
        The member, counted from 1, or from the end if negative.

    Examples
    --------
    >>> sdc.SelectTable(-1).forward([np.array([1.0]), np.array([2.0, 3.0])])
    array([2., 3.])
    """

    _takes_sparse = True

    def __init__(self, index: int) -> None:
        self.index = checked_position(self._name, "index", index)

    @property
    def _list_index(self) -> int:
        return self.index - 1 if self.index > 0 else self.index

    def _check_nesting(self, x: "Activity | Spec") -> None:
        if not isinstance(x, list) or len(x) < abs(self.index):
            raise TypeError(
                f"{self._name}: input is {f'a table of {len(x)}' if isinstance(x, list) else 'one array'}, expected "
                f"a list with a member {self.index}; on Spark, pass a list as input_col"
            )

    def _infer_output(self, spec: list[Spec]) -> Spec:
        return spec[self._list_index]

    def _forward(self, x: list[Activity], context: Context) -> tuple[Activity, None]:
        return x[self._list_index], None

    def _backward(
        self, x: list[Activity], saved: None, grad_output: Activity, needs_input_grad: bool
    ) -> "list[Activity | None]":
        grads: list[Activity | None] = [None] * len(x)
        grads[self._list_index] = grad_output
        return grads


class _Branches(Container):
    """Gives the table of the outputs of its layers."""

    @abc.abstractmethod
    def _branch_inputs(self, x: Any) -> list[Any]:
        """What each layer reads, given the input or its spec."""

    def _check_nesting(self, x: "Activity | Spec") -> None:
        if not self._layers:
            raise ValueError(f"{self._name}: there are no layers; call add(layer) first")

    def _infer_output(self, spec: Spec) -> list[Spec]:
        return [layer._output_spec(input) for layer, input in zip(self._layers, self._branch_inputs(spec), strict=True)]

    def _forward(self, x: Activity, context: Context) -> tuple[list[Activity], _Saved]:
        passes = [self._call_branch(k, input, context.branch(k)) for k, input in enumerate(self._branch_inputs(x))]
        return [y for y, _ in passes], [(layer, saved) for layer, (_, saved) in zip(self._layers, passes, strict=True)]

    def _call_branch(self, number: int, x: Activity, context: Context) -> tuple[Activity, object]:
        return self._layers[number]._call(x, context)

    def _branch_grads(
        self, x: Activity, saved: _Saved, grad_output: "list[Activity | None]", needs_input_grad: bool
    ) -> "list[Activity | None]":
        """Run each layer's backward pass, and return the gradients of what they read."""
        return [
            None if grad is None else layer._call_backward(input, layer_saved, grad, needs_input_grad)
            for (layer, layer_saved), input, grad in zip(saved, self._branch_inputs(x), grad_output, strict=True)
        ]


class ConcatTable(_Branches):
    """Applies each of the layers given to `add` to the same input, and gives the list of their outputs.

    Examples
    --------
    >>> sdc.ConcatTable().add(sdc.Identity()).add(sdc.ReLU()).forward([-1.0, 2.0])
    [array([-1.,  2.]), array([0., 2.])]
    """

    @property
    def _takes_tables(self) -> bool:
        return all(layer._takes_tables for layer in self._layers)

    def _branch_inputs(self, x: _Input) -> list[_Input]:
        return [x] * len(self._layers)

    def _backward(
        self, x: Activity, saved: _Saved, grad_output: "list[Activity | None]", needs_input_grad: bool
    ) -> "Activity | None":
        grads = self._branch_grads(x, saved, grad_output, needs_input_grad)
        return functools.reduce(add_activities, grads) if needs_input_grad else None


class ParallelTable(TableInputLayer, _Branches):
    """Applies layer k of those given to `add` to member k of a table, and gives the list of the outputs.

    Examples
    --------
    >>> towers = sdc.ParallelTable().add(sdc.LookupTable(50, 4)).add(sdc.Linear(3, 2))
    >>> [y.shape for y in towers.forward([np.array([7, 9]), np.ones((2, 3))])]
    [(2, 4), (2, 2)]
    """

    def _check_nesting(self, x: "Activity | Spec") -> None:
        super()._check_nesting(x)
        if not isinstance(x, list) or len(x) != len(self._layers):
            raise TypeError(
                f"{self._name}: input is {f'a table of {len(x)}' if isinstance(x, list) else 'one array'}, expected "
                f"a list with a member for each of {len(self._layers)} layers; on Spark, pass a list as input_col"
            )

    def _branch_inputs(self, x: list[_Input]) -> list[_Input]:
        return x

    def _call_branch(self, number: int, x: Activity, context: Context) -> tuple[Activity, object]:
        try:
            return super()._call_branch(number, x, context)
        except checks.BadElement as error:
            name = error.name.replace("input", f"input[{number}]", 1)
            raise checks.BadElement(error.owner, name, error.position, error.value, error.expected) from None

    def _backward(
        self, x: Activity, saved: _Saved, grad_output: "list[Activity | None]", needs_input_grad: bool
    ) -> "list[Activity | None]":
        return self._branch_grads(x, saved, grad_output, needs_input_grad)
