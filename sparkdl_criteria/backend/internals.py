"""Everything that relies on numba's undocumented internals. If any of it fails, `jit` falls back to `numba.njit`.

It provides three things:

- Faster compiling. numba optimises every function together with all it calls, and makes machine code of it. A helper
  three calls deep would go through that four times. Here only the kernel does, once it holds its helpers.
- Our disk cache, behind numba's dispatcher and its fast calls.
- The address of a compiled function, which the thread pool's workers call.
"""

import contextlib
import gc
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping

import llvmlite
import numba
from llvmlite import ir
from numba import _dynfunc
from numba.core import cgutils, codegen, compiler, compiler_lock, config, registry, types

from sparkdl_criteria.backend import cache
from sparkdl_criteria.backend.compiler import BaseContext, Signature, add_interleave_hints

Compiled = Callable[..., object]
ArgumentTypes = tuple[types.Type, ...]


def _overrides(base: type) -> Callable[[Callable[..., object]], Callable[..., object]]:
    """Fail on import if numba has dropped the method, since it would then never call ours."""

    def check(method: Callable[..., object]) -> Callable[..., object]:
        getattr(base, method.__name__)
        return method

    return check


class _KernelLibrary(codegen.JITCodeLibrary):
    @_overrides(codegen.JITCodeLibrary)
    def add_ir_module(self, ir_module: ir.Module) -> None:
        for function in ir_module.functions:
            # On Intel, LLVM stops at 256 bits unless told. llvmlite's add() would refuse this attribute.
            set.add(function.attributes, '"prefer-vector-width"="512"')
        add_interleave_hints(ir_module)
        super().add_ir_module(ir_module)


class _HelperLibrary(_KernelLibrary):
    @_overrides(codegen.JITCodeLibrary)
    def _optimize_final_module(self) -> None:
        """Each function has been simplified alone, which is enough until it is linked into a kernel."""

    @_overrides(codegen.JITCodeLibrary)
    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # The library keeps this copy for its callers.
        for function in self.get_defined_functions():
            function.linkage = "available_externally"
        super()._finalize_final_module()


class _KernelCompiler(compiler.Compiler):
    _library: type[_KernelLibrary] = _KernelLibrary

    @_overrides(compiler.Compiler)
    def _compile_bytecode(self) -> compiler.CompileResult:
        state = self.state
        state.library = self._library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        # numba's symbols do not tell NamedTuple classes apart, so the cached code of two processes could share one.
        digest = hashlib.sha256(repr(list(map(_describe, state.args))).encode()).hexdigest()
        state.func_id.unique_id = f"{state.func_id.unique_id}_{digest[:16]}"
        return super()._compile_bytecode()


class HelperCompiler(_KernelCompiler):
    """The pipeline for functions that only compiled code calls."""

    _library = _HelperLibrary


