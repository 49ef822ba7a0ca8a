"""Tables of 400 MB and of over 2 GB, with Spark's default heap of 1 GB. The largest needs about 12 GB of memory."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from cluster_site import spark_home
from tripwire import eventually

pytestmark = pytest.mark.long

JOB, SUBMIT = Path(__file__).parents[1] / "support" / "large_job.py", Path(sys.executable).parent / "spark-submit"
ROWS = {"400MB": 1_000_000, "2.2GB": 5_500_000}
DYNAMIC = ["enabled=true", "executorIdleTimeout=20s", "shuffleTracking.timeout=20s", "maxExecutors=2"]


@pytest.fixture
def run_job(tmp_path):
    """Runs the script in a new session of one kind."""
    started = []
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYSPARK_GATEWAY")}
    environment["SPARK_LOCAL_DIRS"] = str(tmp_path / "local")

    def start(name, command, **variables):
        with open(tmp_path / name, "w") as log:
            options = {"cwd": tmp_path, "env": environment | variables, "stdout": log, "stderr": log}
            started.append(psutil.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options))
        return started[-1]

    def run(kind, size, *tasks):
        master = "local-cluster[2,1,1024]" if kind == "dynamic" else "local[2]"
        submit, job = [SUBMIT, "--master", master, "--conf=spark.ui.enabled=false"], [JOB, ROWS[size], *tasks]
        if kind == "connect":
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            submit += [f"--conf=spark.connect.grpc.binding.{value}" for value in ("address=127.0.0.1", f"port={port}")]
            start("server.log", [*submit, "--class", "org.apache.spark.sql.connect.service.SparkConnectServer"])
            assert eventually(lambda: "Spark Connect server started" in (tmp_path / "server.log").read_text(), 300)
            driver = start("driver.log", [sys.executable, *job], SPARK_REMOTE=f"sc://127.0.0.1:{port}")
        else:
            submit += [f"--conf=spark.dynamicAllocation.{setting}" for setting in DYNAMIC if kind == "dynamic"]
            driver = start("driver.log", [*submit, *job], SPARK_HOME=spark_home(tmp_path))
        status = driver.wait(1800)
        lines = (tmp_path / "driver.log").read_text().splitlines()
        assert status == 0, "\n".join([line for line in lines if " INFO " not in line and line[:4] != "\tat "][-60:])

    yield run
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()
    # pytest would keep these gigabytes.
    for folder in filter(Path.is_dir, tmp_path.iterdir()):
        shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.parametrize("kind", ["classic", "connect", "dynamic"])
@pytest.mark.parametrize("size", ROWS)
def test_a_table_trains_on_two_workers_goes_on_from_a_checkpoint_and_scores(run_job, size, kind):
    run_job(kind, size, "train", "score", *["store"] * (size == "400MB" and kind != "dynamic"))
