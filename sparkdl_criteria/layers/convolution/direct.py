"""Convolution with a stride of 1, straight from a padded copy of each sample.

In that copy, laid flat, each weight meets the input at a fixed distance from the output. So a vector of outputs needs
only a load at each distance, and no window is unfolded. Outputs that fall on the padding are computed and thrown away.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.backend.gemm import counted_loop
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import scratch
from sparkdl_criteria.backend.simd.streaming import until_aligned
from sparkdl_criteria.backend.simd.vectors import (
    Vector,
    folded,
    has_wide_registers,
    load,
    load_part,
    store,
    store_part,
    vector_type,
    widen,
    width,
)
from sparkdl_criteria.backend.thread_pool import parallel_kernel

#: Channels are taken in groups of so many, and cells in runs of at most so many.
_GROUP, _RUN = 8, 48
# So many cells of all channels stay in the cache while each weight passes them.
_STRETCH = 16 * _RUN
_SUMS = 24
# In multiplications. Less takes no longer than clearing a thread's padded copies.
_SMALLEST_PIECE = 1 << 19


def _register_tile(context: Any, array: Any) -> tuple[int, int, int]:
    """Channels by vectors, to fill three quarters of the registers, and the numbers in one register."""
    lanes = vector_type(array).count
    return (8, 3, lanes) if has_wide_registers(context) else (4, 3, lanes // 2)


@intrinsic
def _tile_shape(_: Any, array: Any) -> Any:
    kind = types.UniTuple(types.intp, 3)
    return kind(array), lambda context, builder, *_: context.make_tuple(
        builder, kind, list(map(cgutils.intp_t, _register_tile(context, array)))
    )


class _Emitter:
    """A tile of sums in registers, and loads from flat arrays."""

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.height, self.breadth, lanes = _register_tile(context, signature.args[0])
        self.builder, self.kind = builder, Vector(signature.args[0].dtype, lanes)
        self.vector = context.get_value_type(self.kind)
        arrays = [own for own in zip(signature.args, args, strict=True) if isinstance(own[0], types.Array)]
        self.data = [context.make_array(kind)(context, builder, value).data for kind, value in arrays]
        zero = ir.Constant(self.vector, None)
        cells = [(i, j) for i in range(self.height) for j in range(self.breadth)]
        self.sums = {cell: cgutils.alloca_once_value(builder, zero) for cell in cells}

    def place(self, data: Any, *terms: Any) -> Any:
        for term in terms:
            data = self.builder.gep(data, [cgutils.intp_t(term) if isinstance(term, int) else term])
        return data

    def lanes(self, data: Any, *terms: Any) -> Any:
        return self.builder.bitcast(self.place(data, *terms), self.vector.as_pointer())

    def add(self, cell: tuple[int, int], a: Any, b: Any) -> None:
        builder, term = self.builder, self.builder.fmul(a, b, flags=("contract",))
        builder.store(builder.fadd(builder.load(self.sums[cell]), term, flags=("contract",)), self.sums[cell])


@intrinsic
def _outputs(_: Any, x: Any, distances: Any, weights: Any, y: Any, taps: Any, pitch: Any) -> Any:
    """y[i * pitch + k] = sum over t of weights[t * _GROUP + i] * x[distances[t] + k], for a register tile."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile = _Emitter(context, builder, signature, args)
        (source, steps, factors, result), lanes = tile.data, tile.kind.count
        with counted_loop(builder, args[4], 1) as tap:
            distance, row = builder.load(tile.place(steps, tap)), builder.mul(tap, tap.type(_GROUP))
            columns = [builder.load(tile.lanes(source, distance, j * lanes), align=1) for j in range(tile.breadth)]
            for i in range(tile.height):
                factor = widen(context, builder, builder.load(tile.place(factors, row, i)), x.dtype, tile.kind)
                for j, column in enumerate(columns):
                    tile.add((i, j), factor, column)
        for (i, j), total in tile.sums.items():
            builder.store(builder.load(total), tile.lanes(result, builder.mul(args[5], tap.type(i)), j * lanes), 1)
        return context.get_dummy_value()

    return types.none(x, distances, weights, y, types.intp, types.intp), generate


