"""On `Sequences`, each sequence gets what it would get alone, whatever the batch and the padding."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import branches, chain
from torch.nn import functional as F

import sparkdl_criteria as sdc

LENGTHS = st.lists(st.integers(0, 6), min_size=1, max_size=5)


def with_last_step():
    """Each step times its sequence's last."""
    last = chain(branches(sdc.ConcatTable, sdc.Select(2, -1), sdc.Identity()), sdc.RepeatOverTime())
    return chain(branches(sdc.ConcatTable, last, sdc.Identity()), sdc.CMulTable())


#: How to make each layer, and the same function of one sequence of [time, 3] in PyTorch.
POOLING = {
    "mean": (lambda: sdc.Mean(2), lambda x: x.mean(0)),
    "sum": (lambda: sdc.Sum(1, 2, squeeze=False), lambda x: x.sum(0, keepdim=True)),
    "max": (lambda: sdc.Max(2), lambda x: x.max(0).values),
    "first": (lambda: sdc.Select(2, 1), lambda x: x[0]),
    "last": (lambda: sdc.Select(-2, -1), lambda x: x[-1]),
    "max of numbers": (lambda: chain(sdc.Select(3, 2), sdc.Max(2)), lambda x: x[:, 1].max(0).values),
    "mean of numbers": (lambda: chain(sdc.Max(3), sdc.Mean(2)), lambda x: x.amax(1).mean()),
}
STEPWISE = {
    "all but the first": (lambda: sdc.Narrow(2, 2, -1), lambda x: x[1:]),
    "all but the last": (lambda: sdc.Narrow(2, 1, -2), lambda x: x[:-1]),
    "the last as a sequence": (lambda: sdc.Narrow(2, -1), lambda x: x[-1:]),
    "features": (lambda: chain(sdc.Narrow(3, -3, -2), sdc.Sum(3)), lambda x: x[:, :2].sum(1)),
    "softmax": (sdc.SoftMax, lambda x: x.softmax(1)),
    "softmax over time": (lambda: sdc.SoftMax(dimension=2), lambda x: x.softmax(0)),
    "softmax of numbers": (lambda: chain(sdc.Sum(3), sdc.SoftMax(dimension=2)), lambda x: x.sum(1).softmax(0)),
    "upsampling": (lambda: sdc.UpSampling1D(2), lambda x: x.repeat_interleave(2, 0)),
    "axes": (lambda: chain(sdc.Unsqueeze(3), sdc.Transpose([(3, 4)]), sdc.Squeeze(4)), lambda x: 1 * x),
    "norms": (
        lambda: chain(sdc.LayerNormalization(3), sdc.GELU(), sdc.Normalize(2, 0)),
        lambda x: F.normalize(F.gelu(F.layer_norm(x, (3,), eps=1e-6))),
    ),
    "activations": (
        lambda: chain(sdc.LeakyReLU(), sdc.ELU(), sdc.Exp(), sdc.SoftPlus(), sdc.Log()),
        lambda x: F.softplus(F.elu(F.leaky_relu(x)).exp(), threshold=1e9).log(),
    ),
    "repeated": (with_last_step, lambda x: x * x[-1]),
}


@pytest.mark.parametrize("name", POOLING | STEPWISE)
@settings(max_examples=15)
@given(LENGTHS)
def test_each_sequence_gets_what_it_gets_alone(name, lengths):
    (make, peer), rng = (POOLING | STEPWISE)[name], np.random.default_rng(0)
    layer, x = make(), sdc.Sequences(rng.standard_normal((sum(lengths), 3)), lengths)
    y = layer.forward(x)
    assert isinstance(y, np.ndarray if name in POOLING else sdc.Sequences)
    grad = rng.standard_normal(y.shape) if name in POOLING else y._with(rng.standard_normal(y.values.shape))
    for sequence, output, grad_output, gradient in zip(x, y, grad, layer.backward(x, grad), strict=True):
        np.testing.assert_allclose(layer.forward(sequence[None])[0], output, atol=1e-12, strict=True)
        np.testing.assert_allclose(layer.backward(sequence[None], grad_output[None])[0], gradient, atol=1e-12)
        if not len(sequence):
            assert output.shape == peer(torch.ones(1, 3)).shape if name in POOLING else not len(output)
            assert not output.any()
            continue
        expected = peer(tensor := torch.tensor(sequence, requires_grad=True))
        expected.backward(torch.tensor(grad_output))
        np.testing.assert_allclose(output, expected.detach().numpy(), atol=1e-12, strict=True)
        np.testing.assert_allclose(gradient, tensor.grad, atol=1e-10)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", [*POOLING, "all but the last", "softmax over time", "upsampling", "norms"])
@settings(max_examples=10)
@given(LENGTHS, st.integers(0, 2), st.integers(0, 2))
def test_padded_ids_give_what_sequences_give(name, lengths, before, after):
    window = sdc.TemporalConvolution(3, 3, 2, causal=True, dilation=2)
    pooling = [POOLING[name][0]()] if name in POOLING else [STEPWISE[name][0](), sdc.Max(2)]
    model = chain(sdc.LookupTable(9, 3, mask_zero=True), window, *pooling).reset(seed=1)
    ids, results = sdc.Sequences(np.random.default_rng(0).integers(1, 10, sum(lengths)), lengths), []
    for x in (ids, np.pad(ids.to_padded(), ((0, 0), (before, after)))):
        model.zero_grad_parameters()
        y = model.forward(x)
        model.backward(x, np.cos(y))
        results.append([y, *model.get_gradients()])
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("layer", [sdc.Sum(2), sdc.Max(2), sdc.Select(2, -1), sdc.SoftMax(dimension=2)])
def test_padding_that_cannot_be_cut_off_is_warned_of(layer):
    with pytest.warns(UserWarning, match=f"^{type(layer).__name__}: the zeros of a LookupTable's padding count"):
        chain(sdc.Identity(), sdc.LookupTable(3, 2, mask_zero=True), layer).forward([[1, 2, 0]])


def test_static_features_get_the_sum_of_their_steps_gradients():
    layer, x = sdc.RepeatOverTime(), [np.array([7, 8, 9]), sdc.Sequences(np.ones((3, 2)), [2, 0, 1])]
    assert [steps.tolist() for steps in layer.forward(x)] == [[[7], [7]], [], [[9]]]
    static, steps = layer.backward(x, sdc.Sequences([[1.0], [2.0], [4.0]], [2, 0, 1]))
    assert (static.tolist(), steps.values.any()) == ([3, 0, 4], False)
