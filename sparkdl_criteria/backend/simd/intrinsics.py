"""The few things kernels need from LLVM that numba does not offer."""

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
    array_view,
    hide_from_optimizer,
)
from sparkdl_criteria.backend.simd.vectors import Vector, element_type, shaped_like


@intrinsic
def to_bits(_: TypingContext, value: types.Type) -> Lowering:
    """The signed integer that has the bits of a float."""
    result = shaped_like(value, types.Integer.from_bitwidth(element_type(value).bitwidth))
    return result(value), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(result))


@intrinsic
def from_bits(_: TypingContext, bits: types.Type, like: types.Type) -> Lowering:
    """The float of the type of `like` that has the low bits of an integer."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        value = args[0]
        if not isinstance(like, Vector):
            value = context.cast(builder, value, bits, types.Integer.from_bitwidth(like.bitwidth))
        return builder.bitcast(value, context.get_value_type(like))

    return like(bits, like), generate


@intrinsic
def as_type_of(_: TypingContext, value: types.Type, like: types.Type) -> Lowering:
    """`value` in the type of `like`, a number or an array. Python's literals would widen float32 to float64."""
    result = element_type(like)
    return result(value, like), lambda context, builder, _, args: context.cast(builder, args[0], value, result)


@intrinsic
def is_whole(_: TypingContext, number: types.Number) -> Lowering:
    """Whether it has no fraction. An integer is not converted to find out."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        if isinstance(number, types.Integer):
            return cgutils.true_bit
        float_type = args[0].type
        floor = builder.module.declare_intrinsic("llvm.floor", [float_type], ir.FunctionType(float_type, [float_type]))
        return builder.fcmp_ordered("==", builder.call(floor, args), args[0])

    return types.boolean(number), generate


@intrinsic
def accumulate(_: TypingContext, total: types.Float, value: types.Type) -> Lowering:
    """`total + value` in float64, in a sum that LLVM may reorder and so vectorise. No other addition is reordered."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        return builder.fadd(args[0], args[1], flags=("reassoc", "nsz"))

    return types.float64(types.float64, types.float64), generate


@intrinsic(prefer_literal=True)
def scratch(_: TypingContext, size: types.Integer, like: types.Type) -> Lowering:
    """An uninitialised array on the stack, of a constant `size` and the type of `like`, a number or an array."""
    if not isinstance(size, types.IntegerLiteral):
        return None
    array = types.Array(element_type(like), 1, "C")

    def generate(context: BaseContext, builder: ir.IRBuilder, *_: object) -> ir.Value:
        item = context.get_data_type(array.dtype)
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(item, size.literal_value))
        memory.align = CACHE_LINE
        data = builder.bitcast(memory, item.as_pointer())
        return array_view(context, builder, array, data, cgutils.intp_t(size.literal_value))

    return array(size, like), generate


@intrinsic
def prefetch(_: TypingContext, arrays: types.Array | types.BaseTuple, index: types.Integer) -> Lowering:
    """Ask for the cache line at `index` of an array, or of each in a tuple. It reads nothing, so any index will do."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        several = isinstance(arrays, types.BaseTuple)
        members = zip(arrays, cgutils.unpack_tuple(builder, args[0]), strict=True) if several else [(arrays, args[0])]
        for array, value in members:
            data = array_struct(context, builder, array, value).data
            address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
            builder.call(function, [address, cgutils.int32_t(0), cgutils.int32_t(2), cgutils.int32_t(1)])
        return context.get_dummy_value()

    return types.none(arrays, types.intp), generate


@intrinsic
def opaque(_: TypingContext, index: types.Integer) -> Lowering:
    """The same index. It keeps LLVM from using gathers and scatters, which are slower than a number at a time."""
    return types.intp(types.intp), lambda context, builder, _, args: hide_from_optimizer(builder, args[0])
