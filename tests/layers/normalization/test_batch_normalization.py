"""The batch normalisation layers in training, against PyTorch's."""

import contextlib
import copy
import math

import numpy as np
import pytest
import torch
from models import branches, chain
from replica import Halt, Listener, in_threads, queued
from threaded_fit import batch_rows
from torch import nn

import sparkdl_criteria as sdc
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.io import config, fingerprint
from sparkdl_criteria.spark import NetworkModel, fit
from sparkdl_criteria.training.checkpoints import Checkpointing
from sparkdl_criteria.training.loop import Replica
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.stopping import Stopping
from sparkdl_criteria.training.store import SHARD_BITS, Store

pytestmark = pytest.mark.filterwarnings("error:.*BatchNormalization")

#: Our class, its options, the shape of an input, and the axis of its 3 channels.
FORMS = {
    "rows": (sdc.BatchNormalization, {}, (6, 3), 1),
    "steps": (sdc.BatchNormalization, {}, (4, 5, 3), 2),
    "images": (sdc.SpatialBatchNormalization, {}, (4, 3, 6, 7), 1),
    "nhwc": (sdc.SpatialBatchNormalization, {"data_format": "NHWC"}, (4, 2, 5, 3), 3),
    "volumes": (sdc.VolumetricBatchNormalization, {}, (4, 3, 2, 2, 3), 1),
}


def state_of(model):
    return [*model.get_weights(), *(buffer.value for buffer in model._all_buffers())]


def assert_close(ours, expected, tolerance=1e-11):
    for mine, theirs in zip(ours, expected, strict=True):
        theirs = theirs.detach() if isinstance(theirs, torch.Tensor) else theirs
        np.testing.assert_allclose(mine, theirs, tolerance, tolerance, equal_nan=False)


def in_float64(model):
    model.reset(seed=0).set_weights([weight.astype(np.float64) for weight in model.get_weights()])
    return model


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-11)])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_training_then_evaluation_agrees_with_pytorch(form, affine, dtype, tolerance, rng, tmp_path):
    kind, options, shape, axis = FORMS[form]
    layer, peer = kind(3, 1e-3, 0.3, affine, **options), nn.BatchNorm1d(3, 1e-3, 0.3, affine).double()
    assert_close(state_of(layer), [*peer.parameters(), peer.running_mean, peer.running_var])
    layer.set_weights([nn.init.normal_(weight).detach().numpy() for weight in peer.parameters()])
    for training in (True, True, False):
        x, grad_output = (2 + rng.standard_normal((2, *shape))).astype(dtype)
        leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True), *peer.parameters()]
        rows = leaves[0].movedim(axis, -1)
        y = peer.train(training)(rows.reshape(-1, 3)).view_as(rows).movedim(-1, axis)
        layer.save(tmp_path / "model")
        layer = sdc.load(tmp_path / "model").training(training)
        ours = [layer.forward(x), layer.backward(x, grad_output), *layer.get_gradients()]
        assert ours[0].dtype == ours[1].dtype == dtype
        assert_close(ours, [y, *torch.autograd.grad(y, leaves, torch.tensor(grad_output).double())], tolerance)
        assert_close([layer.running_mean, layer.running_var], [peer.running_mean, peer.running_var], tolerance)


@pytest.mark.parametrize("form", [*FORMS, "sequences", "time-distributed"])
def test_a_row_of_weight_2_counts_twice_and_one_of_weight_0_not_at_all(form, rng):
    kind, options, shape, _ = FORMS.get(form, FORMS["steps"])
    rows, repeats = list(rng.standard_normal(shape)), np.arange(shape[0]) % 3
    rows[0][...], join = np.nan, np.array if form in FORMS else sdc.Sequences.from_list
    rows = rows if form in FORMS else [row[: 4 - k] for k, row in enumerate(rows)]
    weighted, repeated = (kind(3, **options) for _ in range(2))
    model = sdc.TimeDistributed(weighted) if form == "time-distributed" else weighted
    y = model._call(join(rows), Context(batched=True, weights=1.0 * repeats))[0]
    expected = repeated.forward(join([rows[k] for k in (1, 2, 2, 4, 5, 5) if k < len(rows)]))
    assert_close([y[1], y[2], *state_of(weighted)], [expected[0], expected[2], *state_of(repeated)])


