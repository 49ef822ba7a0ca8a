"""`Vector` whose numbers lie `step` apart in a flat array, as the cells of neighbouring windows do.

Only the lanes in `range(low, high)` touch memory, so the others may fall outside the array. `step` times the number
of lanes must fit 31 bits. Steps up to 3 are masked moves and a shuffle. With longer ones a full vector moves a number
at a time, which is several times faster than the gather and scatter instructions that the rest take.
"""

import functools
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.vectors import (
    Vector,
    element_type,
    masked_move,
    shuffle,
    store_first,
    vector_type,
    widen,
)


def _integers(values: Any) -> Any:
    return ir.Constant(ir.VectorType(cgutils.int32_t, len(values)), list(values))


def _move(
    context: Any, builder: Any, array: Any, count: int, args: Any, stored: Any = None, prefix: bool = False
) -> Any:
    """Load `count` lanes, or store the lanes `stored`. `args` start with array, at, step, low and high.

    `prefix` says that low is 0.
    """
    memory, (at, step, low, high) = context.make_array(array)(context, builder, args[0]), args[1:5]
    if context.enable_boundscheck:
        with builder.if_then(builder.icmp_signed("<", low, high)):
            for lane in (low, builder.sub(high, high.type(1))):
                cgutils.do_boundscheck(context, builder, builder.add(at, builder.mul(lane, step)), memory.nitems)
    first, number = builder.gep(memory.data, [at]), context.get_data_type(array.dtype)

    def everywhere(value: Any, size: int) -> Any:
        return widen(context, builder, value, types.intp, Vector(types.int32, size))

    def mask(lanes: list[int]) -> Any:
        from_low = builder.icmp_signed(">=", _integers(lanes), everywhere(low, len(lanes)))
        return builder.and_(from_low, builder.icmp_signed("<", _integers(lanes), everywhere(high, len(lanes))))

    def plainly(gap: int) -> Any:
        size = count << (gap - 1).bit_length()  # LLVM moves other lengths than powers of two a number at a time.
        active, kind = mask([-1 if k % gap else k // gap for k in range(size)]), ir.VectorType(number, size)
        address = builder.bitcast(first, kind.as_pointer())
        if stored is not None and gap == 1 and prefix:
            return store_first(context, builder, address, high, stored)
        if stored is not None:
            spread = shuffle(builder, stored, [min(k // gap, count - 1) for k in range(size)])
            return masked_move(builder, "store", address, active, spread, "p0")
        loaded = masked_move(builder, "load", address, active, ir.Constant(kind, None), "p0")
        return shuffle(builder, loaded, list(range(0, count * gap, gap)))

    def one_by_one() -> Any:
        vector, address = ir.Constant(result_type, None), first
        for lane in map(cgutils.int32_t, range(count)):
            if stored is None:
                vector = builder.insert_element(vector, builder.load(address), lane)
            else:
                builder.store(builder.extract_element(stored, lane), address)
            address = builder.gep(address, [step])
        return vector

    def scattered() -> Any:
        distances = builder.mul(_integers(range(count)), everywhere(step, count))
        places = builder.gep(first, [distances], source_etype=number)
        places.type = ir.VectorType(first.type, count)  # llvmlite does not know that a vector of indices gives one.
        name, vector = ("gather", ir.Constant(result_type, None)) if stored is None else ("scatter", stored)
        return masked_move(builder, name, places, mask(list(range(count))), vector, f"v{count}p0")

    result_type, done = ir.VectorType(number, count), builder.append_basic_block()
    ways: list[Any] = [
        (builder.icmp_signed("==", step, step.type(gap)), functools.partial(plainly, gap)) for gap in (1, 2, 3)
    ]
    ways += [(builder.icmp_signed("==", builder.sub(high, low), step.type(count)), one_by_one)]
    results = []
    for condition, emit in ways:
        with builder.if_then(condition):
            results.append((emit(), builder.block))
            builder.branch(done)
    results.append((scattered(), builder.block))
    builder.branch(done)
    builder.position_at_end(done)
    if stored is not None:
        return context.get_dummy_value()
    result = builder.phi(result_type)
    for value, block in results:
        result.add_incoming(value, block)
    return result


@intrinsic
def load_strided(_: Any, array: Any, at: Any, step: Any, low: Any, high: Any) -> Any:
    """`array[at + k * step]` in lane k, and 0 in the lanes that are not used."""
    kind = vector_type(array)
    signature = kind(array, *[types.intp] * 4)
    return signature, lambda context, builder, _, args: _move(context, builder, array, kind.count, args)


@intrinsic
def load_strided_unmasked(_: Any, array: Any, at: Any, step: Any, high: Any, like: Any) -> Any:
    """`load_strided` from lane 0, in as many lanes as a load from the array `like` has. The others may hold anything.

    That spares the masks, except at the very end of the array.
    """
    kind = Vector(array.dtype, vector_type(like).count)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        memory, (at, step, high) = context.make_array(array)(context, builder, args[0]), args[1:4]
        result = cgutils.alloca_once(builder, context.get_value_type(kind))
        room = builder.icmp_signed("<=", builder.add(at, at.type(4 * kind.count)), memory.nitems)
        done = builder.append_basic_block()
        for gap in (1, 2, 3):
            with builder.if_then(builder.and_(room, builder.icmp_signed("==", step, step.type(gap))), likely=True):
                span = ir.VectorType(context.get_data_type(array.dtype), kind.count << (gap - 1).bit_length())
                loaded = builder.load(builder.bitcast(builder.gep(memory.data, [at]), span.as_pointer()), align=1)
                builder.store(shuffle(builder, loaded, list(range(0, kind.count * gap, gap))), result)
                builder.branch(done)
        builder.store(_move(context, builder, array, kind.count, [args[0], at, step, at.type(0), high]), result)
        builder.branch(done)
        builder.position_at_end(done)
        return builder.load(result)

    return kind(array, types.intp, types.intp, types.intp, like), generate


@intrinsic
def doubled(_: Any, lanes: Any) -> Any:
    """Each lane twice in a row, which makes two vectors."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = [[(start + k) // 2 for k in range(lanes.count)] for start in (0, lanes.count)]
        return context.make_tuple(builder, signature.return_type, [shuffle(builder, args[0], own) for own in halves])

    return types.UniTuple(lanes, 2)(lanes), generate


@intrinsic(prefer_literal=True)
def store_strided(_: Any, array: Any, at: Any, step: Any, low: Any, high: Any, lanes: Any) -> Any:
    """Write lane k to `array[at + k * step]`."""
    if lanes.dtype != array.dtype:
        return None
    prefix = isinstance(low, types.IntegerLiteral) and low.literal_value == 0

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _move(context, builder, array, lanes.count, args, args[5], prefix)

    return types.none(array, *[types.intp] * 4, lanes), generate


@helper
def add_strided(array: Any, at: int, step: int, low: int, high: int, lanes: Any) -> None:
    """Add lane k to `array[at + k * step]`."""
    store_strided(array, at, step, low, high, load_strided(array, at, step, low, high) + lanes)


@intrinsic
def lane_indices(_: Any, like: Any, integers: Any) -> Any:
    """0, 1, 2, ... in as many lanes as a load from the array `like` has, in the type of the array `integers`."""
    kind = Vector(integers.dtype, vector_type(like).count)
    numbers = list(range(kind.count))
    return kind(like, integers), lambda context, *_: ir.Constant(context.get_value_type(kind), numbers)


@intrinsic
def cast_vector(_: Any, lanes: Any, like: Any) -> Any:
    """The same lanes in the float type of `like`, a number or an array."""
    kind = Vector(element_type(like), lanes.count)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if kind == lanes:
            return args[0]
        convert = builder.fpext if kind.dtype.bitwidth > lanes.dtype.bitwidth else builder.fptrunc
        return convert(args[0], context.get_value_type(kind))

    return kind(lanes, like), generate
