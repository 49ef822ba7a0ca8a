"""Each metric against scikit-learn or seqeval, and what must hold for all of them."""

import itertools
import json
import math
from typing import NamedTuple

import numpy as np
import pytest
import seqeval.metrics
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

import sparkdl_criteria as sdc
from sparkdl_criteria.criteria.engine.batch import WHOLE_BATCH
from sparkdl_criteria.io import config
from sparkdl_criteria.metrics.base import as_json

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "E-LOC", "S-PER"]


def class_scores(rng, n):
    """Class 7 is never true, and class 1 never predicted."""
    scores, labels = rng.dirichlet(np.ones(7), n), rng.integers(1, 7, n)
    scores[np.arange(n), labels - 1] += rng.random(n) / 3
    scores[:, 0] /= 100
    return scores / scores.sum(axis=1, keepdims=True), labels


def binary(rng, n):
    labels = rng.integers(0, 2, n)
    return (0.7 * rng.random(n) + 0.3 * labels).round(1), labels


def numbers(rng, n):
    return rng.standard_normal((2, n, 3))


def lists(rng, n):
    return rng.integers(0, 5, (n, 6)).astype(float), rng.integers(0, 4, (n, 6)) * (rng.random((n, 6)) < 0.4)


def pixels(rng, n):
    return rng.standard_normal((n, 3, 3, 3)), rng.integers(1, 4, (n, 3, 3))


def sentences(rng, n):
    true = rng.integers(1, len(TAGS) + 1, (n, 9))
    return np.where(rng.random(true.shape) < 0.2, rng.permutation(true), true), true


def of_best(function, **options):
    return lambda x, y: function(y.ravel(), x.argmax(axis=1).ravel() + 1, **options)


def of_tags(**options):
    return lambda x, y: seqeval.metrics.f1_score(*(np.take(TAGS, side - 1).tolist() for side in (y, x)), **options)


def trapezoids(x, y):
    precision, recall, _ = sk.precision_recall_curve(y, x)
    return sk.auc(recall, precision)


def calibration(confidence, outcomes):
    bins = np.digitize(confidence, np.arange(1, 7) / 7)
    return sum(abs(confidence[bins == k].sum() - outcomes[bins == k].sum()) for k in range(7)) / len(bins)


def hit_ratio(x, y):
    """The mean over all orders among equal scores."""

    ranked = np.array([np.argsort(-x + np.array(order) / 10) for order in itertools.permutations(range(6))])
    return np.take_along_axis(y[None], ranked[:, :, :2], 2).any(axis=2).mean()


def edit_distance(first, second):
    table = np.add.outer(np.arange(len(first) + 1), np.arange(len(second) + 1))
    for i, j in np.ndindex(len(first), len(second)):
        table[i + 1, j + 1] = min(table[i, j + 1] + 1, table[i + 1, j] + 1, table[i, j] + (first[i] != second[j]))
    return table[-1, -1]


class Case(NamedTuple):
    metric: sdc.Metric
    sample: object
    peer: object


