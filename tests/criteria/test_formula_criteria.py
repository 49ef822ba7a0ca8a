"""The one-formula criteria that BigDL lacks, beyond their records: options, extremes and bad input."""

import math

import numpy as np
import pytest
import torch
from formula_records import distillation, negative_binomial, pinball
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance
from torch.nn import functional as F

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.criterion_text import parse
from sparkdl_criteria.core.tables import leaves, map_leaves

pytestmark = pytest.mark.filterwarnings("error")
Masked = sdc.TimeDistributedMaskCriterion
# Each further form of a formula, and each further dtype, compiles a kernel.
compiles_more = pytest.mark.slow


def assert_agrees(criterion, x, y, peer, tolerance=1e-11):
    """With the peer in float64, for the loss alone and for the loss with its gradient."""
    tensors = map_leaves(lambda array: torch.tensor(array, dtype=torch.float64, requires_grad=True), x)
    expected = peer(tensors, None if y is None else torch.tensor(y, dtype=torch.float64))
    loss, grad = criterion.forward_backward(x, y)
    assert [loss, criterion.forward(x, y)] == pytest.approx([expected.item()] * 2, rel=tolerance)
    for ours, theirs in zip(leaves(grad), torch.autograd.grad(expected, leaves(tensors)), strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance * theirs.abs().max().item(), equal_nan=False)


@pytest.mark.parametrize("n_levels", [1, 2, 7, 8, 9, 99, 700])
def test_any_number_of_quantiles(rng, n_levels):
    levels, x, y = rng.uniform(0.01, 0.99, n_levels), rng.standard_normal((301, n_levels)), rng.standard_normal(301)
    criterion = sdc.QuantileCriterion(levels)
    assert_agrees(criterion, x, y, lambda x, y: pinball(x, y, levels))
    assert sdc.QuantileCriterion(levels[0]).forward(x[:, 0], y) == pytest.approx(
        mean_pinball_loss(y, x[:, 0], alpha=levels[0])
    )
    assert sdc.QuantileCriterion(levels, False).forward(x, y[:, None]) == pytest.approx(
        x.size * criterion.forward(x, y)
    )


def test_a_mask_drops_one_target_at_all_its_quantiles():
    x, y = np.array([[[[1.0, 4], [np.nan, np.nan]], [[2, 2], [0, 6]]]]), np.array([[[3, np.nan], [2, 2]]])
    masked = Masked(sdc.QuantileCriterion([0.25, 0.75]), np.nan)
    loss, grad = masked.forward_backward(x, y)
    assert (loss, masked.totals(x, y).count) == (pytest.approx((0.5 + 0.25 + 0.5 + 1) / 6), 3)
    np.testing.assert_allclose(24 * grad.ravel(), [-1, 1, 0, 0, 0, 0, -1, 1])


def test_quantiles_of_sequences(rng):
    x, y, criterion = rng.standard_normal((5, 2)), rng.standard_normal(5), sdc.QuantileCriterion([0.1, 0.9])
    loss, grad = criterion.forward_backward(sdc.Sequences(x, [2, 0, 3]), sdc.Sequences(y, [2, 0, 3]))
    np.testing.assert_equal((loss, grad.values), criterion.forward_backward(x, y))


@pytest.mark.parametrize("power", [1, 1.01, 1.5, 1.99, 2, 3])
def test_tweedie_is_half_the_deviance(rng, power):
    x, y = rng.standard_normal(50), rng.gamma(2, size=50) * ((rng.random(50) < 0.5) | (power >= 2))
    loss, grad = sdc.TweedieCriterion(power).forward_backward(x, y)
    assert 2 * loss == pytest.approx(mean_tweedie_deviance(y, np.exp(x), power=power), rel=1e-11)
    np.testing.assert_allclose(50 * grad, np.exp((2 - power) * x) - y * np.exp((1 - power) * x), 1e-11)


@pytest.mark.parametrize(("power", "limit"), [(1 + 1e-6, 1), (2 - 1e-6, 2)])
def test_tweedie_keeps_its_digits_near_the_limits(power, limit):
    x, y = np.float32([0.5, -1, 5]), np.float32([3, 0.25, 1e-37])
    for k in range(3 if limit == 1 else 2):
        expected = mean_tweedie_deviance([float(y[k])], [math.exp(x[k])], power=limit) / 2
        assert sdc.TweedieCriterion(power).forward(x[k], y[k]) == pytest.approx(expected, rel=2e-5)


def exact_negative_binomial(log_mean, log_dispersion, count):
    """The loss and its derivatives, with the lgammas of a whole count as a sum in extended precision."""
    mean, r = np.exp(np.longdouble(log_mean)), np.exp(-np.longdouble(log_dispersion))
    steps = np.arange(count, dtype=np.longdouble)
    loss = r * np.log1p(mean / r) - np.log(mean * (r + steps) / ((r + mean) * (steps + 1))).sum()
    grad = r * (mean - count) / (r + mean)
    return [float(value) for value in (loss, grad, grad - r * np.log1p(mean / r) + (r / (r + steps)).sum())]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("count", [0, 1, 7, 20_000])
