"""Sparse vectors and scalar columns as they are."""

import numpy as np
import pytest
import torch
from models import branches, chain
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import evaluate, fit, predict

SIZE, ROWS = 2000, 23
RNG = np.random.default_rng(0)
X = RNG.standard_normal((ROWS, SIZE)) * (RNG.random((ROWS, SIZE)) < 0.01) * (np.arange(ROWS) > 7)[:, None]
Y = RNG.standard_normal((ROWS, 2))
MSE = sdc.MSECriterion()


@pytest.fixture(scope="module")
def vectors(spark):
    """The first Arrow batch has only empty vectors, and some rows are stored dense."""
    rows = [
        (k, Vectors.dense(x) if k % 5 == 4 else Vectors.sparse(SIZE, np.flatnonzero(x), x[x != 0]), y.tolist())
        for k, (x, y) in enumerate(zip(X, Y, strict=True))
    ]
    return spark.createDataFrame(rows, ["id", "features", "label"]).coalesce(1).cache()


def train_locally(model, x, y, optimizer, steps):
    for _ in range(steps):
        model.zero_grad_parameters()
        model.backward(x, MSE.backward(model.forward(x), y))
        optimizer.step(model)
    return model


def outputs(df):
    return np.array([row.prediction for row in df.orderBy("id").collect()])


def assert_same_weights(model, other):
    for mine, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)


@pytest.mark.parametrize(("kind", "options"), [(sdc.SparseLinear, {"virtual_workers": 3}), (sdc.Linear, {})])
def test_sparse_vectors_train_and_score_as_their_arrays_do(vectors, kind, options):
    model, arrays = kind(SIZE, 2), vectors.withColumn("features", vector_to_array("features"))
    run = fit(vectors, model, MSE, "features", "label", sdc.Adagrad(0.1), ROWS, 3, 2, validation=arrays, **options)
    dense = train_locally(sdc.Linear(SIZE, 2, True, None, None, *model.get_weights()), X, Y, sdc.Adagrad(0.1), 3)
    assert_same_weights(run.model, dense)
    assert run.model.grad_weight.shape == (2, SIZE)
    np.testing.assert_allclose(outputs(predict(vectors, run.model)), dense.forward(X), atol=1e-5)
    for loss in (run.history[-1]["validation_loss"], evaluate(vectors, MSE, model=run.model).loss):
        assert loss == pytest.approx(MSE.forward(dense.forward(X), Y), rel=1e-4)


def test_a_wide_linear_takes_the_sparse_path_on_any_number_of_workers(spark):
    """Dense, one Arrow batch of these rows would take a gigabyte."""
    size = 1 << 24
    df = spark.createDataFrame([(Vectors.sparse(size, {k: 1.0, size - 1: 2.0}), k % 2) for k in range(9)], ["x", "y"])
    model = sdc.Linear(size, 1, init_weight=np.zeros((1, size), np.float32))
    one, two = (fit(df, model, MSE, "x", "y", sdc.Adam(0.1), 4, 2, workers).model for workers in (1, 2))
    assert np.flatnonzero(one.weight).tolist() == [*range(9), size - 1]
    assert_same_weights(one, two)


def test_a_run_that_began_with_dense_vectors_goes_on_with_them(vectors, tmp_path):
    """Release 0.1.0 made every vector an array."""
    model, arrays = sdc.Linear(SIZE, 2), vectors.withColumn("features", vector_to_array("features"))
    fit(arrays, model, MSE, batch_size=8, epochs=1, checkpoint_dir=tmp_path / "dense")
    assert fit(vectors, model, MSE, batch_size=8, epochs=2, checkpoint_dir=tmp_path / "dense").resumed_steps == 3
    runs = [fit(vectors, model, MSE, batch_size=8, epochs=n, checkpoint_dir=tmp_path / "sparse") for n in (1, 2)]
    assert runs[1].resumed_steps == 3
    assert np.array_equal(runs[1].model.weight, fit(vectors, model, MSE, batch_size=8, epochs=2).model.weight)


