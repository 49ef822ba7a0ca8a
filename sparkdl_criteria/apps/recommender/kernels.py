"""The loops of the recommender's network. They read the embeddings in place, so no looked-up row is copied.

A row of either table is [factors, inputs of the hidden layer, bias]. The caller has checked all users and items.
"""

from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.backend.gemm import PANEL, gemm
from sparkdl_criteria.backend.jit import helper, kernel
from sparkdl_criteria.backend.simd.intrinsics import as_type_of
from sparkdl_criteria.backend.simd.vectors import load, load_part, splat, store, store_part, sum_of, where, width
from sparkdl_criteria.core import hashing
from sparkdl_criteria.layers.row_gradient import fetch_row

#: The pairs that pass through the hidden layers together. Their activations stay in the cache.
BLOCK = 48
_random_bits = helper(hashing.draw)


class Pairs(NamedTuple):
    """Two tables, and for each pair its row in both."""

    user_table: np.ndarray
    item_table: np.ndarray
    users: np.ndarray
    items: np.ndarray


class Tower(NamedTuple):
    """What the hidden layers need for one pass. Matrix factorisation has none, so the arrays are then empty."""

    #: The second layer's weight, packed for `gemm` and flat.
    panels: np.ndarray
    #: Room for the output of the first layer, [BLOCK, its size].
    first: np.ndarray
    #: The output of the second layer before its ReLU, [pairs, its size].
    second: np.ndarray


class TowerGradient(NamedTuple):
    """The gradients of one block, and their sum."""

    #: Room for that of the first layer's output, [BLOCK, its size].
    first: np.ndarray
    #: Room for each pair's gradient at the active units of the second layer, [BLOCK, PANEL].
    second: np.ndarray
    #: Over all pairs, the sum of the outer products of that and the first layer's output, [first size, second size].
    products: np.ndarray


@kernel
def draw_negatives(keys: np.ndarray, pool: np.ndarray, items: np.ndarray) -> None:
    """Fill each row of `items`, from its second column on, with uniform draws from `pool`."""
    size, half = np.uint64(len(pool)), np.uint64(32)
    for row in range(len(keys)):
        for c in range(1, items.shape[1]):
            items[row, c] = pool[((_random_bits(keys[row], np.uint64(c)) >> half) * size) >> half]


@helper
def _dot(a: np.ndarray, b: np.ndarray, size: int) -> float:
    total, whole = splat(0, a), size - size % width(a)
    for at in range(0, whole, width(a)):
        total = total + load(a, at) * load(b, at)
    if whole < size:
        total = total + load_part(a, whole, size - whole, 0) * load_part(b, whole, size - whole, 0)
    return sum_of(total)


@helper
def _add_scaled(out: np.ndarray, factor: float, x: np.ndarray, size: int) -> None:
    whole = size - size % width(x)
    for at in range(0, whole, width(x)):
        store(out, at, load(out, at) + factor * load(x, at))
    if whole < size:
        rest = size - whole
        store_part(out, whole, rest, load_part(out, whole, rest, 0) + factor * load_part(x, whole, rest, 0))


@helper
def _relu(x: Any) -> Any:
    return where(x < 0, 0, x)


@helper
def _first_layer(user: np.ndarray, item: np.ndarray, out: np.ndarray) -> None:
    size, start = len(out), len(user) - len(out) - 1
    whole = size - size % width(out)
    for at in range(0, whole, width(out)):
        store(out, at, _relu(load(user, start + at) + load(item, start + at)))
    for at in range(whole, size):
        out[at] = _relu(user[start + at] + item[start + at])


@helper
def _last_layer(second: np.ndarray, weight: np.ndarray) -> float:
    total, size = splat(0, weight), len(weight)
    whole = size - size % width(weight)
    for at in range(0, whole, width(weight)):
        total = total + _relu(load(second, at)) * load(weight, at)
    if whole < size:
        total = total + _relu(load_part(second, whole, size - whole, 0)) * load_part(weight, whole, size - whole, 0)
    return sum_of(total)


@helper
def _where_active(second: np.ndarray, grad: float, out: np.ndarray) -> None:
    whole, zeros = len(second) - len(second) % width(out), splat(0, out)
    for at in range(0, whole, width(out)):
        store(out, at, where(load(second, at) > 0, grad, zeros))
    for at in range(whole, len(second)):
        out[at] = grad if second[at] > 0 else 0


