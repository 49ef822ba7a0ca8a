"""A backward pass for `torch.nn.Linear` that leaves out the rows whose gradient is 0.

Those are the padded steps, and in the last block of a classifier all steps but the one that it reads. The two matrix
products of this pass are half of a transformer's training step.
"""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch.autograd.function import FunctionCtx

# With fewer weights, finding and gathering the rows costs more than their products.
_MIN_WEIGHTS = 1 << 16


@contextlib.contextmanager
def skipping_zero_rows(module: torch.nn.Module) -> Iterator[None]:
    """The large linear layers use that pass in the block. Checkpointed activations need it around `backward` too."""
    changed = [
        part
        for part in module.modules()
        if type(part) is torch.nn.Linear
        and part.in_features * part.out_features >= _MIN_WEIGHTS
        and "forward" not in vars(part)
    ]
    try:
        for part in changed:
            vars(part)["forward"] = functools.partial(_forward, part)
        yield
    finally:
        for part in changed:
            del vars(part)["forward"]


def _forward(part: torch.nn.Linear, input: torch.Tensor) -> torch.Tensor:
    is_special = torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling() or input.is_nested
    return (torch.nn.functional.linear if is_special or input.ndim < 3 else _Linear.apply)(
        input, part.weight, part.bias
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        # Detached, because autograd refuses an in-place activation on a view that a Function returns.
        return torch.nn.functional.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: FunctionCtx, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), (of_input, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad_output.reshape(-1, len(weight))
        # A second derivative depends on the rows of zeros too.
        kept = None if torch.is_grad_enabled() else _nonzero_rows(grad.detach().numpy())

        def taken(matrix: torch.Tensor) -> torch.Tensor:
            return matrix if kept is None else matrix.index_select(0, kept)

        rows, grad = len(grad), taken(grad)
        grad_input = grad @ weight if of_input else None
        if grad_input is not None and kept is not None:
            grad_input = grad.new_zeros(rows, weight.shape[1]).index_copy_(0, kept, grad_input)
        return (
            None if grad_input is None else grad_input.reshape(*grad_output.shape[:-1], weight.shape[1]),
            grad.T @ taken(x.reshape(rows, weight.shape[1])) if of_weight else None,
            grad.sum(0) if of_bias else None,
        )


def _nonzero_rows(matrix: np.ndarray) -> torch.Tensor | None:
    """Their indices, or None if so few rows are 0 that copying the others would gain nothing."""
    is_kept = matrix[:, 0] != 0
    is_kept[~is_kept] = matrix[~is_kept].any(axis=1)
    return torch.from_numpy(np.flatnonzero(is_kept)) if 20 * is_kept.sum() < 19 * len(matrix) else None
