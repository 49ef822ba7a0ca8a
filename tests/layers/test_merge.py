"""Layers that make one array of a table."""

import itertools

import numpy as np
import pytest
from layer_helpers import after_forward
from models import branches

import sparkdl_criteria as sdc


def test_members_of_a_table_belong_to_the_caller_and_keep_their_types():
    x = [np.ones(2, np.float32), np.ones(2), np.ones(2)]
    back = after_forward(sdc.CAddTable(), x).backward(x, grad_output := np.ones(2))
    assert [member.dtype for member in back] == [member.dtype for member in x]
    arrays = [*x, grad_output, *back, *branches(sdc.ConcatTable, sdc.Identity(), sdc.Identity()).forward(x[0])]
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
    assert [sequence.tolist() for sequence in y] == [[1, 2, 4], [5], [3, 6]]
    first, second = layer.backward(x, y)
    assert (first.values.tolist(), second.tolist()) == ([1, 2, 3], [[4], [5], [6]])


@pytest.mark.parametrize("kind", [sdc.CMulTable, sdc.CSubTable, sdc.DotProduct, sdc.CosineDistance])
def test_sequences_are_merged_step_by_step_also_with_an_array(kind, rng):
    layer, (a, b) = kind(), rng.standard_normal((2, 6, 3))
    expected = layer.forward([a, b])
    grads = layer.backward([a, b], expected)
    for x in ([sdc.Sequences(each, [4, 0, 2]) for each in (a, b)], [sdc.Sequences(a, [3, 3]), b.reshape(2, 3, 3)]):
        y = layer.forward(x)
        np.testing.assert_equal([y.values, y.lengths], [expected, x[0].lengths])
        first, second = layer.backward(x, y)
        assert type(second) is type(x[1])
        np.testing.assert_equal([first.values, np.concatenate(list(second))], grads)


def test_products_of_vectors_and_of_zeros():
    assert sdc.DotProduct().forward([[1, 2], [3, 4]]).tolist() == [11]
    layer, x = sdc.CosineDistance(), [np.zeros((1, 2)), np.ones((1, 2))]
    assert layer.forward(x).tolist() == [0]
    assert np.isfinite(layer.backward(x, [1.0])).all()
    layer, x = sdc.CMulTable(), [np.array([0.0, 0.0]), np.array([3.0, np.nan])]
    np.testing.assert_equal(layer.forward(x), [0, np.nan])
    np.testing.assert_equal(layer.backward(x, [1.0, 0.0]), [[3, 0], [0, 0]])


def test_a_selected_member_may_be_a_table_and_the_others_get_zeros():
    layer, x = sdc.SelectTable(2), [np.array([7, 8]), [np.ones(1), sdc.Sequences([2.0], [1, 0])]]
    ids, (first, second) = layer.backward(x, layer.forward(x))
    assert (ids.tolist(), first.tolist(), second.values.tolist()) == ([0, 0], [1], [2])
