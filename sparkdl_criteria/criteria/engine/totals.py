"""A loss as sums and their divisors, and the one place where they are divided."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# The rows of a table. It has a column per time step, or a single one.
SUM, DIVISOR, COUNT = range(3)


class OverTime(enum.IntEnum):
    """How the losses of the time steps combine."""

    NO_TIME = 0
    SUM = 1
    MEAN = 2
    MASKED = 3


class Reduction(NamedTuple):
    """How a table becomes a loss. `averages` is None for a user's criterion that does not say."""

    averages: bool | None
    weight: float = 1.0
    over_time: OverTime = OverTime.NO_TIME

    def loss(self, table: np.ndarray) -> float:
        """The sums, divided at the very end."""
        factors, divisor = self._fraction(table)
        if isinstance(factors, float):
            return factors * table.item(SUM) / divisor
        with np.errstate(invalid="ignore", over="ignore"):
            return float((factors * table[SUM]).sum()) / divisor

    def coefficients(self, table: np.ndarray) -> np.ndarray:
        """The derivative of the loss in each column's sum, which scales the gradient of that column's samples."""
        factors, divisor = self._fraction(table)
        return factors / divisor if isinstance(factors, np.ndarray) else np.array([factors / divisor])

    def _fraction(self, table: np.ndarray) -> tuple[float | np.ndarray, float]:
        """What each column's sum is multiplied by, and what all are then divided by."""
        if self.over_time is OverTime.NO_TIME:
            divisor = table.item(DIVISOR) if self.averages else 1.0
            return (self.weight, divisor) if divisor else (0.0, 1.0)
        if self.over_time is OverTime.MASKED:
            factors = ratio(table[COUNT], table[DIVISOR]) if self.averages else np.ones(table.shape[1])
            return self.weight * factors, float(table[COUNT].sum()) or 1.0
        return self.step_coefficients(table), max(table.shape[1], 1) if self.over_time is OverTime.MEAN else 1

    def group_losses(self, table: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """`loss` for each run of columns at once."""
        steps = np.diff(offsets)
        groups, masked = np.repeat(np.arange(len(steps)), steps), self.over_time is OverTime.MASKED
        with np.errstate(invalid="ignore", over="ignore"):
            losses = self.step_coefficients(table) * table[SUM] * (table[COUNT] if masked else 1)
            sums = np.bincount(groups, losses, len(steps)).astype(np.float64)
            if masked:
                return ratio(sums, np.bincount(groups, table[COUNT], len(steps)))
            return ratio(sums, steps) if self.over_time is OverTime.MEAN else sums

    def step_coefficients(self, table: np.ndarray) -> np.ndarray:
        """What turns each column's sum into the loss of that column alone."""
        if self.averages:
            return ratio(self.weight, table[DIVISOR])
        if self.over_time is OverTime.MASKED:
            return ratio(self.weight, table[COUNT])
        return np.full(table.shape[1], self.weight)


class StepLoss(NamedTuple):
    """The loss of one time step alone, and the number of targets behind it."""

    loss: float
    count: float  # type: ignore[assignment]


class Totals:
    """What a criterion has summed over some samples. Add the totals of any parts of the data, then read `loss`.

    `Totals()` is the total of nothing, and `sum(list_of_totals)` works.
    """

    __slots__ = ("_reductions", "_tables")

    def __init__(self) -> None:
        self._reductions: Sequence[Reduction] = ()
        self._tables: Sequence[np.ndarray] = ()

    @property
    def loss(self) -> float:
        """The criterion's `forward` on all the samples at once."""
        return sum(map(Reduction.loss, self._reductions, self._tables), 0.0)

    @property
    def sum(self) -> float:
        """The losses of all targets added up, class and sample weights included, before any division."""
        return self._total(SUM)

    @property
    def total_weight(self) -> float:
        """What `sum` is divided by when the criterion averages. Time-distributed criteria divide step by step."""
        return self._total(DIVISOR)

    @property
    def count(self) -> float:
        """The number of targets that were not padding, each counted by the weight of its sample.

        For a container, the largest such number among its parts.
        """
        return max((float(table[COUNT].sum()) for table in self._tables), default=0.0)

    @property
    def per_step(self) -> list[StepLoss]:
        """Loss and count of each time step; empty for a criterion that is not time-distributed."""
        timed = [(rule, table) for rule, table in zip(self._reductions, self._tables, strict=True) if rule.over_time]
        steps = max((table.shape[1] for _, table in timed), default=0)
        losses, counts = np.zeros(steps), np.zeros(steps)
        for rule, table in timed:
            table = _widened(table, steps)
            with np.errstate(invalid="ignore"):
                losses += rule.step_coefficients(table) * table[SUM]
            counts = np.maximum(counts, table[COUNT])
        return [StepLoss(*step) for step in zip(losses.tolist(), counts.tolist(), strict=True)]

    def __add__(self, other: "Totals") -> "Totals":
        if not isinstance(other, Totals):
            return NotImplemented
        if not self._reductions or not other._reductions:
            return self if self._reductions else other
        if tuple(self._reductions) != tuple(other._reductions):
            raise ValueError("Totals: these come from criteria that average differently; add totals of one criterion")
        if any(rule.averages is None for rule in self._reductions):
            raise ValueError("Totals: the criterion does not say whether it averages; set its size_average")
        tables = []
        for mine, theirs in zip(self._tables, other._tables, strict=True):
            steps = max(mine.shape[1], theirs.shape[1])
            tables.append(_widened(mine, steps) + _widened(theirs, steps))
        return Totals._of(self._reductions, tables)

    def __radd__(self, other: int) -> "Totals":
        return self if other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Totals(loss={self.loss!r})"

    @classmethod
    def _of(cls, rules: Sequence[Reduction], tables: Sequence[np.ndarray]) -> "Totals":
        """One rule and one table for each term of the loss."""
        totals = cls.__new__(cls)
        totals._reductions, totals._tables = rules, tables
        return totals

    def _counts_nothing(self) -> bool:
        """Whether the loss is 0 only because every target was padding, skipped or of weight 0."""
        return not any(table[DIVISOR].any() and table[COUNT].any() for table in self._tables)

    def _grad_scales(self) -> list[np.ndarray]:
        return list(map(Reduction.coefficients, self._reductions, self._tables))

    def _group_losses(self, offsets: list[np.ndarray]) -> np.ndarray:
        """The loss of each group, given `BoundLoss.group_offsets()`."""
        if len(sizes := sorted({len(own) - 1 for own in offsets})) > 1:
            raise ValueError(f"sample_losses: the parts of the criterion have {sizes} samples, expected equal numbers")
        with np.errstate(invalid="ignore"):
            return np.sum(list(map(Reduction.group_losses, self._reductions, self._tables, offsets)), axis=0)

    def _group(self, number: int, offsets: list[np.ndarray]) -> "Totals":
        """The totals of one group, given `BoundLoss.group_offsets()`."""
        tables = [
            table[:, own[number] : own[number + 1]].copy() for table, own in zip(self._tables, offsets, strict=True)
        ]
        return Totals._of(self._reductions, tables)

    def _total(self, row: int) -> float:
        if len(self._tables) > 1:
            raise ValueError("Totals: a container's parts have a sum and a divisor each; read them from its parts")
        return float(self._tables[0][row].sum()) if self._tables else 0.0

    def _encode(self) -> np.ndarray:
        """A float64 vector, for the wire."""
        fields = [
            np.concatenate([(rule.averages, rule.weight, rule.over_time, table.shape[1]), table.ravel()])
            for rule, table in zip(self._reductions, self._tables, strict=True)
        ]
        return np.concatenate([np.empty(0), *fields])

    @classmethod
    def _decode(cls, vector: np.ndarray) -> "Totals":
        rules, tables = [], []
        while len(vector):
            averages, weight, over_time, steps = vector[:4].tolist()
            end = 4 + 3 * int(steps)
            rules.append(Reduction(bool(averages), weight, OverTime(int(over_time))))
            tables.append(vector[4:end].reshape(3, -1))
            vector = vector[end:]
        return cls._of(rules, tables)


def ratio(numerator: float | np.ndarray, divisors: np.ndarray) -> np.ndarray:
    """`numerator / divisors`, with 0 where there is nothing to divide by."""
    if np.count_nonzero(divisors) == len(divisors):
        return numerator / divisors
    return np.divide(numerator, divisors, out=np.zeros(len(divisors)), where=divisors != 0)


def _widened(table: np.ndarray, steps: int) -> np.ndarray:
    if table.shape[1] == steps:
        return table
    wide = np.zeros((3, steps))
    wide[:, : table.shape[1]] = table
    return wide
