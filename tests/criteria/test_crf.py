"""CRFCriterion against the enumeration of all paths."""

import copy
import itertools
import json
import re

import numpy as np
import pytest
import torch

import sparkdl_criteria as sdc
from sparkdl_criteria.criteria.engine.batch import WHOLE_BATCH
from sparkdl_criteria.io import config

BIO = ["O", "B-A", "I-A", "B-B", "I-B"]
BIOES = ["B-A", "I-A", "E-A", "S-A", "O", "S-B"]
BILOU = ["B-A", "I-A", "L-A", "U-A", "O", "U-B"]
# The well-formed paths, written out for each list of tags.
GRAMMARS = {
    "bio": (BIO, r"(O |B-A (I-A )*|B-B (I-B )*)*"),
    "bioes": (BIOES, r"(O |S-A |S-B |B-A (I-A )*E-A )*"),
    "bilou": (BILOU, r"(O |U-A |U-B |B-A (I-A )*L-A )*"),
    "no-b": (["O", "I-A", "B-B", "I-B"], r"(O |I-A |B-B (I-B )*)*"),
    "bare": (["B", "I", "O"], r"(O |B (I )*)*"),
    "free": (None, None),
}


def paths_of(length, size, tags, grammar):
    paths = itertools.product(range(size), repeat=length)
    kept = [path for path in paths if not tags or re.fullmatch(grammar, "".join(f"{tags[k]} " for k in path))]
    return torch.tensor(kept, dtype=torch.int64).reshape(len(kept), length)


def path_scores(x, paths, transitions, start, end):
    ends = start[paths[:, :1]].sum(1) + end[paths[:, -1:]].sum(1)
    return ends + x[torch.arange(len(x)), paths].sum(1) + transitions[paths[:, :-1], paths[:, 1:]].sum(1)


def with_weights(rng, size, scale=1.0, **options):
    criterion = sdc.CRFCriterion(size, **options)
    criterion.set_weights([scale * rng.standard_normal(weight.shape) for weight in criterion.get_weights()])
    return criterion


def ragged(rng, lengths, size=5):
    x, y = rng.standard_normal((sum(lengths), size)), rng.integers(1, size + 1, sum(lengths))
    return sdc.Sequences(x, lengths), sdc.Sequences(y, lengths)


def results(criterion, x, y):
    criterion.zero_grad_parameters()
    loss, grad = criterion.forward_backward(x, y)
    return [loss, getattr(grad, "values", grad), *criterion.get_gradients()]


def assert_all_close(actual, expected, tolerance):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, tolerance, tolerance, equal_nan=False)


@pytest.mark.parametrize(("score_scale", "weight_scale"), [(2, 1), (100, 100), (1e4, 1), (1, 1e4)])
@pytest.mark.parametrize("scheme", GRAMMARS)
def test_loss_gradients_and_decoding_equal_the_enumeration(rng, scheme, score_scale, weight_scale):
    (tags, grammar), lengths = GRAMMARS[scheme], [3, 0, 1, 4, 2, 4]
    size = len(tags) if tags else 9
    criterion = with_weights(rng, size, weight_scale, tags=tags, index_base=0)
    x = torch.tensor(score_scale * rng.standard_normal((sum(lengths), size)), requires_grad=True)
    weights = [torch.tensor(weight, requires_grad=True) for weight in criterion.get_weights()]
    gold, best, loss = [], [], 0
    for steps in x.split(lengths):
        paths = paths_of(len(steps), size, tags, grammar)
        scores, chosen = path_scores(steps, paths, *weights), rng.integers(len(paths))
        gold.append(paths[chosen].numpy())
        best.append(paths[scores.argmax()].tolist())
        loss += (scores.logsumexp(0) - scores[chosen]) / sum(lengths)
    batch = sdc.Sequences(x.detach().numpy(), lengths)
    expected = [loss.item(), *torch.autograd.grad(loss, [x, *weights])]
    assert_all_close(results(criterion, batch, sdc.Sequences.from_list(gold)), expected, 1e-10)
    assert [path.tolist() for path in criterion.decode(batch)] == best


@pytest.mark.parametrize(("size", "length", "scale"), [(1, 5, 1), (8, 9, 1), (17, 1500, 5), (17, 300, 1e4), (70, 9, 3)])
def test_long_sequences_and_many_tags_in_float32(rng, size, length, scale):
    criterion = with_weights(rng, size, scale, size_average=False, index_base=0)
    x, y = (scale * rng.standard_normal((1, length, size))).astype(np.float32), rng.integers(size, size=(1, length))
    tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, *criterion.get_weights())]
    (steps,), transitions, start, end = tensors
    alpha = start + steps[0]
    for scores in steps[1:]:
        alpha = (alpha[:, None] + transitions).logsumexp(0) + scores
    loss = (alpha + end).logsumexp(0) - path_scores(steps, torch.tensor(y), *tensors[1:])[0]
    assert_all_close(results(criterion, x, y), [loss.item(), *torch.autograd.grad(loss, tensors)], 1e-6)


