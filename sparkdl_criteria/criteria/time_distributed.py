"""Criteria that apply another criterion at every time step."""

import contextlib
import copy
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.backend import parallel
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.devices import DeviceArray
from sparkdl_criteria.core.tables import clear, copy_or_add, leaves, map_arrays
from sparkdl_criteria.core.warn import WarnOnce
from sparkdl_criteria.criteria.engine import plain, zero_padding
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion, Criterion, checked_criterion
from sparkdl_criteria.criteria.engine.batch import WHOLE, BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.labels import LabelCriterion
from sparkdl_criteria.criteria.engine.time_steps import TimeSteps
from sparkdl_criteria.criteria.engine.totals import OverTime, Totals
from sparkdl_criteria.criteria.engine.zero_padding import RealTarget


class _StepwiseWork(BoundLoss):
    """The general route: a clone of the criterion for each time step, each writing its own rows of the gradient."""

    def __init__(self, clones: list[Criterion], input: Any, target: Any, frame: BatchInfo) -> None:
        self.input = input
        # All steps add to the one gradient of such weights, so they take turns.
        self._shares_weights = bool(clones[0]._parameters())
        cells = len(leaves(input)[0])
        steps, kept = frame.each_column(cells), np.flatnonzero(frame.unpadded(target, cells))
        ends = np.cumsum(np.bincount(steps[kept], minlength=len(clones)))
        self._cells = np.split(kept[np.argsort(steps[kept], kind="stable")], ends[:-1])

        self._steps: list[Any] = [None] * len(clones)

        def bind(step: int, *_: int) -> None:
            rows = self._cells[step]
            with checks.reindexing_errors(rows):
                x, y = (map_arrays(lambda array: array[rows], side) for side in (input, target))
                self._steps[step] = clones[step]._work(x, y, frame.taken(rows).in_one_column())

        parallel.parallel_for(bind, len(clones), len(clones))
        rules = self._steps[0].totals._reductions
        self.totals = Totals._of(rules, [np.zeros((3, frame.n_columns)) for _ in rules])
        self._gather_tables()

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None, add: bool = False) -> None:
        if not add:
            clear(gradient)

        def run_step(step: int) -> None:
            work = self._steps[step]
            with checks.reindexing_errors(self._cells[step]):
                if coefficients is None:
                    work.run()
                    return
                own = work.new_grad_input()
                work.run([column[step : step + 1] for column in coefficients], own)
            copy_or_add(gradient, own, add, self._cells[step])

        steps = [step for step, cells in enumerate(self._cells) if len(cells)]
        for batch in [[step] for step in steps] if self._shares_weights else [steps]:
            parallel.parallel_for(lambda k, _, __, some: run_step(some[k]), len(batch), len(batch), batch)
        self._gather_tables()

    def _gather_tables(self) -> None:
        for term, table in enumerate(self.totals._tables):
            table[...] = np.hstack([work.totals._tables[term] for work in self._steps])[:, : table.shape[1]]


class _OverTimeWork(BoundLoss):
    """The work of the inner criterion on all cells, seen from outside."""

    def __init__(
        self, inner: BoundLoss, steps: TimeSteps, over_time: OverTime, offsets: np.ndarray, done: Callable[[], None]
    ) -> None:
        self._inner, self._steps, self._offsets, self._done = inner, steps, offsets, done
        self.input = steps.input
        rules = [rule._replace(over_time=over_time) for rule in inner.totals._reductions]
        self.totals = Totals._of(rules, inner.totals._tables)

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None, add: bool = False) -> None:
        folded = self._steps.fold(gradient)
        try:
            self._inner.run(coefficients, folded, add)
        except checks.BadElement as error:
            raise self._steps.reindex_error(error) from None
        self._steps.unfold_into(gradient, folded)
        self._done()

    def group_offsets(self) -> list[np.ndarray]:
        return [self._offsets] * len(self.totals._tables)


class _Clones(NamedTuple):
    """Copies of a criterion, and the attributes that it had when they were made."""

    criteria: list[Criterion]
    attributes: list[Any]


