"""One step's exchange of a dense float32 gradient between two workers on loopback, beside PyTorch's Gloo.

Usage: python benchmarks/exchange.py [ROUNDS]     on Linux

Ours also exchanges the divisors and the totals. Gloo only adds up the gradient, and does not encrypt it.
"""

import collections
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import race
import torch
import workers

import sparkdl_criteria as sdc
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.replicas import all_reduce_gradients, all_reduce_totals

#: The steps to time, by the number of weights.
STEPS = {100: 200, 100_000: 100, 1_000_000: 30, 10_000_000: 5}
LOOPBACK = ["127.0.0.1"] * 2
TOTALS = sdc.TimeDistributedMaskCriterion(sdc.MSECriterion()).totals(np.zeros((1, 64)), np.ones((1, 64)))


def exchange(group: ProcessGroup, parameter: sdc.Parameter) -> None:
    all_reduce_totals(group, TOTALS)
    all_reduce_gradients(group, [parameter], TOTALS)


def seconds(group: ProcessGroup, weights: int, steps: int, add: Callable[..., object] = exchange) -> float:
    """The median time of a step, after one whose sum is checked."""
    parameter, times = sdc.Parameter(np.zeros(weights, np.float32)), []
    parameter.grad += group.rank + 1
    add(group, parameter)
    assert (parameter.grad == sum(range(group.size + 1))).all()
    parameter.grad[:] = 0
    for _ in range(steps):
        started = time.perf_counter()
        add(group, parameter)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def ours(group: ProcessGroup) -> list[float]:
    return [seconds(group, *case) for case in STEPS.items()]


def gloo(folder: str, group: ProcessGroup) -> list[float]:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=group.size, rank=group.rank)
    return [
        seconds(group, *case, lambda _, parameter: torch.distributed.all_reduce(torch.from_numpy(parameter.grad)))
        for case in STEPS.items()
    ]


def main(rounds: str = "5") -> None:
    os.environ["GLOO_SOCKET_IFNAME"], times = "lo", collections.defaultdict(list)
    for _ in range(int(rounds)):
        times["TLS"].append(workers.run(ours, LOOPBACK))
        times["Unix socket"].append(workers.run(ours, LOOPBACK, unix=True))
        with tempfile.TemporaryDirectory() as folder:
            times["Gloo"].append(workers.run(functools.partial(gloo, folder), LOOPBACK))
    print(race.machine(), end="\n\n")
    print("| Weights | TLS | Speedup over Gloo | Unix socket | Speedup over Gloo |\n" + "|---" * 5 + "|")
    for k, weights in enumerate(STEPS):
        *sides, peer = ([run[k] for run in runs] for runs in times.values())
        cells = (f"{statistics.median(side) * 1e3:.2f} ms | {race.ratio(peer, side)}" for side in sides)
        print(f"| {weights:,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
