"""Vectors whose numbers lie `step` apart in a flat array, as the cells of neighbouring windows do.

Only the lanes in `range(low, high)` touch memory, so the others may fall outside the array. `step` times the number
of lanes must fit 31 bits. Steps up to 3 are masked moves and a shuffle. With longer ones a full vector moves a number
at a time, which is several times faster than the gather and scatter instructions that the rest take.
"""

import functools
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
    TypingContext,
    Values,
    array_struct,
)
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.vectors import (
    Vector,
    broadcast,
    element_type,
    int32_vector,
    masked_move,
    shuffle,
    store_first,
    vector_type,
)


def _move(
    context: BaseContext,
    builder: ir.IRBuilder,
    array: types.Array,
    count: int,
    args: Values,
    stored: ir.Value | None = None,
    prefix: bool = False,
) -> ir.Value:
    """Load `count` lanes, or store the lanes `stored`. `args` start with array, at, step, low and high.

    `prefix` says that low is 0.
    """
    struct, (at, step, low, high) = array_struct(context, builder, array, args[0]), args[1:5]
    if context.enable_boundscheck:
        with builder.if_then(builder.icmp_signed("<", low, high)):
            for lane in (low, builder.sub(high, high.type(1))):
                cgutils.do_boundscheck(context, builder, builder.add(at, builder.mul(lane, step)), struct.nitems)
    first, number = builder.gep(struct.data, [at]), context.get_data_type(array.dtype)

    def in_all_lanes(value: ir.Value, size: int) -> ir.Value:
        return broadcast(context, builder, value, types.intp, Vector(types.int32, size))

    def mask(lanes: list[int]) -> ir.Value:
        from_low = builder.icmp_signed(">=", int32_vector(lanes), in_all_lanes(low, len(lanes)))
        return builder.and_(from_low, builder.icmp_signed("<", int32_vector(lanes), in_all_lanes(high, len(lanes))))

    def masked(stride: int) -> ir.Value:
        size = count << (stride - 1).bit_length()  # LLVM moves other lengths than powers of two a number at a time.
        active, span = mask([-1 if k % stride else k // stride for k in range(size)]), ir.VectorType(number, size)
        address = builder.bitcast(first, span.as_pointer())
        if stored is not None and stride == 1 and prefix:
            return store_first(context, builder, address, high, stored)
        if stored is not None:
            spread = shuffle(builder, stored, [min(k // stride, count - 1) for k in range(size)])
            return masked_move(builder, "store", address, active, spread, "p0")
        loaded = masked_move(builder, "load", address, active, ir.Constant(span, None), "p0")
        return shuffle(builder, loaded, list(range(0, count * stride, stride)))

    def scalar_moves() -> ir.Value:
        vector, address = ir.Constant(result_type, None), first
        for lane in map(cgutils.int32_t, range(count)):
            if stored is None:
                vector = builder.insert_element(vector, builder.load(address), lane)
            else:
                builder.store(builder.extract_element(stored, lane), address)
            address = builder.gep(address, [step])
        return vector

    def gather_or_scatter() -> ir.Value:
        distances = builder.mul(int32_vector(range(count)), in_all_lanes(step, count))
        addresses = builder.gep(first, [distances], source_etype=number)
        addresses.type = ir.VectorType(first.type, count)  # llvmlite does not know that a vector of indices gives one.
        name, vector = ("gather", ir.Constant(result_type, None)) if stored is None else ("scatter", stored)
        return masked_move(builder, name, addresses, mask(list(range(count))), vector, f"v{count}p0")

    result_type, done = ir.VectorType(number, count), builder.append_basic_block()
    cases: list[tuple[ir.Value, Callable[[], ir.Value]]] = [
        (builder.icmp_signed("==", step, step.type(stride)), functools.partial(masked, stride)) for stride in (1, 2, 3)
    ]
    cases += [(builder.icmp_signed("==", builder.sub(high, low), step.type(count)), scalar_moves)]
    results = []
    for condition, emit in cases:
        with builder.if_then(condition):
            results.append((emit(), builder.block))
            builder.branch(done)
    results.append((gather_or_scatter(), builder.block))
    builder.branch(done)
    builder.position_at_end(done)
    if stored is not None:
        return context.get_dummy_value()
    result = builder.phi(result_type)
    for value, block in results:
        result.add_incoming(value, block)
    return result


@intrinsic
def load_strided(
    _: TypingContext,
    array: types.Array,
    at: types.Integer,
    step: types.Integer,
    low: types.Integer,
    high: types.Integer,
) -> Lowering:
    """`array[at + k * step]` in lane k, and 0 in the lanes that are not used."""
    vector = vector_type(array)
    signature = vector(array, *[types.intp] * 4)
    return signature, lambda context, builder, _, args: _move(context, builder, array, vector.count, args)


@intrinsic
def load_strided_unmasked(
    _: TypingContext, array: types.Array, at: types.Integer, step: types.Integer, high: types.Integer, like: types.Type
) -> Lowering:
    """`load_strided` from lane 0, in as many lanes as a load from the array `like` has. The others may hold anything.

    That saves the masks, except at the very end of the array.
    """
    vector = Vector(array.dtype, vector_type(like).count)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        struct, (at, step, high) = array_struct(context, builder, array, args[0]), args[1:4]
        result = cgutils.alloca_once(builder, context.get_value_type(vector))
        fits = builder.icmp_signed("<=", builder.add(at, at.type(4 * vector.count)), struct.nitems)
        done = builder.append_basic_block()
        for stride in (1, 2, 3):
            with builder.if_then(builder.and_(fits, builder.icmp_signed("==", step, step.type(stride))), likely=True):
                span = ir.VectorType(context.get_data_type(array.dtype), vector.count << (stride - 1).bit_length())
                loaded = builder.load(builder.bitcast(builder.gep(struct.data, [at]), span.as_pointer()), align=1)
                builder.store(shuffle(builder, loaded, list(range(0, vector.count * stride, stride))), result)
                builder.branch(done)
        builder.store(_move(context, builder, array, vector.count, [args[0], at, step, at.type(0), high]), result)
        builder.branch(done)
        builder.position_at_end(done)
        return builder.load(result)

    return vector(array, types.intp, types.intp, types.intp, like), generate


@intrinsic
def doubled(_: TypingContext, lanes: Vector) -> Lowering:
    """Each lane twice in a row, which makes two vectors."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        halves = [[(start + k) // 2 for k in range(lanes.count)] for start in (0, lanes.count)]
        return context.make_tuple(builder, signature.return_type, [shuffle(builder, args[0], half) for half in halves])

    return types.UniTuple(lanes, 2)(lanes), generate


@intrinsic(prefer_literal=True)
def store_strided(
    _: TypingContext,
    array: types.Array,
    at: types.Integer,
    step: types.Integer,
    low: types.Integer,
    high: types.Integer,
    lanes: Vector,
) -> Lowering:
    """Write lane k to `array[at + k * step]`."""
    if lanes.dtype != array.dtype:
        return None
    prefix = isinstance(low, types.IntegerLiteral) and low.literal_value == 0

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        return _move(context, builder, array, lanes.count, args, args[5], prefix)

    return types.none(array, *[types.intp] * 4, lanes), generate


@helper
def add_strided(array: np.ndarray, at: int, step: int, low: int, high: int, lanes: Vector) -> None:
    """Add lane k to `array[at + k * step]`."""
    store_strided(array, at, step, low, high, load_strided(array, at, step, low, high) + lanes)


@intrinsic
def lane_indices(_: TypingContext, like: types.Type, integers: types.Array) -> Lowering:
    """0, 1, 2, ... in as many lanes as a load from the array `like` has, in the type of the array `integers`."""
    vector = Vector(integers.dtype, vector_type(like).count)
    numbers = list(range(vector.count))
    return vector(like, integers), lambda context, *_: ir.Constant(context.get_value_type(vector), numbers)


@intrinsic
def cast_vector(_: TypingContext, lanes: Vector, like: types.Type) -> Lowering:
    """The same lanes in the float type of `like`, a number or an array."""
    vector = Vector(element_type(like), lanes.count)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        if vector == lanes:
            return args[0]
        convert = builder.fpext if vector.dtype.bitwidth > lanes.dtype.bitwidth else builder.fptrunc
        return convert(args[0], context.get_value_type(vector))

    return vector(lanes, like), generate
