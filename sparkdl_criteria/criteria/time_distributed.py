"""Criteria that apply another criterion at every time step."""

import contextlib
import math
import numbers
from collections.abc import Iterator

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.devices import DeviceArray
from sparkdl_criteria.core.tables import Activity, ActivityLike
from sparkdl_criteria.core.warn import WarnOnce
from sparkdl_criteria.criteria.engine import zero_padding
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion, Criterion, bind, checked_criterion
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.predictions import Predictions
from sparkdl_criteria.criteria.engine.scores import ScoreFormat
from sparkdl_criteria.criteria.engine.stepwise import Clones, StepwiseLoss
from sparkdl_criteria.criteria.engine.time_steps import TimeSteps
from sparkdl_criteria.criteria.engine.totals import OverTime, Reduction, Totals
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget


class _OverTimeLoss(BoundLoss):
    """The inner criterion bound to the folded batch, in the caller's shapes and with the steps' losses combined."""

    def __init__(self, inner: BoundLoss, steps: TimeSteps, over_time: OverTime, offsets: np.ndarray | None) -> None:
        self.input, self._inner, self._steps, self._offsets = steps.input, inner, steps, offsets
        reductions = [Reduction(averages, weight, over_time) for averages, weight, _ in inner.totals._reductions]
        self.totals = Totals._of(reductions, inner.totals._sums)

    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        folded = self._steps.fold(grad_input)
        try:
            self._inner.run(grad_scales, folded, accumulate)
        except checks.BadElement as error:
            raise self._steps.reindex_error(error) from None
        self._steps.unfold_into(grad_input, folded)

    def group_offsets(self) -> list[np.ndarray]:
        offsets = self._offsets
        return [np.array([0, sums.shape[1]]) if offsets is None else offsets for sums in self.totals._sums]


@contextlib.contextmanager
def _naming_steps(steps: TimeSteps) -> Iterator[None]:
    """Restate an error about the folded batch as one about the caller's."""
    try:
        yield
    except checks.BadElement as error:
        raise steps.reindex_error(error) from None
    except checks.BadShapes as error:
        raise steps.bad_shapes(f"what {error.owner} takes at each time step: {error.expected}") from None


class _TimeDistributed(BuiltInCriterion):
    """What the two criteria share: binding the inner criterion to all time steps at once, or a copy of it to each."""

    _not_over_time = "already runs over time; merge the two time axes and wrap it once"

    def __init__(self, criterion: Criterion, fused: bool) -> None:
        self.criterion = checked_criterion(self._name, criterion)
        self.fused = checks.flag(self._name, "fused", fused)
        # A call takes a set of clones from here and puts it back, so calls from two threads never share one.
        self._spare_clones: list[Clones] = []
        self._check_members(criterion._members())

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_spare_clones": []}

    def _bind_steps(self, steps: TimeSteps, outer: BatchInfo, over_time: OverTime, padding: float | None) -> BoundLoss:
        members, (info, offsets) = self.criterion._members(), steps.step_info(outer, padding)
        self._check_members(members)
        x, y = steps.folded_input, steps.folded_target
        fused = (self.fused or isinstance(x, DeviceArray)) and all(member._built_in for member in members)
        with _naming_steps(steps):
            if fused or offsets is not None:  # With groups the segments are not the steps, and there is no gradient.
                inner = bind(self.criterion, x, y, info)
            else:
                inner = StepwiseLoss(self.criterion, self._spare_clones, x, y, info)
        return _OverTimeLoss(inner, steps, over_time, offsets)

    def _step_predictions(self, steps: TimeSteps, padding: float | None) -> Predictions:
        with _naming_steps(steps):
            read = self.criterion._predictions(
                steps.folded_input, steps.folded_target, BatchInfo(True, padding=padding)
            )
        return read._in_rows(np.repeat(np.arange(steps.n_sequences), steps.lengths))

    def _check_members(self, members: list[Criterion]) -> None:
        """Also run on each call, since a container may have gained parts."""
        for member in members:
            if member._not_over_time:
                raise ValueError(f"{self._name}: {member._name} {member._not_over_time}")

    def _child_members(self) -> list[Criterion]:
        return [self.criterion]

    def _masks_elements(self) -> bool:
        return self.criterion._masks_elements()

    def _score_format(self) -> ScoreFormat | None:
        inner = self.criterion._score_format()
        return inner and inner._replace(over_time=True)

    def _reads_binary_logits(self) -> bool:
        return self.criterion._reads_binary_logits()

    def _loss_warning(self, loss: float) -> str | None:
        return self.criterion._loss_warning(loss)

    def _require_additive(self, owner: str) -> None:
        if not self._built_in:
            raise ValueError(
                f"{owner}: {self._name} redefines forward, which hides its time steps; put your loss inside one"
            )
        super()._require_additive(owner)


