"""Layers that make, carry and merge tables, for skip connections and for models with several inputs or outputs."""

import functools
from typing import Any

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, like, offsets_of, values_of
from sparkdl_criteria.core.tables import converted, shapes_of
from sparkdl_criteria.layers.base import ArraySpec, Layer, float_type, in_type_of, same_form
from sparkdl_criteria.layers.containers import Container


class Identity(Layer):
    """The input itself, be it an array or a table."""

    _takes_tables = True

    def __init__(self) -> None:
        pass

    def _infer_output(self, kind: Any) -> Any:
        return kind

    def _forward(self, x: Any, context: Context) -> tuple[Any, Any]:
        return x, None

    def _backward(self, x: Any, saved: Any, gradient: Any, wanted: bool) -> Any:
        return gradient


class _Branches(Container):
    """Gives the table of the outputs of its layers. A subclass says what each layer reads."""

    def _inputs(self, x: Any) -> list[Any]:
        raise NotImplementedError

    def _check_input(self, x: Any) -> None:
        if not self._layers:
            raise ValueError(f"{self._name}: there are no layers; call add(layer) first")

    def _infer_output(self, kind: Any) -> Any:
        return list(map(lambda layer, own: layer._output_spec(own), self._layers, self._inputs(kind)))

    def _forward(self, x: Any, context: Context) -> tuple[Any, Any]:
        passes = [self._branch(number, own, context.branch(number)) for number, own in enumerate(self._inputs(x))]
        return [y for y, _ in passes], [(layer, saved) for layer, (_, saved) in zip(self._layers, passes, strict=True)]

    def _branch(self, number: int, x: Any, context: Context) -> tuple[Any, Any]:
        return self._layers[number]._call(x, context)

    def _backward(self, x: Any, saved: Any, gradient: Any, wanted: bool) -> Any:
        return [
            None if slopes is None else layer._backward(own, own_memo, slopes, wanted)
            for (layer, own_memo), own, slopes in zip(saved, self._inputs(x), gradient, strict=True)
        ]


class ConcatTable(_Branches):
    """Applies each of its layers to the same input, and gives the list of their outputs."""

    @property
    def _takes_tables(self) -> bool:  # type: ignore[override]
        return all(layer._takes_tables for layer in self._layers)

    def _inputs(self, x: Any) -> list[Any]:
        return [x] * len(self._layers)

    def _backward(self, x: Any, saved: Any, gradient: Any, wanted: bool) -> Any:
        parts = super()._backward(x, saved, gradient, wanted)
        return functools.reduce(added, parts) if wanted else None


class _TableReader(Layer):
    """A layer whose input can only be a table, so that a list of lists of numbers is one too."""

    _takes_tables = True

    def _checked(self, name: str, value: Any, may_be_table: bool) -> Any:
        if name == "input" and isinstance(value, list | tuple):
            return [converted(self._name, name, member, checks.numeric) for member in value]
        return super()._checked(name, value, may_be_table)


class ParallelTable(_TableReader, _Branches):
    """Applies its layer k to member k of a table, and gives the list of the outputs."""

    def _check_input(self, x: Any) -> None:
        super()._check_input(x)
        if not isinstance(x, list) or len(x) != len(self._layers):
            raise TypeError(
                f"{self._name}: input is {f'a table of {len(x)}' if isinstance(x, list) else 'one array'}, expected "
                f"a list with a member for each of {len(self._layers)} layers; on Spark, pass a list as input_col"
            )

    def _inputs(self, x: Any) -> list[Any]:
        return x

    def _branch(self, number: int, x: Any, context: Context) -> tuple[Any, Any]:
        try:
            return super()._branch(number, x, context)
        except checks.BadElement as error:
            name = error.name.replace("input", f"input[{number}]", 1)
            raise checks.BadElement(error.owner, name, error.position, error.value, error.expected) from None


class _Merge(_TableReader):
    """Makes one array of a table of arrays, in the widest of their float types."""

    def _check_input(self, x: Any) -> None:
        if not isinstance(x, list) or not x or any(isinstance(member, list) for member in x):
            given = "one array" if not isinstance(x, list) else "a nested table" if x else "an empty table"
            raise TypeError(f"{self._name}: input is {given}, expected a list of arrays, as from a ConcatTable")

    def _infer_output(self, kind: Any) -> ArraySpec:
        return ArraySpec(kind[0].rank, _widest([own.dtype for own in kind]))

    def _floats(self, x: list[Batch]) -> list[Batch]:
        """The members in one dtype, and all as `Sequences` if any is."""
        ragged = any(isinstance(own, Sequences) for own in x)
        if ragged and any(isinstance(own, np.ndarray) and own.ndim < 2 for own in x):
            raise checks.BadShape(self._name, shapes_of(x), "members with the same number of axes")
        dtype = _widest([values_of(own).dtype for own in x])
        members = map(as_sequences, x) if ragged else x
        return [like(own, values_of(own).astype(dtype, copy=False)) for own in members]


