"""Time steps one by one, each with its own copy of the criterion. This serves criteria that are written in NumPy."""

import contextlib
import copy
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.parallel import parallel_for
from sparkdl_criteria.core import checks
from sparkdl_criteria.core.tables import Activity, clear, copy_or_add, leaves, map_arrays
from sparkdl_criteria.criteria.engine.base import Criterion, bind
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.totals import Totals


class Clones(NamedTuple):
    """Copies of a criterion, and the attributes that it had when they were made."""

    criteria: list[Criterion]
    attributes: list[object]


class StepwiseLoss(BoundLoss):
    """A folded batch whose segments are the time steps. The steps run on several threads, hence the copies.

    The copies come from `spare` and return there after `run`.
    """

    def __init__(
        self, criterion: Criterion, spare: list[Clones], input: Activity, target: Activity, info: BatchInfo
    ) -> None:
        n_steps, size = max(info.n_segments, 1), len(leaves(input)[0])
        self.input, self._spare, self._clones = input, spare, _take_clones(criterion, spare, n_steps)
        self._has_weights = bool(criterion._parameters())
        steps, kept = info.segment_ids(size), np.flatnonzero(info.unpadded(target, size))
        ends = np.cumsum(np.bincount(steps[kept], minlength=n_steps))
        self._rows = np.split(kept[np.argsort(steps[kept], kind="stable")], ends[:-1])
        self._steps: dict[int, BoundLoss] = {}

        def bind_step(step: int, *_: int) -> None:
            rows = self._rows[step]
            # Workers differ in their numbers of steps, so no step may use their collective.
            step_info = BatchInfo(True, info.subset(rows).weights, padding=info.padding)
            with checks.reindexing_errors(rows):
                x, y = map_arrays(lambda array: array[rows], [input, target])
                self._steps[step] = bind(self._clones.criteria[step], x, y, step_info)

        parallel_for(bind_step, n_steps, n_steps)
        reductions = self._steps[0].totals._reductions
        self.totals = Totals._of(reductions, [np.zeros((3, info.n_segments)) for _ in reductions])
        self._gather_sums()

    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        if not accumulate:
            clear(grad_input)
        steps = [step for step, rows in enumerate(self._rows) if len(rows)]

        def run_steps(_: int, start: int, stop: int) -> None:
            for step in steps[start:stop]:
                bound, rows = self._steps[step], self._rows[step]
                with checks.reindexing_errors(rows):
                    if grad_scales is None:
                        bound.run()
                    else:
                        grad = bound.new_grad_input()
                        bound.run([scales[step : step + 1] for scales in grad_scales], grad)
                        copy_or_add(grad_input, grad, accumulate, rows)

        # All steps add to the one gradient of a criterion's weights, so then they run one after the other.
        parallel_for(run_steps, len(steps), 1 if self._has_weights else len(steps))
        self._gather_sums()
        self._spare.append(self._clones)

    def _gather_sums(self) -> None:
        for term, sums in enumerate(self.totals._sums):
            by_step = [self._steps[step].totals._sums[term] for step in range(len(self._steps))]
            sums[...] = np.hstack(by_step)[:, : sums.shape[1]]


def _take_clones(criterion: Criterion, spare: list[Clones], count: int) -> Clones:
    """At least `count` copies. Spare ones are reused, unless the user has since set an attribute of the original."""
    attributes = [value for member in criterion._members() for value in (member, *vars(member).values())]
    clones: list[Criterion] = []
    with contextlib.suppress(IndexError):
        taken = spare.pop()
        if list(map(id, taken.attributes)) == list(map(id, attributes)):
            clones = taken.criteria
    shared = {id(parameter): parameter for parameter in criterion._parameters()}
    return Clones(clones + [copy.deepcopy(criterion, dict(shared)) for _ in range(count - len(clones))], attributes)
