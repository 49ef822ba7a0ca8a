"""Metrics in `evaluate`, `fit` and the Spark ML stages."""

import math

import numpy as np
import pytest
from sklearn import metrics as sk

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import evaluate, fit

CE = sdc.CrossEntropyCriterion(index_base=0)
TAGS = ["O", "B-X", "I-X"]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((60, 2))
    return x, (x[:, 1] + rng.standard_normal(60) > 0).astype(int), rng.integers(0, 4, 60), rng.integers(0, 3, 60)


@pytest.fixture(scope="module")
def scored(spark, table):
    rows = zip(*(column.tolist() for column in table), strict=True)
    return spark.createDataFrame(list(rows), "features array<double>, label int, weight int, shop int").cache()


def test_evaluate_counts_by_group_with_weights_and_a_users_metric(scored, table):
    class Rows(sdc.Metric):
        def count(self, predictions):
            return predictions.weights.sum()

        def value(self, counts):
            return counts

    metrics = [sdc.AUC(), sdc.Top1Accuracy(), sdc.F1(), Rows()]
    result = evaluate(scored.repartition(4), CE, "features", "label", "weight", by="shop", metrics=metrics)
    for shop, part in [(None, result), *result.groups.items()]:
        x, y, weights, _ = (column[(table[3] == shop) | (shop is None)] for column in table)
        assert part.metrics == pytest.approx(
            {
                "auc": sk.roc_auc_score(y, np.diff(x), sample_weight=weights),
                "top1_accuracy": sk.accuracy_score(y, x.argmax(axis=1), sample_weight=weights),
                "f1": sk.f1_score(y, x.argmax(axis=1), average="macro", sample_weight=weights),
                "rows": weights.sum(),
            },
            rel=1e-12,
        )
    assert sdc.F1().by_class(result.metric_totals["f1"])[1].count == table[1] @ table[2]


def test_evaluate_without_a_criterion_and_on_ragged_rows(spark):
    rows = [([2, 3, 1], [2, 3, 1]), ([], []), ([2], [2]), ([2, 2], [2, 3])]
    df = spark.createDataFrame(rows, "prediction array<int>, label array<int>")
    result = evaluate(df, None, metrics={"f1": sdc.EntityF1(TAGS), "edits": sdc.TokenErrorRate()})
    assert math.isnan(result.loss)
    assert result.metrics == pytest.approx({"f1": 4 / 7, "edits": 1 / 6})
    with pytest.raises(ValueError, match=r"EntityF1: label is 3, expected a label in 1..2 \(row \d of partition"):
        evaluate(df, None, metrics=sdc.EntityF1(TAGS[:2]))


def test_fit_stops_by_a_metric_and_keeps_its_best_weights(scored):
    model, metrics = sdc.Linear(2, 2, init_weight=[[0, 0], [0, 1]]).reset(seed=0), {"auc": sdc.AUC()}
    options = {"validation": scored, "metrics": metrics, "monitor": "auc", "patience": 2, "progress": False}
    run = fit(scored, model, CE, optimizer=sdc.SGD(0.3), batch_size=16, epochs=50, num_workers=2, **options)
    values = [record["validation_auc"] for record in run.history]
    assert run.best_epoch == np.argmax(values) + 1 == len(values) - 2
    assert evaluate(scored, CE, model=run.model, metrics=metrics).metrics["auc"] == max(values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": {"auc": sdc.AUC}}, "expected instances of Metric"),
        ({"metrics": {"loss": sdc.AUC()}}, "other than 'loss'"),
        ({"metrics": [sdc.F1(), sdc.F1("micro")]}, "name them in a dict"),
        ({"metrics": [sdc.AUC()], "validation": None}, "pass a DataFrame of them as validation"),
        ({"metrics": [sdc.AUC()], "monitor": "f1"}, r"which has \['auc'\]"),
        ({"metrics": [sdc.F1(None)], "monitor": "f1"}, "not one number"),
    ],
)
def test_bad_arguments(scored, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(scored, sdc.Linear(2, 2), CE, **{"validation": scored} | options)
