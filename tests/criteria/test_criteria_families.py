"""What is particular to one family of criteria: large scores, long rows and planes, options, and bad input."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from own_criteria import Absolute, Huber, Quartic
from torch.nn import functional as F

import sparkdl_criteria as sdc


def assert_like_pytorch(criterion, x, y, peer):
    tensor = torch.tensor(x, requires_grad=True)
    expected = peer(tensor, torch.tensor(y))
    loss, gradient = criterion.forward_backward(x, y, out=np.full_like(x, np.nan))
    assert loss == pytest.approx(expected.item(), rel=1e-11)
    np.testing.assert_allclose(gradient, torch.autograd.grad(expected, tensor)[0], rtol=1e-10, atol=1e-13)


@given(
    st.integers(1, 3), st.sampled_from([1, 2, 21]), st.integers(1, 40), st.integers(1, 40), st.sampled_from([0, 0.3, 1])
)
def test_planes_of_any_size(samples, classes, height, width, smoothing):
    rng = np.random.default_rng(height)
    x, y = rng.standard_normal((samples, classes, height, width)), rng.integers(-1, classes, (samples, height, width))
    y[0, 0, 0], weights = 0, rng.random(classes) + 0.1
    options = {"weight": torch.tensor(weights), "ignore_index": -1}
    criterion = sdc.SpatialCrossEntropyCriterion(weights, index_base=0, label_smoothing=smoothing)
    assert_like_pytorch(criterion, x, y, lambda x, y: F.cross_entropy(x, y, **options, label_smoothing=smoothing))
    assert_like_pytorch(sdc.SpatialClassNLLCriterion(weights, index_base=0), x, y, lambda *a: F.nll_loss(*a, **options))
    assert criterion.totals(x, y).total_weight == pytest.approx(weights[y[y >= 0]].sum())


@pytest.mark.parametrize(
    ("kind", "plane"),
    [
        (sdc.SpatialClassNLLCriterion, (2, 3)),
        (sdc.SpatialCrossEntropyCriterion, (2, 3)),
        (sdc.VolumetricCrossEntropyCriterion, (2, 2, 3)),
    ],
)
def test_no_weight_means_no_loss_and_one_image_needs_no_batch(kind, plane, rng):
    x, y = rng.standard_normal((1, 2, *plane)), np.ones((1, *plane))
    assert kind().forward(x[0], y[0]) == kind().forward(x, y)
    x[..., 0], y[..., 0] = np.nan, -1
    loss, gradient = kind([0, 1]).forward_backward(x, y)
    assert (loss, gradient.any(), kind([0, 1]).totals(x, y).total_weight) == (0, False, 0)


@pytest.mark.parametrize("classes", [1, 511, 513, 2500])
def test_long_rows(classes, rng):
    x, y = rng.standard_normal((3, classes)), rng.integers(classes, size=3)
    assert_like_pytorch(
        sdc.CrossEntropyCriterion(index_base=0, label_smoothing=0.1),
        x,
        y,
        lambda *a: F.cross_entropy(*a, label_smoothing=0.1),
    )
    assert_like_pytorch(sdc.MultiMarginCriterion(index_base=0), x, y, F.multi_margin_loss)
    lists = rng.integers(classes, size=x.shape)
    lists[:, 40:] = -1
    assert_like_pytorch(sdc.MultiLabelMarginCriterion(index_base=0), x, lists, F.multilabel_margin_loss)
    weights = rng.random(classes)
    peer = torch.nn.BCEWithLogitsLoss(torch.tensor(weights))
    assert_like_pytorch(sdc.BCEWithLogitsCriterion(weights), x, rng.random(x.shape), peer)


def test_focal_loss_without_focus_is_cross_entropy(rng):
    x, y = rng.standard_normal((9, 4)), rng.integers(1, 5, 9)
    np.testing.assert_equal(
        sdc.FocalCriterion(0).forward_backward(x, y), sdc.CrossEntropyCriterion().forward_backward(x, y)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("criterion", "x", "y", "loss", "gradient"),
    [
        (
            sdc.BCEWithLogitsCriterion(None, False),
            [1e30, -1e30, np.inf, -np.inf, 200],
            [1, 0, 1, 0, 0],
            200,
            [0, 0, 0, 0, 1],
        ),
        (sdc.BCEWithLogitsCriterion(), [30], [1], math.exp(-30), [-math.exp(-30)]),
        (sdc.BCECriterion(), [1e-6], [0], 1e-6 - 0.5e-12, [1 + 1e-6]),
        (sdc.SoftMarginCriterion(False), [1e30, 1e30], [1, -1], 1e30, [0, 1]),
        (sdc.FocalCriterion(0.5), [[1e30, -1e30], [-np.inf, 0]], [1, 2], 0, [[0, 0], [0, 0]]),
        (sdc.FocalCriterion(), [[1e4, 0]], [2], 1e4, [[1, -1]]),
        (sdc.SoftmaxWithCriterion(), [[[1e30, -np.inf], [-1e30, 0]]], [[1, 2]], 0, [[[0, 0], [0, 0]]]),
        (sdc.SmoothL1Criterion(), [1e30], [0], 1e30, [1]),
        (sdc.CosineDistanceCriterion(), [1e30, 0], [0, 1e30], 1, [0, -1e-30]),
        (sdc.CosineDistanceCriterion(), [1, 2], [0, 0], 1, [0, 0]),
        (sdc.DistKLDivCriterion(False), [-np.inf, 0], [0, 1], 0, [0, -1]),
        (sdc.PGCriterion(), [0, 1], [0, 2], 0, [0, -2]),
        (sdc.AbsCriterion(), [1], [1], 0, [0]),
    ],
    ids=lambda value: repr(value) if isinstance(value, sdc.Criterion) else "",
)
def test_extreme_values(criterion, x, y, loss, gradient, dtype):
    result = criterion.forward_backward(np.array(x, dtype), np.array(y, dtype))
    assert result[0] == pytest.approx(loss, rel=1e-6, abs=0)
    np.testing.assert_allclose(result[1], gradient, rtol=1e-6, atol=1e-80)


@pytest.mark.parametrize("extra", [0, 5])
def test_absolute_errors_around_padding(extra):
    criterion = sdc.TimeDistributedMaskCriterion(sdc.AbsCriterion(), -1)
    assert criterion.forward([[3.0, 9, 2] + [9] * extra], [[2.0, -1, 2] + [-1] * extra]) == 0.5


def test_a_row_is_padding_only_if_all_of_it_is():
    x, y = np.array([[[1.0, 0], [np.nan, np.nan], [0, 1]]]), np.array([[[1.0, 0], [0, 0], [1, 0]]])
    totals = sdc.TimeDistributedMaskCriterion(sdc.CosineDistanceCriterion()).totals(x, y)
    assert (totals.count, totals.loss) == (2, pytest.approx(0.5))


def test_parts_may_be_padded_in_different_places():
    inner = sdc.ParallelCriterion().add(sdc.MSECriterion()).add(sdc.AbsCriterion())
    for fused in (True, False):
        criterion = sdc.TimeDistributedMaskCriterion(inner, fused=fused)
        assert criterion.forward([np.full((1, 2), 3.0)] * 2, [np.array([[1.0, 0]]), np.array([[0, 2.0]])]) == 4 + 1


def test_a_transformer_is_a_frozen_copy():
    layer = sdc.Sequential().add(sdc.Linear(1, 1, False, init_weight=[[2.0]])).add(sdc.Dropout())
    criterion = sdc.TransformerCriterion(sdc.MSECriterion(), layer)
    layer.reset()
    np.testing.assert_equal(criterion.forward_backward([[3.0]], [[1.0]]), (25, [[20]]))
    assert not any(gradient.any() for own in (layer, criterion.input_transformer) for gradient in own.get_gradients())


class WrongFormula(sdc.PointwiseCriterion):
    @staticmethod
    def formula(x, y):
        return (x - y) ** 2, x - y


class WrongBackward(Quartic):
    def backward(self, input, target):
        gradient = super().backward(input, target)
        gradient[1, 2] = np.nan
        return gradient


class WrongAveraging(Quartic):
    size_average = False


class NoDerivative(sdc.PointwiseCriterion):
    @staticmethod
    def formula(x, y):
        return x - y


class TwoDerivatives(sdc.PointwiseCriterion):
    @staticmethod
    def formula(x, y):
        return x, y, y


SCALE = 1.0


class Scaled(sdc.PointwiseCriterion):
    @staticmethod
    def formula(x, y, shift=0.5):
        return SCALE * x + shift, SCALE


def test_a_formula_reads_globals_as_they_are_now_and_its_own_defaults(monkeypatch):
    assert Scaled().forward([2.0], [0.0]) == 2.5
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert Scaled().forward([2.0], [0.0]) == 6.5


def test_an_elementwise_numpy_loss_never_broadcasts():
    x, y = np.array([[1.0], [2], [4]]), np.array([1.0, 2, 1])
    for criterion in (Absolute(), sdc.MultiCriterion().add(Absolute())):
        np.testing.assert_equal(criterion.forward_backward(x, y), (1, [[0], [0], [1 / 3]]))
        assert criterion.totals(x, y, sample_weights=[1, 1, 1]).loss == 1
        with pytest.raises(ValueError, match=r"shape \(3, 3\) and target \(3,\)"):
            criterion.totals(np.ones((3, 3)), y)


@pytest.mark.parametrize(
    ("criterion", "x", "y"),
    [
        (sdc.MultiLabelMarginCriterion(), [np.nan, 1, 2], [1, 2, 3]),
        (sdc.MultiLabelMarginCriterion(), [np.nan, 1, 2], [0, 0, 0]),
        (sdc.MultiMarginCriterion(), [np.nan], 1),
    ],
)
def test_nan_shows_where_no_two_classes_are_compared(criterion, x, y):
    assert math.isnan(criterion.forward([x], [y]))


class NoSetting(sdc.PointwiseCriterion):
    @staticmethod
    def formula(x, y, delta):
        return x, y


def test_a_setting_may_be_set_to_a_numpy_number():
    criterion = sdc.SmoothL1CriterionWithWeights(1, 3)
    criterion.num = np.float32(4)
    assert criterion.backward(np.full((2, 2), 5.0), np.zeros((2, 2))).tolist() == [[0.25, 0.25]] * 2


def test_a_mixin_after_a_built_in_criterion_is_called():
    class Clipping(sdc.Criterion):
        def forward_backward(self, input, target, out=None):
            loss, gradient = super().forward_backward(input, target, out)
            return loss, gradient.clip(-0.1, 0.1)

    class Clipped(sdc.MSECriterion, Clipping):
        pass

    assert Clipped().forward_backward(np.ones((1, 2)), np.zeros((1, 2)))[1].tolist() == [[0.1, 0.1]]


def test_check_gradient(rng):
    x, y = rng.standard_normal((2, 4, 3)).astype(np.float32)
    for criterion, input in ((Huber(), x), (Quartic(), x), (sdc.GaussianCriterion(), [x, x])):
        assert sdc.check_gradient(criterion, input, y) < 1e-7
    for criterion, message in (
        (WrongFormula(), r"at input\[\d, \d\], but its loss changes"),
        (WrongBackward(), r"derivative nan at input\[1, 2\]"),
        (WrongAveraging(), "has size_average=False"),
    ):
        with pytest.raises(ValueError, match=message):
            sdc.check_gradient(criterion, x, y)


@given(st.integers(2, 150), st.sampled_from([-9, 0, 3]), st.sampled_from("fdl"), st.integers(0, 2**32 - 1))
def test_categorical_cross_entropy_takes_the_first_largest_target(classes, highest, dtype, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.random((5, classes)) + 0.1, rng.integers(highest - 4, highest + 1, (5, classes)).astype(dtype)
    y[np.arange(5), rng.integers(classes, size=5)] = highest - 5  # A row of one number names no class.
    assert_like_pytorch(
        sdc.CategoricalCrossEntropy(), x, y, lambda x, y: F.nll_loss((x / x.sum(1, keepdim=True)).log(), y.argmax(1))
    )


ONES = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sdc.BCECriterion().forward([0.5, 1.5], [1, 0]), r"input\[1\] is 1.5.*use BCEWithLogitsCriterion"),
        (lambda: sdc.BCECriterion().forward(*[sdc.Sequences([0.5, 1, -2], [1, 2])] * 2), r"input\[1, 1\] is -2"),
        (lambda: sdc.BCECriterion([1, 2]).forward(ONES, ONES), r"weights has shape \(2,\)"),
        (lambda: sdc.PoissonCriterion().forward([-1.0], [1]), "a rate of at least 0"),
        (lambda: sdc.PGCriterion().forward([-1.0], [1]), "not its logarithm"),
        (lambda: sdc.CategoricalCrossEntropy().forward([2.0, -1.0], [1, 0]), "use CrossEntropyCriterion"),
        (lambda: sdc.HingeEmbeddingCriterion().forward([1.0, 1.0], [1, 0]), r"target\[1\] is 0, expected 1 .* or -1"),
        (lambda: sdc.CosineEmbeddingCriterion().forward(ONES, [1, 1]), r"expected the list \[a, b\]"),
        (lambda: sdc.KLDCriterion().forward([ONES] * 3, None), r"expected the list \[mean, log variance\]"),
        (lambda: sdc.DiceCoefficientCriterion().forward(ONES[:, :0], ONES[:, :0]), "not empty"),
        (lambda: sdc.ClassSimplexCriterion(4).forward(ONES, [1, 1]), "expected n_classes=4"),
        (lambda: sdc.SpatialCrossEntropyCriterion().forward(ONES, [1, 1]), r"\[batch, classes, height, width\]"),
        (lambda: sdc.SoftmaxWithCriterion(None, "valid"), "expected one of VALID"),
        (lambda: sdc.MultiMarginCriterion(3), r"p is 3.*1\.\.2"),
        (lambda: sdc.CrossEntropyCriterion(label_smoothing=1.5), r"label_smoothing is 1.5"),
        (lambda: sdc.MultiCriterion().forward(ONES, ONES), "no parts"),
        (lambda: (own := sdc.MultiCriterion()).add(own), "cannot hold itself"),
        (lambda: sdc.ParallelCriterion().add(sdc.MSECriterion()).forward([ONES] * 2, [ONES]), "input has 2 members"),
        (lambda: sdc.TimeDistributedMaskCriterion(sdc.L1Cost()).forward(ONES, None), "marks the padding"),
        (lambda: NoDerivative().forward(ONES, ONES), r"return the pair \(loss, derivative\)"),
        (lambda: TwoDerivatives().backward(ONES, ONES), r"return the pair \(loss, derivative\)"),
        (lambda: sdc.MSECriterion().forward(ONES, None), "target is None, expected an array"),
        (lambda: sdc.MSECriterion().forward([1, 2], [1, None]), r"target\[1\] is None, expected a number$"),
        (lambda: sdc.ClassNLLCriterion().forward(ONES, [1, None]), r"target\[1\] is None, expected a label in 1\.\.3"),
        (
            lambda: sdc.TimeDistributedMaskCriterion(sdc.ClassNLLCriterion()).totals([ONES.tolist()], [[1, None]]),
            r"target\[0, 1\] is None, expected a label in 1\.\.3",
        ),
        (lambda: NoSetting().forward(ONES, ONES), r"formula takes \(x, y, delta\)"),
        (lambda: sdc.PointwiseCriterion().forward(ONES, ONES), "there is no formula"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
