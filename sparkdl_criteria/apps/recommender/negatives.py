"""The items that an event's item is ranked against in training."""

from typing import NamedTuple

import numpy as np

# This bounds the pool by the number of items, however many events there are.
_MEAN_COPIES = 16


class Negatives(NamedTuple):
    """For each event, so many uniform draws from a pool of items. A draw may be the event's own item."""

    per_event: int
    pool: np.ndarray


NO_NEGATIVES = Negatives(0, np.empty(0, np.int32))


def by_popularity(per_event: int, counts: np.ndarray) -> Negatives:
    """Each item is in the pool in proportion to its count, rounded up.

    Most uniform negatives are rare items, which teach little: on MovieLens, 64 of them did worse than 16 of these.
    """
    if not per_event:
        return NO_NEGATIVES
    copies = np.ceil(counts * min(_MEAN_COPIES / counts.mean(), 1)).astype(np.int64)
    return Negatives(per_event, np.arange(len(counts), dtype=np.int32).repeat(copies))
