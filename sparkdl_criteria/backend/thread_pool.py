"""The compiled side of the thread pool: several threads run the chunks of a kernel without returning to Python.

Waking a thread and passing the GIL back and forth take longer than a kernel on a megabyte. So after a job the workers
stay in `poll` for a while and watch the job slot, a shared array in which the next caller posts its job. The caller
runs chunks too, and waits only for workers that have joined, so a worker that is late or busy delays nobody.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparkdl_criteria.backend import jit
from sparkdl_criteria.backend.compiler import BaseContext, Lowering, Signature, TypingContext, Values, array_struct
from sparkdl_criteria.backend.jit import helper, kernel, large_helper, named_after

#: Each chunk is one bit of `_CLAIMED`.
MAX_CHUNKS = 64
#: The fields of a job slot. Raising `GENERATION` sends the workers back to Python.
_STATE, _JOINED, GENERATION, _CLAIMED, _FAILED, _FUNCTION, _ARGUMENTS, _START, _STOP, _CHUNKS, SLOT_SIZE = range(11)
#: In place of a job slot, for a kernel that runs on the caller's thread alone.
NO_THREADS = np.zeros(0, np.int64)
_FREE, _RESERVED, _OPEN = range(3)
# How often an idle worker yields its core before it leaves `poll`. That takes about a millisecond.
_MAX_YIELDS = 2000
# It also leaves after so many jobs, or a caller that never pauses would keep Python from shutting down.
_MAX_JOBS = 256


def _field_address(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
    return builder.gep(array_struct(context, builder, signature.args[0], args[0]).data, [args[1]])


@intrinsic
def _atomic_load(_: TypingContext, slot: types.Array, field: types.Integer) -> Lowering:
    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        return builder.load_atomic(_field_address(context, builder, signature, args), "seq_cst", 8)

    return types.int64(slot, types.intp), generate


def _atomic_update(operation: str) -> Callable[[np.ndarray, int, int], int]:
    @intrinsic
    def update(_: TypingContext, slot: types.Array, field: types.Integer, value: types.Integer) -> Lowering:
        """Returns what the field held before."""

        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
            return builder.atomic_rmw(operation, _field_address(context, builder, signature, args), args[2], "seq_cst")

        return types.int64(slot, types.intp, types.int64), generate

    return update


_atomic_store, _atomic_add, _atomic_or = map(_atomic_update, ("xchg", "add", "or"))
_sched_yield = types.ExternalFunction("sched_yield", types.intc())


@intrinsic
def _closure(typing_context: TypingContext, body: types.Dispatcher, arguments: types.BaseTuple) -> Lowering:
    """The addresses of a C function that runs `body` on a chunk, and of its arguments. Both are 0 under `njit`."""
    body_signature = body.get_call_type(typing_context, (types.intp,) * 3 + tuple(arguments), {})

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        addresses = [cgutils.intp_t(0)] * 2
        if jit.uses_internals():
            stored = cgutils.alloca_once(builder, args[1].type)
            builder.store(args[1], stored)
            function = jit.internals.chunk_function(context, builder.module, body, body_signature, args[1].type)
            addresses = [builder.ptrtoint(pointer, cgutils.intp_t) for pointer in (function, stored)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.intp, 2)(body, arguments), generate


@intrinsic
def _call(
    _: TypingContext,
    function: types.Integer,
    arguments: types.Integer,
    chunk: types.Integer,
    start: types.Integer,
    stop: types.Integer,
) -> Lowering:
    """Run one chunk of a `_closure`. The result is 0 unless the body raised or returned an error code."""

    def generate(context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Values) -> ir.Value:
        function_type = ir.FunctionType(cgutils.intp_t, [cgutils.intp_t] * 4)
        return builder.call(builder.inttoptr(args[0], function_type.as_pointer()), args[1:])

    return types.intp(*[types.intp] * 5), generate


@intrinsic
def _error_code(_: TypingContext, result: types.Type) -> Lowering:
    """`result or 0`"""
    return types.intp(result), lambda context, builder, _, args: cgutils.intp_t(0) if result == types.none else args[0]


@helper
def _chunk_start(start: int, stop: int, chunk: int, chunks: int) -> int:
    return start + (stop - start) * chunk // chunks


@large_helper
def _run_chunks(slot: np.ndarray, rank: int, threads: int) -> None:
    """Each thread begins at a different chunk, so it tends to get the memory that it had in the last job."""
    start, stop, chunks = slot[_START], slot[_STOP], slot[_CHUNKS]
    for offset in range(chunks):
        chunk = (rank * chunks // threads + offset) % chunks
        if not (_atomic_load(slot, _CLAIMED) >> chunk & 1 or _atomic_or(slot, _CLAIMED, 1 << chunk) >> chunk & 1):
            first, last = _chunk_start(start, stop, chunk, chunks), _chunk_start(start, stop, chunk + 1, chunks)
            if _call(slot[_FUNCTION], slot[_ARGUMENTS], chunk, first, last):
                _atomic_store(slot, _FAILED, 1)
    _atomic_store(slot, _STATE, _RESERVED)


@large_helper
def _run_job(slot: np.ndarray, closure: tuple[int, int], start: int, stop: int, chunks: int) -> bool:
    """Whether all chunks ran and none failed. None runs if there is no closure or another caller has the slot."""
    if not closure[0] or _atomic_or(slot, _STATE, _RESERVED) != _FREE:
        return False
    slot[_FUNCTION], slot[_ARGUMENTS] = closure
    slot[_START], slot[_STOP], slot[_CHUNKS], slot[_CLAIMED], slot[_FAILED] = start, stop, chunks, 0, 0
    _atomic_or(slot, _STATE, _OPEN)
    _run_chunks(slot, 0, 1)
    while _atomic_load(slot, _JOINED):
        _sched_yield()
    failed = slot[_FAILED]
    _atomic_store(slot, _STATE, _FREE)
    return not failed


@kernel
def poll(slot: np.ndarray, rank: int, threads: int, generation: int) -> None:
    """A worker's loop: join the jobs that are posted, until none comes or the slot's `GENERATION` changes."""
    yields, jobs = 0, 0
    while yields < _MAX_YIELDS and jobs < _MAX_JOBS and _atomic_load(slot, GENERATION) == generation:
        if _atomic_load(slot, _STATE) & _OPEN:
            _atomic_add(slot, _JOINED, 1)
            if _atomic_load(slot, _STATE) & _OPEN:  # Only now is it certain that the caller will wait.
                _run_chunks(slot, rank, threads)
            _atomic_add(slot, _JOINED, -1)
            yields, jobs = 0, jobs + 1
        else:
            _sched_yield()
            yields += 1


@dataclasses.dataclass(frozen=True)
class ParallelKernel:
    """A compiled loop body for `parallel_for`."""

    run: Callable[..., int]

    def serial(self, start: int, stop: int, *args: object) -> int:
        """Run it as chunk 0 on `range(start, stop)`, on this thread."""
        return self.run(NO_THREADS, start, stop, 1, args)


def parallel_kernel(function: Callable[..., int | None]) -> ParallelKernel:
    """Compile `function(chunk, start, stop, *args)` as a loop body for `parallel_for`.

    On bad input the function raises or returns an error code other than 0. The caller then runs the chunks again in
    order, so that the first error is the one reported. What the chunks have written is then of no use.
    """
    body = large_helper(function)

    @kernel
    @named_after(function)
    def run(slot: np.ndarray, start: int, stop: int, chunks: int, arguments: tuple[object, ...]) -> int:
        if len(slot) and _run_job(slot, _closure(body, arguments), start, stop, chunks):
            return 0
        for chunk in range(chunks):
            first, last = _chunk_start(start, stop, chunk, chunks), _chunk_start(start, stop, chunk + 1, chunks)
            error = _error_code(body(chunk, first, last, *arguments))
            if error:
                return error
        return 0

    return ParallelKernel(run)
