"""On Spark: runs that would give a wrong figure, the workers' warnings, and advice that is followed."""

import math
import warnings

import numpy as np
import pytest
from models import chain
from own_criteria import Quartic

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import CriterionEvaluator, evaluate, fit, predict, with_loss

Masked, NAN = sdc.TimeDistributedMaskCriterion, math.nan
FLAT = "features array<double>, label double"


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


@pytest.mark.parametrize(
    ("row", "workers", "message"),
    [
        (([0.0, NAN], 1.0), 2, r"NaN after epoch 1; features\[1\] is NaN in row 9 of partition 0; fill it"),
        (([0.0, 1.0], math.inf), 1, "infinite after epoch 1; label is inf in row 9 of partition 0; fill it"),
        (([1e308, 1e308], 1.0), 1, r"infinite after epoch 1; the model's output\[0\] is inf for row 9 of partition 0"),
    ],
)
def test_a_validation_loss_that_is_not_finite_names_its_row(spark, row, workers, message):
    rows = [([k / 9, 1.0], 1.0) for k in range(9)]
    train, valid = (spark.createDataFrame(data, FLAT).coalesce(1) for data in (rows, [*rows, row]))
    model = sdc.Linear(2, 1, init_weight=np.full((1, 2), 2.0))
    with pytest.raises(FloatingPointError, match=f"^fit: the validation loss is {message}"):
        fit(train, model, sdc.MSECriterion(), validation=valid, patience=2, num_workers=workers)


