"""What test_arm.py runs under emulation, where there is no PyTorch.

Each line of standard input names a function of this module, its serialised arguments, and a folder with their arrays.
The arrays that the function returns go into that folder, and a line on standard output has the traceback or null.
"""

import json
import platform
import sys
import traceback
from pathlib import Path

import numpy as np

import sparkdl_criteria as sdc
from sparkdl_criteria.backend import gemm, jit
from sparkdl_criteria.backend.simd import vector_math
from sparkdl_criteria.io import config


def machine():
    return [platform.machine(), jit.toolchain().processor, jit.uses_internals()]


def elementwise(name, x):
    function = getattr(vector_math, name)

    @jit.kernel
    @jit.named_after(function)
    def apply(x, out):
        for k in range(len(x)):
            out[k] = function(x[k])

    apply(x, out := np.empty_like(x))
    return [out]


@jit.kernel
def _add_product(rows, columns, depth, a, panels, c):
    gemm.gemm(rows, columns, depth, (a, depth, 1), (panels, depth * gemm.PANEL), (c, columns), True, a)


def add_product(a, b, c):
    _add_product(*c.shape, len(b), a.ravel(), gemm.pack(b, b.dtype).ravel(), c.ravel())
    return [c]


def loss_and_gradient(criterion, x, y, threads):
    sdc.set_num_threads(threads)
    return criterion.forward_backward(x, y)


def forward_and_backward(layer, x, grad_output):
    return [layer.forward(x), layer.backward(x, grad_output), *layer.get_gradients()]


def trained_weights(model, optimizer, x, grad_outputs):
    for grad_output in grad_outputs:
        model.zero_grad_parameters()
        forward_and_backward(model, x, grad_output)
        optimizer.step(model)
    return model.get_weights()


def _answer(name, arguments, folder):
    sdc.set_num_threads(2)
    values = [config.from_config(record, dict(np.load(Path(folder, f"{k}.npz")))) for k, record in enumerate(arguments)]
    np.savez(Path(folder, "results.npz"), *globals()[name](*values))


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            _answer(*json.loads(line))
            print(json.dumps(None), flush=True)
        except Exception:
            print(json.dumps(traceback.format_exc()), flush=True)
