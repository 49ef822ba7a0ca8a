"""The criterion that holds the last layer, against PyTorch's linear layer and cross entropy."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import sparkdl_criteria as sdc
from sparkdl_criteria.criteria.engine import linear_few_classes


@pytest.fixture(autouse=True, params=["by its size", "as if the classes were many"])
def route(request, monkeypatch):
    if request.param != "by its size":
        monkeypatch.setattr(linear_few_classes, "MAX_CLASSES", 0)


def head(size, classes, dtype=np.float64, **options):
    criterion = sdc.LinearCrossEntropyCriterion(size, classes, **options).reset(seed=0)
    criterion.set_weights([3 * own.astype(dtype) for own in criterion.get_weights()])
    return criterion


def assert_agrees_with_pytorch(tokens, size, classes, dtype, rtol, weighted=False, smoothing=0.0, with_bias=True):
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.1, 2, classes) if weighted else None
    criterion = head(
        size, classes, dtype, weights=weights, label_smoothing=smoothing, with_bias=with_bias, index_base=0
    )
    x, y = rng.standard_normal((tokens, size), dtype), rng.integers(classes, size=tokens)
    y[1::7] = -1
    leaves = [torch.tensor(own, dtype=torch.float64, requires_grad=True) for own in (x, *criterion.get_weights())]
    options = {"weight": torch.tensor(weights) if weighted else None, "ignore_index": -1, "label_smoothing": smoothing}
    expected = F.cross_entropy(F.linear(*leaves), torch.tensor(y), **options)
    loss, gradient = criterion.forward_backward(x, y)
    assert loss == criterion.forward(x, y) == pytest.approx(expected.item(), rel=rtol, abs=rtol)
    for mine, theirs in zip([gradient, *criterion.get_gradients()], torch.autograd.grad(expected, leaves), strict=True):
        assert mine.dtype == dtype
        np.testing.assert_allclose(mine, theirs, rtol, rtol * max(theirs.abs().max().item(), 1 / tokens))


@given(st.integers(1, 140), st.integers(1, 70), st.integers(1, 300), st.booleans(), st.booleans(), st.booleans())
def test_any_sizes_and_options(tokens, size, classes, weighted, smoothed, with_bias):
    assert_agrees_with_pytorch(tokens, size, classes, np.float64, 1e-12, weighted, 0.2 * smoothed, with_bias)


@pytest.mark.parametrize(
    ("tokens", "size", "classes"), [(700, 33, 20_011), (5000, 8, 50), (90, 531, 700), (1500, 131, 17)]
)
def test_many_blocks_in_float32(tokens, size, classes):
    assert_agrees_with_pytorch(tokens, size, classes, np.float32, 2e-5, True, 0.1)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "clones"])
def test_masked_steps_give_the_gradients_of_the_two_parts(fused, rng):
    weights, (x, y) = rng.uniform(0.5, 2, 7), (rng.standard_normal((9, 5, 4)), rng.integers(0, 8, (9, 5)))
    x[y == 0] = np.nan
    inner = head(4, 7, weights=weights)
    plain = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(weights))
    loss, slopes = plain.forward_backward(inner.linear.forward(x), y)
    expected = [loss, inner.linear.backward(x, slopes), *inner.get_gradients()]
    criterion = sdc.TimeDistributedMaskCriterion(inner, fused=fused)
    for _ in range(2):
        criterion.zero_grad_parameters()
        for mine, theirs in zip([*criterion.forward_backward(x, y), *criterion.get_gradients()], expected, strict=True):
            np.testing.assert_allclose(mine, theirs, atol=1e-13, equal_nan=False)


def test_only_backward_passes_add_to_the_gradients_in_any_float_type(rng):
    criterion, x, y = head(3, 5, np.float32), rng.standard_normal((6, 3)), rng.integers(1, 6, 6)
    criterion.forward(x, y), criterion.totals(x, y), criterion.sample_losses(x, y), criterion.predict(x)
    assert not any(own.any() for own in criterion.get_gradients())
    criterion.backward(x.astype(np.float32), y)
    once = criterion.get_gradients()
    sdc.MultiCriterion().add(criterion, 2).backward(x, y)
    for thrice, own in zip(criterion.get_gradients(), once, strict=True):
        np.testing.assert_allclose(thrice, 3 * own, atol=1e-6)


def test_threads_change_no_bit_of_the_weights_gradients(rng):
    x, y, results = rng.standard_normal((300, 40), np.float32), rng.integers(1, 9001, 300), []
    for count in (1, 3):
        sdc.set_num_threads(count)
        criterion = head(40, 9000, np.float32)
        results.append([*criterion.forward_backward(x, y), *criterion.get_gradients(), *criterion.predict(x, 3)])
    np.testing.assert_equal(*results)


def test_huge_logits_and_classes_that_a_bias_rules_out():
    bias = np.r_[np.full(200, -np.inf), 0, 0].astype(np.float32)
    criterion = sdc.LinearCrossEntropyCriterion(1, 202, init_weight=np.eye(202, 1, -201, np.float32), init_bias=bias)
    x = np.array([[1e4], [1e4], [0]], np.float32)
    np.testing.assert_allclose(criterion.sample_losses(x, [202, 201, 201]), [0, 1e4, np.log(2)], 1e-6)
    np.testing.assert_allclose(criterion.backward(x, [202, 201, 201]), [[0], [1 / 3], [1 / 6]], atol=1e-7)
    assert criterion.forward(x, [1, 202, 202]) == np.inf
    assert criterion.predict(x, 3)[0].tolist() == [[202, 201, 1], [202, 201, 1], [201, 202, 1]]


@given(st.integers(0, 80), st.integers(1, 250), st.integers(1, 250))
def test_the_likeliest_labels(tokens, classes, k):
    criterion, x, k = head(3, classes), np.random.default_rng(0).standard_normal((2, tokens, 3)), min(k, classes)
    expected = F.log_softmax(torch.tensor(criterion.linear.forward(x)), -1).topk(k)
    labels, scores = criterion.predict(x, k)
    np.testing.assert_equal(labels, expected.indices.numpy() + 1)
    np.testing.assert_allclose(scores, expected.values, atol=1e-12)


def test_nan_gives_valid_labels_and_no_score():
    labels, scores = head(2, 200).predict(sdc.Sequences([[np.nan, 1], [1, 1]], [0, 2]), 2)
    assert (labels.lengths.tolist(), labels[1][0].tolist()) == ([0, 2], [1, 2])
    assert np.isnan(scores.values).tolist() == [[True, True], [False, False]]


def test_the_logits_never_exist(rng):
    criterion, x, y = head(4, 20_000, np.float32), rng.standard_normal((8000, 4), np.float32), np.ones(8000, int)
    criterion.backward(x[:1], y[:1])
    tracemalloc.start()
    criterion.backward(x, y), criterion.predict(x, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000 * 20_000 * 4 / 10


def test_an_optimizer_trains_it_with_a_model(rng):
    model, criterion, x = sdc.Linear(3, 4), sdc.LinearCrossEntropyCriterion(4, 3), rng.standard_normal((60, 3))
    optimizer, y, before = sdc.Adam(0.1), x.argmax(axis=1) + 1, criterion.get_weights()
    for _ in range(60):
        model.zero_grad_parameters(), criterion.zero_grad_parameters()
        model.backward(x, criterion.backward(model.forward(x), y))
        sdc.clip_gradient_norm([model, criterion], 1.0)
        optimizer.step([model, criterion])
    assert (criterion.predict(model.forward(x))[0][:, 0] == y).mean() > 0.95
    assert not np.allclose(criterion.get_weights()[0], before[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: head(3, 0), "n_classes is 0"),
        (lambda: head(3, 5, weights=[1, 2]), "weights has 2 entries, expected one for each of 5 classes"),
        (lambda: head(3, 5, init_weight=np.ones((3, 5))), r"weight has shape \(3, 5\), expected \(5, 3\)"),
        (lambda: head(3, 5).forward(np.ones((2, 5)), [1, 1]), r"input has shape \(2, 5\).*expected \[batch, 3\]"),
        (lambda: head(3, 5).forward(np.ones((2, 3)), [1, 6]), r"target\[1\] is 6, expected a label in 1\.\.5"),
        (lambda: head(3, 5).forward(np.ones((2, 4, 3)), np.ones((2, 4))), ".*TimeDistributed"),
        (lambda: head(3, 5).predict(np.ones((2, 4))), r"input has shape \(2, 4\), expected a last axis of 3"),
        (lambda: head(3, 5).predict(np.ones((2, 3)), 6), "k is 6"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=f"^LinearCrossEntropyCriterion: {message}"):
        call()
