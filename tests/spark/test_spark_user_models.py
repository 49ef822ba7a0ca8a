"""Models with user code on DataFrames: the trial for Spark's types, `model=`, shipping, and Spark ML."""

import os
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from models import chain
from pyspark import SparkFiles
from pyspark.ml import Pipeline, PipelineModel
from torch import nn

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import NetworkEstimator, NetworkModel, evaluate, fit, loading_like, predict, with_loss
from sparkdl_criteria.spark.cluster import session_files, shipping


def test_column_types_come_from_a_trial(spark):
    df = spark.createDataFrame([([],), ([1, 2],), ([3],)], "features array<int>").coalesce(1)
    embedding = nn.Embedding(4, 2)
    scored = predict(
        df, chain(embedding, sdc.ConcatTable().add(sdc.Identity()).add(sdc.Mean(3))), output_col=["a", "b"]
    )
    assert scored.dtypes[1:] == [("a", "array<array<float>>"), ("b", "array<float>")]
    assert [row.a for row in scored.collect()] == [embedding.weight[ids].tolist() for ids in ([], [1, 2], [3])]
    assert predict(df.limit(0), embedding).dtypes[1][1] == "array<array<float>>"
    with pytest.raises(ValueError, match=r"features\[1\] is 2, expected an id in 0..1 for .* \(row 1 of partition 0\)"):
        predict(df, nn.Embedding(2, 2))
    vectors = spark.range(1).selectExpr("array(1.0, 2.0, 3.0) features", "id")
    stage = NetworkModel(nn.Linear(3, 1))
    assert (
        stage.transform(vectors.limit(0)).dtypes[-1] == stage.transform(vectors).dtypes[-1] == ("prediction", "double")
    )
    with pytest.raises(ValueError, match=r"put a column of single numbers into array\(\)"):
        predict(vectors.selectExpr("double(id) features"), nn.Linear(1, 1))
    with pytest.raises(ValueError, match="a stream does not offer; call predict inside foreachBatch"):
        predict(spark.readStream.format("rate").load(), embedding, "value")


def test_model_and_loss_in_one_pass(spark, rng):
    rows = [(rng.integers(1, 9, k % 5).tolist(), rng.integers(1, 4, k % 5).tolist(), k % 2, k / 9) for k in range(30)]
    df = spark.createDataFrame(rows, "features array<int>, label array<int>, side int, weight double")
    model = chain(sdc.LookupTable(8, 4), sdc.Dropout(), sdc.Linear(4, 3))
    criterion, scored = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion()), predict(df, model)
    direct, staged = (
        evaluate(frame, criterion, weight_col="weight", by="side", model=given)
        for frame, given in ((df, model), (scored, None))
    )
    for side in (0, 1):
        assert (direct.groups[side].rows, direct.groups[side].loss) == (15, pytest.approx(staged.groups[side].loss))
    both = with_loss(with_loss(scored, criterion), criterion, output_col="direct", model=model).collect()
    assert [row.direct for row in both] == pytest.approx([row.loss for row in both])
    assert model.is_training()
    with pytest.raises(ValueError, match=r"label\[\d\] is 3, expected a label in 1..2"):
        evaluate(df, criterion, model=sdc.LookupTable(8, 2))


