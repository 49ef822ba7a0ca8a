"""Activations at the extremes."""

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
