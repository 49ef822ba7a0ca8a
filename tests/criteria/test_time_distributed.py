"""Masks, and the two routes through time."""

import math
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from own_criteria import Absolute, Huber, Quartic, Undeclared

import sparkdl_criteria as sdc

Mask = sdc.TimeDistributedMaskCriterion


@pytest.fixture(params=[True, False], ids=["fused", "clones"])
def fused(request):
    return request.param


@st.composite
def problems(draw):
    """An inner criterion, sequences for it, and a padding value."""
    lengths = draw(st.lists(st.integers(0, 7), min_size=1, max_size=6))
    rng, averages = np.random.default_rng(draw(st.integers(0, 99))), draw(st.booleans())
    x = rng.standard_normal((sum(lengths), 3))
    kind = draw(st.sampled_from([sdc.CrossEntropyCriterion, sdc.ClassNLLCriterion, sdc.MSECriterion, Quartic]))
    if kind in (sdc.MSECriterion, Quartic):
        inner = Quartic() if kind is Quartic else kind(size_average=averages)
        y, padding = rng.standard_normal(x.shape), draw(st.sampled_from([0, -1, 0.1, math.nan]))
    else:
        inner = kind(draw(st.sampled_from([None, [0.5, 2, 1], [0, 1, 3]])), averages)
        y, padding = rng.integers(1, 4, len(x)), draw(st.sampled_from([0, -1, 99]))
    return inner, sdc.Sequences(x, lengths), sdc.Sequences(y, lengths), padding


def by_the_formula(inner, x, y):
    total, gradients = 0.0, [np.zeros(own.shape) for own in x]
    for step in range(x.lengths.max()):
        rows = np.flatnonzero(x.lengths > step)
        inputs, targets = (np.array([side[row][step] for row in rows]) for side in (x, y))
        factor = (len(rows) if isinstance(inner, Quartic) else targets.size) if inner.size_average else 1
        total += factor * inner.forward(inputs, targets)
        for row, slope in zip(rows, inner.backward(inputs, targets), strict=True):
            gradients[row][step] = factor * slope
    count = max(len(y.values) if isinstance(inner, Quartic) else y.values.size, 1)
    return total / count, np.concatenate(gradients) / count


@given(problems(), st.integers(0, 3))
def test_both_routes_give_the_formula_whatever_the_padding(problem, extra):
    inner, x, y, padding = problem
    expected_loss, expected = by_the_formula(inner, x, y)
    padded = [
        np.concatenate([array, np.full((len(array), extra, *array.shape[2:]), value)], axis=1)
        for array, value in ((x.to_padded(math.nan), math.nan), (y.to_padded(padding), padding))
    ]
    for criterion in (Mask(inner, padding), Mask(inner, padding, fused=False)):
        loss, gradient = criterion.forward_backward(x, y)
        assert loss == pytest.approx(expected_loss, rel=1e-12)
        np.testing.assert_allclose(gradient.values, expected, atol=1e-12)
        loss, gradient = criterion.forward_backward(*padded)
        assert loss == pytest.approx(expected_loss, rel=1e-12)
        np.testing.assert_allclose(sdc.Sequences.from_padded(gradient, x.lengths).values, expected, atol=1e-12)
        assert not gradient[np.isnan(padded[0])].any()


@given(problems(), st.booleans())
def test_both_routes_agree_without_a_mask(problem, averages):
    inner, x, y, _ = problem
    first, second = (
        sdc.TimeDistributedCriterion(inner, averages, fused=fused).forward_backward(x, y) for fused in (True, False)
    )
    assert first[0] == pytest.approx(second[0], rel=1e-12)
    np.testing.assert_allclose(first[1].values, second[1].values, atol=1e-12)


@given(problems())
def test_totals_of_sequences_of_different_lengths_add(problem):
    inner, x, y, padding = problem
    criterion = Mask(inner, padding)
    whole, joined = criterion.totals(x, y), sum(criterion.totals(a[None], b[None]) for a, b in zip(x, y, strict=True))
    assert joined.loss == pytest.approx(whole.loss, rel=1e-12)
    np.testing.assert_allclose(joined.per_step, whole.per_step, rtol=1e-12)


@pytest.mark.parametrize("extra", [0, 5])
def test_padding_in_the_middle_and_at_the_end(extra):
    assert Mask(Absolute(), -1).forward([[3.0, 9, 2] + [9] * extra], [[2.0, -1, 2] + [-1] * extra]) == 0.5


def test_the_divisor_counts_unpadded_targets(fused):
    totals = Mask(sdc.ClassNLLCriterion(), -1, fused=fused).totals(
        -np.ones((2, 5, 5)), [[-1, 1, 2, 3, -1], [5, 4, 3, -1, -1]]
    )
    assert (totals.count, totals.loss) == (6, 1)
    assert totals.per_step == [(1, 1), (1, 2), (1, 2), (1, 1), (0, 0)]


def test_a_padded_row_is_not_read(fused):
    loss, gradient = Mask(sdc.CrossEntropyCriterion(), fused=fused).forward_backward(
        [[[0, 0], [np.nan, np.nan]]], [[1, 0]]
    )
    assert loss == pytest.approx(math.log(2))
    assert gradient.tolist() == [[[-0.5, 0.5], [0, 0]]]


@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (2, 0)])
def test_nothing_but_padding(fused, shape):
    loss, gradient = Mask(sdc.CrossEntropyCriterion(), fused=fused).forward_backward(
        np.ones((*shape, 4)), np.zeros(shape)
    )
    assert (loss, gradient.shape, gradient.any()) == (0, (*shape, 4), False)


