"""The GPU's kernels against the CPU's: in numba's simulator, or with `make gpu` on hardware."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from criterion_records import RECORDS, WEIGHTS

import sparkdl_criteria as sdc

pytest.importorskip("numba_cuda")

import ptx
from numba import cuda

from sparkdl_criteria.backend.cuda import device, driver
from sparkdl_criteria.backend.cuda.jit import SIMULATED
from sparkdl_criteria.criteria.engine.cuda import losses

# The simulator computes with NumPy's numbers, which remark on infinity and NaN.
pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.slow]

COVERED = (
    sdc.MSECriterion, sdc.AbsCriterion, sdc.SmoothL1Criterion, sdc.ClassNLLCriterion, sdc.CrossEntropyCriterion,
    sdc.SpatialClassNLLCriterion, sdc.SpatialCrossEntropyCriterion, sdc.VolumetricCrossEntropyCriterion,
    sdc.TimeDistributedMaskCriterion,
)  # fmt: skip
ON_GPU = [name for name, own in RECORDS.items() if all(type(one) in COVERED for one in own.criterion._members())]
BARE = [name for name in ON_GPU if not name.startswith("mask")]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch, request):
    """Each simulated thread is one of Python. Small blocks are quick, and give small batches several tiles."""
    if SIMULATED and "full_size" not in request.node.name:
        monkeypatch.setattr(device, "THREADS", 4)
        monkeypatch.setattr(losses, "THREADS", 4)
        monkeypatch.setattr(losses, "_NUMBERS_PER_THREAD", 2)
        monkeypatch.setattr(losses, "_MAX_TILES", 6)
        monkeypatch.setattr(losses, "MOST_THREADS", 8)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # The simulator polls its threads, and holds the GIL meanwhile.
    yield
    sys.setswitchinterval(interval)


def up(batch):
    if isinstance(batch, sdc.Sequences):
        return sdc.Sequences(up(batch.values), batch.lengths)
    return cuda.to_device(np.asarray(batch))


def down(batch):
    return (batch.values if isinstance(batch, sdc.Sequences) else batch).copy_to_host()


def assert_like_cpu(criterion, x, y):
    loss, gradient = criterion.forward_backward(up(x), up(y))
    expected_loss, expected = criterion.forward_backward(x, y)
    assert isinstance(gradient, sdc.Sequences) == isinstance(x, sdc.Sequences)
    expected = getattr(expected, "values", expected)
    tolerance = 1e-5 if expected.dtype == np.float32 else 1e-12
    np.testing.assert_allclose(loss, expected_loss, tolerance)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(down(gradient), expected, tolerance, tolerance * largest / 10, strict=True)


def test_each_covered_class_has_a_record():
    assert {type(RECORDS[name].criterion) for name in ON_GPU} == set(COVERED)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ON_GPU)
def test_records(name, dtype, rng):
    x, y = RECORDS[name].sample(rng, 5)
    assert_like_cpu(RECORDS[name].criterion, x.astype(dtype), y)


@pytest.mark.parametrize("name", ON_GPU)
def test_the_other_calls(name, rng):
    criterion, (x, y), weights = RECORDS[name].criterion, RECORDS[name].sample(rng, 3), [2, 0, 0.5]
    assert criterion.forward(up(x), y) == pytest.approx(criterion.forward(x, y), 1e-12)
    np.testing.assert_allclose(criterion.sample_losses(up(x), up(y)), criterion.sample_losses(x, y), 1e-12)
    x[1] = np.nan
    ours, expected = (criterion.totals(own, y, sample_weights=weights) for own in (up(x), x))
    for field in ("loss", "sum", "total_weight", "count", "per_step"):
        np.testing.assert_allclose(getattr(ours, field), getattr(expected, field), 1e-12)


@pytest.mark.parametrize("name", BARE)
def test_masks_around_each(name, rng):
    x, y = RECORDS[name].sample(rng, 6)
    padding = -7 if y.dtype.kind == "i" else np.nan
    x[[2, 4]], y[[2, 4]] = np.nan, padding
    criterion = sdc.TimeDistributedMaskCriterion(RECORDS[name].criterion, padding)
    assert_like_cpu(criterion, x.reshape(2, 3, *x.shape[1:]), y.reshape(2, 3, *y.shape[1:]))
    assert_like_cpu(criterion, sdc.Sequences(x, [1, 0, 3, 2]), sdc.Sequences(y, [1, 0, 3, 2]))


@pytest.mark.parametrize("classes", [1, 2, 7, 8, 9, 33, 70])
def test_rows_of_any_length(classes, rng):
    x, y, weights = 5 * rng.standard_normal((3, classes), np.float32), [classes, -1, 1], rng.random(classes)
    x[1] = np.nan
    # With one class the smoothed gradient is 0, and either side gives its own rounding.
    assert_like_cpu(sdc.CrossEntropyCriterion(weights, label_smoothing=0.1 * (classes > 1)), x, y)
    assert_like_cpu(sdc.ClassNLLCriterion(weights), x, y)


def test_blocks_of_full_size(rng):
    assert_like_cpu(sdc.CrossEntropyCriterion(), rng.standard_normal((1, 2100), np.float32), [2000])


@pytest.mark.parametrize("filler", [0, 30])
@pytest.mark.parametrize(
    ("row", "label"),
    [([-np.inf, 0], 2), ([-np.inf, 0], 1), ([1e30, -1e30], 1), ([np.nan, 0], 2), ([0, np.nan], 1), ([np.inf, 0], 1)],
)
def test_extreme_scores(row, label, filler):
    x = np.array([[-np.inf] * filler + row], np.float32)
    assert_like_cpu(sdc.CrossEntropyCriterion(), x, [filler + label])


@pytest.mark.parametrize(
    ("criterion", "x", "y"),
    [
        (sdc.MSECriterion(), np.empty((0, 3)), np.empty((0, 3))),
        (sdc.CrossEntropyCriterion(), np.empty((0, 3)), np.empty(0)),
        (sdc.CrossEntropyCriterion(), np.ones(3), [2.0]),
        (sdc.CrossEntropyCriterion(), np.ones((2, 3), np.float16), np.array([[1], [3]], np.int8)),
        (sdc.MSECriterion(), np.arange(3), np.array([True, False, True])),
        (sdc.AbsCriterion(), np.array([1, np.nan, 2]), np.array([1.0, 1, 3])),
        (sdc.AbsCriterion(), sdc.Sequences([1.0, 2, 4], [2, 1]), sdc.Sequences([3, 1, 1], [2, 1])),
        (sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion()), np.ones((2, 2, 3)), np.zeros((2, 2))),
        (sdc.TimeDistributedMaskCriterion(sdc.MSECriterion()), np.ones((2, 0, 3)), np.ones((2, 0, 3))),
        (sdc.CrossEntropyCriterion([0, 1]), np.array([[-np.inf, 0], [1, 2]]), [1, 2]),
        (sdc.ClassNLLCriterion(logProbAsInput=False), np.array([[0.0], [2], [0.5]]), [1, 1, 1]),
    ],
)
def test_odd_batches(criterion, x, y):
    assert_like_cpu(criterion, x, y)


def test_strides_and_out(rng):
    criterion, x, y = sdc.CrossEntropyCriterion(WEIGHTS), rng.standard_normal((4, 10)), np.arange(8) % 5 + 1
    loss, expected = criterion.forward_backward(x[:, ::2], y[::2])
    room = up(np.full((4, 10), 7.0))
    for out in (up(np.empty((4, 5))), room[:, 1::2]):
        result = criterion.forward_backward(up(x)[:, ::2], up(y)[::2], out)
        assert result[0] == pytest.approx(loss, 1e-12)
        assert result[1] is out
    np.testing.assert_allclose(down(room), np.stack([np.full((4, 5), 7), expected], 2).reshape(4, 10), 1e-12)


def test_a_broadcast_array(rng):
    x, row, criterion = rng.standard_normal((3, 4)), rng.standard_normal(4), sdc.MSECriterion()
    y = np.broadcast_to(row, x.shape)
    on_gpu = cuda.devicearray.FakeCUDAArray(y) if SIMULATED else cuda.to_device(y)
    assert criterion.forward(up(x), on_gpu) == pytest.approx(((x - row) ** 2).mean(), 1e-12)
    with pytest.raises(ValueError, match="out is read-only or broadcast"):
        criterion.forward_backward(up(x), x, on_gpu)


def test_a_target_may_be_a_list_of_arrays(rng):
    x = rng.standard_normal((2, 3))
    for criterion, y in ((sdc.MSECriterion(), x[::-1]), (sdc.CrossEntropyCriterion(), np.array([3, 1]))):
        for target in ([np.asarray(row) for row in y], [y]):
            assert criterion.forward(up(x), target) == pytest.approx(criterion.forward(x, y), 1e-12)


def test_each_run_gives_the_same_bits(rng):
    x, y = up(rng.standard_normal((3, 4, 40), np.float32)), rng.integers(41, size=(3, 4))
    criterion = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(rng.random(40), label_smoothing=0.1))
    runs = [criterion.forward_backward(x, y) for _ in range(3)]
    assert len({(loss, down(gradient).tobytes()) for loss, gradient in runs}) == 1


@pytest.mark.parametrize("label", [0, 4, 1.5, np.nan, 2**40])
def test_a_bad_label_gets_the_message_of_the_cpu(label):
    x, y = np.zeros((2, 5, 3)), np.ones((2, 5), type(label))
    y[1, 2], y[1, 4] = label, 9
    criterion, messages = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(), -1), set()
    for batch in ((x, y), (up(x), up(y))):
        with pytest.raises(ValueError, match=r"target\[1, 2\]") as error:
            criterion.totals(*batch, sample_weights=[1, 0])
        messages.add(str(error.value))
    assert len(messages) == 1


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("label", [-2, 2**40])
def test_a_bad_label_leaves_out_as_it_was(label, step):
    x, y, out = np.zeros((9, 8)), np.ones(9, np.int64), up(np.full((9, 8 * step), 7.0))
    y[-1] = label
    with pytest.raises(ValueError, match=rf"target\[8\] is {label}, expected a label in 1..8"):
        sdc.CrossEntropyCriterion(np.ones(8)).forward_backward(up(x), up(y), out[:, ::step])
    assert (down(out) == 7).all()
    assert_like_cpu(sdc.CrossEntropyCriterion(), x[:2], y[:2])


@pytest.mark.parametrize("size_average", [True, False])
@pytest.mark.parametrize("lengths", [[9, 1, 0], [2] * 19 + [1]])
def test_more_steps_than_blocks_and_several_tiles_in_a_step(lengths, size_average, rng):
    x, y = rng.standard_normal((sum(lengths), 3)), rng.integers(-1, 4, sum(lengths))
    criterion = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion([0, 1, 2.5], size_average))
    assert_like_cpu(criterion, sdc.Sequences(x, lengths), sdc.Sequences(y, lengths))
    x = rng.standard_normal((1, 8, 5))
    assert_like_cpu(sdc.TimeDistributedMaskCriterion(sdc.MSECriterion(), 0.0), x, rng.integers(2, size=x.shape))


def test_scratch_memory_is_never_lent_twice():
    first, second = device.Device("test", None), device.Device("test", None)
    with first.activate():
        with first.scratch(4, []) as (held,), second.scratch(4, []) as (other,):
            assert held.address != other.address
        with pytest.raises(KeyError), first.scratch(4, []) as (failed,):
            raise KeyError
        assert failed.address == held.address
        with first.scratch(4, []) as (later,):
            assert later.address != failed.address
        table = np.arange(device._SCRATCH_SIZE)
        with first.scratch(4, [np.ones(3), table]) as (_, ones, uploaded):
            assert first.download(ones).tolist() == [1, 1, 1]
            np.testing.assert_array_equal(first.download(uploaded), table, strict=True)


@pytest.mark.parametrize("name", ["mse", "smoothed", "mask", "mask-nan"])
def test_a_call_has_two_launches_and_one_wait_at_most(name, monkeypatch, rng):
    criterion, batch, calls = RECORDS[name].criterion, list(map(up, RECORDS[name].sample(rng, 2))), []
    for function in (driver.launch, driver.upload, driver.download):
        monkeypatch.setattr(driver, function.__name__, lambda *args, f=function: calls.append(f.__name__) or f(*args))
    criterion.forward_backward(*batch)
    assert calls[calls[0] == "upload" :] == ["launch"] * (1 if name == "mse" else 2) + ["download"]


class Doubled(sdc.MSECriterion):
    @staticmethod
    def formula(x, y):
        return 2 * (x - y) ** 2, 4 * (x - y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sdc.BCECriterion().forward(x, x), "BCECriterion runs only on the CPU; copy it"),
        (lambda x: sdc.FocalCriterion().backward(x, [1, 1]), "FocalCriterion runs only"),
        (lambda x: Doubled().forward(x, x), "Doubled runs only"),
        (lambda x: sdc.TimeDistributedMaskCriterion(sdc.BCECriterion()).totals(x, x), "BCECriterion runs only"),
        (lambda x: sdc.MultiCriterion().add(sdc.MSECriterion()).forward(x, x), "MultiCriterion runs only"),
        (lambda x: sdc.MarginRankingCriterion().forward([np.ones((2, 2)), x], x), "input is on a GPU"),
        (lambda x: sdc.MSECriterion().forward([x, x], x), "expected one dense array"),
        (lambda x: sdc.MSECriterion().forward(np.ones((2, 2)), x), "target is on a GPU"),
        (lambda x: sdc.MSECriterion().forward([np.ones(2), x[1]], np.ones((2, 2))), "expected one dense array"),
        (lambda x: sdc.MSECriterion().forward(np.ones((2, 2)), [[1, 1], x[1]]), "target is on a GPU"),
        (lambda x: sdc.MSECriterion().forward(x, None), "target is None"),
        (lambda x: sdc.MSECriterion().forward(x, up(np.ones(4))), r"shape \(2, 2\) and target \(4,\)"),
        (lambda x: sdc.MSECriterion().forward(up(np.ones(2, complex)), x), "holds complex128"),
        (lambda x: sdc.MSECriterion().forward_backward(x, x, np.ones((2, 2))), "expected an array on the GPU"),
        (lambda x: sdc.MSECriterion().forward_backward(x, x, up(np.ones(4))), r"out is float64 of shape \(4,\)"),
        (lambda x: sdc.MSECriterion().forward_backward(x, np.ones((2, 2)), x), "out overlaps"),
        (lambda x: sdc.CrossEntropyCriterion(x[0]), "weights is on a GPU"),
        (lambda x: sdc.ReLU().forward(x), "input is on a GPU"),
        (lambda x: sdc.Sequences(x, [2]).to_padded(), "values is on a GPU"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(up(np.ones((2, 2))))


@pytest.mark.skipif(not SIMULATED, reason="On hardware the other tests compile them.")
def test_every_kernel_compiles_to_ptx(monkeypatch, rng):
    """With the types that it is really launched with, for both kinds of float."""
    launches, launch = {}, driver.launch

    def noting(kernel, gpu, stream, blocks, threads, *groups):
        launches.setdefault((ptx.name_of(kernel), dtype), ptx.describe(groups))
        launch(kernel, gpu, stream, blocks, threads, *groups)

    monkeypatch.setattr(driver, "launch", noting)
    for dtype, labels in (("float32", np.int64), ("float64", np.float32)):
        x = up(np.ones((1, 2, 16), dtype))
        for criterion in (sdc.MSECriterion(), sdc.AbsCriterion(), sdc.SmoothL1Criterion()):
            sdc.TimeDistributedMaskCriterion(criterion).backward(x, x)
        for criterion in (sdc.CrossEntropyCriterion(), sdc.ClassNLLCriterion()):
            criterion.backward(x[0], np.ones(2, labels))
        with pytest.raises(ValueError, match="expected a label"):
            criterion.forward(x[0], np.zeros(2, labels))
    assert {name for name, _ in launches} == set(ptx.kernels())
    request = json.dumps([[name, kinds] for (name, _), kinds in launches.items()])
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "0"}
    run = subprocess.run([sys.executable, Path(ptx.__file__)], input=request, env=environment, text=True, stdout=-1)
    assert run.stdout.split() == [".target", "sm_80", ".target", "sm_90"] * len(launches)


def test_the_cpu_alone_loads_no_cuda_and_warns_of_nothing():
    program = """
import sys, sparkdl_criteria as sdc
print(sdc.MSECriterion().forward([1.0], [3.0]), [name for name in sys.modules if "cuda" in name.split(".")[:3]])
"""
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "0"}
    run = subprocess.run([sys.executable, "-c", program], env=environment, text=True, capture_output=True)
    assert (run.stdout, run.stderr) == ("4.0 []\n", "")
