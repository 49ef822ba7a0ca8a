"""Layers that reduce, cut, move or stretch an axis: ties, extremes, integers, and the sizes that change their route."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import chain

import sparkdl_criteria as sdc


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize(
    ("row", "position"),
    [([1, 9, 9], 1), ([1, np.nan, 5, np.nan], 1), ([9] * 40 + [np.nan], 40), ([-np.inf, -np.inf], 0), ([0.0, -0.0], 0)],
)
def test_the_first_maximum_wins_and_nan_before_any_number(row, position, columns):
    layer, x = sdc.Max(2), np.repeat(np.float32(row)[None, :, None], columns, 2)
    np.testing.assert_equal(layer.forward(x), x[:, position])
    np.testing.assert_equal(layer.backward(x, np.ones((1, columns)))[0].T, np.eye(len(row))[[position] * columns])


@pytest.mark.parametrize("shape", [(1, 1 << 20), (1, 1 << 19, 2)])
def test_a_long_mean_loses_no_digits(shape):
    assert (sdc.Mean(2).forward(np.full(shape, 0.1, np.float32)) == np.float32(0.1)).all()


def test_narrow_takes_what_a_slice_takes_or_refuses():
    x = np.arange(1.0, 5)[None]
    for offset, length in itertools.product([*range(-5, 0), *range(1, 7)], [*range(-6, 0), *range(1, 6)]):
        first = offset - 1 if offset > 0 else 4 + offset
        end = first + length if length > 0 else 5 + length
        if not (0 <= first <= end <= 4) or (offset < 0 and first == end):
            with pytest.raises(ValueError, match="^Narrow: "):
                sdc.Narrow(2, offset, length).forward(x)
            continue
        layer = sdc.Narrow(2, offset, length)
        np.testing.assert_equal(y := layer.forward(x), x[:, first:end])
        np.testing.assert_equal(layer.backward(x, y), x * np.isin(x, y))


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8, np.bool_, np.float16])
def test_ids_stay_exact(dtype):
    largest = np.iinfo(dtype).max if np.dtype(dtype).kind in "iu" else 1
    x = np.array([[0, largest], [1, 0]], dtype)
    y = chain(sdc.Transpose([(1, 2)]), sdc.Unsqueeze(3), sdc.Narrow(1, 2), sdc.Squeeze(3), sdc.Select(2, 1)).forward(x)
    assert (y.tolist(), y.dtype.kind) == ([largest], "f" if dtype is np.float16 else "i")


@given(st.lists(st.sampled_from([1, 2, 3, 5, 17, 70]), min_size=2, max_size=4), st.sampled_from("fd"), st.data())
def test_any_transposition(shape, dtype, data):
    shape = [min(size, 17) for size in shape] if np.prod(shape) > 1 << 18 else shape
    axes = st.integers(1, len(shape))
    pairs = data.draw(st.lists(st.tuples(axes, axes), min_size=1, max_size=3))
    expected = x = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    for first, second in pairs:
        expected = expected.swapaxes(first - 1, second - 1)
    layer = sdc.Transpose(pairs)
    np.testing.assert_array_equal(y := layer.forward(x), expected, strict=True)
    np.testing.assert_array_equal(layer.backward(x, y), x, strict=True)
    assert y.flags.c_contiguous


def test_results_too_large_for_the_cache(rng):
    """They are written with other instructions."""
    x = rng.random((128, 33, 1027), np.float32)
    for layer, expected, grad in [
        (sdc.Sum(2), x.sum(1), lambda y: np.broadcast_to(y[:, None], x.shape)),
        (sdc.Sum(3), x.sum(2), lambda y: np.broadcast_to(y[:, :, None], x.shape)),
        (sdc.Max(3), x.max(2), lambda y: x * (np.arange(1027) == x.argmax(2)[:, :, None])),
        (sdc.Narrow(3, 2, -2), x[:, :, 1:-1], lambda y: np.pad(y, ((0, 0), (0, 0), (1, 1)))),
        (sdc.Select(2, 1), x[:, 0], lambda y: x * (np.arange(33) == 0)[:, None]),
        (sdc.Transpose([(1, 2)]), x.swapaxes(0, 1), lambda y: x),
        (sdc.UpSampling1D(2), x.repeat(2, 1), lambda y: 2 * x),
        (sdc.Unsqueeze(1), x[None], lambda y: x),
    ]:
        assert np.allclose(y := layer.forward(x), expected, 1e-5, 0), layer
        assert np.array_equal(layer.backward(x, y), grad(y)), layer


def test_bigdls_bilinear_pixels_start_at_the_corner():
    layer, x = sdc.ResizeBilinear(3, 4), np.array([[[0.0, 4.0], [6.0, 10.0]]])
    np.testing.assert_allclose(layer.forward(x)[0], [[0, 2, 4, 4], [4, 6, 8, 8], [6, 8, 10, 10]])
    sdc.check_gradient(layer, x)
