"""Criteria for one class label per sample, pixel or voxel.

Labels start at `index_base`, and -1 is skipped. If nothing is left, or its weights add up to 0, the loss is 0.
"""

import functools

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.backend.jit import helper
from sparkdl_criteria.backend.simd.intrinsics import accumulate, as_type_of, scratch
from sparkdl_criteria.backend.thread_pool import ParallelKernel
from sparkdl_criteria.backend.tuples import rows_of
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.devices import DeviceArray
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.criteria.engine import likelihood, softmax
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED, Labels, read_classes
from sparkdl_criteria.criteria.engine.labels import LabelCriterion
from sparkdl_criteria.criteria.engine.loops import (
    BLOCK,
    Arrays,
    KernelArgs,
    ReductionLoop,
    buffered,
    clear,
    loss_kernel,
)
from sparkdl_criteria.criteria.engine.scores import ScoreKind
from sparkdl_criteria.criteria.engine.totals import COUNT, DIVISOR

_NEGATIVE_LOSS_WARNING = (
    "the loss is negative, so the input is no log-probabilities and training only inflates it; "
    "use a cross entropy criterion, which takes raw scores, or end the model with LogSoftMax"
)


class _LogLikelihood(LabelCriterion):
    logProbAsInput = True

    def _kernel(self, classes: int, plane: int, weights: np.ndarray) -> tuple[ParallelKernel, KernelArgs]:
        return (likelihood.planes, (plane,)) if self._plane_axes else (likelihood.rows, (self.logProbAsInput,))

    def _cuda_loss(self, x: DeviceArray, labels: Labels, loop: ReductionLoop) -> BoundLoss:
        from sparkdl_criteria.criteria.engine.cuda.losses import bind_likelihood  # Importing it loads CUDA.

        return bind_likelihood(x, labels, loop, bool(self.size_average), self.logProbAsInput)

    def _score_kind(self) -> ScoreKind:
        return "log_probabilities" if self.logProbAsInput else "probabilities"

    def _loss_warning(self, loss: float) -> str | None:
        return f"{self._name}: {_NEGATIVE_LOSS_WARNING}" if loss < 0 else None


class ClassNLLCriterion(_LogLikelihood):
    """Negative log-likelihood: -weights[y] * x[y], divided by the summed weights of the labels.

    The input holds log-probabilities, as `LogSoftMax` gives them, and only x[y] is read. Input is [batch, classes] and
    target [batch], or [classes] and one number. A label of -1 is skipped, and if nothing is left the loss is 0.

    Parameters
    ----------
    weights : array-like of shape [classes], optional
        A weight of at least 0 for each class. By default all are 1.
    size_average : bool, default True
        Whether to divide the sum by the summed weights of the labels.
    logProbAsInput : bool, default True
        If False, the input holds probabilities. They are clipped to [1e-8, 1] before the logarithm, and outside that
        range the derivative is 0, unlike BigDL's.
    index_base : {0, 1}, default 1
        The label of the first class.

    Examples
    --------
    >>> log_p = np.array([[-1.0, -0.5], [-0.25, -2.0]])
    >>> sdc.ClassNLLCriterion(weights=[1, 3]).forward(log_p, [1, 2])  # (1 * 1 + 3 * 2) / (1 + 3)
    1.75
    """

    _has_cuda_kernels = True

    def __init__(
        self,
        weights: ArrayLike | None = None,
        size_average: bool = True,
        logProbAsInput: bool = True,
        *,
        index_base: int = 1,
    ) -> None:
        super().__init__(weights, size_average, index_base)
        self.logProbAsInput = checks.flag(self._name, "logProbAsInput", logProbAsInput)


class SpatialClassNLLCriterion(_LogLikelihood):
    """`ClassNLLCriterion` at each pixel: -weights[y] * x[y]. Not in BigDL.

    Input is [batch, classes, height, width] of log-probabilities, and target [batch, height, width]. The divisor is the
    summed weight of the labels of all pixels, which `totals` shows as `total_weight`. A label of -1 is skipped, and if
    nothing is left the loss is 0.

    Parameters
    ----------
    weights : array-like of shape [classes], optional
        A weight of at least 0 for each class. By default all are 1.
    size_average : bool, default True
        Whether to divide the sum by the summed weights of the labels.
    index_base : {0, 1}, default 1
        The label of the first class.

    Examples
    --------
    >>> log_p = np.array([[[[-1.0, -0.25]], [[-0.5, -2.0]]]])  # Two classes, 1 × 2 pixels.
    >>> sdc.SpatialClassNLLCriterion().forward(log_p, [[[1, 2]]])  # (1 + 2) / 2
    1.5
    """

    _has_cuda_kernels = True
    _plane_axes = ("height", "width")

    def __init__(self, weights: ArrayLike | None = None, size_average: bool = True, *, index_base: int = 1) -> None:
        super().__init__(weights, size_average, index_base)


