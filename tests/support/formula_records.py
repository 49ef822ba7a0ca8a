"""The records of the criteria that are one formula and that BigDL lacks."""

import torch
from criterion_record import COUNTS, REAL, Record, normal
from torch.distributions import NegativeBinomial
from torch.nn import functional as F

import sparkdl_criteria as sdc

LEVELS = [0.125, 0.5, 0.9]


def pinball(x, y, levels=LEVELS):
    error, levels = y[..., None] - x, torch.tensor(levels, dtype=x.dtype)
    return torch.maximum(levels * error, (levels - 1) * error).mean()


def tweedie(x, y, power=1.3):
    a, b = 2 - power, 1 - power
    return (y**a / (a * b) - y * (b * x).exp() / b + (a * x).exp() / a).mean()


def negative_binomial(log_mean, log_dispersion, y):
    counts = NegativeBinomial((-log_dispersion).exp(), logits=log_mean + log_dispersion, validate_args=False)
    return -counts.log_prob(y).mean()


def distillation(x, y, temperature=2.5):
    student, teacher = (F.log_softmax(logits / temperature, -1) for logits in (x, y))
    return temperature**2 * F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1).mean()


def counts(rng, n):
    return rng.standard_normal((n, 5)), rng.poisson(2, (n, 5)).astype(float)


def counts_with_dispersion(rng, n):
    log_mean, y = counts(rng, n)
    return [log_mean, rng.standard_normal((n, 5))], y


def mean_and_variance(rng, n):
    mean, y = normal(4)(rng, n)
    return [mean, rng.uniform(0.2, 3, (n, 4))], y


def without_target(members, *shape):
    return lambda rng, n: (list(rng.standard_normal((members, n, *shape))), None)


RECORDS = {
    "huber": Record(sdc.HuberCriterion(0.7), normal(5), lambda x, y: F.huber_loss(x, y, delta=0.7), REAL),
    "quantile": Record(
        sdc.QuantileCriterion(LEVELS),
        lambda rng, n: (rng.standard_normal((n, 2, 3)), rng.standard_normal((n, 2))),
        pinball,
        REAL,
    ),
    "tweedie": Record(sdc.TweedieCriterion(1.3), counts, tweedie, COUNTS),
    "poisson-nll": Record(
        sdc.PoissonNLLCriterion(full=True), counts, lambda x, y: F.poisson_nll_loss(x, y, full=True), COUNTS
    ),
    "negative-binomial": Record(
        sdc.NegativeBinomialCriterion(), counts_with_dispersion, lambda x, y: negative_binomial(*x, y), COUNTS
    ),
    "gaussian-nll": Record(
        sdc.GaussianNLLCriterion(), mean_and_variance, lambda x, y: F.gaussian_nll_loss(x[0], y, x[1]), REAL
    ),
    "gaussian-nll-columns": Record(
        sdc.GaussianNLLCriterion(full=True, log_variance=True),
        lambda rng, n: (rng.standard_normal((n, 3, 2)), rng.standard_normal((n, 3))),
        lambda x, y: F.gaussian_nll_loss(x[..., 0], y, x[..., 1].exp(), full=True),
        REAL,
        fused=False,
    ),
    "bpr": Record(sdc.BPRCriterion(), without_target(2, 3), lambda x, _: -F.logsigmoid(x[0] - x[1]).mean(), REAL, 3),
    "triplet": Record(
        sdc.TripletMarginCriterion(0.5, swap=True),
        without_target(3, 19),
        lambda x, _: F.triplet_margin_loss(*x, 0.5, swap=True),
        REAL,
        1,
    ),
    "distillation": Record(sdc.DistillationCriterion(2.5), normal(2, 19), distillation, REAL, 2),
}
