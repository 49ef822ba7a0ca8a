"""The embedding layer, which BigDL calls `LookupTable`."""

import math
import sys
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import kernel
from sparkdl_criteria.backend.simd.intrinsics import scratch
from sparkdl_criteria.backend.simd.streaming import BUFFER_SIZE, BUFFER_STEP, finish_streams, is_large, stream
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import standard_normal
from sparkdl_criteria.core.regularizers import Regularizer, checked_regularizer
from sparkdl_criteria.core.sequences import Batch, Sequences, like, values_of
from sparkdl_criteria.layers.base import PADDED, ArraySpec, Layer
from sparkdl_criteria.layers.row_gradient import EmbeddingParameter, RowGradient, fetch_row

_NO_LIMIT = sys.float_info.max
_NORM_EPSILON = 1e-7


@kernel
def _ids_to_rows(ids: np.ndarray, base: int, size: int, padding: float, rows: np.ndarray) -> int:
    """Fill `rows`. Returns the position of the first id that is neither in range nor `padding`, or -1."""
    for k in range(len(ids)):
        number = np.float64(ids[k])
        if not ((base <= number < base + size and number == np.floor(number)) or number == padding):
            return k
        rows[k] = np.int64(number) - base
    return -1


@parallel_kernel
def _gather_rows(_: int, start: int, stop: int, weight: np.ndarray, rows: np.ndarray, y: np.ndarray) -> None:
    """Copy `weight[rows]` to the flat `y`. Padding that has no row gets row 0, and is zeroed later."""
    size, buffer = weight.shape[1], scratch(BUFFER_SIZE, y)
    buffered = is_large(y) and size <= BUFFER_SIZE
    step = max(BUFFER_STEP // size if buffered else stop - start, 1)
    for first in range(start, stop, step):
        result = y[first * size : min(first + step, stop) * size]
        out = buffer if buffered else result
        for k in range(first, min(first + step, stop)):
            fetch_row(weight, size, rows, k)
            source, target = weight[max(rows[k], 0)], out[(k - first) * size :]
            for c in range(size):
                target[c] = source[c]
        if buffered:
            stream(buffer, result, (), 0)
    finish_streams()


def checked_rows(owner: str, name: str, x: Batch, base: int, size: int, padding_value: int, masks: bool) -> np.ndarray:
    """The row of a table for each id, as a new flat array. If it `masks`, the padding may lie outside the table."""
    ids = checks.targets(owner, name, values_of(x))
    rows = np.empty(ids.size, np.int64)
    if (bad := _ids_to_rows(ids.reshape(-1), base, size, float(padding_value if masks else base), rows)) >= 0:
        error = checks.bad_index(owner, name, ids, bad, "an id", base, size)
        if error.value == padding_value:
            error.expected += "; if it is padding, pass mask_zero=True"
        raise x._reindex_error(error) if isinstance(x, Sequences) else error
    return rows


def _id_weights(ids: Batch, weights: np.ndarray | None) -> np.ndarray | None:
    """The weight of each id's sample, as a flat array."""
    if weights is None:
        return None
    lengths = ids.lengths if isinstance(ids, Sequences) else 1
    return np.repeat(weights, lengths * math.prod(values_of(ids).shape[1:]))


class _Saved(NamedTuple):
    #: The row of the weight for each id.
    rows: np.ndarray
    #: How many times each id counts, or None for once.
    counts: np.ndarray | None
    replicated: bool


class LookupTable(Layer):
    """An embedding: replaces each id by its row of the weight, [...] to [..., n_output].

    An id out of range is an error. The gradient of the weight is sparse, a `RowGradient`.

    Parameters
    ----------
    n_index, n_output : int
        The number of ids, and the length of each one's vector.
    padding_value : int
        The id whose row gets no gradient. The default of 0 lies just below ids that count from 1, and is accepted as
        an id only with `mask_zero`. With `index_base=0` there is no padding unless one is given, which may be -1.
    max_norm, norm_type : float
        Looked-up rows whose `norm_type`-norm exceeds `max_norm` are scaled down to it, in the weight itself.
    should_scale_grad_by_freq : bool
        Whether a row's gradient is divided by the number of times that its id occurs in the batch. Each occurrence
        counts by the weight of its sample.
    wRegularizer : L1L2Regularizer, optional
        Adds to the gradient of every row but the padding's.
    mask_zero : bool
        Whether the output for `padding_value` is 0. A `Sequential` that starts with this layer then skips padding.
    index_base : {1, 0}
        The first id.
    scale_w : float
        Multiplies all that a backward pass adds to the gradient. Weight decay acts even at 0; `freeze` stops that too.
    init_weight : array-like, optional
        The first weight, (n_index, n_output). By default it is drawn from N(0, 1).

    Examples
    --------
    >>> sdc.LookupTable(2, 2, mask_zero=True, init_weight=[[1, 2], [3, 4]]).forward([2, 1, 0]).tolist()
    [[3.0, 4.0], [1.0, 2.0], [0.0, 0.0]]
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
        init_weight: ArrayLike | None = None,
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
        self._weight = EmbeddingParameter._drawn(
            owner, "weight", (self.n_index, self.n_output), standard_normal, init_weight
        )
        #: The gradient of the running backward pass, until it can be divided by its rows' counts.
        self._pending_grad: RowGradient | None = None

    @property
    def weight(self) -> np.ndarray:
        """The weight itself, not a copy. The first id is row 0."""
        return self._weight.value

    @property
    def grad_weight(self) -> RowGradient:
        """The gradient of the weight, summed over the backward passes since `zero_grad_parameters`."""
        return self._weight.grad

    def _infer_output(self, spec: ArraySpec) -> ArraySpec:
        return ArraySpec(spec.rank + 1, self.weight.dtype)

    @property
    def _padding_row(self) -> int:
        """Negative if the padding has no row."""
        return self.padding_value - self.index_base

    def _forward(self, x: Batch, context: Context) -> tuple[Batch, _Saved]:
        rows = checked_rows(self._name, "input", x, self.index_base, self.n_index, self.padding_value, self.mask_zero)
        # A replica changes its weight only in `_finalize_grad`, and a frozen layer never. Both renormalise copies.
        in_place = not (context.replicated or self._weight.frozen)
        if in_place:
            self._constrain(rows)
        y = np.empty((len(rows), self.n_output), self.weight.dtype)
        chunks = parallel.chunk_count(len(rows), self.n_output)
        parallel.parallel_for(_gather_rows, len(rows), chunks, self.weight, rows, y.ravel())
        if not in_place and self.max_norm < _NO_LIMIT:
            y = self._renormalized(y)
        if self.mask_zero:
            y[padded := rows == self._padding_row] = 0
            if padded.any():
                context.notes[self] = PADDED
        counts = _id_weights(x, context.weights) if self.should_scale_grad_by_freq else None
        return like(x, y.reshape(*values_of(x).shape, self.n_output)), _Saved(rows, counts, context.replicated)

    def _backward(self, x: Batch, saved: _Saved, grad_output: Batch, needs_input_grad: bool) -> None:
        if self._weight.frozen:
            return
        (rows, counts, replicated), grad = saved, values_of(grad_output).reshape(-1, self.n_output)
        if self.mask_zero and not (kept := rows != self._padding_row).all():
            rows, grad, counts = rows[kept], grad[kept], None if counts is None else counts[kept]
        sums = self.grad_weight
        # A replica's gradient starts each step at 0, so it can be divided in place.
        if self.should_scale_grad_by_freq and not replicated:
            if self._pending_grad is None or self._pending_grad.dtype != self.weight.dtype:
                self._pending_grad = RowGradient(self.weight.shape, self.weight.dtype)
            sums = self._pending_grad
        sums._add(rows, self._scaled(grad), counts)

    def _finalize_grad(self, replicated: bool) -> None:
        if self._weight.frozen:
            return
        grad = self.grad_weight
        if replicated:
            self._constrain(grad.rows)
            if self.should_scale_grad_by_freq:
                # Samples whose weights add up to less than 1 must not enlarge the step.
                grad.values[...] /= np.maximum(grad._counts, 1)[:, None]
        elif (pending := self._pending_grad) is not None:
            grad._add(pending.rows, pending.values / pending._counts[:, None])
            pending._clear()
        if self.wRegularizer is not None:
            grad._add(np.arange(self.n_index), self._scaled(self.wRegularizer._grad(self.weight)))
        if self._padding_row >= 0:
            grad._zero_row(self._padding_row)

    def _scaled(self, grad: np.ndarray) -> np.ndarray:
        return grad if self.scale_w == 1 else self.scale_w * grad

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_pending_grad": None}

    def _constrain(self, rows: np.ndarray) -> None:
        """Enforce `mask_zero` and, for these rows, `max_norm` in the weight."""
        if self.mask_zero and self._padding_row >= 0:
            self.weight[self._padding_row] = 0
        if self.max_norm < _NO_LIMIT:
            rows = np.unique(rows[rows >= 0])
            self.weight[rows] = self._renormalized(self.weight[rows])

    def _renormalized(self, vectors: np.ndarray) -> np.ndarray:
        magnitudes = np.abs(vectors, dtype=np.float64)
        maxima = magnitudes.max(axis=1, keepdims=True)
        with np.errstate(all="ignore"):  # Powers of ratios to the maximum cannot overflow, whatever the norm.
            powers = (magnitudes / maxima) ** self.norm_type
            norms = maxima * powers.sum(axis=1, keepdims=True) ** (1 / self.norm_type)
            factors = np.where(norms > self.max_norm, self.max_norm / (norms + _NORM_EPSILON), 1)
        return (vectors * factors).astype(vectors.dtype)
