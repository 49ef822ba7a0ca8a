"""Values that a loss cannot mean, and errors whose advice leads to the right result."""

import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import branches, chain
from own_criteria import Absolute, Quartic
from torch.nn import functional as F

import sparkdl_criteria as sdc

pytestmark = pytest.mark.filterwarnings("error")
Masked = sdc.TimeDistributedMaskCriterion
ZEROS = r"^TimeDistributedMaskCriterion: targets that are 0 .*padding_value=float\('nan'\)"


def ragged(*rows):
    return sdc.Sequences.from_list(rows)


def warnings_of(criterion, x, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        criterion.forward(x, y), criterion.backward(x, y)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32])
def test_a_mask_of_0_and_255(dtype):
    x, y = np.array([0.9, 0.2]), np.array([255, 0], dtype)
    with pytest.raises(ValueError, match=r"^BCECriterion: target\[0\] is 255, .*divide a mask of 0 and 255 by 255"):
        sdc.BCECriterion().forward(x, y)
    assert sdc.BCECriterion().forward(x, y / 255) == pytest.approx(-math.log(0.9 * 0.8) / 2)


def test_an_element_of_weight_0_may_hold_anything():
    loss, gradient = sdc.BCEWithLogitsCriterion([1, 0]).forward_backward(np.zeros((1, 2)), np.array([[1.0, 255]]))
    assert (loss, gradient.tolist()) == (pytest.approx(math.log(2) / 2), [[-0.25, 0]])
    assert math.isnan(sdc.BCEWithLogitsCriterion([1, 0]).forward([[np.nan, 0]], [[1, 255]]))


@pytest.mark.parametrize(
    ("criterion", "x", "y", "message"),
    [
        (sdc.DiceCoefficientCriterion(), [[0.5, -2.0]], [[1, 0]], r"input\[0, 1\] is -2, .*Sigmoid"),
        (sdc.CategoricalCrossEntropy(), [[0.5, 0.5]] * 2, [[0, 1], [0, 0]], r"target\[1, 0\] is 0, .*throughout"),
        (sdc.CategoricalCrossEntropy(), [0.5, 0.5], [-1, -1], r"target\[0\] is -1, .*padding_value"),
        (sdc.BCECriterion(), ragged([0.5], [0.5, 0.5]), ragged([1], [0, 2]), r"target\[1, 1\] is 2"),
        (Masked(sdc.BCECriterion(), -1), [[0.5] * 3], [[-1, 1, 2]], r"target\[0, 2\] is 2"),
        (sdc.MultiCriterion().add(sdc.MSECriterion()).add(sdc.PoissonCriterion()), [1.0], [-1], r"target\[0\] is -1"),
    ],
)
def test_other_meaningless_values(criterion, x, y, message):
    with pytest.raises(ValueError, match=message):
        criterion.forward(x, y)


@pytest.mark.parametrize("criterion", [sdc.DistKLDivCriterion, sdc.KullbackLeiblerDivergenceCriterion, sdc.PGCriterion])
def test_logits_for_a_divergence_warn(criterion):
    assert len(warnings_of(criterion(), [[1.5, 0.5]], [[0.5, 0.5]])) == 1


def test_the_clones_of_all_steps_warn_once_together():
    criterion = sdc.TimeDistributedCriterion(sdc.MarginCriterion(), fused=False)
    (message,) = warnings_of(criterion, np.ones((2, 3, 1)), np.zeros((2, 3, 1)))
    assert message.startswith("MarginCriterion: the target has labels other than 1 and -1")


def test_a_subclass_with_its_own_formula_has_its_own_domain():
    class ZeroOne(sdc.MarginCriterion):
        @staticmethod
        def formula(x, y):
            return x * y, y

    assert ZeroOne().forward([2.0, 3.0], [0, 1]) == 1.5


def test_a_true_zero_under_the_default_padding():
    x, y = [[1.0, 2, 3]], [[1, 0, 5]]
    with pytest.warns(UserWarning, match=ZEROS):
        assert Masked(sdc.MSECriterion()).forward(x, y) == 2
    assert Masked(sdc.MSECriterion(), math.nan).forward(x, y) == pytest.approx(8 / 3)
    assert Masked(sdc.MSECriterion(), 0).forward(x, y) == 2


