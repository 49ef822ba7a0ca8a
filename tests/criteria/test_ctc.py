"""CTCCriterion against PyTorch in float64."""

import itertools
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sparkdl_criteria as sdc


def peer(x, y, blank=0, **options):
    """The summed loss and its gradient, for Sequences with labels from 0."""
    logits = torch.tensor(x.to_padded(), dtype=torch.float64, requires_grad=True)
    lengths = x.lengths.tolist(), y.lengths.tolist()
    loss = F.ctc_loss(logits.log_softmax(2).transpose(0, 1), torch.tensor(y.values), *lengths, blank, "sum", **options)
    return loss.item(), sdc.Sequences.from_padded(torch.autograd.grad(loss, logits)[0], x.lengths).values


def batch(rng, frames, labels, classes, blank=0, scale=3.0, dtype=np.float64):
    x, y = scale * rng.standard_normal((sum(frames), classes)), rng.integers(classes - 1, size=sum(labels))
    return sdc.Sequences(x.astype(dtype), frames), sdc.Sequences(y + (y >= blank), labels)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize(("classes", "blank"), [(2, 0), (3, 2), (16, 5), (37, 0), (2500, 2499)])
def test_every_target_length_around_the_vectors(rng, classes, blank, dtype, tolerance):
    """With few classes most labels repeat. The shortest rows have just the frames that they need."""
    labels = np.arange(19)
    x, y = batch(rng, (2 * labels - 1).clip(0) + labels % 3, labels, classes, blank, dtype=dtype)
    loss, grad = sdc.CTCCriterion(False, blank=blank, index_base=0).forward_backward(x, y)
    expected, expected_grad = peer(x, y, blank)
    assert loss == pytest.approx(expected, rel=tolerance)
    np.testing.assert_allclose(grad.values, expected_grad, 0, tolerance)
    from_one = sdc.CTCCriterion(blank=blank + 1).totals(x, y._with(y.values + 1))
    assert (from_one.loss, from_one.count) == (loss / labels.sum(), labels.sum())


@pytest.mark.parametrize(("scale", "blank_bias"), [(0, 0), (3, 0), (1, 12), (1e4, 0)])
def test_thousands_of_frames_in_float32(rng, scale, blank_bias):
    x, y = batch(rng, [4000, 2500], [150, 700], 12, scale=scale, dtype=np.float32)
    x.values[:, 0] += blank_bias
    (loss, grad), (expected, expected_grad) = sdc.CTCCriterion(False, index_base=0).forward_backward(x, y), peer(x, y)
    assert loss == pytest.approx(expected, rel=1e-7)
    np.testing.assert_allclose(grad.values, expected_grad, 0, 1e-5)


def test_scores_of_minus_infinity_rule_paths_out(rng):
    """PyTorch's gradient is NaN there, so it gets a large finite number."""
    x, y = batch(rng, [30, 9], [4, 2], 6)
    ruled_out = rng.random(x.values.shape) < 0.15
    criterion = sdc.CTCCriterion(False, index_base=0)
    loss, grad = criterion.forward_backward(x._with(np.where(ruled_out, -np.inf, x.values)), y)
    expected, expected_grad = peer(x._with(np.where(ruled_out, -1e4, x.values)), y)
    assert loss == pytest.approx(expected, rel=1e-12)
    np.testing.assert_allclose(grad.values, expected_grad, 0, 1e-12)
    assert not grad.values[ruled_out].any()


def test_huge_scores():
    x, criterion = np.array([[[-1e30, 1e30, 0], [1e30, 0, -1e30]]], np.float32), sdc.CTCCriterion()
    np.testing.assert_equal(criterion.forward_backward(x, [[2]]), (0, np.zeros_like(x)))
    loss, grad = criterion.forward_backward(x, [[3]])
    assert loss == pytest.approx(1e30)
    np.testing.assert_allclose(grad, [[[0, 1, -1], [0, 0, 0]]])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_bad_score_spoils_its_own_sequence_even_with_zero_infinity(rng, value):
    criterion = sdc.CTCCriterion(zero_infinity=True, index_base=0)
    for frame, label in itertools.product(range(3), range(4)):
        x, y = batch(rng, [3, 3], [1, 1], 4)
        x.values[frame, label] = value
        assert np.isnan(criterion.sample_losses(x, y)).tolist() == [True, False]
        assert np.isnan(criterion.backward(x, y).values).all(axis=1).tolist() == [True] * 3 + [False] * 3


def test_zero_infinity_keeps_the_labels_in_the_divisor(rng):
    x, y = sdc.Sequences(rng.standard_normal((7, 3)), [2, 5, 0]), sdc.Sequences([1, 1, 2, 1, 2], [2, 2, 1])
    loss, grad = sdc.CTCCriterion(zero_infinity=True, index_base=0).forward_backward(x, y)
    expected, expected_grad = peer(x, y, zero_infinity=True)
    assert loss == pytest.approx(expected / 5)
    np.testing.assert_allclose(grad.values, expected_grad / 5, 0, 1e-14)
    absent = sdc.CTCCriterion(index_base=0).totals(x, y, sample_weights=[0, 1, 0])
    assert absent.loss == pytest.approx(expected / 2)