CASES = {
    "top1": Case(sdc.Top1Accuracy(), class_scores, of_best(sk.accuracy_score)),
    "top1-binary": Case(sdc.Top1Accuracy(), binary, lambda x, y: sk.accuracy_score(y, x >= 0.5)),
    "top2": Case(sdc.TopKAccuracy(2), class_scores, lambda x, y: sk.top_k_accuracy_score(y, x, labels=range(1, 8))),
    "top5": Case(sdc.Top5Accuracy(), class_scores, lambda x, y: sk.top_k_accuracy_score(y, x, k=5, labels=range(1, 8))),
    **{
        f"{cls.__name__}-{average}-{labels}": Case(
            cls(average, labels=labels), class_scores, of_best(peer, average=average, labels=labels, zero_division=0)
        )
        for cls, peer in ((sdc.Precision, sk.precision_score), (sdc.Recall, sk.recall_score), (sdc.F1, sk.f1_score))
        for average in ("micro", "macro", "weighted", None)
        for labels in (None, [3, 1, 40])
    },
    "confusion": Case(sdc.ConfusionMatrix(), class_scores, of_best(sk.confusion_matrix, labels=range(1, 8))),
    "iou": Case(sdc.IoU(), pixels, of_best(sk.jaccard_score, average="macro")),
    "dice": Case(sdc.Dice(None), pixels, of_best(sk.f1_score, average=None)),
    "auc": Case(sdc.AUC(), binary, lambda x, y: sk.roc_auc_score(y, x)),
    "auc-of-one": Case(sdc.AUC(positive_label=3), class_scores, lambda x, y: sk.roc_auc_score(y == 3, x[:, 2])),
    "pr": Case(sdc.PrecisionRecallAUC(), binary, trapezoids),
    "ap": Case(sdc.AveragePrecision(), binary, lambda x, y: sk.average_precision_score(y, x)),
    "mae": Case(sdc.MAE(), numbers, lambda x, y: sk.mean_absolute_error(y, x)),
    "rmse": Case(sdc.RMSE(), numbers, lambda x, y: sk.mean_squared_error(y, x) ** 0.5),
    "calibration": Case(sdc.CalibrationError(7), binary, calibration),
    "calibration-top": Case(
        sdc.CalibrationError(7), class_scores, lambda x, y: calibration(x.max(axis=1), x.argmax(axis=1) + 1 == y)
    ),
    "ndcg": Case(sdc.NDCG(3), lists, lambda x, y: sk.ndcg_score(y, x, k=3)),
    "ndcg-label": Case(sdc.NDCG(4), class_scores, lambda x, y: sk.ndcg_score(np.eye(7)[y - 1], x, k=4)),
    "hit": Case(sdc.HitRatio(2), lists, hit_ratio),
    "hit-label": Case(sdc.HitRatio(2), class_scores, lambda x, y: sk.top_k_accuracy_score(y, x, labels=range(1, 8))),
    "entities": Case(sdc.EntityF1(TAGS), sentences, of_tags()),
    "entities-macro": Case(sdc.EntityF1(TAGS, "macro"), sentences, of_tags(average="macro")),
    "entities-by-type": Case(sdc.EntityF1(TAGS, None), sentences, lambda x, y: of_tags(average=None)(x, y)[::-1]),
    "edits": Case(sdc.TokenErrorRate(), sentences, lambda x, y: sum(map(edit_distance, x, y)) / y.size),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def assert_same(first, second):
    first, second = ([*value.values()] if isinstance(value, dict) else value for value in (first, second))
    np.testing.assert_allclose(first, second, 1e-12, 1e-14, equal_nan=False)


def test_every_public_metric_has_a_case():
    public = {kind for kind in vars(sdc).values() if isinstance(kind, type) and issubclass(kind, sdc.Metric)}
    assert public - {type(case.metric) for case in CASES.values()} == {sdc.Metric}


def test_agrees_with_its_peer(case, rng):
    batch = case.sample(rng, 120)
    assert_same(value := case.metric(*batch), case.peer(*batch))
    assert (type(value) is float) == (case.metric.higher_is_better is not None)


def test_any_split_gives_the_whole(case, rng):
    x, y = case.sample(rng, 90)
    pieces = np.split(rng.permutation(90), np.sort(rng.integers(91, size=80)))
    parts = [case.metric.totals(x[rows], y[rows]) for rows in pieces]
    assert_same(sum(sdc.MetricTotals._decode(case.metric, part._encode()) for part in parts).value, case.metric(x, y))


def test_a_weight_counts_as_repeats(case, rng):
    (x, y), weights = case.sample(rng, 60), rng.integers(0, 4, 60)
    expected, x = case.metric(np.repeat(x, weights, 0), np.repeat(y, weights, 0)), x.astype(float)
    x[weights == 0] = np.nan
    assert_same(case.metric(x, y, sample_weights=weights), expected)


def test_nan_in_or_nothing_gives_nan(case, rng):
    x, y = case.sample(rng, 30)
    assert math.isnan(case.metric(x[:0], y[:0]))
    (spoilt := x.astype(float)).flat[-1] = np.nan
    assert math.isnan((case.metric.totals(x, y) + case.metric.totals(spoilt, y)).value)


def test_rows_of_nothing_but_padding_hold_only_insertions():
    batch = np.ones((2, 3)), np.full((2, 3), -5)
    metrics = sdc.AUC(), sdc.AveragePrecision(), sdc.CalibrationError(), sdc.NDCG(), sdc.EntityF1(TAGS), sdc.MAE()
    assert all(math.isnan(metric(*batch, padding_value=-5)) for metric in metrics)
    assert sdc.TokenErrorRate().totals(*batch, padding_value=-5).counts.tolist() == [6, 0]


def test_infinite_logits_have_no_calibration_error():
    assert math.isnan(sdc.CalibrationError()([[np.inf, 0], [0, 1]], [1, 1], criterion=CE))


def test_it_is_stored_whole(case):
    assert repr(config.from_config(json.loads(json.dumps(config.to_config(case.metric).json)), {})) == repr(case.metric)


@given(st.lists(st.lists(st.tuples(*[st.integers(1, len(TAGS))] * 2), max_size=8), min_size=1, max_size=5))
def test_entities_of_any_tags_are_those_of_seqeval(rows):
    rows = [*rows, [(2, 2)]]
    x, y = (sdc.Sequences.from_list([[pair[side] for pair in row] for row in rows]) for side in (0, 1))
    names = [[[TAGS[pair[side] - 1] for pair in row] for row in rows] for side in (1, 0)]
    report, metric = (
        seqeval.metrics.classification_report(*names, output_dict=True, zero_division=0),
        sdc.EntityF1(TAGS),
    )
    totals = metric.totals(x, y)
    for name, figures in (metric.by_type(totals) | {"micro avg": metric.overall(totals)}).items():
        expected = [report[name][key] for key in ("support", "precision", "recall", "f1-score")]
        assert [figure or 0 for figure in figures] == pytest.approx(expected)


@given(st.lists(st.tuples(*[st.lists(st.integers(1, 3), max_size=6)] * 2), min_size=1, max_size=4))
def test_the_error_rate_of_any_lengths_padded_or_not(rows):
    rows = [*rows, ([1], [2])]
    x, y = map(sdc.Sequences.from_list, zip(*rows, strict=True))
    expected, metric = sum(edit_distance(*row) for row in rows) / len(y.values), sdc.TokenErrorRate()
    assert metric(x, y) == metric(x.to_padded(), y.to_padded(), padding_value=0) == pytest.approx(expected)
    assert metric(x.to_padded(-1), y.to_padded(-1)) == pytest.approx(expected)


def test_ranking_takes_bigdls_flat_vectors():
    scores, relevant = [0.5, 0.9, 0.1, 0.8, 0.7, 0.2], [1, 0, 0, 1, 0, 0]
    assert sdc.HitRatio(1, 2)(scores, relevant) == 0.5
    assert sdc.NDCG(2, 2)(scores, relevant) == pytest.approx((1 / math.log2(3) + 1) / 2)


def test_a_constant_model_gains_nothing_from_ties():
    assert sdc.HitRatio(10)(np.zeros((3, 100)), [1, 50, 100]) == pytest.approx(0.1)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


SPREADS = {
    "logits": lambda z: z,
    "near 0.0001": lambda z: 1e-4 + 1e-10 * z,
    "near 1": lambda z: 1 - 1e-9 * sigmoid(-z),
    "overconfident": lambda z: sigmoid(8 * z),
    "far from 0": lambda z: -1e6 + 1e-3 * z,
    "one large tie": lambda z: np.maximum(z, 0.2),
    "infinite ends": lambda z: np.where(abs(z) > 3, z * np.inf, z),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("spread", SPREADS)
def test_curves_of_many_scores_are_close_and_do_not_depend_on_the_split(spread, rng):
    y = rng.integers(0, 2, 400_000)
    x = SPREADS[spread](rng.standard_normal(len(y)) + y - 0.5)
    whole = sdc.AUC().totals(x, y)
    parts = sum(sdc.AUC().totals(x[rows], y[rows]) for rows in np.split(x.argsort()[::-1], [10, 150_000, 150_050]))
    assert whole.counts.shape[1] <= 2**17 < len(np.unique(x))
    np.testing.assert_array_equal(parts.counts, whole.counts)
    finite = np.clip(x, -1e9, 1e9)
    assert whole.value == pytest.approx(sk.roc_auc_score(y, finite), abs=1e-5)
    assert sdc.AveragePrecision().value(whole.counts) == pytest.approx(sk.average_precision_score(y, finite), abs=1e-4)


def test_auc_warns_where_it_cannot_keep_its_bound(rng):
    y = rng.integers(0, 2, 400_000)
    x = np.append(rng.standard_normal(200_000), 0.3 + 1e-12 * (rng.standard_normal(200_000) + y[200_000:]))
    with pytest.warns(UserWarning, match="may be off by up to 0.1"):
        sdc.AUC()(x, y)


CE = sdc.CrossEntropyCriterion()
SCORES = np.array([[2.0, 0.0], [0.0, 1.0], [3.0, 0.0]])


@pytest.mark.parametrize(
    ("criterion", "x", "y"),
    [
        (CE, [*SCORES.tolist(), [np.nan, 0]], [1, 2, 2, -1]),
        (sdc.CrossEntropyCriterion(index_base=0), SCORES, [0, 1, 1]),
        (sdc.ClassNLLCriterion(), SCORES - np.logaddexp(*SCORES.T)[:, None], [[1], [2], [2]]),
        (sdc.SoftmaxWithCriterion(9), np.append(SCORES, [[np.nan, 0]], 0).T[None], [[1, 2, 2, 9]]),
        (sdc.TimeDistributedMaskCriterion(CE), [SCORES[:2].tolist(), [[3, 0], [np.nan, 0]]], [[1, 2], [2, 0]]),
        (sdc.TimeDistributedCriterion(CE), sdc.Sequences(SCORES, [2, 0, 1]), sdc.Sequences([1, 2, 2], [2, 0, 1])),
        (sdc.TimeDistributedCriterion(CE, dimension=1), SCORES[:, None], [[1], [2], [2]]),
        (sdc.LinearCrossEntropyCriterion(2, 2, with_bias=False, init_weight=2 * np.eye(2)), SCORES / 2, [1, 2, 2]),
        (sdc.MultiCriterion().add(sdc.L1Cost()).add(CE), SCORES, [1, 2, 2]),
        (sdc.ParallelCriterion().add(CE).add(sdc.MSECriterion()), [SCORES, SCORES], [np.array([1, 2, 2]), SCORES]),
        (sdc.SoftDiceCriterion(ignore_label=9), np.append(SCORES, [[np.nan, 0]], 0).T[None], [[1, 2, 2, 9]]),
        (sdc.BCEWithLogitsCriterion(), np.diff(SCORES), [0, 1, 1]),
        (sdc.BCECriterion(), sigmoid(np.diff(SCORES)), [0, 1, 1]),
        (sdc.SoftMarginCriterion(), np.diff(SCORES), [-1, 1, 1]),
        (sdc.HingeEmbeddingCriterion(4), 2 - np.diff(SCORES), [-1, 1, 1]),
        (sdc.TimeDistributedMaskCriterion(sdc.BCEWithLogitsCriterion(), -1), [[-2, 1, -3, np.nan]], [[0, 1, 1, -1]]),
        (sdc.DistillationCriterion(3), SCORES, [[1, 0], [0, 1], [-np.inf, 1]]),
        (sdc.CategoricalCrossEntropy(), sigmoid(np.diff(SCORES) * [-1, 1]), [[1, 0], [0, 1], [0, 1]]),
    ],
)
def test_a_metric_sees_what_the_criterion_sees(criterion, x, y):
    """In every form, the logits of the second class are -2, 1 and -3, and it is true for the last two."""
    assert sdc.ConfusionMatrix()(x, y, criterion=criterion).tolist() == [[1, 0], [1, 1]]
    assert sdc.AUC()(x, y, criterion=criterion) == 0.5
    if not criterion._signed_labels:
        p = sigmoid(np.array([-2.0, 1, -3]))
        binary = criterion._predictions(x, y, WHOLE_BATCH).scores.ndim == 1
        expected = abs(p.sum() - 2) / 3 if binary else abs(np.maximum(p, 1 - p).sum() - 2) / 3
        assert sdc.CalibrationError(1)(x, y, criterion=criterion) == pytest.approx(expected)


MEANS = np.array([1.0, 4.0])


@pytest.mark.parametrize(
    ("criterion", "x"),
    [
        (sdc.HuberCriterion(), MEANS[:, None]),
        (sdc.GaussianCriterion(), [MEANS, np.ones(2)]),
        (sdc.GaussianNLLCriterion(), np.column_stack([MEANS, [9, 9]])),
        (sdc.PoissonNLLCriterion(), np.log(MEANS)),
        (sdc.TweedieCriterion(log_input=False), MEANS),
        (sdc.NegativeBinomialCriterion(), [np.log(MEANS), np.ones(2)]),
        (sdc.NegativeBinomialCriterion(2), np.log(MEANS)),
        (sdc.QuantileCriterion([0.1, 0.5, 0.9]), MEANS[:, None] + [-1, 0, 1]),
    ],
)
def test_errors_are_those_of_the_predicted_mean(criterion, x):
    assert sdc.MAE()(x, [2, 2], criterion=criterion) == pytest.approx(1.5)


def test_auc_ranks_logits_whose_probabilities_round_to_one():
    assert sdc.AUC()([[0, 50], [0, 60]], [1, 2], criterion=CE) == 1
    assert sdc.AUC(positive_label=1)([[50, 0, 0], [60, 0, 0]], [3, 1], criterion=CE) == 1


def test_auc_ranks_two_probabilities_of_which_one_rounds_to_one():
    p = np.array([1e-30, 1e-25, 1e-20, 0.5])
    assert sdc.AUC()(np.column_stack([1 - p, p]), [1, 1, 2, 2]) == 1


def test_the_positive_label_of_one_score():
    for criterion, y in ((sdc.BCEWithLogitsCriterion(), [0, 0, 1]), (sdc.SoftMarginCriterion(), [-1, -1, 1])):
        assert sdc.AveragePrecision(positive_label=0)([-2, -1, 3], y, criterion=criterion) == 1
        with pytest.raises(ValueError, match="positive_label is 2, expected 1 or 0"):
            sdc.AUC(positive_label=2)([-2, -1, 3], y, criterion=criterion)
    assert sdc.AUC(positive_label=2)([0.1, 0.5, 0.9], [1, 2, -1]) == 1
    assert sdc.AUC(positive_label=1)([0.1, 0.5, 0.9], [-1, 1, -1]) == 0.5


def test_a_metric_sees_the_labels_that_a_criterion_decodes():
    crf = sdc.CRFCriterion(3, tags=TAGS[:3])
    x, y = np.array([[[0, 1, 2], [np.nan] * 3, [0, 0, 2], [9, 0, 0]], [[np.nan] * 3] * 4]), [[2, -1, 3, 0], [1] * 4]
    assert sdc.EntityF1(TAGS[:3])(x, y, criterion=crf, sample_weights=[1, 0]) == 1
    assert math.isnan(sdc.EntityF1(TAGS[:3])(x, y, criterion=crf))
    frames, labels = np.eye(3)[[[1, 1, 0, 2], [0, 0, 0, 1]]], sdc.Sequences([2, 2, 3], [3, 0])
    assert sdc.TokenErrorRate()(frames, labels, criterion=sdc.CTCCriterion(), sample_weights=[1, 4]) == 5 / 3
    with pytest.raises(ValueError, match="use TokenErrorRate"):
        sdc.Top1Accuracy()(frames, labels, criterion=sdc.CTCCriterion())


def test_a_users_metric_reads_the_labels_of_ctc_and_may_give_numpy_keys():
    class Labels(sdc.Metric):
        def count(self, predictions):
            labels, rows = predictions.decoded
            return np.bincount(labels, predictions.weights_of(rows))

        def value(self, counts):
            return {label: counts[label] for label in np.flatnonzero(counts)}

    frames = np.eye(3)[[[1, 1, 0, 2], [0, 0, 0, 1]]]
    value = Labels()(frames, [[2], [3]], criterion=sdc.CTCCriterion(), sample_weights=[1, 4])
    assert as_json(value) == {"2": 5, "3": 1}


def test_in_a_sum_a_metric_sees_the_path_of_the_crf():
    both = sdc.MultiCriterion().add(sdc.TimeDistributedMaskCriterion(CE)).add(sdc.CRFCriterion(3, tags=TAGS[:3]))
    assert sdc.Top1Accuracy()([[[0, 1, 2], [0, 0, 2]]], [[2, 3]], criterion=both) == 1


class BySample(sdc.Criterion):
    size_average = True
    forward = backward = None


@pytest.mark.parametrize(
    "inner",
    [sdc.DiceCoefficientCriterion(), BySample(), sdc.TransformerCriterion(sdc.MSECriterion(), None, sdc.ReLU())],
)
def test_a_mask_that_drops_whole_steps_keeps_the_zeros_of_the_others(inner):
    x, y = [[[0.75, 0.75], [1, 1]]], [[[1, 0], [0, 0]]]
    assert sdc.Precision(labels=[1])(x, y, criterion=sdc.TimeDistributedMaskCriterion(inner, 0)) == 0.5


def test_skipped_pieces_do_not_cut_an_entity():
    assert sdc.EntityF1(TAGS)([[2, 1, 3]], [[2, -1, 3]]) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sdc.Top1Accuracy()(SCORES, [1, 0, 2]), r"target\[1\] is 0, expected a label in 1..2.*index_base=0"),
        (lambda: sdc.F1()([1, 2], [1, 2.5]), r"F1: target\[1\] is 2.5, expected a label"),
        (lambda: sdc.F1()([1, 1e12], [1, 2]), r"F1: input\[1\] is 1000000000000, expected a label"),
        (lambda: sdc.F1()([1, -1], [1, 1]), "pass their criterion"),
        (lambda: sdc.F1("mean"), "average is 'mean', expected one of 'micro'"),
        (lambda: sdc.ConfusionMatrix()([0, 1], [0, 1]), "index_base=0"),
        (lambda: sdc.ConfusionMatrix()(np.zeros((1, 5000)), [1]), "5,000 classes"),
        (lambda: sdc.AUC()([0.1, 0.2], [1, 2]), r"target\[1\] is 2.*positive_label"),
        (lambda: sdc.AUC()(np.zeros((2, 3)), [1, 2]), "there are 3 classes"),
        (lambda: sdc.TopKAccuracy(2)([1, 2], [1, 2]), "expected a score for each class"),
        (lambda: sdc.MAE()(SCORES, [1, 2, 2]), "expected a number for each target"),
        (lambda: sdc.MAE()([1, 2, 3], [1, 2]), r"shape \(3,\) and target \(2,\)"),
        (lambda: sdc.MAE()([[1, 2, 3]], [[1, 2]]), "not as long as their targets"),
        (lambda: sdc.MAE()([1, 2], [1, 2], sample_weights=[1]), "1 entries for 2 samples"),
        (lambda: sdc.MAE()([1], [1], criterion=CE, index_base=0), "come from the criterion"),
        (lambda: sdc.MAE()([np.ones(2)] * 2, [1, 1], criterion=sdc.MarginRankingCriterion()), "one predicted array"),
        (lambda: sdc.CalibrationError()(SCORES, [1, 2, 2]), "no probabilities"),
        (lambda: sdc.HitRatio()([1, 2], [0, 1]), "lists of neg_num"),
        (lambda: sdc.NDCG()([[1, 2]], [[0, -1]]), "relevance of at least 0"),
        (lambda: sdc.EntityF1(["NOUN"]), "'NOUN' is not a tag of BIO"),
        (lambda: sdc.EntityF1(TAGS)([[1, 2]], [[1, 8]]), r"target\[0\] is 8, expected a label in 1..7"),
        (lambda: sdc.EntityF1(TAGS)([2, 3, 1], [2, 3, 3]), "expected a sequence in each row"),
        (lambda: sdc.EntityF1(TAGS)(np.eye(3), [2, 3, 3]), "expected a sequence in each row"),
        (lambda: sdc.EntityF1(TAGS)(np.eye(3), [2, 3, 3], criterion=CE), "expected a sequence in each row"),
        (lambda: sdc.TokenErrorRate()([1, 2, 3], [2, 3, 4]), "expected a sequence in each row"),
        (lambda: sdc.NDCG()(np.eye(2)[None], [[1, 2]], criterion=sdc.CRFCriterion(2)), "decodes labels"),
        (lambda: sdc.AUC(positive_label=2)(np.eye(2)[None], [[1, 2]], criterion=sdc.CRFCriterion(2)), "decodes labels"),
        (lambda: sdc.HitRatio()(sdc.Sequences([0.1, 0.2, 0.3], [2, 1]), [2, 1]), "pad the scores with -inf"),
        (lambda: sdc.F1()([[0.9, 0.2]], [[2, 0]], criterion=sdc.MultiLabelMarginCriterion()), "target lists labels"),
        (lambda: sdc.MAE().totals([1], [1]) + sdc.RMSE().totals([1], [1]), "add those of one metric"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
