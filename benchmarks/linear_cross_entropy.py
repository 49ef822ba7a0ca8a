"""`LinearCrossEntropyCriterion` beside PyTorch's linear layer and cross entropy: forward and backward, in float32.

Usage: python benchmarks/linear_cross_entropy.py

Memory is the peak resident size of a new process that imports only its own side, with the allocator left as it is. Ours
starts with an empty kernel cache, so it compiles too. PyTorch's needs 10 GB.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable

import numpy as np
import race

#: Tokens, width and classes.
LARGEST = 8192, 32, 100_000
SHAPES = [(8192, 128, 30_000), (500, 128, 30_000), (2048, 32, 100_000), (1001, 515, 10_007), (8192, 128, 17)]
Side = Callable[[], list[np.ndarray]]


def arrays(tokens: int, width: int, classes: int) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    x, weight, bias = (
        random.standard_normal(shape, np.float32) for shape in ((tokens, width), (classes, width), classes)
    )
    return [x, weight * np.float32(width**-0.5), bias, random.integers(classes, size=tokens)]


def ours(threads: int, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, labels: np.ndarray) -> Side:
    import sparkdl_criteria as sdc

    sdc.set_num_threads(threads)
    criterion = sdc.LinearCrossEntropyCriterion(*weight.shape[::-1], index_base=0, init_weight=weight, init_bias=bias)

    def call() -> list[np.ndarray]:
        criterion.zero_grad_parameters()
        return [*criterion.forward_backward(x, labels), criterion.linear.grad_weight, criterion.linear.grad_bias]

    return call


def theirs(threads: int, *given: np.ndarray) -> Side:
    import torch
    from torch.nn import functional

    torch.set_num_threads(threads)
    *leaves, labels = (torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in given)

    def call() -> list[np.ndarray]:
        loss = functional.cross_entropy(functional.linear(*leaves), labels)
        return [tensor.detach().numpy() for tensor in (loss, *torch.autograd.grad(loss, leaves))]

    return call


def peak_megabytes(side: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        settings = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
        return float(
            subprocess.check_output([sys.executable, __file__, side], env=settings | {"NUMBA_CACHE_DIR": cache})
        )


def main() -> None:
    print(race.machine(), end="\n\n")
    peaks = [peak_megabytes(side) for side in ("ours", "theirs")]
    print("Peak for {:,} × {} × {:,}: {:,.0f} MB, and PyTorch {:,.0f} MB\n".format(*LARGEST, *peaks))
    print("| Tokens × width × classes | Threads | Ours, ms | Over PyTorch |\n|---|---|---|---|")
    for shape in SHAPES:
        for threads in (1, 2):
            sides = {side.__name__: side(threads, *arrays(*shape)) for side in (ours, theirs)}
            for mine, other in zip(*(call() for call in sides.values()), strict=True):
                np.testing.assert_allclose(mine, other, 1e-4, 1e-4 * np.abs(other).max())
            race.race(sides, rounds=2)  # PyTorch's heap goes on growing for some calls, which slows those.
            times = race.race(sides, rounds=5)
            size, speed = " × ".join(f"{n:,}" for n in shape), race.ratio(times["theirs"], times["ours"])
            print(f"| {size} | {threads} | {1000 * statistics.median(times['ours']):,.1f} | {speed} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"ours": ours, "theirs": theirs}[sys.argv[1]](2, *arrays(*LARGEST))()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
    else:
        race.restart_with_fair_allocator()
        main()
