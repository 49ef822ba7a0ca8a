"""Pooling and unpooling against PyTorch over random geometry, and the cases that other tools get wrong."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import sparkdl_criteria as sdc

DTYPES = st.sampled_from([np.float32, np.float64])


def in_bigdl_order(values):
    """(height, width) as (width, height), and (depth, height, width) as (depth, width, height)."""
    return [*values[:-2], values[-1], values[-2]]


@st.composite
def inputs(draw, rank):
    """Channels first, with ties, infinities and NaN, and with the widths and planes that fill several vectors."""
    sizes = [draw(st.integers(1, 9)) for _ in range(rank - 1)] + [draw(st.integers(1, 12) | st.integers(30, 70))]
    shape = [*draw(st.sampled_from([[], [1], [2]])), draw(st.sampled_from([1, 2, 3, 19])), *sizes]
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    x = rng.choice([-np.inf, np.nan, 1, 2, 2, 2, np.inf], shape) if draw(st.booleans()) else rng.standard_normal(shape)
    return x.astype(draw(DTYPES))


@st.composite
def windows(draw, rank, dilated):
    """Sizes, strides, pads and dilations."""
    axes = []
    for _ in range(rank):
        size, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 3 if dilated else 1))
        axes.append((size, draw(st.integers(1, 5)), draw(st.integers(0, ((size - 1) * dilation + 1) // 2)), dilation))
    return list(zip(*axes, strict=True))


def assert_agrees(layer, x, peer):
    """In shape, value, indices and gradient, in and out of training."""
    last, tensor = layer.format == "NHWC", torch.tensor(x, requires_grad=True)
    expected = peer(tensor)
    expected, indices = expected if isinstance(expected, tuple) else (expected, None)
    grad_output = torch.tensor(np.random.default_rng(0).standard_normal(expected.shape), dtype=tensor.dtype)
    gradient = torch.autograd.grad(expected, tensor, grad_output)[0]

    def ours(tensor):
        return (tensor.movedim(-3, -1) if last else tensor).detach().numpy()

    tolerance = 20 * np.finfo(x.dtype).eps
    for training in (False, True):
        y = layer.training(training).forward(ours(tensor))
        np.testing.assert_allclose(y, ours(expected), *[0 if indices is not None else tolerance] * 2, strict=True)
        back = layer.backward(ours(tensor), ours(grad_output))
        np.testing.assert_allclose(back, ours(gradient), tolerance, tolerance, strict=True)
        if indices is not None and training:
            np.testing.assert_array_equal(layer.indices, ours(indices), strict=True)
        elif indices is not None:
            assert layer.indices is None


def assert_agrees_or_refuses(layer, x, peer, covers_input):
    if covers_input:
        assert_agrees(layer, x, peer)
    else:
        with pytest.raises(ValueError, match="expected a (depth|height|width) (of at least|above)"):
            layer.forward(np.moveaxis(x, -3, -1) if layer.format == "NHWC" else x)


def every_window_holds_a_cell(x, rank, size, stride, pad, dilation, ceil):
    try:
        counts = getattr(F, f"max_pool{rank}d")(torch.ones(1, *x.shape[-rank:]), size, stride, pad, dilation, ceil)
    except RuntimeError:
        return False
    return bool((counts == 1).all())


@pytest.mark.parametrize("rank", [2, 3])
@settings(max_examples=300)
@given(data=st.data(), ceil=st.booleans(), dilated=st.booleans(), last=st.booleans())
def test_max_pooling(rank, data, ceil, dilated, last):
    x, (size, stride, pad, dilation) = data.draw(inputs(rank)), data.draw(windows(rank, dilated))
    pad = tuple(min(p, k // 2) for p, k in zip(pad, size, strict=True))  # PyTorch's limit ignores the dilation.
    arguments = [n for values in (size, stride, pad, *[dilation] * dilated) for n in in_bigdl_order(values)]
    kind = getattr(sdc, f"{'Spatial' if rank == 2 else 'Volumetric'}{'Dilated' * dilated}MaxPooling")
    layer = kind(*arguments, **{"format": "NHWC"} if last and rank == 2 and not dilated else {})

    def peer(tensor):
        return getattr(F, f"max_pool{rank}d")(tensor, size, stride, pad, dilation, ceil, True)

    covers = every_window_holds_a_cell(x, rank, size, stride, pad, dilation, ceil)
    assert_agrees_or_refuses(layer.ceil() if ceil else layer.ceil().floor(), x, peer, covers)


@given(inputs(2), windows(2, True))
def test_padding_up_to_half_the_dilated_window(x, geometry):
    size, stride, pad, dilation = geometry
    layer = sdc.SpatialDilatedMaxPooling(*(n for values in geometry for n in values[::-1]))

    def peer(tensor):
        return F.max_pool2d(F.pad(tensor, [pad[1], pad[1], pad[0], pad[0]], value=-np.inf), size, stride, 0, dilation)

    x = torch.tensor(np.random.default_rng(0).standard_normal(x.shape))
    try:
        expected = peer(x).numpy()
    except RuntimeError:
        expected = -np.inf
    if np.isfinite(expected).all():
        np.testing.assert_array_equal(layer.forward(x.numpy()), expected)
    else:
        with pytest.raises(ValueError, match="at least|only padding"):
            layer.forward(x.numpy())


@pytest.mark.parametrize("rank", [2, 3])
@settings(max_examples=200)
@given(data=st.data(), ceil=st.booleans(), counts_pad=st.booleans(), last=st.booleans())
def test_average_pooling(rank, data, ceil, counts_pad, last):
    x, (size, stride, pad, dilation) = data.draw(inputs(rank)), data.draw(windows(rank, False))
    if rank == 3:  # PyTorch refuses a volume smaller than the window, whatever the padding.
        x = np.resize(x, [*x.shape[:-3], *np.maximum(x.shape[-3:], size)])
    arguments = [n for values in (size, stride, pad) for n in in_bigdl_order(values)]
    kind = sdc.SpatialAveragePooling if rank == 2 else sdc.VolumetricAveragePooling
    layer = kind(
        *arguments, ceil_mode=ceil, count_include_pad=counts_pad, **{"format": "NHWC"} if last and rank == 2 else {}
    )

    def peer(tensor):
        return getattr(F, f"avg_pool{rank}d")(tensor, size, stride, pad, ceil, counts_pad)

    assert_agrees_or_refuses(layer, x, peer, every_window_holds_a_cell(x, rank, size, stride, pad, dilation, ceil))


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("kind", ["Max", "Average"])
@given(data=st.data())
def test_adaptive_pooling(rank, kind, data):
    x, most = data.draw(inputs(rank)), data.draw(st.sampled_from([(5, 5, 40), (5, 5, 40), (1, 1, 1)]))
    outputs = [data.draw(st.integers(1, n)) for n in most[-rank:]]
    layer = getattr(sdc, f"{'Spatial' if rank == 2 else 'Volumetric'}Adaptive{kind}Pooling")(*in_bigdl_order(outputs))
    peer, options = ("max", [True]) if kind == "Max" else ("avg", [])
    assert_agrees(layer, x, lambda tensor: getattr(F, f"adaptive_{peer}_pool{rank}d")(tensor, outputs, *options))


@given(inputs(2), windows(2, False))
def test_same_padding_puts_the_odd_cell_last(x, geometry):
    x, (size, stride, *_), pads = np.random.default_rng(0).standard_normal(x.shape), geometry, []
    for n, k, d in zip(x.shape[:-3:-1], size[::-1], stride[::-1], strict=True):
        total = max((-(-n // d) - 1) * d + k - n, 0)
        pads += [total // 2, total - total // 2]
    arguments = *size[::-1], *stride[::-1], -1, -1
    assert_agrees(sdc.SpatialAveragePooling(*arguments), x, lambda t: F.avg_pool2d(F.pad(t, pads), size, stride))
    assert_agrees(sdc.SpatialMaxPooling(*arguments), x, lambda t: F.max_pool2d(F.pad(t, pads, value=-9), size, stride))


@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=5),
    st.integers(1, 4),
    st.integers(1, 4),
    st.sampled_from([1, 2, 19]),
)
def test_temporal_pooling_treats_each_sequence_alone(lengths, size, stride, features):
    layer = sdc.TemporalMaxPooling(size, stride)
    x = sdc.Sequences(np.random.default_rng(0).standard_normal((sum(lengths), features)), lengths)
    y = layer.forward(x)
    for sequence, output, indices, gradient in zip(x, y, layer.indices, layer.backward(x, y), strict=True):
        if len(sequence) < size:
            assert (len(output), gradient.any()) == (0, False)
            continue
        tensor = torch.tensor(sequence, requires_grad=True)
        expected, positions = (result.T for result in F.max_pool1d(tensor.T, size, stride, return_indices=True))
        np.testing.assert_equal([output, indices], [expected.detach().numpy(), positions.numpy()])
        np.testing.assert_allclose(gradient, torch.autograd.grad(expected, tensor, expected)[0], atol=1e-12)


@pytest.mark.parametrize("last", [False, True])
@given(x=inputs(2), geometry=windows(2, False))
def test_unpooling_is_linear_and_backward_is_its_transpose(last, x, geometry):
    rng, (size, stride, pad, _) = np.random.default_rng(0), geometry
    x = np.resize(x, [*x.shape[:-2], *np.maximum(x.shape[-2:], size)]).astype(np.float64)
    pool = sdc.SpatialMaxPooling(*size[::-1], *stride[::-1], *pad[::-1], format="NHWC" if last else "NCHW")
    unpool, given = sdc.SpatialMaxUnpooling(pool), np.moveaxis(x, -3, -1) if last else x
    values, grad_output = rng.standard_normal(pool.forward(given).shape), rng.standard_normal(given.shape)
    y = unpool.forward(values)
    assert np.vdot(y, grad_output) == pytest.approx(np.vdot(values, unpool.backward(values, grad_output)), abs=1e-9)
    y, values, indices = (np.moveaxis(a, -1, -3) if last else a for a in (y, values, pool.indices))
    expected = np.zeros((x.size // x[..., 0, 0].size, x[..., 0, 0].size)).T.copy()
    for plane, row, places in zip(expected, *(a.reshape(len(expected), -1) for a in (values, indices)), strict=True):
        for value, place in zip(row, places, strict=True):
            plane[place] = value
    np.testing.assert_array_equal(y, expected.reshape(x.shape))


@pytest.mark.parametrize(
    "layer",
    [
        sdc.SpatialMaxPooling(3, 3, 2, 2, 1, 1),
        sdc.SpatialMaxPooling(3, 3, 2, 2, format="NHWC"),
        sdc.SpatialAveragePooling(3, 2, 2, 1),
        sdc.SpatialAdaptiveAveragePooling(1, 2),
        sdc.SpatialAdaptiveMaxPooling(1, 2),
    ],
    ids=repr,
)
def test_threads_and_batch_change_no_bit(layer, rng):
    x, results = rng.standard_normal((9, 37, 50, 70), np.float32), set()
    for threads, batches in ((1, [x]), (3, [x]), (2, np.split(x, [1, 4]))):
        sdc.set_num_threads(threads)
        passes = [(y := layer.forward(batch), layer.backward(batch, y)) for batch in batches]
        results.add(tuple(np.concatenate(side).tobytes() for side in zip(*passes, strict=True)))
    assert len(results) == 1


def test_geometry_at_the_edges():
    with pytest.raises(
        ValueError, match="above 2, at which a window of 2, dilation 3 and padding 1 covers only padding"
    ):
        sdc.SpatialDilatedMaxPooling(2, 2, 1, 1, 1, 1, 3, 3).forward(np.ones((1, 2, 2)))
    assert sdc.SpatialDilatedMaxPooling(3, 3, 1, 1, 2, 2, 2, 2).forward(np.ones((1, 5, 5))).shape == (1, 5, 5)
    assert sdc.SpatialMaxPooling(2, 1, 2, 1, 1, 0, True).forward(np.ones((1, 1, 5))).shape == (1, 1, 3)
    assert sdc.SpatialMaxPooling(1, 1, 1 << 26, 1 << 26).forward([[[4, 5]]]).tolist() == [[[4]]]


@pytest.mark.parametrize(
    ("row", "maximum", "place"),
    [([1, np.nan, 5, 6], np.nan, 1), ([-np.inf] * 2, -np.inf, 0), ([-np.inf] * 21, -np.inf, 0), (range(700), 699, 699)],
)
def test_nan_infinity_and_long_windows(row, maximum, place):
    layer, x = sdc.SpatialMaxPooling(len(row), 1, 1, 1), np.array([[row]], np.float32)
    np.testing.assert_equal([layer.forward(x).item(), layer.indices.item()], [maximum, place])
    assert layer.backward(x, [[[1]]]).ravel().tolist() == np.eye(len(row))[place].tolist()


def test_the_mean_of_a_large_plane_is_summed_in_float64():
    x = np.full((1, 2048, 2048), 0.1, np.float32)
    assert sdc.SpatialAveragePooling(1, 1, global_pooling=True).forward(x).item() == np.float32(0.1)


def pair():
    pool = sdc.SpatialMaxPooling(2, 1, 1, 1)
    return sdc.Sequential().add(pool).add(sdc.Sequential().add(sdc.SpatialMaxUnpooling(pool)))


def test_a_pair_stays_linked_and_has_the_true_derivative(tmp_path):
    original = pair()
    original.forward([[[5, 1, 1]]])
    original.save(tmp_path / "pair")
    for model in (copy.deepcopy(original), pickle.loads(pickle.dumps(original)), sdc.load(tmp_path / "pair")):
        assert model.layers[1].layers[0].pooling_layer is model.layers[0]
        assert model.forward([[[1, 9, 2]]]).tolist() == [[[0, 9, 0]]]
        assert model.backward([[[1, 9, 2]]], np.ones((1, 1, 3))).tolist() == [[[0, 1, 0]]]
        assert model.layers[0].indices.tolist() == [[[1, 1]]]
    assert original.layers[0].indices.tolist() == [[[0, 1]]]


def test_a_decoder_reads_the_positions_of_its_encoder():
    encoder = sdc.Sequential().add(pool := sdc.VolumetricAdaptiveMaxPooling(1, 1, 1)).evaluate()
    decoder = sdc.VolumetricMaxUnpooling(pool)
    with pytest.raises(ValueError, match="no positions yet"):
        decoder.forward(np.ones((1, 1, 1, 1)))
    assert decoder.forward(-encoder.forward([[[[1, 3, 2]]]])).ravel().tolist() == [0, -3, 0]
    with pytest.raises(ValueError, match=r"\(2, 1, 1, 1\), expected \(1, 1, 1, 1\)"):
        decoder.forward(np.ones((2, 1, 1, 1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: sdc.SpatialMaxPooling(3, 2, 1, 1, 0, 2),
            "^SpatialMaxPooling: pad_h is 2, expected at most 1, half the window of 2$",
        ),
        (
            lambda: sdc.SpatialDilatedMaxPooling(2, 2, 1, 1, 3, 0, 3),
            r"pad_w is 3, expected at most 2.* \(2 dilated by 3\)",
        ),
        (lambda: sdc.VolumetricAveragePooling(1, 1, 1, 1, 1, 1, 1), "pad_t is 1, expected at most 0"),
        (lambda: sdc.SpatialAveragePooling(2, 2, 1, 1, 1, global_pooling=True), "expected 0 with global_pooling"),
        (lambda: sdc.SpatialMaxPooling(2, 2, 0, 1), "dw is 0"),
        (lambda: sdc.SpatialMaxPooling(2, 2.5, 1, 1), "kh is 2.5"),
        (lambda: sdc.SpatialMaxPooling(2, 2, 1, 1, -2), "pad_w is -2"),
        (lambda: sdc.SpatialMaxPooling(2, 2, 1, 1, format="CHW"), "'NCHW' or 'NHWC'"),
        (
            lambda: sdc.SpatialMaxPooling(5, 2, 1, 1, 1).forward(np.ones((1, 4, 2))),
            r"\(1, 4, 2\), expected a width of at least 3, not 2",
        ),
        (lambda: sdc.SpatialAdaptiveMaxPooling(2, 2).forward(np.ones((1, 0, 2))), "height of at least 1"),
        (
            lambda: sdc.SpatialAveragePooling(1, 1, global_pooling=True).forward(np.ones((1, 0, 2))),
            "height of at least 1",
        ),
        (lambda: sdc.TemporalMaxPooling(3).forward(np.ones((2, 4))), "length of at least 3, not 2"),
        (lambda: sdc.TemporalMaxPooling(3).forward(sdc.Sequences([1, 2], [2])), r"\(1, time\)"),
        (lambda: sdc.SpatialMaxPooling(2, 2, 2, 2).forward(np.ones((4, 4))), r"or \[channels, height, width\]"),
        (lambda: sdc.SpatialMaxUnpooling(sdc.SpatialAveragePooling(2, 2)), "such as a SpatialMaxPooling"),
        (lambda: sdc.VolumetricMaxUnpooling(sdc.SpatialMaxPooling(2, 2, 2, 2)), "such as a VolumetricMaxPooling"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("layer", "shape", "divisor"),
    [
        (sdc.SpatialAveragePooling(7, 7, 1, 1, 1, 1), (5, 5), 49),
        (sdc.SpatialAveragePooling(7, 7, 1, 1, 1, 1, count_include_pad=False), (5, 5), 25),
        (sdc.SpatialAveragePooling(7, 7, 1, 1, 1, 1, divide=False), (5, 5), 1),
        (sdc.VolumetricAveragePooling(5, 3, 3, 1, 1, 1, 1, 0, 0), (3, 3, 3), 45),
    ],
)
def test_one_padded_window_over_the_whole_plane(layer, shape, divisor):
    y = layer.forward(x := np.ones((1, 1, *shape)))
    assert y.item() == pytest.approx(x.size / divisor)
    np.testing.assert_allclose(layer.backward(x, np.ones_like(y)), x / divisor)
