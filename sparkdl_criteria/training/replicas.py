"""Adding up totals and gradients over the workers, so that all of them end with the same bits."""

import numpy as np

from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.layers.row_gradient import EmbeddingParameter
from sparkdl_criteria.training.group import Message, ProcessGroup


def joint_totals(group: ProcessGroup, totals: Totals) -> Totals:
    """The totals of the whole batch."""
    if group.size == 1:
        return totals
    if group.size == 2:
        return _added(group.all_gather(_message(totals)))
    return _added([group.all_merge(_message(totals), lambda *both: _message(_added(list(both))))])


def join_gradients(group: ProcessGroup, parameters: list[Parameter], totals: Totals) -> Totals:
    """Give each parameter the gradient of the whole batch, and return its totals. Tables send touched rows only."""
    if group.size == 1:
        return totals
    tables = [parameter.grad for parameter in parameters if isinstance(parameter, EmbeddingParameter)]
    dense = [
        parameter.grad_values.reshape(-1) for parameter in parameters if not isinstance(parameter, EmbeddingParameter)
    ]
    vector, own = np.concatenate([np.empty(0, np.float32), *dense]), _message(totals)
    for k, table in enumerate(tables):
        own |= {f"rows {k}": table.rows.copy(), f"values {k}": table.values.copy(), f"counts {k}": table._counts.copy()}
        table._clear()
    if group.size == 2:  # A swap moves no more bytes than an all-reduce, and saves its two waits.
        messages = group.all_gather(own | {"dense": vector})
        with np.errstate(over="ignore", invalid="ignore"):
            vector = messages[0]["dense"] + messages[1]["dense"]
    else:
        messages = group.all_gather(own) if tables else []
        if dense:
            group.all_reduce(vector)
    for gradient in dense:
        gradient[:], vector = vector[: len(gradient)], vector[len(gradient) :]
    for k, table in enumerate(tables):
        for message in messages:
            rows, values = message[f"rows {k}"], message[f"values {k}"]
            if values.shape != (len(rows), table.shape[1]) or ((rows < 0) | (rows >= table.shape[0])).any():
                raise RuntimeError("fit: a worker sent rows that do not fit the table; give all executors one version")
            table._add(rows, values, message[f"counts {k}"])
    return _added(messages) if messages else joint_totals(group, totals)


def _message(totals: Totals) -> Message:
    return {"totals": totals._encode()}


def _added(messages: list[Message]) -> Totals:
    return sum((Totals._decode(message["totals"]) for message in messages), Totals())
