"""Criteria that apply another criterion at every time step."""

import contextlib
import copy
import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from sparkdl_criteria.criteria.base import BuiltInCriterion, Criterion, checked_criterion
from sparkdl_criteria.criteria.time_steps import TimeSteps
from sparkdl_criteria.criteria.totals import OverTime, Totals
from sparkdl_criteria.criteria.work import Frame, Work, leaves, map_arrays
from sparkdl_criteria.runtime import checks, threads


class _StepwiseWork(Work):
    """The general route: a clone of the criterion for each time step, each writing its own rows of the gradient."""

    def __init__(self, clones: list[Criterion], input: Any, target: Any, frame: Frame) -> None:
        self.input = input
        cells = len(leaves(input)[0])
        steps = np.resize(frame.columns, cells)
        padding = frame.is_padding(leaves(target)[0])
        kept = np.flatnonzero(~padding.all(axis=tuple(range(1, padding.ndim))))
        ends = np.cumsum(np.bincount(steps[kept], minlength=len(clones)))
        self._cells = np.split(kept[np.argsort(steps[kept], kind="stable")], ends[:-1])

        def bind(step: int) -> Work:
            rows = self._cells[step]
            with self._restating(step):
                x, y = (map_arrays(lambda array: array[rows], side) for side in (input, target))
                return clones[step]._work(x, y, frame.taken(rows))

        self._steps = threads.run_all(bind, range(len(clones)))
        rules = self._steps[0].totals._rules
        self.totals = Totals._of(rules, [np.zeros((3, frame.n_columns)) for _ in rules])
        self._gather_tables()

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None) -> None:
        for array in leaves(gradient) if coefficients is not None else []:
            array[...] = 0

        def run_step(step: int) -> None:
            work = self._steps[step]
            with self._restating(step):
                if coefficients is None:
                    work.run()
                    return
                own = work.new_gradient()
                work.run([column[step : step + 1] for column in coefficients], own)
            for array, rows in zip(leaves(gradient), leaves(own), strict=True):
                array[self._cells[step]] = rows

        threads.run_all(run_step, [step for step, cells in enumerate(self._cells) if len(cells)])
        self._gather_tables()

    def _gather_tables(self) -> None:
        for term, table in enumerate(self.totals._tables):
            table[...] = np.hstack([work.totals._tables[term] for work in self._steps])[:, : table.shape[1]]

    @contextlib.contextmanager
    def _restating(self, step: int) -> Iterator[None]:
        try:
            yield
        except checks.BadElement as error:
            raise error.at(self._cells[step][error.position[0]], *error.position[1:]) from None


class _OverTimeWork(Work):
    """The work of the inner criterion on all cells, seen from outside."""

    def __init__(self, inner: Work, steps: TimeSteps, over_time: OverTime, clones: list[Criterion], shelf: Any) -> None:
        self._inner, self._steps, self._clones, self._shelf = inner, steps, clones, shelf
        self.input = steps.input
        self.totals = Totals._of(
            [rule._replace(over_time=over_time) for rule in inner.totals._rules], inner.totals._tables
        )

    def run(self, coefficients: list[np.ndarray] | None = None, gradient: Any = None) -> None:
        try:
            if coefficients is None:
                self._inner.run()
            else:
                folded = self._steps.fold(gradient)
                self._inner.run(coefficients, folded)
                self._steps.unfold_into(gradient, folded)
        except checks.BadElement as error:
            raise self._steps.restate(error) from None
        if self._clones:
            self._shelf.append(self._clones)


class _TimeDistributed(BuiltInCriterion):
    """What the two criteria share: the choice of route, and the clones of the general one."""

    def __init__(self, criterion: Criterion, fused: bool) -> None:
        self.criterion = checked_criterion(self._name, criterion)
        self.fused = checks.flag(self._name, "fused", fused)
        if any(isinstance(member, _TimeDistributed) for member in criterion._members()):
            raise ValueError(
                f"{self._name}: {criterion._name} already runs over time; merge the two time axes and wrap it once"
            )
        # A call takes a set of clones from here and puts it back, so calls from two threads never share one.
        self._spare_clones: list[list[Criterion]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_spare_clones": []}

    def _members(self) -> Iterator[Criterion]:
        yield self
        yield from self.criterion._members()

    def _over_time(self, steps: TimeSteps, frame: Frame, over_time: OverTime, padding: float | None) -> Work:
        frame = frame.repeated(self._name, steps.lengths)
        frame = frame._replace(columns=steps.steps(), n_columns=steps.longest, padding=padding)
        input, target, clones = steps.folded_input, steps.folded_target, []
        try:
            if self.fused and all(getattr(member, "_built_in", False) for member in self.criterion._members()):
                inner = self.criterion._work(input, target, frame)
            else:
                clones = self._take_clones(max(steps.longest, 1))
                inner = _StepwiseWork(clones[: max(steps.longest, 1)], input, target, frame)
        except checks.BadElement as error:
            raise steps.restate(error) from None
        except checks.BadShapes as error:
            expected = error.expected.partition(";")[0]
            raise steps.bad_shapes(f"what {error.owner} takes at each time step: {expected}") from None
        return _OverTimeWork(inner, steps, over_time, clones, self._spare_clones)

    def _take_clones(self, count: int) -> list[Criterion]:
        try:
            clones = self._spare_clones.pop()
        except IndexError:
            clones = []
        return clones + [copy.deepcopy(self.criterion) for _ in range(count - len(clones))]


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

    def _bind(self, input: Any, target: Any, frame: Frame) -> Work:
        if frame.batched and self.dimension == 1:
            raise ValueError(f"{self._name}: dimension is 1, but that axis holds the rows here; use dimension=2")
        steps = TimeSteps(self._name, input, target, self.dimension - 1)
        return self._over_time(steps, frame, OverTime.MEAN if self.size_average else OverTime.SUM, None)


class TimeDistributedMaskCriterion(_TimeDistributed):
    """The loss per unpadded target of [batch, time, ...] or `Sequences`.

    Targets equal to `padding_value` (NaN is allowed) add nothing and get a zero gradient, whatever their inputs hold.
    With n[t] unpadded targets at step t and L[t] the loss of `criterion` on those alone, the loss is

        sum(L[t] * n[t] if the criterion averages else L[t]) / sum(n[t]),

    and 0 if everything is padding. `fused=False` runs a clone of the criterion per step, as is always done for a
    user's own criterion.
    """

    def __init__(
        self, criterion: Criterion, padding_value: float = checks.UNSTATED_ZERO, *, fused: bool = True
    ) -> None:
        super().__init__(criterion, fused)
        criterion._require_additive(self._name)
        zero_based = any(getattr(member, "index_base", 1) == 0 for member in criterion._members())
        if zero_based and padding_value is checks.UNSTATED_ZERO:
            raise ValueError(
                f"{self._name}: the default padding_value of 0 would drop class 0 of a criterion with index_base=0; "
                "pass padding_value=-1, or whichever value marks your padding"
            )
        is_nan = isinstance(padding_value, numbers.Real) and math.isnan(padding_value)
        self.padding_value = (
            math.nan if is_nan else checks.real_number(self._name, "padding_value", padding_value, "[-inf, inf]")
        )

    def _bind(self, input: Any, target: Any, frame: Frame) -> Work:
        return self._over_time(TimeSteps(self._name, input, target), frame, OverTime.MASKED, float(self.padding_value))
