"""Real Spark daemons and drivers in a folder, on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pyspark
from tripwire import eventually

ROOT, BIN = Path(__file__).parents[2], Path(sys.executable).parent
QUICK_JVM = os.environ["SPARK_SUBMIT_OPTS"]
_SETTINGS = ["ui.enabled=false", "eventLog.enabled=true", "eventLog.compress=false", "eventLog.dir=events"]
SETTINGS = [f"--conf=spark.{setting}" for setting in _SETTINGS]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def spark_home(folder):
    """The executors of local-cluster keep their files in Spark's home, and leave them there."""
    (home := folder / "home").mkdir()
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    return str(home)


class Site:
    """A folder and the processes started in it, which are known by a mark in their environment."""

    def __init__(self, folder):
        self.folder, self.mark, self.daemons = folder, uuid.uuid4().hex, []
        self.variables = {key: value for key, value in os.environ.items() if not key.startswith(("PYSPARK", "SPARK"))}
        del self.variables["PYTHONPATH"]
        self.variables |= {
            "SITE_MARK": self.mark,
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_DIRS": str(folder / "local"),
        }
        self.variables |= {"SPARK_SUBMIT_OPTS": QUICK_JVM, "SPARK_DAEMON_JAVA_OPTS": QUICK_JVM}
        self.variables |= {"PYSPARK_PYTHON": sys.executable, "PYSPARK_DRIVER_PYTHON": sys.executable}
        (folder / "events").mkdir()

    def start(self, name, command, **variables):
        with open(self.folder / f"{name}.log", "w") as log:
            environment = self.variables | {key: str(value) for key, value in variables.items()}
            return subprocess.Popen(
                map(str, command),
                cwd=self.folder,
                env=environment,
                stdout=log,
                stderr=log,
                # A shell's background job, as under make --jobs, would pass on that Ctrl-C is ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def serve(self, name, command, ready):
        self.daemons.append(self.start(name, command))
        assert eventually(lambda: ready in self.log(name), 180), self.log(name)

    def run(self, launcher, workers, ending, job="cluster_job.py", **variables):
        script = [ROOT / "tests" / "support" / job, self.folder, workers, ending]
        status = self.start("driver", [*launcher, *script], **variables).wait(900)
        lines = [line for line in self.log("driver").splitlines() if not re.match(r".* INFO |\tat ", line)]
        assert (status == 0, (self.folder / "seen.json").exists()) == (ending == "none", True), "\n".join(lines[-60:])
        return json.loads((self.folder / "seen.json").read_text()) | {"site": self, "workers": workers}

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [process for process in everyone if (process.info["environ"] or {}).get("SITE_MARK") == self.mark]

    def serve_connect(self, options):
        """The variable that leads a client to a new Spark Connect server."""
        port = free_port()
        binding = [f"--conf=spark.connect.grpc.binding.{value}" for value in ("address=127.0.0.1", f"port={port}")]
        server = [*options, "--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
        self.serve("server", [BIN / "spark-submit", *SETTINGS, *binding, *server], "Spark Connect server started")
        return {"SPARK_REMOTE": f"sc://127.0.0.1:{port}"}

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for daemon in self.daemons:
            daemon.wait()
