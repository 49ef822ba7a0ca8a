"""Products of the members of a table: element by element, and row by row.

Their gradients are 0 wherever `grad_output` is, even if the input is NaN there, as padding may be.
"""

import functools
import itertools

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.simd.cosine import row_cosine, row_cosine_grad
from sparkdl_criteria.backend.simd.intrinsics import accumulate, scratch
from sparkdl_criteria.backend.simd.streaming import BUFFER_STEP, finish_streams, is_large, stream
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, like, values_of
from sparkdl_criteria.core.tables import shapes_of
from sparkdl_criteria.layers.base import ArraySpec
from sparkdl_criteria.layers.batches import has_features
from sparkdl_criteria.layers.elementwise import product
from sparkdl_criteria.layers.merge import Merge, as_grad_of

#: Two arrays of one shape: flat, or [rows, features].
_Pair = tuple[np.ndarray, np.ndarray]


@parallel_kernel
def _product_backward(_: int, start: int, stop: int, x: _Pair, grad_output: np.ndarray, grads: _Pair) -> None:
    buffer, buffered = scratch(BUFFER_STEP, grad_output), is_large(grad_output)
    for at in range(start, stop, BUFFER_STEP):
        grad = grad_output[at : min(at + BUFFER_STEP, stop)]
        for member in range(2):
            other, result = x[0][at:] if member else x[1][at:], grads[member][at : at + len(grad)]
            out = buffer if buffered else result
            for k in range(len(grad)):
                value = grad[k] * other[k]
                out[k] = ZERO if grad[k] == ZERO else value
            if buffered:
                stream(buffer, result, (grad, other), BUFFER_STEP)
    finish_streams()


def _product_grads(a: np.ndarray, b: np.ndarray, grad: np.ndarray) -> _Pair:
    grads, chunks = (
        (np.empty(grad.size, grad.dtype), np.empty(grad.size, grad.dtype)),
        parallel.chunk_count(grad.size, 2),
    )
    parallel.parallel_for(_product_backward, grad.size, chunks, (a, b), grad, grads)
    return grads


class CMulTable(Merge):
    """The product, element by element, of a table of arrays that all have one shape.

    Examples
    --------
    >>> sdc.CMulTable().forward([np.array([1.0, 2.0]), np.array([10.0, 20.0])])
    array([10., 40.])
    """

    def __init__(self) -> None:
        pass

    def _forward(self, x: list[Batch], context: Context) -> tuple[Batch, None]:
        members = self._of_one_shape(x)
        return like(members[0], functools.reduce(product, map(values_of, members))), None

    def _backward(self, x: list[Batch], saved: None, grad_output: Batch, needs_input_grad: bool) -> list[Batch] | None:
        if not needs_input_grad:
            return None
        grad, grads = values_of(grad_output).ravel(), []
        factors = [values_of(member).astype(grad.dtype, copy=False).ravel() for member in x]
        for earlier in reversed(list(itertools.accumulate(factors[:-1], product))):
            grad, last = _product_grads(earlier, factors.pop(), grad)
            grads.append(last)
        return list(map(as_grad_of, x, [grad, *reversed(grads)]))


@parallel_kernel
def _dot_forward(_: int, start: int, stop: int, x: _Pair, y: np.ndarray) -> None:
    for k in range(start, stop):
        a, b, total = x[0][k], x[1][k], 0.0
        for c in range(len(a)):
            total = accumulate(total, a[c] * b[c])
        y[k] = total


@parallel_kernel
def _dot_backward(_: int, start: int, stop: int, x: _Pair, grad_output: np.ndarray, grads: _Pair) -> None:
    for k in range(start, stop):
        a, b, grad_a, grad_b, scale = x[0][k], x[1][k], grads[0][k], grads[1][k], grad_output[k]
        for c in range(len(a)):
            grad_a[c] = ZERO if scale == ZERO else scale * b[c]
            grad_b[c] = ZERO if scale == ZERO else scale * a[c]


