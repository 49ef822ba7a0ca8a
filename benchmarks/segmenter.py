"""A training step of the segmenter's network, beside the same in PyTorch in its faster memory layout.

Usage: python benchmarks/segmenter.py
"""

import statistics

import numpy as np
import race
import torch
from torch.nn import functional as F

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.segmenter import network

CLASSES = 3
#: The batch, and the width of the network.
CASES = [((4, 1, 32, 32), 16), ((32, 1, 32, 32), 16), ((4, 1, 16, 16, 16), 8), ((32, 1, 16, 16, 16), 8)]


def peer_loss(x: torch.Tensor, y: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    convolve, pool, unpool = (getattr(F, f"{name}{x.ndim - 2}d") for name in ("conv", "max_pool", "max_unpool"))

    def layer(k: int, given: torch.Tensor) -> torch.Tensor:
        return convolve(given, weights[2 * k], weights[2 * k + 1], padding=weights[2 * k].shape[-1] // 2)

    fine = layer(0, x).relu()
    coarse, indices = pool(fine, 2, return_indices=True)
    return F.cross_entropy(layer(4, layer(3, fine + unpool(layer(2, layer(1, coarse).relu()), indices, 2)).relu()), y)


def measure(shape: tuple[int, ...], width: int) -> dict[str, list[float]]:
    rng, rank = np.random.default_rng(0), len(shape) - 2
    x, y = rng.standard_normal(shape, np.float32), rng.integers(CLASSES, size=(shape[0], *shape[2:]))
    model, optimizer = network.new_model(rank, shape[1], CLASSES, width, 0), sdc.Adam()
    criterion = (sdc.SpatialCrossEntropyCriterion if rank == 2 else sdc.VolumetricCrossEntropyCriterion)(index_base=0)

    def ours() -> float:
        model.zero_grad_parameters()
        loss, gradient = criterion.forward_backward(model.forward(x), y)
        model.backward(x, gradient)
        optimizer.step(model)
        return loss

    def in_pytorch(layout: torch.memory_format) -> object:
        arrays = [torch.tensor(array[0] if array.ndim > rank + 2 else array) for array in (x, *model.get_weights())]
        given, *weights = (tensor.to(memory_format=layout) if tensor.ndim > 1 else tensor for tensor in arrays)
        peer_optimizer = torch.optim.Adam([tensor.requires_grad_() for tensor in weights], fused=True)

        def step() -> float:
            peer_optimizer.zero_grad()
            (loss := peer_loss(given, torch.from_numpy(y), weights)).backward()
            peer_optimizer.step()
            return loss.item()

        return step

    last = torch.channels_last if rank == 2 else torch.channels_last_3d
    sides = {"first": in_pytorch(torch.contiguous_format), "last": in_pytorch(last), "ours": ours}
    losses = [[side() for _ in range(3)] for side in sides.values()]
    np.testing.assert_allclose(losses[:2], [losses[2]] * 2, 1e-4)
    return race.race(sides, rounds=5)


def main() -> None:
    print(f"{race.machine()}\n\n| Batch | Threads | Time | Speed over PyTorch |\n|---|---|---|---|")
    for shape, width in CASES:
        for threads in (1, 2):
            sdc.set_num_threads(threads)
            torch.set_num_threads(threads)
            times = measure(shape, width)
            ours, theirs = times.pop("ours"), min(times.values(), key=statistics.median)
            figures = f"{1e3 * statistics.median(ours):.3g} ms | {race.ratio(theirs, ours)}"
            print(f"| {' × '.join(map(str, shape))} | {threads} | {figures} |", flush=True)


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    main()
