"""The stages on a binary label, and on rows with nulls or unknown ids."""

from pathlib import Path

import numpy as np
import pytest
from models import branches, chain
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator
from pyspark.ml.linalg import Vectors
from sklearn import metrics

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import CriterionEvaluator, NetworkEstimator, NetworkModel, evaluate


@pytest.mark.parametrize("criterion", [sdc.BCEWithLogitsCriterion(), sdc.BCECriterion()], ids=repr)
def test_sparks_evaluators_read_a_binary_model(spark, criterion, tmp_path):
    df = spark.range(40).selectExpr("sin(id) x", "double(sin(id) + cos(7 * id) > 0) label")
    x, labels = np.array(df.collect()).T
    network = sdc.Linear(1, 1, init_weight=[[2]], init_bias=[0.5])
    network = chain(network, sdc.Sigmoid()) if isinstance(criterion, sdc.BCECriterion) else network
    NetworkModel(network, criterion, featuresCol="x").save(str(tmp_path / "model"))
    scored, positive = (
        (model := NetworkModel.load(str(tmp_path / "model"))).transform(df),
        1 / (1 + np.exp(-2 * x - 0.5)),
    )

    rows = scored.collect()
    np.testing.assert_allclose([row.probability for row in rows], np.column_stack([1 - positive, positive]))
    np.testing.assert_allclose([row.prediction for row in rows], network.forward(x[:, None])[:, 0])
    assert BinaryClassificationEvaluator().evaluate(scored) == pytest.approx(metrics.roc_auc_score(labels, x))
    for loss in (
        MulticlassClassificationEvaluator(metricName="logLoss").evaluate(scored),
        CriterionEvaluator().evaluate(scored),
        CriterionEvaluator(criterion).evaluate(scored),
        evaluate(scored, sdc.BCECriterion(), "probability").loss,
    ):
        assert loss == pytest.approx(metrics.log_loss(labels, positive))
    if isinstance(criterion, sdc.BCEWithLogitsCriterion):
        loss = CriterionEvaluator(sdc.CrossEntropyCriterion(index_base=0)).evaluate(scored)
        assert loss == pytest.approx(metrics.log_loss(labels, positive))
    accuracy = MulticlassClassificationEvaluator(metricName="accuracy").evaluate(model.setThreshold(0.7).transform(df))
    assert accuracy == pytest.approx(metrics.accuracy_score(labels, positive > 0.7))


def test_the_label_tells_the_estimator_that_there_is_one_score(spark):
    df = spark.range(8).selectExpr("id / 8 x", "id % 2 label")
    network = chain(branches(sdc.ConcatTable, sdc.Linear(1, 1), sdc.Linear(1, 1)), sdc.CAddTable())
    model = NetworkEstimator(network, sdc.BCEWithLogitsCriterion(), featuresCol="x", threshold=0.5, epochs=1).fit(df)
    row = model.transform(df).first()
    assert row.rawPrediction[0] == -row.rawPrediction[1]
    assert row.prediction == (row.probability[1] > 0.5)
    built = NetworkModel(model.getModel(), sdc.BCEWithLogitsCriterion(), featuresCol="x", threshold=0.5)
    assert built.transform(df).schema == model.transform(df).schema
    with pytest.raises(ValueError, match=r"^NetworkModel: threshold needs a network with one output"):
        NetworkModel(network, sdc.MSECriterion(), featuresCol="x", threshold=0.5).transform(df)
    with pytest.raises(ValueError, match=r"^NetworkEstimator: threshold needs"):
        NetworkEstimator(sdc.Linear(1, 2), featuresCol="x", threshold=0.5).fit(df)


SCHEMA = "id int, user double, items array<int>, x double, label double"
TRAINING = [(0, 1.0, [0, 70], 0.5, 1.0), (1, 3.0, [5, -1], 1.0, 0.0), (2, 3.0, [], 2.0, 1.0)]
NOT_TRAINED = [(3, 2.0, [6], None, 1.0), (4, 9.0, [6], 1.0, 1.0), (5, 2.0, [6], 1.0, None)]
NAN = float("nan")
#: With the row that "keep" scores in their place. User 5 and item 100 stand for the mean vectors.
NEW = [
    ((3.0, [70, -1], 1.0), (3, [70], 1.0)),
    ((1.0, None, 1.0), None),
    ((2.0, [0], 1.0), (5, [0], 1.0)),
    ((None, [6, 5, None, 1000], 2.0), (5, [100, 5, 100, 100], 2.0)),
    ((1.0, [0], NAN), None),
    ((1e30, [], 3.0), (5, [], 3.0)),
    *[((1.0, [0], None), None)] * 9,
    ((1.5, [5], 0.0), (5, [5], 0.0)),
    ((1.0, [5], 0.0), (1, [5], 0.0)),
    ((1.0, [5], None), None),
]


