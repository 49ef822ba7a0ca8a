"""Checkpoints in the step loop: going on from any step, damage, disks, object stores and the stored format."""

import contextlib
import copy
import dataclasses
import math
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from criterion_records import RECORDS
from models import chain
from own_criteria import Huber, Quartic
from replica import ROLES, STEPS_PER_EPOCH, Halt, Listener, bits, in_threads, new_plan, queued, train, untimed

import sparkdl_criteria as sdc
from sparkdl_criteria.io import model_file, tensor_file
from sparkdl_criteria.io.fingerprint import describe, difference
from sparkdl_criteria.training import checkpoints
from sparkdl_criteria.training.checkpoints import Checkpointing, Checkpoints, Position
from sparkdl_criteria.training.folder import Folder, checked_location
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.samples import Samples
from sparkdl_criteria.training.store import Store

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-1"


def stored(folder):
    return sorted(os.listdir(folder))


def name(step):
    return f"step-{step:09}.safetensors"


def halted(plan, step):
    """The checkpoint of `step` itself is not written."""
    with pytest.raises(Halt):
        train(plan, listener=Listener(step))


def assert_continues(folder, resumed, **settings):
    plan, unbroken, listener = new_plan(folder, **settings), new_plan(**settings), Listener()
    outcome = train(plan, listener=listener)
    assert untimed(outcome.history) == untimed(train(unbroken).history)
    assert bits(plan.model) == bits(unbroken.model)
    assert (outcome.resumed_steps, listener.steps) == (
        resumed,
        [*range(resumed + 1, STEPS_PER_EPOCH * plan.epochs + 1)],
    )
    return outcome


@pytest.mark.parametrize(
    "optimizer", [sdc.Adam(0.05, 0.1), sdc.SGD(0.1), sdc.SGD(0.1, 0.1, 0.01, 0.9, 0.5)], ids=["Adam", "SGD", "momentum"]
)
def test_a_run_goes_on_from_any_step_to_the_same_bits(tmp_path, optimizer):
    for step in range(1, 11):
        halted(new_plan(tmp_path / str(step), optimizer=optimizer), step)
        assert_continues(tmp_path / str(step), step - 1, optimizer=optimizer)
        assert stored(tmp_path / str(step)) == [name(9), name(10)]


def test_each_epoch_is_saved_and_more_can_follow(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    halted(new_plan(tmp_path, math.inf), 8)
    for resumed, epochs in ((5, 2), (10, 2), (10, 4)):
        assert_continues(tmp_path, resumed, seconds=math.inf, epochs=epochs)
    with pytest.raises(ValueError, match="epochs is 3, but checkpoint_dir .* has reached epoch 4; "):
        train(new_plan(tmp_path, epochs=3))
    assert stored(tmp_path) == ["notes.txt", name(15), name(20)]


def test_damage_anywhere_falls_back_to_the_one_before(tmp_path):
    halted(new_plan(tmp_path / "whole"), 10)
    data = (tmp_path / "whole" / name(9)).read_bytes()
    cuts = [data[:length] for length in (0, 5, 8, 300, len(data) - 1)] + [bytes(len(data)), data + b"\0"]
    flips = [data[:k] + bytes([data[k] ^ 1]) + data[k + 1 :] for k in range(0, len(data), 149)]
    for k, damaged in enumerate(cuts + flips):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(k))
        (folder / name(9)).write_bytes(damaged)
        assert assert_continues(folder, 8).damaged == [str(folder / name(9))]
    for step in (8, 9):
        (tmp_path / "whole" / name(step)).write_bytes(data[:-1])
    assert len(assert_continues(tmp_path / "whole", 0).damaged) == 2


def test_two_runs_that_start_on_one_empty_folder_do_not_mix(tmp_path):
    class Rival(Listener):
        def stepped(self, state):
            train(new_plan(tmp_path, optimizer=sdc.SGD(0.1)))

    with pytest.raises(ValueError, match="belongs to another run: optimizer is Adam now, but was SGD; "):
        train(new_plan(tmp_path), listener=Rival())
    assert_continues(tmp_path, 10, optimizer=sdc.SGD(0.1))


def test_a_file_that_is_gone_after_it_was_listed_is_passed_over(tmp_path):
    halted(new_plan(tmp_path), 4)
    (tmp_path / name(7)).symlink_to(tmp_path / "gone")
    assert assert_continues(tmp_path, 3).damaged == []


