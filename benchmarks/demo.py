"""`make demo` over a bare spark-submit job that sends the same rows through Python once, from start to exit.

Usage: python benchmarks/demo.py [ROUNDS]

Both run on local[2] with the settings of conf/, and make their DataFrame in the same way. Cold is with an empty kernel
cache, and warm with what that run left.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import race

from sparkdl_criteria.apps import example_text

ROOT = Path(__file__).resolve().parents[1]
BARE = """
import json
import sys

import pandas as pd
from pyspark.sql import SparkSession

spark = SparkSession.builder.getOrCreate()
with open(sys.argv[1]) as file:
    rows = json.load(file)
sentences = spark.createDataFrame(pd.DataFrame(rows, dtype=object), "words array<string>, tags array<string>")
assert len(sentences.mapInArrow(lambda batches: batches, sentences.schema).collect()) == len(rows)
spark.stop()
"""


def seconds(folder: Path, *arguments: str | Path) -> float:
    settings = {
        "SPARK_CONF_DIR": str(ROOT / "conf"),
        "NUMBA_CACHE_DIR": str(folder / "cache"),
        "PYSPARK_PYTHON": sys.executable,
    }
    command = [Path(sys.executable).parent / "spark-submit", "--master", "local[2]", *arguments]
    started = time.perf_counter()
    subprocess.run(command, env=os.environ | settings, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - started


def one_round(folder: Path) -> dict[str, float]:
    (folder / "bare.py").write_text(BARE)
    (folder / "rows.json").write_text(json.dumps(list(example_text.paragraphs())))
    times = {"bare": seconds(folder, "bare.py", "rows.json")}
    for cache in ("cold", "warm"):
        times[cache] = seconds(folder, ROOT / "jobs" / "train_tagger.py", "--workers", "2", "--out", cache)
    cold, warm = ((folder / cache / "model.safetensors").read_bytes() for cache in ("cold", "warm"))
    metrics = json.loads((folder / "warm" / "metrics.json").read_text())
    assert cold == warm, "the two runs trained different weights"
    assert metrics["accuracy"] > metrics["baseline_accuracy"], "the tagger has learnt nothing"
    return times


def main(rounds: str = "3") -> None:
    results = []
    for _ in range(int(rounds)):
        with tempfile.TemporaryDirectory() as folder:
            results.append(one_round(Path(folder)))
    times = {name: [result[name] for result in results] for name in results[0]}
    print(f"{race.machine()}\n\n| Job | Seconds | Over the bare job |\n|---|---|---|")
    print(f"| The bare job | {statistics.median(times['bare']):.1f} | |")
    for cache in ("cold", "warm"):
        ratio = race.ratio(times[cache], times["bare"])
        print(f"| The demo, {cache} | {statistics.median(times[cache]):.1f} | {ratio} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
