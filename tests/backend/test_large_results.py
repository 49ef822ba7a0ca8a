"""Results of 16 MB or more are written another way. They must equal those of small parts of the same batch."""

import numpy as np
import pytest

import sparkdl_criteria as sdc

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
    return [own[rows] for own in arrays] if isinstance(arrays, list) else arrays[rows]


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
    ids=lambda own: type(own).__name__ if isinstance(own, sdc.Criterion) else "",
)
def test_gradients(rng, criterion, inputs, targets, axes, sample):
    shape = (NUMBERS // int(np.prod(axes + sample)) + 1, *axes, *sample)
    x, y = inputs(rng, shape), targets(rng, shape)
    # The gradient starts off a cache line, between numbers that must stay.
    rooms = [np.full(np.prod(shape) + 40, 7, np.float32) for _ in range(1 + isinstance(x, list))]
    out = [room[3:-37].reshape(shape) for room in rooms]
    loss, gradient = criterion.forward_backward(x, y, out if isinstance(x, list) else out[0])
    assert loss == criterion.forward(x, y)
    assert all((room[:3] == 7).all() and (room[-37:] == 7).all() for room in rooms)
    for rows in np.array_split(np.arange(shape[0]), PARTS):
        assert np.array_equal(taken(gradient, rows), criterion.backward(taken(x, rows), y[rows]))


def test_activations(rng):
    x, slopes, layer = normal(rng, NUMBERS), normal(rng, NUMBERS), sdc.ReLU()
    assert np.array_equal(layer.forward(x), np.maximum(x, 0))
    assert np.array_equal(layer.backward(x, slopes), slopes * (x > 0))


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
    slopes = normal(rng, layer.forward(x).shape)
    gradient = layer.backward(x, slopes)
    for rows in np.array_split(np.arange(len(x)), PARTS):
        layer.forward(x[rows])
        assert np.array_equal(gradient[rows], layer.backward(x[rows], slopes[rows]))


def test_pooling_of_sequences_of_many_lengths(rng):
    lengths = rng.choice([0, 1, 7, 301, 30_001], 250)
    x, layer = sdc.Sequences(normal(rng, (lengths.sum(), 3)), lengths), sdc.TemporalMaxPooling(3, 2)
    assert x.values.size > NUMBERS
    y = layer.forward(x)
    gradient = layer.backward(x, y)
    for row in range(len(x)):
        own = sdc.Sequences(x[row], [lengths[row]])
        assert np.array_equal(gradient[row], layer.backward(own, layer.forward(own)).values)


@pytest.mark.parametrize("size", [1, 37, 1031, 20_011])
def test_lookups(rng, size):
    table, ids = sdc.LookupTable(50, size), rng.integers(1, 51, NUMBERS // size + 1)
    assert np.array_equal(table.forward(ids), table.weight[ids - 1])