def network(users=4, items=100):
    bag = sdc.LookupTableSparse(items, 2, "mean", mask_zero=True, index_base=0)
    parts = branches(sdc.ParallelTable, sdc.LookupTable(users, 2), bag, sdc.Identity())
    return chain(parts, sdc.JoinTable(2), sdc.Linear(5, 1))


@pytest.fixture(scope="module")
def fitted(spark, tmp_path_factory):
    estimator = NetworkEstimator(
        network(), sdc.MSECriterion(), featuresCol=["user", "items", "x"], handleInvalid="keep"
    )
    causes = r"user has an unknown id, such as 9.0, in 1; x has a null or NaN in 1; label has a null or NaN in 1"
    with pytest.warns(UserWarning, match=rf"3 of 6 rows are invalid \({causes}\)"):
        model = estimator.fit(spark.createDataFrame(TRAINING + NOT_TRAINED, SCHEMA))
    assert model.history[-1]["rows"] == 3
    model.save(path := str(tmp_path_factory.mktemp("stage") / "model"))
    return NetworkModel.load(path)


@pytest.fixture(scope="module")
def new(spark):
    return spark.createDataFrame([(k, *row, 0.0) for k, (row, _) in enumerate(NEW)], SCHEMA).coalesce(1)


def test_keep_scores_unknown_ids_with_the_mean_vector(fitted, new):
    users, items, *rest = fitted.getModel().get_weights()
    extended = network(5, 101)
    extended.set_weights(
        [np.vstack([users, users[[0, 2]].mean(0)]), np.vstack([items, items[[0, 5, 70]].mean(0)]), *rest]
    )
    with pytest.warns(UserWarning, match=r"16 of 18 rows are invalid \(user has a null or NaN in 1; user has an unk"):
        rows = fitted.transform(new).collect()
    assert [row.id for row in rows] == list(range(len(NEW)))
    for row, (given, used) in zip(rows, NEW, strict=True):
        assert (row.user, row["items"]) == given[:2]
        if used is None:
            assert (row.rawPrediction, row.prediction) == (None, None)
        else:
            x = [np.array([used[0]]), sdc.Sequences.from_list([used[1]]), np.array([[used[2]]])]
            assert row.prediction == pytest.approx(extended.forward(x).item(), abs=1e-5)
    assert fitted.getModel().get_weights()[0].shape == (4, 2)


def test_skip_error_and_unset(fitted, new):
    with pytest.warns(UserWarning, match="handleInvalid='skip' they are dropped"):
        assert [row.id for row in fitted.transform(new, {fitted.handleInvalid: "skip"}).collect()] == [0, 16]
    with pytest.raises(ValueError, match=r"1 of 1 rows are invalid \(user has an unknown id, such as 2.0, in 1\)"):
        fitted.transform(new.where("id = 2"), {fitted.handleInvalid: "error"})
    assert fitted.copy().setHandleInvalid(None).transform(new.where("id = 2")).first().prediction is not None
    assert fitted.copy().setModel(network()).setHandleInvalid("error").transform(new.where("id = 2")).count() == 1
    with pytest.raises(TypeError, match="expected 'error', 'skip' or 'keep'"):
        fitted.copy().setHandleInvalid("drop")


def test_the_weights_of_a_bag_are_no_ids(spark):
    bag = sdc.LookupTableSparse(2, 1, init_weight=[[4], [8]])
    network = chain(branches(sdc.ParallelTable, sdc.Narrow(2, 1, 1), sdc.Identity()), bag)
    model = NetworkModel(network, featuresCol=["ids", "weights"], handleInvalid="keep")
    assert model.transform(spark.sql("select array(2, 1) ids, array(0.5d) weights")).first().prediction == [4]


def test_a_stream_is_not_counted(spark, fitted, new, tmp_path):
    new.write.parquet(folder := str(tmp_path / "rows"))
    scored = fitted.transform(spark.readStream.schema(SCHEMA).parquet(folder), {fitted.handleInvalid: "skip"})
    writer = (
        scored.writeStream.format("memory").queryName("skipped").option("checkpointLocation", str(tmp_path / "state"))
    )
    writer.trigger(availableNow=True).start().awaitTermination()
    assert [row.id for row in spark.table("skipped").collect()] == [0, 16]


def test_a_stored_binary_model_with_seen_ids_opens(spark):
    """The users' weights are 1, 100 (unseen) and 2, those of the features 0.25, 0 and -4, and the bias is 0.5."""
    model = NetworkModel.load(str(Path(__file__).parents[1] / "fixtures" / "spark-ml-1" / "binary"))
    rows = [(2, Vectors.sparse(3, {0: 2.0})), (3, Vectors.sparse(3, {2: 1.0}))]
    with pytest.warns(UserWarning, match="1 of 2 rows are invalid"):
        scored = model.transform(spark.createDataFrame(rows, ["user", "features"])).collect()
    assert [(list(row.rawPrediction), row.prediction) for row in scored] == [([-2.5, 2.5], 1), ([1.5, -1.5], 0)]
    assert model.getModel().layers[0].layers[0].name() == "users"
