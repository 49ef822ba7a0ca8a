"""Criteria for one class label per sample, pixel or voxel.

Labels start at `index_base`, and -1 is skipped. If nothing is left, or its weights add up to 0, the loss is 0.
"""

import functools
from typing import Any

import numpy as np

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
from sparkdl_criteria.criteria.engine.loops import BLOCK, KernelArgs, ReductionLoop, buffered, clear, loss_kernel
from sparkdl_criteria.criteria.engine.totals import COUNT, DIVISOR

_NEGATIVE = (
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

    def _scores(self) -> str:
        return "log_probabilities" if self.logProbAsInput else "probabilities"

    def _loss_warning(self, loss: float) -> str | None:
        return f"{self._name}: {_NEGATIVE}" if loss < 0 else None


class ClassNLLCriterion(_LogLikelihood):
    """-weights[y] * x[y], where x holds log-probabilities, divided by the summed weights of the labels.

    Input is [batch, classes] and target [batch], or [classes] and one number. Labels start at `index_base`; -1 is
    skipped, and if nothing is left the loss is 0. Only x[y] is read. With `logProbAsInput` false x holds
    probabilities, which are clipped to [1e-8, 1]; outside that range the derivative is 0.
    """

    _has_cuda_kernels = True

    def __init__(
        self, weights: Any = None, size_average: bool = True, logProbAsInput: bool = True, *, index_base: int = 1
    ) -> None:
        super().__init__(weights, size_average, index_base)
        self.logProbAsInput = checks.flag(self._name, "logProbAsInput", logProbAsInput)


class SpatialClassNLLCriterion(_LogLikelihood):
    """`ClassNLLCriterion` at each pixel: input is [batch, classes, height, width] and target [batch, height, width].

    The divisor is the summed weight of the labels of all pixels, which `totals` shows as `total_weight`.
    """

    _has_cuda_kernels = True
    _plane_axes = ("height", "width")

    def __init__(self, weights: Any = None, size_average: bool = True, *, index_base: int = 1) -> None:
        super().__init__(weights, size_average, index_base)


class _Softmax(LabelCriterion):
    label_smoothing = 0.0
    gamma = 0.0

    def _smoothing(self, classes: int, weights: np.ndarray) -> softmax.Smoothing | None:
        if not (self.label_smoothing and classes):
            return None
        shares = (weights if len(weights) else np.ones(classes)) * (self.label_smoothing / classes)
        return 1.0 - self.label_smoothing, float(shares.sum()), shares

    def _kernel(self, classes: int, plane: int, weights: np.ndarray) -> tuple[ParallelKernel, tuple[Any, ...]]:
        settings = self._smoothing(classes, weights), float(self.gamma) or None
        if plane != 1:
            return softmax.planes, (*settings, plane)
        return softmax.short_rows if classes <= softmax.FEW_CLASSES else softmax.rows, settings

    def _cuda_loss(self, x: DeviceArray, labels: Labels, loop: ReductionLoop) -> BoundLoss:
        from sparkdl_criteria.criteria.engine.cuda.losses import bind_cross_entropy  # Importing it loads CUDA.

        smoothing = self._smoothing(labels.n_classes, self._class_weights(None))
        return bind_cross_entropy(x, labels, loop, bool(self.size_average), smoothing)


class CrossEntropyCriterion(_Softmax):
    """-weights[y] * log(softmax(x)[y]), divided by the summed weights of the labels: LogSoftMax and ClassNLL in one.

    Input is [batch, classes] and target [batch], or [classes] and one number. Labels start at `index_base`; -1 is
    skipped, and if nothing is left the loss is 0. A score of -inf rules its class out. `label_smoothing` moves that
    share of each label's loss evenly to all classes, each with its own weight, as in PyTorch.
    """

    _has_cuda_kernels = True

    def __init__(
        self, weights: Any = None, size_average: bool = True, *, index_base: int = 1, label_smoothing: float = 0.0
    ) -> None:
        super().__init__(weights, size_average, index_base)
        self.label_smoothing = checks.real_number(self._name, "label_smoothing", label_smoothing, "[0, 1]")


class SpatialCrossEntropyCriterion(CrossEntropyCriterion):
    """Cross entropy at each pixel: input is [batch, classes, height, width] and target [batch, height, width].

    The divisor is the summed weight of the labels of all pixels, which `totals` shows as `total_weight`.
    """

    _has_cuda_kernels = True
    _plane_axes = ("height", "width")


class VolumetricCrossEntropyCriterion(CrossEntropyCriterion):
    """Cross entropy at each voxel: input is [batch, classes, depth, height, width], and the target lacks the classes.

    The divisor is the summed weight of the labels of all voxels, which `totals` shows as `total_weight`.
    """

    _has_cuda_kernels = True
    _plane_axes = ("depth", "height", "width")


class FocalCriterion(_Softmax):
    """Cross entropy times (1 - p) ** gamma, where p is the label's probability (Lin et al., 2017). Not in BigDL.

    Input is [batch, classes, ...] of raw scores and target [batch, ...]. `weights` is the paper's alpha for each
    class. The divisor is the summed weight of the labels, so a `gamma` of 0 gives `CrossEntropyCriterion`.
    """

    _plane_axes = None

    def __init__(
        self, gamma: float = 2.0, weights: Any = None, size_average: bool = True, *, index_base: int = 1
    ) -> None:
        super().__init__(weights, size_average, index_base)
        self.gamma = checks.real_number(self._name, "gamma", gamma, "[0, inf)")


class SoftmaxWithCriterion(_Softmax):
    """Caffe's cross entropy, for input [batch, classes, ...] and target [batch, ...]. `ignore_label` is skipped too.

    `normalize_mode` names the divisor: the labels that are not skipped ("VALID"), all labels ("FULL"), the samples
    ("BATCH_SIZE"), or "NONE".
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
def _squared_errors(x: np.ndarray, corner: Any, slopes: np.ndarray, factor: Any) -> float:
    total = 0.0
    for c in range(len(x)):
        error = np.float64(x[c])
        if corner is not None:
            error -= corner[c]
        total = accumulate(total, error * error)
        if len(slopes):
            slopes[c] = factor * error
    return total


@loss_kernel
@buffered
@helper
def _simplex_distance(
    first: int, scales: Any, losses: Any, grads: Any, inputs: Any, given: Labels, diagonal: Any, below: Any
) -> None:
    size = given.n_classes
    labels = read_classes(given, first, scratch(BLOCK, np.int32(0))[: len(losses)])
    for k, label in enumerate(labels):
        x, slopes = rows_of(inputs + grads, first + k, size)
        total, factor = 0.0, as_type_of(2 * scales[k] / size, x)
        if label == SKIPPED:
            clear(slopes)
        else:
            # A corner is `below` up to its label, then `diagonal`, then 0. Each part is a loop without a choice.
            total = _squared_errors(x[:label], below, slopes, factor)
            total += _squared_errors(x[label : label + 1], diagonal[label:], slopes[label:], factor)
            total += _squared_errors(x[label + 1 :], None, slopes[label + 1 :], factor)
        losses[k] = total / size


class ClassSimplexCriterion(LabelCriterion):
    """The mean squared error to the label's corner of a regular simplex, whose corners lie on the unit sphere.

    Input is [batch, n_classes] and target [batch], or [n_classes] and one number. Labels start at `index_base`, and -1
    is skipped. The first corner is (1, 0, ...), and every corner's last coordinate is 0.
    """

    _buffered = True

    def __init__(self, n_classes: int, *, index_base: int = 1) -> None:
        super().__init__(None, True, index_base)
        self.n_classes = checks.whole_number(self._name, "n_classes", n_classes, 2)

    def _kernel(self, classes: int, plane: int, weights: np.ndarray) -> tuple[ParallelKernel, tuple[Any, ...]]:
        if classes and classes != self.n_classes:
            raise ValueError(
                f"{self._name}: input has {classes} numbers per sample, expected n_classes={self.n_classes}"
            )
        return _simplex_distance, _corners(classes)

    def _score_format(self) -> None:
        return None


@functools.lru_cache(maxsize=8)
def _corners(classes: int) -> tuple[np.ndarray, np.ndarray]:
    """They form a triangular matrix in which a column has one value below the diagonal: the diagonal, and those."""
    later = np.arange(classes - 1.0, -1, -1)
    diagonal = np.sqrt(classes * later / ((classes - 1) * (later + 1)))
    return diagonal, -diagonal / np.maximum(later, 1)
