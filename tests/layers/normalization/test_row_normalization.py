"""`LayerNormalization` and `Normalize` on rows where a naive formula fails."""

import numpy as np
import pytest

import sparkdl_criteria as sdc


@pytest.mark.parametrize(
    ("dtype", "mean", "step"), [(np.float32, 1e7, 1), (np.float64, 1e15, 1), (np.float32, 0, 1e30)]
)
def test_layer_norm_of_a_large_mean_or_spread(dtype, mean, step):
    row = np.array([0, 1, 1, 3.0])
    y = sdc.LayerNormalization(4, eps=0).forward((mean + step * row).astype(dtype))
    np.testing.assert_allclose(y, (row - row.mean()) / row.std(), 4 * np.finfo(dtype).eps)


def test_layer_norm_of_a_constant_row_is_the_bias_also_without_eps():
    assert sdc.LayerNormalization(2, eps=0, init_bias=[3, 4]).forward([0.1, 0.1]).tolist() == [3, 4]


def test_a_frozen_layer_norm_still_passes_its_gradient_on():
    layer, x, grad = sdc.LayerNormalization(3), np.array([[1.0, 2.0, 4.0]]), np.array([[1.0, 0.0, 0.0]])
    layer.forward(x)
    expected = layer.backward(x, grad)
    layer.zero_grad_parameters()
    np.testing.assert_equal(layer.freeze("weight").backward(x, grad), expected)
    assert [gradient.any() for gradient in layer.get_gradients()] == [False, True]


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, 400, np.inf])
@pytest.mark.parametrize("eps", [0, 1e-10])
def test_normalize_of_huge_numbers_and_of_zeros(p, eps):
    layer, x = sdc.Normalize(p, eps), np.float32([[0, -3e38], [0, 0]])
    np.testing.assert_allclose(layer.forward(x), [[0, -1], [0, 0]], 1e-6)
    assert np.isfinite(layer.backward(x, np.ones((2, 2)))).all()


@pytest.mark.parametrize("layer", [sdc.LayerNormalization(2), *map(sdc.Normalize, (1, 2, 3, np.inf))], ids=repr)
@pytest.mark.parametrize("row", [[1, np.nan], [np.nan, 1], [np.nan, 0]])
def test_nan_stays_in_its_row_and_a_gradient_of_0_cancels_it(layer, row):
    x = np.array([row, [1.0, 3.0]])
    assert np.isnan(layer.forward(x)).tolist() == [[True, True], [False, False]]
    grad = layer.backward(x, [[0, 0], [1, 2]])
    assert (grad[0].tolist(), np.isfinite(grad).all()) == ([0, 0], True)
