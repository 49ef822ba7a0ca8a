"""PyTorch's batch norm over the rows of all workers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from sparkdl_criteria.core.collective import Collective, Message
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.interop.module.call import OutOfStep, as_array, forward_replaced
from sparkdl_criteria.interop.module.state import OWNER
from sparkdl_criteria.layers.normalization import statistics

_COUNTS_PADDING = (
    f"{OWNER}: the rows differ in length and the module's batch norm counts their padding, so results depend on the "
    "batches and workers; use LayerNorm in it, or sdc.BatchNormalization beside it, which leaves padding out"
)
_NEEDS_PADDING = (
    f"{OWNER}: batch norm needs all rows in one call, so they are padded, which changes this module's results; use "
    "LayerNorm in it or sdc.BatchNormalization beside it, or let forward take and heed an attention_mask"
)


def in_training(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The parts that take statistics over the rows of a call."""
    return [part for part in module.modules() if isinstance(part, _BatchNorm) and part.training]


@contextlib.contextmanager
def warning_of_padding(norms: list[torch.nn.Module], rows: int, may_pad: bool) -> Iterator[None]:
    """For a call on so many padded rows. A batch norm after the pooling of a module that `may_pad` is exact."""
    sees_steps = []
    with contextlib.ExitStack() as hooks:
        for part in norms:
            hook = part.register_forward_hook(lambda _, __, y: sees_steps.append(y.ndim > 2 or len(y) != rows))
            hooks.callback(hook.remove)
        yield
    if any(sees_steps) or not may_pad:
        warn(_COUNTS_PADDING if any(sees_steps) else _NEEDS_PADDING)


def synchronised(
    norms: list[torch.nn.Module], collective: Collective, weights: np.ndarray | None
) -> contextlib.AbstractContextManager[None]:
    """In the block these parts see the rows of all workers. `weights` says how often each row of the call counts."""

    def forward(part: torch.nn.Module, *args: object, **kwargs: object) -> object:
        with _Synchronised(_Numbered(collective, norms.index(part)), weights):
            return type(part).forward(part, *args, **kwargs)

    return forward_replaced(norms, forward)


def finish(collective: Collective) -> None:
    """End a call, so that a worker which has run more batch norms than the others notices it."""
    _Numbered(collective, -1).all_gather({})


class _Numbered:
    """The collective of one batch norm, which checks that all workers are at the same one.

    While it waits, other virtual workers use the process's random generator, so it keeps the state of that.
    """

    def __init__(self, collective: Collective, number: int) -> None:
        self.rank, self.size, self._collective, self._number = collective.rank, collective.size, collective, number

    def all_reduce(self, vector: np.ndarray) -> None:
        with torch.random.fork_rng(devices=[]):
            self._collective.all_reduce(vector)

    def all_gather(self, message: Message) -> list[Message]:
        with torch.random.fork_rng(devices=[]):
            messages = self._collective.all_gather(message | {"number": np.array(self._number)})
        if any(other["number"] != self._number for other in messages):
            raise OutOfStep(
                f"{OWNER}: the workers ran different batch norms, as happens in a branch that depends on the rows or "
                "on chance; use LayerNorm there, or train with num_workers=1"
            )
        return messages


class _Synchronised(TorchFunctionMode):
    """In the block, `torch.nn.functional.batch_norm` takes its statistics over the rows of all workers."""

    def __init__(self, collective: Collective, weights: np.ndarray | None) -> None:
        super().__init__()
        self._collective, self._weights = collective, weights

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return (self._batch_norm if function is torch.nn.functional.batch_norm else function)(*args, **kwargs or {})

    def _batch_norm(
        self,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        if not training:
            return torch.nn.functional.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
        for tensor in (running_mean, running_var, weight, bias):
            if tensor is not None and tensor.shape != input.shape[1:2]:
                raise ValueError(f"batch_norm got the shape {tuple(input.shape)}, expected {len(tensor)} channels")
        weights = self._weights
        if weights is not None:  # The module may have folded another axis into that of the rows.
            if len(input) % len(weights):
                raise ValueError(
                    f"{OWNER}: a batch norm gets {len(input)} samples for {len(weights)} rows, so their weights are "
                    "unknown; leave weight_col out"
                )
            weights = np.repeat(weights, len(input) // len(weights))
        y, found = _BatchNormFunction.apply(input, weight, bias, eps, weights, self._collective)
        if running_mean is not None and running_var is not None:
            found.update_running(running_mean.numpy(), running_var.numpy(), momentum)
        return y


class _BatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        eps: float,
        weights: np.ndarray | None,
        collective: Collective,
    ) -> tuple[torch.Tensor, statistics.Statistics]:
        affine = [None if tensor is None else as_array(tensor) for tensor in (weight, bias)]
        y, ctx.found = statistics.training_forward(_planes(x), affine[0], affine[1], eps, weights, collective)
        ctx.settings = affine[0], eps, weights, collective
        ctx.save_for_backward(x)
        return torch.from_numpy(y.reshape(x.shape)), ctx.found

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad_output: torch.Tensor, _: None) -> tuple[torch.Tensor | None, ...]:
        (x,), needed, (weight, eps, weights, collective) = ctx.saved_tensors, ctx.needs_input_grad, ctx.settings
        arrays = _planes(x), _planes(grad_output)
        grads = statistics.training_backward(*arrays, ctx.found, weight, eps, weights, collective, needed[0])
        input, weight, bias = (
            torch.from_numpy(grad).to(x.dtype) if wanted else None for grad, wanted in zip(grads, needed, strict=False)
        )
        return input if input is None else input.reshape(x.shape), weight, bias, None, None, None


def _planes(tensor: torch.Tensor) -> np.ndarray:
    return as_array(tensor).reshape(*tensor.shape[:2], tensor.shape[2:].numel())
