"""What the simulator cannot show: real sizes, streams, and the arrays of PyTorch and CuPy. `make gpu` runs these."""

import os
from concurrent.futures import ThreadPoolExecutor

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


def test_threads_on_streams_of_their_own_share_no_scratch_memory():
    criterion, (x, y) = sdc.CrossEntropyCriterion(np.arange(1, 18), index_base=0), batch((100_003, 17))
    inputs = [x * k for k in range(1, 5)]
    expected = [{criterion.forward(input, y)} for input in inputs]

    def losses(input):
        with torch.cuda.stream(torch.cuda.Stream()):
            return {criterion.forward_backward(input, y)[0] for _ in range(200)}

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert list(pool.map(losses, inputs)) == expected


@pytest.mark.parametrize("shape", [(3, 5001, 7), (301, 33, 1000)])
def test_masked_steps_with_many_tiles(shape):
    x, y = torch.randn(shape, device="cuda"), torch.randint(shape[2] + 1, shape[:2], device="cuda")
    criterion = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(np.arange(shape[2])))
    loss, gradient = criterion.forward_backward(x, y)
    expected_loss, expected = criterion.forward_backward(x.cpu().numpy(), y.cpu().numpy())
    assert loss == pytest.approx(expected_loss, 1e-5)
    np.testing.assert_allclose(gradient.cpu(), expected, 1e-5, 1e-6 * np.abs(expected).max())


def test_pytorch_adds_no_wait_to_a_small_loss():
    x, y = batch((64, 10))
    loss = sdc.as_torch_loss(sdc.CrossEntropyCriterion(index_base=0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss(x.requires_grad_(), y).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(x.grad, torch.autograd.grad(F.cross_entropy(x, y), x)[0])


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