def test_bags_of_a_vector_before_a_pytorch_module(vectors):
    bag, head = sdc.LookupTableSparse(SIZE, 3), torch.nn.Linear(3, 2)
    expected = head(torch.tensor(X @ bag.weight).float()).detach()
    np.testing.assert_allclose(outputs(predict(vectors, chain(bag, head))), expected, atol=1e-4)


def test_bad_vectors(spark, vectors):
    def run(second, model):
        df = spark.createDataFrame([(Vectors.sparse(3, {}), 0.0), (second, 0.0)], ["features", "label"])
        fit(df.coalesce(1), model, MSE)

    forged = Vectors.sparse(3, {1: 1.0})
    forged.indices[0] = 3
    for second, message in [
        (Vectors.dense(1, 2), r"features has size 2, expected 3 .*\(row 1 of partition 0\)"),
        (forged, r"features is a vector with the index 3, expected indices in 0..2 \(row 1 of"),
        (None, r"features is null, .*\(row 1 of"),
        (Vectors.sparse(3, {2: np.nan}), r"features\[2\] is NaN in row 1 of"),
    ]:
        with pytest.raises((ValueError, FloatingPointError), match=message):
            run(second, sdc.SparseLinear(3, 1))
    layers = sdc.LookupTableSparse(SIZE, 2), chain(sdc.Tanh(), sdc.Linear(SIZE, 2))
    with pytest.raises(TypeError, match=r"pass input_col=\['features', 'features'\]"):
        predict(vectors, chain(branches(sdc.ConcatTable, *layers), sdc.CAddTable()))
    mended = predict(vectors, chain(branches(sdc.ParallelTable, *layers), sdc.CAddTable()), ["features"] * 2)
    np.testing.assert_allclose(outputs(mended), X @ layers[0].weight + layers[1].forward(X), atol=1e-4)


def test_scalar_columns_need_no_array(spark):
    df = spark.range(9).selectExpr("*", "id % 3 + 1 user", "id % 2 + 1 item", "sin(id) x", "id > 4 flag", "cos(id) y")
    user, item, x, flag, y = np.array(df.drop("id").collect(), float).T
    towers = chain(branches(sdc.ParallelTable, sdc.LookupTable(3, 4), sdc.LookupTable(2, 4)), sdc.DotProduct())
    parts = branches(sdc.ParallelTable, towers, sdc.Linear(2, 3), sdc.Linear(1, 2), sdc.BatchNormalization(1))
    model, names = chain(parts, sdc.JoinTable(2), sdc.Linear(7, 1)), [["user", "item"], ["x", "flag"], "x", "x"]
    run = fit(df, model, MSE, names, "y", sdc.SGD(0.1), 9, 2, 2)

    parts.layers[0].add(sdc.Reshape([1]))
    inputs = [[user, item], np.column_stack([x, flag]), x[:, None], x[:, None]]
    assert_same_weights(run.model, train_locally(model, inputs, y[:, None], sdc.SGD(0.1), 2))
    np.testing.assert_allclose(outputs(predict(df, run.model, names)), model.evaluate().forward(inputs), atol=1e-5)
    with pytest.raises(ValueError, match=r"array\(x, flag\)\[1\] is null"):
        evaluate(df.withColumn("flag", sql.expr("nullif(id, 3)")), MSE, ["x", "flag"], "y", model=sdc.Linear(2, 1))


def test_scalar_columns_that_a_layer_takes_apart_stay_a_table(spark):
    df, towers = spark.sql("select 1 user, 2 item"), branches(sdc.ParallelTable, *[sdc.LookupTable(2, 1)] * 2)

    def around(wide):
        return chain(branches(sdc.ConcatTable, chain(towers, sdc.CMulTable()), wide), sdc.CAddTable())

    with pytest.raises(TypeError, match=r"^Linear: input is a table of 2.*JoinTable"):
        predict(df, around(sdc.Linear(2, 1)), ["user", "item"])
    assert predict(df, around(chain(sdc.JoinTable(2), sdc.Linear(2, 1))), ["user", "item"]).columns[-1] == "prediction"
