"""The fully connected layer, for dense and for sparse input."""

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.regularizers import Regularizer
from sparkdl_criteria.core.sequences import Batch, describe_shape, like, values_of
from sparkdl_criteria.core.sparse import SparseRows
from sparkdl_criteria.layers import sparse_products
from sparkdl_criteria.layers.affine import Affine, InitialValues
from sparkdl_criteria.layers.arithmetic import allow_nonfinite, weight_grad
from sparkdl_criteria.layers.base import ArraySpec
from sparkdl_criteria.layers.batches import float_values, has_features, with_feature_axis
from sparkdl_criteria.layers.row_gradient import ColumnParameter, RowGradient

# Each stored value costs the sparse kernel as much as this many numbers cost BLAS, and filling in a zero costs as much
# as a product with this many outputs. With 256 outputs and 30% of the values stored, BLAS is nine times as fast.
_SPARSE_COST, _FILLING_COST = 48, 64


class Linear(Affine):
    """x @ weight.T + bias along the last axis: [..., input_size] to [..., output_size].

    On Spark, `Linear(1, n)` also takes a column of single numbers. With over 1,024 inputs, it reads a column of sparse
    vectors as `SparseLinear` does.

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

    _takes_sparse = True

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

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return super()._infer_output(ArraySpec(max(spec.rank, 2), spec.dtype))

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, None]:
        if isinstance(x, SparseRows):
            return self._sparse_forward(x), None
        x = with_feature_axis(x, context)
        values = float_values(x, self.weight.dtype)
        if not has_features(x, context) or values.shape[-1] != self.input_size:
            raise checks.BadShape(self._name, describe_shape(x), f"a last axis of {self.input_size} features")
        y = np.empty((*values.shape[:-1], self.output_size), values.dtype)
        self._linear_forward(values.reshape(-1, self.input_size), y.reshape(-1, self.output_size))
        return like(x, y), None

    def _backward(self, x: Batch, saved: None, grad_output: Batch, needs_input_grad: bool) -> Batch | None:
        grad = values_of(grad_output).reshape(-1, self.output_size)
        if isinstance(x, SparseRows):
            self._sparse_backward(x._with(x.values.astype(grad.dtype, copy=False)), grad)
            return None
        rows = values_of(x).astype(grad.dtype, copy=False).reshape(-1, self.input_size)
        grad_input = self._linear_backward(rows, grad, needs_input_grad)
        return None if grad_input is None else like(x, grad_input.reshape(values_of(x).shape))

    def _sparse_forward(self, x: SparseRows) -> np.ndarray:
        if x.size != self.input_size:
            raise checks.BadShape(self._name, describe_shape(x), f"a last axis of {self.input_size} features")
        x = x._with(float_values(x, self.weight.dtype))
        y, outputs = np.empty((len(x), self.output_size), x.values.dtype), self.output_size
        if len(x.values) * outputs * _SPARSE_COST > len(x) * x.size * (outputs + _FILLING_COST):
            self._linear_forward(x.to_dense(), y)
            return y
        sparse_products.times_transpose(x, self.weight, y)
        if self._bias:
            with allow_nonfinite():
                y += self._bias.value
        return y

    def _sparse_backward(self, x: SparseRows, grad: np.ndarray) -> None:
        with allow_nonfinite():
            self._add_bias_grad(grad)
            if self._weight.frozen:
                return
            if isinstance(self._weight, ColumnParameter):
                sparse_products.add_outer_products(x, grad, self._weight.grad)
            else:
                sparse_products.add_outer_products(x, grad, sums := RowGradient(self.weight.T.shape, self.weight.dtype))
                self._weight.grad[:, sums.rows] += sums.values.T

    def _add_weight_grad(self, rows: np.ndarray, grad_output: np.ndarray) -> None:
        if isinstance(self._weight, ColumnParameter):
            used = np.flatnonzero(rows.any(axis=0))
            self._weight.grad._add(used, np.ascontiguousarray(weight_grad(grad_output.T, rows[:, used]).T))
        else:
            super()._add_weight_grad(rows, grad_output)


class SparseLinear(Linear):
    """`Linear` for sparse vectors, at a cost that follows their entries and not `input_size`.

    The input is a column of Spark ML vectors, a SciPy sparse matrix, whose gradient is None, or an array. Optimizers
    update only the weights of the features that a batch has, unless a regulariser or weight decay moves them all.

    Parameters
    ----------
    input_size, output_size : int
        The number of features before and after.
    with_bias : bool
        Whether to add a bias.
    backwardStart, backwardLength : int
        Accepted for BigDL's sake. An array always gets its whole gradient.
    wRegularizer, bRegularizer : L1L2Regularizer, optional
        The regularisers of the weight and of the bias. The penalties of `Ftrl` are much cheaper.
    init_weight, init_bias, init_grad_weight, init_grad_bias : array-like, optional
        As for `Linear`: the weight is (output_size, input_size).

    Examples
    --------
    >>> from pyspark.ml.linalg import Vectors
    >>> df = spark.createDataFrame([(Vectors.sparse(4, {2: 10.0}),)], ["features"])
    >>> layer = sdc.SparseLinear(4, 1, init_weight=[[1, 2, 3, 4]], init_bias=[0.5])
    >>> sdc.spark.predict(df, layer).first().prediction
    [30.5]
    """

    _weight_class = ColumnParameter

    def __init__(
        self,
        input_size: int,
        output_size: int,
        with_bias: bool = True,
        backwardStart: int = -1,
        backwardLength: int = -1,
        wRegularizer: Regularizer = None,
        bRegularizer: Regularizer = None,
        init_weight: ArrayLike | None = None,
        init_bias: ArrayLike | None = None,
        init_grad_weight: ArrayLike | None = None,
        init_grad_bias: ArrayLike | None = None,
    ) -> None:
        self.backwardStart = checks.whole_number(self._name, "backwardStart", backwardStart, -1)
        self.backwardLength = checks.whole_number(self._name, "backwardLength", backwardLength, -1)
        initial = init_weight, init_bias, init_grad_weight, init_grad_bias
        super().__init__(input_size, output_size, with_bias, wRegularizer, bRegularizer, *initial)

    @property
    def grad_weight(self) -> np.ndarray:
        """A dense copy of the weight's gradient, summed over the backward passes since `zero_grad_parameters`."""
        return self._weight._dense_grad()