def test_a_float32_target_matches_the_padding_it_was_rounded_from(fused):
    assert Mask(sdc.MSECriterion(), 0.1, fused=fused).forward([[5.0, 3.0]], np.array([[0.1, 1]], np.float32)) == 4


def test_a_bad_label_is_named_by_sequence_and_step(fused):
    labels = sdc.Sequences.from_list([[1], [], [2, 1, 7]])
    with pytest.raises(ValueError, match=r"^CrossEntropyCriterion: target\[2, 2\] is 7, expected a label in 1\.\.3"):
        Mask(sdc.CrossEntropyCriterion(), fused=fused).forward(sdc.Sequences(np.zeros((4, 3)), labels.lengths), labels)


def test_each_step_has_its_own_clone_which_is_kept_and_runs_on_the_pool():
    seen, both = {}, threading.Barrier(2, timeout=60)

    class Witness(Quartic):
        def forward(self, input, target):
            seen.setdefault(int(input[0, 0]), set()).add(id(self))
            both.wait()
            return 0.0

    criterion = sdc.TimeDistributedCriterion(Witness())
    for steps in (2, 6, 4):
        x = np.arange(float(steps)).reshape(1, steps, 1)
        criterion.forward(x, x)
    assert [len(clones) for clones in seen.values()] == [1] * 6
    assert len(set.union(*seen.values())) == 6


def test_a_subclass_that_redefines_forward_is_not_bypassed():
    class Doubled(sdc.MSECriterion):
        def forward(self, input, target):
            return 2 * super().forward(input, target)

    assert Mask(Doubled()).forward([[3.0, 9.0]], [[1.0, 0.0]]) == 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Mask(Undeclared()), "does not say whether it averages"),
        (lambda: Mask(sdc.CrossEntropyCriterion(index_base=0)), "pass padding_value=-1"),
        (lambda: Mask(sdc.MSECriterion), "expected an instance"),
        (lambda: Mask(Mask(sdc.MSECriterion())), "already runs over time"),
        (lambda: Mask(sdc.MSECriterion()).forward(np.ones(3), np.ones(3)), "time on axis 2"),
        (
            lambda: Mask(sdc.CrossEntropyCriterion()).forward(np.ones((2, 3, 4)), np.ones((3, 2))),
            r"\(2, 3, 4\) and target \(3, 2\)",
        ),
        (
            lambda: Mask(sdc.MSECriterion()).forward(
                sdc.Sequences([1, 2, 3], [1, 2]), sdc.Sequences([1, 2, 3], [2, 1])
            ),
            r"length of target\[0\] is 2, expected 1",
        ),
        (lambda: sdc.Sequences([1, 2, 3], [1, 1]), "lengths add up to 2"),
        (lambda: sdc.Sequences([1, 2, 3], [4, -1]), r"lengths\[0\] is 4"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_clones_follow_a_change_to_the_criterion():
    inner, x = Huber(1.0), np.full((1, 2), 3.0)
    criterion = sdc.TimeDistributedCriterion(inner, fused=False)
    assert criterion.forward(x, 0 * x) == 5
    inner.delta = 3.0
    assert criterion.forward(np.tile(x, 2), np.zeros((1, 4))) == 18


def test_a_subclass_keeps_the_divisor_of_its_labels():
    class Mine(sdc.ClassNLLCriterion):
        def forward(self, input, target):
            return super().forward(input, target)

    criterion, x, y = Mine([1, 9]), -np.eye(4, 2), np.array([1, 2, 2, -1])
    assert sum(criterion.totals(x[[k]], y[[k]]) for k in range(4)).loss == pytest.approx(10 / 19)


def test_a_skipped_label_that_is_not_the_padding_is_counted():
    x, y = np.zeros((1, 2, 2)), [[1, -1]]
    losses = [Mask(sdc.CrossEntropyCriterion(), padding).forward(x, y) for padding in (0, -1)]
    assert losses == pytest.approx([math.log(2) / 2, math.log(2)])


def test_a_sequence_of_weight_0_adds_no_step(fused):
    criterion, x = (
        sdc.TimeDistributedCriterion(sdc.MSECriterion(), True, fused=fused),
        sdc.Sequences(np.ones(5), [1, 4]),
    )
    assert criterion.totals(x, sdc.Sequences(np.zeros(5), [1, 4]), sample_weights=[1, 0]).loss == 1
    absent = criterion.totals(np.ones((1, 4)), np.zeros((1, 4)), sample_weights=[0])
    assert (criterion.totals([[1.0]], [[0.0]]) + absent).loss == 1


@pytest.mark.parametrize("sequences", [[], [[], []]])
def test_empty_lists_cost_nothing(fused, sequences):
    empty = sdc.Sequences.from_list(sequences)
    assert Mask(sdc.CrossEntropyCriterion([1, 2]), fused=fused).forward(empty, empty) == 0


@pytest.mark.parametrize("lengths", [(4, 4), (2, 4)])
@pytest.mark.parametrize("inner", [sdc.MSECriterion(), sdc.CrossEntropyCriterion()], ids=repr)
def test_a_list_of_sequences_is_not_mistaken_for_a_table(inner, lengths):
    sequences = [np.ones((length, 1)) for length in lengths]
    with pytest.raises((ValueError, TypeError), match=r"Sequences\.from_list"):
        sdc.TimeDistributedCriterion(inner).forward(sequences, sequences)


def test_a_stated_padding_shows_and_an_unstated_one_survives_pickling():
    assert repr(Mask(sdc.MSECriterion(), 0)).endswith("padding_value=0.0)")
    assert repr(pickle.loads(pickle.dumps(Mask(sdc.MSECriterion())))).endswith("(criterion=MSECriterion())")