def test_negative_binomial_at_any_scale(dtype, tolerance, count):
    criterion = sdc.NegativeBinomialCriterion()
    for log_dispersion in (-40, -20, -9, -1, 0, 3, 20, 40):
        for log_mean in (-200, -20, 0, 2, 9.875, 30, 200):
            loss, grad = criterion.forward_backward(np.array([log_mean, log_dispersion], dtype), dtype(count))
            expected = exact_negative_binomial(log_mean, log_dispersion, count)
            # A derivative is a difference of terms up to the count's size, each rounded.
            slack = tolerance * (1 + abs(expected[1]) + count / 100)
            assert loss == pytest.approx(expected[0], rel=tolerance, abs=1e-20)
            assert grad.tolist() == pytest.approx(expected[1:], rel=tolerance, abs=slack)


def test_negative_binomial_of_a_billion():
    """The count is the mean, and with so little dispersion about normal."""
    x, y = np.array([math.log(1e9), math.log(1e-9)]), np.array(1e9)
    assert sdc.NegativeBinomialCriterion().forward(x, y) == pytest.approx(math.log(2 * math.pi * 2e9) / 2, abs=1e-9)


def test_clipped_parameters_get_no_gradient():
    loss, grad = sdc.GaussianNLLCriterion(eps=0.25).forward_backward(np.array([[1.0, 0.0]]), [0.0])
    assert (loss, grad.tolist()) == (pytest.approx(2 - math.log(2)), [[4, 0]])
    loss, grad = sdc.NegativeBinomialCriterion().forward_backward(np.array([[0.0, -np.inf]]), [2.0])
    assert (loss, grad.tolist()) == (pytest.approx(1 + math.log(2)), [[pytest.approx(-1), 0]])


def test_two_columns_of_sequences(rng):
    x, y, criterion = rng.random((5, 2)), rng.random(5), sdc.GaussianNLLCriterion()
    loss, grad = criterion.forward_backward(sdc.Sequences(x, [2, 3]), sdc.Sequences(y, [2, 3]))
    expected, columns = criterion.forward_backward(list(x.T), y)
    np.testing.assert_equal((loss, grad.values), (expected, np.stack(columns, -1)))
    x[3, 1] = -1
    with pytest.raises(ValueError, match=r"input\[1, 1, 1\] is -1, "):
        criterion.forward(sdc.Sequences(x, [2, 3]), sdc.Sequences(y, [2, 3]))


@compiles_more
@pytest.mark.parametrize(
    ("criterion", "peer"),
    [
        (sdc.PoissonNLLCriterion(), F.poisson_nll_loss),
        (sdc.PoissonNLLCriterion(False, eps=0.1), lambda x, y: F.poisson_nll_loss(x, y, False, eps=0.1)),
        (sdc.PoissonNLLCriterion(False, True), lambda x, y: F.poisson_nll_loss(x, y, False, True)),
        (sdc.TweedieCriterion(log_input=False), lambda x, y: (2 * (x.sqrt() - y.sqrt()) ** 2 / x.sqrt()).mean()),
        (sdc.NegativeBinomialCriterion(0.3), lambda x, y: negative_binomial(x, torch.tensor(np.log(0.3)), y)),
    ],
    ids=["poisson", "poisson-rate", "poisson-rate-full", "tweedie-mean", "fixed-dispersion"],
)
def test_other_forms_for_counts(rng, criterion, peer):
    assert_agrees(criterion, rng.uniform(0.1, 3, 99).astype(np.float32), rng.poisson(2, 99), peer, 1e-5)


@pytest.mark.parametrize("p", [2, *(pytest.param(p, marks=compiles_more) for p in (0.5, 1, 3, math.inf))])
def test_triplets_of_any_length(rng, p):
    for size, swap in [(1, False), (3, True), (20, False), (21, True), (32, False), (300, False), (6000, True)]:
        x = list(rng.standard_normal((3, 70 if size < 100 else 4, 2, size)))
        x[1][0] = x[0][0]  # The negative is then as far from either.
        criterion = sdc.TripletMarginCriterion(size, p, 0.01, swap)
        assert_agrees(criterion, x, None, lambda x, _: F.triplet_margin_loss(*x, size, p, 0.01, swap))  # noqa: B023


@pytest.mark.parametrize("size", [2, 40])
def test_a_distance_of_0_has_no_gradient(size):
    loss, grad = sdc.TripletMarginCriterion(eps=0, swap=True).forward_backward([np.ones(size)] * 3, None)
    assert (loss, np.abs(grad).max()) == (1, 0)


