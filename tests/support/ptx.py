"""Compiles the kernels named on standard input, which needs a process without the simulator."""

import json
import re
import sys
import types

import numpy as np
from numba import cuda

import sparkdl_criteria as sdc
from sparkdl_criteria.backend.cuda.jit import signature_of
from sparkdl_criteria.core.devices import DeviceArray
from sparkdl_criteria.criteria.engine.cuda import kernels as losses


def kernels():
    names = "count_unpadded", "count_labels", "find_bad_label", "likelihood", "cross_entropy"
    found = {name: getattr(losses, name) for name in names}
    for criterion in (sdc.MSECriterion, sdc.AbsCriterion, sdc.SmoothL1Criterion):
        found[criterion.__name__] = losses.pointwise(criterion.formula)
    return found


def name_of(kernel):
    return next(name for name, candidate in kernels().items() if candidate is kernel)


def describe(groups):
    return [[a.dtype.str if type(a) is DeviceArray else type(a).__name__ for a in group] for group in groups]


def signature(groups):
    numbers = {"int": int, "float": float}
    return signature_of([[numbers[name] if name in numbers else np.dtype(name) for name in group] for group in groups])


if __name__ == "__main__":
    for name, arguments in json.load(sys.stdin):
        for capability in ((8, 0), (9, 0)):
            # For the functions that a kernel calls, numba-cuda asks the current device which code to make.
            cuda.dispatcher.get_current_device = lambda cc=capability: types.SimpleNamespace(compute_capability=cc)
            code, _ = cuda.compile_ptx(kernels()[name].py_func, signature(arguments), cc=capability)
            assert ".entry" in code
            assert not re.search(r"\b(atom|red)\.[\w.]*f(32|64)", code), f"{name} adds floats in no fixed order"
            print(re.search(r"\.target sm_\d+", code)[0])
