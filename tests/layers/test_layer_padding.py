"""Padding changes no output and no gradient of a model."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from models import branches, chain

import sparkdl_criteria as sdc


@given(st.lists(st.integers(0, 6), min_size=1, max_size=4), st.integers(0, 3), st.integers(0, 3))
def test_padded_ids_give_what_each_sequence_gives_alone(lengths, before, after):
    windows = (sdc.TemporalConvolution(3, 3, size, same_length=True) for size in (3, 4))
    model = chain(sdc.LookupTable(9, 3, mask_zero=True), next(windows), sdc.Tanh(), next(windows)).reset(seed=1)
    ids = sdc.Sequences(np.random.default_rng(0).integers(1, 10, sum(lengths)), lengths)
    alone = []
    for sequence in ids:
        alone.append(model.forward(sequence[None])[0])
        model.backward(sequence[None], np.ones((1, len(sequence), 3)))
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


def test_padding_changes_nothing_through_branches():
    windows = [sdc.TemporalConvolution(2, 2, size, same_length=True) for size in (3, 5)]
    model = chain(sdc.LookupTable(9, 2, mask_zero=True), branches(sdc.ConcatTable, *windows), sdc.JoinTable(-1))
    model.add(sdc.TemporalConvolution(4, 1, 3, same_length=True))
    np.testing.assert_allclose(model.forward([[4, 7, 0, 0]])[:, :2], model.forward([[4, 7]]), atol=1e-6)


def test_nan_in_padded_features_reaches_no_gradient():
    model = chain(sdc.Linear(2, 3), sdc.Tanh(), sdc.Linear(3, 2), sdc.LogSoftMax())
    criterion, gradients = sdc.TimeDistributedMaskCriterion(sdc.ClassNLLCriterion()), []
    for padding in (0.0, np.nan):
        x = np.array([[[1.0, 2.0], [padding, padding]]])
        model.zero_grad_parameters()
        model.backward(x, criterion.backward(model.forward(x), [[1, 0]]))
        gradients.append(np.concatenate([grad.ravel() for grad in model.get_gradients()]))
    np.testing.assert_allclose(*gradients, rtol=1e-6, equal_nan=False)
