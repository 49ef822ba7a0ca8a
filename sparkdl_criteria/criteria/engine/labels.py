"""The base of criteria whose targets are class labels: shapes, label checks, class weights and divisors."""

import abc
import math
from typing import Any, ClassVar

import numpy as np

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import as_type_of, is_whole
from sparkdl_criteria.backend.simd.vector_math import ZERO
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.devices import DeviceArray
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tables import shapes_of
from sparkdl_criteria.criteria.engine import plain
from sparkdl_criteria.criteria.engine.advice import for_sequences, for_steps
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion
from sparkdl_criteria.criteria.engine.batch import WHOLE, BatchInfo, cuda_binding, is_padding, weight_vector
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.formulas import one_array
from sparkdl_criteria.criteria.engine.loops import CountedWork, Kernel, Rows, ScanWork, counting
from sparkdl_criteria.criteria.engine.totals import OverTime, Reduction
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget

SKIPPED = -1
# What segmentation data sets give pixels without a class.
_VOID = 255
_EQUAL_WEIGHTS = np.empty(0)

#: How to read labels: the first class, a label to skip beside -1, whether there is a mask, and its padding.
#: The numbers are integers if the labels are, since AVX2 cannot convert a vector of those to floats.
Coding = tuple[float, float, bool, float]
#: The flat target, how to read it, the number of classes, and their weights or an empty array.
Labels = tuple[np.ndarray, Coding, int, np.ndarray]


@helper
def judge(label: Any, coding: Coding, size: int) -> tuple[bool, bool, bool]:
    """Whether a label adds to the count of targets, whether it is skipped, and whether it names a class."""
    base, ignored, masked, padding = coding
    padded = masked & is_padding(label, padding)
    skipped = padded | (label == SKIPPED) | (label == ignored)
    return not (padded if masked else skipped), skipped, (label >= base) & (label < base + size) & is_whole(label)


@helper
def read_classes(given: Labels, first: int, classes: np.ndarray) -> np.ndarray:
    """Turn labels that `_count_labels` has checked into classes counted from 0, or SKIPPED."""
    labels, coding = given[0][first:], given[1]
    for k in range(len(classes)):
        label = as_type_of(labels[k], coding[0])
        classes[k] = np.int32(SKIPPED if judge(label, coding, given[2])[1] else label - coding[0])
    return classes


@helper
def plane_run(first: int, done: int, labels: np.ndarray, size: int, plane: int) -> tuple[int, np.ndarray]:
    """The next of a block's labels that lie in one sample, and where their class 0 starts in [batch, size, plane]."""
    sample, place = divmod(first + done, plane)
    return sample * size * plane + place, labels[done : done + plane - place]


@helper
def class_weight(weights: np.ndarray, label: int) -> float:
    """The weight of a class counted from 0."""
    return weights[label] if len(weights) else 1.0


@helper
def weigh(weight: float, loss: float) -> float:
    """The product, with 0 for an infinite loss of weight 0. NaN stays NaN."""
    return ZERO if (weight == ZERO) & (abs(loss) == np.inf) else weight * loss


@counting
@helper
def _count_labels(first: int, divisors: Any, counts: Any, target: Any, coding: Coding, size: int, weights: Any) -> int:
    labels, base, wrong = target[first:], coding[0], 0
    for k in range(len(counts)):
        counted, skipped, valid = judge(as_type_of(labels[k], base), coding, size)
        divisors[k] = 0.0 if skipped else (1.0 if valid else -1.0)
        counts[k] = 1.0 if counted else 0.0
        wrong += not (skipped | valid)
    if wrong or len(weights):
        for k in range(len(counts)):
            if divisors[k] < 0:
                return first + k
            if divisors[k] > 0 and len(weights):
                divisors[k] = weights[np.int64(labels[k] - base)]
    return -1


