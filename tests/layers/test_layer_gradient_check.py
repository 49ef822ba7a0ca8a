"""`check_gradient` accepts right layers, and names the fault of wrong ones."""

import pickle

import numpy as np
import pytest
import torch
from models import branches, chain
from torch import nn

import sparkdl_criteria as sdc

X = np.random.default_rng(0).standard_normal((5, 3))
STEPS = sdc.Sequences(X, [3, 0, 2])


class Affine(sdc.Layer):
    """Right, unless it is given a fault."""

    def __init__(self, fault=None, size=3):
        self.fault = fault
        self.weight = sdc.Parameter(np.linspace(1, 2, size, dtype=np.float32))
        self.bias = sdc.Parameter(np.zeros(size, np.float32))

    def compute_output(self, input, context):
        if self.fault == "writes to input":
            input *= 1
        if self.fault == "unseeded":
            input = input + np.random.default_rng().random()
        return input * self.weight.value + self.bias.value, None

    def compute_gradient(self, input, saved, grad_output, context):
        if self.fault == "writes to grad_output":
            grad_output.flags.writeable = True
            grad_output *= 2
        if self.fault == "overwrites":
            self.weight.grad = 0 * self.weight.grad
        self.weight.grad += (input * grad_output).sum(axis=0) * (np.nan if self.fault == "NaN" else 1)
        if self.fault != "forgets":
            self.bias.grad += grad_output.sum(axis=0)
        grad_input = grad_output * self.weight.value
        if self.fault == "one element":
            grad_input[-1, -2] *= 1.01
        return None if self.fault == "returns nothing" else grad_input


class Single(Affine):
    def compute_output(self, input, context):
        return super().compute_output(input, context)[0].astype(np.float32), None


class Noisy(sdc.Layer):
    """Its output depends on a generator of its own, on the rows' keys, and on a buffer that each pass changes."""

    def __init__(self):
        self.random, self.calls = np.random.default_rng(0), sdc.Buffer(0)

    def compute_output(self, input, context):
        self.calls.value += 1
        factor = self.calls.value * self.random.random(input.shape) * np.random.default_rng(context.keys).random()
        return input * factor, factor

    def compute_gradient(self, input, saved, grad_output, context):
        return grad_output * saved


class Embedding(sdc.Layer):
    """It forgets its gradient, which is 0 in all but one of many rows."""

    def __init__(self):
        self.table = sdc.Parameter(np.ones((5000, 2)))

    def compute_output(self, input, context):
        return self.table.value[input], None

    def compute_gradient(self, input, saved, grad_output, context):
        return None


def tagger():
    table = sdc.LookupTable(200, 3, mask_zero=True, should_scale_grad_by_freq=True, wRegularizer=sdc.L2Regularizer(1))
    return chain(table, sdc.Dropout(), sdc.TimeDistributed(Affine()), sdc.Tanh())


def two_inputs():
    towers = branches(sdc.ParallelTable, sdc.LookupTable(9, 3), Affine())
    return chain(towers, sdc.CAddTable(), branches(sdc.ConcatTable, sdc.Identity(), sdc.Tanh()))


