"""What stands in the place of a criterion where there are only metrics."""

import math

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.tables import Activity, ActivityLike
from sparkdl_criteria.criteria.engine import by_shape
from sparkdl_criteria.criteria.engine.base import BuiltInCriterion, Criterion, checked_criterion
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss, GradScales
from sparkdl_criteria.criteria.engine.predictions import Predictions
from sparkdl_criteria.criteria.engine.totals import Totals


class _Nothing(BoundLoss):
    def __init__(self) -> None:
        self.totals = Totals()

    def run(
        self, grad_scales: GradScales | None = None, grad_input: "Activity | None" = None, accumulate: bool = False
    ) -> None:
        pass


class NoLoss(BuiltInCriterion):
    """It sums nothing, and reads a batch by its shapes. Errors name `owner`."""

    def __init__(self, owner: str, index_base: int = 1, padding_value: float | None = None) -> None:
        self._name, self.index_base = owner, checks.whole_number(owner, "index_base", index_base, 0, 1)
        if not (
            padding_value is None or (isinstance(padding_value, float | np.floating) and math.isnan(padding_value))
        ):
            checks.real_number(owner, "padding_value", padding_value, "[-inf, inf]")
        self.padding_value = None if padding_value is None else float(padding_value)

    def _bind(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> BoundLoss:
        return _Nothing()

    def _nan_is_padding(self) -> bool:
        return self.padding_value is not None and math.isnan(self.padding_value)

    def _masks_elements(self) -> bool:
        """Only then, or the error about a null would advise a criterion that masks it."""
        return self._nan_is_padding()

    def _predictions(self, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo) -> Predictions:
        info = info._replace(padding=self.padding_value)
        return by_shape.read(self._name, input, target, info, self.index_base, masks_elements=True)


def criterion_or_shapes(owner: str, criterion: object, index_base: int, padding_value: float | None) -> Criterion:
    """What reads the batch for metrics, given a user's arguments."""
    if criterion is None:
        return NoLoss(owner, index_base, padding_value)
    if (index_base, padding_value) != (1, None):
        raise ValueError(
            f"{owner}: index_base and padding_value come from the criterion; pass them to it, or give one of your own "
            "the attribute index_base"
        )
    return checked_criterion(owner, criterion)
