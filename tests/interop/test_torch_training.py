"""The step loop on PyTorch modules, with threads as workers, against one PyTorch process on the same batches."""

import copy
import math

import numpy as np
import pytest
import torch
from replica import Halt, Listener, bits
from threaded_fit import batch_rows, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparkdl_criteria as sdc
from sparkdl_criteria.io.fingerprint import describe
from sparkdl_criteria.training.checkpoints import Checkpointing
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.step import Stepper

ROWS, BATCH, EPOCHS = 12, 4, 2
RANDOM = np.random.default_rng(0)
IDS, IMAGES, Y = RANDOM.integers(0, 9, (ROWS, 3)), RANDOM.normal(size=(ROWS, 1, 4, 4)), RANDOM.normal(size=(ROWS, 2))
# The last worker has no row at all, and the others often none in a step.
RANKS = {1: [0] * ROWS, 2: [0] * 9 + [1] * 3, 3: [0, 1] * 6}


class Mixed(nn.Module):
    """A tied, a frozen and an unused weight, and one that only some batches use."""

    def __init__(self, sparse=False):
        super().__init__()
        self.words, self.pairs = nn.Embedding(9, 3), nn.Embedding(81, 3, sparse=sparse)
        self.frozen, self.unused, self.rare = nn.Linear(3, 3).requires_grad_(False), nn.Linear(2, 2), nn.Linear(3, 3)
        self.head = nn.Linear(3, 9, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        hidden = self.frozen(self.words(ids).sum(1) + self.pairs(9 * ids[:, 0] + ids[:, 1])).view(len(ids), -1)
        if (chosen := ids[:, 0] == IDS[0, 0]).any():
            hidden = hidden + chosen[:, None] * self.rare(hidden)
        return self.head(hidden.tanh())[:, :2]


def convolutional():
    norms = nn.BatchNorm2d(2), nn.BatchNorm1d(8, momentum=None, affine=False)
    return nn.Sequential(nn.Conv2d(1, 2, 3), norms[0], nn.ReLU(True), nn.Flatten(), norms[1], nn.Linear(8, 2))


def made(make):
    torch.manual_seed(0)
    return make().double()


def plan_of(module, optimizer, **settings):
    return Plan(sdc.TorchModule(module), sdc.MSECriterion(), optimizer, BATCH, EPOCHS, 0, 0.5, **settings)


def pytorch(module, x, make_optimizer, rate=lambda step: 1, repeats=None):
    module = copy.deepcopy(sdc.TorchModule(module)).module
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer := make_optimizer(module), rate)
    for rows in batch_rows(ROWS, BATCH, EPOCHS):
        rows = rows if repeats is None else np.repeat(rows, repeats[rows])
        optimizer.zero_grad()
        nn.functional.mse_loss(module(torch.tensor(x[rows])), torch.tensor(Y[rows])).backward()
        grads = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
        norm = math.hypot(*(grad.to_dense().norm() for grad in grads))
        for grad in grads:
            grad.mul_(min(0.5 / norm, 1))
        optimizer.step()
        schedule.step()
    return module.state_dict()


def assert_all_reach(results, expected):
    for trained, _ in results:
        torch.testing.assert_close(trained.model.module.state_dict(), expected, rtol=1e-9, atol=1e-11)
        assert bits(trained.model) == bits(results[0][0].model)


@pytest.mark.parametrize("workers", RANKS)
def test_adamw_with_a_schedule_and_a_rate_for_one_layer(workers):
    def make_optimizer(module):
        others = [parameter for name, parameter in module.named_parameters() if not name.startswith("pairs")]
        return torch.optim.AdamW(
            [{"params": others}, {"params": [module.pairs.weight], "lr": 0.01}], 0.1, weight_decay=0.3
        )

    plan = plan_of(module := made(Mixed), sdc.AdamW(0.1, 0.5, weight_decay=0.3))
    plan.model.scale_learning_rate(0.1, "pairs")
    expected = pytorch(module, IDS, make_optimizer, lambda step: 1 / (1 + 0.5 * step))
    assert_all_reach(results := train(plan, (IDS, Y), RANKS[workers], workers), expected)
    trained = results[0][0]
    assert trained.optimizer._states[trained.model._local_state()["rare.bias"]].skipped in range(1, 5)
    assert torch.equal(trained.model.module.unused.weight, module.unused.weight)


@pytest.mark.parametrize("workers", RANKS)
def test_a_sparse_embedding(workers):
    module = made(lambda: Mixed(sparse=True))
    expected = pytorch(module, IDS, lambda module: torch.optim.SGD(module.parameters(), 0.1))
    assert_all_reach(train(plan_of(module, sdc.SGD(0.1)), (IDS, Y), RANKS[workers], workers), expected)


