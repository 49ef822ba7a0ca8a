"""A batch as a criterion reads it, flat and without padding: what every metric counts."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, values_of
from sparkdl_criteria.core.tables import shapes_of
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED
from sparkdl_criteria.criteria.engine.operands import one_array
from sparkdl_criteria.criteria.engine.scores import ScoreKind, to_probabilities

# Scores that a criterion's own layer computes are made in chunks of this many numbers.
_CHUNK_SCORES = 1 << 22
_NO_ROWS = np.empty(0, np.int64)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """The targets of a batch that count, each with what was predicted for it. A `Metric` gets this in `count`.

    Padding, skipped labels and rows of weight 0 are left out. Time steps, pixels and the elements of a vector each
    are one target, in the order of the batch. Only the package makes these objects.

    Attributes
    ----------
    targets : array of shape [n]
        Labels, counted as the user counts them, or numbers. The -1 of a criterion with signed labels is 0 here.
    rows : int array of shape [n]
        For each target, the row of the batch that holds it.
    index_base : int
        The label of the first class.

    Examples
    --------
    >>> class Mistakes(sdc.Metric):
    ...     higher_is_better = False
    ...     def count(self, predictions):
    ...         return predictions.weights[predictions.labels != predictions.targets].sum()
    ...     def value(self, counts):
    ...         return float(counts)
    >>> Mistakes()([[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]], [2, 2, -1])
    1.0
    """

    #: The input of each target, or None if the predictions are sequences of other lengths than the targets.
    _inputs: np.ndarray | None
    targets: np.ndarray
    rows: np.ndarray
    index_base: int
    _kind: ScoreKind
    #: If predicted sequences need not align with the targets: their labels, and the row of each.
    _decoded: tuple[np.ndarray, np.ndarray] | None = None
    #: The rows whose input holds NaN where it is read.
    _nan_rows: np.ndarray = dataclasses.field(default_factory=lambda: _NO_ROWS)
    #: A weight for each row of the batch, or None for 1.
    _row_weights: np.ndarray | None = None
    #: A criterion's own last layer, which turns the inputs into scores.
    _output_layer: Callable[[np.ndarray], np.ndarray] | None = None
    #: Whether each row's target is a single number and no array.
    _scalar_targets: bool = False
    #: Whether the inputs are the labels that a criterion has decoded, which rank nothing.
    _are_labels: bool = False

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """[n, classes] if the criterion reads a score for each class, else the predicted numbers or labels, [n]."""
        return self._from_scores(lambda scores, _: scores)

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """The predicted label of each target, [n].

        It is the class of the highest score, and the lowest among equals. A single logit or margin gives 1 from 0 on,
        and any other number is rounded, so that a probability gives 1 from 0.5 on.
        """
        if self._has_classes:
            return self._from_scores(lambda scores, _: scores.argmax(axis=1)) + self.index_base
        if self._kind in ("logits", "margins"):
            return (self.scores >= 0).astype(np.int64)
        return np.floor(self.scores.astype(np.float64) + 0.5)

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        """`scores` as probabilities, in float64. Scores of an unknown sort stay as they are."""
        return self._from_scores(lambda scores, _: to_probabilities(scores, self._kind))

    @functools.cached_property
    def decoded(self) -> tuple[np.ndarray, np.ndarray]:
        """The predicted labels and the row of each. They need not align with the targets, as those of CTC do not."""
        return self._decoded or (self.labels, self.rows)

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """For each target, the weight of its row, [n]."""
        return self.weights_of(self.rows)

    def weights_of(self, rows: np.ndarray) -> np.ndarray:
        """The weights of some rows of the batch.

        Parameters
        ----------
        rows : int array
            As in `rows` and `decoded`.
        """
        return np.ones(len(rows)) if self._row_weights is None else self._row_weights[rows]

    @property
    def _has_classes(self) -> bool:
        return self._inputs is not None and self._inputs.ndim > 1

    @property
    def _n_classes(self) -> int:
        return self._take(np.arange(1)).scores.shape[1]

    def _from_scores(self, function: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """`function(scores, targets)`, without the scores of all targets at once if they must be computed."""
        if self._inputs is None:
            raise Unaligned
        if self._output_layer is None:
            return function(self._inputs, self.targets)
        step = max(_CHUNK_SCORES // self._output_layer(self._inputs[:1]).shape[1], 1)
        parts = (slice(start, start + step) for start in range(0, max(len(self.targets), 1), step))
        return np.concatenate([function(self._output_layer(self._inputs[part]), self.targets[part]) for part in parts])

    def _take(self, kept: np.ndarray, decoded_kept: np.ndarray | slice = slice(None)) -> "Predictions":
        """Some targets and some decoded labels, by masks or indices."""
        return dataclasses.replace(
            self,
            _inputs=None if self._inputs is None else self._inputs[kept],
            targets=self.targets[kept],
            rows=self.rows[kept],
            _decoded=self._decoded and (self._decoded[0][decoded_kept], self._decoded[1][decoded_kept]),
        )

    def _in_rows(self, rows: np.ndarray) -> "Predictions":
        """The same, where row k becomes `rows[k]`, as a time step becomes its sequence."""
        decoded = self._decoded and (self._decoded[0], rows[self._decoded[1]])
        return dataclasses.replace(
            self, rows=rows[self.rows], _decoded=decoded, _nan_rows=rows[self._nan_rows], _scalar_targets=False
        )

    def _weighted(self, weights: np.ndarray) -> "Predictions":
        """With a checked weight for each row, or an empty array for none."""
        if not len(weights):
            return self
        weighted, kept = dataclasses.replace(self, _row_weights=weights), weights > 0
        if kept.all():
            return weighted
        present = weighted._take(kept[self.rows], kept[self._decoded[1]] if self._decoded else slice(None))
        return dataclasses.replace(present, _nan_rows=self._nan_rows[kept[self._nan_rows]])

    def _by_group(self, groups: np.ndarray, n_groups: int) -> Iterator["Predictions"]:
        """Those of each group in turn, given the group of each row."""

        def members(rows: np.ndarray) -> list[np.ndarray]:
            ends = np.bincount(keys := groups[rows], minlength=n_groups).cumsum()
            return np.split(keys.argsort(kind="stable"), ends[:-1])

        parts = map(members, (self.rows, self._decoded[1] if self._decoded else _NO_ROWS, self._nan_rows))
        for kept, decoded_kept, nans in zip(*parts, strict=True):
            yield dataclasses.replace(self._take(kept, decoded_kept), _nan_rows=self._nan_rows[nans])


class Unaligned(Exception):
    """A metric needs a prediction for each target, and there are only decoded sequences."""


def of_targets(
    inputs: np.ndarray, targets: np.ndarray, rows: np.ndarray, kept: np.ndarray, index_base: int, kind: ScoreKind
) -> Predictions:
    """From flat arrays with an entry for each target, and a mask of those that count."""
    if not kept.all():
        inputs, targets, rows = inputs[kept], targets[kept], rows[kept]
    return Predictions(inputs, targets, rows, index_base, kind, _nan_rows=rows_with_nan(inputs, rows))


def of_class_scores(
    scores: np.ndarray, labels: np.ndarray, skipped: np.ndarray, base: int, kind: ScoreKind
) -> Predictions:
    """From scores of shape [rows, classes, targets of a row], their flat checked labels, and which are skipped."""
    n_rows, classes, per_row = scores.shape
    inputs = scores.transpose(0, 2, 1).reshape(n_rows * per_row, classes)
    labels = np.where(skipped, SKIPPED, labels).astype(np.int64)
    return of_targets(inputs, labels, np.repeat(np.arange(n_rows), per_row), ~skipped, base, kind)


def of_distributions(owner: str, input: object, target: object, info: BatchInfo, kind: ScoreKind) -> Predictions:
    """From scores and one-hot or soft targets, both with classes last. The likeliest class counts as the label."""
    x = one_array(owner, "input", input, checks.floats, info.batched)
    y = one_array(owner, "target", target, checks.targets, info.batched)
    if not are_aligned(x, y) or values_of(x).ndim <= (info.batched or isinstance(x, Sequences)):
        raise checks.BadShapes(owner, shapes_of(x), shapes_of(y), "a score and a target for each class in a metric")
    classes = values_of(x).shape[-1] or 1
    scores, targets = (values_of(side).reshape(-1, classes) for side in (x, y))
    rows, kept = rows_of(x)[::classes], info.unpadded(targets, len(targets))
    read = of_targets(scores, targets.argmax(axis=1) + 1, rows, kept, 1, kind)
    return dataclasses.replace(read, _scalar_targets=isinstance(x, np.ndarray) and x.ndim < 3)


def of_elements(
    owner: str, input: Batch, target: Batch, info: BatchInfo, kind: ScoreKind, masks_elements: bool
) -> Predictions:
    """From an input that has a number for each number of the target. A mask drops elements, or else whole samples."""
    if not are_aligned(input, target):
        raise checks.BadShapes(owner, shapes_of(input), shapes_of(target), "a prediction for each target in a metric")
    targets = values_of(target).ravel()
    kept = ~info.is_padding(targets) if info.padding is not None else np.ones(len(targets), bool)
    if not (masks_elements or kept.all()):
        by_sample = kept.reshape(len(values_of(target)), -1)
        kept = by_sample.any(axis=1).repeat(by_sample.shape[1])
    targets = (targets > 0).astype(np.int64) if kind == "margins" else targets
    read = of_targets(values_of(input).ravel(), targets, rows_of(input), kept, 0, kind)
    return dataclasses.replace(read, _scalar_targets=isinstance(target, np.ndarray) and target.ndim < 2)


def of_sequences(decoded: Batch, target: Sequences, base: int, nan_rows: np.ndarray, aligned: bool) -> Predictions:
    """From decoded labels and the true ones, neither with padding. `aligned` says that they have the same lengths."""
    labels, true = values_of(decoded), (target.values, rows_of(target), base)
    if aligned:
        return Predictions(labels, *true, "values", None, nan_rows, _are_labels=True)
    return Predictions(None, *true, "values", (labels, rows_of(decoded)), nan_rows)


def are_aligned(first: Batch, second: Batch) -> bool:
    """Whether two batches have the same rows and lengths, axes of length one apart."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return checks.same_squeezed_shape(first.shape, second.shape) or first.size == second.size == 0
    if any(isinstance(batch, np.ndarray) and batch.ndim < 2 for batch in (first, second)):
        return False
    one, other = as_sequences(first), as_sequences(second)
    return np.array_equal(one.lengths, other.lengths) and are_aligned(one.values, other.values)


def rows_of(batch: Batch) -> np.ndarray:
    """The row of each number of a batch."""
    if isinstance(batch, Sequences):
        return np.repeat(np.arange(len(batch)), batch.lengths * batch.values[:1].size)
    return np.repeat(np.arange(len(batch := np.atleast_1d(batch))), batch[:1].size)


def rows_with_nan(inputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Those of `rows`, which has an entry for each of `inputs`, whose input holds NaN."""
    if not (inputs.size and np.isnan(inputs.min())):
        return _NO_ROWS
    return np.unique(rows[np.isnan(inputs).reshape(len(inputs), -1).any(axis=1)])
