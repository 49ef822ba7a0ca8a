"""A user's script that tries everything once, writes what it saw to FOLDER/seen.json, and then has its driver killed.

Usage: cluster_job.py FOLDER WORKERS ENDING     ENDING is "step", "save" (the driver dies during one) or "none"
"""

import functools
import json
import os
import signal
import sys
import time
from pathlib import Path

import failing_jobs
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import small_transformer
import torch
import tripwire
from pyspark import cloudpickle
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import doctor
from sparkdl_criteria.spark import (
    CriterionEvaluator,
    HuggingFaceTokenizer,
    NetworkModel,
    evaluate,
    fit,
    predict,
    with_loss,
)
from sparkdl_criteria.spark.cluster import shipping
from sparkdl_criteria.spark.transport import sockets

cloudpickle.register_pickle_by_value(tripwire)
cloudpickle.register_pickle_by_value(failing_jobs)
cloudpickle.register_pickle_by_value(small_transformer)
folder, workers, ending, driver = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], os.getpid()


class Pinball(sdc.PointwiseCriterion):
    @staticmethod
    def formula(x, y):
        grad = 0.25 if x > y else -0.75
        return grad * (x - y), grad


class Witness(tripwire.Squares):
    """Records for each batch: where the package is, which executor runs it, and the bytes that it was sent."""

    def forward(self, input, target):
        owner = input
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        with open(folder / "witness", "a") as notes:
            print(json.dumps([sdc.__file__, executor().pid, owner.nbytes, sdc.get_num_threads()]), file=notes)
        return super().forward(input, target)


class Bounded(small_transformer.Encoder):
    def forward(self, ids, attention_mask=None):
        return super().forward(ids, attention_mask).tanh()


class Scale(sdc.Layer):
    def __init__(self, weight):
        super().__init__()
        self.weight = sdc.Parameter(np.array(weight, np.float32))

    def compute_output(self, input, context):
        return input * self.weight.value, None

    def compute_gradient(self, input, saved, grad_output, context):
        self.weight.grad += (input * grad_output).sum(axis=0)
        return grad_output * self.weight.value


