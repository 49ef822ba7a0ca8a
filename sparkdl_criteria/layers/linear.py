"""Layers that are a matrix product and a bias."""

import functools
import math
from typing import Any

import numpy as np

from sparkdl_criteria.layers.base import Context, Layer, float_type, float_values, has_features
from sparkdl_criteria.layers.parameters import Parameter, uniform
from sparkdl_criteria.runtime import checks
from sparkdl_criteria.runtime.sequences import Batch, describe_shape, like, values_of

# Infinity and NaN pass through layers as they do through kernels; `fit` is what stops on them.
_quietly = functools.partial(np.errstate, over="ignore", invalid="ignore")


class Affine(Layer):
    """Holds a weight of (outputs, inputs) and perhaps a bias, both drawn from ±1/sqrt(inputs)."""

    def __init__(self, inputs: int, outputs: int, with_bias: bool, init_weight: Any, init_bias: Any) -> None:
        initialiser = functools.partial(uniform, 1 / math.sqrt(inputs))
        self._weight = Parameter(self._name, "weight", (outputs, inputs), initialiser, init_weight)
        self._bias = Parameter(self._name, "bias", (outputs,), initialiser, init_bias) if with_bias else None
        if init_bias is not None and not with_bias:
            raise ValueError(f"{self._name}: init_bias is given but with_bias is false; drop one of them")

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
        return self._weight.gradient

    @property
    def grad_bias(self) -> np.ndarray | None:
        """The sum over backward passes since `zero_grad_parameters`."""
        return self._bias.gradient if self._bias else None

    def _own_parameters(self) -> list[Parameter]:
        return [self._weight, self._bias] if self._bias else [self._weight]

    def _output_type(self, rank: int, dtype: np.dtype) -> tuple[int, np.dtype]:
        return rank, float_type(dtype, self.weight.dtype)

    def _project(self, rows: np.ndarray, out: np.ndarray) -> None:
        with _quietly():
            np.matmul(rows, self.weight.astype(out.dtype, copy=False).T, out=out)
            if self._bias:
                out += self._bias.value.astype(out.dtype, copy=False)

    def _project_back(self, rows: np.ndarray, gradient: np.ndarray, wanted: bool) -> np.ndarray | None:
        """Add to the gradients of weight and bias, and return that of `rows` if it is wanted."""
        with _quietly():
            if not self._weight.frozen:
                product = gradient.T @ rows
                if not np.isfinite(product.sum()):  # Padding may hold NaN, which its gradient of 0 does not cancel.
                    used = gradient.any(axis=1)
                    product = gradient[used].T @ rows[used]
                self._weight.entries[...] += product
            if self._bias and not self._bias.frozen:
                self._bias.entries[...] += np.ones(len(gradient), gradient.dtype) @ gradient
            return gradient @ self.weight.astype(gradient.dtype, copy=False) if wanted else None


class Linear(Affine):
    """x @ weight.T + bias along the last axis: [..., input_size] to [..., output_size]."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        with_bias: bool = True,
        *,
        init_weight: Any = None,
        init_bias: Any = None,
    ) -> None:
        self.input_size = checks.whole_number(self._name, "input_size", input_size)
        self.output_size = checks.whole_number(self._name, "output_size", output_size)
        self.with_bias = checks.flag(self._name, "with_bias", with_bias)
        super().__init__(self.input_size, self.output_size, self.with_bias, init_weight, init_bias)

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

    def _backward(self, x: Batch, memo: Any, gradient: Batch, wanted: bool) -> Batch | None:
        slopes = values_of(gradient).reshape(-1, self.output_size)
        rows = values_of(x).astype(slopes.dtype, copy=False).reshape(-1, self.input_size)
        result = self._project_back(rows, slopes, wanted)
        return None if result is None else like(x, result.reshape(values_of(x).shape))
