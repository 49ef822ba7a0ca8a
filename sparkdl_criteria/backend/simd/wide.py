"""`Vector` of one length in every type, so that labels, scores and float64 sums of the same positions go together."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sparkdl_criteria.backend.simd.vectors import Vector, element_type, first_lanes, masked_move, store_first, widen

WIDE = 32


def _move(context: Any, builder: Any, array: Any, args: Any, stored: Any = None) -> Any:
    """`args` start with array, at and count. Masks are slow without AVX-512, so a full vector goes without."""
    memory, kind = (
        context.make_array(array)(context, builder, args[0]),
        context.get_value_type(Vector(array.dtype, WIDE)),
    )
    if context.enable_boundscheck:
        for index in (args[1], builder.add(args[1], builder.sub(args[2], cgutils.intp_t(1)))):
            cgutils.do_boundscheck(context, builder, index, memory.nitems)
    address, results = builder.bitcast(builder.gep(memory.data, [args[1]]), kind.as_pointer()), []
    with builder.if_else(builder.icmp_signed("==", args[2], cgutils.intp_t(WIDE)), True) as (full, partial):
        with full:
            moved = builder.load(address, align=1) if stored is None else builder.store(stored, address, 1)
            results.append((moved, builder.block))
        with partial:
            if stored is None:
                rest = ir.Constant(kind, None)
                moved = masked_move(builder, "load", address, first_lanes(context, builder, args[2], rest), rest, "p0")
            else:
                store_first(context, builder, address, args[2], stored)
            results.append((moved, builder.block))
    if stored is not None:
        return context.get_dummy_value()
    result = builder.phi(kind)
    for value, block in results:
        result.add_incoming(value, block)
    return result


@intrinsic
def load_wide(_: Any, array: Any, at: Any, count: Any) -> Any:
    """`array[at : at + count]` for a count in 1..`WIDE`, with 0 in the lanes that are left."""
    signature = Vector(array.dtype, WIDE)(array, types.intp, types.intp)
    return signature, lambda context, builder, _, args: _move(context, builder, array, args)


@intrinsic
def store_wide(_: Any, array: Any, at: Any, count: Any, lanes: Any) -> Any:
    """Write the first `count` lanes to `array[at:]`."""
    signature = types.none(array, types.intp, types.intp, Vector(array.dtype, WIDE))
    return signature, lambda context, builder, _, args: _move(context, builder, array, args, args[3])


@intrinsic
def splat_wide(_: Any, value: Any, like: Any) -> Any:
    """`value` in `WIDE` lanes, in the type of `like`, a number or an array."""
    kind = Vector(element_type(like), WIDE)
    return kind(value, like), lambda context, builder, _, args: widen(context, builder, args[0], value, kind)
