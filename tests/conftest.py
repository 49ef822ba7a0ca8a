import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest

# numba reads this when it is imported. `make gpu` sets it to 0.
os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "1")

import sparkdl_criteria as sdc

os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable, PYSPARK_DRIVER_PYTHON=sys.executable)
# The tests' Spark jobs are too short to repay the JVM's optimising compiler, its parallel collector or its verifier.
os.environ.setdefault(
    "SPARK_SUBMIT_OPTS",
    "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m -XX:+UseSerialGC -Xms256m "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote",
)
# The AWS library would look for a cloud machine's metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# MLflow would report its use to its makers.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Workers import the criteria that tests define.
SUPPORT = str(Path(__file__).parent / "support")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SUPPORT, os.environ.get("PYTHONPATH")]))

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _same_start():
    np.random.seed(0)
    sdc.set_num_threads(2)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def submit():
    def run(job, *arguments):
        script = Path(__file__).parents[1] / "jobs" / f"{job}.py"
        command = [Path(sys.executable).parent / "spark-submit", "--master", "local[2]", script, *arguments]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYSPARK_GATEWAY")}
        return subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900
        )

    return run


@pytest.fixture
def command(spark, monkeypatch, capsys):
    """Runs `sparkdl-criteria` on the tests' session, and gives what it printed. A failure raises its one line."""
    from sparkdl_criteria.apps import main, session

    monkeypatch.setattr(session, "started", lambda *_: contextlib.nullcontext(spark))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sparkdl-criteria", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main.main()
        printed = capsys.readouterr()
        if end.value.code:
            (line,) = printed.err.splitlines()
            raise ValueError(line)
        return printed.out

    return run


@pytest.fixture
def bucket():
    """The URI of a folder in an S3 server on loopback."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = "endpoint_override={}:{}&scheme=http&region=us-east-1".format(*server.get_host_and_port())
    name = f"models-{server.get_host_and_port()[1]}"
    yield f"s3://me:hunter2@{name}/run/?{options}&allow_bucket_creation=true"
    server.stop()


@pytest.fixture
def connect_url(tmp_path):
    """The address of a new Spark Connect server on loopback."""
    from tripwire import eventually

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = "ui.enabled=false", "connect.grpc.binding.address=127.0.0.1", f"connect.grpc.binding.port={port}"
    command = [Path(sys.executable).with_name("spark-submit"), "--master", "local[2]"]
    command += [f"--conf=spark.{setting}" for setting in settings]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    (home := tmp_path / "server").mkdir()
    with open(log := home / "log", "w") as file:
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        server = subprocess.Popen(command, cwd=home, env=environment, stdout=file, stderr=file)
    try:
        assert eventually(lambda: "Spark Connect server started" in log.read_text(), 180)
        yield f"sc://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="session")
def spark():
    from pyspark.sql import SparkSession

    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "3",
        "spark.python.daemon.module": "worker_daemon",
        # Small, so that every partition of a test arrives in several Arrow batches.
        "spark.sql.execution.arrow.maxRecordsPerBatch": "7",
    }
    session = SparkSession.builder.master("local[3]").config(map=settings).getOrCreate()
    yield session
    session.stop()