def test_zeros_before_other_padding_are_still_at_the_end():
    criterion = sdc.CTCCriterion(padding_value=-100)
    assert criterion.forward(np.zeros((1, 2, 2)), [[2, 0, -100, 0, -1]]) == pytest.approx(-np.log(3 / 4))


def test_empty_targets_and_empty_inputs():
    empty, x = sdc.Sequences.from_list([[], []]), np.zeros((2, 3, 2))
    for target in (empty, np.zeros((2, 0)), [[-1], [0]]):
        loss, grad = sdc.CTCCriterion(False).forward_backward(x, target)
        assert loss == pytest.approx(6 * np.log(2))
        np.testing.assert_allclose(grad, np.broadcast_to([-0.5, 0.5], x.shape))
        np.testing.assert_equal(sdc.CTCCriterion().forward_backward(x, target), (loss, grad))
        np.testing.assert_allclose(sdc.CTCCriterion().sample_losses(x, target), loss / 2)
        for nothing in (empty, np.zeros((2, 0, 0))):
            assert sdc.CTCCriterion(False, blank=7).forward_backward(nothing, target)[0] == 0
            assert sdc.CTCCriterion().decode(nothing).lengths.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("frame", "label", "options"),
    [
        (-np.inf, -1, {}),
        (-np.inf, 0, {}),
        (np.nan, 1, {"input_padding_value": np.nan, "padding_value": 1}),
        (-1e30, -100, {"input_padding_value": -1e30, "padding_value": -100}),
    ],
)
def test_every_form_of_a_batch_gives_the_same_bits(rng, frame, label, options):
    criterion, (x, y) = sdc.CTCCriterion(**options), batch(rng, [9, 0, 3, 6], [4, 0, 0, 2], 4, dtype=np.float32)
    y = y._with(y.values + 1)
    (loss, grad), padded = criterion.forward_backward(x, y), x.to_padded(frame)
    for target in (y, y.to_padded(label)):
        np.testing.assert_equal(criterion.forward_backward(padded, target), (loss, grad.to_padded()))
    assert criterion.forward(x, y.to_padded(label)) == loss
    assert repr(criterion.decode(padded)) == repr(criterion.decode(x))
    edits = sdc.TokenErrorRate()
    assert edits(padded, y.to_padded(label), criterion=criterion) == edits(criterion.decode(x), y)


@pytest.mark.parametrize(("blank", "base"), [(None, 1), (None, 0), (3, 1)])
def test_greedy_decoding(rng, blank, base):
    lengths = rng.integers(0, 7, 40)
    x = sdc.Sequences(rng.integers(3, size=(lengths.sum(), 3)), lengths)
    runs = ([label + base for label, _ in itertools.groupby(row.argmax(axis=1))] for row in x)
    expected = [[label for label in row if label != (blank or base)] for row in runs]
    assert [row.tolist() for row in sdc.CTCCriterion(blank=blank, index_base=base).decode(x)] == expected


X = np.zeros((2, 3, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ctc: ctc.forward(X, [[2, 3, 2], [2, 2, 3]]), r"length of input\[1\] is 3, .* 4 frames .*zero_infinity"),
        (lambda ctc: ctc.forward(np.zeros((2, 0, 0)), [[0], [2]]), r"length of input\[1\] is 0, expected at least 1"),
        (lambda ctc: ctc.backward(X - [0, np.inf, 0, 0], [[3], [2]]), r"probability of target\[1\] is 0"),
        (lambda ctc: ctc.forward(X, [[2, 3], [2, 1]]), r"target\[1, 1\] is 1, .* the blank, 1; .* padding_value=1"),
        (lambda ctc: ctc.forward(X, [[2, 3], [0, 2]]), r"target\[1, 0\] is 0, .* 1..4; .* index_base=0"),
        (lambda ctc: ctc.forward(X, [2, 3]), r"target \(2,\), expected .* \[batch, labels\]"),
        (lambda ctc: ctc.decode(X - [0, 0, np.nan, 0]), r"input\[0, 0, 2\] is nan"),
        (lambda _: sdc.CTCCriterion(blank=5).forward(X, [[2], [3]]), "blank is 5, expected a label in 1..4"),
        (lambda _: sdc.CTCCriterion(blank=5).decode(X), "blank is 5, expected a label in 1..4"),
        (lambda _: sdc.CTCCriterion(blank=0), "blank is 0, .* index_base=0"),
        (lambda _: sdc.CTCCriterion(padding_value="0"), "padding_value is '0', expected a number"),
    ],
    ids=lambda value: re.sub(r"\W+", "-", value)[:30] if isinstance(value, str) else "",
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=f"^CTCCriterion: .*{message}"):
        call(sdc.CTCCriterion())
