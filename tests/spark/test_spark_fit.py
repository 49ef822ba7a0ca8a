"""`fit` on real Spark."""

import re

import numpy as np
import pytest
import torch
from centre import centred_model, pytorch_state, state_of
from numba.core import event
from own_criteria import Quartic
from torch.nn import functional as F

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import evaluate, fit, predict
from sparkdl_criteria.spark.cluster.slots import check_slots

SCHEMA = "features array<int>, label array<int>"
MASKED = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion())


def tagger(*middle, **table_options):
    model = (
        sdc.Sequential()
        .add(sdc.LookupTable(30, 4, **table_options))
        .add(sdc.TemporalConvolution(4, 5, 3, same_length=True))
    )
    for layer in (*middle, sdc.Tanh(), sdc.Linear(5, 3)):
        model.add(layer)
    model.reset(seed=0).set_weights([weight.astype(np.float64) for weight in model.get_weights()])
    return model


@pytest.fixture(scope="module")
def sentences():
    rng = np.random.default_rng(0)
    words = [rng.integers(1, 31, length) for length in rng.integers(0, 9, 41)]
    return [(ids.tolist(), (ids % 3 + 1).tolist()) for ids in words]


def assert_same_weights(model, expected, atol=1e-12):
    for mine, theirs in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=atol)


def test_workers_partitions_and_row_order_change_nothing(spark, sentences):
    dropouts = sdc.Dropout(0.2), sdc.TimeDistributed(sdc.Dropout(0.1))
    model = tagger(*dropouts, max_norm=1.5, scale_w=0.5, should_scale_grad_by_freq=True, padding_value=3)
    before, criterion = model.get_weights(), sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion([1, 2, 0.5]))
    settings = {"optimizer": sdc.Adam(0.05), "batch_size": 5, "epochs": 3, "max_grad_norm": 0.5}
    df = spark.createDataFrame(sentences, SCHEMA)
    first = fit(df.coalesce(1), model, criterion, **settings)
    assert first.history[-1]["loss"] < 0.8 * first.history[0]["loss"]
    assert [(record["epoch"], record["step"], record["rows"]) for record in first.history] == [
        (k, 9 * k, 41) for k in (1, 2, 3)
    ]
    for workers, data in ((2, df.repartition(7)), (3, spark.createDataFrame(sentences[::-1], SCHEMA))):
        run = fit(data, model, criterion, num_workers=workers, **settings)
        assert_same_weights(run.model, first.model.get_weights(), 1e-10)
        assert run.history[-1]["loss"] == pytest.approx(first.history[-1]["loss"], rel=1e-10)
    assert fit(df, model, criterion, seed=1, **settings).history[-1]["loss"] != pytest.approx(first.history[-1]["loss"])
    assert_same_weights(model, before, 0)
    assert (model.is_training(), first.model.is_training()) == (True, False)


@pytest.mark.parametrize(
    ("optimizer", "peer"), [(sdc.SGD(0.1), torch.optim.SGD), (sdc.Adam(0.1), torch.optim.Adam)], ids=["SGD", "Adam"]
)
def test_a_full_batch_step_equals_pytorchs(spark, sentences, optimizer, peer):
    model = tagger()
    table, window, bias, *last = tensors = [torch.tensor(weight, requires_grad=True) for weight in model.get_weights()]
    hidden = [
        F.conv1d(table[np.array(ids) - 1].T, window.unflatten(1, (3, 4)).mT, bias, padding=1).T
        for ids, _ in sentences
        if ids
    ]
    loss = F.cross_entropy(
        F.linear(torch.cat(hidden).tanh(), *last), torch.tensor([tag - 1 for _, tags in sentences for tag in tags])
    )
    loss.backward()
    peer(tensors, 0.1).step()
    run = fit(spark.createDataFrame(sentences, SCHEMA), model, MASKED, optimizer=optimizer, epochs=1, num_workers=2)
    assert run.history[0]["loss"] == pytest.approx(loss.item(), rel=1e-12)
    assert_same_weights(run.model, [tensor.detach() for tensor in tensors])


