"""`with_perplexity`, `corpus_perplexity`, and `predict` with a model from Hugging Face."""

import json
import math
import os
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import processes
import pyarrow as pa
import pytest
import tiny_language_models as tiny
from tiny_language_models import TEXTS

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import perplexity as job
from sparkdl_criteria.spark import _perplexity, corpus_perplexity, with_perplexity

ROWS = [(k, text, {"source": "abc"[k % 3]}) for k, text in enumerate([*TEXTS, "", None, *reversed(TEXTS)])]


@pytest.fixture(scope="module")
def model():
    return tiny.model()


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), model)


def expected(model, texts, **settings):
    """The loss and the tokens of each text, or NaN twice."""
    return np.array([tiny.reference(model, text, **settings) if text else (math.nan,) * 2 for text in texts])


def total(scores):
    losses, tokens = scores[~np.isnan(scores[:, 0])].T
    return pytest.approx(math.exp(np.average(losses, weights=tokens)), 1e-5), tokens.sum(), len(tokens)


def check(perplexities, tokens, scores):
    found = np.column_stack([np.log(np.array(perplexities, float)), np.array(tokens, float)])
    np.testing.assert_allclose(found, scores, atol=1e-5, rtol=0)


def test_rows_keep_their_order_and_columns_and_add_up_by_token(spark, model, folder):
    df = spark.createDataFrame(ROWS, "id long, body string, meta struct<source string>").coalesce(1)
    not_utf8 = spark.sql("select 18L, cast(x'61ff' as string), named_struct('source', 'a')")
    scored = with_perplexity(df.union(not_utf8).coalesce(1), folder, "body").drop("body").cache()
    ids, metas, perplexities, tokens = zip(*scored.collect(), strict=True)
    scores = expected(model, [*(row[1] for row in ROWS), "a\ufffd"])
    assert (ids, metas[4].source, perplexities[8:10], tokens[8:10]) == (tuple(range(19)), "b", *[(None, None)] * 2)
    check(perplexities, tokens, scores)
    assert corpus_perplexity(scored.repartition(5)).collect() == [total(scores)]
    groups = corpus_perplexity(scored, "meta.source").collect()
    assert {row[0]: row[1:] for row in groups} == {name: total(scores[k::3]) for k, name in enumerate("abc")}
    assert groups == sorted(groups, key=lambda row: -row.perplexity)
    assert corpus_perplexity(scored.where("tokens is null")).collect() == [(None, 0, 0)]
    scored.unpersist()


def test_pools_are_consecutive_and_bounded(monkeypatch):
    monkeypatch.setattr(_perplexity, "_POOL_BYTES", 10)
    texts = [b"a" * 30, None, b"b" * 6, b"c" * 6, b"", b"d" * 30, b"e" * 11]
    pools = [pool.to_pylist() for pool in _perplexity._pools(pa.array(texts))]
    assert pools == [texts[:3], texts[3:5], texts[5:6], texts[6:]]


