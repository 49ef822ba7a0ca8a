"""Explicit vectors of one cache line, for loops along rows.

LLVM's own vectoriser ends each loop with scalar steps, which are most of a short row, and gives up on a loop that
prefetches. `Vector` take `+ - * / << < > != |` and `math.copysign` with each other and with numbers, and load and store
under a mask. On a processor with narrower registers LLVM splits them, so a sum is formed in the same order everywhere.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_BITS = 512


class Vector(types.Type):
    """numba's type for `count` numbers in one register."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.count))


def element_type(kind: Any) -> Any:
    """The type of one number of an array, of lanes, or of a number."""
    return kind.dtype if isinstance(kind, Vector | types.Array) else types.unliteral(kind)


def shaped_like(kind: Any, dtype: Any) -> Any:
    """`dtype`, in lanes if `kind` is."""
    return Vector(dtype, kind.count) if isinstance(kind, Vector) else dtype


def vector_type(like: Any) -> Vector:
    """The type of one load from the array `like`."""
    return Vector(element_type(like), _BITS // element_type(like).bitwidth)


def has_wide_registers(context: Any) -> bool:
    """Whether code is being made for 32 registers that each hold one `Vector`."""
    return "+avx512f" in context.codegen().magic_tuple()[2].split(",")


def shuffle(builder: Any, vector: Any, indices: Any) -> Any:
    """`vector[indices]`, for a list of constants."""
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(cgutils.int32_t, len(indices)), indices))


def widen(context: Any, builder: Any, value: Any, given: Any, kind: Any) -> Any:
    """Lanes as they are, or a number in every lane."""
    if isinstance(given, Vector):
        return value
    number = context.cast(builder, value, given, element_type(kind))
    if not isinstance(kind, Vector):
        return number
    first = builder.insert_element(ir.Constant(context.get_value_type(kind), ir.Undefined), number, cgutils.int32_t(0))
    return shuffle(builder, first, [0] * kind.count)


def _define(operation: Any, for_floats: Callable[..., Any], for_integers: Any, compares: bool = False) -> None:
    def result_type(a: Any, b: Any) -> Any:
        kind = a if isinstance(a, Vector) else b
        if not isinstance(kind, Vector):
            return None
        return shaped_like(kind, types.boolean) if compares else kind

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b = signature.args
        kind = a if isinstance(a, Vector) else b
        emit = for_floats if isinstance(kind.dtype, types.Float) else for_integers
        return emit(builder, widen(context, builder, args[0], a, kind), widen(context, builder, args[1], b, kind))

    type_callable(operation)(lambda _: result_type)
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(operation, *operands)(generate)


def _copysign(builder: Any, size: Any, sign: Any) -> Any:
    symbol = f"llvm.copysign.v{size.type.count}{size.type.element.intrinsic_name}"
    function_type = ir.FunctionType(size.type, [size.type] * 2)
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, symbol), [size, sign])


_CONTRACT = ("contract",)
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
def width(_: Any, like: Any) -> Any:
    """How many numbers of the array `like` one load takes."""
    return types.intp(like), lambda *_: cgutils.intp_t(vector_type(like).count)


@intrinsic
def splat(_: Any, value: Any, like: Any) -> Any:
    """`value` in every lane, in the type of the array `like`."""
    kind = vector_type(like)
    return kind(value, like), lambda context, builder, _, args: widen(context, builder, args[0], value, kind)


@intrinsic
def where(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    """`yes if condition else no` in the type of `no`, for lanes and for numbers."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.select(args[0], widen(context, builder, args[1], yes, no), args[2])

    return no(condition, yes, no), generate


def _address(context: Any, builder: Any, array: Any, args: Any, count: Any = None) -> Any:
    vector, kind = context.make_array(array)(context, builder, args[0]), vector_type(array)
    if context.enable_boundscheck:
        last = builder.add(args[1], builder.sub(count or cgutils.intp_t(kind.count), cgutils.intp_t(1)))
        for index in (args[1], last):
            cgutils.do_boundscheck(context, builder, index, vector.nitems)
    return builder.bitcast(builder.gep(vector.data, [args[1]]), context.get_value_type(kind).as_pointer())


def masked_move(builder: Any, name: str, address: Any, mask: Any, vector: Any, suffix: str) -> Any:
    """LLVM's masked load, store, gather or scatter. A read takes the lanes that are switched off from `vector`."""
    place = [address, cgutils.int32_t(1), mask]
    reads = name in ("load", "gather")
    operands, result = ([*place, vector], vector.type) if reads else ([vector, *place], ir.VoidType())
    function_type = ir.FunctionType(result, [operand.type for operand in operands])
    symbol = f"llvm.masked.{name}.v{vector.type.count}{vector.type.element.intrinsic_name}.{suffix}"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, symbol), operands)


def first_lanes(context: Any, builder: Any, count: Any, vector: Any) -> Any:
    """The mask of the first `count` lanes of `vector`."""
    index = Vector(types.int64 if vector.type.element == ir.DoubleType() else types.int32, vector.type.count)
    limit = widen(context, builder, count, types.intp, index)
    return builder.icmp_signed("<", ir.Constant(limit.type, list(range(index.count))), limit)


def store_first(context: Any, builder: Any, address: Any, count: Any, vector: Any) -> None:
    """Write the first `count` lanes. AMD's masked stores of AVX2 are slower than a store for each bit of the count."""
    if has_wide_registers(context):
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
                    place = builder.gep(first, [builder.and_(count, count.type(-2 * size))])
                    builder.store(low, builder.bitcast(place, low.type.as_pointer()), 1)
                rest = builder.select(taken, high, low)


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """`array[at : at + width(array)]` of a contiguous vector."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args), align=1)

    return vector_type(array)(array, types.intp), generate


@intrinsic
def load_part(_: Any, array: Any, at: Any, count: Any, fill: Any) -> Any:
    """`array[at : at + count]`, with `fill` in the lanes that are left."""
    kind = vector_type(array)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address, rest = _address(context, builder, array, args, args[2]), widen(context, builder, args[3], fill, kind)
        return masked_move(builder, "load", address, first_lanes(context, builder, args[2], rest), rest, "p0")

    return kind(array, types.intp, types.intp, fill), generate


@intrinsic
def store(_: Any, array: Any, at: Any, lanes: Any) -> Any:
    """Write all lanes to `array[at:]`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, array, args), align=1)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector_type(array)), generate


@intrinsic
def store_part(_: Any, array: Any, at: Any, count: Any, lanes: Any) -> Any:
    """Write the first `count` lanes to `array[at:]`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        store_first(context, builder, _address(context, builder, array, args, args[2]), *args[2:])
        return context.get_dummy_value()

    return types.none(array, types.intp, types.intp, vector_type(array)), generate


def folded(builder: Any, vector: Any, combine: Callable[[Any, Any, Any], Any]) -> Any:
    """One number, from combining the halves of a vector again and again."""
    while (half := vector.type.count // 2) > 0:
        low, high = (shuffle(builder, vector, list(range(start, start + half))) for start in (0, half))
        vector = combine(builder, low, high)
    return builder.extract_element(vector, cgutils.int32_t(0))


def _folding(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def fold(_: Any, lanes: Any) -> Any:
        return lanes.dtype(lanes), lambda context, builder, _, args: folded(builder, args[0], combine)

    return fold


#: The sum of the lanes.
sum_of = _folding(ir.IRBuilder.fadd)
#: The largest lane. A NaN may be returned or passed over.
max_of = _folding(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
