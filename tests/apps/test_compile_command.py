"""`sparkdl-criteria compile`: what it refuses, and that real runs find their kernels after it."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from processes import run

import sparkdl_criteria as sdc
from sparkdl_criteria.backend import cache


def cli(folder, *arguments, **variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYSPARK_GATEWAY")}
    environment = kept | {"NUMBA_CACHE_DIR": str(folder / "cache")} | variables
    command = [sys.executable, "-m", "sparkdl_criteria", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    return done.stdout


def kernels(folder):
    return {path.name for path in folder.glob("cache/*/*.kernel")}


def test_mistakes_are_named_before_anything_is_compiled(command, tmp_path, monkeypatch):
    sdc.Sequential().add(sdc.ReLU()).save(file := tmp_path / "model.safetensors")
    for arguments, message in {
        ("--criterion=mes",): "there is no criterion 'mes'",
        ("--job=parser",): "'parser' is not one of 'tagger'",
        ("--model", tmp_path): "expected a file from model.save; for the result of a job, pass --job",
        ("--model", file): "pass that of a row as --input-shape",
        ("--model", file, "--input-shape=3,0"): "expected sizes such as 3,32,32",
    }.items():
        with pytest.raises(ValueError, match=message):
            command("compile", *arguments)
    monkeypatch.setenv("NUMBA_CPU_NAME", "x86-64-v3")
    monkeypatch.delenv("NUMBA_CPU_FEATURES", raising=False)
    with pytest.raises(ValueError, match="set NUMBA_CPU_FEATURES too"):
        command("compile")
    assert cache.writable_folder()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(file))
    with pytest.raises(ValueError, match="set NUMBA_CACHE_DIR to a writable folder"):
        command("compile")


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names a level of x86-64")
def test_for_a_level_of_processors_without_java(tmp_path):
    variables = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": "", "PATH": "", "JAVA_HOME": os.devnull}
    sdc.Sequential().add(sdc.Linear(3, 2)).add(sdc.Tanh()).save(tmp_path / "model")
    printed = cli(tmp_path, "compile", "--criterion=abs", "--model=model", **variables)
    assert sum(map(int, re.findall(r"(\d+) new kernels", printed))) == len(filled := kernels(tmp_path)) > 0
    assert "for x86-64-v2 are in" in printed
    program = """
import numpy as np, sparkdl_criteria as sdc
y = sdc.load("model").forward(np.ones((500, 3), np.float32))
print(round(sdc.AbsCriterion().forward_backward(y, y + 2)[0], 4))
"""
    assert run(tmp_path, program, **variables) == "2.0"
    assert kernels(tmp_path) == filled


@pytest.mark.long
@pytest.mark.parametrize("job", ["tagger", "language-model", "segmenter", "recommender"])
def test_a_job_then_compiles_nothing(tmp_path, job):
    """The tagger's is the command in the Dockerfile."""
    assert "&& sparkdl-criteria compile \\" in (Path(__file__).parents[2] / "docker" / "Dockerfile").read_text()
    cli(tmp_path, "compile", *[f"--job={job}"] * (job != "tagger"))
    filled, data = kernels(tmp_path), []
    if job == "language-model":
        (tmp_path / "lines.txt").write_text("".join(f"we {'can ' * (k % 5)}go w{k % 50}\n" for k in range(100)))
        data = ["--train=lines.txt", "--valid=lines.txt"]
    if job == "segmenter":
        images = np.random.default_rng(0).random((12, 40, 40))
        table = {"image": images.tolist(), "label": (3 * images).astype(int).tolist()}
        pq.write_table(pa.table(table), tmp_path / "cases.parquet")
        data = ["--train=cases.parquet", "--valid=cases.parquet"]
    cli(tmp_path, f"train-{job}", *data, "--workers=2", "--epochs=1", "--out=out")
    assert kernels(tmp_path) == filled


@pytest.mark.long
def test_scoring_on_spark_then_compiles_nothing(tmp_path):
    cli(tmp_path, "compile", "--criterion=cross-entropy", "--criterion=CRFCriterion(5)")
    filled = kernels(tmp_path)
    program = """
import numpy as np, sparkdl_criteria as sdc
from pyspark.sql import SparkSession
from sparkdl_criteria.spark import evaluate, with_loss
rows = SparkSession.builder.master("local[1]").getOrCreate().range(300)
for classes, label in ((5, "int(id % 5 + 1)"), (100, "id % 5 + 1")):
    df = rows.selectExpr(f"array_repeat(float(id), {classes}) prediction", f"{label} label", "id % 2 odd")
    evaluate(df, sdc.CrossEntropyCriterion(), by="odd"), with_loss(df, sdc.CrossEntropyCriterion()).collect()
    sdc.CrossEntropyCriterion().backward(np.ones((50, classes), np.float32), np.ones(50, np.int64))
steps = "array_repeat(array_repeat(0f, 5), int(id % 3 + 1)) prediction", "array_repeat(1, int(id % 3 + 1)) label"
evaluate(rows.selectExpr(*steps), sdc.CRFCriterion(5))
"""
    run(tmp_path, program)
    assert kernels(tmp_path) == filled