class _Softmax(LabelCriterion):
    label_smoothing = 0.0
    gamma = 0.0

    def _smoothing(self, classes: int, weights: np.ndarray) -> softmax.Smoothing | None:
        if not (self.label_smoothing and classes):
            return None
        return softmax.Smoothing.of(self.label_smoothing, classes, weights)

    def _kernel(self, classes: int, plane: int, weights: np.ndarray) -> tuple[ParallelKernel, KernelArgs]:
        settings = self._smoothing(classes, weights), float(self.gamma) or None
        if plane != 1:
            return softmax.planes, (*settings, plane)
        return softmax.short_rows if classes <= softmax.FEW_CLASSES else softmax.rows, settings

    def _cuda_loss(self, x: DeviceArray, labels: Labels, loop: ReductionLoop) -> BoundLoss:
        from sparkdl_criteria.criteria.engine.cuda.losses import bind_cross_entropy  # Importing it loads CUDA.

        smoothing = self._smoothing(labels.n_classes, self._class_weights(None))
        return bind_cross_entropy(x, labels, loop, bool(self.size_average), smoothing)


class CrossEntropyCriterion(_Softmax):
    """Softmax cross entropy: -weights[y] * log(softmax(x)[y]), divided by the summed weights of the labels.

    This is `LogSoftMax` and `ClassNLLCriterion` in one. The input holds raw scores, and a score of -inf rules its class
    out. Input is [batch, classes] and target [batch], or [classes] and one number. A label of -1 is skipped, and if
    nothing is left the loss is 0.

    Parameters
    ----------
    weights : array-like of shape [classes], optional
        A weight of at least 0 for each class. By default all are 1.
    size_average : bool, default True
        Whether to divide the sum by the summed weights of the labels.
    index_base : {0, 1}, default 1
        The label of the first class.
    label_smoothing : float in [0, 1], default 0
        The fraction of each label's loss that is spread evenly over all classes, each with its class weight, as in
        PyTorch. It does not change the divisor.

    Examples
    --------
    >>> loss, grad = sdc.CrossEntropyCriterion().forward_backward(np.zeros((1, 4)), [2])
    >>> round(loss, 4), grad  # log 4, and softmax(x) minus the one-hot label
    (1.3863, array([[ 0.25, -0.75, 0.25, 0.25]]))
    """

    _has_cuda_kernels = True

    def __init__(
        self,
        weights: ArrayLike | None = None,
        size_average: bool = True,
        *,
        index_base: int = 1,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weights, size_average, index_base)
        self.label_smoothing = checks.real_number(self._name, "label_smoothing", label_smoothing, "[0, 1]")


class SpatialCrossEntropyCriterion(CrossEntropyCriterion):
    """`CrossEntropyCriterion` at each pixel: -weights[y] * log(softmax(x)[y]). Not in BigDL.

    Input is [batch, classes, height, width] of raw scores, and target [batch, height, width]. The divisor is the summed
    weight of the labels of all pixels, which `totals` shows as `total_weight`. A label of -1 is skipped, and if nothing
    is left the loss is 0.

    Parameters
    ----------
    weights : array-like of shape [classes], optional
        A weight of at least 0 for each class. By default all are 1.
    size_average : bool, default True
        Whether to divide the sum by the summed weights of the labels.
    index_base : {0, 1}, default 1
        The label of the first class.
    label_smoothing : float in [0, 1], default 0
        The fraction of each label's loss that is spread evenly over all classes, each with its class weight, as in
        PyTorch. It does not change the divisor.

    Examples
    --------
    >>> totals = sdc.SpatialCrossEntropyCriterion().totals(np.zeros((1, 4, 2, 2)), [[[1, 4], [2, -1]]])
    >>> round(totals.loss, 4), totals.total_weight  # log 4 at each of three pixels
    (1.3863, 3.0)
    """

    _has_cuda_kernels = True
    _plane_axes = ("height", "width")