class Helper(registry.CPUDispatcher):
    """The dispatcher of a function that only compiled code calls."""

    def __init__(self, function: Callable[..., object], options: Mapping[str, object]) -> None:
        super().__init__(function, targetoptions={**options, "nopython": True}, pipeline_class=HelperCompiler)

    @_overrides(registry.CPUDispatcher)
    def get_call_template(self, args: ArgumentTypes, kws: Mapping[str, types.Type]) -> object:
        """numba would compile anew for each constant argument. LLVM sees the constants anyway."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


class Kernel(registry.CPUDispatcher):
    """The dispatcher of a function that Python calls.

    For new argument types it calls `guard(compile, args)`, which returns the function to run: that of `compile(args)`,
    or a substitute if that fails.
    """

    def __init__(
        self, function: Callable[..., object], options: Mapping[str, object], guard: Callable[..., Compiled]
    ) -> None:
        super().__init__(function, targetoptions={**options, "nopython": True}, pipeline_class=_KernelCompiler)
        self._guard = guard
        # The cache would not notice edits to code from elsewhere.
        self._cacheable = function.__module__.startswith("sparkdl_criteria.")
        self._variants: dict[ArgumentTypes, Compiled] = {}
        self._registered: set[ArgumentTypes] = set()

    @_overrides(registry.CPUDispatcher)
    def _compile_for_args(self, *args: object) -> Compiled:
        return self._guard(self._add_variant, args)

    def _add_variant(self, args: tuple[object, ...]) -> Compiled:
        given = tuple(self.typeof_pyval(arg) for arg in args)
        signature = tuple(map(_writable, given))
        with compiler_lock.global_compiler_lock:
            if signature not in self._variants:
                self._variants[signature] = self._load_or_compile(signature)
            # numba calls a signature that was entered twice ambiguous, and two threads can get here together.
            if given not in self._registered:
                self._insert([argument._code for argument in given], self._variants[signature], False)
                self._registered.add(given)
        return self._variants[signature]

    def _load_or_compile(self, signature: ArgumentTypes) -> Compiled:
        function, target = self.py_func, self.targetctx.codegen().magic_tuple()
        versions = (numba.__version__, llvmlite.__version__, sys.version_info[:2])
        switches = (config.BOUNDSCHECK, int(config.OPT), config.LOOP_VECTORIZE, config.SLP_VECTORIZE)
        name = (function.__module__, function.__qualname__)
        key = repr((name, list(map(_describe, signature)), versions, target, switches))
        with cache.claim(key) if self._cacheable else contextlib.nullcontext() as code:
            if code is not None:
                return self._link(code)
            with _without_garbage_collection():
                self.targetctx.refresh()
                result = self._compiler.compile(signature, None)
            if self._cacheable and not result.library.has_dynamic_globals:
                object_code, bitcode = result.library.serialize_using_object_code()[2]
                symbols = (result.fndesc.llvm_cpython_wrapper_name.encode(), result.fndesc.env_name.encode())
                cache.write(key, cache.MachineCode(object_code, bitcode, *symbols))
        return result.entry_point

    def _link(self, code: cache.MachineCode) -> Compiled:
        """Make stored machine code callable, as numba's `CPUContext.get_executable` does for new code."""
        name, module, generator = self.py_func.__name__, sys.modules[__name__], self.targetctx.codegen()
        library = generator.unserialize_library((name, "object", (code.object_code, code.bitcode)))
        address = library.get_pointer_to_function(code.entry_symbol.decode())
        if not address:
            raise LookupError(f"the cached code of {name} has no entry point")
        environment = _dynfunc.Environment(vars(module))
        generator.set_env(code.environment_symbol.decode(), environment)
        return _dynfunc.make_function(module, name, name, address, environment, (library,))


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Compiling makes millions of objects, most of which live until it ends."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _writable(argument: types.Type) -> types.Type:
    """Kernels never write to their inputs, so read-only arrays can share the code of writable ones."""
    if isinstance(argument, types.BaseTuple):
        members = [_writable(member) for member in argument]
        return types.BaseTuple.from_types(members, getattr(argument, "instance_class", None))
    return argument.copy(readonly=False) if isinstance(argument, types.Array) else argument


def _describe(argument: types.Type) -> str:
    """A type as text that is the same in every process. numba's text for a NamedTuple lacks its module and fields."""
    if not isinstance(argument, types.BaseTuple):
        return str(argument)
    record = getattr(argument, "instance_class", None)
    name = f"{record.__module__}.{record.__qualname__}{record._fields}" if record else "tuple"
    return f"{name}[{', '.join(map(_describe, argument))}]"


def chunk_function(
    context: BaseContext, module: ir.Module, body: types.Dispatcher, signature: Signature, arguments: ir.Type
) -> ir.Function:
    """Define the C function `(address of arguments, chunk, start, stop)` that calls `body`.

    It returns 1 if the body raised, and otherwise the body's result or 0.
    """
    compiled = body.dispatcher.overloads[signature.args]
    context.add_linking_libs([compiled.library])
    function_type = ir.FunctionType(cgutils.intp_t, [cgutils.intp_t] * 4)
    function = ir.Function(module, function_type, module.get_unique_name("chunk"))
    function.linkage, builder = "internal", ir.IRBuilder(function.append_basic_block())
    address, *bounds = function.args
    values = cgutils.unpack_tuple(builder, builder.load(builder.inttoptr(address, arguments.as_pointer())))
    status, result = context.call_internal_no_propagate(builder, compiled.fndesc, signature, [*bounds, *values])
    result = cgutils.intp_t(0) if signature.return_type == types.none else result
    builder.ret(builder.select(status.is_error, cgutils.intp_t(1), result))
    return function
