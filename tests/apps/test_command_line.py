"""`sparkdl-criteria`: its settings, its failures, `predict` and `doctor`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import typer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import commands, settings_file, tagger
from sparkdl_criteria.apps.language_model import LanguageModel
from sparkdl_criteria.apps.segmenter import Segmenter, network
from sparkdl_criteria.apps.vocabulary import Vocabulary

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"


def installed(*arguments, **environment):
    program = [Path(sys.executable).with_name("sparkdl-criteria"), *arguments]
    return subprocess.run(program, env=os.environ | environment, capture_output=True, text=True, timeout=600)


def test_importing_the_package_loads_neither_spark_nor_pytorch():
    script = "import sys, sparkdl_criteria; print(*{'pyspark', 'pyarrow', 'torch', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


def test_doctor_starts_spark_on_its_own_python():
    result = installed("doctor", "--conf", "spark.task.cpus=1.5", "--master", "local[2]", PYSPARK_PYTHON="/no/python")
    assert result.returncode == 0, result.stderr
    executor = result.stdout.partition("Executor 1 of 1")[2]
    assert re.search(
        rf"at {re.escape(sys.executable)}.*numba 0.*2 for a task.*Vectors.*kernels in", executor, re.DOTALL
    )


def test_a_fault_in_a_worker_ends_with_one_line_and_blocks_no_second_try(command, tmp_path):
    sdc.Linear(2, 1, init_weight=[[1, 10]], init_bias=[0]).save(tmp_path / "model")
    (tmp_path / "a.csv").write_text("a,b\n1,2\n3,\n")
    arguments = "predict", "--model", tmp_path / "model", "--input", tmp_path / "a.csv", "--input-col", "a,b"
    result = installed(*arguments, "--out", tmp_path / "out")
    (line,) = [item for item in result.stderr.splitlines() if "incubator" not in item]
    assert (result.returncode, line[:7], line.endswith(f"(row 2 of {tmp_path / 'a.csv'})")) == (1, "error: ", True)
    (tmp_path / "a.csv").write_text("a,b\n1,2\n")
    command(*arguments, "--out", tmp_path / "out")
    assert pd.read_parquet(tmp_path / "out").prediction[0].tolist() == [21]


def test_without_java():
    result = installed("doctor", JAVA_HOME="/no/java")
    assert (result.returncode, result.stderr.count("\n"), "JAVA_HOME is /no/java" in result.stderr) == (1, 1, True)


@pytest.mark.parametrize(
    ("arguments", "toml", "message"),
    [
        ("train-taggers", "", "No such command"),
        ("train-tagger", "", "Missing option '--out'; see sparkdl-criteria train-tagger --help"),
        ("train-tagger --config a.toml", 'out = "a"\nepochs = 2.5', "'--epochs'.*integer"),
        ("train-tagger --config a.toml", "epoch = 2", "has 'epoch', which this command lacks; perhaps epochs"),
        ("train-tagger --config a.toml", "out = a", "a.toml is not TOML.*line 1"),
        ("train-segmenter --out a --min-workers 2", "", "--min-workers is 2, expected at most --workers, which is 1"),
        ("train-tagger --out a --workers 3 --config a.toml", "virtual-workers = 2", "--virtual-workers is 2, .*is 3"),
        ("train-language-model --out a --start-timeout 0", "", "'--start-timeout'"),
        ("train-tagger --config b.toml", "", "cannot read b.toml"),
        ("predict --model . --input a --out b", "", "holds no model"),
    ],
)
def test_a_mistake_gets_one_line(command, tmp_path, monkeypatch, arguments, toml, message):
    monkeypatch.chdir(tmp_path)
    Path("a.toml").write_text(toml)
    with pytest.raises(ValueError, match=f"^error: .*{message}"):
        command(*arguments.split())


def parsed(name, *arguments):
    app = typer.Typer()
    app.command()(getattr(commands, name.replace("-", "_")))
    return typer.main.get_command(app).make_context(name, list(map(str, arguments)))


@pytest.mark.parametrize("file", sorted(ROOT.glob("conf/*.toml")), ids=lambda file: file.stem)
def test_the_example_settings_are_valid(file):
    assert parsed(file.stem, "--config", file).params["out"].startswith("out/")


def test_the_command_line_wins_over_the_file(tmp_path):
    text = """
        input = "a"
        Worst = 3
        [evaluate]
        criterion = "mse"
        per-step = true
        classes = ["x", "y"]
        id_col = "id"
        option = {weights = [1, 2.5], size_average = false}
        [train-tagger]
        epochs = 2
        [spark]
        driver.memory = "2g"
        "spark.ui.enabled" = false
    """
    (tmp_path / "a.toml").write_text(text.replace("\n", "\r\n"), "utf-8-sig")
    context = parsed("evaluate", "--input", "b", "--config", tmp_path / "a.toml", "--conf", "spark.driver.memory=3g")
    found = [context.params[name] for name in ("input", "worst", "per_step", "classes")]
    assert (*found, *context.params["id_col"]) == ("b", 3, True, "x,y", "id")
    assert settings_file.pairs(context, "option") == ["weights=[1, 2.5]", "size_average=false"]
    spark = ["spark.driver.memory=2g", "spark.ui.enabled=false", "spark.driver.memory=3g"]
    assert settings_file.pairs(context, "conf") == spark


def test_train_predict_and_evaluate_agree(command, tmp_path):
    rows = [{"words": ["we", "can", f"w{k}"], "tags": ["P", "V", "XY"[k % 2]]} for k in range(20)]
    pd.DataFrame([*rows, {"words": [], "tags": []}]).to_json(data := tmp_path / "a.jsonl", orient="records", lines=True)
    command(
        "train-tagger",
        "--train",
        data,
        "--valid",
        data,
        "--out",
        tmp_path / "m",
        "--tensorboard-dir",
        tmp_path / "logs",
    )
    command("predict", "--model", tmp_path / "m", "--input", data, "--scores", "--out", tmp_path / "p")
    flags = "--criterion", "cross-entropy", "--per-step", "--label-col", "tags", "--out", tmp_path / "e"
    command("evaluate", "--input", tmp_path / "p", *flags)
    trained, scored = (json.loads((tmp_path / item / "metrics.json").read_text()) for item in "me")
    assert (scored["loss"], scored["classes"]) == (pytest.approx(trained["loss"], rel=1e-5), trained["classes"])
    logged = EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("epoch/validation_loss")
    expected = [(item["step"], item["validation_loss"]) for item in trained["history"]]
    np.testing.assert_allclose([(item.step, item.value) for item in logged], expected, 1e-6)


@pytest.mark.parametrize(
    "job",
    [
        "train-tagger",
        *(pytest.param(f"train-{job}", marks=pytest.mark.long) for job in ("language-model", "segmenter")),
    ],
)
def test_a_job_takes_the_workers_that_there_are_and_gives_the_same_model(command, tmp_path, monkeypatch, job, rng):
    monkeypatch.chdir(tmp_path)
    words, labels = rng.choice(list("abcdef"), (12, 5)).tolist(), rng.integers(0, 2, (12, 8, 8))
    table = {"words": words, "tags": words, "text": list(map(" ".join, words))}
    table |= {"image": (labels + rng.random(labels.shape)).tolist(), "label": labels.tolist()}
    pd.DataFrame(table).to_parquet(data := tmp_path / "a.parquet")
    Path("a.toml").write_text("min-workers = 2\nstart-timeout = 300.5")
    shared = job, "--train", data, "--valid", data, "--epochs=1", "--batch-size=6", "--virtual-workers=4"
    command(*shared, "--out=one")
    command(*shared, "--out=most", "--workers=4", "--config=a.toml")
    assert Path("one/model.safetensors").read_bytes() == Path("most/model.safetensors").read_bytes()
    metrics = json.loads(Path("most/metrics.json").read_text())
    assert [metrics["settings"][name] for name in ("min_workers", "virtual_workers", "start_timeout")] == [2, 4, 300.5]
    assert (workers := metrics["history"][0]["workers"]) in (2, 3)
    assert f">{workers}<" in next(
        line for line in Path("most/report.html").read_text().split("\n") if "Workers" in line
    )


def test_tagging_text_and_untagged_conllu(command, tmp_path):
    (tmp_path / "a.txt").write_text("the can\n\nwe can't, l'été")
    (tmp_path / "a.conllu").write_text("1\twe\t_\t_\n2\tcan\t_\t_\n")
    for name, out in (("a.txt", "out.jsonl"), ("a.conllu", "out.csv")):
        command("predict", "--model", FIXTURES / "tagger-1", "--input", tmp_path / name, "--out", tmp_path / out)
    lines = pd.read_json(*(tmp_path / "out.jsonl").glob("*.json"), lines=True)
    assert (list(lines.line), list(lines.predicted_tags[:2])) == ([1, 2, 3], [["DET", "NOUN"], []])
    assert lines.predicted_words[2] == ["we", "can't", ",", "l'été"]
    assert json.loads(pd.read_csv(*(tmp_path / "out.csv").glob("*.csv")).predicted_tags[0]) == ["PRON", "AUX"]


def test_text_is_split_as_in_training(command, tmp_path):
    vocabulary = Vocabulary(["n't", "'s"], [], ["X"])
    tagger.Tagger(tagger.new_model(vocabulary, 0), vocabulary)._save(tmp_path)
    (tmp_path / "a.txt").write_text("Jo's 'so' don't 1,000")
    command("predict", "--model", tmp_path, "--input", tmp_path / "a.txt", "--out", tmp_path / "out.jsonl.gz")
    (words,) = pd.read_json(*(tmp_path / "out.jsonl.gz").glob("*.gz"), lines=True).predicted_words
    assert words == ["Jo", "'s", "'", "so", "'", "do", "n't", "1,000"]


def test_scoring_text(command, tmp_path):
    pd.DataFrame({"words": ["007"], "body": ['a "dog"\nran']}).to_csv(tmp_path / "a.csv", index=False)
    model = FIXTURES / "language-model-1"
    command(
        "predict", "--model", model, "--input", tmp_path / "a.csv", "--input-col", "body", "--out", tmp_path / "out"
    )
    (row,) = pd.read_parquet(tmp_path / "out").itertuples(index=False)
    assert (row.input_words, row[2:]) == ("007", pytest.approx(LanguageModel.load(model).score(['a "dog"\nran'])[0]))


def test_segmenting_files_and_rows(command, tmp_path, rng):
    layers, scaling = network.new_model(3, 2, 3, 4, 1), network.Scaling(None, None)
    layers.set_weights(rng.standard_normal(item.shape, np.float32) * (item.ndim > 1) for item in layers.get_weights())
    segmenter = Segmenter(layers, {0: "a", 2: "b", 300: "c"}, 3, 2, scaling, ["t2", "t1"])
    segmenter._save(tmp_path)
    image, affine = rng.standard_normal((2, 4, 5, 6), np.float32), np.diag([2.0, 3, 4, 1])
    expected = segmenter.segment(image)
    assert len(np.unique(expected)) > 1
    (tmp_path / "scans").mkdir()
    for name, channel in (("x_t2.nii", 0), ("x_t1.nii.gz", 1), ("x_seg.nii", 0)):
        nibabel.save(nibabel.Nifti1Image(image[channel], affine), tmp_path / "scans" / name)
    pd.DataFrame({"image": [np.moveaxis(image, 0, -1).tolist()]}).to_json(
        tmp_path / "a.jsonl", orient="records", lines=True
    )
    for name in ("scans", "a.jsonl"):
        command("predict", "--model", tmp_path, "--input", tmp_path / name, "--out", tmp_path / f"out-{name[0]}")
    labels = nibabel.load(tmp_path / "out-s" / "x_t2_seg.nii.gz")
    np.testing.assert_equal((np.asarray(labels.dataobj), labels.affine), (expected, affine))
    rows = pd.read_parquet(tmp_path / "out-a")
    np.testing.assert_equal([np.stack(plane) for plane in rows.prediction[0]], expected)
    (tmp_path / "scans" / "x_t1.nii.gz").unlink()
    with pytest.raises(ValueError, match=r"predict: .*x_t2.nii has no file for the channel 't1'"):
        command("predict", "--model", tmp_path, "--input", tmp_path / "scans", "--out", tmp_path / "again")
