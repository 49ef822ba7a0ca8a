"""The driver of test_kernel_sharing.py: for each call, its result and what each executor compiled and gained."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from pyspark.sql import SparkSession

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import evaluate, fit, with_loss
from sparkdl_criteria.spark.transport import kernel_sharing

folder, spark, seen = Path(sys.argv[1]), SparkSession.builder.getOrCreate(), {}
(log := folder / "compiled.jsonl").touch()


def rows(name):
    """Three partitions, whose tasks wait for each other and so run on three executors."""

    def meet(batches):
        (folder / f"{name}.{os.environ['EXECUTOR']}.here").touch()
        while len(list(folder.glob(f"{name}.*.here"))) < 3:
            time.sleep(0.05)
        yield from batches

    df = spark.range(0, 3, 1, 3).mapInArrow(meet, "id long")
    return df.selectExpr("float(id) prediction", "float(0) label", "float(1) one")


def held():
    return {
        name: {path.name for path in folder.glob(f"caches/{name}/*/*.kernel")} for name in ("0", "1", "2", "driver")
    }


def note(name, call):
    before, lines = held(), len(log.read_text().splitlines())
    seen[name] = {"result": call(), "compiled": list(map(json.loads, log.read_text().splitlines()[lines:]))}
    seen[name]["gained"] = {executor: sorted(names - before[executor]) for executor, names in held().items()}


def train():
    df = spark.range(6).selectExpr("float(id / 6) features", "float(id / 3) label")
    run = fit(df, sdc.Linear(1, 1), sdc.MSECriterion(), optimizer=sdc.SGD(0.5), num_workers=3, progress=False)
    return run.history[-1]["workers"]


lazy = with_loss(rows("lazy"), sdc.AbsCriterion())
note("evaluate", lambda: evaluate(rows("evaluate"), sdc.MSECriterion()).loss)
note("lazy", lambda: [row.loss for row in lazy.collect()])
note("fit", train)
sdc.SmoothL1Criterion().forward(np.ones(1, np.float32), np.ones(1, np.float32))
note("from the driver", lambda: evaluate(rows("driver"), sdc.SmoothL1Criterion()).loss)
seen["keys"] = [key.decode() for key in kernel_sharing._client(spark).keys]
lazy.explain("extended")
spark.conf.set(kernel_sharing.SHARING_SETTING, "false")
note("off", lambda: evaluate(rows("off"), sdc.MarginCriterion(), target_col="one").loss)
(folder / "seen.json").write_text(json.dumps(seen))
