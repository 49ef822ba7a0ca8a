"""The kernels of recurrent cells: what each cell does at one step, and the loops over steps and sequences.

Sequences pass all their steps in groups, the longest first. So those that reach a step are the first of those at the
step before, and one product serves them all. Their rows stay where they are in the batch.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sparkdl_criteria.backend.gemm import PANEL, gemm
from sparkdl_criteria.backend.jit import helper, kernel, named_after
from sparkdl_criteria.backend.simd.intrinsics import prefetch
from sparkdl_criteria.backend.simd.vector_math import ONE, ZERO, sigmoid, tanh
from sparkdl_criteria.backend.simd.vectors import load_part, splat, store, store_part, where, width

#: The products of so many sequences are still in the cache when their gates are computed.
GROUP = 48
Kernel = Callable[..., None]


@helper
def _get(array: np.ndarray, row: int, part: int, units: Any) -> Any:
    """Some units of one gate of a row. `units` is the first of them, their count, and the size of a gate."""
    return load_part(array, row * array.shape[1] + part * units[2] + units[0], units[1], 0)


@helper
def _put(array: np.ndarray, row: int, part: int, units: Any, lanes: Any) -> None:
    at = row * array.shape[1] + part * units[2] + units[0]
    if units[1] == width(array):  # Without AVX-512 a masked store is slow.
        store(array, at, lanes)
    else:
        store_part(array, at, units[1], lanes)


@helper
def _fetch(array: np.ndarray, row: int, units: Any) -> None:
    """Ask for these units of all gates. The processor cannot guess where the next sequence lies."""
    for at in range(units[0], array.shape[1], units[2]):
        prefetch(array, row * array.shape[1] + at)


@helper
def _flowing(slope: Any, live: Any, least: Any, like: np.ndarray) -> Any:
    """0 where a slope has faded, and where nothing flows back, even through the NaN that padding may hold."""
    return where(live, where(math.copysign(slope, ONE) < least, ZERO, slope), splat(0, like))


def _stepping(cell: Callable[..., Any]) -> Kernel:
    """The forward kernel around `cell(given, fed, carried)`.

    `given` and `fed` hold what the input and the last output add to each gate. The cell returns its gates, what it
    carries to the next step, one more value for its derivative, and its output.
    """

    @kernel
    @named_after(cell)
    def forward(walk: Any, panels: np.ndarray, biases: np.ndarray, tape: Any, y: np.ndarray, room: Any) -> None:
        (firsts, lengths, direction, masks), (gates, kept, read), (state, products) = walk, tape, room
        size, breadth, flat = y.shape[1], gates.shape[1], (state.reshape(-1), products.reshape(-1))
        last_gate = breadth // size - 1
        for first in range(0, len(lengths), GROUP):
            count = min(len(lengths) - first, GROUP)
            for step in range(lengths[first]):
                while lengths[first + count - 1] <= step:
                    count -= 1
                if step:
                    factors = (flat[0], size, 1), (panels, size * PANEL)
                    gemm(count, breadth, size, *factors, (flat[1], breadth), False, panels[:0])
                for k in range(count):
                    row, ahead = (
                        firsts[first + k] + step * direction,
                        firsts[first + (k + 1) % count] + step * direction,
                    )
                    for unit in range(0, size, width(y)):
                        units, zero = (unit, min(size - unit, width(y)), size), splat(0, y)
                        _fetch(gates, ahead, units)
                        given = _biased(gates, row, True, biases, 0, last_gate, units)
                        fed = _biased(products, k, step > 0, biases, 1, last_gate, units)
                        carried = _get(kept, row - direction, 0, units) if step else zero
                        values, carried, extra, output = cell(given, fed, carried)
                        for part in range(len(values)):
                            _put(gates, row, part, units, values[part])
                        _put(kept, row, 0, units, carried)
                        _put(kept, row, 1, units, extra)
                        _put(read, row, 0, units, _get(state, k, 0, units) if step else zero)
                        _put(y, row, 0, units, output)
                        _put(state, k, 0, units, output * _get(masks, first + k, 0, units) if len(masks) else output)

    return forward


@helper
def _biased(array: np.ndarray, row: int, filled: bool, biases: np.ndarray, side: int, last: int, units: Any) -> Any:
    """Four gates of a row with their biases. A cell of three gets its `last` twice."""
    a, b, c, d = _four(biases, side, last, units)
    if not filled:
        return a, b, c, d
    first, second, third, fourth = _four(array, row, last, units)
    return a + first, b + second, c + third, d + fourth


@helper
def _four(array: np.ndarray, row: int, last: int, units: Any) -> Any:
    return (
        _get(array, row, 0, units),
        _get(array, row, 1, units),
        _get(array, row, 2, units),
        _get(array, row, last, units),
    )


def _stepping_back(cell: Callable[..., Any]) -> Kernel:
    """The backward kernel around `cell(gates, carried before, extra, slope of output, slope of carried)`.

    The cell returns the slopes of what was given to each gate, of what was fed to it, and of what it was carried.
    """

    @kernel
    @named_after(cell)
    def backward(walk: Any, panels: np.ndarray, tape: Any, dy: np.ndarray, slopes: Any, room: Any, least: Any) -> None:
        (firsts, lengths, direction, masks), (gates, kept, _), (given_slopes, fed_slopes) = walk, tape, slopes
        (state, products, carry), size, breadth = room, dy.shape[1], gates.shape[1]
        flat, last_gate = (state.reshape(-1), products.reshape(-1)), breadth // size - 1
        for first in range(0, len(lengths), GROUP):
            count = 0
            for step in range(lengths[first] - 1, -1, -1):
                begun = count
                while count < min(len(lengths) - first, GROUP) and lengths[first + count] > step:
                    count += 1
                factors = (flat[1], breadth, 1), (panels, breadth * PANEL)
                gemm(begun, size, breadth, *factors, (flat[0], size), False, panels[:0])
                for k in range(count):
                    row, ahead = (
                        firsts[first + k] + step * direction,
                        firsts[first + (k + 1) % count] + step * direction,
                    )
                    for unit in range(0, size, width(dy)):
                        units, zero = (unit, min(size - unit, width(dy)), size), splat(0, dy)
                        _fetch(gates, ahead, units)
                        pull, held = _get(dy, row, 0, units), zero
                        if k < begun:
                            back, held = _get(state, k, 0, units), _get(carry, k, 0, units)
                            pull = pull + (back * _get(masks, first + k, 0, units) if len(masks) else back)
                        before, live = (
                            _get(kept, row - direction, 0, units) if step else zero,
                            (pull != 0) | (held != 0),
                        )
                        values, extra = _four(gates, row, last_gate, units), _get(kept, row, 1, units)
                        given, fed, held = cell(values, before, extra, pull, held)
                        for part in range(len(given)):
                            slope = _flowing(fed[part], live, least, dy)
                            _put(products, k, part, units, slope)
                            _put(given_slopes, row, part, units, _flowing(given[part], live, least, dy))
                            if len(fed_slopes):
                                _put(fed_slopes, row, part, units, slope)
                        _put(carry, k, 0, units, _flowing(held, live, least, dy))

    return backward


@_stepping
@helper
def lstm_forward(given: Any, fed: Any, memory: Any) -> Any:
    """The gates are input, forget, cell and output. It carries the memory."""
    admit, keep, show = sigmoid(given[0] + fed[0]), sigmoid(given[1] + fed[1]), sigmoid(given[3] + fed[3])
    new = tanh(given[2] + fed[2])
    memory = keep * memory + admit * new
    squashed = tanh(memory)
    return (admit, keep, new, show), memory, squashed, show * squashed


@_stepping_back
@helper
def lstm_backward(gates: Any, before: Any, squashed: Any, pull: Any, held: Any) -> Any:
    """The derivative of `lstm_forward`."""
    admit, keep, new, show = gates
    held = held + pull * show * (ONE - squashed * squashed)
    slopes = (
        held * new * admit * (ONE - admit),
        held * before * keep * (ONE - keep),
        held * admit * (ONE - new * new),
        pull * squashed * show * (ONE - show),
    )
    return slopes, slopes, held * keep


@_stepping
@helper
def gru_forward(given: Any, fed: Any, before: Any) -> Any:
    """The gates are reset, update and new. It carries its output."""
    reset, keep = sigmoid(given[0] + fed[0]), sigmoid(given[1] + fed[1])
    new = tanh(given[2] + reset * fed[2])
    output = new + keep * (before - new)
    return (reset, keep, new), output, fed[2], output


@_stepping_back
@helper
def gru_backward(gates: Any, before: Any, fed: Any, pull: Any, held: Any) -> Any:
    """The derivative of `gru_forward`."""
    (reset, keep, new, _), pull = gates, pull + held
    of_new = pull * (ONE - keep) * (ONE - new * new)
    of_reset, of_keep = of_new * fed * reset * (ONE - reset), pull * (before - new) * keep * (ONE - keep)
    return (of_reset, of_keep, of_new), (of_reset, of_keep, of_new * reset), pull * keep
