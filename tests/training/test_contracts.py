"""What the step loop promises to layers and criteria: a collective, a step on every worker, and saved buffers."""

import copy
import math

import numpy as np
import pytest
from centre import centred_model, pytorch_state, state_of
from criterion_records import RECORDS
from models import branches, chain
from own_criteria import Quartic
from replica import Halt, Listener, bits, in_threads, queued, untimed
from threaded_fit import batch_rows, stored, train

import sparkdl_criteria as sdc
from sparkdl_criteria.core.parameter import Buffer
from sparkdl_criteria.core.tables import leaves, map_arrays
from sparkdl_criteria.io.fingerprint import describe
from sparkdl_criteria.training.checkpoints import Checkpointing
from sparkdl_criteria.training.loop import Replica
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.stopping import Stopping

X, Y = np.random.default_rng(0).standard_normal((11, 2)), np.random.default_rng(1).standard_normal((11, 1))


def centred_plan(epochs=2, **settings):
    return Plan(centred_model(), sdc.MSECriterion(), sdc.SGD(0.3), 3, epochs, 0, math.inf, **settings)


def batches(epochs):
    return batch_rows(len(X), 3, epochs)


def assert_state(model, epochs):
    expected = pytorch_state([(X[rows], Y[rows]) for rows in batches(epochs)], 0.3)
    for mine, theirs in zip(state_of(model), expected, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=1e-12)


def state_bits(plan):
    return [array.value.tobytes() for array in plan.state()]


@pytest.mark.parametrize(("workers", "holders"), [(1, 1), (2, 2), (3, 3), (2, 1), (3, 2)])
def test_a_layer_sees_the_global_batch_on_any_number_of_workers(workers, holders):
    """With fewer holders than workers, the first worker has no rows in the whole run."""
    ranks = workers - 1 - np.arange(len(X)) // 4 % holders
    assert workers == 1 or any(len(set(ranks[rows])) < workers for rows in batches(2))
    first, *others = [plan for plan, _ in train(centred_plan(), (X, Y), ranks, workers, validation=(X, Y))]
    assert_state(first.model, 2)
    assert [state_bits(plan) for plan in others] == [state_bits(first)] * (workers - 1)


def test_a_buffer_is_restored_from_a_checkpoint(tmp_path):
    plan = centred_plan(checkpointing=Checkpointing(str(tmp_path), 0, describe(model=centred_model())))
    with pytest.raises(Halt):
        train(plan, (X, Y), [0] * len(X), 1, listener=lambda: Listener(7))
    for resumed, outcome in train(plan, (X, Y), np.arange(len(X)) % 2, 2):
        assert outcome.resumed_steps == 6
        assert_state(resumed.model, 2)


def test_keep_best_returns_the_buffer_of_the_best_epoch_also_from_a_checkpoint(tmp_path):
    saving = Checkpointing(str(tmp_path), 0, describe(model=centred_model()))
    plan = centred_plan(4, checkpointing=saving, stopping=Stopping(keep_best=True))
    for resumed_steps in (0, 16):
        (best, outcome), _ = train(plan, (X, Y), np.arange(len(X)) % 2, 2, validation=(X, -Y))
        epoch = 1 + np.argmin([record["validation_loss"] for record in outcome.history])
        assert (outcome.resumed_steps, epoch < 4) == (resumed_steps, True)
        assert_state(best.model, epoch)


class CountsCalls(Quartic):
    def __init__(self):
        self.calls = Buffer(np.zeros(()))

    def _local_buffers(self):
        return [self.calls]

    def forward(self, input, target):
        self.calls.value += 1
        return super().forward(input, target)


def test_a_criterions_buffer_is_restored_too(tmp_path):
    plan = centred_plan(checkpointing=Checkpointing(str(tmp_path), 0, {}))._replace(criterion=CountsCalls())
    for resumed_steps in (0, 8):
        [(trained, outcome)] = train(plan._replace(optimizer=sdc.SGD(0)), (X, Y), [0] * len(X), 1)
        assert (outcome.resumed_steps, trained.criterion.calls.value) == (resumed_steps, 8)


def assert_an_idle_worker_changes_nothing(model, criterion, data, batch_size=2):
    rows = len(leaves(data)[0])
    plan = Plan(model, criterion, sdc.Adam(0.1), batch_size, 1, 0, math.inf)
    [(alone, expected)] = train(plan, data, [0] * rows, 1)
    for trained, outcome in train(plan, data, [1] * rows, 2):
        assert bits(trained.model) + bits(trained.criterion) == bits(alone.model) + bits(alone.criterion)
        assert untimed(outcome.history) == untimed(expected.history)
    for _, outcome in train(plan, data, [1] * rows, 2, balanced=True):
        assert untimed(outcome.history) == [pytest.approx(record, rel=1e-5) for record in untimed(expected.history)]


