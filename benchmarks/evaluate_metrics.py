"""`evaluate` with accuracy and AUC, beside the loss alone and beside Spark ML's evaluators run in turn.

Usage: python benchmarks/evaluate_metrics.py [ROUNDS]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import race
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import session
from sparkdl_criteria.spark import evaluate
from sparkdl_criteria.spark.data import arrow

FILES, SIZES = 4, (200_000, 2_000_000)
CRITERION = sdc.CrossEntropyCriterion(index_base=0)


def write(folder: Path, rows: int) -> None:
    """The columns of a Spark ML classifier, so that its evaluators need not compute any."""
    rng = np.random.default_rng(0)
    for k in range(FILES):
        labels = rng.integers(2, size=rows // FILES)
        margins = (rng.standard_normal(len(labels)) + labels - 0.5)[:, None] * [-0.5, 0.5]
        columns = {
            "raw": margins,
            "probability": 1 / (1 + np.exp(-2 * margins)),
            "prediction": 1.0 * (margins[:, 1] > 0),
        }
        table = pa.table({name: arrow.to_arrow(column) for name, column in (columns | {"label": 1.0 * labels}).items()})
        pq.write_table(table, folder / f"{k}.parquet")


def with_metrics(df: DataFrame) -> list[float]:
    result = evaluate(df, CRITERION, "raw", metrics=[sdc.Top1Accuracy(), sdc.AUC()])
    return [result.loss, *result.metrics.values()]


def loss_alone(df: DataFrame) -> list[float]:
    return [evaluate(df, CRITERION, "raw").loss]


def spark_ml(df: DataFrame) -> list[float]:
    """With their defaults, so the AUC is that of 1,000 bins."""
    df = df.withColumns({"rawPrediction": array_to_vector("raw"), "probability": array_to_vector("probability")})
    evaluators = [MulticlassClassificationEvaluator(metricName=name) for name in ("logLoss", "accuracy")]
    return [evaluator.evaluate(df) for evaluator in (*evaluators, BinaryClassificationEvaluator())]


def main(rounds: str = "5") -> None:
    print(f"{race.machine()}\n\n| Rows | With metrics | Over the loss alone | Spark ML over ours |\n|---|---|---|---|")
    with session.started("metrics benchmark", Path(__file__).resolve().parents[1] / "conf") as spark:
        for rows in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                write(Path(folder), rows)
                ours, theirs = (side(spark.read.parquet(folder)) for side in (with_metrics, spark_ml))
                np.testing.assert_allclose(ours, theirs, atol=1e-4)
                times: dict[object, list[float]] = {side: [] for side in (with_metrics, loss_alone, spark_ml)}
                for side in [*times] * int(rounds):
                    started = time.perf_counter()
                    side(spark.read.parquet(folder))
                    times[side].append(time.perf_counter() - started)
            both, alone, peer = times.values()
            ratios = f"{race.ratio(both, alone)} | {race.ratio(peer, both)}"
            print(f"| {rows:,} | {statistics.median(both):.2f} s | {ratios} |", flush=True)


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    main(*sys.argv[1:])