def test_padding_updates_no_row_of_a_sparse_embedding():
    class Bag(nn.Embedding):
        def forward(self, ids, attention_mask):
            return (super().forward(ids) * attention_mask[..., None]).sum(1)

    ids = [np.arange(1, 2 + k % 3) * (k > 0) for k in range(ROWS)]
    plan = plan_of(made(lambda: Bag(9, 2, sparse=True)), sdc.Adam(0.1))
    [(alone, _)] = train(plan, (sdc.Sequences.from_list(ids), Y), RANKS[1], 1)
    assert_all_reach(train(plan, (sdc.Sequences.from_list(ids), Y), range(ROWS), ROWS), alone.model.module.state_dict())


@pytest.mark.parametrize("workers", RANKS)
@pytest.mark.parametrize("weights", [None, np.arange(ROWS) % 3 + 1], ids=["plain", "weighted"])
def test_batch_norm_sees_the_whole_batch(workers, weights):
    module = made(convolutional)
    expected = pytorch(module, IMAGES, lambda module: torch.optim.SGD(module.parameters(), 0.1), repeats=weights)
    assert_all_reach(train(plan_of(module, sdc.SGD(0.1)), (IMAGES, Y, weights), RANKS[workers], workers), expected)


def test_batch_norm_over_padding_gets_a_warning():
    module = nn.Sequential(nn.Unflatten(1, (1, -1)), nn.BatchNorm1d(1), nn.Flatten())
    with pytest.warns(UserWarning, match="batch norm counts their padding.*use LayerNorm"):
        sdc.TorchModule(module).forward(sdc.Sequences(np.arange(5.0), [2, 3]))


def test_workers_agree_on_any_other_buffer_and_warn():
    class Averaging(nn.Linear):
        def forward(self, x):
            if self.training:
                self.average.data.lerp_(x.mean(), 0.1)
            return super().forward((x - self.average).flatten(1))

    module = made(lambda: Averaging(16, 2))
    module.register_buffer("average", torch.zeros((), dtype=torch.float64))
    with pytest.warns(UserWarning, match="the buffer average changes with each worker's own rows"):
        results = train(plan_of(module, sdc.SGD(0.1)), (IMAGES, Y), RANKS[3], 3)
    assert_all_reach(results, results[0][0].model.module.state_dict())
    assert results[0][0].model.module.average != 0


def test_a_continued_run_with_dropout_ends_on_the_same_bits(tmp_path):
    def new_plan(folder=None, p=0.5, seed=0):
        torch.manual_seed(seed)
        plan = plan_of(nn.Sequential(Mixed(), nn.Dropout(p), nn.BatchNorm1d(2)), sdc.AdamW(0.1))
        return plan._replace(checkpointing=folder and Checkpointing(str(folder), 0, describe(model=plan.model)))

    def run(plan, **options):
        return train(plan, (IDS, Y), RANKS[1], 1, **options)[0][0].model

    plan, state = new_plan(), torch.get_rng_state()
    unbroken = run(plan)
    assert torch.equal(torch.get_rng_state(), state)
    assert bits(unbroken) != bits(run(new_plan(p=0.0)))
    with pytest.raises(Halt):
        run(new_plan(tmp_path), listener=lambda: Listener(halt_at=5))
    with pytest.raises(ValueError, match="belongs to another run: the code of model"):
        run(new_plan(tmp_path, p=0.4))
    with pytest.warns(UserWarning, match="model has other first weights than the run in checkpoint_dir"):
        continued = run(new_plan(tmp_path, seed=1))
    for model in (continued, sdc.load(max(tmp_path.iterdir()), like=new_plan().model)):
        torch.testing.assert_close(model.module.state_dict(), unbroken.module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("workers", [2, 3])
def test_a_large_module_gets_rows_of_similar_length_and_the_same_result(workers, monkeypatch):
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.hidden = nn.Embedding(9, 256), nn.Linear(256, 256)

        def forward(self, ids, attention_mask):
            seen.extend(attention_mask.sum(1).tolist() * self.training)
            return (self.hidden(self.embedding(ids)).relu_() * attention_mask[..., None]).sum(1)[:, :2]

    rows, seen = [RANDOM.integers(0, 9, length) for length in range(1, ROWS + 1)], []
    module = made(Wide)
    optimizer = torch.optim.SGD((expected := copy.deepcopy(module).eval()).parameters(), 0.01)
    for batch in batch_rows(ROWS, BATCH, EPOCHS):
        optimizer.zero_grad()
        outputs = torch.cat([expected(ids := torch.tensor(rows[k])[None], torch.ones_like(ids)) for k in batch])
        nn.functional.mse_loss(outputs, torch.tensor(Y[batch])).backward()
        optimizer.step()
    dealt, step = [], Stepper.step
    monkeypatch.setattr(
        Stepper,
        "step",
        lambda self, shares, name: dealt.append((self._group.rank, shares[0])) or step(self, shares, name),
    )
    plan = plan_of(module, sdc.SGD(0.01))._replace(max_grad_norm=math.inf)
    assert_all_reach(train(plan, (sdc.Sequences.from_list(rows), Y), [0] * ROWS, workers), expected.state_dict())
    assert sorted(seen) == sorted([*range(1, ROWS + 1)] * EPOCHS)
    first, last = ([samples.origins for rank, (samples, _) in dealt if rank == k] for k in (0, workers - 1))
    assert len(first) == 6
    assert all(short.max() < long.min() for short, long in zip(first, last, strict=True))


def test_a_nan_that_batch_norm_spreads_is_traced_to_its_row():
    (images := IMAGES.copy())[row := batch_rows(ROWS, BATCH, 1)[0].max(), 0, 2, 1] = np.nan
    with pytest.raises(FloatingPointError, match=rf"column0\[0, 2, 1\] is NaN in row {row} of"):
        train(plan_of(made(convolutional), sdc.SGD(0.1)), (images, Y), RANKS[1], 1)


class Blocks(nn.Module):
    """Large linear layers of which only one step of the output is read: twice the same, tied, computed and frozen."""

    def __init__(self, checkpointed):
        super().__init__()
        self.embedding, self.twice, self.frozen = nn.Embedding(256, 256), nn.Linear(256, 256), nn.Linear(256, 256)
        self.computed, self.tied = nn.utils.weight_norm(nn.Linear(256, 256)), nn.Linear(256, 256, bias=False)
        self.tied.weight, self.checkpointed = self.embedding.weight, checkpointed
        self.frozen.requires_grad_(False)

    def forward(self, ids):
        def block(hidden):
            return self.twice(self.frozen(self.twice(hidden).relu_()).cumsum(1))

        hidden = self.embedding(ids)
        hidden = checkpoint(block, hidden, use_reentrant=False) if self.checkpointed else block(hidden)
        return self.tied(self.computed(hidden))[:, 1, :2]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("workers", "checkpointed"), [(1, False), (2, True)])