def test_infinite_and_huge_scores():
    criterion = sdc.CRFCriterion(3, False, tags=BIO[:3])
    x = np.array([[[0, -np.inf, -np.inf], [0, 0, 0], [1e30, -1e30, 0]]], np.float32)
    loss, grad = criterion.forward_backward(x, [[1, 2, 1]])
    assert loss == pytest.approx(np.log(2))
    np.testing.assert_allclose(grad, [[[0, 0, 0], [0.5, -0.5, 0], [0, 0, 0]]], atol=1e-7)
    assert criterion.forward(x, [[2, 2, 1]]) == np.inf
    assert criterion.decode([[[1e30, 0, 0], [0, 1, 0]]])[0].tolist() == [1, 2]
    assert criterion.decode([[[-np.inf, -np.inf, 0], [-np.inf, -np.inf, 0]]])[0].tolist() == [2, 3]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_bad_score_spoils_its_own_sequence(rng, value):
    criterion = with_weights(rng, 5, tags=BIO)
    for step, tag in itertools.product(range(3), range(5)):
        x, y = ragged(rng, [3, 2])
        x.values[step, tag] = value
        assert np.isnan(criterion.sample_losses(x, y)).tolist() == [True, False]
        assert np.isnan(criterion.backward(x, y)[0]).any()


@pytest.mark.parametrize(
    ("tags", "given", "read_as"),
    [
        (BIO, "I-A I-A O I-B I-A B-A I-A", "B-A I-A O B-B B-A B-A I-A"),
        (BIOES, "B-A O I-A I-A S-B E-A B-A I-A I-A", "S-A O B-A E-A S-B S-A B-A I-A E-A"),
    ],
    ids=["iob1", "bioes"],
)
def test_an_ill_formed_target_keeps_its_spans(rng, tags, given, read_as):
    """Two rows, since a span must not run on from the row before."""
    criterion, x = with_weights(rng, len(tags), tags=tags), rng.standard_normal((2, len(given.split()), len(tags)))
    given, read_as = ([[tags.index(tag) + 1 for tag in text.split()]] * 2 for text in (given, read_as))
    assert np.isfinite(criterion.forward(x, given))
    np.testing.assert_equal(results(criterion, x, given), results(criterion, x, read_as))
    assert criterion._predictions(x, given, WHOLE_BATCH).targets.tolist() == np.ravel(read_as).tolist()


def test_any_target_is_finite_and_any_decoded_path_needs_no_repair_whichever_tags_are_missing(rng):
    for count in range(1, 5):
        for prefixes in itertools.combinations("BIES", count):
            tags = ["O", "B-B", "I-B", *(f"{prefix}-A" for prefix in prefixes)]
            criterion, (x, y) = with_weights(rng, len(tags), tags=tags), ragged(rng, [1, 2, 3, 9] * 20, len(tags))
            assert np.isfinite(criterion.forward(x, y))
            best = criterion.decode(x)
            np.testing.assert_equal(criterion._predictions(x, best, WHOLE_BATCH).targets, best.values)


@pytest.mark.parametrize(("padding", "options"), [(-1, {}), (0, {}), (-100, {"padding_value": -100})])
def test_every_form_of_a_batch_gives_the_same_bits(rng, padding, options):
    criterion, (x, y) = with_weights(rng, 5, tags=BIO, **options), ragged(rng, lengths := [2, 0, 5, 1])
    expected, padded = results(criterion, x, y), y.to_padded(padding)
    for input, target in ((x.to_padded(np.nan), padded), (x, padded), (x.to_padded(-np.inf), y), (x, padded * 1.0)):
        loss, grad, *weight_grads = results(criterion, input, target)
        if grad.ndim == 3:
            assert not grad[padded == padding].any()
            grad = sdc.Sequences.from_padded(grad, lengths).values
        np.testing.assert_equal([loss, grad, *weight_grads], expected)
    assert repr(criterion.decode(x.to_padded(-np.inf))) == repr(criterion.decode(x))


def test_a_skipped_step_joins_its_neighbours(rng):
    criterion, x = with_weights(rng, 5, tags=BIO), rng.standard_normal((1, 5, 5))
    x[0, [0, 2]] = np.nan
    loss, grad = criterion.forward_backward(x, [[-1, 2, -1, 3, 1]])
    np.testing.assert_equal((loss, grad[:, [1, 3, 4]]), criterion.forward_backward(x[:, [1, 3, 4]], [[2, 3, 1]]))
    assert not grad[0, [0, 2]].any()


def test_nothing_but_empty_sequences():
    criterion, empty = sdc.CRFCriterion(3), sdc.Sequences.from_list([[], []])
    for x, y in ((empty, empty), (np.zeros((2, 0, 0)), np.zeros((2, 0))), (np.zeros((2, 0, 3)), [[-1], [0]])):
        assert criterion.forward_backward(x, y)[0] == 0
        assert criterion.decode(x).lengths.tolist() == [0, 0]
    assert (criterion.forward([], []), len(criterion.decode([]))) == (0, 0)


