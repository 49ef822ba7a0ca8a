"""What the intrinsics share to generate LLVM code: numba's classes, access to arrays, and loops with hints.

An `@intrinsic` is called with the types of its arguments, and returns its signature and a function that generates code.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

if TYPE_CHECKING:
    from numba.core.base import BaseContext
    from numba.core.cgutils import Structure
    from numba.core.datamodel import DataModelManager
    from numba.core.typing import Context as TypingContext
    from numba.core.typing import Signature
else:  # Only annotations name these, so the package still imports if numba moves them.
    BaseContext = DataModelManager = Signature = Structure = TypingContext = object

Values = Sequence[ir.Value]
#: What an intrinsic returns. None refuses the argument types.
Lowering = tuple[Signature, Callable[..., ir.Value]] | None

CACHE_LINE = 64
_INTERLEAVE_COUNT = 4


def array_struct(context: BaseContext, builder: ir.IRBuilder, array: types.Array, value: ir.Value) -> Structure:
    """The fields of an array, such as `data`, `nitems` and `itemsize`."""
    return context.make_array(array)(context, builder, value)


def array_view(
    context: BaseContext, builder: ir.IRBuilder, array: types.Array, data: ir.Value, length: ir.Value
) -> ir.Value:
    """A contiguous array of one axis over memory that belongs to something else."""
    view = context.make_array(array)(context, builder)
    itemsize = cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(array.dtype)))
    view.data, view.nitems, view.itemsize = data, length, itemsize
    view.shape, view.strides = cgutils.pack_array(builder, [length]), cgutils.pack_array(builder, [itemsize])
    return view._getvalue()


def check_bounds(
    context: BaseContext, builder: ir.IRBuilder, array: Structure, first: ir.Value, count: ir.Value
) -> None:
    """Check both ends of `array[first : first + count]`, if `NUMBA_BOUNDSCHECK` is set."""
    if context.enable_boundscheck:
        for index in (first, builder.add(first, builder.sub(count, cgutils.intp_t(1)))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)


def hide_from_optimizer(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The same value, passed through empty inline assembly, so that LLVM knows nothing about it."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)


@contextlib.contextmanager
def counted_loop(builder: ir.IRBuilder, count: ir.Value, unroll: int) -> Iterator[ir.Value]:
    """A loop over `range(count)`, for a count of at least 1. It yields the index."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(count.type)
    yield index
    following = builder.add(index, count.type(1))
    index.add_incoming(count.type(0), before)
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    _add_loop_hint(branch, "llvm.loop.unroll.count", unroll)
    builder.position_at_end(after)


@intrinsic
def interleave(_: TypingContext) -> Lowering:
    """As a loop's last statement: work on several vectors at once, since each step of a formula waits for the last."""

    def generate(context: BaseContext, builder: ir.IRBuilder, *_: object) -> ir.Value:
        # The branch that takes the hint does not exist yet.
        vars(builder.module).setdefault("interleaved", []).append(builder.block)
        return context.get_dummy_value()

    return types.none(), generate


def add_interleave_hints(module: ir.Module) -> None:
    """Mark the loops of a finished module that end in `interleave()`."""
    for block in getattr(module, "interleaved", ()):
        _add_loop_hint(block.terminator, "llvm.loop.interleave.count", _INTERLEAVE_COUNT)


def _add_loop_hint(branch: ir.Instruction, name: str, count: int) -> None:
    """LLVM finds a loop's hints in a metadata node that refers to itself."""
    hint = branch.module.add_metadata([name, cgutils.int32_t(count)])
    loop = ir.MDValue(branch.module, [], str(len(branch.module.metadata)))
    loop.operands = loop, hint
    branch.set_metadata("llvm.loop", loop)
