"""Layers that are a matrix product and a bias."""

import functools
import math
from typing import Any

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import Parameter, uniform
from sparkdl_criteria.core.regularizers import Regularizer, checked_regularizer
from sparkdl_criteria.core.sequences import Batch, describe_shape, like, values_of
from sparkdl_criteria.layers.base import ArraySpec, Layer, float_type, float_values, has_features

# Infinity and NaN pass through layers as they do through kernels; `fit` is what stops on them.
quietly = functools.partial(np.errstate, over="ignore", invalid="ignore")


def weight_slopes(gradient: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """[..., outputs, cases] @ [..., cases, inputs], over the cases that have a gradient."""
    product = gradient @ inputs
    if np.isfinite(product.sum()):
        return product
    # Padding may hold NaN, which its gradient of 0 does not cancel.
    used = gradient.any(axis=tuple(range(gradient.ndim - 1)))
    return gradient[..., used] @ inputs[..., used, :]


class Affine(Layer):
    """Holds a weight and perhaps a bias, both drawn from ±1/sqrt(n), where n weights feed each output."""

    def __init__(
        self, shape: tuple[int, ...], outputs: int, with_bias: bool, regularizers: dict[str, Any], *initial: Any
    ) -> None:
        """`regularizers` has that of the weight and that of the bias, under the names of their arguments.

        `initial` is BigDL's init_weight, init_bias, init_grad_weight and init_grad_bias.
        """
        owner, initialiser = self._name, functools.partial(uniform, 1 / math.sqrt(math.prod(shape) // outputs))
        self._weight = Parameter(owner, "weight", shape, initialiser, initial[0])
        self._bias = Parameter(owner, "bias", (outputs,), initialiser, initial[1]) if with_bias else None
        if not with_bias and any(given is not None for given in initial[1::2]):
            raise ValueError(f"{owner}: an initial bias is given but with_bias is false; drop one of them")
        for name, parameter, gradient in zip(regularizers, (self._weight, self._bias), initial[2:], strict=True):
            setattr(self, name, checked_regularizer(owner, name, regularizers[name]))
            if parameter:
                parameter.regularizer = regularizers[name]
                if gradient is not None:
                    parameter.grad_values[...] = parameter.checked(gradient)

    @property
    def weight(self) -> np.ndarray:
        """The layer's own array, not a copy."""
        return self._weight.value

    @property
    def bias(self) -> np.ndarray | None:
        """The layer's own array, not a copy."""
        return self._bias.value if self._bias else None

    @property
    def grad_weight(self) -> np.ndarray:
        """The sum over backward passes since `zero_grad_parameters`."""
        return self._weight.grad

    @property
    def grad_bias(self) -> np.ndarray | None:
        """The sum over backward passes since `zero_grad_parameters`."""
        return self._bias.grad if self._bias else None

    def _local_parameters(self) -> list[Parameter]:
        return [self._weight, self._bias] if self._bias else [self._weight]

    def _infer_output(self, kind: ArraySpec) -> ArraySpec:
        return ArraySpec(kind.rank, float_type(kind.dtype, self.weight.dtype))

    def _project(self, rows: np.ndarray, out: np.ndarray) -> None:
        with quietly():
            np.matmul(rows, self.weight.astype(out.dtype, copy=False).T, out=out)
            if self._bias:
                out += self._bias.value.astype(out.dtype, copy=False)

    def _project_back(self, rows: np.ndarray, gradient: np.ndarray, wanted: bool) -> np.ndarray | None:
        """Add to the gradients of weight and bias, and return that of `rows` if it is wanted."""
        with quietly():
            if not self._weight.frozen:
                self._weight.grad_values[...] += weight_slopes(gradient.T, rows)
            if self._bias and not self._bias.frozen:
                self._bias.grad_values[...] += np.ones(len(gradient), gradient.dtype) @ gradient
            return gradient @ self.weight.astype(gradient.dtype, copy=False) if wanted else None


class Linear(Affine):
    """x @ weight.T + bias along the last axis: [..., input_size] to [..., output_size]."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        with_bias: bool = True,
        wRegularizer: Regularizer = None,
        bRegularizer: Regularizer = None,
        init_weight: Any = None,
        init_bias: Any = None,
        init_grad_weight: Any = None,
        init_grad_bias: Any = None,
    ) -> None:
        self.input_size = checks.whole_number(self._name, "input_size", input_size)
        self.output_size = checks.whole_number(self._name, "output_size", output_size)
        self.with_bias = checks.flag(self._name, "with_bias", with_bias)
        regularizers = {"wRegularizer": wRegularizer, "bRegularizer": bRegularizer}
        initial = init_weight, init_bias, init_grad_weight, init_grad_bias
        super().__init__((self.output_size, self.input_size), self.output_size, self.with_bias, regularizers, *initial)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        values = float_values(x, self.weight.dtype)
        if not has_features(x, context) or values.shape[-1] != self.input_size:
            hint = "; put a column of single numbers into array()" * (
                context.batched and isinstance(x, np.ndarray) and x.ndim == 1
            )
            raise checks.BadShape(self._name, describe_shape(x), f"a last axis of {self.input_size} features{hint}")
        y = np.empty((*values.shape[:-1], self.output_size), values.dtype)
        self._project(values.reshape(-1, self.input_size), y.reshape(-1, self.output_size))
        return like(x, y), None

    def _backward(self, x: Batch, saved: Any, gradient: Batch, wanted: bool) -> Batch | None:
        slopes = values_of(gradient).reshape(-1, self.output_size)
        rows = values_of(x).astype(slopes.dtype, copy=False).reshape(-1, self.input_size)
        result = self._project_back(rows, slopes, wanted)
        return None if result is None else like(x, result.reshape(values_of(x).shape))
