"""A criterion bound to one batch."""

import abc
from typing import Any

import numpy as np

from sparkdl_criteria.core.tables import map_arrays
from sparkdl_criteria.criteria.engine.totals import Totals


class BoundLoss(abc.ABC):
    """A criterion bound to one checked batch.

    Making it fills the divisors and counts of `totals`. That comes first because a gradient is scaled by divisors,
    which under `fit` are those of all workers together. `run` then fills the sums.
    """

    #: The input as it will be read: an array, `Sequences`, or a list of them. The gradient has the same form.
    input: Any
    totals: Totals
    on_gpu = False

    @abc.abstractmethod
    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None, add: bool = False) -> None:
        """Sum the losses. Given `Totals._grad_scales()`, also overwrite or `add` to the contiguous `gradient`."""

    def new_grad_input(self) -> Any:
        """Uninitialised room for the gradient."""
        return map_arrays(np.empty_like, self.input)

    def group_offsets(self) -> list[np.ndarray]:
        """For each table of `totals`, where the columns of each of the caller's groups start, and the last ones end."""
        return [np.arange(table.shape[1] + 1) for table in self.totals._tables]
