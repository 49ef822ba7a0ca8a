"""The records of the criteria over the whole batch, and the same losses in PyTorch."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from criterion_record import LABELS, REAL, Record, labelled

import sparkdl_criteria as sdc


def info_nce(x, _=None, temperature=0.05, symmetric=False, reduction="mean"):
    logits, labels = F.normalize(x[0]) @ F.normalize(x[1]).T / temperature, torch.arange(len(x[0]))
    sides = [logits, logits.T][: 1 + symmetric]
    return sum(F.cross_entropy(side, labels, reduction=reduction) for side in sides) / len(sides)


def _softmax_and_one_hot(x, classes):
    """Both as [counted pixels, classes]. `classes` count from 0, and those below are skipped."""
    kept = classes >= 0
    return x.movedim(1, -1)[kept].softmax(1), F.one_hot(classes[kept].long(), x.shape[1]).to(x.dtype)


def soft_dice(x, classes, smooth=1e-5, first=0):
    p, y = _softmax_and_one_hot(x, classes)
    return 1 - ((2 * (p * y).sum(0) + smooth) / (p.sum(0) + y.sum(0) + smooth))[first:].mean()


def tversky(x, classes, alpha, beta, smooth=1e-5, first=0):
    p, y = _softmax_and_one_hot(x, classes)
    hits, errors = (p * y).sum(0), (alpha * p * (1 - y) + beta * (1 - p) * y).sum(0)
    return 1 - ((hits + smooth / 2) / (hits + errors + smooth / 2))[first:].mean()


def pixels(*plane, **options):
    def sample(rng, n):
        x, y = labelled(*plane, **options)(rng, n)
        return np.moveaxis(x, -1, 1).copy(), y

    return sample


def embeddings(rng, n):
    return [rng.standard_normal((n, 19)), rng.standard_normal((n, 19))], None


RECORDS = {
    "info-nce": Record(sdc.InfoNCECriterion(), embeddings, info_nce, REAL, fused=False, max_samples=1100),
    "info-nce-symmetric": Record(
        sdc.InfoNCECriterion(0.25, symmetric=True),
        embeddings,
        functools.partial(info_nce, temperature=0.25, symmetric=True),
        REAL,
        fused=False,
        max_samples=1100,
    ),
    "soft-dice": Record(sdc.SoftDiceCriterion(), pixels(5, 7, classes=3), lambda x, y: soft_dice(x, y - 1), LABELS),
    "tversky": Record(
        sdc.TverskyCriterion(0.25, 1.5, smooth=0.5, include_background=False, index_base=0, ignore_label=9),
        labelled(skipped=9, first=0),
        lambda x, y: tversky(x, torch.where(y == 9, -1, y), 0.25, 1.5, 0.5, 1),
        LABELS,
    ),
}
