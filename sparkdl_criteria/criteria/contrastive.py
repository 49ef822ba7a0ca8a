"""Criteria that tell each sample's partner from those of all other samples in the batch."""

import math

import numpy as np

from sparkdl_criteria.backend.parallel import chunk_count, parallel_for
from sparkdl_criteria.backend.simd.intrinsics import accumulate
from sparkdl_criteria.backend.thread_pool import parallel_kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tables import Activity, ActivityLike, clear, leaves, shapes_of
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.operands import one_array
from sparkdl_criteria.criteria.engine.pair_softmax import PairSoftmax
from sparkdl_criteria.criteria.engine.totals import DIVISOR, SUM, Reduction, Totals
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget

# A sum of squares between this and its inverse has neither overflowed nor lost digits to underflow.
_SAFE_SQUARES = 1e-280


@parallel_kernel
def _normalize(
    _: int, start: int, stop: int, x: np.ndarray, rows: np.ndarray, length: float, out: np.ndarray,
    inverse_norms: np.ndarray,
) -> None:  # fmt: skip
    """Fill `out` with these `rows` of `x`, scaled to one `length`. Zeros stay zeros, with an inverse norm of 0."""
    for k in range(start, stop):
        row, scaled, squares, unit = x[rows[k]], out[k], 0.0, 1.0
        for c in range(len(row)):
            squares = accumulate(squares, np.float64(row[c]) * row[c])
        if squares < _SAFE_SQUARES or squares > 1 / _SAFE_SQUARES:
            squares, unit = 0.0, _SAFE_SQUARES if squares < 1 else 1 / _SAFE_SQUARES
            for c in range(len(row)):
                squares += (row[c] / unit) * (row[c] / unit)
        inverse_norms[k] = inverse = 1 / (math.sqrt(squares) * unit) if squares != 0 else 0.0
        for c in range(len(row)):
            scaled[c] = row[c] * inverse * length


@parallel_kernel
def _normalize_grad(
    _: int, start: int, stop: int, x: np.ndarray, rows: np.ndarray, inverse_norms: np.ndarray, grad_output: np.ndarray,
    scale: float, grad: np.ndarray, adds: bool,
) -> None:  # fmt: skip
    """Write or add to these `rows` of `grad` the part of `grad_output` that is at right angles to each row of `x`."""
    for k in range(start, stop):
        row, given, out, inverse, along = x[rows[k]], grad_output[k], grad[rows[k]], inverse_norms[k], 0.0
        for c in range(len(row)):
            along = accumulate(along, row[c] * inverse * given[c])
        for c in range(len(row)):
            value = (given[c] - row[c] * inverse * along) * (inverse * scale)
            out[c] = out[c] + value if adds else value


class _Normalized:
    """Some rows of a matrix, scaled to one length."""

    def __init__(self, x: np.ndarray, rows: np.ndarray, length: float) -> None:
        self._x, self._rows, self._length, self._chunks = x, rows, length, chunk_count(len(rows), x.shape[1])
        self.values, self._inverse_norms = np.empty((len(rows), x.shape[1]), x.dtype), np.empty(len(rows))
        parallel_for(_normalize, len(rows), self._chunks, x, rows, length, self.values, self._inverse_norms)

    def backward(self, grad_output: np.ndarray, scale: float, grad: np.ndarray, adds: bool) -> None:
        """Write or add the gradient of those rows, times `scale`."""
        x, rows = self._x, self._rows
        args = x, rows, self._inverse_norms, grad_output, scale * self._length, grad.reshape(x.shape), adds
        parallel_for(_normalize_grad, len(rows), self._chunks, *args)


