"""How a layer or a criterion combines numbers with the other workers of a training run."""

from typing import Protocol

import numpy as np

#: Named arrays. Their shapes may differ from worker to worker.
Message = dict[str, np.ndarray]


class Collective(Protocol):
    """The workers that hold the parts of one batch. All must make the same calls in the same order, rows or no rows."""

    #: This worker's number, counted from 0, and the number of workers.
    rank: int
    size: int

    def all_reduce(self, vector: np.ndarray) -> None:
        """Replace a vector by its sum over the workers. All get the same bits."""

    def all_gather(self, message: Message) -> list[Message]:
        """Every worker's message, by rank."""


class _SingleWorker:
    rank, size = 0, 1

    def all_reduce(self, vector: np.ndarray) -> None:
        pass

    def all_gather(self, message: Message) -> list[Message]:
        return [message]


#: The collective wherever one process holds the whole batch: both calls are the identity.
SINGLE_WORKER: Collective = _SingleWorker()
