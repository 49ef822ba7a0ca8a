"""CRFCriterion and CTCCriterion on ragged rows: in the step loop, and on real Spark."""

import copy
import math

import numpy as np
import pytest
from models import chain
from replica import Halt, Listener, bits, new_plan
from replica import train as train_on_sentences
from threaded_fit import train

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import evaluate, fit, predict
from sparkdl_criteria.training.plan import Plan

ROWS, STEPS = 14, 3
SCHEMA = "features array<array<double>>, label array<int>, weight double"


def in_float64(trainable):
    trainable.set_weights([weight.astype(np.float64) for weight in trainable.reset(seed=0).get_weights()])
    return trainable


@pytest.fixture(params=["crf", "ctc"])
def task(request, rng):
    """A model, a criterion and weighted rows. Some are empty, and neighbours are often equally long."""
    frames = np.array([0, 0, 4, 4, 4, 1, 7, 7, 3, 0, 5, 5, 2, 6])
    if request.param == "crf":
        criterion, lengths, first = in_float64(sdc.CRFCriterion(3, tags=["O", "B-A", "I-A"])), frames, 1
    else:
        criterion, lengths, first = sdc.CTCCriterion(), np.array([0, 0, 2, 0, 0, 1, 1, 3, 2, 0, 2, 2, 1, 0]), 2
    x = sdc.Sequences(rng.standard_normal((frames.sum(), 2)), frames)
    y = sdc.Sequences(rng.integers(first, 4, lengths.sum()), lengths)
    return in_float64(sdc.Linear(2, 3)), criterion, (x, y, np.arange(ROWS) % 3.0)


def trained_locally(model, criterion, data):
    """The weights of both after full-batch SGD, with each row repeated by its weight."""
    (model, criterion), optimizer = copy.deepcopy((model, criterion)), sdc.SGD(0.5)
    rows = np.repeat(np.arange(ROWS), data[2].astype(int))
    x, y = (sdc.Sequences.from_list([column[k] for k in rows]) for column in data[:2])
    for _ in range(STEPS):
        model.zero_grad_parameters(), criterion.zero_grad_parameters()
        model.backward(x, criterion.backward(model.forward(x), y))
        optimizer.step([model, criterion])
    return model.get_weights() + criterion.get_weights()


def assert_has_weights(trained, expected):
    for mine, other in zip(trained.model.get_weights() + trained.criterion.get_weights(), expected, strict=True):
        assert other.any()
        np.testing.assert_allclose(mine, other, 0, 1e-12)


@pytest.mark.parametrize(
    ("workers", "ranks"),
    [(1, [0] * ROWS), (2, [1] * ROWS), (3, [0] * 2 + [2] * 12), (3, [0, 1] + [2] * 3 + [1] * 9)],
    ids=["one", "one-idle", "only-empty-sequences", "one-rectangular"],
)
def test_workers_give_the_weights_of_one_process(task, workers, ranks):
    model, criterion, data = task
    plan, expected = Plan(model, criterion, sdc.SGD(0.5), ROWS, STEPS, 0, math.inf), trained_locally(*task)
    for replica, _ in train(plan, data, ranks, workers, validation=data):
        assert_has_weights(replica, expected)


def test_a_checkpoint_holds_the_transitions(tmp_path):
    def plan(folder=None):
        return new_plan(folder)._replace(criterion=in_float64(sdc.CRFCriterion(3)))

    train_on_sentences(whole := plan())
    with pytest.raises(Halt):
        train_on_sentences(plan(tmp_path), listener=Listener(halt_at=7))
    train_on_sentences(resumed := plan(tmp_path), listener=(listener := Listener()))
    assert 1 not in listener.steps
    assert whole.criterion.get_weights()[0].any()
    assert bits(resumed.model) + bits(resumed.criterion) == bits(whole.model) + bits(whole.criterion)


def frame(spark, data):
    """The first partition has only empty sequences, and the second only equally long inputs."""
    rows = [tuple(value.tolist() for value in row) for row in zip(*data, strict=True)]
    return spark.createDataFrame(
        spark.sparkContext.parallelize([rows[:2], rows[2:5], rows[5:]], 3).flatMap(list), SCHEMA
    )


def test_evaluate_and_predict(spark, task):
    model, criterion, (x, y, weights) = task
    df, scores = frame(spark, task[2]), model.forward(x)
    expected = criterion.totals(scores, y, sample_weights=weights).loss
    assert evaluate(df, criterion, model=model, weight_col="weight").loss == pytest.approx(expected, rel=1e-12)
    predicted = predict(df, model, criterion=criterion)
    assert predicted.schema["prediction"].dataType.simpleString() == "array<bigint>"
    assert [row.prediction for row in predicted.collect()] == [row.tolist() for row in criterion.decode(scores)]


@pytest.mark.slow
def test_fit(spark, task):
    model, criterion, data = task
    options = {"optimizer": sdc.SGD(0.5), "epochs": STEPS, "weight_col": "weight", "num_workers": 3, "progress": False}
    assert_has_weights(fit(frame(spark, data), model, criterion, **options), trained_locally(*task))


@pytest.mark.slow
def test_errors_name_the_row(spark):
    rows = [([[0.0, 0.0]] * 3, [2, 2], 1.0), ([[0.0, 0.0]] * 2, [2, 2], 1.0), ([[0.0, math.nan]], [2], 1.0)]
    df, criterion = spark.createDataFrame(rows, SCHEMA).coalesce(1), sdc.CTCCriterion()
    with pytest.raises(ValueError, match=r"the length of features is 2, expected at least 3 .*row 1 of partition 0"):
        evaluate(df, criterion, "features")
    with pytest.raises(ValueError, match=r"the length of the model's output is 2, .*zero_infinity.*row 1 of "):
        fit(df, chain(sdc.Linear(2, 2)), criterion, num_workers=2, progress=False)
    with pytest.raises(Exception, match=r"the model's output\[0, 1\] is nan, .*row 2 of partition 0"):
        predict(df, sdc.Identity(), criterion=criterion).collect()