class _InfoNCELoss(BoundLoss):
    """Each worker compares its own rows of `a` with the rows of `b` of all workers. Only `run` calls the collective."""

    def __init__(
        self, criterion: "InfoNCECriterion", input: list[np.ndarray], shape: tuple[int, ...], info: BatchInfo
    ) -> None:
        self.input, self._criterion, self._shape, self._info = input, criterion, shape, info
        self._sums = np.zeros((3, info.n_segments))
        self._sums[DIVISOR:] = info.segment_weights(shape[0])
        self.totals = Totals._of([Reduction(True)], [self._sums])

    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        criterion, info, (samples, _) = self._criterion, self._info, self._shape
        weights = info.weights if len(info.weights) else np.ones(samples)
        rows = np.flatnonzero(weights)
        a = _Normalized(self.input[0].reshape(self._shape), rows, 1 / criterion.temperature)
        b = _Normalized(self.input[1].reshape(self._shape), rows, 1.0)
        if len(rows) < samples and not accumulate:
            clear(grad_input)
        if (gathered := self._gather(b.values, weights := weights[rows])) is None:
            return
        keys, all_weights, first = gathered
        queries, directions = a.values.astype(keys.dtype, copy=False), 1 + criterion.symmetric
        grad_keys, largest = None if grad_scales is None else np.zeros_like(keys), all_weights.max()
        losses = PairSoftmax(queries, keys, all_weights / largest, first, criterion.symmetric, info.collective).run(
            grad_keys
        )
        # The repeats of a pair are among each other's negatives.
        losses = losses / directions + np.log(weights)
        self._sums[SUM] = np.bincount(info.segment_ids(samples)[rows], weights * losses, info.n_segments)
        if grad_scales is not None and grad_keys is not None:
            info.collective.all_reduce(grad_keys.ravel())
            scale, (grad_a, grad_b) = float(grad_scales[0][0] * largest / directions), leaves(grad_input)
            a.backward(queries, scale, grad_a, accumulate)
            b.backward(grad_keys[first : first + len(rows)], scale, grad_b, accumulate)

    def _gather(self, keys: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, int] | None:
        """The keys and weights of all workers, and where this worker's start. None if no worker has any."""
        collective = self._info.collective
        messages = collective.all_gather({"keys": keys, "weights": weights})
        first = sum(len(message["weights"]) for message in messages[: collective.rank])
        if not (messages := [message for message in messages if len(message["weights"])]):
            return None
        if len(sizes := sorted({message["keys"].shape[1] for message in messages})) > 1:
            raise ValueError(
                f"{self._criterion._name}: the rows of input have {sizes[0]} features on one worker and {sizes[-1]} "
                "on another, expected one number; pad or pool them to one length"
            )
        if len(messages) == 1:
            return messages[0]["keys"], messages[0]["weights"], first
        keys, weights = (np.concatenate([message[name] for message in messages]) for name in ("keys", "weights"))
        return keys, weights, first


class InfoNCECriterion(BuiltInCriterion):
    """The cross entropy of cos(a[i], b[j]) / temperature over j with the label i, averaged over the pairs i.

    The input is the list [a, b], each [batch, features], such as the embeddings of questions and of their answers.
    There is no target; pass None. In `fit` the negatives are the rows of all workers, and the gradient is that of one
    process. The [batch, batch] matrix of cosines is never held.

    A row of zeros has a cosine of 0 with every row, and a gradient of 0. A pair of weight 2 counts twice, among the
    negatives too. The loss of a pair depends on its batch: `sample_losses` gives each pair's within the batch, and the
    `totals` of two batches add up to the mean over both, not to the loss of one larger batch.

    Parameters
    ----------
    temperature : float, default 0.05
        What the cosines are divided by. It is above 0.
    symmetric : bool, default False
        Whether to take the mean of this loss and that with `a` and `b` swapped, as CLIP does.

    Examples
    --------
    >>> a = np.array([[2.0, 0.0], [0.0, 3.0]])
    >>> round(sdc.InfoNCECriterion(temperature=1.0).forward([a, a], None), 4)  # log(1 + exp(0 - 1))
    0.3133
    """

    size_average = True
    _compares_samples = True
    _not_over_time = "compares the samples of a whole batch; pool each sequence to a vector, and use it unwrapped"

    def __init__(self, temperature: float = 0.05, *, symmetric: bool = False) -> None:
        self.temperature = checks.real_number(self._name, "temperature", temperature, "(0, inf)")
        self.symmetric = checks.flag(self._name, "symmetric", symmetric)

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        owner = self._name
        if not isinstance(input, list | tuple) or len(input) != 2:
            raise ValueError(f"{owner}: input has shape {shapes_of(input)}, expected the list [a, b]")
        a, b = (one_array(owner, "input", member, checks.floats, info.batched) for member in input)
        if (shape := _matrix_shape(a, info.batched)) is None or shape != _matrix_shape(b, info.batched):
            raise checks.BadShape(
                owner, shapes_of([a, b]), "two equal shapes [batch, features]; pool each sequence or image to a vector"
            )
        pair = [array.astype(np.result_type(a, b), copy=False) for array in (a, b)]
        return _InfoNCELoss(self, pair, shape, info.for_samples(owner, shape[0]))

    def _real_targets(self, target: Activity) -> list[RealTarget]:
        return []


def _matrix_shape(x: np.ndarray | Sequences, batched: bool) -> tuple[int, ...] | None:
    """[batch, features], if `x` is that, one sample, or an empty list."""
    if isinstance(x, Sequences):
        return None
    shape = (0, 0) if x.shape == (0,) else x.shape if batched or x.ndim != 1 else (1, *x.shape)
    return shape if len(shape) == 2 and (shape[1] or not shape[0]) else None
