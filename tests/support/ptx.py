"""Compiles the kernels named on standard input, which needs a process without the simulator."""

import json
import re
import sys
import types

import numba
import numpy as np
from numba import cuda

import sparkdl_criteria as sdc
from sparkdl_criteria.backend.cuda import arrays
from sparkdl_criteria.criteria.engine.cuda import kernels as losses
from sparkdl_criteria.criteria.engine.cuda import tiles


def kernels():
    found = {name: getattr(losses, name) for name in ("count_unpadded", "count_labels", "find_bad_label", "add_losses")}
    for name in ("likelihood", "cross_entropy"):
        found[f"{name} alone"], found[f"{name} in groups"] = getattr(losses, name)
    for criterion in (sdc.MSECriterion, sdc.AbsCriterion, sdc.SmoothL1Criterion):
        found[criterion.__name__] = losses.pointwise(criterion.formula)
    return found | {"copy": arrays.copy, "add_segments": tiles.add_segments}


def name_of(kernel):
    return next(name for name, candidate in kernels().items() if candidate is kernel)


def describe(value):
    if isinstance(value, tuple):
        return [describe(member) for member in value]
    if hasattr(value, "copy_to_host"):
        return {"dtype": value.dtype.name, "axes": value.ndim, "layout": "C" if value.is_c_contiguous() else "A"}
    return np.asarray(value).dtype.name


def type_of(description):
    if isinstance(description, list):
        return numba.types.BaseTuple.from_types([type_of(member) for member in description])
    if isinstance(description, dict):
        return numba.types.Array(type_of(description["dtype"]), description["axes"], description["layout"])
    return numba.from_dtype(np.dtype(description))


if __name__ == "__main__":
    for name, arguments in json.load(sys.stdin):
        for capability in ((8, 0), (9, 0)):
            # For the functions that a kernel calls, numba-cuda asks the current device which code to make.
            cuda.dispatcher.get_current_device = lambda cc=capability: types.SimpleNamespace(compute_capability=cc)
            code, _ = cuda.compile_ptx(kernels()[name].py_func, tuple(map(type_of, arguments)), cc=capability)
            assert ".entry" in code
            assert not re.search(r"\b(atom|red)\.[\w.]*f(32|64)", code), f"{name} adds floats in no fixed order"
            print(re.search(r"\.target sm_\d+", code)[0])
