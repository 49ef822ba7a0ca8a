"""`evaluate` and `predict` on real Spark."""

import decimal
import math
import os

import numpy as np
import pytest
import threadpoolctl
from criterion_records import RECORDS
from numba.core import event
from own_criteria import Broken, Quartic, Undeclared
from pyspark.errors import PythonException
from pyspark.ml.linalg import Vectors

import sparkdl_criteria as sdc
from sparkdl_criteria.criteria.engine.base import Decoder
from sparkdl_criteria.spark import evaluate, predict, with_loss

MASKED = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion([0.5, 2, 1]))
SEQUENCES = "prediction array<array<double>>, label array<int>"


def sequences(rng, lengths, dtype=np.float64):
    x = sdc.Sequences(rng.standard_normal((sum(lengths), 3)).astype(dtype), lengths)
    return x, sdc.Sequences(rng.integers(1, 4, sum(lengths)), lengths)


def rows(*columns):
    return [tuple(cell.tolist() for cell in row) for row in zip(*columns, strict=True)]


@pytest.mark.parametrize(("dtype", "kind", "rel"), [(np.float32, "float", 1e-6), (np.float64, "double", 1e-12)])
def test_partitions_change_nothing(spark, rng, dtype, kind, rel):
    x, y = sequences(rng, rng.integers(0, 9, 60), dtype)
    df, expected = spark.createDataFrame(rows(x, y), SEQUENCES.replace("double", kind)), MASKED.totals(x, y)
    for partitions in (1, 2, 7):
        result = evaluate(df.repartition(partitions), MASKED)
        assert (result.loss, result.rows) == (pytest.approx(expected.loss, rel=rel), 60)
        np.testing.assert_allclose(result.per_step, expected.per_step, rtol=rel)
    assert [step.count for step in result.per_step] == [(x.lengths > step).sum() for step in range(8)]


def test_uneven_and_empty_partitions(spark):
    df = spark.range(0, 400, 1, 4).where("id = 100 or id > 300").selectExpr("array(if(id = 100, -400, 0)) p", "1 y")
    result = evaluate(df, sdc.ClassNLLCriterion(), "p", "y")
    assert (result.loss, result.rows, result.per_step) == (4, 100, [])
    nothing = evaluate(df.where("false"), sdc.ClassNLLCriterion(), "p", "y")
    assert (nothing.loss, nothing.rows) == (0, 0)


def test_ragged_rows_equal_padded_ones(spark, rng):
    x, y = sequences(rng, [0, 1, 5])
    ragged = evaluate(spark.createDataFrame(rows(x, y), SEQUENCES), MASKED)
    padded = evaluate(spark.createDataFrame(rows(x.to_padded(np.nan), y.to_padded()), SEQUENCES), MASKED)
    assert ragged.loss == pytest.approx(padded.loss, rel=1e-12)


@pytest.mark.parametrize("criterion", [sdc.MSECriterion(), Quartic()], ids=["built-in", "own"])
def test_a_row_weight_counts_as_repeats(spark, rng, criterion):
    x, y, weights = *rng.standard_normal((2, 20, 3)), rng.integers(0, 4, 20)
    result = evaluate(
        spark.createDataFrame(rows(x, y, weights), ["prediction", "label", "w"]), criterion, weight_col="w"
    )
    assert result.loss == pytest.approx(criterion.forward(x.repeat(weights, 0), y.repeat(weights, 0)), rel=1e-12)


def test_columns_as_people_have_them(spark):
    data = [
        (Vectors.dense([1, 2]), [decimal.Decimal("0.5"), decimal.Decimal(2)], ([True, False],)),
        (Vectors.sparse(2, {1: 3}), [decimal.Decimal(0), decimal.Decimal(1)], ([False, True],)),
    ]
    df = spark.createDataFrame(data, ["my.vector", "a `b`", "nest"])
    assert evaluate(df, sdc.MSECriterion(), "My.Vector", "a `b`").loss == 4.25 / 4
    assert evaluate(df, sdc.MSECriterion(), "my.vector", "nest._1").loss == 2
    result = predict(df, sdc.Linear(2, 1, False, init_weight=[[1, 10]]), "my.vector", "out.put")
    assert result.columns == [*df.columns, "out.put"]
    assert [tuple(row) for row in result.collect()] == [(*data[0], [21]), (*data[1], [30])]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (([[0.0] * 3] * 2, [1, 4]), r"CrossEntropyCriterion: label\[1\] is 4, expected a label in 1\.\.3"),
        (([[0.0] * 3] * 2, [1, None]), r"evaluate: label\[1\] is null, expected a label in 1\.\.3; .*"),
        ((None, [1]), "evaluate: prediction is null, expected an array; .*"),
        (([[0.0] * 3, [0.0]], [1, 1]), r"evaluate: prediction\[1\] has length 1, expected 3 .*"),
        (([[0.0] * 3] * 2, [1]), r"TimeDistributedMaskCriterion: the length of label is 1, expected 2 like the input"),
    ],
)
def test_a_bad_row_gets_one_line_that_names_it(spark, row, message):
    df = spark.createDataFrame([([[0.0] * 3], [1])] * 9 + [row], SEQUENCES).coalesce(1)
    with pytest.raises(ValueError, match=rf"^{message} \(row 9 of partition 0\)$"):
        evaluate(df, MASKED)