def test_gradients_of_the_weights_add_up_unless_frozen(rng):
    criterion, batch = with_weights(rng, 5), ragged(rng, [3, 2])
    once = results(criterion, *batch)[2:]
    criterion.forward(*batch), criterion.freeze().backward(*batch), criterion.unfreeze().backward(*batch)
    assert_all_close(criterion.get_gradients(), [2 * grad for grad in once], 1e-14)
    assert not any(weight.any() for weight in criterion.reset().get_weights() + sdc.CRFCriterion(2).get_weights())


def test_threads_change_no_bit_of_the_weights_gradients(rng):
    criterion, (x, y) = with_weights(rng, 17), ragged(rng, rng.integers(0, 60, 300), 17)
    outcomes = []
    for threads in (1, 3):
        sdc.set_num_threads(threads)
        outcomes.append([*results(criterion, x, y), criterion.decode(x).values])
    np.testing.assert_equal(*outcomes)
    alone = [criterion.decode(steps[None]).values for steps in x]
    np.testing.assert_equal(outcomes[0][-1], np.concatenate(alone))


def test_it_is_stored_with_its_weights(rng):
    criterion = with_weights(rng, 5, tags=tuple(BIO), padding_value=-100).freeze()
    stored, arrays = config.to_config(criterion)
    rebuilt = config.from_config(json.loads(json.dumps(stored)), arrays)
    assert repr(rebuilt) == f"CRFCriterion(n_classes=5, tags={BIO}, padding_value=-100.0)"
    np.testing.assert_equal(rebuilt.get_weights(), criterion.get_weights())
    assert all(parameter.frozen for parameter in rebuilt._parameters())


def test_pytorch_trains_the_weights(rng):
    criterion, (x, y) = with_weights(rng, 5, tags=BIO), ragged(rng, [3, 1, 4])
    _, grad, *weight_grads = results(copy.deepcopy(criterion), x, y)
    before, module = criterion.get_weights(), sdc.as_torch_loss(criterion)
    values = torch.tensor(x.values, requires_grad=True)
    module(torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 3, 4, 8])), y.to_padded(-1)).backward()
    torch.optim.SGD(module.parameters(), 1.0).step()
    moved = [weight - own for weight, own in zip(before, weight_grads, strict=True)]
    assert_all_close([values.grad, *criterion.get_weights()], [grad, *moved], 1e-14)
    assert not any(weight.requires_grad for weight in sdc.as_torch_loss(criterion.freeze()).parameters())


X = sdc.Sequences(np.zeros((5, 3)), [2, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda crf: crf.forward(X, [[1, 1, 0], [1, 0, 1]]), r"target\[1, 1\] is 0, .* 1..3; .* index_base=0"),
        (lambda crf: crf.forward(X, [[1, 1, 0], [1, -100, 1]]), r"target\[1, 1\] is -100, .* padding_value=-100"),
        (lambda crf: crf.forward(X, [[1, 1], [1, 1]]), r"the length of target\[1\] is 2, expected 3"),
        (lambda crf: crf.forward(X, [[1, 1, 1], [1, 1, 1]]), r"the length of target\[0\] is 3, expected 2"),
        (lambda crf: crf.forward(X.to_padded(-np.inf), np.ones((2, 3))), r"target\[0, 2\] is 1, expected -1"),
        (lambda crf: crf.forward(np.zeros((1, 2, 4)), [[1, 1]]), r"shape \(1, 2, 4\) .* \[batch, time, 3\]"),
        (lambda crf: crf.forward(np.zeros((2, 3)), [1, 1]), r"shape \(2, 3\) and target \(2,\)"),
        (lambda crf: crf.decode(np.zeros((2, 3))), r"shape \(2, 3\), expected \[batch, time, 3\]"),
        (lambda crf: crf.decode(X.to_padded(np.nan)), r"input\[0, 2, 0\] is nan, .* input_padding_value"),
        (lambda _: sdc.CRFCriterion(2, tags=BIO), "tags has 5 names, expected one for each of 2"),
        (lambda _: sdc.CRFCriterion(2, tags=["O", "NOUN"]), "'NOUN' is not a tag .* leave tags out"),
        (lambda _: sdc.CRFCriterion(2, tags=["S-A", "U-A"]), "'S-A' and 'U-A' are the same tag"),
        (lambda _: sdc.CRFCriterion(2, tags={"O", "I-A"}), "expected a list of names"),
        (lambda _: sdc.CRFCriterion(2, init_start=[1, 2, 3]), r"start has shape \(3,\)"),
    ],
    ids=lambda value: re.sub(r"\W+", "-", value)[:30] if isinstance(value, str) else "",
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=f"^CRFCriterion: .*{message}"):
        call(sdc.CRFCriterion(3))