def test_padded_rows_train_as_ragged_ones(spark, sentences):
    padded = [tuple(side + [0] * (10 - len(side)) for side in row) for row in sentences]
    model = tagger(sdc.TemporalConvolution(5, 5, 3, same_length=True), mask_zero=True)
    ragged, rectangular = (fit(spark.createDataFrame(data, SCHEMA), model, MASKED) for data in (sentences, padded))
    assert_same_weights(rectangular.model, ragged.model.get_weights())


def test_three_rows_in_eight_partitions_with_weights_and_a_users_criterion(spark):
    data = [([1.0, 0.0], [1.0], 1), ([0.0, 1.0], [-1.0], 2), ([1.0, 1.0], [0.5], 1), ([np.nan] * 2, [9.0], 0)]
    df = spark.createDataFrame(data, ["features", "label", "w"]).repartition(8)
    model = sdc.Linear(2, 1, init_weight=np.zeros((1, 2)), init_bias=np.zeros(1))
    run = fit(df, model, Quartic(), optimizer=sdc.SGD(0.1), batch_size=7, epochs=1, num_workers=3, weight_col="w")
    assert_same_weights(run.model, [[[0.1125, -0.1875]], [-0.0875]])


def test_partitions_of_0_1_0_and_99_rows_train_as_one(spark):
    df = spark.range(0, 400, 1, 4).where("id = 100 or id > 300").selectExpr("array(id / 400) features", "id % 2 label")
    model, settings = sdc.Linear(1, 1), {"batch_size": 7, "num_workers": 2}
    uneven, whole = (fit(data, model, sdc.MSECriterion(), **settings) for data in (df, df.coalesce(1)))
    assert_same_weights(uneven.model, whole.model.get_weights(), 0)
    assert uneven.history[0]["rows"] == 100


def test_a_row_that_one_worker_looks_up_shrinks_on_all(spark):
    table = sdc.LookupTable(2, 2, max_norm=1, init_weight=[[3.0, 4.0], [6.0, 8.0]])
    df = spark.createDataFrame([(1, [0.0, 0.0])], ["features", "label"])
    for workers in (2, 3):
        run = fit(df, table, sdc.MSECriterion(), optimizer=sdc.SGD(0), epochs=1, num_workers=workers)
        assert_same_weights(run.model, [[[0.6, 0.8], [6, 8]]], 1e-7)


def test_a_layer_sees_the_global_batch_and_its_buffer_returns(spark, rng, tmp_path):
    """Two rows leave one of three workers without any. Each call continues from the checkpoint of the one before."""
    x, y = rng.standard_normal((2, 2)), rng.standard_normal((2, 1))
    df = spark.createDataFrame(list(zip(x.tolist(), y.tolist(), strict=True)), ["features", "label"])
    settings = {"optimizer": sdc.SGD(0.3), "checkpoint_dir": tmp_path}
    for workers in (1, 2, 3):
        run = fit(df, centred_model(), sdc.MSECriterion(), epochs=2 * workers, num_workers=workers, **settings)
        assert run.resumed_steps == 2 * workers - 2
        for mine, theirs in zip(state_of(run.model), pytorch_state([(x, y)] * 2 * workers, 0.3), strict=True):
            np.testing.assert_allclose(mine, theirs, rtol=0, atol=1e-12)


def test_validation_and_progress(spark, sentences, capsys):
    train, valid = spark.createDataFrame(sentences[:30], SCHEMA), spark.createDataFrame(sentences[30:], SCHEMA)
    settings = {"batch_size": 8, "epochs": 2, "num_workers": 2}
    run = fit(train, tagger(sdc.Dropout()), MASKED, validation=valid, **settings)
    assert run.history[-1]["validation_loss"] == pytest.approx(
        evaluate(predict(valid, run.model), MASKED).loss, rel=1e-12
    )
    shown = capsys.readouterr().err
    assert re.search(r"epoch 2/2  step 8/8  loss [\d.]+  validation [\d.]+  [\d,]+ targets/s  00:00 left", shown)
    assert_same_weights(
        fit(train, tagger(sdc.Dropout()), MASKED, progress=False, **settings).model, run.model.get_weights(), 0
    )
    assert not capsys.readouterr().err


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (([1, 31], [1, 1]), r"LookupTable: features\[1\] is 31, expected an id in 1\.\.30"),
        (([1, 2], [1, None]), r"fit: label\[1\] is null, .*"),
    ],
)
def test_a_bad_row_on_one_worker_stops_all_with_one_line(spark, sentences, workers, row, message):
    df = spark.createDataFrame([*sentences, row], SCHEMA).coalesce(1)
    with pytest.raises(ValueError, match=rf"^{message} \(row 41 of partition 0\)$"):
        fit(df, tagger(), MASKED, batch_size=4, num_workers=workers)


