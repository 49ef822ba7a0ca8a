"""Adding up totals and gradients over the workers, so that all of them end with the same bits."""

from typing import Protocol

import numpy as np

from sparkdl_criteria.criteria.totals import Totals
from sparkdl_criteria.layers.parameters import Parameter, TableParameter

Message = dict[str, np.ndarray]


class Group(Protocol):
    """The workers of one run. All make the same calls in the same order."""

    size: int

    def all_gather(self, message: Message) -> list[Message]:
        """Every worker's message, by rank."""

    def all_reduce(self, vector: np.ndarray) -> None:
        """Replace a vector by its sum over the workers."""


class Alone:
    """A group of one."""

    size = 1

    def all_gather(self, message: Message) -> list[Message]:
        """The one message there is."""
        return [message]

    def all_reduce(self, vector: np.ndarray) -> None:
        """The vector is its own sum."""


def joint_totals(group: Group, totals: Totals) -> Totals:
    """The totals of the whole batch."""
    return totals if group.size == 1 else _added(group.all_gather({"totals": totals._encode()}))


def join_gradients(group: Group, parameters: list[Parameter], totals: Totals) -> Totals:
    """Give each parameter the gradient of the whole batch, and return its totals. Tables send touched rows only."""
    if group.size == 1:
        return totals
    tables = [parameter.gradient for parameter in parameters if isinstance(parameter, TableParameter)]
    dense = [parameter.entries.reshape(-1) for parameter in parameters if not isinstance(parameter, TableParameter)]
    vector, own = np.concatenate([np.empty(0, np.float32), *dense]), {"totals": totals._encode()}
    for k, table in enumerate(tables):
        own |= {f"rows {k}": table.rows.copy(), f"values {k}": table.values.copy(), f"counts {k}": table._counts.copy()}
        table._clear()
    # Between two workers a swap moves no more bytes than an all-reduce, and saves its two waits.
    messages = group.all_gather(own | {"dense": vector} if group.size == 2 else own)
    if group.size == 2:
        with np.errstate(over="ignore", invalid="ignore"):
            vector = messages[0]["dense"] + messages[1]["dense"]
    elif dense:
        group.all_reduce(vector)
    for gradient in dense:
        gradient[:], vector = vector[: len(gradient)], vector[len(gradient) :]
    for k, table in enumerate(tables):
        for message in messages:
            rows, values = message[f"rows {k}"], message[f"values {k}"]
            if values.shape != (len(rows), table.shape[1]) or ((rows < 0) | (rows >= table.shape[0])).any():
                raise RuntimeError("fit: a worker sent rows that do not fit the table; give all executors one version")
            table._add(rows, values, message[f"counts {k}"])
    return _added(messages)


def _added(messages: list[Message]) -> Totals:
    return sum((Totals._decode(message["totals"]) for message in messages), Totals())
