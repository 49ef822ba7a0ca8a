"""Noticing that BigDL's default padding of 0 masks targets which are truly 0."""

import math
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.jit import helper, kernel
from sparkdl_criteria.criteria.engine.batch import BatchInfo

WARNING = (
    "TimeDistributedMaskCriterion: targets that are 0 but do not look like padding are left out of the loss, since "
    "padding_value is 0 by default; pass padding_value=float('nan') and pad with NaN, if at all. "
    "If 0 does mean no target, pass padding_value=0"
)


class RealTarget(NamedTuple):
    """The targets of all steps, [steps, ...], of a criterion for which 0 is a value like any other."""

    values: np.ndarray
    #: Whether a mask drops single elements, and not whole steps.
    elementwise: bool

    def masks_any(self) -> bool:
        """Whether the padding 0 drops any target."""
        return not self._kept().all()

    def masks_inner(self, sequences: int) -> bool:
        """Whether it drops a target within or between the real steps, given the number of equally long sequences."""
        kept = self._kept()
        return bool(kept.size) and _has_gap(kept.ravel(), kept.size // sequences, math.prod(kept.shape[1:]))

    def _kept(self) -> np.ndarray:
        """Not 0 where a target counts."""
        return self.values if self.elementwise else BatchInfo(padding=0.0).unpadded(self.values, len(self.values))


@kernel
def _has_gap(values: np.ndarray, row_size: int, step_size: int) -> bool:
    """Whether the numbers other than 0 in some row are not one run of whole steps."""
    for start in range(0, len(values), row_size):
        row = values[start : start + row_size]
        filled, first = _count_nonzero(row), 0
        while filled and row[first] == 0:
            first += 1
        if filled % step_size or _count_nonzero(row[first : first + filled]) < filled:
            return True
    return False


@helper
def _count_nonzero(values: np.ndarray) -> int:
    count = 0
    for k in range(len(values)):
        count += values[k] != 0
    return count
