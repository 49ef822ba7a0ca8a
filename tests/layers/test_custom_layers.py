"""Layers that users write, and freezing."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from models import chain
from replica import bits
from threaded_fit import train

import sparkdl_criteria as sdc
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.layers.base import untrained_attributes
from sparkdl_criteria.training.plan import Plan


class Scale(sdc.Layer):
    def __init__(self, size):
        super().__init__()
        self.weight = sdc.Parameter(np.ones(size, np.float32))

    def compute_output(self, input, context):
        return input * self.weight.value, None

    def compute_gradient(self, input, saved, grad_output, context):
        self.weight.grad += (input * grad_output).sum(axis=0)
        return grad_output * self.weight.value


class Residual(sdc.Layer):
    """Holds layers in a list, and counts its passes."""

    def __init__(self, *layers):
        self._steps, self.calls = list(layers), sdc.Buffer(0)

    def compute_output(self, input, context):
        self.calls.value += self.is_training()
        x, passes = input, []
        for layer in self._steps:
            y, saved = layer.compute_output(x, context)
            x, passes = y, [(layer, x, saved), *passes]
        return input + x, passes

    def compute_gradient(self, input, saved, grad_output, context):
        grad = grad_output
        for layer, x, layer_saved in saved:
            grad = layer.compute_gradient(x, layer_saved, grad, context)
        return grad_output + grad


class Doubled(sdc.Linear):
    def compute_output(self, input, context):
        y, saved = super().compute_output(input, context)
        return 2 * y, saved

    def compute_gradient(self, input, saved, grad_output, context):
        return super().compute_gradient(input, saved, 2 * grad_output, context)


def new_model():
    return chain(Residual(Doubled(2, 3), Scale(3), sdc.TorchModule(torch.nn.Linear(3, 2))), sdc.Linear(2, 1))


def test_inner_layers_are_found_and_train_as_in_pytorch(rng):
    model, x, y = new_model(), rng.normal(size=(6, 2)), rng.normal(size=(6, 1))
    model.set_weights([rng.normal(size=weight.shape) for weight in model.get_weights()])
    w1, b1, scale, w2, b2, w3, b3 = weights = [torch.tensor(w, requires_grad=True) for w in model.get_weights()]
    optimizer, inputs = torch.optim.AdamW(weights, 0.1), torch.tensor(x)
    for _ in range(3):
        optimizer.zero_grad()
        hidden = inputs + (2 * (inputs @ w1.T + b1) * scale) @ w2.T + b2
        (hidden @ w3.T + b3 - torch.tensor(y)).square().mean().backward()
        optimizer.step()
    for trained, _ in train(Plan(model, sdc.MSECriterion(), sdc.AdamW(0.1), 6, 3, 0, math.inf), (x, y), [0, 1] * 3, 3):
        assert trained.model.layers[0].calls.value == 3
        for mine, theirs in zip(trained.model.get_weights(), weights, strict=True):
            np.testing.assert_allclose(mine, theirs.detach(), rtol=1e-9)


def test_inner_dropouts_draw_their_own_masks():
    context = Context(batched=True, keys=np.arange(4, dtype=np.uint64))
    y = Residual(sdc.Dropout(0.5), sdc.Dropout(0.5))._call(np.ones((4, 500)), context)[0]
    assert (y > 1).mean() == pytest.approx(0.25, abs=0.04)


def test_a_buffer_of_integers_refuses_a_fraction():
    with pytest.raises(ValueError, match="Buffer: value holds int64, but got fractions; make it of floats"):
        sdc.Buffer(0).value = 0.5


def test_saving_and_loading_with_like(tmp_path):
    model, like, x = new_model(), new_model(), np.ones((1, 2))
    model.layers[0]._steps[1].weight.value = [1, 2, 3]
    y, before = model.forward(x), bits(like)
    model.save(path := tmp_path / "model")
    loaded = sdc.load(path, like=like)
    assert (bits(loaded), bits(like), loaded.layers[0].calls.value) == (bits(model), before, 1)
    np.testing.assert_array_equal(loaded.forward(x), y)
    with pytest.raises(ValueError, match=r"its layers are \['Doubled', .* where like has \['Scale'\]"):
        sdc.load(path, like=Scale(3))
    with pytest.raises(ValueError, match="its Linear has output_size=1 where like has 2"):
        sdc.load(path, like=chain(like.layers[0], sdc.Linear(2, 2)))
    like.layers[0].more = sdc.Parameter([1.0])
    with pytest.raises(ValueError, match="it lacks the '3.more' of like"):
        sdc.load(path, like=like)


def test_the_stored_file_with_user_code_opens():
    loaded = sdc.load(Path(__file__).parents[1] / "fixtures" / "user-code-1.safetensors", like=new_model())
    assert [float(weight.mean()) for weight in loaded.get_weights()] == [1, 2, 3, 4, 5, 6, 7]
    assert [(p.frozen, p._rate_scale) for p in loaded._parameters()[-3:]] == [(False, 0.5), (True, 1), (True, 1)]


def test_weights_that_would_not_be_trained_are_named(tmp_path):
    layer = Scale(2)
    layer.table, layer.bias, layer.inner = np.ones(2), np.zeros(2), torch.nn.Linear(1, 1)
    assert [problem.split()[0] for problem in untrained_attributes(layer)] == ["Scale.bias", "Scale.inner"]
    layer = Scale(2)
    layer.weight = np.ones(2)
    with pytest.warns(UserWarning, match="Scale.weight is a plain array, .* make it an sdc.Parameter"):
        layer.save(tmp_path / "model")


@pytest.mark.parametrize(
    ("output", "gradient", "message"),
    [
        (lambda x: x, None, r"returned ndarray, expected the pair \(output, saved\)"),
        (lambda x: (x.__imul__(2), None), None, "read-only"),
        (
            lambda x: (x, None),
            lambda grad: grad[:1],
            r"returned the shape \(1, 2\), expected that of its input, \(2, 2\)",
        ),
    ],
    ids=["no pair", "writes", "shape"],
)
def test_mistakes_stop_before_the_next_layer(output, gradient, message):
    class Faulty(sdc.Layer):
        def compute_output(self, input, context):
            return output(input)

        def compute_gradient(self, input, saved, grad_output, context):
            return gradient(grad_output)

    model, x = chain(sdc.Tanh(), Faulty(), sdc.Tanh()), np.ones((2, 2))
    with pytest.raises((TypeError, ValueError), match=message):
        model.backward(x, model.forward(x))


def test_the_advice_for_sequences_works():
    x = sdc.Sequences(np.ones((3, 2)), [1, 2])
    with pytest.raises(TypeError, match="Scale: its input is Sequences, .* wrap it in TimeDistributed"):
        Scale(2).forward(x)
    layer = sdc.TimeDistributed(Scale(2))
    layer.backward(x, layer.forward(x))
    assert layer.get_gradients()[0].tolist() == [3, 3]


@pytest.mark.parametrize(
    "optimizer", [sdc.SGD(0.1, weight_decay=0.5, momentum=0.9), sdc.AdamW(0.1, weight_decay=0.5)], ids=["sgd", "adamw"]
)
@pytest.mark.parametrize("workers", [0, 2])
def test_nothing_moves_a_frozen_weight(optimizer, workers, tmp_path):
    penalty, ids, y = sdc.L2Regularizer(1.0), np.arange(1, 5), np.ones((4, 1))
    body = chain(sdc.LookupTable(4, 2, max_norm=0.1, wRegularizer=penalty), Scale(2), sdc.Linear(2, 2, True, penalty))
    model = chain(body.freeze(), head := sdc.Linear(2, 1).freeze("bias"))
    before = bits(model)
    if workers:
        model = train(Plan(model, sdc.MSECriterion(), optimizer, 2, 1, 0, 1.0), (ids, y), [0, 1] * 2, 2)[1][0].model
    else:
        model.backward(ids, model.forward(ids) - y)
        assert [grad.any() for grad in model.get_gradients()] == [False] * 4 + [True, False]
        optimizer._fresh().step(model)
    assert [now == first for now, first in zip(bits(model), before, strict=True)] == [True] * 4 + [False, True]
    head.save(tmp_path / "head")
    assert [parameter.frozen for parameter in sdc.load(tmp_path / "head")._parameters()] == [False, True]
    assert not any(parameter.frozen for parameter in model.unfreeze()._parameters())


def test_a_name_that_selects_nothing_is_refused():
    with pytest.raises(ValueError, match=r"no weight has the name 'wieght', expected one like \['weight', 'bias'\]"):
        sdc.Linear(1, 1).freeze("wieght")


def test_none_for_no_rows_does_not_skip_an_earlier_collective(rng):
    class Lazy(Scale):
        def compute_gradient(self, input, saved, grad_output, context):
            return super().compute_gradient(input, saved, grad_output, context) if len(input) else None

    plan = Plan(
        chain(sdc.Linear(2, 2), sdc.BatchNormalization(2), Lazy(2)), sdc.MSECriterion(), sdc.SGD(0.1), 4, 1, 0, 1.0
    )
    data = rng.normal(size=(4, 2)), rng.normal(size=(4, 2))
    [(alone, _)], [_, (idle, _)] = (train(plan, data, [0] * 4, size) for size in (1, 2))
    for first, second in zip(alone.model.get_weights(), idle.model.get_weights(), strict=True):
        np.testing.assert_allclose(first, second, atol=1e-7)
