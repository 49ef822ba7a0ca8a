"""The loops that all compiled criteria share, so that each has to supply only a formula.

A batch is a flat range of positions (labels, elements or rows), `width` of them to a sample. A criterion handles a
block of positions at a time, on buffers that stay in the first-level cache. The loops here cut the blocks, apply
sample weights, and add the results to the right column of the totals: the time step, in the fused masked criteria.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.jit import helper, named_after
from sparkdl_criteria.backend.simd.intrinsics import accumulate, scratch
from sparkdl_criteria.backend.simd.streaming import (
    BUFFER_SIZE,
    BUFFER_STEP,
    buffer_views,
    finish_streams,
    is_large,
    stream,
)
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.core.tables import copy_or_add, leaves
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.totals import COUNT, DIVISOR, SUM, Reduction, Totals

BLOCK = 512
#: What counting a position costs, in elements read.
COUNTING_COST = 2
# How the rows of a `staged` block reach the gradient. Only a large one is streamed.
_DIRECT, STREAMED, _ADDED = range(3)
NO_COEFFICIENTS = np.empty(0)
NO_GRADIENT = {np.dtype(real): np.empty(0, real) for real in (np.float32, np.float64)}

Kernel = Any


@helper
def clear(vector: np.ndarray) -> None:
    """Fill with zeros."""
    for k in range(len(vector)):
        vector[k] = 0


@helper
def _spread(coefficients: np.ndarray, first: int, width: int, columns: Any, weights: Any, scales: Any) -> None:
    """Give each position of a block the coefficient of its column times the weight of its sample."""
    sample, done = first // width, 0
    at, room = sample % len(columns), width - first % width
    if width == 1:
        factors = weights[first:]
        for k in range(len(scales)):
            scales[k] = coefficients[np.uintp(columns[np.uintp(at)])] * (factors[k] if len(weights) else 1.0)
            at = at + 1 if at + 1 < len(columns) else 0
        return
    while done < len(scales):
        scale = coefficients[columns[at]] * (weights[sample] if len(weights) else 1.0)
        part = scales[done : done + room]
        for k in range(len(part)):
            part[k] = scale
        sample, done, room = sample + 1, done + room, width
        at = at + 1 if at + 1 < len(columns) else 0


@helper
def _collect(values: np.ndarray, first: int, width: int, columns: Any, weights: Any, totals: np.ndarray) -> None:
    """Add the values of a block to their columns, weighted by sample."""
    if len(columns) == 1 and len(weights) == 0:
        width, first = BLOCK, 0
    sample, done = first // width, 0
    at, room = sample % len(columns), width - first % width
    if width == 1:
        factors = weights[first:]
        for k in range(len(values)):
            weight = factors[k] if len(weights) else 1.0
            if weight != 0:
                totals[np.uintp(columns[np.uintp(at)])] += weight * values[k]
            at = at + 1 if at + 1 < len(columns) else 0
        return
    while done < len(values):
        total, part = 0.0, values[done : done + room]
        for k in range(len(part)):
            total = accumulate(total, part[k])
        weight = weights[sample] if len(weights) else 1.0
        if weight != 0:
            totals[columns[at]] += weight * total
        sample, done, room = sample + 1, done + room, width
        at = at + 1 if at + 1 < len(columns) else 0


def counting(block: Kernel) -> Kernel:
    """The kernel around `block(first, divisors, counts, *data)`, which says what each position adds to either.

    The block also checks the targets, and returns the position of the first bad one or else -1.
    """

    @parallel_kernel
    @named_after(block)
    def count(piece: int, start: int, stop: int, tables: Any, width: int, columns: Any, weights: Any, data: Any) -> int:
        divisors, counts, table = scratch(BLOCK, 0.0), scratch(BLOCK, 0.0), tables[piece]
        for first in range(start, stop, BLOCK):
            size = min(BLOCK, stop - first)
            bad = block(first, divisors[:size], counts[:size], *data)
            if bad >= 0:
                return bad + 1
            for row in (DIVISOR, COUNT):
                _collect((divisors if row == DIVISOR else counts)[:size], first, width, columns, weights, table[row])
        return 0

    return count


def summing(block: Kernel) -> Kernel:
    """The kernel around `block(first, scales, losses, gradients, inputs, *data)`.

    The block writes each position's loss and, unless the gradients are empty, its derivative times its scale.
    Inputs and gradients are tuples of flat arrays. Scales and losses have the type of the input.
    """

    @parallel_kernel
    @named_after(block)
    def total(
        piece: int, start: int, stop: int, tables: Any, width: int, columns: Any, weights: Any, coefficients: Any,
        data: Any,
    ) -> None:  # fmt: skip
        scales, losses = scratch(BLOCK, data[1][0]), scratch(BLOCK, data[1][0])
        uniform = len(columns) == 1 and len(weights) == 0
        for first in range(start, stop, BLOCK):
            size = min(BLOCK, stop - first)
            if len(coefficients) and not (uniform and first > start):
                _spread(coefficients, first, stop if uniform else width, columns, weights, scales[:size])
            block(first, scales[:size], losses[:size], *data)
            _collect(losses[:size], first, width, columns, weights, tables[piece, SUM])
        finish_streams()

    return total


class Rows(NamedTuple):
    """What a `staged` block needs to know."""

    #: The numbers of each input that belong to one position.
    size: int
    #: Targets of the input's shape, which are fetched ahead with it.
    targets: tuple[np.ndarray, ...] = ()


def staged(block: Kernel) -> Kernel:
    """`block` for `summing`, if its positions are rows of the gradient. Its `ScanWork` must be given the `Rows`.

    The rows can then be made on a stage, and from there be streamed or added to the gradient.
    """

    @helper
    @named_after(block)
    def stage_rows(
        first: int, scales: Any, losses: Any, gradients: Any, inputs: Any, way: int, size: int, targets: Any, data: Any
    ) -> None:
        stage = scratch(BUFFER_SIZE, losses)
        if size * len(gradients) > BUFFER_SIZE or (way == STREAMED and not is_large(gradients[0])):
            way = _DIRECT
        step = BLOCK if way == _DIRECT else max(BUFFER_STEP // size, 1)
        for done in range(0, len(losses), step):
            own = losses[done : done + step]
            at, count = (first + done) * size, len(own) * size
            slopes = gradients if way == _DIRECT else buffer_views(gradients, stage, at, count)
            block(first + done, scales[done:], own, slopes, inputs, *data)
            for k in range(0 if way == _DIRECT else len(gradients)):
                rows, result = stage[k * count :], gradients[k][at : at + count]
                if way == STREAMED:
                    stream(rows, result, inputs + targets, at + count)
                for c in range(count if way == _ADDED else 0):
                    result[c] += rows[c]

    return stage_rows


def over_pieces(scan: Kernel, table: Any, frame: BatchInfo, size: int, width: int, cost: int, *arguments: Any) -> int:
    """Run a kernel on `size` positions, add to the [1, 3, columns] `table`, and give the kernel's refusal or 0.

    Each piece has a table of its own, which must stay small beside the piece.
    """
    pieces = parallel.chunk_count(size, cost, 16 * table.size)
    if pieces == 1:
        return scan.serial(0, size, table, width, frame.columns, frame.weights, *arguments)
    tables = np.zeros((pieces, *table.shape[1:]))
    refusal = parallel.parallel_for(scan, size, pieces, tables, width, frame.columns, frame.weights, *arguments)
    _add(table, tables)
    return refusal


def _add(table: np.ndarray, tables: Any) -> None:
    with np.errstate(invalid="ignore", over="ignore"):
        table += np.add.reduce(tables)


class CountedWork(BoundLoss):
    """A batch with one table of totals, over which kernels run in pieces that share no buffer."""

    def __init__(self, rule: Reduction, input: Any, frame: BatchInfo, samples: int, width: int) -> None:
        self.input, self._frame, self._samples, self._width = input, frame, samples, width
        self._one_table = np.zeros((1, 3, frame.n_columns))
        self._table = self._one_table[0]
        self.totals = Totals._of([rule], [self._table])

    def count(self, count: Kernel, data: tuple[Any, ...]) -> int:
        """Fill divisors and counts with a `counting` kernel. Returns the position of the first bad target, or -1."""
        return self._scan(count, COUNTING_COST, data) - 1

    def count_all(self, per_sample: int) -> None:
        """Fill divisors and counts for a batch without a mask, in which every sample counts `per_sample` times."""
        frame, table = self._frame, self._table
        if frame.n_columns == 1 and not len(frame.weights):
            table[DIVISOR, 0] = table[COUNT, 0] = self._samples * per_sample
        else:
            table[DIVISOR:] = frame.column_weights(self._samples) * per_sample

    def _scan(self, scan: Kernel, cost: int, *arguments: Any) -> int:
        size = self._samples * self._width
        return over_pieces(scan, self._one_table, self._frame, size, self._width, cost, *arguments)


class ScanWork(CountedWork):
    """Runs the `summing` kernel of a compiled criterion."""

    #: Called if a sum turns out NaN. It raises if bad input is the cause.
    explain_nan: Callable[[], None] | None = None

    def __init__(
        self, rule: Reduction, input: Any, frame: BatchInfo, samples: int, width: int, total: Kernel,
        data: tuple[Any, ...], rows: Rows | None = None,
    ) -> None:  # fmt: skip
        super().__init__(rule, input, frame, samples, width)
        self._total, self._data, self._rows = total, data, rows

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None, add: bool = False) -> None:
        inputs, samples, width = _flat(self.input), self._samples, self._width
        if coefficients is None:
            scales, gradients = NO_COEFFICIENTS, (NO_GRADIENT[inputs[0].dtype],) * len(inputs)
        else:
            scales, gradients = coefficients[0], _flat(gradient)
        if not (numbers := inputs[0].size):
            return
        rows, add = self._rows, add and coefficients is not None
        adds_itself = rows is not None and rows.size * len(inputs) <= BUFFER_SIZE
        mends = (add and not adds_itself) or (coefficients is not None and len(self._frame.weights) > 0)
        way = _DIRECT if mends else _ADDED if add else STREAMED
        data = (gradients, inputs, *self._data) if rows is None else (gradients, inputs, way, *rows, self._data)
        if mends:
            chunks = parallel.chunk_count(
                samples, numbers // samples, max(parallel.PYTHON_GRAIN, 16 * self._table.size)
            )
            tables = np.zeros((chunks, *self._table.shape))

            def task(chunk: int, start: int, stop: int) -> None:
                tables[chunk] = self._mending(scales, data, add, start, stop)

            parallel.parallel_for(task, samples, chunks)
            _add(self._table, tables)
        else:
            self._scan(self._total, numbers // (samples * width), scales, data)
        if self.explain_nan and any(map(math.isnan, self._table[SUM].tolist())):
            self.explain_nan()

    def _mending(self, scales: np.ndarray, data: tuple[Any, ...], add: bool, start: int, stop: int) -> np.ndarray:
        """The table of some whole samples. What the kernel does not know of is put right in their gradient."""
        frame, width, tables = self._frame, self._width, np.zeros_like(self._one_table)
        pieces = [gradient.reshape(self._samples, -1)[start:stop] for gradient in data[0]]
        before = [piece.copy() for piece in pieces] if add else []
        arguments = tables, width, frame.columns, frame.weights, scales, data
        self._total.serial(start * width, stop * width, *arguments)
        for piece in pieces if len(frame.weights) else ():
            piece[frame.weights[start:stop] == 0] = 0  # A sample of weight 0 is absent, even if it holds NaN.
        if add:
            copy_or_add(pieces, before, add)
        return tables[0]


def _flat(tree: Any) -> tuple[np.ndarray, ...]:
    if isinstance(tree, np.ndarray):
        return (tree.ravel(),)
    return tuple(values_of(leaf).ravel() for leaf in leaves(tree))