class TimeDistributedCriterion(_TimeDistributed):
    """The sum, over the time steps, of `criterion` on the samples of that step.

    Input and target are [batch, time, ...] or `Sequences`. With `Sequences`, a step holds the sequences that reach it.

    Parameters
    ----------
    criterion : Criterion
        The loss of one step.
    size_average : bool, default False
        Whether to divide the sum by the number of steps.
    dimension : int, default 2
        The time axis of input and target, counted from 1.
    fused : bool, default True
        Whether one kernel computes all steps. Otherwise each step gets a copy of the criterion, as it always does for
        a NumPy criterion of your own.

    Examples
    --------
    >>> x, y = np.array([[[1.0], [3.0]]]), np.zeros((1, 2, 1))
    >>> sdc.TimeDistributedCriterion(sdc.MSECriterion()).forward(x, y)
    10.0
    """

    def __init__(
        self, criterion: Criterion, size_average: bool = False, dimension: int = 2, *, fused: bool = True
    ) -> None:
        super().__init__(criterion, fused)
        self.size_average = checks.flag(self._name, "size_average", size_average)
        self.dimension = checks.whole_number(self._name, "dimension", dimension)

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        if info.batched and self.dimension == 1:
            raise ValueError(f"{self._name}: dimension is 1, but that axis holds the rows here; use dimension=2")
        steps = TimeSteps(self._name, input, target, self.dimension - 1)
        return self._bind_steps(steps, info, OverTime.MEAN if self.size_average else OverTime.SUM, None)

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        return self._step_predictions(TimeSteps(self._name, input, target, self.dimension - 1), None)

    def _score_format(self) -> ScoreFormat | None:
        return super()._score_format() if self.dimension == 2 else None


class TimeDistributedMaskCriterion(_TimeDistributed):
    """The loss per unpadded target of [batch, time, ...] or `Sequences`.

    Padded targets add nothing and get a zero gradient, whatever their inputs hold. With n[t] unpadded targets at step
    t and L[t] the loss of `criterion` on those alone, the loss is

        sum(L[t] * n[t] if the criterion averages else L[t]) / sum(n[t]),

    and 0 if everything is padding.

    Parameters
    ----------
    criterion : Criterion
        The loss of one step.
    padding_value : float, default 0
        The target that marks padding. For real-valued targets pad with NaN: BigDL's default of 0 drops every true 0,
        and warns if it meets one.
    fused : bool, default True
        Whether one kernel computes all steps. Otherwise each step gets a copy of the criterion, as it always does for
        a NumPy criterion of your own.

    Examples
    --------
    >>> scores, labels = np.zeros((2, 3, 4)), np.array([[1, 4, 2], [3, 0, 0]])
    >>> totals = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion()).totals(scores, labels)
    >>> round(totals.loss, 4), totals.count
    (1.3863, 4.0)
    """

    _has_cuda_kernels = True
    _warn_once = WarnOnce()

    def __init__(
        self, criterion: Criterion, padding_value: float = checks.UNSTATED_ZERO, *, fused: bool = True
    ) -> None:
        is_nan = isinstance(padding_value, numbers.Real) and math.isnan(padding_value)
        self.padding_value = (
            math.nan if is_nan else checks.real_number(self._name, "padding_value", padding_value, "[-inf, inf]")
        )
        if padding_value is checks.UNSTATED_ZERO:
            self.padding_value = padding_value
        self._warn_once = WarnOnce()
        super().__init__(criterion, fused)

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        if target is None:
            raise TypeError(f"{self._name}: target is None, expected an array that marks the padding")
        steps = TimeSteps(self._name, input, target)
        bound = self._bind_steps(steps, info, OverTime.MASKED, float(self.padding_value))
        for real in self._masked_by_default(steps.folded_target):
            if real.masks_inner(steps.n_sequences) if steps.is_rectangular else real.masks_any():
                self._warn_once(zero_padding.WARNING)
        return bound

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        return self._step_predictions(TimeSteps(self._name, input, target), float(self.padding_value))

    def _check_members(self, members: list[Criterion]) -> None:
        super()._check_members(members)
        for member in members:
            if not member._built_in:
                member._require_additive(self._name)
        for member in members if self.padding_value is checks.UNSTATED_ZERO else ():
            if getattr(member, "index_base", 1) == 0:
                raise ValueError(
                    f"{self._name}: the default padding_value of 0 would drop class 0 of a criterion with "
                    "index_base=0; pass padding_value=-1, or whichever value marks your padding"
                )

    def _repr_shows(self, value: object, default: object) -> bool:
        """A padding value of 0 that the user stated is not the same as the default, which warns."""
        return value is not default if default is checks.UNSTATED_ZERO else super()._repr_shows(value, default)

    def _masking_members(self, target: Activity) -> list[tuple[Criterion, Activity]]:
        return [(self, target)]

    def _masked_by_default(self, target: Activity) -> list[RealTarget]:
        if self.padding_value is not checks.UNSTATED_ZERO or not self._warn_once.is_due:
            return []
        return [real for real in self.criterion._real_targets(target) if isinstance(real.values, np.ndarray)]

    def _nan_is_padding(self) -> bool:
        return math.isnan(self.padding_value)
