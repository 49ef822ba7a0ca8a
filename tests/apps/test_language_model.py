"""The language model's reader, its scores, and its jobs under a real spark-submit."""

import gzip
import json
import math
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.language_model import LanguageModel, LineScore, corpus, job, model
from sparkdl_criteria.apps.language_model.words import WINDOW, Lexicon, Tokenizer
from sparkdl_criteria.apps.results import ResultFolder

FIXTURE = Path(__file__).parents[1] / "fixtures" / "language-model-1"
SETTINGS = job.Settings(6, 2, 1, 8, 0.05, 8, 1, 0.0, 100, 2, True, False, "text", 0)
TEXT = "Ça va, l'été?\nहिन्दी  猫\tx_1\n"
WORDS = [["Ça", "va", ",", "l", "'", "été", "?"], ["हिन्दी", "猫", "x_1"]]


def split(lines, tokenizer):
    words, lengths = tokenizer.split(pa.array(lines, pa.string()))
    composed = iter(unicodedata.normalize("NFC", word) for word in words.to_pylist())
    return [[next(composed) for _ in range(length)] for length in lengths]


def test_splitting():
    assert split([*TEXT.split("\n"), None, " \u00a0"], Tokenizer(False, False)) == [*WORDS, [], [], []]
    assert split([" ÇA va,\nbien "], Tokenizer(True, True)) == [["ça", "va,", "bien"]]


@given(st.lists(st.sampled_from([0, 1, 5, WINDOW - 1, WINDOW, 2 * WINDOW + 3]), max_size=5))
def test_windows_hold_each_word_and_each_end_once(lengths):
    lines = [[k % 3 for k in range(length)] for length in lengths]
    texts = pa.array([" ".join("ab?"[k] for k in line) for line in lines], pa.string())
    features, labels, owners = Lexicon(["a", "b"], 0, Tokenizer(False, False)).windows(texts)
    assert all(0 < length <= WINDOW for length in labels.lengths)
    for number, line in enumerate(lines):
        ids = [(3, 4, 2)[k] for k in line]
        found = [[item for k in np.flatnonzero(owners == number) for item in side[k]] for side in (features, labels)]
        assert found == ([[1, *ids], [*ids, 1]] if line else [[], []])


