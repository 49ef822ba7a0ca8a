"""The kernels on 64-bit ARM, compiled and run there under qemu-user, against PyTorch and NumPy on this machine.

It shows that LLVM's back end for AArch64 accepts our vector code, and that the results are right. It says nothing of
speed, nor of races in the thread pool, because emulated threads keep the host's stricter order of memory accesses.

The first run downloads the emulator, Debian's Python for arm64 and the aarch64 wheels into build/arm64. Emulated
compiling is slow, so one process serves all tests, and most take only float32.
"""

import hashlib
import importlib.metadata
import json
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from criterion_records import RECORDS
from models import chain
from torch.nn import functional as F

import sparkdl_criteria as sdc
from sparkdl_criteria.io import config

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "tests" / "support"
#: LLVM's name for a core, and what qemu emulates for it: that of Graviton2, with NEON, or of Graviton3, with SVE too.
PROCESSORS = {"neoverse-n1": "neoverse-n1", "neoverse-v1": "max,sve256=on,pauth=off"}
PROCESSOR = os.environ.get("ARM_PROCESSOR", "neoverse-n1")


@pytest.fixture(scope="module")
def system():
    """The folder that arm64.sh has filled, with the versions of the libraries that the other tests use."""
    names = ("llvmlite", "numba", "numpy", "safetensors", "threadpoolctl")
    requirements = [f"{name}=={importlib.metadata.version(name)}" for name in names]
    folder = ROOT / "build" / "arm64" / hashlib.sha256(repr(requirements).encode()).hexdigest()[:8]
    if (folder / "complete").exists():
        return folder
    if not shutil.which("apt-get"):
        pytest.skip("It unpacks Debian's packages. Run it on Debian 12 or later, or in a container of that.")
    shutil.rmtree(folder, ignore_errors=True)
    command, environment = [SUPPORT / "arm64.sh", folder, *requirements], {**os.environ, "PYTHON": sys.executable}
    run = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True)
    if run.returncode:
        pytest.skip(
            "It needs qemu-user-static, python3:arm64 and libstdc++6:arm64 from apt's sources, which Debian's have, "
            f"and aarch64 wheels from pip's index. Fetching them failed:\n{run.stderr[-1000:]}"
        )
    (folder / "complete").touch()
    return folder


@pytest.fixture(scope="module")
def on_arm(system, tmp_path_factory):
    """Calls a function of arm_worker.py by name, and returns its arrays."""
    emulator = [system / "qemu", "-cpu", PROCESSORS[PROCESSOR], "-L", system / "root"]
    environment = {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{system / 'wheels'}",
        "PYTHONPYCACHEPREFIX": system / "bytecode",
        "NUMBA_CACHE_DIR": system / "kernels",
        # LLVM would look in /proc/cpuinfo, which describes the host.
        "NUMBA_CPU_NAME": PROCESSOR,
        "OPENBLAS_NUM_THREADS": "1",
    }
    # As an error, the warning of a fall back to numba.njit cannot hide a fault in our own way of compiling.
    python = [system / "root/usr/bin/python3", "-W", "error:sparkdl_criteria", SUPPORT / "arm_worker.py"]
    worker = subprocess.Popen(
        [*emulator, *python], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def call(name, *arguments):
        folder, configs = tmp_path_factory.mktemp(name), [config.to_config(argument) for argument in arguments]
        for k, (_, arrays) in enumerate(configs):
            np.savez(folder / f"{k}.npz", **arrays)
        print(json.dumps([name, [record for record, _ in configs], str(folder)]), file=worker.stdin, flush=True)
        if not select.select([worker.stdout], [], [], 1800)[0]:
            worker.kill()
        answer = worker.stdout.readline()
        assert answer, f"the emulated process ended with status {worker.wait()}"
        if (traceback := json.loads(answer)) is not None:
            raise RuntimeError(traceback)
        with np.load(folder / "results.npz") as results:
            return list(results.values())

    with worker:
        yield call
        worker.kill()


def assert_close(results, expected, rtol):
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs.detach(), rtol, rtol * theirs.abs().max().item(), equal_nan=False)


def leaves_of(*arrays):
    return [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]


def test_it_compiles_for_arm(on_arm):
    assert on_arm("machine") == ["aarch64", PROCESSOR, True]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "log", "log1p", "tanh"])
def test_vector_math_is_within_three_ulp(name, dtype, on_arm, rng):
    info = np.finfo(dtype)
    special = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, -info.max, info.smallest_subnormal], dtype)
    ordinary = rng.uniform(-1.1, 1.1, (2, 10_000)) * [[2], [np.log(info.max)]]
    x = np.concatenate([special, np.frombuffer(rng.bytes(80_000), dtype), ordinary.astype(dtype).ravel()])
    (result,) = on_arm("elementwise", name, x)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    ulp = np.abs(rounded[finite] - np.nextafter(rounded[finite], dtype(0))).clip(info.smallest_subnormal)
    assert (np.abs(result[finite] - exact[finite]) <= 3 * ulp).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gemm(dtype, on_arm, rng):
    """Small whole numbers have exact products in any order."""
    for rows, columns, depth in ((1, 1, 1), (2, 16, 3), (6, 64, 256), (13, 131, 300)):
        a, b, c = (rng.integers(-9, 10, shape) for shape in ((rows, depth), (depth, columns), (rows, columns)))
        (result,) = on_arm("add_product", a.astype(dtype), b.astype(dtype), c.astype(dtype))
        np.testing.assert_array_equal(result, a @ b + c)


