"""If numba's internals change, kernels fall back to `numba.njit`. Each test breaks one of them in a new process."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from processes import run

import sparkdl_criteria as sdc
from sparkdl_criteria.backend import jit

pytestmark = pytest.mark.slow

FOLDER = str(Path(__file__).parent)
#: What a later numba might do, and the name that the warning must then mention. `numba.njit` works after each.
BREAKAGES = {
    "a module moves": ("del numba._dynfunc; sys.modules['numba._dynfunc'] = None", "_dynfunc"),
    "a method that we override is renamed": (
        "rename(codegen.CPUCodeLibrary, '_finalize_final_module', 'finalize')",
        "_finalize_final_module",
    ),
    "the dispatcher's constructor changes": (
        "init = dispatcher.Dispatcher.__init__\n"
        "dispatcher.Dispatcher.__init__ = lambda self, *, py_func, **options: init(self, py_func, **options)",
        "positional argument",
    ),
    "compiling a helper fails": ("del codegen.CPUCodeLibrary.get_defined_functions", "get_defined_functions"),
    "storing a kernel fails": ("del codegen.CPUCodeLibrary.serialize_using_object_code", "serialize_using_object_code"),
    "linking a stored kernel fails": ("del codegen.Codegen.unserialize_library", "unserialize_library"),
    "the thread pool cannot call a kernel": (
        "rename(base.BaseContext, 'call_internal_no_propagate', 'call_internal')",
        "call_internal_no_propagate",
    ),
    "an undocumented option is dropped": ("del cpu_options._nrt", "_nrt"),
}

PROGRAM = """
import inspect, json, sys, textwrap, warnings
import numba
from numba.core import base, codegen, dispatcher, registry

def rename(cls, name, caller):
    setattr(cls, name + "_2", getattr(cls, name))
    delattr(cls, name)
    source, found = textwrap.dedent(inspect.getsource(getattr(cls, caller))), {{}}
    exec(source.replace(name, name + "_2"), vars(sys.modules[cls.__module__]), found)
    setattr(cls, caller, found[caller])

cpu_options = next(cls for cls in registry.cpu_target.options.__mro__ if "_nrt" in vars(cls))
{breakage}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    sys.path.append({folder!r})
    import test_fallback
    results = {{name: getattr(test_fallback, name)() for name in {names}}}
print(json.dumps([results, [str(warning.message) for warning in caught]]))
"""


def numbers(*arrays):
    return np.concatenate([np.ravel(array) for array in arrays]).tolist()


def read_only(*shape):
    """Arrow gives such arrays, and numba types them apart."""
    x = np.random.default_rng(0).standard_normal(shape)
    x.flags.writeable = False
    return x


def criterion():
    return numbers(*sdc.MSECriterion().forward_backward(read_only(5, 3), np.ones((5, 3))))


def many_chunks():
    sdc.set_num_threads(2)
    loss, gradient = sdc.MSECriterion().forward_backward(read_only(2**19, 2), np.ones((2**19, 2)))
    return numbers(loss, gradient[::1001])


def masked_cross_entropy():
    masked = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(), padding_value=0)
    return numbers(*masked.forward_backward(read_only(2, 3, 21), np.array([[4, 21, 0], [1, 0, 0]])))


def pooling():
    layer, x = sdc.SpatialMaxPooling(3, 3, 2, 2), read_only(2, 3, 9, 9)
    y = layer.forward(x)
    return numbers(y, layer.backward(x, y))


def optimizer_step():
    layer, x = sdc.Linear(37, 2), read_only(4, 37)
    layer.set_weights([read_only(2, 37), np.zeros(2)])
    layer.backward(x, layer.forward(x))
    sdc.Adam(0.1).step(layer)
    return numbers(*layer.get_weights())


def bad_formula():
    class Allocating(sdc.PointwiseCriterion):
        @staticmethod
        def formula(x, y):
            return np.ones(3).sum(), y

    with pytest.raises(TypeError, match="numba cannot compile formula") as caught:
        Allocating().forward([1.0], [1.0])
    assert isinstance(caught.value.__cause__, jit.CompileError)
    return []


def check(folder, breakage, *computations):
    code, cause = BREAKAGES[breakage]
    names = [computation.__name__ for computation in computations]
    program = PROGRAM.format(breakage=code, folder=FOLDER, names=names)
    results, (warning,) = json.loads(run(folder, program))
    assert "fall back to numba.njit" in warning
    assert cause in warning
    for computation in computations:
        np.testing.assert_allclose(results[computation.__name__], computation(), rtol=1e-6)


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_each_breakage_gives_one_warning_and_the_right_result(tmp_path, breakage):
    if "stored" in breakage:
        run(tmp_path, PROGRAM.format(breakage="", folder=FOLDER, names=["criterion"]))
    check(tmp_path, breakage, criterion, many_chunks)


def test_every_kind_of_kernel_after_a_failure_in_a_threaded_call(tmp_path):
    computations = many_chunks, criterion, masked_cross_entropy, pooling, optimizer_step, bad_formula
    check(tmp_path, "the thread pool cannot call a kernel", *computations)


def test_a_bad_formula_is_not_blamed_on_the_internals():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bad_formula()
    assert jit.uses_internals()
