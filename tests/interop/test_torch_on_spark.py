"""PyTorch modules in `fit`, `predict`, `evaluate` and `with_loss` on real Spark, against one PyTorch process."""

import copy
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import small_transformer
import torch
import transformers
from pyspark import TaskContext
from small_transformer import Encoder, seeded
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import sparkdl_criteria as sdc
from sparkdl_criteria.spark import evaluate, fit, predict, with_loss

CROSS_ENTROPY = sdc.CrossEntropyCriterion(index_base=0)
# 25 rows leave one for the last batch of an epoch, so all workers but one have none.
ROWS, BATCHES = 25, {"batch_size": 8, "epochs": 2, "seed": 3, "progress": False}


def bert(cls):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=60, num_labels=3, initializer_range=0.2, **sizes, **no_dropout)
    return seeded(cls, config)


@pytest.fixture(scope="module")
def sentences():
    """Row k starts with the id k. Any id may be 0, which is also what pads a batch."""
    rng = np.random.default_rng(0)
    lengths = rng.choice([0, 1, 2, 5, 9, 40, 150], ROWS)
    return [([k, *rng.integers(0, 60, length).tolist()], int(rng.integers(3))) for k, length in enumerate(lengths)]


@pytest.fixture(scope="module")
def df(spark, sentences):
    return spark.createDataFrame(sentences, "features array<int>, label int").coalesce(2).cache()


@pytest.fixture(scope="module")
def batches(df, sentences, tmp_path_factory):
    """The rows of each step. They follow from the rows and the seed, so a model that takes notes is given the same."""
    notes = tmp_path_factory.mktemp("batches") / "notes"

    class FirstId(sdc.Layer):
        def compute_output(self, input, context):
            ids = [int(row[0]) for row in input]
            if context.needs_grad:
                with notes.open("a") as file:
                    print(ids, file=file)
            return np.array(ids, np.float32).reshape(-1, 1), None

        def compute_gradient(self, input, saved, grad_output, context):
            return None

    fit(df, sdc.Sequential().add(FirstId()).add(sdc.Linear(1, 3)), CROSS_ENTROPY, **BATCHES)
    found = [json.loads(line) for line in notes.read_text().splitlines()]
    assert [len(batch) for batch in found] == [8, 8, 8, 1] * 2
    return [[sentences[k] for k in batch] for batch in found]


def train_in_pytorch(module, optimizer, batches, max_grad_norm=np.inf):
    """The usual loop, on padded batches. Returns the mean loss of the last epoch's rows."""
    losses = []
    for batch in batches:
        rows, labels = [torch.tensor(ids) for ids, _ in batch], torch.tensor([label for _, label in batch])
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        optimizer.zero_grad()
        loss = F.cross_entropy(module(pad_sequence(rows, batch_first=True), attention_mask=mask).logits, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), max_grad_norm)
        optimizer.step()
        losses += [loss.item()] * len(batch)
    return np.mean(losses[-ROWS:])


def assert_same_state(module, expected, atol):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=atol)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_bert_ends_on_the_weights_of_one_pytorch_process(df, batches, workers):
    module = bert(transformers.BertForSequenceClassification)
    before, expected = copy.deepcopy(module), copy.deepcopy(module)
    loss = train_in_pytorch(expected, torch.optim.SGD(expected.parameters(), 0.05, momentum=0.9), batches)
    optimizer = sdc.SGD(0.05, momentum=0.9, dampening=0)
    run = fit(df, module, CROSS_ENTROPY, optimizer=optimizer, num_workers=workers, **BATCHES)
    assert_same_state(run.model.module, expected, 2e-6)
    assert run.history[-1]["loss"] == pytest.approx(loss, rel=1e-6)
    assert (expected.classifier.weight - before.classifier.weight).abs().max() > 0.01
    assert_same_state(module, before, 0)
    assert (module.training, run.model.module.training) == (True, False)
    assert all(parameter.grad is None for parameter in module.parameters())


def test_fine_tuning_with_adamw_two_rates_clipping_and_frozen_weights(df, batches):
    """A key's bias has no gradient but its rounding error, which Adam would scale up to a whole step."""
    module = bert(transformers.BertForSequenceClassification)
    module.bert.embeddings.position_embeddings.requires_grad_(False)
    expected = copy.deepcopy(module)
    for layer in expected.bert.encoder.layer:
        layer.attention.self.key.bias.requires_grad_(False)
    groups = [{"params": expected.bert.parameters(), "lr": 0.001}, {"params": expected.classifier.parameters()}]
    train_in_pytorch(expected, torch.optim.AdamW(groups, 0.01, weight_decay=0.5), batches, 1)
    model = sdc.TorchModule(module).scale_learning_rate(0.1, "bert").freeze("*.key.bias")
    optimizer = sdc.AdamW(0.01, weight_decay=0.5)
    run = fit(df, model, CROSS_ENTROPY, optimizer=optimizer, num_workers=2, max_grad_norm=1, **BATCHES)
    assert_same_state(run.model.module, expected, 2e-6)


