"""Explicit vectors of one cache line, for loops along rows.

LLVM's own vectoriser ends each loop with scalar steps, which are most of a short row, and gives up on a loop that
prefetches. A `Vector` supports `+ - * / << < > != |` and `math.copysign` with vectors and numbers, and masked loads
and stores. On a processor with narrower registers LLVM splits it, so a sum is formed in the same order everywhere.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from sparkdl_criteria.backend.compiler import (
    BaseContext,
    DataModelManager,
    Lowering,
    Signature,
    TypingContext,
    Values,
    array_struct,
    check_bounds,
)
from sparkdl_criteria.backend.jit import toolchain

_BITS = 512
_CONTRACT = ("contract",)
#: Generates the code of `a op b`.
_Binary = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]


class Vector(types.Type):
    """numba's type for `count` numbers in one register."""

    def __init__(self, dtype: types.Type, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.count))


def element_type(like: types.Type) -> types.Type:
    """The type of one number of an array, of a vector, or of a number."""
    return like.dtype if isinstance(like, Vector | types.Array) else types.unliteral(like)


def shaped_like(like: types.Type, dtype: types.Type) -> types.Type:
    """`dtype`, or a vector of it if `like` is a vector."""
    return Vector(dtype, like.count) if isinstance(like, Vector) else dtype


def vector_type(like: types.Type) -> Vector:
    """The type of one load from the array `like`."""
    return Vector(element_type(like), _BITS // element_type(like).bitwidth)


def has_wide_registers() -> bool:
    """Whether code is being made for 32 registers that each hold one `Vector`."""
    return "avx512f" in toolchain().features


def int32_vector(values: Sequence[int]) -> ir.Constant:
    """A constant, such as the indices of a shuffle."""
    return ir.Constant(ir.VectorType(cgutils.int32_t, len(values)), list(values))


def shuffle(builder: ir.IRBuilder, vector: ir.Value, indices: Sequence[int]) -> ir.Value:
    """`vector[indices]`, for constant indices."""
    return builder.shuffle_vector(vector, vector, int32_vector(indices))


def broadcast(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, given: types.Type, wanted: types.Type
) -> ir.Value:
    """A number of the type `given` as the type `wanted`, in every lane if that is a vector. A vector stays as it is."""
    if isinstance(given, Vector):
        return value
    number = context.cast(builder, value, given, element_type(wanted))
    if not isinstance(wanted, Vector):
        return number
    undefined = ir.Constant(context.get_value_type(wanted), ir.Undefined)
    return shuffle(builder, builder.insert_element(undefined, number, cgutils.int32_t(0)), [0] * wanted.count)


def add_product(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> None:
    """Add `a * b` to the variable at the address `total`, as a fused multiply-add if the processor has one."""
    product = builder.fmul(a, b, flags=_CONTRACT)
    builder.store(builder.fadd(builder.load(total), product, flags=_CONTRACT), total)


def _define(
    operation: Callable[..., object], for_floats: _Binary, for_integers: _Binary | None, compares: bool = False
) -> None:
    def result_type(a: types.Type, b: types.Type) -> types.Type | None:
        vector = a if isinstance(a, Vector) else b
        if not isinstance(vector, Vector):
            return None
        return shaped_like(vector, types.boolean) if compares else vector

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        a, b = signature.args
        vector = a if isinstance(a, Vector) else b
        emit = for_floats if isinstance(vector.dtype, types.Float) else for_integers
        assert emit, f"a {vector} has no {operation.__name__}"
        operands = broadcast(context, builder, args[0], a, vector), broadcast(context, builder, args[1], b, vector)
        return emit(builder, *operands)

    type_callable(operation)(lambda _: result_type)
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(operation, *operands)(generate)


def _copysign(builder: ir.IRBuilder, size: ir.Value, sign: ir.Value) -> ir.Value:
    symbol = f"llvm.copysign.v{size.type.count}{size.type.element.intrinsic_name}"
    function_type = ir.FunctionType(size.type, [size.type] * 2)
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, symbol), [size, sign])


_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_CONTRACT), ir.IRBuilder.add)
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_CONTRACT), ir.IRBuilder.sub)
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_CONTRACT), ir.IRBuilder.mul)
_define(operator.truediv, ir.IRBuilder.fdiv, None)
_define(math.copysign, _copysign, None)
_define(operator.lshift, ir.IRBuilder.shl, ir.IRBuilder.shl)
_define(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), None, compares=True)
_define(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), None, compares=True)
_define(
    operator.ne,
    lambda builder, a, b: builder.fcmp_unordered("!=", a, b),
    lambda builder, a, b: builder.icmp_signed("!=", a, b),
    compares=True,
)
_define(operator.or_, ir.IRBuilder.or_, ir.IRBuilder.or_)


@intrinsic
def width(_: TypingContext, like: types.Type) -> Lowering:
    """How many numbers of the array `like` one load takes."""
    return types.intp(like), lambda *_: cgutils.intp_t(vector_type(like).count)


@intrinsic
def splat(_: TypingContext, value: types.Number, like: types.Type) -> Lowering:
    """`value` in every lane, in the type of the array `like`."""
    result = vector_type(like)
    return result(value, like), lambda context, builder, _, args: broadcast(context, builder, args[0], value, result)


