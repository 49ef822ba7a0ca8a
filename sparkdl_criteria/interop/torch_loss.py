"""A criterion as a PyTorch loss. Only `as_torch_loss` imports this module."""

from typing import Any

import numpy as np
import torch
from torch.autograd.function import FunctionCtx, once_differentiable

from sparkdl_criteria.core.sequences import Sequences, values_of
from sparkdl_criteria.core.tables import leaves
from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion

_OWNER = "as_torch_loss"
# On a GPU, testing whether `grad_output` is 1 waits for the stream. Only a larger gradient repays that with a pass.
_MOST_SCALED_UNTESTED = 2**22


class TorchLoss(torch.nn.Module):
    """Called with input and target, it gives the loss as a scalar tensor."""

    def __init__(self, criterion: Criterion) -> None:
        super().__init__()
        self.criterion = checked_criterion(_OWNER, criterion)
        self.weights = torch.nn.ParameterList(
            torch.nn.Parameter(torch.from_numpy(parameter.value), requires_grad=not parameter.frozen)
            for parameter in criterion._parameters()
        )

    @torch.compiler.disable
    def forward(self, input: object, target: object = None) -> torch.Tensor:
        """Each may be a tensor, a jagged nested tensor of sequences, or a list of them for a table."""
        x, y = _Operand("input", input), _Operand("target", target)
        if not x.tensors or not all(tensor.is_floating_point() for tensor in x.tensors):
            raise TypeError(f"{_OWNER}: input is {input!r:.60}, expected tensors of floats")
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*x.tensors, *self.weights))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in y.tensors):
            raise ValueError(
                f"{_OWNER}: the target requires a gradient, which no criterion gives; pass target.detach()"
            )
        return _Function.apply(self, x, y, needs_grad, *x.tensors, *self.weights, *y.tensors)

    def extra_repr(self) -> str:
        """The criterion."""
        return repr(self.criterion)

    def _run(self, x: "_Operand", y: "_Operand", needs_grad: bool) -> tuple[float, list[torch.Tensor]]:
        """The loss, and if `needs_grad` the gradients of the inputs and then of the weights."""
        criterion = self.criterion
        if any(tensor.is_cuda for tensor in x.tensors):
            criterion._require_cuda_kernels(f"{_OWNER}: input is on a GPU", "pass it and the target with .cpu()")
        for parameter, tensor in zip(criterion._parameters(), self.weights, strict=True):
            # The two stop sharing memory when the module is copied or converted. PyTorch's values then win.
            if tensor.data_ptr() != parameter.value.ctypes.data:
                parameter._assign(parameter._checked(_as_array("a weight", tensor)))
        if not needs_grad:
            return criterion.forward(x.arrays, y.arrays), []
        criterion.zero_grad_parameters()
        loss, gradient = criterion.forward_backward(x.arrays, y.arrays)
        arrays = [*map(values_of, leaves(gradient)), *criterion.get_gradients()]
        return loss, list(map(_as_tensor, arrays))


class _Operand:
    """The input or the target: as arrays for the criterion, and the tensors whose memory those share."""

    def __init__(self, name: str, value: object) -> None:
        self.tensors: list[torch.Tensor] = []
        self.arrays = self._convert(name, value)

    def _convert(self, name: str, value: object) -> Any:
        if isinstance(value, list | tuple) and any(torch.is_tensor(leaf) for leaf in leaves(value)):
            return [self._convert(name, member) for member in value]
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout == torch.jagged:
            packed = value.contiguous()
            return Sequences(self._convert(name, packed.values()), packed.offsets().diff().cpu().numpy())
        self.tensors.append(value)
        return _as_array(name, value)


def _as_array(name: str, tensor: torch.Tensor) -> Any:
    """A NumPy view of a tensor on the CPU, or the detached tensor on a GPU. Half precision is copied to float32."""
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(
            f"{_OWNER}: {name} is a {'nested ' * tensor.is_nested}{tensor.layout} tensor on {tensor.device}, "
            "expected a dense or jagged one on the CPU or a CUDA device; convert it, as with .cpu() or .to_dense()"
        )
    tensor = tensor.detach()
    tensor = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
    return tensor if tensor.is_cuda else tensor.numpy()


def _as_tensor(array: "np.ndarray | torch.Tensor") -> torch.Tensor:
    return array if torch.is_tensor(array) else torch.from_numpy(np.require(array, requirements=["C", "W"]))


class _Function(torch.autograd.Function):
    """One fused pass gives loss and gradient. `backward` gives up its reference, which saves autograd a copy."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, module: TorchLoss, x: _Operand, y: _Operand, needs_grad: bool, *tensors: torch.Tensor
    ) -> torch.Tensor:
        loss, ctx.grads = module._run(x, y, needs_grad)
        ctx.module, ctx.operands = module, (x, y)
        ctx.save_for_backward(*tensors)
        dtype = torch.promote_types(tensors[0].dtype, torch.float32)
        return torch.tensor(loss, dtype=dtype, device="cpu").to(tensors[0].device, non_blocking=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad_output: torch.Tensor) -> tuple["torch.Tensor | None", ...]:
        tensors = ctx.saved_tensors  # PyTorch refuses if one was changed, or if the graph was not retained.
        grads, ctx.grads = ctx.grads or ctx.module._run(*ctx.operands, True)[1], []
        skips_test = grad_output.is_cuda and grads[0].numel() <= _MOST_SCALED_UNTESTED
        scaled = grads if not skips_test and grad_output == 1 else [grad.mul_(grad_output) for grad in grads]
        return *[None] * 4, *scaled, *[None] * (len(tensors) - len(scaled))
