"""Recurrent layers against PyTorch's packed sequences."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import chain
from torch.nn.utils import rnn

import sparkdl_criteria as sdc

CELLS = pytest.mark.parametrize("cell", ["LSTM", "GRU"])


def both_ways(cell, inputs, hidden, dtype=np.float64, merge=None, **options):
    layer = sdc.BiRecurrent(merge or sdc.JoinTable(3, 3)).add(getattr(sdc, cell)(inputs, hidden, **options))
    layer.set_weights([weight.astype(dtype) for weight in layer.reset(seed=1).get_weights()])
    return layer


def passes(layer, x, grad_output):
    layer.zero_grad_parameters()
    return [layer.forward(x).values, layer.backward(x, grad_output).values, *layer.get_gradients()]


def assert_agrees_with_pytorch(cell, lengths, inputs, hidden, dtype, rtol):
    rng, layer = np.random.default_rng(0), both_ways(cell, inputs, hidden, dtype)
    x, grad_output = (
        sdc.Sequences(rng.standard_normal((sum(lengths), n), dtype), lengths) for n in (inputs, 2 * hidden)
    )
    peer = getattr(torch.nn, cell)(inputs, hidden, bidirectional=True, dtype=torch.float64)
    peer.load_state_dict(dict(zip(peer.state_dict(), map(torch.tensor, layer.get_weights()), strict=True)))
    values, filled = torch.tensor(x.values, dtype=torch.float64, requires_grad=True), list(filter(None, lengths))
    y = torch.cat(rnn.unpack_sequence(peer(rnn.pack_sequence(values.split(filled), enforce_sorted=False))[0]))
    gradients = torch.autograd.grad(y, [values, *peer.parameters()], torch.tensor(grad_output.values).double())
    for mine, theirs in zip(passes(layer, x, grad_output), [y.detach(), *gradients], strict=True):
        assert mine.dtype == dtype
        np.testing.assert_allclose(mine, theirs, rtol, rtol * theirs.abs().max().item())


@CELLS
@given(st.lists(st.integers(0, 9), min_size=1, max_size=9).filter(any), st.integers(1, 5), st.integers(1, 40))
def test_any_lengths_and_sizes(cell, lengths, inputs, hidden):
    assert_agrees_with_pytorch(cell, lengths, inputs, hidden, np.float64, 1e-12)


@CELLS
@pytest.mark.parametrize(("count", "longest", "hidden"), [(150, 20, 64), (7, 9, 301), (2, 900, 17)])
def test_many_wide_and_long_sequences_in_float32(cell, count, longest, hidden, rng):
    assert_agrees_with_pytorch(cell, rng.integers(1, longest, count).tolist(), 11, hidden, np.float32, 2e-5)


@CELLS
def test_threads_change_no_bit_of_the_output(cell, rng):
    lengths, layer = rng.integers(0, 30, 130), both_ways(cell, 1, 70, np.float32)
    x, outputs = sdc.Sequences(rng.standard_normal((lengths.sum(), 1), np.float32), lengths), []
    for count in (1, 2, 5):
        sdc.set_num_threads(count)
        outputs.append(layer.forward(x).values)
    np.testing.assert_equal(outputs[1:], outputs[:-1])


@CELLS
def test_padded_ids_start_the_backward_direction_at_their_true_end(cell):
    model = chain(sdc.LookupTable(9, 3, mask_zero=True), both_ways(cell, 3, 4))
    y = model.forward([[4, 7, 2, 0, 0], [0, 0, 0, 5, 1]])
    np.testing.assert_allclose(y[0, :3], model.forward([4, 7, 2]), atol=1e-6)
    np.testing.assert_allclose(y[1, 3:], model.forward([5, 1]), atol=1e-6)
    assert not y[0, 3:].any()


@CELLS
def test_nan_after_the_end_reaches_no_gradient(cell, rng):
    layer, lengths = sdc.Recurrent().add(getattr(sdc, cell)(3, 5)), [4, 1, 0]
    x, grad_output = (sdc.Sequences(rng.standard_normal((5, size)), lengths) for size in (3, 5))
    _, back, *expected = passes(layer, x, grad_output)
    layer.zero_grad_parameters()
    layer.forward(padded := x.to_padded(np.nan))
    np.testing.assert_allclose(
        layer.backward(padded, grad_output.to_padded()), sdc.Sequences(back, lengths).to_padded()
    )
    for mine, theirs in zip(layer.get_gradients(), expected, strict=True):
        np.testing.assert_allclose(mine, theirs, 1e-6, equal_nan=False)


@CELLS
def test_saturated_gates_stay_finite_and_nan_spreads_forwards(cell):
    layer, x = getattr(sdc, cell)(1, 3), np.array([[1e30], [-1e30], [0], [np.nan], [0]], np.float32)
    assert np.isnan(layer.forward(x)).any(axis=1).tolist() == [False, False, False, True, True]
    assert np.isfinite(layer.backward(x[:3], layer.forward(x[:3]))).all()


@CELLS
def test_dropout_keeps_its_mask_along_a_sequence_and_has_the_right_gradient(cell, rng):
    layer, lengths = both_ways(cell, 6, 5, p=0.5), [4, 2, 3]
    x, grad_output = (sdc.Sequences(rng.standard_normal((9, size)), lengths) for size in (6, 10))

    def loss():
        np.random.seed(3)
        return (layer.forward(x).values * grad_output.values).sum()

    np.random.seed(3)
    y, back, *gradients = passes(layer, x, grad_output)
    dropped = back[:4] == 0
    assert dropped.any()
    assert (dropped == dropped[0]).all()
    weights, nudges = layer.get_weights(), [rng.standard_normal(grad.shape) for grad in gradients]
    losses = []
    for size in (1e-6, -1e-6, 0):
        layer.set_weights([weight + size * nudge for weight, nudge in zip(weights, nudges, strict=True)])
        losses.append(loss())
    assert sum(map(np.vdot, gradients, nudges)) == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-6)
    plain = both_ways(cell, 6, 5).forward(x).values
    assert not np.allclose(y, plain)
    np.testing.assert_equal(layer.evaluate().forward(x).values, plain)


def test_the_second_cell_and_the_merge_are_the_users(rng, tmp_path):
    first, second, x = sdc.LSTM(3, 2), sdc.GRU(3, 2), rng.standard_normal((5, 3))
    sdc.BiRecurrent(chain(sdc.JoinTable(3, 3), sdc.Tanh())).add(first).add(second).save(tmp_path / "model")
    both = first.forward(x), second.forward(x[::-1])[::-1]
    np.testing.assert_allclose(sdc.load(tmp_path / "model").forward(x), np.tanh(np.hstack(both)))
    np.testing.assert_allclose(sdc.BiRecurrent().add(first).add(second).forward(x), sum(both))
    assert len(sdc.BiRecurrent().add(first).add(first).get_weights()) == 4


def test_each_regularizer_has_its_own_arrays():
    layer = sdc.GRU(2, 3, 0, sdc.Tanh(), "sigmoid", *map(sdc.L2Regularizer, (1, 2, 3)))
    layer.backward(x := np.ones((4, 2)), 0 * layer.forward(x))
    for gradient, weight, factor in zip(layer.get_gradients(), layer.get_weights(), (1, 2, 3, 3), strict=True):
        np.testing.assert_allclose(gradient, factor * weight, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sdc.LSTM(3, 0), "^LSTM: hidden_size is 0"),
        (lambda: sdc.GRU(3, 2, 1.0), "^GRU: p is 1"),
        (lambda: sdc.LSTM(3, 2, activation=sdc.ReLU()), r"activation is ReLU\(\), but only Tanh\(\) is built in"),
        (lambda: sdc.LSTM(3, 2, init_weight_hh=np.ones((8, 3))), r"weight_hh has shape \(8, 3\), expected \(8, 2\)"),
        (lambda: sdc.GRU(3, 2).forward(np.ones((2, 5, 4))), r"shape \(2, 5, 4\), expected \[batch, time, 3\]"),
        (lambda: sdc.Recurrent().forward(np.ones((2, 5, 4))), "^Recurrent: there is no cell; call add"),
        (lambda: sdc.Recurrent().add(sdc.Linear(2, 2)), "model is Linear, expected LSTM or GRU"),
        (lambda: sdc.Recurrent().add(sdc.GRU(2, 2)).add(sdc.GRU(2, 2)), "to stack cells, use a Sequential"),
        (lambda: both_ways("GRU", 2, 2).add(sdc.GRU(2, 2)).add(sdc.GRU(2, 2)), "no room for another cell"),
        (lambda: sdc.BiRecurrent(sdc.GRU(2, 2)), "expected a layer that takes a table"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
