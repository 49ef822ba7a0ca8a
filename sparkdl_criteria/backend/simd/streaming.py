"""Writing results that are too large for the cache.

An ordinary store first reads its cache line from memory. So a large result is made a little at a time in a buffer that
stays in the cache, and goes from there to memory with non-temporal stores, which read nothing.
"""

import numpy as np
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
)
from sparkdl_criteria.backend.jit import helper, toolchain
from sparkdl_criteria.backend.simd.intrinsics import prefetch
from sparkdl_criteria.backend.simd.vectors import Vector, load, splat, vector_type, width

#: The size of a buffer, which only long rows fill, and how many numbers of a result it otherwise takes at a time.
BUFFER_SIZE, BUFFER_STEP = 16384, 1024
_LARGE_BYTES = 1 << 24
# These Xeons are no faster with non-temporal stores, and compute nothing meanwhile.
_STREAMING_HELPS = toolchain().processor not in ("skylake-avx512", "cascadelake")


@helper
def is_large(result: np.ndarray) -> bool:
    """Whether to stream it, since it would have left the cache before anyone reads it."""
    return _STREAMING_HELPS and result.size * result.itemsize >= _LARGE_BYTES


@intrinsic
def buffer_views(
    _: TypingContext, results: types.BaseTuple, buffer: types.Array, start: types.Integer, count: types.Integer
) -> Lowering:
    """For each of a tuple of results, an array whose `[start : start + count]` is the next part of `buffer`."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        data, (start, count), views = array_struct(context, builder, buffer, args[1]).data, args[2:], []
        for k, result in enumerate(results):
            origin = builder.gep(data, [builder.sub(builder.mul(count, cgutils.intp_t(k)), start)])
            views.append(array_view(context, builder, result, origin, builder.add(start, count)))
        return context.make_tuple(builder, results, views)

    return results(results, buffer, types.intp, types.intp), generate


@intrinsic
def until_aligned(_: TypingContext, array: types.Array) -> Lowering:
    """How many numbers lie before the first start of a cache line."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        address = builder.ptrtoint(array_struct(context, builder, array, args[0]).data, cgutils.intp_t)
        size = builder.and_(builder.neg(address), cgutils.intp_t(CACHE_LINE - 1))
        return builder.udiv(size, cgutils.intp_t(array.dtype.bitwidth // 8))

    return types.intp(array), generate


@intrinsic
def _store_line(_: TypingContext, array: types.Array, at: types.Integer, lanes: Vector) -> Lowering:
    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        first = builder.gep(array_struct(context, builder, array, args[0]).data, [args[1]])
        store = builder.store(args[2], builder.bitcast(first, args[2].type.as_pointer()), CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([cgutils.int32_t(1)]))
        return context.get_dummy_value()

    return types.none(array, types.intp, vector_type(array)), generate


@intrinsic
def finish_streams(_: TypingContext) -> Lowering:
    """Make what this thread has streamed visible to the others."""

    def generate(context: BaseContext, builder: ir.IRBuilder, *_: object) -> ir.Value:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), generate


@helper
def stream_value(value: float, result: np.ndarray) -> None:
    """Fill `result` with one number."""
    head = min(until_aligned(result), len(result))
    tail = head + ((len(result) - head) & -width(result))
    for k in range(head, tail, width(result)):
        _store_line(result, k, splat(value, result))
    for k in range(head):
        result[k] = value
    for k in range(tail, len(result)):
        result[k] = value


@helper
def stream(buffer: np.ndarray, result: np.ndarray, sources: tuple[np.ndarray, ...], ahead: int) -> None:
    """Fill `result` from `buffer`. Meanwhile, prefetch as many numbers of each of `sources`, from `ahead` on."""
    head = min(until_aligned(result), len(result))
    tail = head + ((len(result) - head) & -width(result))
    for k in range(head, tail, width(result)):
        prefetch(sources, ahead + k)
        _store_line(result, k, load(buffer, k))
    k = tail if head == 0 else 0
    while k < len(result):
        result[k] = buffer[k]
        k = tail if k + 1 == head else k + 1
