"""What keeps the copies of a module equal across the workers of `fit`, and a continued run equal to an unbroken one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from sparkdl_criteria.core.collective import Collective
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.interop.module.call import as_array
from sparkdl_criteria.interop.module.state import EMBEDDINGS, OWNER
from sparkdl_criteria.layers.normalization import statistics


def warn_of_batch_dependence(module: torch.nn.Module) -> None:
    """Name the settings under which PyTorch's result for a row depends on the other rows of a call."""
    for path, part in module.named_modules():
        name = f"{OWNER}: {path or 'the module'}"
        if isinstance(part, _BatchNorm) and not part.track_running_stats:
            warn(f"{name} has track_running_stats=False, so predictions depend on the partitions; make it True")
        if isinstance(part, EMBEDDINGS) and (part.max_norm or part.scale_grad_by_freq):
            warn(
                f"{name} has max_norm or scale_grad_by_freq, which see only one worker's rows; use a LookupTable "
                "before the module, whose options see the whole batch"
            )


def trains_batch_norm(module: torch.nn.Module) -> bool:
    """Whether a call takes statistics over its rows."""
    return any(isinstance(part, _BatchNorm) and part.training for part in module.modules())


@contextlib.contextmanager
def seeded(keys: np.ndarray | None) -> Iterator[None]:
    """In the block, PyTorch's random numbers follow from the keys of the rows. They differ from epoch to epoch."""
    if keys is None:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.bitwise_xor.reduce(keys)))
        yield


@contextlib.contextmanager
def sparse_embeddings(module: torch.nn.Module) -> Iterator[None]:
    """In the block, embeddings give sparse gradients, so that workers send only the rows that they looked up.

    The update stays dense. Half of the weights of a small pretrained encoder are its embedding.
    """
    changed = [
        part
        for part in module.modules()
        if type(part) is torch.nn.Embedding
        and "weight" in part._parameters
        and not (part.sparse or part.scale_grad_by_freq)
    ]
    try:
        for part in changed:
            part.sparse = True
        yield
    finally:
        for part in changed:
            part.sparse = False


@contextlib.contextmanager
def equal_buffers(module: torch.nn.Module, collective: Collective) -> Iterator[None]:
    """After the block, all workers have the buffers of the first one that changed them. DDP does much the same."""

    def buffers() -> dict[str, torch.Tensor]:
        return {
            f"{path}.{name}".lstrip("."): tensor
            for path, part in module.named_modules()
            for name, tensor in part._buffers.items()
            if tensor is not None and tensor.layout == torch.strided and name not in part._non_persistent_buffers_set
            if not isinstance(part, _BatchNorm)
        }

    # Comparing is the only way to see a change through `.data`, which is how moving averages are often written.
    before = {name: tensor.clone() for name, tensor in buffers().items()}
    yield
    if not before:
        return
    after = buffers()
    changed = {
        name: tensor.numpy(force=True).copy()
        for name, tensor in after.items()
        if name in before and not tensor.equal(before[name])
    }
    messages = collective.all_gather(changed)
    for name in sorted({name for message in messages for name in message}):
        first, *others = (message[name] for message in messages if name in message)
        after[name].data = torch.tensor(first)
        if not all(np.array_equal(first, other, equal_nan=True) for other in others):
            warn(
                f"{OWNER}: the buffer {name} changes with each worker's own rows, and all get that of the first, so it "
                "depends on num_workers; use one worker, or compute it in a Layer with context.collective"
            )


class SynchronisedBatchNorm(TorchFunctionMode):
    """In the block, `torch.nn.functional.batch_norm` takes its statistics over the rows of all workers."""

    def __init__(self, collective: Collective, weights: np.ndarray | None) -> None:
        """`weights` says how often each row of the call counts."""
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
