"""Kernels whose pieces several threads take without returning to Python.

Waking a thread and passing the GIL back and forth take longer than a kernel on a megabyte. So after a job the helpers
stay in `serve` for a while and watch a board, on which the next caller pins its job. The caller takes pieces too, and
waits only for helpers that have joined, so a helper that is late or busy elsewhere holds nobody up.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sparkdl_criteria.backend.jit import helper, kernel, large_helper, named_after

#: A piece is one bit of `_TAKEN`.
MAX_CHUNKS = 64
#: The fields of a board. Raising `DISMISSALS` sends the helpers back to Python.
_STATE, _JOINED, DISMISSALS, _TAKEN, _FAILED, _CODE, _ARGUMENTS, _START, _STOP, _PIECES, FIELDS = range(11)
#: In place of a board, for a kernel that runs on the caller's thread alone.
NO_THREADS = np.zeros(0, np.int64)
_FREE, _RESERVED, _OPEN = range(3)
# How often a helper offers its core to others before it leaves. That takes about a millisecond.
_PATIENCE = 2000
# It also leaves after so many jobs, or a caller that never rests would keep Python from shutting down.
_MOST_JOBS = 256
_PIECE_TYPE = ir.FunctionType(cgutils.intp_t, [cgutils.intp_t] * 4)


def _field(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])


@intrinsic
def _read(_: Any, board: Any, field: Any) -> Any:
    def generate(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load_atomic(_field(context, builder, *call), "seq_cst", 8)

    return types.int64(board, types.intp), generate


def _atomic(operation: str) -> Any:
    @intrinsic
    def change(_: Any, board: Any, field: Any, value: Any) -> Any:
        """Gives what the field held before."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, _field(context, builder, signature, args), args[2], "seq_cst")

        return types.int64(board, types.intp, types.int64), generate

    return change


_write, _add, _set_bits = map(_atomic, ("xchg", "add", "or"))
_give_way = types.ExternalFunction("sched_yield", types.intc())


@intrinsic
def _call(_: Any, code: Any, arguments: Any, piece: Any, start: Any, stop: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], _PIECE_TYPE.as_pointer()), args[1:])

    return types.intp(*[types.intp] * 5), generate


@intrinsic
def _closure(typing: Any, body: Any, arguments: Any) -> Any:
    """Two addresses for `_call`: of code that says whether `body` raised or gave a result, and of its arguments."""
    own = body.get_call_type(typing, (types.intp,) * 3 + tuple(arguments), {})

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        compiled, kept = body.dispatcher.overloads[own.args], cgutils.alloca_once(builder, args[1].type)
        context.add_linking_libs([compiled.library])
        builder.store(args[1], kept)
        code = ir.Function(builder.module, _PIECE_TYPE, builder.module.get_unique_name("piece"))
        code.linkage, inner = "internal", ir.IRBuilder(code.append_basic_block())
        values = [*code.args[1:], *cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(code.args[0], kept.type)))]
        status, result = context.call_internal_no_propagate(inner, compiled.fndesc, own, values)
        result = cgutils.intp_t(0) if own.return_type == types.none else result
        inner.ret(inner.select(status.is_error, cgutils.intp_t(1), result))
        addresses = [builder.ptrtoint(pointer, cgutils.intp_t) for pointer in (code, kept)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.intp, 2)(body, arguments), generate


@intrinsic
def _number(_: Any, result: Any) -> Any:
    """`result or 0`"""
    return types.intp(result), lambda *call: cgutils.intp_t(0) if result == types.none else call[3][0]


@helper
def _cut(start: int, stop: int, piece: int, pieces: int) -> int:
    return start + (stop - start) * piece // pieces


@large_helper
def _take_pieces(board: np.ndarray, rank: int, ranks: int) -> None:
    """Each thread begins at a place of its own, so it tends to get the memory that it had in the last job."""
    start, stop, pieces = board[_START], board[_STOP], board[_PIECES]
    for turn in range(pieces):
        piece = (rank * pieces // ranks + turn) % pieces
        if not (_read(board, _TAKEN) >> piece & 1 or _set_bits(board, _TAKEN, 1 << piece) >> piece & 1):
            first, last = _cut(start, stop, piece, pieces), _cut(start, stop, piece + 1, pieces)
            if _call(board[_CODE], board[_ARGUMENTS], piece, first, last):
                _write(board, _FAILED, 1)
    _write(board, _STATE, _RESERVED)


@large_helper
def _lead(board: np.ndarray, closure: tuple[int, int], start: int, stop: int, pieces: int) -> bool:
    """Whether all pieces were done and none failed. Nothing is done if another caller has the board."""
    if _set_bits(board, _STATE, _RESERVED) != _FREE:
        return False
    board[_CODE], board[_ARGUMENTS] = closure
    board[_START], board[_STOP], board[_PIECES], board[_TAKEN], board[_FAILED] = start, stop, pieces, 0, 0
    _set_bits(board, _STATE, _OPEN)
    _take_pieces(board, 0, 1)
    while _read(board, _JOINED):
        _give_way()
    failed = board[_FAILED]
    _write(board, _STATE, _FREE)
    return not failed


@kernel
def serve(board: np.ndarray, rank: int, ranks: int, dismissals: int) -> None:
    """Help with jobs until none comes, or until the board has another number of `dismissals`."""
    waited, jobs = 0, 0
    while waited < _PATIENCE and jobs < _MOST_JOBS and _read(board, DISMISSALS) == dismissals:
        if _read(board, _STATE) & _OPEN:
            _add(board, _JOINED, 1)
            if _read(board, _STATE) & _OPEN:  # Only now is it certain that the caller will wait.
                _take_pieces(board, rank, ranks)
            _add(board, _JOINED, -1)
            waited, jobs = 0, jobs + 1
        else:
            _give_way()
            waited += 1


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
    def run(board: np.ndarray, start: int, stop: int, pieces: int, arguments: Any) -> int:
        if len(board) and _lead(board, _closure(body, arguments), start, stop, pieces):
            return 0
        for piece in range(pieces):
            first, last = _cut(start, stop, piece, pieces), _cut(start, stop, piece + 1, pieces)
            refusal = _number(body(piece, first, last, *arguments))
            if refusal:
                return refusal
        return 0

    return ParallelKernel(run)
