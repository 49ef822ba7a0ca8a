"""A faster backward pass for `torch.nn.Linear`, which saves an eighth of a small transformer's backward time in `fit`.

It leaves out the rows whose gradient is 0: the padded steps, and in the last block of a classifier all steps but the
one that it reads. The gradient of a weight is one product for all groups of a batch.
"""

import contextlib

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from sparkdl_criteria.interop.module.call import forward_replaced

# With fewer weights, finding and gathering the rows costs more than their products.
_MIN_WEIGHTS = 1 << 16


class FasterLinear:
    """Serves one forward pass and its backward pass."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        #: During `backward`, for each weight the pairs of a gradient and an input whose products it still lacks.
        self.pending: dict[Tensor, list[tuple[Tensor, Tensor]]] | None = None

    def in_place(self) -> contextlib.AbstractContextManager[None]:
        """The large linear layers of the module use this pass in the block."""
        changed = [
            part
            for part in self._module.modules()
            if type(part) is nn.Linear
            and part.in_features * part.out_features >= _MIN_WEIGHTS
            and "forward" not in vars(part)
        ]
        return forward_replaced(changed, self._linear)

    def backward(self, outputs: list[Tensor], grads: list[Tensor]) -> None:
        """`torch.autograd.backward`."""
        pending: dict[Tensor, list[tuple[Tensor, Tensor]]] = {}
        self.pending = pending
        try:
            torch.autograd.backward(outputs, grads)
        finally:
            self.pending = None
        while pending:
            weight, pairs = pending.popitem()
            grad, x = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*pairs, strict=True))
            weight.grad = grad.T @ x if weight.grad is None else (grad.T @ x).add_(weight.grad)

    def _linear(self, part: nn.Linear, input: Tensor) -> Tensor:
        if input.ndim < 3 or not _is_plain(input):
            return nn.Linear.forward(part, input)
        return _Linear.apply(input, part.weight, part.bias, self)


def _is_plain(tensor: Tensor) -> bool:
    """Whether NumPy can view it, which it cannot under autocast, `torch.compile` or `torch.func`."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
        or tensor.is_nested
        or tensor.layout != torch.strided
        or tensor.dtype not in (torch.float32, torch.float64)
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, weight: Tensor, bias: Tensor | None, owner: FasterLinear) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        # A computed weight, or one with hooks, needs its gradient to pass through autograd.
        is_plain = weight.is_leaf and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
        ctx.owner, ctx.parameter = owner, weight if is_plain else None
        # Detached, because autograd refuses an in-place activation on a view that a Function returns.
        return nn.functional.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: FunctionCtx, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_input, of_weight, of_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad, features = grad_output.reshape(-1, len(weight)), weight.shape[1]
        # A second derivative depends on the rows of zeros too.
        rows, kept = len(grad), None if torch.is_grad_enabled() else _nonzero_rows(grad.detach().numpy())
        grad, grad_input, grad_weight = _taken(grad, kept), None, None
        if of_input:
            grad_input = grad @ weight
            if kept is not None:
                grad_input = grad.new_zeros(rows, features).index_copy_(0, kept, grad_input)
            grad_input = grad_input.reshape(*grad_output.shape[:-1], features)
        if of_weight:
            x = _taken(x.reshape(rows, features), kept)
            if ctx.parameter is None or ctx.owner.pending is None:
                grad_weight = grad.T @ x
            else:
                ctx.owner.pending.setdefault(ctx.parameter, []).append((grad.detach(), x.detach()))
        return grad_input, grad_weight, grad.sum(0) if of_bias else None, None


def _nonzero_rows(matrix: np.ndarray) -> Tensor | None:
    """Their indices, or None if so few rows are 0 that copying the others would gain nothing."""
    is_kept = matrix[:, 0] != 0
    is_kept[~is_kept] = matrix[~is_kept].any(axis=1)
    return torch.from_numpy(np.flatnonzero(is_kept)) if 20 * is_kept.sum() < 19 * len(matrix) else None


def _taken(matrix: Tensor, rows: Tensor | None) -> Tensor:
    return matrix if rows is None else matrix.index_select(0, rows)
