"""Adding up totals and gradients over the workers, so that all of them end with the same bits."""

import numpy as np

from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.core.parameter import Parameter
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.layers.row_gradient import EmbeddingParameter
from sparkdl_criteria.training.group import ProcessGroup


def all_reduce_totals(group: ProcessGroup, totals: Totals) -> Totals:
    """The totals of the whole batch."""
    if group.size == 1:
        return totals
    if group.size == 2:
        return _summed_totals(group.all_gather(_message(totals)))
    return _summed_totals([group.all_merge(_message(totals), lambda *both: _message(_summed_totals(list(both))))])


def all_reduce_gradients(group: ProcessGroup, parameters: list[Parameter], totals: Totals) -> Totals:
    """Give each parameter the gradient of the whole batch, and return its totals. Embeddings send touched rows."""
    if group.size == 1:
        return totals
    sparse = [parameter.grad for parameter in parameters if isinstance(parameter, EmbeddingParameter)]
    dense = [
        parameter.grad_values.reshape(-1) for parameter in parameters if not isinstance(parameter, EmbeddingParameter)
    ]
    vector, local = np.concatenate([np.empty(0, np.float32), *dense]), _message(totals)
    for k, grad in enumerate(sparse):
        local |= {f"rows {k}": grad.rows.copy(), f"values {k}": grad.values.copy(), f"counts {k}": grad._counts.copy()}
        grad._clear()
    if group.size == 2:  # One exchange moves no more bytes than an all-reduce, and saves its two waits.
        messages = group.all_gather(local | {"dense": vector})
        with np.errstate(over="ignore", invalid="ignore"):
            vector = messages[0]["dense"] + messages[1]["dense"]
    else:
        messages = group.all_gather(local) if sparse else []
        if dense:
            group.all_reduce(vector)
    for flat in dense:
        flat[:], vector = vector[: len(flat)], vector[len(flat) :]
    for k, grad in enumerate(sparse):
        for message in messages:
            rows, values = message[f"rows {k}"], message[f"values {k}"]
            if values.shape != (len(rows), grad.shape[1]) or ((rows < 0) | (rows >= grad.shape[0])).any():
                raise RuntimeError("fit: a worker sent rows that do not fit the table; give all executors one version")
            grad._add(rows, values, message[f"counts {k}"])
    return _summed_totals(messages) if messages else all_reduce_totals(group, totals)


def _message(totals: Totals) -> Message:
    return {"totals": totals._encode()}


def _summed_totals(messages: list[Message]) -> Totals:
    return sum((Totals._decode(message["totals"]) for message in messages), Totals())
