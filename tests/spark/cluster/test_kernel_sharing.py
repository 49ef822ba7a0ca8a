"""Three real executors with empty caches, of which the last has another kind of processor."""

import contextlib
import os
import sys
from pathlib import Path

import pytest
from cluster_site import BIN, QUICK_JVM, SETTINGS, Site, spark_home

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["classic", pytest.param("connect", marks=pytest.mark.long)])
def seen(request, tmp_path_factory):
    with contextlib.closing(Site(folder := tmp_path_factory.mktemp("sharing"))) as site:
        site.variables |= {"SPARK_HOME": spark_home(folder), "SPARK_SCALA_VERSION": "2.13", "SITE_FOLDER": str(folder)}
        site.variables |= {"NUMBA_CACHE_DIR": str(folder / "caches" / "driver"), "PYTHONPATH": os.environ["PYTHONPATH"]}
        settings = [
            "executor.memory=512m",
            f"executor.extraJavaOptions={QUICK_JVM}",
            "python.daemon.module=counting_daemon",
        ]
        options = ["--master", "local-cluster[3,1,512]", *(f"--conf=spark.{setting}" for setting in settings)]
        if request.param == "connect":
            yield site.run([sys.executable], 3, "none", "sharing_job.py", **site.serve_connect(options))
        else:
            yield site.run([BIN / "spark-submit", *SETTINGS, *options], 3, "none", "sharing_job.py")


@pytest.mark.parametrize(("call", "result"), [("evaluate", 5 / 3), ("lazy", [0, 1, 2]), ("fit", 3)])
def test_each_kernel_is_compiled_once_for_each_kind_of_processor(seen, call, result):
    gained, compiled = seen[call]["gained"], seen[call]["compiled"]
    assert seen[call]["result"] == pytest.approx(result)
    assert set(gained["0"]) & set(gained["1"])
    assert gained["2"]
    assert not set(gained["2"]) & set(gained["0"])
    # So none was compiled twice. The driver has kept none of them.
    assert sorted(name for _, name in compiled) == sorted({*gained["0"], *gained["1"], *gained["2"]})
    assert gained["driver"] == []


def test_what_the_driver_has_is_compiled_only_for_another_processor(seen):
    call = seen["from the driver"]
    assert call["result"] == pytest.approx(2 / 3)
    assert call["gained"]["0"] == call["gained"]["1"] != []
    assert {executor for executor, _ in call["compiled"]} == {"2"}


def test_turned_off_each_executor_compiles(seen):
    assert {executor for executor, _ in seen["off"]["compiled"]} == {"0", "1", "2"}


def test_the_keys_are_in_no_log_plan_or_file(seen):
    site = seen["site"]
    assert "MapInArrow" in site.log("driver")
    files = [Path(root, name) for root, _, names in os.walk(site.folder) for name in names if name != "seen.json"]
    assert {"stderr", "events"} <= {part for file in files for part in file.parts}
    assert [file for file in files if file.is_file() for key in seen["keys"] if key.encode() in file.read_bytes()] == []
