"""Early stopping, the best weights and a criterion's weights in the step loop, also across checkpoints."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from models import chain
from replica import STEPS_PER_EPOCH, Halt, Listener, bits, train, untimed

import sparkdl_criteria as sdc
from sparkdl_criteria.io.fingerprint import describe
from sparkdl_criteria.training.checkpoints import Checkpointing
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.stopping import Stopping

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-1-best"


def new_plan(folder=None, epochs=9, patience=2, keep_best=True):
    """Two good epochs, and then a rate that does harm."""
    model = chain(sdc.LookupTable(30, 3), sdc.BiRecurrent().add(sdc.GRU(3, 2, 0.1))).reset(seed=0)
    criterion = sdc.TimeDistributedMaskCriterion(sdc.LinearCrossEntropyCriterion(2, 3)).reset(seed=0)
    for trainable in (model, criterion):
        trainable.set_weights([weight.astype(np.float64) for weight in trainable.get_weights()])
    schedule = sdc.SequentialSchedule().add(sdc.Warmup(steps=3), 2 * STEPS_PER_EPOCH).add(sdc.Warmup(5.0), 1)
    optimizer = sdc.SGD(0.3, learning_rate_schedule=schedule)
    saving = folder and Checkpointing(str(folder), 0, describe(model=model, criterion=criterion, optimizer=optimizer))
    return Plan(model, criterion, optimizer, 5, epochs, 0, 0.5, saving, Stopping(patience, 0.0, keep_best))


def all_bits(plan):
    return bits(plan.model) + bits(plan.criterion)


@pytest.mark.parametrize(
    ("losses", "patience", "min_delta", "last", "best"),
    [
        ([3, 2, 2, 2, 1], 2, 0, 4, 5),
        ([3, 4, 2, 4, 1], 2, 0, None, 5),
        ([3, 2.9, 2.8], 2, 0.25, 3, 3),
        ([3, 2.9, 2.7], 2, 0.25, None, 3),
        ([2, math.nan], 1, 0, 2, 1),
        ([math.nan, math.inf], 2, 0, 2, None),
        ([1, 1, 3], None, 0, None, 1),
    ],
)
def test_the_last_and_the_best_epoch(losses, patience, min_delta, last, best):
    history = [{"validation_loss": loss} for loss in losses]
    assert (Stopping(patience, min_delta).last_epoch(history), Stopping().best_epoch(history)) == (last, best)


def test_a_run_stops_and_returns_to_its_best_weights():
    stopped, short, last = new_plan(), new_plan(epochs=2, keep_best=False), new_plan(keep_best=False)
    history = train(stopped).history
    train(short), train(last)
    assert [record["learning_rate"] for record in history] == pytest.approx([0.3, 0.3, 20.3, 45.3])
    assert all_bits(stopped) == all_bits(short) != all_bits(last)
    assert bits(stopped.criterion) != bits(new_plan().criterion)


@pytest.mark.parametrize("step", [3, 11, 14, 20])
def test_it_goes_on_from_a_checkpoint_to_the_same_bits(tmp_path, step):
    expected = train(unbroken := new_plan())
    with pytest.raises(Halt):
        train(new_plan(tmp_path), listener=Listener(step))
    for resumed in (step - 1, 20):
        outcome = train(plan := new_plan(tmp_path))
        assert (outcome.resumed_steps, untimed(outcome.history)) == (resumed, untimed(expected.history))
        assert all_bits(plan) == all_bits(unbroken)


def test_more_patience_goes_on_and_less_is_refused(tmp_path):
    train(new_plan(tmp_path))
    assert len(train(new_plan(tmp_path, patience=3)).history) == 5
    with pytest.raises(ValueError, match="end the run after epoch 4, but checkpoint_dir is past that"):
        train(new_plan(tmp_path))


def test_a_checkpoint_of_format_1_keeps_the_best_weights_and_the_criterions(tmp_path):
    plan, unbroken = new_plan(shutil.copytree(FIXTURE, tmp_path / "copy")), new_plan()
    assert (train(plan).resumed_steps, train(unbroken).resumed_steps) == (16, 0)
    for mine, theirs in zip(plan.parameters(), unbroken.parameters(), strict=True):
        np.testing.assert_allclose(mine.value, theirs.value, rtol=0, atol=1e-12)
    assert repr(sdc.load(next(FIXTURE.iterdir()))) == repr(plan.model)