@helper
def _first_layer_backward(first: np.ndarray, grad: np.ndarray, to_user: np.ndarray, to_item: np.ndarray) -> None:
    size, start = len(first), len(to_user) - len(first) - 1
    whole, zeros = size - size % width(first), splat(0, first)
    for at in range(0, whole, width(first)):
        passed = where(load(first, at) > 0, load(grad, at), zeros)
        store(to_user, start + at, load(to_user, start + at) + passed)
        store(to_item, start + at, load(to_item, start + at) + passed)
    for at in range(whole, size):
        if first[at] > 0:
            to_user[start + at] += grad[at]
            to_item[start + at] += grad[at]


@kernel
def forward(pairs: Pairs, tower: Tower, last_weight: np.ndarray, scores: np.ndarray) -> None:
    """Fill `scores` and `tower.second`. The panels are those of the second layer's transposed weight."""
    size, half, row_size = tower.first.shape[1], tower.second.shape[1], pairs.item_table.shape[1]
    for start in range(0, len(scores), BLOCK):
        count = min(len(scores) - start, BLOCK)
        for k in range(start, start + count):
            fetch_row(pairs.item_table, row_size, pairs.items, k)
            user, item = pairs.user_table[pairs.users[k]], pairs.item_table[pairs.items[k]]
            scores[k] = _dot(user, item, row_size - size - 1) + user[-1] + item[-1]
            _first_layer(user, item, tower.first[k - start])
        if size:
            left, out = (tower.first.reshape(-1), size, 1), (tower.second[start:].reshape(-1), half)
            gemm(count, half, size, left, (tower.panels, size * PANEL), out, False, scores[:0])
            for k in range(start, start + count):
                scores[k] += _last_layer(tower.second[k], last_weight)


@kernel
def backward(pairs: Pairs, tower: Tower, grad_scores: np.ndarray, grads: TowerGradient, sums: Pairs) -> None:
    """Add the gradients of the looked-up rows to the rows that `sums` names, and fill `grads.products`.

    The panels are those of the second layer's weight, with each row multiplied by its weight in the last layer.
    """
    size, half, row_size = tower.first.shape[1], tower.second.shape[1], pairs.item_table.shape[1]
    first, grad_second, nothing = tower.first.reshape(-1), grads.second.reshape(-1), grad_scores[:0]
    for start in range(0, len(grad_scores), BLOCK):
        count = min(len(grad_scores) - start, BLOCK)
        for k in range(start, start + count):
            fetch_row(pairs.item_table, row_size, pairs.items, k)
            fetch_row(sums.item_table, row_size, sums.items, k)
            user, to_user = pairs.user_table[pairs.users[k]], sums.user_table[sums.users[k]]
            item, to_item = pairs.item_table[pairs.items[k]], sums.item_table[sums.items[k]]
            _add_scaled(to_user, grad_scores[k], item, row_size - size - 1)
            _add_scaled(to_item, grad_scores[k], user, row_size - size - 1)
            to_user[-1] += grad_scores[k]
            to_item[-1] += grad_scores[k]
            _first_layer(user, item, tower.first[k - start])
        for unit in range(0, half, PANEL):
            units = min(half - unit, PANEL)
            for k in range(count):
                _where_active(tower.second[start + k][unit : unit + units], grad_scores[start + k], grads.second[k])
            products, grad_first = (grads.products.reshape(-1)[unit:], half), (grads.first.reshape(-1), size)
            gemm(size, units, count, (first, 1, size), (grad_second, 0), products, True, nothing)
            weight = tower.panels[unit * PANEL :], half * PANEL
            gemm(count, size, units, (grad_second, PANEL, 1), weight, grad_first, unit > 0, nothing)
        for k in range(count if size else 0):
            to_user, to_item = sums.user_table[sums.users[start + k]], sums.item_table[sums.items[start + k]]
            _first_layer_backward(tower.first[k], grads.first[k], to_user, to_item)


@kernel
def add_penalty(table: np.ndarray, rows: np.ndarray, factors: np.ndarray, grad: np.ndarray) -> None:
    """grad += factors[:, None] * table[rows]"""
    for k in range(len(rows)):
        _add_scaled(grad[k], as_type_of(factors[k], table), table[rows[k]], table.shape[1])


@kernel
def multiply(left: np.ndarray, panels: np.ndarray, rows: int, depth: int, columns: int, out: np.ndarray) -> None:
    """The product of flat matrices, the right one packed. Unlike in BLAS, a row's bits do not depend on the others."""
    gemm(rows, columns, depth, (left, depth, 1), (panels, depth * PANEL), (out, columns), False, panels[:0])
