"""A matrix product that kernels can call, where going back to Python for BLAS would cost more than it gains.

The right factor is packed into panels of `PANEL` columns. The left one is read in address, at any strides. Each
result is summed in one order, so it depends neither on the other rows and columns nor on how the work is split.
"""

import math

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparkdl_criteria.backend.compiler import (
    CACHE_LINE,
    BaseContext,
    Lowering,
    Signature,
    TypingContext,
    Values,
    array_struct,
    counted_loop,
    hide_from_optimizer,
)
from sparkdl_criteria.backend.jit import helper, large_helper
from sparkdl_criteria.backend.simd.intrinsics import prefetch, scratch
from sparkdl_criteria.backend.simd.vectors import (
    add_product,
    broadcast,
    has_wide_registers,
    load,
    load_part,
    store_part,
    vector_type,
    width,
)

PANEL = 64
# Six rows of four AVX-512 registers, or of two AVX2 registers, leave just enough others for the factors.
_ROWS, _FEW_ROWS = 6, 2
_TILE = _ROWS * PANEL
# So much of a panel stays in the cache while all rows pass it.
_DEPTH = 256
#: Smaller factors are best set to 0. Their products would be subnormal, which takes many times as long.
NEGLIGIBLE = {np.dtype(real): np.finfo(real).smallest_normal / np.finfo(real).eps for real in "fd"}


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that starts a cache line, so that no load of a `Vector` straddles two."""
    size = math.prod(shape) * dtype.itemsize
    buffer = np.empty(size + CACHE_LINE, np.uint8)
    return buffer[-buffer.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


def pack(matrix: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """[depth, columns] as [panels, depth, PANEL], filled up with zeros."""
    depth, (whole, rest) = len(matrix), divmod(matrix.shape[1], PANEL)
    panels = aligned_empty((whole + bool(rest), depth, PANEL), dtype)
    panels[:whole] = matrix[:, : whole * PANEL].reshape(depth, whole, PANEL).swapaxes(0, 1)
    if rest:
        panels[whole, :, :rest], panels[whole, :, rest:] = matrix[:, whole * PANEL :], 0
    return panels


def _widest_tile() -> int:
    """In vectors."""
    return 4 if has_wide_registers() else 1


@intrinsic
def _max_vectors(_: TypingContext) -> Lowering:
    return types.intp(), lambda *_: cgutils.intp_t(_widest_tile())


@intrinsic
def _tile(
    _: TypingContext,
    shape: types.UniTuple,
    a: types.Array,
    b: types.Array,
    c: types.Array,
    strides: types.UniTuple,
    add: types.Boolean,
) -> Lowering:
    """Write or `add` to `c` the product of some rows of `a` and some vectors of the panel `b`.

    `shape` is the rows, the vectors and the depth. `strides` are those of `a`'s rows and steps and of `c`'s rows.
    It writes `_ROWS` rows, or `_FEW_ROWS` if they are enough. Rows that `a` lacks repeat its last.
    """
    lanes = vector_type(a)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        (rows, vectors, depth), (a_row, a_step, c_row) = (cgutils.unpack_tuple(builder, args[k]) for k in (0, 4))
        left, right, result = (array_struct(context, builder, a, args[k]).data for k in (1, 2, 3))
        vector, intp = context.get_value_type(lanes), cgutils.intp_t

        def vector_at(array: ir.Value, row: ir.Value, stride: ir.Value, column: int) -> ir.Value:
            offset = builder.add(builder.mul(row, stride), intp(column * lanes.count))
            return builder.bitcast(builder.gep(array, [offset]), vector.as_pointer())

        def emit(height: int, tile_width: int) -> None:
            last = builder.sub(rows, intp(1))
            clamped = [builder.select(builder.icmp_signed("<", intp(i), rows), intp(i), last) for i in range(height)]
            starts = [builder.mul(row, a_row) for row in clamped]
            cells = [(i, j) for i in range(height) for j in range(tile_width)]
            totals = {cell: cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for cell in cells}
            cursor = cgutils.alloca_once_value(builder, left)
            with counted_loop(builder, depth, 4 // tile_width) as step:
                columns = [builder.load(vector_at(right, step, intp(PANEL), j), align=1) for j in range(tile_width)]
                numbers = builder.load(cursor)
                # Or LLVM would keep a pointer for each row of each unrolled step, and run out of registers.
                builder.store(hide_from_optimizer(builder, builder.gep(numbers, [a_step])), cursor)
                for i, start in enumerate(starts):
                    factor = broadcast(context, builder, builder.load(builder.gep(numbers, [start])), a.dtype, lanes)
                    for j, column in enumerate(columns):
                        add_product(builder, totals[i, j], factor, column)
            with builder.if_else(args[5]) as branches:
                for adds, branch in zip((True, False), branches, strict=True):
                    with branch:
                        for (i, j), total in totals.items():
                            address, value = vector_at(result, intp(i), c_row, j), builder.load(total)
                            value = builder.fadd(value, builder.load(address, align=1)) if adds else value
                            builder.store(value, address, 1)

        for height, test in ((_ROWS, ">"), (_FEW_ROWS, "<=")):
            for tile_width in (4, 2, 1) if _widest_tile() > 1 else (1,):
                has_height, wanted_width = builder.icmp_signed(test, rows, intp(_FEW_ROWS)), intp(tile_width)
                with builder.if_then(builder.and_(has_height, builder.icmp_signed("==", vectors, wanted_width))):
                    emit(height, tile_width)
        return context.get_dummy_value()

    return types.none(types.UniTuple(types.intp, 3), a, b, c, types.UniTuple(types.intp, 3), types.boolean), generate


@large_helper
def _multiply(
    sizes: tuple[int, ...],
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    strides: tuple[int, ...],
    add: bool,
    prefetched: np.ndarray,
) -> None:
    (rows, columns, depth), (a_row, a_step, b_panel, c_row) = sizes, strides
    partial_tile, lanes = scratch(_TILE, c), width(c)
    # Each tile prefetches its share of `prefetched`.
    tiles = -(-rows // _ROWS) * -(-columns // (lanes * _max_vectors()))
    fetched, share = 0, -(-len(prefetched) // max(tiles * lanes, 1)) * lanes
    if rows > 0:  # Only a build that checks bounds reads these.
        a[(rows - 1) * a_row + (depth - 1) * a_step], c[(rows - 1) * c_row + columns - 1]
        b[(columns - 1) // PANEL * b_panel + depth * PANEL - 1]
    for first in range(0, columns, PANEL):
        for done in range(0, depth, _DEPTH):
            panel, steps = b[first // PANEL * b_panel + done * PANEL :], min(depth - done, _DEPTH)
            count, adds = min(columns - first, PANEL), add or done > 0
            for row in range(0, rows, _ROWS):
                left, result = a[row * a_row + done * a_step :], c[row * c_row + first :]
                height, at = min(rows - row, _ROWS), 0
                while at < count:
                    vectors = min(1 if count - at <= lanes else 2 if count - at <= 2 * lanes else 4, _max_vectors())
                    direct = at + vectors * lanes <= count and height in (_ROWS, _FEW_ROWS)
                    out, out_row = (result, c_row) if direct else (partial_tile, PANEL)
                    for _ in range(0, min(share, len(prefetched) - fetched), lanes):
                        prefetch(prefetched, fetched)
                        fetched += lanes
                    _tile((height, vectors, steps), left, panel[at:], out[at:], (a_row, a_step, out_row), adds & direct)
                    for i in range(0 if direct else height):
                        for k in range(at, min(at + vectors * lanes, count), lanes):
                            total = load(partial_tile, i * PANEL + k)
                            offset, rest = i * c_row + k, min(count - k, lanes)
                            total = total + load_part(result, offset, rest, 0) if adds else total
                            store_part(result, offset, rest, total)
                    at += vectors * lanes


@helper
def gemm(
    rows: int,
    columns: int,
    depth: int,
    a: tuple[np.ndarray, int, int],
    b: tuple[np.ndarray, int],
    c: tuple[np.ndarray, int],
    add: bool,
    prefetched: np.ndarray,
) -> None:
    """Write or `add` the product of a[rows, depth] and b[depth, columns] to c, for a depth of at least 1.

    Each is a flat array with its strides: `a` those of its rows and of its steps, `b` that of its panels, `c` that of
    its rows. The arithmetic leaves memory idle, so the flat array `prefetched` is brought into the cache meanwhile.
    """
    # The casts keep numba from compiling the product again for each constant argument.
    sizes = np.int64(rows), np.int64(columns), np.int64(depth)
    strides = np.int64(a[1]), np.int64(a[2]), np.int64(b[1]), np.int64(c[1])
    _multiply(sizes, a[0], b[0], c[0], strides, np.bool_(add), prefetched)  # type: ignore[arg-type]
