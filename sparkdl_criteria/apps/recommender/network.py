"""The recommender's network, which scores pairs of a user and an item and draws its own negatives."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.recommender import kernels
from sparkdl_criteria.apps.recommender.negatives import NO_NEGATIVES, Negatives
from sparkdl_criteria.backend import gemm
from sparkdl_criteria.core import hashing
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.layers.lookup import checked_rows

_INITIAL_DEVIATION = 0.05
# The users whose second hidden layer is held at once, for all items of a tile.
_TOWER_USERS = 16


class _Saved(NamedTuple):
    pairs: kernels.Pairs
    tower: kernels.Tower


class Network(sdc.Layer):
    """Maps the table [users, items], both counted from 0, to scores of shape [batch, 1 + negatives].

    The first score of a row is that of its own item. The others belong to items that the row's key draws from a pool,
    so they follow from the data, the epoch and the seed alone. With p and q the rows of a user and an item::

        score = p.factors · q.factors + p.bias + q.bias + last @ relu(second @ relu(p.hidden + q.hidden))

    Without the last term, the tower, that is matrix factorisation, and with it NeuMF (He et al., 2017). NeuMF's first
    linear layer acts on two concatenated embeddings, which is a sum of two other embeddings. Those are stored, which
    saves its product. The tower has no biases, and with negatives p.bias stays 0. A bias that changes no ranking has a
    gradient of mere rounding errors, which Adam would magnify.

    Public layers would copy both rows for each candidate, so kernels read the tables in place.
    `regularization` is the factor of |p|² / 2 + |q|² / 2 in the loss of each row. Only the gradient includes it.
    """

    def __init__(
        self,
        users: np.ndarray,
        items: np.ndarray,
        tower: Sequence[np.ndarray] = (),
        negatives: Negatives = NO_NEGATIVES,
        regularization: float = 0.0,
    ) -> None:
        super().__init__()
        self.users, self.items = (sdc.LookupTable(*w.shape, index_base=0, init_weight=w) for w in (users, items))
        #: The weights of the second and the last layer, or nothing.
        self.tower = [sdc.Parameter(weight) for weight in tower]
        (self.negatives, self.pool), self.regularization = negatives, regularization

    def compute_output(self, input: list[np.ndarray], context: Context) -> tuple[np.ndarray, _Saved]:
        users, items = _rows(self.users, input[0]), _rows(self.items, input[1])
        candidates = np.empty((len(items), 1 + self.negatives), np.int64)
        candidates[:, 0] = items
        if self.negatives:
            # Validation has no keys. It meets the same negatives after each epoch, so that its losses can be compared.
            keys = hashing.derive(users.view(np.uint64) << 32, items) if context.keys is None else context.keys
            kernels.draw_negatives(keys, self.pool, candidates)
        scores, saved = self._scores(users.repeat(1 + self.negatives), _rows(self.items, candidates))
        return scores.reshape(candidates.shape), saved

    def compute_gradient(
        self, input: list[np.ndarray], saved: _Saved, grad_output: np.ndarray, context: Context
    ) -> None:
        (pairs, tower), (second, last) = saved, self._tower_weights()
        # Only the events count towards the penalty, and not their negatives.
        counts = np.zeros(len(pairs.items))
        counts[:: 1 + self.negatives] = 1
        of_users, of_items = self.users.grad_weight, self.items.grad_weight
        slots = _slots(of_users, pairs.users, counts), _slots(of_items, pairs.items, counts)
        sums = kernels.Pairs(of_users.values, of_items.values, *slots)
        buffers = [gemm.aligned_empty((kernels.BLOCK, size), second.dtype) for size in (second.shape[1], gemm.PANEL)]
        grads = kernels.TowerGradient(buffers[0], buffers[1], np.zeros(second.T.shape, second.dtype))
        tower = tower._replace(panels=gemm.pack(last.T * second, second.dtype).ravel())
        kernels.backward(pairs, tower, grad_output.ravel(), grads, sums)
        if self.negatives:
            sums.user_table[:, -1] = 0
        if self.tower:
            self.tower[0].grad += last.T * grads.products.T
            self.tower[1].grad += (second * grads.products.T).sum(axis=1)

    def for_ranking(self) -> "Network":
        """The trained weights without the pool, with each item's log frequency in it added to the item's bias.

        Against negatives from the pool, a score learns the log of how much likelier the user is to take the item than
        the pool is to give it. The sum is the log of the user's probability, up to a constant.
        """
        network = Network(self.users.weight, self.items.weight, [weight.value for weight in self.tower])
        if self.negatives:
            network.items.weight[:, -1] += np.log(np.bincount(self.pool))
        return network

    def pair_scores(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The score of each user for the item at the same position."""
        return self._scores(_rows(self.users, users), _rows(self.items, items).reshape(len(users)))[0]

    def tile_scores(self, users: np.ndarray, items: slice) -> np.ndarray:
        """The scores of some users for a range of items. A user's bits do not depend on the other users."""
        left, right = self.users.weight[users], self.items.weight[items]
        scores = np.empty((len(left), len(right)), left.dtype)
        if self.tower:
            numbers = np.arange(*items.indices(self.items.n_index))
            for start in range(0, len(users), _TOWER_USERS):
                some = users[rows := slice(start, start + _TOWER_USERS)]
                pairs = some.repeat(len(numbers)), np.tile(numbers, len(some))
                scores[rows] = self.pair_scores(*pairs).reshape(len(some), -1)
            return scores
        # One more column on each side adds the biases.
        of_users = np.column_stack([left, np.ones(len(left), left.dtype)])
        of_items = np.column_stack([right[:, :-1], np.ones(len(right), left.dtype), right[:, -1]])
        panels = gemm.pack(of_items.T, left.dtype)
        kernels.multiply(of_users.ravel(), panels.ravel(), len(left), of_users.shape[1], len(right), scores.ravel())
        return scores

    def _tower_weights(self) -> list[np.ndarray]:
        nothing = [np.empty(shape, self.users.weight.dtype) for shape in ((0, 0), (1, 0))]
        return [weight.value for weight in self.tower] or nothing

    def _scores(self, users: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, _Saved]:
        pairs, (second, last) = kernels.Pairs(self.users.weight, self.items.weight, users, items), self._tower_weights()
        shapes = (kernels.BLOCK, second.shape[1]), (len(users), len(second))
        buffers = (gemm.aligned_empty(shape, second.dtype) for shape in shapes)
        tower = kernels.Tower(gemm.pack(second.T, second.dtype).ravel(), *buffers)
        kernels.forward(pairs, tower, last[0], scores := np.empty(len(users), second.dtype))
        return scores, _Saved(pairs, tower)

    def _finalize_grad(self, replicated: bool) -> None:
        """The penalty is added once all workers' counts are known, and costs only the rows that the batch used."""
        if self.regularization and (batch := self.users.grad_weight._counts.sum()):
            for table in (self.users, self.items):
                grad = table.grad_weight
                kernels.add_penalty(table.weight, grad.rows, grad._counts * (self.regularization / batch), grad.values)


