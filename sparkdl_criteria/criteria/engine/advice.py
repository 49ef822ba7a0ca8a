"""What to tell a user who gives sequences to a criterion that takes none."""

import math
from typing import Any

import numpy as np

from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.sequences import Sequences, values_of
from sparkdl_criteria.core.tables import is_table, leaves

POOL_STEPS = (
    "for one target per sequence, pool over the steps: add Mean(2) to the model, before any final LogSoftMax or Sigmoid"
)


def for_steps(input: object, target: object, takes_vectors: bool = True) -> str:
    """The advice to pool, if the input has a vector for each step and the target would fit their mean."""
    x = leaves(input)[0]
    y: Any = leaves(target)[0] if is_table(target) else target
    if not _has_steps(x) or isinstance(y, Sequences) or (shape := np.shape(y))[:1] != (len(x),):
        return ""
    has_time = shape[1:2] == (x.lengths.max(initial=0) if isinstance(x, Sequences) else x.shape[1],)
    fits = math.prod(shape[1:]) == 1 or (takes_vectors and shape[1:] == values_of(x).shape[-1:])
    return POOL_STEPS if fits and not has_time else ""


def for_sequences(input: object, target: object, takes_vectors: bool = True) -> str:
    """The advice where the criterion takes no time axis at all."""
    return for_steps(input, target, takes_vectors) or Remedy.TIME_DISTRIBUTED.text()


def _has_steps(x: object) -> bool:
    return x.values.ndim > 1 if isinstance(x, Sequences) else getattr(x, "ndim", 0) == 3
