"""The base of criteria whose targets are class labels: shapes, label checks, class weights and divisors."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.backend.thread_pool import ParallelKernel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.devices import DeviceArray
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tables import Activity, ActivityLike, shapes_of
from sparkdl_criteria.criteria.engine.advice import for_sequences, for_steps
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion
from sparkdl_criteria.criteria.engine.batch import WHOLE_BATCH, BatchInfo, weight_vector
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels, count_labels
from sparkdl_criteria.criteria.engine.loops import KernelArgs, KernelLoss, ReductionLoop
from sparkdl_criteria.criteria.engine.operands import one_array
from sparkdl_criteria.criteria.engine.predictions import Predictions, of_class_scores
from sparkdl_criteria.criteria.engine.scores import ScoreFormat, ScoreKind
from sparkdl_criteria.criteria.engine.totals import Reduction
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget

# The label that segmentation data sets give to pixels without a class.
_VOID = 255
_EQUAL_WEIGHTS = np.empty(0)


class LabelReader(BuiltInCriterion):
    """Input is [batch, classes], or [classes] for one sample; the target has a label per sample, and -1 is skipped."""

    #: The axes that follow the classes in the input and the batch in the target, or None for any number of them.
    _plane_axes: ClassVar[tuple[str, ...] | None] = ()
    #: What messages call the input's second axis.
    _class_axis: str = "classes"
    #: Whether a label adds its class weight to the divisor, or 1.
    _weights_divide: ClassVar[bool] = True

    def __init__(self, weights: ArrayLike | None, size_average: bool, index_base: int) -> None:
        self.weights = None if weights is None else weight_vector(self._name, "weights", weights)
        self.size_average = checks.flag(self._name, "size_average", size_average)
        self.index_base = checks.whole_number(self._name, "index_base", index_base, 0, 1)

    def _read(self, input: object, target: object, info: BatchInfo) -> tuple[np.ndarray, Labels, ReductionLoop]:
        """The checked input, the checked labels, and a loop over them with its divisors and counts filled."""
        owner = self._name
        if isinstance(input, Sequences) or isinstance(target, Sequences):
            raise self._bad_shapes(input, target, True)
        x = one_array(owner, "input", input, checks.floats, info.batched)
        y = one_array(owner, "target", target, checks.targets, info.batched)
        samples, classes, plane = self._sizes(x, y, info.batched)
        loop = ReductionLoop(info.for_samples(owner, samples), samples, plane)
        weights = self._class_weights(classes if samples else None)
        (masked, padding), ignored = info.padding_for(y), self._ignored()
        if type(x) is DeviceArray:  # Its labels are checked and counted by `run`.
            labels = Labels(y, classes, weights, self.index_base, ignored, masked, padding)
            return x, labels, loop  # type: ignore[return-value]
        number = int if y.dtype.kind != "f" and padding.is_integer() and abs(padding) + ignored < 2**53 else float
        labels = Labels(y.ravel(), classes, weights, number(self.index_base), number(ignored), masked, number(padding))
        if (bad := loop.count(count_labels, (labels, self._weights_divide))) >= 0:
            raise self._bad_label(y, bad, classes, masked)
        return x, labels, loop

    def _sizes(self, x: np.ndarray, y: np.ndarray, batched: bool) -> tuple[int, int, int]:
        """The numbers of samples, of classes, and of labels in a sample."""
        axes, shape = self._plane_axes, x.shape
        if shape == (0,) and not y.size:  # An empty list does not tell the shape of a sample.
            return 0, 0, 1
        if not batched and len(shape) <= 1 + len(axes or ()):
            shape = (1, *shape)
        if axes == () and len(shape) > 2:
            shape = (shape[0], *([length for length in shape[1:] if length != 1] or [1]))
        if len(shape) < 2 or (axes is not None and len(shape) != 2 + len(axes)):
            raise self._bad_shapes(x, y, len(shape) > 2 + len(axes or ()))
        samples, classes, plane = shape[0], shape[1], shape[2:]
        if not checks.same_squeezed_shape((samples, *plane), y.shape) or (not classes and y.size):
            raise self._bad_shapes(x, y, False)
        return samples, classes, math.prod(plane)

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

    def _ignored(self) -> int:
        """A label that is skipped as -1 is."""
        return SKIPPED

    def _way_to_ignore(self) -> Remedy:
        return Remedy.REPLACE_LABEL

    def _bad_shapes(self, input: object, target: object, perhaps_sequences: bool) -> checks.BadShapes:
        rest = ", ..." if self._plane_axes is None else "".join(f", {axis}" for axis in self._plane_axes)
        expected = f"[batch, {self._class_axis}{rest}] and [batch{rest}]"
        advice = (for_sequences if perhaps_sequences else for_steps)(input, target, takes_vectors=False)
        return checks.BadShapes(self._name, shapes_of(input), shapes_of(target), expected, advice)

    def _bad_label(self, target: np.ndarray, flat_index: int, classes: int, masked: bool) -> checks.BadElement:
        """The error for a label out of range. If it looks meant to be ignored, the message says how."""
        error = checks.bad_index(self._name, "target", target, flat_index, "a label", self.index_base, classes)
        if error.value < SKIPPED or error.value == _VOID:
            remedy = Remedy.PADDING_VALUE if masked else self._way_to_ignore()
            label = repr(float(error.value)).removesuffix(".0")
            error.expected += f"; if it marks targets to ignore, {remedy.text(label)}"
        return error

    def _divisor(self, input: Activity, target: "Activity | None", count: int) -> float:
        """A subclass that redefines `forward` is taken to average as its parent does, over the labels' weights."""
        return self._bind(input, target, WHOLE_BATCH).totals.total_weight

    def _score_format(self) -> ScoreFormat | None:
        return ScoreFormat(self._score_kind(), self.index_base, False, self._plane_axes == ())

    def _score_kind(self) -> ScoreKind:
        return "logits"

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        if self._score_format() is None:
            raise ValueError(f"{self._name}: its input is no score for each class, which a metric needs")
        x, labels, loop = self._read(input, target, info)
        skipped = (labels.target == SKIPPED) | (labels.target == labels.ignored)
        if info.padding is not None:
            skipped |= info.is_padding(labels.target)
        scores = x.reshape(loop.samples, x.size // max(len(labels.target), 1), loop.per_sample)
        read = of_class_scores(scores, labels.target, skipped, self.index_base, self._score_kind())
        return dataclasses.replace(read, _scalar_targets=np.ndim(cast(ArrayLike, target)) < 2)

    def _masks_elements(self) -> bool:
        return True

    def _real_targets(self, target: Activity) -> list[RealTarget]:
        return []


class LabelCriterion(LabelReader):
    """A loss that one kernel computes from the scores and the label."""

    #: Whether the kernel's block is `buffered`.
    _buffered: ClassVar[bool] = False

    @abc.abstractmethod
    def _kernel(self, classes: int, plane: int, weights: np.ndarray) -> tuple[ParallelKernel, KernelArgs]:
        """A `loss_kernel` and its settings. After the usual arguments, its block takes (labels, *settings)."""

    def _cuda_loss(self, x: DeviceArray, labels: Labels, loop: ReductionLoop) -> BoundLoss:
        """The same on a GPU, for a class that `_has_cuda_kernels`."""
        raise NotImplementedError

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        x, labels, loop = self._read(input, target, info)
        if isinstance(x, DeviceArray):
            bound: Any = self._cuda_loss(x, labels, loop)
            bound.bad_label = self._bad_label
            return bound
        kernel, settings = self._kernel(labels.n_classes, loop.per_sample, labels.weights)
        row_size = labels.n_classes if self._buffered else None
        return KernelLoss(x, loop, Reduction(self.size_average), kernel, (labels, *settings), row_size)
