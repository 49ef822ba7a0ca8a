"""Runtimes unlike the tests' own: ones that refuse calls, have old libraries, another Java or no temporary folder."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pandas as pd
import pytest
import tripwire
from py4j.protocol import Py4JError
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import libraries, session, settings_file
from sparkdl_criteria.spark import corpus_perplexity, evaluate, predict, with_loss
from sparkdl_criteria.spark.cluster import java, settings
from sparkdl_criteria.training.samples import Roles
from sparkdl_criteria.training.store import Store

ROOT = Path(__file__).parents[3]
OLD_SPARK = Path(sys.prefix, "spark-3.5")
BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"


def refuse(*_, **__):
    raise AnalysisException("[CONFIG_NOT_AVAILABLE] This runtime does not allow that.")


class Guarded(SparkSession):
    """A real session that refuses what Databricks' serverless and shared clusters refuse."""

    def sql(self, query):
        return refuse() if query.startswith("EXPLAIN") else super().sql(query)

    @property
    def sparkContext(self):
        raise Py4JError("py4j.security.Py4JSecurityException: the method is not whitelisted")


@pytest.fixture
def guarded(spark, monkeypatch):
    other = spark.newSession()
    other.__class__ = Guarded
    for name in ("get", "set", "unset"):
        monkeypatch.setattr(other.conf, name, refuse)
    for name in ("cache", "persist", "unpersist"):
        monkeypatch.setattr(type(spark.range(0)), name, refuse)
    yield other
    SparkSession._activeSession = SparkSession._instantiatedSession = spark
    spark._jvm.SparkSession.setActiveSession(spark._jsparkSession)


def test_scoring_where_all_is_refused(guarded):
    df = guarded.range(0, 4, 1, 1).selectExpr("array(double(id)) features", "array(0.0d) label", "id % 2 odd")
    scored = predict(df, sdc.Linear(1, 1, init_weight=[[2.0]], init_bias=[0.0]))
    result = evaluate(scored, sdc.MSECriterion(), by="odd")
    assert (result.loss, {key: group.loss for key, group in result.groups.items()}) == (14, {0: 8, 1: 20})
    assert [row.loss for row in with_loss(scored, sdc.MSECriterion()).collect()] == [0, 4, 16, 36]
    assert settings.task_cpus(guarded) == 1


def test_training_where_all_is_refused(spark, guarded):
    runs = [tripwire.train(each, num_workers=2, progress=False) for each in (guarded, spark)]
    assert tripwire.result(runs[0]) == tripwire.result(runs[1])


@pytest.mark.long
def test_the_jobs_where_all_is_refused(guarded, command, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "started", lambda *_: contextlib.nullcontext(guarded))
    monkeypatch.chdir(tmp_path)
    table, conll, lines = (tmp_path / name for name in ("words.parquet", "words.conll", "lines.txt"))
    words = [(k, word, tag) for k in range(30) for word, tag in (("we", "P"), ("can", "V"), (f"w{k}", "N"))]
    pd.DataFrame(words, columns=["sentence_id", "word", "tag"]).to_parquet(table)
    conll.write_text("".join(f"{word} {tag}\n" + "\n" * (tag == "N") for _, word, tag in words))
    lines.write_text("we can go\n" * 20)
    command("train-tagger", "--train", table, "--valid", conll, "--out=tagger", "--workers=2")
    assert json.loads(Path("tagger/metrics.json").read_text())["accuracy"] == 1
    command("train-language-model", "--train", lines, "--valid", lines, "--epochs=1", "--out=model")
    command("predict", "--model=model", "--input", lines, "--out", tmp_path / "scored")
    assert len(pd.read_parquet("scored")) == 20
    assert "No fault" in command("doctor")


@pytest.mark.parametrize("refused", ["get", "set", "unset"])
def test_a_setting_is_changed_only_if_it_can_be_read_and_written(spark, monkeypatch, refused):
    other = spark.newSession()
    read = other.conf.get
    other.conf.set(BYTES, "1k")
    monkeypatch.setattr(other.conf, refused, refuse)
    with settings.at_most(other, BYTES, 9):
        assert read(BYTES) == ("9" if refused == "unset" else "1k")
    assert read(BYTES) == "1k"
    with pytest.raises(KeyError), settings.at_most(other, BYTES, 9):
        raise KeyError


