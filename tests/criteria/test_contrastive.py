"""What the battery cannot say of InfoNCE: low temperatures, rows of any length, groups, and the losses of rows."""

import functools
import math

import numpy as np
import pytest
import torch
from batch_records import info_nce

import sparkdl_criteria as sdc
from sparkdl_criteria.criteria.engine.base import bind
from sparkdl_criteria.criteria.engine.batch import BatchInfo

both_ways = pytest.mark.parametrize("symmetric", [False, True], ids=["one-way", "symmetric"])


def in_pytorch(x, **options):
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in x]
    loss = info_nce(tensors, **options)
    return loss.item(), [grad.numpy() for grad in torch.autograd.grad(loss, tensors)]


def assert_close(grads, expected, tolerance):
    for grad, other in zip(grads, expected, strict=True):
        np.testing.assert_allclose(grad, other, 0, tolerance * np.abs(other).max(), equal_nan=False)


@both_ways
@pytest.mark.parametrize("shape", [(2, 2), (64, 64), (97, 65), (257, 300), (1700, 3)], ids=str)
def test_shapes_around_the_edges_of_tiles_and_blocks(rng, shape, symmetric):
    x = list(rng.standard_normal((2, *shape)))
    loss, grads = sdc.InfoNCECriterion(symmetric=symmetric).forward_backward(x, None)
    expected, expected_grads = in_pytorch(x, symmetric=symmetric)
    assert loss == pytest.approx(expected, rel=1e-12, abs=1e-14)
    assert_close(grads, expected_grads, 1e-10)


@both_ways
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("temperature", [1e-3, 100.0])
def test_any_temperature(rng, temperature, dtype, symmetric):
    """The rounding of a cosine is divided by the temperature too."""
    x = list(rng.standard_normal((2, 300, 8)).astype(dtype))
    loss, grads = sdc.InfoNCECriterion(temperature, symmetric=symmetric).forward_backward(x, None)
    expected, expected_grads = in_pytorch(x, temperature=temperature, symmetric=symmetric)
    assert loss == pytest.approx(expected, rel=8 * float(np.finfo(dtype).eps))
    assert_close(grads, expected_grads, 16 * np.finfo(dtype).eps / min(temperature, 1))


@both_ways
def test_a_loss_near_zero_keeps_its_digits_in_float32(symmetric):
    a = np.eye(2, dtype=np.float32)
    loss, (grad, _) = sdc.InfoNCECriterion(1 / 32, symmetric=symmetric).forward_backward([a, a], None)
    np.testing.assert_allclose([loss, grad[0, 1]], [math.exp(-32), 16 * math.exp(-32)], rtol=1e-6)


@pytest.mark.parametrize(("dtype", "exponent"), [(np.float32, 30), (np.float64, 250)])
def test_the_length_of_a_row_does_not_matter(rng, dtype, exponent):
    x, lengths = rng.standard_normal((2, 9, 4)), 10.0 ** np.linspace(-exponent, exponent, 9)[:, None]
    loss, grads = sdc.InfoNCECriterion().forward_backward(list((x * lengths).astype(dtype)), None)
    expected, expected_grads = in_pytorch(x)
    assert loss == pytest.approx(expected, rel=1e-5)
    assert_close(grads * lengths, expected_grads, 1e-5)


@both_ways
def test_a_row_of_zeros_has_a_cosine_of_zero_and_no_gradient(rng, symmetric):
    x = rng.standard_normal((2, 5, 3))
    x[0, 1] = x[1, 3] = 0
    loss, grads = sdc.InfoNCECriterion(symmetric=symmetric).forward_backward(list(x), None)
    expected, expected_grads = in_pytorch(x, symmetric=symmetric)
    expected_grads[0][1] = expected_grads[1][3] = 0
    assert loss == pytest.approx(expected, rel=1e-12)
    assert_close(grads, expected_grads, 1e-12)


@pytest.mark.filterwarnings("error")
@both_ways
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("rows", [1, 200])
def test_a_number_that_is_not_finite_gives_nan(rng, rows, value, symmetric):
    for side in range(2):
        x = rng.standard_normal((2, rows, 3))
        x[side, -1, 0] = value
        assert math.isnan(sdc.InfoNCECriterion(symmetric=symmetric).forward_backward(list(x), None)[0])


@both_ways
def test_rows_and_groups_have_their_losses_within_the_whole_batch(rng, symmetric):
    x, criterion = list(rng.standard_normal((2, 12, 4))), sdc.InfoNCECriterion(symmetric=symmetric)
    by_row = functools.partial(info_nce, symmetric=symmetric, reduction="none")
    np.testing.assert_allclose(criterion.sample_losses(x, None), by_row(torch.tensor(np.array(x))), 1e-10, 1e-14)
    assert criterion.sample_losses([array[:0] for array in x], None).shape == (0,)

    weights, groups = np.arange(12) % 4, np.arange(12) % 3
    repeated = np.repeat(np.arange(12), weights)
    losses = by_row(torch.tensor(np.array(x)[:, repeated])).numpy()
    bound = bind(criterion, x, None, BatchInfo(True, weights.astype(float), groups, 3))
    bound.run()
    expected = [losses[groups[repeated] == group].mean() for group in range(3)]
    np.testing.assert_allclose(bound.totals._group_losses(bound.group_offsets()), expected, 1e-12)


def test_totals_add_up_to_the_mean_over_the_batches(rng):
    criterion, batches = sdc.InfoNCECriterion(), [list(rng.standard_normal((2, rows, 4))) for rows in (3, 9)]
    totals = sum(criterion.totals(x, None) for x in batches)
    assert totals.count == 12
    assert totals.loss == pytest.approx(np.average([in_pytorch(x)[0] for x in batches], weights=[3, 9]), rel=1e-12)


def test_one_sample_no_samples_and_mixed_float_types(rng):
    criterion, (a, b) = sdc.InfoNCECriterion(), rng.standard_normal((2, 4, 3))
    loss, grads = criterion.forward_backward([a[0], b[0]], None)
    assert (loss, np.array(grads).tolist()) == (0, [[0, 0, 0]] * 2)
    assert criterion.forward([[], []], None) == criterion.totals([a, b], None, sample_weights=[0] * 4).loss == 0
    assert criterion.forward([a.astype(np.float32), b], None) == pytest.approx(in_pytorch([a, b])[0], rel=1e-6)


@pytest.mark.parametrize(
    ("input", "message"),
    [
        (np.ones((2, 4, 3)), r"shape \(2, 4, 3\), expected the list \[a, b\]"),
        ([np.ones((4, 3))] * 3, r"expected the list \[a, b\]"),
        ([np.ones((4, 3)), np.ones((4, 2))], r"\[\(4, 3\), \(4, 2\)\], expected two equal shapes"),
        ([np.ones((4, 0))] * 2, "expected two equal shapes"),
        ([np.ones((4, 5, 3))] * 2, "pool each sequence"),
        ([sdc.Sequences(np.ones((3, 2)), [1, 2])] * 2, "pool each sequence"),
    ],
    ids=["array", "three", "features", "empty", "steps", "sequences"],
)
def test_bad_shapes(input, message):
    with pytest.raises(ValueError, match=f"^InfoNCECriterion: input has .*{message}"):
        sdc.InfoNCECriterion().forward(input, None)


@pytest.mark.parametrize("temperature", [0, -1, math.nan, math.inf])
def test_a_bad_temperature(temperature):
    with pytest.raises(ValueError, match=r"^InfoNCECriterion: temperature is"):
        sdc.InfoNCECriterion(temperature)