class VolumetricCrossEntropyCriterion(CrossEntropyCriterion):
    """`CrossEntropyCriterion` at each voxel: -weights[y] * log(softmax(x)[y]). Not in BigDL.

    Input is [batch, classes, depth, height, width] of raw scores, and target [batch, depth, height, width]. The divisor
    is the summed weight of the labels of all voxels, which `totals` shows as `total_weight`. A label of -1 is skipped,
    and if nothing is left the loss is 0.

    Parameters
    ----------
    weights : array-like of shape [classes], optional
        A weight of at least 0 for each class. By default all are 1.
    size_average : bool, default True
        Whether to divide the sum by the summed weights of the labels.
    index_base : {0, 1}, default 1
        The label of the first class.
    label_smoothing : float in [0, 1], default 0
        The fraction of each label's loss that is spread evenly over all classes, each with its class weight, as in
        PyTorch. It does not change the divisor.

    Examples
    --------
    >>> totals = sdc.VolumetricCrossEntropyCriterion().totals(np.zeros((1, 4, 2, 2, 2)), np.ones((1, 2, 2, 2), int))
    >>> round(totals.loss, 4), totals.total_weight  # log 4 at each of eight voxels
    (1.3863, 8.0)
    """

    _has_cuda_kernels = True
    _plane_axes = ("depth", "height", "width")


class FocalCriterion(_Softmax):
    """The focal loss (Lin et al., 2017): -weights[y] * (1 - p) ** gamma * log(p), with p = softmax(x)[y].

    Input is [batch, classes, ...] of raw scores, and target [batch, ...]. The divisor is the summed weight of the
    labels. A label of -1 is skipped, and if nothing is left the loss is 0. Not in BigDL.

    Parameters
    ----------
    gamma : float, default 2
        How strongly labels that are already likely are discounted. 0 gives `CrossEntropyCriterion`.
    weights : array-like of shape [classes], optional
        The paper's alpha, a weight of at least 0 for each class. By default all are 1.
    size_average : bool, default True
        Whether to divide the sum by the summed weights of the labels.
    index_base : {0, 1}, default 1
        The label of the first class.

    Examples
    --------
    >>> round(sdc.FocalCriterion(gamma=2).forward([[0.0, 0.0]], [1]), 4)  # (1 - 1/2)² log 2
    0.1733
    """

    _plane_axes = None

    def __init__(
        self, gamma: float = 2.0, weights: ArrayLike | None = None, size_average: bool = True, *, index_base: int = 1
    ) -> None:
        super().__init__(weights, size_average, index_base)
        self.gamma = checks.real_number(self._name, "gamma", gamma, "[0, inf)")


class SoftmaxWithCriterion(_Softmax):
    """Caffe's cross entropy: -log(softmax(x)[y]), with a label to ignore and a choice of divisor.

    Input is [batch, classes, ...] of raw scores, and target [batch, ...]. The softmax is over the classes; on more than
    two axes BigDL's is over the last one. A label of -1 is skipped, and if nothing is left the loss is 0.

    Parameters
    ----------
    ignore_label : int, optional
        Another label that is skipped.
    normalize_mode : {"VALID", "FULL", "BATCH_SIZE", "NONE"}, default "VALID"
        The divisor: the number of labels that are not skipped, of all labels, or of samples, or no divisor.
    index_base : {0, 1}, default 1
        The label of the first class.
    label_smoothing : float in [0, 1], default 0
        The fraction of each label's loss that is spread evenly over all classes, as in PyTorch.

    Examples
    --------
    >>> criterion = sdc.SoftmaxWithCriterion(ignore_label=255, normalize_mode="FULL")
    >>> round(criterion.forward(np.zeros((2, 4)), [3, 255]), 4)  # log 4 / 2
    0.6931
    """

    _plane_axes = None
    _MODES = ("VALID", "FULL", "BATCH_SIZE", "NONE")

    def __init__(
        self,
        ignore_label: int | None = None,
        normalize_mode: str = "VALID",
        *,
        index_base: int = 1,
        label_smoothing: float = 0.0,
    ) -> None:
        owner = self._name
        if normalize_mode not in self._MODES:
            raise ValueError(f"{owner}: normalize_mode is {normalize_mode!r}, expected one of {', '.join(self._MODES)}")
        super().__init__(None, normalize_mode != "NONE", index_base)
        self.normalize_mode = normalize_mode
        self.ignore_label = (
            None if ignore_label is None else checks.whole_number(owner, "ignore_label", ignore_label, -(2**31))
        )
        self.label_smoothing = checks.real_number(owner, "label_smoothing", label_smoothing, "[0, 1]")

    def _way_to_ignore(self) -> Remedy:
        return Remedy.IGNORE_LABEL if self.ignore_label is None else super()._way_to_ignore()

    def _ignored(self) -> int:
        return SKIPPED if self.ignore_label is None else self.ignore_label

    def _read(self, input: object, target: object, info: BatchInfo) -> tuple[np.ndarray, Labels, ReductionLoop]:
        x, labels, loop = super()._read(input, target, info)
        info, samples, sums = loop.info, loop.samples, loop.sums
        if self.normalize_mode == "BATCH_SIZE":
            sums[DIVISOR] = info.with_padding_as_weights(labels.target, samples).segment_weights(samples)
        elif self.normalize_mode == "FULL":
            sums[DIVISOR] = info.segment_weights(samples) * loop.per_sample if info.padding is None else sums[COUNT]
        return x, labels, loop


