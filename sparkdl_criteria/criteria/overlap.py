"""Criteria on the overlap of the predicted and the true region of each class, over the whole batch."""

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.tables import Activity, ActivityLike, leaves
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.class_sums import ClassSums
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED
from sparkdl_criteria.criteria.engine.labels import LabelReader
from sparkdl_criteria.criteria.engine.totals import COUNT, OverlapReduction, Totals


class _OverlapLoss(BoundLoss):
    """The first look at `totals` fills all their sums, so `run` has only the gradient to add."""

    def __init__(
        self, x: np.ndarray, softmax: ClassSums, alpha: float, beta: float, reduction: OverlapReduction
    ) -> None:
        self.input, self._softmax, self._reduction = x, softmax, reduction
        # From the sums of p y, p and y to Tversky's numerator and divisor, doubled so that `smooth` is that of Dice.
        self._to_fraction = np.array([[2, 0, 0], [2 * (1 - alpha - beta), 2 * alpha, 2 * beta]])
        self._totals: Totals | None = None

    @property
    def totals(self) -> Totals:  # type: ignore[override]
        return self._totals or self._forward(None)

    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        if grad_scales is not None:
            self._softmax.backward(self._to_fraction.T @ grad_scales[0], leaves(grad_input)[0], accumulate)

    def group_offsets(self) -> list[np.ndarray]:
        _, groups, classes = self._softmax.shape
        return [np.arange(groups + 1) * classes]

    def _run_alone(self, grad_input: Activity) -> None:
        """Keeping the softmax in `grad_input` takes a fifth less time than computing it twice."""
        self.run(self._forward(leaves(grad_input)[0])._grad_scales(), grad_input)

    def _forward(self, grad: np.ndarray | None) -> Totals:
        sums = self._softmax.forward(grad).reshape(3, -1)
        sums[:COUNT] = self._to_fraction @ sums
        self._totals = Totals._of([self._reduction], [sums])
        return self._totals


class _OverlapCriterion(LabelReader):
    """What soft Dice and Tversky share: all but the factors of the two kinds of error."""

    _plane_axes = None
    _not_over_time = (
        "sums over the whole batch; use it unwrapped, on logits [batch, classes, time] padded with label -1"
    )

    def __init__(self, smooth: float, include_background: bool, index_base: int, ignore_label: int | None) -> None:
        super().__init__(None, True, index_base)
        self.smooth = checks.real_number(self._name, "smooth", smooth, "[0, inf)")
        self.include_background = checks.flag(self._name, "include_background", include_background)
        self.ignore_label = (
            None if ignore_label is None else checks.whole_number(self._name, "ignore_label", ignore_label, -(2**31))
        )

    def _error_factors(self) -> tuple[float, float]:
        """Those of the false positives and of the false negatives."""
        return 0.5, 0.5

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        x, labels, loop = self._read(input, target, info)
        if labels.n_classes == 1:
            raise ValueError(
                f"{self._name}: input has shape {x.shape} and so one class, whose softmax is always 1; "
                "give the background a logit too"
            )
        softmax = ClassSums(x, labels, loop.per_sample, loop.info)
        reduction = OverlapReduction(not self.include_background, self.smooth)
        return _OverlapLoss(x, softmax, *self._error_factors(), reduction)

    def _ignored(self) -> int:
        return SKIPPED if self.ignore_label is None else self.ignore_label

    def _way_to_ignore(self) -> Remedy:
        return Remedy.IGNORE_LABEL if self.ignore_label is None else super()._way_to_ignore()

    def _bad_shapes(self, input: object, target: object, perhaps_sequences: bool) -> checks.BadShapes:
        error = super()._bad_shapes(input, target, False)
        if perhaps_sequences:  # The usual advice is a time-distributed criterion, which cannot hold this one.
            error.advice = "pad the samples to one shape, with the classes on axis 1 and the label -1 in the padding"
        return error