@pytest.mark.filterwarnings("ignore:.*the loss is negative")
@pytest.mark.parametrize("name", RECORDS)
def test_every_criterion_takes_the_empty_batch(name, rng):
    criterion, (x, y) = RECORDS[name].criterion, RECORDS[name].sample(rng, 4)
    model = branches(sdc.ParallelTable, *(sdc.Identity() for _ in x)) if isinstance(x, list) else sdc.Identity()
    for weights in (None, np.arange(1.0, 5)):
        assert_an_idle_worker_changes_nothing(model, criterion, (x, y, weights))


@pytest.mark.parametrize(
    ("criterion", "input_shape", "target_shape"),
    [
        (sdc.MSECriterion(), (1,), ()),
        (sdc.MSECriterion(), (3, 1), (3,)),
        (sdc.CrossEntropyCriterion(), (3,), (1,)),
        (sdc.SpatialCrossEntropyCriterion(), (3, 2, 2), (1, 2, 2)),
        (sdc.TimeDistributedCriterion(sdc.MSECriterion(), True, 3), (2, 3), (2, 3)),
        (sdc.TimeDistributedCriterion(Quartic(), True), (2, 3), (2, 3)),
        (sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion()), (2, 3), (2, 1)),
        (sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion()), (1, 3), ()),
        (sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion()), (2, 3), (1, 2)),
        (sdc.TimeDistributedMaskCriterion(sdc.LinearCrossEntropyCriterion(3, 2)), (2, 3), (2,)),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, sdc.Criterion) else str(value),
)
def test_the_empty_batch_may_have_the_shapes_that_rows_may(criterion, input_shape, target_shape, rng):
    data = rng.random((4, *input_shape)), np.ones((4, *target_shape))
    assert_an_idle_worker_changes_nothing(sdc.Identity(), criterion, data)


def _after_linear(*layers):
    """The first layer has weights, so that the others must return a gradient."""
    return chain(sdc.Linear(4, 4), *layers)


def _unpooled(pool, unpooling):
    return _after_linear(pool, unpooling(pool))


def _embedded(*layers, **options):
    return chain(sdc.LookupTable(9, 4, **options), *layers)


