"""Forward and backward of one case on each side, from arrays that every side already holds."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

import sparkdl_criteria as sdc

SMALL, MEDIUM, LARGE = "small", "medium", "large"
OURS, EAGER, OTHER_LAYOUT, COMPILED, JAX = "ours", "eager", "other layout", "compiled", "JAX"
#: Gives the value and the gradients.
Call = Callable[[], list[Any]]


class Sides(NamedTuple):
    #: How to make each side's call, since that may compile.
    calls: dict[str, Callable[[], Call]]
    #: What must be read plus what must be written.
    bytes: int


class Case(NamedTuple):
    group: str
    name: str
    size: str
    shape: tuple[int, ...]
    sides: Callable[[], Sides]


def _compiled(function: Any) -> Any:
    torch.compiler.reset()  # Else it gives up on a function that it has seen with a few other shapes.
    return torch.compile(function, dynamic=False)


def _jitted(function: Any, *arrays: Any) -> Call:
    jitted, given = jax.jit(function), jax.device_put(arrays)
    return lambda: jax.block_until_ready(jitted(*given))


def loss_case(
    name: str, size: str, shape: tuple[int, ...], criterion: sdc.Criterion, batch: Any, peer: Any, in_jax: Any
) -> Case:
    def sides() -> Sides:
        x, y = batch()
        tx, ty = jax.tree.map(lambda a: torch.from_numpy(a).requires_grad_(), x), jax.tree.map(torch.from_numpy, y)
        leaves = jax.tree.leaves(tx)

        def in_torch(function: Any) -> Call:
            return lambda: [loss := function(tx, ty), torch.autograd.grad(loss, leaves)]

        calls = {
            OURS: lambda: lambda: criterion.forward_backward(x, y),
            EAGER: lambda: in_torch(peer),
            COMPILED: lambda: in_torch(_compiled(lambda x, y: peer(x, y))),
            JAX: lambda: _jitted(jax.value_and_grad(in_jax), x, y),
        }
        return Sides(calls, sum(a.nbytes for a in jax.tree.leaves([x, x, y])))

    return Case("criteria", name, size, shape, sides)


def layer_case(
    group: str, name: str, size: str, shape: tuple[int, ...], layer: sdc.Layer, peer: torch.nn.Module, in_jax: Any
) -> Case:
    def sides() -> Sides:
        rng, weights = np.random.default_rng(0), [t.detach().numpy() for t in peer.parameters()]
        layer.set_weights(weights)
        x, last = rng.standard_normal(shape, np.float32), "NHWC" in name
        grad_output = rng.standard_normal(layer.forward(x).shape, np.float32)

        def in_torch(module: Any, other_layout: bool = False) -> Call:
            """PyTorch's channels are always the second axis, wherever they lie in memory."""
            given = [torch.from_numpy(t).movedim(-1, 1) if last else torch.from_numpy(t) for t in (x, grad_output)]
            if other_layout:
                given = [t.contiguous() if last else t.movedim(1, -1).contiguous().movedim(-1, 1) for t in given]
            leaves = [given[0].requires_grad_(), *module.parameters()]

            def call() -> list[Any]:
                results = [y := module(given[0]), torch.autograd.grad(y, leaves, given[1])[0]]
                return [t.movedim(1, -1) for t in results] if last else results

            return call

        def forward_backward(x: Any, weights: Any, grad_output: Any) -> Any:
            y, vjp = jax.vjp(in_jax, x, weights)
            return y, *vjp(grad_output)

        calls = {
            OURS: lambda: lambda: [layer.forward(x), layer.backward(x, grad_output)],
            EAGER: lambda: in_torch(peer),
        }
        if len(shape) > 3:
            calls[OTHER_LAYOUT] = lambda: in_torch(copy.deepcopy(peer), other_layout=True)
        if not isinstance(layer, sdc.LSTM | sdc.GRU):  # torch.compile leaves those to eager mode.
            calls[COMPILED] = lambda: in_torch(_compiled(peer))
        if in_jax:
            calls[JAX] = lambda: _jitted(forward_backward, x, weights, grad_output)
        return Sides(calls, 2 * (x.nbytes + grad_output.nbytes))

    return Case(group, name, size, shape, sides)


def are_equal(ours: list[Any], peer: Call) -> bool:
    """A few of many millions of numbers may lie on the other side of a kink or a tie."""
    try:
        theirs = peer()
    except RuntimeError as error:  # torch.compile asks for 64 GB in one case.
        print(str(error).splitlines()[0])
        return False
    for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=False):
        other = np.asarray(other.detach() if torch.is_tensor(other) else other)
        wrong = ~np.isclose(mine, other, 1e-3, 1e-5 * np.abs(other).max())
        if np.shape(mine) != other.shape or wrong.mean() > 1e-5:
            return False
    return True
