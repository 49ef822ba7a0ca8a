"""Each criterion with a batch for it, and the same loss as one would write it in PyTorch and in JAX."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from sides import LARGE, MEDIUM, SMALL, Case, loss_case
from torch.nn import functional as F

import sparkdl_criteria as sdc

SHAPES = {SMALL: (256, 17), MEDIUM: (1001, 515), LARGE: (16_384, 1024)}
rng = np.random.default_rng(0)
Batch = tuple[Any, Any]


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def unit(*shape: int) -> np.ndarray:
    return rng.random(shape, np.float32) * np.float32(0.98) + np.float32(0.01)


def signs(*shape: int) -> np.ndarray:
    return np.sign(normal(*shape) + np.float32(1e-30))


def labels(rows: int, classes: int, *plane: int) -> np.ndarray:
    return rng.integers(classes, size=(rows, *plane))


def label_lists(rows: int, classes: int) -> np.ndarray:
    lists = np.full((rows, classes), -1)
    lists[:, :3] = (labels(rows, classes, 1) + np.arange(3)) % classes
    return lists


def one_hot(rows: int, classes: int) -> np.ndarray:
    return (labels(rows, classes, 1) == np.arange(classes)).astype(np.float32)


def pair(*shape: int) -> list[np.ndarray]:
    return [normal(*shape), normal(*shape)]


def row_signs(rows: int, _: int) -> np.ndarray:
    return signs(rows)


def at_label(x: Any, y: Any) -> Any:
    return jnp.take_along_axis(x, y[:, None], 1)[:, 0]


def cross_entropy(x: Any, y: Any) -> Any:
    return jax.nn.logsumexp(x, 1) - at_label(x, y)


def cosine(a: Any, b: Any) -> Any:
    return (a * b).sum(1) / jnp.sqrt((a * a).sum(1) * (b * b).sum(1))


def huber(d: Any) -> Any:
    return jnp.where(abs(d) < 1, d * d / 2, abs(d) - 0.5)


def hinge_embedding(distance: Any, y: Any) -> Any:
    return jnp.where(y == 1, distance, jax.nn.relu(1 - distance))


def logistic(x: Any, y: Any) -> Any:
    return (jax.nn.softplus(x) - x * y).mean()


def multi_label(x: Any, y: Any) -> Any:
    others = (y[:, :3, None] != jnp.arange(x.shape[1])).all(1)
    return (
        (jax.nn.relu(1 - jnp.take_along_axis(x, y[:, :3], 1)[..., None] + x[:, None]) * others[:, None]).sum(1).mean()
    )


def focal(nll: Any, xp: Any) -> Any:
    return ((1 - xp.exp(-nll)) ** 2 * nll).mean()


def both(formula: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """For a loss that PyTorch has no function for."""
    return lambda x, y: formula(x, y, torch), lambda x, y: formula(x, y, jnp)


def simplex(x: Any, y: Any, xp: Any) -> Any:
    classes = x.shape[1]
    c = xp.arange(classes)
    later = classes - 1.0 - c
    diagonal = xp.sqrt(classes * later / ((classes - 1) * (later + 1)))
    corners = xp.where(c < y[:, None], -diagonal / xp.clip(later, min=1), diagonal * (c == y[:, None]))
    return ((x - corners) ** 2).mean()


#: The criterion, or how to make it for a number of classes; what makes input and target; PyTorch's loss; JAX's.
FLAT: list[tuple[Any, ...]] = [
    (sdc.CrossEntropyCriterion(index_base=0), normal, labels, F.cross_entropy, lambda x, y: cross_entropy(x, y).mean()),
    (sdc.ClassNLLCriterion(index_base=0), normal, labels, F.nll_loss, lambda x, y: -at_label(x, y).mean()),
    (sdc.FocalCriterion(index_base=0), normal, labels,
     lambda x, y: focal(F.cross_entropy(x, y, reduction="none"), torch), lambda x, y: focal(cross_entropy(x, y), jnp)),
    (lambda classes: sdc.ClassSimplexCriterion(classes, index_base=0), normal, labels, *both(simplex)),
    (sdc.MultiMarginCriterion(index_base=0), normal, labels, F.multi_margin_loss,
     lambda x, y: (jax.nn.relu(1 - at_label(x, y)[:, None] + x) * (y[:, None] != jnp.arange(x.shape[1]))).mean()),
    (sdc.MultiLabelMarginCriterion(index_base=0), normal, label_lists, F.multilabel_margin_loss, multi_label),
    (sdc.CategoricalCrossEntropy(), unit, one_hot, *both(lambda x, y, xp: -xp.log((x * y).sum(1) / x.sum(1)).mean())),
    (sdc.MSECriterion(), normal, normal, F.mse_loss, lambda x, y: ((x - y) ** 2).mean()),
    (sdc.AbsCriterion(), normal, normal, F.l1_loss, lambda x, y: abs(x - y).mean()),
    (sdc.L1Cost(), normal, lambda *_: None, *both(lambda x, y, xp: abs(x).sum())),
    (sdc.SmoothL1Criterion(), normal, normal, F.smooth_l1_loss, lambda x, y: huber(x - y).mean()),
    (sdc.MeanAbsolutePercentageCriterion(), unit, unit, *both(lambda x, y, xp: 100 * abs((x - y) / y).mean())),
    (sdc.MeanSquaredLogarithmicCriterion(), unit, unit,
     lambda x, y: F.mse_loss(x.log1p(), y.log1p()), lambda x, y: ((jnp.log1p(x) - jnp.log1p(y)) ** 2).mean()),
    (sdc.PoissonCriterion(), unit, unit,
     lambda x, y: F.poisson_nll_loss(x, y, False, eps=1e-7), lambda x, y: (x - y * jnp.log(x + 1e-7)).mean()),
    (sdc.BCECriterion(), unit, unit, F.binary_cross_entropy,
     lambda x, y: -(y * jnp.log(x) + (1 - y) * jnp.log1p(-x)).mean()),
    (sdc.BCEWithLogitsCriterion(), normal, unit, F.binary_cross_entropy_with_logits, logistic),
    (sdc.SoftMarginCriterion(), normal, signs, F.soft_margin_loss, lambda x, y: jax.nn.softplus(-x * y).mean()),
    (sdc.DistKLDivCriterion(False), lambda *shape: np.log(unit(*shape)), unit,
     lambda x, y: F.kl_div(x, y, reduction="sum"), lambda x, y: (y * (jnp.log(y) - x)).sum()),
    (sdc.KullbackLeiblerDivergenceCriterion(), unit, unit, *both(lambda x, y, xp: (y * xp.log(y / x)).sum() / len(x))),
    (sdc.PGCriterion(), unit, unit, *both(lambda x, y, xp: -(y * xp.log(x)).sum())),
    (sdc.KLDCriterion(), pair, lambda *_: None,
     *both(lambda x, y, xp: (x[0] ** 2 + xp.exp(x[1]) - 1 - x[1]).sum() / (2 * len(x[0])))),
    (sdc.GaussianCriterion(), pair, normal,
     *both(lambda x, y, xp: (math.log(2 * math.pi) + x[1] + (x[0] - y) ** 2 * xp.exp(-x[1])).sum() / 2)),
    (sdc.MarginCriterion(), normal, signs,
     lambda x, y: F.relu(1 - x * y).mean(), lambda x, y: jax.nn.relu(1 - x * y).mean()),
    (sdc.MarginRankingCriterion(), pair, signs,
     lambda x, y: F.margin_ranking_loss(*x, y, 1), lambda x, y: jax.nn.relu(1 - y * (x[0] - x[1])).mean()),
    (sdc.HingeEmbeddingCriterion(), normal, signs, F.hinge_embedding_loss, lambda x, y: hinge_embedding(x, y).mean()),
    (sdc.L1HingeEmbeddingCriterion(), pair, row_signs,
     lambda x, y: F.hinge_embedding_loss((x[0] - x[1]).abs().sum(1), y, reduction="sum"),
     lambda x, y: hinge_embedding(abs(x[0] - x[1]).sum(1), y).sum()),
    (sdc.CosineDistanceCriterion(), normal, normal,
     lambda x, y: 1 - F.cosine_similarity(x, y).mean(), lambda x, y: 1 - cosine(x, y).mean()),
    (sdc.CosineEmbeddingCriterion(), pair, row_signs, lambda x, y: F.cosine_embedding_loss(*x, y),
     lambda x, y: jnp.where(y == 1, 1 - cosine(*x), jax.nn.relu(cosine(*x))).mean()),
    (sdc.MultiCriterion().add(sdc.MSECriterion()).add(sdc.AbsCriterion(), 0.5), normal, normal,
     lambda x, y: F.mse_loss(x, y) + F.l1_loss(x, y) / 2, lambda x, y: ((x - y) ** 2 + abs(x - y) / 2).mean()),
    (sdc.DotProductCriterion(), unit, unit, *both(lambda x, y, xp: (x * y).sum())),
    (sdc.DiceCoefficientCriterion(), unit, unit,
     *both(lambda x, y, xp: 1 - ((2 * (x * y).sum(1) + 1) / (x.sum(1) + y.sum(1) + 1)).mean())),
]  # fmt: skip

_ENTROPY = F.cross_entropy, lambda x, y: cross_entropy(x, y).mean()
#: The same, each with the shapes to time.
SHAPED: list[tuple[Any, ...]] = [
    (sdc.CrossEntropyCriterion(index_base=0), *_ENTROPY,
     {(262_144, 2): MEDIUM, (100_003, 5): MEDIUM, (65_536, 17): MEDIUM, (524_288, 32): LARGE, (20_001, 100): MEDIUM,
      (2048, 10_000): LARGE}),
    (sdc.SpatialCrossEntropyCriterion(index_base=0), *_ENTROPY, {(4, 2, 255, 257): MEDIUM, (48, 21, 128, 128): LARGE}),
    (sdc.VolumetricCrossEntropyCriterion(index_base=0), *_ENTROPY,
     {(2, 4, 33, 47, 47): MEDIUM, (2, 32, 64, 64, 64): LARGE}),
    (sdc.SpatialClassNLLCriterion(index_base=0), F.nll_loss, lambda x, y: -at_label(x, y).mean(),
     {(4, 5, 127, 129): MEDIUM, (48, 21, 128, 128): LARGE}),
]  # fmt: skip


def masked(shape: tuple[int, int, int], padding: float, size: str) -> Case:
    def batch() -> Batch:
        y, longest = labels(shape[0], shape[2], shape[1]), 2 * (1 - padding) * shape[1]
        y[np.arange(shape[1]) >= rng.uniform(0, longest, (shape[0], 1)) + shape[1] * (padding == 0)] = -1
        return normal(*shape), y

    return loss_case(
        f"masked CrossEntropy, {padding:.0%} padding",
        size,
        shape,
        sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(index_base=0), -1),
        batch,
        lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten(), ignore_index=-1),
        lambda x, y: (
            jnp.where(y.ravel() < 0, 0, cross_entropy(x.reshape(y.size, -1), y.ravel())).sum() / (y >= 0).sum()
        ),
    )


def cases() -> Iterator[Case]:
    """Criteria that only rename or rescale one of these are left out."""

    def case(maker: Any, size: str, shape: tuple[int, ...], input: Any, target: Any, *peers: Any) -> Case:
        criterion = maker if isinstance(maker, sdc.Criterion) else maker(shape[1])
        name = type(criterion).__name__.removesuffix("Criterion")
        return loss_case(name, size, shape, criterion, lambda: (input(*shape), target(*shape)), *peers)

    for criterion, *peers, shapes in SHAPED:
        yield from (case(criterion, size, shape, normal, labels, *peers) for shape, size in shapes.items())
    for shape, size in (((127, 65, 50), MEDIUM), ((256, 64, 1000), LARGE)):
        yield from (masked(shape, padding, size) for padding in (0, 0.75))
    for criterion, *rest in FLAT:
        yield from (case(criterion, size, shape, *rest) for size, shape in SHAPES.items())
