"""Forward and backward of pooling and convolution through the public API, beside PyTorch eager in the same layout.

Usage: python benchmarks/layers.py [TEXT]     runs the cases whose name contains TEXT
"""

import statistics
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import race
import torch
from torch import nn

import sparkdl_criteria as sdc


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    layer: sdc.Layer
    peer: nn.Module


CASES = [
    Case("max 2²", (16, 64, 112, 112), sdc.SpatialMaxPooling(2, 2, 2, 2), nn.MaxPool2d(2)),
    Case("max 3², stride 2, pad 1", (16, 64, 112, 112), sdc.SpatialMaxPooling(3, 3, 2, 2, 1, 1), nn.MaxPool2d(3, 2, 1)),
    Case("max 3², stride 1, pad 1", (32, 128, 14, 14), sdc.SpatialMaxPooling(3, 3, 1, 1, 1, 1), nn.MaxPool2d(3, 1, 1)),
    Case("max 3²", (8, 32, 99, 99), sdc.SpatialMaxPooling(3, 3, 3, 3), nn.MaxPool2d(3)),
    Case("max 2²", (64, 256, 4, 4), sdc.SpatialMaxPooling(2, 2, 2, 2), nn.MaxPool2d(2)),
    Case("adaptive max to 1²", (64, 512, 7, 7), sdc.SpatialAdaptiveMaxPooling(1, 1), nn.AdaptiveMaxPool2d(1)),
    Case("max 2³", (4, 16, 64, 64, 64), sdc.VolumetricMaxPooling(2, 2, 2, 2, 2, 2), nn.MaxPool3d(2)),
    Case("max 2³", (8, 8, 16, 16, 16), sdc.VolumetricMaxPooling(2, 2, 2, 2, 2, 2), nn.MaxPool3d(2)),
    Case(
        "max 3³, stride 2, pad 1",
        (4, 16, 32, 48, 48),
        sdc.VolumetricMaxPooling(3, 3, 3, 2, 2, 2, 1, 1, 1),
        nn.MaxPool3d(3, 2, 1),
    ),
    Case("max 2², NHWC", (16, 112, 112, 64), sdc.SpatialMaxPooling(2, 2, 2, 2, format="NHWC"), nn.MaxPool2d(2)),
    Case(
        "max 3², stride 2, pad 1, NHWC",
        (16, 56, 56, 64),
        sdc.SpatialMaxPooling(3, 3, 2, 2, 1, 1, format="NHWC"),
        nn.MaxPool2d(3, 2, 1),
    ),
    Case("max 2², NHWC", (16, 224, 224, 3), sdc.SpatialMaxPooling(2, 2, 2, 2, format="NHWC"), nn.MaxPool2d(2)),
    Case("average 2²", (16, 64, 112, 112), sdc.SpatialAveragePooling(2, 2, 2, 2), nn.AvgPool2d(2)),
    Case("adaptive average to 1²", (64, 512, 7, 7), sdc.SpatialAdaptiveAveragePooling(1, 1), nn.AdaptiveAvgPool2d(1)),
    Case(
        "convolution 3², 32 to 32",
        (8, 32, 64, 64),
        sdc.SpatialConvolution(32, 32, 3, 3, 1, 1, 1, 1),
        nn.Conv2d(32, 32, 3, 1, 1),
    ),
    Case(
        "convolution 3³, 8 to 8",
        (8, 8, 16, 16, 16),
        sdc.VolumetricConvolution(8, 8, 3, 3, 3, 1, 1, 1, 1, 1, 1),
        nn.Conv3d(8, 8, 3, 1, 1),
    ),
]


def measure(case: Case) -> dict[str, list[float]]:
    rng, last = np.random.default_rng(0), "NHWC" in case.name
    x = rng.standard_normal(case.shape, np.float32)
    slopes, room = rng.standard_normal(case.layer.forward(x).shape, np.float32), x.copy()
    view: Callable[[torch.Tensor], torch.Tensor] = (lambda own: own.movedim(-1, 1)) if last else (lambda own: own)
    tensor, tensor_slopes = view(torch.from_numpy(x)).requires_grad_(), view(torch.from_numpy(slopes))
    case.layer.set_weights([weight.detach().numpy() for weight in case.peer.parameters()])

    def ours() -> tuple[np.ndarray, np.ndarray]:
        return case.layer.forward(x), case.layer.backward(x, slopes)

    def theirs() -> tuple[torch.Tensor, torch.Tensor]:
        y = case.peer(tensor)
        return y, torch.autograd.grad(y, [tensor, *case.peer.parameters()], tensor_slopes)[0]

    for mine, expected in zip(ours(), theirs(), strict=True):
        torch.testing.assert_close(view(torch.from_numpy(mine)), expected, rtol=1e-4, atol=1e-5)
    return race.race({"ours": ours, "torch": theirs, "copy": lambda: np.copyto(room, x)})


def main(wanted: str = "") -> None:
    print(race.machine(), end="\n\n")
    print("| Layer | Input | Threads | Time | Speed over PyTorch | Time over a one-thread copy |\n" + "|---" * 6 + "|")
    for case in CASES:
        for threads in (1, 2) if wanted in case.name else ():
            sdc.set_num_threads(threads)
            torch.set_num_threads(threads)
            times = measure(case)
            ours, copy = statistics.median(times["ours"]), statistics.median(times["copy"])
            figures = f"{ours * 1e3:.3g} ms | {race.ratio(times['torch'], times['ours'])} | {ours / copy:.1f}×"
            print(f"| {case.name} | {' × '.join(map(str, case.shape))} | {threads} | {figures} |", flush=True)


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    main(*sys.argv[1:])
