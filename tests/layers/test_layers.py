"""Layers against PyTorch, and their independence of padding and of the rest of the batch."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import branches, chain
from torch import nn
from torch.nn import functional as F

import sparkdl_criteria as sdc


def convolve(x, weight, bias, **options):
    return F.conv1d(x.mT, weight.unflatten(1, (-1, x.shape[-1])).mT, bias, **options).mT


def twice():
    block = chain(sdc.Linear(4, 4, False), sdc.Tanh())
    return chain(block, block)


def unpooled(pool, unpooling):
    return chain(pool, sdc.Tanh(), unpooling(pool))


def unpool_with_pytorch(x, rank):
    y, indices = getattr(F, f"max_pool{rank}d")(x, 2, return_indices=True)
    return getattr(F, f"max_unpool{rank}d")(y.tanh(), indices, 2, output_size=x.shape[-rank:])


def recur(function, states, x, *weights):
    ways = len(weights) // 4
    zeros = [x.new_zeros(ways, len(x), weights[1].shape[1])] * states
    return function(x, zeros if states > 1 else zeros[0], weights, True, 1, 0.0, False, ways == 2, True)[0]


IMAGES, VOLUMES = (2, 3, 7, 9), (2, 2, 5, 6, 7)
#: For each: how to make it, the shape of an input (ids if it is a table), and the same function in PyTorch.
RECORDS = {
    "linear": (lambda: sdc.Linear(4, 3), (2, 5, 4), F.linear),
    "linear-vector": (lambda: sdc.Linear(4, 3, False), (4,), F.linear),
    "convolution": (lambda: sdc.TemporalConvolution(4, 3, 3, 2), (2, 8, 4), lambda *a: convolve(*a, stride=2)),
    "convolution-unbatched": (lambda: sdc.TemporalConvolution(4, 3, 2), (5, 4), convolve),
    "convolution-blocks": (
        lambda: sdc.TemporalConvolution(300, 2, 5, same_length=True),
        (7, 99, 300),
        lambda *a: convolve(*a, padding="same"),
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
    "log-softmax": (sdc.LogSoftMax, (90, 100, 37), lambda x: F.log_softmax(x, -1)),
    "dropout-off": (lambda: sdc.Dropout(0.25, scale=False).evaluate(), (3, 4), lambda x: 0.75 * x),
    "table": (lambda: sdc.LookupTable(9, 40, index_base=0), (99, 101), F.embedding),
    "time": (lambda: sdc.TimeDistributed(sdc.Linear(4, 3)), (2, 5, 4), F.linear),
    "shared": (twice, (3, 4), lambda x, w: F.linear(F.linear(x, w).tanh(), w).tanh()),
    "mean-over-time": (lambda: sdc.Mean(2), (2, 5, 4), lambda x: x.mean(1)),
    "mean-of-features": (lambda: sdc.Mean(2, 2, False), (2, 5, 4), lambda x: x.mean(2, keepdim=True)),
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
    "empty": (sdc.Sequential, (3,), lambda x: 1 * x),
}


def test_every_public_layer_has_a_record():
    public = {kind for kind in vars(sdc).values() if isinstance(kind, type) and issubclass(kind, sdc.Layer)}
    assert public - {type(layer) for make, _, _ in RECORDS.values() for layer in make()._members()} == {sdc.Layer}


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 2e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("name", RECORDS)
def test_agrees_with_pytorch(name, dtype, rtol, rng, tmp_path):
    make, shape, peer = RECORDS[name]
    layer = make()
    layer.set_weights([weight.astype(dtype) for weight in layer.get_weights()])
    layer.save(tmp_path / "model")
    layer, is_table = pickle.loads(pickle.dumps(sdc.load(tmp_path / "model"))), name == "table"
    x = rng.integers(9, size=shape) if is_table else rng.standard_normal(shape).astype(dtype)
    x = np.asfortranarray(x)
    x.flags.writeable = False
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in [x, *layer.get_weights()]]
    expected = peer(leaves[0].long() if is_table else leaves[0], *leaves[1:])
    slopes = rng.standard_normal(expected.shape).astype(dtype)
    wanted = torch.autograd.grad(expected, leaves, torch.tensor(slopes).double(), materialize_grads=True)

    y = layer.forward(x)
    results = [y.copy()]
    y[...] = np.nan  # It belongs to the caller.
    layer.backward(x, slopes)
    results += [layer.backward(x, slopes), *(gradient / 2 for gradient in layer.get_gradients())]
    for mine, theirs in zip(results, [expected.detach(), *wanted], strict=True):
        assert (mine.dtype, mine.shape, np.shares_memory(mine, slopes)) == (dtype, theirs.shape, False)
        np.testing.assert_allclose(mine, theirs, rtol, rtol * theirs.abs().max().item())
    layer.zero_grad_parameters()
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


@pytest.mark.parametrize(("layer", "peer"), [(sdc.ReLU(), F.relu), (sdc.Tanh(), F.tanh), (sdc.Sigmoid(), F.sigmoid)])
def test_activations_at_the_extremes(layer, peer):
    x = np.array([np.nan, np.inf, -np.inf, 0, 1e30, -1e30, 1e-30], np.float32)
    np.testing.assert_allclose(layer.forward(x), peer(torch.tensor(x)), rtol=1e-6)
    assert np.isfinite(layer.backward(x, np.ones(7))[1:]).all()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.integers(1, 6), st.sampled_from([0, 1, 2, 7]))
def test_convolution_treats_each_sequence_alone(lengths, window, stride):
    rng = np.random.default_rng(0)
    layer = sdc.TemporalConvolution(2, 3, window, stride or 1, same_length=not stride)
    x = sdc.Sequences(rng.standard_normal((sum(lengths), 2)), lengths)
    y = layer.forward(x)
    back = layer.backward(x, y)
    weights = [torch.tensor(weight).double() for weight in layer.get_weights()]
    for own, output, gradient in zip(x, y, back, strict=True):
        if len(own) < (window if stride else 1):
            assert (len(output), gradient.any()) == (0, False)
            continue
        tensor = torch.tensor(own, requires_grad=True)
        expected = convolve(tensor, *weights, **{"stride": stride} if stride else {"padding": "same"})
        np.testing.assert_allclose(output, expected.detach(), atol=1e-12)
        np.testing.assert_allclose(gradient, torch.autograd.grad(expected, tensor, expected)[0], atol=1e-12)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=4), st.integers(0, 3), st.integers(0, 3))
def test_padded_ids_give_what_each_sequence_gives_alone(lengths, before, after):
    windows = (sdc.TemporalConvolution(3, 3, size, same_length=True) for size in (3, 4))
    model = chain(sdc.LookupTable(9, 3, mask_zero=True), next(windows), sdc.Tanh(), next(windows)).reset(seed=1)
    ids = sdc.Sequences(np.random.default_rng(0).integers(1, 10, sum(lengths)), lengths)
    alone = []
    for own in ids:
        alone.append(model.forward(own[None])[0])
        model.backward(own[None], np.ones((1, len(own), 3)))
    expected = model.get_gradients()
    model.zero_grad_parameters()
    padded = np.pad(ids.to_padded(), ((0, 0), (before, after)))
    y = model.forward(padded)
    model.backward(padded, np.ones(y.shape))
    np.testing.assert_allclose(y[padded > 0], np.concatenate(alone), atol=1e-6)
    assert not y[padded == 0].any()
    np.testing.assert_allclose(model.forward(padded[0]), y[0], atol=1e-6)
    for mine, theirs in zip(model.get_gradients(), expected, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)


def test_a_convolution_that_does_not_propagate_back():
    model, x = chain(sdc.Linear(2, 2), sdc.TemporalConvolution(2, 1, 2, 1, False)), np.ones((1, 3, 2))
    assert not model.backward(x, model.forward(x)).any()
    assert [gradient.any() for gradient in model.get_gradients()] == [False, False, True, True]


def test_dropout():
    layer, x = sdc.Dropout(0.3), np.ones((400, 1000), np.float32)
    y = layer.forward(x)
    assert np.unique(y).tolist() == [0, np.float32(1 / 0.7)]
    for kept in (y > 0, (y[1:] > 0)[y[:-1] > 0], (y[:, 1:] > 0)[y[:, :-1] > 0]):
        assert kept.mean() == pytest.approx(0.7, abs=0.004)
    np.testing.assert_array_equal(layer.backward(x, x), y)
    assert (layer.forward(x) != y).any()
    np.testing.assert_array_equal(chain(layer).evaluate().forward(x), x)


def test_a_table_gradient_holds_the_touched_rows_alone():
    table, ids = sdc.LookupTable(1_000_000, 2), np.array([7, 1_000_000, 7])
    table.backward(ids, np.ones_like(table.forward(ids)))
    assert (table.grad_weight.rows.tolist(), table.grad_weight.values.tolist()) == ([6, 999_999], [[2, 2], [1, 1]])


def test_a_table_gradient_does_not_depend_on_the_threads(rng):
    ids, slopes, gradients = rng.integers(1, 500, 20_000), rng.standard_normal((20_000, 32)), []
    for threads in (1, 2, 3):
        sdc.set_num_threads(threads)
        table = sdc.LookupTable(500, 32)
        table.forward(ids)
        table.backward(ids, slopes)
        gradients.append(np.asarray(table.grad_weight).tobytes())
    assert len(set(gradients)) == 1


def test_a_table_scales_and_regularises_each_backward_pass(tmp_path):
    weight = [[1.0, -2.0], [3.0, 0.0], [5.0, 5.0]]
    sdc.LookupTable(3, 2, 3, np.inf, 2, True, sdc.L1L2Regularizer(1, 10), scale_w=0.5, init_weight=weight).save(
        tmp_path / "t"
    )
    table, ids = sdc.load(tmp_path / "t"), [[1, 3], [1, 3]]
    table.forward(ids)
    for passes in (1, 2):
        table.backward(ids, np.full((2, 2, 2), 4))
        np.testing.assert_array_equal(table.grad_weight, passes * 0.5 * np.array([[4 + 11, 4 - 21], [31, 0], [0, 0]]))


def test_a_shared_layer_is_counted_and_regularised_once():
    table = sdc.LookupTable(2, 1, should_scale_grad_by_freq=True, init_weight=[[1.0], [1.0]])
    tower = chain(table, sdc.Linear(1, 1, False, sdc.L2Regularizer(100), init_weight=[[1.0]]))
    model, ids = branches(sdc.ParallelTable, tower, tower), [np.array([1, 1]), np.array([1, 2])]
    assert [own.tolist() for own in model.backward(ids, model.forward(ids))] == [[0, 0], [0, 0]]
    assert [own.ravel().tolist() for own in model.get_gradients()] == [[1, 1], [104]]


@pytest.mark.parametrize("norm_type", [0.5, 1, 3.7, np.inf])
def test_max_norm_shrinks_each_looked_up_row_once(norm_type, rng):
    weight, ids = rng.standard_normal((9, 5)), np.array([[2, 7, 2], [0, 2, 7]])
    table, theirs = (
        sdc.LookupTable(9, 5, max_norm=0.9, norm_type=norm_type, index_base=0, init_weight=weight),
        torch.tensor(weight),
    )
    np.testing.assert_allclose(table.forward(ids), F.embedding(torch.tensor(ids), theirs, None, 0.9, norm_type))
    np.testing.assert_allclose(table.weight, theirs)


def test_members_of_a_table_belong_to_the_caller_and_keep_their_types():
    x = [np.ones(2, np.float32), np.ones(2), np.ones(2)]
    back = after_forward(sdc.CAddTable(), x).backward(x, slopes := np.ones(2))
    assert [own.dtype for own in back] == [own.dtype for own in x]
    arrays = [*x, slopes, *back, *branches(sdc.ConcatTable, sdc.Identity(), sdc.Identity()).forward(x[0])]
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))


@pytest.mark.parametrize(
    ("arguments", "shape", "axis"),
    [
        ((1, 0), (2, 3, 4), 0),
        ((2, -1), (2, 3, 4), 1),
        ((1, 2), (2, 3, 4), 1),
        ((1, 2), (3, 4), 0),
        ((-1, 2), (2, 3, 4), 2),
    ],
)
def test_the_axis_of_a_join(arguments, shape, axis, rng):
    layer, x = sdc.JoinTable(*arguments), [rng.standard_normal(shape), rng.standard_normal(shape)]
    np.testing.assert_array_equal(y := layer.forward(x), np.concatenate(x, axis))
    np.testing.assert_equal(layer.backward(x, y), x)


def test_sequences_are_joined_one_by_one():
    layer, x = sdc.JoinTable(1, 1), [sdc.Sequences([1.0, 2.0, 3.0], [2, 0, 1]), np.array([[4.0], [5.0], [6.0]])]
    y = layer.forward(x)
    assert [own.tolist() for own in y] == [[1, 2, 4], [5], [3, 6]]
    first, second = layer.backward(x, y)
    assert (first.values.tolist(), second.tolist()) == ([1, 2, 3], [[4], [5], [6]])


def test_padding_changes_nothing_through_branches():
    windows = [sdc.TemporalConvolution(2, 2, size, same_length=True) for size in (3, 5)]
    model = chain(sdc.LookupTable(9, 2, mask_zero=True), branches(sdc.ConcatTable, *windows), sdc.JoinTable(-1))
    model.add(sdc.TemporalConvolution(4, 1, 3, same_length=True))
    np.testing.assert_allclose(model.forward([[4, 7, 0, 0]])[:, :2], model.forward([[4, 7]]), atol=1e-6)


@pytest.mark.parametrize(
    ("mode", "shape", "expected"),
    [
        (None, (6,), (2, 3)),
        (None, (3, 2), (2, 3)),
        (None, (1, 6), (1, 2, 3)),
        (False, (1, 6), (2, 3)),
        (True, (4, 6), (4, 2, 3)),
    ],
)
def test_reshape_finds_the_batch_as_bigdl_does(mode, shape, expected):
    assert sdc.Reshape((2, 3), mode).forward(np.ones(shape)).shape == expected


def test_refused_weights_change_nothing():
    layer = sdc.Linear(2, 3)
    before = layer.get_weights()
    with pytest.raises(ValueError, match=r"Linear: bias has shape \(2,\), expected \(3,\)"):
        layer.set_weights([np.ones((3, 2)), np.ones(2)])
    np.testing.assert_equal(layer.get_weights(), before)


def after_forward(layer, x):
    layer.forward(x)
    return layer


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sdc.LookupTable(12, 2).forward([3, 0]), r"^LookupTable: input\[1\] is 0, expected an id in 1\.\.12"),
        (lambda: sdc.LookupTable(12, 2).forward([[13]]), r"input\[0, 0\] is 13"),
        (lambda: sdc.LookupTable(12, 2).forward([1.5]), "is 1.5"),
        (lambda: sdc.LookupTable(12, 2).forward([np.nan]), "is nan"),
        (lambda: sdc.LookupTable(12, 2, index_base=0).forward([-1]), r"is -1, expected an id in 0\.\.11"),
        (lambda: chain(sdc.LookupTable(3, 2, mask_zero=True)).forward([[1, 0, 0], [0, 1, 4]]), r"input\[1, 2\] is 4"),
        (lambda: sdc.TimeDistributed(sdc.LookupTable(3, 2)).forward([[1, 1], [4, 1]]), r"input\[1, 0\] is 4"),
        (lambda: sdc.LookupTable(3, 2, mask_zero=True, index_base=0), "needs a padding_value"),
        (lambda: sdc.Linear(4, 2).forward(np.ones((2, 3))), r"\(2, 3\), expected a last axis of 4"),
        (lambda: sdc.Linear(3, 2).forward(sdc.Sequences([1, 2, 3], [1, 2])), r"\(2, time\)"),
        (lambda: sdc.Linear(0, 2), "input_size is 0"),
        (lambda: sdc.Linear(2, 2).backward(np.ones(2), np.ones(2)), "call forward"),
        (
            lambda: after_forward(sdc.ReLU(), np.ones(2)).backward(np.ones(2), np.ones(3)),
            r"grad_output has shape \(3,\)",
        ),
        (lambda: after_forward(sdc.ReLU(), np.ones(2)).backward(np.ones(3), np.ones(2)), r"input has shape \(3,\)"),
        (lambda: sdc.TemporalConvolution(2, 2, 3).forward(np.ones((1, 2, 2))), "at least 3 time steps"),
        (lambda: sdc.TemporalConvolution(2, 2, 3, 2, same_length=True), "stride_w is 2"),
        (lambda: sdc.Reshape([5]).forward(np.ones((2, 3))), r"\(2, 3\), expected 5 numbers per sample"),
        (lambda: sdc.CAddTable().forward([[1, 2], [[1], [2]]]), r"\[\(2,\), \(2, 1\)\], expected members of one shape"),
        (lambda: sdc.CAddTable().forward(np.ones((2, 2))), "one array, expected a list of arrays"),
        (lambda: sdc.JoinTable(1).forward([np.ones((1, 2)), np.ones((1, 3))]), "differ only in dimension 1"),
        (lambda: sdc.JoinTable(3).forward([np.ones((1, 2))]), "have a dimension 3"),
        (lambda: sdc.JoinTable(0), "counted from 1"),
        (lambda: sdc.TimeDistributed(sdc.JoinTable(1)).forward([np.ones((1, 2, 3))]), "pass n_input_dims=1"),
        (lambda: sdc.ConcatTable().forward([1]), "no layers"),
        (lambda: branches(sdc.ParallelTable, sdc.ReLU()).forward([[1], [2]]), "a table of 2, expected .* each of 1"),
        (
            lambda: branches(sdc.ParallelTable, sdc.ReLU(), sdc.LookupTable(2, 1)).forward([[1], [1, 3]]),
            r"input\[1\]\[1\] is 3",
        ),
        (lambda: chain(branches(sdc.ConcatTable, sdc.ReLU()), sdc.ReLU()).forward([1]), "^ReLU: input is a table of 1"),
        (lambda: sdc.L2Regularizer(-1), "l2 is -1"),
        (lambda: sdc.Dropout(1), r"init_p is 1, expected a number in \[0, 1\)"),
        (lambda: sdc.Sequential().add(sdc.ReLU), "expected an instance"),
        (lambda: (model := sdc.Sequential()).add(sdc.TimeDistributed(model)), "cannot hold itself"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_nan_in_padded_features_reaches_no_gradient():
    model = chain(sdc.Linear(2, 3), sdc.Tanh(), sdc.Linear(3, 2), sdc.LogSoftMax())
    criterion, gradients = sdc.TimeDistributedMaskCriterion(sdc.ClassNLLCriterion()), []
    for padding in (0.0, np.nan):
        x = np.array([[[1.0, 2.0], [padding, padding]]])
        model.zero_grad_parameters()
        model.backward(x, criterion.backward(model.forward(x), [[1, 0]]))
        gradients.append(np.concatenate([own.ravel() for own in model.get_gradients()]))
    np.testing.assert_allclose(*gradients, rtol=1e-6, equal_nan=False)