@given(st.lists(st.lists(st.sampled_from([0, 0, 1.5]), min_size=5, max_size=5), min_size=1, max_size=3), st.booleans())
def test_zeros_warn_unless_they_can_be_padding(rows, fused):
    y = np.array(rows)
    between = any(0 in np.trim_zeros(row) for row in y)
    assert len(warnings_of(Masked(sdc.AbsCriterion(), fused=fused), np.ones(y.shape), y)) == between
    assert len(warnings_of(Masked(sdc.AbsCriterion()), ragged(*np.ones(y.shape)), ragged(*y))) == (0 in y)


@pytest.mark.parametrize(
    ("inner", "y", "warns"),
    [
        (sdc.MSECriterion(), [[1, 2], [3, 0], [0, 0]], True),
        (sdc.MSECriterion(), [[0, 0], [3, 4], [0, 0]], False),
        (sdc.BCECriterion(), [[1, 0], [0, 1], [1, 0]], True),
        (sdc.CosineDistanceCriterion(), [[1, 0], [0, 1], [0, 0]], False),
        (sdc.CosineDistanceCriterion(), [[1, 0], [0, 0], [0, 1]], True),
        (sdc.CrossEntropyCriterion(), [1, 0, 2], False),
        (sdc.L1Cost(), [[1, 1], [0, 0], [1, 1]], False),
        (sdc.MultiCriterion().add(sdc.MSECriterion()).add(sdc.AbsCriterion()), [[1, 1], [0, 0], [1, 1]], True),
        (Absolute(), [[1, 1], [0, 0], [1, 1]], True),
        (Quartic(), [[1.0, 1], [0, 0], [1, 1]], True),
    ],
)
def test_which_zeros_are_real(inner, y, warns):
    assert len(warnings_of(Masked(inner), np.full((1, 3, 2), 0.5), [y])) == warns


def test_each_part_of_a_table_has_its_own_zeros():
    inner = sdc.ParallelCriterion().add(sdc.CrossEntropyCriterion()).add(sdc.MSECriterion())
    x, full, gap = [np.ones((1, 3, 2)), np.ones((1, 3))], np.ones((1, 3)), np.array([[1, 0, 1]])
    assert [len(warnings_of(Masked(inner), x, y)) for y in ([gap, full], [full, gap])] == [0, 1]


def test_the_label_that_pytorch_ignores(rng):
    x, y = rng.standard_normal((2, 2, 3)), np.array([[0, -100], [2, 1]])
    inner, expected = sdc.CrossEntropyCriterion(index_base=0), F.cross_entropy(torch.tensor(x).mT, torch.tensor(y))
    with pytest.raises(ValueError, match=r"is -100, .*pass padding_value=-100"):
        Masked(inner, -1).forward(x, y)
    assert Masked(inner, -100).forward(x, y) == pytest.approx(expected.item())
    with pytest.raises(ValueError, match="replace -100 by -1"):
        inner.forward(x.reshape(4, 3), y.ravel())
    assert inner.forward(x.reshape(4, 3), np.where(y == -100, -1, y).ravel()) == pytest.approx(expected.item())


@pytest.mark.parametrize("x", [np.full((2, 4, 3), 0.5), ragged(np.full((4, 3), 0.5), np.full((1, 3), 0.5))])
@pytest.mark.parametrize(
    ("inner", "y"),
    [
        (sdc.CrossEntropyCriterion(), [1, 2]),
        (sdc.MSECriterion(), np.ones((2, 3))),
        (sdc.CosineDistanceCriterion(), np.ones((2, 3))),
        (Absolute(), np.ones((2, 3))),
    ],
)
def test_one_target_per_sequence_needs_pooling(x, inner, y):
    with pytest.raises(ValueError, match=r"pool over the steps: add Mean\(2\)") as error:
        inner.totals(x, y)
    assert "Mask" not in str(error.value)
    assert inner.forward(sdc.Mean(2).forward(x), y) == inner.forward(np.full((2, 3), 0.5), y)
    if np.ndim(y) == 1:
        with pytest.raises(ValueError, match=r"Mean\(2\).*use no criterion over time"):
            Masked(inner).forward(x, y)


