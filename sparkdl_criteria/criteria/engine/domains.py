"""Values for which a loss is undefined.

A formula gives NaN for them, which costs it a comparison. Only after a NaN loss is the value looked for, in NumPy.
"""

from typing import NamedTuple, cast

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of
from sparkdl_criteria.backend.simd.vector_math import ONE
from sparkdl_criteria.core.remedies import Remedy

#: Interpolating a mask or mixing two labels can round a few float32 steps beyond 0 or 1.
ROUNDING = cast(float, np.float32(2**-20))
SIGNS_EXPECTED = (
    "the target has labels other than 1 and -1, which this criterion expects; a label of 0 gets no gradient, and 2 "
    "counts as the class of 1. Turn labels of 0 and 1 into 2 * y - 1, and those of 1 and 2 into 2 * y - 3"
)


class OutOfDomain(NamedTuple):
    """The elements of an operand that lie outside a loss's domain."""

    #: "input" or "target".
    name: str
    array: np.ndarray
    #: True at those elements.
    wrong: np.ndarray
    #: What the error message says after "expected".
    expected: str


@helper
def nan_if(condition: bool, loss: float) -> float:
    """NaN if the condition holds, else the loss."""
    return as_type_of(np.nan, loss) if condition else loss


@helper
def outside_unit_interval(value: float) -> bool:
    """Whether a value lies outside [0, 1] by more than rounding. NaN does not."""
    return (value < -ROUNDING) | (value > ONE + ROUNDING)


def label_is_not_a_sign(x: float, y: float) -> bool:
    """Whether `y` is a number other than 1 and -1. An `_is_suspect` for `PointwiseCriterion`."""
    return (abs(y) < ONE) | (abs(y) > ONE)


def not_a_probability(name: str, array: np.ndarray, remedy: str) -> OutOfDomain:
    """The bad elements of an operand that must lie in [0, 1]."""
    wrong = outside_unit_interval.py_func(array)  # type: ignore[attr-defined]
    return OutOfDomain(name, array, wrong, f"a probability in [0, 1]; {remedy}")


def not_binary(targets: np.ndarray, mask_advice: str | None = None) -> OutOfDomain:
    """The bad elements of a target that must be 0, 1 or in between."""
    remedy = (
        "divide a mask of 0 and 255 by 255, subtract 1 from labels of 1 and 2, and turn labels of -1 and 1 into "
        f"(y + 1) / 2; {mask_advice or Remedy.MASK_TARGET.text()}"
    )
    return not_a_probability("target", targets, remedy)


def not_a_count(targets: np.ndarray) -> OutOfDomain:
    """The bad elements of a target that must not be negative."""
    return OutOfDomain("target", targets, targets < 0, f"a count of at least 0; {Remedy.MASK_TARGET.text()}")


def not_a_sign(labels: np.ndarray) -> OutOfDomain:
    """The bad elements of a target that must be 1 or -1."""
    expected = "1 (alike) or -1 (different); turn labels of 0 and 1 into 2 * y - 1"
    return OutOfDomain("target", labels, (labels != 1) & (labels != -1), expected)