def test_by_a_column_that_cannot_be_grouped(spark):
    other = spark.newSession()
    other.conf.set("spark.sql.geospatial.enabled", True)
    variant, point = "parse_json(string(id))", "st_geomfromwkb(x'0101000000000000000000F03F0000000000000040')"
    keys = f"{variant} v", f"named_struct('v', {variant}) s", f"array({variant}) a", f"{point} g"
    df = other.range(0, 2, 1, 1).selectExpr("id prediction", "0 label", "2 perplexity", "1 tokens", *keys)
    for by, kind in {"v": "variant", "s.v": "variant", "s": "struct", "a": "array", "g": "geometry"}.items():
        with pytest.raises(TypeError, match=f"^evaluate: by column '{by}' is {kind}.*expected single values.*; "):
            evaluate(df, sdc.MSECriterion(), by=by)
        with pytest.raises(TypeError, match=f"^corpus_perplexity: by column '{by}' is {kind}"):
            corpus_perplexity(df, by)
    mended = df.selectExpr("prediction", "label", "string(v) v", "st_asbinary(g) g")
    assert [len(evaluate(mended, sdc.MSECriterion(), by=by).groups) for by in "vg"] == [2, 1]


def test_without_a_temporary_folder(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", list)
    with pytest.raises(OSError, match=r"^fit: a worker cannot keep its rows in a temporary folder .*spark.local.dir"):
        Store("fit", Roles("features"), None)
    with pytest.raises(OSError, match=r"^doctor: Spark needs a temporary folder.*TMPDIR"):
        session._prepare_launch("doctor", None)


def test_doctor_knows_the_dependencies_and_so_does_the_recipe():
    declared = settings_file.tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = dict(re.match(r"(\w+)\S*?>=([\d.]+)", line).groups() for line in declared)
    known = {library.name: library.oldest for library in libraries.LIBRARIES.values() if library.name != "pandas"}
    assert known == {name: version for name, version in oldest.items() if name not in ("pyspark", "tomli")}
    wanted = {library.requirement(True) for library in libraries.LIBRARIES.values() if library.name != "pandas"}
    assert wanted <= {argument.removesuffix(",<0.69") for argument in recipe()}


@pytest.mark.parametrize(
    ("versions", "errors", "command"),
    [
        ({}, {}, None),
        ({"threadpoolctl": "3.10.0.dev0"}, {"nibabel": "No module named 'nibabel'"}, None),
        ({"threadpoolctl": "2.2.0"}, {}, "'threadpoolctl>=3.5'"),
        ({}, {"zmq": "No module named 'zmq'"}, "'pyzmq>=26'"),
        (
            {"numpy": "1.26.4"},
            {"pyarrow": "pyarrow requires NumPy 2.0 or newer, found 1.26.4"},
            "'numpy>=1.26,<2' 'pyarrow>=18,<26' 'nibabel>=5.2,<5.4'",
        ),
        (
            {},
            {"pandas": "numpy.dtype size changed, may indicate binary incompatibility"},
            "'numpy>=1.26,<2' 'pyarrow>=18,<26' 'pandas>=1.0.5' 'nibabel>=5.2,<5.4'",
        ),
    ],
    ids=["sound", "only for jobs", "old", "missing", "too new for NumPy 1", "too old for NumPy 2"],
)
def test_the_command_that_doctor_advises(versions, errors, command):
    versions = {name: versions.get(name, "99") for name in libraries.LIBRARIES if name not in errors}
    advice = libraries.advice("/my env/python", versions, errors, for_jobs=False)
    assert (advice and advice.partition("; run '/my env/python' -m pip install ")[2]) == command


@pytest.mark.long
def test_doctor_examines_an_executor_whose_pyarrow_is_broken(tmp_path):
    (tmp_path / "pyarrow.py").write_text("raise ImportError('pyarrow is damaged')")
    (tmp_path / "threadpoolctl.py").write_text("__version__ = '2.2.0'")
    result = run_doctor(sys.executable, f"spark.executorEnv.PYTHONPATH={tmp_path}")
    assert re.search(
        r"^error: doctor: executor 1 on \S+ cannot import pyarrow \(pyarrow is damaged\), and has threadpoolctl 2.2.0 "
        r"where 3.5 is needed; run \S+ -m pip install 'pyarrow>=18' 'threadpoolctl>=3.5'$",
        result.stderr,
        re.MULTILINE,
    ), result.stderr
    assert (result.returncode, result.stdout.count("FAULT")) == (1, 1)


def test_the_version_of_java_is_read_without_a_job(spark):
    jobs = set(spark.sparkContext.statusTracker().getJobIdsForGroup())
    assert java._version(spark) == spark._jvm.java.lang.Runtime.version().feature()
    assert set(spark.sparkContext.statusTracker().getJobIdsForGroup()) <= jobs


def recipe():
    """The arguments with which the manual installs the dependencies on a managed cluster."""
    text = (ROOT / "docs" / "how-to" / "install.md").read_text().replace("\\\n", "")
    return shlex.split(re.search(r"^pip install ('numpy.*)", text, re.MULTILINE)[1])


def run(*command, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYSPARK_GATEWAY")}
    environment |= {name: str(value) for name, value in variables.items()}
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=1800)


def run_doctor(python, *pairs, **variables):
    flags = ["--master=local[1]", *(f"--conf={pair}" for pair in pairs)]
    return run(python, "-m", "sparkdl_criteria", "doctor", *flags, **variables)


@pytest.fixture
def spark_3_5():
    """The variables with which any Python runs this package on Spark 3.5."""
    if not OLD_SPARK.exists():
        pytest.skip("make test installs Spark 3.5")
    py4j = next(OLD_SPARK.glob("pyspark/python/lib/py4j-*.zip"))
    return {"SPARK_HOME": OLD_SPARK / "pyspark", "PYTHONPATH": os.pathsep.join(map(str, [ROOT, OLD_SPARK, py4j]))}


GUARDED_CLIENT = """
import json, sys, tripwire
from pyspark.sql import SparkSession
from pyspark.sql.connect.conf import RuntimeConf
from sparkdl_criteria.apps import doctor
from sparkdl_criteria.spark import evaluate, with_loss
from sparkdl_criteria.spark.cluster import java

def guarded(method):
    def call(*arguments, **options):
        if not sys._getframe(1).f_globals["__name__"].startswith("pyspark"):  # A runtime lets its own client work.
            raise RuntimeError("[CONFIG_NOT_AVAILABLE] This runtime does not allow that.")
        return method(*arguments, **options)
    return call

spark = SparkSession.builder.remote(sys.argv[1]).getOrCreate()
for owner, names in ((RuntimeConf, ["get", "set", "unset"]), (spark, ["addTag", "interruptTag"])):
    for name in names:
        setattr(owner, name, guarded(getattr(owner, name)))
run = tripwire.train(spark, num_workers=2)
scoring = tripwire.rows(spark), tripwire.Squares()
losses = [row.loss for row in with_loss(*scoring, model=run.model).collect()]
seen = [tripwire.result(run), evaluate(*scoring, model=run.model).loss / (sum(losses) / len(losses))]
print(json.dumps([*seen, doctor.show_executors(spark, {"faults": []}), java._version(spark)]))
"""


@pytest.mark.long
def test_a_connect_client_to_which_all_is_refused(spark, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    pairs = "ui.enabled=false", "connect.grpc.binding.address=127.0.0.1", f"connect.grpc.binding.port={port}"
    command = [Path(sys.executable).with_name("spark-submit"), "--master=local[2]"]
    command += [f"--conf=spark.{pair}" for pair in pairs]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    with open(log := tmp_path / "log", "w") as file:
        server = subprocess.Popen(command, cwd=tmp_path, stdout=file, stderr=file)
    try:
        assert tripwire.eventually(lambda: "Spark Connect server started" in log.read_text(), 300)
        client = run(sys.executable, "-c", GUARDED_CLIENT, f"sc://127.0.0.1:{port}")
    finally:
        server.terminate()
        server.wait()
    assert client.returncode == 0, client.stderr
    expected = tripwire.result(tripwire.train(spark, num_workers=2)), pytest.approx(1), [], java._version(spark)
    assert json.loads(client.stdout.splitlines()[-1]) == list(expected)


@pytest.mark.long
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="NumPy 1.23 has no wheel for this Python")
def test_the_recipe_on_a_runtime_with_numpy_1(tmp_path, spark_3_5):
    venv.create(tmp_path / "runtime", with_pip=True)
    python = tmp_path / "runtime" / "bin" / "python"

    def install(*arguments):
        assert (result := run(python, "-m", "pip", "install", "--no-compile", *arguments)).returncode == 0, (
            result.stderr
        )

    install("numpy==1.23.5", "pandas==1.5.3", "pyarrow==14.0.1", "scipy==1.11.1", "threadpoolctl==2.2.0")
    as_it_came = run_doctor(sys.executable, f"spark.pyspark.python={python}", **spark_3_5)
    install(*shlex.split(re.search(r"^error: .* -m pip install (.*)", as_it_came.stderr, re.MULTILINE)[1]))
    assert "No fault" in run_doctor(sys.executable, f"spark.pyspark.python={python}", **spark_3_5).stdout
    install(*recipe())
    assert run(python, "-m", "pip", "check").returncode == 0
    report = run_doctor(python, **spark_3_5).stdout
    assert ("No fault" in report, "may fail" in report, "numpy 1.26" in report) == (True, False, True)
    flags = "--epochs=1", "--workers=2", "--out", tmp_path / "out"
    assert (job := run(python, "-m", "sparkdl_criteria", "train-tagger", *flags, **spark_3_5)).returncode == 0, (
        job.stderr
    )


@pytest.fixture(scope="module")
def java_21(tmp_path_factory):
    if home := os.environ.get("JAVA_21_HOME"):
        return home
    if not shutil.which("micromamba"):
        pytest.skip("set JAVA_21_HOME, or install micromamba")
    folder = tmp_path_factory.mktemp("java") / "21"
    subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "openjdk=21"], check=True)
    return folder / "lib" / "jvm"


