"""`evaluate` of a gigabyte of Parquet by its path and as a DataFrame, beside a pandas_udf with PyTorch and Spark SQL.

Usage: python benchmarks/evaluate.py [ROUNDS [ROWS_PER_FILE]]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import race
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import session
from sparkdl_criteria.spark import evaluate
from sparkdl_criteria.spark.data import arrow

FILES, CLASSES = 8, 100


def write(folder: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    for k in range(FILES):
        scores, labels = rng.standard_normal((rows, CLASSES), np.float32), rng.integers(CLASSES, size=rows)
        table = pa.table({"prediction": arrow.to_arrow(scores), "label": labels})
        pq.write_table(table, folder / f"{k}.parquet", row_group_size=rows // 4, use_dictionary=False)


def ours(df: DataFrame | str) -> float:
    return evaluate(df, sdc.CrossEntropyCriterion(index_base=0)).loss


def of_dataframe(side: Callable[[DataFrame], float]) -> Callable[[str], float]:
    """Every side starts from the path, so each pays for listing the files and reading the schema."""
    return lambda path: side(SparkSession.active().read.parquet(path))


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
    "`evaluate` of the path": ours,
    "`evaluate` of a DataFrame": of_dataframe(ours),
    "A `pandas_udf` with PyTorch": of_dataframe(with_pytorch),
    "Spark SQL's `aggregate`": of_dataframe(in_sql),
}


def main(rounds: str = "3", rows: str = "340000") -> None:
    conf = Path(__file__).resolve().parents[1] / "conf"
    with tempfile.TemporaryDirectory() as folder, session.started("evaluate benchmark", conf):
        write(Path(folder), int(rows))
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        print(f"{race.machine()}\n\n{FILES * int(rows):,} rows of {CLASSES} scores, {size / 1e9:.2f} GB\n")
        first = [side(folder) for side in SIDES.values()]
        np.testing.assert_allclose(first[1], first[0], 1e-12)
        np.testing.assert_allclose(first[2:], first[0], 1e-6)
        times: dict[str, list[float]] = {name: [] for name in SIDES}
        for name, side in list(SIDES.items()) * int(rounds):
            started = time.perf_counter()
            side(folder)
            times[name].append(time.perf_counter() - started)
    print("| Side | Time | Over that of the path |\n|---|---|---|")
    for name, seconds in times.items():
        print(
            f"| {name} | {statistics.median(seconds):.1f} s | {race.ratio(seconds, times['`evaluate` of the path'])} |"
        )


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    main(*sys.argv[1:])
