"""Adding up totals and gradients over the workers, so that all of them end with the same bits."""

import numpy as np

from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.core.parameter import GradForm, Parameter
from sparkdl_criteria.criteria.engine.totals import Totals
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
    forms = np.array([parameter._grad_form for parameter in parameters], np.int8)
    if not all(parameter._has_fixed_form for parameter in parameters):
        forms = np.max([message["forms"] for message in group.all_gather({"forms": forms})], axis=0)
    sparse = [parameters[k] for k in np.flatnonzero(forms == GradForm.ROWS)]
    dense = [parameters[k].grad.reshape(-1) for k in np.flatnonzero(forms == GradForm.DENSE)]
    vector, local = np.concatenate([np.empty(0, np.float32), *dense]), _message(totals)
    for k, parameter in enumerate(sparse):
        local |= {f"{k} {name}": array for name, array in parameter._take_rows().items()}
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
    for k, parameter in enumerate(sparse):
        for message in messages:
            _add_rows(parameter, {name.split()[1]: message[name] for name in message if name.startswith(f"{k} ")})
    return _summed_totals(messages) if messages else all_reduce_totals(group, totals)


def _add_rows(parameter: Parameter, part: Message) -> None:
    rows, (size, width) = part["rows"], parameter.shape
    if part["values"].shape != (len(rows), width) or ((rows < 0) | (rows >= size)).any():
        raise RuntimeError("fit: a worker sent rows that do not fit the table; give all executors one version")
    parameter._add_rows(part)


def _message(totals: Totals) -> Message:
    return {"totals": totals._encode()}


def _summed_totals(messages: list[Message]) -> Totals:
    return sum((Totals._decode(message["totals"]) for message in messages), Totals())
