"""Checks of input shapes, and of the arguments that name axes, that several layers share."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, describe_shape, values_of
from sparkdl_criteria.layers.base import ArraySpec

#: The spec of an `Activity`: that of one array, or a table of them.
Spec: TypeAlias = "ArraySpec | Sequence[Spec]"

TIME_AXIS, MAX_POSITION = 1, 1 << 40
_MAX_RANK = 64
_AXIS_NAMES = ("depth", "height", "width")


def checked_axis_number(owner: str, name: str, value: int) -> int:
    """An argument that names an axis, from 1, or from the end if it is negative."""
    if (number := checks.whole_number(owner, name, value, -_MAX_RANK, _MAX_RANK)) == 0:
        raise ValueError(f"{owner}: {name} is 0, expected an axis counted from 1, or -1 for the last")
    return number


def checked_dimension(
    owner: str, dimension: int, n_input_dims: int, names: tuple[str, str] = ("dimension", "n_input_dims")
) -> tuple[int, int]:
    """The two arguments with which BigDL names an axis. Its layers differ in their `names`."""
    dimension = checked_axis_number(owner, names[0], dimension)
    return dimension, checks.whole_number(owner, names[1], n_input_dims, -1, _MAX_RANK)


def checked_position(owner: str, name: str, value: int) -> int:
    """An argument that counts from 1, or from the end if it is negative."""
    if (position := checks.whole_number(owner, name, value, -MAX_POSITION, MAX_POSITION)) == 0:
        raise ValueError(f"{owner}: {name} is 0, expected a position counted from 1, or -1 for the last")
    return position


def axis_of(dimension: int, n_input_dims: int, rank: int) -> int:
    """The axis that they name in an input of `rank` axes, counted from 0. It may be out of range."""
    if dimension < 0:
        return rank + dimension
    has_batch_axis = 0 < n_input_dims == rank - 1
    return dimension - 1 + has_batch_axis


def checked_axis(owner: str, x: Batch, context: Context, dimension: int, n_input_dims: int = -1) -> int:
    """`axis_of` for `x`, if `x` has that axis and it is not known to count the samples."""
    axis = axis_of(dimension, n_input_dims, rank := rank_of(x))
    if not 0 <= axis < rank:
        raise checks.BadShape(owner, describe_shape(x), f"a dimension {dimension}")
    if axis == 0 and (context.batched or isinstance(x, Sequences)):
        expected = "a dimension other than that of the samples; the one after it, such as time, is 2"
        raise checks.BadShape(owner, describe_shape(x), expected)
    return axis


def rank_without_axis(owner: str, spec: ArraySpec) -> int:
    """The number of axes that a column on Spark has once a layer has removed one."""
    if spec.rank < 2:
        raise TypeError(f"{owner}: input has one number for each row, expected arrays, since the layer removes an axis")
    return spec.rank - 1


def feature_axis(owner: str, x: Batch) -> int:
    """The last axis, or in a batch of images or volumes that of the channels, counted from 0."""
    if (rank := rank_of(x)) < 4:
        return rank - 1
    if isinstance(x, Sequences):
        expected = "[batch, time, features]; for steps of more axes, put the layer in a TimeDistributed"
        raise checks.BadShape(owner, describe_shape(x), expected)
    return 1


def rank_of(x: Batch) -> int:
    """The number of axes. `Sequences` count as [batch, time, ...], which is one more axis than their values have."""
    return values_of(x).ndim + isinstance(x, Sequences)


def checked_format(owner: str, name: str, value: str) -> str:
    """BigDL's name for the order of an image's axes."""
    if not (isinstance(value, str) and value.upper() in ("NCHW", "NHWC")):
        raise ValueError(f"{owner}: {name} is {value!r:.60}, expected 'NCHW' or 'NHWC'")
    return value.upper()


def axis_names(rank: int) -> tuple[str, ...]:
    """The names of `rank` spatial axes for messages, in the order of an array's axes."""
    return ("length",) if rank == 1 else _AXIS_NAMES[-rank:]


def checked_planes(owner: str, x: Batch, context: Context, rank: int, channels_last: bool) -> np.ndarray:
    """`x`, if it is a batch or one sample with channels and `rank` spatial axes."""
    if isinstance(x, Sequences) or x.ndim not in (rank + 2, rank + 1 + context.batched):
        axes = ", ".join((*axis_names(rank), "channels") if channels_last else ("channels", *axis_names(rank)))
        raise checks.BadShape(owner, describe_shape(x), f"[batch, {axes}]{'' if context.batched else f' or [{axes}]'}")
    return x


def check_sequence_input(owner: str, x: Batch, context: Context, features: int) -> None:
    """Require [batch, time, features], `Sequences` of that shape, or one sequence of [time, features]."""
    ranks = (3,) if context.batched or isinstance(x, Sequences) else (2, 3)
    if rank_of(x) not in ranks or values_of(x).shape[-1] != features:
        raise checks.BadShape(owner, describe_shape(x), f"[batch, time, {features}]")
