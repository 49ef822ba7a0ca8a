"""LookupTable's sparse gradient and its options."""

import numpy as np
import pytest
import torch
from models import branches, chain
from torch.nn import functional as F

import sparkdl_criteria as sdc


def test_a_table_gradient_holds_the_touched_rows_alone():
    table, ids = sdc.LookupTable(1_000_000, 2), np.array([7, 1_000_000, 7])
    table.backward(ids, np.ones_like(table.forward(ids)))
    assert (table.grad_weight.rows.tolist(), table.grad_weight.values.tolist()) == ([6, 999_999], [[2, 2], [1, 1]])


def test_a_table_gradient_does_not_depend_on_the_threads(rng):
    ids, grad_output, gradients = rng.integers(1, 500, 20_000), rng.standard_normal((20_000, 32)), []
    for threads in (1, 2, 3):
        sdc.set_num_threads(threads)
        table = sdc.LookupTable(500, 32)
        table.forward(ids)
        table.backward(ids, grad_output)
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
    assert [grad.tolist() for grad in model.backward(ids, model.forward(ids))] == [[0, 0], [0, 0]]
    assert [grad.ravel().tolist() for grad in model.get_gradients()] == [[1, 1], [104]]


@pytest.mark.parametrize("norm_type", [0.5, 1, 3.7, np.inf])
def test_max_norm_shrinks_each_looked_up_row_once(norm_type, rng):
    weight, ids = rng.standard_normal((9, 5)), np.array([[2, 7, 2], [0, 2, 7]])
    table, theirs = (
        sdc.LookupTable(9, 5, max_norm=0.9, norm_type=norm_type, index_base=0, init_weight=weight),
        torch.tensor(weight),
    )
    np.testing.assert_allclose(table.forward(ids), F.embedding(torch.tensor(ids), theirs, None, 0.9, norm_type))
    np.testing.assert_allclose(table.weight, theirs)
