"""`fit` on three local slots that other jobs take and give back. test_dynamic_allocation.py has real executors."""

import contextlib
import math
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import small_transformer
import torch
import tripwire
from pyspark import TaskContext
from slot_holder import holding, noting_spares
from tripwire import eventually, result, train

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import attempts, fit, sharding, waiting
from sparkdl_criteria.spark.transport import addresses, rendezvous

VIRTUAL = {"virtual_workers": 4}


@pytest.fixture(scope="module")
def alone(spark):
    return result(train(spark, **VIRTUAL))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(rendezvous, "_GRACE_SECONDS", 4)
    monkeypatch.setattr(waiting, "_FIRST_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(waiting, "_SECONDS_BEFORE_FIRST_LINE", 0.5)


@pytest.fixture
def unreachable(monkeypatch):
    """This process announces an address of loopback at which it does not listen."""
    monkeypatch.setattr(addresses, "of_caller", lambda _: addresses.Hosts("127.0.0.1", "127.0.0.2"))


def workers(run):
    return [record["workers"] for record in run.history]


def train_unsaved(spark, criterion, **settings):
    return fit(tripwire.rows(spark), tripwire.new_model(), criterion, **tripwire.SETTINGS | VIRTUAL | settings)


@pytest.mark.usefixtures("impatient")
def test_a_run_starts_with_fewer_workers_and_takes_more(spark, tmp_path, monkeypatch, capsys, alone):
    gate, spare = tmp_path / "gate", tmp_path / "spare"
    monkeypatch.setattr(rendezvous.Rendezvous, "offer", noting_spares(rendezvous.Rendezvous.offer, spare))
    criterion = tripwire.Squares(lambda: (gate.touch(), eventually(spare.exists)), tmp_path / "tripped")
    with holding(spark, gate):
        run = train_unsaved(spark, criterion, num_workers=4, min_workers=2)
    assert (workers(run), result(run), run.resumed_steps) == ([2, 2, 3], alone, 0)
    pytest.LineMatcher(capsys.readouterr().err.splitlines()).re_match_lines(
        [
            r"fit: waiting for task slots: \d of 3 workers have one; 2 would do",
            "fit: 2 of 4 workers have a task slot; starting with those",
            "fit: more slots have come; going on with 3 workers",
        ]
    )


@pytest.mark.usefixtures("impatient")
def test_after_a_loss_a_run_goes_on_with_the_workers_that_there_are(spark, tmp_path, alone):
    queued = tmp_path / "queued"
    criterion = tripwire.Squares(
        lambda: (eventually(queued.exists), time.sleep(1), os.kill(os.getpid(), signal.SIGKILL)), tmp_path / "tripped"
    )
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(train_unsaved, spark, criterion, num_workers=3, min_workers=1)
        assert eventually((tmp_path / "tripped").exists)
        with holding(spark, tmp_path / "gate", wait=False):  # It takes the slot of the killed worker.
            queued.touch()
            run = running.result()
    assert (workers(run), result(run), run.resumed_steps) == ([3, 2, 2], alone, tripwire.TRIPPING_STEP - 1)


@pytest.mark.usefixtures("impatient")
def test_waiting_workers_give_their_slots_back(spark, tmp_path, monkeypatch, alone):
    """The third slot comes free only after another job has run, for which the waiting workers leave no slot."""
    gate, present, show = tmp_path / "gate", set(), waiting.ShownWait.show
    monkeypatch.setattr(waiting.ShownWait, "show", lambda wait, count: (present.add(count), show(wait, count)))
    with holding(spark, gate), ThreadPoolExecutor(1) as pool:
        running = pool.submit(train, spark, num_workers=3, start_timeout=120, **VIRTUAL)
        assert eventually(lambda: 2 in present)
        assert spark.range(0, 1, 1, 1).count() == 1
        gate.touch()
        assert result(running.result()) == alone


@pytest.mark.usefixtures("impatient")
def test_two_fits_on_too_few_slots_take_turns(spark, alone):
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(train, spark, num_workers=count, **VIRTUAL) for count in (2, 3)]
        assert [result(run.result()) for run in runs] == [alone] * 2


@pytest.mark.parametrize(("count", "taken", "seconds"), [(3, 1, 6), (3, 3, 2), (1, 3, 2)])
def test_a_wait_ends_in_an_error(spark, tmp_path, count, taken, seconds):
    message = f"num_workers is {count}, but after {seconds} seconds only {3 - taken} had a task slot; other jobs were"
    with holding(spark, tmp_path / "gate", taken), pytest.raises(ValueError, match=message):
        train(spark, num_workers=count, start_timeout=seconds)


