"""A matrix product that kernels can call, where going back to Python for BLAS would cost more than it gains.

The right factor is packed into panels of `PANEL` columns. The left one is read where it lies, at any strides. Each
result is summed in one order, so it depends neither on the other rows and columns nor on how the work is cut.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sparkdl_criteria.backend.jit import helper, large_helper
from sparkdl_criteria.backend.simd.intrinsics import prefetch, scratch
from sparkdl_criteria.backend.simd.vectors import (
    has_wide_registers,
    load,
    load_part,
    store_part,
    vector_type,
    widen,
    width,
)

PANEL = 64
# Six rows of four AVX-512 registers, or of two AVX2 registers, leave just enough others for the factors.
_ROWS, _FEW_ROWS = 6, 2
_TILE = _ROWS * PANEL
# So much of a panel stays in the cache while all rows pass it.
_DEPTH = 256
_CACHE_LINE = 64
#: Smaller factors are best set to 0. Their products would be subnormal, which takes many times as long.
NEGLIGIBLE = {np.dtype(real): np.finfo(real).smallest_normal / np.finfo(real).eps for real in "fd"}


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that starts a cache line, so that no load of `Vector` straddles two."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)


def pack(matrix: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """[depth, columns] as [panels, depth, PANEL], filled up with zeros."""
    depth, (whole, rest) = len(matrix), divmod(matrix.shape[1], PANEL)
    panels = aligned_empty((whole + bool(rest), depth, PANEL), dtype)
    panels[:whole] = matrix[:, : whole * PANEL].reshape(depth, whole, PANEL).swapaxes(0, 1)
    if rest:
        panels[whole, :, :rest], panels[whole, :, rest:] = matrix[:, whole * PANEL :], 0
    return panels


def _widest_tile(context: Any) -> int:
    return 4 if has_wide_registers(context) else 1


@intrinsic
def _most_vectors(_: Any) -> Any:
    return types.intp(), lambda context, *_: cgutils.intp_t(_widest_tile(context))


@intrinsic
def _tile(_: Any, shape: Any, a: Any, b: Any, c: Any, strides: Any, add: Any) -> Any:
    """Write or `add` to `c` the product of some rows of `a` and some vectors of the panel `b`.

    `shape` is the rows, the vectors and the depth. `strides` are those of `a`'s rows and steps and of `c`'s rows.
    It writes `_ROWS` rows, or `_FEW_ROWS` if they are enough. Rows that `a` lacks repeat its last.
    """
    kind = vector_type(a)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        (rows, vectors, depth), (a_row, a_step, c_row) = (cgutils.unpack_tuple(builder, args[k]) for k in (0, 4))
        left, right, result = (context.make_array(a)(context, builder, args[k]).data for k in (1, 2, 3))
        vector, whole = context.get_value_type(kind), cgutils.intp_t

        def lanes_at(array: Any, row: Any, stride: Any, column: int) -> Any:
            place = builder.add(builder.mul(row, stride), whole(column * kind.count))
            return builder.bitcast(builder.gep(array, [place]), vector.as_pointer())

        def emit(height: int, breadth: int) -> None:
            last = builder.sub(rows, whole(1))
            kept = [builder.select(builder.icmp_signed("<", whole(i), rows), whole(i), last) for i in range(height)]
            starts = [builder.mul(row, a_row) for row in kept]
            cells = [(i, j) for i in range(height) for j in range(breadth)]
            totals = {cell: cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for cell in cells}
            cursor = cgutils.alloca_once_value(builder, left)
            with counted_loop(builder, depth, 4 // breadth) as step:
                columns = [builder.load(lanes_at(right, step, whole(PANEL), j), align=1) for j in range(breadth)]
                numbers = builder.load(cursor)
                builder.store(_opaque(builder, builder.gep(numbers, [a_step])), cursor)
                for i, start in enumerate(starts):
                    factor = widen(context, builder, builder.load(builder.gep(numbers, [start])), a.dtype, kind)
                    for j, column in enumerate(columns):
                        term = builder.fmul(factor, column, flags=("contract",))
                        builder.store(builder.fadd(builder.load(totals[i, j]), term, flags=("contract",)), totals[i, j])
            with builder.if_else(args[5]) as branches:
                for adds, branch in zip((True, False), branches, strict=True):
                    with branch:
                        for (i, j), total in totals.items():
                            place, value = lanes_at(result, whole(i), c_row, j), builder.load(total)
                            builder.store(
                                builder.fadd(value, builder.load(place, align=1)) if adds else value, place, 1
                            )

        for height, test in ((_ROWS, ">"), (_FEW_ROWS, "<=")):
            for breadth in (4, 2, 1) if _widest_tile(context) > 1 else (1,):
                tall, broad = builder.icmp_signed(test, rows, whole(_FEW_ROWS)), whole(breadth)
                with builder.if_then(builder.and_(tall, builder.icmp_signed("==", vectors, broad))):
                    emit(height, breadth)
        return context.get_dummy_value()

    return types.none(types.UniTuple(types.intp, 3), a, b, c, types.UniTuple(types.intp, 3), types.boolean), generate


def _opaque(builder: Any, pointer: Any) -> Any:
    """The same pointer. LLVM would give each row of each unrolled step a register of its own, and run out of them."""
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], False)


@contextlib.contextmanager
def counted_loop(builder: Any, count: Any, unrolled: int) -> Iterator[Any]:
    """A loop of at least one turn."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(count.type)
    yield index
    following = builder.add(index, count.type(1))
    index.add_incoming(count.type(0), before)
    index.add_incoming(following, builder.block)
    # LLVM knows a loop's hints by a node that refers to itself.
    hints = ir.MDValue(builder.module, [], str(len(builder.module.metadata)))
    hints.operands = hints, builder.module.add_metadata(["llvm.loop.unroll.count", cgutils.int32_t(unrolled)])
    builder.cbranch(builder.icmp_signed("<", following, count), body, after).set_metadata("llvm.loop", hints)
    builder.position_at_end(after)