def test_large_weights_travel_in_a_file_and_a_worker_unpacks_them_once(spark):
    class Traced(sdc.Layer):
        """Gives its process, its copy and whether its weight is mapped."""

        def __init__(self):
            self.weight = sdc.Parameter(np.arange(shipping.FILE_THRESHOLD // 8, dtype=np.float64))

        def __setstate__(self, state):
            vars(self).update(state, copy=uuid.uuid4().int % 2**50)

        def compute_output(self, input, context):
            return np.tile([os.getpid(), self.copy, self.weight.value[-1]], (len(input), 1)), None

    assert len(shipping.cloudpickle.dumps(shipping.ship(spark.range(1), Traced()))) < 20_000
    found = {tuple(row.prediction) for row in predict(spark.range(0, 24, 1, 24), Traced(), "id").collect()}
    assert len(found) == len({process for process, _, _ in found}) < 24
    assert {last for _, _, last in found} == {shipping.FILE_THRESHOLD // 8 - 1}


def test_a_shared_table_is_sent_once_and_files_that_no_task_needs_are_emptied(spark, monkeypatch):
    def table(value):
        return sdc.LookupTable(1000, 1, init_weight=np.full(1000, value, np.float64))

    def sizes():
        return sorted(file.stat().st_size for file in set(folder.glob("sparkdl-criteria-*")) - earlier)

    for name in ("FILE_THRESHOLD", "OWN_FILE_THRESHOLD"):
        monkeypatch.setattr(shipping, name, 8000)
    df, folder = (
        spark.range(1, 2, 1, 1).selectExpr("id features", "array(0d) label"),
        Path(SparkFiles.getRootDirectory()),
    )
    earlier = set(folder.glob("sparkdl-criteria-*"))
    heads = [sdc.Linear(1, 1, False, init_weight=[[weight]]) for weight in (2, 3)]
    lazy = [predict(df, sdc.Sequential().add(table(0.5)).add(head)) for head in heads]
    assert sizes() == [8000]
    for value in (1, 2, 3):
        shipping.ship(df, table(value), lazy=False)
    # The first of these is emptied, and so has to be sent again.
    assert [evaluate(df, sdc.MSECriterion(), model=table(value)).loss for value in (4, 1)] == [16, 1]
    assert sizes() == [0, 0, 8000, 8000, 8000, 8000]
    assert [scored.first().prediction for scored in lazy] == [[1.0], [1.5]]


def test_without_a_folder_for_files_only_the_largest_weights_are_refused(spark, monkeypatch, tmp_path):
    monkeypatch.setattr(session_files, "_folder", lambda spark: tmp_path / "missing")
    table = sdc.LookupTable(shipping.FILE_THRESHOLD // 4, 1)
    np.testing.assert_array_equal(shipping.ship(spark.range(1), table).unpack().weight, table.weight)
    monkeypatch.setattr(shipping, "OWN_FILE_THRESHOLD", shipping.FILE_THRESHOLD)
    with pytest.raises(OSError, match="^8 MB of weights reach the executors as a file, .* set spark.local.dir"):
        predict(spark.range(1), table, "id")


def test_a_criterion_may_hold_an_accumulator_and_a_broadcast_variable(spark):
    class Counting(sdc.Criterion):
        size_average, rows, factor = False, spark.sparkContext.accumulator(0), spark.sparkContext.broadcast(2.0)

        def forward(self, input, target):
            self.rows.add(len(input))
            return self.factor.value * input.sum()

        def backward(self, input, target):
            return np.full_like(input, self.factor.value)

    assert evaluate(spark.range(0, 12, 1, 12).selectExpr("array(id) x"), Counting(), "x", None).loss == 132
    assert Counting.rows.value == 12


def test_a_pipeline_with_a_module_is_saved_and_loaded(spark, tmp_path):
    df = spark.range(8).selectExpr("array(id / 8, 1) features", "id / 4 label")
    estimator = NetworkEstimator(nn.Linear(2, 1), sdc.MSECriterion(), epochs=1, progress=False)
    (fitted := Pipeline(stages=[estimator]).fit(df)).save(path := str(tmp_path / "pipeline"))
    with pytest.raises(ValueError, match=r"holds a TorchModule.*loading_like\(model\)"):
        PipelineModel.load(path)
    with loading_like(nn.Linear(3, 1), nn.Linear(2, 1)):
        loaded = PipelineModel.load(path)
    (folder,) = (tmp_path / "pipeline" / "stages").iterdir()
    module = NetworkModel.load(str(folder), like=nn.Linear(2, 1)).getModel().module
    torch.testing.assert_close(module.state_dict(), fitted.stages[0].getModel().module.state_dict(), rtol=0, atol=0)
    row = loaded.transform(df).first()
    assert row.prediction == pytest.approx(module(torch.tensor(row.features)).item())


def test_fit_says_why_nothing_would_be_trained(spark):
    class Plain(sdc.Layer):
        def __init__(self):
            self.weight = np.ones(1)

        def compute_output(self, input, context):
            return input * self.weight, None

    df = spark.range(1).selectExpr("array(id) features", "id label")
    with pytest.raises(ValueError, match="no weights to train; Plain.weight is a plain array.*sdc.Parameter"):
        fit(df, Plain(), sdc.MSECriterion())
    with pytest.raises(ValueError, match="all weights of this TorchModule are frozen; unfreeze some"):
        fit(df, nn.Linear(1, 1).requires_grad_(False), sdc.MSECriterion())