def test_a_run_in_which_nothing_counts_is_refused_with_the_cause(spark):
    df = spark.range(0, 4, 1, 1).selectExpr("array(array(id / 4)) features", "array(id % 2 + 1) label", "1 w")
    skipped, weightless = df.selectExpr("features", "array(-1) label", "w"), df.selectExpr("features", "label", "0 w")
    criterion = Masked(sdc.CrossEntropyCriterion())
    for train, valid, workers, message in [
        (df, skipped, 2, "no target of validation counts, .* the label -1"),
        (df, weightless, 1, "no target of validation counts, .*every row has the weight 0 in w"),
        (skipped, None, 1, "no target of the DataFrame counts"),
        (df.selectExpr("features", "label", "if(rand() > 2, 1, 0) w"), None, 2, "every row has the weight 0 in w"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(train, sdc.Linear(1, 2), criterion, validation=valid, weight_col="w", num_workers=workers)
    with pytest.warns(UserWarning, match="no target counts"), pytest.raises(ValueError, match="no target counts"):
        CriterionEvaluator(criterion, predictionCol="features").evaluate(skipped)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_row_of_weight_2_is_that_row_twice_in_a_tables_frequencies(spark, workers):
    table = sdc.LookupTable(3, 1, should_scale_grad_by_freq=True, mask_zero=True, init_weight=[[1.0], [2], [3]])
    rows = [([1, 3, 0], [9, 9, 0], 2), ([2, 1], [5, 7], 1)]
    model = sdc.TimeDistributed(table) if workers == 2 else chain(table)
    df = spark.createDataFrame(rows, ["features", "label", "w"])
    settings = {"optimizer": sdc.SGD(1), "epochs": 1, "num_workers": workers}
    run = fit(df, model, Masked(sdc.MSECriterion(), 0), weight_col="w", **settings)
    # Six targets, and each row of the table moves by 2 / 6 of the mean of its errors.
    np.testing.assert_allclose(run.model.get_weights()[0].ravel(), [1 + (8 + 8 + 6) / 9, 2 + 3 / 3, 3 + 6 / 3])


def test_small_row_weights_do_not_enlarge_a_tables_step(spark):
    table = sdc.LookupTable(1, 1, should_scale_grad_by_freq=True, init_weight=[[0.0]])
    df = spark.range(0, 1, 1, 1).selectExpr("1 features", "1 label", "0.001d w")
    run = fit(df, table, sdc.MSECriterion(), optimizer=sdc.SGD(0.25), epochs=1, weight_col="w")
    assert run.model.weight == pytest.approx(0.5)


def test_a_warning_from_all_workers_arrives_once(spark):
    class Noisy(Quartic):
        def forward(self, input, target):
            warnings.warn("from the user's code", stacklevel=1)
            return super().forward(input, target)

    df, margin = spark.range(0, 40, 1, 3).selectExpr("array(id / 40) features", "id % 2 label"), sdc.MarginCriterion()
    inflating = sdc.Linear(1, 2, init_bias=[5, 5])
    for call, start in [
        (lambda: fit(df, sdc.Linear(1, 1), margin, num_workers=2, batch_size=8), "MarginCriterion: the target has"),
        (lambda: evaluate(df, margin, "features"), "MarginCriterion: the target has"),
        (lambda: with_loss(df, margin, "features").collect(), "MarginCriterion: the target has"),
        (lambda: fit(df, inflating, sdc.ClassNLLCriterion(index_base=0)), "ClassNLLCriterion: the loss is negative"),
        (lambda: evaluate(df, Noisy(), "features", "features"), "from the user's code"),
    ]:
        assert [message[: len(start)] for message in warnings_of(call)] == [start]


def test_zeros_in_a_ragged_column_warn_though_each_batch_looks_padded(spark):
    def table(length):
        steps = f"transform(sequence(0, {length}), k -> double(k))"
        return spark.range(0, 2, 1, 2).selectExpr(f"{steps} prediction", f"{steps} label")

    ragged, criterion = table("id + 1"), Masked(sdc.MSECriterion())
    model, roles = sdc.LookupTable(3, 1, index_base=0), ("prediction", "label")
    for call in (
        lambda: evaluate(ragged, sdc.MultiCriterion().add(criterion)),
        lambda: with_loss(ragged.coalesce(1), criterion).collect(),
        lambda: fit(table(2), model, criterion, *roles, batch_size=1, validation=ragged),
    ):
        assert ["padding_value=float('nan')" in message for message in warnings_of(call)] == [True]
    assert warnings_of(lambda: evaluate(table(2), criterion)) == []


def test_null_targets_point_to_nan_padding_which_takes_them(spark):
    rows = [([1.0, 2, 3.0], [1, None, 5]), ([1.0], [0])]
    df = spark.createDataFrame([([*map(float, x)], y) for x, y in rows], "prediction array<double>, label array<int>")
    with pytest.raises(ValueError, match=r"label\[1\] is null, .*padding_value=float\('nan'\)"):
        evaluate(df, sdc.MSECriterion())
    with pytest.raises(ValueError, match=r"label\[1\] is null, .*filter such rows out \(row"):
        evaluate(df, sdc.CosineDistanceCriterion())
    criterion = Masked(sdc.MSECriterion(), NAN)
    assert evaluate(df, criterion).loss == pytest.approx(5 / 3)
    assert [row.loss for row in with_loss(df, criterion).collect()] == [2, 1]
    run = fit(df, sdc.LookupTable(3, 1, init_weight=[[1.0], [2], [3]]), criterion, "prediction", epochs=1)
    assert run.history[0]["loss"] == pytest.approx(5 / 3)


def test_the_model_is_blamed_for_its_output_and_pooling_mends_it(spark):
    df = spark.createDataFrame([([1, 2, 1], 1), ([3], 2)], ["features", "label"]).coalesce(1)
    table, even = sdc.LookupTable(3, 2), df.selectExpr("slice(features, 1, 1) features", "label - 1 label")
    for data, model, criterion, message in [
        (even, sdc.Linear(1, 1, init_weight=[[9]], init_bias=[0]), sdc.BCECriterion(), r"output\[0\] is \d+, exp"),
        (even, sdc.Linear(1, 3), sdc.MSECriterion(), r"output has shape \(2, 3\) and label \(2,\), .*last layer"),
        (df, table, sdc.CrossEntropyCriterion(), r"output has shape \(2, time, 2\) .*pool over .*Mean\(2\)"),
    ]:
        with pytest.raises(ValueError, match=f"Criterion: the model's {message}") as error:
            fit(data, model, criterion)
        assert "features" not in str(error.value)
    model = chain(table, sdc.Mean(2), sdc.Linear(2, 2))
    run = fit(df, model, sdc.CrossEntropyCriterion(), optimizer=sdc.Adam(0.2), epochs=30)
    assert [np.argmax(row.prediction) + 1 for row in predict(df, run.model).collect()] == [1, 2]


@pytest.mark.parametrize(
    ("criterion", "rows", "message"),
    [
        (sdc.CrossEntropyCriterion(), [[0.9, 0.1], [0.2, 0.8]], "reads logits; .*logProbAsInput=False"),
        (sdc.CrossEntropyCriterion(), [[0.9, 0.1], [0.2, 0.5]], None),
        (sdc.ClassNLLCriterion(), [[0.9, 0.1], [0.2, 0.8]], "reads log-probabilities"),
        (sdc.ClassNLLCriterion(), [[-0.9, -0.1], [2.0, -0.8]], "positive scores"),
        (sdc.ClassNLLCriterion(logProbAsInput=False), [[0.9, 0.1], [-2.0, 0.8]], r"outside \[0, 1\]"),
        (sdc.BCEWithLogitsCriterion(), [[0.9], [0.2]], "use BCECriterion"),
        (sdc.BCEWithLogitsCriterion(), [[0.9], [-0.2]], None),
    ],
)
def test_scores_of_the_wrong_kind_in_every_partition(spark, criterion, rows, message):
    first, second = (f"array{tuple(row)}".replace(",)", ")") for row in rows)
    df = spark.range(0, 2, 1, 2).selectExpr(f"if(id = 0, {first}, {second}) prediction", "1 label")
    if message is None:
        assert warnings_of(lambda: evaluate(df, criterion)) == []
    else:
        with pytest.warns(UserWarning, match=f"^evaluate: prediction .*{message}"):
            evaluate(df, criterion)