@large_helper
def _multiply(sizes: Any, a: np.ndarray, b: np.ndarray, c: np.ndarray, strides: Any, add: Any, wanted: Any) -> None:
    (rows, columns, depth), (a_row, a_step, b_panel, c_row) = sizes, strides
    spare, lanes = scratch(_TILE, c), width(c)
    # Each tile asks for a share of what is wanted.
    tiles = -(-rows // _ROWS) * -(-columns // (lanes * _most_vectors()))
    fetched, share = 0, -(-len(wanted) // max(tiles * lanes, 1)) * lanes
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
                    vectors = min(1 if count - at <= lanes else 2 if count - at <= 2 * lanes else 4, _most_vectors())
                    direct = at + vectors * lanes <= count and height in (_ROWS, _FEW_ROWS)
                    out, out_row = (result, c_row) if direct else (spare, PANEL)
                    for _ in range(0, min(share, len(wanted) - fetched), lanes):
                        prefetch(wanted, fetched)
                        fetched += lanes
                    _tile((height, vectors, steps), left, panel[at:], out[at:], (a_row, a_step, out_row), adds & direct)
                    for i in range(0 if direct else height):
                        for k in range(at, min(at + vectors * lanes, count), lanes):
                            total, place, rest = load(spare, i * PANEL + k), i * c_row + k, min(count - k, lanes)
                            store_part(
                                result, place, rest, total + load_part(result, place, rest, 0) if adds else total
                            )
                    at += vectors * lanes


@helper
def gemm(rows: int, columns: int, depth: int, a: Any, b: Any, c: Any, add: bool, wanted: np.ndarray) -> None:
    """Write or `add` the product of a[rows, depth] and b[depth, columns] to c, for a depth of at least 1.

    Each is a flat array with its strides: `a` those of its rows and of its steps, `b` that of its panels, `c` that of
    its rows. The arithmetic leaves memory idle, so the flat array `wanted` is fetched into the cache meanwhile.
    """
    # The casts keep numba from compiling the product again for each constant argument.
    sizes = np.int64(rows), np.int64(columns), np.int64(depth)
    strides = np.int64(a[1]), np.int64(a[2]), np.int64(b[1]), np.int64(c[1])
    _multiply(sizes, a[0], b[0], c[0], strides, np.bool_(add), wanted)
