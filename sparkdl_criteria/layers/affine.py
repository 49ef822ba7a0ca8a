"""The base of the layers that are a matrix product and a bias: `Linear` and the convolutions."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.core.parameter import Parameter, uniform
from sparkdl_criteria.core.regularizers import Regularizer, checked_regularizer
from sparkdl_criteria.layers.arithmetic import allow_nonfinite, weight_grad
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.batches import float_type


class InitialValues(NamedTuple):
    """BigDL's arguments init_weight, init_bias, init_grad_weight and init_grad_bias."""

    weight: ArrayLike | None
    bias: ArrayLike | None
    grad_weight: ArrayLike | None = None
    grad_bias: ArrayLike | None = None


class Affine(Layer):
    """Holds a weight and perhaps a bias, both drawn uniformly from ±1 / sqrt(fan-in)."""

    _weight_class = Parameter

    def __init__(
        self,
        weight_shape: tuple[int, ...],
        outputs: int,
        with_bias: bool,
        initial: InitialValues,
        **regularizers: Regularizer,
    ) -> None:
        """`regularizers` are that of the weight and that of the bias, under the names that the subclass gives them."""
        owner, fan_in = self._name, math.prod(weight_shape) // outputs
        initialiser = functools.partial(uniform, 1 / math.sqrt(fan_in))
        self._weight = self._weight_class._drawn(owner, "weight", weight_shape, initialiser, initial.weight)
        self._bias = Parameter._drawn(owner, "bias", (outputs,), initialiser, initial.bias) if with_bias else None
        if not with_bias and (initial.bias is not None or initial.grad_bias is not None):
            raise ValueError(f"{owner}: an initial bias is given but with_bias is false; drop one of them")
        parameters, grads = (self._weight, self._bias), (initial.grad_weight, initial.grad_bias)
        for (name, regularizer), parameter, grad in zip(regularizers.items(), parameters, grads, strict=True):
            setattr(self, name, checked_regularizer(owner, name, regularizer))
            if parameter:
                parameter._regularizer = regularizer
                if grad is not None:
                    parameter._add_dense(parameter._checked(grad))

    @property
    def weight(self) -> np.ndarray:
        """The weight itself, not a copy."""
        return self._weight.value

    @property
    def bias(self) -> np.ndarray | None:
        """The bias itself, not a copy, or None if the layer has none."""
        return self._bias.value if self._bias else None

    @property
    def grad_weight(self) -> np.ndarray:
        """The gradient of the weight, summed over the backward passes since `zero_grad_parameters`."""
        return self._weight.grad

    @property
    def grad_bias(self) -> np.ndarray | None:
        """The gradient of the bias, summed over the backward passes since `zero_grad_parameters`."""
        return self._bias.grad if self._bias else None

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.rank, float_type(spec.dtype, self.weight.dtype))

    def _linear_forward(self, rows: np.ndarray, out: np.ndarray) -> None:
        """out = rows @ weight.T + bias"""
        with allow_nonfinite():
            np.matmul(rows, self.weight.astype(out.dtype, copy=False).T, out=out)
            if self._bias:
                out += self._bias.value.astype(out.dtype, copy=False)

    def _linear_backward(self, rows: np.ndarray, grad_output: np.ndarray, needs_input_grad: bool) -> np.ndarray | None:
        """Add to the gradients of weight and bias, and return that of `rows` if it is needed."""
        with allow_nonfinite():
            if not self._weight.frozen:
                self._add_weight_grad(rows, grad_output)
            self._add_bias_grad(grad_output)
            return grad_output @ self.weight.astype(grad_output.dtype, copy=False) if needs_input_grad else None

    def _add_weight_grad(self, rows: np.ndarray, grad_output: np.ndarray) -> None:
        self._weight._add_dense(weight_grad(grad_output.T, rows))

    def _add_bias_grad(self, grad_output: np.ndarray) -> None:
        if self._bias and not self._bias.frozen:
            self._bias._add_dense(np.ones(len(grad_output), grad_output.dtype) @ grad_output)
