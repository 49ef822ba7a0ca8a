"""A path in a DataFrame's place gives what `spark.read.parquet(path)` gives."""

import contextlib
import datetime
import decimal
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import processes
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors
from spark_jobs import counting_jobs

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import _evaluate, evaluate, predict, with_loss
from sparkdl_criteria.spark.data import arrow, logged_tables, row_groups

CRITERION = sdc.CrossEntropyCriterion()
FLOATS = pa.list_(pa.float32())


def table(rows, seed=0, **others):
    rng = np.random.default_rng(seed)
    scores = arrow.to_arrow(rng.standard_normal((rows, 3), np.float32))
    return pa.table({"prediction": scores, "label": rng.integers(1, 4, rows)} | others)


def write(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(rows, path, **options)
    return path


@contextlib.contextmanager
def setting(spark, values):
    for key, value in values.items():
        spark.conf.set(key, value)
    try:
        yield
    finally:
        for key in values:
            spark.conf.unset(key)


def spark_reads_arrays(df):
    return "array<" in re.search("ReadSchema: (.*)", df._jdf.queryExecution().executedPlan().toString())[1]


@pytest.fixture
def passes(monkeypatch):
    """Who read the arrays, for each pass of `evaluate`: Spark, or the workers for each row or for runs of rows."""
    readers, collect = [], _evaluate._collect

    def recording(rows, *others):
        readers.append("spark" if spark_reads_arrays(rows) else "workers" if "row" in rows.columns else "runs")
        return collect(rows, *others)

    monkeypatch.setattr(_evaluate, "_collect", recording)
    return readers


def outcome(data, **options):
    try:
        result = evaluate(data, CRITERION, **options)
    except ValueError as error:
        return str(error)
    groups = [(key, group.rows, round(group.loss, 12), group.metrics) for key, group in result.groups.items()]
    return result.rows, round(result.loss, 12), result.metrics, groups


def test_partition_folders_hidden_and_empty_files(spark, tmp_path, passes):
    folder = tmp_path / "a b+%20é"
    for k, place in enumerate(["x%2Fy%3A z", "__HIVE_DEFAULT_PARTITION__", "plain"]):
        others = {"w": [0.0, 1.5, 2.0] * 4, "at": [datetime.datetime(1500 + k, 1, 2)] * 12}
        others["price"] = [decimal.Decimal("1.25")] * 12
        write(folder / f"day=2024-01-0{k + 1}" / f"place={place}" / "0.parquet", table(12, k, **others))
    last = folder / "day=2024-01-03" / "place=plain"
    write(last / "1.parquet", table(12, **others).slice(0, 0))
    write(last / "_x.parquet", table(5))
    write(last / ".x.parquet", table(5))
    df = spark.read.parquet(str(folder))
    options = {"by": "place", "weight_col": "w", "metrics": [sdc.Top1Accuracy()], "model": sdc.Linear(3, 3)}
    found = outcome(folder, input_col="PREDICTION", **options)
    assert found == outcome(df, input_col="PREDICTION", **options)
    assert (found[0], {group[0] for group in found[3]}) == (36, {"x/y: z", None, "plain"})
    assert passes == ["workers", "spark"]
    for add in (
        lambda data: predict(data, options["model"], "prediction", "y"),
        lambda data: with_loss(data, CRITERION),
    ):
        ours, theirs = add(folder), add(df)
        assert not spark_reads_arrays(ours)
        assert (ours.schema, ours.collect()) == (theirs.schema, theirs.collect())


def test_one_file_is_spread_over_tasks_and_a_bad_row_has_the_same_place(spark, tmp_path, passes):
    rows = table(120).to_pydict()
    good = write(tmp_path / "good.parquet", pa.table(rows), row_group_size=9)
    rows["prediction"][100][1] = None
    bad = write(tmp_path / "bad.parquet", pa.table(rows), row_group_size=9)
    with setting(spark, {"spark.sql.files.openCostInBytes": 1}):
        with counting_jobs(spark) as jobs:
            result = evaluate(good, CRITERION)
        message = outcome(bad)
        assert message == outcome(spark.read.parquet(str(bad)))
    assert re.search(r"prediction\[1\] is null.*partition [12]", message)
    scores = np.array(table(120)["prediction"].to_pylist())
    assert result.loss == pytest.approx(CRITERION.forward(scores, np.array(rows["label"])), 1e-12)
    assert len(jobs) == 2  # For the schema, and for the rows.
    assert passes == ["runs", "runs", "workers", "spark"]


def test_runs_of_rows_cover_each_row_once_however_the_files_are_cut(spark, tmp_path, passes):
    for k, (rows, group) in enumerate([(1, 1), (64, 64), (65, 7), (1000, 100), (0, 1)]):
        write(tmp_path / "w=2" / f"{k}.parquet", table(rows, k, w=np.ones(rows, np.int32)), row_group_size=group)
    with setting(spark, {"spark.sql.files.openCostInBytes": 1, "spark.sql.files.maxPartitionBytes": 6000}):
        found = outcome(tmp_path, metrics=[sdc.Top1Accuracy()])
    assert found == outcome(df := spark.read.parquet(str(tmp_path)), metrics=[sdc.Top1Accuracy()])
    # The value of a partition folder hides that of the files.
    with setting(spark, {"spark.sql.sources.partitionColumnTypeInference.enabled": True}):
        assert evaluate(tmp_path, CRITERION, weight_col="w").totals.count == 2 * found[0] == 2 * df.count()
    assert passes == ["runs", "spark", "workers"]


@pytest.mark.parametrize(
    ("change", "readers"),
    [
        (lambda rows: rows.rename_columns(["Prediction", "label", "id"]), ["runs", "workers", "spark"]),
        (lambda rows: rows.drop_columns("prediction"), ["runs", "workers", "spark"]),
        (lambda rows: rows.cast(rows.schema.set(0, pa.field("prediction", pa.list_(pa.float32(), 3)))), ["runs"]),
    ],
    ids=["letter case", "missing", "fixed size"],
)
@pytest.mark.slow
def test_files_that_differ(spark, tmp_path, passes, change, readers):
    write(tmp_path / "0.parquet", table(10, id=np.arange(10.0)))
    write(tmp_path / "1.parquet", change(table(9, 1, id=np.arange(9.0))))
    found = outcome(f"{tmp_path}/*.parquet")
    assert passes == readers
    assert found == outcome(df := spark.read.parquet(str(tmp_path)))
    ours = predict(tmp_path, sdc.ReLU(), "id", "y")
    assert spark_reads_arrays(ours) == ("spark" in readers)
    assert ours.collect() == predict(df, sdc.ReLU(), "id", "y").collect()


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("prediction", pa.array([[1, 2, 3]], pa.list_(pa.float64())), pa.array([[0.1, 2, 3]], FLOATS)),
        ("prediction", *[pa.array([[1, 2, 4 * 10**9]], pa.list_(pa.uint32()))] * 2),
        ("label", pa.array([1], pa.int64()), pa.array([2], pa.int32())),
        ("label", pa.array([1], pa.uint8()), pa.array([2], pa.uint8())),
        ("label", pa.array([1], pa.int64()), pa.array([None], pa.int64())),
        ("label", None, pa.array([1], pa.int64())),
    ],
    ids=["narrower floats", "unsigned array", "narrower label", "unsigned label", "null label", "merged schema"],
)
@pytest.mark.slow
def test_columns_that_spark_converts_or_fills(spark, tmp_path, name, first, second):
    for k, column in enumerate([first, second]):
        rows = table(1, k).drop_columns(name)
        write(tmp_path / f"{k}.parquet", rows if column is None else rows.append_column(name, column))
    with setting(spark, {"spark.sql.parquet.mergeSchema": first is None}):
        assert outcome(tmp_path) == outcome(spark.read.parquet(str(tmp_path)))