@helper
def _squared_errors(x: np.ndarray, corner: np.ndarray | None, grad: np.ndarray, factor: float) -> float:
    """The sum of (x - corner)², where None stands for zeros. `grad` gets each error times `factor`."""
    total = 0.0
    for c in range(len(x)):
        error = np.float64(x[c])
        if corner is not None:
            error -= corner[c]
        total = accumulate(total, error * error)
        if len(grad):
            grad[c] = factor * error
    return total


@loss_kernel
@buffered
@helper
def _simplex_distance(
    first: int, scales: np.ndarray, losses: np.ndarray, grads: Arrays, inputs: Arrays, labels: Labels,
    diagonal: np.ndarray, below: np.ndarray,
) -> None:  # fmt: skip
    size = labels.n_classes
    classes = read_classes(labels, first, scratch(BLOCK, np.int32(0))[: len(losses)])
    for k, label in enumerate(classes):
        x, grad = rows_of(inputs + grads, first + k, size)
        total, factor = 0.0, as_type_of(2 * scales[k] / size, x)
        if label == SKIPPED:
            clear(grad)
        else:
            # A corner is `below` up to its label, then `diagonal`, then 0. Each part is a loop without a branch.
            total = _squared_errors(x[:label], below, grad, factor)
            total += _squared_errors(x[label : label + 1], diagonal[label:], grad[label:], factor)
            total += _squared_errors(x[label + 1 :], None, grad[label + 1 :], factor)
        losses[k] = total / size


class ClassSimplexCriterion(LabelCriterion):
    """The mean squared error to the label's corner of a regular simplex, averaged over the labels.

    Input is [batch, n_classes] and target [batch], or [n_classes] and one number. A label of -1 is skipped, and if
    nothing is left the loss is 0. The corners lie on the unit sphere. The first is (1, 0, ...), and every corner's last
    coordinate is 0.

    Parameters
    ----------
    n_classes : int
        The number of classes, at least 2.
    index_base : {0, 1}, default 1
        The label of the first class.

    Examples
    --------
    >>> sdc.ClassSimplexCriterion(2).forward([[1.0, 0.0]], [2])  # The corners are (1, 0) and (-1, 0): (2² + 0²) / 2
    2.0
    """

    _buffered = True

    def __init__(self, n_classes: int, *, index_base: int = 1) -> None:
        super().__init__(None, True, index_base)
        self.n_classes = checks.whole_number(self._name, "n_classes", n_classes, 2)

    def _kernel(self, classes: int, plane: int, weights: np.ndarray) -> tuple[ParallelKernel, KernelArgs]:
        if classes and classes != self.n_classes:
            raise ValueError(
                f"{self._name}: input has {classes} numbers per sample, expected n_classes={self.n_classes}"
            )
        return _simplex_distance, _corners(classes)

    def _score_format(self) -> None:
        return None


@functools.lru_cache(maxsize=8)
def _corners(classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The corners are the rows of a triangular matrix. Returns its diagonal, and each column's one value below that."""
    later = np.arange(classes - 1.0, -1, -1)
    diagonal = np.sqrt(classes * later / ((classes - 1) * (later + 1)))
    return diagonal, -diagonal / np.maximum(later, 1)