IMAGE, VOLUME, STEPS, IDS, RAGGED_IDS, RAGGED_STEPS = (2, 4, 4), (2, 4, 4, 4), (5, 4), "ids", "ragged ids", "steps"
MODELS = {
    "activations": (_after_linear(sdc.ReLU(), sdc.Sigmoid(), sdc.Dropout(), sdc.LogSoftMax()), (4,)),
    "reshape": (_after_linear(sdc.Reshape([20]), sdc.Reshape([2, 10], True), sdc.Mean(3)), STEPS),
    "over time": (
        _embedded(sdc.UpSampling1D(2), sdc.Narrow(2, 2, -1), sdc.SoftMax(dimension=2), sdc.Max(2)),
        RAGGED_IDS,
    ),
    "last step": (_after_linear(sdc.LayerNormalization(4), sdc.Normalize(2), sdc.Select(2, -1)), RAGGED_STEPS),
    "decoder": (_after_linear(sdc.UpSampling2D([2, 2]), sdc.ResizeBilinear(3, 5), sdc.Transpose([(2, 4)])), IMAGE),
    "temporal pooling": (_after_linear(sdc.TemporalMaxPooling(2), sdc.TemporalMaxPooling(2)), STEPS),
    "dilated": (_after_linear(sdc.SpatialDilatedMaxPooling(2, 2, 1, 1, 0, 0, 2, 2)), IMAGE),
    "average": (_after_linear(sdc.SpatialAveragePooling(2, 2), sdc.SpatialAveragePooling(3, 3)), IMAGE),
    "adaptive": (_after_linear(sdc.SpatialAdaptiveMaxPooling(3, 3), sdc.SpatialAdaptiveAveragePooling(2, 2)), IMAGE),
    "global maximum": (_after_linear(sdc.SpatialAdaptiveMaxPooling(1, 1)), IMAGE),
    "unpooling": (_unpooled(sdc.SpatialMaxPooling(2, 2, 2, 2), sdc.SpatialMaxUnpooling), IMAGE),
    "volumetric unpooling": (_unpooled(sdc.VolumetricMaxPooling(2, 2, 2, 2, 2, 2), sdc.VolumetricMaxUnpooling), VOLUME),
    "volumetric average": (_after_linear(sdc.VolumetricAveragePooling(2, 2, 2, 1, 1, 1)), VOLUME),
    "convolution": (_after_linear(sdc.SpatialConvolution(2, 3, 3, 3, 1, 1, 1, 1)), IMAGE),
    "strided convolution": (_after_linear(sdc.SpatialConvolution(2, 40, 2, 2, 2, 2)), IMAGE),
    "1x1 convolution": (_after_linear(sdc.SpatialConvolution(2, 3, 1, 1)), IMAGE),
    "volumetric convolution": (_after_linear(sdc.VolumetricConvolution(2, 2, 3, 3, 3, 1, 1, 1, 1, 1, 1)), VOLUME),
    "temporal convolution": (_embedded(sdc.TemporalConvolution(4, 3, 3, same_length=True)), RAGGED_IDS),
    "shortening convolution": (_embedded(sdc.TemporalConvolution(4, 3, 2), sdc.Mean(2)), RAGGED_IDS),
    "embedding": (_embedded(max_norm=0.5, should_scale_grad_by_freq=True, padding_value=2), IDS),
    "masked embedding": (_embedded(sdc.TimeDistributed(sdc.Dropout()), sdc.Mean(2), mask_zero=True), RAGGED_IDS),
    "lstm": (_embedded(sdc.BiRecurrent(sdc.JoinTable(3)).add(sdc.LSTM(4, 2, 0.1))), RAGGED_IDS),
    "gru": (_after_linear(sdc.Recurrent().add(sdc.GRU(4, 3, 0.1))), RAGGED_STEPS),
    "time distributed": (_after_linear(sdc.TimeDistributed(chain(sdc.Reshape([2, 2]), sdc.Mean(2)))), RAGGED_STEPS),
    "branches": (_after_linear(branches(sdc.ConcatTable, sdc.Tanh(), sdc.Linear(4, 4)), sdc.CAddTable()), STEPS),
    "table": (chain(branches(sdc.ParallelTable, _embedded(), _after_linear()), sdc.JoinTable(3)), [IDS, STEPS]),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_layer_takes_the_empty_batch(name, rng):
    def rows(form):
        if isinstance(form, list):
            return list(map(rows, form))
        if form == RAGGED_IDS:
            return sdc.Sequences(rng.integers(1, 10, 14), [2, 5, 3, 4])
        if form == RAGGED_STEPS:
            return sdc.Sequences(rng.standard_normal((14, 4)), [2, 5, 3, 4])
        return rng.integers(1, 10, (4, 5)) if form == IDS else rng.standard_normal((4, *form))

    model, form = MODELS[name]
    x = rows(form)
    y = copy.deepcopy(model).forward(x)
    over_time = sdc.TimeDistributedCriterion(sdc.MSECriterion(), True)
    criterion = over_time if isinstance(y, sdc.Sequences) else sdc.MSECriterion()
    assert_an_idle_worker_changes_nothing(model, criterion, (x, map_arrays(np.cos, y), np.arange(1.0, 5)))


def test_a_worker_whose_rows_are_all_empty_sequences_learns_their_shape_from_the_others(rng):
    x, y = (sdc.Sequences(rng.standard_normal((5, size)), [0, 2, 0, 3]) for size in (4, 1))
    plan = Plan(sdc.Linear(4, 1), sdc.TimeDistributedCriterion(sdc.MSECriterion()), sdc.SGD(0.1), 1, 1, 0, math.inf)
    [(alone, _)] = train(plan, (x, y), [0] * 4, 1)
    assert [bits(trained.model) for trained, _ in train(plan, (x, y), [0, 1, 0, 1], 2)] == [bits(alone.model)] * 2
    assert bits(alone.model) != bits(plan.model)
    with pytest.raises(ValueError, match="^fit: no target of the DataFrame counts"):
        train(plan, (x, y), [0, -1, 0, -1], 1)


def test_a_worker_whose_sequences_are_all_empty_still_pools_them(rng):
    data = sdc.Sequences(rng.standard_normal((5, 4)), [0, 2, 0, 3]), rng.standard_normal((4, 1))
    plan = Plan(_after_linear(sdc.Mean(2), sdc.Linear(4, 1)), sdc.MSECriterion(), sdc.SGD(0.1), 1, 2, 0, math.inf)
    [(alone, expected)] = train(plan, data, [0] * 4, 1, validation=data)
    for trained, outcome in train(plan, data, [0, 1, 0, 1], 2, validation=data):
        assert bits(trained.model) == bits(alone.model)
        assert outcome.history[-1]["validation_loss"] == pytest.approx(expected.history[-1]["validation_loss"])


def test_a_worker_without_rows_reports_wrong_shapes_with_a_real_row():
    def work(group):
        plan = Plan(sdc.Linear(3, 1), sdc.MSECriterion(), sdc.SGD(), 1, 1, 0, math.inf)
        with stored((X, Y), np.arange(group.rank)) as store, pytest.raises(ValueError, match="Linear") as caught:
            Replica(plan, group, store, None).train(Listener())
        return str(caught.value)

    idle, busy = in_threads(queued(2), work)
    assert idle == busy
    assert "shape (1, 2)" in idle
    assert "row 0 of partition 0" in idle
