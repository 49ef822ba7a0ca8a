"""The float types and forms of what passes between layers."""

from typing import Any

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, like, same_layout, values_of
from sparkdl_criteria.core.sparse import SparseRows
from sparkdl_criteria.core.tables import Activity, leaves, map_arrays
from sparkdl_criteria.layers.elementwise import copied

_ZERO_BYTES = bytes(16)


def float_type(dtype: np.dtype, for_integers: np.dtype) -> np.dtype:
    """The type that a layer computes in."""
    return for_integers if dtype.kind != "f" else checks.FLOAT32 if dtype.itemsize <= 4 else checks.FLOAT64


def float_values(x: Batch, for_integers: np.dtype = checks.FLOAT32) -> np.ndarray:
    """The numbers of `x` in `float_type`."""
    values = values_of(x)
    return values.astype(float_type(values.dtype, for_integers), copy=False)


def movable_values(x: Batch) -> np.ndarray:
    """The numbers of `x` in a type of 4 or 8 bytes, for a layer that only moves them. Integers stay integers."""
    values = values_of(x)
    if values.itemsize in (4, 8):
        return values
    return float_values(values) if values.dtype.kind == "f" else values.astype(np.int32)


def as_bits(values: np.ndarray) -> np.ndarray:
    """A flat view of `movable_values` as floats, so that kernels which only copy are compiled for two types."""
    return values.ravel().view(checks.FLOAT32 if values.itemsize == 4 else checks.FLOAT64)


def has_features(x: Batch, context: Context) -> bool:
    """Whether the last axis is something other than the samples or the steps of sequences."""
    return values_of(x).ndim > (context.batched or isinstance(x, Sequences))


def with_feature_axis(x: Batch, context: Context) -> Batch:
    """[batch, 1] in place of one number for each sample, as a scalar column gives. Anything else stays."""
    return x[:, None] if context.batched and isinstance(x, np.ndarray) and x.ndim == 1 else x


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
    """The gradient of `x` from `_backward`, with zeros in place of each None. A sparse matrix has no gradient."""
    if isinstance(x, SparseRows):
        return None
    if grad is None and isinstance(x, list):
        grad = [None] * len(x)
    if grad is None:
        return map_arrays(lambda array: np.zeros(array.shape, float_type(array.dtype, for_integers)), x)
    if isinstance(grad, list):
        return [with_zeros(part, member, for_integers) for part, member in zip(grad, x, strict=True)]
    return grad


def shapes_only(activity: Activity) -> Any:
    """The same shapes and dtypes, in arrays that take no memory."""
    return map_arrays(lambda array: np.ndarray(array.shape, array.dtype, _ZERO_BYTES, 0, (0,) * array.ndim), activity)


def unshared(result: Activity, given: Activity) -> Any:
    """`result`, in arrays that overlap neither those of `given` nor each other."""
    if isinstance(result, np.ndarray) and isinstance(given, np.ndarray):
        return copied(result) if np.may_share_memory(result, given) else result
    taken = [values_of(batch) for batch in leaves(given)]

    def separate(array: np.ndarray) -> np.ndarray:
        taken.append(copied(array) if any(np.may_share_memory(array, other) for other in taken) else array)
        return taken[-1]

    return map_arrays(separate, result)