def test_a_loss_that_turns_nan_names_its_step(spark):
    df = spark.createDataFrame([([1.0], [1.0])] * 2, ["features", "label"])
    model = sdc.Sequential().add(sdc.Linear(1, 1, False, init_weight=np.float32([[-1]]))).add(sdc.Linear(1, 1, False))
    with pytest.raises(FloatingPointError, match=r"^fit: the loss is (NaN|infinite) at step 2 of 8 \(epoch 1\); "):
        fit(df, model, sdc.MSECriterion(), optimizer=sdc.SGD(1e300), batch_size=1, num_workers=2)
    with pytest.raises(FloatingPointError, match="the loss is NaN at step 1 "):
        fit(df.selectExpr("array(double('nan')) features", "label"), model, sdc.MSECriterion())


def test_refusals(spark, sentences):
    df = spark.createDataFrame(sentences, SCHEMA)
    for data, settings, message in [
        (df, {"num_workers": 4}, r"slots for 3 .*local\[4\]"),
        (df, {"num_workers": 9, "min_workers": 4}, "min_workers is 4, but Spark has slots for 3"),
        (df, {"min_workers": 2}, "min_workers is 2, expected at most num_workers, which is 1"),
        (df, {"min_workers": 0}, "min_workers is 0"),
        (df, {"num_workers": 3, "virtual_workers": 2}, "virtual_workers is 2, expected at least num_workers"),
        (df, {"virtual_workers": 2.5}, "virtual_workers is 2.5"),
        (df, {"start_timeout": 0}, "start_timeout is 0"),
        (df, {"batch_size": 0}, "batch_size is 0"),
        (df, {"heartbeat_timeout": 0}, "heartbeat_timeout is 0"),
        (df, {"checkpoint_seconds": "5min"}, "checkpoint_seconds is '5min'"),
        (df, {"optimizer": "adam"}, "optimizer is 'adam'"),
        (df, {"validation": df.drop("label")}, "in validation: target_col is 'label'"),
        (df, {"validation": df.limit(0)}, "validation has no rows"),
        (df.where("false"), {}, "has no rows"),
        (df.where("size(label) > 99"), {"num_workers": 2}, "has no rows"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            fit(data, tagger(), MASKED, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {
                "spark.master": "yarn",
                "spark.executor.cores": "1",
                "spark.dynamicAllocation.enabled": "true",
                "spark.dynamicAllocation.maxExecutors": "2",
            },
            "slots for 2 .*raise spark.dynamicAllocation.maxExecutors",
        ),
        ({"spark.master": "local[4]", "spark.task.cpus": "1.5"}, r"slots for 2 .*cpus=1.5.*local\[5\]"),
        (
            {
                "spark.master": "yarn",
                "spark.executor.instances": "2",
                "spark.executor.cores": "3",
                "spark.task.cpus": "2",
            },
            "slots for 2 ",
        ),
        ({"spark.master": "spark://master:7077", "spark.cores.max": "2"}, "spark.cores.max=3"),
        ({"spark.master": "local[*]", "spark.task.cpus": "2"}, r"slots for 1 \(3 cores"),
    ],
)
def test_slots_are_read_from_the_settings(spark, settings, message):
    session = spark.newSession()
    session.conf.set("spark.sql.legacy.setCommandRejectsSparkCoreConfs", "false")
    for key, value in settings.items():
        session.conf.set(key, value)
    with pytest.raises(ValueError, match=message):
        check_slots(session, 3)


def test_a_container_keeps_each_parts_divisor_across_workers(spark, sentences):
    inner = (
        sdc.MultiCriterion()
        .add(sdc.FocalCriterion(weights=[1, 3, 0.5]))
        .add(sdc.MultiMarginCriterion(size_average=False), 0.1)
    )
    criterion, model = sdc.TimeDistributedMaskCriterion(inner), tagger()
    run = fit(
        spark.createDataFrame(sentences, SCHEMA), model, criterion, optimizer=sdc.SGD(0.1), epochs=1, num_workers=3
    )
    x, y = (sdc.Sequences.from_list(side) for side in zip(*sentences, strict=True))
    model.backward(x, criterion.backward(model.forward(x), y))
    sdc.SGD(0.1).step(model)
    assert_same_weights(run.model, model.get_weights())