def _rows(table: sdc.LookupTable, ids: np.ndarray) -> np.ndarray:
    return checked_rows(table._name, "input", ids, 0, table.n_index, table.padding_value, masks=False)


def _slots(grad: sdc.RowGradient, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Make room for these rows in a table's gradient and count them. Returns where each is in its `values`."""
    before = len(grad.rows)
    slots = grad._slots(rows, counts)
    grad.values[before:] = 0
    return np.maximum(slots, ~slots)


def tower_shapes(hidden: int) -> list[tuple[int, int]]:
    """Those of the weights that follow a first hidden layer of this size."""
    half = (hidden + 1) // 2
    return [(half, hidden), (1, half)] if hidden else []


def new_network(
    n_users: int, n_items: int, width: int, hidden: int, negatives: Negatives, regularization: float, seed: int
) -> Network:
    """An untrained network with `width` factors. It has a tower unless `hidden` is 0."""
    random, tables = np.random.default_rng(seed), []
    for rows in (n_users, n_items):
        weight = _INITIAL_DEVIATION * random.standard_normal((rows, width + hidden + 1), np.float32)
        weight[:, -1] = 0
        tables.append(weight)
    tower = [(random.uniform(-1, 1, shape) / shape[1] ** 0.5).astype(np.float32) for shape in tower_shapes(hidden)]
    return Network(tables[0], tables[1], tower, negatives, regularization)
