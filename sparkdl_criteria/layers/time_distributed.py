"""Applying a layer to every time step."""

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.hashing import derive
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences
from sparkdl_criteria.core.tables import Activity, leaves, map_leaves, shapes_of
from sparkdl_criteria.layers.base import ArraySpec, Layer, checked_layer
from sparkdl_criteria.layers.shapes import Spec


class TimeDistributed(Layer):
    """Applies a layer to each step of [batch, time, ...] or `Sequences`, or of a table of them.

    Parameters
    ----------
    model : Layer
        It gets the steps of all sequences as one batch.

    Examples
    --------
    >>> sdc.TimeDistributed(sdc.Reshape([6])).forward(np.ones((4, 5, 2, 3))).shape
    (4, 5, 6)
    """

    def __init__(self, model: Layer) -> None:
        self.model = checked_layer(self._name, "model", model)

    @property
    def _takes_tables(self) -> bool:
        return self.model._takes_tables

    def _inner_layers(self) -> list[Layer]:
        return [self.model]

    def _infer_output(self, spec: Spec) -> Spec:
        step_spec = self.model._output_spec(map_leaves(lambda leaf: ArraySpec(leaf.rank - 1, leaf.dtype), spec))
        return map_leaves(lambda leaf: ArraySpec(leaf.rank + 1, leaf.dtype), step_spec)

    def _forward(self, x: Activity, context: Context) -> tuple[Activity, object]:
        members = leaves(x)
        if any(isinstance(member, np.ndarray) and member.ndim < 2 for member in members):
            raise checks.BadShape(self._name, shapes_of(x), "[batch, time, ...]")
        sequences, *others = map(as_sequences, members)
        if not all(np.array_equal(other._offsets, sequences._offsets) for other in others):
            raise checks.BadShape(self._name, shapes_of(x), "members with the same number of steps")
        try:
            y, saved = self.model._call(_steps_as_batch(x), _context_of_steps(context, sequences))
        except checks.BadElement as error:
            raise sequences._reindex_error(error) from None
        return map_leaves(lambda steps: _as_sequences_like(steps, members[0]), y), saved

    def _backward(self, x: Activity, saved: object, grad_output: Activity, needs_input_grad: bool) -> "Activity | None":
        grad = self.model._call_backward(_steps_as_batch(x), saved, _steps_as_batch(grad_output), needs_input_grad)
        return map_leaves(_as_sequences_like, grad, x)


def _context_of_steps(context: Context, sequences: Sequences) -> Context:
    """Each step is a sample, with the weight of its sequence and a random key derived from that sequence's."""
    keys = None if context.keys is None else derive(np.repeat(context.keys, sequences.lengths), sequences._steps())
    weights = None if context.weights is None else np.repeat(context.weights, sequences.lengths)
    return context._replace(batched=True, keys=keys, weights=weights)


def _steps_as_batch(x: Activity) -> Activity:
    return map_leaves(lambda batch: as_sequences(batch).values, x)


def _as_sequences_like(steps: np.ndarray, x: Batch) -> Batch:
    """The inverse of `_steps_as_batch`, with the lengths of `x`."""
    return x._with(steps) if isinstance(x, Sequences) else steps.reshape(*x.shape[:2], *steps.shape[1:])