class CAddTable(_Merge):
    """The sum of a table of arrays of one shape. BigDL's `inplace` is accepted, but no input is written to."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = checks.flag(self._name, "inplace", inplace)

    def _forward(self, x: list[Batch], context: Context) -> tuple[Batch, Any]:
        members = self._floats(x)
        if not all(same_form(own, members[0]) for own in members):
            raise checks.BadShape(self._name, shapes_of(x), "members of one shape; nothing is broadcast")
        return functools.reduce(added, members), None

    def _backward(self, x: list[Batch], saved: Any, gradient: Batch, wanted: bool) -> Any:
        return [_as_gradient_of(own, values_of(gradient)) for own in x] if wanted else None


class JoinTable(_Merge):
    """Concatenates a table of arrays along the axis `dimension`, counted from 1, or from the end if negative.

    `n_input_dims` is the number of axes of one sample. If the members have one more, the count starts after the batch
    axis. With 0 it always starts at the first axis.
    """

    def __init__(self, dimension: int, n_input_dims: int = 0) -> None:
        self.dimension = checks.whole_number(self._name, "dimension", dimension, -64, 64)
        self.n_input_dims = checks.whole_number(self._name, "n_input_dims", n_input_dims, -1, 64)
        if self.dimension == 0:
            raise ValueError(f"{self._name}: dimension is 0, expected an axis counted from 1, or -1 for the last")
        self._keeps_steps = self.dimension == -1 or self.dimension > 2 or self.dimension == self.n_input_dims == 2

    def _forward(self, x: list[Batch], context: Context) -> tuple[Batch, Any]:
        members = self._floats(x)
        arrays, first = [values_of(own) for own in members], members[0]
        axis = self._axis(x, context)
        if isinstance(first, Sequences):
            axis -= 1
            rows = {len(own) if axis == 0 else as_sequences(own).lengths.tobytes() for own in members}
        others = {(own.ndim, own.shape[:axis], own.shape[axis + 1 :]) for own in arrays}
        if len(others) > 1 or (isinstance(first, Sequences) and len(rows) > 1):
            raise checks.BadShape(self._name, shapes_of(x), f"members that differ only in dimension {self.dimension}")
        y, cuts = np.concatenate(arrays, axis), np.cumsum([own.shape[axis] for own in arrays[:-1]], dtype=np.int64)
        if axis or not isinstance(first, Sequences):
            return like(first, y), (axis, cuts, None)
        lengths = [as_sequences(own).lengths for own in members]
        order = np.argsort(np.concatenate([np.repeat(np.arange(len(first)), own) for own in lengths]), kind="stable")
        return Sequences._trusted(y[order], offsets_of(np.sum(lengths, axis=0))), (axis, cuts, order)

    def _backward(self, x: list[Batch], saved: Any, gradient: Batch, wanted: bool) -> Any:
        if not wanted:
            return None
        (axis, cuts, order), slopes = saved, values_of(gradient)
        parts = np.split(slopes if order is None else slopes[np.argsort(order)], cuts, axis)
        return [_as_gradient_of(own, np.ascontiguousarray(part)) for own, part in zip(x, parts, strict=True)]

    def _axis(self, x: list[Batch], context: Context) -> int:
        """Counted from 0, with [batch, time] as two axes in `Sequences` too."""
        rank = values_of(x[0]).ndim + isinstance(x[0], Sequences)
        after_batch = 0 < self.n_input_dims == rank - 1
        axis = rank + self.dimension if self.dimension < 0 else self.dimension - 1 + after_batch
        if not 0 <= axis < rank:
            raise checks.BadShape(self._name, shapes_of(x), f"members that have a dimension {self.dimension}")
        if axis == 0 and (context.batched or any(isinstance(own, Sequences) for own in x)):
            expected = f"a dimension other than that of the samples; pass n_input_dims={rank - 1} to count after it"
            raise checks.BadShape(self._name, shapes_of(x), expected if rank > 1 else "members that are arrays")
        return axis


def _widest(dtypes: list[np.dtype]) -> np.dtype:
    return np.result_type(*(float_type(dtype, checks.FLOAT32) for dtype in dtypes))


def _as_gradient_of(x: Batch, slopes: np.ndarray) -> Batch:
    return in_type_of(like(x, slopes.reshape(values_of(x).shape)), x)


def added(first: Any, second: Any) -> Any:
    """The sum of two arrays or tables, in which None stands for 0."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, list):
        return list(map(added, first, second))
    with np.errstate(over="ignore", invalid="ignore"):
        return like(first, np.asarray(values_of(first) + values_of(second)))
