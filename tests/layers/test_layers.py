"""Every public layer against PyTorch. A new layer needs an entry in `RECORDS`."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from layer_helpers import convolve
from models import branches, chain
from torch import nn
from torch.nn import functional as F

import sparkdl_criteria as sdc


def twice():
    block = chain(sdc.Linear(4, 4, False), sdc.Tanh())
    return chain(block, block)


def merged(merge, *others):
    """`merge` of a linear layer's output, the input's tanh, and the outputs of `others`."""
    return lambda: chain(branches(sdc.ConcatTable, sdc.Linear(19, 19), sdc.Tanh(), *others), merge)


def unpooled(pool, unpooling):
    return chain(pool, sdc.Tanh(), unpooling(pool))


def unpool_with_pytorch(x, rank):
    y, indices = getattr(F, f"max_pool{rank}d")(x, 2, return_indices=True)
    return getattr(F, f"max_unpool{rank}d")(y.tanh(), indices, 2, output_size=x.shape[-rank:])


def recur(function, states, x, *weights):
    ways = len(weights) // 4
    zeros = [x.new_zeros(ways, len(x), weights[1].shape[1])] * states
    return function(x, zeros if states > 1 else zeros[0], weights, True, 1, 0.0, False, ways == 2, True)[0]


def normalizing(kind, size, **options):
    """With weights and running statistics that are not the neutral ones."""
    ramp = np.arange(size)
    weights = {"init_weight": ramp - 0.5, "init_bias": 2 - ramp} if options.get("affine", True) else {}
    return lambda: kind(size, init_running_mean=ramp / 4, init_running_var=ramp + 0.5, **weights, **options)


def normalize(x, *weights, axis=1):
    """A loaded layer is in evaluation mode. tests/layers/normalization has the tests of training."""
    ramp = torch.arange(x.shape[axis], dtype=x.dtype)
    return F.batch_norm(x.movedim(axis, 1), ramp / 4, ramp + 0.5, *weights).movedim(1, axis)


def unit(x, p, axis=-1, eps=1e-10):
    """BigDL adds eps to the sum of the powers, where PyTorch clamps the norm."""
    if p == np.inf:
        return x / (x.abs().amax(axis, keepdim=True) + eps)
    return x / (x.abs().pow(p).sum(axis, keepdim=True) + eps) ** (1 / p)


def resized(size, align_corners):
    return lambda x: F.interpolate(x, size, mode="bilinear", align_corners=align_corners)


def channels_last(function):
    return lambda x: function(x.movedim(-1, 1)).movedim(1, -1)


IMAGES, VOLUMES = (2, 3, 7, 9), (2, 2, 5, 6, 7)
#: For each: how to make it, the shape of an input (ids if it is a table), and the same function in PyTorch.
RECORDS = {
    "linear": (lambda: sdc.Linear(4, 3), (2, 5, 4), F.linear),
    "linear-vector": (lambda: sdc.Linear(4, 3, False), (4,), F.linear),
    "sparse-linear": (lambda: sdc.SparseLinear(4, 3), (2, 5, 4), F.linear),
    "table-bag": (
        lambda: sdc.LookupTableSparse(9, 40, "mean", index_base=0),
        (99, 101),
        lambda ids, weight: F.embedding_bag(ids, weight),
    ),
    "convolution": (lambda: sdc.TemporalConvolution(4, 3, 3, 2), (2, 8, 4), lambda *a: convolve(*a, stride=2)),
    "convolution-unbatched": (lambda: sdc.TemporalConvolution(4, 3, 2), (5, 4), convolve),
    "convolution-blocks": (
        lambda: sdc.TemporalConvolution(300, 2, 5, same_length=True),
        (7, 99, 300),
        lambda *a: convolve(*a, padding="same"),
    ),
    "convolution-causal": (
        lambda: sdc.TemporalConvolution(4, 3, 3, causal=True, dilation=2),
        (2, 8, 4),
        lambda x, *weights: convolve(F.pad(x, (0, 0, 4, 0)), *weights, dilation=2),
    ),
    "lstm": (lambda: sdc.Recurrent().add(sdc.LSTM(4, 3)), (2, 5, 4), lambda *a: recur(torch.lstm, 2, *a)),
    "gru-both-ways": (
        lambda: sdc.BiRecurrent().add(sdc.GRU(4, 3)),
        (2, 5, 4),
        lambda *a: sum(recur(torch.gru, 1, *a).chunk(2, -1)),
    ),
    "relu": (sdc.ReLU, (300, 1001), F.relu),
    "tanh": (sdc.Tanh, (3, 19), F.tanh),
    "sigmoid": (sdc.Sigmoid, (19,), F.sigmoid),
    "leaky-relu": (lambda: sdc.LeakyReLU(0.3), (3, 190), nn.LeakyReLU(0.3)),
    "elu": (lambda: sdc.ELU(0.7), (3, 190), nn.ELU(0.7)),
    "gelu": (sdc.GELU, (3, 190), F.gelu),
    "softplus": (lambda: sdc.SoftPlus(1.7), (3, 190), nn.Softplus(1.7)),
    "exp": (sdc.Exp, (3, 190), torch.exp),
    "log": (lambda: chain(sdc.Sigmoid(), sdc.Log()), (3, 190), F.logsigmoid),
    "softmax": (sdc.SoftMax, (30, 10, 301), lambda x: x.softmax(-1)),
    "softmax-of-images": (sdc.SoftMax, (3, 21, 31, 37), lambda x: x.softmax(1)),
    "log-softmax": (sdc.LogSoftMax, (90, 100, 37), lambda x: F.log_softmax(x, -1)),
    "dropout-off": (lambda: sdc.Dropout(0.25, scale=False).evaluate(), (3, 4), lambda x: 0.75 * x),
    "table": (lambda: sdc.LookupTable(9, 40, index_base=0), (99, 101), F.embedding),
    "time": (lambda: sdc.TimeDistributed(sdc.Linear(4, 3)), (2, 5, 4), F.linear),
    "shared": (twice, (3, 4), lambda x, w: F.linear(F.linear(x, w).tanh(), w).tanh()),
    "mean-over-time": (lambda: sdc.Mean(2), (2, 5, 4), lambda x: x.mean(1)),
    "mean-of-features": (lambda: sdc.Mean(2, 2, False), (2, 5, 4), lambda x: x.mean(2, keepdim=True)),
    "sum-of-wide-rows": (sdc.Sum, (37, 2501), lambda x: x.sum(0)),
    "sum-that-averages": (lambda: sdc.Sum(-1, -1, True, False), (2, 5, 40), lambda x: x.mean(2, keepdim=True)),
    "max-over-time": (lambda: sdc.Max(1, 2), (9, 7, 1100), lambda x: x.amax(1)),
    "max-of-features": (lambda: sdc.Max(-1), (2, 5, 70), lambda x: x.amax(2)),
    "select": (lambda: sdc.Select(2, -2), (2, 5, 19), lambda x: x[:, -2]),
    "narrow": (lambda: sdc.Narrow(-1, 3, -2), (40, 50, 39), lambda x: x[..., 2:-1]),
    "repeat": (
        lambda: chain(branches(sdc.ConcatTable, sdc.Max(2), sdc.Identity()), sdc.RepeatOverTime()),
        (2, 5, 4),
        lambda x: x.amax(1, keepdim=True).expand_as(x),
    ),
    "squeeze": (lambda: sdc.Squeeze(1, 2), (2, 1, 4), lambda x: x[:, 0]),
    "unsqueeze": (lambda: sdc.Unsqueeze(-2), (2, 5, 4), lambda x: x[:, :, None]),
    "transpose": (lambda: sdc.Transpose([(2, 3), (3, -1)]), (3, 70, 19, 21), lambda x: x.permute(0, 2, 3, 1)),
    **{f"normalize-{p}": (partial(sdc.Normalize, p), (2, 5, 19), partial(unit, p=p)) for p in (0.5, 1, 2, 3, np.inf)},
    "normalize-images": (lambda: sdc.Normalize(2, 0.5), IMAGES, lambda x: unit(x, 2, 1, 0.5)),
    "layer-norm": (
        lambda: sdc.LayerNormalization(271, init_weight=np.arange(271) % 41 - 0.5, init_bias=2 - np.arange(271) % 41),
        (10, 30, 271),
        lambda x, *weights: F.layer_norm(x, (271,), *weights, 1e-6),
    ),
    "temporal-upsampling": (lambda: sdc.UpSampling1D(3), (2, 5, 19), lambda x: x.repeat_interleave(3, 1)),
    "image-upsampling": (lambda: sdc.UpSampling2D([3, 2]), (9, 7, 19, 21), nn.Upsample(scale_factor=(3, 2))),
    "image-upsampling-nhwc": (
        lambda: sdc.UpSampling2D([2, 3], "nhwc"),
        IMAGES,
        channels_last(nn.Upsample(scale_factor=(2, 3))),
    ),
    "volume-upsampling": (lambda: sdc.UpSampling3D([2, 4, 3]), VOLUMES, nn.Upsample(scale_factor=(2, 4, 3))),
    "bilinear": (lambda: sdc.ResizeBilinear(50, 13, half_pixel=True), (9, 7, 19, 21), resized((50, 13), False)),
    "bilinear-corners-nhwc": (
        lambda: sdc.ResizeBilinear(2, 16, True, "NHWC"),
        IMAGES,
        channels_last(resized((2, 16), True)),
    ),
    "identity": (sdc.Identity, (3, 2), lambda x: 1 * x),
    "reshape": (lambda: sdc.Reshape([3, 4]), (2, 2, 6), lambda x: x.reshape(2, 3, 4)),
    "residual": (
        lambda: chain(branches(sdc.ConcatTable, sdc.Identity(), sdc.Linear(4, 4)), sdc.CAddTable()),
        (2, 5, 4),
        lambda x, *weights: x + F.linear(x, *weights),
    ),
    "joined": (
        lambda: chain(
            branches(sdc.ConcatTable, sdc.Identity(), sdc.Tanh()),
            sdc.TimeDistributed(branches(sdc.ParallelTable, sdc.Linear(4, 3), sdc.Identity())),
            sdc.JoinTable(2, 2),
        ),
        (2, 5, 4),
        lambda x, *weights: torch.cat([F.linear(x, *weights), x.tanh()], 2),
    ),
    "selected": (merged(sdc.SelectTable(-2)), (2, 5, 19), F.linear),
    "difference": (merged(sdc.CSubTable()), (2, 5, 19), lambda x, *w: F.linear(x, *w) - x.tanh()),
    "product": (merged(sdc.CMulTable(), sdc.Identity()), (40, 50, 19), lambda x, *w: F.linear(x, *w) * x.tanh() * x),
    "dot": (merged(sdc.DotProduct()), (40, 50, 19), lambda x, *w: (F.linear(x, *w) * x.tanh()).sum(-1)),
    "cosine": (
        merged(sdc.CosineDistance()),
        (2, 5, 19),
        lambda x, *w: F.cosine_similarity(F.linear(x, *w), x.tanh(), -1),
    ),
    "image-convolution": (
        lambda: sdc.SpatialConvolution(3, 4, 2, 3, 2, 1, 1, 0),
        IMAGES,
        lambda x, weight, bias: F.conv2d(x, weight[0], bias, (1, 2), (0, 1)),
    ),
    "volume-convolution": (lambda: sdc.VolumetricConvolution(2, 3, 1, 2, 3, with_bias=False), VOLUMES, F.conv3d),
    "temporal-max": (lambda: sdc.TemporalMaxPooling(2), (2, 5, 4), lambda x: F.max_pool1d(x.mT, 2).mT),
    "image-max": (
        lambda: sdc.SpatialMaxPooling(2, 2, 2, 2).ceil(),
        IMAGES,
        lambda x: F.max_pool2d(x, 2, ceil_mode=True),
    ),
    "image-dilated": (
        lambda: sdc.SpatialDilatedMaxPooling(2, 2, 1, 1, 0, 0, 2, 3),
        IMAGES,
        lambda x: F.max_pool2d(x, 2, 1, 0, (3, 2)),
    ),
    "volume-dilated": (
        lambda: sdc.VolumetricDilatedMaxPooling(*[2] * 6, dilation_w=3),
        VOLUMES,
        lambda x: F.max_pool3d(x, 2, 2, 0, (1, 1, 3)),
    ),
    "image-average": (lambda: sdc.SpatialAveragePooling(2, 3), IMAGES, lambda x: F.avg_pool2d(x, (3, 2), 1)),
    "volume-average": (
        lambda: sdc.VolumetricAveragePooling(*[2] * 6).ceil(),
        VOLUMES,
        lambda x: F.avg_pool3d(x, 2, ceil_mode=True),
    ),
    "image-adaptive-max": (lambda: sdc.SpatialAdaptiveMaxPooling(2, 3), IMAGES, nn.AdaptiveMaxPool2d((3, 2))),
    "volume-adaptive-max": (
        lambda: sdc.VolumetricAdaptiveMaxPooling(2, 3, 4),
        VOLUMES,
        nn.AdaptiveMaxPool3d((2, 4, 3)),
    ),
    "image-adaptive-average": (lambda: sdc.SpatialAdaptiveAveragePooling(2, 3), IMAGES, nn.AdaptiveAvgPool2d((3, 2))),
    "volume-adaptive-average": (
        lambda: sdc.VolumetricAdaptiveAveragePooling(2, 3, 4),
        VOLUMES,
        nn.AdaptiveAvgPool3d((2, 4, 3)),
    ),
    "image-unpooling": (
        lambda: unpooled(sdc.SpatialMaxPooling(*[2] * 4), sdc.SpatialMaxUnpooling),
        IMAGES,
        lambda x: unpool_with_pytorch(x, 2),
    ),
    "volume-unpooling": (
        lambda: unpooled(sdc.VolumetricMaxPooling(*[2] * 6), sdc.VolumetricMaxUnpooling),
        VOLUMES,
        lambda x: unpool_with_pytorch(x, 3),
    ),
    "batch-norm": (normalizing(sdc.BatchNormalization, 4), (2, 5, 4), lambda *a: normalize(*a, axis=2)),
    "batch-norm-plain": (normalizing(sdc.BatchNormalization, 4, affine=False), (5, 4), normalize),
    "image-batch-norm": (normalizing(sdc.SpatialBatchNormalization, 3), IMAGES, normalize),
    "image-batch-norm-nhwc": (
        normalizing(sdc.SpatialBatchNormalization, 9, data_format="NHWC"),
        IMAGES,
        lambda *a: normalize(*a, axis=3),
    ),
    "volume-batch-norm": (normalizing(sdc.VolumetricBatchNormalization, 2), VOLUMES, normalize),
    "empty": (sdc.Sequential, (3,), lambda x: 1 * x),
}


def test_every_public_layer_has_a_record():
    public = {kind for kind in vars(sdc).values() if isinstance(kind, type) and issubclass(kind, sdc.Layer)}
    recorded = {type(layer) for make, _, _ in RECORDS.values() for layer in make()._members()}
    assert public - recorded == {sdc.Layer, sdc.TorchModule}  # The user supplies the code of these two.


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 2e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("name", RECORDS)
def test_agrees_with_pytorch(name, dtype, rtol, rng, tmp_path):
    make, shape, peer = RECORDS[name]
    layer = make()
    layer.set_weights([weight.astype(dtype) for weight in layer.get_weights()])
    layer.save(tmp_path / "model")
    layer, is_table = pickle.loads(pickle.dumps(sdc.load(tmp_path / "model"))), name.startswith("table")
    x = rng.integers(9, size=shape) if is_table else rng.standard_normal(shape).astype(dtype)
    x = np.asfortranarray(x)
    x.flags.writeable = False
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in [x, *layer.get_weights()]]
    expected = peer(leaves[0].long() if is_table else leaves[0], *leaves[1:])
    grad_output = rng.standard_normal(expected.shape).astype(dtype)
    wanted = torch.autograd.grad(expected, leaves, torch.tensor(grad_output).double(), materialize_grads=True)

    y = layer.forward(x)
    results = [y.copy()]
    y[...] = np.nan  # It belongs to the caller.
    layer.backward(x, grad_output)
    results += [layer.backward(x, grad_output), *(gradient / 2 for gradient in layer.get_gradients())]
    for mine, theirs in zip(results, [expected.detach(), *wanted], strict=True):
        assert (mine.dtype, mine.shape, np.shares_memory(mine, grad_output)) == (dtype, theirs.shape, False)
        np.testing.assert_allclose(mine, theirs, rtol, rtol * theirs.abs().max().item())
    layer.zero_grad_parameters()
    assert not any(gradient.any() for gradient in layer.get_gradients())


@pytest.mark.parametrize("name", [name for name, (make, _, _) in RECORDS.items() if make().get_weights()])
def test_nan_whose_gradient_is_0_reaches_no_weight(name):
    """Padding may hold NaN. Ids cannot, so an embedding gets ordinary ones."""
    make, shape, _ = RECORDS[name]
    layer, x = make(), np.ones(shape) if name.startswith("table") else np.full(shape, np.nan)
    layer.backward(x, np.zeros_like(layer.forward(x)))
    assert not any(gradient.any() for gradient in layer.get_gradients())


@pytest.mark.parametrize(
    "name", [name for name, (_, shape, _) in RECORDS.items() if len(shape) >= 3 or name in ("relu", "table")]
)
def test_no_samples(name):
    make, shape, _ = RECORDS[name]
    layer, x = make(), np.ones((0, *shape[1:]))
    y = layer.forward(x)
    assert (len(y), y.shape[1:]) == (0, make().forward(np.ones(shape)).shape[1:])
    assert layer.backward(x, y).shape == x.shape
