"""Everyday models of built-in layers on DataFrames."""

import numpy as np
import pytest
from models import branches, chain
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import evaluate, fit, predict


def test_matrix_factorisation_on_scalar_columns(spark):
    df = spark.range(0, 12, 1, 2).selectExpr("int(id % 3 + 1) user", "id % 4 + 1 item", "id / 6 label")
    towers = branches(sdc.ParallelTable, sdc.LookupTable(3, 2), sdc.LookupTable(4, 2))
    model = chain(towers, sdc.DotProduct()).reset(seed=0)
    run = fit(
        df, model, sdc.MSECriterion(), input_col=["user", "item"], optimizer=sdc.SGD(0.1), batch_size=12, epochs=1
    )
    (users, items), ratings = model.get_weights(), np.empty((3, 4))
    ratings[np.arange(12) % 3, np.arange(12) % 4] = np.arange(12) / 6
    step = 0.1 * 2 / 12 * (users @ items.T - ratings)
    expected = (users - step @ items) @ (items - step.T @ users).T
    scored = predict(df, run.model, ["user", "item"])
    assert scored.dtypes[-1] == ("prediction", "float")
    rows = scored.collect()
    np.testing.assert_allclose(
        [r.prediction for r in rows], [expected[r.user - 1, r.item - 1] for r in rows], atol=1e-6
    )


#: The first of its three partitions has only empty sequences, and the second only sequences of one length.
EVENTS = sdc.Sequences(np.random.default_rng(0).standard_normal((10, 2)), [0, 0, 0, 2, 2, 2, 1, 0, 3])
STATIC, LABELS = np.arange(9.0), np.cos(np.arange(9.0))


@pytest.fixture(scope="module")
def events(spark):
    rows = [(k, EVENTS[k].tolist(), float(STATIC[k]), float(LABELS[k])) for k in range(9)]
    schema = "id int, events array<array<double>>, static double, label double"
    return spark.createDataFrame(rows, schema).repartitionByRange(3, "id").sortWithinPartitions("id").cache()


def test_every_layer_gives_on_spark_what_it_gives_on_sequences(events):
    static = chain(branches(sdc.ConcatTable, sdc.RepeatOverTime(), sdc.SelectTable(2)), sdc.JoinTable(-1))
    layers = [
        *(sdc.Mean(2), sdc.Sum(2, squeeze=False), sdc.Max(2), sdc.Select(2, -1), sdc.Max(3), sdc.Select(3, 2)),
        chain(sdc.Narrow(2, 2, -1), sdc.UpSampling1D(2), sdc.SoftMax(dimension=2)),
        chain(sdc.Unsqueeze(3), sdc.Transpose([(3, 4)]), sdc.Squeeze(-1), sdc.Normalize(2), sdc.SoftMax()),
        chain(sdc.LeakyReLU(), sdc.ELU(), sdc.GELU(), sdc.SoftPlus(), sdc.Log(), sdc.Exp()),
        chain(
            *(sdc.Unsqueeze(3), sdc.Unsqueeze(3), sdc.TimeDistributed(sdc.UpSampling2D([2, 1])), sdc.Mean(2)),
            *(sdc.ResizeBilinear(3, 3), sdc.Unsqueeze(2), sdc.UpSampling3D([2, 1, 1])),
        ),
    ]
    model = branches(sdc.ConcatTable, static, chain(sdc.SelectTable(2), branches(sdc.ConcatTable, *layers)))
    names = [f"y{k}" for k in range(1 + len(layers))]
    rows = predict(events, model, ["static", "events"], names).orderBy("id").collect()
    repeated, others = model.forward([STATIC, EVENTS])
    for name, outputs in zip(names, [repeated, *others], strict=True):
        for row, expected in zip(rows, outputs, strict=True):
            np.testing.assert_allclose(np.reshape(row[name], -1), expected.ravel(), atol=1e-12)
            assert np.shape(row[name]) == (expected.shape if len(expected) else (0,))


def test_a_row_of_only_an_empty_sequence_is_pooled_to_zeros(events):
    assert [row.prediction for row in predict(events, sdc.Max(2), "events").where("id < 3").collect()] == [[0, 0]] * 3
    deep = chain(sdc.Tanh(), sdc.Mean(2), sdc.Linear(2, 1, init_bias=[0.5]))
    wide = sdc.SparseLinear(1, 1, init_weight=[[1]], init_bias=[0])
    row = events.where("id = 2").withColumn("vector", array_to_vector(sql.array("static")))
    model = chain(branches(sdc.ParallelTable, wide, deep), sdc.CAddTable())
    assert predict(row, model, ["vector", "events"]).first().prediction == [2.5]


@pytest.mark.parametrize("layer", [sdc.Mean(2), sdc.Select(2, 1), sdc.Squeeze(-1)], ids=repr)
def test_a_scalar_column_has_no_axis_to_remove(events, layer):
    with pytest.raises(TypeError, match=f"^{type(layer).__name__}: input has one number for each row"):
        predict(events, layer, "static")


def test_one_label_for_a_sequence_of_events(events):
    window = sdc.TemporalConvolution(2, 3, 2, causal=True, dilation=2)
    model = chain(window, sdc.LayerNormalization(3), sdc.Select(2, -1), sdc.Linear(3, 1), sdc.Squeeze(2)).reset(seed=0)
    criterion = sdc.MSECriterion()
    run = fit(events, model, criterion, "events", optimizer=sdc.SGD(0.1), batch_size=9, epochs=1, num_workers=2)
    model.backward(EVENTS, criterion.backward(model.forward(EVENTS), LABELS))
    sdc.SGD(0.1).step(model)
    for mine, expected in zip(run.model.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(mine, expected, atol=1e-6)
    loss = evaluate(events, criterion, "events", model=run.model).loss
    assert loss == pytest.approx(criterion.forward(model.forward(EVENTS), LABELS), rel=1e-5)