def test_files_as_people_save_them(spark, tmp_path):
    saved = {
        "a.txt": TEXT.encode(),
        "windows": TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        "old mac.txt.gz": gzip.compress(TEXT.rstrip().replace("\n", "\r").encode()),
        "inner/decomposed.md": unicodedata.normalize("NFD", TEXT).encode(),
    }
    (tmp_path / "text" / "inner").mkdir(parents=True)
    for name, data in saved.items():
        (tmp_path / "text" / name).write_bytes(data)
    pq.write_table(pa.table({"Body.Text": [*TEXT.split("\n"), None] * len(saved)}), tmp_path / "a.parquet")
    sentences = ("".join(f"{k}\t{word}\t_\tX\n" for k, word in enumerate(words, 1)) for words in WORDS * len(saved))
    (tmp_path / "a.conllu").write_text("\n".join(sentences), "utf-8")
    table = pq.read_table(tmp_path / "a.parquet").to_pandas()
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for path in ("text", "a.parquet", "a.conllu", "a.csv", "a.jsonl"):
        lines = [row.text for row in corpus.read(spark, "job", str(tmp_path / path), "body.text").lines.collect()]
        assert sorted(filter(None, split(lines, Tokenizer(False, False)))) == sorted(WORDS * len(saved))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a b", b"fine\n" + "café".encode("latin-1"), r"a b is not UTF-8 text, as in the line b'caf\\xe9'"),
        ("a", "plain".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'{"body": "one"}', r"--text-col is 'text', expected .*\['body'\]"),
        ("a.gz", gzip.compress(TEXT.encode())[:-9], "Spark cannot read"),
        ("a.gz", gzip.compress(b"1" * 20_000_000), "has a line of more than 16 MiB"),
        ("a", b"", "holds no lines"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_with_the_cause(spark, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises((ValueError, OSError), match=rf"^job: .*{message}.*$"):
        corpus.read(spark, "job", str(tmp_path / name), "text")


def train(spark, folder):
    lines = ["The cat sat.", "A dog ran!", ""] * 60 + [f"A rare{k} ran!" for k in range(20)]
    (folder / "train").write_text("\n".join(lines))
    (folder / "valid").write_text("The cat sat.\n\nA fox ran!")
    result = ResultFolder("job", str(folder / "out"), model.FILES, False)
    job.train(spark, str(folder / "train"), str(folder / "valid"), result, SETTINGS)
    return result.path


def test_the_reported_perplexities_are_those_of_the_stored_model_and_of_counting(spark, tmp_path):
    folder = train(spark, tmp_path)
    metrics = json.loads((folder / "metrics.json").read_text())
    # The counts of: the cat sat . a <unknown> ran !, and of two line ends, among 700 targets of 10 ids.
    counts = np.array([60, 60, 60, 60, 80, 20, 80, 80, 140, 140])
    assert metrics["unigram_perplexity"] == pytest.approx(math.exp(-np.log((counts + 1) / 710).mean()))
    scores = LanguageModel.load(folder).score(["The cat sat.", "A fox ran!"])
    assert metrics["perplexity"] == pytest.approx(math.sqrt(scores[0].perplexity * scores[1].perplexity), rel=1e-5)
    assert (metrics["perplexity"] < 2, metrics["valid_tokens"], metrics["valid_unknown_tokens"]) == (True, 10, 1)
    for records in (metrics["per_step"], metrics["commonest_words"]):
        assert sum(item["loss"] * item["count"] for item in records) == pytest.approx(
            10 * math.log(metrics["perplexity"]), rel=1e-4
        )
    assert [(item["word"], item["count"]) for item in metrics["commonest_words"][:2]] == [
        ("(end of line)", 2),
        ("(unknown word)", 1),
    ]


def test_a_model_of_format_1_scores_as_pytorch_does():
    table, *cell, weight, bias = map(torch.tensor, sdc.load(FIXTURE / "model.safetensors").get_weights())
    words = json.loads((FIXTURE / "vocabulary.json").read_text())["words"]
    ids = torch.tensor([0, words.index("a") + 2, 1, words.index("ran") + 2, 0])
    states = torch.lstm(table[ids[:-1, None]], [torch.zeros(1, 1, 8)] * 2, cell, True, 1, 0.0, False, False, False)[0]
    expected = torch.nn.functional.cross_entropy(states[:, 0] @ weight.T + bias, ids[1:]).exp().item()
    assert LanguageModel.load(FIXTURE).score(iter(["", "A fox ran"])) == [
        LineScore(0, 0, None, None),
        pytest.approx((3, 1, expected, expected * 20 ** (1 / 4)), rel=1e-5),
    ]


def test_a_dataframe_gets_the_scores_of_each_line_alone(spark):
    lines, stored = ["the cat sat.", None, "sat the. cat", " ", "a dog ran! " * 3000] * 3, LanguageModel.load(FIXTURE)
    df = spark.createDataFrame(list(enumerate(lines)), "id int, `my.text` string")
    for row in stored.transform(df, "my.text").collect():
        assert row[1] == lines[row.id]
        alone = stored.score([lines[row.id] or ""])[0]
        assert row[2:] == (pytest.approx(alone, rel=1e-5) if alone.words else (0, 0, None, None))
    with pytest.raises(ValueError, match=r"text_col is 'id', expected one column of strings among id \(int\)"):
        stored.transform(df, "id")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"words": ["a"]}, "do not match"), ({"words": None}, "is damaged"), ({"format_version": 2}, "upgrade")],
)
def test_another_vocabulary_is_refused(tmp_path, change, message):
    file = shutil.copytree(FIXTURE, tmp_path / "copy") / "vocabulary.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        LanguageModel.load(file.parent)


@pytest.mark.long
def test_the_jobs_beat_the_baseline_and_tell_prose_from_noise(submit, tmp_path):
    trained = submit("train_language_model", "--workers", "2", "--epochs", "2", "--out", tmp_path / "model")
    assert trained.returncode == 0, trained.stdout
    metrics = json.loads((tmp_path / "model" / "metrics.json").read_text())
    assert 1 < metrics["perplexity"] < metrics["unigram_perplexity"] / 2
    lines = ["The value of the object is returned.", "of. is returned The object the value", "qxz vbn wrtp zzk"]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    scored = submit(
        "score_text", "--model", tmp_path / "model", "--input", tmp_path / "*.txt", "--out", tmp_path / "out"
    )
    assert scored.returncode == 0, scored.stdout
    assert pq.read_table(tmp_path / "out").sort_by("adjusted_perplexity")["text"].to_pylist() == lines


def test_scoring_overwrites_nothing(spark, tmp_path):
    (tmp_path / "lines.txt").write_text("the cat")
    with pytest.raises(FileExistsError, match="exists; choose an --out that does not"):
        job.score(spark, LanguageModel.load(FIXTURE), str(tmp_path), str(tmp_path), "text")
    assert (tmp_path / "lines.txt").read_text() == "the cat"