def test_a_wait_also_ends_if_all_slots_go_after_the_first_task(spark, tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:

        def taking_all(*arguments, by_worker=sharding.by_worker):
            stack.enter_context(holding(spark, tmp_path / "gate", 3))
            return by_worker(*arguments)

        monkeypatch.setattr(sharding, "by_worker", taking_all)
        with pytest.raises(ValueError, match="after 5 seconds only 0 had a task slot; other jobs were"):
            train(spark, num_workers=2, start_timeout=5)


@pytest.mark.usefixtures("unreachable")
def test_workers_meet_and_return_large_weights_without_reaching_the_caller(spark, monkeypatch, capsys, alone):
    monkeypatch.setattr(attempts, "_RESULT_BYTES", 100)
    with pytest.warns(UserWarning, match="without checkpoint_dir the run takes no more workers"):
        assert result(train(spark, num_workers=2, min_workers=1, **VIRTUAL)) == alone
    assert "fit: no live progress" in capsys.readouterr().err
    assert eventually(lambda: not tripwire.remains(psutil.Process().children(recursive=True)), 20)


@pytest.mark.parametrize("count", [1, 2])
def test_large_weights_come_back_whole(spark, count):
    table = sdc.LookupTable(1_200_001, 4)
    df = spark.createDataFrame([(1, [0.0] * 4), (1_200_001, [0.0] * 4)], ["features", "label"])
    run = fit(df, table, sdc.MSECriterion(), optimizer=sdc.SGD(2), epochs=1, num_workers=count)
    table.weight[[0, -1]] /= 2
    np.testing.assert_array_equal(run.model.weight, table.weight)


def test_a_module_with_dropout_and_batch_norm_gives_the_same_bits(spark):
    encoder = small_transformer.seeded(small_transformer.Encoder, 3000, dropout=0.3)
    head = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.2))
    model, rows = sdc.Sequential().add(encoder).add(head), small_transformer.rows(spark, 60)
    settings = {"batch_size": 20, "epochs": 2, "virtual_workers": 5, "validation": rows.where("size(features) < 9")}
    first, second = (
        fit(rows.repartition(parts), model, tripwire.Squares(), num_workers=count, **settings)
        for count, parts in ((1, 1), (2, 5))
    )
    assert result(first) == result(second)
    assert first.history[-1]["validation_loss"] == second.history[-1]["validation_loss"]


def test_identical_rows_are_spread_whatever_the_partitions(spark, tmp_path):
    class Counting(tripwire.Squares):
        def backward(self, input, target):
            with open(tmp_path / str(TaskContext.get().partitionId()), "a") as notes:
                notes.write("." * len(input))
            return super().backward(input, target)

    clicks = spark.range(20_000).selectExpr("greatest(id % 70 - 61, 1) features", "array(1, 0) label")
    settings = {"batch_size": 2000, "epochs": 1, "num_workers": 3}
    first = fit(clicks, tripwire.new_model(), Counting(), **settings)
    assert sorted(len(path.read_text()) for path in Path(tmp_path).iterdir()) == [6666, 6667, 6667]
    assert result(fit(clicks.repartition(7), tripwire.new_model(), tripwire.Squares(), **settings)) == result(first)


def test_rows_that_differ_only_in_where_their_nulls_are_stay_apart(spark):
    df = spark.range(200).selectExpr("array(1.0) features", "if(id % 2 = 0, array(1.0, null), array(null, 1.0)) label")
    criterion = sdc.TimeDistributedMaskCriterion(sdc.MSECriterion(), padding_value=math.nan)
    model = sdc.Linear(1, 2, False, init_weight=np.zeros((2, 1)))
    run = fit(df, model, criterion, optimizer=sdc.SGD(0.5), batch_size=200, epochs=1, num_workers=2)
    np.testing.assert_allclose(run.model.weight, [[0.5], [0.5]])


def test_an_exception_in_the_dataframe_is_shown_at_once(spark, capsys):
    df = spark.range(9).selectExpr(
        "array(id) features", "int(java_method('java.lang.Integer', 'decode', 'x' || id)) label"
    )
    with pytest.raises(Exception, match="NumberFormatException") as caught:
        fit(df, sdc.Linear(1, 1), sdc.MSECriterion(), num_workers=2)
    assert not isinstance(caught.value, attempts.GaveUp)
    assert "attempt" not in capsys.readouterr().err


def test_a_model_that_a_worker_cannot_rebuild_is_not_tried_again(spark, capsys):
    class Foreign:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(ValueError, match="^an executor cannot rebuild the model or the criterion .*--py-files"):
        fit(tripwire.rows(spark), tripwire.new_model(), tripwire.Squares(Foreign()), num_workers=2)
    assert "attempt" not in capsys.readouterr().err


def test_a_run_leaves_sparks_python_workers_to_the_next(spark, tmp_path):
    class Noting(tripwire.Squares):
        def backward(self, input, target):
            (tmp_path / str(os.getpid())).touch()
            return super().backward(input, target)

    train_unsaved(spark, Noting(), num_workers=3)
    before = {process.pid for process in psutil.Process().children(recursive=True)}
    train_unsaved(spark, Noting(), num_workers=3)
    assert {int(path.name) for path in tmp_path.iterdir()} <= before


def test_the_interface_is_chosen_by_a_setting(spark, alone):
    session = spark.newSession()
    session.conf.set(addresses.INTERFACE_SETTING, "eth77")
    with pytest.raises(ValueError, match=r"interface is 'eth77', but .* has only .*\(127.0.0.1\).*; name an interface"):
        train(session, num_workers=2)
    session.conf.set(addresses.INTERFACE_SETTING, "127.0.0.0/8")
    assert result(train(session, num_workers=2, **VIRTUAL)) == alone


@pytest.mark.parametrize(
    ("interface", "variable", "expected"),
    [
        (None, "127.0.0.9", "127.0.0.9"),
        (None, "0.0.0.0", "127.0.0.1"),
        (None, "", "127.0.0.1"),
        (socket.if_indextoname(1), "127.0.0.9", "127.0.0.1"),
    ],
)
def test_a_worker_finds_its_own_address(monkeypatch, interface, variable, expected):
    monkeypatch.setenv("SPARK_LOCAL_IP", variable)
    assert addresses.Network(interface, "localhost").own_address() == expected
