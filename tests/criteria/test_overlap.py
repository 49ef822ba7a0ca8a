"""Soft Dice and Tversky in each layout that their kernels tell apart, and their totals by class."""

import math

import numpy as np
import pytest
import torch
from batch_records import pixels, soft_dice, tversky

import sparkdl_criteria as sdc
from sparkdl_criteria.criteria.engine.base import bind
from sparkdl_criteria.criteria.engine.batch import BatchInfo

#: Samples, classes and the plane.
LAYOUTS = {
    "short-rows": (700, 2),
    "transposed-rows": (150, 31),
    "long-rows": (1500, 47),
    "small-planes": (70, 4, 3, 3),
    "planes": (4, 21, 37, 29),
    "volumes": (4, 2, 9, 8, 8),
    "many-classes": (4, 600, 70),
    "many-classes-small-planes": (12, 600, 7),
}
CRITERION = sdc.TverskyCriterion(0.3, 0.9)


def sample(rng, layout):
    samples, classes, *plane = LAYOUTS[layout]
    return pixels(*plane, classes=classes)(rng, samples)


def in_pytorch(x, y, rows=...):
    tensor = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    loss = tversky(tensor[rows], torch.tensor(y[rows]) - 1, 0.3, 0.9)
    return loss.item(), torch.autograd.grad(loss, tensor)[0].numpy()


def assert_close(grad, expected, tolerance):
    np.testing.assert_allclose(grad, expected, 0, tolerance * np.abs(expected).max(), equal_nan=False)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_alone_and_added_with_nan_in_skipped_pixels(rng, layout, dtype, tolerance):
    x, y = sample(rng, layout)
    expected, expected_grad = in_pytorch(x := x.astype(dtype), y)
    np.moveaxis(x, 1, -1)[y == -1] = np.nan
    for criterion, factor in ((CRITERION, 1), (sdc.MultiCriterion().add(CRITERION, 2).add(CRITERION, -0.5), 1.5)):
        loss, grad = criterion.forward_backward(x, y, np.full_like(x, np.nan))
        assert loss == pytest.approx(factor * expected, rel=tolerance)
        assert_close(grad, factor * expected_grad, tolerance)
        assert not np.moveaxis(grad, 1, -1)[y == -1].any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_and_groups_in_every_layout(rng, layout):
    x, y = sample(rng, layout)
    weights, groups = (np.arange(len(x)) + 1) % 3, np.arange(len(x)) % 2
    repeated = np.repeat(np.arange(len(x)), weights)
    expected, expected_grad = in_pytorch(x, y, repeated)
    by_group = [in_pytorch(x, y, repeated[groups[repeated] == group])[0] for group in range(2)]
    x[weights == 0] = np.nan

    loss, grad = bind(CRITERION, x, y, BatchInfo(True, weights.astype(float))).loss_and_grad("test", y, None)
    assert loss == pytest.approx(expected, rel=1e-13)
    assert_close(grad, expected_grad, 1e-13)
    bound = bind(CRITERION, x, y, BatchInfo(True, weights.astype(float), groups, 2))
    totals, offsets = bound.totals, bound.group_offsets()
    np.testing.assert_allclose(totals._group_losses(offsets), by_group, 1e-13)
    assert (totals._group(0, offsets) + totals._group(1, offsets)).loss == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("smooth", [0, 1e-5, 3])
@pytest.mark.parametrize("include_background", [True, False])
def test_tversky_with_halves_is_soft_dice(rng, smooth, include_background):
    (x, y), options = pixels(6)(rng, 3), {"smooth": smooth, "include_background": include_background}
    expected = soft_dice(torch.tensor(x), torch.tensor(y) - 1, smooth, 1 - include_background).item()
    dice = sdc.SoftDiceCriterion(**options).forward_backward(x, y)
    assert dice[0] == pytest.approx(expected, rel=1e-13)
    np.testing.assert_equal(sdc.TverskyCriterion(0.5, 0.5, **options).forward_backward(x, y), dice)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("smooth", [0, 1e-5])