def test_mistakes_that_the_driver_can_see(spark):
    df, mse = spark.createDataFrame([(1.0, 2.0, "a")], ["prediction", "label", "text"]), sdc.MSECriterion()
    for call, message in [
        (lambda: evaluate(df, mse, "nope"), r"input_col is 'nope'.*\['prediction', 'label', 'text'\]"),
        (lambda: evaluate(df, mse, "text"), "column 'text' is string"),
        (lambda: evaluate(df, Undeclared()), "does not say whether it averages"),
        (lambda: evaluate([1], mse), "expected a Spark DataFrame"),
        (lambda: predict(df, sdc.ReLU(), "label"), "already a column 'prediction'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_an_error_in_the_users_code_is_one_line_with_its_place(spark):
    with pytest.raises(RuntimeError, match=r"^evaluate: a worker raised KeyError: .*own_criteria.py, line \d+\)$"):
        evaluate(spark.range(3), Broken(), "id", "id")


def test_a_task_uses_its_own_cores_and_a_second_compiles_nothing(spark):
    class Probe(Quartic):
        def forward(self, input, target):
            blas = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
            with event.install_recorder("numba:run_pass") as passes:
                sdc.MSECriterion().forward([1.0], [2.0])
            return sdc.get_num_threads() * max(blas, default=1) + len(passes.buffer)

    assert [evaluate(spark.range(0, 1, 1, 1), Probe(), "id", "id").loss for _ in range(2)][1] == 1


def test_predict_gives_each_row_what_it_gets_alone(spark, rng):
    model = sdc.Sequential().add(sdc.LookupTable(9, 4, max_norm=1)).add(sdc.Dropout())
    model.add(sdc.TemporalConvolution(4, 2, 3, same_length=True)).add(sdc.LogSoftMax())
    ids = [rng.integers(1, 10, length).tolist() for length in [0, 1, 5, 40_000, 2, 2, 0, 3] + [0] * 20]
    result = predict(spark.createDataFrame(enumerate(ids), "id int, features array<int>"), model)
    assert (result.dtypes[-1], model.is_training()) == (("prediction", "array<array<float>>"), True)
    collected = result.collect()
    assert [row.features for row in collected] == ids
    for row in collected:
        np.testing.assert_allclose(
            np.reshape(row.prediction, (-1, 2)), model.evaluate().forward(row.features), atol=1e-6
        )


def test_predict_uses_a_criterion_that_can_only_decode(spark, rng):
    class Greedy(Decoder):
        """The best class of each vector. As in CTC, a sequence then loses its steps of class 1."""

        size_average = True
        forward = backward = None

        def decode(self, input):
            if isinstance(input, np.ndarray) and input.ndim < 3:
                return 1 + (input.argmax(-1) if input.ndim == 2 else input > 0)
            labels = (1 + steps.argmax(-1) for steps in input)
            return sdc.Sequences.from_list([row[row > 1] for row in labels])

    def decoded(x, schema, criterion, **options):
        df = spark.createDataFrame(rows(x), f"features {schema}").coalesce(1)
        result = predict(df, sdc.Identity(), criterion=criterion, **options)
        return result.dtypes[-1][1], [row.prediction for row in result.collect()]

    # Arrow batches of seven rows: of different lengths, of one length, and empty.
    x, _ = sequences(rng, [0, 1, 5, 2, 3, 1, 4] + [2] * 7 + [0] * 7)
    expected = "array<bigint>", [labels.tolist() for labels in Greedy().decode(x)]
    for criterion in (Greedy(), sdc.MultiCriterion().add(Greedy()).add(sdc.L1Cost())):
        assert decoded(x, "array<array<double>>", criterion) == expected
    assert decoded(np.eye(3), "array<double>", Greedy()) == ("bigint", [1, 2, 3])
    assert decoded(np.array([-1.0, 1.0]), "double", Greedy()) == ("bigint", [1, 2])
    for options in ({"top_k": 1}, {"score_col": "score"}):
        with pytest.raises(ValueError, match="Greedy gives only the likeliest labels"):
            decoded(np.eye(3), "array<double>", Greedy(), **options)


def test_predict_names_a_bad_id(spark):
    with pytest.raises(PythonException, match=r"LookupTable: id is 0, expected an id in 1\.\.12.*row 0 of partition 0"):
        predict(spark.range(0, 1, 1, 1), sdc.LookupTable(12, 2), "id").collect()


def test_a_vector_of_the_wrong_length_is_named(spark):
    df = spark.createDataFrame([([1.0, 2.0], 1), ([1.0, 2.0, 3.0], 1)], ["prediction", "label"]).coalesce(1)
    with pytest.raises(ValueError, match="prediction has length 2 in row 0 of partition 0 and 3 in row 1 "):
        evaluate(df, sdc.CrossEntropyCriterion())


@pytest.mark.parametrize("name", [name for name, record in RECORDS.items() if not record.criterion._compares_samples])
def test_every_criterion_with_weights_groups_and_row_losses(spark, rng, name):
    criterion, batch, weights = RECORDS[name].criterion, RECORDS[name].sample(rng, 20), rng.integers(0, 3, 20)
    sides = [side if isinstance(side, list) else [] if side is None else [side] for side in batch]
    names = [[f"{letter}{k}" for k in range(len(side))] for letter, side in zip("xy", sides, strict=True)]
    roles = [
        cols if isinstance(side, list) else next(iter(cols), None) for cols, side in zip(names, batch, strict=True)
    ]
    groups = np.arange(20) % 3
    df = spark.createDataFrame(rows(*sides[0], *sides[1], weights, groups), [*names[0], *names[1], "w", "g"])
    scored = with_loss(df, criterion, *roles)
    np.testing.assert_allclose([row.loss for row in scored.collect()], criterion.sample_losses(*batch), rtol=1e-12)
    result = evaluate(df, criterion, *roles, "w", by="g")
    assert result.loss == pytest.approx(criterion.totals(*batch, sample_weights=weights).loss, rel=1e-12)
    for group in range(3):
        expected = criterion.totals(*batch, sample_weights=weights * (groups == group)).loss
        assert result.groups[group].loss == pytest.approx(expected, rel=1e-12)


def test_a_table_of_tables_takes_nested_lists_of_columns(spark):
    df = spark.createDataFrame([(3.0, 1.0, -1, 5.0)], ["a", "b", "y", "c"])
    criterion = sdc.ParallelCriterion().add(sdc.MarginRankingCriterion()).add(sdc.MSECriterion())
    assert evaluate(df, criterion, [["a", "b"], "c"], ["y", "b"]).loss == 3 + 16


def test_groups_of_ragged_rows_with_null_and_nan_keys(spark, rng):
    x, y = sequences(rng, rng.integers(0, 9, 40))
    keys = [[None, math.nan, 1.5, 2.0][k % 4] for k in range(40)]
    df = spark.createDataFrame(
        [(*row, key) for row, key in zip(rows(x, y), keys, strict=True)], f"{SEQUENCES}, key double"
    )
    groups = evaluate(df, MASKED, by="key").groups
    assert [group.loss for group in groups.values()] == sorted((group.loss for group in groups.values()), reverse=True)
    assert len(groups) == 4
    for k, key in enumerate(keys[:4]):
        expected = sum(MASKED.totals(x[row][None], y[row][None]) for row in range(k, 40, 4))
        assert (groups[key].loss, groups[key].rows) == (pytest.approx(expected.loss, rel=1e-12), 10)
        np.testing.assert_allclose(groups[key].per_step, expected.per_step, rtol=1e-12)
    losses = [row.loss for row in with_loss(df, MASKED).collect()]
    np.testing.assert_allclose(
        losses, [MASKED.forward(a[None], b[None]) for a, b in zip(x, y, strict=True)], rtol=1e-12
    )


@pytest.mark.skipif(os.environ["NUMBA_ENABLE_CUDASIM"] != "1", reason="The workers use numba's simulator.")
def test_on_a_gpu_in_local_mode(spark):
    rows = [([[1.0, 2.0], [0.0, 3.0]], [1, 2], 2.0, "a"), ([[4.0, 1.0]], [2], 1.0, "b"), ([], [], 1.0, "a")]
    df = spark.createDataFrame(rows, "prediction array<array<float>>, label array<int>, w double, k string").coalesce(1)
    criterion = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion([1, 3]))
    ours, expected = (evaluate(df, criterion, weight_col="w", by="k", device=device) for device in ("cuda", "cpu"))
    for key in "ab":
        np.testing.assert_allclose(ours.groups[key].per_step, expected.groups[key].per_step, 1e-6)
    with pytest.raises(ValueError, match=r"label\[1\] is 3.*row 0"):
        evaluate(df.selectExpr("prediction", "transform(label, y -> 2 * y - 1) label"), criterion, device="cuda")
    with pytest.raises(TypeError, match="BCECriterion runs only on the CPU; pass device='cpu'"):
        evaluate(df, sdc.BCECriterion(), device="cuda")
    with pytest.raises(ValueError, match="device is 'cuda:1', expected 'cpu' or 'cuda'"):
        evaluate(df, criterion, device="cuda:1")