def own_model():
    """Pairs of Spark's and PyTorch's results, for a model of this script's classes whose weights travel as a file."""
    df, criterion = small_transformer.rows(spark, 12), tripwire.Squares()
    module, scale = small_transformer.seeded(Bounded, shipping.FILE_THRESHOLD // 60), torch.tensor([2.0, -1.0])
    model = sdc.Sequential().add(sdc.TorchModule(module)).add(Scale(scale.tolist()))
    trained = fit(df, model, criterion, optimizer=sdc.SGD(0.1), epochs=1, num_workers=workers).model
    scored = predict(df, trained).collect()

    def forward():
        outputs = torch.cat([module(torch.tensor([row.features])) for row in scored]) * scale
        return outputs, (outputs - torch.tensor([row.label for row in scored])).square().sum() / len(scored)

    scale.requires_grad_()
    forward()[1].backward()
    torch.optim.SGD([*module.parameters(), scale], 0.1).step()
    outputs, loss = forward()
    return {
        "embeddings": [trained.layers[0].module.tokens.weight[:50].tolist(), module.tokens.weight[:50].tolist()],
        "scale": [trained.layers[1].weight.value.tolist(), scale.tolist()],
        "predictions": [[row.prediction for row in scored], outputs.tolist()],
        "loss": [evaluate(df, criterion, "features", model=trained).loss, loss.item()],
    }


def streamed():
    """The output of built-in layers that are large enough to travel as a file, on a stream."""
    table = sdc.LookupTable(size := shipping.FILE_THRESHOLD // 8, 1, init_weight=np.arange(size, dtype=np.float64))
    (source := folder / "stream").mkdir()
    pq.write_table(pa.table({"features": [size]}), source / "row.parquet")
    writer = predict(spark.readStream.schema("features long").parquet(str(source)), table).writeStream
    writer.format("memory").queryName("streamed").trigger(availableNow=True).start().awaitTermination()
    return spark.table("streamed").first().prediction[0] == size - 1


def token_ids():
    """From a stage that was saved before, and is saved again here."""
    HuggingFaceTokenizer.load(Path(__file__).parents[1] / "fixtures" / "tokenizer-1").save(folder / "tokenizer")
    texts = spark.createDataFrame([("a cab",), ("",), (None,)], "text string").coalesce(1)
    return [row.features for row in HuggingFaceTokenizer.load(folder / "tokenizer").transform(texts).collect()]


def executor():
    return next(process for process in psutil.Process().parents() if process.name() == "java")


def witnessed():
    notes = [json.loads(line) for line in (folder / "witness").read_text().splitlines()]
    (folder / "witness").unlink()
    return [sorted(set(column)) for column in zip(*notes, strict=True)]


def refusal(call):
    try:
        call()
    except (ValueError, ImportError) as error:
        return str(error)


def and_wait(action):
    return lambda: (action(), time.sleep(600))


def kill_driver():
    family = [psutil.Process(driver), psutil.Process(driver).parent(), *psutil.Process(driver).children()]
    for process in family:
        if process.pid == driver or process.name() == "java":
            process.kill()


def kill_driver_in_the_next_save():
    os.fsync = lambda file: (os.truncate(file, 100), and_wait(kill_driver)())


def both_jobs():
    """The accuracy and the checkpoints of each, on data so easy and small that only their Spark calls matter."""
    from sparkdl_criteria.apps import tagger
    from sparkdl_criteria.apps.results import ResultFolder
    from sparkdl_criteria.apps.segmenter import job as segmenter

    label = np.arange(64).reshape(8, 8) // 32
    data = {"words": [["a", "b"]] * 9, "tags": [["A", "B"]] * 9, "image": [(label + 0.5).tolist()] * 9}
    pq.write_table(pa.table(data | {"label": [label.tolist()] * 9}), path := str(folder / "data.parquet"))
    for job, settings in ((tagger, tagger.Settings(9, 1, 3, 0)), (segmenter, segmenter.Settings(30, patch=8))):
        out = ResultFolder("job", str(folder / job.__name__), job.FILES, False)
        job.run(spark, path, path, out, settings, checkpoint_dir=str(out.path / "checkpoints"))
        yield json.loads((out.path / "metrics.json").read_text())["accuracy"], len(os.listdir(out.path / "checkpoints"))


def recorded_keys():
    keys = new_keys()
    seen["keys"] += [key.decode() for key in keys]
    return keys


spark, seen = SparkSession.builder.getOrCreate(), {"keys": []}
new_keys, sockets.Keys.new = sockets.Keys.new, recorded_keys
seen["version"], seen["session"] = spark.version, type(spark).__module__

rows = tripwire.rows(spark)
run = fit(rows, tripwire.new_model(), Witness(), num_workers=workers, validation=rows, **tripwire.SETTINGS)
seen["unbroken"], (seen["package"], seen["executors"], _, seen["threads"]) = tripwire.result(run), witnessed()
scored = predict(rows, run.model)
seen["losses"] = [run.history[-1]["validation_loss"], evaluate(scored, tripwire.Squares(), by="features").loss]
seen["predictions"] = [row.prediction for row in scored.collect()]
ragged = spark.createDataFrame([([], []), ([1.0], [0.0]), ([0.0] * 3, [2.0] * 3)], ["prediction", "label"])
seen["formula"] = [evaluate(ragged, Pinball()).loss, *(row.loss for row in with_loss(ragged, Pinball()).collect())]
vectors = spark.createDataFrame([(Vectors.dense([1, 2]), Vectors.sparse(2, {1: 5}))], ["prediction", "label"])
seen["vectors"] = evaluate(vectors, tripwire.Squares()).loss
NetworkModel(sdc.Linear(2, 2, False, init_weight=np.eye(2)), featuresCol="label").save(folder / "stage")
staged = NetworkModel.load(folder / "stage").transform(vectors.withColumnRenamed("prediction", "target"))
seen["stages"] = CriterionEvaluator(sdc.MSECriterion(), labelCol="target").evaluate(staged)
binary = NetworkModel(sdc.Linear(1, 1, False, init_weight=[[2]]), sdc.BCEWithLogitsCriterion())
seen["log loss"] = CriterionEvaluator().evaluate(binary.transform(spark.sql("select 0.5d features, 1 label")))
seen["own model"], seen["token ids"] = own_model(), token_ids()
if "connect" in seen["session"]:
    seen["streamed"] = streamed()
seen["doctor"] = doctor.show_executors(spark, {"faults": []})
volumes = spark.createDataFrame([([[[[1.0, 2.0]]]], [[[[0.0, 0.0]]]]), ([], [])], ["prediction", "label"])
seen["volumes"] = evaluate(volumes, Pinball()).loss
seen["bad row"] = refusal(lambda: fit(rows.replace(7, 21), run.model, tripwire.Squares(), num_workers=workers))

wide = (
    spark.range(0, 40, 1, 1)
    .selectExpr("array_repeat(double(id), 65536) prediction")
    .selectExpr("*", "prediction label")
)
evaluate(wide, Witness())
seen["batch bytes"] = witnessed()[2]
seen["settings left"] = [
    spark.conf.get(f"spark.sql.execution.arrow.max{unit}PerBatch", None) for unit in ("Bytes", "Records")
]


def ctrl_c():
    os.kill(driver, signal.SIGINT)


for name, action, epochs in (("busy", ctrl_c, 10**6), ("stopped", and_wait(ctrl_c), 3)):
    try:
        tripwire.train(spark, folder / name, action, num_workers=workers, epochs=epochs)
    except KeyboardInterrupt:
        seen[name] = tripwire.eventually(functools.partial(tripwire.is_gone, tripwire.tripped(folder / name)))
run = tripwire.train(spark, folder / "stopped", num_workers=workers)
seen["after Ctrl-C"] = [tripwire.result(run), run.resumed_steps]

separate = spark.conf.get("spark.master").startswith("spark://")
victim = executor if separate else psutil.Process
run = tripwire.train(spark, folder / "lost", and_wait(lambda: victim().kill()), workers - 1, num_workers=workers)
seen["after a loss"] = [tripwire.result(run), run.resumed_steps]
if separate:
    import own_criteria

    # With a spare executor the retry starts at once, on fewer cores, for which Spark would split the files otherwise.
    rows.repartition(6).write.parquet(files := str(folder / "files"))
    split, killer = spark.read.parquet(files).randomSplit([0.9, 0.1], seed=0)[0], and_wait(lambda: executor().kill())
    criteria = tripwire.Squares(), tripwire.Squares(killer, folder / "split.tripped", 1)
    runs = [
        fit(split, tripwire.new_model(), loss, num_workers=2, checkpoint_dir=folder / f"split{k}", **tripwire.SETTINGS)
        for k, loss in enumerate(criteria)
    ]
    seen["split"] = [tripwire.result(runs[0]) == tripwire.result(runs[1]), runs[1].resumed_steps > 0]
    seen["too many"] = refusal(lambda: tripwire.train(spark, num_workers=workers + 1))
    seen["gpu"] = refusal(lambda: evaluate(ragged, sdc.MSECriterion(), device="cuda"))
    seen["not shipped"] = refusal(lambda: evaluate(ragged, own_criteria.Absolute()))
else:
    seen["failures"] = failing_jobs.classify_all(spark)

if spark.version < "4":
    seen["jobs"] = list(both_jobs())

(folder / "seen.json").write_text(json.dumps(seen))
if ending != "none":
    action = kill_driver_in_the_next_save if ending == "save" else and_wait(kill_driver)
    tripwire.train(spark, folder / "orphaned", action, num_workers=workers)
