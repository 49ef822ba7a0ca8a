"""numba's compiler, with hints for the vectoriser and without the machine code that nobody runs.

numba optimises every function together with all it calls, and makes machine code of it. A helper three calls deep would
go through that four times. Here only the kernel does, once it holds its helpers.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, codegen, compiler, types
from numba.extending import intrinsic

_INTERLEAVED = 4


@intrinsic
def interleave(_: Any) -> Any:
    """As a loop's last statement: work on several vectors at once, since each step of a formula waits for the last."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        vars(builder.module).setdefault("interleaved", []).append(builder.block)
        return context.get_dummy_value()

    return types.none(), generate


class _KernelLibrary(codegen.JITCodeLibrary):
    def add_ir_module(self, ir_module: Any) -> None:
        for function in ir_module.functions:
            # On Intel, LLVM stops at 256 bits unless told. llvmlite's own add() knows few names.
            set.add(function.attributes, '"prefer-vector-width"="512"')
        for block in getattr(ir_module, "interleaved", ()):
            hint = ir_module.add_metadata(["llvm.loop.interleave.count", cgutils.int32_t(_INTERLEAVED)])
            loop = ir.MDValue(ir_module, [], str(len(ir_module.metadata)))
            loop.operands = loop, hint
            block.terminator.set_metadata("llvm.loop", loop)
        super().add_ir_module(ir_module)


class _HelperLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        """Each function has been simplified on its own, which is enough until a kernel takes it in."""

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # The library keeps this copy for its callers.
        for function in self.get_defined_functions():
            function.linkage = "available_externally"
        super()._finalize_final_module()


class KernelCompiler(compiler.Compiler):
    """For functions that Python calls."""

    _library: type = _KernelLibrary

    def compile_extra(self, func: Any) -> Any:
        """Compile `func` into a library of our kind."""
        self.state.library = self._library(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)


class HelperCompiler(KernelCompiler):
    """For functions that only compiled code calls."""

    _library = _HelperLibrary
