"""`evaluate` on files that it must not misread. Each remedy that it gives is then followed."""

import gzip
import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import functions as sql
from pyspark.sql import types

from sparkdl_criteria.apps.data import datasets, values
from sparkdl_criteria.apps.data.numbers import NumberFormat
from sparkdl_criteria.apps.data.sources import FileFormat, Source

pytestmark = pytest.mark.slow

PROBABILITIES = 'prediction,label\n"[0.9, 0.1]",1\n"[0.2, 0.8]",2\n'
LOG_LOSS = -math.log(0.9 * 0.8) / 2


@pytest.fixture
def scored(command, tmp_path):
    """The loss, and all that was printed or raised."""

    def run(content, flags, name="a.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        try:
            printed = command("evaluate", "--input", tmp_path / name, "--worst", 0, "--criterion", *flags.split())
        except ValueError as error:
            return None, str(error)
        return float(re.search(r"Loss +(\S+)", printed)[1]), printed

    return run


@pytest.mark.parametrize(
    ("content", "criterion", "advice", "loss"),
    [
        (
            'prediction,label\n"1,200","1,100"\n950,900\n',
            "mse",
            r"'1,200' .*if it is 1200, pass (--thousands); if it is 1\.2, pass --decimal-comma",
            6250,
        ),
        ("prediction,label\n90%,Yes\n20 %,no\n", "bce --classes no,yes", r"if it is 0\.9, pass (--percent)", LOG_LOSS),
        ("prediction;label\n1.200;1.100\n950;900\n", "mse", "^Warning: .*pass (--decimal-comma --thousands)", 6250),
        ("prediction;label\n[0,5 1,5];[1,0 2,0]\n", "mse", r"if it is 0\.5, pass (--decimal-comma)", 0.25),
        ("prediction,label\n0.9,1\n0.5,-100\n0.2,0\n", "bce", "is -100, .*pass it as (--padding-value)", LOG_LOSS),
        ("prediction,label\n2,yes\n0.5,no\n", "margin", "as in (--classes no,yes)", 0.75),
        ("Prüfung\nprediction;label\n1;3\n".encode("cp1252"), "mse", "as in (--encoding windows-1252)", 4),
        (
            PROBABILITIES + '"[0.5, 0.5]",-100\n',
            "ClassNLL(logProbAsInput=false)",
            "pass (--ignore-label -100)",
            LOG_LOSS,
        ),
        (
            'prediction,label\n"[[0, 0], [9, 0]]","[2, -100]"\n',
            "cross-entropy --per-step",
            "pass (--padding-value -100)",
            math.log(2),
        ),
        ('prediction,label\n"[1, 2, 3]","[1, None, 0]"\n', "mse", "pass (--padding-value nan)", 4.5),
        (
            PROBABILITIES,
            "cross-entropy",
            "^Warning: .*pass (--criterion ClassNLL --option logProbAsInput=false)",
            LOG_LOSS,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "(--" in value else "",
)
def test_following_the_advice_gives_the_right_loss(scored, content, criterion, advice, loss):
    flags = re.search(advice, scored(content, criterion)[1])[1]
    flags += " -100" * flags.endswith("--padding-value")
    result, printed = scored(content, f"{criterion} {flags}")
    assert (result, "Warning" in printed) == (pytest.approx(loss, rel=1e-5), False)


@pytest.mark.parametrize(
    ("last", "warns"), [("Total,9,1", True), (",3.5,7", True), ("c,3.5,6", False)], ids=["named", "sums", "data"]
)
def test_a_row_of_totals_is_pointed_out(scored, last, warns):
    printed = scored(f"id,prediction,label\na,1,3\nb,2.5,4\n{last}\n", "mse")[1]
    assert bool(re.search("row 3 of .*a.csv, the last, looks like a row of totals", printed)) == warns


def test_labels_that_are_all_skipped_have_no_loss(scored):
    assert "no label of" in scored('prediction,label\n"[1, 2]",-1\n', "cross-entropy")[1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", b"PK\3\4\0\xff", "a.xlsx is a spreadsheet; save the sheet as CSV"),
        ("a.csv", b"PK\3\4\0\xff", "a.csv is a spreadsheet or an archive"),
        ("a.PNG", b"\x89PNG\r\n", "a.PNG is an image"),
        ("a.json", b"[" + b"1," * 18_000_000, "a.json has a line of more than 16 MiB"),
        ("a.jsonl", b"{}\n" + b"1" * 18_000_000 + b"\n{}", "a.jsonl has a line of more than 16 MiB"),
        ("a.jsonl.gz", gzip.compress(b"{}\n") + gzip.compress(b"1" * 20_000_000) * 60, "a.jsonl.gz has a line of"),
        (
            "a.csv.gz",
            gzip.compress(b'prediction,label\n1,"\n' + (b"1" * 9999 + b"\n") * 2000),
            "a.csv.gz has a line .* a quote that is not closed",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(scored, name, content, message):
    assert re.search(message, scored(content, "mse", name)[1])


@pytest.mark.parametrize("encoding", ["utf-16", "UTF_16_LE", "latin-1", "mac_roman", "cp932"])
def test_a_table_in_another_encoding(spark, tmp_path, encoding):
    word = "猫①" if encoding == "cp932" else "été"
    files = {"a.csv": f'text\tn\r\n"{word}"\t1\r\n'}
    if encoding == "utf-16":
        files |= {"a.jsonl": f'{{"text": "{word}", "n": [1]}}\n\n', "a.txt": f"{word}\r\n"}
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode(encoding))
        table = datasets.read(spark, "job", str(tmp_path / name), FileFormat.TEXT, ["text"], encoding)
        assert [(row.text, row[datasets.LOCATION].row) for row in table.located.collect()] == [(word, 1)]


def test_an_encoding_that_is_unknown_or_wrong(scored):
    assert "--encoding is 'zip', expected the name of one" in scored("a", "mse --encoding zip")[1]
    assert "is not cp1252 text" in scored(PROBABILITIES.encode("utf-16"), "mse --encoding windows-1252")[1]


def read_cells(spark, cells, read):
    rows = spark.createDataFrame([(cell,) for cell in cells], "cell string").coalesce(1)
    located = rows.withColumn(datasets.LOCATION, sql.struct(sql.lit("a").alias("file"), sql.lit(1).alias("row")))
    table = datasets.Dataset(Source(spark, "job", "a", FileFormat.CSV, [], {}), rows, located)
    column = read(table, datasets.Field("cell", rows.cell, types.StringType(), {}))
    return [row[0] for row in rows.select(column).collect()]


def test_cells_as_numpy_and_pytorch_print_them(spark):
    matrix = np.array([[0, -1.5], [np.inf, 2e-9]], np.float32)
    vector, expected = matrix[0], [[0, -1.5], [math.inf, 2e-9]]
    vectors = [str(list(vector)), repr(vector), str(vector), str(torch.tensor(vector, requires_grad=True) * 1)]
    assert read_cells(spark, [*vectors, str(list(torch.tensor(vector)))], values.numbers) == [expected[0]] * 5
    matrices = [str([list(row) for row in matrix]), str(list(matrix)), repr(matrix), str(torch.tensor(matrix).double())]
    np.testing.assert_allclose(read_cells(spark, matrices, values.numbers), [expected] * 4, 1e-6)
    assert read_cells(spark, [repr(np.int64(3)), repr(np.True_), "tensor(0.5000)"], values.numbers) == [3, 1, 0.5]
    words = np.array(["np.x(1)", ")", "it's", "]"])
    assert read_cells(spark, [str(list(words)), repr(words)], values.words) == [words.tolist()] * 2
    for cell in (str(np.zeros(2000)), "[np.float32(__import__('os'))]"):
        with pytest.raises(ValueError, match="NumPy has left out" if "..." in cell else "job: row 1 of a has"):
            read_cells(spark, [cell], values.numbers)


def test_spark_reads_each_spelling(spark):
    cases = {
        NumberFormat(): {"\u22121.5e3": -1500, ".5": 0.5, "1,200": None, "TRUE": 1},
        NumberFormat(thousands=True): {
            "1,200.5": 1200.5,
            "12,34,567": 1234567,
            "1'200": 1200,
            "0,500": None,
            "1,20": None,
        },
        NumberFormat(True, True, True): {"1.200,5": 1200.5, "1\u00a0200": 1200, "12,5 %": 0.125, "0.5": None},
    }
    read = [spelling.read(sql.lit(text)) for spelling, texts in cases.items() for text in texts]
    assert list(spark.range(1).select(*read).first()) == [value for item in cases.values() for value in item.values()]


@given(st.integers(1000, 10**12), st.integers(0, 99), st.booleans())
def test_the_remedy_for_a_grouped_number_has_its_value(whole, cents, decimal_comma):
    text = f"{whole:,}.{cents:02}".translate(str.maketrans(",.", ".,") if decimal_comma else {})
    flags = "pass --decimal-comma and " * decimal_comma + "pass --thousands"
    assert NumberFormat().remedy(text) == f"if it is {whole + cents / 100:.15g}, {flags}"