def test_a_checkpoint_of_format_1_goes_on_and_opens_as_a_model(tmp_path):
    folder, unbroken = shutil.copytree(FIXTURE, tmp_path / "copy"), new_plan()
    outcome, expected = train(plan := new_plan(folder)), train(unbroken)
    assert outcome.resumed_steps == 7
    del expected.history[0]["learning_rate"]  # A stored record need not have it.
    assert untimed(outcome.history) == [pytest.approx(record, rel=1e-12) for record in untimed(expected.history)]
    halted(seventh := new_plan(), 7)
    for model, reference in ((plan.model, unbroken.model), (sdc.load(FIXTURE / name(7)), seventh.model)):
        for mine, theirs in zip(model.get_weights(), reference.get_weights(), strict=True):
            np.testing.assert_allclose(mine, theirs, rtol=0, atol=1e-12)


def test_private_folders_are_not_shared_and_no_error_names_checkpoint_dir(tmp_path):
    def private(folder, rows="9 rows", group=None):
        plan = new_plan()
        for parameter in plan.parameters():
            parameter.frozen = True
        plan.optimizer.step(plan.trained)
        settings = Checkpointing(str(tmp_path / folder), 0, {"df": rows, "validation": "None"}, private=True)
        return Checkpoints(settings, plan.trained, plan.optimizer, 2, group or ProcessGroup())

    def restore(group):
        restored = private(str(group.rank), group=group)
        return restored.restore().step, restored.latest_file

    first = private("0")
    assert (first.restore().step, first.latest_file) == (0, None)
    assert (first.save_if_due(Position(3), 1), first.latest_file) == (True, name(3))
    assert in_threads(queued(2), restore) == [(3, name(3))] * 2
    (tmp_path / "file").touch()
    for folder, message in (("0", "gave other rows when it was read again .* store it first"), ("file", "temporary")):
        with pytest.raises((ValueError, OSError), match=message) as caught:
            private(folder, "8 rows").restore()
        assert "checkpoint_dir" not in str(caught.value)