@pytest.mark.parametrize("wrap", [lambda layer: layer, sdc.TimeDistributed], ids=["bare", "time-distributed"])
def test_padding_is_left_out(wrap, rng):
    model = in_float64(chain(sdc.LookupTable(9, 4, mask_zero=True), sdc.Linear(4, 3), wrap(sdc.BatchNormalization(3))))
    ids, grad = sdc.Sequences(rng.integers(1, 10, 7), [4, 0, 1, 2]), rng.standard_normal((7, 3))
    flat = chain(*copy.deepcopy(model).layers[:2], sdc.BatchNormalization(3, 1e-5, 0.1, True, np.ones(3), np.zeros(3)))
    expected = flat.forward(ids.values)
    flat.backward(ids.values, grad)
    padded_grad = sdc.Sequences(grad, ids.lengths).to_padded(np.nan)
    for x, grad_output in ((ids, sdc.Sequences(grad, ids.lengths)), (ids.to_padded(), padded_grad)):
        y = (trained := copy.deepcopy(model)).forward(x)
        trained.backward(x, grad_output)
        real = values_of(y if x is ids else sdc.Sequences.from_padded(y, ids.lengths))
        ours = [real, *state_of(trained), *trained.get_gradients()]
        assert_close(ours, [expected, *state_of(flat), *flat.get_gradients()])


def test_padding_that_cannot_be_cut_off_is_warned_of():
    tables = branches(sdc.ParallelTable, *(sdc.LookupTable(9, 2, mask_zero=True) for _ in range(2)))
    model, ids = chain(tables, sdc.JoinTable(3), sdc.BatchNormalization(4)), sdc.Sequences([1, 2, 3], [2, 1])
    model.forward([ids, ids])
    model.evaluate().forward([ids.to_padded()] * 2)
    with pytest.warns(UserWarning, match="padding count in the statistics.*as Sequences"):
        model.training().forward([ids.to_padded()] * 2)


def test_one_value_gives_the_bias_with_a_warning_and_no_value_gives_nothing():
    layer = sdc.BatchNormalization(2, init_bias=[3, 4], init_running_mean=[5, 6])
    assert layer.backward(np.ones((0, 2)), layer.forward(np.ones((0, 2)))).shape == (0, 2)
    with pytest.warns(UserWarning, match=r"one value for each channel.*evaluate\(\)"):
        assert layer.forward([7.0, 8.0]).tolist() == [3, 4]
    assert_close([layer.running_mean, layer.running_var], [[5, 6], [1, 1]], 0)
    assert_close([layer.evaluate().forward([7.0, 8.0])], [[5, 6]], 1e-5)


def test_one_image_needs_no_batch_axis(rng):
    x = rng.standard_normal((3, 4, 5))
    assert np.array_equal(*(sdc.SpatialBatchNormalization(3).forward(image).squeeze() for image in (x, x[None])))


def test_frozen_weights_get_no_gradient_and_the_statistics_go_on(rng):
    layer, (x, grad_output) = sdc.BatchNormalization(3).freeze("weight"), rng.standard_normal((2, 5, 3))
    layer._backward(x, layer._call(x, Context())[1], grad_output, False)
    assert_close([*layer.get_gradients(), layer.running_mean], [np.zeros(3), grad_output.sum(0), x.mean(0) / 10], 1e-6)


