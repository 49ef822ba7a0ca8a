"""Everyday models of built-in layers on DataFrames."""

import numpy as np
from models import branches, chain

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import fit, predict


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
