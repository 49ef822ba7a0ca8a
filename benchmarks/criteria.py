"""Forward and backward of criteria through the public API, beside PyTorch eager and a plain copy of the input.

Usage: python benchmarks/criteria.py [TEXT]     runs the cases whose name contains TEXT
"""

import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import race
import torch
from torch.nn import functional

import sparkdl_criteria as sdc

rng = np.random.default_rng(0)


class Case(NamedTuple):
    criterion: sdc.Criterion
    peer: Callable[..., torch.Tensor]
    input: np.ndarray
    target: np.ndarray


def cross_entropy(rows: int, classes: int) -> Case:
    scores = rng.standard_normal((rows, classes), np.float32)
    labels = rng.integers(classes, size=rows)
    return Case(sdc.CrossEntropyCriterion(index_base=0), functional.cross_entropy, scores, labels)


def masked_cross_entropy(rows: int, steps: int, classes: int) -> Case:
    scores, labels = rng.standard_normal((rows, steps, classes), np.float32), rng.integers(classes, size=(rows, steps))
    labels[np.arange(steps) >= rng.integers(steps // 2 + 1, size=(rows, 1))] = -1

    def peer(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(x.flatten(0, 1), y.flatten(), ignore_index=-1)

    return Case(sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(index_base=0), -1), peer, scores, labels)


def squared_error(*shape: int) -> Case:
    return Case(sdc.MSECriterion(), functional.mse_loss, *rng.standard_normal((2, *shape), np.float32))


CASES: list[tuple[Any, ...]] = [
    (cross_entropy, 2048, 10_000),
    (cross_entropy, 8192, 1000),
    (cross_entropy, 65_536, 100),
    (cross_entropy, 65_536, 48),
    (cross_entropy, 65_536, 17),
    (cross_entropy, 262_144, 2),
    (cross_entropy, 256, 17),
    (masked_cross_entropy, 128, 64, 1000),
    (squared_error, 4096, 1024),
]


def measure(case: Case) -> dict[str, list[float]]:
    x, y, room = torch.from_numpy(case.input).requires_grad_(), torch.from_numpy(case.target), case.input.copy()

    def ours() -> tuple[float, np.ndarray]:
        return case.criterion.forward_backward(case.input, case.target)

    def theirs() -> tuple[float, np.ndarray]:
        loss = case.peer(x, y)
        return loss.item(), torch.autograd.grad(loss, x)[0].numpy()

    for mine, expected in zip(ours(), theirs(), strict=True):
        np.testing.assert_allclose(mine, expected, rtol=1e-4, atol=1e-6 * np.abs(expected).max())
    return race.race({"ours": ours, "torch": theirs, "copy": lambda: np.copyto(room, case.input)})


def main(wanted: str = "") -> None:
    print(race.machine(), end="\n\n")
    print("| Case | Threads | Time | Speed over PyTorch | Time over a one-thread copy |\n|---|---|---|---|---|")
    for make, *shape in CASES:
        name = f"{make.__name__.replace('_', ' ')} {' × '.join(f'{n:,}' for n in shape)}"
        for threads in (1, 2) if wanted in name else ():
            sdc.set_num_threads(threads)
            torch.set_num_threads(threads)
            times = measure(make(*shape))
            ours, copy = statistics.median(times["ours"]), statistics.median(times["copy"])
            speed = race.ratio(times["torch"], times["ours"])
            print(f"| {name} | {threads} | {ours * 1e3:.3g} ms | {speed} | {ours / copy:.1f}× |", flush=True)


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    main(*sys.argv[1:])
