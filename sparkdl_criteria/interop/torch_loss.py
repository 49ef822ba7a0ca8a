"""A criterion as a PyTorch loss. Only `as_torch_loss` imports this module."""

from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from sparkdl_criteria.core.sequences import Sequences, values_of
from sparkdl_criteria.core.tables import leaves
from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion

_OWNER = "as_torch_loss"


class TorchLoss(torch.nn.Module):
    """Called with input and target, it gives the loss as a tensor without axes."""

    def __init__(self, criterion: Criterion) -> None:
        super().__init__()
        self.criterion = checked_criterion(_OWNER, criterion)
        self.weights = torch.nn.ParameterList(torch.from_numpy(own.value) for own in criterion._parameters())

    @torch.compiler.disable
    def forward(self, input: Any, target: Any = None) -> torch.Tensor:
        """Each may be a tensor, a jagged nested tensor of sequences, or a list of them for a table."""
        x, y = _Side("input", input), _Side("target", target)
        if not x.tensors or not all(own.is_floating_point() for own in x.tensors):
            raise TypeError(f"{_OWNER}: input is {input!r:.60}, expected tensors of floats")
        wanted = torch.is_grad_enabled() and any(own.requires_grad for own in (*x.tensors, *self.weights))
        if torch.is_grad_enabled() and any(own.requires_grad for own in y.tensors):
            raise ValueError(
                f"{_OWNER}: the target requires a gradient, which no criterion gives; pass target.detach()"
            )
        return _Function.apply(self, x, y, wanted, *x.tensors, *self.weights, *y.tensors)

    def extra_repr(self) -> str:
        """The criterion."""
        return repr(self.criterion)

    def _run(self, x: "_Side", y: "_Side", wanted: bool) -> tuple[float, list[torch.Tensor]]:
        """The loss, and if `wanted` the gradients of the inputs and then of the weights."""
        criterion = self.criterion
        if any(own.is_cuda for own in x.tensors):
            criterion._require_cuda_kernels(f"{_OWNER}: input is on a GPU", "pass it and the target with .cpu()")
        for parameter, tensor in zip(criterion._parameters(), self.weights, strict=True):
            # They part when the module is copied or converted, and then PyTorch's are the ones that count.
            if tensor.data_ptr() != parameter.value.ctypes.data:
                parameter.assign(parameter.checked(_array("a weight", tensor)))
        if not wanted:
            return criterion.forward(x.arrays, y.arrays), []
        criterion.zero_grad_parameters()
        loss, gradient = criterion.forward_backward(x.arrays, y.arrays)
        arrays = [*map(values_of, leaves(gradient)), *criterion.get_gradients()]
        return loss, list(map(_tensor, arrays))


class _Side:
    """The input or the target: as arrays for the criterion, and the tensors whose memory those share."""

    def __init__(self, name: str, value: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.arrays = self._convert(name, value)

    def _convert(self, name: str, value: Any) -> Any:
        if isinstance(value, list | tuple) and any(torch.is_tensor(own) for own in leaves(value)):
            return [self._convert(name, member) for member in value]
        if not torch.is_tensor(value):
            return value
        if value.layout == torch.jagged:
            packed: Any = value.contiguous()
            return Sequences(self._convert(name, packed.values()), packed.offsets().diff().cpu().numpy())
        self.tensors.append(value)
        return _array(name, value)


def _array(name: str, tensor: torch.Tensor) -> Any:
    """A tensor on a GPU stays one."""
    if tensor.device.type not in ("cpu", "cuda") or tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(
            f"{_OWNER}: {name} is a {'nested ' * tensor.is_nested}{tensor.layout} tensor on {tensor.device}, "
            "expected a dense or jagged one on the CPU or a CUDA device; convert it, as with .cpu() or .to_dense()"
        )
    tensor = tensor.detach()
    tensor = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
    return tensor if tensor.is_cuda else tensor.numpy()


def _tensor(array: Any) -> torch.Tensor:
    return array if torch.is_tensor(array) else torch.from_numpy(np.require(array, requirements=["C", "W"]))


class _Function(torch.autograd.Function):
    """One fused pass gives loss and gradient. `backward` hands the gradient over, so that nobody has to copy it."""

    @staticmethod
    def forward(context: Any, module: TorchLoss, x: _Side, y: _Side, wanted: bool, *tensors: torch.Tensor) -> Any:
        loss, context.gradients = module._run(x, y, wanted)
        context.module, context.sides = module, (x, y)
        context.save_for_backward(*tensors)
        dtype = torch.promote_types(tensors[0].dtype, torch.float32)
        return torch.tensor(loss, dtype=dtype, device=tensors[0].device)

    @staticmethod
    @once_differentiable
    def backward(context: Any, slope: torch.Tensor) -> Any:
        tensors = context.saved_tensors  # PyTorch refuses if one was changed, or if the graph was not retained.
        gradients, context.gradients = context.gradients or context.module._run(*context.sides, True)[1], []
        scaled = gradients if slope == 1 else [own.mul_(slope) for own in gradients]
        return *[None] * 4, *scaled, *[None] * (len(tensors) - len(scaled))
