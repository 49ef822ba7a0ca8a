"""Logistic regression on hashed text, beside Spark ML's, to the same held-out log loss.

Usage: python benchmarks/hashed_text.py SENTENCES [ROUNDS]     with a CoNLL-U file, as of UD English EWT

There are two corpora: the sentences, labelled by whether they have a proper noun, and generated documents. A tenth of
each chooses the settings and another tenth is the test. Spark gets its best penalty, and then the fewest iterations
that come within 1% of its best loss. We get the fewest steps that match that loss, or else come nearest.
Both fit the same cached vectors.
"""

import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import race
import scale
from pyspark.ml import Estimator
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import HashingTF
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import session
from sparkdl_criteria.apps.data import tagged_text
from sparkdl_criteria.spark import NetworkEstimator, fit
from sparkdl_criteria.spark.data import arrow

WIDTHS, WORKERS, MAX_EPOCHS = (1 << 18, 1 << 22), 2, 4
PENALTIES, ITERATIONS = (1e-5, 1e-4, 1e-3), (5, 10, 20, 40, 80)
#: Batch sizes and optimizers. FTRL's settings weigh against gradients that are means over the batch.
CANDIDATES = [
    (size, sdc.Ftrl(rate, initial_accumulator_value=10 / size**2, l2_regularization_strength=10 / size))
    for size in (1024, 256)
    for rate in (0.15, 0.5)
] + [(256, sdc.Adagrad(0.3))]
DOCUMENTS, VOCABULARY = 200_000, 500_000


def log_loss(scored: DataFrame) -> float:
    return MulticlassClassificationEvaluator(metricName="logLoss").evaluate(scored)


def generated(spark: SparkSession) -> DataFrame:
    """Documents of 10 to 90 words with Zipf's frequencies, and a label drawn from a logistic model."""
    random = np.random.default_rng(0)
    lengths = random.integers(10, 91, DOCUMENTS)
    words = sdc.Sequences((VOCABULARY ** random.random(lengths.sum())).astype(np.int64), lengths)
    scores = np.add.reduceat(random.normal(0, 0.4, VOCABULARY)[words.values], lengths.cumsum() - lengths)
    labels = scores - scores.mean() > random.logistic(size=DOCUMENTS)
    table = pa.table({"words": arrow.to_arrow(words), "label": 1.0 * labels})
    return spark.createDataFrame(table).selectExpr("cast(words as array<string>) words", "label")


def splits(corpus: DataFrame, width: int) -> list[DataFrame]:
    """Training, validation and test rows."""
    hashed = HashingTF(inputCol="words", outputCol="features", numFeatures=width).transform(corpus)
    tenth = sql.pmod(sql.xxhash64("words"), sql.lit(10))
    parts = [
        hashed.where(chosen).drop("words").repartition(WORKERS).cache()
        for chosen in (tenth > 1, tenth == 1, tenth == 0)
    ]
    for part in parts:
        part.count()
    return parts


def tuned(training: DataFrame, validation: DataFrame) -> tuple[LogisticRegression, Callable[[int], Estimator]]:
    """Spark's estimator, and ours for a width."""

    def spark_loss(penalty: float, iterations: int) -> float:
        peer = LogisticRegression(regParam=penalty, maxIter=iterations, standardization=False)
        return log_loss(peer.fit(training).transform(validation))

    best, penalty = min((spark_loss(penalty, ITERATIONS[-1]), penalty) for penalty in PENALTIES)
    iterations, target = next((n, loss) for n in ITERATIONS if (loss := spark_loss(penalty, n)) <= 1.01 * best)
    criterion, trials = sdc.BCEWithLogitsCriterion(), []
    for k, (size, optimizer) in enumerate(CANDIDATES):
        options = {"batch_size": size, "epochs": MAX_EPOCHS, "validation": validation, "progress": False}
        run = fit(training, sdc.SparseLinear(WIDTHS[0], 1), criterion, optimizer=optimizer, **options)
        trials += [
            (max(record["validation_loss"], target), record["step"], record["epoch"], k) for record in run.history
        ]
    _, _, epochs, k = min(trials)
    size, optimizer = CANDIDATES[k]
    settings = {"epochs": epochs, "batchSize": size, "optimizer": optimizer, "progress": False}
    print(f"Spark: regParam {penalty}, {iterations} iterations. Ours: {settings}", file=sys.stderr)
    return (
        LogisticRegression(regParam=penalty, maxIter=iterations, standardization=False),
        lambda width: NetworkEstimator(sdc.SparseLinear(width, 1), criterion, numWorkers=WORKERS, **settings),
    )


def compare(name: str, corpus: DataFrame, rounds: int) -> None:
    peer, ours = tuned(*splits(corpus, WIDTHS[0])[:2])
    for width in WIDTHS:
        training, _, test = splits(corpus, width)
        times, memory, models = ([], []), 0, []
        for _ in range(rounds):
            for side, estimator in enumerate((ours(width), peer)):
                seconds, peaks = scale.measured(lambda: models.append(estimator.fit(training)))  # noqa: B023
                times[side].append(seconds)
                memory = max(memory, peaks[scale.ROLES[0]])
        losses = " / ".join(f"{log_loss(model.transform(test)):.3f}" for model in models[-2:])
        speed = f"{statistics.median(times[0]):.1f} s | {race.ratio(times[1], times[0])}"
        print(f"| {training.count():,} {name} | {width:,} | {speed} | {losses} | {memory / 1e6:.0f} MB |", flush=True)
        corpus.sparkSession.catalog.clearCache()


def main(path: str, rounds: str = "3") -> None:
    print(
        f"{race.machine()}\n\n| Rows | Columns | Time | Speedup | Test log loss, ours / Spark's | A worker |\n"
        + "|---" * 6
        + "|"
    )
    os.environ.setdefault("SPARK_DRIVER_MEMORY", "6g")  # L-BFGS keeps 20 dense vectors of the whole width.
    with session.started("hashed text benchmark", Path(__file__).resolve().parents[1] / "conf") as spark:
        sentences = tagged_text.read(spark, "benchmark", path)
        compare("sentences", sentences.selectExpr("words", "double(array_contains(tags, 'PROPN')) label"), int(rounds))
        compare("documents", generated(spark), int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
