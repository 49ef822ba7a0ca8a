"""A user's script for a table of any size, which fails unless every result is that of NumPy or PyTorch.

Usage: large_job.py ROWS TASK...     A task is "score", "store" or "train". Each row of the table takes 400 bytes.
"""

import os
import sys
import time

import numpy as np
import torch
from pyspark.sql import SparkSession

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import NetworkEstimator, NetworkModel, evaluate, fit, predict, with_loss

WIDTH, SAMPLES, BLOCK = 100, 60, 100_000
rows, tasks = int(sys.argv[1]), sys.argv[2:]
spark, rng = SparkSession.builder.getOrCreate(), np.random.default_rng(0)

table = sdc.LookupTable(rows, WIDTH, index_base=0).reset(seed=0)
ids = np.linspace(0, rows - 1, SAMPLES).astype(np.int64)
labels = rng.standard_normal((SAMPLES, WIDTH), np.float32)
df = spark.createDataFrame(zip(ids.tolist(), labels.tolist(), strict=True), "features long, label array<float>")
df = df.repartition(3)


def column(scored, name):
    return np.array([row[name] for row in sorted(scored.collect(), key=lambda row: row.features)])


def assert_equal(weight, expected):
    """A block at a time, since NumPy's own comparison takes several times the memory of the arrays."""
    assert (weight.shape, weight.dtype) == (expected.shape, expected.dtype)
    for start in range(0, len(weight), BLOCK):
        assert (weight[start : start + BLOCK] == expected[start : start + BLOCK]).all(), start


def score():
    losses = ((table.weight[ids] - labels) ** 2).mean(axis=1)
    np.testing.assert_array_equal(column(scored := predict(df, table), "prediction"), table.weight[ids])
    np.testing.assert_allclose(evaluate(df, sdc.MSECriterion(), model=table).loss, losses.mean(), rtol=1e-5)
    np.testing.assert_allclose(column(with_loss(df, sdc.MSECriterion(), model=table), "loss"), losses, rtol=1e-5)
    np.testing.assert_array_equal(column(NetworkModel(table).transform(df), "prediction"), table.weight[ids])

    # The table again, as the last layer in a criterion.
    criterion = sdc.LinearCrossEntropyCriterion(WIDTH, rows, with_bias=False, index_base=0, init_weight=table.weight)
    logits = torch.tensor(labels[:2]) @ torch.from_numpy(table.weight).T
    expected = torch.nn.functional.cross_entropy(logits.double(), torch.tensor(ids[:2])).item()
    two = df.where(df.features <= int(ids[1]))
    np.testing.assert_allclose(evaluate(two, criterion, "label", "features").loss, expected, rtol=1e-4)

    if spark.conf.get("spark.dynamicAllocation.enabled", "false") == "true":
        # Executors that start after all of these have left get the weights too.
        tracker, deadline = spark.sparkContext._jsc.sc().statusTracker(), time.monotonic() + 300
        while len(tracker.getExecutorInfos()) > 1:
            assert time.monotonic() < deadline
            time.sleep(1)
        np.testing.assert_array_equal(column(scored, "prediction"), table.weight[ids])


def store():
    for stage in (NetworkModel(table), NetworkEstimator(table, sdc.MSECriterion())):
        stage.write().overwrite().save(path := os.path.abspath("stage"))
        assert_equal(type(stage).load(path).getModel().weight, table.weight)


def train():
    """The batch is all samples, so PyTorch needs only their rows. Adam's state is left to the smaller table."""
    used = torch.tensor(table.weight[ids], requires_grad=True)
    ours, theirs = sdc.Adam(0.1), torch.optim.Adam([used], 0.1)
    if table.weight.nbytes > 2**31:
        ours, theirs = sdc.SGD(100.0), torch.optim.SGD([used], 100.0)
    for _ in range(3):
        theirs.zero_grad()
        torch.nn.functional.mse_loss(used, torch.tensor(labels)).backward()
        theirs.step()

    settings = {"optimizer": ours, "batch_size": SAMPLES, "num_workers": 2, "checkpoint_dir": os.path.abspath("run")}
    fit(df, table, sdc.MSECriterion(), epochs=1, **settings)
    run = fit(df, table, sdc.MSECriterion(), epochs=3, **settings)
    assert run.resumed_steps == 1
    np.testing.assert_allclose(run.model.weight[ids], used.detach(), atol=1e-5)
    np.testing.assert_array_equal(column(predict(df, run.model), "prediction"), run.model.weight[ids])
    table.weight[ids] = run.model.weight[ids]
    assert_equal(run.model.weight, table.weight)
    del run
    assert_equal(sdc.load("run/step-000000003.safetensors").weight, table.weight)


for task in tasks:
    {"score": score, "store": store, "train": train}[task]()
    print(f"passed: {task}", flush=True)
spark.stop()
