"""Layers that make one array of a table of arrays."""

import functools
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, like, offsets_of, values_of
from sparkdl_criteria.core.sparse import from_scipy
from sparkdl_criteria.core.tables import Activity, converted, shapes_of
from sparkdl_criteria.layers.arithmetic import add_activities
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.batches import float_type, in_type_of, same_form, with_feature_axis
from sparkdl_criteria.layers.elementwise import difference, negative
from sparkdl_criteria.layers.shapes import Spec, axis_of, checked_dimension, rank_of

_FLOAT_TYPES = {checks.FLOAT32, checks.FLOAT64}


class TableInputLayer(Layer):
    """A layer whose input can only be a table, so that a list of lists of numbers is one too."""

    _takes_tables = True

    def _checked(self, name: str, value: object, may_be_table: bool) -> Activity:
        if name == "input" and isinstance(value, list | tuple):
            members = [part if type(part) is np.ndarray else from_scipy(self._name, name, part) for part in value]
            return [converted(self._name, name, member, checks.numeric) for member in members]
        return super()._checked(name, value, may_be_table)


class Merge(TableInputLayer):
    """The output has the widest float type among the members."""

    #: Whether the table must have exactly two members.
    _takes_pair = False

    def _check_nesting(self, x: "Activity | Spec") -> None:
        if not isinstance(x, list) or not x or any(isinstance(member, list) for member in x):
            given = "one array" if not isinstance(x, list) else "a nested table" if x else "an empty table"
            raise TypeError(f"{self._name}: input is {given}, expected a list of arrays, as from a ConcatTable")
        if self._takes_pair and len(x) != 2:
            raise TypeError(f"{self._name}: input is a table of {len(x)}, expected 2 members; SelectTable picks some")

    def _infer_output(self, spec: list[ArraySpec]) -> ArraySpec:
        return ArraySpec(spec[0].rank, _widest_float([member.dtype for member in spec]))

    def _unified(self, x: list[Batch]) -> list[Batch]:
        """The members in one dtype, and all as `Sequences` if any is."""
        ragged = any(isinstance(member, Sequences) for member in x)
        if ragged and any(rank_of(member) < 2 for member in x):
            raise checks.BadShape(self._name, shapes_of(x), "members with the same number of axes")
        dtype = _widest_float([values_of(member).dtype for member in x])
        members = map(as_sequences, x) if ragged else x
        return [like(member, values_of(member).astype(dtype, copy=False)) for member in members]

    def _of_one_shape(self, x: list[Batch]) -> list[Batch]:
        """The `_unified` members, if their shapes and lengths agree."""
        if _are_alike(x):
            return x
        members = self._unified(x)
        if not all(same_form(member, members[0]) for member in members[1:]):
            raise checks.BadShape(self._name, shapes_of(x), "members of one shape; nothing is broadcast")
        return members


class CAddTable(Merge):
    """The sum of a table of arrays that all have one shape.

    Parameters
    ----------
    inplace : bool
        Accepted for BigDL's sake. No input is ever written to.

    Examples
    --------
    >>> sdc.CAddTable().forward([np.array([1.0, 2.0]), np.array([10.0, 20.0])])
    array([11., 22.])
    """

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = checks.flag(self._name, "inplace", inplace)

    def _forward(self, x: list[Batch], context: Context) -> tuple[Batch, None]:
        return functools.reduce(add_activities, self._of_one_shape(x)), None

    def _backward(self, x: list[Batch], saved: None, grad_output: Batch, needs_input_grad: bool) -> list[Batch] | None:
        return [as_grad_of(member, values_of(grad_output)) for member in x] if needs_input_grad else None


class CSubTable(Merge):
    """The first of a table of two arrays minus the second. They have one shape.

    Examples
    --------
    >>> sdc.CSubTable().forward([np.array([10.0, 20.0]), np.array([1.0, 2.0])])
    array([ 9., 18.])
    """

    _takes_pair = True

    def __init__(self) -> None:
        pass

    def _forward(self, x: list[Batch], context: Context) -> tuple[Batch, None]:
        first, second = self._of_one_shape(x)
        return like(first, difference(values_of(first), values_of(second))), None

    def _backward(self, x: list[Batch], saved: None, grad_output: Batch, needs_input_grad: bool) -> list[Batch] | None:
        grad = values_of(grad_output)
        return [as_grad_of(x[0], grad), as_grad_of(x[1], negative(grad))] if needs_input_grad else None


