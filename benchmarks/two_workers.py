"""The tagger's words a second on two workers over those on one, in the step loop of `fit` without Spark.

Usage: python benchmarks/two_workers.py TRAIN [ROUNDS]     with a gzipped CoNLL-U file, as of UD English EWT

Two cores of a shared machine seldom give twice the speed of one. So two runs that exchange nothing show the limit.
"""

import collections
import contextlib
import functools
import gzip
import math
import sys
from types import SimpleNamespace

import conllu
import numpy as np
import race
import workers

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.tagger import networks
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.loop import Replica
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.store import SHARD_BITS, Store

EPOCHS, LOOPBACK = 2, "127.0.0.1"
Columns = list[list[np.ndarray]]


def read(path: str) -> Columns:
    """The ids of each sentence's words and of its tags. Words that come once share an id."""
    with gzip.open(path, "rt", encoding="utf-8") as file:
        sentences = [sentence.filter(id=lambda n: isinstance(n, int)) for sentence in conllu.parse_incr(file)]
    columns = []
    for field in ("form", "upos"):
        counts = collections.Counter(word[field] for sentence in sentences for word in sentence)
        ids = {text: k for k, (text, count) in enumerate(counts.most_common(), 1) if count > 1}
        columns.append([np.int32([ids.get(word[field], len(ids) + 1) for word in words]) for words in sentences])
    return columns


def train(columns: Columns, network: networks.Network, batch_size: int, group: ProcessGroup) -> tuple[float, float]:
    """Words a second, and the loss of the last epoch."""
    hashes = np.random.default_rng(0).integers(-(2**63), 2**63, len(columns[0]))
    rows, roles = np.flatnonzero((hashes >> 64 - SHARD_BITS) % group.size == group.rank), Roles("features", "label")
    words, tags = (int(np.concatenate(column).max()) for column in columns)
    model = networks.new_model(SimpleNamespace(size=words, tags=range(tags)), 0, network)
    criterion = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion())
    with contextlib.closing(Store("fit", roles)) as store:
        held = [sdc.Sequences.from_list([column[k] for k in rows]) for column in columns]
        store.append(Samples(roles, held, rows), hashes[rows])
        store.number()
        replica = Replica(Plan(model, criterion, sdc.Adam(3e-3), batch_size, EPOCHS, 0, math.inf), group, store, None)
        last = replica.train(SimpleNamespace(stepped=lambda _: None)).history[-1]
    return last["targets_per_second"], last["loss"]


def side_by_side(run: functools.partial, group: ProcessGroup) -> float:
    return sum(float(message["rate"]) for message in group.all_gather({"rate": np.array(run(ProcessGroup())[0])}))


def main(path: str, rounds: str = "7") -> None:
    columns = read(path)
    print(f"{race.machine()}\n\n| Network | Batch | Two workers over one | Two separate runs |\n" + "|---" * 4 + "|")
    for network in networks.Network:
        for batch_size in (128, 1024):
            run, rates = functools.partial(train, columns, network, batch_size), []
            for _ in range(int(rounds)):
                (one, loss), (two, other_loss) = (workers.run(run, [LOOPBACK] * size, unix=True) for size in (1, 2))
                np.testing.assert_allclose(other_loss, loss, 1e-3)
                rates.append((one, two, workers.run(functools.partial(side_by_side, run), [LOOPBACK] * 2, unix=True)))
            ones, *others = map(list, zip(*rates, strict=True))
            ratios = " | ".join(race.ratio(other, ones) for other in others)
            print(f"| {network.value} | {batch_size:,} | {ratios} |", flush=True)


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    main(*sys.argv[1:])
