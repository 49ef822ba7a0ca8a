"""One record for each form of each criterion: how to make it, a batch for it, and the same loss in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

import sparkdl_criteria as sdc

CLASSES = 5
WEIGHTS = np.array([0.5, 2.0, 1.0, 0.25, 3.0])
W = torch.from_numpy(WEIGHTS)


class Record(NamedTuple):
    criterion: sdc.Criterion
    #: (rng, samples) to a float64 input and a target.
    sample: Callable
    #: The loss, from tensors.
    peer: Callable


def normal(*shape):
    return lambda rng, n: (rng.standard_normal((n, *shape)), rng.standard_normal((n, *shape)))


def labelled(*steps, classes=CLASSES, skipped=-1, first=1):
    def sample(rng, n):
        labels = rng.integers(first, first + classes, (n, *steps))
        labels[1:][rng.random(labels[1:].shape) < 0.3] = skipped
        return 3 * rng.standard_normal((n, *steps, classes)), labels

    return sample


def probabilities(rng, n):
    return rng.uniform(0.05, 0.95, (n, CLASSES)), labelled()(rng, n)[1]


def padded_values(rng, n):
    x, y = normal(4, 3)(rng, n)
    y[1:][rng.random(y[1:].shape) < 0.4] = np.nan
    return x, y


def classes(y):
    return torch.where(y < 1, -100, y - 1)


def over_steps(loss, x, y):
    return sum(loss(x[:, t], classes(y[:, t])) for t in range(x.shape[1]))


def masked_weighted(x, y):
    return over_steps(lambda x, y: F.cross_entropy(x, y, W) * (y >= 0).sum(), x, y) / (y > 0).sum()


RECORDS = {
    "mse": Record(sdc.MSECriterion(), normal(3, 7), F.mse_loss),
    "mse-sum": Record(sdc.MSECriterion(size_average=False), normal(), lambda x, y: F.mse_loss(x, y, reduction="sum")),
    "nll": Record(sdc.ClassNLLCriterion(WEIGHTS), labelled(), lambda x, y: F.nll_loss(x, classes(y), W)),
    "nll-probabilities": Record(
        sdc.ClassNLLCriterion(None, False, False),
        probabilities,
        lambda x, y: F.nll_loss(x.log(), classes(y), reduction="sum"),
    ),
    "cross-entropy": Record(
        sdc.CrossEntropyCriterion(WEIGHTS), labelled(), lambda x, y: F.cross_entropy(x, classes(y), W)
    ),
    "cross-entropy-from-0": Record(
        sdc.CrossEntropyCriterion(size_average=False, index_base=0),
        labelled(classes=37, first=0),
        lambda x, y: F.cross_entropy(x, y, ignore_index=-1, reduction="sum"),
    ),
    "time": Record(
        sdc.TimeDistributedCriterion(sdc.CrossEntropyCriterion(WEIGHTS), True),
        labelled(4),
        lambda x, y: over_steps(lambda x, y: F.cross_entropy(x, y, W), x, y) / 4,
    ),
    "time-clones": Record(
        sdc.TimeDistributedCriterion(sdc.ClassNLLCriterion(), fused=False),
        labelled(4),
        lambda x, y: over_steps(F.nll_loss, x, y),
    ),
    "mask": Record(
        sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(WEIGHTS)), labelled(4, skipped=0), masked_weighted
    ),
    "mask-clones": Record(
        sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(WEIGHTS), fused=False),
        labelled(4, skipped=0),
        masked_weighted,
    ),
    "mask-nan": Record(
        sdc.TimeDistributedMaskCriterion(sdc.MSECriterion(), np.nan),
        padded_values,
        lambda x, y: F.mse_loss(x[~y.isnan()], y[~y.isnan()]),
    ),
}
