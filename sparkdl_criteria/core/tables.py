"""BigDL's tables: lists of arrays or `Sequences`, perhaps nested. The functions here also take one array."""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias, TypeGuard, cast

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.core.sequences import Sequences, describe_shape, values_of

#: What passes between layers, in BigDL's word: a checked array, `Sequences`, or a table of them.
Activity: TypeAlias = "np.ndarray | Sequences | Sequence[Activity]"
#: The same as a user may give it, with anything that NumPy converts in place of an array.
ActivityLike: TypeAlias = "ArrayLike | Sequences | Sequence[ActivityLike]"
#: All rows of an array, some by their indices, or single elements by an index array for each axis.
Index: TypeAlias = EllipsisType | np.ndarray | tuple[np.ndarray, ...]
#: `checks.floats` or its like, called with the owner, the argument's name and its value.
Convert: TypeAlias = Callable[[str, str, object], np.ndarray]

# A union written in a call of isinstance is built on every call, which shows in the time of a small batch.
_LISTS, _BATCHES = (list, tuple), (np.ndarray, Sequences)


def is_table(value: object) -> TypeGuard[Sequence[Any]]:
    """Whether `value` is several arrays (BigDL's table) rather than one array written as nested lists."""
    return isinstance(value, _LISTS) and any(isinstance(member, _BATCHES) or is_table(member) for member in value)


def converted(owner: str, name: str, value: object, convert: Convert) -> Any:
    """Apply a function of `checks` to an array, `Sequences` or each member of a table. An unused target stays None."""
    if type(value) is np.ndarray:
        return convert(owner, name, value)
    if is_table(value):
        return [converted(owner, name, member, convert) for member in value]
    if isinstance(value, Sequences):
        return value._with(convert(owner, name, value.values))
    return None if value is None and name == "target" else convert(owner, name, value)


def map_leaves(function: Callable[..., object], tree: object, *others: Any) -> Any:
    """Apply `function` to each member of nested lists, and to its counterparts in `others`. None stays None."""
    if isinstance(tree, _LISTS):
        return [map_leaves(function, *members) for members in zip(tree, *others, strict=True)]
    return None if tree is None else function(tree, *others)


def map_arrays(function: Callable[[np.ndarray], np.ndarray], tree: object) -> Any:
    """Apply `function` to each array in an array, `Sequences` or nested list of them, keeping the form."""
    if isinstance(tree, np.ndarray):
        return function(tree)
    if isinstance(tree, _LISTS):
        return [map_arrays(function, member) for member in tree]
    if isinstance(tree, Sequences):
        return tree._with(function(tree.values))
    return None if tree is None else function(cast(np.ndarray, tree))


def leaves(tree: object) -> list[Any]:
    """The members of nested lists, in order, without None."""
    if not isinstance(tree, _LISTS):
        return [] if tree is None else [tree]
    found: list[object] = []
    for member in tree:
        found += [member] if type(member) is np.ndarray else leaves(member)
    return found


def shapes_of(tree: object) -> str:
    """The shapes of an array, `Sequences` or table, for messages."""
    if is_table(tree):
        return f"[{', '.join(map(shapes_of, tree))}]"
    if isinstance(tree, Sequences):
        return describe_shape(tree)
    return "None" if tree is None else str(np.shape(cast(ArrayLike, tree)))


def copy_or_add(out: "Activity | None", source: Activity, add: bool, rows: Index = ...) -> None:
    """Write or add each array of `source` to `rows` of its counterpart in `out`."""
    for destination, array in zip(leaves(out), leaves(source), strict=True):
        if add:
            with np.errstate(over="ignore", invalid="ignore"):
                values_of(destination)[rows] += values_of(array)
        else:
            values_of(destination)[rows] = values_of(array)


def clear(out: "Activity | None") -> None:
    """Set every array to 0."""
    for array in leaves(out):
        values_of(array)[...] = 0
