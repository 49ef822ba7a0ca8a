"""The loops over sequences, steps and hidden units that turn a cell's equations into a kernel.

Sequences go through all their steps in groups, the longest first. So those that reach a step are the first of those at
the step before, and one matrix product serves them all. Their rows stay where they are in the batch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.gemm import PANEL, gemm
from sparkdl_criteria.backend.jit import helper, kernel, named_after
from sparkdl_criteria.backend.simd.intrinsics import prefetch
from sparkdl_criteria.backend.simd.vector_math import ONE, ZERO
from sparkdl_criteria.backend.simd.vectors import Vector, load_part, splat, store, store_part, where, width

#: The products of this many sequences are still in the cache when their gates are computed.
GROUP_SIZE = 48
Kernel = Callable[..., None]
#: A vector for each gate. A cell is always given four, so one with three gates gets its last twice.
#: Functions such as `sigmoid` work on vectors too, but are annotated with float.
Gates = tuple[Vector | float, ...]


class Step(NamedTuple):
    """What a cell computes at one step."""

    gates: Gates
    #: What it is given again at the next step.
    carry: Vector
    #: One more value that its derivative needs.
    saved: Vector | float
    output: Vector


class StepGrads(NamedTuple):
    """The gradients of a cell's arguments at one step."""

    ih: Gates
    hh: Gates
    carry: Vector


class Schedule(NamedTuple):
    """The sequences to run, from the longest to the shortest."""

    #: The row of each one's first step, which in the reverse direction is its last row.
    first_rows: np.ndarray
    lengths: np.ndarray
    #: 1 or -1.
    direction: int
    #: Dropout's factors for each one's hidden state. Without dropout it is empty.
    masks: np.ndarray


class Trace(NamedTuple):
    """What the forward kernel saves, with a row for each step."""

    #: It starts as the input times weight_ih, and the kernel overwrites that with the gates.
    gates: np.ndarray
    #: `Step.carry` and `Step.saved`, side by side.
    carries: np.ndarray
    #: The previous output after dropout, which weight_hh multiplied.
    hidden_inputs: np.ndarray


class _Units(NamedTuple):
    """The hidden units in one vector."""

    first: int
    lanes: int
    hidden_size: int


def forward_loop(cell: Callable[[Gates, Gates, Vector], Step]) -> Kernel:
    """The kernel that calls `cell(ih, hh, previous carry)` at each step.

    It takes the transposed weight_hh packed for `gemm`, bias_ih and bias_hh as two rows, and buffers for a group's
    hidden state and for its product with weight_hh.
    """

    @kernel
    @named_after(cell)
    def forward(
        schedule: Schedule,
        weight_hh: np.ndarray,
        biases: np.ndarray,
        trace: Trace,
        y: np.ndarray,
        buffers: tuple[np.ndarray, ...],
    ) -> None:
        first_rows, lengths, direction, masks = schedule
        (gates, carries, hidden_inputs), (hidden, products) = trace, buffers
        size, gates_size, flat = y.shape[1], gates.shape[1], (hidden.reshape(-1), products.reshape(-1))
        last_gate = gates_size // size - 1
        for first in range(0, len(lengths), GROUP_SIZE):
            active = min(len(lengths) - first, GROUP_SIZE)
            for step in range(lengths[first]):
                while lengths[first + active - 1] <= step:
                    active -= 1
                if step:
                    factors = (flat[0], size, 1), (weight_hh, size * PANEL)
                    gemm(active, gates_size, size, *factors, (flat[1], gates_size), False, weight_hh[:0])
                for k in range(active):
                    row = first_rows[first + k] + step * direction
                    next_row = first_rows[first + (k + 1) % active] + step * direction
                    for unit in range(0, size, width(y)):
                        units, zero = _Units(unit, min(size - unit, width(y)), size), splat(0, y)
                        _prefetch_gates(gates, next_row, units)
                        ih = _with_bias(gates, row, True, biases, 0, last_gate, units)
                        hh = _with_bias(products, k, step > 0, biases, 1, last_gate, units)
                        carry = _load(carries, row - direction, 0, units) if step else zero
                        values, carry, saved, h = cell(ih, hh, carry)
                        for gate in range(len(values)):
                            _store(gates, row, gate, units, values[gate])
                        _store(carries, row, 0, units, carry)
                        _store(carries, row, 1, units, saved)
                        _store(hidden_inputs, row, 0, units, _load(hidden, k, 0, units) if step else zero)
                        _store(y, row, 0, units, h)
                        _store(hidden, k, 0, units, h * _load(masks, first + k, 0, units) if len(masks) else h)

    return forward


