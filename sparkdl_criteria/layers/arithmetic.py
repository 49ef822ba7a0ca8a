"""NumPy arithmetic that several layers share."""

import functools
from typing import Any

import numpy as np

from sparkdl_criteria.core.sequences import like, values_of

#: Infinity and NaN pass through layers without a warning, as they do through kernels; `fit` is what stops on them.
allow_nonfinite = functools.partial(np.errstate, over="ignore", invalid="ignore")


def weight_grad(grad_output: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """[..., outputs, rows] @ [..., rows, inputs], leaving out the rows whose gradient is all 0."""
    product = grad_output @ inputs
    if np.isfinite(product.sum()):
        return product
    # Padding may hold NaN, which its gradient of 0 does not cancel.
    used = grad_output.any(axis=tuple(range(grad_output.ndim - 1)))
    return grad_output[..., used] @ inputs[..., used, :]


def add_activities(first: Any, second: Any) -> Any:
    """The sum of two arrays, `Sequences` or tables of one form. None stands for 0, also as a member."""
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, list):
        return list(map(add_activities, first, second))
    with allow_nonfinite():
        return like(first, np.asarray(values_of(first) + values_of(second)))