RIGHT = {
    "own": (Affine, X.astype(np.float32)),
    "float32-output": (Single, X),
    "stateful": (Noisy, X),
    "unbatched": (lambda: chain(sdc.Linear(3, 7), sdc.Dropout(), sdc.Reshape([1, 7]), Affine(size=7)), X[0]),
    "frozen-fault": (lambda: Affine("forgets").freeze("bias"), X),
    "sequences": (lambda: sdc.TimeDistributed(Affine()), STEPS),
    "padded-ids": (tagger, [[3, 3, 0], [7, 8, 200]]),
    "float-ids": (tagger, [[3.0, 3.0, 0.0], [7.0, 8.0, 200.0]]),
    "table": (two_inputs, [np.arange(1, 6), X]),
    "batch-norm": (lambda: chain(sdc.Linear(3, 4), sdc.BatchNormalization(4), sdc.Dropout()), STEPS),
    "batch-norm-far-from-0": (lambda: sdc.BatchNormalization(3), 1e4 + X / 100),
    "batch-norm-evaluation": (lambda: sdc.BatchNormalization(3).evaluate(), np.where(X[:, :1] > 0, X, np.nan)),
    "regularised": (lambda: sdc.Linear(3, 30, wRegularizer=sdc.L2Regularizer(1)), X),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_layer_passes_and_stays_as_it_was(name):
    make, x = RIGHT[name]
    layer = make()
    layer.get_weights()  # Parameters learn their names when they are first looked for.
    before = pickle.dumps((layer, x, np.random.get_state()))
    assert 0 <= sdc.check_gradient(layer, x) <= 1e-5
    assert pickle.dumps((layer, x, np.random.get_state())) == before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("overwrites", r"gradient at Affine.weight\[\d\] is .* after two, expected their sum; add to grad with \+="),
        ("forgets", r"derivative 0 at Affine.bias\[0\], but .*; add to its grad in compute_gradient"),
        ("returns nothing", r"derivative 0 at input\[0, 0\], but .*; return the input's gradient"),
        ("one element", r"at input\[4, 1\], but .*; correct the derivative"),
        ("NaN", r"derivative nan at Affine.weight\[0\]"),
        ("writes to input", "writes to its input or to grad_output"),
        ("writes to grad_output", "writes to its grad_output"),
        ("unseeded", "another output each time"),
    ],
)
@pytest.mark.parametrize("kind", [Affine, Single])
def test_a_fault_is_named(kind, fault, message):
    with pytest.raises(ValueError, match=message.replace("Affine", kind.__name__)):
        sdc.check_gradient(kind(fault), X)


def test_a_fault_is_found_in_a_large_array(rng):
    with pytest.raises(ValueError, match=r"at input\[99, 298\]"):
        sdc.check_gradient(Affine("one element", 300), rng.standard_normal((100, 300)))
    with pytest.raises(ValueError, match=r"at Embedding.table\[4321, \d\]"):
        sdc.check_gradient(Embedding(), [4321])


def test_rounding_inside_a_layer_asks_for_a_larger_tolerance():
    model = chain(Single(), Affine())
    with pytest.raises(ValueError, match="rounds to float32 inside, pass a larger tolerance"):
        sdc.check_gradient(model, 10 + X)
    sdc.check_gradient(model, 10 + X, tolerance=1e-2)


def test_a_fault_is_placed_in_a_model():
    with pytest.raises(ValueError, match=r"Affine.bias\[0\] \(array 3 of get_weights\)"):
        sdc.check_gradient(chain(Affine(), Affine("forgets")), X)
    towers = branches(sdc.ParallelTable, Affine(), sdc.TimeDistributed(Affine("one element")))
    with pytest.raises(ValueError, match=r"at input\[1\].values\[4, 1\]"):
        sdc.check_gradient(towers, [X, STEPS])


def test_arguments():
    assert sdc.check_gradient(criterion=sdc.MSECriterion(), input=X, target=2 * X, tolerance=1e-6) < 1e-6
    assert 1e-4 < sdc.check_gradient(Affine("one element"), X, tolerance=0.1) < 0.01
    with pytest.raises(TypeError, match="Affine is a layer, which takes no target"):
        sdc.check_gradient(Affine(), X, X)
    with pytest.raises(TypeError, match="expected an instance of a criterion or of a layer"):
        sdc.check_gradient(Affine, X)
    with pytest.raises(ValueError, match="only integers; pass floats"):
        sdc.check_gradient(sdc.Identity(), [1, 2])
    (plain := Affine()).weights = np.ones(3)
    with pytest.warns(UserWarning, match="check_gradient: Affine.weights is a plain array"):
        sdc.check_gradient(plain, X)
    with pytest.raises(ValueError, match="no finite number"):
        sdc.check_gradient(Affine(), np.nan * X)


class WrongSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output * ctx.saved_tensors[0]


class Squared(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, WrongSquare.apply(self.weight), self.bias)


def test_pytorch_modules():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    assert sdc.check_gradient(module, X) <= 1e-5
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in module.parameters())
    recurrent = sdc.TorchModule(nn.GRU(3, 2, batch_first=True), output=0)
    assert (
        sdc.check_gradient(chain(nn.Embedding(99, 3, sparse=True), recurrent), sdc.Sequences([5, 6, 5], [2, 1])) <= 1e-5
    )
    with pytest.raises(ValueError, match=r"at TorchModule.1.weight\[0, 0\]"):
        sdc.check_gradient(nn.Sequential(nn.Tanh(), Squared(3, 2)), X)
