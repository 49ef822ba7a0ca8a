"""The base of criteria that compare a sequence of scores with a sequence of labels: shapes, padding and divisors."""

import abc
import math
import numbers
from typing import NamedTuple, cast

import numpy as np

from sparkdl_criteria.backend.jit import kernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, describe_shape, values_of
from sparkdl_criteria.core.tables import Activity, ActivityLike, copy_or_add
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion, Decoder
from sparkdl_criteria.criteria.engine.batch import BatchInfo, is_padding
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED
from sparkdl_criteria.criteria.engine.operands import one_array
from sparkdl_criteria.criteria.engine.predictions import Predictions, of_sequences, rows_of, rows_with_nan
from sparkdl_criteria.criteria.engine.totals import DIVISOR, SUM, Reduction, Totals
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget

_NO_SCALES = np.empty(0)
# Labels are read as float64, which holds every whole number up to here.
_MAX_CLASSES = 2**53


@kernel
def _mark_steps(scores: np.ndarray, padding: float, kept: np.ndarray) -> None:
    """A step is kept unless all its scores are `padding`."""
    for step in range(len(kept)):
        c = 0
        while c < scores.shape[1] and is_padding(scores[step, c], padding):
            c += 1
        kept[step] = c < scores.shape[1]


@kernel
def _mark_labels(
    labels: np.ndarray, offsets: np.ndarray, weights: np.ndarray, first: int, last: int, blank: int, padding: float,
    kept: np.ndarray,
) -> int:  # fmt: skip
    """Mark the labels that count. Returns the index of the first bad one, or -1."""
    for row in range(len(offsets) - 1):
        if len(weights) and weights[row] == 0:
            continue
        stop = offsets[row + 1]
        while stop > offsets[row]:
            label = labels[stop - 1]
            if not (label == SKIPPED or is_padding(label, padding) or (first == 1 and label == 0)):
                break
            stop -= 1
        for k in range(offsets[row], stop):
            label = labels[k]
            if label != SKIPPED and not is_padding(label, padding):
                if not (first <= label <= last and label == int(label) and label != blank):
                    return k
                kept[k] = True
    return -1


