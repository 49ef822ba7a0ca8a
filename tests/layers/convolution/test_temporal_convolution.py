"""Convolution along time, on sequences of different lengths."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layer_helpers import convolve
from models import chain

import sparkdl_criteria as sdc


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


def test_a_convolution_that_does_not_propagate_back():
    model, x = chain(sdc.Linear(2, 2), sdc.TemporalConvolution(2, 1, 2, 1, False)), np.ones((1, 3, 2))
    assert not model.backward(x, model.forward(x)).any()
    assert [gradient.any() for gradient in model.get_gradients()] == [False, False, True, True]
