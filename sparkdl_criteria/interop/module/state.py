"""A module's parameters and buffers as ours. They hold no numbers, but view those of the tensors."""

import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.weak import WeakIdKeyDictionary

from sparkdl_criteria.core.collective import Message
from sparkdl_criteria.core.parameter import Buffer, GradForm, Parameter

OWNER = "TorchModule"
EMBEDDINGS = torch.nn.Embedding, torch.nn.EmbeddingBag
FLOAT_TYPES = {torch.float32: np.float32, torch.float64: np.float64}
# One view for each tensor, so that a weight that two layers share takes one step. A view keeps its key's object alive.
_views: "weakref.WeakValueDictionary[object, Any]" = weakref.WeakValueDictionary()
# By tensor, so that a factor outlives its wrapper, as `requires_grad` does.
_rate_scales = WeakIdKeyDictionary()


def state_of(module: torch.nn.Module) -> dict[str, Buffer]:
    """The parameters and then the buffers, by their names in `state_dict`. A tied weight comes under each name."""
    parameters: dict[str, Buffer] = {}
    buffers: dict[str, Buffer] = {}
    for path, part in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, tensor in part._parameters.items():
            if tensor is not None:
                _check(prefix + name, tensor, is_trained=True)
                parameters[prefix + name] = view = _parameter_view(tensor)
                view._name, view._root, view._has_sparse_updates = prefix + name, module, is_sparse_embedding(part)
        for name, tensor in stored_buffers(part).items():
            _check(prefix + name, tensor, is_trained=False)
            buffers[prefix + name] = _buffer_view(part, name)
    return parameters | buffers