class _TimeDistributed(BuiltInCriterion):
    """What the two criteria share: the choice of route, and the clones of the general one."""

    def __init__(self, criterion: Criterion, fused: bool) -> None:
        self.criterion = checked_criterion(self._name, criterion)
        self.fused = checks.flag(self._name, "fused", fused)
        # A call takes a set of clones from here and puts it back, so calls from two threads never share one.
        self._spare_clones: list[_Clones] = []
        self._check_members(list(criterion._members()))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_spare_clones": []}

    def _children(self) -> list[Criterion]:
        return [self.criterion]

    def _masks_elements(self) -> bool:
        return self.criterion._masks_elements()

    def _loss_warning(self, loss: float) -> str | None:
        return self.criterion._loss_warning(loss)

    def _require_additive(self, owner: str) -> None:
        if not self._built_in:
            raise ValueError(
                f"{owner}: {self._name} redefines forward, which hides its time steps; put your loss inside one"
            )
        super()._require_additive(owner)

    def _check_members(self, members: list[Criterion]) -> None:
        """Also run on each call, since a container may have gained parts."""
        if any(isinstance(member, _TimeDistributed) for member in members):
            raise ValueError(
                f"{self._name}: {self.criterion._name} already runs over time; merge the two time axes and wrap it once"
            )

    def _over_time(self, steps: TimeSteps, outer: BatchInfo, over_time: OverTime, padding: float | None) -> BoundLoss:
        members, (frame, offsets) = list(self.criterion._members()), steps.frame(outer)
        self._check_members(members)
        input, target, frame = steps.folded_input, steps.folded_target, frame._replace(padding=padding)
        on_gpu = isinstance(input, DeviceArray)
        fused = (self.fused or on_gpu) and all(member._built_in for member in members)
        try:
            if fused or len(offsets) != 2:  # With groups the columns are no longer steps, and there is no gradient.
                return _OverTimeWork(
                    self.criterion._work(input, target, frame), steps, over_time, offsets, lambda: None
                )
            count = max(frame.n_columns, 1)
            clones = self._take_clones(members, count)
            inner = _StepwiseWork(clones.criteria[:count], input, target, frame)
            return _OverTimeWork(inner, steps, over_time, offsets, lambda: self._spare_clones.append(clones))
        except checks.BadElement as error:
            raise steps.reindex_error(error) from None
        except checks.BadShapes as error:
            raise steps.bad_shapes(f"what {error.owner} takes at each time step: {error.expected}") from None

    def _take_clones(self, members: list[Criterion], count: int) -> _Clones:
        """Clones are kept between calls, unless the user has since set an attribute of the original."""
        attributes, clones = [value for member in members for value in (member, *vars(member).values())], []
        with contextlib.suppress(IndexError):
            spare = self._spare_clones.pop()
            if list(map(id, spare.attributes)) == list(map(id, attributes)):
                clones = spare.criteria
        shared = {id(parameter): parameter for parameter in self._parameters()}
        added = [copy.deepcopy(self.criterion, dict(shared)) for _ in range(count - len(clones))]
        return _Clones(clones + added, attributes)


class TimeDistributedCriterion(_TimeDistributed):
    """The sum over time steps of `criterion` on that step, divided by the number of steps if `size_average`.

    Time is axis `dimension` of input and target, counted from 1. With `Sequences`, a step holds the sequences that
    reach it. `fused=False` runs a clone of the criterion per step, as is always done for a user's own criterion.
    """

    def __init__(
        self, criterion: Criterion, size_average: bool = False, dimension: int = 2, *, fused: bool = True
    ) -> None:
        super().__init__(criterion, fused)
        self.size_average = checks.flag(self._name, "size_average", size_average)
        self.dimension = checks.whole_number(self._name, "dimension", dimension)

    def _bind(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        if frame.batched and self.dimension == 1:
            raise ValueError(f"{self._name}: dimension is 1, but that axis holds the rows here; use dimension=2")
        steps = TimeSteps(self._name, input, target, self.dimension - 1)
        return self._over_time(steps, frame, OverTime.MEAN if self.size_average else OverTime.SUM, None)


class TimeDistributedMaskCriterion(_TimeDistributed):
    """The loss per unpadded target of [batch, time, ...] or `Sequences`.

    Targets equal to `padding_value` (NaN is allowed) add nothing and get a zero gradient, whatever their inputs hold.
    With n[t] unpadded targets at step t and L[t] the loss of `criterion` on those alone, the loss is

        sum(L[t] * n[t] if the criterion averages else L[t]) / sum(n[t]),

    and 0 if everything is padding. For real-valued targets pad with NaN: BigDL's default of 0 drops every true 0, and
    warns if it meets one. `fused=False` runs a clone of the criterion per step, as is always done for a user's own
    criterion.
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

    def _check_members(self, members: list[Criterion]) -> None:
        super()._check_members(members)
        self.criterion._require_additive(self._name)
        if self.padding_value is checks.UNSTATED_ZERO and any(
            getattr(member, "index_base", 1) == 0 for member in members
        ):
            raise ValueError(
                f"{self._name}: the default padding_value of 0 would drop class 0 of a criterion with index_base=0; "
                "pass padding_value=-1, or whichever value marks your padding"
            )

    def _if_plain(self, input: Any, target: Any, differentiates: bool) -> plain.Result:
        inner = self.criterion
        if not (self.fused and isinstance(inner, LabelCriterion) and inner._built_in and plain.is_input(input)):
            return None
        if input.ndim != 3 or not plain.is_target(target, input.shape[:2]):
            return None
        self._check_members([inner])
        frame = BatchInfo(True, WHOLE.weights, np.arange(input.shape[1]), input.shape[1], float(self.padding_value))
        result = inner._if_plain(input.reshape(target.size, -1), target.ravel(), differentiates, frame)
        return (result[0], result[1].reshape(input.shape)) if result and differentiates else result

    def _bind(self, input: Any, target: Any, frame: BatchInfo) -> BoundLoss:
        if target is None:
            raise TypeError(f"{self._name}: target is None, expected an array that marks the padding")
        steps = TimeSteps(self._name, input, target)
        work = self._over_time(steps, frame, OverTime.MASKED, float(self.padding_value))
        for real in self._masked_by_default(steps.folded_target):
            if real.masks_inner(len(steps.lengths)) if steps.is_rectangular else real.masks_any():
                self._warn_once(zero_padding.WARNING)
        return work

    def _masked_by_default(self, target: Any) -> list[RealTarget]:
        """The targets in host memory that could lose true zeros to a padding which the user never chose."""
        if self.padding_value is not checks.UNSTATED_ZERO or not self._warn_once.is_due:
            return []
        return [real for real in self.criterion._real_targets(target) if isinstance(real.values, np.ndarray)]

    def _nan_is_padding(self) -> bool:
        return math.isnan(self.padding_value)
