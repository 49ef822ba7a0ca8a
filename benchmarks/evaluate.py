"""`evaluate` on more than a gigabyte of Parquet, beside only reading it, a pandas_udf with PyTorch, and Spark SQL.

Usage: python benchmarks/evaluate.py [ROUNDS]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import race
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import session
from sparkdl_criteria.spark import evaluate
from sparkdl_criteria.spark.data import arrow

FILES, ROWS, CLASSES = 8, 340_000, 100


def write(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for k in range(FILES):
        scores, labels = rng.standard_normal((ROWS, CLASSES), np.float32), rng.integers(CLASSES, size=ROWS)
        table = pa.table({"prediction": arrow.to_arrow(scores), "label": labels})
        pq.write_table(table, folder / f"{k}.parquet", row_group_size=ROWS // 4, use_dictionary=False)


def ours(df: DataFrame) -> float:
    return evaluate(df, sdc.CrossEntropyCriterion(index_base=0)).loss


def only_reading(df: DataFrame) -> None:
    def count(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.RecordBatch.from_pydict({"rows": [sum(map(len, batches))]})

    df.mapInArrow(count, "rows long").collect()


def with_pytorch(df: DataFrame) -> float:
    @sql.pandas_udf("float")
    def losses(scores: pd.Series, labels: pd.Series) -> pd.Series:
        import torch

        x, y = torch.from_numpy(np.stack(scores.to_numpy())), torch.tensor(labels.to_numpy())
        return pd.Series(torch.nn.functional.cross_entropy(x, y, reduction="none").numpy())

    return df.agg(sql.avg(losses("prediction", "label"))).collect()[0][0]


def in_sql(df: DataFrame) -> float:
    """Without the shift by the maximum that the others make, which saves it a pass."""
    total = "aggregate(prediction, 0d, (sum, x) -> sum + exp(x))"
    return df.selectExpr(f"avg(ln({total}) - prediction[label])").collect()[0][0]


SIDES = {
    "`evaluate`": ours,
    "A `mapInArrow` that only reads": only_reading,
    "A `pandas_udf` with PyTorch": with_pytorch,
    "Spark SQL's `aggregate`": in_sql,
}


def main(rounds: str = "3") -> None:
    conf = Path(__file__).resolve().parents[1] / "conf"
    with tempfile.TemporaryDirectory() as folder, session.started("evaluate benchmark", conf) as spark:
        write(Path(folder))
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        print(f"{race.machine()}\n\n{FILES * ROWS:,} rows of {CLASSES} scores, {size / 1e9:.2f} GB\n")
        first = [side(spark.read.parquet(f"{folder}/0.parquet")) for side in SIDES.values()]
        np.testing.assert_allclose(first[2:], first[0], 1e-6)
        times: dict[str, list[float]] = {name: [] for name in SIDES}
        for name, side in list(SIDES.items()) * int(rounds):
            started = time.perf_counter()
            side(spark.read.parquet(folder))
            times[name].append(time.perf_counter() - started)
    print("| Side | Time | Over that of `evaluate` |\n|---|---|---|")
    for name, seconds in times.items():
        print(f"| {name} | {statistics.median(seconds):.1f} s | {race.ratio(seconds, times['`evaluate`'])} |")


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    main(*sys.argv[1:])
