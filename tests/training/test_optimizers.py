import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from torch.optim import lr_scheduler

import sparkdl_criteria as sdc

PEERS = [
    (sdc.SGD(0.1), torch.optim.SGD, {}),
    (sdc.SGD(0.1, 0.5, 0.01, 0.9, 0.2), torch.optim.SGD, {"weight_decay": 0.01, "momentum": 0.9, "dampening": 0.2}),
    (sdc.SGD(0.1, momentum=0.8, nesterov=True), torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
    (sdc.Adam(0.1), torch.optim.Adam, {}),
    (sdc.Adam(0.1, 0.5, 0.5, 0.9, 1e-3), torch.optim.Adam, {"betas": (0.5, 0.9), "eps": 1e-3}),
    (sdc.Adagrad(0.1, 0.5, 0.01), torch.optim.Adagrad, {"weight_decay": 0.01}),
    (sdc.Adagrad(0.1), torch.optim.Adagrad, {}),
    (sdc.RMSprop(0.1, 0.5, 0.9, 1e-3), torch.optim.RMSprop, {"alpha": 0.9, "eps": 1e-3}),
]


def differentiate(model, ids, rng):
    model.zero_grad_parameters()
    model.backward(ids, rng.standard_normal(model.forward(ids).shape))


@pytest.mark.parametrize(("dtype", "atol"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize(("optimizer", "kind", "options"), PEERS, ids=repr)
def test_steps_equal_pytorchs(optimizer, kind, options, dtype, atol, rng):
    model = sdc.Sequential().add(sdc.LookupTable(6, 601)).add(sdc.Linear(601, 500))
    model.set_weights([weight.astype(dtype) for weight in model.get_weights()])
    tensors = [torch.tensor(weight, dtype=torch.float64) for weight in model.get_weights()]
    peer = kind(tensors, 0.1, **options)
    for step in range(5):
        differentiate(model, np.array([5, 2, 2]), rng)
        for tensor, gradient in zip(tensors, model.get_gradients(), strict=True):
            tensor.grad = torch.tensor(gradient).double()
        peer.param_groups[0]["lr"] = 0.1 / (1 + step * optimizer.learning_rate_decay)
        peer.step()
        optimizer.step(model)
    for mine, theirs in zip(model.get_weights(), tensors, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=atol * theirs.abs().max().item())


@pytest.mark.parametrize(
    "optimizer", [sdc.Adam(0.1), sdc.SGD(0.1, momentum=0.9), sdc.Adagrad(0.1), sdc.RMSprop(), sdc.Ftrl(0.1)], ids=repr
)
def test_only_touched_rows_of_a_table_move(optimizer, rng):
    table = sdc.LookupTable(4, 2)
    for ids, moved in (([1, 2], [1, 1, 0, 0]), ([2, 4], [0, 1, 0, 1]), ([], [0, 0, 0, 0])):
        before = table.weight.copy()
        differentiate(table, ids, rng)
        optimizer.step(table)
        assert (table.weight != before).any(axis=1).tolist() == moved


@pytest.mark.parametrize(
    ("power", "l1", "l2", "shrinkage"), [(-0.5, 0, 0, 0), (-0.5, 1.5, 0.3, 0.1), (-0.3, 1.5, 2, 0)]
)
def test_ftrl_minimises_its_objective(power, l1, l2, shrinkage, rng):
    """Each weight is the minimum of the past gradients' linear losses, the proximal terms and the penalties."""
    layer, optimizer = (
        sdc.Linear(6, 1, False, init_weight=rng.normal(size=6)),
        sdc.Ftrl(0.5, power, 0.1, l1, l2, shrinkage),
    )
    weights, grads = [], rng.normal(size=(5, 6))
    for grad in grads:
        weights.append(layer.weight[0].copy())
        layer.grad_weight[...] = grad
        optimizer.step(layer)
    strengths = np.diff((0.1 + np.cumsum([np.zeros(6), *grads**2], axis=0)) ** -power / 0.5, axis=0, prepend=0)
    centres, slopes = np.array([np.zeros(6), *weights]), (grads + 2 * shrinkage * np.array(weights)).sum(axis=0)
    for k, weight in enumerate(layer.weight[0]):

        def objective(w, k=k):
            return slopes[k] * w + strengths[:, k] @ (w - centres[:, k]) ** 2 / 2 + l1 * abs(w) + l2 * w * w

        assert weight == pytest.approx(minimize_scalar(objective, tol=1e-10).x, abs=1e-6)
    assert (layer.weight == 0).any() == (l1 > 0)


def test_ftrl_without_a_rate_or_any_gradient_stays_finite():
    layer = sdc.Linear(2, 1, False, init_weight=[1.0, 2.0], init_grad_weight=[0.0, 1.0])
    sdc.Ftrl(0).step(layer)
    assert layer.weight.tolist() == [[1, 2]]
    sdc.Ftrl(1, initial_accumulator_value=0).step(layer)
    assert layer.weight.tolist() == [[0, 1]]


def test_bigdls_spellings():
    assert repr(sdc.SGD(learningrate=0.1, learningrate_decay=0.2, weightdecay=0.3)) == repr(sdc.SGD(0.1, 0.2, 0.3))
    assert sdc.SGD(leaningrate_schedule=(step := sdc.Step(2, 0.5))).learning_rate_schedule is step
    assert (sdc.RMSprop(decayrate=0.5).decay_rate, sdc.Ftrl(learningrate_power=-1).learning_rate_power) == (0.5, -1)
    with pytest.raises(TypeError, match=r"^Adam: learningrate is another name for learning_rate"):
        sdc.Adam(learningrate=0.1, learning_rate=0.2)
    with pytest.raises(TypeError, match="'weightdecay'"):
        sdc.Adam(weightdecay=0.1)
    with pytest.raises(TypeError, match=r"not BigDL's training loop; .* call sparkdl_criteria.spark.fit\(df, model"):
        sdc.Optimizer(model=sdc.Linear(1, 1), training_rdd=[], criterion=sdc.MSECriterion())


def test_a_named_layer_can_be_frozen_after_loading(tmp_path):
    block = sdc.Sequential().add(sdc.Linear(2, 2)).set_name("encoder")
    sdc.Sequential().add(block).add(sdc.Linear(2, 1).set_name("head")).save(tmp_path / "model")
    model = sdc.load(tmp_path / "model").freeze("encoder", "head.bias")
    assert [layer.name() for layer in (model, *model.layers)] == ["Sequential", "encoder", "head"]
    assert [parameter.frozen for parameter in model._parameters()] == [True, True, False, True]
    block.set_name("fc[1]").add(sdc.Linear(2, 2, with_bias=False))
    model = sdc.Sequential().add(block).add(sdc.Linear(2, 1).set_name("fc1")).freeze("fc[1]")
    assert [parameter.frozen for parameter in model._parameters()] == [True, True, True, False, False]


@pytest.mark.parametrize("limit", [0.5, 1e6])
def test_clipping_equals_pytorchs(limit, rng):
    model = sdc.Sequential().add(sdc.LookupTable(6, 3)).add(sdc.Linear(3, 2))
    differentiate(model, [5, 2, 2], rng)
    tensors = [torch.tensor(weight) for weight in model.get_weights()]
    for tensor, gradient in zip(tensors, model.get_gradients(), strict=True):
        tensor.grad = torch.tensor(gradient)
    assert sdc.clip_gradient_norm(model, limit) == pytest.approx(torch.nn.utils.clip_grad_norm_(tensors, limit).item())
    for mine, tensor in zip(model.get_gradients(), tensors, strict=True):
        np.testing.assert_allclose(mine, tensor.grad, rtol=1e-5)


@pytest.mark.parametrize(
    "call", [lambda: sdc.SGD(-1), lambda: sdc.SGD(nesterov=True), lambda: sdc.Adam(beta1=1), lambda: sdc.Adam(np.nan)]
)
def test_bad_settings(call):
    with pytest.raises(ValueError, match=r"^(SGD|Adam): "):
        call()


@pytest.mark.parametrize(
    ("schedule", "make_peer"),
    [
        (sdc.Step(3, 0.5), lambda own: lr_scheduler.StepLR(own, 3, 0.5)),
        (sdc.Cosine(11, 0.01), lambda own: lr_scheduler.CosineAnnealingLR(own, 11, 0.01)),
        (sdc.Warmup(steps=4), lambda own: lr_scheduler.LinearLR(own, 1 / 4, 1, 3)),
        (sdc.Warmup(0.02), lambda own: lr_scheduler.LambdaLR(own, lambda step: 1 + step / 5)),
        (
            sdc.SequentialSchedule().add(sdc.Warmup(steps=4), 4).add(sdc.Cosine(7), 2),
            lambda own: lr_scheduler.SequentialLR(
                own, [lr_scheduler.LinearLR(own, 1 / 4, 1, 3), lr_scheduler.CosineAnnealingLR(own, 7)], [4]
            ),
        ),
    ],
    ids=lambda value: "" if callable(value) else repr(value),
)
def test_schedules_equal_pytorchs(schedule, make_peer):
    model, tensor = sdc.Linear(1, 1, False, init_weight=[0.0], init_grad_weight=[1.0]), torch.zeros(1).double()
    optimizer, peer = sdc.Adam(0.1, learning_rate_schedule=schedule), torch.optim.Adam([tensor], 0.1)
    tensor.grad, scheduler = torch.ones_like(tensor), make_peer(peer)
    for _ in range(12):
        optimizer.step(model), peer.step(), scheduler.step()
        assert model.weight.item() == pytest.approx(tensor.item(), rel=1e-12)


def test_a_later_schedule_starts_where_the_one_before_ended():
    schedule = sdc.SequentialSchedule().add(sdc.Warmup(0.5), 2).add(sdc.Cosine(2, 1), 2)
    assert [schedule.rate(1, step) for step in range(7)] == [1, 1.5, 2, 1.5, 1, 1, 1]


class Negative(sdc.LearningRateSchedule):
    def rate(self, learning_rate, step):
        return -1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sdc.Warmup(100), "pass steps=100"),
        (sdc.Warmup, r"expected one, as in Warmup\(steps=100\)"),
        (lambda: sdc.Step(0, 0.5), "^Step: step_size is 0"),
        (lambda: sdc.Adam(learning_rate_schedule="cosine"), "^Adam: learning_rate_schedule is 'cosine', expected"),
        (lambda: sdc.SGD(learning_rate_schedule=Negative()).step(sdc.Linear(1, 1)), "schedule's rate at step 0 is -1"),
    ],
)
def test_a_bad_schedule(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
