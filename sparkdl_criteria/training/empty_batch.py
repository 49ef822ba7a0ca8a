"""The batch that a worker trains on in a step for which it has no rows.

Layers and criteria may call the collective, so every worker must run every step. One without rows runs on a real row's
shapes and dtypes with a batch axis of length 0. That adds nothing to any sum and touches no row of an embedding.

The batch is rectangular even if the rows differ in length. Every model must take that form, since a batch of one row
has it, whereas many layers refuse `Sequences`.
"""

import numpy as np

from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.samples import Samples, rectangular_if_even
from sparkdl_criteria.training.store import Store


def example_row(group: ProcessGroup, store: Store) -> Samples:
    """The largest row that any worker holds, on every worker. At least one worker must have a row.

    A smaller row may be too short for a window, or be an empty sequence that does not tell the shape of its steps.
    """
    message: Message = {}
    if len(store):
        row, row_hash = store.largest_row()
        message = {str(k): values_of(rectangular_if_even(column)) for k, column in enumerate(row.columns)}
        message |= {"origins": row.origins, "hash": np.array([row_hash])}
    message = group.all_merge(message, lambda *both: max(both, key=_size))
    return Samples(store.roles, [message[str(k)] for k in range(len(store.roles.names))], message["origins"])


def without_rows(example: Samples) -> Samples:
    """No rows, in the shapes and dtypes of the result of `example_row`."""
    return Samples(example.roles, [values_of(column)[:0].copy() for column in example.columns], example.origins[:0])


def _size(message: Message) -> tuple[int, list[int]]:
    return sum(array.size for array in message.values()), message["hash"].tolist() if message else []
