"""Products of `SparseRows` with dense matrices. No bit of a result depends on the number of threads."""

from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.simd.intrinsics import accumulate
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core.sparse import SparseRows
from sparkdl_criteria.layers.row_gradient import RowGradient, fetch_row


class _Csr(NamedTuple):
    """`SparseRows` as kernels take them."""

    offsets: np.ndarray
    indices: np.ndarray
    values: np.ndarray


def _csr(x: SparseRows) -> _Csr:
    return _Csr(x._offsets, x.indices, x.values)


def _chunks(x: SparseRows, width: int) -> int:
    return parallel.chunk_count(len(x), width * (len(x.values) // max(len(x), 1) + 1))


@parallel_kernel
def _times_transpose(_: int, start: int, stop: int, x: _Csr, weight: np.ndarray, y: np.ndarray) -> None:
    # One row of the weight at a time, so that its frequent features stay in the cache.
    for c in range(len(weight)):
        row = weight[c]
        for n in range(start, stop):
            total = 0.0
            for k in range(x.offsets[n], x.offsets[n + 1]):
                total += x.values[k] * row[np.uint64(x.indices[k])]
            y[n, c] = total


def times_transpose(x: SparseRows, weight: np.ndarray, out: np.ndarray) -> None:
    """out = x @ weight.T"""
    parallel.parallel_for(_times_transpose, len(x), _chunks(x, len(weight)), _csr(x), weight, out)


@parallel_kernel
def _times(_: int, start: int, stop: int, x: _Csr, weight: np.ndarray, y: np.ndarray) -> None:
    for n in range(start, stop):
        total = y[n]
        for c in range(len(total)):
            total[c] = ZERO
        for k in range(x.offsets[n], x.offsets[n + 1]):
            fetch_row(weight, len(total), x.indices, k)
            value, row = x.values[k], weight[x.indices[k]]
            for c in range(len(total)):
                total[c] += value * row[c]


def times(x: SparseRows, weight: np.ndarray) -> np.ndarray:
    """x @ weight"""
    y = np.empty((len(x), weight.shape[1]), weight.dtype)
    parallel.parallel_for(_times, len(x), _chunks(x, y.shape[1]), _csr(x), weight, y)
    return y


@parallel_kernel
def _entry_dots(_: int, start: int, stop: int, x: _Csr, weight: np.ndarray, grad: np.ndarray, dots: np.ndarray) -> None:
    for n in range(start, stop):
        for k in range(x.offsets[n], x.offsets[n + 1]):
            fetch_row(weight, weight.shape[1], x.indices, k)
            row, factors, total = weight[x.indices[k]], grad[n], 0.0
            for c in range(len(row)):
                total = accumulate(total, row[c] * factors[c])
            dots[k] = total


def entry_dots(x: SparseRows, weight: np.ndarray, grad: np.ndarray) -> np.ndarray:
    """The gradient of the stored values in `times`, given that of its result."""
    dots = np.empty(len(x.values), weight.dtype)
    parallel.parallel_for(_entry_dots, len(x), _chunks(x, weight.shape[1]), _csr(x), weight, grad, dots)
    return dots


@parallel_kernel
def _add_outer(_: int, chunk: int, __: int, chunks: int, x: _Csr, grad: np.ndarray, sums: np.ndarray) -> None:
    """The indices of `x` are slots, of which each chunk adds up its own."""
    for n in range(len(grad)):
        factors = grad[n]
        for k in range(x.offsets[n], x.offsets[n + 1]):
            is_new, slot = x.indices[k] < 0, max(x.indices[k], ~x.indices[k])
            if chunks == 1 or (slot >> 3) % chunks == chunk:
                total, value = sums[slot], x.values[k]
                for c in range(len(factors)):
                    # Padding may hold NaN, which its gradient of 0 does not cancel.
                    total[c] = (ZERO if is_new else total[c]) + (ZERO if factors[c] == ZERO else value * factors[c])


def add_outer_products(x: SparseRows, grad: np.ndarray, sums: RowGradient) -> None:
    """sums += x.T @ grad"""
    by_slot, threads = _csr(x)._replace(indices=sums._slots(x.indices)), parallel.get_num_threads()
    chunks = parallel.chunk_count(threads, len(x.values) * (grad.shape[1] // 8) // threads)
    parallel.parallel_for(_add_outer, chunks, chunks, chunks, by_slot, grad, sums._sum_of_slot)
