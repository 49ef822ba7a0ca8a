"""Remedies that the errors of several criteria give. The command line restates them with its flags."""

from typing import Any

import numpy as np

from sparkdl_criteria.runtime.sequences import Sequences
from sparkdl_criteria.runtime.tables import is_table, leaves

USE_TIME_DISTRIBUTED = "for sequences, wrap it in TimeDistributedMaskCriterion"
IGNORE_LABEL = "replace {} by -1, which is skipped"
MASK_LABEL = "pass padding_value={} and pad with nothing else"
NAN_PADDING = "leave such targets out by NaN padding: use TimeDistributedMaskCriterion with padding_value=float('nan')"
POOL_STEPS = "for one target per sequence, pool over the steps in the model, as with Mean(2) before its last layer"


def has_one_target_per_sequence(input: Any, target: Any) -> bool:
    """Whether the input has a vector for each step, and the target has no axis for the steps."""
    x, y = leaves(input)[0], leaves(target)[0] if is_table(target) else target
    if not _has_steps(x) or isinstance(y, Sequences) or (shape := np.shape(y))[:1] != (len(x),):
        return False
    return shape[1:2] != (x.lengths.max(initial=0) if isinstance(x, Sequences) else x.shape[1],)


def for_sequences(input: Any, target: Any) -> str:
    """The advice where the criterion takes no time axis at all."""
    return POOL_STEPS if has_one_target_per_sequence(input, target) else USE_TIME_DISTRIBUTED


def for_steps(input: Any, target: Any) -> str:
    """The advice where it takes any shape, as long as the target has the same."""
    return POOL_STEPS if has_one_target_per_sequence(input, target) else ""


def _has_steps(x: Any) -> bool:
    return x.values.ndim > 1 if isinstance(x, Sequences) else getattr(x, "ndim", 0) == 3
