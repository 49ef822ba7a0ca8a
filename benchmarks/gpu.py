"""Forward and backward on a GPU through the public API, beside PyTorch eager, torch.compile and a copy on the device.

Usage: python benchmarks/gpu.py
"""

import statistics
from collections.abc import Callable
from typing import Any

import race
import torch
from torch.nn import functional as F

import sparkdl_criteria as sdc

CASES: list[tuple[Any, ...]] = [
    (sdc.CrossEntropyCriterion(index_base=0), F.cross_entropy, (8192, 32_000)),
    (sdc.CrossEntropyCriterion(index_base=0), F.cross_entropy, (1_000_003, 17)),
    (sdc.CrossEntropyCriterion(index_base=0), F.cross_entropy, (640, 100)),
    (sdc.SpatialCrossEntropyCriterion(index_base=0), F.cross_entropy, (16, 21, 513, 513)),
    (sdc.VolumetricCrossEntropyCriterion(index_base=0), F.cross_entropy, (4, 32, 128, 128, 128)),
    (sdc.SpatialClassNLLCriterion(index_base=0), F.nll_loss, (16, 21, 513, 513)),
    (sdc.MSECriterion(), F.mse_loss, (16_384, 8192)),
    (sdc.SmoothL1Criterion(), F.smooth_l1_loss, (1001, 515)),
]


def finished(call: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: (call(), torch.cuda.synchronize())[0]


def measure(criterion: sdc.Criterion, peer: Any, shape: tuple[int, ...]) -> dict[str, list[float]]:
    x = torch.randn(shape, device="cuda", requires_grad=True)
    labels = (shape[0], *shape[2:])
    y = torch.randn(shape, device="cuda") if criterion.elementwise else torch.randint(shape[1], labels, device="cuda")
    torch.compiler.reset()
    compiled = torch.compile(lambda x, y: peer(x, y), dynamic=False)
    sides = {
        "ours": lambda: criterion.forward_backward(x, y),
        "eager": lambda: (loss := peer(x, y), torch.autograd.grad(loss, x)[0]),
        "compiled": lambda: (loss := compiled(x, y), torch.autograd.grad(loss, x)[0]),
    }
    loss, gradient = sides["ours"]()
    for name in ("eager", "compiled"):
        their_loss, theirs = sides[name]()
        torch.testing.assert_close(loss, their_loss.item(), rtol=1e-3, atol=1e-5)
        torch.testing.assert_close(gradient, theirs, rtol=1e-4, atol=1e-5 * theirs.abs().max().item())
    read = y.numel() * x.itemsize if peer is F.nll_loss else x.nbytes
    halves = torch.empty((2, (read + x.nbytes + y.nbytes) // 32 * 4), device="cuda")
    sides["copy"] = lambda: halves[0].copy_(halves[1])
    return race.race({name: finished(call) for name, call in sides.items()})


def main() -> None:
    print(f"{torch.cuda.get_device_name()}; {race.machine('numba-cuda')}\n")
    print("| Criterion | Input | Time, ms | Over eager | Over `torch.compile` | Of the copy's bandwidth |")
    print("|---" * 6 + "|")
    for criterion, peer, shape in CASES:
        times = measure(criterion, peer, shape)
        ours, size = times.pop("ours"), " × ".join(f"{n:,}" for n in shape)
        ratios = " | ".join(race.ratio(peer_times, ours) for peer_times in times.values())
        print(f"| {type(criterion).__name__} | {size} | {1e3 * statistics.median(ours):.3g} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
