"""The one numba policy: which flags, when to compile, and what to do if numba's internals change.

`@kernel` marks a function that Python calls, `@helper` one that only compiled code calls. Kernels release the GIL,
allocate nothing, return a number or nothing, and compile on first use, once for each combination of dtypes. Their
arguments are numbers, arrays, None, and tuples or NamedTuples of these.

Normally both are built on `internals`. If that fails where `numba.njit` works, the process warns once and uses
`numba.njit` from then on, which has neither our disk cache nor our thread pool.
"""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

import llvmlite
import numba
import numpy as np
from llvmlite import binding
from numba import config, types
from numba.extending import overload, typeof_impl

#: What the first call of a kernel raises if numba cannot compile it.
CompileError = numba.NumbaError
Function = TypeVar("Function", bound=Callable[..., object])

# "contract" allows fused multiply-adds and nothing else, so NaN, infinity and the order of sums stay as written.
_OPTIONS: dict[str, object] = {"fastmath": {"contract"}, "error_model": "numpy"}
# Without numba's runtime (_nrt) a slice costs no atomic reference count, which would keep loops from vectorising.
_UNDOCUMENTED_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}
_HELPER_OPTIONS = {"no_cpython_wrapper": True}
_INLINE_OPTIONS = {**_HELPER_OPTIONS, "forceinline": True}

_has_fallen_back = False
_is_trying_njit = contextvars.ContextVar("is_trying_njit", default=False)


def _fall_back(error: Exception) -> None:
    global _has_fallen_back
    if not _has_fallen_back:
        _has_fallen_back = True
        warnings.warn(
            f"sparkdl_criteria: the internals of numba {numba.__version__} are not as expected "
            f"({type(error).__name__}: {' '.join(str(error).split()):.200}), so kernels fall back to numba.njit. "
            "Results stay correct, but each process compiles anew and each kernel runs on one thread; "
            "upgrade sparkdl_criteria, or install an earlier numba",
            RuntimeWarning,
            stacklevel=2,
        )


try:
    from sparkdl_criteria.backend import internals
except Exception as error:
    _fall_back(error)


def uses_internals() -> bool:
    """Whether code that is compiled now is built on `internals`, rather than on `numba.njit`."""
    return not (_has_fallen_back or _is_trying_njit.get())


def kernel(function: Function) -> Function:
    """Compile `function` on first use, or take it from the disk cache."""
    substitute = _njit_kernel(function)

    def guard(compile: Callable[..., Callable[..., object]], args: tuple[object, ...]) -> Callable[..., object]:
        if uses_internals():
            try:
                return compile(args)
            except Exception as error:
                _try_njit(function, args)  # If this raises too, the function is at fault and the internals are not.
                _fall_back(error)
        return substitute

    if uses_internals():
        try:
            return cast(Function, internals.Kernel(function, _OPTIONS | _UNDOCUMENTED_OPTIONS | {"nogil": True}, guard))
        except Exception as error:
            _fall_back(error)
    return cast(Function, substitute)


def helper(function: Function) -> Function:
    """Compile `function` into the kernels that call it."""
    return cast(Function, _Helper(function, _INLINE_OPTIONS))


def large_helper(function: Function) -> Function:
    """A `helper` that is too large to copy into each place that calls it."""
    return cast(Function, _Helper(function, _HELPER_OPTIONS))


def helper_by_type(choose: Callable[[types.Type], Callable[[float], object]]) -> Callable[..., Any]:
    """A `helper` of one argument. `choose` is given that argument's type, and returns the function to compile."""
    return _HelperByType(choose, _INLINE_OPTIONS)


def named_after(part: Callable[..., object]) -> Callable[[Function], Function]:
    """Name a function made by a factory after the helper it closes over. Apply it below `kernel` or `helper`.

    The name is both cache key and linker symbol, so two products of one factory must not share it.
    """

    def rename(function: Function) -> Function:
        function.__qualname__ = f"{part.__qualname__}.{function.__name__}"
        function.__module__ = part.__module__
        return function

    return rename


