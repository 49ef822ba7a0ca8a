"""On the driver: the columns that a call reads, each in the form that suits the layers that read it."""

import itertools
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.core.tables import leaves, map_leaves
from sparkdl_criteria.layers.bags import LookupTableSparse
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.linear import Linear, SparseLinear
from sparkdl_criteria.layers.readers import Reader, readers_of
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.columns import Names, Numeric
from sparkdl_criteria.training.samples import Roles

# A `Linear` layer with no more inputs reads vectors as arrays, since their zeros then cost little.
_WIDEST_DENSE_LINEAR = 1 << 10
_SQL_TYPES = {"int64": "long", "float32": "float", "float64": "double"}


class Selection(NamedTuple):
    """The checked names, and their columns in the order of `Roles.names`."""

    roles: Roles
    sources: list[Numeric]

    @property
    def input_specs(self) -> Any:
        """The `ArraySpec` of a model's input, or a table of them."""
        specs = (ArraySpec(source.depth + 1, source.dtype) for source in self.sources)
        return map_leaves(lambda _: next(specs), self.roles.input)


def select(
    owner: str,
    df: DataFrame,
    model: Layer | None,
    input_col: Names,
    target_col: "Names | None" = None,
    weight_col: str | None = None,
    dense: Container[int] = (),
) -> Selection:
    """Check the columns. Vectors stay sparse if `model` can read them so and `dense` lacks their place."""
    joined: dict[str, Numeric] = {}
    input = _checked_names(owner, df, "input_col", input_col)
    target = None if target_col is None else _checked_names(owner, df, "target_col", target_col)
    sizes = [0] * len(leaves(input))
    if model is not None:
        numbers = _numbered(input)
        input = _with_joined_scalars(owner, df, input, numbers, readers_of(model, numbers), joined)
        named = enumerate(zip(leaves(input), readers_by_column(model, input), strict=True))
        sizes = [0 if name in joined or k in dense else _sparse_size(owner, df, name, by) for k, (name, by) in named]
    sources = [
        joined.get(name) or (columns.sparse if size else columns.numeric)(owner, df, "input_col", name)
        for name, size in zip(leaves(input), sizes, strict=True)
    ]
    sources += [columns.numeric(owner, df, "target_col", name) for name in leaves(target)]
    if weight_col is not None:
        sources.append(columns.numeric(owner, df, "weight_col", weight_col))
        if sources[-1].depth:
            raise TypeError(f"{owner}: weight_col {weight_col!r} holds arrays, expected one number per row")
    return Selection(Roles(input, target, weight_col, tuple(sizes)), sources)


def select_like(
    owner: str,
    df: DataFrame,
    model: Layer,
    roles: Roles,
    input_col: Names,
    target_col: "Names | None",
    weight_col: str | None,
) -> Selection:
    """The same for a second DataFrame, whose columns are sparse exactly where those of `roles` are."""
    dense = [k for k, size in enumerate(roles.sparse_sizes) if not size]
    found, sources = select(owner, df, model, input_col, target_col, weight_col, dense)
    if found.names != roles.names:
        raise TypeError(f"{owner}: the input is {found.input}, expected columns of the types that df has")
    for k, name in enumerate(roles.names):
        if roles.sparse_size(k):
            sources[k] = columns.sparse(owner, df, "input_col", name)
    return Selection(roles, sources)


def readers_by_column(model: Layer, input: Names) -> list[list[Reader]]:
    """The readers of each input column. Their own `input` has the numbers of the columns."""
    readers = readers_of(model, _numbered(input))
    return [[reader for reader in readers if k in leaves(reader.input)] for k in range(len(leaves(input)))]


def _numbered(names: Names) -> Any:
    """The same table with the number of each column, since a name may occur twice."""
    numbers = itertools.count()
    return map_leaves(lambda _: next(numbers), names)


def _checked_names(owner: str, df: DataFrame, argument: str, names: Names) -> Any:
    """The names of existing columns, with lists in place of tuples."""
    if isinstance(names, list | tuple) and names:
        return [_checked_names(owner, df, argument, member) for member in names]
    columns.find(owner, df, argument, names)
    return names


def _with_joined_scalars(
    owner: str, df: DataFrame, names: Any, numbers: Any, readers: list[Reader], joined: dict[str, Numeric]
) -> Any:
    """A list of scalar columns that reaches a layer that takes one array becomes that array, and goes into `joined`."""
    if not isinstance(names, list):
        return names
    if _is_read_as_array(numbers, readers):
        members = [columns.numeric(owner, df, "input_col", name) for name in names if isinstance(name, str)]
        if len(members) == len(names) and not any(member.depth for member in members):
            dtype, name = np.result_type(*(member.dtype for member in members)), f"array({', '.join(names)})"
            joined[name] = Numeric(sql.array(*(m.column.cast(_SQL_TYPES[dtype.name]) for m in members)), 1, dtype)
            return name
    inner = zip(names, numbers, strict=True)
    return [_with_joined_scalars(owner, df, member, number, readers, joined) for member, number in inner]


def _is_read_as_array(table: list[Any], readers: list[Reader]) -> bool:
    """Whether a layer needs one array in the place of these columns, and no other picks some of them."""
    members = set(leaves(table))
    return any(reader.input is table and reader.layer and not reader.layer._takes_tables for reader in readers) and all(
        members.intersection(leaves(reader.input)) in (set(), members) for reader in readers
    )


def _sparse_size(owner: str, df: DataFrame, name: str, readers: list[Reader]) -> int:
    """The size that the model expects of the column's vectors, or 0 if it needs them as arrays."""
    if not (readers and columns.is_vector(columns.find(owner, df, "input_col", name)[1])):
        return 0
    sizes = list(map(_vector_size, readers))
    if not all(sizes) and any(
        size and isinstance(r.layer, LookupTableSparse) for size, r in zip(sizes, readers, strict=True)
    ):
        raise TypeError(
            f"{owner}: a LookupTableSparse needs the vectors of {name!r} sparse, and another layer needs them dense; "
            f"pass input_col=[{name!r}, {name!r}], and put the two layers into a ParallelTable"
        )
    return sizes[0] if all(sizes) else 0


def _vector_size(reader: Reader) -> int:
    layer = reader.layer
    if layer is None or layer._is_custom or reader.per_step or isinstance(reader.input, list):
        return 0
    if isinstance(layer, SparseLinear) or (type(layer) is Linear and layer.input_size > _WIDEST_DENSE_LINEAR):
        return layer.input_size
    return layer.n_index if isinstance(layer, LookupTableSparse) else 0
