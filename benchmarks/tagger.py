"""The tagger on two Spark workers, beside the same model in PyTorch: in one process, and under TorchDistributor.

Usage: python benchmarks/tagger.py TRAIN VALID [ROUNDS] [convolution|lstm]     with CoNLL-U files, as of UD English EWT

All sides get the same ids, first weights, batch size and learning rate. PyTorch pads each batch to its longest
sentence, and is handed the sentences in memory. Words a second cover the training steps, batch assembly included, from
the end of the first step. The whole call also has the start of the workers.
"""

import collections
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import race
import torch
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import Row
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import session, tagger
from sparkdl_criteria.apps.data import tagged_text
from sparkdl_criteria.apps.vocabulary import Vocabulary
from sparkdl_criteria.spark import fit

CORES, EPOCHS, BATCH = 2, 4, 128
OURS = "Two Spark workers"
#: Whether batches hold sentences of like length, and the number of processes.
SIDES = {
    "PyTorch, two threads": (False, 1),
    "PyTorch DDP": (False, CORES),
    "PyTorch DDP, sorted by length": (True, CORES),
}


class ConvolutionPeer(nn.Module):
    def __init__(self, weights: list[np.ndarray]) -> None:
        super().__init__()
        embedding, window, window_bias, last, last_bias = map(torch.from_numpy, weights)
        with_padding = nn.functional.pad(embedding, (0, 0, 1, 0))
        self.embedding = nn.Embedding.from_pretrained(with_padding, freeze=False, padding_idx=0)
        self.window = nn.Conv1d(tagger.EMBEDDING_WIDTH, tagger.HIDDEN_WIDTH, tagger.WINDOW, padding="same")
        self.window.load_state_dict({"weight": window.unflatten(1, (tagger.WINDOW, -1)).mT, "bias": window_bias})
        self.last = nn.Linear(tagger.HIDDEN_WIDTH, len(last))
        self.last.load_state_dict({"weight": last, "bias": last_bias})

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.last(self.window(self.embedding(ids).mT).relu().mT)


class LSTMPeer(nn.Module):
    def __init__(self, weights: list[np.ndarray]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(weights[0]) + 1, tagger.EMBEDDING_WIDTH, padding_idx=0)
        self.lstm = nn.LSTM(tagger.EMBEDDING_WIDTH, tagger.HIDDEN_WIDTH // 2, batch_first=True, bidirectional=True)
        self.last = nn.Linear(tagger.HIDDEN_WIDTH, len(weights[-1]))
        arrays = map(torch.from_numpy, [np.pad(weights[0], ((1, 0), (0, 0))), *weights[1:]])
        self.load_state_dict(dict(zip(self.state_dict(), arrays, strict=True)))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.last(self.lstm(self.embedding(ids))[0])


PEERS = {tagger.Network.CONVOLUTION: ConvolutionPeer, tagger.Network.LSTM: LSTMPeer}


def padded(sentences: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    ids, labels = pad_sequence(sentences, batch_first=True).unbind(2)
    return ids, labels - 1


def batches(lengths: np.ndarray, by_length: bool, random: np.random.Generator) -> list[np.ndarray]:
    order = random.permutation(len(lengths))
    order = order[np.argsort(lengths[order], kind="stable")] if by_length else order
    cut = np.split(order, range(BATCH, len(order), BATCH))
    return [cut[k] for k in random.permutation(len(cut))]


def train_peer(model: nn.Module, train: list[Row], seed: int, by_length: bool, size: int) -> tuple[float, nn.Module]:
    """As one of `size` processes."""
    torch.set_num_threads(CORES // size)
    if size > 1:
        torch.distributed.init_process_group("gloo")
    rank, wrapped = (torch.distributed.get_rank(), DistributedDataParallel(model)) if size > 1 else (0, model)
    sentences, lengths = [torch.tensor(row).T for row in train], np.array([len(row[0]) for row in train])
    optimizer = torch.optim.Adam(model.parameters(), tagger.LEARNING_RATE, fused=True)
    words, started, random = 0, None, np.random.default_rng(seed)
    for batch in (indices for _ in range(EPOCHS) for indices in batches(lengths, by_length, random)):
        ids, labels = padded([sentences[k] for k in batch[rank::size]])
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(ids).flatten(0, 1), labels.flatten(), ignore_index=-1).backward()
        optimizer.step()
        words, started = (0, time.perf_counter()) if started is None else (words + lengths[batch].sum(), started)
    return words / (time.perf_counter() - started), model


def main(train_path: str, valid_path: str, rounds: str = "5", network: str = "convolution") -> None:
    print(race.machine(), end="\n\n")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    criterion = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion())
    results = collections.defaultdict(list)
    with session.started("tagger benchmark", Path(__file__).resolve().parents[1] / "conf") as spark:
        train, valid = (tagged_text.read(spark, "benchmark", path) for path in (train_path, valid_path))
        vocabulary = Vocabulary.build("benchmark", tagger.count_pairs(train))
        encoded = vocabulary.encode(train).cache()
        rows = encoded.collect()
        ids, labels = padded([torch.tensor(row).T for row in vocabulary.encode(valid).collect()])
        for seed in range(int(rounds)):
            model = tagger.new_model(vocabulary, seed, tagger.Network(network))
            for name, size in {OURS: CORES, "One Spark worker": 1}.items():
                settings = {"batch_size": BATCH, "epochs": EPOCHS, "num_workers": size, "seed": seed}
                started, optimizer = time.perf_counter(), sdc.Adam(tagger.LEARNING_RATE)
                run = fit(encoded, model, criterion, optimizer=optimizer, progress=False, **settings)
                seconds, scores = time.perf_counter() - started, tagger.score(valid, run.model, vocabulary, criterion)
                results[name].append((run.history[-1]["targets_per_second"], seconds, scores["accuracy"]))
            for name, (by_length, size) in SIDES.items():
                given = PEERS[tagger.Network(network)](model.get_weights()), rows, seed, by_length, size
                started, distributor = time.perf_counter(), TorchDistributor(size, local_mode=False, use_gpu=False)
                rate, peer = distributor.run(train_peer, *given) if size > 1 else train_peer(*given)
                seconds, right = time.perf_counter() - started, peer(ids).argmax(2) == labels
                results[name].append((rate, seconds, float(right.sum() / ids.count_nonzero())))
    our_rates, our_seconds, _ = zip(*results[OURS], strict=True)
    print(
        "| Side | Words a second | Our speed over it | Whole call | Our speed over it | Accuracy |\n" + "|---" * 6 + "|"
    )
    for name, runs in results.items():
        rates, seconds, scores = zip(*runs, strict=True)
        ratios = ["", ""] if name == OURS else [race.ratio(our_rates, rates), race.ratio(seconds, our_seconds)]
        figures = f"{statistics.median(rates):,.0f} | {ratios[0]} | {statistics.median(seconds):.1f} s | {ratios[1]}"
        print(f"| {name} | {figures} | {min(scores):.1%} to {max(scores):.1%} |")


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    main(*sys.argv[1:])
