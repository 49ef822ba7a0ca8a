"""One record for each form of each criterion: how to make it, a batch, the same loss in PyTorch, and its domain."""

import batch_records
import formula_records
import numpy as np
import sequence_records
import torch
from criterion_record import (
    CLASSES,
    COUNTS,
    LABELS,
    LENIENT_PROBABILITIES,
    LENIENT_SIGNS,
    NOT_NEGATIVE,
    NOT_ZERO,
    PROBABILITIES,
    REAL,
    SIGNS,
    WEIGHTS,
    Record,
    W,
    labelled,
    normal,
)
from own_criteria import Absolute, Huber, Quartic
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F

import sparkdl_criteria as sdc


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


def uniform(low, high, *shape):
    return lambda rng, n: tuple(rng.uniform(low, high, (2, n, *shape)))


def log_probabilities(rng, n):
    x, y = uniform(0.01, 1, 5)(rng, n)
    return np.log(x), y


def signs(*shape):
    return lambda rng, n: (rng.standard_normal((n, *shape)), rng.choice([-1.0, 1.0], (n, *shape)))


def pairs(*shape):
    return lambda rng, n: (list(normal(*shape)(rng, n)), rng.choice([-1.0, 1.0], n))


def moments(rng, n):
    return list(normal(4)(rng, n)), rng.standard_normal((n, 4))


def pixels(*plane):
    def sample(rng, n):
        x, y = labelled(*plane)(rng, n)
        return np.ascontiguousarray(np.moveaxis(x, -1, 1)), y

    return sample


def label_lists(rng, n):
    y = rng.integers(1, 7, (n, 6))
    y[np.arange(n), rng.integers(1, 6, n)] = 0
    return rng.standard_normal((n, 6)), y


def every_label(rng, n):
    return rng.standard_normal((n, CLASSES)), rng.integers(1, CLASSES + 1, n)


def boxes(rng, n):
    return rng.standard_normal((n, 4)), [rng.standard_normal((n, 4)), *uniform(0, 2, 4)(rng, n)]


def two_heads(rng, n):
    return [list(side) for side in zip(labelled()(rng, n), normal(3)(rng, n), strict=True)]


def cosine(x, y):
    return F.cosine_similarity(x, y, -1)


def focal(x, y):
    surprise = F.cross_entropy(x, classes(y), reduction="none")
    weights = W[y.clamp(min=1) - 1] * (y > 0)
    return (weights * (1 - (-surprise.clamp(min=1e-12)).exp()) ** 1.5 * surprise).sum() / weights.sum()


def simplex(x, y):
    corners = torch.linalg.cholesky((CLASSES * torch.eye(CLASSES - 1, dtype=x.dtype) - 1) / (CLASSES - 1))
    return F.mse_loss(x, F.pad(torch.cat([corners, -corners.sum(0, keepdim=True)]), (0, 1))[y - 1])


def box_loss(x, y):
    return (y[2] * F.smooth_l1_loss(y[1] * x, y[1] * y[0], reduction="none", beta=0.25)).sum() / len(x)


def binary(x, y):
    return -(W * (y * (x + 1e-12).log() + (1 - y) * (1 - x + 1e-12).log())).mean()


def softmax_with(mode, divisor):
    def peer(x, y):
        return F.cross_entropy(x, torch.where(y == 9, -100, y - 1), reduction="sum") / divisor(y)

    def sample(rng, n):
        x, y = pixels(3)(rng, n)
        return x, np.where(y < 0, 9, y)

    return Record(sdc.SoftmaxWithCriterion(9, mode), sample, peer, LABELS)


def smoothed(x, y):
    return F.cross_entropy(x, classes(y), W, label_smoothing=0.2)


def by_sample(*fields, **more):
    return Record(*fields, targets_per_sample=1, **more)


PROJECTION = np.linspace(-1, 2, 6).reshape(2, 3)
MIX = np.sin(np.arange(CLASSES**2)).reshape(CLASSES, CLASSES)

