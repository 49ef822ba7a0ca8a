"""One index into each of a tuple of flat arrays, so that one loop serves formulas with any number of operands."""

from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic
from numba.np import arrayobj

from sparkdl_criteria.backend.simd.vectors import element_type


def _members(context: Any, builder: Any, kinds: Any, value: Any) -> list[Any]:
    values = cgutils.unpack_tuple(builder, value, len(kinds))
    return [context.make_array(kind)(context, builder, member) for kind, member in zip(kinds, values, strict=True)]


def _address(context: Any, builder: Any, array: Any, index: Any) -> Any:
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.gep(array.data, [index], inbounds=True)


@intrinsic
def elements(_: Any, arrays: Any, index: Any, like: Any) -> Any:
    """`tuple(array[index] for array in arrays)`, in the type of the array `like`."""
    result = types.Tuple([element_type(like)] * len(arrays))

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        values = [
            context.cast(builder, builder.load(_address(context, builder, array, args[1])), kind.dtype, like.dtype)
            for kind, array in zip(arrays, _members(context, builder, arrays, args[0]), strict=True)
        ]
        return context.make_tuple(builder, result, values)

    return result(arrays, types.intp, like), generate


@intrinsic
def store_scaled(_: Any, arrays: Any, index: Any, values: Any, scale: Any, skipped: Any) -> Any:
    """`array[index] = 0 if skipped else value * scale`, for each array and its value."""
    if len(values) != len(arrays):
        return None
    real = arrays[0].dtype

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        numbers = cgutils.unpack_tuple(builder, args[2], len(values))
        for array, number, kind in zip(_members(context, builder, arrays, args[0]), numbers, values, strict=True):
            product = builder.fmul(context.cast(builder, number, kind, real), args[3])
            builder.store(builder.select(args[4], product.type(0), product), _address(context, builder, array, args[1]))
        return context.get_dummy_value()

    return types.none(arrays, types.intp, values, real, types.boolean), generate


@intrinsic
def rows_of(_: Any, arrays: Any, row: Any, size: Any) -> Any:
    """`tuple(array[row * size : (row + 1) * size] for array in arrays)`, for arrays that have that row or are empty."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        views, start, zero = [], builder.mul(args[1], args[2]), cgutils.intp_t(0)
        for kind, array in zip(arrays, _members(context, builder, arrays, args[0]), strict=True):
            length = builder.select(builder.icmp_signed("==", array.nitems, zero), zero, args[2])
            view, data, step = (
                context.make_array(kind)(context, builder),
                builder.gep(array.data, [start]),
                array.itemsize,
            )
            arrayobj.populate_array(view, data=data, shape=[length], strides=[step], itemsize=step, meminfo=None)
            views.append(view._getvalue())
        return context.make_tuple(builder, arrays, views)

    return arrays(arrays, types.intp, types.intp), generate
