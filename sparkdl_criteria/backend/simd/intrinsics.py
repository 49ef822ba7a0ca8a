"""The few things kernels need from LLVM that numba has no words for."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numba.np import arrayobj

from sparkdl_criteria.backend.simd.vectors import Vector, element_type, shaped_like


@intrinsic
def to_bits(_: Any, value: Any) -> Any:
    """The signed integer that has the bits of a float."""
    kind = shaped_like(value, types.Integer.from_bitwidth(element_type(value).bitwidth))
    return kind(value), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(kind))


@intrinsic
def from_bits(_: Any, bits: Any, like: Any) -> Any:
    """The float of the type of `like` that has the low bits of an integer."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value = args[0]
        if not isinstance(like, Vector):
            value = context.cast(builder, value, bits, types.Integer.from_bitwidth(like.bitwidth))
        return builder.bitcast(value, context.get_value_type(like))

    return like(bits, like), generate


@intrinsic
def as_type_of(_: Any, value: Any, like: Any) -> Any:
    """`value` in the type of `like`, a number or an array. Python's literals would widen float32 to float64."""
    kind = element_type(like)
    return kind(value, like), lambda context, builder, _, args: context.cast(builder, args[0], value, kind)


@intrinsic
def is_whole(_: Any, number: Any) -> Any:
    """Whether it has no fraction. An integer is not converted to find out."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if isinstance(number, types.Integer):
            return cgutils.true_bit
        real = args[0].type
        floor = builder.module.declare_intrinsic("llvm.floor", [real], ir.FunctionType(real, [real]))
        return builder.fcmp_ordered("==", builder.call(floor, args), args[0])

    return types.boolean(number), generate


@intrinsic
def accumulate(_: Any, total: Any, value: Any) -> Any:
    """`total + value` in float64, in a sum that LLVM may reorder and so vectorise. No other addition is reordered."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.fadd(args[0], args[1], flags=("reassoc", "nsz"))

    return types.float64(types.float64, types.float64), generate


@intrinsic(prefer_literal=True)
def scratch(_: Any, size: Any, like: Any) -> Any:
    """An uninitialised vector on the stack, of a constant `size` and the type of `like`, a number or an array."""
    if not isinstance(size, types.IntegerLiteral):
        return None
    kind = types.Array(element_type(like), 1, "C")

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        item = context.get_data_type(kind.dtype)
        with builder.goto_entry_block():
            memory = builder.alloca(ir.ArrayType(item, size.literal_value))
        memory.align = 64
        item_size = cgutils.intp_t(context.get_abi_sizeof(item))
        vector = context.make_array(kind)(context, builder)
        data, shape = builder.bitcast(memory, item.as_pointer()), [cgutils.intp_t(size.literal_value)]
        arrayobj.populate_array(vector, data=data, shape=shape, strides=[item_size], itemsize=item_size, meminfo=None)
        return vector._getvalue()

    return kind(size, like), generate


@intrinsic
def prefetch(_: Any, vectors: Any, index: Any) -> Any:
    """Ask for the cache line at `index` of a vector, or of each in a tuple. It reads nothing, so any index will do."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        several = isinstance(vectors, types.BaseTuple)
        members = zip(vectors, cgutils.unpack_tuple(builder, args[0]), strict=True) if several else [(vectors, args[0])]
        for kind, vector in members:
            data = context.make_array(kind)(context, builder, vector).data
            address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
            builder.call(function, [address, cgutils.int32_t(0), cgutils.int32_t(2), cgutils.int32_t(1)])
        return context.get_dummy_value()

    return types.none(vectors, types.intp), generate


@intrinsic
def opaque(_: Any, index: Any) -> Any:
    """The same index. It keeps LLVM from using gathers and scatters, which are slower than a number at a time."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.asm(ir.FunctionType(cgutils.intp_t, [cgutils.intp_t]), "", "=r,0", [args[0]], False)

    return types.intp(types.intp), generate
