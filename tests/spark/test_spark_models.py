"""Models with tables, pooling and regularisers under `fit` and `predict`, against the same model run locally."""

import copy
import math

import numpy as np
import pytest
from criterion_records import RECORDS
from models import branches, chain

import sparkdl_criteria as sdc
from sparkdl_criteria.core.tables import map_arrays
from sparkdl_criteria.spark import evaluate, fit, predict


def frame(spark, **columns):
    rows = [tuple(value.tolist() for value in row) for row in zip(*columns.values(), strict=True)]
    return spark.createDataFrame(rows, list(columns))


def in_float64(model):
    model.set_weights([weight.astype(np.float64) for weight in model.reset(seed=0).get_weights()])
    return model


def assert_trains_as_it_does_locally(df, model, criterion, x, y, steps=2, **options):
    local, optimizer = copy.deepcopy(model), sdc.SGD(0.1)
    for _ in range(steps):
        local.zero_grad_parameters()
        local.backward(x, criterion.backward(local.forward(x), y))
        optimizer.step(local)
    run = fit(df, model, criterion, optimizer=optimizer, epochs=steps, num_workers=2, progress=False, **options)
    assert any((mine != before).any() for mine, before in zip(local.get_weights(), model.get_weights(), strict=True))
    for mine, expected in zip(run.model.get_weights(), local.get_weights(), strict=True):
        np.testing.assert_allclose(mine, expected, rtol=1e-9, atol=1e-12)
    return run.model


def unchanged_at_first(shape):
    size = math.prod(shape)
    linear = sdc.Linear(size, size, init_weight=np.eye(size), init_bias=np.zeros(size))
    return chain(sdc.Reshape([size], True), linear, sdc.Reshape(shape, True))


@pytest.mark.parametrize("name", RECORDS)
def test_every_criterion_trains_with_row_weights(spark, rng, name):
    batch, weights = RECORDS[name].sample(rng, 12), rng.integers(0, 3, 12)
    sides = [side if isinstance(side, list) else [] if side is None else [side] for side in batch]
    named = [{f"{letter}{k}": array for k, array in enumerate(side)} for letter, side in zip("xy", sides, strict=True)]
    x, y = (
        list(names) if isinstance(side, list) else next(iter(names), None)
        for names, side in zip(named, batch, strict=True)
    )
    towers = [unchanged_at_first(array.shape[1:]) for array in sides[0]]
    model = branches(sdc.ParallelTable, *towers) if isinstance(x, list) else towers[0]
    df, roles = frame(spark, **named[0], **named[1], w=weights), {"input_col": x, "target_col": y, "weight_col": "w"}
    repeated = map_arrays(lambda array: np.repeat(array, weights, axis=0), batch)
    assert_trains_as_it_does_locally(df, model, RECORDS[name].criterion, *repeated, 1, **roles)


def test_a_pooling_pair_stays_linked_on_the_workers(spark, rng):
    pool = sdc.SpatialMaxPooling(3, 3, 2, 2, 1, 1)
    coarse = chain(
        pool, sdc.SpatialConvolution(2, 2, 1, 1, wRegularizer=sdc.L2Regularizer(0.3)), sdc.SpatialMaxUnpooling(pool)
    )
    model = chain(sdc.SpatialConvolution(1, 2, 3, 3, 1, 1, 1, 1), branches(sdc.ConcatTable, sdc.Identity(), coarse))
    model = in_float64(model.add(sdc.JoinTable(1, 3)))
    x, y = rng.standard_normal((9, 1, 5, 6)), rng.integers(1, 5, (9, 5, 6))
    df = frame(spark, features=x, label=y)
    trained = assert_trains_as_it_does_locally(df, model, sdc.SpatialCrossEntropyCriterion(), x, y)
    np.testing.assert_allclose(
        [row.prediction for row in predict(df, trained).collect()], trained.forward(x), atol=1e-12
    )


def test_an_unpooling_without_its_pooling_is_refused(spark):
    (pool := sdc.SpatialMaxPooling(1, 1, 1, 1)).forward(np.ones((1, 1, 1, 1)))
    model = chain(sdc.SpatialConvolution(1, 1, 1, 1), sdc.SpatialMaxUnpooling(pool))
    with pytest.raises(ValueError, match="put that very object earlier in the same model$"):
        fit(frame(spark, features=np.ones((1, 1, 1, 1))), model, sdc.L1Cost(), target_col=None)


def test_two_towers_over_one_table_with_every_option(spark, rng):
    table = sdc.LookupTable(9, 3, 2, 1.2, 3, True, sdc.L1L2Regularizer(0.01, 0.1), scale_w=0.7)
    model, criterion = in_float64(branches(sdc.ParallelTable, table, table)), sdc.CosineEmbeddingCriterion()
    (a, b), y = rng.integers(1, 8, (2, 15)), rng.choice([-1, 1], 15)
    df = frame(spark, a=a, b=b, label=y)
    trained = assert_trains_as_it_does_locally(df, model, criterion, [a, b], y, 3, input_col=["a", "b"])
    scored = predict(df, trained, ["a", "b"], ["u", "v"])
    assert evaluate(scored, criterion, ["u", "v"]).loss == pytest.approx(criterion.forward(trained.forward([a, b]), y))
    with pytest.raises(TypeError, match="expected a list of 2 names"):
        predict(df, trained, ["a", "b"])
    with pytest.raises(TypeError, match="pass a list as input_col"):
        fit(df, model, criterion, "a")
    with pytest.raises(ValueError, match=r"^LookupTable: b is 0, expected an id in 1\.\.9.*\(row 1 of partition 0\)"):
        fit(
            spark.createDataFrame([(1, 1, 1), (1, 0, 1)], df.columns).coalesce(1).selectExpr("*"),
            model,
            criterion,
            ["a", "b"],
        )


def test_short_sequences_pool_to_nothing_in_any_partition(spark):
    df = spark.createDataFrame([([[1.0]],), ([[1.0], [3.0], [2.0]],), ([[5.0]],)], ["features"])
    for data in (df, df.coalesce(1)):
        assert [row.prediction for row in predict(data, sdc.TemporalMaxPooling(2, 1)).collect()] == [[], [[3], [3]], []]
