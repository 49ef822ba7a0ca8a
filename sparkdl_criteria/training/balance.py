"""Dealing the rows of a step out anew, so that the workers finish together and each has rows of similar length.

Rows fall to workers by their hashes. Of 32 sentences, one of two workers then has on average a fifth more tokens than
its half, and both pad short ones to long ones. For a large model it costs far less to send the batch around.
"""

import numpy as np

from sparkdl_criteria.core.collective import Collective, Message
from sparkdl_criteria.core.sequences import Batch, Sequences, offsets_of, values_of
from sparkdl_criteria.interop.module import groups
from sparkdl_criteria.interop.module.layer import TorchModule
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.training.samples import Samples


def is_worthwhile(model: Layer, largest_row: Samples, batch_size: int) -> bool:
    """Whether a batch has at most half the bytes of the PyTorch modules' weights. All workers get the same answer."""
    modules = [member for member in model._members() if isinstance(member, TorchModule)]
    weight_bytes = sum(parameter.value.nbytes for module in modules for parameter in module._parameters())
    return 0 < 2 * batch_size * sum(values_of(column).nbytes for column in largest_row.columns) <= weight_bytes


def dealt_out(collective: Collective, samples: Samples, keys: np.ndarray) -> tuple[Samples, np.ndarray]:
    """This worker's new rows with their random keys, given those that it holds. The first worker gets the shortest."""
    message = samples.to_message() | {"keys": keys}
    parts = [part for part in collective.all_gather(message) if len(part["keys"])]
    keys, origins = (np.concatenate([part[name] for part in parts]) for name in ("keys", "origins"))
    columns = [_joined(name, k, parts) for k, name in enumerate(samples.roles.names)]
    lengths = columns[0].lengths if isinstance(columns[0], Sequences) else np.ones(len(keys), np.int64)
    order = np.lexsort([keys, lengths])
    start, stop = groups.even_shares(lengths[order], collective.size)[collective.rank :][:2]
    rows = order[start:stop]
    return Samples(samples.roles, [_take(column, rows) for column in columns], origins[rows]), keys[rows]


def _joined(name: str, k: int, parts: list[Message]) -> Batch:
    arrays = [part[f"values {k}"] for part in parts]
    filled = [array for array in arrays if len(array)] or arrays[:1]  # Empty sequences do not tell their steps' shape.
    if len(shapes := sorted({array.shape[1:] for array in filled})) > 1:
        raise ValueError(
            f"fit: {name} has inner arrays of shape {shapes[0]} and of {shapes[1]}; only the outermost array may vary "
            "in length"
        )
    if f"lengths {k}" not in parts[0]:
        return np.concatenate(filled)
    return Sequences(np.concatenate(filled), np.concatenate([part[f"lengths {k}"] for part in parts]))


def _take(column: Batch, rows: np.ndarray) -> Batch:
    if isinstance(column, np.ndarray):
        return column[rows]
    offsets = offsets_of(lengths := column.lengths[rows])
    steps = np.repeat(column._offsets[rows] - offsets[:-1], lengths) + np.arange(offsets[-1])
    return Sequences._trusted(column.values[steps], offsets)