@pytest.mark.slow
def test_legacy_lists_nulls_and_vectors(spark, tmp_path):
    rows = [([[1, 2], [], [3]], [0.5], Vectors.sparse(2, {1: 4.0})), (None, [], Vectors.dense(1, 2))]
    df = spark.createDataFrame([*rows, ([None, [None]], None, Vectors.dense(3, 4))], ["a.b", "c", "features"])
    with setting(spark, {"spark.sql.parquet.writeLegacyFormat": True}):
        df.coalesce(1).write.parquet(path := str(tmp_path / "legacy"))
    ours, theirs = (predict(data, sdc.ReLU()) for data in (path, spark.read.parquet(path)))
    assert (ours.schema, ours.collect()) == (theirs.schema, theirs.collect())
    assert "a.b" not in re.search("ReadSchema: (.*)", ours._jdf.queryExecution().executedPlan().toString())[1]


@pytest.mark.slow
def test_a_file_system_that_only_spark_knows(spark, tmp_path, passes):
    write(tmp_path / "plain" / "0.parquet", table(10))
    write(tmp_path / "table" / "0.parquet", table(10))
    (tmp_path / "table" / "_delta_log").mkdir()
    with setting(spark, {"fs.viewfs.mounttable.scores.link./data": tmp_path.as_uri()}):
        assert outcome("viewfs://scores/data/plain") == outcome(tmp_path / "plain")
        assert "Delta table" in outcome("viewfs://scores/data/table")
    assert passes == ["spark", "runs"]


