"""Noticing that BigDL's default padding of 0 masks targets which are truly 0."""

import math
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.criteria.work import Frame
from sparkdl_criteria.runtime.jit import kernel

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
        """Whether it drops a target within or between the real steps of so many sequences of one length."""
        kept = self._kept()
        return bool(kept.size) and _has_gap(kept.reshape(sequences, -1), math.prod(kept.shape[1:]))

    def _kept(self) -> np.ndarray:
        """Not 0 where a target counts."""
        return self.values if self.elementwise else Frame(padding=0.0).unpadded(self.values, len(self.values))


@kernel
def _has_gap(rows: np.ndarray, step_size: int) -> bool:
    """Whether the numbers other than 0 in some row are not one run of whole steps."""
    for row in rows:
        runs = filled = np.int64(row[0] != 0)
        before, after = row[:-1], row[1:]
        for k in range(len(after)):
            runs += (after[k] != 0) & (before[k] == 0)
            filled += after[k] != 0
        if runs > 1 or filled % step_size:
            return True
    return False
