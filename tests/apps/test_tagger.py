"""The tagger's readers, and the job under a real spark-submit."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparkdl_criteria.apps import tagger
from sparkdl_criteria.apps.data import tagged_text
from sparkdl_criteria.apps.results import ResultFolder
from sparkdl_criteria.apps.vocabulary import Vocabulary

ROOT = Path(__file__).parents[2]
SENTENCES = [(["Ça", "va", "#1", "10 000"], ["PRON", "VERB", "SYM", "NUM"]), (["_", "猫"], ["PUNCT", "NOUN"])]


def as_conllu(sentences):
    def lines(words, tags):
        return (
            f"{k}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n"
            for k, (word, tag) in enumerate(zip(words, tags, strict=True), 1)
        )

    return "".join(f"# text = {' '.join(words)}\n{''.join(lines(words, tags))}\n" for words, tags in sentences)


CLEAN = as_conllu(SENTENCES)
SAVED = {
    "a.conllu": CLEAN.encode(),
    "windows.conllu": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "with space.CONLLU.GZ": gzip.compress(CLEAN.rstrip().encode()),
    "gaps.conllu": ("\n# a title\n\n" + CLEAN.replace("\n\n", "\n \n\n")).encode(),
    "spaces.conllu": CLEAN.replace("10 000", "10  000").encode(),
    "ranges.conllu": CLEAN.replace("1\tÇa", "1-2\tÇava\t_\t_\n1\tÇa").replace("3\t#1", "2.1\tx\t_\tX\n3\t#1").encode(),
}


def read(spark, path):
    return sorted(tuple(row) for row in tagged_text.read(spark, "job", str(path)).collect())


def test_files_as_people_save_them(spark, tmp_path):
    for name, data in SAVED.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "README.txt").write_text("A treebank")
    (tmp_path / "inner").mkdir()
    (tmp_path / "a.conllu").rename(tmp_path / "inner" / "a.conllu")
    assert read(spark, tmp_path) == sorted(SENTENCES * len(SAVED))
    assert read(spark, tmp_path / "*.GZ") == sorted(SENTENCES)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a", CLEAN.replace("\t", ",").encode(), "sentence 1: .*between tabs"),
        ("a", b"My corpus\n" + CLEAN.encode(), "sentence 1: .*# before any other text"),
        ("a", CLEAN.replace("\n\n", "\n").encode(), "word 5 has id 1"),
        ("a", CLEAN.replace("NOUN", "_").encode(), "sentence 2 of .* has _ for the tag of word 2"),
        ("a", CLEAN.replace("NOUN", "").encode(), r"sentence 2: word 2 \('猫'\) lacks"),
        ("a.gz", gzip.compress(CLEAN.encode())[:-9], "not a whole gzip file"),
        ("a.gz", gzip.compress(b"1" * 20_000_000), "no blank line in"),
        ("a", b"# nothing\n", "holds no sentences"),
        ("a.parquet", b"PAR1 and no more", "Spark cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_with_the_cause(spark, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises((ValueError, OSError), match=rf"^job: .*{message}.*$"):
        read(spark, tmp_path / name)


def test_parquet(spark, tmp_path):
    def stored(name, rows, columns):
        spark.createDataFrame(rows, columns).coalesce(1).write.parquet(str(tmp_path / name))
        return tmp_path / name

    assert read(spark, stored("good", SENTENCES, ["Words", "TAGS"])) == sorted(SENTENCES)
    words, tags = zip(*SENTENCES, strict=True)
    pq.write_table(
        pa.table({"words": words, "tags": tags, "at": pa.array([1, 2], pa.timestamp("ns"))}), tmp_path / "t.parquet"
    )
    assert read(spark, tmp_path / "t.parquet") == sorted(SENTENCES)
    for path, message in [
        (
            stored("short", [*SENTENCES, (["a"], [])], ["words", "tags"]),
            "row 3 of .* has 1 entries in words and 0 in tags",
        ),
        (stored("null", [*SENTENCES, ([None], ["X"])], ["words", "tags"]), "row 3 of .* has a null in words"),
        (stored("other", SENTENCES, ["forms", "tags"]), r"forms \(array<string>\).*expected words"),
        (tmp_path / "missing", "finds nothing"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            read(spark, path)


def test_sentences_in_json_lines_and_csv(spark, tmp_path):
    words, tags = zip(
        *(sentences := [(["l'été", '"', "[", "猫\xad"], ["A", "B", "B", "C"]), (["[", "1", "]"], ["B"] * 3)]),
        strict=True,
    )
    spellings = {"python": str, "json": json.dumps, "numpy": lambda item: str(np.array(item)), "spaces": " ".join}
    for name, spell in spellings.items():
        table = pd.DataFrame({"my.words": map(spell, words), "POS tag": map(spell, tags)})
        table.to_csv(tmp_path / f"{name}.csv", sep=";")
    pd.DataFrame({"my.words": words, "POS tag": tags}).to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    for path, copies in (("*.csv", len(spellings)), ("a.jsonl.gz", 1)):
        found = tagged_text.read(spark, "job", str(tmp_path / path), "my.words", "pos tag").collect()
        assert sorted(map(tuple, found)) == sorted(sentences * copies)


@pytest.mark.parametrize("network", tagger.Network)
def test_context_decides_a_tag_and_an_unseen_tag_counts_as_wrong(spark, tmp_path, network):
    rng, pairs = np.random.default_rng(0), [(["the", "can"], ["DET", "NOUN"]), (["we", "can"], ["PRON", "AUX"])]
    train = [pairs[k] for k in rng.integers(2, size=200)] + [([f"w{k}ly"], ["ADV"]) for k in range(50)]
    (tmp_path / "train").write_text(as_conllu(train))
    (tmp_path / "valid").write_text(as_conllu([*pairs, (["newly"], ["ADV"]), (["oh"], ["INTJ"])]))
    folder = ResultFolder("job", str(tmp_path / "out"), tagger.FILES, False)
    tagger.run(spark, str(tmp_path / "train"), str(tmp_path / "valid"), folder, tagger.Settings(4, 1, 8, 0, network))
    metrics = json.loads((folder.path / "metrics.json").read_text())
    assert (metrics["accuracy"], metrics["baseline_accuracy"], metrics["unseen_tag_tokens"]) == (5 / 6, 3 / 6, 1)
    figures = {item.pop("class"): item for item in metrics["classes"]}
    assert figures["ADV"] == {"count": 1, "precision": 1, "recall": 1, "f1": 1}
    assert [(item["step"], item["count"]) for item in metrics["per_step"]] == [(1, 3), (2, 2)]
    assert metrics["history"][-1]["validation_loss"] == pytest.approx(metrics["loss"], rel=1e-5)
    assert sorted(path.name for path in folder.path.iterdir()) == [
        "metrics.json",
        "model.safetensors",
        "report.html",
        "vocabulary.json",
    ]
    assert tagger.Tagger.load(folder.path).tag(["we", "can"]) == ["PRON", "AUX"]


def test_a_tagger_of_format_1_opens():
    stored = tagger.Tagger.load(ROOT / "tests" / "fixtures" / "tagger-1")
    sentences = [["the", "can"], ["we", "can"], ["oddly"], []]
    assert [stored.tag(iter(words)) for words in sentences] == [["DET", "NOUN"], ["PRON", "AUX"], ["ADV"], []]


def test_both_spellings_of_an_accent_are_one_word():
    assert Vocabulary(["a", "\u00e9"], [], ["X"]).word_ids(pa.array(["e\u0301", "\u00e9", "e"])).to_pylist() == [
        2,
        2,
        3,
    ]


def test_two_jobs_on_one_folder_lose_nothing(tmp_path):
    first, second = (ResultFolder("job", str(tmp_path), [], False) for _ in range(2))
    first.write(lambda folder: None, {"job": 1})
    with pytest.raises(FileExistsError, match="this result is in"):
        second.write(lambda folder: None, {"job": 2})
    assert [json.loads(path.read_text())["job"] for path in sorted(tmp_path.rglob("metrics.json"))] == [1, 2]


@pytest.mark.long
def test_the_job_beats_its_baseline_quietly_and_overwrites_nothing(submit, tmp_path):
    first = submit("train_tagger", "--workers", "2", "--out", tmp_path)
    assert first.returncode == 0, first.stdout
    assert " INFO " not in first.stdout
    assert len(first.stdout.splitlines()) < 30
    written = (tmp_path / "metrics.json").read_text()
    metrics = json.loads(written)
    assert metrics["baseline_accuracy"] < metrics["accuracy"] < 1
    assert min(metrics["loss"], metrics["tokens_per_second"]) > 0
    second = submit("train_tagger", "--out", tmp_path)
    assert (second.returncode, (tmp_path / "metrics.json").read_text()) == (1, written)
    assert "--overwrite" in second.stdout
    assert "Traceback" not in second.stdout