class SoftDiceCriterion(_OverlapCriterion):
    """1 - the mean over classes of (2 sum(p y) + smooth) / (sum(p) + sum(y) + smooth).

    The input is logits of [batch, classes, ...] with at least two classes, and the target has labels of [batch, ...].
    p is the softmax over the classes and y the one-hot label. The sums run over all pixels of the batch, but for those
    with the label -1 or `ignore_label`. In `fit` that is the batch of all workers, and in `evaluate` the whole
    DataFrame.

    A class that no label names scores smooth / (sum(p) + smooth), which is near 0 until the model rules it out
    everywhere. If no pixel counts, the loss and the gradient are 0.

    Parameters
    ----------
    smooth : float, default 1e-5
        The smoothing term, at least 0.
    include_background : bool, default True
        Whether the first class is part of the mean. If not, its pixels still count against the other classes.
    index_base : {1, 0}
        The label of the first class.
    ignore_label : int, optional
        A label whose pixels are left out of all sums, such as 255.

    See Also
    --------
    DiceCoefficientCriterion : BigDL's loss, on the probabilities of each sample alone.

    Examples
    --------
    >>> logits, labels = np.zeros((1, 2, 4)), np.array([[1, 2, 2, 2]])
    >>> round(sdc.SoftDiceCriterion().forward(logits, labels), 4)  # 1 - (1/3 + 3/5) / 2
    0.5333
    >>> both = sdc.MultiCriterion().add(sdc.SoftmaxWithCriterion()).add(sdc.SoftDiceCriterion())
    >>> round(both.forward(logits, labels), 4)  # log(2) more
    1.2265
    """

    def __init__(
        self,
        *,
        smooth: float = 1e-5,
        include_background: bool = True,
        index_base: int = 1,
        ignore_label: int | None = None,
    ) -> None:
        super().__init__(smooth, include_background, index_base, ignore_label)


class TverskyCriterion(_OverlapCriterion):
    """1 - the mean over classes of (2 TP + smooth) / (2 (TP + alpha FP + beta FN) + smooth).

    With p the softmax and y the one-hot label, TP is sum(p y), FP is sum(p (1 - y)) and FN is sum((1 - p) y). With
    `alpha` and `beta` of 0.5 it equals `SoftDiceCriterion`, whose shapes, sums and empty cases it shares.

    Parameters
    ----------
    alpha, beta : float
        The factors of the false positives and of the false negatives. They are at least 0, and not both 0. A larger
        `beta` favours recall.
    smooth : float, default 1e-5
        The smoothing term, at least 0.
    include_background : bool, default True
        Whether the first class is part of the mean. If not, its pixels still count against the other classes.
    index_base : {1, 0}
        The label of the first class.
    ignore_label : int, optional
        A label whose pixels are left out of all sums, such as 255.

    Examples
    --------
    >>> logits, labels = np.zeros((1, 2, 4)), np.array([[1, 2, 2, 2]])
    >>> criterion = sdc.TverskyCriterion(0.3, 0.7, include_background=False)
    >>> round(criterion.forward(logits, labels), 4)  # 1 - 1.5 / (1.5 + 0.3 * 0.5 + 0.7 * 1.5)
    0.4444
    """

    def __init__(
        self,
        alpha: float,
        beta: float,
        *,
        smooth: float = 1e-5,
        include_background: bool = True,
        index_base: int = 1,
        ignore_label: int | None = None,
    ) -> None:
        super().__init__(smooth, include_background, index_base, ignore_label)
        self.alpha = checks.real_number(self._name, "alpha", alpha, "[0, inf)")
        self.beta = checks.real_number(self._name, "beta", beta, "[0, inf)")
        if not (self.alpha or self.beta):
            raise ValueError(f"{self._name}: alpha and beta are 0, so no error would count; raise one of them")

    def _error_factors(self) -> tuple[float, float]:
        return self.alpha, self.beta
