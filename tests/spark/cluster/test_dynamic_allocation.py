"""`fit` on real executors that come and go, with dynamic allocation that starts from none."""

import contextlib
import json
import sys

import pytest
import tripwire
from cluster_site import BIN, QUICK_JVM, SETTINGS, Site, free_port, spark_home
from tripwire import TRIPPING_STEP

EXECUTORS = ["--conf=spark.executor.memory=512m", f"--conf=spark.executor.extraJavaOptions={QUICK_JVM}"]
DYNAMIC = ["--master", "local-cluster[3,1,512]", *EXECUTORS, "--conf=spark.dynamicAllocation.enabled=true"]


@pytest.fixture(scope="module")
def alone(spark):
    return json.loads(json.dumps(tripwire.result(tripwire.train(spark, virtual_workers=4))))


@pytest.fixture
def site(tmp_path):
    with contextlib.closing(Site(tmp_path)) as site:
        site.variables["SPARK_HOME"] = spark_home(tmp_path)
        site.variables["SPARK_SCALA_VERSION"] = "2.13"
        yield site


def classic(site):
    """At this ratio, Spark asks for only half of the executors that the waiting tasks need."""
    ratio = "--conf=spark.dynamicAllocation.executorAllocationRatio=0.5"
    return site.run([BIN / "spark-submit", *SETTINGS, *DYNAMIC, ratio], 3, "none", "elastic_job.py")


def connect(site, **variables):
    return site.run([sys.executable], 3, "none", "elastic_job.py", **site.serve_connect(DYNAMIC), **variables)


@pytest.mark.parametrize("run", [classic, pytest.param(connect, marks=pytest.mark.long)])
def test_executors_that_come_and_go_change_no_bit(site, alone, run):
    seen = run(site)
    assert seen["from none"] == [alone, [3, 3, 3], 0, 3]
    assert seen["grown"] == [alone, [2, 2, 3], 0, 3]
    # How many go on depends on how soon the next executor starts.
    result, workers, resumed, _ = seen["lost"]
    assert (result, workers[0], resumed) == (alone, 3, TRIPPING_STEP - 1)


@pytest.mark.long
def test_a_connect_client_that_the_executors_cannot_reach(site, alone):
    seen = connect(site, UNREACHABLE=1)
    assert seen["grown"][:3] == [alone, [2, 2, 3], 0]
    assert (seen["lost"][0], seen["lost"][2]) in [(alone, TRIPPING_STEP - k) for k in (1, 2)]
    assert "fit: no live progress" in site.log("driver")


@pytest.mark.long
def test_speculative_copies_are_turned_away(site, alone):
    """Spark copies a task only to another host, so each standalone worker gets its own address of loopback."""
    url, daemon = f"spark://127.0.0.1:{(port := free_port())}", [BIN / "spark-class"]
    (conf := site.folder / "daemons.conf").write_text("spark.master.rest.enabled false\n")
    common = ["--webui-port", 0, "--properties-file", conf]
    site.serve(
        "master", [*daemon, "org.apache.spark.deploy.master.Master", "-h", "127.0.0.1", "-p", port, *common], "ALIVE"
    )
    for host in ("127.0.0.2", "127.0.0.3"):
        options = ["-h", host, "--cores", 2, "--work-dir", host, *common, url]
        site.serve(host, [*daemon, "org.apache.spark.deploy.worker.Worker", *options], "Successfully registered")
    rules = ["=true", ".task.duration.threshold=5s", ".efficiency.enabled=false"]
    launcher = [BIN / "spark-submit", *SETTINGS, "--master", url, *EXECUTORS, "--executor-cores", 2]
    seen = site.run([*launcher, *(f"--conf=spark.speculation{rule}" for rule in rules)], 2, "none", "elastic_job.py")
    assert seen["copied"][:3] == [alone, [2, 2, 2], 0]
    assert "Starting task 0.1 " in site.log("driver")
    assert "fit: attempt" not in site.log("driver")
