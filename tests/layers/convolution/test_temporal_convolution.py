"""Convolution along time, on sequences of different lengths."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layer_helpers import convolve
from models import chain
from torch.nn import functional as F

import sparkdl_criteria as sdc
from sparkdl_criteria.io.fingerprint import describe


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.integers(1, 6), st.sampled_from([0, 1, 2, 7]))
def test_convolution_treats_each_sequence_alone(lengths, window, stride):
    rng = np.random.default_rng(0)
    layer = sdc.TemporalConvolution(2, 3, window, stride or 1, same_length=not stride)
    x = sdc.Sequences(rng.standard_normal((sum(lengths), 2)), lengths)
    y = layer.forward(x)
    back = layer.backward(x, y)
    weights = [torch.tensor(weight).double() for weight in layer.get_weights()]
    for sequence, output, gradient in zip(x, y, back, strict=True):
        if len(sequence) < (window if stride else 1):
            assert (len(output), gradient.any()) == (0, False)
            continue
        tensor = torch.tensor(sequence, requires_grad=True)
        expected = convolve(tensor, *weights, **{"stride": stride} if stride else {"padding": "same"})
        np.testing.assert_allclose(output, expected.detach(), atol=1e-12)
        np.testing.assert_allclose(gradient, torch.autograd.grad(expected, tensor, expected)[0], atol=1e-12)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=5),
    st.integers(1, 4),
    st.integers(1, 5),
    st.integers(1, 3),
    st.sampled_from(["causal", "same_length", None]),
)
def test_causal_and_dilated_windows_stay_in_their_sequence(lengths, window, dilation, stride, padding):
    stride, span = 1 if padding == "same_length" else stride, (window - 1) * dilation + 1
    layer = sdc.TemporalConvolution(2, 3, window, stride, dilation=dilation, **{padding: True} if padding else {})
    x = sdc.Sequences(np.random.default_rng(0).standard_normal((sum(lengths), 2)), lengths)
    y = layer.forward(x)
    back = layer.backward(x, y)
    weights = [torch.tensor(weight).double().requires_grad_() for weight in layer.get_weights()]
    for sequence, output, gradient in zip(x, y, back, strict=True):
        if len(sequence) < (1 if padding else span):
            assert (len(output), gradient.any()) == (0, False)
            continue
        tensor = torch.tensor(sequence, requires_grad=True)
        padded = F.pad(tensor, (0, 0, span - 1 if padding == "causal" else 0, 0))
        options = {"padding": "same"} if padding == "same_length" else {"stride": stride}
        expected = convolve(padded, *weights, dilation=dilation, **options)
        expected.backward(expected.detach())
        np.testing.assert_allclose(output, expected.detach(), atol=1e-12)
        np.testing.assert_allclose(gradient, tensor.grad, atol=1e-12)
    for mine, weight in zip(layer.get_gradients(), weights, strict=True):
        np.testing.assert_allclose(mine, 0 if weight.grad is None else weight.grad, 1e-6, 1e-6)


def test_options_at_their_defaults_are_no_part_of_a_checkpoints_fingerprint():
    named = {"model", "model.input_frame_size", "model.output_frame_size", "model.kernel_w"}
    assert {name for name in describe(model=sdc.TemporalConvolution(2, 3, 2)) if name.startswith("model")} == named
    assert describe(model=sdc.Mean(2)) == {"model": "Mean", "model.dimension": "2"}


def test_a_convolution_that_does_not_propagate_back():
    model, x = chain(sdc.Linear(2, 2), sdc.TemporalConvolution(2, 1, 2, 1, False)), np.ones((1, 3, 2))
    assert not model.backward(x, model.forward(x)).any()
    assert [gradient.any() for gradient in model.get_gradients()] == [False, False, True, True]
