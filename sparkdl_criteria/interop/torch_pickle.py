"""Pickling tensors as NumPy arrays, whose memory pickle can hand over without a copy."""

import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

_NUMPY_TYPES = frozenset(
    (
        torch.float16,
        torch.float32,
        torch.float64,
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.uint8,
        torch.bool,
    )
)


def reduce(value: object) -> tuple[object, ...] | None:
    """A result for `__reduce__` if the value is a plain tensor on the CPU or a parametrised module, else None."""
    if isinstance(value, torch.nn.Module) and is_parametrized(value):
        # It refuses pickle because its class is made at run time, but cloudpickle sends such a class along.
        return object.__new__, (type(value),), vars(value)
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    tensor: torch.Tensor = value
    if not (tensor.is_cpu and tensor.layout == torch.strided and tensor.dtype in _NUMPY_TYPES) or tensor.is_nested:
        return None
    arguments = tensor.contiguous().numpy(force=True), type(tensor) is torch.nn.Parameter, tensor.requires_grad
    return _rebuild, (*arguments, vars(tensor))


def _rebuild(array: np.ndarray, is_parameter: bool, requires_grad: bool, attributes: dict[str, object]) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    tensor = torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor
