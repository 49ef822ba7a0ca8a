"""What `virtual_workers` costs on two one-core workers, as the time of training over that of the same run without.

Usage: python benchmarks/virtual_workers.py SENTENCES [ROUNDS]     with a CoNLL-U file, as of UD English EWT

The time is that of the steps from the end of the first. The sides take turns within each round.
"""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fine_tune
import race
from pyspark.sql import DataFrame, SparkSession

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import session, tagger
from sparkdl_criteria.apps.data import tagged_text
from sparkdl_criteria.apps.vocabulary import Vocabulary
from sparkdl_criteria.spark import fit

WORKERS, VIRTUAL = 2, (2, 4, 8)
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def cases(spark: SparkSession, path: str) -> Iterator[tuple[str, DataFrame, Any, sdc.Criterion, int, int]]:
    """A name, the rows, the model, the criterion, the batch size and the epochs."""
    sentences = tagged_text.read(spark, "benchmark", path)
    vocabulary = Vocabulary.build("benchmark", tagger.count_pairs(sentences))
    encoded, masked = (
        vocabulary.encode(sentences).cache(),
        sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion()),
    )
    for network in tagger.Network:
        for size in (128, 1024):
            yield f"Tagger, {network.value}", encoded, tagger.new_model(vocabulary, 0, network), masked, size, 2
    vectors = spark.range(40_000).selectExpr(
        "transform(sequence(1, 64), k -> float(sin(id * k))) features", "id % 10 + 1 label"
    )
    model = sdc.Sequential().add(sdc.Linear(64, 512)).add(sdc.BatchNormalization(512)).add(sdc.ReLU())
    model.add(sdc.Dropout(0.1)).add(sdc.Linear(512, 512)).add(sdc.ReLU()).add(sdc.Linear(512, 10))
    for size in (256, 2048):
        yield "Three linear layers with batch norm", vectors.cache(), model, sdc.CrossEntropyCriterion(), size, 2
    examples = spark.createDataFrame(fine_tune.read(spark, path, ENCODER)[:384], ["features", "label"])
    yield "MiniLM", examples, fine_tune.new_module(ENCODER, 0), sdc.CrossEntropyCriterion(index_base=0), 32, 1


def main(path: str, rounds: str = "3") -> None:
    print(race.machine(), end="\n\n")
    print(f"| Model | Batch | A step without | {' | '.join(f'With {count}' for count in VIRTUAL)} |")
    print("|---" * (3 + len(VIRTUAL)) + "|")
    with session.started("virtual workers benchmark", Path(__file__).resolve().parents[1] / "conf") as spark:
        for name, df, model, criterion, size, epochs in cases(spark, path):
            settings = {"batch_size": size, "epochs": epochs, "num_workers": WORKERS, "progress": False}
            steps: dict[int | None, list[float]] = {count: [] for count in (None, *VIRTUAL)}
            for _ in range(int(rounds)):
                for count, seconds in steps.items():
                    last = fit(df, model, criterion, virtual_workers=count, **settings).history[-1]
                    seconds.append(last["targets"] * epochs / last["targets_per_second"] / last["step"])
            ratios = " | ".join(race.ratio(steps[count], steps[None]) for count in VIRTUAL)
            print(f"| {name} | {size:,} | {statistics.median(steps[None]) * 1000:.1f} ms | {ratios} |", flush=True)


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    main(*sys.argv[1:])
