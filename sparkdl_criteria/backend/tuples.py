"""One index into each of a tuple of flat arrays, so that one loop serves formulas with any number of operands."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparkdl_criteria.backend.compiler import (
    BaseContext,
    Lowering,
    Signature,
    Structure,
    TypingContext,
    Values,
    array_struct,
    array_view,
    check_bounds,
)
from sparkdl_criteria.backend.simd.vectors import element_type


def _members(context: BaseContext, builder: ir.IRBuilder, arrays: types.BaseTuple, value: ir.Value) -> list[Structure]:
    values = cgutils.unpack_tuple(builder, value, len(arrays))
    return [array_struct(context, builder, *member) for member in zip(arrays, values, strict=True)]


def _address(context: BaseContext, builder: ir.IRBuilder, array: Structure, index: ir.Value) -> ir.Value:
    check_bounds(context, builder, array, index, cgutils.intp_t(1))
    return builder.gep(array.data, [index], inbounds=True)


@intrinsic
def elements(_: TypingContext, arrays: types.BaseTuple, index: types.Integer, like: types.Array) -> Lowering:
    """`tuple(array[index] for array in arrays)`, in the type of the array `like`."""
    result = types.Tuple([element_type(like)] * len(arrays))

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        values = [
            context.cast(builder, builder.load(_address(context, builder, struct, args[1])), array.dtype, like.dtype)
            for array, struct in zip(arrays, _members(context, builder, arrays, args[0]), strict=True)
        ]
        return context.make_tuple(builder, result, values)

    return result(arrays, types.intp, like), generate


@intrinsic
def store_scaled(
    _: TypingContext,
    arrays: types.BaseTuple,
    index: types.Integer,
    values: types.BaseTuple,
    scale: types.Number,
    skipped: types.Boolean,
) -> Lowering:
    """`array[index] = 0 if skipped else value * scale`, for each array and its value."""
    if len(values) != len(arrays):
        return None
    dtype = arrays[0].dtype

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        numbers = cgutils.unpack_tuple(builder, args[2], len(values))
        for array, number, given in zip(_members(context, builder, arrays, args[0]), numbers, values, strict=True):
            product = builder.fmul(context.cast(builder, number, given, dtype), args[3])
            builder.store(builder.select(args[4], product.type(0), product), _address(context, builder, array, args[1]))
        return context.get_dummy_value()

    return types.none(arrays, types.intp, values, dtype, types.boolean), generate


@intrinsic
def rows_of(_: TypingContext, arrays: types.BaseTuple, row: types.Integer, size: types.Integer) -> Lowering:
    """`tuple(array[row * size : (row + 1) * size] for array in arrays)`, for arrays that have that row or are empty."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        views, start, zero = [], builder.mul(args[1], args[2]), cgutils.intp_t(0)
        for array, struct in zip(arrays, _members(context, builder, arrays, args[0]), strict=True):
            length = builder.select(builder.icmp_signed("==", struct.nitems, zero), zero, args[2])
            views.append(array_view(context, builder, array, builder.gep(struct.data, [start]), length))
        return context.make_tuple(builder, arrays, views)

    return arrays(arrays, types.intp, types.intp), generate
