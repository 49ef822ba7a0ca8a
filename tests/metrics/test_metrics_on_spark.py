"""Metrics in `evaluate`, `fit` and the Spark ML stages."""

import math

import numpy as np
import pytest
from pyspark.ml.tuning import ParamGridBuilder, TrainValidationSplit
from sklearn import metrics as sk

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import CriterionEvaluator, NetworkEstimator, NetworkModel, evaluate, fit, with_loss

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


def test_without_a_criterion_a_null_is_nan_padding_too(spark):
    df = spark.createDataFrame([([1.0, 9.0], [3.0, None])], "prediction array<double>, label array<double>")
    assert evaluate(df, None, metrics=sdc.MAE(), padding_value=math.nan).metrics == {"mae": 2}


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


def test_a_criterion_that_compares_rows_is_scored_on_the_batches_of_fit(spark, rng):
    pairs, weights = rng.standard_normal((2, 41, 3)), rng.integers(0, 3, 41)
    rows = [
        (a.tolist(), b.tolist(), int(weight), int(weight) % 2) for a, b, weight in zip(*pairs, weights, strict=True)
    ]
    df, criterion = spark.createDataFrame(rows, ["a", "b", "w", "odd"]), sdc.InfoNCECriterion(0.5, symmetric=True)
    model = sdc.ParallelTable().add(sdc.Linear(3, 3, False, init_weight=np.eye(3))).add(sdc.Identity())
    options = {"weight_col": "w", "batch_size": 10}
    (record,) = fit(
        df, model, criterion, ["a", "b"], None, sdc.SGD(1e-300), epochs=1, num_workers=2, validation=df, **options
    ).history
    result = evaluate(df.repartition(5), criterion, ["a", "b"], None, by="odd", model=model, **options)
    assert [record["loss"], record["validation_loss"]] == pytest.approx([result.loss] * 2, rel=1e-12)
    assert result.groups[1].rows == np.count_nonzero(weights == 1)
    whole = evaluate(df, criterion, ["a", "b"], None, "w", batch_size=100).loss
    assert result.loss < whole == pytest.approx(criterion.totals(list(pairs), None, sample_weights=weights).loss)
    for call in (evaluate, with_loss):
        with pytest.raises(ValueError, match="compares the rows of a batch.*batch_size"):
            call(df, criterion, ["a", "b"], None)


def test_the_evaluator_gives_a_metric_and_its_direction(scored, table):
    x, y, weights, _ = table
    evaluator = CriterionEvaluator(metric=sdc.AUC(), predictionCol="features", weightCol="weight")
    assert evaluator.evaluate(scored) == pytest.approx(sk.roc_auc_score(y, np.diff(x), sample_weight=weights))
    assert (evaluator.isLargerBetter(), CriterionEvaluator(metric=sdc.RMSE()).isLargerBetter()) == (True, False)
    with pytest.raises(ValueError, match="both classes for AUC"):
        evaluator.evaluate(scored.where("label = 1"))


def test_the_stages_name_their_own_params(spark, scored):
    df = spark.createDataFrame([([1.0, 0.0],), ([0.0, 1.0],)], ["a"])
    evaluator = CriterionEvaluator(sdc.InfoNCECriterion(1), predictionCol=["a", "a"], labelCol="")
    with pytest.raises(ValueError, match="set batchSize"):
        evaluator.evaluate(df)
    assert evaluator.setBatchSize(2).evaluate(df) == pytest.approx(np.log1p(1 / np.e))
    with pytest.raises(ValueError, match="set validationIndicatorCol"):
        NetworkEstimator(sdc.Linear(2, 2), metric=sdc.AUC()).fit(scored)


def test_a_crf_is_tuned_by_entity_f1_and_stays_with_its_model(spark, tmp_path):
    """The features tell only whether a word is in an entity, so its first word is known from the transitions alone."""
    labels = [[1, 2, 3, 3], [2, 3, 1], [1, 1, 2], [2, 1, 2, 3, 1]] * 5
    rows = [([[float(tag > 1)] for tag in tags], tags, k % 5 == 0) for k, tags in enumerate(labels)]
    df = spark.createDataFrame(rows, "features array<array<double>>, label array<int>, held boolean").coalesce(1)
    crf, metric = sdc.CRFCriterion(3, tags=TAGS), sdc.EntityF1(TAGS)
    estimator = NetworkEstimator(sdc.Linear(1, 3).reset(seed=0), crf, metric=metric, batchSize=4, progress=False)
    grid = ParamGridBuilder().addGrid(estimator.learningRate, [1e-9, 0.3]).build()
    evaluator = CriterionEvaluator(crf, metric=metric)
    tuning = TrainValidationSplit(
        estimator=estimator.setValidationIndicatorCol("held"), estimatorParamMaps=grid, evaluator=evaluator, seed=0
    )
    tuned = tuning.fit(df)
    assert (
        tuned.validationMetrics[0] < tuned.validationMetrics[1] == tuned.bestModel.history[-1]["validation_entity_f1"]
    )
    tuned.bestModel.save(str(tmp_path / "model")), evaluator.save(str(tmp_path / "evaluator"))
    assert [row.prediction for row in NetworkModel.load(str(tmp_path / "model")).transform(df).collect()] == labels
    assert CriterionEvaluator.load(str(tmp_path / "evaluator")).getMetric().tags == TAGS
    with pytest.raises(ValueError, match="pass a metric"):
        CriterionEvaluator(crf).evaluate(df)