@pytest.mark.parametrize("pooling", [sdc.Mean(2), chain(branches(sdc.ConcatTable, sdc.Mean(2)), sdc.CAddTable())])
def test_padding_is_no_part_of_a_mean(rng, pooling):
    model = chain(sdc.LookupTable(5, 3, mask_zero=True), sdc.Linear(3, 3), pooling, sdc.Linear(3, 2))
    table, *hidden, weight, bias = tensors = [torch.tensor(own, requires_grad=True) for own in model.get_weights()]
    means = [F.linear(table[np.array(ids) - 1], *hidden).mean(0) for ids in ([1, 2, 3], [4])]
    expected, grad_output = F.linear(torch.stack(means), weight, bias), rng.standard_normal((2, 2), np.float32)
    gradients = torch.autograd.grad(expected, tensors, torch.tensor(grad_output))
    for ids in (ragged([1, 2, 3], [4]), [[1, 2, 3, 0], [0, 4, 0, 0]]):
        model.zero_grad_parameters()
        np.testing.assert_allclose(model.forward(ids), expected.detach(), atol=1e-6)
        model.backward(ids, grad_output)
        for ours, theirs in zip(model.get_gradients(), gradients, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)
    for ids in (ragged([1], []), [[1, 2], [0, 0]]):
        np.testing.assert_array_equal(model.forward(ids)[1], bias.detach())


def test_padding_is_cut_off_before_layers_that_shorten_and_warned_of_elsewhere():
    table = sdc.LookupTable(3, 1, mask_zero=True, init_weight=[[1], [2], [3]])
    window = sdc.TemporalConvolution(1, 1, 2, init_weight=[[1, 1]], init_bias=[0])
    assert chain(table, chain(window), sdc.TemporalMaxPooling(1), sdc.Mean(2)).forward([[1, 2, 3, 0, 0]]) == 4
    for first in (table, chain(table)):
        with pytest.warns(UserWarning, match="^Mean: the zeros of a LookupTable's padding count"):
            chain(sdc.Identity(), first, sdc.Mean(2)).forward([[1, 2, 3, 0, 0]])
    assert chain(sdc.Identity(), table, sdc.Mean(2)).forward(ragged([1, 2, 3])) == 2


@pytest.mark.parametrize(
    ("criterion", "x", "y"),
    [
        (Masked(sdc.CrossEntropyCriterion()), (2, 4, 3), (2, 5)),
        (sdc.CrossEntropyCriterion(), (2, 3, 5), (2, 5)),
        (sdc.MSECriterion(), (2, 4, 3), (2, 5, 3)),
        (sdc.DiceCoefficientCriterion(), (2, 4, 4), (2, 5, 5)),
    ],
)
def test_pooling_is_not_advised_where_it_would_not_help(criterion, x, y):
    with pytest.raises(ValueError, match="has shape") as error:
        criterion.forward(np.ones(x), np.ones(y))
    assert "pool" not in str(error.value)


def test_each_criterion_names_its_own_way_to_ignore():
    with pytest.raises(ValueError, match="set both input and target to 0 there"):
        sdc.DiceCoefficientCriterion().forward([0.9, 0.2, 0.3], [1, 255, 0])
    assert sdc.DiceCoefficientCriterion().forward([0.9, 0, 0.3], [1, 0, 0]) == pytest.approx(1 - 2.8 / 3.2)
    with pytest.raises(ValueError, match="pass ignore_label=-100"):
        sdc.SoftmaxWithCriterion().forward(np.zeros((2, 2)), [1, -100])
    assert sdc.SoftmaxWithCriterion(-100).forward(np.zeros((2, 2)), [1, -100]) == pytest.approx(math.log(2))


@pytest.mark.parametrize("label", [-9999999, -(2**31)])
def test_a_long_label_to_ignore_is_advised_with_every_digit(label):
    with pytest.raises(ValueError, match=f"pass ignore_label={label}$"):
        sdc.SoftmaxWithCriterion().forward(np.zeros((2, 2)), [1, label])
    assert sdc.SoftmaxWithCriterion(label).forward(np.zeros((2, 2)), [1, label]) == pytest.approx(math.log(2))


def test_a_layer_is_blamed_for_its_own_output():
    with pytest.raises(ValueError, match=r"last axis of 5 features; it comes from the Linear before"):
        chain(sdc.Linear(2, 3), sdc.ReLU(), sdc.Linear(5, 1)).forward(np.ones((1, 2)))
    with pytest.raises(ValueError, match=r"^LookupTable: the output of Linear\[0, 0\] is nan"):
        chain(sdc.Linear(1, 1, init_weight=[[np.nan]]), sdc.LookupTable(2, 2)).forward([[1.0]])