def test_a_formula_defined_in_a_script_trains_and_compiles_once_per_worker(spark):
    class Pinball(sdc.PointwiseCriterion):
        quantile = 0.75

        @staticmethod
        def formula(x, y, quantile):
            grad = 1 - quantile if x > y else -quantile
            return grad * (x - y), grad

    class Probe(Quartic):
        def forward(self, input, target):
            with event.install_recorder("numba:run_pass") as passes:
                Pinball().forward([1.0], [2.0])
            return len(passes.buffer) > 0

    df, model = spark.range(100).selectExpr("array(0d) features", "id / 100 label"), sdc.Linear(1, 1).reset(seed=0)
    run = fit(df, model, Pinball(), optimizer=sdc.SGD(0.5), epochs=60, num_workers=2)
    assert run.model.bias[0] == pytest.approx(0.745, abs=0.01)
    many_tasks = spark.range(0, 24, 1, 24)
    assert evaluate(many_tasks, Probe(), "id", "id").totals.sum < 8


def test_a_recurrent_model_and_its_criterion_train_alike_on_any_workers(spark, sentences):
    model = sdc.Sequential().add(sdc.LookupTable(30, 4)).add(sdc.BiRecurrent().add(sdc.LSTM(4, 5, 0.1))).reset(seed=0)
    head = sdc.LinearCrossEntropyCriterion(5, 3, [1, 2, 0.5]).reset(seed=0)
    for trainable in (model, head):
        trainable.set_weights([weight.astype(np.float64) for weight in trainable.get_weights()])
    df, criterion, before = (
        spark.createDataFrame(sentences, SCHEMA),
        sdc.TimeDistributedMaskCriterion(head),
        head.get_weights(),
    )
    contrary = df.selectExpr("features", "transform(label, tag -> tag % 3 + 1) as label")
    settings = {"optimizer": sdc.Adam(0.1), "batch_size": 5, "epochs": 9, "validation": contrary, "patience": 1}
    first, second = (fit(df, model, criterion, num_workers=workers, **settings) for workers in (1, 3))
    assert (len(second.history), second.best_epoch) == (2, 1)
    assert_same_weights(second.model, first.model.get_weights(), 1e-10)
    assert_same_weights(second.criterion, first.criterion.get_weights(), 1e-10)
    assert_same_weights(head, before, 0)
    loss = evaluate(predict(contrary, second.model), second.criterion).loss
    assert loss == pytest.approx(second.history[0]["validation_loss"], rel=1e-10)

    ranked = predict(df, second.model, criterion=second.criterion, top_k=2, score_col="score").collect()
    assert len(ranked) == len(sentences)
    for row in ranked:
        logits = second.criterion.criterion.linear.forward(second.model.forward(np.array(row.features, int)))
        expected = F.log_softmax(torch.tensor(logits), 1).topk(2)
        assert row.prediction == (expected.indices + 1).tolist()
        np.testing.assert_allclose(np.reshape(row.score, (-1, 2)), expected.values, atol=1e-12)


def test_a_criterion_may_hold_all_the_weights(spark):
    df = spark.range(40).selectExpr("array(id % 2, 1 - id % 2) as features", "id % 2 + 1 as label")
    run = fit(df, sdc.Identity(), sdc.LinearCrossEntropyCriterion(2, 2), optimizer=sdc.SGD(5.0))
    assert all(row.prediction == [row.label] for row in predict(df, run.model, criterion=run.criterion).collect())
    for call, message in (
        (lambda: fit(df, run.model, run.criterion, patience=2), "patience needs a validation loss"),
        (lambda: predict(df, run.model, top_k=2), "pass criterion=run.criterion"),
        (lambda: predict(df, run.model, criterion=MASKED), "has 0 of LinearCrossEntropyCriterion"),
        (lambda: predict(df, run.model, criterion=run.criterion, top_k=3), "top_k is 3"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
