"""The one numba policy: which flags, when to compile, and where compiled code is kept.

`@kernel` marks a function that Python calls, `@helper` one that only compiled code calls. Kernels release the GIL,
allocate nothing, return a number or nothing, and compile on first use, once for each combination of dtypes.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import llvmlite
import numba
from llvmlite import binding
from numba import _dynfunc
from numba.core import compiler_lock, config, registry, types

from sparkdl_criteria.backend import cache, compiler

#: What the first call of a kernel raises if numba cannot compile it.
CompileError = numba.NumbaError
Function = TypeVar("Function", bound=Callable[..., Any])

# "contract" allows fused multiply-adds and nothing else, so NaN, infinity and the order of sums stay as written.
# Without numba's runtime (_nrt) a slice costs no atomic reference count, which would keep loops from vectorising.
FLAGS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


class Toolchain(NamedTuple):
    """What compiles the kernels of this process, and for which processor."""

    numba: str
    llvmlite: str
    #: LLVM's name for it, such as "znver3".
    processor: str
    #: The instruction sets that kernels may use, such as "avx2".
    features: tuple[str, ...]


def toolchain() -> Toolchain:
    """The versions and the target processor, which `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` can override."""
    flags = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
    features = [flag[1:] for flag in flags.split(",") if flag.startswith("+")]
    if config.CPU_FEATURES is None and not config.ENABLE_AVX:
        features = [name for name in features if not name.startswith("avx")]
    processor = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    return Toolchain(numba.__version__, llvmlite.__version__, processor, tuple(features))


def helper(function: Function) -> Function:
    """Compile `function` into the kernels that call it."""
    return cast(Function, _Helper(function, forceinline=True))


def large_helper(function: Function) -> Function:
    """A `helper` that is too large to copy into each place that calls it."""
    return cast(Function, _Helper(function))


def kernel(function: Function) -> Function:
    """Compile `function` on first use, or take it from the disk cache."""
    return cast(Function, _Kernel(function))


def named_after(part: Any) -> Callable[[Function], Function]:
    """Name a function made by a factory after the helper it closes over. Apply it below `kernel` or `helper`.

    The name is both cache key and linker symbol, so two products of one factory must not share it.
    """

    def rename(function: Function) -> Function:
        function.__qualname__ = f"{part.__qualname__}.{function.__name__}"
        function.__module__ = part.__module__
        return function

    return rename


def _writable(kind: Any) -> Any:
    """Kernels never write to their inputs, so read-only arrays can share the code of writable ones."""
    if isinstance(kind, types.BaseTuple):
        members = [_writable(member) for member in kind]
        return types.BaseTuple.from_types(members, getattr(kind, "instance_class", None))
    return kind.copy(readonly=False) if isinstance(kind, types.Array) else kind


def _describe(numba_type: types.Type) -> str:
    """A type's part of a cache key. numba's own text for a NamedTuple leaves out its module and its field names."""
    if not isinstance(numba_type, types.BaseTuple):
        return str(numba_type)
    record = getattr(numba_type, "instance_class", None)
    name = f"{record.__module__}.{record.__qualname__}{record._fields}" if record else "tuple"
    return f"{name}[{', '.join(map(_describe, numba_type))}]"


class _Helper(registry.CPUDispatcher):
    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        options = {**FLAGS, **options, "nopython": True, "no_cpython_wrapper": True}
        super().__init__(function, targetoptions=options, pipeline_class=compiler.HelperCompiler)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """numba would compile anew for each constant argument. LLVM sees the constants anyway."""
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


class _Kernel(registry.CPUDispatcher):
    """numba's dispatcher, for its fast calls, with our cache behind it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        options = {**FLAGS, "nopython": True, "nogil": True}
        super().__init__(function, targetoptions=options, pipeline_class=compiler.KernelCompiler)
        # The cache would not notice edits to code from elsewhere.
        self._stored = function.__module__.startswith("sparkdl_criteria.")
        self._variants: dict[tuple[Any, ...], Any] = {}
        self._dispatched: set[tuple[Any, ...]] = set()

    def _compile_for_args(self, *args: Any) -> Any:
        given = tuple(self.typeof_pyval(arg) for arg in args)
        signature = tuple(map(_writable, given))
        with compiler_lock.global_compiler_lock:
            if signature not in self._variants:
                self._variants[signature] = self._load_or_compile(signature)
            # numba calls a signature that was entered twice ambiguous, and two threads can get here together.
            if given not in self._dispatched:
                self._dispatched.add(given)
                self._insert([kind._code for kind in given], self._variants[signature], False)
        return self._variants[signature]

    def _load_or_compile(self, signature: tuple[Any, ...]) -> Any:
        function, codegen = self.py_func, self.targetctx.codegen()
        versions = (numba.__version__, llvmlite.__version__, sys.version_info[:2], codegen.magic_tuple())
        switches = (config.BOUNDSCHECK, int(config.OPT), config.LOOP_VECTORIZE, config.SLP_VECTORIZE)
        key = repr((function.__module__, function.__qualname__, list(map(_describe, signature)), versions, switches))
        code = cache.read(key) if self._stored else None
        if code is not None:
            return self._link(code)
        self.targetctx.refresh()
        result = self._compiler.compile(signature, None)
        if self._stored and not result.library.has_dynamic_globals:
            object_code, bitcode = result.library.serialize_using_object_code()[2]
            symbols = (result.fndesc.llvm_cpython_wrapper_name.encode(), result.fndesc.env_name.encode())
            cache.write(key, cache.MachineCode(object_code, bitcode, *symbols))
        return result.entry_point

    def _link(self, code: cache.MachineCode) -> Any:
        """Make stored machine code callable, as numba's `CPUContext.get_executable` does for new code."""
        name, module, codegen = self.py_func.__name__, sys.modules[__name__], self.targetctx.codegen()
        library = codegen.unserialize_library((name, "object", (code.object_code, code.bitcode)))
        address = library.get_pointer_to_function(code.entry_symbol.decode())
        environment = _dynfunc.Environment(vars(module))
        codegen.set_env(code.environment_symbol.decode(), environment)
        return _dynfunc.make_function(module, name, name, address, environment, (library,))