@pytest.mark.parametrize(
    ("log", "data", "name"),
    [
        ("_delta_log/0.json", "day=1", "Delta"),
        (".hoodie/hoodie.properties", "2024/01", "Hudi"),
        ("metadata/v1.metadata.json", "data/day=1", "Iceberg"),
        ("metadata/00001-5f2c9b1e-7a40-4c55-9d1b-0e6a3c8f2d47.gz.metadata.json", "data", "Iceberg"),
    ],
)
def test_a_table_with_a_log_is_not_read_by_its_files(spark, tmp_path, command, log, data, name):
    file = write(tmp_path / data / "0.parquet", table(4))
    (tmp_path / log).parent.mkdir()
    (tmp_path / log).write_text("{}")
    assert f"the {name} table at {tmp_path} needs Spark's reader" in outcome(tmp_path)
    for part in (file, file.parent, f"{file.parent}/*"):
        with pytest.raises(ValueError, match=f"has files of the {name} table"):
            logged_tables.format_of("evaluate", spark, str(part), [file.as_uri()])
    with pytest.raises(ValueError, match=f"the {name} table at"):
        command("evaluate", "--input", tmp_path, "--criterion", "cross-entropy")


def test_a_folder_of_other_metadata_makes_no_table(spark, tmp_path):
    file = write(tmp_path / "scores" / "0.parquet", table(4))
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata" / "scores.metadata.json").write_text("{}")
    assert evaluate(file.parent, CRITERION).rows == 4


def test_a_table_among_partition_folders_is_noticed(spark, tmp_path):
    for version in (1, 2):
        write(tmp_path / f"version={version}" / "0.parquet", table(4))
    (tmp_path / "version=2" / "_delta_log").mkdir()
    assert "has files of the Delta table" in outcome(tmp_path)


def test_only_the_committed_files_of_a_stream_count(spark, tmp_path):
    file = write(tmp_path / "day=1" / "0.parquet", table(4))
    write(tmp_path / "day=1" / "uncommitted.parquet", table(5))
    entry = {"path": file.as_uri(), "size": file.stat().st_size, "isDir": False, "action": "add"}
    entry |= {"modificationTime": 1, "blockReplication": 1, "blockSize": 1 << 20}
    (tmp_path / "_spark_metadata").mkdir()
    (tmp_path / "_spark_metadata" / "0").write_text(f"v1\n{json.dumps(entry)}")
    assert evaluate(tmp_path, CRITERION).rows == 4
    assert evaluate(file.parent, CRITERION).rows == spark.read.parquet(str(file.parent)).count() == 9


def test_a_wrong_path(spark, tmp_path):
    with pytest.raises(FileNotFoundError, match="predict: Spark finds nothing at"):
        predict(tmp_path / "missing", sdc.ReLU())
    assert "the path is empty" in outcome("")


