"""The short way to a kernel, for arrays that need no conversion."""

from typing import Any

import numpy as np

from sparkdl_criteria.core.checks import KERNEL_TYPES
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.loops import (
    COUNTING_COST,
    NO_COEFFICIENTS,
    NO_GRADIENT,
    STREAMED,
    Kernel,
    over_pieces,
)
from sparkdl_criteria.criteria.engine.totals import DIVISOR, Reduction

#: The loss, and the gradient if it was asked for.
Result = tuple[float, Any] | None


def is_input(x: Any) -> bool:
    """Whether it has numbers, and kernels take it as it is."""
    return type(x) is np.ndarray and x.size > 0 and x.dtype in NO_GRADIENT and x.flags.carray


def is_target(y: Any, shape: tuple[int, ...]) -> bool:
    """Whether it has this shape, and kernels take it as it is."""
    return type(y) is np.ndarray and y.shape == shape and y.dtype in KERNEL_TYPES and y.flags.carray


def with_divisor(divisor: int) -> np.ndarray:
    """A table of one column, for `summed`."""
    table = np.zeros((1, 3, 1))
    table[0, DIVISOR, 0] = divisor
    return table


def counted(count: Kernel, frame: BatchInfo, positions: int, data: tuple[Any, ...]) -> np.ndarray | None:
    """A table for `summed` from a `counting` kernel, unless that finds a bad target."""
    table = np.zeros((1, 3, frame.n_columns))
    return None if over_pieces(count, table, frame, positions, 1, COUNTING_COST, data) else table


def summed(
    total: Kernel, rule: Reduction, table: np.ndarray, frame: BatchInfo, input: Any, positions: int,
    differentiates: bool, data: tuple[Any, ...], rows: tuple[Any, ...] | None,
) -> Result:  # fmt: skip
    """Run a `summing` kernel, as `ScanWork` would, on an array or a pair. A loss of NaN may need explaining."""
    totals, scales, paired = table[0], NO_COEFFICIENTS, type(input) is not np.ndarray
    inputs = (input[0].ravel(), input[1].ravel()) if paired else (input.ravel(),)
    gradient: Any = None
    gradients: tuple[np.ndarray, ...]
    if differentiates:
        scales = rule.coefficients(totals)
        gradient = [np.empty_like(input[0]), np.empty_like(input[1])] if paired else np.empty_like(input)
        gradients = (gradient[0].ravel(), gradient[1].ravel()) if paired else (gradient.ravel(),)
    else:
        gradients = (NO_GRADIENT[inputs[0].dtype],) * len(inputs)
    data = (gradients, inputs, *data) if rows is None else (gradients, inputs, STREAMED, *rows, data)
    over_pieces(total, table, frame, positions, 1, inputs[0].size // positions, scales, data)
    loss = 0.0 + rule.loss(totals)
    return (loss, gradient) if loss == loss else None
