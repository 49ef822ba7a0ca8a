"""Batch normalisation on plain arrays, against PyTorch in float64 on rows that are repeated by their weights."""

import numpy as np
import pytest
import torch
from replica import in_threads, queued
from torch.nn import functional as F

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.layers.normalization import statistics

EPS = 1e-5
# Rows and planes around the width of a vector, small planes that count as channels, and more than one chunk.
SHAPES = [(9, 1, 1), (19, 16, 1), (7, 35, 1), (5, 3, 4), (4, 2, 32), (3, 5, 49), (2100, 33, 1), (6, 7, 2001)]


def with_pytorch(x, grad_output, weight, bias, repeats):
    """Output, mean, variance and the three gradients. The copies of a row share its `grad_output` equally."""
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, weight, bias)]
    rows = np.repeat(np.arange(len(x)), repeats)
    copies = F.batch_norm(leaves[0][rows], None, None, *leaves[1:], True, eps=EPS)
    grads = torch.autograd.grad(copies, leaves, torch.tensor(grad_output[rows] / repeats[rows, None, None]))
    y, present = np.zeros(x.shape), x[rows].astype(np.float64)
    y[rows] = copies.detach()
    return [y, present.mean((0, 2)), present.var((0, 2)), *(grad.numpy() for grad in grads)]


def with_ours(x, grad_output, weight, bias, *options):
    y, found = statistics.training_forward(x, weight, bias, EPS, *options)
    grads = statistics.training_backward(x, grad_output, found, weight, EPS, *options)
    return [y, found.mean, found.variance, *grads]


def draw(rng, shape, dtype=np.float64, mean=0.0, spread=1.0):
    x, grad_output = mean + spread * rng.standard_normal(shape), rng.standard_normal(shape)
    return [array.astype(dtype) for array in (x, grad_output, *rng.standard_normal((2, shape[1])))]


def assert_close(ours, expected, rtol):
    for mine, theirs in zip(ours, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol, rtol * np.abs(theirs).max(), equal_nan=False)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_weight_repeats_a_row_and_0_removes_it(shape, weighted, dtype, rtol, rng):
    x, grad_output, *parameters = draw(rng, shape, dtype)
    repeats = np.arange(len(x)) % 3 if weighted else np.ones(len(x), int)
    x[repeats == 0] = grad_output[repeats == 0] = np.nan
    ours = with_ours(x, grad_output, *parameters, repeats.astype(dtype) if weighted else None)
    assert ours[0].dtype == ours[3].dtype == dtype
    assert_close(ours, with_pytorch(x, grad_output, *parameters, repeats), rtol)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-6), (np.float64, 1e-8)])
@pytest.mark.parametrize("cuts", [[], [17], [0, 39], [11, 11]], ids=str)
@pytest.mark.parametrize("positions", [1, 40])
def test_workers_share_a_batch_far_from_0(positions, cuts, dtype, rtol, rng):
    x, grad_output, *parameters = draw(rng, (40, 5, positions), dtype, mean=1e4, spread=1e-2)
    repeats = np.arange(40) % 4
    parts = list(zip(*(np.split(array, cuts) for array in (x, grad_output, 1.0 * repeats)), strict=True))

    def work(group):
        rows, grad, weights = parts[group.rank]
        return with_ours(rows, grad, *parameters, weights, group)

    y, means, variances, grad_input, grad_weight, grad_bias = zip(*in_threads(queued(len(parts)), work), strict=True)
    assert len({mean.tobytes() + variance.tobytes() for mean, variance in zip(means, variances, strict=True)}) == 1
    ours = np.concatenate(y), means[0], variances[0], np.concatenate(grad_input), sum(grad_weight), sum(grad_bias)
    assert_close(ours, with_pytorch(x, grad_output, *parameters, repeats), rtol)


@pytest.mark.parametrize("shape", SHAPES[-2:], ids=str)
def test_threads_change_no_bit(shape, rng):
    arrays, results = draw(rng, shape, np.float32), []
    for threads in (1, 3):
        with parallel.limited_to(threads):
            results.append([array.tobytes() for array in with_ours(*arrays)])
    assert results[0] == results[1]


@pytest.mark.parametrize("shape", [(8200, 513, 1), (30, 7, 20001)], ids=str)
def test_a_result_too_large_for_the_cache_is_that_of_its_parts(shape, rng):
    x, (mean, weight, bias) = rng.random(shape, np.float32), rng.random((3, shape[1]))
    parts = [statistics.normalize(part, mean, mean, weight, bias, EPS) for part in np.array_split(x, 2)]
    assert np.array_equal(statistics.normalize(x, mean, mean, weight, bias, EPS), np.concatenate(parts))


@pytest.mark.parametrize("weights", [[], [0, 0], [0, 1], [0.3]], ids=str)
def test_fewer_than_two_values_give_the_bias_and_leave_the_running_statistics(weights, rng):
    x, grad_output, weight, bias = draw(rng, (len(weights), 3, 1))
    weights, running = np.array(weights, float), np.full((2, 3), 7.0)
    y, found = statistics.training_forward(x, weight, bias, EPS, weights)
    found.update_running(*running, 0.1)
    grads = statistics.training_backward(x, grad_output, found, weight, EPS, weights)
    np.testing.assert_array_equal(y[..., 0], np.outer(weights != 0, bias))
    np.testing.assert_allclose(grads.input, 0, atol=1e-12)
    assert (running == 7).all()
    assert not grads.weight.any()


def test_small_weights_give_the_running_variance_of_no_weights(rng):
    x, running = draw(rng, (8, 3, 1))[0], np.zeros((2, 3))
    statistics.training_forward(x, None, None, EPS, np.full(8, 1 / 8))[1].update_running(*running, 1.0)
    np.testing.assert_allclose(running, [x.mean((0, 2)), x.var((0, 2), ddof=1)])
