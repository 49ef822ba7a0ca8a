"""Which layers of a model are the first to compute with each member of its input."""

from typing import Any, NamedTuple

from sparkdl_criteria.core.tables import leaves
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.branches import ConcatTable, Identity, ParallelTable, SelectTable
from sparkdl_criteria.layers.containers import Sequential
from sparkdl_criteria.layers.time_distributed import TimeDistributed


class Reader(NamedTuple):
    """A layer, and the part of the model's input that reaches it unchanged."""

    #: None for what the model passes on as its output.
    layer: Layer | None
    #: A member of the input or a table, in which None stands for what an earlier layer has computed.
    input: Any
    #: Whether it gets the time steps of that input as its rows.
    per_step: bool


def readers_of(model: Layer, input: Any) -> list[Reader]:
    """`input` is anything that stands for an array, or nested lists of such things."""
    found: list[Reader] = []

    def follow(layer: Layer, x: Any, per_step: bool) -> Any:
        """What is left of the model's input in the layer's output."""
        if not leaves(x):
            return None
        if not layer._is_custom:
            if isinstance(layer, Identity):
                return x
            if isinstance(layer, Sequential):
                for inner in layer.layers:
                    x = follow(inner, x, per_step)
                return x
            if isinstance(layer, TimeDistributed):
                return follow(layer.model, x, True)
            if isinstance(layer, ConcatTable):
                return [follow(inner, x, per_step) for inner in layer.layers]
            if isinstance(layer, ParallelTable) and isinstance(x, list) and len(x) == len(layer.layers):
                return [follow(inner, member, per_step) for inner, member in zip(layer.layers, x, strict=True)]
            if isinstance(layer, SelectTable) and isinstance(x, list) and len(x) >= abs(layer.index):
                return x[layer._list_index]
        found.append(Reader(layer, x, per_step))
        return None

    if leaves(output := follow(model, input, False)):
        found.append(Reader(None, output, False))
    return found
