"""How Reshape tells a batch from one sample."""

import numpy as np
import pytest

import sparkdl_criteria as sdc


@pytest.mark.parametrize(
    ("mode", "shape", "expected"),
    [
        (None, (6,), (2, 3)),
        (None, (3, 2), (2, 3)),
        (None, (1, 6), (1, 2, 3)),
        (False, (1, 6), (2, 3)),
        (True, (4, 6), (4, 2, 3)),
    ],
)
def test_reshape_finds_the_batch_as_bigdl_does(mode, shape, expected):
    assert sdc.Reshape((2, 3), mode).forward(np.ones(shape)).shape == expected