@intrinsic
def where(_: TypingContext, condition: types.Type, yes: types.Type, no: types.Type) -> Lowering:
    """`yes if condition else no` in the type of `no`, for vectors and for numbers."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        return builder.select(args[0], broadcast(context, builder, args[1], yes, no), args[2])

    return no(condition, yes, no), generate


def _address(
    context: BaseContext, builder: ir.IRBuilder, array: types.Array, args: Values, count: ir.Value | None = None
) -> ir.Value:
    """A pointer to the vector at `array[at]`, of which `count` lanes are used. `args` start with array and at."""
    struct, vector = array_struct(context, builder, array, args[0]), vector_type(array)
    check_bounds(context, builder, struct, args[1], count or cgutils.intp_t(vector.count))
    return builder.bitcast(builder.gep(struct.data, [args[1]]), context.get_value_type(vector).as_pointer())


def masked_move(
    builder: ir.IRBuilder, name: str, address: ir.Value, mask: ir.Value, vector: ir.Value, suffix: str
) -> ir.Value:
    """LLVM's masked load, store, gather or scatter. A read takes the lanes that are switched off from `vector`."""
    source = [address, cgutils.int32_t(1), mask]
    reads = name in ("load", "gather")
    operands, result = ([*source, vector], vector.type) if reads else ([vector, *source], ir.VoidType())
    function_type = ir.FunctionType(result, [operand.type for operand in operands])
    symbol = f"llvm.masked.{name}.v{vector.type.count}{vector.type.element.intrinsic_name}.{suffix}"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, symbol), operands)


def first_lanes(context: BaseContext, builder: ir.IRBuilder, count: ir.Value, vector: ir.Value) -> ir.Value:
    """The mask of the first `count` lanes of `vector`."""
    index = Vector(types.int64 if vector.type.element == ir.DoubleType() else types.int32, vector.type.count)
    limit = broadcast(context, builder, count, types.intp, index)
    return builder.icmp_signed("<", ir.Constant(limit.type, list(range(index.count))), limit)


def store_first(
    context: BaseContext, builder: ir.IRBuilder, address: ir.Value, count: ir.Value, vector: ir.Value
) -> None:
    """Write the first `count` lanes. AMD's masked stores of AVX2 are slower than a store for each bit of the count."""
    if has_wide_registers():
        masked_move(builder, "store", address, first_lanes(context, builder, count, vector), vector, "p0")
        return
    size, number = vector.type.count, vector.type.element
    with builder.if_else(builder.icmp_signed(">=", count, count.type(size))) as (whole, partial):
        with whole:
            builder.store(vector, address, 1)
        with partial:
            first, rest = builder.bitcast(address, number.as_pointer()), vector
            while size := size // 2:
                low, high = (shuffle(builder, rest, list(range(start, start + size))) for start in (0, size))
                taken = builder.icmp_signed("!=", builder.and_(count, count.type(size)), count.type(0))
                with builder.if_then(taken):
                    target = builder.gep(first, [builder.and_(count, count.type(-2 * size))])
                    builder.store(low, builder.bitcast(target, low.type.as_pointer()), 1)
                rest = builder.select(taken, high, low)


@intrinsic
def load(_: TypingContext, array: types.Array, at: types.Integer) -> Lowering:
    """`array[at : at + width(array)]` of a contiguous array."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        return builder.load(_address(context, builder, array, args), align=1)

    return vector_type(array)(array, types.intp), generate


@intrinsic
def load_part(
    _: TypingContext, array: types.Array, at: types.Integer, count: types.Integer, fill: types.Number
) -> Lowering:
    """`array[at : at + count]`, with `fill` in the lanes that are left."""
    result = vector_type(array)

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        address, rest = (
            _address(context, builder, array, args, args[2]),
            broadcast(context, builder, args[3], fill, result),
        )
        return masked_move(builder, "load", address, first_lanes(context, builder, args[2], rest), rest, "p0")

    return result(array, types.intp, types.intp, fill), generate


@intrinsic
def store(_: TypingContext, array: types.Array, at: types.Integer, lanes: Vector) -> Lowering:
    """Write all lanes to `array[at:]`."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        builder.store(args[2], _address(context, builder, array, args), align=1)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector_type(array)), generate


@intrinsic
def store_part(
    _: TypingContext, array: types.Array, at: types.Integer, count: types.Integer, lanes: Vector
) -> Lowering:
    """Write the first `count` lanes to `array[at:]`."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        store_first(context, builder, _address(context, builder, array, args, args[2]), *args[2:])
        return context.get_dummy_value()

    return types.none(array, types.intp, types.intp, vector_type(array)), generate


def reduce_lanes(builder: ir.IRBuilder, vector: ir.Value, combine: _Binary) -> ir.Value:
    """One number, from combining the halves of a vector again and again."""
    while (half := vector.type.count // 2) > 0:
        low, high = (shuffle(builder, vector, list(range(start, start + half))) for start in (0, half))
        vector = combine(builder, low, high)
    return builder.extract_element(vector, cgutils.int32_t(0))


def _reduction(combine: _Binary) -> Callable[..., Any]:
    @intrinsic
    def reduce(_: TypingContext, lanes: Vector) -> Lowering:
        return lanes.dtype(lanes), lambda context, builder, _, args: reduce_lanes(builder, args[0], combine)

    return reduce


#: The sum of the lanes.
sum_of = _reduction(ir.IRBuilder.fadd)
#: The largest lane. A NaN may be returned or passed over.
max_of = _reduction(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
