"""`_bind` and `BoundLoss` carry criteria over a whole sequence and over the global batch, with weights and decode."""

import numpy as np
import pytest
import torch
from replica import in_threads, queued

import sparkdl_criteria as sdc
from sparkdl_criteria.core.parameter import Parameter, standard_normal
from sparkdl_criteria.core.sequences import as_sequences, like, values_of
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion, Decoder, bind
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.loops import ReductionLoop
from sparkdl_criteria.criteria.engine.totals import SUM, Reduction
from sparkdl_criteria.training.replicas import all_reduce_totals


class Bound(BoundLoss):
    """One loss for each sample. `compute(scales)` gives the losses, and the gradient for those scales."""

    def __init__(self, input, info, compute):
        self.input, self._info, self._compute = input, info.for_samples("test", len(input)), compute
        loop = ReductionLoop(self._info, len(input), 1)
        loop.count_all(1)
        self.totals = sdc.Totals._of([Reduction(True)], [loop.sums])

    def run(self, grad_scales=None, grad_input=None, accumulate=False):
        info = self._info
        segments, weights = info.segment_ids(len(self.input)), info.weights if len(info.weights) else 1.0
        losses, grad = self._compute(None if grad_scales is None else grad_scales[0][segments] * weights)
        self.totals._sums[0][SUM] = np.bincount(segments, weights * losses, info.n_segments)
        if grad_scales is not None:
            values_of(grad_input)[...] = grad + (values_of(grad_input) if accumulate else 0)


class SequenceSum(BuiltInCriterion, Decoder):
    """(the sum over a sequence's steps of x · weight, minus the sum of its target)². The lengths need not agree."""

    def __init__(self):
        self._weight = Parameter._drawn("SequenceSum", "weight", (2,), standard_normal, np.array([0.5, -2.0]))

    def _local_parameters(self):
        return [self._weight]

    def decode(self, input):
        return like(input, (values_of(input) @ self._weight.value > 0).astype(np.int64))

    def _bind(self, input, target, info):
        x = as_sequences(input)
        sums = np.array([x[k].sum(axis=0) for k in range(len(x))])
        errors = sums @ self._weight.value - [target[k].sum() for k in range(len(x))]

        def compute(scales):
            if scales is None:
                return errors**2, None
            self._weight._grad_values[...] += (2 * scales * errors) @ sums
            return errors**2, np.repeat(2 * scales * errors, x.lengths)[:, None] * self._weight.value

        return Bound(input, info, compute)


class GlobalDice(BuiltInCriterion):
    """1 - 2 sum(x y) / (sum(x) + sum(y)) over the batch of all workers. Each sample reports that same loss."""

    def _bind(self, input, target, info):
        sums = np.array([2 * (input * target).sum(), input.sum() + target.sum()])
        info.collective.all_reduce(sums)
        overlap, size = sums

        def compute(scales):
            losses = np.full(len(input), 1 - overlap / size)
            if scales is None:
                return losses, None
            info.collective.all_reduce(scale := np.array([scales.sum()]))
            return losses, scale * (overlap / size - 2 * target) / size

        return Bound(input, info, compute)


def test_a_criterion_over_sequences_with_weights_and_decode(rng):
    x, y = sdc.Sequences(rng.standard_normal((6, 2)), [3, 1, 2]), sdc.Sequences(rng.standard_normal(4), [1, 2, 1])
    criterion = sdc.MultiCriterion().add(inner := SequenceSum(), 3.0)
    values, weight = torch.tensor(x.values, requires_grad=True), torch.tensor([0.5, -2.0]).double().requires_grad_()
    pairs = zip(values.split([3, 1, 2]), torch.tensor(y.values).split([1, 2, 1]), strict=True)
    each = torch.stack([3 * ((steps @ weight).sum() - target.sum()) ** 2 for steps, target in pairs])
    each.mean().backward()

    loss, grad = criterion.forward_backward(x, y)
    assert loss == pytest.approx(each.mean().item())
    np.testing.assert_allclose(grad.values, values.grad)
    np.testing.assert_allclose(criterion.get_gradients()[0], weight.grad)
    np.testing.assert_allclose(criterion.sample_losses(x, y), each.detach())
    assert criterion.totals(x, y, sample_weights=[2, 0, 0]).loss == pytest.approx(each[0].item())
    assert criterion._only_decoder("test") is inner


@pytest.mark.parametrize("cuts", [[], [2], [0, 5], [1, 1, 6]])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: inner,
        lambda inner: sdc.MultiCriterion().add(inner),
        lambda inner: sdc.TransformerCriterion(inner, sdc.Identity()),
    ],
)
def test_a_criterion_over_the_global_batch_gives_one_result_for_any_split(rng, cuts, wrap):
    """Some workers have no rows."""
    x, y = rng.random((7, 3)), rng.random((7, 3))
    parts = list(zip(np.split(x, cuts), np.split(y, cuts), strict=True))

    def step(group):
        bound = bind(wrap(GlobalDice()), *parts[group.rank], BatchInfo(batched=True, collective=group))
        scales = all_reduce_totals(group, bound.totals)._grad_scales()
        bound.run(scales, grad := bound.new_grad_input())
        return bound.totals, grad

    totals, grads = zip(*in_threads(queued(len(parts)), step), strict=True)
    tensor, target = torch.tensor(x, requires_grad=True), torch.tensor(y)
    expected = 1 - 2 * (tensor * target).sum() / (tensor.sum() + target.sum())
    expected.backward()
    assert sum(totals).loss == pytest.approx(expected.item(), rel=1e-12)
    np.testing.assert_allclose(np.concatenate(grads), tensor.grad, rtol=1e-12)


def test_linear_cross_entropy_decodes_the_likeliest_label(rng):
    criterion, x = sdc.LinearCrossEntropyCriterion(4, 9), sdc.Sequences(rng.standard_normal((5, 4)), [2, 0, 3])
    labels = criterion.decode(x)
    assert labels.lengths.tolist() == [2, 0, 3]
    assert labels.values.tolist() == (criterion.linear.forward(x.values).argmax(axis=1) + 1).tolist()
