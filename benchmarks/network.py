"""The exchange between network namespaces, a model fitted to it, and what that predicts for more workers.

Usage: python benchmarks/network.py [model|overlap]     on Linux, as root

`model` times a step's exchange on links of several delays and rates. It is fitted to two workers, and checked on four
and eight, with links so slow that sharing the cores hardly matters. `overlap` trains a network of six linear layers,
with and without the exchange beside the backward pass.
"""

import contextlib
import functools
import itertools
import math
import statistics
import sys
from types import SimpleNamespace
from typing import NamedTuple

import exchange
import namespaces
import numpy as np
import race
import workers

import sparkdl_criteria as sdc
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.loop import Replica
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.replicas import bucket_size
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.store import SHARD_BITS, SHARDS, Store

GIGABIT, WEIGHTS, WIDTH = 1e9 / 8, (100, 100_000, 1_000_000), 768


class Link(NamedTuple):
    delay: float
    gigabits: float


def terms(size: int, weights: int, link: Link) -> list[float]:
    """A step's rounds, their delay, the bytes that a worker sends, and their time on the wire."""
    buckets, sent = math.ceil(weights / bucket_size(ProcessGroup(0, size))), 2 * (size - 1) / size * 4 * weights
    # Two workers swap the divisors, and then the rest. More go twice through the distances for each sum.
    rounds = 2 if size == 2 else 2 * math.ceil(math.log2(size)) * (2 + buckets)
    return [rounds, rounds * link.delay, sent, sent / (link.gigabits * GIGABIT)]


def measured(size: int, links: list[Link]) -> tuple[np.ndarray, np.ndarray]:
    """The terms and the seconds of each case."""
    rows, times = [], []
    for link in links:
        with namespaces.hosts(size, link.delay, link.gigabits * GIGABIT) as (hosts, enter):
            times += workers.run(lambda group: [exchange.seconds(group, n, 9) for n in WEIGHTS], hosts, prepare=enter)
        rows += [terms(size, weights, link) for weights in WEIGHTS]
    return np.array(rows), np.array(times)


def model() -> None:
    rows, times = measured(2, list(itertools.starmap(Link, itertools.product((1e-4, 5e-4, 2e-3), (0.5, 1, 2.5)))))
    factors = np.linalg.lstsq(rows / times[:, None], np.ones(len(times)))[0]
    print("{:.3f} ms a round + {:.2f} × the delay; {:.2f} ms a megabyte + {:.2f} × its time on the wire\n".format(
        *factors * [1e3, 1, 1e9, 1]
    ))  # fmt: skip
    checks = {2: (rows, times)} | {size: measured(size, [Link(2e-3, 0.25), Link(5e-3, 0.1)]) for size in (4, 8)}
    for size, (rows, times) in checks.items():
        ratios = rows @ factors / times
        print(f"{size} workers: the model gives {ratios.min():.2f} to {ratios.max():.2f} of the measured time")
    print("\n| Weights | A worker's step | 8 workers, 10 Gbit/s | 64 | 8 workers, 1 Gbit/s | 64 |\n" + "|---" * 6 + "|")
    for weights, step in ((100_000, 0.01), (1_000_000, 0.01), (1_000_000, 0.1), (10_000_000, 0.1), (10_000_000, 1)):
        waits = (factors @ terms(size, weights, Link(1e-4, rate)) for rate in (10, 1) for size in (8, 64))
        print(f"| {weights:,} | {step * 1e3:,.0f} ms | {' | '.join(f'{step / (step + w):.0%}' for w in waits)} |")


def train(batch_size: int, overlaps: bool, group: ProcessGroup) -> tuple[float, float]:
    """The seconds of a step, and the loss."""
    group.spans_hosts, network, roles = overlaps, sdc.Sequential(), Roles("features", "label")
    for _ in range(6):
        network.add(sdc.Linear(WIDTH, WIDTH)).add(sdc.ReLU())
    rows = np.arange(group.rank, 8 * batch_size, group.size)
    x = np.random.default_rng(group.rank).random((len(rows), WIDTH), np.float32)
    plan = Plan(network.reset(seed=0), sdc.MSECriterion(), sdc.SGD(0.01), batch_size, 1, 0, math.inf, None)
    with contextlib.closing(Store("fit", roles)) as store:
        store.append(Samples(roles, [x, x], rows), (rows % SHARDS << 64 - SHARD_BITS) + rows)
        store.number()
        (record,) = Replica(plan, group, store, None).train(SimpleNamespace(stepped=lambda _: None)).history
    return batch_size * WIDTH / record["targets_per_second"], record["loss"]


def overlap() -> None:
    print("| Link | Batch | A step without | Speedup |\n|---|---|---|---|")
    for link, batch_size in itertools.product([Link(1e-4, rate) for rate in (0.5, 1, 10)], (256, 2048)):
        with namespaces.hosts(2, link.delay, link.gigabits * GIGABIT) as (hosts, enter):
            sides = [functools.partial(train, batch_size, overlaps) for overlaps in (False, True)]
            times, losses = zip(*(workers.run(side, hosts, prepare=enter) for side in sides * 7), strict=True)
        assert len(set(losses)) == 1
        plain, speedup = statistics.median(times[::2]), race.ratio(list(times[::2]), list(times[1::2]))
        print(f"| {link.gigabits:g} Gbit/s | {batch_size:,} | {plain * 1e3:.0f} ms | {speedup} |", flush=True)


if __name__ == "__main__":
    print(race.machine(), end="\n\n")
    for name in sys.argv[1:] or ("model", "overlap"):
        {"model": model, "overlap": overlap}[name]()
