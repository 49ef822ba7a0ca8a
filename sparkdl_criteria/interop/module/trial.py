"""Finding out how a module treats sequences, by running one row alone and then padded beside a longer one."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from sparkdl_criteria.core.sequences import Batch, Sequences
from sparkdl_criteria.core.tables import Activity, leaves, map_leaves
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.interop.module.call import INPUT_ERRORS, Caller, as_array
from sparkdl_criteria.interop.module.state import OWNER

# The shorter row has at most this many steps, and the longer twice as many. That is cheap, and enough for any stride.
_SHORT = 8
# Far above the rounding of float32, and far below what padding does where it counts.
_TOLERANCE = 1e-3


class Findings(NamedTuple):
    """What a trial has shown."""

    #: For each output, whether it has a row for each step. Empty if the trial failed.
    per_step: list[bool]
    #: Whether a padded row has the output that it has alone.
    may_pad: bool


def layout(x: Activity) -> tuple[bool | None, ...]:
    """For each member: None for an array, else whether it has the lengths of the first `Sequences`.

    Findings hold only for the layout of their trial, and on Spark that may change from batch to batch.
    """
    offsets = [member._offsets if isinstance(member, Sequences) else None for member in leaves(x)]
    return tuple(None if found is None else np.array_equal(found, leaves(offsets)[0]) for found in offsets)


def run(caller: Caller, x: Activity) -> Findings:
    """A trial on the steps of the longest row of the first member of `x` that is `Sequences`."""
    lead = next(member for member in leaves(x) if isinstance(member, Sequences))
    row, lengths = int(lead.lengths.argmax()), [_SHORT, 2 * _SHORT]
    if _SHORT // 2 < lead.lengths[row] < 2 * _SHORT:  # The module may take no more than this.
        lengths = [int(lead.lengths[row]) // 2, int(lead.lengths[row])]

    def two_rows(batch: Batch) -> Batch:
        if isinstance(batch, np.ndarray):
            return batch[[row, row]]
        steps = lengths if np.array_equal(batch._offsets, lead._offsets) else [len(batch[row])] * 2
        return Sequences.from_list([np.resize(batch[row], (count, *batch.values.shape[1:])) for count in steps])

    pair = map_leaves(two_rows, x)
    try:
        with caller.quietly(), _without_zero_weights(caller.module):
            alone, both = ([*map(as_array, leaves(caller(pair, np.arange(rows)).output))] for rows in (1, 2))
        per_step = [
            (a.shape[1:2], b.shape[1:2]) == ((lengths[0],), (lengths[1],)) for a, b in zip(alone, both, strict=True)
        ]
        padded = [b[:1, : lengths[0]] if steps else b[:1] for b, steps in zip(both, per_step, strict=True)]
    except INPUT_ERRORS:  # It may take one length only. If the row is to blame, the real call will say so.
        return Findings([], False)
    if not caller.takes_mask or any(a.shape != b.shape for a, b in zip(alone, padded, strict=True)):
        return Findings(per_step, False)
    if any(
        np.abs(a - b).max(initial=0) > _TOLERANCE * np.abs(a).max(initial=0) for a, b in zip(alone, padded, strict=True)
    ):
        # Another input may have the lengths of the first by chance, and then the mask is not meant for it.
        if sum(map(bool, layout(x))) == 1:
            warn(
                f"{OWNER}: padding changes the module's output in spite of attention_mask, so only rows of equal "
                "length share a call; it would be faster if it used the mask wherever it mixes steps, as in a mean"
            )
        return Findings(per_step, False)
    return Findings(per_step, True)


@contextlib.contextmanager
def _without_zero_weights(module: torch.nn.Module) -> Iterator[None]:
    """A layer that starts at or near 0 would hide what padding does once it is trained. It gets random weights."""
    generator = torch.Generator().manual_seed(0)
    kept = [
        (tensor, tensor.data)
        for tensor in module.parameters()
        if tensor.requires_grad and tensor.numel() and max(map(abs, tensor.aminmax())) < _TOLERANCE
    ]
    try:
        for tensor, data in kept:
            tensor.data = 0.05 * torch.randn(data.shape, dtype=data.dtype, generator=generator)
        yield
    finally:
        for tensor, data in kept:
            tensor.data = data