class _Join(NamedTuple):
    """How the values of the members were concatenated."""

    axis: int
    #: Where each member but the first starts on that axis.
    splits: np.ndarray
    #: For `Sequences` joined along time, the permutation that then brought each sequence's steps together.
    order: np.ndarray | None = None


class JoinTable(Merge):
    """Concatenates a table of arrays along one axis. Along time, `Sequences` are joined sequence by sequence.

    On Spark, a member with one number for each row counts as [batch, 1].

    Parameters
    ----------
    dimension : int
        The axis, counted from 1, or from the end if negative. `Sequences` have batch and time as two axes.
    n_input_dims : int
        The number of axes of one sample. If the members have one more, `dimension` counts from after the batch axis.
        With 0 it always counts from the first axis.

    Examples
    --------
    >>> sdc.JoinTable(-1).forward([np.ones((4, 2)), np.ones((4, 3))]).shape
    (4, 5)
    """

    def __init__(self, dimension: int, n_input_dims: int = 0) -> None:
        self.dimension, self.n_input_dims = checked_dimension(self._name, dimension, n_input_dims)
        self._keeps_steps = self.dimension == -1 or self.dimension > 2 or self.dimension == self.n_input_dims == 2

    def _infer_output(self, spec: list[ArraySpec]) -> ArraySpec:
        member = super()._infer_output(spec)
        return ArraySpec(max(member.rank, 2), member.dtype)

    def _forward(self, x: list[Batch], context: Context) -> tuple[Batch, _Join]:
        x = [with_feature_axis(member, context) for member in x]
        members = self._unified(x)
        arrays = [values_of(member) for member in members]
        lengths = [member.lengths for member in members if isinstance(member, Sequences)]
        # The values of `Sequences` have batch and time in one axis.
        axis = self._checked_axis(x, context) - bool(lengths)
        other_axes = {(array.ndim, array.shape[:axis], array.shape[axis + 1 :]) for array in arrays}
        sequence_axes = {len(steps) if axis == 0 else steps.tobytes() for steps in lengths}
        if len(other_axes) > 1 or len(sequence_axes) > 1:
            raise checks.BadShape(self._name, shapes_of(x), f"members that differ only in dimension {self.dimension}")
        y = np.concatenate(arrays, axis)
        splits = np.cumsum([array.shape[axis] for array in arrays[:-1]], dtype=np.int64)
        if axis or not lengths:
            return like(members[0], y), _Join(axis, splits)
        sequence_of_step = np.concatenate([np.repeat(np.arange(len(steps)), steps) for steps in lengths])
        order = np.argsort(sequence_of_step, kind="stable")
        return Sequences._trusted(y[order], offsets_of(np.sum(lengths, axis=0))), _Join(axis, splits, order)

    def _backward(self, x: list[Batch], saved: _Join, grad_output: Batch, needs_input_grad: bool) -> list[Batch] | None:
        if not needs_input_grad:
            return None
        grad = values_of(grad_output)
        parts = np.split(grad if saved.order is None else grad[np.argsort(saved.order)], saved.splits, saved.axis)
        return [as_grad_of(member, np.ascontiguousarray(part)) for member, part in zip(x, parts, strict=True)]

    def _checked_axis(self, x: list[Batch], context: Context) -> int:
        rank = rank_of(x[0])
        axis = axis_of(self.dimension, self.n_input_dims, rank)
        if not 0 <= axis < rank:
            raise checks.BadShape(self._name, shapes_of(x), f"members that have a dimension {self.dimension}")
        if axis == 0 and (context.batched or any(isinstance(member, Sequences) for member in x)):
            expected = f"a dimension other than that of the samples; pass n_input_dims={rank - 1} to count after it"
            raise checks.BadShape(self._name, shapes_of(x), expected)
        return axis


def _are_alike(batches: list[Batch]) -> bool:
    """Whether all are arrays of one shape and one float type. Converting them would be a third of a small call."""
    forms = {(batch.shape, batch.dtype) if type(batch) is np.ndarray else (None, None) for batch in batches}
    return len(forms) == 1 and forms.pop()[1] in _FLOAT_TYPES


def _widest_float(dtypes: list[np.dtype]) -> np.dtype:
    return np.result_type(*(float_type(dtype, checks.FLOAT32) for dtype in dtypes))


def as_grad_of(x: Batch, grad: np.ndarray) -> Batch:
    """`grad` in the shape and the float type of `x`."""
    if type(x) is np.ndarray and x.dtype == grad.dtype:
        return grad.reshape(x.shape)
    return in_type_of(like(x, grad.reshape(values_of(x).shape)), x)
