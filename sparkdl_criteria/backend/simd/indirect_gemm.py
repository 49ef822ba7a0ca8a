"""A matrix product whose left factor is not stored: its element (i, k) is `x[row_offsets[i] + step_offsets[k]]`.

The windows of a convolution are such a matrix, and so is their transpose. The right factor is stored in panels of
`panel_columns` columns, one after the other, each as [depth, its columns]. The columns are whole vectors.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparkdl_criteria.backend.compiler import (
    BaseContext,
    Lowering,
    Signature,
    TypingContext,
    Values,
    array_struct,
    counted_loop,
)
from sparkdl_criteria.backend.jit import helper, large_helper
from sparkdl_criteria.backend.simd.intrinsics import prefetch
from sparkdl_criteria.backend.simd.vectors import add_product, broadcast, has_wide_registers, vector_type, width

#: The rows and vectors of a tile, whose sums fill three quarters of the registers.
TILE_ROWS, _TILE_VECTORS = (8, 3) if has_wide_registers() else (6, 1)
# So much of a panel stays in the first-level cache while all rows pass it.
_DEPTH = 192


@intrinsic
def _tile(
    _: TypingContext,
    x: types.Array,
    row_offsets: types.Array,
    step_offsets: types.Array,
    b: types.Array,
    c: types.Array,
    sizes: types.UniTuple,
) -> Lowering:
    """Add to `TILE_ROWS` rows of `c`. `sizes` are the vectors of the panel `b`, the depth, and the stride of `c`."""
    lanes = vector_type(x)

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        left, rows, steps, right, result = (
            array_struct(context, builder, signature.args[k], args[k]).data for k in range(5)
        )
        (vectors, depth, c_row), intp = cgutils.unpack_tuple(builder, args[5]), cgutils.intp_t
        starts = [builder.gep(left, [builder.load(builder.gep(rows, [intp(i)]))]) for i in range(TILE_ROWS)]

        def vector_at(array: ir.Value, row: ir.Value, stride: ir.Value, column: int) -> ir.Value:
            offset = builder.add(builder.mul(row, stride), intp(column * lanes.count))
            return builder.bitcast(builder.gep(array, [offset]), context.get_value_type(lanes).as_pointer())

        def emit(count: int) -> None:
            cells = {(i, j): vector_at(result, intp(i), c_row, j) for i in range(TILE_ROWS) for j in range(count)}
            zero = ir.Constant(context.get_value_type(lanes), None)
            totals = {cell: cgutils.alloca_once_value(builder, zero) for cell in cells}
            with counted_loop(builder, depth, 2) as step:
                offset = builder.load(builder.gep(steps, [step]))
                columns = [
                    builder.load(vector_at(right, step, intp(count * lanes.count), j), align=1) for j in range(count)
                ]
                for i, start in enumerate(starts):
                    factor = broadcast(context, builder, builder.load(builder.gep(start, [offset])), x.dtype, lanes)
                    for j, column in enumerate(columns):
                        add_product(builder, totals[i, j], factor, column)
            for cell, address in cells.items():
                builder.store(builder.fadd(builder.load(address, align=1), builder.load(totals[cell])), address, 1)

        for count in range(1, _TILE_VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", vectors, intp(count))):
                emit(count)
        return context.get_dummy_value()

    return types.none(x, row_offsets, step_offsets, b, c, types.UniTuple(types.intp, 3)), generate


@helper
def panel_columns(left: int, like: np.ndarray) -> int:
    """The columns of the next panel, when so many are left. A single vector is slower, so four are split evenly."""
    return min(left, width(like) * (2 if _TILE_VECTORS == 3 and left == 4 * width(like) else _TILE_VECTORS))


class Runs(NamedTuple):
    """Parts of a flat array, the first at its start."""

    array: np.ndarray
    number: int
    length: int
    distance: int


@large_helper
def add_indirect_product(
    x: np.ndarray, row_offsets: np.ndarray, step_offsets: np.ndarray, b: np.ndarray, c: np.ndarray, columns: int,
    prefetched: tuple[Runs, Runs],
) -> None:  # fmt: skip
    """Add the product to the flat `c`, of [rows, columns]. The rows must be a multiple of `TILE_ROWS`.

    The arithmetic leaves memory idle, so `prefetched` is brought into the cache meanwhile.
    """
    rows, depth, first, tile = len(row_offsets), len(step_offsets), 0, 0
    passes = -(-depth // _DEPTH)
    steps, tiles = -(-depth // passes), passes * (rows // TILE_ROWS) * -(-columns // (_TILE_VECTORS * width(x)))
    # Only a build that checks bounds reads these.
    x[row_offsets[-1] + step_offsets[-1]], b[depth * columns - 1], c[rows * columns - 1]
    while first < columns:
        count = panel_columns(columns - first, x)
        for done in range(0, depth, steps):
            panel, sizes = b[first * depth + done * count :], (count // width(x), min(depth - done, steps), columns)
            for row in range(0, rows, TILE_ROWS):
                for array, number, length, distance in prefetched:
                    for run in range(number * tile // tiles, number * (tile + 1) // tiles):
                        for k in range(0, length, width(x)):
                            prefetch(array, run * distance + k)
                _tile(x, row_offsets[row:], step_offsets[done:], panel, c[row * columns + first :], sizes)
                tile += 1
        first += count
