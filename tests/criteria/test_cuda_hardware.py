"""What the simulator cannot show: real sizes, streams, and the arrays of PyTorch and CuPy. `make gpu` runs these."""

import os

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import sparkdl_criteria as sdc

pytestmark = pytest.mark.skipif(os.environ["NUMBA_ENABLE_CUDASIM"] != "0", reason="It needs a GPU.")
PEERS = [
    (sdc.CrossEntropyCriterion(index_base=0), (300, 32_001)),
    (sdc.CrossEntropyCriterion(index_base=0), (100_003, 17)),
    (sdc.SpatialCrossEntropyCriterion(index_base=0), (3, 21, 127, 129)),
    (sdc.VolumetricCrossEntropyCriterion(index_base=0), (2, 4, 65, 127, 129)),
]


def batch(shape):
    torch.manual_seed(0)
    return torch.randn(shape, device="cuda"), torch.randint(shape[1], (shape[0], *shape[2:]), device="cuda")


@pytest.mark.parametrize(("criterion", "shape"), PEERS)
def test_as_a_torch_loss(criterion, shape):
    x, y = batch(shape)
    exact = x.double().requires_grad_()
    (loss := 3 * sdc.as_torch_loss(criterion)(x.requires_grad_(), y)).backward()
    (expected := 3 * F.cross_entropy(exact, y)).backward()
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(x.grad, exact.grad.float(), rtol=1e-5, atol=1e-6 / y.numel())
    assert torch.equal(criterion.backward(x, y), criterion.backward(x, y))


def test_it_waits_for_the_callers_stream():
    criterion = sdc.MSECriterion()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(2**26, device="cuda")
        assert criterion.forward(x, y := x.clone()) == 0
        for _ in range(500):
            x += 1
        assert criterion.forward(x, y) == 500**2


def test_cupy_gets_an_array_of_its_own():
    cupy = pytest.importorskip("cupy")
    loss, gradient = sdc.MSECriterion().forward_backward(cupy.ones((4, 2)).T, cupy.zeros((2, 4)))
    assert (loss, type(gradient)) == (1, cupy.ndarray)
    assert np.array_equal(gradient.get(), np.full((2, 4), 0.25))


def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("It needs 20 GB.")
    x, y = batch((2**16 + 1, 2**15))
    criterion = sdc.CrossEntropyCriterion(size_average=False, index_base=0)
    assert torch.equal(criterion.backward(x, y)[-2:], criterion.backward(x[-2:], y[-2:]))