@kernel
def _add_to_segments(values: np.ndarray, segments: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
    """Add the weighted value of each sequence to its segment, in every row of `sums`."""
    for k in range(len(values)):
        for row in range(len(sums)):
            sums[row, segments[k % len(segments)]] += values[k] * (weights[k] if len(weights) else 1.0)


@kernel
def _gather_scales(grad_scales: np.ndarray, segments: np.ndarray, weights: np.ndarray, scales: np.ndarray) -> None:
    for k in range(len(scales)):
        scales[k] = grad_scales[segments[k % len(segments)]] * (weights[k] if len(weights) else 1.0)


class LabelledSteps(NamedTuple):
    """A checked batch, without its padding. A row of weight 0 is an empty sequence here."""

    #: All steps of the input, padding included, as [steps, classes].
    scores: np.ndarray
    #: For each sequence, the rows of `scores` that count.
    steps: Sequences
    #: For each sequence its labels, as int64 that count from 0.
    classes: Sequences


class SequenceCriterion(BuiltInCriterion, Decoder):
    """Input is [batch, time, classes] and target [batch, length], each an array or `Sequences`.

    Spark passes an array whenever the rows happen to be equally long, so both forms are read by the same rules.
    """

    _not_over_time = "already runs over time; use it without a time-distributed criterion"

    def __init__(
        self, size_average: bool, index_base: int, padding_value: float | None, input_padding_value: float
    ) -> None:
        self.size_average = checks.flag(self._name, "size_average", size_average)
        self.index_base = checks.whole_number(self._name, "index_base", index_base, 0, 1)
        self.padding_value = None if padding_value is None else self._padding("padding_value", padding_value)
        self.input_padding_value = self._padding("input_padding_value", input_padding_value)

    def _padding(self, name: str, value: float) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{self._name}: {name} is {value!r}, expected a number")
        return float(value)

    def _classes(self) -> int | None:
        """The size of the input's last axis, if the criterion fixes it."""
        return None

    def _blank_label(self, n_classes: int) -> int:
        """The label of a class that no target may hold, or -1."""
        return SKIPPED

    @abc.abstractmethod
    def _pair(self, x: Sequences, kept_steps: np.ndarray, y: Sequences, labels: Sequences) -> LabelledSteps:
        """The batch, given which of the steps of `x` are not padding, and the indices of such labels in `y`."""

    @abc.abstractmethod
    def _losses(self, batch: LabelledSteps, scales: np.ndarray, grad: np.ndarray) -> np.ndarray:
        """The loss of each sequence. Unless `scales` is empty, also its gradient times its scale.

        `grad` is like `batch.scores`. Only its rows in `batch.steps` are written.
        """

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        return _SequenceLoss(self, *self._read(input, target, info))

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        scores, steps, classes = self._read(input, target, info)[1]
        kept = scores if len(steps.values) == len(scores) else scores[steps.values]
        nan_rows = rows_with_nan(kept, rows_of(steps))
        if len(nan_rows):  # `decode` refuses NaN. Any number that is no padding will do, since these rows give NaN.
            kept = np.where(np.isnan(kept), self.input_padding_value == 0, kept)
        decoded, labels = self.decode(steps._with(kept)), classes._with(classes.values + self.index_base)
        return of_sequences(decoded, labels, self.index_base, nan_rows, aligned=self._classes() is not None)

    def _read(self, input: object, target: object, info: BatchInfo) -> tuple[Batch, LabelledSteps, BatchInfo]:
        """The checked input in the caller's form, the batch, and its checked info."""
        owner = self._name
        given = one_array(owner, "input", input, checks.floats, info.batched)
        targets = one_array(owner, "target", target, checks.targets, info.batched)
        x, y = self._as_scores(given), _as_labels(targets)
        if x is None or y is None or len(x) != len(y):
            expected = f"{self._input_shape()} and [batch, {'time' if self._classes() else 'labels'}]"
            raise checks.BadShapes(owner, describe_shape(given), describe_shape(targets), expected)
        info, kept_steps = info.for_samples(owner, len(x)), self._kept_steps(x)
        if len(info.weights):
            kept_steps &= np.repeat(info.weights != 0, x.lengths)
        # Sequences without any step do not tell the number of classes.
        labels = self._kept_labels(y, x.values.shape[1] or _MAX_CLASSES, info.weights)
        return given, self._pair(x, kept_steps, y, labels), info

    def _read_input(self, input: object) -> tuple[Sequences, Sequences]:
        """For `decode`: the checked scores, and the indices of their steps that are not padding."""
        given = one_array(self._name, "input", input, checks.floats, False)
        if (x := self._as_scores(given)) is None:
            raise checks.BadShape(self._name, describe_shape(given), self._input_shape())
        return x, indices_where(self._kept_steps(x), x)

    def _nan_score(self, x: Sequences, step: int) -> checks.BadElement:
        """The error of `decode`, whose labels cannot pass a NaN on."""
        position = step, int(np.isnan(x.values[step]).argmax())
        expected = "a score; if steps of NaN are padding, pass input_padding_value=float('nan')"
        return x._reindex_error(checks.BadElement(self._name, "input", position, math.nan, expected))

    def _input_shape(self) -> str:
        return f"[batch, time, {self._classes() or 'classes'}]"

    def _as_scores(self, given: Batch) -> Sequences | None:
        """Sequences of vectors, or None if the shape is wrong."""
        if isinstance(given, np.ndarray) and given.ndim < 2:
            if given.shape != (0,):
                return None
            given = given.reshape(0, 0)
        x, classes = as_sequences(given), self._classes()
        if not len(x.values) and x.values.shape[1:] in ((), (0,)):
            return x._with(x.values.reshape(0, classes or 0))
        fits = x.values.ndim == 2 and x.values.shape[1] > 0 and classes in (None, x.values.shape[1])
        return x if fits else None

    def _kept_steps(self, x: Sequences) -> np.ndarray:
        kept = np.empty(len(x.values), np.bool_)
        _mark_steps(x.values, _as_stored(self.input_padding_value, x.values), kept)
        return kept

    def _kept_labels(self, y: Sequences, n_classes: int, weights: np.ndarray) -> Sequences:
        base, blank, kept = self.index_base, self._blank_label(n_classes), np.zeros(len(y.values), np.bool_)
        padding = _as_stored(SKIPPED if self.padding_value is None else self.padding_value, y.values)
        labels = y.values.astype(np.float64, copy=False)
        if (bad := _mark_labels(labels, y._offsets, weights, base, base + n_classes - 1, blank, padding, kept)) < 0:
            return indices_where(kept, y)
        error = checks.bad_index(self._name, "target", y.values, bad, "a label", base, n_classes)
        if error.value == blank:
            error.expected += f" other than the blank, {blank}; if another class is the blank, name it with blank="
        if error.value == blank or error.value < SKIPPED:
            label = repr(float(error.value)).removesuffix(".0")
            error.expected += f"; if it marks padding, {Remedy.PADDING_VALUE.text(label)}"
        raise y._reindex_error(error)

    def _class_numbers(self, y: Sequences, labels: Sequences) -> Sequences:
        """The checked labels with these indices, counted from 0."""
        return labels._with(y.values[labels.values].astype(np.int64, copy=False) - self.index_base)

    def _real_targets(self, target: Activity) -> list[RealTarget]:
        return []


class _SequenceLoss(BoundLoss):
    """One loss for each sequence. The divisor is the number of labels."""

    def __init__(self, criterion: SequenceCriterion, input: Batch, batch: LabelledSteps, info: BatchInfo) -> None:
        self._criterion, self._batch, self._info = criterion, batch, info
        self._sums = np.zeros((3, info.n_segments))
        _add_to_segments(batch.classes.lengths, info.segments, info.weights, self._sums[DIVISOR:])
        self.input, self.totals = input, Totals._of([Reduction(criterion.size_average)], [self._sums])

    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        (scores, steps, _), info = self._batch, self._info
        if grad_scales is None:
            losses = self._criterion._losses(self._batch, _NO_SCALES, np.empty((0, scores.shape[1]), scores.dtype))
        else:
            out, scales = values_of(cast(Batch, grad_input)).reshape(scores.shape), np.empty(len(steps))
            _gather_scales(grad_scales[0], info.segments, info.weights, scales)
            grad = np.empty_like(out) if accumulate else out
            if len(steps.values) < len(scores):
                is_padded = np.ones(len(scores), np.bool_)
                is_padded[steps.values] = False
                grad[is_padded] = 0
            losses = self._criterion._losses(self._batch, scales, grad)
            if accumulate:
                copy_or_add(out, grad, True)
        _add_to_segments(losses, info.segments, info.weights, self._sums[SUM:DIVISOR])


def indices_where(kept: np.ndarray, sequences: Sequences) -> Sequences:
    """For each sequence, the indices in `sequences.values` at which `kept` is true."""
    indices = kept.nonzero()[0]
    offsets = sequences._offsets
    return Sequences._trusted(indices, offsets if len(indices) == len(kept) else indices.searchsorted(offsets))


def _as_labels(given: Batch) -> Sequences | None:
    """Sequences of numbers, or None if the shape is wrong."""
    if isinstance(given, np.ndarray) and given.ndim < 2:
        return as_sequences(given.reshape(0, 0)) if given.shape == (0,) else None
    y = as_sequences(given)
    return y._with(y.values.ravel()) if y.values.size == len(y.values) else None


def _as_stored(padding: float, array: np.ndarray) -> float:
    """A padding value such as -1e30 is another number in float32."""
    if array.dtype != checks.FLOAT32 or not math.isfinite(padding):
        return float(padding)
    with np.errstate(over="ignore"):
        return float(np.float32(padding))
