"""The lookup table."""

import math
import sys
from typing import Any

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import kernel
from sparkdl_criteria.backend.simd.intrinsics import scratch
from sparkdl_criteria.backend.simd.streaming import BUFFER_SIZE, BUFFER_STEP, finish_streams, is_large, stream
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import Parameter, standard_normal
from sparkdl_criteria.core.regularizers import Regularizer, checked_regularizer
from sparkdl_criteria.core.sequences import Batch, Sequences, like, values_of
from sparkdl_criteria.layers.base import PADDED, ArraySpec, Layer
from sparkdl_criteria.layers.row_gradient import EmbeddingParameter, RowGradient, fetch_row

_NO_LIMIT = sys.float_info.max
_NORM_GUARD = 1e-7


@kernel
def _read_rows(ids: np.ndarray, base: int, size: int, padding: float, rows: np.ndarray) -> int:
    """Returns the position of the first id that is neither in the table nor `padding`, or -1."""
    for k in range(len(ids)):
        number = np.float64(ids[k])
        if not ((base <= number < base + size and number == np.floor(number)) or number == padding):
            return k
        rows[k] = np.int64(number) - base
    return -1


@parallel_kernel
def _take(_: int, start: int, stop: int, weight: np.ndarray, rows: np.ndarray, y: np.ndarray) -> None:
    """Padding that has no row gets the first, and is zeroed later."""
    size, stage = weight.shape[1], scratch(BUFFER_SIZE, y)
    stages = is_large(y) and size <= BUFFER_SIZE
    step = max(BUFFER_STEP // size if stages else stop - start, 1)
    for first in range(start, stop, step):
        result = y[first * size : min(first + step, stop) * size]
        room = stage if stages else result
        for k in range(first, min(first + step, stop)):
            fetch_row(weight, size, rows, k)
            source, target = weight[max(rows[k], 0)], room[(k - first) * size :]
            for c in range(size):
                target[c] = source[c]
        if stages:
            stream(stage, result, (), 0)
    finish_streams()


def _id_weights(ids: Batch, weights: np.ndarray | None) -> np.ndarray | None:
    """The weight of each id's sample, as a flat array."""
    if weights is None:
        return None
    lengths = ids.lengths if isinstance(ids, Sequences) else 1
    return np.repeat(weights, lengths * math.prod(values_of(ids).shape[1:]))


class LookupTable(Layer):
    """Replaces each id by its row of the weight: [...] to [..., n_output]. Rows are drawn from N(0, 1).

    Ids start at `index_base`. The row of the id `padding_value` gets no gradient; with `mask_zero` it is also 0.
    The default of 0 lies just below a table that counts from 1, and is accepted as an id only with `mask_zero`.
    A table that counts from 0 has no padding unless it is given one, which may likewise be -1.

    Looked-up rows whose `norm_type` norm exceeds `max_norm` are shrunk to it, in the weight itself. With
    `should_scale_grad_by_freq`, a row's gradient is divided by the number of times it occurs in the batch, each
    time counted by the weight of its sample. `wRegularizer` adds to the gradient of every row but the padding's.
    `scale_w` multiplies all that a backward pass adds.
    """

    def __init__(
        self,
        n_index: int,
        n_output: int,
        padding_value: float = checks.UNSTATED_ZERO,
        max_norm: float = _NO_LIMIT,
        norm_type: float = 2.0,
        should_scale_grad_by_freq: bool = False,
        wRegularizer: Regularizer = None,
        *,
        mask_zero: bool = False,
        index_base: int = 1,
        scale_w: float = 1.0,
        init_weight: Any = None,
    ) -> None:
        owner = self._name
        self.wRegularizer = checked_regularizer(owner, "wRegularizer", wRegularizer)
        self.scale_w = checks.real_number(owner, "scale_w", scale_w, "[0, inf)")
        self.n_index = checks.whole_number(owner, "n_index", n_index)
        self.n_output = checks.whole_number(owner, "n_output", n_output)
        self.index_base = base = checks.whole_number(owner, "index_base", index_base, 0, 1)
        self.mask_zero = checks.flag(owner, "mask_zero", mask_zero)
        unstated = padding_value is checks.UNSTATED_ZERO
        if unstated and self.mask_zero and base == 0:
            raise ValueError(f"{owner}: mask_zero with index_base=0 needs a padding_value; pass the id that pads")
        padding = base - 1 if unstated else padding_value
        self.padding_value = checks.whole_number(owner, "padding_value", padding, -1, base + self.n_index - 1)
        self.max_norm = min(checks.real_number(owner, "max_norm", max_norm, "(0, inf]"), _NO_LIMIT)
        self.norm_type = min(checks.real_number(owner, "norm_type", norm_type, "(0, inf]"), _NO_LIMIT)
        self.should_scale_grad_by_freq = checks.flag(owner, "should_scale_grad_by_freq", should_scale_grad_by_freq)
        self._weight = EmbeddingParameter(owner, "weight", (self.n_index, self.n_output), standard_normal, init_weight)
        #: The gradient of the running backward pass, while its rows' counts are not yet known.
        self._uncounted: RowGradient | None = None

    @property
    def weight(self) -> np.ndarray:
        """The table's own array, not a copy. The first id is row 0."""
        return self._weight.value

    @property
    def grad_weight(self) -> RowGradient:
        """The sum over backward passes since `zero_grad_parameters`, as touched rows."""
        return self._weight.grad

    def _local_parameters(self) -> list[Parameter]:
        return [self._weight]

    def _infer_output(self, kind: ArraySpec) -> ArraySpec:
        return ArraySpec(kind.rank + 1, self.weight.dtype)

    @property
    def _padding_row(self) -> int:
        """Negative if the padding has no row."""
        return self.padding_value - self.index_base

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, Any]:
        rows = self._rows(x)
        if not context.replicated:
            self._constrain(rows)
        y = np.empty((len(rows), self.n_output), self.weight.dtype)
        parallel.parallel_for(
            _take, len(rows), parallel.chunk_count(len(rows), self.n_output), self.weight, rows, y.ravel()
        )
        if context.replicated and self.max_norm < _NO_LIMIT:
            y = self._shrunk(y)
        if self.mask_zero:
            y[padded := rows == self._padding_row] = 0
            if padded.any():
                context.notes[self] = PADDED
        counts = _id_weights(x, context.weights) if self.should_scale_grad_by_freq else None
        return like(x, y.reshape(*values_of(x).shape, self.n_output)), (rows, counts, context.replicated)

    def _backward(self, x: Batch, saved: Any, gradient: Batch, wanted: bool) -> None:
        if self._weight.frozen:
            return
        (rows, counts, replicated), slopes = saved, values_of(gradient).reshape(-1, self.n_output)
        if self.mask_zero and not (kept := rows != self._padding_row).all():
            rows, slopes, counts = rows[kept], slopes[kept], None if counts is None else counts[kept]
        sums = self.grad_weight
        # A replica's gradient starts each step at 0, so it can be divided where it lies.
        if self.should_scale_grad_by_freq and not replicated:
            if self._uncounted is None or self._uncounted.dtype != self.weight.dtype:
                self._uncounted = RowGradient(self.weight.shape, self.weight.dtype)
            sums = self._uncounted
        sums._add(rows, self._scaled(slopes), counts)

    def _finalize_grad(self, replicated: bool) -> None:
        if self._weight.frozen:
            return
        gradient = self.grad_weight
        if replicated:
            self._constrain(gradient.rows)
            if self.should_scale_grad_by_freq:
                # Rows of data whose weights add up to less than 1 must not enlarge the step.
                gradient.values[...] /= np.maximum(gradient._counts, 1)[:, None]
        elif (own := self._uncounted) is not None:
            gradient._add(own.rows, own.values / own._counts[:, None])
            own._clear()
        if self.wRegularizer is not None:
            gradient._add(np.arange(self.n_index), self._scaled(self.wRegularizer._grad(self.weight)))
        if self._padding_row >= 0:
            gradient._zero_row(self._padding_row)

    def _scaled(self, slopes: np.ndarray) -> np.ndarray:
        return slopes if self.scale_w == 1 else self.scale_w * slopes

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_uncounted": None}

    def _rows(self, x: Batch) -> np.ndarray:
        """The checked ids as a new flat array of rows."""
        ids, base = checks.targets(self._name, "input", values_of(x)), self.index_base
        rows, padding = np.empty(ids.size, np.int64), float(self.padding_value if self.mask_zero else base)
        if (bad := _read_rows(ids.reshape(-1), base, self.n_index, padding, rows)) >= 0:
            error = checks.bad_index(self._name, "input", ids, bad, "an id", base, self.n_index)
            if error.value == self.padding_value:
                error.expected += "; if it is padding, pass mask_zero=True"
            raise x._reindex_error(error) if isinstance(x, Sequences) else error
        return rows

    def _constrain(self, rows: np.ndarray) -> None:
        if self.mask_zero and self._padding_row >= 0:
            self.weight[self._padding_row] = 0
        if self.max_norm < _NO_LIMIT:
            rows = np.unique(rows[rows >= 0])
            self.weight[rows] = self._shrunk(self.weight[rows])

    def _shrunk(self, vectors: np.ndarray) -> np.ndarray:
        sizes = np.abs(vectors, dtype=np.float64)
        peaks = sizes.max(axis=1, keepdims=True)
        with np.errstate(all="ignore"):  # Powers of ratios to the peak cannot overflow, whatever the norm.
            norms = peaks * ((sizes / peaks) ** self.norm_type).sum(axis=1, keepdims=True) ** (1 / self.norm_type)
            factors = np.where(norms > self.max_norm, self.max_norm / (norms + _NORM_GUARD), 1)
        return (vectors * factors).astype(vectors.dtype)
