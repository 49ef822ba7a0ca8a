"""Spatial and volumetric convolution against PyTorch over random geometry."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import sparkdl_criteria as sdc
from sparkdl_criteria.backend import parallel
from sparkdl_criteria.layers.convolution import routes

#: Size of the input beyond the least that it needs, then window, stride and pad.
AXIS = st.tuples(st.integers(0, 6) | st.integers(30, 40), st.integers(1, 4), st.integers(1, 3), st.integers(-1, 3))


def assert_agrees(layer, samples, axes, groups=1):
    rng, last, pads = np.random.default_rng(0), layer.data_format == "NHWC", []
    sizes = [extra + (1 if pad < 0 else max(window - 2 * pad, 1)) for extra, window, _, pad in axes]
    for size, (_, window, stride, pad) in zip(sizes, axes, strict=True):
        total = max((-(-size // stride) - 1) * stride + window - size, 0) if pad < 0 else 2 * pad
        pads[:0] = total // 2, total - total // 2
    layer.set_weights([weight.astype(np.float64) for weight in layer.get_weights()])
    x = rng.standard_normal(
        [*samples, *sizes, layer.n_input_plane] if last else [*samples, layer.n_input_plane, *sizes]
    )
    given, weight, *bias = leaves = [torch.tensor(array, requires_grad=True) for array in (x, *layer.get_weights())]
    if len(axes) == 2:
        weight = weight[0].permute(3, 2, 0, 1) if last else weight.flatten(0, 1)
    padded, strides = F.pad(given.movedim(-1, -3) if last else given, pads), [axis[2] for axis in axes]
    expected = getattr(F, f"conv{len(axes)}d")(padded, weight, *bias, stride=strides, groups=groups)
    expected = expected.movedim(-3, -1) if last else expected
    grad_output = rng.standard_normal(expected.shape)
    wanted = [expected.detach(), *torch.autograd.grad(expected, leaves, torch.tensor(grad_output))]
    for mine, theirs in zip(
        [layer.forward(x), layer.backward(x, grad_output), *layer.get_gradients()], wanted, strict=True
    ):
        np.testing.assert_allclose(mine, theirs.numpy(), 1e-10, 1e-10, strict=True)


@settings(max_examples=150)
@given(st.sampled_from([[], [1], [5]]), AXIS, AXIS, st.integers(1, 3), st.booleans(), st.booleans())
@example([5], (99, 3, 1, 1), (90, 3, 1, 1), 2, True, False)
@example([900], (2, 3, 1, 1), (3, 3, 2, 1), 1, True, True)
def test_spatial(samples, height, width, groups, with_bias, last):
    window = [n for pair in zip(width[1:], height[1:], strict=True) for n in pair]
    order = "NHWC" if last and groups == 1 else "NCHW"
    layer = sdc.SpatialConvolution(2 * groups, 3 * groups, *window, groups, with_bias=with_bias, data_format=order)
    assert_agrees(layer, samples, [height, width], groups)


@given(st.sampled_from([[], [1], [2]]), AXIS, AXIS, AXIS)
def test_volumetric(samples, depth, height, width):
    window = [n for triple in zip(depth[1:], width[1:], height[1:], strict=True) for n in triple]
    assert_agrees(sdc.VolumetricConvolution(2, 3, *window), samples, [depth, height, width])


#: Long enough beside its window for the way that unfolds nothing.
UNSTRIDED = st.tuples(st.integers(12, 34), st.integers(1, 3), st.just(1), st.integers(-1, 1))


@given(st.integers(1, 3), st.integers(1, 19), st.integers(1, 19), st.lists(UNSTRIDED, min_size=2, max_size=3))
@example(2, 9, 17, [(20, 4, 1, -1), (33, 2, 1, -1)])
def test_a_stride_of_one_with_any_channels(samples, inputs, outputs, axes):
    axes = [(3, *axes[0][1:]), *axes[1:]] if len(axes) == 3 else axes
    window = [
        n for values in zip(*(axis[1:] for axis in (*axes[:-2], axes[-1], axes[-2])), strict=True) for n in values
    ]
    kind = sdc.SpatialConvolution if len(axes) == 2 else sdc.VolumetricConvolution
    assert_agrees(kind(inputs, outputs, *window), [samples], axes)


@settings(max_examples=80)
@given(
    st.sampled_from([[], [2], [7]]), st.integers(1, 40), st.integers(1, 40), st.lists(AXIS, min_size=2, max_size=3),
    st.integers(1, 3),
)  # fmt: skip
@example([70], 33, 32, [(1, 3, 1, 1), (2, 3, 2, 1)], 2)
@example([3], 2, 3, [(0, 1, 3, 3), (0, 2, 3, 2)], 2)
def test_vectors_along_the_channels(samples, inputs, outputs, axes, threads):
    axes = [(axes[0][0] % 5, *axes[0][1:]), *axes[1:]] if len(axes) == 3 else axes
    window = [
        n for values in zip(*(axis[1:] for axis in (*axes[:-2], axes[-1], axes[-2])), strict=True) for n in values
    ]
    kind = sdc.SpatialConvolution if len(axes) == 2 else sdc.VolumetricConvolution
    with pytest.MonkeyPatch.context() as patch, parallel.limited_to(threads):
        patch.setattr(routes, "_routes", lambda *_: (routes.INDIRECT,) * 3)
        assert_agrees(kind(inputs, outputs, *window), samples, axes)


@pytest.mark.parametrize("stride", [1, 2])
def test_many_channels_in_float32_give_each_sample_the_bits_that_it_has_alone(stride, rng):
    layer, x = sdc.SpatialConvolution(47, 64, 3, 3, stride, stride, 1, 1), rng.standard_normal((9, 47, 7, 7), "f")
    grad = layer.backward(x, y := layer.forward(x))
    weight, bias = map(torch.tensor, layer.get_weights())
    np.testing.assert_allclose(y, F.conv2d(torch.tensor(x), weight[0], bias, stride, 1), atol=1e-5)
    for part in (slice(4, 5), slice(0, 0)):
        np.testing.assert_array_equal(layer.forward(x[part]), y[part], strict=True)
        np.testing.assert_array_equal(layer.backward(x[part], y[part]), grad[part], strict=True)
    x[0], y[0] = np.nan, 0
    layer.forward(x)
    assert all(np.isfinite(array).all() for array in (layer.backward(x, y), *layer.get_gradients()))


@pytest.mark.parametrize("shape", [(1, 4, 40, 50, 60), (1, 4, 1, 1, 120_000)])
def test_windows_are_never_unfolded_all_at_once(shape):
    layer, x = sdc.VolumetricConvolution(4, 4, 3, 3, 3, 1, 1, 1, 1, 1, 1), np.ones(shape, np.float32)
    layer.backward(x, layer.forward(x))
    tracemalloc.start()
    layer.backward(x, layer.forward(x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * x.nbytes  # All windows would take 27 times the input.


@pytest.mark.parametrize("side", [2, 21])
def test_nan_in_a_padded_frame_reaches_no_gradient(side):
    layer, x = sdc.TimeDistributed(sdc.SpatialConvolution(1, 1, 2, 2)), np.ones((1, 2, 1, side, side))
    x[0, 1] = np.nan
    grad_output = np.ones(layer.forward(x).shape) * np.reshape([2, 0], (1, 2, 1, 1, 1))
    assert np.isfinite(layer.backward(x, grad_output)).all()
    assert layer.model.grad_weight.ravel().tolist() == [2 * (side - 1) ** 2] * 4


def test_bigdls_further_arguments():
    weight, start = np.arange(4.0).reshape(1, 1, 2, 2), np.full((1, 1, 1, 2, 2), 10)
    layer = sdc.SpatialConvolution(
        1, 1, 2, 2, 1, 1, 0, 0, 1, False, sdc.L2Regularizer(2), sdc.L1Regularizer(5), weight, [-1], start
    )
    assert layer.forward(np.ones((1, 2, 2))).item() == 5
    assert not layer.backward(np.ones((1, 2, 2)), [[[1]]]).any()
    assert (layer.grad_weight.ravel().tolist(), layer.grad_bias.item()) == ([11, 13, 15, 17], -4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sdc.SpatialConvolution(4, 3, 1, 1, n_group=2), "n_group is 2, expected a divisor of both 4 and 3"),
        (lambda: sdc.SpatialConvolution(2, 2, 1, 1, n_group=2, data_format="NHWC"), "expected 1 with NHWC"),
        (
            lambda: sdc.SpatialConvolution(3, 2, 1, 1).forward(np.ones((5, 5, 3))),
            "3 channels on the axis before the height",
        ),
        (lambda: sdc.VolumetricConvolution(1, 2, 3, 1, 1).forward(np.ones((1, 2, 5, 5))), "depth of at least 3, not 2"),
        (lambda: sdc.SpatialConvolution(1, 1, 1, 1, wRegularizer=0.1), "such as L2Regularizer"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
