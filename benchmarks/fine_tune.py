"""Fine-tuning a pretrained encoder on two one-core workers, beside DistributedDataParallel under TorchDistributor.

Usage: python benchmarks/fine_tune.py SENTENCES [--sides ours ddp sorted]     with a CoNLL-U file, as of UD English EWT

The task is to tell whether a sentence has a proper noun. All sides get the same first weights, dropout, batch size and
AdamW settings. PyTorch's AdamW is the fused one, its batches are padded to their longest sentence, and it is handed
the token ids in memory.

A run is a short sample of an epoch, with the lengths of the whole file. Sorting only that sample would leave more
padding than a real epoch has, so the sorted side gets evenly spaced batches of the whole sorted file. Tokens a second
leave out padding, and cover the steps from the end of the first. The whole call also loads the model, starts the
workers and brings the weights back. After the first round Spark's workers have imported PyTorch, while TorchDistributor
always starts new processes. The loss is that of the trained weights on sentences that no side has seen.
"""

import argparse
import os
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import race
import torch
import transformers
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import SparkSession
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import session
from sparkdl_criteria.apps.data import tagged_text
from sparkdl_criteria.spark import fit

WORKERS, LEARNING_RATE, WEIGHT_DECAY, HELD_OUT = 2, 1e-4, 0.01, 128
SIDES = {"ours": "Two Spark workers", "ddp": "PyTorch DDP", "sorted": "PyTorch DDP, sorted by length"}
#: A sentence's token ids, and its label.
Example = tuple[list[int], int]


class Result(NamedTuple):
    tokens_per_second: float
    seconds: float
    loss: float


def read(spark: SparkSession, path: str, checkpoint: str) -> list[Example]:
    """The sentences in a fixed random order."""
    rows = tagged_text.read(spark, "benchmark", path).collect()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    ids = tokenizer([" ".join(row.words) for row in rows], truncation=True)["input_ids"]
    return [(ids[k], int("PROPN" in rows[k].tags)) for k in np.random.default_rng(0).permutation(len(rows))]


def sample_batches(examples: list[Example], steps: int, size: int, by_length: bool, seed: int) -> list[list[Example]]:
    """Batches in random order, of sentences from evenly spaced places in the order of length."""
    random, ordered = np.random.default_rng(seed), sorted(examples, key=lambda example: len(example[0]))
    run = size if by_length else 1
    count = steps * size // run
    starts = (2 * np.arange(count) + 1) * (len(ordered) - run) // (2 * count)
    chosen = random.permutation(starts)[:, None] + np.arange(run)
    return [[ordered[k] for k in batch] for batch in chosen.reshape(steps, size)]


def count_tokens(batches: list[list[Example]]) -> int:
    return sum(len(ids) for batch in batches for ids, _ in batch)


def new_module(checkpoint: str, seed: int) -> nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    return transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint, num_labels=2).train()


def padded_loss(module: nn.Module, batch: list[Example]) -> torch.Tensor:
    rows = [torch.tensor(ids) for ids, _ in batch]
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    logits = module(pad_sequence(rows, batch_first=True), attention_mask=mask).logits
    return nn.functional.cross_entropy(logits, torch.tensor([label for _, label in batch]))


def train_ours(spark: SparkSession, checkpoint: str, batches: list[list[Example]], seed: int) -> tuple[float, dict]:
    """Tokens a second, and the trained weights. `fit` makes its own batches of the same sentences."""
    examples = [example for batch in batches for example in batch]
    run = fit(
        spark.createDataFrame(examples, "features array<int>, label int"),
        new_module(checkpoint, seed),
        sdc.CrossEntropyCriterion(index_base=0),
        optimizer=sdc.AdamW(LEARNING_RATE, weight_decay=WEIGHT_DECAY),
        batch_size=len(batches[0]),
        epochs=1,
        num_workers=WORKERS,
        seed=seed,
        progress=False,
    )
    return run.history[-1]["targets_per_second"] * count_tokens(batches) / len(examples), run.model.module.state_dict()


def train_peer(checkpoint: str, batches: list[list[Example]], seed: int) -> tuple[float, dict]:
    """The same, as one of the processes of TorchDistributor."""
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo")
    rank, module = torch.distributed.get_rank(), new_module(checkpoint, seed)
    wrapped = DistributedDataParallel(module, forward_sync_buffers=False, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(module.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    torch.manual_seed(seed * WORKERS + rank)
    ends = []
    for batch in batches:
        optimizer.zero_grad()
        padded_loss(wrapped, batch[rank::WORKERS]).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    torch.distributed.destroy_process_group()
    return count_tokens(batches[1:]) / (ends[-1] - ends[0]), module.state_dict()


@torch.no_grad()
def held_out_loss(checkpoint: str, weights: dict, examples: list[Example]) -> float:
    module, ordered = new_module(checkpoint, 0).eval(), sorted(examples, key=lambda example: len(example[0]))
    module.load_state_dict(weights)
    batches = [ordered[k : k + 16] for k in range(0, len(ordered), 16)]
    return sum(padded_loss(module, batch).item() * len(batch) for batch in batches) / len(ordered)


def show(results: dict[str, list[Result]]) -> None:
    print("| Side | Tokens a second | Our speed over it | Whole call | Our speed over it | Loss |\n" + "|---" * 6 + "|")
    for side, runs in results.items():
        (rates, seconds, losses), ratios = zip(*runs, strict=True), ["", ""]
        if side != "ours" and "ours" in results:
            our_rates, our_seconds, _ = zip(*results["ours"], strict=True)
            ratios = [race.ratio(our_rates, rates), race.ratio(seconds, our_seconds)]
        figures = f"{statistics.median(rates):,.0f} | {ratios[0]} | {statistics.median(seconds):.1f} s | {ratios[1]}"
        print(f"| {SIDES[side]} | {figures} | {min(losses):.3f} to {max(losses):.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", help="a CoNLL-U file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--batch-size", type=int, default=32, help="sentences in a step, on both workers together")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if flags.steps < 2 or flags.batch_size < WORKERS:
        parser.error(f"expected at least 2 steps, of at least {WORKERS} sentences")
    print(race.machine("transformers"), end="\n\n")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    results: dict[str, list[Result]] = {side: [] for side in flags.sides}
    conf = Path(__file__).resolve().parents[1] / "conf"
    with session.started("fine-tuning benchmark", conf, f"local[{WORKERS}]") as spark:
        examples = read(spark, flags.sentences, flags.model)
        new_module(flags.model, 0)  # No side pays for the download.
        for seed in range(flags.rounds):
            for side, runs in results.items():
                batches = sample_batches(examples[HELD_OUT:], flags.steps, flags.batch_size, side == "sorted", seed)
                started = time.perf_counter()
                if side == "ours":
                    rate, weights = train_ours(spark, flags.model, batches, seed)
                else:
                    distributor = TorchDistributor(WORKERS, local_mode=False, use_gpu=False)
                    rate, weights = distributor.run(train_peer, flags.model, batches, seed)
                seconds = time.perf_counter() - started
                runs.append(Result(rate, seconds, held_out_loss(flags.model, weights, examples[:HELD_OUT])))
    show(results)


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    main()