@pytest.mark.parametrize("name", ["cross-entropy", "cross-entropy-from-0", "spatial", "mask", "mask-nan", "logits"])
def test_criteria(name, on_arm, rng):
    """Rows of 5 and of 37 classes have different kernels. The largest batch is shared among threads."""
    record = RECORDS[name]
    for samples in (1, 7, 20_001):
        x, y = (a.astype(np.float32) if a.dtype.kind == "f" else a for a in record.sample(rng, samples))
        (leaf,) = leaves_of(x)
        loss = record.peer(leaf, torch.tensor(y.astype(float) if y.dtype.kind == "f" else y))
        alone, shared = (on_arm("loss_and_gradient", record.criterion, x, y, threads) for threads in (1, 2))
        assert_close(alone, [loss, *torch.autograd.grad(loss, leaf)], 1e-5)
        np.testing.assert_equal(shared, alone)


def test_padding_and_extreme_scores(on_arm):
    x = np.array([[[0, 0], [np.nan, np.nan], [-np.inf, 0], [1e30, -1e30]]], np.float32)
    criterion = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion())
    loss, gradient = on_arm("loss_and_gradient", criterion, x, np.array([[1, 0, 2, 1]]), 1)
    assert loss == pytest.approx(np.log(2) / 3)
    np.testing.assert_allclose(gradient, [[[-1 / 6, 1 / 6], [0, 0], [0, 0], [0, 0]]], 1e-6)


@pytest.mark.parametrize("label", [0, 3, 1.5, np.nan, np.inf, 2.0**63])
def test_a_bad_label_is_refused(label, on_arm):
    """ARM and x86 differ in the integer that they make of NaN, and of a float that is too large."""
    x, y = np.zeros((2, 2), np.float32), np.array([1, label], np.float64)
    with pytest.raises(RuntimeError, match=r"CrossEntropyCriterion: target\[1\] is .*label in 1\.\.2"):
        on_arm("loss_and_gradient", sdc.CrossEntropyCriterion(), x, y, 1)


def lstm(x, *weights):
    zeros = x.new_zeros(1, len(x), weights[1].shape[1])
    return torch.lstm(x, [zeros, zeros], weights, True, 1, 0.0, False, False, True)[0]


def channels_last(function):
    return lambda x: function(x.movedim(3, 1)).movedim(1, 3)


#: A layer, the shape of its input, and the same function in PyTorch. No length is a multiple of a vector's.
LAYERS = {
    "log-softmax": (sdc.LogSoftMax, (9, 37), lambda x: F.log_softmax(x, -1)),
    # Its results have 16 MB, and so are written with non-temporal stores.
    "large-relu": (sdc.ReLU, (2**22 + 3,), F.relu),
    "max-pooling": (lambda: sdc.SpatialMaxPooling(3, 3, 2, 2, 1, 1), (2, 3, 9, 71), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "average-pooling-nhwc": (
        lambda: sdc.SpatialAveragePooling(2, 3, format="NHWC"),
        (2, 7, 5, 19),
        channels_last(lambda x: F.avg_pool2d(x, (3, 2), 1)),
    ),
    "direct-convolution": (
        lambda: sdc.SpatialConvolution(5, 19, 3, 3, 1, 1, 1, 1),
        (2, 5, 9, 21),
        lambda x, weight, bias: F.conv2d(x, weight[0], bias, padding=1),
    ),
    "indirect-convolution": (
        lambda: sdc.SpatialConvolution(17, 32, 3, 3, 2, 2, 1, 1),
        (3, 17, 7, 9),
        lambda x, weight, bias: F.conv2d(x, weight[0], bias, 2, 1),
    ),
    "strided-convolution": (
        lambda: sdc.SpatialConvolution(3, 4, 3, 2, 2, 2),
        (2, 3, 7, 39),
        lambda x, weight, bias: F.conv2d(x, weight[0], bias, 2),
    ),
    "lstm": (lambda: sdc.Recurrent().add(sdc.LSTM(7, 21)), (9, 5, 7), lstm),
    "batch-norm": (
        lambda: sdc.SpatialBatchNormalization(3, init_weight=[0.5, -1, 2], init_bias=[1, 0, -3]),
        (4, 3, 5, 7),
        lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, on_arm, rng):
    make, shape, peer = LAYERS[name]
    layer, x = make(), rng.standard_normal(shape, np.float32)
    leaves = leaves_of(x, *layer.get_weights())
    y = peer(*leaves)
    grad_output = rng.standard_normal(y.shape, np.float32)
    expected = [y, *torch.autograd.grad(y, leaves, torch.tensor(grad_output).double())]
    assert_close(on_arm("forward_and_backward", layer, x, grad_output), expected, 2e-5)


@pytest.mark.parametrize(
    ("optimizer", "make_peer"),
    [
        (sdc.SGD(0.1, momentum=0.9, dampening=0), lambda weights: torch.optim.SGD(weights, 0.1, 0.9)),
        (sdc.Adam(0.1), lambda weights: torch.optim.Adam(weights, 0.1)),
    ],
    ids=["sgd", "adam"],
)
def test_training_a_table(optimizer, make_peer, on_arm, rng):
    model, ids = chain(sdc.LookupTable(9, 37), sdc.Linear(37, 5)), np.array([5, 2, 2, 9, 1])
    weights, grad_outputs = leaves_of(*model.get_weights()), rng.standard_normal((3, 5, 5), np.float32)
    peer = make_peer(weights)
    for grad_output in grad_outputs:
        peer.zero_grad()
        F.linear(weights[0][ids - 1], *weights[1:]).backward(torch.tensor(grad_output).double())
        peer.step()
    assert_close(on_arm("trained_weights", model, optimizer, ids, grad_outputs), weights, 1e-5)