def test_running_statistics_can_be_assigned_and_backward_uses_those_of_its_forward():
    layer = sdc.BatchNormalization(2, eps=0, init_grad_bias=[1, 2]).evaluate()
    layer.running_mean, layer.running_var = [1, 2], np.float32([4, 16])
    assert layer.forward(x := [[3.0, 14.0]]).tolist() == [[1, 3]]
    layer.running_var *= 100
    assert layer.backward(x, [[1.0, 1.0]]).tolist() == [[0.5, 0.25]]
    assert (layer.grad_weight.tolist(), layer.grad_bias.tolist()) == ([1, 3], [2, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sdc.BatchNormalization(2, momentum=1.5), r"momentum is 1.5, expected a number in \[0, 1\]"),
        (lambda: sdc.BatchNormalization(2, affine=False, init_bias=[0, 0]), "initial bias is given but affine is"),
        (lambda: sdc.BatchNormalization(2, init_running_var=[1, -1]), r"running_var\[1\] is -1, expected a variance"),
        (lambda: setattr(sdc.BatchNormalization(2), "running_mean", [1]), r"running_mean has shape \(1,\), expected"),
        (lambda: sdc.BatchNormalization(2).forward(np.ones((4, 2, 3))), r"expected \[batch, 2\] or \[batch, time, 2\]"),
        (lambda: sdc.BatchNormalization(2).forward(np.ones((4, 2, 2, 2))), "images need SpatialBatchNormalization"),
        (lambda: sdc.SpatialBatchNormalization(2).forward(np.ones((4, 3, 2, 2))), "expected 2 channels"),
        (lambda: sdc.VolumetricBatchNormalization(2).forward(np.ones((4, 2))), "channels, depth, height, width"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_small_file_cannot_ask_for_large_statistics():
    records, arrays = config.model_to_config(sdc.BatchNormalization(2, affine=False))
    records[0]["settings"]["n_output"] = 10**13
    with pytest.raises(ValueError, match=r"running_mean has shape \(2,\)"):
        config.model_from_config(records, arrays)


# In batches of 4, each epoch ends with a single row.
X, Y = np.split(np.random.default_rng(0).standard_normal((9, 3)), [2], axis=1)
REPEATS = np.array([1, 2, 1, 3, 1, 1, 2, 1, 0])


def network():
    return in_float64(chain(sdc.Linear(2, 3), sdc.BatchNormalization(3), sdc.Tanh(), sdc.Linear(3, 1)))


def with_pytorch(batches):
    """The `state_of` a `network` after a step of SGD on each list of rows."""
    peer = nn.Sequential(nn.Linear(2, 3), norm := nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1)).double()
    for weight, value in zip(peer.parameters(), network().get_weights(), strict=True):
        weight.data = torch.tensor(value)
    optimizer = torch.optim.SGD(peer.parameters(), 0.1)
    for rows in filter(len, batches):
        optimizer.zero_grad()
        y = peer(torch.tensor(X[rows])) if len(rows) > 1 else peer[2:](norm.bias[None])
        (y - torch.tensor(Y[rows])).square().mean().backward()
        optimizer.step()
    return [*peer.parameters(), norm.running_mean, norm.running_var]


def batches(epochs, size=4):
    return batch_rows(len(X), size, epochs)


def train(ranks, workers, weights=None, halt_at=None, batch_size=4, **settings):
    """Each worker's model and outcome after three epochs. Row k is on worker `ranks[k]`, and validation negates Y."""

    def work(group):
        plan = Plan(network(), sdc.MSECriterion(), sdc.SGD(0.1), batch_size, 3, 0, math.inf, **settings)
        rows, roles = np.flatnonzero(ranks == group.rank), Roles("x", "y", None if weights is None else "w")
        with contextlib.ExitStack() as stack:
            stores = [stack.enter_context(contextlib.closing(Store("fit", roles))) for _ in range(2)]
            for store, target in zip(stores, (Y, -Y), strict=True):
                if len(rows):
                    columns = [column[rows] for column in (X, target, weights) if column is not None]
                    store.append(Samples(roles, columns, rows), rows << (64 - SHARD_BITS))
                store.number()
            try:
                return plan.model, Replica(plan, group, *stores).train(Listener(halt_at))
            except Exception:
                group.stop()
                raise

    return in_threads(queued(workers), work)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("workers", "holders"), [(1, 1), (2, 2), (3, 3), (3, 2)])
def test_any_number_of_workers_trains_as_one_pytorch_process(workers, holders, weighted):
    """With fewer holders than workers, the first worker has no rows in the whole run."""
    trained = train(workers - 1 - np.arange(len(X)) % holders, workers, 1.0 * REPEATS if weighted else None)
    expected = with_pytorch([np.repeat(rows, REPEATS[rows] if weighted else 1) for rows in batches(3)])
    assert_close(state_of(trained[0][0]), expected)
    assert len({b"".join(array.tobytes() for array in state_of(model)) for model, _ in trained}) == 1


def test_a_run_of_single_rows_is_warned_of():
    with pytest.warns(UserWarning, match="train on larger batches"):
        train(np.zeros(len(X)), 1, batch_size=1)


def test_a_checkpoint_and_keep_best_hold_the_running_statistics(tmp_path):
    saving = Checkpointing(str(tmp_path), 0, fingerprint.describe(model=network()))
    settings = {"checkpointing": saving, "stopping": Stopping(keep_best=True)}
    with pytest.raises(Halt):
        train(np.zeros(len(X)), 1, halt_at=3, **settings)
    (model, outcome), _ = train(np.arange(len(X)) % 2, 2, **settings)
    best = 1 + np.argmin([record["validation_loss"] for record in outcome.history])
    assert (outcome.resumed_steps, best < 3) == (2, True)
    assert_close(state_of(model), with_pytorch(batches(best)))


def test_on_spark(spark):
    df = spark.createDataFrame(list(zip(X.tolist(), Y.tolist(), REPEATS.tolist(), strict=True)), ["features", "y", "w"])
    settings = {"epochs": 2, "num_workers": 3, "target_col": "y", "weight_col": "w", "optimizer": sdc.SGD(0.1)}
    model = fit(df, network(), sdc.MSECriterion(), **settings).model
    assert_close(state_of(model), with_pytorch([np.repeat(np.arange(len(X)), REPEATS)] * 2))
    assert_close(state_of(config.from_config(*config.to_config(model))), state_of(model), 0)


@pytest.mark.long
def test_a_saved_spark_ml_stage_holds_the_running_statistics(spark, tmp_path):
    df, model = spark.createDataFrame([(row,) for row in X.tolist()], ["features"]), network()
    model.forward(X)
    NetworkModel(model=model.evaluate()).save(str(tmp_path / "stage"))
    stage = NetworkModel.load(str(tmp_path / "stage"))
    assert_close([[row.prediction for row in stage.transform(df).collect()]], [model.forward(X)[:, 0]])
