"""Vectors of one length in every type, so that labels, scores and float64 sums of the same positions go together."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparkdl_criteria.backend.compiler import (
    BaseContext,
    Lowering,
    TypingContext,
    Values,
    array_struct,
    check_bounds,
)
from sparkdl_criteria.backend.simd.vectors import Vector, broadcast, element_type, first_lanes, masked_move, store_first

WIDE = 32


def _move(
    context: BaseContext, builder: ir.IRBuilder, array: types.Array, args: Values, stored: ir.Value | None = None
) -> ir.Value:
    """`args` start with array, at and count. Masks are slow without AVX-512, so a full vector goes without."""
    struct, vector = array_struct(context, builder, array, args[0]), context.get_value_type(Vector(array.dtype, WIDE))
    check_bounds(context, builder, struct, args[1], args[2])
    address, results = builder.bitcast(builder.gep(struct.data, [args[1]]), vector.as_pointer()), []
    with builder.if_else(builder.icmp_signed("==", args[2], cgutils.intp_t(WIDE)), True) as (full, partial):
        with full:
            moved = builder.load(address, align=1) if stored is None else builder.store(stored, address, 1)
            results.append((moved, builder.block))
        with partial:
            if stored is None:
                rest = ir.Constant(vector, None)
                moved = masked_move(builder, "load", address, first_lanes(context, builder, args[2], rest), rest, "p0")
            else:
                store_first(context, builder, address, args[2], stored)
            results.append((moved, builder.block))
    if stored is not None:
        return context.get_dummy_value()
    result = builder.phi(vector)
    for value, block in results:
        result.add_incoming(value, block)
    return result


@intrinsic
def load_wide(_: TypingContext, array: types.Array, at: types.Integer, count: types.Integer) -> Lowering:
    """`array[at : at + count]` for a count in 1..`WIDE`, with 0 in the lanes that are left."""
    signature = Vector(array.dtype, WIDE)(array, types.intp, types.intp)
    return signature, lambda context, builder, _, args: _move(context, builder, array, args)


@intrinsic
def store_wide(
    _: TypingContext, array: types.Array, at: types.Integer, count: types.Integer, lanes: Vector
) -> Lowering:
    """Write the first `count` lanes to `array[at:]`."""
    signature = types.none(array, types.intp, types.intp, Vector(array.dtype, WIDE))
    return signature, lambda context, builder, _, args: _move(context, builder, array, args, args[3])


@intrinsic
def splat_wide(_: TypingContext, value: types.Number, like: types.Type) -> Lowering:
    """`value` in `WIDE` lanes, in the type of `like`, a number or an array."""
    vector = Vector(element_type(like), WIDE)
    return vector(value, like), lambda context, builder, _, args: broadcast(context, builder, args[0], value, vector)
