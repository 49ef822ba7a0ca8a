"""The language model on two Spark workers, beside the same model in one PyTorch process with two threads.

Usage: python benchmarks/language_model.py TRAIN VALID [ROUNDS]     with text that is already split into words

Both sides get the same ids, first weights, batch size, dropout, warm-up and clipping, and report their best epoch.
PyTorch pads each batch for its LSTM, but only real words reach its last layer. Like ours, its embedding updates only
the rows of the batch. Both clocks cover the training steps, batch assembly included, from the end of the first step.
"""

import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import race
import torch
from pyspark.sql import Row
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import session
from sparkdl_criteria.apps.language_model import corpus, job
from sparkdl_criteria.apps.language_model.model import new_network
from sparkdl_criteria.apps.language_model.words import Lexicon, Tokenizer
from sparkdl_criteria.spark import fit

CORES, EPOCHS, BATCH, WIDTH, DROPOUT, LEARNING_RATE = 2, 6, 64, 128, 0.3, 5e-3


class Peer(nn.Module):
    def __init__(self, weights: list[np.ndarray]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(*weights[0].shape, sparse=True)
        self.lstm, self.last = nn.LSTM(WIDTH, WIDTH), nn.Linear(WIDTH, len(weights[0]))
        self.load_state_dict(dict(zip(self.state_dict(), map(torch.from_numpy, weights), strict=True)))

    def forward(self, lines: list[torch.Tensor]) -> torch.Tensor:
        ids, labels = pad_sequence(lines, padding_value=-1).unbind(2)
        real, vectors = ids >= 0, torch.zeros(*ids.shape, WIDTH)
        vectors[real] = nn.functional.dropout(self.embedding(ids[real]), DROPOUT, self.training)
        states = nn.functional.dropout(self.lstm(vectors)[0][real], DROPOUT, self.training)
        return nn.functional.cross_entropy(self.last(states), labels[real])


def clip(model: Peer) -> None:
    model.embedding.weight.grad = model.embedding.weight.grad.coalesce()
    gradients = [p.grad._values() if p.grad.is_sparse else p.grad for p in model.parameters()]
    if (norm := float(nn.utils.get_total_norm(gradients))) > job.MAX_GRAD_NORM:
        for gradient in gradients:
            gradient.mul_(job.MAX_GRAD_NORM / norm)


def train_peer(model: Peer, train: list[Row], valid: list[Row], seed: int) -> tuple[float, float]:
    lines, held_out = ([torch.tensor(row).T - 1 for row in rows] for rows in (train, valid))
    embedding, *dense = model.parameters()
    optimizers = [torch.optim.SparseAdam([embedding]), torch.optim.Adam(dense, fused=True)]
    torch.manual_seed(seed)
    step, words, seconds, losses = 0, 0, 0.0, []
    for _ in range(EPOCHS):
        model.train()
        for chosen in torch.randperm(len(lines)).split(BATCH):
            started, step = time.perf_counter(), step + 1
            model.zero_grad()
            model(batch := [lines[k] for k in chosen.tolist()]).backward()
            clip(model)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / job.WARM_UP_STEPS, 1)
                optimizer.step()
            if step > 1:
                words, seconds = words + sum(map(len, batch)), seconds + time.perf_counter() - started
        batches = [held_out[first : first + BATCH] for first in range(0, len(held_out), BATCH)]
        with torch.no_grad():
            means = [float(model.eval()(batch)) for batch in batches]
        losses.append(np.average(means, weights=[sum(map(len, batch)) for batch in batches]))
    return words / seconds, math.exp(min(losses))


def main(train_path: str, valid_path: str, rounds: str = "3") -> None:
    print(race.machine(), end="\n\n")
    torch.set_num_threads(CORES)
    optimizer = sdc.Adam(LEARNING_RATE, learning_rate_schedule=sdc.Warmup(steps=job.WARM_UP_STEPS))
    settings = {"optimizer": optimizer, "batch_size": BATCH, "epochs": EPOCHS, "max_grad_norm": job.MAX_GRAD_NORM}
    ours, theirs = [], []
    with session.started("language model benchmark", Path(__file__).resolve().parents[1] / "conf") as spark:
        texts = [corpus.read(spark, "benchmark", path, "text").lines for path in (train_path, valid_path)]
        lexicon, counts = Lexicon.build(texts[0], Tokenizer(lowercase=False, pretokenized=True), 50_000, 2)
        train, valid = (lexicon.encode(lines).cache() for lines in texts)
        for seed in range(int(rounds)):
            body, head = new_network(counts, WIDTH, 1, DROPOUT, seed)
            criterion = sdc.TimeDistributedMaskCriterion(head)
            run = fit(
                train, body, criterion, num_workers=CORES, seed=seed, validation=valid, progress=False, **settings
            )
            loss = run.history[run.best_epoch - 1]["validation_loss"]
            ours.append((run.history[-1]["targets_per_second"], math.exp(loss)))
            theirs.append(
                train_peer(Peer(body.get_weights() + head.get_weights()), train.collect(), valid.collect(), seed)
            )
            print(f"Round {seed + 1}: {ours[-1]} and {theirs[-1]}", file=sys.stderr)
    print(f"{lexicon.size:,} ids\n\n| Side | Words a second | Over PyTorch | Perplexity, by seed |\n|---|---|---|---|")
    for name, results in (("Two Spark workers", ours), ("PyTorch, two threads", theirs)):
        rates, perplexities = zip(*results, strict=True)
        speed = f"{statistics.median(rates):,.0f} | {race.ratio(rates, [rate for rate, _ in theirs])}"
        print(f"| {name} | {speed} | {', '.join(f'{value:.1f}' for value in perplexities)} |")


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    main(*sys.argv[1:])
