"""`SparseLinear` and `LookupTableSparse` against PyTorch, on dense copies of their input."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import branches, chain
from scipy import sparse

import sparkdl_criteria as sdc


def matrix(rng, rows, size, density):
    return rng.standard_normal((rows, size)) * (rng.random((rows, size)) < density)


def in_float64(layer):
    layer.set_weights([weight.astype(np.float64) for weight in layer.get_weights()])
    return layer


@given(
    st.sampled_from([sdc.Linear, sdc.SparseLinear]),
    st.sampled_from([0, 1, 7, 300]),
    st.sampled_from([1, 19, 2000]),
    st.sampled_from([1, 3, 70]),
    st.sampled_from([0, 0.01, 1]),
)
def test_a_sparse_product_equals_the_dense_one(kind, rows, size, outputs, density):
    rng = np.random.default_rng(0)
    layer, x, grad = in_float64(kind(size, outputs)), matrix(rng, rows, size, density), rng.normal(size=(rows, outputs))
    np.testing.assert_allclose(
        layer.forward(stored := sparse.csr_matrix(x)), x @ layer.weight.T + layer.bias, atol=1e-12
    )
    assert [layer.backward(stored, grad) for _ in range(2)] == [None, None]
    for found, expected in zip(layer.get_gradients(), (grad.T @ x, grad.sum(axis=0)), strict=True):
        np.testing.assert_allclose(found, 2 * expected, atol=1e-11)


@pytest.mark.parametrize("optimizer", [sdc.SGD(0.1, 0, 0.1), sdc.Adagrad(0.1)], ids=repr)
@pytest.mark.parametrize("regularizer", [None, sdc.L1L2Regularizer(0.1, 0.2)], ids=repr)
def test_steps_equal_those_of_a_dense_layer(optimizer, regularizer, rng):
    dense = in_float64(sdc.Linear(50, 3, wRegularizer=regularizer))
    layer = sdc.SparseLinear(50, 3, wRegularizer=regularizer, init_weight=dense.weight, init_bias=dense.bias)
    for form in (sparse.coo_array, np.asarray, sparse.csc_matrix):
        x = matrix(rng, 4, 50, 0.1)
        for model, input in ((dense, x), (layer, form(x))):
            model.zero_grad_parameters()
            model.backward(input, model.forward(input))
            sdc.clip_gradient_norm(model, 0.5)
            optimizer.step(model)
    np.testing.assert_allclose(layer.weight, dense.weight, rtol=1e-10)


def test_only_the_columns_of_a_batch_move():
    layer, optimizer = sdc.SparseLinear(4, 2), sdc.Adam(0.1)
    for row in ([1.0, 2, 0, 0], [0.0, 1, 0, 1], [0.0, 0, 0, 0]):
        before, x = layer.weight.copy(), sparse.csr_matrix([row])
        layer.zero_grad_parameters()
        layer.backward(x, np.ones_like(layer.forward(x)))
        optimizer.step(layer)
        assert ((layer.weight != before) == np.array(row, bool)).all()


def test_repeated_indices_add_up_and_nan_without_a_gradient_reaches_no_weight():
    x = sparse.csr_matrix(([1.0, 2, np.nan], [1, 1, 0], [0, 2, 3]), (2, 3))
    layer = sdc.SparseLinear(3, 1, False, init_weight=[[1, 10, 100]])
    np.testing.assert_equal(layer.forward(x), [[30], [np.nan]])
    layer.backward(x, [[1], [0]])
    assert layer.grad_weight.tolist() == [[0, 3, 0]]


def bag_in_pytorch(table, ids, weights, combiner, max_norm):
    vectors = table[ids - 1]
    if max_norm > 0:
        vectors = vectors * (max_norm / vectors.norm(dim=1, keepdim=True)).clamp(max=1)
    divisor = {"sum": 1, "mean": weights.sum(), "sqrtn": weights.norm()}[combiner]
    return weights @ vectors / (divisor if len(ids) else 1)


@given(
    st.lists(st.lists(st.integers(1, 6), max_size=5), min_size=1, max_size=5),
    st.sampled_from(["sum", "mean", "sqrtn"]),
    st.sampled_from([-1, 4.0]),
    st.booleans(),
)
def test_bags_agree_with_pytorch_padded_or_not(bags, combiner, max_norm, padded):
    rng, layer = np.random.default_rng(0), in_float64(sdc.LookupTableSparse(6, 17, combiner, max_norm, mask_zero=True))
    ids = sdc.Sequences.from_list(bags)
    weights, grad = sdc.Sequences(rng.uniform(0.5, 2, len(ids.values)), ids.lengths), rng.normal(size=(len(bags), 17))
    table, factors = (torch.tensor(array, requires_grad=True) for array in (layer.weight, weights.values))
    parts = zip(bags, factors.split(ids.lengths.tolist()), strict=True)
    expected = torch.stack([bag_in_pytorch(table, torch.tensor(b).long(), w, combiner, max_norm) for b, w in parts])
    expected.backward(torch.tensor(grad))

    x = [ids.to_padded(), weights.to_padded(np.nan)] if padded else [ids, weights]
    np.testing.assert_allclose(layer.forward(x), expected.detach(), atol=1e-12)
    found = layer.backward(x, grad)[1]
    wanted = sdc.Sequences(factors.grad.numpy(), ids.lengths).to_padded()
    np.testing.assert_allclose(found if padded else found.to_padded(), wanted, atol=1e-11)
    np.testing.assert_allclose(layer.get_gradients()[0], table.grad, atol=1e-11)


def test_a_sparse_vector_is_a_weighted_bag(rng):
    x, layer = matrix(rng, 5, 30, 0.2), in_float64(sdc.LookupTableSparse(30, 4))
    np.testing.assert_allclose(layer.forward(sparse.csr_array(x)), x @ layer.weight, atol=1e-12)
    np.testing.assert_allclose(layer.forward([2, 2, 5]), 2 * layer.weight[1] + layer.weight[4])
    mean = sdc.LookupTableSparse(30, 4, "mean")
    assert not mean.forward([np.array([[1, 2]]), np.array([[1.0, -1.0]])]).any()


def test_sparse_and_dense_members_of_a_table(rng):
    deep = chain(sdc.LookupTableSparse(30, 3, "sqrtn", 1.0), sdc.Linear(3, 2))
    model = chain(branches(sdc.ParallelTable, sdc.SparseLinear(30, 2), deep, sdc.Linear(4, 2)), sdc.CAddTable())
    x = [*[sparse.csr_matrix(matrix(rng, 5, 30, 0.2))] * 2, rng.normal(size=(5, 4))]
    assert sdc.check_gradient(model, x) < 1e-6
    assert [grad is None for grad in model.backward(x, model.forward(x))] == [True, True, False]


def test_backward_refuses_a_matrix_of_another_width():
    layer = sdc.SparseLinear(3, 1)
    y = layer.forward(sparse.eye(1, 3))
    with pytest.raises(ValueError, match=r"input has shape \(1, 1000\), expected \(1, 3\)"):
        layer.backward(sparse.eye(1, 1000, 999), y)


def out_of_range():
    x = sparse.csr_matrix(np.eye(3))
    x.indices[2] = 7
    return x


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (sdc.SparseLinear(3, 1), out_of_range(), r"input\[2\] is a vector with the index 7, expected indices in 0..2"),
        (sdc.SparseLinear(4, 1), sparse.eye(3), r"shape \(3, 3\), expected a last axis of 4"),
        (sdc.LookupTableSparse(2, 1), sparse.eye(3), r"shape \(3, 3\), expected vectors of size 2"),
        (sdc.LookupTableSparse(2, 1), [[1, 3]], r"input\[0, 1\] is 3, expected an id in 1..2"),
        (sdc.LookupTableSparse(2, 1), [[1, 0]], "pass mask_zero=True"),
        (sdc.LookupTableSparse(2, 1), [np.ones((1, 2)), np.ones((1, 3))], "ids and weights of one shape"),
        (sdc.LookupTableSparse(2, 1), np.ones((1, 2, 2)), "TimeDistributed"),
        (sdc.SparseLinear(3, 1), [sparse.eye(1, 3)] * 2, "scipy.sparse.vstack"),
        (sdc.SparseLinear(3, 1), sparse.coo_array(np.ones((2, 2, 3))), r"shape \(2, 2, 3\), expected \[batch, feat"),
        (chain(sdc.LookupTable(3, 1, mask_zero=True)), sparse.eye(3).tocsr() * 0, "^LookupTable: input is a sparse"),
        (chain(sdc.ReLU(), sdc.Linear(3, 1)), sparse.eye(3), r"^ReLU: input is a sparse matrix.*toarray"),
    ],
)
def test_bad_input(layer, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        layer.forward(x)
