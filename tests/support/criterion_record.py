"""What the generic tests know of a criterion, and the samplers that several families share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import sparkdl_criteria as sdc

CLASSES = 5
WEIGHTS = np.array([0.5, 2.0, 1.0, 0.25, 3.0])
W = torch.from_numpy(WEIGHTS)


class Domain(NamedTuple):
    """Values for the first array of the target: those that pass in silence, that raise, and that warn."""

    legal: tuple
    refused: tuple = ()
    warned: tuple = ()


REAL = Domain((-100, -1, 0, 0.5, 2, 255))
LABELS = Domain((1, 2), (99, 255, -7, -100, 1.5, np.nan, 2.0**40))
PROBABILITIES = Domain((0, 0.25, 1, 1 + 2e-7, -1e-9), (255, 2, 1.001, -0.001, -1, np.inf))
COUNTS = Domain((0, 0.5, 255), (-1, -0.001))
SIGNS = Domain((1, -1), (0, 2, 0.5, 99, -7, 1.5, np.nan, 2.0**40))
#: BigDL takes any label here, so old programs may rely on that.
LENIENT_SIGNS = Domain((1, -1), warned=(0, 2, 0.5, 255))
#: These criteria state what they make of other targets.
NOT_NEGATIVE = Domain((0, 0.5, 255), warned=(-0.5, -100))
LENIENT_PROBABILITIES = Domain((0, 0.5, 1), warned=(-0.5, 2, 255))
NOT_ZERO = Domain((-1, 0.5, 255), warned=(0,))


class Record(NamedTuple):
    criterion: sdc.Criterion
    #: (rng, samples) to a float64 input and a target.
    sample: Callable
    #: The loss, from tensors.
    peer: Callable
    domain: Domain
    #: What a mask counts for one sample, if not the elements of its target.
    targets_per_sample: int | None = None
    fused: bool = True
    #: The largest batch to test, for a criterion whose time grows with the square of that.
    max_samples: int = 2**31


def normal(*shape):
    return lambda rng, n: (rng.standard_normal((n, *shape)), rng.standard_normal((n, *shape)))


def labelled(*steps, classes=CLASSES, skipped=-1, first=1):
    def sample(rng, n):
        labels = rng.integers(first, first + classes, (n, *steps))
        labels[1:][rng.random(labels[1:].shape) < 0.3] = skipped
        return 3 * rng.standard_normal((n, *steps, classes)), labels

    return sample
