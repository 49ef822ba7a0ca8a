"""One script on a standalone cluster whose executors lack the package, through Spark Connect, and on Spark 3.5."""

import base64
import contextlib
import json
import os
import re
import shutil
import sys
import sysconfig
import uuid
import venv
from pathlib import Path

import failing_jobs
import numpy as np
import pytest
import tripwire
from cluster_site import BIN, QUICK_JVM, ROOT, SETTINGS, Site, free_port
from tripwire import TRIPPING_STEP, eventually
from zmq.utils import z85

pytestmark = pytest.mark.slow

OLD_SPARK = Path(sys.prefix, "spark-3.5", "pyspark")
LOCAL = ["--master", "local[2]"]


def standalone(site):
    """A master and a worker that starts three executors. Their Python has the dependencies and not the package."""
    venv.create(bare := site.folder / "bare", symlinks=True)
    Path(sysconfig.get_path("purelib", vars={"base": bare}), "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python, address = bare / "bin" / "python", ["--host", "127.0.0.1", "--webui-port", 0]
    assert site.start("bare", [python, "-c", "import sparkdl_criteria"]).wait() == 1
    archive = shutil.make_archive(site.folder / "package", "zip", ROOT, "sparkdl_criteria")
    url, conf = f"spark://127.0.0.1:{(port := free_port())}", ROOT / "conf" / "standalone.conf"
    # numba's simulator has only a GPU 0, so its refusal shows which one a task was given.
    gpus = json.dumps({"name": "gpu", "addresses": ["5", "6", "7"]})
    (discovery := site.folder / "gpus.sh").write_text(f"#!/bin/sh\necho '{gpus}'\n")
    discovery.chmod(0o700)
    (secret := site.folder / "secret.conf").write_text(
        f"{conf.read_text()}\nspark.authenticate.secret {uuid.uuid4().hex}\nspark.master.rest.enabled false\n"
        f"spark.worker.resource.gpu.amount 3\nspark.worker.resource.gpu.discoveryScript {discovery}\n"
        "spark.executor.resource.gpu.amount 1\nspark.task.resource.gpu.amount 1\n"
    )
    for name, options, ready in [
        ("master.Master", ["--port", port], "ALIVE"),
        ("worker.Worker", ["--cores", 3, "--work-dir", "work", url], "Successfully registered"),
    ]:
        command = [BIN / "spark-class", f"org.apache.spark.deploy.{name}", *address, "--properties-file", secret]
        site.serve(name, [*command, *options], ready)
    options = ["--master", url, "--py-files", archive, "--properties-file", secret, "--executor-cores", 1]
    options += ["--executor-memory", "512m", "--conf", f"spark.executor.extraJavaOptions={QUICK_JVM}"]
    # No Unix socket fits in so deep a folder, so the workers use TLS, as between hosts.
    (deep := site.folder / ("x" * 110)).mkdir()
    options += ["--conf", f"spark.executorEnv.TMPDIR={deep}"]
    return site.run([BIN / "spark-submit", *SETTINGS, *options], 3, "save", PYSPARK_PYTHON=python)


def connect(site):
    return site.run([sys.executable], 2, "none", **site.serve_connect(LOCAL))


def spark_3_5(site):
    if not OLD_SPARK.exists():
        pytest.skip("make test-slow installs Spark 3.5")
    launcher = [OLD_SPARK / "bin" / "spark-submit", *SETTINGS, *LOCAL]
    return site.run(launcher, 2, "step", SPARK_HOME=OLD_SPARK, PYTHONPATH=OLD_SPARK.parent)


@pytest.fixture(scope="module", params=[standalone, connect, spark_3_5])
def seen(request, tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp(request.param.__name__))) as site:
        yield request.param(site) | {"kind": request.param}


def test_it_ran_where_it_should(seen):
    kind = seen["kind"]
    assert seen["version"].startswith("3.5." if kind is spark_3_5 else "4.")
    assert ("connect" in seen["session"]) == (kind is connect)
    assert seen["threads"] == [1]
    if kind is connect:
        assert seen["streamed"]
    if kind is spark_3_5:
        assert seen["jobs"] == [[1, 2], [1, 2]]
    if kind is standalone:
        assert len(seen["executors"]) == 3
        assert all("package.zip" in file for file in seen["package"])
        assert "num_workers is 4, but the executors have slots for 3 " in seen["too many"]
        assert re.search("GPU [567] is asked for, but numba finds 1", seen["gpu"])
        assert "evaluate: the executors' Python has no module own_criteria; " in seen["not shipped"]