def backward_loop(cell: Callable[[Gates, Vector, Vector, Vector, Vector], StepGrads]) -> Kernel:
    """The kernel that calls `cell(gates, previous carry, saved, grad of output, grad of carry)` at each step.

    It fills `grad_gates`, a pair of arrays for `ih` and `hh` of which the second may be empty. It takes weight_hh
    packed for `gemm`, and buffers for a group's gradients of the hidden state, of `hh` and of the carry.
    """

    @kernel
    @named_after(cell)
    def backward(
        schedule: Schedule,
        weight_hh: np.ndarray,
        trace: Trace,
        grad_output: np.ndarray,
        grad_gates: tuple[np.ndarray, np.ndarray],
        buffers: tuple[np.ndarray, ...],
        negligible: float,
    ) -> None:
        first_rows, lengths, direction, masks = schedule
        (gates, carries, _), (grad_ih, grad_hh), (grad_hidden, grad_products, grad_carries) = trace, grad_gates, buffers
        size, gates_size = grad_output.shape[1], gates.shape[1]
        flat, last_gate = (grad_hidden.reshape(-1), grad_products.reshape(-1)), gates_size // size - 1
        for first in range(0, len(lengths), GROUP_SIZE):
            active = 0
            for step in range(lengths[first] - 1, -1, -1):
                with_later_step = active
                while active < min(len(lengths) - first, GROUP_SIZE) and lengths[first + active] > step:
                    active += 1
                factors = (flat[1], gates_size, 1), (weight_hh, gates_size * PANEL)
                gemm(with_later_step, size, gates_size, *factors, (flat[0], size), False, weight_hh[:0])
                for k in range(active):
                    row = first_rows[first + k] + step * direction
                    next_row = first_rows[first + (k + 1) % active] + step * direction
                    for unit in range(0, size, width(gates)):
                        units, zero = _Units(unit, min(size - unit, width(gates)), size), splat(0, gates)
                        _prefetch_gates(gates, next_row, units)
                        grad_h, grad_carry = _load(grad_output, row, 0, units), zero
                        if k < with_later_step:
                            later, grad_carry = _load(grad_hidden, k, 0, units), _load(grad_carries, k, 0, units)
                            grad_h = grad_h + (later * _load(masks, first + k, 0, units) if len(masks) else later)
                        carry = _load(carries, row - direction, 0, units) if step else zero
                        has_grad = (grad_h != 0) | (grad_carry != 0)
                        values, saved = _load_gates(gates, row, last_gate, units), _load(carries, row, 1, units)
                        grads = cell(values, carry, saved, grad_h, grad_carry)
                        for gate in range(len(grads.ih)):
                            grad = _flushed(grads.hh[gate], has_grad, negligible, gates)
                            _store(grad_products, k, gate, units, grad)
                            _store(grad_ih, row, gate, units, _flushed(grads.ih[gate], has_grad, negligible, gates))
                            if len(grad_hh):
                                _store(grad_hh, row, gate, units, grad)
                        _store(grad_carries, k, 0, units, _flushed(grads.carry, has_grad, negligible, gates))

    return backward


@helper
def _load(array: np.ndarray, row: int, gate: int, units: _Units) -> Vector:
    """Some units of one gate, in a row that has its gates side by side."""
    return load_part(array, row * array.shape[1] + gate * units.hidden_size + units.first, units.lanes, 0)


@helper
def _store(array: np.ndarray, row: int, gate: int, units: _Units, values: Vector | float) -> None:
    at = row * array.shape[1] + gate * units.hidden_size + units.first
    if units.lanes == width(array):  # Without AVX-512 a masked store is slow.
        store(array, at, values)
    else:
        store_part(array, at, units.lanes, values)


@helper
def _load_gates(array: np.ndarray, row: int, last_gate: int, units: _Units) -> Gates:
    return (
        _load(array, row, 0, units),
        _load(array, row, 1, units),
        _load(array, row, 2, units),
        _load(array, row, last_gate, units),
    )


@helper
def _with_bias(
    array: np.ndarray, row: int, is_filled: bool, biases: np.ndarray, bias_row: int, last_gate: int, units: _Units
) -> Gates:
    """The gates of a row plus their biases. A row that is not filled counts as 0."""
    bias = _load_gates(biases, bias_row, last_gate, units)
    if not is_filled:
        return bias
    values = _load_gates(array, row, last_gate, units)
    return bias[0] + values[0], bias[1] + values[1], bias[2] + values[2], bias[3] + values[3]


@helper
def _prefetch_gates(array: np.ndarray, row: int, units: _Units) -> None:
    """The processor cannot guess where the next sequence lies."""
    for at in range(units.first, array.shape[1], units.hidden_size):
        prefetch(array, row * array.shape[1] + at)


@helper
def _flushed(grad: Vector | float, has_grad: Vector, negligible: float, like: np.ndarray) -> Vector:
    """`grad`, but 0 where it is negligible, and where no gradient arrived, since padding may have made it NaN."""
    return where(has_grad, where(math.copysign(grad, ONE) < negligible, ZERO, grad), splat(0, like))