@parallel_kernel
def _cosine_forward(_: int, start: int, stop: int, x: _Pair, y: np.ndarray) -> None:
    for k in range(start, stop):
        y[k] = row_cosine(x[0][k], x[1][k])[0]


@parallel_kernel
def _cosine_backward(_: int, start: int, stop: int, x: _Pair, grad_output: np.ndarray, grads: _Pair) -> None:
    for k in range(start, stop):
        a, b, grad_a, grad_b, scale = x[0][k], x[1][k], grads[0][k], grads[1][k], grad_output[k]
        if scale == ZERO:
            for c in range(len(a)):
                grad_a[c] = grad_b[c] = ZERO
        else:
            cosine, inverse_a, inverse_b = row_cosine(a, b)
            row_cosine_grad(a, b, cosine, inverse_a, inverse_b, scale, grad_a)
            row_cosine_grad(b, a, cosine, inverse_b, inverse_a, scale, grad_b)


class _RowProduct(Merge):
    """One number for each pair of rows along the last axis."""

    _takes_pair = True
    _forward_kernel, _backward_kernel = _dot_forward, _dot_backward

    def __init__(self) -> None:
        pass

    def _infer_output(self, spec: list[ArraySpec]) -> ArraySpec:
        member = super()._infer_output(spec)
        return ArraySpec(max(member.rank - 1, 1), member.dtype)

    def _forward(self, x: list[Batch], context: Context) -> tuple[Batch, None]:
        first, second = self._of_one_shape(x)
        if not has_features(first, context):
            expected = "two members with a last axis of features; CMulTable multiplies single numbers"
            raise checks.BadShape(self._name, shapes_of(x), expected)
        values = values_of(first)
        y = np.empty(values.shape[:-1] or 1, values.dtype)
        rows = tuple(values_of(member).reshape(y.size, values.shape[-1]) for member in (first, second))
        chunks = parallel.chunk_count(y.size, 2 * values.shape[-1])
        parallel.parallel_for(self._forward_kernel, y.size, chunks, rows, y.ravel())
        return like(first, y), None

    def _backward(self, x: list[Batch], saved: None, grad_output: Batch, needs_input_grad: bool) -> list[Batch] | None:
        if not needs_input_grad:
            return None
        grad = values_of(grad_output).ravel()
        shape = len(grad), values_of(x[0]).shape[-1]
        rows = tuple(values_of(member).astype(grad.dtype, copy=False).reshape(shape) for member in x)
        grads = np.empty(shape, grad.dtype), np.empty(shape, grad.dtype)
        chunks = parallel.chunk_count(len(grad), 2 * shape[1])
        parallel.parallel_for(self._backward_kernel, len(grad), chunks, rows, grad, grads)
        return list(map(as_grad_of, x, grads))


class DotProduct(_RowProduct):
    """The dot product along the last axis of a table of two arrays: twice [..., features] to [...].

    `Sequences` give a number for each step, and two vectors an array of one number.

    Examples
    --------
    >>> sdc.DotProduct().forward([np.array([[1.0, 2.0], [0.0, 1.0]]), np.array([[3.0, 4.0], [5.0, 6.0]])])
    array([11.,  6.])
    """


class CosineDistance(_RowProduct):
    """The cosine of the angle along the last axis of a table of two arrays: twice [..., features] to [...].

    Despite BigDL's name it is a similarity, 1 for equal directions. 1e-12 is added to each squared length, so that a
    row of zeros gives 0. `Sequences` give a number for each step, and two vectors an array of one number.

    Examples
    --------
    >>> sdc.CosineDistance().forward([np.array([[3.0, 4.0]]), np.array([[1.0, 0.0]])]).round(4)
    array([0.6])
    """

    _forward_kernel, _backward_kernel = _cosine_forward, _cosine_backward
