"""Times the criteria that are one formula and that BigDL lacks: forward and backward in float32, beside PyTorch eager.

Usage: python benchmarks/formula_criteria.py --help
"""

import re
import statistics
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
import race
import torch
import typer
from torch.distributions import NegativeBinomial
from torch.nn import functional as F

import sparkdl_criteria as sdc
from sparkdl_criteria.core.tables import leaves, map_leaves

SHAPES = [(256, 17), (1001, 515), (8192, 1024)]
#: For the criteria whose work depends on the length of a row.
ROW_SHAPES = [*SHAPES, (65_536, 3), (50_000, 10), (20_000, 21), (10_000, 64), (10_000, 65), (4096, 128), (64, 50_257)]
QUANTILE_SHAPES = [(256, 1), (256, 3), (500_000, 1), (200_000, 3), (1_000_000, 9), (5000, 99)]
rng = np.random.default_rng(0)


class Case(NamedTuple):
    criterion: sdc.Criterion
    #: From a shape to an input and a target.
    batch: Callable[..., tuple[Any, Any]]
    peer: Callable[[Any, Any], torch.Tensor]
    shapes: list[tuple[int, int]] = SHAPES


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def counts(*shape: int) -> np.ndarray:
    return rng.poisson(2, shape).astype(np.float32)


def quantile(shape: tuple[int, int]) -> Case:
    levels = torch.arange(1, shape[1] + 1) / (shape[1] + 1)

    def peer(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        error = y[:, None] - x
        return (error * (levels - (error < 0).float())).mean()

    return Case(sdc.QuantileCriterion(levels.tolist()), lambda n, q: (normal(n, q), normal(n)), peer, [shape])


def tweedie(x: torch.Tensor, y: torch.Tensor, power: float = 1.3) -> torch.Tensor:
    a, b = 2 - power, 1 - power
    return (y**a / (a * b) - y * (b * x).exp() / b + (a * x).exp() / a).mean()


def negative_binomial(log_mean: torch.Tensor, log_dispersion: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    distribution = NegativeBinomial((-log_dispersion).exp(), logits=log_mean + log_dispersion, validate_args=False)
    return -distribution.log_prob(y).mean()


def distillation(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return 4 * F.kl_div(F.log_softmax(x / 2, 1), F.log_softmax(y / 2, 1), reduction="batchmean", log_target=True)


def cases() -> Iterator[Case]:
    def reals(*shape: int) -> tuple[Any, Any]:
        return normal(*shape), normal(*shape)

    def rates(*shape: int) -> tuple[Any, Any]:
        return normal(*shape), counts(*shape)

    yield Case(sdc.HuberCriterion(0.7), reals, lambda x, y: F.huber_loss(x, y, delta=0.7))
    yield from map(quantile, QUANTILE_SHAPES)
    yield Case(sdc.TweedieCriterion(1.3), rates, tweedie)
    yield Case(sdc.PoissonNLLCriterion(), rates, F.poisson_nll_loss)
    yield Case(sdc.NegativeBinomialCriterion(0.5), rates, lambda x, y: negative_binomial(x, torch.tensor(0.5).log(), y))
    yield Case(
        sdc.NegativeBinomialCriterion(),
        lambda *shape: (list(reals(*shape)), counts(*shape)),
        lambda x, y: negative_binomial(x[0], x[1], y),
    )
    yield Case(
        sdc.GaussianNLLCriterion(),
        lambda *shape: ([normal(*shape), np.exp(normal(*shape))], normal(*shape)),
        lambda x, y: F.gaussian_nll_loss(x[0], y, x[1]),
    )
    yield Case(
        sdc.GaussianNLLCriterion(log_variance=True),
        lambda *shape: (normal(*shape, 2), normal(*shape)),
        lambda x, y: F.gaussian_nll_loss(x[..., 0], y, x[..., 1].exp()),
    )
    yield Case(
        sdc.BPRCriterion(), lambda *shape: (list(reals(*shape)), None), lambda x, _: -F.logsigmoid(x[0] - x[1]).mean()
    )
    for p in (2, 1, 3):
        yield Case(
            sdc.TripletMarginCriterion(p=p),
            lambda *shape: (list(normal(3, *shape)), None),
            lambda x, _, p=p: F.triplet_margin_loss(*x, p=p),
            ROW_SHAPES if p == 2 else SHAPES[:2],
        )
    yield Case(sdc.DistillationCriterion(2), reals, distillation, ROW_SHAPES)


def sides(case: Case, shape: tuple[int, int]) -> dict[str, Callable[[], Any]]:
    """Each gives the loss and its gradients."""
    x, y = case.batch(*shape)
    tx, ty = map_leaves(lambda array: torch.from_numpy(array).requires_grad_(), x), map_leaves(torch.from_numpy, y)
    inputs = leaves(tx)
    return {
        "ours": lambda: case.criterion.forward_backward(x, y),
        "eager": lambda: (loss := case.peer(tx, ty), torch.autograd.grad(loss, inputs)),
    }


def are_equal(ours: Any, theirs: Any) -> bool:
    """A few of many millions of numbers may lie on the other side of a kink."""
    for mine, tensor in zip([ours[0], *leaves(ours[1])], [theirs[0], *theirs[1]], strict=True):
        other = tensor.detach().numpy()
        if np.mean(~np.isclose(mine, other, 1e-3, 1e-5 * np.abs(other).max())) > 1e-5:
            return False
    return True


def main(
    only: Annotated[str, typer.Option(help="A regular expression for a criterion and its shape.")] = "",
    threads: int = 1,
    rounds: int = 5,
) -> None:
    sdc.set_num_threads(threads)
    torch.set_num_threads(threads)
    print(race.machine())
    for case in cases():
        for shape in case.shapes:
            if not re.search(only, title := f"{case.criterion!r:.46} {shape[0]}x{shape[1]}"):
                continue
            calls = sides(case, shape)
            if not are_equal(calls["ours"](), calls["eager"]()):
                raise SystemExit(f"{title}: our result is not that of PyTorch")
            times = race.race(calls, rounds, 0.02, settle=0.01 * (threads > 1))
            milliseconds = 1e3 * statistics.median(times["ours"])
            print(f"{title:58} {milliseconds:8.3f} ms  {race.ratio(times['eager'], times['ours'])}", flush=True)


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    typer.run(main)
