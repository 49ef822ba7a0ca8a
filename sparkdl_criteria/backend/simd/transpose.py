"""Transposing short rows, so that one vector holds the same column of many rows.

Shuffles are cheap only within 128 bits. So rows move in segments of that size, and each quarter of a vector transposes
one square of segments. A row's last segment overlaps the one before it, which saves masks.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparkdl_criteria.backend.compiler import (
    BaseContext,
    Lowering,
    Signature,
    Structure,
    TypingContext,
    Values,
    array_struct,
    check_bounds,
)
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import opaque, prefetch, scratch
from sparkdl_criteria.backend.simd.vectors import int32_vector, shuffle, vector_type, width

_QUARTERS, _PREFETCH_DISTANCE = 4, 4096


def _transposed(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Interleaving the two halves of a square log2(side) times transposes it."""
    side, count = len(vectors), vectors[0].type.count
    half = side // 2
    orders = [[k - k % side + start + k % side // 2 + k % 2 * count for k in range(count)] for start in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [builder.shuffle_vector(a, b, int32_vector(order)) for a, b in pairs for order in orders]
    return vectors


def _segment_mover(to_tile: bool) -> Callable[..., None]:
    @intrinsic
    def move(
        _: TypingContext, x: types.Array, starts: types.Array, tile: types.Array, pitch: types.Integer
    ) -> Lowering:
        """Between `x[starts[k] + c]` and `tile[c * pitch + k]`, for each lane k and each c of a segment."""
        lanes = vector_type(x).count
        side = lanes // _QUARTERS

        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
            arrays = [array_struct(context, builder, array, args[k]) for k, array in enumerate((x, starts, tile))]

            def address(array: Structure, at: ir.Value, count: int) -> ir.Value:
                check_bounds(context, builder, array, at, at.type(count))
                vector = ir.VectorType(context.get_value_type(x.dtype), count)
                return builder.bitcast(builder.gep(array.data, [at]), vector.as_pointer())

            firsts = [builder.load(builder.gep(arrays[1].data, [cgutils.intp_t(k)])) for k in range(lanes)]
            segments = [address(arrays[0], at, side) for at in firsts]
            columns = [address(arrays[2], builder.mul(args[3], cgutils.intp_t(c)), lanes) for c in range(side)]
            if to_tile:
                parts = [builder.load(segment, align=1) for k in range(side) for segment in segments[k::side]]
                while len(parts) > side:
                    joined = int32_vector(range(2 * parts[0].type.count))
                    parts = [builder.shuffle_vector(a, b, joined) for a, b in zip(parts[::2], parts[1::2], strict=True)]
                for vector, column in zip(_transposed(builder, parts), columns, strict=True):
                    builder.store(vector, column, 1)
            else:
                vectors = _transposed(builder, [builder.load(column, align=1) for column in columns])
                for k in reversed(range(lanes)):  # Of lanes that share a row, the first must stay.
                    quarter = list(range(k - k % side, k - k % side + side))
                    builder.store(shuffle(builder, vectors[k % side], quarter), segments[k], 1)
            return context.get_dummy_value()

        return types.none(x, starts, tile, types.intp), generate

    return move


_rows_to_tile, _tile_to_rows = _segment_mover(True), _segment_mover(False)


@helper
def transpose_rows(
    x: np.ndarray,
    rows: np.ndarray,
    size: int,
    tile: np.ndarray,
    pitch: int,
    to_tile: bool,
    prefetched: np.ndarray | tuple[np.ndarray, ...],
) -> None:
    """Copy between `x[rows[k] * size + c]` and `tile[c * pitch + k]`, whose columns are filled up to whole vectors.

    While copying to the tile, it also asks the cache for the same rows of `prefetched`.
    """
    starts, lanes, side = scratch(16, 0), width(x), width(x) // _QUARTERS
    for k in range(0, len(rows) if size >= side else 0, lanes):
        for i in range(lanes):
            starts[i] = rows[np.uintp(min(k + i, len(rows) - 1))] * size
        for segment in range(0, size, side):
            c = min(segment, size - side)
            if to_tile:
                for line in range(side):
                    prefetch(x, starts[0] + (c + line) * lanes + _PREFETCH_DISTANCE)
                    prefetch(prefetched, starts[0] + (c + line) * lanes)
                _rows_to_tile(x[c:], starts, tile[c * pitch + k :], pitch)
            else:
                _tile_to_rows(x[c:], starts, tile[c * pitch + k :], pitch)
    for c in range(size if size < side else 0):
        numbers, column = x[c:], tile[c * pitch :]
        for k in range(len(rows)):
            at = np.uintp(opaque(rows[k]) * size)
            if to_tile:
                column[k] = numbers[at]
            else:
                numbers[at] = column[k]


@helper
def transpose_tile(x: np.ndarray, x_pitch: int, rows: int, columns: int, y: np.ndarray, y_pitch: int) -> None:
    """`y[c * y_pitch + r] = x[r * x_pitch + c]` for each row r and column c. Nothing else is written."""
    starts, lanes, side = scratch(16, 0), width(x), width(x) // _QUARTERS
    if rows >= lanes and columns >= side:
        for first in range(0, rows, lanes):
            r = min(first, rows - lanes)
            for k in range(lanes):
                starts[k] = (r + k) * x_pitch
            for segment in range(0, columns, side):
                c = min(segment, columns - side)
                _rows_to_tile(x[c:], starts, y[c * y_pitch + r :], y_pitch)
    elif columns >= lanes and rows >= side:
        for first in range(0, columns, lanes):
            c = min(first, columns - lanes)
            for k in range(lanes):
                starts[k] = (c + k) * y_pitch
            for segment in range(0, rows, side):
                r = min(segment, rows - side)
                _tile_to_rows(y[r:], starts, x[r * x_pitch + c :], x_pitch)
    elif rows >= columns:
        for c in range(columns):
            for r in range(rows):
                y[np.uintp(c * y_pitch + r)] = x[np.uintp(opaque(r) * x_pitch + c)]
    else:
        for r in range(rows):
            for c in range(columns):
                y[np.uintp(opaque(c) * y_pitch + r)] = x[np.uintp(r * x_pitch + c)]
