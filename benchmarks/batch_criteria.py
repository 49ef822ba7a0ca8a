"""InfoNCE and soft Dice beside eager PyTorch: forward and backward, in float32.

Usage: python benchmarks/batch_criteria.py [memory] [info-nce] [dice]

Memory is how far one call raises the peak resident size of a new process that has already run a small batch, with the
allocator left as it is. It includes the gradients. PyTorch's soft Dice builds its one-hot labels with `scatter_`, which
is faster than `one_hot`.
"""

import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import race
import torch
from torch.nn import functional

import sparkdl_criteria as sdc

#: Pairs and features. Memory is measured on the first.
EMBEDDINGS = [(8192, 256), (4096, 32), (1001, 515), (256, 768), (64, 128)]
#: Large enough to start the threads.
WARM_UP = 512, 64
#: Samples, classes and the plane.
LOGITS = [(8, 21, 256, 256), (8, 2, 256, 256), (2, 4, 64, 64, 64), (2, 150, 61, 67), (4, 3, 32, 32), (256, 8, 7, 7),
          (100_000, 10), (8192, 100)]  # fmt: skip
#: A call that returns the loss and the gradients.
Side = Callable[[], list[np.ndarray]]


def with_autograd(loss: Callable[..., torch.Tensor], *arrays: np.ndarray) -> Side:
    leaves = [torch.from_numpy(array).requires_grad_() for array in arrays]

    def call() -> list[np.ndarray]:
        value = loss(*leaves)
        return [tensor.detach().numpy() for tensor in (value, *torch.autograd.grad(value, leaves))]

    return call


def info_nce(shape: tuple[int, ...], symmetric: bool) -> dict[str, Side]:
    a, b = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    criterion, labels = sdc.InfoNCECriterion(symmetric=symmetric), torch.arange(len(a))

    def ours() -> list[np.ndarray]:
        loss, grads = criterion.forward_backward([a, b], None)
        return [loss, *grads]

    def theirs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        logits = functional.normalize(a) / criterion.temperature @ functional.normalize(b).T
        loss = functional.cross_entropy(logits, labels)
        return (loss + functional.cross_entropy(logits.T, labels)) / 2 if symmetric else loss

    return {"ours": ours, "theirs": with_autograd(theirs, a, b)}


def dice(shape: tuple[int, ...]) -> dict[str, Side]:
    random, criterion, axes = np.random.default_rng(0), sdc.SoftDiceCriterion(index_base=0), [0, *range(2, len(shape))]
    x, labels = random.standard_normal(shape, np.float32), random.integers(shape[1], size=(shape[0], *shape[2:]))

    def theirs(logits: torch.Tensor) -> torch.Tensor:
        p = logits.softmax(1)
        y = torch.zeros_like(p).scatter_(1, torch.from_numpy(labels)[:, None], 1)
        return 1 - ((2 * (p * y).sum(axes) + criterion.smooth) / (p.sum(axes) + y.sum(axes) + criterion.smooth)).mean()

    return {"ours": lambda: list(criterion.forward_backward(x, labels)), "theirs": with_autograd(theirs, x)}


#: For each table of speeds, its titles with their sides and shapes.
TABLES = {
    "info-nce": [
        ("InfoNCE", functools.partial(info_nce, symmetric=False), EMBEDDINGS),
        ("InfoNCE, symmetric", functools.partial(info_nce, symmetric=True), EMBEDDINGS),
    ],
    "dice": [("Soft Dice", dice, LOGITS)],
}


def peak_megabytes() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def added_megabytes(side: str, symmetric: bool) -> float:
    info_nce(WARM_UP, symmetric)[side]()
    call = info_nce(EMBEDDINGS[0], symmetric)[side]
    Path("/proc/self/clear_refs").write_text("5")  # Lowers the peak to the present size.
    before = peak_megabytes()
    call()
    return peak_megabytes() - before


def print_memory() -> None:
    settings = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    for symmetric in (False, True):
        # Fills the kernel cache, or our side would reuse the memory that the compiler has freed.
        info_nce(WARM_UP, symmetric)["ours"]()
        ours, theirs = (
            float(subprocess.check_output([sys.executable, __file__, "--peak", side, str(symmetric)], env=settings))
            for side in ("ours", "theirs")
        )
        title = "InfoNCE of {:,} × {}".format(*EMBEDDINGS[0]) + ", symmetric" * symmetric
        print(f"{title}: {ours:,.0f} MB, and PyTorch {theirs:,.0f} MB, {theirs / ours:.1f}× as much", flush=True)


def print_speeds(title: str, make: Callable[[tuple[int, ...]], dict[str, Side]], shapes: list[tuple[int, ...]]) -> None:
    print(f"\n| {title} | Threads | Ours, ms | Over PyTorch |\n|---|---|---|---|")
    for shape in shapes:
        sides = make(shape)
        for threads in (1, 2):
            sdc.set_num_threads(threads)
            torch.set_num_threads(threads)
            for mine, other in zip(*(call() for call in sides.values()), strict=True):
                np.testing.assert_allclose(mine, other, 1e-4, 1e-4 * np.abs(other).max())
            times = race.race(sides, rounds=3)
            size, speed = " × ".join(f"{n:,}" for n in shape), race.ratio(times["theirs"], times["ours"])
            print(f"| {size} | {threads} | {1000 * statistics.median(times['ours']):,.2f} | {speed} |", flush=True)


def main(parts: list[str]) -> None:
    print(race.machine(), end="\n\n")
    for part in parts or ["memory", *TABLES]:
        if part == "memory":
            print_memory()
            continue
        for table in TABLES[part]:
            print_speeds(*table)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        print(added_megabytes(sys.argv[2], sys.argv[3] == "True"))
    else:
        race.restart_with_fair_allocator()
        main(sys.argv[1:])
