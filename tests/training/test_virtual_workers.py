"""`virtual_workers`: the same bits in any number of processes, and the result of a run without them."""

import copy
import math
import threading

import numpy as np
import pytest
import small_transformer
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import chain
from replica import Halt, Listener, in_threads, queued, untimed
from threaded_fit import taken

import sparkdl_criteria as sdc
from sparkdl_criteria.training.checkpoints import Checkpointing
from sparkdl_criteria.training.group import tree_nodes
from sparkdl_criteria.training.loop import Replica
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.store import Store

RNG, ROLES = np.random.default_rng(0), Roles("x", "y")
#: Which of 40 distinct rows each of 60 is. The first comes 21 times.
ROWS = np.append(np.arange(40), np.zeros(20, np.int64))
HASHES = RNG.integers(2**64, size=40, dtype=np.uint64)
IDS = [RNG.integers(1, 20, length) for length in RNG.integers(1, 9, 40)]
VECTORS, TARGETS = (RNG.standard_normal((40, size), np.float32) for size in (6, 2))


def tagger():
    table = sdc.LookupTable(20, 8, max_norm=2.5, should_scale_grad_by_freq=True)
    model = chain(table, sdc.Dropout(0.2), sdc.BatchNormalization(8), sdc.Linear(8, 3)).reset(seed=0)
    return model, sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion()), IDS, [ids % 3 + 1 for ids in IDS]


def both_float_types():
    last = sdc.Linear(5, 2, init_weight=np.full((2, 5), 0.1), init_bias=np.zeros(2))
    return chain(sdc.Linear(6, 5).reset(seed=0), sdc.Tanh(), last), sdc.MSECriterion(), VECTORS, TARGETS


def module(dropout=0.3):
    torch.manual_seed(0)
    nn = torch.nn
    parts = nn.Linear(6, 16, bias=False), nn.Dropout(dropout), nn.BatchNorm1d(16), nn.Dropout(dropout), nn.Linear(16, 2)
    return sdc.TorchModule(nn.Sequential(*parts)), sdc.MSECriterion(), VECTORS, TARGETS


def transformer(dropout=0.3):
    """Its table is so large that the rows of a step are dealt out anew."""
    encoder = small_transformer.seeded(small_transformer.Encoder, 500, dropout=dropout)
    return sdc.TorchModule(encoder), sdc.MSECriterion(), IDS, TARGETS


def train(case, processes, virtual, listener=Listener, **options):
    """The state and the history of the first process. Each process stores its rows in an order of its own."""
    model, criterion, x, y = case
    plan = Plan(model, criterion, sdc.SGD(0.05, momentum=0.9), 16, 2, 0, 1.0, virtual_workers=virtual, **options)
    parts = virtual or processes
    owners = (HASHES[ROWS] >> np.uint64(52)).astype(np.int64) * parts // 4096 * processes // parts

    def work(group):
        replica, store = copy.deepcopy(plan), Store("fit", ROLES)
        if len(rows := np.random.default_rng(processes).permutation(ROWS[owners == group.rank])):
            store.append(Samples(ROLES, [taken(x, rows), taken(y, rows)], rows), HASHES[rows].view(np.int64))
        store.number()
        held_out = Store("fit", ROLES)
        if len(rows):
            held_out.append(Samples(ROLES, [taken(x, rows), taken(y, rows)], rows), HASHES[rows].view(np.int64))
        held_out.number()
        try:
            outcome = Replica(replica, group, store, held_out).train(listener())
        except Halt:  # All halt at the same step.
            raise
        except Exception:
            group.stop()
            raise
        finally:
            store.close()
            held_out.close()
        return [array.value for array in replica.state()], untimed(outcome.history)

    return in_threads(queued(processes), work)[0]


def bits(result):
    return [array.tobytes() for array in result[0]], result[1]


