"""Results of 16 MB or more are written another way. They must equal those of small parts of the same batch."""

from pathlib import Path

import numpy as np
import pytest
from processes import run

import sparkdl_criteria as sdc

pytestmark = pytest.mark.slow

NUMBERS, PARTS = 2**22 + 50_000, 3


def normal(rng, shape):
    return rng.standard_normal(shape, np.float32)


def pair(rng, shape):
    return [normal(rng, shape), normal(rng, shape)]


def labels(rng, shape):
    return rng.choice([-1, *range(1, shape[1] + 1)], (shape[0], *shape[2:]))


def sparse_labels(rng, shape):
    return np.where(rng.random(shape[0]) < 0.7, -1, labels(rng, shape))


def signs(rng, shape):
    return rng.choice([-1, 1], shape[0])


def taken(arrays, rows):
    return [array[rows] for array in arrays] if isinstance(arrays, list) else arrays[rows]


@pytest.mark.parametrize("sample", [(3,), (1031,), (9001,), (20_011,)])
@pytest.mark.parametrize(
    ("criterion", "inputs", "targets", "axes"),
    [
        (sdc.MSECriterion(size_average=False), normal, normal, ()),
        (sdc.MultiCriterion().add(sdc.L1Cost()).add(sdc.MSECriterion(size_average=False)), normal, normal, ()),
        (sdc.ClassNLLCriterion(None, False), normal, labels, ()),
        (sdc.CrossEntropyCriterion(None, False), normal, sparse_labels, ()),
        (sdc.SpatialClassNLLCriterion(None, False), normal, labels, (5, 1)),
        (sdc.MultiMarginCriterion(size_average=False), normal, labels, ()),
        (sdc.CosineEmbeddingCriterion(0.0, False), pair, signs, ()),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, sdc.Criterion) else "",
)
def test_gradients(rng, criterion, inputs, targets, axes, sample):
    shape = (NUMBERS // int(np.prod(axes + sample)) + 1, *axes, *sample)
    x, y = inputs(rng, shape), targets(rng, shape)
    # The gradient starts off a cache line, between numbers that must stay.
    buffers = [np.full(np.prod(shape) + 40, 7, np.float32) for _ in range(1 + isinstance(x, list))]
    out = [buffer[3:-37].reshape(shape) for buffer in buffers]
    loss, gradient = criterion.forward_backward(x, y, out if isinstance(x, list) else out[0])
    assert loss == criterion.forward(x, y)
    assert all((buffer[:3] == 7).all() and (buffer[-37:] == 7).all() for buffer in buffers)
    for rows in np.array_split(np.arange(shape[0]), PARTS):
        assert np.array_equal(taken(gradient, rows), criterion.backward(taken(x, rows), y[rows]))


def test_activations(rng):
    x, grad_output, layer = normal(rng, NUMBERS), normal(rng, NUMBERS), sdc.ReLU()
    assert np.array_equal(layer.forward(x), np.maximum(x, 0))
    assert np.array_equal(layer.backward(x, grad_output), grad_output * (x > 0))


@pytest.mark.parametrize("plane", [(5, 5), (17, 19), (45, 47), (257, 259)])
@pytest.mark.parametrize(
    "layer",
    [
        sdc.SpatialMaxPooling(3, 3, 2, 2),
        sdc.SpatialMaxPooling(2, 2, 2, 2, format="NHWC"),
        sdc.SpatialAveragePooling(3, 2, 2, 2),
        sdc.SpatialAveragePooling(3, 3, 2, 2, format="NHWC"),
        sdc.SpatialAdaptiveMaxPooling(1, 1),
        sdc.SpatialAdaptiveAveragePooling(1, 1),
    ],
    ids=repr,
)
def test_pooling(rng, layer, plane):
    sample = (*plane, 19) if layer.format == "NHWC" else (3, *plane)
    x = normal(rng, (NUMBERS // int(np.prod(sample)) + 1, *sample))
    grad_output = normal(rng, layer.forward(x).shape)
    gradient = layer.backward(x, grad_output)
    for rows in np.array_split(np.arange(len(x)), PARTS):
        layer.forward(x[rows])
        assert np.array_equal(gradient[rows], layer.backward(x[rows], grad_output[rows]))


def test_pooling_of_sequences_of_many_lengths(rng):
    lengths = rng.choice([0, 1, 7, 301, 701, 30_001], 350)
    x, layer = sdc.Sequences(normal(rng, (lengths.sum(), 3)), lengths), sdc.TemporalMaxPooling(3, 2)
    assert x.values.size > NUMBERS
    y = layer.forward(x)
    gradient = layer.backward(x, y)
    for row in range(len(x)):
        alone = sdc.Sequences(x[row], [lengths[row]])
        assert np.array_equal(gradient[row], layer.backward(alone, layer.forward(alone)).values)


@pytest.mark.parametrize("size", [1, 37, 1031, 20_011])
def test_lookups(rng, size):
    layer, ids = sdc.LookupTable(50, size), rng.integers(1, 51, NUMBERS // size + 1)
    assert np.array_equal(layer.forward(ids), layer.weight[ids - 1])


#: Runs the tests above with streaming switched on, and prints the criteria and layers that streamed at no shape.
STREAMING_FORCED = """
import collections, os, re, numpy as np, pytest
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd import streaming

streamed, store_line = np.zeros(1, np.int64), streaming._store_line

@intrinsic
def note(_):
    def generate(context, builder, *_):
        builder.store(cgutils.intp_t(1), cgutils.intp_t(streamed.ctypes.data).inttoptr(cgutils.intp_t.as_pointer()))
        return context.get_dummy_value()
    return types.none(), generate

@helper
def noting_store_line(array, at, lanes):
    note()
    store_line(array, at, lanes)

streaming._STREAMING_HELPS, streaming._store_line = True, noting_store_line

class Report:
    def pytest_runtest_teardown(self, item):
        name = re.sub(r"(-sample|-plane|.)[0-9]+]$", "", item.name)
        totals[name] += streamed[0]
        streamed[0] = 0

totals = collections.Counter()
status = pytest.main([os.environ["TESTS"], "-k", "not on_any_processor", "-p", "no:cacheprovider"], [Report()])
print(len(totals), "tried, never streamed:", [name for name, total in totals.items() if not total])
raise SystemExit(status)
"""


def test_these_results_are_streamed_on_any_processor(tmp_path):
    """Some processors never stream, and a result that is not streamed passes the tests above too."""
    output = run(tmp_path, STREAMING_FORCED, TESTS=Path(__file__).resolve())
    assert output.splitlines()[-1] == "16 tried, never streamed: []"
