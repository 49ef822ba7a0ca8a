"""Metrics in validation, and `monitor`, on threads in place of Spark's workers."""

import math

import numpy as np
import pytest
import threaded_fit
from hypothesis import given
from hypothesis import strategies as st
from replica import Halt, Listener, bits, new_plan, train, untimed
from sklearn import metrics as sk

import sparkdl_criteria as sdc
from sparkdl_criteria.training.batching import permuted
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.stopping import Stopping

METRICS = {"auc": sdc.AUC(), "f1": sdc.F1(None), "matrix": sdc.ConfusionMatrix()}


def classifier(**options):
    model = sdc.Linear(3, 2, init_weight=np.eye(2, 3), init_bias=np.zeros(2))
    return Plan(model, sdc.CrossEntropyCriterion(), sdc.SGD(0.5), 8, 3, 0, math.inf)._replace(**options)


@pytest.fixture
def data(rng):
    x = rng.standard_normal((30, 3))
    return x, 1 + (x[:, 2] + rng.standard_normal(30) > 0), rng.integers(1, 4, 30)


@pytest.mark.parametrize(("ranks", "workers"), [([0], 1), ([0, 1], 2), ([0, 2, 2], 3)])
def test_validation_counts_the_rows_of_all_workers(data, ranks, workers):
    x, y, weights = data
    for plan, outcome in threaded_fit.train(classifier(metrics=METRICS), data, np.resize(ranks, 30), workers, data):
        scores, last = plan.model.forward(x), outcome.history[-1]
        best = scores.argmax(axis=1) + 1
        assert last["validation_auc"] == pytest.approx(sk.roc_auc_score(y, np.diff(scores), sample_weight=weights))
        assert last["validation_matrix"] == sk.confusion_matrix(y, best, sample_weight=weights).tolist()
        f1 = sk.f1_score(y, best, average=None, sample_weight=weights)
        assert last["validation_f1"] == pytest.approx({"1": f1[0], "2": f1[1]})


def test_a_metric_that_cannot_read_the_batch_fails_before_the_first_step(data):
    listener = Listener()
    with pytest.raises(ValueError, match="MAE: the input has a score for each class"):
        threaded_fit.train(classifier(metrics={"mae": sdc.MAE()}), data, [0] * 30, 1, data, lambda: listener)
    assert listener.steps == []


def test_a_monitored_metric_without_a_value_is_an_error(data):
    plan = classifier(metrics=METRICS, stopping=Stopping(monitor="auc", higher_is_better=True))
    with pytest.raises(ValueError, match="'auc' is nan on validation.*both classes"):
        threaded_fit.train(plan, data, [0] * 30, 1, (data[0], 0 * data[1] + 1, data[2]))


@pytest.mark.parametrize(("higher_is_better", "last", "best"), [(True, 5, 3), (False, 3, 1)])
def test_monitor_knows_the_direction(higher_is_better, last, best):
    history = [{"validation_loss": -k, "validation_m": value} for k, value in enumerate([1, 2, 5, 5, 4, 3])]
    stopping = Stopping(2, monitor="m", higher_is_better=higher_is_better)
    assert (stopping.last_epoch(history), stopping.best_epoch(history)) == (last, best)


def test_a_resumed_run_has_the_history_and_the_best_weights_of_an_undisturbed_one(tmp_path):
    class Lowest(sdc.Top1Accuracy):
        higher_is_better = False

    def plan(folder, epochs=4):
        metrics = {"lowest": Lowest(), "f1": sdc.F1(None)}
        stopping = Stopping.checked(None, 0.0, True, True, metrics, "lowest")
        return new_plan(folder, epochs=epochs)._replace(metrics=metrics, stopping=stopping)

    with pytest.raises(Halt):
        train(plan(tmp_path), listener=Listener(12))
    history = train(resumed := plan(tmp_path)).history
    assert untimed(history) == untimed(train(plan(None)).history)
    best = resumed.stopping.best_epoch(history)
    assert best < Stopping().best_epoch(history)
    train(shorter := new_plan(epochs=best))
    assert bits(resumed.model) == bits(shorter.model)


@given(st.integers(1, 3000))
def test_the_order_of_an_epoch_can_be_inverted(rows):
    key, positions = np.array([rows], np.uint64), np.arange(rows)
    np.testing.assert_array_equal(permuted(permuted(positions, rows, key), rows, key, inverse=True), positions)