RECORDS = {
    "mse": Record(sdc.MSECriterion(), normal(3, 7), F.mse_loss, REAL),
    "mse-sum": Record(
        sdc.MSECriterion(size_average=False), normal(), lambda x, y: F.mse_loss(x, y, reduction="sum"), REAL
    ),
    "nll": Record(sdc.ClassNLLCriterion(WEIGHTS), labelled(), lambda x, y: F.nll_loss(x, classes(y), W), LABELS),
    "nll-probabilities": Record(
        sdc.ClassNLLCriterion(None, False, False),
        probabilities,
        lambda x, y: F.nll_loss(x.log(), classes(y), reduction="sum"),
        LABELS,
    ),
    "cross-entropy": Record(
        sdc.CrossEntropyCriterion(WEIGHTS), labelled(), lambda x, y: F.cross_entropy(x, classes(y), W), LABELS
    ),
    "cross-entropy-from-0": Record(
        sdc.CrossEntropyCriterion(size_average=False, index_base=0),
        labelled(classes=37, first=0),
        lambda x, y: F.cross_entropy(x, y, ignore_index=-1, reduction="sum"),
        LABELS,
    ),
    "linear-cross-entropy": Record(
        sdc.LinearCrossEntropyCriterion(CLASSES, CLASSES, WEIGHTS, label_smoothing=0.2, init_weight=MIX, init_bias=W),
        labelled(),
        lambda x, y: smoothed(F.linear(x, torch.tensor(MIX), W), y),
        LABELS,
        fused=False,
    ),
    "time": Record(
        sdc.TimeDistributedCriterion(sdc.CrossEntropyCriterion(WEIGHTS), True),
        labelled(4),
        lambda x, y: over_steps(lambda x, y: F.cross_entropy(x, y, W), x, y) / 4,
        LABELS,
    ),
    "time-clones": Record(
        sdc.TimeDistributedCriterion(sdc.ClassNLLCriterion(), fused=False),
        labelled(4),
        lambda x, y: over_steps(F.nll_loss, x, y),
        LABELS,
        fused=False,
    ),
    "mask": Record(
        sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(WEIGHTS)),
        labelled(4, skipped=0),
        masked_weighted,
        LABELS,
    ),
    "mask-clones": Record(
        sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(WEIGHTS), fused=False),
        labelled(4, skipped=0),
        masked_weighted,
        LABELS,
        fused=False,
    ),
    "mask-nan": Record(
        sdc.TimeDistributedMaskCriterion(sdc.MSECriterion(), np.nan),
        padded_values,
        lambda x, y: F.mse_loss(x[~y.isnan()], y[~y.isnan()]),
        REAL,
    ),
    "smoothed": Record(sdc.CrossEntropyCriterion(WEIGHTS, label_smoothing=0.2), labelled(), smoothed, LABELS),
    "spatial-nll": Record(
        sdc.SpatialClassNLLCriterion(WEIGHTS), pixels(2, 3), lambda x, y: F.nll_loss(x, classes(y), W), LABELS
    ),
    "spatial": Record(
        sdc.SpatialCrossEntropyCriterion(WEIGHTS), pixels(3, 7), lambda x, y: F.cross_entropy(x, classes(y), W), LABELS
    ),
    "volumetric": Record(
        sdc.VolumetricCrossEntropyCriterion(WEIGHTS, label_smoothing=0.2), pixels(2, 1, 3), smoothed, LABELS
    ),
    "softmax-valid": softmax_with("VALID", lambda y: (y != 9).sum()),
    "softmax-full": softmax_with("FULL", torch.numel),
    "softmax-batch": softmax_with("BATCH_SIZE", len),
    "softmax-none": softmax_with("NONE", lambda y: 1),
    "focal": Record(sdc.FocalCriterion(1.5, WEIGHTS), labelled(), focal, LABELS),
    "focal-pixels": Record(sdc.FocalCriterion(1.5, WEIGHTS), pixels(4), focal, LABELS),
    "simplex": Record(sdc.ClassSimplexCriterion(CLASSES), every_label, simplex, LABELS),
    "categorical": by_sample(
        sdc.CategoricalCrossEntropy(), uniform(0.05, 1, 4), lambda x, y: F.cross_entropy(x.log(), y.argmax(1)), REAL
    ),
    "abs": Record(sdc.AbsCriterion(), normal(5), F.l1_loss, REAL),
    "l1": Record(sdc.L1Cost(), lambda rng, n: (rng.standard_normal((n, 5)), None), lambda x, _: x.abs().sum(), REAL, 5),
    "smooth-l1": Record(sdc.SmoothL1Criterion(), normal(5), F.smooth_l1_loss, REAL),
    "boxes": by_sample(sdc.SmoothL1CriterionWithWeights(2), boxes, box_loss, REAL),
    "boxes-by-num": by_sample(
        sdc.SmoothL1CriterionWithWeights(1, 7),
        normal(4),
        lambda x, y: F.smooth_l1_loss(x, y, reduction="sum") / 7,
        REAL,
    ),
    "percentage": Record(
        sdc.MeanAbsolutePercentageCriterion(), normal(5), lambda x, y: 100 * ((x - y) / y).abs().mean(), NOT_ZERO
    ),
    "logarithmic": Record(
        sdc.MeanSquaredLogarithmicCriterion(),
        lambda rng, n: (rng.standard_normal((n, 5)), rng.random((n, 5))),
        lambda x, y: F.mse_loss(x.clamp(min=1e-7).log1p(), y.clamp(min=1e-7).log1p()),
        NOT_NEGATIVE,
    ),
    "poisson": Record(
        sdc.PoissonCriterion(), uniform(0.1, 4, 5), lambda x, y: F.poisson_nll_loss(x, y, False, eps=1e-7), COUNTS
    ),
    "bce": Record(sdc.BCECriterion(WEIGHTS), uniform(0.01, 0.99, 2, 5), binary, PROBABILITIES),
    "logits": Record(
        sdc.BCEWithLogitsCriterion(WEIGHTS),
        lambda rng, n: (9 * rng.standard_normal((n, 5)), rng.random((n, 5))),
        lambda x, y: F.binary_cross_entropy_with_logits(x, y, W),
        PROBABILITIES,
    ),
    "multi-label-soft": Record(
        sdc.MultiLabelSoftMarginCriterion(), uniform(0, 1, 5), F.multilabel_soft_margin_loss, PROBABILITIES
    ),
    "soft-margin": Record(sdc.SoftMarginCriterion(), signs(5), F.soft_margin_loss, LENIENT_SIGNS),
    "dist-kl": Record(
        sdc.DistKLDivCriterion(False),
        log_probabilities,
        lambda x, y: F.kl_div(x, y, reduction="sum"),
        LENIENT_PROBABILITIES,
    ),
    "kullback-leibler": by_sample(
        sdc.KullbackLeiblerDivergenceCriterion(),
        uniform(0.01, 0.99, 5),
        lambda x, y: F.kl_div(x.log(), y, reduction="batchmean"),
        LENIENT_PROBABILITIES,
    ),
    "policy": by_sample(sdc.PGCriterion(True), uniform(0.01, 1, 5), lambda x, y: -(y * x.log()).sum() / len(x), REAL),
    "kld": by_sample(
        sdc.KLDCriterion(),
        lambda rng, n: (moments(rng, n)[0], None),
        lambda x, _: kl_divergence(Normal(x[0], (x[1] / 2).exp()), Normal(0, 1)).sum(1).mean(),
        REAL,
    ),
    "gaussian": Record(
        sdc.GaussianCriterion(), moments, lambda x, y: -Normal(x[0], (x[1] / 2).exp()).log_prob(y).sum(), REAL
    ),
    "margin": Record(
        sdc.MarginCriterion(0.5, squared=True),
        signs(5),
        lambda x, y: F.relu(0.5 - x * y).square().mean(),
        LENIENT_SIGNS,
    ),
    "ranking": Record(
        sdc.MarginRankingCriterion(0.5), pairs(), lambda x, y: F.margin_ranking_loss(*x, y, 0.5), LENIENT_SIGNS
    ),
    "hinge": Record(sdc.HingeEmbeddingCriterion(0.5), signs(5), lambda x, y: F.hinge_embedding_loss(x, y, 0.5), SIGNS),
    "l1-hinge": Record(
        sdc.L1HingeEmbeddingCriterion(5),
        pairs(4),
        lambda x, y: F.hinge_embedding_loss((x[0] - x[1]).abs().sum(1), y, 5, reduction="sum"),
        SIGNS,
    ),
    "multi-margin": Record(
        sdc.MultiMarginCriterion(2, WEIGHTS, 0.5),
        every_label,
        lambda x, y: F.multi_margin_loss(x, y - 1, 2, 0.5, W),
        LABELS,
    ),
    "multi-label": by_sample(
        sdc.MultiLabelMarginCriterion(), label_lists, lambda x, y: F.multilabel_margin_loss(x, y - 1), LABELS
    ),
    "cosine-distance": by_sample(sdc.CosineDistanceCriterion(), normal(19), lambda x, y: 1 - cosine(x, y).mean(), REAL),
    "cosine-proximity": Record(
        sdc.CosineProximityCriterion(), normal(2, 19), lambda x, y: -cosine(x, y).sum() / x.numel(), REAL, 2
    ),
    "cosine-embedding": Record(
        sdc.CosineEmbeddingCriterion(-0.125), pairs(19), lambda x, y: F.cosine_embedding_loss(*x, y, -0.125), SIGNS
    ),
    "dot": by_sample(sdc.DotProductCriterion(), normal(5), lambda x, y: (x * y).sum(), REAL),
    "dice": by_sample(
        sdc.DiceCoefficientCriterion(True, 0.5),
        uniform(0, 1, 3, 4),
        lambda x, y: 1 - ((2 * (x * y).sum((1, 2)) + 0.5) / ((x + y).sum((1, 2)) + 0.5)).mean(),
        PROBABILITIES,
    ),
    "multi": Record(
        sdc.MultiCriterion().add(sdc.CrossEntropyCriterion(WEIGHTS)).add(sdc.ClassNLLCriterion(None, False), 0.25),
        labelled(),
        lambda x, y: F.cross_entropy(x, classes(y), W) + 0.25 * F.nll_loss(x, classes(y), reduction="sum"),
        LABELS,
    ),
    "parallel": Record(
        sdc.ParallelCriterion().add(sdc.CrossEntropyCriterion(WEIGHTS), 2).add(sdc.MSECriterion()),
        two_heads,
        lambda x, y: 2 * F.cross_entropy(x[0], classes(y[0]), W) + F.mse_loss(x[1], y[1]),
        LABELS,
    ),
    "transformer": Record(
        sdc.TransformerCriterion(sdc.MSECriterion(), sdc.Linear(3, 2, False, init_weight=PROJECTION), sdc.Tanh()),
        lambda rng, n: (rng.standard_normal((n, 3)), rng.standard_normal((n, 2))),
        lambda x, y: F.mse_loss(x @ torch.tensor(PROJECTION).T, y.tanh()),
        REAL,
        fused=False,
    ),
    "own-numpy": by_sample(Quartic(), normal(3), lambda x, y: ((x - y) ** 4).sum() / len(x), REAL, fused=False),
    "own-elementwise": Record(Absolute(), normal(3), F.l1_loss, REAL, fused=False),
    "own-formula": Record(Huber(0.5), normal(3), lambda x, y: F.huber_loss(x, y, delta=0.5), REAL),
    **formula_records.RECORDS,
    **sequence_records.RECORDS,
    **batch_records.RECORDS,
}