def test_bpr_of_extreme_scores():
    positive, negative = np.array([1e30, -1e30, 50]), np.zeros(3)
    criterion = sdc.BPRCriterion(False)
    np.testing.assert_allclose(criterion.sample_losses([positive, negative], None), [0, 1e30, math.exp(-50)], 1e-14)
    np.testing.assert_allclose(criterion.backward([positive, negative], None)[0], [0, -1, -math.exp(-50)], 1e-14)


@pytest.mark.parametrize("classes", [2, 3, 64, 65, 512, 20_001])
def test_distillation_of_any_number_of_classes(rng, classes):
    x, y = 5 * rng.standard_normal((2, 70 if classes < 100 else 3, classes))
    assert_agrees(sdc.DistillationCriterion(2.5), x, y.astype(np.float32), distillation)
    assert sdc.DistillationCriterion(2.5).forward(x, x) == 0


@pytest.mark.parametrize("classes", [3, 100])
def test_distillation_of_extreme_logits(classes):
    def row(*logits):
        return np.array([[*logits, *[-np.inf] * (classes - len(logits))]])

    criterion = sdc.DistillationCriterion(2)
    loss, grad = criterion.forward_backward(row(0, 0), row(7))
    assert (loss, grad[0, :3].tolist()) == (pytest.approx(4 * math.log(2)), [-1, 1, 0])
    assert criterion.forward(row(1e30, -1e30), row(1e30, -1e30)) == 0
    loss, grad = criterion.forward_backward(row(0), row(0, 0))
    assert (loss, grad[0, :3].tolist()) == (math.inf, [1, -1, 0])
    assert math.isnan(criterion.forward(row(0, 0), row(0, np.nan)))
    x, y = np.stack([row(0, 0), row(np.nan)], 1), np.stack([row(7), row()], 1)
    with pytest.raises(ValueError, match=r"target\[0, 1, 0\] is -inf, .*make -inf the padding_value"):
        criterion.forward(x, y)
    loss, grad = Masked(criterion, -np.inf).forward_backward(x, y)
    assert (loss, np.abs(grad[0, 1]).max()) == (pytest.approx(4 * math.log(2)), 0)


@pytest.mark.parametrize(
    ("criterion", "x", "y", "message"),
    [
        (sdc.QuantileCriterion([0.1, 0.9]), np.ones((4, 3)), np.ones(4), r"\(4, 3\) and target \(4,\), .*axis of 2"),
        (sdc.QuantileCriterion([0.1, 0.9]), np.ones((4, 2)), np.ones((4, 2)), "last axis of 2"),
        (sdc.QuantileCriterion(), np.ones((4, 2)), np.ones(4), "last axis of 1"),
        (sdc.GaussianNLLCriterion(), np.array([[0, -1.0]]), [0.0], r"input\[0, 1\] is -1, .*log_variance=True"),
        (sdc.GaussianNLLCriterion(), np.ones((4, 2)), np.ones((4, 2)), r"\(4, 2\) and target \(4, 2\), .*MSE"),
        (sdc.NegativeBinomialCriterion(), np.ones(4), np.ones(4), r"\[log mean, log dispersion\].*dispersion=1"),
        (sdc.TweedieCriterion(2), [0.0, 0.0], [1.0, 0.0], r"target\[1\] is 0, .*power below 2"),
        (sdc.PoissonNLLCriterion(False), [-1.0], [0.0], r"input\[0\] is -1, .*log_input=True"),
        (sdc.TripletMarginCriterion(), [np.ones(2)] * 2, None, r"\[anchor, positive, negative\]"),
        (sdc.DistillationCriterion(), [0.0, 0.0], [0, np.inf], r"target\[1\] is inf"),
        (sdc.DistillationCriterion(), np.ones((4, 3)), np.ones(4), "equal shapes"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, sdc.Criterion) else "",
)
def test_bad_input(criterion, x, y, message):
    with pytest.raises(ValueError, match=f"^{type(criterion).__name__}: .*{message}"):
        criterion.forward(x, y)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("huber(0)", "delta is 0"),
        ("quantile(50)", r"quantiles is 50, expected a number in \(0, 1\)"),
        ("quantile([0.5, 1])", r"quantiles\[1\] is 1"),
        ("quantile([])", "quantiles is empty"),
        ("tweedie(0.5)", "power is 0.5"),
        ("negative_binomial(0)", "dispersion is 0"),
        ("triplet_margin(p=0)", "p is 0"),
        ("distillation(0)", "temperature is 0"),
    ],
)
def test_bad_settings(text, message):
    with pytest.raises(ValueError, match=message):
        parse("job", text)


def test_names_on_the_command_line():
    names = {"huber": "Huber", "poisson": "Poisson", "poisson-nll": "PoissonNLL", "gaussian": "Gaussian"}
    for text, name in (names | {"gaussian_nll": "GaussianNLL", "bpr": "BPR"}).items():
        assert type(parse("job", text)).__name__ == f"{name}Criterion"
    assert parse("job", "quantile", ["quantiles=0.1,0.9"]).quantiles == [0.1, 0.9]