class LabelReader(BuiltInCriterion):
    """Input is [batch, classes], or [classes] for one sample; the target has a label per sample, and -1 is skipped."""

    #: The axes that follow the classes in the input and the batch in the target, or None for any number of them.
    _plane_axes: ClassVar[tuple[str, ...] | None] = ()
    #: What messages call the input's second axis.
    _class_axis: str = "classes"
    #: Whether a label adds its class weight to the divisor, or 1.
    _weights_divide: ClassVar[bool] = True

    def __init__(self, weights: Any, size_average: bool, index_base: int) -> None:
        self.weights = None if weights is None else weight_vector(self._name, "weights", weights)
        self.size_average = checks.flag(self._name, "size_average", size_average)
        self.index_base = checks.whole_number(self._name, "index_base", index_base, 0, 1)

    @abc.abstractmethod
    def _labelled(self, x: np.ndarray, frame: BatchInfo, samples: int, plane: int, labels: Labels) -> CountedWork:
        """The work, whose labels are then checked and counted."""

    def _divisor(self, input: Any, target: Any, samples: int) -> float:
        """A subclass that redefines `forward` is taken to average as its parent does, over the labels' weights."""
        return self._bind(input, target, WHOLE).totals.total_weight

    def _way_to_ignore(self) -> Remedy:
        return Remedy.REPLACE_LABEL

    def _ignored(self) -> int:
        return SKIPPED

    def _correct_divisors(
        self, work: CountedWork, frame: BatchInfo, target: np.ndarray, samples: int, plane: int
    ) -> None:
        """For a criterion that does not divide by its labels."""

    def _bind(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        owner = self._name
        if isinstance(input, Sequences) or isinstance(target, Sequences):
            raise self._bad_shapes(input, target, True)
        x = one_array(owner, "input", input, checks.floats, frame)
        y = one_array(owner, "target", target, checks.targets, frame)
        samples, classes, plane = self._layout(x, y, frame)
        frame = frame.sized(owner, samples)
        weights = self._class_weights(classes if samples else None)
        if type(x) is DeviceArray:
            return cuda_binding(owner).LabelWork(self, x, y, frame, (samples, classes, plane), weights)
        labels = y.ravel(), self._coding(y, frame), classes
        work = self._labelled(x, frame, samples, plane, (*labels, weights))
        bad = work.count(_count_labels, (*labels, weights if self._weights_divide else _EQUAL_WEIGHTS))
        if bad >= 0:
            raise self._bad_label(y, bad, classes, frame)
        self._correct_divisors(work, frame, y, samples, plane)
        return work

    def _coding(self, y: np.ndarray, frame: BatchInfo) -> Coding:
        (masked, padding), ignored = frame.padding_for(y), self._ignored()
        number = int if y.dtype.kind != "f" and padding.is_integer() and abs(padding) + ignored < 2**53 else float
        return number(self.index_base), number(ignored), masked, number(padding)

    def _class_weights(self, classes: int | None) -> np.ndarray:
        """Empty if they are equal. They are checked on each call, since the attribute may have been set."""
        if self.weights is None:
            return _EQUAL_WEIGHTS
        weights = checks.floats(self._name, "weights", self.weights, checks.FLOAT64)
        if classes is not None and weights.shape != (classes,):
            raise ValueError(
                f"{self._name}: weights has {weights.size} entries, expected one for each of {classes} classes"
            )
        return weights

    def _layout(self, x: np.ndarray, y: np.ndarray, frame: BatchInfo) -> tuple[int, int, int]:
        """The numbers of samples, of classes, and of labels in a sample."""
        axes = self._plane_axes
        if x.shape == (0,) and not y.size:  # An empty list does not tell the shape of a sample.
            return 0, 0, 1
        shape = x.shape if frame.batched or x.ndim > 1 + len(axes or ()) else (1, *x.shape)
        if axes == () and len(shape) > 2:
            shape = (shape[0], *([length for length in shape[1:] if length != 1] or [1]))
        if len(shape) < 2 or (axes is not None and len(shape) != 2 + len(axes)):
            raise self._bad_shapes(x, y, len(shape) > 2 + len(axes or ()))
        samples, classes, *plane = shape
        if not checks.same_squeezed_shape((samples, *plane), y.shape) or (y.size and not classes):
            raise self._bad_shapes(x, y, False)
        return samples, classes, math.prod(plane)

    def _bad_shapes(self, input: Any, target: Any, perhaps_sequences: bool) -> checks.BadShapes:
        rest = ", ..." if self._plane_axes is None else "".join(f", {axis}" for axis in self._plane_axes)
        expected = f"[batch, {self._class_axis}{rest}] and [batch{rest}]"
        advice = (for_sequences if perhaps_sequences else for_steps)(input, target, takes_vectors=False)
        return checks.BadShapes(self._name, shapes_of(input), shapes_of(target), expected, advice)

    def _bad_label(self, target: np.ndarray, flat_index: int, classes: int, frame: BatchInfo) -> checks.BadElement:
        """The complaint about a label out of range, with the way to ignore it if it looks meant for that."""
        error = checks.bad_index(self._name, "target", target, flat_index, "a label", self.index_base, classes)
        if error.value < SKIPPED or error.value == _VOID:
            remedy = self._way_to_ignore() if frame.padding is None else Remedy.PADDING_VALUE
            label = repr(float(error.value)).removesuffix(".0")
            error.expected += f"; if it marks targets to ignore, {remedy.text(label)}"
        return error

    def _masks_elements(self) -> bool:
        return True

    def _real_targets(self, target: Any) -> list[RealTarget]:
        return []


class LabelCriterion(LabelReader):
    """A loss that one kernel computes from the scores and the label."""

    #: Whether the kernel's block is `staged`.
    _staged: ClassVar[bool] = False

    @abc.abstractmethod
    def _kernel(self, classes: int, plane: int, weights: np.ndarray) -> tuple[Kernel, tuple[Any, ...]]:
        """A `summing` kernel and its settings.

        Its block takes (first, scales, losses, gradients, inputs, labels, *settings).
        """

    def _if_plain(self, input: Any, target: Any, differentiates: bool, frame: BatchInfo = WHOLE) -> plain.Result:
        """A frame with padding is that of the cells of `TimeDistributedMaskCriterion`."""
        if self._plane_axes or not plain.is_input(input) or input.ndim != 2:
            return None
        samples, classes = input.shape
        if not plain.is_target(target, (samples,)):
            return None
        labels = target, self._coding(target, frame), classes, (weights := self._class_weights(classes))
        kernel, settings = self._kernel(classes, 1, weights)
        dividing = labels if self._weights_divide else (*labels[:3], _EQUAL_WEIGHTS)
        if (table := plain.counted(_count_labels, frame, samples, dividing)) is None:
            return None
        rule = Reduction(self.size_average, 1.0, OverTime.NO_TIME if frame.padding is None else OverTime.MASKED)
        rows = (classes, ()) if self._staged else None
        return plain.summed(kernel, rule, table, frame, input, samples, differentiates, (labels, *settings), rows)

    def _labelled(self, x: np.ndarray, frame: BatchInfo, samples: int, plane: int, labels: Labels) -> CountedWork:
        kernel, settings = self._kernel(labels[2], plane, labels[3])
        rows = Rows(labels[2]) if self._staged else None
        return ScanWork(Reduction(self.size_average), x, frame, samples, plane, kernel, (labels, *settings), rows)
