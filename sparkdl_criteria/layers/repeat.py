"""Repeating what is known of a whole row at each of its time steps."""

import math

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, Sequences, like, values_of
from sparkdl_criteria.core.tables import shapes_of
from sparkdl_criteria.layers.base import ArraySpec
from sparkdl_criteria.layers.batches import float_type, float_values
from sparkdl_criteria.layers.merge import Merge
from sparkdl_criteria.layers.segments import Segments, repeat_step, sum_steps
from sparkdl_criteria.layers.shapes import TIME_AXIS, rank_of


class RepeatOverTime(Merge):
    """Repeats each row's static features along its sequence: the table [features, sequences] to [batch, time, ...].

    The features are [batch, ...], and one number for each row counts as [batch, 1]. The sequences are `Sequences` or
    [batch, time, ...], and give only their lengths, so their gradient is 0. So is that of the features of a sequence
    without steps.

    Examples
    --------
    >>> static, events = np.array([[7.0], [8.0]]), sdc.Sequences([[1.0], [2.0], [3.0]], [2, 1])
    >>> beside = sdc.ConcatTable().add(sdc.RepeatOverTime()).add(sdc.SelectTable(2))
    >>> [steps.tolist() for steps in sdc.Sequential().add(beside).add(sdc.JoinTable(-1)).forward([static, events])]
    [[[7.0, 1.0], [7.0, 2.0]], [[8.0, 3.0]]]
    """

    _takes_pair = True

    def __init__(self) -> None:
        pass

    def _infer_output(self, spec: list[ArraySpec]) -> ArraySpec:
        return ArraySpec(max(spec[0].rank, 2) + 1, float_type(spec[0].dtype, checks.FLOAT32))

    def _forward(self, x: list[Batch], context: Context) -> tuple[Batch, Segments]:
        features, steps = x
        if isinstance(features, Sequences) or features.ndim < 1 or rank_of(steps) < 2 or len(features) != len(steps):
            expected = "features of [batch, ...] and then their sequences of [batch, time, ...]"
            raise checks.BadShape(self._name, shapes_of(x), expected)
        step_shape = features.shape[1:] or (1,)
        segments = Segments.along(steps, TIME_AXIS)._replace(inner=math.prod(step_shape))
        shape = *values_of(steps).shape[: 1 if isinstance(steps, Sequences) else 2], *step_shape
        return like(steps, repeat_step(segments, float_values(features), shape)), segments

    def _backward(
        self, x: list[Batch], saved: Segments, grad_output: Batch, needs_input_grad: bool
    ) -> list[np.ndarray | None] | None:
        return [sum_steps(saved, values_of(grad_output), values_of(x[0]).shape), None] if needs_input_grad else None
