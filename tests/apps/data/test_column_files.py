"""Files and tables with a word to a line, from reading them to scoring what `predict` wrote."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from sparkdl_criteria.apps import tagger
from sparkdl_criteria.apps.data import sentence_files, tagged_text
from sparkdl_criteria.apps.data.column_files import ColumnChoice, Head
from sparkdl_criteria.apps.data.whole_files import ParseError
from sparkdl_criteria.apps.language_model import corpus
from sparkdl_criteria.apps.vocabulary import Vocabulary

SENTENCES = [(["#", "Zoë", "met", "#1"], ["O", "B-PER", "O", "O"]), (["#tag", "-", '"'], ["B-ORG", "I-ORG", "O"])]


def written(line, before="", between="\n", sentences=SENTENCES):
    blocks = (
        before
        + "".join(
            line.format(k=k, word=word, tag=tag) + "\n" for k, (word, tag) in enumerate(zip(*item, strict=True), 1)
        )
        for item in sentences
    )
    return between.join(blocks)


def parsed(text, name="a.txt", **choice):
    rows = sentence_files._parse(ColumnChoice(**choice), name, iter(text.split("\n")))
    return [(row["words"], row["tags"]) for row in rows]


LAYOUTS = {
    "conll-2003": "-DOCSTART- -X- -X- O\n\n" + written("{word} NNP B-NP {tag}", between="\n-DOCSTART- -X- -X- O\n\n"),
    "conll-2000": written("{word} NN {tag}", before="# a comment\n"),
    "wnut": written("{word}\t{tag}", between="\t\n"),
    "iob2": written("{k}\t{word}\t{tag}\t-\t-", before="# sent_id = a\n# text = # Zoë\n"),
    "iob2 with spaces": written("{k} {word} {tag} - -", before="# sent_id = a\n"),
    "germeval": written("{k}\t{word}\t{tag}\tO", before="#\tsource\t[2009]\n"),
    "multiconer": written("{word} _ _ {tag}", before="# id 52\tdomain=en\n"),
    "tags first": written("{tag}\t{word}"),
    "placeholders last": written("{word}\t{tag}\t_\t-"),
    "aligned": written("  {word:9} {tag:7}", between="  \n\n"),
    "header": "Tag\tWord\tPOS\n" + written("{tag}\t{word}\tNN\t"),
    "numbered conll-2003": written("{k} {word} NNP B-NP {tag}"),
    "offsets last": written("{word}\t{tag}\t{k}0\t9"),
    "ids first": written("doc1\t{k}\t{word}\t{tag}"),
    "another header": "Token\tNE\n" + written("{word}\t{tag}"),
    "conll-u": written("{k}\t{word}\t_\t{tag}" + "\t_" * 6, before="# text = a\n"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name):
    assert parsed(LAYOUTS[name]) == SENTENCES
    assert Head(LAYOUTS[name].split("\n")).is_column_file(ColumnChoice())


@given(
    st.lists(
        st.lists(st.tuples(st.text("ab#1-_.é\xa0", min_size=1), st.sampled_from(["O", "B-X", "I-X"])), min_size=1),
        min_size=1,
    ),
    st.sampled_from(["{word}\t{tag}", "{word} NN I-NP {tag}", "{k}\t{word}\t{tag}\t-\t-"]),
)
def test_any_words_come_back(pairs, line):
    sentences = [(["A", *(word for word, _ in item)], ["O", *(tag for _, tag in item)]) for item in pairs]
    assert parsed(written(line, sentences=sentences)) == sentences


def test_columns_by_number_and_files_without_tags():
    words = [item for item, _ in SENTENCES]
    assert parsed(LAYOUTS["conll-2003"], tags="2") == [(item, ["NNP"] * len(item)) for item in words]
    assert parsed(LAYOUTS["conll-u"], "a.conllu", words="4", tags="2") == [item[::-1] for item in SENTENCES]
    assert parsed("# sentence\nwe PRP\n# #\n\n#a NN\nb NN") == [
        (["we", "#"], ["PRP", "#"]),
        (["#a", "b"], ["NN", "NN"]),
    ]
    assert parsed("Ada B-NP PER\nran B-VP O") == [(["Ada", "ran"], ["PER", "O"])]
    assert parsed("0 we we PRON\n1 go go VERB") == [(["we", "go"], ["PRON", "VERB"])]
    assert parsed("Ada\nran\n\nwe") == parsed("1\tAda\n2\tran\n\n1\twe") == [(["Ada", "ran"], None), (["we"], None)]


@pytest.mark.parametrize(
    ("text", "choice", "message"),
    [
        ("My own corpus\n" + LAYOUTS["wnut"], {}, "line 1: 'My own corpus' has 1 values, expected 2 .*put # before"),
        ("My corpus\n" + written("{word} {tag}"), {}, "line 1: 'My corpus' has no tag like the others"),
        (LAYOUTS["wnut"].replace("\n", "\n\n"), {}, "a blank line after every word"),
        (LAYOUTS["wnut"], {"sentences": "id"}, "if it is a table, end its name in .tsv"),
        (LAYOUTS["wnut"].replace("met\tO", "met"), {}, "line 3: 'met' has 1 values"),
        (written("{k}\t{word}\t{tag}", between=""), {}, "line 5: word 1 follows word 4"),
        (LAYOUTS["wnut"], {"tags": "3"}, r"has 2 columns, but --tags-col is '3'; pass a number in 1\.\.2"),
        ("1\twe\t_\tPRON", {"tags": "xpos"}, "choose them by number"),
        ("a O\n" * 300_000, {}, "no blank line"),
    ],
    ids=range(9),
)
def test_a_bad_column_file(text, choice, message):
    with pytest.raises(ParseError, match=message):
        parsed(text, **choice)


@pytest.mark.parametrize(
    "text",
    [
        "the can\n\nwe can",
        "1 cup\n2 eggs",
        "a\tthe cat sat\n\nb\ton a mat",
        "Go\n\nO no",
        "Hi.\tHallo.\n\nNo.\tNein.",
        "",
    ],
)
def test_prose_is_no_column_file(text):
    assert not Head(text.split("\n")).is_column_file(ColumnChoice(known_tags=["DET", "NOUN"]))


def read(spark, path, **flags):
    return sorted(map(tuple, tagged_text.read(spark, "job", str(path), **flags).collect()))


def test_column_files_as_people_save_them(spark, tmp_path, capsys):
    files = {
        "a/eng.train": LAYOUTS["conll-2003"].replace("\n", "\r\n").encode("utf-8-sig"),
        "a/train.txt.gz": gzip.compress(LAYOUTS["conll-2000"].replace("\n", "\r").encode()),
        "a/README.md": b"# A corpus\n\nIt has two parts, of which\none is small.",
        "b/a.IOB2": LAYOUTS["iob2"].encode("utf-16"),
        "c/a.tsv": LAYOUTS["wnut"].encode("cp1252"),
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    assert read(spark, tmp_path / "a") == sorted(SENTENCES * 2)
    assert "words in column 1 and tags in column 4, from " in capsys.readouterr().out
    assert read(spark, tmp_path / "b", encoding="utf-16") == read(spark, tmp_path / "c", encoding="cp1252") == SENTENCES
    lines = corpus.read(spark, "job", str(tmp_path / "a" / "eng.train"), "text").lines.collect()
    assert [row.text for row in lines] == [" ".join(words) for words, _ in SENTENCES]


@pytest.mark.parametrize(
    "text",
    [
        "label\ttext\n0\t猫\n\n1\t犬\n0\t鳥\n1\t魚",
        "sid\tword\ttag\n1\tAda\tB-PER\n\n1\tran\tO",
        'tokens\tner_tags\n["we","can"]\t[1,0]\n\n["go"]\t[0]',
        "Sentence #\tWord\tPOS\tTag\nSentence: 1\tAda\tNNP\tB-PER\n" + "\tran\tVBD\tO\n" * 9,
    ],
    ids=range(4),
)
def test_a_table_with_tabs_is_no_column_file_for_an_empty_row(text):
    assert Head(text.split("\n")).is_tabular(["text", "word", "tokens"])
    assert not Head(LAYOUTS["header"].split("\n")).is_tabular(["text", "word", "tokens"])


def test_tables_with_a_word_to_a_row(spark, tmp_path):
    rows = [
        (number, k, *pair) for number, item in enumerate(SENTENCES) for k, pair in enumerate(zip(*item, strict=True))
    ]
    table = pd.DataFrame(rows, columns=["s", "k", "Word", "Tag"])
    sparse = table.assign(s=("Sentence: " + table.s.astype(str)).where(table.k == 0))
    sparse.rename(columns={"s": "Sentence #"}).to_csv(tmp_path / "kaggle.csv", index=False)
    table.assign(s=table.s.where(table.k == 0)).to_parquet(tmp_path / "a.parquet")
    table.sort_values(["k", "s"]).to_parquet(tmp_path / "mixed.parquet")
    words, tags = zip(*SENTENCES, strict=True)
    pd.DataFrame({"tokens": words, "pos_tags": words, "ner_tags": tags}).to_parquet(tmp_path / "hub.parquet")
    assert read(spark, tmp_path / "kaggle.csv") == read(spark, tmp_path / "hub.parquet") == SENTENCES
    lines = corpus.read(spark, "job", str(tmp_path / "kaggle.csv"), "Word").lines.collect()
    assert [row.text for row in lines] == list(map(" ".join, words))
    with pytest.raises(ValueError, match="one word to a row in word; pass --sentence-col"):
        read(spark, tmp_path / "a.parquet")
    assert read(spark, tmp_path / "a.parquet", sentence_col="s") == SENTENCES
    assert len(read(spark, tmp_path / "a.parquet", sentence_col="")) == len(rows)
    with pytest.raises(ValueError, match=r"row 3 of .* has the s of an earlier sentence; sort"):
        read(spark, tmp_path / "mixed.parquet", sentence_col="s")


@pytest.mark.parametrize(
    ("job", "train", "valid", "message"),
    [
        ("train-tagger", "a\tO\nb\t-100\n", "a\tO\n", "has the tag 'O', expected two or more tags"),
        ("train-tagger", "a\tO\nb\tB-X\n", "a\tNN\n", "has none of the tags of training"),
        ("train-language-model", "a a\n", "a\n", "every word to train on in .* is 'a'"),
    ],
)
def test_labels_that_teach_or_tell_nothing(command, tmp_path, job, train, valid, message):
    (tmp_path / "train").write_text(train), (tmp_path / "valid").write_text(valid)
    with pytest.raises(ValueError, match=message):
        command(job, "--train", tmp_path / "train", "--valid", tmp_path / "valid", "--out", tmp_path / "out")


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
def test_scores_keep_the_order_of_their_classes(command, tmp_path, out):
    """The tags are numbers in another order than the scores', so they could pass for labels."""
    vocabulary = Vocabulary(["a", "b"], [], ["2", "3", "1"])
    model = tagger.new_model(vocabulary, 0)
    model.set_weights([30 * weight for weight in model.get_weights()])
    tagger.Tagger(model, vocabulary)._save(tmp_path)
    (tmp_path / "a.txt").write_text("a 1\nb 2\n\nc 3\n")
    command("predict", "--model", tmp_path, "--input", tmp_path / "a.txt", "--scores", "--out", tmp_path / out)
    flags = "--criterion", "cross-entropy", "--per-step", "--label-col", "tags", "--worst", 0
    command("evaluate", "--input", tmp_path / out, *flags, "--out", tmp_path / "scored")
    logits = torch.tensor(np.concatenate([model.forward([1, 2]), model.forward([3])]))
    expected = F.cross_entropy(logits, torch.tensor([2, 0, 1])).item()
    assert json.loads((tmp_path / "scored" / "metrics.json").read_text())["loss"] == pytest.approx(expected, rel=1e-5)
    if out == "out.jsonl":
        rows = pd.read_json(*(tmp_path / out).glob("*.json"), lines=True).drop(columns="prediction_classes")
        shutil.rmtree(tmp_path / out)
        rows.to_json(tmp_path / out, orient="records", lines=True)
        with pytest.raises(ValueError, match="not the order of their classes; pass .* --classes"):
            command("evaluate", "--input", tmp_path / out, *flags)
