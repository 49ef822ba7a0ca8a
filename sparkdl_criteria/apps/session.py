"""The Spark session of a job."""

import atexit
import contextlib
import gc
import importlib
import math
import os
import re
import shutil
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from zipfile import Path as ZipPath

from py4j.protocol import Py4JJavaError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkdl_criteria.spark.cluster import java

#: A folder of Spark settings, on disk or inside a zip archive.
ConfFolder = Path | ZipPath
_LOGGING, _DEFAULTS = "log4j2.properties", "spark-defaults.conf"


def default_conf() -> ConfFolder:
    """The repository's conf/ folder. A wheel and the archive of `make zip` have its settings inside this package."""
    packaged = resources.files("sparkdl_criteria.apps") / "conf"
    if isinstance(packaged, ConfFolder) and (packaged / _DEFAULTS).is_file():
        return packaged
    return Path(__file__).resolve().parents[2] / "conf"


@contextlib.contextmanager
def started(
    name: str,
    conf: ConfFolder,
    master: str | None = None,
    pairs: Sequence[str] = (),
    workers: int = 1,
    local_tasks: int | None = None,
    modules: Sequence[str] = (),
) -> Iterator[SparkSession]:
    """A session with the NAME=VALUE settings in `pairs`. The files in `conf` supply what the user has not set.

    In a local run, `local_tasks` tasks share all cores, unless the user has set the cores of a task.
    `modules` are imported while this process would only wait for Spark.
    """
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")  # Nothing computes with it.
    atexit.register(gc.freeze)  # Python would spend a third of a second on collecting the objects of all modules.
    builder, given = SparkSession.builder.appName(name), dict(_pair(name, pair) for pair in pairs)
    master = master or given.pop("spark.master", None)
    try:
        # A Connect server has its settings already, so `conf` does not apply.
        if master.startswith("sc://") if master else "SPARK_REMOTE" in os.environ:
            builder = (builder.remote(master) if master else builder).config(map=dict(given))
        else:
            os.environ.pop("SPARK_REMOTE", None)
            with _logging_file(conf) as logging:
                given |= {"spark.master": master} if master else {}
                builder = builder.config(conf=_settings(name, conf, logging, given, workers, local_tasks))
        with _importing(["pandas", *modules]):  # PySpark imports pandas for any mapInArrow.
            spark = builder.getOrCreate()
    except (Py4JJavaError, PySparkException) as error:
        cause = error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else error
        raise OSError(
            f"{name}: Spark did not start ({str(cause).splitlines()[0]:.200}); "
            "check --master and the settings, such as the cluster's secret, and read the log above"
        ) from None
    try:
        java.check_arrow(name, spark)
        yield spark
    finally:
        spark.stop()


@contextlib.contextmanager
def _importing(modules: Sequence[str]) -> Iterator[None]:
    """Import in another thread during the block. An import that fails will fail again where it is needed."""

    def run() -> None:
        for name in modules:
            with contextlib.suppress(Exception):
                importlib.import_module(name)

    (thread := threading.Thread(target=run, daemon=True)).start()
    yield
    thread.join()


def _pair(owner: str, pair: str) -> tuple[str, str]:
    key, equals, value = map(str.strip, pair.partition("="))
    if not (equals and key.startswith("spark.")):
        raise ValueError(f"{owner}: --conf has {key!r:.60}, expected spark.NAME=VALUE, as in spark.driver.memory=4g")
    return key, value


@contextlib.contextmanager
def _logging_file(conf: ConfFolder) -> Iterator[Path | None]:
    """The log4j settings of `conf` as a file on disk, or None if it has none or SPARK_CONF_DIR has some."""
    users = os.environ.get("SPARK_CONF_DIR")
    if not (conf / _LOGGING).is_file() or (users is not None and Path(users, _LOGGING).exists()):
        yield None
    else:
        with resources.as_file(conf / _LOGGING) as file:
            yield file


def _settings(
    owner: str, conf: ConfFolder, logging: Path | None, given: dict[str, str], workers: int, local_tasks: int | None
) -> SparkConf:
    launches = "PYSPARK_GATEWAY_PORT" not in os.environ and SparkContext._gateway is None
    if launches:
        _prepare_launch(owner, logging)
        given = {"spark.ui.showConsoleProgress": "false"} | given  # Spark takes this process for a shell.
    # As in the pyspark shell: SparkConf sees what spark-submit was given only once Python has reached the JVM.
    SparkContext._ensure_initialized(conf=SparkConf().setAll(list(given.items())) if launches else None)
    settings, jvm = SparkConf().setAll(list(given.items())), SparkContext._jvm
    assert jvm is not None
    if logging:
        # Spark installs its own defaults when it first logs, so let it do that before they are replaced.
        getattr(getattr(jvm.org.apache.spark.util, "Utils$"), "MODULE$").log()
        jvm.org.apache.logging.log4j.core.config.Configurator.reconfigure(jvm.java.net.URI(logging.as_uri()))
    has_users_cpus = settings.contains("spark.task.cpus")
    if (conf / _DEFAULTS).exists():
        properties = jvm.java.util.Properties()
        properties.load(jvm.java.io.StringReader((conf / _DEFAULTS).read_text(encoding="utf-8")))
        for key, value in properties.items():
            settings.setIfMissing(key, value.strip())
    master = settings.get("spark.master") or "local[*]"
    processors = jvm.java.lang.Runtime.getRuntime().availableProcessors()
    if local_tasks and not has_users_cpus and (cores := _local_cores(master, processors)) > local_tasks:
        settings.set("spark.task.cpus", str(cores // local_tasks))
    if python := settings.get("spark.pyspark.python"):
        os.environ["PYSPARK_PYTHON"] = python
    elif master.startswith("local") and (launches or "PYSPARK_PYTHON" not in os.environ):
        os.environ["PYSPARK_PYTHON"] = sys.executable
    needed = math.ceil(workers * float(settings.get("spark.task.cpus") or 1))
    is_default_master = launches and master == "local[*]" and "spark.master" not in given
    if is_default_master and needed > processors:
        settings.setMaster(f"local[{needed}]")
    return settings


def _local_cores(master: str, processors: int) -> int:
    """The N of local[N], or 0 for any other master."""
    local = re.fullmatch(r"local\[(\d+|\*)(?:\s*,\s*\d+)?\]", master)
    return 0 if local is None else processors if local[1] == "*" else int(local[1])


def _prepare_launch(owner: str, logging: Path | None) -> None:
    """Set up the environment for the JVM, which PySpark starts itself when there is no spark-submit."""
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(os.path.join(home, "bin", "java") if home else "java"):
        where = f"JAVA_HOME is {home}, which has no bin/java" if home else "there is no java on the PATH"
        raise OSError(f"{owner}: Spark needs Java 17 or later, but {where}; install it, or set JAVA_HOME")
    try:
        tempfile.gettempdir()
    except OSError:
        raise OSError(f"{owner}: Spark needs a temporary folder, but none can be written to; set TMPDIR") from None
    os.environ.setdefault("PYSPARK_DRIVER_PYTHON", sys.executable)  # Spark's scripts find their home with it.
    if logging:
        options = os.environ.get("SPARK_SUBMIT_OPTS", "")
        os.environ["SPARK_SUBMIT_OPTS"] = f"-Dlog4j2.configurationFile={logging.as_uri()} {options}"