@settings(max_examples=40)
@given(st.integers(1, 33), st.data())
def test_a_tree_sum_does_not_depend_on_who_holds_the_leaves(count, data):
    size = data.draw(st.integers(1, min(count, 9)))
    vectors = np.random.default_rng(count).standard_normal((count, data.draw(st.integers(0, 20))), np.float32)

    def work(group):
        leaves = range(*(-(-rank * count // size) for rank in (group.rank, group.rank + 1)))
        nodes = tree_nodes(leaves, count, arrays := [vectors[leaf].copy() for leaf in leaves])
        assert next(iter(nodes.values())) is arrays[0]
        return group.sum_tree(nodes).tobytes()

    (root,) = tree_nodes(range(count), count, list(vectors.copy())).values()
    np.testing.assert_allclose(root, vectors.sum(axis=0), atol=1e-5)
    assert in_threads(queued(size), work) == [root.tobytes()] * size


@pytest.mark.parametrize("case", [tagger, both_float_types, lambda: module(0), lambda: transformer(0)])
def test_any_number_of_processes_gives_the_same_bits_and_the_result_of_one_worker(case):
    first = train(case(), 1, 7)
    for processes in (2, 3, 7):
        assert bits(train(case(), processes, 7)) == bits(first)
    plain = train(case(), 1, None)
    for ours, expected in zip(first[0], plain[0], strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=2e-6)
    assert first[1] == [pytest.approx(record, rel=1e-5) for record in plain[1]]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("virtual")]


def test_a_checkpoint_goes_on_with_the_same_bits_in_other_processes(tmp_path):
    saving = Checkpointing(str(tmp_path), 0, {})
    with pytest.raises(Halt):
        train(tagger(), 3, 4, lambda: Listener(halt_at=6), checkpointing=saving)
    assert bits(train(tagger(), 2, 4, checkpointing=saving)) == bits(train(tagger(), 1, 4))


class MaxNorm(torch.nn.Linear):
    def forward(self, input):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.3)
        return super().forward(input)


class Shrinking(torch.nn.Linear):
    def forward(self, input):
        self.weight.data *= 0.9
        return super().forward(input)


def test_a_module_may_replace_a_weight_and_is_warned_of_writing_into_one():
    case = sdc.TorchModule(MaxNorm(6, 2)), sdc.MSECriterion(), VECTORS, TARGETS
    assert bits(train(case, 1, 4)) == bits(train(case, 4, 4))
    with pytest.warns(UserWarning, match="the forward pass writes into the weight weight, which virtual workers share"):
        train((sdc.TorchModule(Shrinking(6, 2)), *case[1:]), 1, 2)


class Uneven(sdc.Layer):
    """Calls the collective on some workers only."""

    def __init__(self, ranks, error=None):
        super().__init__()
        self.ranks, self.error = ranks, error

    def compute_output(self, input, context):
        if context.collective.size > 1 and context.collective.rank in self.ranks:
            context.collective.all_reduce(np.ones(1))
        elif context.collective.size > 1 and self.error:
            raise self.error
        return input, None

    def compute_gradient(self, input, saved, grad_output, context):
        return grad_output


@pytest.mark.parametrize("ranks", [{0}, {1}, {0, 2}])
@pytest.mark.parametrize(("error", "message"), [(None, "different calls of context.collective"), (KeyError(1), "1")])
def test_workers_out_of_step_or_failing_do_not_hang(ranks, error, message):
    model = chain(sdc.Linear(6, 2), Uneven(ranks, error))
    with pytest.raises(type(error or ValueError()), match=message):
        train((model, sdc.MSECriterion(), VECTORS, TARGETS), 1, 3)


def test_a_loss_that_is_not_finite_names_its_row():
    vectors = VECTORS.copy()
    vectors[17, 2] = math.nan
    with pytest.raises(FloatingPointError, match=r"x\[2\] is NaN in row 17 "):
        train((module()[0], sdc.MSECriterion(), vectors, TARGETS), 2, 5)
