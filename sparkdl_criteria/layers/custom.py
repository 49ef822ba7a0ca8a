"""Calling a user's `compute_output` and `compute_gradient`. Their results go on to kernels, so they are checked."""

import itertools
from typing import Any, NamedTuple, Protocol

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Sequences, values_of
from sparkdl_criteria.core.tables import Activity, converted, leaves, map_arrays, shapes_of
from sparkdl_criteria.layers.batches import in_type_of, same_form, shapes_only, with_zeros


class _UserLayer(Protocol):
    _name: str

    def compute_output(self, input: Any, context: Context) -> tuple[Any, Any]: ...

    def compute_gradient(self, input: Any, saved: Any, grad_output: Any, context: Context) -> Any: ...


class _Saved(NamedTuple):
    by_user: object
    context: Context
    #: For its shapes alone.
    output: Activity


def forward(layer: _UserLayer, x: Activity, context: Context) -> tuple[Activity, _Saved]:
    """The checked output, and what `backward` needs."""
    # The layer passes this context to all of its inner layers, and may need the gradient of any one's input.
    context = context._replace(needs_input_grad=True, inner_calls=itertools.count())
    try:
        result = layer.compute_output(map_arrays(_read_only, x), context)
    except (TypeError, AttributeError) as error:
        if not any(isinstance(member, Sequences) for member in leaves(x)):
            raise
        raise TypeError(
            f"{layer._name}: its input is Sequences, on which compute_output failed ({error}); if it treats each step "
            "alone wrap it in TimeDistributed, or else work on input.values and input.lengths"
        ) from error
    if not (isinstance(result, tuple) and len(result) == 2) or result[0] is None:
        raise TypeError(
            f"{layer._name}: compute_output returned {type(result).__name__}, expected the pair (output, saved); "
            "return None as saved if compute_gradient needs nothing"
        )
    y = converted(layer._name, "output", result[0], checks.numeric)
    if context.batched and not all(_rows(member) == _rows(leaves(x)[0]) for member in leaves(y)):
        raise ValueError(
            f"{layer._name}: compute_output gave the shape {shapes_of(y)} for an input of {shapes_of(x)}, "
            "expected as many rows along axis 0"
        )
    return y, _Saved(result[1], context, shapes_only(y))


def backward(layer: _UserLayer, x: Activity, saved: _Saved, grad_output: Activity, needs_input_grad: bool) -> Any:
    """The checked gradient of `x`, or None if it is 0 or not needed."""
    if isinstance(grad_output, list):
        grad_output = with_zeros(grad_output, saved.output, checks.FLOAT32)
    input, grad_output = map_arrays(_read_only, [x, grad_output])
    grad = layer.compute_gradient(input, saved.by_user, grad_output, saved.context)
    return _checked_grad(layer._name, grad, x) if needs_input_grad else None


def _checked_grad(owner: str, grad: object, x: Any) -> Any:
    if grad is None:
        # With None the earlier layers would be skipped, and with them calls of the collective that other workers make.
        has_floats = any(values_of(member).dtype.kind == "f" for member in leaves(x))
        return with_zeros(None, x, checks.FLOAT32) if has_floats else None
    if isinstance(x, list) and isinstance(grad, list | tuple) and len(grad) == len(x):
        return [_checked_grad(owner, *pair) for pair in zip(grad, x, strict=True)]
    if not same_form(checked := converted(owner, "the gradient", grad, checks.numeric), x):
        raise ValueError(
            f"{owner}: compute_gradient returned the shape {shapes_of(checked)}, expected that of its input, "
            f"{shapes_of(x)}"
        )
    return in_type_of(checked, x)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def _rows(batch: np.ndarray | Sequences) -> int | None:
    return None if isinstance(batch, np.ndarray) and batch.ndim == 0 else len(batch)
