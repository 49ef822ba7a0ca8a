"""`evaluate` on files as people have them, and its report."""

import gzip
import html.parser
import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

from sparkdl_criteria.apps import criterion_text, scoring
from sparkdl_criteria.apps.data import datasets
from sparkdl_criteria.apps.data.sources import FileFormat

pytestmark = pytest.mark.slow

CLEAN = 'id,p,Label\n007,0.5,1\n"a,""b",-1e1,2\né,3,0\n'
ROWS = [("007", "0.5", "1"), ('a,"b', "-1e1", "2"), ("é", "3", "0")]


def test_csv_as_people_save_it(spark, tmp_path):
    saved = {
        "comma": {
            "clean.csv": CLEAN.encode(),
            "excel.CSV": CLEAN.replace("id", '"id"').replace("\n", "\r\n").encode("utf-8-sig"),
            "inner/zipped.csv.gz": gzip.compress(CLEAN.rstrip().encode()),
            "title.csv": ("Scores, May\n,,\n\n" + CLEAN.replace("\né", "\n,,\n\né") + " , ,\n").encode(),
            "spaced.csv": CLEAN.replace('b",', 'b" , ').replace("7,", "7, ").encode(),
            "reordered.csv": 'LABEL , p,ID\n1,0.5,007\n2,-1e1,"a,""b"\n0,3,é\n'.encode(),
        },
        "mixed ends": {"a.csv": CLEAN.replace("\n", "\r\n", 2).encode()},
        "semicolon": {"a.csv": 'sep=;\nid;p;label\n007;0.5;1\n"a,""b";-1e1;2\né;3;0\n'.encode()},
        "tab": {"a.txt": 'id\tp\tlabel\n007\t0.5\t1\na,"b\t-1e1\t2\né\t3\t0\n'.encode()},
    }
    for folder, files in saved.items():
        for name, data in files.items():
            (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / folder / name).write_bytes(data)
        table = datasets.read(spark, "job", str(tmp_path / folder), FileFormat.CSV, ["p", "label"])
        assert sorted(map(tuple, table.rows.collect())) == sorted(ROWS * len(files))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "p,label\n1,2\n0,5,1\n"}, "row 2 of .*a.csv has more fields than the 2"),
        ({"a.csv": "p;label\n1;2\n0,5;1\n"}, "row 2 of .*a.csv has '0,5' in p, .*--decimal-comma"),
        ({"a.csv": "p,label\n1,2\n1\n"}, r"label is null, .*\(row 2 of .*a.csv\)"),
        ({"a.csv": "1,2\n"}, "expected a header with columns among"),
        ({"a.csv": "p,label\n1,2\n", "b.csv": "1,2\n"}, "b.csv has no header"),
        ({"a.csv": "p,y\n1,2\n"}, r"--label-col is 'label', expected .*\['p', 'y'\]"),
        (
            {"a.csv": 'p,label\n"[1, 2]","[1, 2]"\n"[1, 2","[1, 2]"\n'},
            r"row 2 of .* has '\[1, 2' in p, expected a list",
        ),
        ({"a.csv": "p,label\n1,2\n", "b.jsonl": "{}"}, "holds files of two formats"),
        ({"a.json": '[\n{"p": 1, "label": 1}\n]'}, r"line 1 of .*a.json has \[, expected JSON Lines"),
        ({"a.jsonl": '{"p": [[1], [2, 3]], "label": [[1], [2]]}'}, r"p\[1\] has length 2, .*row 1 of .*a.jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_row(command, tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"^error: .*{message}"):
        command("evaluate", "--input", tmp_path, "--criterion", "mse", "--prediction-col", "p")


def test_no_row_is_lost_to_a_quote_or_for_being_empty(spark, tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Stop, she said\n2\tthe cat\n3\ta 5" nail\n')
    pd.DataFrame({"text": ["a", "", "b"]}).to_csv(tmp_path / "a.csv", index=False)
    pd.DataFrame({"id": [1], "text": ['a\n"b"']}).to_csv(tmp_path / "b.tsv", sep="\t", index=False)
    expected = {"a.tsv": ['"Stop, she said', "the cat", 'a 5" nail'], "a.csv": ["a", None, "b"], "b.tsv": ['a\n"b"']}
    for name, texts in expected.items():
        assert [
            row.text
            for row in datasets.read(spark, "job", str(tmp_path / name), FileFormat.CSV, ["text"]).rows.collect()
        ] == texts


def test_folders_that_stand_for_columns(spark, tmp_path):
    for name in ("a/v=007/w=1", "a/v=7/w=1.10", "b/v=7/w=1"):
        (tmp_path / "my runs" / name).mkdir(parents=True)
        (tmp_path / "my runs" / name / "x.txt").write_text("one")
    both = [("007", "1"), ("7", "1.10")]
    for path, expected in (("a/*", both), ("a/*/*/*.txt", both), ("", [()] * 3), ("b/v=7/w=1/x.txt", [()])):
        rows = datasets.read(spark, "job", str(tmp_path / "my runs" / path), FileFormat.TEXT, []).rows.collect()
        assert sorted(row[2:] for row in rows) == expected


def test_classes_that_are_numbers_match_floats_and_leave_the_padding(spark, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prediction": [[9, 0], [0, 9], [9, 0]], "label": [2.0, 1.0, -100]}')
    metrics = scoring.run(
        spark, scoring.Settings(str(tmp_path), "cross-entropy", padding_value=-100, classes=["2", "1"]), None
    )
    assert (metrics["accuracy"], metrics["loss"]) == (1, pytest.approx(math.log1p(math.exp(-9))))


def test_rows_are_numbered_across_the_blocks_of_a_file(spark, tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.jsonl").write_text(
            "".join(f'{{"number": {k}}}\r\n\r\n' for k in range(1, 40)), "utf-8-sig"
        )
    spark.conf.set("spark.sql.files.maxPartitionBytes", 300)
    try:
        rows = datasets.read(spark, "job", str(tmp_path), FileFormat.CSV, []).located.collect()
    finally:
        spark.conf.unset("spark.sql.files.maxPartitionBytes")
    assert sorted((number, place.row) for number, place in rows) == sorted([(k, k) for k in range(1, 40)] * 2)


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(file.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("name", ["partitioned", "a.csv"])
def test_sequences_are_scored_as_pytorch_scores_them(command, tmp_path, rng, name):
    names, hostile = ["cat", "<b>dog</b>", "eel"], "<script>alert(1)</script>"
    scores = [rng.standard_normal((n, 3)).round(3) for n in (3, 1, 2, 3)]
    labels = [np.array(item) for item in ([0, 1, 2], [1], [2, 2], [0, 0, 1])]
    table = pd.DataFrame({"my.scores": [item.tolist() for item in scores], "id": [hostile] * 4, "set": list("abab")})
    table["label"] = [[names[k] for k in item] for item in labels]
    if name == "a.csv":
        table.assign(**{"my.scores": list(map(str, scores))}).to_csv(tmp_path / name)
    else:
        table.to_parquet(tmp_path / name, partition_cols=["set"])
    flags = "--criterion cross-entropy --option index_base=0 --per-step --prediction-col my.scores --by set --id-col id"
    command(
        "evaluate", "--input", tmp_path / name, *flags.split(), "--classes", ",".join(names), "--out", tmp_path / "out"
    )

    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    losses = [
        F.cross_entropy(torch.tensor(x), torch.tensor(y), reduction="none") for x, y in zip(scores, labels, strict=True)
    ]
    assert metrics["loss"] == pytest.approx(torch.cat(losses).mean().item())
    assert metrics["per_step"][2] == pytest.approx(
        {"step": 3, "loss": (losses[0][2] + losses[3][2]).item() / 2, "count": 2}
    )
    by_set = {item["group"]: item["loss"] for item in metrics["groups"]}
    assert by_set == pytest.approx({key: torch.cat(losses[k::2]).mean().item() for k, key in enumerate("ab")})
    means = [item.mean().item() for item in losses]
    assert [item["loss"] for item in metrics["worst_rows"]] == pytest.approx(sorted(means, reverse=True))
    number = np.argmax(means) if name == "a.csv" else np.argmax(means) // 2
    assert metrics["worst_rows"][0]["place"].startswith(f"row {number + 1} of {tmp_path / name}")
    truth, guess = np.concatenate(labels), np.concatenate(scores).argmax(1)
    assert metrics["accuracy"] == np.mean(truth == guess)
    assert [item["recall"] for item in metrics["classes"]] == [np.mean(guess[truth == k] == k) for k in range(3)]

    page = Page(tmp_path / "out" / "report.html")
    assert {hostile, names[1], "Loss by time step"} <= set(page.texts)
    assert not page.tags & {"script", "b"}
    assert [link[:19] for link in page.links] == ["data:image/svg+xml;"]


def test_columns_of_scores_with_decimal_commas_and_weights(spark, tmp_path):
    (tmp_path / "a.csv").write_text("no;yes;label;w\n0,25;0,75;2;3\n0,5;0,5;1;1\n0,1;0,9;1;0\n")
    settings = scoring.Settings(str(tmp_path), "ClassNLL(logProbAsInput=false)", prediction_col=["no,yes"])
    metrics = scoring.run(spark, settings._replace(weight_col="w", decimal_comma=True), None)
    assert metrics["loss"] == pytest.approx(-(3 * math.log(0.75) + math.log(0.5)) / 4)
    assert (len(metrics["worst_rows"]), metrics["accuracy"]) == (2, 1)


def test_zeros_are_no_padding_unless_asked_and_nan_stays_json(command, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prediction": [1, 3], "label": [0, 1], "broken": [NaN, 1]}')
    start = "evaluate", "--input", tmp_path / "a.jsonl", "--criterion", "abs", "--worst", 0
    assert "Loss      1.5 " in command(*start, "--per-step")
    assert "Loss      2 " in command(*start, "--padding-value", 0)
    command(*start, "--prediction-col", "broken", "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["loss"] == "nan"


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("smooth_l1", ["size-average=false"], "SmoothL1Criterion(size_average=False)"),
        ("SoftmaxWithCriterion", ["normalize_mode=FULL"], "SoftmaxWithCriterion(normalize_mode='FULL')"),
        ("sdc.MultiCriterion().add(MSE(), -2)", [], "MultiCriterion().add(MSECriterion(), -2.0)"),
    ],
)
def test_a_criterion_from_text(text, options, expected):
    assert repr(criterion_text.parse("job", text, options)) == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("cross entropie", [], "perhaps CrossEntropyCriterion"),
        ("mse", ["mean=1"], "its options are size_average"),
        ("mse", ["size_average"], "expected NAME=VALUE"),
        ("MSE(", [], "check the brackets"),
        ("print('run')", [], "no criterion 'print'"),
        ("MSE().forward(1, 1)", [], "cannot use"),
        ("LinearCrossEntropy(2, 2)", [], "untrained weights"),
    ],
)
def test_a_bad_criterion(text, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        criterion_text.parse("job", text, options)
