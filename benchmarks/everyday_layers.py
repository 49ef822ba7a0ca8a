"""Reductions, table layers, activations, normalisations and upsampling beside eager PyTorch.

Usage: python benchmarks/everyday_layers.py [--threads N] [--rounds N] [a part of a name ...]

Forward and backward, in float32, through the public API. Both sides must give contiguous results that share no memory
with their arguments, so PyTorch copies where it would return a view. With `--rounds 0` results are only compared.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import race
import torch
from torch.nn import functional

import sparkdl_criteria as sdc

Shape = tuple[int, ...]
#: A call that returns the output and the gradients.
Side = Callable[[], list[Any]]

#: A small shape, one of odd sizes, and one that does not fit the cache.
ROWS = (256, 17), (1001, 515), (16_384, 1024)
STEPS = (16, 15, 17), (67, 101, 77), (256, 256, 256)
IMAGES = (4, 4, 17, 16), (8, 31, 29, 29), (16, 64, 64, 64)
VOLUMES = (2, 2, 7, 9, 8), (3, 7, 13, 15, 15), (4, 16, 32, 32, 32)


class Case(NamedTuple):
    name: str
    #: Given the shape of the input.
    layer: Callable[[Shape], sdc.Layer]
    #: A function of the inputs and the weights. `Sequences` are their offsets and their values.
    peer: Callable[..., torch.Tensor]
    shapes: tuple[Shape, ...]
    #: Given an array of that shape, the input.
    input: Callable[[np.ndarray], Any] = lambda x: x


def pair(x: np.ndarray) -> list[np.ndarray]:
    return [x, x[::-1].copy()]


def ragged(x: np.ndarray) -> sdc.Sequences:
    return sdc.Sequences.from_padded(x, np.random.default_rng(0).integers(1, x.shape[1] + 1, len(x)))


def segment_reduce(reduction: str) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    return lambda offsets, x: torch.segment_reduce(x, reduction, offsets=offsets, unsafe=True)


def causal(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.conv1d(functional.pad(x.mT, (4, 0)), weight.unflatten(1, (3, -1)).mT, bias, dilation=2).mT


def doubled(x: torch.Tensor, mode: str = "nearest") -> torch.Tensor:
    return functional.interpolate(x, scale_factor=2, mode=mode)


def channels_last(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda x: function(x.movedim(-1, 1)).movedim(1, -1)


CASES = [
    Case("`Mean(2)`", lambda _: sdc.Mean(2), lambda x: x.mean(1), STEPS),
    Case("`Mean(-1)`", lambda _: sdc.Mean(-1), lambda x: x.mean(-1), ROWS),
    Case("`Sum(2)`", lambda _: sdc.Sum(2), lambda x: x.sum(1), STEPS),
    Case("`Max(2)`", lambda _: sdc.Max(2), lambda x: x.max(1).values, STEPS),
    Case("`Max(-1)`", lambda _: sdc.Max(-1), lambda x: x.max(-1).values, ROWS),
    Case("`Select(2, -1)`", lambda _: sdc.Select(2, -1), lambda x: x[:, -1], STEPS),
    Case("`Mean(2)` of `Sequences`", lambda _: sdc.Mean(2), segment_reduce("mean"), STEPS, ragged),
    Case("`Max(2)` of `Sequences`", lambda _: sdc.Max(2), segment_reduce("max"), STEPS, ragged),
    Case("`Select(2, -1)` of `Sequences`", lambda _: sdc.Select(2, -1),
         lambda offsets, x: x.index_select(0, offsets[1:] - 1), STEPS, ragged),
    Case("`Narrow(2, 2, -1)`", lambda _: sdc.Narrow(2, 2, -1), lambda x: x[:, 1:], ROWS),
    Case("`RepeatOverTime`", lambda _: sdc.RepeatOverTime(), lambda x, steps: x[:, None].expand(-1, steps.shape[1], -1),
         STEPS, lambda x: [x[:, 0].copy(), x]),
    Case("`TemporalConvolution`, causal, 3 steps 2 apart",
         lambda shape: sdc.TemporalConvolution(shape[2], shape[2], 3, causal=True, dilation=2), causal,
         (*STEPS[:2], (256, 256, 64))),
    Case("`SelectTable`", lambda _: sdc.SelectTable(1), lambda a, b: a.view(a.shape), ROWS, pair),
    Case("`CMulTable`", lambda _: sdc.CMulTable(), torch.mul, ROWS, pair),
    Case("`CSubTable`", lambda _: sdc.CSubTable(), torch.sub, ROWS, pair),
    Case("`DotProduct`", lambda _: sdc.DotProduct(), torch.linalg.vecdot, ROWS, pair),
    Case("`CosineDistance`", lambda _: sdc.CosineDistance(), functional.cosine_similarity, ROWS, pair),
    Case("`SoftMax`", lambda _: sdc.SoftMax(), lambda x: x.softmax(1), ROWS),
    Case("`SoftMax` of images", lambda _: sdc.SoftMax(), lambda x: x.softmax(1), IMAGES),
    Case("`SoftPlus`", lambda _: sdc.SoftPlus(), functional.softplus, ROWS),
    Case("`Exp`", lambda _: sdc.Exp(), torch.exp, ROWS),
    Case("`Log`", lambda _: sdc.Log(), torch.log, ROWS, np.exp),
    Case("`LeakyReLU`", lambda _: sdc.LeakyReLU(), functional.leaky_relu, ROWS),
    Case("`ELU`", lambda _: sdc.ELU(), functional.elu, ROWS),
    Case("`GELU`", lambda _: sdc.GELU(), functional.gelu, ROWS),
    Case("`Squeeze`", lambda _: sdc.Squeeze(2), lambda x: x.squeeze(1), ROWS, lambda x: x[:, None]),
    Case("`Unsqueeze`", lambda _: sdc.Unsqueeze(2), lambda x: x.unsqueeze(1), ROWS),
    Case("`Transpose([(2, 3)])`", lambda _: sdc.Transpose([(2, 3)]), lambda x: x.mT, STEPS),
    Case("`Normalize(2)`", lambda _: sdc.Normalize(2), functional.normalize, ROWS),
    Case("`Normalize(2)` of images", lambda _: sdc.Normalize(2), functional.normalize, IMAGES),
    Case("`Normalize(3)`", lambda _: sdc.Normalize(3), lambda x: functional.normalize(x, 3), ROWS),
    Case("`LayerNormalization`", lambda shape: sdc.LayerNormalization(shape[1]),
         lambda x, *weights: functional.layer_norm(x, x.shape[1:], *weights, 1e-6), ROWS),
    Case("`UpSampling1D`", lambda _: sdc.UpSampling1D(2), lambda x: x.repeat_interleave(2, 1), STEPS),
    Case("`UpSampling2D`", lambda _: sdc.UpSampling2D([2, 2]), doubled, IMAGES),
    Case("`UpSampling2D`, NHWC", lambda _: sdc.UpSampling2D([2, 2], "NHWC"), channels_last(doubled), IMAGES),
    Case("`UpSampling3D`", lambda _: sdc.UpSampling3D([2, 2, 2]), doubled, VOLUMES),
    Case("`ResizeBilinear`", lambda shape: sdc.ResizeBilinear(2 * shape[2], 2 * shape[3], half_pixel=True),
         lambda x: doubled(x, "bilinear"), IMAGES),
    Case("`ResizeBilinear`, NHWC",
         lambda shape: sdc.ResizeBilinear(2 * shape[1], 2 * shape[2], False, "NHWC", half_pixel=True),
         channels_last(lambda x: doubled(x, "bilinear")), IMAGES),
]  # fmt: skip


def arrays_of(x: np.ndarray | sdc.Sequences | list[np.ndarray]) -> list[np.ndarray]:
    return x if isinstance(x, list) else [x.values if isinstance(x, sdc.Sequences) else x]


def sides(case: Case, shape: Shape) -> dict[str, Side]:
    rng, layer = np.random.default_rng(0), case.layer(shape)
    x = case.input(rng.standard_normal(shape, np.float32))
    grad_output = rng.standard_normal(layer.forward(x).shape, np.float32)
    arrays = [*arrays_of(x), *layer.get_weights()]
    offsets = [torch.tensor(np.cumsum([0, *x.lengths]))] if isinstance(x, sdc.Sequences) else []
    leaves, grad_tensor = [torch.from_numpy(array).requires_grad_() for array in arrays], torch.from_numpy(grad_output)

    def ours() -> list[Any]:
        return [layer.forward(x), layer.backward(x, grad_output)]

    def with_views() -> list[torch.Tensor]:
        y = case.peer(*offsets, *leaves)
        return [y.detach(), *torch.autograd.grad(y, leaves, grad_tensor, materialize_grads=True)]

    given = {tensor.untyped_storage().data_ptr() for tensor in (*leaves, grad_tensor)}
    are_views = [y.untyped_storage().data_ptr() in given or not y.is_contiguous() for y in with_views()]

    def theirs() -> list[torch.Tensor]:
        results = zip(with_views(), are_views, strict=True)
        return [y.clone(memory_format=torch.contiguous_format) if is_view else y for y, is_view in results]

    y, grads = ours()
    for mine, other in zip([y, *arrays_of(grads), *layer.get_gradients()], theirs(), strict=True):
        assert mine.shape == other.shape, case.name
        assert np.allclose(mine, other.numpy(), 1e-4, 1e-4 * other.abs().max().item()), case.name
    return {"ours": ours, "theirs": theirs}


def speedup(case: Case, shape: Shape, rounds: int) -> str:
    calls = sides(case, shape)
    if not rounds:
        return "equal"
    times = race.race(calls, rounds, seconds=0.015, settle=0.015)
    ratio = statistics.median(theirs / ours for ours, theirs in zip(times["ours"], times["theirs"], strict=True))
    return f"{statistics.median(times['ours']) * 1e3:.3g} ms, {ratio:.2f}×"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    race.restart_with_fair_allocator()
    sdc.set_num_threads(options.threads)
    torch.set_num_threads(options.threads)
    print(f"{race.machine()}; {options.threads} threads\n\n| Layer | Small | Odd | Large |\n|---|---|---|---|")
    for case in CASES:
        if not options.names or any(name in case.name for name in options.names):
            cells = (speedup(case, shape, options.rounds) for shape in case.shapes)
            print(f"| {case.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
