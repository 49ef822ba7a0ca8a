"""Hand-worked values, extreme numbers and bad input."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sparkdl_criteria as sdc

CE, NLL, MSE = sdc.CrossEntropyCriterion(), sdc.ClassNLLCriterion(), sdc.MSECriterion()
DTYPES = [np.float32, np.float64]


def test_parts_are_not_averaged_twice():
    assert (NLL.totals([[-4.0]], [1]) + NLL.totals(np.zeros((3, 1)), [1, 1, 1])).loss == 1


def test_totals_show_sum_weight_and_count():
    totals = sdc.ClassNLLCriterion([2, 3]).totals([[-1.0, 0], [0, -10], [0, 0]], [1, 2, -1])
    assert (totals.sum, totals.total_weight, totals.count, totals.per_step) == (32, 5, 2, [])
    with pytest.raises(ValueError, match="average differently"):
        totals + sdc.MSECriterion(size_average=False).totals([1], [2])


@given(
    st.sampled_from([1, 2, 4, 5, 7, 8, 9, 15, 16, 17, 21, 32, 33, 255, 257, 2047, 2048, 2049, 5000]),
    st.integers(1, 600),
    st.sampled_from(DTYPES),
)
def test_cross_entropy_for_any_row_length(classes, rows, dtype):
    rng, rows = np.random.default_rng(rows), min(rows, 200_000 // classes)
    x, y = (10 * rng.standard_normal((rows, classes))).astype(dtype), rng.integers(-1, classes, rows)
    # PyTorch's own float64 sums are less accurate than this asks for.
    shifted, chosen = x.astype(np.longdouble) - x.max(axis=1, keepdims=True), np.arange(classes) == y[:, None]
    logs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    expected, expected_gradient = -logs[chosen].sum(), (np.exp(logs) - chosen) * (y >= 0)[:, None]
    x[y < 0], criterion = np.nan, sdc.CrossEntropyCriterion(None, False, index_base=0)
    loss, gradient = criterion.forward_backward(x, y, out=np.full_like(x, np.nan))
    eps = float(np.finfo(dtype).eps)
    assert loss == criterion.forward(x, y) == pytest.approx(float(expected), rel=8 * eps, abs=8 * eps)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=0, atol=16 * eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("scores", "label"), [([-np.inf, 0], 2), ([1e30, -1e30], 1), ([-np.inf] * 3000 + [5], 3001)])
def test_a_certain_class_costs_nothing(scores, label, dtype):
    loss, gradient = CE.forward_backward(np.array([scores], dtype), [label])
    assert loss == 0
    assert not gradient.any()


@given(st.sampled_from([1, 2, 17, 128, 129, 300]), st.sampled_from([2, 31, 32, 33, 700]), st.sampled_from(DTYPES))
def test_cross_entropy_for_any_plane(classes, plane, dtype):
    rng = np.random.default_rng(plane)
    x, y = (10 * rng.standard_normal((2, classes, 1, plane))).astype(dtype), rng.integers(-1, classes, (2, 1, plane))
    shifted, chosen = (
        x.astype(np.longdouble) - x.max(axis=1, keepdims=True),
        np.arange(classes)[:, None, None] == y[:, None],
    )
    logs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    x = np.where(y[:, None] < 0, np.nan, x)
    criterion, eps = sdc.SpatialCrossEntropyCriterion(None, False, index_base=0), float(np.finfo(dtype).eps)
    loss, gradient = criterion.forward_backward(x, y, out=np.full_like(x, np.nan))
    assert loss == criterion.forward(x, y) == pytest.approx(float(-logs[chosen].sum()), rel=8 * eps, abs=8 * eps)
    np.testing.assert_allclose(gradient, (np.exp(logs) - chosen) * (y[:, None] >= 0), rtol=0, atol=16 * eps)


@pytest.mark.parametrize(("classes", "place"), [(40, 0), (40, 15), (40, 16), (40, 39), (17, 0), (17, 5), (17, 16)])
def test_nan_anywhere_in_a_row_is_not_lost(classes, place):
    x = np.zeros((1, classes), np.float32)
    x[0, place] = np.nan
    assert math.isnan(CE.forward(x, [3]))


def test_an_impossible_label_costs_infinity_unless_its_weight_is_0():
    assert CE.forward([[-np.inf, 0]], [1]) == np.inf
    assert sdc.CrossEntropyCriterion([0, 1]).forward([[-np.inf, 0], [0, 0]], [1, 2]) == pytest.approx(math.log(2))


def test_a_long_sum_keeps_its_precision():
    assert CE.forward(np.zeros((2**25, 2), np.float32), np.ones(2**25, np.int32)) == pytest.approx(
        math.log(2), abs=1e-6
    )


@pytest.mark.parametrize("criterion", [CE, NLL])
def test_one_sample_and_a_plain_number(criterion):
    x = np.array([0.5, -1.0, 2.0])
    loss, gradient = criterion.forward_backward(x, 2)
    assert loss == criterion.forward(x[None], [2]) == criterion.forward(x.tolist(), 2.0)
    np.testing.assert_array_equal(gradient, criterion.backward(x[None], [[2]])[0], strict=True)


@pytest.mark.parametrize("criterion", [CE, NLL])
def test_only_skipped_labels(criterion):
    loss, gradient = criterion.forward_backward(np.full((2, 3), np.nan), [-1, -1])
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint64, np.float16, ">i4"])
def test_labels_of_any_number_type(dtype):
    assert NLL.forward([[-1.0, -2.0], [-3.0, -4.0]], np.array([2, 1], dtype)) == 2.5


@pytest.mark.parametrize("criterion", [CE, NLL])
@pytest.mark.parametrize(
    ("label", "shown"), [(0, "0"), (4, "4"), (1.5, "1.5"), (np.nan, "nan"), (-2, "-2"), (2**32 + 1, "4294967297")]
)
def test_a_bad_label_is_named(criterion, label, shown):
    with pytest.raises(
        ValueError, match=rf"^{type(criterion).__name__}: target\[1\] is {shown}, expected a label in 1\.\.3"
    ):
        criterion.backward(np.zeros((2, 3)), [1, label])


def test_the_first_bad_label_of_a_large_batch_is_named_with_a_hint():
    y = np.ones(600_000, np.int64)
    y[[412_345, 599_999]] = 0
    with pytest.raises(ValueError, match=r"target\[412345\] is 0.*index_base=0"):
        CE.forward(np.zeros((len(y), 2)), y)


def test_nothing_broadcasts():
    assert MSE.forward([[1.0], [3.0]], [0.0, 1.0]) == 2.5
    with pytest.raises(ValueError, match=r"\(2, 3\) and target \(3,\)"):
        MSE.forward(np.zeros((2, 3)), np.zeros(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CE.forward(np.zeros((2, 3)), [1, None]), r"target\[1\] is None"),
        (lambda: CE.forward(np.zeros((2, 4, 3)), np.ones((2, 4))), "wrap it in TimeDistributedMaskCriterion"),
        (lambda: MSE.forward([[1.0], [1.0, 2.0]], [1, 2]), "differ in length"),
        (lambda: MSE.forward(["a"], [1]), "expected a number"),
        (lambda: sdc.CrossEntropyCriterion([1, 2]).forward(np.zeros((1, 3)), [1]), "weights has 2 entries.* 3 classes"),
        (lambda: sdc.CrossEntropyCriterion([1, -2]), r"weights\[1\] is -2"),
        (lambda: sdc.CrossEntropyCriterion(None, "false"), "expected True or False"),
        (lambda: sdc.CrossEntropyCriterion(index_base=2), r"index_base is 2.*0\.\.1"),
        (lambda: MSE.totals([1, 2], [1, 2], sample_weights=[1]), "1 entries for 2 samples"),
        (lambda: MSE.totals([1, 2], [1, 2], sample_weights=[]), "0 entries for 2 samples"),
        (lambda: MSE.forward_backward(np.ones(2), [1, 2], out=np.ones(3)), r"out is float64 of shape \(3,\)"),
        (lambda: MSE.forward_backward(x := np.ones(2), [1, 2], out=x), "overlaps"),
        (lambda: CE.forward_backward(np.ones((2, 1)), y := np.ones((2, 1)), out=y), "overlaps"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
