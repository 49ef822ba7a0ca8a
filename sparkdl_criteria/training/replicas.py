"""Adding up totals and gradients over the workers, so that all of them end with the same bits."""

from collections.abc import Iterator

import numpy as np

from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.core.parameter import GradForm, Parameter
from sparkdl_criteria.criteria.engine.totals import Totals
from sparkdl_criteria.training.group import ProcessGroup, tree_nodes

# Dense gradients travel in buckets of this many numbers for each worker. Their copies then stay in the cache and need
# no new pages, which halves the processor time for 10 million weights.
_BUCKET_PER_WORKER = 1 << 17

#: Views of flat gradients that travel together.
Bucket = list[np.ndarray]


def all_reduce_totals(group: ProcessGroup, totals: Totals) -> Totals:
    """The totals of the whole batch."""
    if group.size == 1:
        return totals
    if group.size == 2:
        return summed_totals(group.all_gather(totals_message(totals)))
    return summed_totals(
        [group.all_merge(totals_message(totals), lambda *both: totals_message(summed_totals(list(both))))]
    )


def all_reduce_gradients(
    group: ProcessGroup, parameters: list[Parameter], totals: Totals, summed_buckets: int = 0
) -> Totals:
    """Give each parameter the gradient of the whole batch, and return its totals. Embeddings send touched rows.

    The first `summed_buckets` of `dense_buckets` have been through `sum_buckets` already.
    """
    if group.size == 1:
        return totals
    forms = list(zip(parameters, _forms(group, [parameters]), strict=True))
    sparse = [parameter for parameter, form in forms if form == GradForm.ROWS]
    buckets = _buckets_of(group, [parameter for parameter, form in forms if form == GradForm.DENSE])[summed_buckets:]
    local = totals_message(totals) | _take_rows(sparse)
    if group.size == 2:
        messages = _swap_and_add(group, buckets or [[]], local)
    else:
        messages = group.all_gather(local) if sparse else []
        sum_buckets(group, buckets)
    _add_rows(sparse, messages)
    return summed_totals(messages) if messages else all_reduce_totals(group, totals)


def bucket_size(group: ProcessGroup) -> int:
    """The numbers in a full bucket."""
    return _BUCKET_PER_WORKER * group.size


def dense_buckets(group: ProcessGroup, parameters: list[Parameter]) -> list[Bucket]:
    """The buckets of `all_reduce_gradients`, for parameters whose gradients have the same form on all workers."""
    return _buckets_of(group, [parameter for parameter in parameters if parameter._grad_form is GradForm.DENSE])


def sum_buckets(group: ProcessGroup, buckets: list[Bucket]) -> None:
    """Replace each by its sum over the workers."""
    if group.size == 2:  # One exchange moves no more bytes than an all-reduce, and saves its two waits.
        _swap_and_add(group, buckets, {})
        return
    for bucket in buckets:
        if len(bucket) == 1:
            group.all_reduce(bucket[0])
        else:
            group.all_reduce(vector := np.concatenate(bucket))
            _scatter(vector, bucket)


def all_reduce_in_order(
    group: ProcessGroup, ranks: range, workers: int, copies: list[list[Parameter]], totals: list[Totals]
) -> Totals:
    """The same for the `copies` that `ranks` of some virtual `workers` have. Only the first copy gets the sum.

    Dense gradients are added in a fixed tree, and rows and totals in the order of the ranks.
    """
    forms = _forms(group, copies)
    sparse = [[parameters[k] for k, form in enumerate(forms) if form == GradForm.ROWS] for parameters in copies]
    messages = group.all_gather_many([totals_message(t) | _take_rows(p) for t, p in zip(totals, sparse, strict=True)])
    _add_rows(sparse[0], messages)
    # By float type, since a bucket of both would be added in float64 between processes and in float32 within one.
    dense: dict[np.dtype, dict[int, list[np.ndarray]]] = {}
    for k in (k for k, form in enumerate(forms) if form == GradForm.DENSE):
        for node, flat in tree_nodes(ranks, workers, [parameters[k].grad.reshape(-1) for parameters in copies]).items():
            dense.setdefault(flat.dtype, {}).setdefault(node, []).append(flat)
    for nodes in dense.values() if group.size > 1 else ():
        for buckets in zip(*(_buckets(flats, bucket_size(group)) for flats in nodes.values()), strict=True):
            _scatter(group.sum_tree(dict(zip(nodes, map(np.concatenate, buckets), strict=True))), buckets[0])
    return summed_totals(messages)


def _forms(group: ProcessGroup, copies: list[list[Parameter]]) -> list[int]:
    """The `GradForm` of the sum of each parameter's gradients."""
    if all(parameter._has_fixed_form for parameter in copies[0]):
        return [parameter._grad_form for parameter in copies[0]]
    forms = np.array([[parameter._grad_form for parameter in parameters] for parameters in copies], np.int8).max(axis=0)
    return np.max([message["forms"] for message in group.all_gather({"forms": forms})], axis=0).tolist()


def _scatter(vector: np.ndarray, bucket: Bucket) -> None:
    for flat in bucket:
        flat[:], vector = vector[: len(flat)], vector[len(flat) :]


def _buckets_of(group: ProcessGroup, dense: list[Parameter]) -> list[Bucket]:
    """The last layer comes first, as in the backward pass."""
    return list(_buckets([parameter.grad.reshape(-1) for parameter in reversed(dense)], bucket_size(group)))


def _buckets(arrays: list[np.ndarray], size: int) -> Iterator[Bucket]:
    """Views of flat arrays, with `size` numbers in each bucket but the last."""
    bucket: Bucket = []
    free = size
    for array in arrays:
        while len(array) >= free:
            yield [*bucket, array[:free]]
            array, bucket, free = array[free:], [], size
        bucket, free = [*bucket, array], free - len(array)
    if free < size:
        yield bucket


def _swap_and_add(group: ProcessGroup, buckets: list[Bucket], extra: Message) -> list[Message]:
    """Add the other worker's buckets to this one's. `extra` travels with the last, and both are returned by rank."""
    sent = (
        {str(k): flat for k, flat in enumerate(bucket)} | (extra if bucket is buckets[-1] else {}) for bucket in buckets
    )
    with np.errstate(over="ignore", invalid="ignore"):
        for bucket, received in zip(buckets, group.swap(sent), strict=True):
            for k, flat in enumerate(bucket):
                flat += received[str(k)]
    return [received, extra] if group.rank else [extra, received]


def _take_rows(sparse: list[Parameter]) -> Message:
    return {f"{k} {name}": array for k, table in enumerate(sparse) for name, array in table._take_rows().items()}


def _add_rows(sparse: list[Parameter], messages: list[Message]) -> None:
    for k, table in enumerate(sparse):
        for message in messages:
            part = {name.split()[1]: message[name] for name in message if name.startswith(f"{k} ")}
            rows, (size, width) = part["rows"], table._grad_shape
            if part["values"].shape != (len(rows), width) or ((rows < 0) | (rows >= size)).any():
                raise RuntimeError("fit: a worker sent rows that do not fit the table; give all executors one version")
            table._add_rows(part)


def totals_message(totals: Totals) -> Message:
    """Totals as they travel."""
    return {"totals": totals._encode()}


def summed_totals(messages: list[Message]) -> Totals:
    """The sum of the totals in some messages, in their order."""
    return sum((Totals._decode(message["totals"]) for message in messages), Totals())
