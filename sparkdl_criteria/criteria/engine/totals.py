"""A loss as sums and their divisors, and the one place where they are divided."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.backend.jit import helper, kernel

# Each term of a loss keeps a [3, segments] array of sums. These are its rows.
SUM, DIVISOR, COUNT = range(3)


class OverTime(enum.IntEnum):
    """How the losses of the time steps combine."""

    NO_TIME = 0
    SUM = 1
    MEAN = 2
    MASKED = 3


_MEAN, _MASKED = int(OverTime.MEAN), int(OverTime.MASKED)
# In encoded totals, a term starts with this if it has an `OverlapReduction`, and else with `averages`, as 0 or 1.
_OVERLAP_TAG = 2.0


@helper
def step_factor(divisor: float, count: float, averages: bool, weight: float, masked: bool) -> float:
    """What multiplies the sum of one time step, before the steps are averaged."""
    if not averages:
        return weight
    if divisor == 0:
        return 0.0
    return weight * (count / divisor) if masked else weight / divisor


@kernel
def _reduce_steps(sums: np.ndarray, averages: bool, weight: float, over_time: int, grad_scales: np.ndarray) -> float:
    """The loss of segments that are time steps. In NumPy this took a quarter of the time of a small masked call."""
    masked, steps = over_time == _MASKED, sums.shape[1]
    loss, count = 0.0, 0.0
    for t in range(steps):
        factor = step_factor(sums[DIVISOR, t], sums[COUNT, t], averages, weight, masked)
        grad_scales[t] = factor
        loss += factor * sums[SUM, t]
        count += sums[COUNT, t]
    total = 1.0
    if masked:
        total = count or 1.0
    elif over_time == _MEAN:
        total = max(steps, 1)
    for t in range(steps):
        grad_scales[t] /= total
    return loss / total


@kernel
def _reduce_classes(sums: np.ndarray, first: int, smooth: float, weight: float, grad_scales: np.ndarray) -> float:
    """The loss of segments that are classes. A class with nothing to divide by costs 0, as it does for any `smooth`."""
    loss, share = 0.0, weight / max(sums.shape[1] - first, 1)
    for c in range(sums.shape[1]):
        divisor = sums[DIVISOR, c] + smooth
        grad_scales[SUM, c] = grad_scales[DIVISOR, c] = 0.0
        if c >= first and divisor != 0:
            loss += share * (sums[DIVISOR, c] - sums[SUM, c]) / divisor
            grad_scales[SUM, c] = -share / divisor
            grad_scales[DIVISOR, c] = share / divisor * ((sums[SUM, c] + smooth) / divisor)
    return loss


class Reduction(NamedTuple):
    """How the sums of one term become a loss. `averages` is None for a user's criterion that does not say."""

    averages: bool | None
    weight: float = 1.0
    over_time: OverTime = OverTime.NO_TIME

    def loss(self, sums: np.ndarray) -> float:
        """The sums, divided at the very end."""
        if self.over_time:
            return _reduce_steps(sums, bool(self.averages), self.weight, int(self.over_time), np.empty(sums.shape[1]))
        divisor = self._divisor(sums)
        return self.weight * sums.item(SUM) / divisor if divisor else 0.0 * sums.item(SUM)

    def grad_scales(self, sums: np.ndarray) -> np.ndarray:
        """The derivative of the loss in each segment's sum, which scales the gradient of that segment's samples."""
        if self.over_time:
            scales = np.empty(sums.shape[1])
            _reduce_steps(sums, bool(self.averages), self.weight, int(self.over_time), scales)
            return scales
        divisor = self._divisor(sums)
        return np.array([self.weight / divisor if divisor else 0.0])

    def group_losses(self, sums: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """`loss` for each group of segments at once."""
        steps = np.diff(offsets)
        groups, masked = np.repeat(np.arange(len(steps)), steps), self.over_time is OverTime.MASKED
        with np.errstate(invalid="ignore", over="ignore"):
            losses = self.step_scales(sums) * sums[SUM] * (sums[COUNT] if masked else 1)
            by_group = np.bincount(groups, losses, len(steps)).astype(np.float64)
            if masked:
                return ratio(by_group, np.bincount(groups, sums[COUNT], len(steps)))
            return ratio(by_group, steps) if self.over_time is OverTime.MEAN else by_group

    def step_scales(self, sums: np.ndarray) -> np.ndarray:
        """What turns each segment's sum into the loss of that segment alone."""
        if self.averages:
            return ratio(self.weight, sums[DIVISOR] + ((sums[DIVISOR] == 0) & (sums[COUNT] == 0)))
        if self.over_time is OverTime.MASKED:
            return ratio(self.weight, sums[COUNT])
        return np.full(sums.shape[1], self.weight)

    def add(self, sums: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The sums of two batches together, which may differ in their numbers of time steps."""
        steps = max(sums.shape[1], other.shape[1])
        return _widened(sums, steps) + _widened(other, steps)

    def total(self, sums: np.ndarray, row: int) -> float:
        """`Totals.sum` or `Totals.total_weight`."""
        return float(sums[row].sum())

    def header(self) -> tuple[float | None, ...]:
        """What tells it from any other reduction, as numbers."""
        return self

    def _divisor(self, sums: np.ndarray) -> float:
        """Without targets it is 1. The sum is then 0, but for CTC, where an empty target has a loss too."""
        return (sums.item(DIVISOR) or float(not sums.item(COUNT))) if self.averages else 1.0


class OverlapReduction(NamedTuple):
    """1 - the mean over classes of (sum + smooth) / (divisor + smooth), as in soft Dice. The segments are the classes.

    The gradient depends on all sums, so they are known before it is computed: `fit` adds them up with the divisors.
    """

    #: Whether the first class is left out of the mean.
    skips_first: bool
    smooth: float
    weight: float = 1.0

    @property
    def averages(self) -> bool:
        """As in `Reduction`."""
        return True

    @property
    def over_time(self) -> OverTime:
        """As in `Reduction`."""
        return OverTime.NO_TIME

    def loss(self, sums: np.ndarray) -> float:
        """The sums, divided at the very end."""
        return _reduce_classes(sums, int(self.skips_first), self.smooth, self.weight, np.empty((2, sums.shape[1])))

    def grad_scales(self, sums: np.ndarray) -> np.ndarray:
        """The derivatives of the loss in each class's sum and in its divisor, as [2, classes]."""
        scales = np.empty((2, sums.shape[1]))
        _reduce_classes(sums, int(self.skips_first), self.smooth, self.weight, scales)
        return scales

    def group_losses(self, sums: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """`loss` for each group of segments at once. Every group has all the classes."""
        groups = len(offsets) - 1
        overlaps, divisors, _ = sums.reshape(3, groups, sums.shape[1] // max(groups, 1))[:, :, self.skips_first :]
        by_class = ratio(divisors - overlaps, divisors + self.smooth)
        return self.weight * by_class.sum(axis=1) / max(by_class.shape[1], 1)

    def add(self, sums: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The sums of two batches together. One without samples may not know the number of classes."""
        if not (sums.size and other.size):
            return sums if sums.size else other
        if sums.shape != other.shape:
            raise ValueError(
                f"Totals: these come from inputs of {sums.shape[1]} and of {other.shape[1]} classes; "
                "give every sample a score for each class"
            )
        return sums + other

    def total(self, sums: np.ndarray, row: int) -> float:
        """No target has a loss of its own, so each counts with that of all."""
        return float(sums[COUNT].sum()) * (self._replace(weight=1.0).loss(sums) if row == SUM else 1.0)

    def header(self) -> tuple[float | None, ...]:
        """As in `Reduction`."""
        return _OVERLAP_TAG, *self


class StepLoss(NamedTuple):
    """One time step of `Totals.per_step`.

    Parameters
    ----------
    loss : float
        The loss of that step alone.
    count : float
        The number of targets behind it.

    Examples
    --------
    >>> criterion = sdc.TimeDistributedCriterion(sdc.MSECriterion())
    >>> criterion.totals([[1.0, 3.0]], [[0.0, 0.0]]).per_step
    [StepLoss(loss=1.0, count=1.0), StepLoss(loss=9.0, count=1.0)]
    """

    loss: float
    count: float  # type: ignore[assignment]


class Totals:
    """What a criterion has summed over some samples. Add the totals of any parts of the data, then read `loss`.

    `Totals()` is the total of nothing, and `sum(list_of_totals)` works. Soft Dice and Tversky keep sums for each
    class; their `total_weight` is `count`, and their `sum` is `loss` times that.

    Examples
    --------
    >>> criterion = sdc.MSECriterion()
    >>> both = criterion.totals([3.0], [0.0]) + criterion.totals([1.0, 1.0, 1.0], [0.0, 0.0, 0.0])
    >>> both.sum, both.total_weight, both.loss
    (12.0, 4.0, 3.0)
    """

    __slots__ = ("_reductions", "_sums")

    def __init__(self) -> None:
        self._reductions: Sequence[Reduction | OverlapReduction] = ()
        self._sums: Sequence[np.ndarray] = ()

    @property
    def loss(self) -> float:
        """The criterion's `forward` on all the samples at once."""
        loss = 0.0
        for k, reduction in enumerate(self._reductions):
            loss += reduction.loss(self._sums[k])
        return loss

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
        return max((float(sums[COUNT].sum()) for sums in self._sums), default=0.0)

    @property
    def per_step(self) -> list[StepLoss]:
        """Loss and count of each time step; empty for a criterion that is not time-distributed."""
        timed = [
            (reduction, sums)
            for reduction, sums in zip(self._reductions, self._sums, strict=True)
            if isinstance(reduction, Reduction) and reduction.over_time
        ]
        steps = max((sums.shape[1] for _, sums in timed), default=0)
        losses, counts = np.zeros(steps), np.zeros(steps)
        for reduction, sums in timed:
            sums = _widened(sums, steps)
            with np.errstate(invalid="ignore"):
                losses += reduction.step_scales(sums) * sums[SUM]
            counts = np.maximum(counts, sums[COUNT])
        return [StepLoss(*step) for step in zip(losses.tolist(), counts.tolist(), strict=True)]

    def __add__(self, other: "Totals") -> "Totals":
        if not isinstance(other, Totals):
            return NotImplemented
        if not self._reductions or not other._reductions:
            return self if self._reductions else other
        if [mine.header() for mine in self._reductions] != [theirs.header() for theirs in other._reductions]:
            raise ValueError("Totals: these come from criteria that average differently; add totals of one criterion")
        if any(reduction.averages is None for reduction in self._reductions):
            raise ValueError("Totals: the criterion does not say whether it averages; set its size_average")
        terms = zip(self._reductions, self._sums, other._sums, strict=True)
        return Totals._of(self._reductions, [reduction.add(mine, theirs) for reduction, mine, theirs in terms])

    def __radd__(self, other: int) -> "Totals":
        return self if other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Totals(loss={self.loss!r})"

    @classmethod
    def _of(cls, reductions: Sequence[Reduction | OverlapReduction], terms: Sequence[np.ndarray]) -> "Totals":
        """A reduction and an array of sums for each term of the loss."""
        totals = cls.__new__(cls)
        totals._reductions, totals._sums = reductions, terms
        return totals

    def _counts_nothing(self) -> bool:
        """Whether the loss is 0 only because every target was padding, skipped or of weight 0."""
        return not any(sums[DIVISOR].any() and sums[COUNT].any() for sums in self._sums)

    def _grad_scales(self) -> list[np.ndarray]:
        return [reduction.grad_scales(self._sums[k]) for k, reduction in enumerate(self._reductions)]

    def _group_losses(self, offsets: list[np.ndarray]) -> np.ndarray:
        """The loss of each group, given `BoundLoss.group_offsets()`."""
        if len(sizes := sorted({len(starts) - 1 for starts in offsets})) > 1:
            raise ValueError(f"sample_losses: the parts of the criterion have {sizes} samples, expected equal numbers")
        terms = zip(self._reductions, self._sums, offsets, strict=True)
        with np.errstate(invalid="ignore"):
            return np.sum([reduction.group_losses(sums, starts) for reduction, sums, starts in terms], axis=0)

    def _group(self, number: int, offsets: list[np.ndarray]) -> "Totals":
        """The totals of one group, given `BoundLoss.group_offsets()`."""
        terms = [
            sums[:, starts[number] : starts[number + 1]].copy()
            for sums, starts in zip(self._sums, offsets, strict=True)
        ]
        return Totals._of(self._reductions, terms)

    def _total(self, row: int) -> float:
        if len(self._sums) > 1:
            raise ValueError("Totals: a container's parts have a sum and a divisor each; read them from its parts")
        return self._reductions[0].total(self._sums[0], row) if self._sums else 0.0

    def _encode(self) -> np.ndarray:
        """A float64 vector, for the network and for checkpoints. Its layout must not change."""
        fields = [
            np.concatenate([(*reduction.header(), sums.shape[1]), sums.ravel()])
            for reduction, sums in zip(self._reductions, self._sums, strict=True)
        ]
        return np.concatenate([np.empty(0), *fields])

    @classmethod
    def _decode(cls, vector: np.ndarray) -> "Totals":
        reductions: list[Reduction | OverlapReduction] = []
        terms = []
        while len(vector):
            if vector[0] == _OVERLAP_TAG:
                _, skips_first, smooth, weight, segments = header = vector[:5].tolist()
                reductions.append(OverlapReduction(bool(skips_first), smooth, weight))
            else:
                averages, weight, over_time, segments = header = vector[:4].tolist()
                reductions.append(Reduction(bool(averages), weight, OverTime(int(over_time))))
            end = len(header) + 3 * int(segments)
            terms.append(vector[len(header) : end].reshape(3, -1))
            vector = vector[end:]
        return cls._of(reductions, terms)


def ratio(numerator: float | np.ndarray, divisors: np.ndarray) -> np.ndarray:
    """`numerator / divisors`, with 0 where there is nothing to divide by."""
    return np.divide(numerator, divisors, out=np.zeros(divisors.shape), where=divisors != 0)


def _widened(sums: np.ndarray, steps: int) -> np.ndarray:
    if sums.shape[1] == steps:
        return sums
    wide = np.zeros((3, steps))
    wide[:, : sums.shape[1]] = sums
    return wide