def test_the_results_are_those_of_local_mode(spark, seen):
    run = tripwire.train(spark)
    for mine, theirs in zip(seen["unbroken"], tripwire.result(run), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-5, atol=1e-6)
    ids, labels = map(np.array, zip(*tripwire.rows(spark).collect(), strict=True))
    np.testing.assert_allclose(seen["predictions"], run.model.forward(ids), atol=1e-5)
    assert seen["losses"] == pytest.approx([((run.model.forward(ids) - labels) ** 2).sum() / 200] * 2, rel=1e-5)
    assert (seen["formula"], seen["vectors"], seen["volumes"]) == ([4.75 / 4, 0, 0.25, 1.5], 10, 0.375)
    assert seen["bad row"].startswith("LookupTable: features is 21, expected an id in 1..20 (row ")
    assert "epoch 3/3  step 12/12" in seen["site"].log("driver")


def test_a_large_module_and_a_layer_of_the_script_train_and_score_as_in_pytorch(seen):
    for name in ("embeddings", "scale", "predictions", "loss"):
        np.testing.assert_allclose(*seen["own model"][name], rtol=1e-6, atol=2e-6, err_msg=name)


def test_stages_and_the_doctor(seen):
    assert seen["token ids"] == [[2, 5, 7, 31, 32, 3], [2, 3], None]
    assert (seen["stages"], seen["doctor"]) == (5, [])
    assert seen["log loss"] == pytest.approx(np.log1p(np.exp(-1)))
    count = 3 if seen["kind"] is standalone else 1
    assert f"Executor {count} of {count}, on " in seen["site"].log("driver")


def test_failures_are_told_apart(seen):
    if seen["kind"] is not standalone:
        assert seen["failures"] == failing_jobs.EXPECTED


def test_rows_of_a_megabyte_come_a_few_at_a_time(seen):
    assert 1 << 19 <= max(seen["batch bytes"]) <= 3 << 20
    assert seen["settings left"] == [None, None]


def test_after_ctrl_c_or_a_killed_executor_the_bits_are_the_same(seen):
    assert (seen["busy"], seen["stopped"]) == (True, True)
    assert seen["after Ctrl-C"] == [seen["unbroken"], TRIPPING_STEP - 1]
    # The first worker may have been ended while it wrote the checkpoint before the fault.
    assert seen["kind"] is not standalone or seen["split"] == [True, True]
    assert seen["after a loss"] in [[seen["unbroken"], TRIPPING_STEP - k] for k in (1, 2)]


def test_no_process_or_rows_outlive_the_driver_and_a_killed_one_loses_nothing(spark, seen):
    site, folder = seen["site"], seen["site"].folder / "orphaned"
    if seen["kind"] is connect:  # The server stays, with its idle workers.
        assert eventually(lambda: not tripwire.remains(site.processes()))
    else:
        assert eventually(
            lambda: {process.pid for process in site.processes()} <= {daemon.pid for daemon in site.daemons}
        )
        assert not [path for path in site.folder.glob("local/**/blockmgr-*/*") if path.is_file()]
        assert len(list(folder.glob(".*.tmp"))) == (seen["kind"] is standalone)
        run = tripwire.train(spark, folder, num_workers=seen["workers"])
        assert (tripwire.result(run), run.resumed_steps) == (seen["unbroken"], TRIPPING_STEP - 1)
        assert sorted(os.listdir(folder)) == ["step-000000011.safetensors", "step-000000012.safetensors"]


def test_keys_appear_in_no_log(seen):
    folder = seen["site"].folder
    logs = [*folder.glob("*.log"), *folder.glob("work/*/*/std*"), *folder.glob("events/**/*"), *folder.glob("lost/*")]
    text = b"".join(path.read_bytes() for path in logs if path.is_file())
    assert b"SparkListenerJobStart" in text
    assert len(seen["keys"]) >= 10
    for key in map(str.encode, seen["keys"]):
        encoded = [base64.b64encode(key[k : k + 30]) for k in range(3)]
        assert not any(form in text for form in (key[:20], key.hex().encode(), z85.decode(key), *encoded))
