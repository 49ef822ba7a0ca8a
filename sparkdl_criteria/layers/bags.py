"""The embedding of weighted bags of ids, which BigDL calls `LookupTableSparse`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.parameter import standard_normal
from sparkdl_criteria.core.regularizers import Regularizer, checked_regularizer
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, offsets_of, same_layout, values_of
from sparkdl_criteria.core.sparse import SparseRows
from sparkdl_criteria.core.tables import Activity, shapes_of
from sparkdl_criteria.layers import sparse_products
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.batches import with_feature_axis
from sparkdl_criteria.layers.lookup import checked_rows
from sparkdl_criteria.layers.merge import as_grad_of
from sparkdl_criteria.layers.row_gradient import EmbeddingParameter, RowGradient
from sparkdl_criteria.layers.shapes import Spec, rank_of

_COMBINERS = ("sum", "mean", "sqrtn")


class _Saved(NamedTuple):
    #: The ids as rows of the table, with their weights.
    bags: SparseRows
    #: Which ids of the input are no padding, or None for all.
    kept: np.ndarray | None
    #: For each bag, 1 over what its sum is divided by. None for "sum".
    inverses: np.ndarray | None
    #: For each id, the factor that brings its vector down to `max_norm`. None without a limit.
    clips: np.ndarray | None


class LookupTableSparse(Layer):
    """The sum or the mean of the vectors of a bag of ids, like `torch.nn.EmbeddingBag`: a row to [batch, n_output].

    The input is one of these. An empty bag, or one whose divisor is 0, gives zeros.

    - Ids, as [batch, ids] or `Sequences`. One bag needs no batch axis.
    - A table of such ids and their weights, in the same shape.
    - Spark ML vectors or a SciPy sparse matrix of size `n_index`. Entry k is the weight of row k of the table.

    Parameters
    ----------
    n_index, n_output : int
        The number of ids, and the length of each one's vector.
    combiner : {"sum", "mean", "sqrtn"}
        The weighted sum is divided by 1, by the sum of the weights, or by the root of the sum of their squares.
    max_norm : float
        If above 0, a vector whose L2 norm exceeds it is scaled down for the sum. The table itself stays as it is.
    wRegularizer : L1L2Regularizer, optional
        Adds to the gradient of every row.
    mask_zero : bool
        Whether the id just below the first is padding, which does not count: 0, or -1 with `index_base=0`.
    index_base : {1, 0}
        The first id.
    init_weight : array-like, optional
        The first weight, (n_index, n_output). By default it is drawn from N(0, 1).

    Examples
    --------
    >>> layer = sdc.LookupTableSparse(3, 1, "mean", init_weight=[[1], [2], [6]])
    >>> ids = sdc.Sequences.from_list([[1, 3], [], [2]])
    >>> layer.forward(ids).tolist()
    [[3.5], [0.0], [2.0]]
    >>> layer.forward([ids, sdc.Sequences([3, 1, 5], ids.lengths)]).tolist()
    [[2.25], [0.0], [2.0]]
    """

    _takes_tables = _takes_sparse = _pools_steps = True
    _keeps_steps = False

    def __init__(
        self,
        n_index: int,
        n_output: int,
        combiner: str = "sum",
        max_norm: float = -1,
        wRegularizer: Regularizer = None,
        *,
        mask_zero: bool = False,
        index_base: int = 1,
        init_weight: ArrayLike | None = None,
    ) -> None:
        owner = self._name
        self.n_index = checks.whole_number(owner, "n_index", n_index)
        self.n_output = checks.whole_number(owner, "n_output", n_output)
        if not (isinstance(combiner, str) and combiner.lower() in _COMBINERS):
            raise ValueError(f"{owner}: combiner is {combiner!r:.60}, expected 'sum', 'mean' or 'sqrtn'")
        self.combiner = combiner.lower()
        self.max_norm = checks.real_number(owner, "max_norm", max_norm)
        self.wRegularizer = checked_regularizer(owner, "wRegularizer", wRegularizer)
        self.mask_zero = checks.flag(owner, "mask_zero", mask_zero)
        self.index_base = checks.whole_number(owner, "index_base", index_base, 0, 1)
        shape = self.n_index, self.n_output
        self._weight = EmbeddingParameter._drawn(owner, "weight", shape, standard_normal, init_weight)

    @property
    def weight(self) -> np.ndarray:
        """The weight itself, not a copy. The first id is row 0."""
        return self._weight.value

    @property
    def grad_weight(self) -> RowGradient:
        """The gradient of the weight, summed over the backward passes since `zero_grad_parameters`."""
        return self._weight.grad

    @property
    def padding_value(self) -> int:
        """The id that `mask_zero` leaves out."""
        return self.index_base - 1

    def _check_nesting(self, x: "Activity | Spec") -> None:
        if isinstance(x, list) and (len(x) != 2 or any(isinstance(member, list | SparseRows) for member in x)):
            raise TypeError(
                f"{self._name}: input is a table of {len(x)}, expected ids, sparse vectors, or the two arrays "
                "[ids, weights]; for one bag of several columns, put them into array()"
            )

    def _infer_output(self, spec: Spec) -> ArraySpec:
        return ArraySpec(2, self.weight.dtype)

    def _forward(self, x: "Batch | list[Batch]", context: Context) -> tuple[np.ndarray, _Saved]:
        bags, kept = self._bags(x, context)
        with np.errstate(all="ignore"):
            saved = _Saved(bags, kept, self._inverses(bags), self._clips(bags))
            y = sparse_products.times(
                bags if saved.clips is None else bags._with(bags.values * saved.clips), self.weight
            )
            if saved.inverses is not None:
                y *= saved.inverses[:, None]
        is_one_bag = not context.batched and rank_of(x[0] if isinstance(x, list) else x) == 1
        return y[0] if is_one_bag else y, saved

    def _backward(
        self, x: "Batch | list[Batch]", saved: _Saved, grad_output: np.ndarray, needs_input_grad: bool
    ) -> "list[Batch | None] | None":
        (bags, kept, inverses, clips), grad = saved, grad_output.reshape(-1, self.n_output)
        with np.errstate(all="ignore"):
            grad = grad if inverses is None else np.where(grad == 0, grad, grad * inverses[:, None])
            if not self._weight.frozen:
                self._add_weight_grad(bags, clips, grad)
            if not (needs_input_grad and isinstance(x, list)):
                return None
            grads = sparse_products.entry_dots(bags, self.weight, grad) * (1 if clips is None else clips)
            if inverses is not None:  # The divisor depends on the weights too.
                through = np.bincount(rows := bags.rows, np.where(grads == 0, 0, grads * bags.values), len(bags))
                slopes = inverses[rows] if self.combiner == "mean" else bags.values * inverses[rows] ** 2
                grads = grads - np.where(through[rows] == 0, 0, through[rows] * slopes)
        if kept is not None:
            grads, real = np.zeros(len(kept), grads.dtype), grads
            grads[kept] = real
        return [None, as_grad_of(x[1], grads)]

    def _add_weight_grad(self, bags: SparseRows, clips: np.ndarray | None, grad: np.ndarray) -> None:
        scaled = bags if clips is None else bags._with(bags.values * clips)
        sparse_products.add_outer_products(scaled, grad, self.grad_weight)
        if clips is not None:  # The length of a clipped vector is fixed, so its gradient has no part along it.
            dots = sparse_products.entry_dots(bags, self.weight, grad)
            clipped = (clips < 1) & (dots != 0)
            along = (scaled.values * dots * (clips / self.max_norm) ** 2)[clipped]
            self.grad_weight._add(rows := bags.indices[clipped], -along[:, None] * self.weight[rows])

    def _finalize_grad(self, replicated: bool) -> None:
        if self.wRegularizer is not None and not self._weight.frozen:
            self.grad_weight._add(np.arange(self.n_index), self.wRegularizer._grad(self.weight))

    def _bags(self, x: "Batch | list[Batch]", context: Context) -> tuple[SparseRows, np.ndarray | None]:
        """The checked input without padding, and which of its ids those are."""
        if isinstance(x, SparseRows):
            if x.size != self.n_index:
                raise checks.BadShape(self._name, shapes_of(x), f"vectors of size {self.n_index}")
            return x._with(x.values.astype(self.weight.dtype, copy=False)), None
        ids, name = (x[0], "input[0]") if isinstance(x, list) else (x, "input")
        if rank_of(ids) not in (1, 2):
            expected = "[batch, ids]; for a bag at each time step, wrap this layer in TimeDistributed"
            raise checks.BadShape(self._name, shapes_of(x), expected)
        if isinstance(x, list) and not same_layout(*x):
            raise checks.BadShape(self._name, shapes_of(x), "ids and weights of one shape and the same lengths")
        rows = checked_rows(self._name, name, ids, self.index_base, self.n_index, self.padding_value, self.mask_zero)
        weights = values_of(x[1]).ravel() if isinstance(x, list) else np.ones(len(rows), self.weight.dtype)
        ids = with_feature_axis(ids, context)
        offsets, kept = as_sequences(ids if isinstance(ids, Sequences) else np.atleast_2d(ids))._offsets, None
        if self.mask_zero and rows.min(initial=0) < 0:
            kept = rows >= 0
            rows, weights, offsets = rows[kept], weights[kept], offsets_of(kept)[offsets]
        entries = Sequences._trusted(weights.astype(self.weight.dtype, copy=False), offsets)
        return SparseRows.of(entries, rows, self.n_index), kept

    def _inverses(self, bags: SparseRows) -> np.ndarray | None:
        if self.combiner == "sum":
            return None
        weights, divisors, filled = bags.values.astype(np.float64), np.zeros(len(bags)), bags.lengths > 0
        divisors[filled] = np.add.reduceat(
            weights if self.combiner == "mean" else weights**2, bags._offsets[:-1][filled]
        )
        divisors = divisors if self.combiner == "mean" else np.sqrt(divisors)
        return np.where(divisors == 0, 0, 1 / divisors).astype(self.weight.dtype)

    def _clips(self, bags: SparseRows) -> np.ndarray | None:
        if self.max_norm <= 0:
            return None
        rows, places = np.unique(bags.indices, return_inverse=True)
        norms = np.linalg.norm(self.weight[rows].astype(np.float64), axis=1)
        return np.minimum(self.max_norm / norms, 1).astype(self.weight.dtype)[places]
