"""Dropout's rate, the independence of its draws, and its gradient."""

import numpy as np
import pytest
from models import chain

import sparkdl_criteria as sdc


def test_dropout():
    layer, x = sdc.Dropout(0.3), np.ones((400, 1000), np.float32)
    y = layer.forward(x)
    assert np.unique(y).tolist() == [0, np.float32(1 / 0.7)]
    for kept in (y > 0, (y[1:] > 0)[y[:-1] > 0], (y[:, 1:] > 0)[y[:, :-1] > 0]):
        assert kept.mean() == pytest.approx(0.7, abs=0.004)
    np.testing.assert_array_equal(layer.backward(x, x), y)
    assert (layer.forward(x) != y).any()
    np.testing.assert_array_equal(chain(layer).evaluate().forward(x), x)