@torch.no_grad()
def logits_alone(module, sentences):
    return [copy.deepcopy(module).eval()(torch.tensor([ids])).logits[0] for ids, _ in sentences]


def test_each_row_is_scored_as_it_is_alone(df, sentences):
    """The module comes in training mode, with dropout."""
    module = bert(transformers.BertForSequenceClassification)
    module.dropout.p = 0.5
    logits, labels = torch.stack(logits_alone(module, sentences)), torch.tensor([label for _, label in sentences])
    losses = F.cross_entropy(logits, labels, reduction="none")
    scored = with_loss(predict(df, module), CROSS_ENTROPY, "features", model=module)
    assert scored.dtypes[2:] == [("prediction", "array<float>"), ("loss", "double")]
    rows = sorted(scored.collect())
    np.testing.assert_allclose([row.prediction for row in rows], logits, atol=2e-6)
    np.testing.assert_allclose([row.loss for row in rows], losses, atol=2e-6)
    result = evaluate(df, CROSS_ENTROPY, "features", model=module, by="label")
    assert (result.rows, result.loss) == (ROWS, pytest.approx(losses.mean().item(), rel=1e-6))
    for label in range(3):
        assert result.groups[label].loss == pytest.approx(losses[labels == label].mean().item(), rel=1e-6)
    assert module.training


def test_a_tagger_gives_a_row_for_each_token_and_its_loss_counts_tokens(spark, sentences):
    module, criterion = (
        bert(transformers.BertForTokenClassification),
        sdc.TimeDistributedMaskCriterion(CROSS_ENTROPY, -100),
    )
    data = [(ids, [-100 if token % 4 == 3 else token % 4 for token in ids]) for ids, _ in sentences]
    df = spark.createDataFrame([*data, ([], [])], "features array<int>, label array<int>").coalesce(2)
    logits, labels = logits_alone(module, data), torch.tensor([tag for _, tags in data for tag in tags])
    empty, *rows = sorted(predict(df, module).collect())
    assert empty.prediction == []
    for row, expected in zip(rows, logits, strict=True):
        np.testing.assert_allclose(row.prediction, expected, atol=5e-6)
    loss = F.cross_entropy(torch.cat(logits), labels).item()
    assert evaluate(df, criterion, "features", model=module).loss == pytest.approx(loss, rel=1e-6)

    expected = copy.deepcopy(module)
    F.cross_entropy(torch.cat([expected(torch.tensor([ids])).logits[0] for ids, _ in data]), labels).backward()
    torch.optim.SGD(expected.parameters(), 0.5).step()
    run = fit(df, module, criterion, optimizer=sdc.SGD(0.5), epochs=1, num_workers=2, progress=False)
    assert_same_state(run.model.module, expected, 1e-6)


def test_pytorch_has_the_threads_of_the_task_whatever_the_worker_had(spark, tmp_path):
    class Witness(Encoder):
        def __setstate__(self, state):
            super().__setstate__(state)
            if TaskContext.get():
                torch.set_num_threads(3)

        def forward(self, ids, attention_mask=None):
            if TaskContext.get():
                (tmp_path / f"{self.training} {torch.get_num_threads()}").touch()
            return super().forward(ids, attention_mask)

    df, module = small_transformer.rows(spark, 10).coalesce(1), Witness()
    fit(df, module, sdc.MSECriterion(), epochs=1, progress=False)
    predict(df, module).collect()
    evaluate(df, sdc.MSECriterion(), "features", model=module)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["False 1", "True 1"]


TWO_CPUS = """
import torch
from pyspark.sql import SparkSession
from sparkdl_criteria.spark import predict

class Threads(torch.nn.Module):
    def forward(self, x):
        return torch.full_like(x, torch.get_num_threads())

settings = {"spark.task.cpus": 2, "spark.executorEnv.OMP_NUM_THREADS": 1, "spark.ui.enabled": False}
spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
print(predict(spark.range(1).selectExpr("array(0.5f) features"), Threads()).first().prediction)
"""


@pytest.mark.long
def test_a_task_of_two_cores_gives_pytorch_two_threads():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYSPARK_GATEWAY")}
    assert subprocess.check_output([sys.executable, "-c", TWO_CPUS], env=environment, text=True).strip() == "[2.0]"