@pytest.mark.slow
def test_a_path_needs_a_session():
    program = "from sparkdl_criteria.spark import evaluate; evaluate('scores', None)"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "evaluate: there is no active Spark session to read scores" in printed


ON_ANOTHER_RUNTIME = """
import sparkdl_criteria as sdc
from pyspark.sql import SparkSession
from sparkdl_criteria.apps import scoring
from sparkdl_criteria.spark import evaluate, with_loss
from sparkdl_criteria.spark.data.scan import Scan

spark, path, criterion = SparkSession.builder.{session}.getOrCreate(), {path!r}, sdc.CrossEntropyCriterion()
df = spark.read.parquet(path)
assert Scan.of("evaluate", path).checked("evaluate", ["prediction"]).reads("prediction")
result = evaluate(path, criterion, by="day")
assert result == evaluate(df, criterion, by="day")
assert with_loss(path, criterion).collect() == with_loss(df, criterion).collect()
assert abs(scoring.run(spark, scoring.Settings(path, "cross-entropy"), None)["loss"] - result.loss) < 1e-12
try:
    evaluate(path + "-delta", criterion)
except ValueError as error:
    print(result.rows, error)
"""


@pytest.mark.long
@pytest.mark.parametrize("kind", ["connect", "spark-3.5"])
def test_a_path_on_other_runtimes(kind, request, tmp_path):
    for day in range(2):
        write(tmp_path / "a b" / f"day={day}" / "0.parquet", table(10, day), row_group_size=4)
    write(tmp_path / "a b-delta" / "0.parquet", table(1))
    (tmp_path / "a b-delta" / "_delta_log").mkdir()
    if kind == "connect":
        session, variables = f"remote({request.getfixturevalue('connect_url')!r})", {}
    else:
        old = Path(sys.prefix, "spark-3.5")
        session, variables = 'master("local[1]")', {"SPARK_HOME": old / "pyspark"}
        variables["PYTHONPATH"] = f"{old}{os.pathsep}{os.environ['PYTHONPATH']}"
    printed = processes.run(tmp_path, ON_ANOTHER_RUNTIME.format(session=session, path=f"{tmp_path}/a b"), **variables)
    assert "20 evaluate: the Delta table at" in printed


@pytest.mark.slow
def test_the_jobs_let_the_workers_read(spark, tmp_path, command, passes):
    rows = table(30, w=[0.0, 1.0, 1.0] * 10)
    path = write(tmp_path / "scores.parquet", rows, row_group_size=8)
    with counting_jobs(spark) as jobs:
        flags = "--criterion", "cross-entropy", "--weight-col", "w", "--out", tmp_path / "report"
        command("evaluate", "--input", path, *flags)
    scores, labels = np.array(rows["prediction"].to_pylist()), rows["label"].to_numpy()
    losses = (np.log(np.exp(scores).sum(1)) - scores[np.arange(30), labels - 1]) * rows["w"].to_numpy()
    metrics = json.loads((tmp_path / "report" / "metrics.json").read_text())
    assert metrics["loss"] == pytest.approx(losses.sum() / 20)
    assert [int(row["place"].split()[1]) - 1 for row in metrics["worst_rows"]] == np.argsort(-losses)[:10].tolist()
    assert len(jobs) == 3  # For the schema, for a first row, and for the totals with the worst rows.
    assert passes == ["workers"]
    sdc.ReLU().save(model := tmp_path / "model.npz")
    with counting_jobs(spark) as jobs:
        command("predict", "--model", model, "--input", path, "--input-col", "prediction", "--out", tmp_path / "out")
    assert len(jobs) == 7  # Two as above, one that tries the files, one that writes, and three to print the result.
    written = pq.read_table(tmp_path / "out")
    assert written["input_prediction"].to_pylist() == scores.tolist()
    assert written["prediction"].to_pylist() == np.maximum(scores, 0).tolist()


