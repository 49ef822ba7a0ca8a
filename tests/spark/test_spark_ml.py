"""The Spark ML stages, beside Spark's own."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from criterion_records import RECORDS
from own_criteria import Absolute
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import HashingTF, IndexToString, OneHotEncoder, StringIndexer, VectorAssembler
from pyspark.ml.linalg import SparseVector
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

import sparkdl_criteria as sdc
from sparkdl_criteria.io import config
from sparkdl_criteria.spark import CriterionEvaluator, NetworkEstimator, NetworkModel, ml_files

FIXTURE = Path(__file__).parents[1] / "fixtures" / "spark-ml-1"
QUICK = {"optimizer": sdc.Adam(0.2), "epochs": 6, "batchSize": 16, "progress": False}


@pytest.fixture(scope="module")
def table(spark):
    rng = np.random.default_rng(0)
    rows = [(k % 9, k % 3 + rng.normal(0, 0.4), "abc"[k % 3], float(k % 2 + 1)) for k in range(72)]
    return spark.createDataFrame(rows, "shop int, size double, kind string, weight double").coalesce(2).cache()


def features():
    return [
        StringIndexer(inputCol="kind", outputCol="label"),
        OneHotEncoder(inputCol="shop", outputCol="shops"),
        VectorAssembler(inputCols=["shops", "size"], outputCol="features"),
    ]


@pytest.fixture(scope="module")
def prepared(table):
    df = Pipeline(stages=features()).fit(table).transform(table).cache()
    assert isinstance(df.first().features, SparseVector)
    return df


def test_the_evaluator_gives_sparks_log_loss_for_sparks_model(prepared):
    scored = LogisticRegression(maxIter=2).fit(prepared).transform(prepared)
    expected = MulticlassClassificationEvaluator(metricName="logLoss", weightCol="weight").evaluate(scored)
    ours = CriterionEvaluator(weightCol="weight")
    of_probabilities = {ours.criterion: sdc.ClassNLLCriterion(None, True, False, index_base=0)}
    assert ours.evaluate(scored) == pytest.approx(expected, rel=1e-12)
    assert ours.evaluate(scored, of_probabilities | {ours.predictionCol: "probability"}) == pytest.approx(expected)
    assert not ours.isLargerBetter()


@pytest.mark.long
def test_cross_validation_picks_the_better_settings_and_opens_in_another_process(spark, table, tmp_path):
    estimator = NetworkEstimator(sdc.Linear(9, 3), **QUICK)
    slow, fast = sdc.SGD(1e-6), sdc.Adam(0.2, learning_rate_schedule=sdc.Cosine(100))
    grid = ParamGridBuilder().addGrid(estimator.optimizer, [slow, fast]).build()
    pipeline = Pipeline(stages=[*features(), estimator])
    tuned = CrossValidator(
        estimator=pipeline, estimatorParamMaps=grid, evaluator=CriterionEvaluator(), numFolds=2, seed=1
    ).fit(table)
    assert tuned.avgMetrics[1] < tuned.avgMetrics[0] / 2
    scored, loss = tuned.transform(table), CriterionEvaluator().evaluate(tuned.transform(table))
    assert MulticlassClassificationEvaluator(metricName="logLoss").evaluate(scored) == pytest.approx(loss, rel=1e-9)
    assert MulticlassClassificationEvaluator(metricName="accuracy").evaluate(scored) > 0.95

    tuned.save(str(tmp_path / "tuned"))
    table.write.parquet(str(tmp_path / "table"))
    script = """if True:
        import json
        from pyspark.ml.tuning import CrossValidatorModel
        from pyspark.sql import SparkSession
        table = SparkSession.builder.master("local[1]").getOrCreate().read.parquet("table")
        tuned = CrossValidatorModel.load("tuned")
        again = tuned.getEstimator().fit(table, tuned.getEstimatorParamMaps()[1])
        print(json.dumps([tuned.getEvaluator().evaluate(model.transform(table)) for model in (tuned, again)]))
    """
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert printed.returncode == 0, printed.stderr
    assert json.loads(printed.stdout) == pytest.approx([loss, loss], rel=1e-9)


def test_sparks_stages_read_the_results(spark):
    df = spark.range(40).selectExpr("array(sin(id), cos(id)) as features", "if(sin(id) > 0, 'up', 'down') as kind")
    # Both logits grow with the second feature, which tells nothing.
    network = sdc.Linear(2, 2, init_weight=[[0, 50], [0, 50]], init_bias=[0, 0])
    stages = [
        features()[0],
        NetworkEstimator(network, **QUICK),
        IndexToString(inputCol="prediction", outputCol="guess"),
    ]
    scored = Pipeline(stages=stages).fit(df).transform(df)
    assert BinaryClassificationEvaluator().evaluate(scored) > 0.98
    assert scored.where("guess = kind").count() > 36


def test_regression_with_validation_and_a_criterion_of_ones_own(prepared, tmp_path):
    df = prepared.selectExpr("features", "size * 2 as `y.1`", "shop = 0 as held")
    estimator = NetworkEstimator(sdc.Linear(9, 1), Absolute(), labelCol="y.1", validationIndicatorCol="held", **QUICK)
    fitted = estimator.setLearningRate(0.1).fit(df)
    assert (fitted.history[0]["rows"], fitted.history[0]["learning_rate"]) == (64, 0.1)
    error = RegressionEvaluator(labelCol="y", metricName="mae")
    held = fitted.transform(df.where("held")).withColumnRenamed("y.1", "y")
    assert error.evaluate(held) == pytest.approx(fitted.history[-1]["validation_loss"])
    fitted.save(tmp_path / "kept")
    with pytest.raises(TypeError, match="Absolute is not a class of this package"):
        estimator.write().overwrite().save(tmp_path / "kept")
    assert NetworkModel.load(tmp_path / "kept").history == fitted.history


def test_the_estimator_takes_the_workers_that_there_are_and_gives_the_same_model(spark, tmp_path):
    df = spark.range(0, 40, 1, 1).selectExpr("array(float(sin(id)), float(cos(id))) features", "id % 2 label")
    alone = NetworkEstimator(sdc.Linear(2, 2), epochs=1, batchSize=16, virtualWorkers=4, progress=False)
    alone.copy().setNumWorkers(4).setMinWorkers(2).setStartTimeout(300).save(tmp_path / "stage")
    elastic = NetworkEstimator.load(tmp_path / "stage")
    one, most = alone.fit(df), elastic.fit(df)
    assert (one.history[0]["workers"], most.history[0]["workers"] in (2, 3)) == (1, True)
    np.testing.assert_equal(most.getModel().get_weights(), one.getModel().get_weights())
    assert (elastic.getStartTimeout(), alone.getStartTimeout(), alone.getMinWorkers()) == (300, None, None)
    with pytest.raises(ValueError, match="start_timeout is 0"):
        alone.setStartTimeout(0).fit(df)


def test_sequences_through_a_last_layer_in_the_criterion(spark):
    df = spark.createDataFrame([([1, 2, 3], [2, 3, 1]), ([3], [1]), ([], [])], "features array<int>, label array<int>")
    criterion = sdc.TimeDistributedMaskCriterion(sdc.LinearCrossEntropyCriterion(4, 3))
    fitted = NetworkEstimator(sdc.LookupTable(3, 4), criterion, **QUICK).setEpochs(30).fit(df)
    for row in fitted.transform(df).collect():
        assert row.prediction == row.label
        np.testing.assert_allclose(row.probability, torch.tensor(row.rawPrediction).softmax(-1), 1e-5)
    assert fitted.transform(df, {fitted.rawPredictionCol: "", fitted.probabilityCol: ""}).columns[2:] == ["prediction"]
    with pytest.raises(ValueError, match="use CrossEntropyCriterion"):
        CriterionEvaluator(criterion).evaluate(df)


def test_a_criterion_with_weights_but_no_last_layer_decodes_in_the_fitted_model(prepared):
    class NoLayer(sdc.LinearCrossEntropyCriterion):
        def _output_layer(self):
            return None

    fitted = NetworkEstimator(sdc.Identity(), NoLayer(9, 3, index_base=0), **QUICK).fit(prepared)
    rows = fitted.transform(prepared).collect()
    assert isinstance(fitted.getModel(), sdc.Identity)
    assert np.mean([row.prediction == row.label for row in rows]) > 0.9


def test_readings(rng):
    scores = rng.standard_normal((2, 3, 4, 5))
    spatial = sdc.MultiCriterion().add(sdc.SpatialCrossEntropyCriterion()).add(sdc.L1Cost())._score_format()
    np.testing.assert_equal(spatial.labels(scores), scores.argmax(1) + 1)
    np.testing.assert_allclose(spatial.probabilities(scores), torch.tensor(scores).softmax(1))
    flat = sdc.ClassNLLCriterion(index_base=0)._score_format()
    np.testing.assert_equal(flat.labels(np.array([[[0, np.nan]], [[-2, -1]]])), [np.nan, 1])
    assert [loss._score_format() for loss in (sdc.MSECriterion(), sdc.ClassSimplexCriterion(3))] == [None, None]


def test_large_weights_are_stored_in_parts(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(ml_files, "_CHUNK", 100)
    NetworkModel(model := sdc.Linear(30, 30), featuresCol=["a", "b"]).save(tmp_path / "model")
    loaded = NetworkModel.load(tmp_path / "model")
    np.testing.assert_equal(
        (loaded.getModel().get_weights(), loaded.getFeaturesCol()), (model.get_weights(), ["a", "b"])
    )
    with pytest.raises(ValueError, match="holds a NetworkModel and no NetworkEstimator"):
        NetworkEstimator.load(tmp_path / "model")
    for checksum in (tmp_path / "model").rglob("*.crc"):  # Hadoop's own, which object stores and most copies lack.
        checksum.unlink()
    (metadata,), (part,) = (tmp_path.glob(f"model/{folder}/part-*") for folder in ("metadata", "data/32"))
    for file, old, new in ((metadata, b'"b"', b'"c"'), (part, model.weight[-1, -1:].tobytes(), bytes(4))):
        data = file.read_bytes()
        file.write_bytes(data.replace(old, new))
        with pytest.raises(ValueError, match="holds no whole NetworkModel .*checksum"):
            NetworkModel.load(tmp_path / "model")
        file.write_bytes(data)
    part.unlink()
    with pytest.raises(ValueError, match="holds no whole NetworkModel"):
        NetworkModel.load(tmp_path / "model")


def test_stages_of_format_1_open(spark):
    (model,) = PipelineModel.load(str(FIXTURE / "model")).stages
    row = model.transform(spark.createDataFrame([([1.0, 2.0],)], "x array<double>")).first()
    assert (row.rawPrediction.toArray().tolist(), row.prediction, model.history) == ([-3.5, 3.5], 2.0, [{"epoch": 1}])
    (grid,) = (tuning := CrossValidator.load(str(FIXTURE / "tuning"))).getEstimatorParamMaps()
    estimator = tuning.getEstimator().copy(grid)
    assert (estimator.getEpochs(), estimator.getOptimizer().learning_rate_schedule.max_iteration) == (7, 9)
    assert tuning.getEvaluator().getCriterion().weights.tolist() == [1.0, 3.0]


@pytest.mark.parametrize("name", RECORDS)
def test_every_criterion_is_stored_whole_or_refused(name, rng):
    record = RECORDS[name]
    if any(type(part).__module__ in ("own_criteria", "criterion_records") for part in record.criterion._members()):
        with pytest.raises(TypeError, match="no code is stored"):
            config.to_config(record.criterion)
        return
    stored, arrays = config.to_config(record.criterion)
    rebuilt, batch = config.from_config(json.loads(json.dumps(stored)), arrays), record.sample(rng, 6)
    assert (repr(rebuilt), rebuilt.forward(*batch)) == (repr(record.criterion), record.criterion.forward(*batch))


def test_an_optimizer_is_stored_with_its_schedules():
    schedule = sdc.SequentialSchedule().add(sdc.Warmup(steps=3), 3).add(sdc.Step(2, 0.5), 9)
    optimizer = sdc.SGD(0.3, momentum=0.9, learning_rate_schedule=schedule)
    assert repr(config.from_config(*config.to_config(optimizer))) == repr(optimizer)


def test_params():
    estimator = NetworkEstimator(model := sdc.Linear(2, 2), epochs=3.0)
    for stage in (estimator, NetworkModel(), CriterionEvaluator()):
        names = [param.name[0].upper() + param.name[1:] for param in stage.params]
        assert all(hasattr(stage, verb + name) for name in names for verb in ("get", "set"))
    assert (estimator.getModel(), estimator.copy({estimator.epochs: 5}).getEpochs()) == (model, 5)
    assert "current: Linear(input_size=2, output_size=2)" in estimator.explainParams()
    for params, message in (({"batch_size": 3}, "no Param 'batch_size'"), ({"model": "mlp"}, "'mlp' is no Layer")):
        with pytest.raises(TypeError, match=message):
            NetworkEstimator(**params)


def test_what_cannot_work_is_refused(spark, prepared):
    wide = HashingTF(inputCol="words", outputCol="features", numFeatures=1 << 24)
    linear = sdc.Linear(9, 3)
    for call, message in (
        (lambda: NetworkEstimator().fit(prepared), "there is no model"),
        (lambda: NetworkEstimator(linear, sdc.CrossEntropyCriterion(), **QUICK).fit(prepared), "index_base=0"),
        (lambda: NetworkEstimator(linear, validationIndicatorCol="shop").fit(prepared), "not true or false"),
        (lambda: NetworkModel(linear, predictionCol="Kind").transform(prepared), "already a column 'Kind'"),
        (lambda: NetworkModel(linear).transform(wide.transform(spark.sql("select array('a') words"))), "16,777,216"),
        (lambda: CriterionEvaluator(predictionCol="features").evaluate(prepared.limit(0)), "has no rows"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