@intrinsic
def _overlaps(_: Any, x: Any, distances: Any, y: Any, sums: Any, vectors: Any, pitch: Any) -> Any:
    """Number (i, j) of `sums` = the sum over `vectors` of y[i * pitch + k] * x[distances[j] + k]."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile = _Emitter(context, builder, signature, args)
        (source, steps, slopes, result), lanes = tile.data, tile.kind.count
        starts = [tile.place(source, builder.load(tile.place(steps, j))) for j in range(tile.breadth)]
        rows = [tile.place(slopes, builder.mul(args[5], cgutils.intp_t(i))) for i in range(tile.height)]
        with counted_loop(builder, args[4], 1) as step:
            at = builder.mul(step, step.type(lanes))
            columns = [builder.load(tile.lanes(start, at), align=1) for start in starts]
            for i, row in enumerate(rows):
                factor = builder.load(tile.lanes(row, at), align=1)
                for j, column in enumerate(columns):
                    tile.add((i, j), factor, column)
        for number, total in enumerate(tile.sums.values()):
            builder.store(folded(builder, builder.load(total), ir.IRBuilder.fadd), tile.place(result, number))
        return context.get_dummy_value()

    return types.none(x, distances, y, sums, types.intp, types.intp), generate


@helper
def _move_rows(plain: Any, padded: Any, channels: int, sizes: Any, pitches: Any, bias: Any, inwards: bool) -> None:
    """Copy [channels, *sizes] into its padded form, or out of it while adding a bias for each channel."""
    at, lanes = 0, width(plain)
    for c in range(channels):
        for t in range(sizes[0]):
            for h in range(sizes[1]):
                place = c * pitches[0] + t * pitches[1] + h * pitches[2]
                for w in range(0, sizes[2], lanes):
                    count = min(sizes[2] - w, lanes)
                    if inwards:
                        some = load(plain, at + w) if count == lanes else load_part(plain, at + w, count, 0)
                        store(padded, place + w, some)
                    elif count == lanes:
                        store(plain, at + w, load(padded, place + w) + bias[c])
                    else:
                        store_part(plain, at + w, count, load(padded, place + w) + bias[c])
                at += sizes[2]


@helper
def _cleared(room: np.ndarray, inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The padded copies of input and output, with zeros as padding. They start a cache line."""
    room = room[until_aligned(room) :]
    for k in range(len(room)):
        room[k] = 0
    return room[:inputs], room[inputs:]