@pytest.mark.slow
def test_the_worst_rows_start_with_nan_and_ties_go_by_place(spark, tmp_path, command):
    for name, scores in {"a": [1.0, 2.0, 2.0], "b": [2.0] * 9 + [np.inf, np.nan]}.items():
        write(tmp_path / "in" / f"{name}.parquet", pa.table({"prediction": scores, "label": [0.0] * len(scores)}))
    printed = command("evaluate", "--input", tmp_path / "in", "--criterion", "abs", "--worst", 5)
    found = re.findall(r"row (\d+) of \S*/(\w)\.parquet", printed)
    assert found == [("11", "b"), ("10", "b"), ("2", "a"), ("3", "a"), ("1", "b")]


@pytest.mark.slow
def test_the_id_of_a_worst_row_need_not_be_text(spark, tmp_path, command):
    path = write(tmp_path / "scores.parquet", table(3, id=[b"\xffa", b"", None]))
    command("evaluate", "--input", path, "--criterion", "cross-entropy", "--id-col", "id", "--out", tmp_path / "report")
    worst = json.loads((tmp_path / "report" / "metrics.json").read_text())["worst_rows"]
    assert {row["columns"]["id"] for row in worst} == {"\ufffda", "", None}


@pytest.fixture(scope="module")
def ragged_files(tmp_path_factory):
    folder, contents = tmp_path_factory.mktemp("ragged"), {}
    for k, group_size in enumerate([1, 7, 100]):
        rows = [None if row % 5 == k else [float(100 * k + row)] * (row % 4) for row in range(20)]
        file = write(folder / f"{k}.parquet", pa.table({"x": pa.array(rows, FLOATS)}), row_group_size=group_size)
        contents[file.as_uri()] = rows
    return contents


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 19)), min_size=1, max_size=40), st.booleans(), st.data())
def test_any_rows_in_any_batches(ragged_files, places, in_order, data):
    places = [(list(ragged_files)[k], row) for k, row in (sorted(places) if in_order else places)]
    sent = pa.table(list(map(list, zip(*places, strict=True))), ["file", "row"]).to_batches(
        data.draw(st.integers(1, 9))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_groups, "_READ_BYTES", data.draw(st.integers(1, 100)))
        patch.setattr(row_groups, "_BATCH_BYTES", data.draw(st.integers(1, 100)))
        pairs = list(row_groups.with_arrays(sent, pa.schema({"x": FLOATS})))
    found = [
        row
        for batch, read in pairs
        for row in zip(*batch.to_pydict().values(), *read.to_pydict().values(), strict=True)
    ]
    assert found == [(file, row, ragged_files[file][row]) for file, row in places]


def test_memory_does_not_follow_the_size_of_a_row_group(tmp_path, rng):
    rows = pa.table({"x": arrow.to_arrow(rng.random((160, 1 << 16), np.float32))})
    file = write(tmp_path / "wide.parquet", rows, use_dictionary=False, compression=None)
    sent, before = pa.table({"file": [file.as_uri()] * 160, "row": range(160)}).to_batches(), pa.total_allocated_bytes()
    used = [pa.total_allocated_bytes() - before for _ in row_groups.with_arrays(sent, rows.schema)]
    assert max(used) < rows.nbytes / 2


def test_a_file_must_be_the_one_that_spark_found_and_be_whole(tmp_path):
    file = write(tmp_path / "0.parquet", table(100), write_page_checksum=True, use_dictionary=False, compression=None)
    uri, size, modified = file.as_uri(), file.stat().st_size, int(file.stat().st_mtime)
    wanted = pa.schema({"prediction": FLOATS})
    assert row_groups.can_read(uri, size, modified, wanted)
    assert not row_groups.can_read(uri, size + 1, modified, wanted)
    assert not row_groups.can_read(uri, size, modified - 1, wanted)
    assert not row_groups.can_read(uri + "x", size, modified, wanted)
    assert not row_groups.can_read(uri, size, modified, pa.schema({"prediction": pa.list_(pa.float64())}))
    damaged = bytearray(file.read_bytes())
    damaged[600] ^= 1
    file.write_bytes(damaged)
    assert not row_groups.can_read(uri, size, int(file.stat().st_mtime), wanted)
