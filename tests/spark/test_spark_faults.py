"""`fit` on real Spark, with workers that die, freeze, hang or are visited."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import small_transformer
import strangers
import tripwire
from tripwire import TRIPPING_STEP, eventually, result, train

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import fit
from sparkdl_criteria.spark.cluster.settings import at_most


@pytest.fixture(scope="module")
def unbroken(spark):
    return {workers: result(train(spark, num_workers=workers)) for workers in (1, 3)}


@pytest.fixture(autouse=True)
def _nothing_remains():
    yield
    assert eventually(lambda: not tripwire.remains(psutil.Process().children(recursive=True)))


@pytest.mark.parametrize(
    ("action", "workers", "rank", "settings", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 1, 0, {}, "Python worker exited"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), 1, 0, {"heartbeat_timeout": 5}, "worker 0 had no heartbeat"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), 3, 2, {"heartbeat_timeout": 5}, "worker 2 .* no heartbeat"),
        (lambda: time.sleep(600), 3, 1, {"step_timeout": 10}, "lives but sent nothing for 10 seconds"),
    ],
    ids=["killed alone", "frozen alone", "frozen", "stuck"],
)
def test_a_retry_ends_with_the_same_bits(spark, tmp_path, capsys, unbroken, action, workers, rank, settings, cause):
    run = train(spark, tmp_path / "run", action, rank, num_workers=workers, **settings)
    assert (result(run), run.resumed_steps) == (unbroken[workers], TRIPPING_STEP - 1)
    pytest.LineMatcher(capsys.readouterr().err.splitlines()).re_match_lines(
        [f"fit: attempt 1 of 4 failed: .*{cause}.*; trying again", "fit: continuing from the checkpoint of step 6"]
    )
    assert eventually(lambda: tripwire.is_gone(tripwire.tripped(tmp_path / "run")))


def test_a_transformer_with_dropout_ends_with_the_same_bits_after_a_worker_is_killed(spark, tmp_path):
    def run(dropout, criterion, **settings):
        module = small_transformer.seeded(small_transformer.Encoder, dropout=dropout)
        settings |= tripwire.SETTINGS | {"optimizer": sdc.AdamW(0.01), "num_workers": 2}
        return fit(small_transformer.rows(spark), module, criterion, **settings)

    unbroken = result(run(0.3, tripwire.Squares()))
    assert result(run(0.0, tripwire.Squares()))[1] != unbroken[1]
    killer = tripwire.Squares(lambda: os.kill(os.getpid(), signal.SIGKILL), tmp_path / "tripped", 1)
    broken = run(0.3, killer, checkpoint_dir=tmp_path / "run")
    assert result(broken) == unbroken
    # The first worker may have been ended while it wrote the checkpoint before the fault.
    assert broken.resumed_steps in (TRIPPING_STEP - 1, TRIPPING_STEP - 2)


def test_without_checkpoints_a_retry_starts_anew_and_endless_faults_end(spark, tmp_path, unbroken):
    def run(mark):
        criterion = tripwire.Squares(lambda: os._exit(1), mark)
        return fit(tripwire.rows(session), tripwire.new_model(), criterion, **tripwire.SETTINGS)

    session = spark.newSession()
    assert result(run(tmp_path / "once")) == unbroken[1]
    session.conf.set("spark.sql.legacy.setCommandRejectsSparkCoreConfs", "false")
    session.conf.set("spark.stage.maxConsecutiveAttempts", "1")
    with pytest.raises(RuntimeError, match=r"^fit: attempt 1 of 1 failed: Python worker exited .*pass checkpoint_dir"):
        run(tmp_path / "again")


def test_strangers_at_every_port_of_a_live_run(spark, tmp_path, capsys, unbroken):
    def listeners():
        everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
        ours = [process for process in everyone if process.name() != "java"]
        return [sock.laddr for process in ours for sock in process.net_connections() if sock.status == "LISTEN"]

    before, gate = listeners(), tmp_path / "gate"
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(train, spark, tmp_path / "run", lambda: eventually(gate.exists), num_workers=3)
        assert eventually((tmp_path / "run.tripped").exists)
        addresses = [address for address in listeners() if address not in before]
        assert len(addresses) == 3 + 2  # For heartbeats. The ports for gradients closed once all had connected.
        assert {address.ip for address in addresses} == {"127.0.0.1"}
        assert any("deleted" in found for found in tripwire.remains(psutil.Process().children(recursive=True)))
        with strangers.visiting([address.port for address in addresses]) as heard:
            time.sleep(0.5)
            gate.touch()
            assert result(running.result()) == unbroken[3]
            assert max(map(len, heard())) <= strangers.GREETING_BYTES
    assert not {"attempt", "424242"} & set(capsys.readouterr().err.split())


def test_more_epochs_other_workers_damage_and_refusals(spark, tmp_path, unbroken):
    train(spark, tmp_path, epochs=2)
    (tmp_path / "step-000000008.safetensors").write_bytes(b"")
    with pytest.warns(UserWarning, match="step-000000008.safetensors was damaged, so the run went on from step 7"):
        assert result(train(spark, tmp_path)) == unbroken[1]
    run = train(spark, tmp_path, num_workers=2)
    assert (result(run), run.resumed_steps) == (unbroken[1], 12)
    rows = tripwire.rows(spark)
    call = {"df": rows, "model": tripwire.new_model(), "criterion": tripwire.Squares(), **tripwire.SETTINGS}
    for change, message in [
        ({"batch_size": 49}, "batch_size is 49 now, but was 50"),
        ({"seed": 1}, "seed is 1 now, but was 0"),
        ({"max_grad_norm": 2}, "max_grad_norm is 2 now, but was inf"),
        ({"optimizer": sdc.Adam(0.5)}, "optimizer.learning_rate is 0.5 now, but was 0.05"),
        ({"criterion": sdc.MSECriterion()}, "criterion is MSECriterion now, but was Squares"),
        ({"model": run.model}, r"the first model\[0\].weight is"),
        ({"df": rows.replace(1, 2), "num_workers": 3}, "df is 200 rows with checksum"),
        ({"validation": rows}, "validation is 200 rows .* but was None"),
    ]:
        with pytest.raises(ValueError, match=f"^fit: checkpoint_dir {tmp_path} belongs to another run: {message}"):
            fit(**call | change, checkpoint_dir=tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["step-000000011.safetensors", "step-000000012.safetensors"]


def test_a_script_without_a_seed_goes_on_in_an_object_store(spark, bucket):
    df = spark.range(10).selectExpr("array(id / 10) features", "array(1) label")
    first, second = (fit(df, sdc.Linear(1, 1), tripwire.Squares(), checkpoint_dir=bucket) for _ in range(2))
    assert (second.resumed_steps, second.history) == (4, first.history)
    np.testing.assert_array_equal(second.model.weight, first.model.weight)


def test_a_folder_that_the_workers_do_not_share_is_refused(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # In the driver this leads to its original working directory, and in a worker to the worker's.
    with pytest.raises(OSError, match="worker 0 does not see checkpoint_dir"):
        train(spark, "/proc/self/cwd/checkpoints")


def test_overlapping_calls_leave_the_settings_as_they_were(spark):
    session, key = spark.newSession(), "spark.sql.execution.arrow.maxBytesPerBatch"
    for original, lowest in ((None, "9"), ("1k", "9"), ("8B", "8B")):
        if original:
            session.conf.set(key, original)
        with contextlib.ExitStack() as later:
            with at_most(session, key, 100):
                later.enter_context(at_most(session, key, 9))
            assert session.conf.get(key) == lowest
        assert session.conf.get(key, None) == original
