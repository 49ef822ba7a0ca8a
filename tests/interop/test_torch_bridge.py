"""`as_torch_loss`, against PyTorch's own losses and autograd."""

import copy

import numpy as np
import pytest
import torch
from criterion_records import RECORDS
from torch.nn import functional as F

import sparkdl_criteria as sdc
from sparkdl_criteria.core.tables import leaves, map_leaves


@pytest.mark.parametrize("name", RECORDS)
def test_every_criterion_has_the_gradient_of_its_peer(name, rng):
    record = RECORDS[name]
    x, y = (map_leaves(torch.tensor, side) for side in record.sample(rng, 6))
    inputs = [own.requires_grad_() for own in leaves(x)]
    ours, theirs = sdc.as_torch_loss(record.criterion)(x, y), record.peer(x, y)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(-2.5 * loss, inputs) for loss in (ours, theirs)))


def test_memory_is_shared_in_both_directions():
    class Watching(sdc.Criterion):
        def forward(self, input, target):
            return 0.0

        def backward(self, input, target):
            raise NotImplementedError

        def forward_backward(self, input, target, out=None):
            self.seen = input, target, np.ones_like(input)
            return 0.0, self.seen[2]

    x, y, criterion = torch.zeros(3, 2, requires_grad=True), torch.zeros(3), Watching()
    sdc.as_torch_loss(criterion)(x, y).backward()
    assert [own.ctypes.data for own in criterion.seen] == [own.data_ptr() for own in (x, y, x.grad)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_retained_graph_and_narrow_floats(dtype):
    x, y = torch.randn(5, 4).to(dtype).T.requires_grad_(), torch.tensor([0, 4, 1, 1])
    loss = sdc.as_torch_loss(sdc.CrossEntropyCriterion(index_base=0))(x, y)
    first, second = (torch.autograd.grad(scale * loss, x, retain_graph=True)[0] for scale in (4, 1))
    (expected,) = torch.autograd.grad(F.cross_entropy(x.float(), y), x)
    torch.testing.assert_close((loss.dtype is torch.float32, first, second), (True, 4 * expected, expected))


def test_jagged_sequences_need_no_padding():
    rows, labels = [torch.randn(n, 3, requires_grad=True) for n in (2, 5)], [torch.ones(n, dtype=int) for n in (2, 5)]
    loss = sdc.as_torch_loss(sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion()))
    ours = loss(*(torch.nested.as_nested_tensor(own, layout=torch.jagged) for own in (rows, labels)))
    theirs = F.cross_entropy(torch.cat(rows), torch.cat(labels) - 1)
    torch.testing.assert_close(*((own, *torch.autograd.grad(own, rows)) for own in (ours, theirs)))


@pytest.mark.parametrize("changed", [lambda own: own, copy.deepcopy, lambda own: own.double()])
def test_an_optimizer_trains_the_last_layer(changed):
    module = changed(sdc.as_torch_loss(sdc.LinearCrossEntropyCriterion(4, 7, index_base=0)))
    weights = [own.detach().clone().requires_grad_() for own in module.parameters()]
    x, y = torch.randn(9, 4, dtype=weights[0].dtype), torch.randint(7, (9,))
    optimizer = torch.optim.SGD([*module.parameters(), *weights], 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (module(x, y) + F.cross_entropy(F.linear(x, *weights), y)).backward()
        optimizer.step()
    torch.testing.assert_close(list(module.parameters()), weights)


def test_inside_a_compiled_function():
    loss, x, y = sdc.as_torch_loss(sdc.MSECriterion()), torch.randn(4, requires_grad=True), torch.randn(4)
    torch.compile(lambda x: loss(2 * x, y), backend="aot_eager")(x).backward()
    torch.testing.assert_close(x.grad, 2 * x - y)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (torch.ones(2, device="meta"), torch.ones(2), "input is a torch.strided tensor on meta"),
        (torch.ones(2), torch.ones(2).to_sparse(), "target is a torch.sparse_coo tensor"),
        (torch.ones(2, dtype=int), torch.ones(2), "expected tensors of floats"),
        (torch.ones(2), torch.ones(2, requires_grad=True), r"pass target.detach\(\)"),
    ],
)
def test_what_cannot_work_is_refused(x, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sdc.as_torch_loss(sdc.MSECriterion())(x, y)
