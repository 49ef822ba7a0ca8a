"""The fully connected layer."""

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.regularizers import Regularizer
from sparkdl_criteria.core.sequences import Batch, describe_shape, like, values_of
from sparkdl_criteria.layers.affine import Affine, InitialValues
from sparkdl_criteria.layers.batches import float_values, has_features


class Linear(Affine):
    """x @ weight.T + bias along the last axis: [..., input_size] to [..., output_size].

    Parameters
    ----------
    input_size, output_size : int
        The number of features before and after.
    with_bias : bool
        Whether to add a bias.
    wRegularizer, bRegularizer : L1L2Regularizer, optional
        The regularisers of the weight and of the bias.
    init_weight, init_bias : array-like, optional
        The first weight, (output_size, input_size), and bias, (output_size,). By default both are drawn uniformly from
        ±1 / sqrt(input_size).
    init_grad_weight, init_grad_bias : array-like, optional
        The first values of their gradients, by default 0.

    Examples
    --------
    >>> sdc.Linear(2, 1, init_weight=[[1, 2]], init_bias=[0.5]).forward([[3.0, 4.0]])
    array([[11.5]])
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        with_bias: bool = True,
        wRegularizer: Regularizer = None,
        bRegularizer: Regularizer = None,
        init_weight: ArrayLike | None = None,
        init_bias: ArrayLike | None = None,
        init_grad_weight: ArrayLike | None = None,
        init_grad_bias: ArrayLike | None = None,
    ) -> None:
        self.input_size = checks.whole_number(self._name, "input_size", input_size)
        self.output_size = checks.whole_number(self._name, "output_size", output_size)
        self.with_bias = checks.flag(self._name, "with_bias", with_bias)
        shape = self.output_size, self.input_size
        initial = InitialValues(init_weight, init_bias, init_grad_weight, init_grad_bias)
        super().__init__(shape, shape[0], self.with_bias, initial, wRegularizer=wRegularizer, bRegularizer=bRegularizer)

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, None]:
        values = float_values(x, self.weight.dtype)
        if not has_features(x, context) or values.shape[-1] != self.input_size:
            is_scalar_column = context.batched and isinstance(x, np.ndarray) and x.ndim == 1
            hint = "; put a column of single numbers into array()" if is_scalar_column else ""
            raise checks.BadShape(self._name, describe_shape(x), f"a last axis of {self.input_size} features{hint}")
        y = np.empty((*values.shape[:-1], self.output_size), values.dtype)
        self._linear_forward(values.reshape(-1, self.input_size), y.reshape(-1, self.output_size))
        return like(x, y), None

    def _backward(self, x: Batch, saved: None, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        grad = values_of(grad_output).reshape(-1, self.output_size)
        rows = values_of(x).astype(grad.dtype, copy=False).reshape(-1, self.input_size)
        grad_input = self._linear_backward(rows, grad, needs_input_grad)
        return None if grad_input is None else like(x, grad_input.reshape(values_of(x).shape))