@parallel_kernel
def _convolve(
    piece: int, start: int, stop: int, x: Any, y: Any, weights: Any, bias: Any, distances: Any, rooms: Any, plan: Any
) -> None:
    (inputs, outputs, pitches, corner, cells), (height, breadth, lanes) = plan, _tile_shape(y)
    source, result = _cleared(rooms[piece], inputs[0] * pitches[0])
    taps, pitch = len(distances), pitches[0]
    (
        source[distances[-1] + cells - 1],
        result[-(-len(bias) // _GROUP) * _GROUP * pitch - 1],
    )  # Read if bounds are checked.
    for sample in range(start, stop):
        _move_rows(x[sample], source[corner:], inputs[0], inputs[1:], pitches, bias, True)
        for at in range(0, cells, breadth * lanes):
            for c in range(0, len(bias), height):
                own = weights[c // _GROUP * _GROUP * taps + c % _GROUP :]
                _outputs(source[at:], distances, own, result[c * pitch + at :], taps, pitch)
        _move_rows(y[sample], result, outputs[0], outputs[1:], pitches, bias, False)


@parallel_kernel
def _weight_slopes(
    piece: int, start: int, stop: int, x: Any, y: Any, totals: Any, distances: Any, rooms: Any, plan: Any
) -> None:
    """Add to `totals`, of [pieces, channels, distances]. The last two are filled up to whole tiles."""
    (inputs, outputs, pitches, corner, cells), (height, breadth, lanes) = plan, _tile_shape(y)
    (source, result), slopes = _cleared(rooms[piece], inputs[0] * pitches[0]), totals[piece]
    sums, pitch = scratch(_SUMS, y), pitches[0]
    source[distances[-3] + cells - 1], result[len(slopes) * pitch - 1]  # Read if bounds are checked.
    for sample in range(start, stop):
        _move_rows(x[sample], source[corner:], inputs[0], inputs[1:], pitches, sums, True)
        _move_rows(y[sample], result, outputs[0], outputs[1:], pitches, sums, True)
        for at in range(0, cells, _STRETCH):
            vectors = min(cells - at, _STRETCH) // lanes
            for c in range(0, outputs[0], height):
                for tap in range(0, len(distances), breadth):
                    _overlaps(source[at:], distances[tap:], result[c * pitch + at :], sums, vectors, pitch)
                    for i in range(height):
                        for j in range(breadth):
                            slopes[c + i, tap + j] += sums[i * breadth + j]


class Layout(NamedTuple):
    """The padded form of one sample. Each size and pad is a triple for depth, height and width."""

    sizes: tuple[int, ...]
    window: tuple[int, ...]
    #: Before the input; what follows it is decided by the outputs.
    pads: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    @functools.lru_cache(maxsize=64)  # noqa: B019
    def reversed(self) -> "Layout":
        """That of the convolution which gives the input's gradient."""
        pads = tuple(size - 1 - pad for size, pad in zip(self.window, self.pads, strict=True))
        return Layout(self.outputs, self.window, pads, self.sizes)

    @property
    def _extents(self) -> list[int]:
        """The padding after a row is also that before the next."""
        return [max(size + pad, out + window - 1 - pad, out) for size, window, pad, out in zip(*self, strict=True)]

    @property
    def cells(self) -> int:
        """The outputs that are computed, the useless ones included."""
        _, rows, columns = self._extents
        return _rounded(((self.outputs[0] - 1) * rows + self.outputs[1] - 1) * columns + self.outputs[2], _RUN)

    @property
    def pitch(self) -> int:
        """The room of a channel: an odd number of cache lines, so that channels do not compete for one set."""
        _, rows, columns = self._extents
        reach = (self.window[0] * rows + self.window[1]) * columns + self.window[2]
        return _rounded(max(self.cells, self.sizes[0] * rows * columns) + reach + 16, 32) + 16

    def convolve(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """[samples, inputs × cells] and [outputs, inputs, *window] to [samples, outputs × cells]."""
        y, taps = np.empty((len(x), len(weight) * math.prod(self.outputs)), x.dtype), weight[0].size
        packed = np.zeros((_rounded(len(weight), _GROUP), taps), x.dtype)
        packed[: len(weight)] = weight.reshape(len(weight), taps)
        packed, (distances, geometry) = (
            packed.reshape(-1, _GROUP, taps).swapaxes(1, 2).ravel(),
            _plan(self, *weight.shape[:2]),
        )
        rooms = self._rooms(x, geometry)
        parallel.parallel_for(_convolve, len(x), len(rooms), x, y, packed, bias, distances, rooms, geometry)
        return y

    def weight_slopes(self, x: np.ndarray, gradient: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The gradient of a weight of that shape, as [outputs, all other axes]."""
        distances, geometry = _plan(self, *shape[:2])
        filled, rooms = np.resize(distances, _rounded(len(distances), 3)), self._rooms(x, geometry)
        totals = np.zeros((len(rooms), _rounded(shape[0], _GROUP), len(filled)), x.dtype)
        parallel.parallel_for(_weight_slopes, len(x), len(rooms), x, gradient, totals, filled, rooms, geometry)
        return totals.sum(axis=0)[: shape[0], : len(distances)]

    def _rooms(self, x: np.ndarray, geometry: tuple[Any, ...]) -> np.ndarray:
        """For the padded copies of each piece."""
        (inputs, *_), (outputs, *_), (pitch, *_), _, cells = geometry
        pieces = parallel.chunk_count(len(x), inputs * outputs * math.prod(self.window) * cells, _SMALLEST_PIECE)
        shape = min(pieces, parallel.get_num_threads()), (inputs + _rounded(outputs, _GROUP)) * pitch + 16
        return np.empty(shape, x.dtype)


@functools.lru_cache(maxsize=64)
def _plan(layout: Layout, outputs: int, inputs: int) -> tuple[np.ndarray, tuple[Any, ...]]:
    """The distance of each weight's input from its output, and the geometry for the kernels."""
    _, rows, columns = layout._extents
    steps, pitch = (rows * columns, columns, 1), layout.pitch
    corner = int(np.dot(layout.pads, steps))
    distances = np.dot((pitch, *steps), np.indices((inputs, *layout.window)).reshape(4, -1))
    return distances, ((inputs, *layout.sizes), (outputs, *layout.outputs), (pitch, *steps[:2]), corner, layout.cells)


def _rounded(count: int, unit: int) -> int:
    return -(-count // unit) * unit
