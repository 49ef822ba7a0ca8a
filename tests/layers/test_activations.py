"""Activations at the extremes."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import sparkdl_criteria as sdc


@pytest.mark.parametrize(("layer", "peer"), [(sdc.ReLU(), F.relu), (sdc.Tanh(), F.tanh), (sdc.Sigmoid(), F.sigmoid)])
def test_activations_at_the_extremes(layer, peer):
    x = np.array([np.nan, np.inf, -np.inf, 0, 1e30, -1e30, 1e-30], np.float32)
    np.testing.assert_allclose(layer.forward(x), peer(torch.tensor(x)), rtol=1e-6)
    assert np.isfinite(layer.backward(x, np.ones(7))[1:]).all()


@pytest.mark.parametrize(
    ("layer", "values", "derivatives"),
    [
        (sdc.LeakyReLU(0.5), [np.inf, -np.inf, 0, 1e30, -5e29], [1, 0.5, 0.5, 1, 0.5]),
        (sdc.ELU(2), [np.inf, -2, 0, 1e30, -2], [1, 0, 2, 1, 0]),
        (sdc.GELU(), [np.inf, 0, 0, 1e30, 0], [1, 0, 0.5, 1, 0]),
        (sdc.SoftPlus(2), [np.inf, 0, np.log(2) / 2, 1e30, 0], [1, 0, 0.5, 1, 0]),
        (sdc.Exp(), [np.inf, 0, 1, np.inf, 0], [np.inf, 0, 1, np.inf, 0]),
        (sdc.Log(), [np.inf, np.nan, -np.inf, np.log(1e30), np.nan], [0, 0, np.inf, 1e-30, -1e-30]),
    ],
)
def test_limits_and_kinks(layer, values, derivatives):
    x = np.array([np.inf, -np.inf, 0, 1e30, -1e30, np.nan], np.float32)
    np.testing.assert_allclose(layer.forward(x), [*values, np.nan], rtol=1e-6)
    np.testing.assert_allclose(layer.backward(x, [1, 1, 1, 1, 1, 0]), [*derivatives, 0], rtol=1e-6)


@pytest.mark.parametrize(("dtype", "lowest"), [(np.float32, -12), (np.float64, -37)])
def test_gelu_keeps_its_digits_in_the_tail(dtype, lowest):
    """The bound grows with x², as the effect of rounding x itself does."""
    x = np.linspace(lowest, 8, 5000).astype(dtype)
    exact = np.array([float(number) * math.erfc(-float(number) / math.sqrt(2)) / 2 for number in x])
    assert (np.abs(sdc.GELU().forward(x) / exact - 1) < (8 + 2 * x * x) * np.finfo(dtype).eps).all()


@pytest.mark.parametrize("dimension", [1, 2])
def test_softmax_of_extreme_scores_and_of_padding(dimension):
    turned = np.transpose if dimension == 1 else np.asarray
    layer, x = sdc.SoftMax(dimension=dimension), turned(np.float32([[1e30, -1e30], [-np.inf, 0], [np.nan, 0]]))
    np.testing.assert_equal(turned(layer.forward(x)), [[1, 0], [0, 1], [np.nan, np.nan]])
    assert not layer.backward(x, turned([[1, 2], [3, 4], [0, 0]])).any()
    assert np.isnan(turned(layer.backward(x, np.ones(x.shape)))[2]).all()
