"""Turning short rows on their side, so that one vector holds the same number of many rows.

Shuffles are cheap only within 128 bits. So rows move in chunks of that size, and each quarter of a vector turns a
square of chunks by itself. A row's last chunk overlaps the one before it, which saves masks.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import opaque, prefetch, scratch
from sparkdl_criteria.backend.simd.vectors import shuffle, vector_type, width

_QUARTERS, _AHEAD = 4, 4096


def _mixed(builder: Any, a: Any, b: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(cgutils.int32_t, len(picks))(picks))


def _turned(builder: Any, vectors: list[Any]) -> list[Any]:
    """Interleaving the two halves of a square log2(side) times transposes it."""
    side, count = len(vectors), vectors[0].type.count
    half = side // 2
    orders = [[k - k % side + start + k % side // 2 + k % 2 * count for k in range(count)] for start in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [_mixed(builder, a, b, order) for a, b in pairs for order in orders]
    return vectors


def _moving_chunks(inwards: bool) -> Any:
    @intrinsic
    def move(_: Any, x: Any, starts: Any, tile: Any, pitch: Any) -> Any:
        """Between `x[starts[k] + c]` and `tile[c * pitch + k]`, for each lane k and each c of a chunk."""
        kind = vector_type(x)
        side = kind.count // _QUARTERS

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            arrays = [context.make_array(own)(context, builder, args[k]) for k, own in enumerate((x, starts, tile))]

            def place(array: Any, at: Any, count: int) -> Any:
                if context.enable_boundscheck:
                    cgutils.do_boundscheck(context, builder, builder.add(at, at.type(count - 1)), array.nitems)
                vector = ir.VectorType(context.get_value_type(x.dtype), count)
                return builder.bitcast(builder.gep(array.data, [at]), vector.as_pointer())

            firsts = [builder.load(builder.gep(arrays[1].data, [cgutils.intp_t(k)])) for k in range(kind.count)]
            chunks = [place(arrays[0], at, side) for at in firsts]
            columns = [place(arrays[2], builder.mul(args[3], cgutils.intp_t(c)), kind.count) for c in range(side)]
            if inwards:
                parts = [builder.load(chunk, align=1) for k in range(side) for chunk in chunks[k::side]]
                while len(parts) > side:
                    joined = list(range(2 * parts[0].type.count))
                    parts = [_mixed(builder, a, b, joined) for a, b in zip(parts[::2], parts[1::2], strict=True)]
                for vector, column in zip(_turned(builder, parts), columns, strict=True):
                    builder.store(vector, column, 1)
            else:
                vectors = _turned(builder, [builder.load(column, align=1) for column in columns])
                for k in reversed(range(kind.count)):  # Of lanes that share a row, the first must stay.
                    quarter = list(range(k - k % side, k - k % side + side))
                    builder.store(shuffle(builder, vectors[k % side], quarter), chunks[k], 1)
            return context.get_dummy_value()

        return types.none(x, starts, tile, types.intp), generate

    return move


_turn_in, _turn_out = _moving_chunks(True), _moving_chunks(False)


@helper
def transpose_rows(
    x: np.ndarray, rows: np.ndarray, size: int, tile: np.ndarray, pitch: int, inwards: bool, later: Any
) -> None:
    """Copy between `x[rows[k] * size + c]` and `tile[c * pitch + k]`, whose columns are filled up to whole vectors.

    On the way in, those rows of `later` are fetched.
    """
    starts, lanes, side = scratch(16, 0), width(x), width(x) // _QUARTERS
    for k in range(0, len(rows) if size >= side else 0, lanes):
        for i in range(lanes):
            starts[i] = rows[np.uintp(min(k + i, len(rows) - 1))] * size
        for chunk in range(0, size, side):
            c = min(chunk, size - side)
            if inwards:
                for line in range(side):
                    prefetch(x, starts[0] + (c + line) * lanes + _AHEAD)
                    prefetch(later, starts[0] + (c + line) * lanes)
                _turn_in(x[c:], starts, tile[c * pitch + k :], pitch)
            else:
                _turn_out(x[c:], starts, tile[c * pitch + k :], pitch)
    for c in range(size if size < side else 0):
        numbers, column = x[c:], tile[c * pitch :]
        for k in range(len(rows)):
            at = np.uintp(opaque(rows[k]) * size)
            if inwards:
                column[k] = numbers[at]
            else:
                numbers[at] = column[k]