class Holder(sdc.Layer):
    """Arrays of many types and sizes, one of them empty and one not in row-major order."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.weights = [
            sdc.Parameter(rng.standard_normal(shape, dtype)) for shape, dtype in (((7, 9), "f4"), (5, "f8"))
        ]
        self.buffers = [sdc.Buffer(rng.integers(9, size=shape).astype("i2")) for shape in ((), 0, (5, 11))]
        self.buffers[2]._assign(np.asfortranarray(self.buffers[2].value))

    def compute_output(self, input, context):
        return input, None


def after_a_step(folder, seed, group=None):
    """Checkpoints, and a function that gives all arrays that they cover."""
    model, optimizer = Holder(seed), sdc.Adam()
    for parameter in model.weights:
        parameter.grad += parameter.value
    optimizer.step(model)
    saving = Checkpoints(
        Checkpointing(str(folder), 0, {}), (model, sdc.MSECriterion()), optimizer, 9, group or ProcessGroup()
    )
    return saving, lambda: [
        *(array.value for array in (*model.weights, *model.buffers)),
        *(moment for parameter in model.weights for moment in optimizer._states[parameter][1:3]),
    ]


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (tensor_file, checkpoints):
        monkeypatch.setattr(module, "PIECE_BYTES", 40)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_every_worker_is_restored_in_place_by_small_messages(tmp_path, small_pieces, workers):
    saving, saved = after_a_step(tmp_path, 0)
    saving.save_if_due(Position(4, history=[{"loss": 0.5}]), 1)

    def restore(group):
        send, sizes = group._send, []
        group._send = lambda to, message: (
            sizes.append(sum(part.nbytes for part in message.values())),
            send(to, message),
        )
        restoring, arrays = after_a_step(tmp_path, 1 + group.rank, group)
        before, position = arrays(), restoring.restore()
        assert (position.step, position.history) == (4, [{"loss": 0.5}])
        assert all(now is earlier for now, earlier in zip(arrays(), before, strict=True))
        np.testing.assert_equal(arrays(), saved())
        return sum(size > 40 for size in sizes)

    # Only the position, which goes once to each of the others, is larger than a piece.
    assert sum(in_threads(queued(workers), restore)) == workers - 1


def test_a_damaged_file_changes_no_array(tmp_path, small_pieces):
    after_a_step(tmp_path, 0)[0].save_if_due(Position(4), 1)
    data = (tmp_path / name(4)).read_bytes()
    for place in range(len(data) - 1, 8 + int.from_bytes(data[:8], "little"), -23):
        (tmp_path / name(4)).write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        restoring, arrays = after_a_step(tmp_path, 1)
        assert (restoring.restore().step, len(restoring.damaged)) == (0, 1)
        np.testing.assert_equal(arrays(), after_a_step(tmp_path, 1)[1]())


def test_a_file_that_changes_after_it_was_verified_is_not_taken(tmp_path, small_pieces, monkeypatch):
    def verify_and_cut(*arguments):
        result = verify(*arguments)
        if (newest := tmp_path / name(5)).stat().st_size == size:
            os.truncate(newest, size - 1)
        return result

    saving = after_a_step(tmp_path, 0)[0]
    for step in (4, 5):
        saving.save_if_due(Position(step), 1)
    data, verify = (tmp_path / name(5)).read_bytes(), checkpoints._verified
    size = len(data)
    monkeypatch.setattr(checkpoints, "_verified", verify_and_cut)
    assert after_a_step(tmp_path, 1)[0].restore().step == 4
    (tmp_path / name(4)).unlink()
    (tmp_path / name(5)).write_bytes(data)
    with pytest.raises(OSError, match=f"{name(5)} in checkpoint_dir .* changed while it was read"):
        after_a_step(tmp_path, 1)[0].restore()


def test_a_later_format_is_refused_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(model_file, "FORMAT_VERSION", 99)
        halted(new_plan(tmp_path), 2)
    with pytest.raises(ValueError, match="has format version 99, .*upgrade"):
        train(new_plan(tmp_path))
    assert stored(tmp_path) == [name(1)]


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("only root can mount a small disk")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_or_read_only_disk_keeps_the_checkpoints(small_disk):
    settings = {"rows": 3000}
    halted(new_plan(small_disk, **settings), 4)
    (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - 100_000))
    with pytest.raises(OSError, match=rf"^fit: cannot write into checkpoint_dir {small_disk} \(No space left"):
        train(new_plan(small_disk, **settings))
    assert stored(small_disk) == ["ballast", name(2), name(3)]
    (small_disk / "ballast").unlink()
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with pytest.raises(OSError, match=r"^fit: cannot write into checkpoint_dir .* \(Read-only file system\)"):
        train(new_plan(small_disk, **settings))
    with pytest.raises(OSError, match=r"^fit: a worker cannot keep its rows in .* \(Read-only .*spark.local.dir"):
        Store("fit", ROLES, small_disk)
    subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
    assert_continues(small_disk, 3, **settings)


@pytest.mark.parametrize("rows", [10, 100_000])
def test_rows_that_fill_the_disk_give_it_back(small_disk, rows):
    def fill(store):
        for _ in range(1_000_000 // rows):
            store.append(Samples(ROLES, [np.ones(rows)] * 2, np.arange(rows)), np.arange(rows))

    with (
        pytest.raises(OSError, match=r"^fit: a worker cannot keep its rows in .* \(No space left"),
        contextlib.closing(Store("fit", ROLES, small_disk)) as store,
    ):
        fill(store)
    assert (stored(small_disk), shutil.disk_usage(small_disk).used) == ([], 0)


def test_in_an_object_store(bucket):
    location = checked_location(bucket.replace("s3://", "s3a://"))
    halted(new_plan(location), 8)
    assert_continues(location, 7)
    assert sorted(Folder(location).names()) == [name(9), name(10)]
    with pytest.raises(ValueError, match=r"^fit: checkpoint_dir s3://models-\d+/run/ belongs to another run"):
        train(new_plan(location, optimizer=sdc.SGD()))


def test_locations(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert checked_location(Path("a b")) == checked_location("a b/") == str(tmp_path / "a b")
    for uri in ((tmp_path / "a b").as_uri(), f"file:{tmp_path}/c"):
        assert_continues(checked_location(uri), 0)
    assert stored(tmp_path) == ["a b", "c"]
    (tmp_path / "file").touch()
    for value, message in [
        (3, "checkpoint_dir is 3, expected"),
        ("", "checkpoint_dir is '', expected"),
        (Path("s3://me:hunter2@bucket/run"), "checkpoint_dir is s3:/bucket/run, expected"),
        ("nope://me:hunter2@bucket/run?token=hunter2", "cannot open checkpoint_dir nope://bucket/run "),
        ("nope://me:a/hunter2@bucket/run", "cannot open checkpoint_dir nope://bucket/run "),
        ("nope://host:80/me@work/run", "cannot open checkpoint_dir nope://host:80/me@work/run "),
        ("file", "cannot create checkpoint_dir"),
    ]:
        with pytest.raises((TypeError, ValueError, OSError), match=message) as caught:
            train(new_plan(checked_location(value)))
        assert "hunter2" not in str(caught.value)


def _with(value, **attributes):
    vars(value).update(attributes)
    return value


def _pair(weight):
    return sdc.MultiCriterion().add(sdc.MSECriterion()).add(sdc.AbsCriterion(), weight)


_SHARED, _Options = sdc.Linear(2, 2), dataclasses.make_dataclass("Options", ["margin"])
_OTHER_VALUES = [
    (pd.Series([1.0, 2.0]), pd.Series([1.0, 3.0])),
    (pd.Series(["a", None]), pd.Series(["b", None])),
    ({"a", "b"}, {"a", "c"}),
    (signal.SIGINT, signal.SIGTERM),
    (range(2), range(3)),
    (_Options(1), _Options(2)),
]


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        (chain(sdc.ReLU()), chain(sdc.Tanh()), r"it\[0\] is Tanh now, but was ReLU"),
        (chain(sdc.ReLU(), sdc.Tanh()), chain(sdc.ReLU()), r"it\[1\] is absent now, but was Tanh"),
        (sdc.Dropout(), sdc.Dropout(0.1), "it.init_p is 0.1 now, but was the default"),
        (chain(_SHARED, _SHARED), chain(_SHARED, sdc.Linear(2, 2)), r"was the same as it\[0\]"),
        (sdc.Linear(2, 2).reset(seed=0), sdc.Linear(2, 2).reset(seed=1), r"the first it.weight is float32\[2, 2\]"),
        (sdc.Linear(2, 2), sdc.Linear(2, 2, init_bias=[0, 0]), "the first it.bias .* but was drawn at random"),
        (*(sdc.Linear(2, 2, wRegularizer=sdc.L2Regularizer(k)) for k in (1, 2)), "it.wRegularizer.l2 is 2 now"),
        (*(sdc.ClassNLLCriterion(np.r_[np.ones(999), k, np.ones(999)]) for k in (1, 2)), "it.weights is float"),
        (*(sdc.LinearCrossEntropyCriterion(2, 2).reset(seed=k) for k in (1, 2)), "the first it.linear.weight is"),
        (
            *(sdc.SGD(learning_rate_schedule=sdc.SequentialSchedule().add(sdc.Cosine(k), 1)) for k in (1, 2)),
            r"it.learning_rate_schedule\[0\].max_iteration is 2 now",
        ),
        (_pair(1), _pair(2), r"it\[1\]'s weight is 2 now, but was 1"),
        (*(sdc.TimeDistributedMaskCriterion(Huber(k)) for k in (1, 2)), "it.criterion.delta is 2 now, but was 1"),
        (_with(Quartic(), powers=[2, 4]), _with(Quartic(), powers=[2, 6]), r"it.powers is \[2, 6\] now"),
        (*(sdc.TransformerCriterion(Quartic(), sdc.Linear(2, 2)) for _ in range(2)), "it.input_transformer.weight is"),
        *((Huber(first), Huber(second), "it.delta is") for first, second in _OTHER_VALUES),
        (Quartic(), _with(Quartic(), size_average=False), "it.size_average is False now, but was True"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_difference_is_named(before, now, message):
    assert re.search(message, difference(describe(it=before), describe(it=now)))


def test_a_new_draw_or_an_earlier_call_is_no_difference():
    assert describe(it=sdc.Linear(2, 2)) == describe(it=sdc.Linear(2, 2).reset())
    for record in RECORDS.values():
        assert describe(it=record.criterion) == describe(it=copy.deepcopy(record.criterion))
    used = Quartic()
    used.forward(np.ones(2), np.zeros(2))
    assert describe(it=used) == describe(it=Quartic())