def test_an_absent_class_and_no_counted_pixel(smooth):
    criterion, labels = sdc.SoftDiceCriterion(smooth=smooth, ignore_label=255), np.array([1, 1])
    expected = 1 - ((2 + smooth) / (3 + smooth) + smooth / (1 + smooth)) / 2
    assert criterion.forward(np.zeros((2, 2)), labels) == pytest.approx(expected, rel=1e-13)
    for x, y in (([[0, -np.inf], [1e30, -1e30]], labels), (np.full((2, 2), np.nan), [255, -1])):
        loss, grad = criterion.forward_backward(x, y)
        assert (loss, grad.tolist(), criterion.sample_losses(x, y).tolist()) == (0, [[0, 0]] * 2, [0, 0])
    assert criterion.totals(np.zeros((2, 2)), [255, -1])._counts_nothing()


def test_many_float32_pixels_lose_no_digits():
    x, y = np.full((1, 3, 2**21), 0.1, np.float32), np.ones((1, 2**21), np.int64)
    assert sdc.SoftDiceCriterion(smooth=0).forward(x, y) == pytest.approx(1 - 0.5 / 3, rel=1e-6)


def test_totals_count_pixels_and_survive_encoding_beside_other_terms(rng):
    (x, y), dice = pixels(6)(rng, 8), sdc.SoftDiceCriterion(smooth=0.5, include_background=False)
    totals = dice.totals(x[:3], y[:3]) + dice.totals([], []) + dice.totals(x[3:], y[3:])
    assert (totals.count, totals.total_weight, totals.per_step) == ((y > 0).sum(), (y > 0).sum(), [])
    assert totals.sum / totals.total_weight == pytest.approx(dice.forward(x, y))

    both = sdc.MultiCriterion().add(dice, 3).add(cross_entropy := sdc.SoftmaxWithCriterion()).add(CRITERION)
    joined = sdc.Totals._decode(both.totals(x[:3], y[:3])._encode()) + both.totals(x[3:], y[3:])
    assert joined.loss == pytest.approx(3 * dice.forward(x, y) + cross_entropy.forward(x, y) + in_pytorch(x, y)[0])


def test_totals_that_do_not_belong_together():
    dice, x, y = sdc.SoftDiceCriterion(smooth=1, include_background=False), np.zeros((2, 3)), [1, 2]
    with pytest.raises(ValueError, match="inputs of 3 and of 2 classes"):
        dice.totals(x, y) + dice.totals(x[:, :2], y)
    for other in (sdc.SoftDiceCriterion().totals(x, y), sdc.TimeDistributedCriterion(sdc.MSECriterion()).totals(x, x)):
        with pytest.raises(ValueError, match="average differently"):
            dice.totals(x, y) + other


def test_a_sum_with_cross_entropy_still_scores_classes():
    for cross_entropy in (sdc.CrossEntropyCriterion(), sdc.SpatialCrossEntropyCriterion()):
        both = sdc.MultiCriterion().add(sdc.SoftDiceCriterion()).add(cross_entropy)
        assert both._score_format() == cross_entropy._score_format()


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.zeros((2, 1, 4)), np.ones((2, 4)), "one class, .* give the background a logit"),
        (np.zeros((2, 3, 4)), np.ones((2, 3, 4)), r"expected \[batch, classes, ...\] and \[batch, ...\]"),
        (np.zeros((2, 3)), [1, 255], r"target\[1\] is 255, .*ignore_label=255"),
        (sdc.Sequences(np.zeros((3, 2)), [1, 2]), sdc.Sequences(np.ones(3), [1, 2]), "pad the samples to one shape"),
    ],
    ids=["one-class", "one-hot", "void", "sequences"],
)
def test_bad_batches(x, y, message):
    with pytest.raises(ValueError, match=f"^SoftDiceCriterion: .*{message}"):
        sdc.SoftDiceCriterion().forward(x, y)


@pytest.mark.parametrize(
    "options", [{"alpha": -1}, {"beta": math.nan}, {"smooth": -1}, {"alpha": 0, "beta": 0}], ids=" ".join
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"^TverskyCriterion: {next(iter(options))} "):
        sdc.TverskyCriterion(**{"alpha": 0.5, "beta": 0.5} | options)
