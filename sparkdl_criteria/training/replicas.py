"""Adding up totals and gradients over the workers, so that all of them end with the same bits."""

from collections.abc import Iterator

import numpy as np

from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.core.parameter import GradForm, Parameter
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.training.group import ProcessGroup

# Dense gradients travel in buckets of this many numbers for each worker. Their copies then stay in the cache and need
# no new pages, which halves the processor time for 10 million weights.
_BUCKET_PER_WORKER = 1 << 17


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
    local, buckets = _message(totals), _buckets(dense, _BUCKET_PER_WORKER * group.size)
    for k, parameter in enumerate(sparse):
        local |= {f"{k} {name}": array for name, array in parameter._take_rows().items()}
    if group.size == 2:  # One exchange moves no more bytes than an all-reduce, and saves its two waits.
        messages = _swap_and_add(group, list(buckets) or [[]], local)
    else:
        messages = group.all_gather(local) if sparse else []
        for bucket in buckets:
            group.all_reduce(vector := np.concatenate(bucket))
            for flat in bucket:
                flat[:], vector = vector[: len(flat)], vector[len(flat) :]
    for k, parameter in enumerate(sparse):
        for message in messages:
            _add_rows(parameter, {name.split()[1]: message[name] for name in message if name.startswith(f"{k} ")})
    return _summed_totals(messages) if messages else all_reduce_totals(group, totals)


def _buckets(arrays: list[np.ndarray], size: int) -> Iterator[list[np.ndarray]]:
    """Views of flat arrays, with `size` numbers in each bucket but the last."""
    bucket: list[np.ndarray] = []
    free = size
    for array in arrays:
        while len(array) >= free:
            yield [*bucket, array[:free]]
            array, bucket, free = array[free:], [], size
        bucket, free = [*bucket, array], free - len(array)
    if free < size:
        yield bucket


def _swap_and_add(group: ProcessGroup, buckets: list[list[np.ndarray]], extra: Message) -> list[Message]:
    """Add the other worker's buckets to this one's. `extra` travels with the last, and both are returned by rank."""
    sent = (
        {"dense": np.concatenate([np.empty(0, np.float32), *bucket])} | (extra if bucket is buckets[-1] else {})
        for bucket in buckets
    )
    with np.errstate(over="ignore", invalid="ignore"):
        for bucket, received in zip(buckets, group.swap(sent), strict=True):
            other = received["dense"]
            for flat in bucket:
                flat += other[: len(flat)]
                other = other[len(flat) :]
    return [received, extra] if group.rank else [extra, received]


def _add_rows(parameter: Parameter, part: Message) -> None:
    rows, (size, width) = part["rows"], parameter.shape
    if part["values"].shape != (len(rows), width) or ((rows < 0) | (rows >= size)).any():
        raise RuntimeError("fit: a worker sent rows that do not fit the table; give all executors one version")
    parameter._add_rows(part)


def _message(totals: Totals) -> Message:
    return {"totals": totals._encode()}


def _summed_totals(messages: list[Message]) -> Totals:
    return sum((Totals._decode(message["totals"]) for message in messages), Totals())