def test_large_linear_layers_have_pytorchs_gradient(workers, checkpointed):
    plan = plan_of(made(lambda: Blocks(checkpointed)), sdc.SGD(0.1))
    expected = pytorch(plan.model.module, IDS, lambda module: torch.optim.SGD(module.parameters(), 0.1))
    assert_all_reach(results := train(plan, (IDS, Y), RANKS[workers], workers), expected)
    assert "forward" not in vars(results[0][0].model.module.twice)


class Wrapping(nn.Module):
    def __init__(self, forward, *parts):
        super().__init__()
        self.function, self.parts = forward, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


@pytest.mark.parametrize("reentrant", [False, True])
def test_batch_norm_in_a_checkpoint(reentrant):
    def forward(x, first, rest):
        return checkpoint(rest, first(x), use_reentrant=reentrant) if first.training else rest(first(x))

    module = made(lambda: Wrapping(forward, nn.Conv2d(1, 1, 1), convolutional()))
    expected = pytorch(module, IMAGES, lambda module: torch.optim.SGD(module.parameters(), 0.1))
    assert_all_reach(train(plan_of(module, sdc.SGD(0.1)), (IMAGES, Y), RANKS[3], 3), expected)


def test_batch_norm_that_only_some_workers_run_is_refused():
    module = made(lambda: Wrapping(lambda x, norm: norm(x) if len(x) > 2 else x * norm.weight, nn.BatchNorm1d(2)))
    with pytest.raises(ValueError, match="the workers ran different batch norms.*num_workers=1"):
        train(plan_of(module, sdc.SGD(0.1))._replace(batch_size=ROWS), (Y, Y), [0] * 11 + [1], 2)


def test_a_buffer_that_grows_is_refused():
    def forward(x, linear):
        linear.seen = torch.cat([linear.seen, x[:, 0]])
        return linear(x)

    (module := made(lambda: Wrapping(forward, nn.Linear(2, 2)))).parts[0].register_buffer("seen", torch.zeros(0))
    with pytest.raises(ValueError, match=r"the buffer seen changed its shape from \(0,\) to \(4,\) at step 1"):
        train(plan_of(module, sdc.SGD(0.1)), (Y, Y), RANKS[1], 1)


def test_a_worker_with_one_row_that_is_squeezed_or_empty():
    module = made(lambda: Wrapping(lambda x, linear: linear(x).sum(1).squeeze(), nn.Linear(3, 2)))
    x = sdc.Sequences.from_list([IDS[: k % 3] / 9 for k in range(ROWS)])
    [(alone, _)] = train(plan := plan_of(module, sdc.SGD(0.1)), (x, Y), RANKS[1], 1)
    assert_all_reach(train(plan, (x, Y), [0] * 9 + [1, 0, 2], 3), alone.model.module.state_dict())
