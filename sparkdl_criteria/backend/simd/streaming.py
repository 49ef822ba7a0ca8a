"""Writing results that are too large for the cache.

An ordinary store first reads its cache line from memory. So a large result is made a little at a time on a stage that
stays in the cache, and goes from there to memory with stores that read nothing.
"""

from typing import Any

import numpy as np
from llvmlite import binding
from numba.core import cgutils, config, types
from numba.extending import intrinsic
from numba.np import arrayobj

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import prefetch
from sparkdl_criteria.backend.simd.vectors import load, splat, vector_type, width

#: The size of a stage, which only long rows fill, and how many numbers of a result it otherwise takes at a time.
BUFFER_SIZE, BUFFER_STEP = 16384, 1024
_LARGE_BYTES, _CACHE_LINE = 1 << 24, 64
# These Xeons write no faster past the cache, and compute nothing meanwhile.
_PAYS = (config.CPU_NAME or binding.get_host_cpu_name()) not in ("skylake-avx512", "cascadelake")


@helper
def is_large(result: np.ndarray) -> bool:
    """Whether to stream it, since it would have left the cache before anyone reads it."""
    return _PAYS and result.size * result.itemsize >= _LARGE_BYTES


@intrinsic
def buffer_views(_: Any, results: Any, stage: Any, start: Any, count: Any) -> Any:
    """For each of a tuple of results, an array whose `[start : start + count]` is the next stretch of `stage`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        room, views = context.make_array(stage)(context, builder, args[1]), []
        for k, kind in enumerate(results):
            data = builder.gep(room.data, [builder.sub(builder.mul(args[3], cgutils.intp_t(k)), args[2])])
            view, shape, step = context.make_array(kind)(context, builder), [builder.add(*args[2:])], room.itemsize
            arrayobj.populate_array(view, data=data, shape=shape, strides=[step], itemsize=step, meminfo=None)
            views.append(view._getvalue())
        return context.make_tuple(builder, results, views)

    return results(results, stage, types.intp, types.intp), generate


@intrinsic
def until_aligned(_: Any, array: Any) -> Any:
    """How many numbers lie before the first start of a cache line."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, cgutils.intp_t)
        size = builder.and_(builder.neg(address), cgutils.intp_t(_CACHE_LINE - 1))
        return builder.udiv(size, cgutils.intp_t(array.dtype.bitwidth // 8))

    return types.intp(array), generate


@intrinsic
def _store_line(_: Any, array: Any, at: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        store = builder.store(args[2], builder.bitcast(first, args[2].type.as_pointer()), _CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([cgutils.int32_t(1)]))
        return context.get_dummy_value()

    return types.none(array, types.intp, vector_type(array)), generate


@intrinsic
def finish_streams(_: Any) -> Any:
    """Make what this thread has streamed visible to the others."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), generate


@helper
def stream_value(value: Any, result: np.ndarray) -> None:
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
def stream(stage: np.ndarray, result: np.ndarray, sources: Any, ahead: int) -> None:
    """Fill `result` from `stage`. As many numbers of each of a tuple of `sources` are fetched, from `ahead` on."""
    head = min(until_aligned(result), len(result))
    tail = head + ((len(result) - head) & -width(result))
    for k in range(head, tail, width(result)):
        prefetch(sources, ahead + k)
        _store_line(result, k, load(stage, k))
    k = tail if head == 0 else 0
    while k < len(result):
        result[k] = stage[k]
        k = tail if k + 1 == head else k + 1
