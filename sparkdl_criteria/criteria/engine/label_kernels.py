"""Reading class labels inside kernels: which are skipped, which are valid, and what they weigh."""

from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, is_whole
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.criteria.engine.batch import is_padding
from sparkdl_criteria.criteria.engine.loops import count_kernel

SKIPPED = -1


class Labels(NamedTuple):
    """The labels of a batch, and how to read them.

    `base`, `ignored` and `padding` are integers if the labels are, since AVX2 cannot convert int64 vectors to floats.
    """

    #: The flat target.
    target: np.ndarray
    n_classes: int
    #: A weight for each class, or an empty array if they are equal.
    weights: np.ndarray
    #: The label of the first class.
    base: float
    #: A label that is skipped as -1 is.
    ignored: float
    #: Whether there is a mask, which skips `padding`.
    masked: bool
    padding: float


@helper
def label_status(label: float, labels: Labels) -> tuple[bool, bool, bool]:
    """Whether a label adds to the count of targets, whether it is skipped, and whether it names a class."""
    padded = labels.masked & is_padding(label, labels.padding)
    skipped = padded | (label == SKIPPED) | (label == labels.ignored)
    valid = (label >= labels.base) & (label < labels.base + labels.n_classes) & is_whole(label)
    return not (padded if labels.masked else skipped), skipped, valid


@helper
def read_classes(labels: Labels, first: int, out: np.ndarray) -> np.ndarray:
    """Fill `out` with the classes of the checked labels from `first` on, counted from 0, or SKIPPED."""
    target = labels.target[first:]
    for k in range(len(out)):
        label = as_type_of(target[k], labels.base)
        out[k] = np.int32(SKIPPED if label_status(label, labels)[1] else label - labels.base)
    return out


@helper
def plane_run(first: int, done: int, classes: np.ndarray, n_classes: int, plane: int) -> tuple[int, np.ndarray]:
    """The next of a block's `classes` that lie in one sample, and where their class 0 starts in the flat input."""
    sample, pixel = divmod(first + done, plane)
    return sample * n_classes * plane + pixel, classes[done : done + plane - pixel]


@helper
def class_weight(weights: np.ndarray, label: int) -> float:
    """The weight of a class counted from 0."""
    return weights[label] if len(weights) else 1.0


@helper
def weigh(weight: float, loss: float) -> float:
    """The product, with 0 for an infinite loss of weight 0. NaN stays NaN."""
    return ZERO if (weight == ZERO) & (abs(loss) == np.inf) else weight * loss


@count_kernel
@helper
def count_labels(first: int, divisors: np.ndarray, counts: np.ndarray, labels: Labels, weights_divide: bool) -> int:
    """Check each label, and count it. It adds 1 to the divisor, or its class weight if `weights_divide`."""
    target, weighted, wrong = labels.target[first:], weights_divide and len(labels.weights) > 0, 0
    for k in range(len(counts)):
        counted, skipped, valid = label_status(as_type_of(target[k], labels.base), labels)
        divisors[k] = 0.0 if skipped else (1.0 if valid else -1.0)
        counts[k] = 1.0 if counted else 0.0
        wrong += not (skipped | valid)
    if wrong or weighted:
        for k in range(len(counts)):
            if divisors[k] < 0:
                return first + k
            if divisors[k] > 0 and weighted:
                divisors[k] = labels.weights[np.int64(target[k] - labels.base)]
    return -1