def test_wrong_columns(spark, folder):
    df = spark.createDataFrame([], "text string, Tokens long")
    for call, message in [
        (lambda: with_perplexity(df, folder), "already a column 'Tokens'"),
        (lambda: with_perplexity(df, folder, "tokens"), "text_col 'tokens' is bigint, expected strings"),
        (lambda: with_perplexity(df, folder, "body"), "text_col is 'body', expected exactly one of"),
        (lambda: corpus_perplexity(df), "no column of numbers called 'perplexity'"),
        (lambda: corpus_perplexity(df.selectExpr("*", "1d perplexity"), ["text", "tokens"]), "by is 'tokens'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize(
    ("ending", "by"), [("jsonl", "tokens"), pytest.param("csv", "meta.source", marks=pytest.mark.long)]
)
def test_the_command(command, model, folder, tmp_path, monkeypatch, ending, by):
    monkeypatch.setattr(job, "_MIN_TASK_BYTES", 200)
    lines = [json.dumps({"id": k, "text": text, "meta": meta, "tokens": meta["source"]}) for k, text, meta in ROWS]
    (source := tmp_path / "texts.jsonl").write_text("\n".join(lines))
    out, flags = tmp_path / f"scored.{ending}", ("--window", 9, "--stride", 3, "--by", by)
    printed = command("predict", "--model", folder, "--input", source, "--out", out, *flags)
    parts = sorted(out.glob("part-*"))
    result = pd.concat(pd.read_csv(part) if ending == "csv" else pd.read_json(part, lines=True) for part in parts)
    assert list(result.columns) == ["id", "meta", "text", "input_tokens", "perplexity", "tokens"]
    assert (len(parts), result.id.tolist()) == (2, list(range(len(ROWS))))
    check(result.perplexity, result.tokens, scores := expected(model, [row[1] for row in ROWS], window=9, stride=3))
    value, tokens = re.search(r"18, of which 2 .*\nPerplexity +(\S+) over (\d+) tokens", printed).groups()
    assert (float(value), int(tokens), 16) == total(scores)
    groups = re.findall(r"^(\S+) +(\w) \((\d+) texts, (\d+) tokens\)", printed, re.MULTILINE)
    assert {name: (float(value), int(tokens), int(texts)) for value, name, texts, tokens in groups} == {
        name: total(scores[k::3]) for k, name in enumerate("abc")
    }


def test_texts_without_spaces_stay_rows_beside_a_sentence_id(command, folder, tmp_path):
    (source := tmp_path / "texts.csv").write_text("sentence_id,text\n1,猫が好き\n1,犬\n2,鳥\n", "utf-8")
    assert "Texts       3," in command("predict", "--model", folder, "--input", source, "--out", tmp_path / "out.jsonl")


def test_flags_for_another_kind_of_model(command, folder, tmp_path):
    sdc.Linear(2, 1).save(tmp_path / "linear")
    for arguments, message in [
        ((tmp_path / "linear", "--by", "a"), "are for a language model from Hugging Face"),
        ((folder, "--scores"), "are for a tagger"),
        ((folder, "--stride", 24), r"stride is 24, expected a whole number in 1\.\.23"),
        (("distilbert/distilgpt2",), "holds no model.*hf://OWNER/NAME"),
    ]:
        with pytest.raises(ValueError, match=f"^error: predict: .*{message}"):
            command("predict", "--input", "a", "--out", "b", "--model", *arguments)


AFTER_THE_FOLDER_IS_GONE = """
import json, shutil
from pyspark.sql import SparkSession
from sparkdl_criteria.spark import corpus_perplexity, with_perplexity

spark = SparkSession.builder.{session}.config("spark.ui.enabled", "false").getOrCreate()
scored = with_perplexity(spark.createDataFrame([(text,) for text in {texts!r}], ["text"]), "model")
shutil.rmtree("model")
print(json.dumps([[row[1:] for row in scored.collect()], corpus_perplexity(scored).first()]))
"""


@pytest.mark.long
@pytest.mark.parametrize("kind", ["connect", "executors", "spark-3.5"])
def test_workers_need_neither_the_folder_nor_the_hub(kind, request, tmp_path):
    tiny.save(tmp_path / "model", model := tiny.model(vocab_size=150_000))  # Large enough to travel as a file.
    session, variables = 'master("local-cluster[1,1,1024]")', {"SPARK_SCALA_VERSION": "2.13"}
    if kind == "connect":
        session = f"remote({request.getfixturevalue('connect_url')!r})"
    elif kind == "spark-3.5":
        old = Path(sys.prefix, "spark-3.5")
        session, variables = 'master("local[1]")', {"SPARK_HOME": old / "pyspark"}
        variables["PYTHONPATH"] = f"{old}{os.pathsep}{os.environ['PYTHONPATH']}"
    program = AFTER_THE_FOLDER_IS_GONE.format(session=session, texts=TEXTS)
    rows, corpus = json.loads(processes.run(tmp_path, program, HF_HUB_OFFLINE=1, **variables).splitlines()[-1])
    check(*zip(*rows, strict=True), scores := expected(model, TEXTS))
    assert tuple(corpus) == total(scores)