def stored_buffers(part: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The dense, persistent buffers of a module, without those of its children."""
    return {
        name: tensor
        for name, tensor in part._buffers.items()
        if tensor is not None and tensor.layout == torch.strided and name not in part._non_persistent_buffers_set
    }


def is_sparse_embedding(part: torch.nn.Module) -> bool:
    """Whether the user has asked for a sparse gradient, and so for updates of the looked-up rows alone."""
    return isinstance(part, EMBEDDINGS) and part.sparse


def _check(name: str, tensor: torch.Tensor, is_trained: bool) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{OWNER}: {name} has no shape yet; call the module once on an example, and then pass it")
    if not tensor.is_cpu:
        remedy = "load it with its weights" if tensor.is_meta else "pass module.cpu()"
        raise ValueError(f"{OWNER}: {name} is on {tensor.device}, but the workers compute on the CPU; {remedy}")
    if tensor.dtype not in FLOAT_TYPES and (tensor.is_floating_point() or (is_trained and tensor.requires_grad)):
        raise TypeError(f"{OWNER}: {name} is {tensor.dtype}, expected float32 or float64; pass module.float()")


def _array(tensor: torch.Tensor) -> np.ndarray:
    """A view for our kernels, which need the default layout."""
    if not tensor.is_contiguous():
        tensor.data = tensor.data.contiguous()
    return tensor.detach().numpy()


class _BufferView(Buffer):
    """It goes by name, since a module may replace the tensor of a buffer."""

    _owner = OWNER

    def __init__(self, part: torch.nn.Module, name: str) -> None:
        self._part, self._name = part, name

    def __reduce__(self) -> tuple[object, ...]:
        return _buffer_view, (self._part, self._name)

    @property
    def _value(self) -> np.ndarray:  # type: ignore[override]
        return _array(self._part._buffers[self._name])

    def _checked(self, value: ArrayLike) -> np.ndarray:
        """Only files give a value, whose shape they have compared. It may be of any type, such as complex."""
        return np.asarray(value)

    def _assign(self, value: np.ndarray) -> None:
        self._value[...] = value


class _ParameterView(Parameter):
    _owner, _initialiser, _has_fixed_form = OWNER, None, False
    #: The module that was wrapped.
    _root: torch.nn.Module

    def __init__(self, tensor: torch.nn.Parameter) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[object, ...]:
        return _parameter_view, (self._tensor,), (None, {"_rate_scale": self._rate_scale})

    @property
    def _rate_scale(self) -> float:
        return _rate_scales.get(self._tensor, 1.0)

    @_rate_scale.setter
    def _rate_scale(self, factor: float) -> None:
        _rate_scales[self._tensor] = factor

    @property
    def _value(self) -> np.ndarray:  # type: ignore[override]
        return _array(self._tensor)

    @property
    def frozen(self) -> bool:
        return not self._tensor.requires_grad

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self._tensor.requires_grad_(not frozen and self._tensor.is_floating_point())

    @property
    def _grad(self) -> np.ndarray:
        """Dense, and made so if it is absent or sparse."""
        tensor, grad = self._tensor, self._tensor.grad
        if grad is None or grad.layout != torch.strided:
            tensor.grad = torch.zeros(tensor.shape, dtype=tensor.dtype) if grad is None else grad.to_dense()
        return _array(tensor.grad)

    @property
    def _grad_form(self) -> GradForm:
        if self.frozen or (grad := self._tensor.grad) is None:
            return GradForm.ABSENT
        return GradForm.ROWS if grad.is_sparse and (grad.sparse_dim(), grad.dense_dim()) == (1, 1) else GradForm.DENSE

    @property
    def _grad_rows(self) -> np.ndarray:
        return self._coalesced().indices()[0].contiguous().numpy()

    @property
    def _grad_values(self) -> np.ndarray:
        return self._coalesced().values().numpy() if self._grad_form is GradForm.ROWS else self._grad

    def _coalesced(self) -> torch.Tensor:
        """Rows of zeros are dropped. Padding gives such rows, and must not make an optimizer update them."""
        if not (grad := self._tensor.grad).is_coalesced():
            grad = grad.coalesce()
            kept = grad.values().ne(0).any(dim=1)
            self._tensor.grad = self._sparse(grad.indices()[0, kept], grad.values()[kept], is_coalesced=True)
        return self._tensor.grad

    def _sparse(self, rows: torch.Tensor, values: torch.Tensor, is_coalesced: bool) -> torch.Tensor:
        shape = self._tensor.shape
        return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=is_coalesced, check_invariants=False)

    def _take_rows(self) -> Message:
        if self._tensor.grad is None:
            return {"rows": np.empty(0, np.int64), "values": self._value[:0].copy()}
        part = {"rows": self._grad_rows, "values": self._grad_values}
        self._zero_grad()
        return part

    def _add_rows(self, part: Message) -> None:
        rows, values = torch.tensor(part["rows"]), torch.tensor(part["values"])
        if (grad := self._tensor.grad) is not None:
            rows, values = torch.cat([grad._indices()[0], rows]), torch.cat([grad._values(), values])
        self._tensor.grad = self._sparse(rows, values, is_coalesced=False)

    def _share_value(self, memo: dict[int, object]) -> None:
        memo[id(self._tensor)] = type(self._tensor)(torch.from_numpy(self._value), self._tensor.requires_grad)

    def _follow(self, original: Parameter) -> None:
        assert isinstance(original, _ParameterView)
        if self._tensor.data_ptr() != original._tensor.data_ptr() or not self._tensor.is_contiguous():
            self._tensor.data = torch.from_numpy(original.value)

    def _dense_grad(self) -> np.ndarray:
        return np.zeros_like(self._value) if self._grad_form is GradForm.ABSENT else super()._dense_grad()

    def _zero_grad(self) -> None:
        self._tensor.grad = None

    def _assign(self, value: np.ndarray) -> None:
        if value.dtype != self._value.dtype:  # Its buffers must change with its weights.
            self._root.to(torch.from_numpy(value).dtype)
        self._value[...] = value


def _parameter_view(tensor: torch.nn.Parameter) -> _ParameterView:
    return _views.get(id(tensor)) or _views.setdefault(id(tensor), _ParameterView(tensor))


def _buffer_view(part: torch.nn.Module, name: str) -> _BufferView:
    return _views.setdefault((id(part), name), _BufferView(part, name))