EVERY_ENTRY = """
import json, sys
import sparkdl_criteria as sdc
from pyspark.sql import SparkSession
from sparkdl_criteria.spark import *

spark = SparkSession.builder.master(sys.argv[1]).getOrCreate()
df = spark.range(2).selectExpr("array(1.0d) features", "array(1.0d) label", "2.0d perplexity", "1 tokens")
model, criterion, seen = sdc.Linear(1, 1), sdc.MSECriterion(), []
for call in (
    lambda: fit(df, model, criterion),
    lambda: evaluate(df, criterion, model=model),
    lambda: predict(df, model).collect(),
    lambda: with_loss(df, criterion, model=model).collect(),
    lambda: NetworkEstimator(model, criterion).fit(df),
    lambda: NetworkModel(model).transform(df).collect(),
):
    try:
        seen.append(call() and "ran")
    except OSError as error:
        seen.append(str(error))
jobs = len(spark.sparkContext.statusTracker().getJobIdsForGroup())
print(json.dumps([seen, jobs, corpus_perplexity(df).first().perplexity]))
"""


@pytest.mark.long
@pytest.mark.parametrize("master", ["local[1]", "local-cluster[1,1,1024]"])
def test_spark_3_5_on_java_21_is_refused_before_any_job(spark_3_5, java_21, master):
    result = run(sys.executable, "-c", EVERY_ENTRY, master, JAVA_HOME=java_21, **spark_3_5)
    seen, jobs, perplexity = json.loads(result.stdout.splitlines()[-1])
    owners = [re.fullmatch(r"(\w+): Spark 3.5.* Java 21 .* Java 17, .*", message)[1] for message in seen]
    assert owners == ["fit", "evaluate", "predict", "with_loss", "NetworkEstimator", "NetworkModel"]
    assert (jobs, perplexity) == (0, pytest.approx(2))
    assert "error: doctor: Spark 3.5" in run_doctor(sys.executable, JAVA_HOME=java_21, **spark_3_5).stderr


@pytest.mark.long
def test_spark_4_runs_on_java_21(java_21):
    result = run(sys.executable, "-c", EVERY_ENTRY, "local[1]", JAVA_HOME=java_21)
    assert json.loads(result.stdout.splitlines()[-1])[0] == ["ran"] * 6


@pytest.mark.long
def test_a_job_on_half_a_core_for_each_worker(tmp_path):
    flags = "--master=local[1]", "--conf=spark.task.cpus=0.5", "--workers=2", "--epochs=1", "--out", tmp_path
    assert (job := run(sys.executable, "-m", "sparkdl_criteria", "train-tagger", *flags)).returncode == 0, job.stderr
