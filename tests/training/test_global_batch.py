"""Criteria over the batch of all workers give the value and gradient of one process, however the rows are spread."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from batch_records import embeddings, info_nce, pixels, soft_dice, tversky
from models import branches
from replica import bits, in_threads, queued
from threaded_fit import train

import sparkdl_criteria as sdc
from sparkdl_criteria.core.tables import leaves, map_arrays, map_leaves
from sparkdl_criteria.criteria.engine.base import bind
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.replicas import all_reduce_totals


def two_heads(rng, n):
    x, y = pixels(3)(rng, n)
    return [embeddings(rng, n)[0], x], [np.zeros(n), y]


#: A criterion, its sampler, and the same loss in PyTorch.
CASES = {
    "info-nce": (sdc.InfoNCECriterion(), embeddings, info_nce),
    "two-info-nces": (
        sdc.MultiCriterion().add(sdc.InfoNCECriterion(), 2).add(sdc.InfoNCECriterion(0.5, symmetric=True), -0.5),
        embeddings,
        lambda x, _: 2 * info_nce(x) - 0.5 * info_nce(x, temperature=0.5, symmetric=True),
    ),
    "cross-entropy-and-dice": (
        sdc.MultiCriterion().add(sdc.SoftmaxWithCriterion()).add(sdc.SoftDiceCriterion(), 2),
        pixels(3),
        lambda x, y: F.cross_entropy(x, y - 1, ignore_index=-2) + 2 * soft_dice(x, y - 1),
    ),
    "two-heads": (
        sdc.ParallelCriterion().add(sdc.InfoNCECriterion(symmetric=True)).add(sdc.TverskyCriterion(0.3, 0.7)),
        two_heads,
        lambda x, y: info_nce(x[0], symmetric=True) + tversky(x[1], y[1] - 1, 0.3, 0.7),
    ),
}


def in_pytorch(peer, x, y, weights):
    tensors, rows = map_leaves(lambda array: torch.tensor(array, requires_grad=True), x), np.arange(len(weights))
    loss = peer(*map_leaves(lambda tensor: torch.as_tensor(tensor)[np.repeat(rows, weights)], [tensors, y]))
    return loss.item(), torch.autograd.grad(loss, leaves(tensors))


@pytest.mark.parametrize("cuts", [[], [0], [130], [1, 1], [2, 400], [101, 101, 399]], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient_for_any_split(rng, case, cuts):
    """Some workers have no rows, and some only rows of weight 0."""
    (criterion, sample, peer), weights = CASES[case], np.array([0, 0, *rng.integers(3, size=398)])
    (x, y), shares = sample(rng, 400), np.split(np.arange(400), cuts)
    expected, expected_grads = in_pytorch(peer, x, y, weights)
    for array in leaves(x):
        array[weights == 0] = np.nan

    def step(group):
        rows = shares[group.rank]
        info = BatchInfo(True, weights[rows].astype(float), collective=group)
        bound = bind(criterion, *map_arrays(lambda array: array[rows], [x, y]), info)
        grad = map_arrays(lambda array: np.full_like(array, np.nan), bound.input)
        bound.run(all_reduce_totals(group, bound.totals)._grad_scales(), grad)
        return all_reduce_totals(group, bound.totals).loss, *leaves(grad)

    losses, *grads = zip(*in_threads(queued(len(shares)), step), strict=True)
    assert list(set(losses)) == [pytest.approx(expected, rel=1e-12)]
    for parts, other in zip(grads, expected_grads, strict=True):
        np.testing.assert_allclose(np.concatenate(parts), other, 0, 1e-12 * other.abs().max().item())


def test_workers_whose_embeddings_differ_in_length_all_say_so():
    def step(group):
        x = [np.ones((2, 3 + group.rank))] * 2
        with pytest.raises(ValueError, match="3 features on one worker and 4 on another"):
            bind(sdc.InfoNCECriterion(), x, None, BatchInfo(True, collective=group)).run()

    in_threads(queued(2), step)


def model_for(x):
    """A linear layer for each array, along its last axis."""
    if isinstance(x, list):
        return branches(sdc.ParallelTable, *map(model_for, x))
    size = x.shape[-1]
    return sdc.Linear(size, size, init_weight=np.eye(size), init_bias=np.zeros(size))


@pytest.mark.parametrize("case", CASES)
def test_training_and_validation_on_real_and_virtual_workers(rng, case):
    """With batches of 4 rows, a worker that has rows is often idle too."""
    criterion, sample, _ = CASES[case]
    data = (*sample(rng, 11), 1.0 + np.arange(11) % 2)
    plan = Plan(model_for(data[0]), criterion, sdc.SGD(0.05), 4, 2, 0, math.inf)

    def run(ranks, workers, virtual_workers=None):
        trained, outcome = train(plan._replace(virtual_workers=virtual_workers), data, ranks, workers, data)[-1]
        return trained.model, [[record["loss"], record["validation_loss"]] for record in outcome.history]

    alone, losses = run([0] * 11, 1)
    assert bits(alone) != bits(plan.model)
    results = [run(np.arange(11) % 2, 2), run(np.arange(11) % 2 * 2, 3), run([0] * 11, 1, 3), run([0] * 11, 2, 3)]
    for model, other_losses in results:
        np.testing.assert_allclose(other_losses, losses, 1e-11)
        for weight, expected in zip(model.get_weights(), alone.get_weights(), strict=True):
            np.testing.assert_allclose(weight, expected, 0, 1e-11)
    assert bits(results[2][0]) == bits(results[3][0])


def test_the_validation_loss_of_soft_dice_is_that_of_all_rows_as_one_batch(rng):
    x, y = pixels(3)(rng, 11)
    plan = Plan(model_for(x), sdc.SoftDiceCriterion(), sdc.SGD(0.05), 2, 1, 0, math.inf)
    trained, outcome = train(plan, (x, y), np.arange(11) % 2, 3, (x, y))[0]
    expected = soft_dice(torch.tensor(trained.model.forward(x)), torch.tensor(y) - 1).item()
    assert outcome.history[0]["validation_loss"] == pytest.approx(expected, rel=1e-12)