class Toolchain(NamedTuple):
    """What compiles the kernels of this process, and for which processor."""

    numba: str
    llvmlite: str
    #: LLVM's name for it, such as "znver3".
    processor: str
    #: The instruction sets that kernels may use, such as "avx2".
    features: tuple[str, ...]


@functools.cache
def toolchain() -> Toolchain:
    """The versions and the target processor, which `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` can override."""
    flags = (config.CPU_FEATURES or "").split(",")
    if config.CPU_FEATURES is None:
        with contextlib.suppress(RuntimeError):  # On some systems LLVM cannot tell.
            flags = binding.get_host_cpu_features().flatten().split(",")
        flags = [flag for flag in flags if config.ENABLE_AVX or not flag.startswith("+avx")]
    features = tuple(flag[1:] for flag in flags if flag.startswith("+"))
    return Toolchain(numba.__version__, llvmlite.__version__, config.CPU_NAME or binding.get_host_cpu_name(), features)


class _Helper:
    """A helper. Its dispatcher is made when a caller is compiled, so existing helpers switch to `njit` too."""

    def __init__(self, function: Callable[..., object], options: dict[str, bool]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.py_func, self._options = getattr(function, "py_func", function), _UNDOCUMENTED_OPTIONS | options
        self._dispatchers: dict[bool, object] = {}

    def __call__(self, *args: object) -> None:
        raise TypeError(f"{self.py_func.__name__} works only inside compiled code; use NumPy's here")

    def numba_type(self) -> types.Type:
        """That of its dispatcher."""
        if (fast := uses_internals()) not in self._dispatchers:
            options = _OPTIONS | (self._options if fast else _accepted(self._options))
            function = self._implementation(options)
            self._dispatchers[fast] = internals.Helper(function, options) if fast else numba.njit(**options)(function)
        return numba.typeof(self._dispatchers[fast])

    def _implementation(self, options: dict[str, object]) -> Callable[..., object]:
        return self.py_func


class _HelperByType(_Helper):
    def _implementation(self, options: dict[str, object]) -> Callable[..., object]:
        def overloaded(x: float) -> object: ...

        pipeline = {"pipeline_class": internals.HelperCompiler} if uses_internals() else {}
        overload(overloaded, jit_options=options | pipeline, strict=False)(self.py_func)
        return named_after(self.py_func)(lambda x: overloaded(x))


typeof_impl.register(_Helper)(lambda function, _: function.numba_type())


def _njit_kernel(function: Callable[..., object]) -> Callable[..., object]:
    dispatcher = functools.cache(lambda: _njit(function))

    @functools.wraps(function)
    def call(*args: object, **keywords: object) -> object:
        return dispatcher()(*map(_writable, args), **{name: _writable(value) for name, value in keywords.items()})

    return call


def _try_njit(function: Callable[..., object], args: tuple[object, ...]) -> None:
    """Compile `function` and its helpers for these arguments without `internals`."""
    token = _is_trying_njit.set(True)
    try:
        _njit(function, tuple(numba.typeof(_writable(arg)) for arg in args))
    finally:
        _is_trying_njit.reset(token)


def _njit(function: Callable[..., object], signature: tuple[types.Type, ...] | None = None) -> Callable[..., object]:
    return numba.njit(signature, nogil=True, **_OPTIONS, **_accepted(_UNDOCUMENTED_OPTIONS))(function)


def _accepted(options: dict[str, bool]) -> dict[str, bool]:
    """Those that `numba.njit` still knows. No result depends on them."""
    return {name: value for name, value in options.items() if _is_accepted(name, value)}


@functools.cache
def _is_accepted(name: str, value: bool) -> bool:
    try:
        numba.njit("void()", **{name: value})(lambda: None)
    except Exception:
        return False
    return True


def _writable(value: object) -> object:
    """The same memory without the read-only flag. numba refuses a write to such an array even in a branch not taken."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_writable, value))
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        interface = {**value.__array_interface__, "data": (value.ctypes.data, False)}
        return np.asarray(SimpleNamespace(__array_interface__=interface, base=value))
    return value
