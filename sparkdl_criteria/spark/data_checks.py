"""Warnings about mistakes that show only in all rows together, so that no single batch may give them.

Each check keeps a few numbers and takes their maximum over batches and workers, so partitioning cannot change it.
"""

import numpy as np

from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.sequences import Sequences, as_sequences, values_of
from sparkdl_criteria.core.tables import leaves, map_leaves
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.criteria.engine import zero_padding
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.scores import ScoreFormat
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.samples import Samples

# Probabilities that were printed with two decimals add up to about 1.
_SUM_TOLERANCE = 0.02


class Check:
    """The base class finds nothing."""

    def __init__(self, size: int = 0) -> None:
        self.maxima = np.full(size, -np.inf)

    def add(self, samples: Samples) -> None:
        """Update the maxima with some rows, which must not be blank."""

    def merge(self, maxima: np.ndarray | list[float]) -> None:
        """Add the maxima of another batch or worker."""
        np.maximum(self.maxima, maxima, out=self.maxima)

    def warning(self) -> str | None:
        """The warning, if there is one. Call it after all is merged."""
        return None

    def warn_with(self, group: ProcessGroup) -> None:
        """Merge what all workers of `fit` have seen, and warn if that is due."""
        for message in group.all_gather({"maxima": self.maxima}):
            self.merge(message["maxima"])
        if warning := self.warning():
            warn(warning)


class TrueZeros(Check):
    """Zeros that the default padding value masks, in a column whose rows differ in length and so are not padded."""

    def __init__(self, criterion: Criterion) -> None:
        super().__init__(3 * _most_masks(criterion))
        self._criterion = criterion

    def add(self, samples: Samples) -> None:
        masks = self._criterion._masking_members(samples.target)
        for maxima, (mask, target) in zip(self.maxima.reshape(-1, 3), masks, strict=False):
            columns = leaves(target)
            if not columns or not all(isinstance(column, Sequences) or column.ndim > 1 for column in columns):
                continue
            if reals := mask._masked_by_default(map_leaves(lambda column: as_sequences(column).values, target)):
                lengths = as_sequences(columns[0]).lengths
                found = lengths.max(), -lengths.min(), any(real.masks_any() for real in reals)
                np.maximum(maxima, found, out=maxima)

    def warning(self) -> str | None:
        longest, minus_shortest, has_zeros = self.maxima.reshape(-1, 3).T
        return zero_padding.WARNING if ((has_zeros > 0) & (longest > -minus_shortest)).any() else None


def _most_masks(criterion: Criterion) -> int:
    """An upper bound on the masks in a criterion, which is the same on all workers."""
    return sum(map(_most_masks, criterion._child_members())) or 1


class _ClassScores(Check):
    """Scores that are probabilities in every row where the criterion reads something else, and the reverse."""

    def __init__(self, criterion: Criterion, score_format: ScoreFormat, column: str) -> None:
        super().__init__(3)
        self._criterion, self._score_format, self._column = criterion, score_format, column

    def add(self, samples: Samples) -> None:
        if self._score_format.scores == "logits" and self.maxima[2] > _SUM_TOLERANCE:
            return
        rows = self._criterion._predictions(samples.input, samples.target, BatchInfo(batched=True)).scores
        if len(rows) and rows.shape[1] > 1:
            with np.errstate(all="ignore"):
                extremes = np.fmax.reduce(rows, None), -np.fmin.reduce(rows, None)
                distance = np.inf if extremes[1] > 0 else np.fmax.reduce(np.abs(rows.sum(axis=1) - 1.0))
            self.merge(np.nan_to_num([*extremes, distance], nan=-np.inf, posinf=np.inf, neginf=-np.inf))

    def warning(self) -> str | None:
        (highest, minus_lowest, distance), scores = self.maxima, self._score_format.scores
        start = f"evaluate: {self._column} "
        if scores != "probabilities" and 0 <= distance <= _SUM_TOLERANCE:
            remedy = f"{Remedy.READ_PROBABILITIES.text()}, or " * self._score_format.flat + "pass their logarithms"
            read = "logits" if scores == "logits" else "log-probabilities"
            return (
                f"{start}looks like probabilities, since all its rows lie in [0, 1] and sum to 1, but the criterion "
                f"reads {read}; for probabilities {remedy}"
            )
        if scores == "log_probabilities" and highest > _SUM_TOLERANCE:
            return f"{start}has positive scores, which no log-probability is; for logits use CrossEntropyCriterion"
        if scores == "probabilities" and max(highest - 1, minus_lowest) > _SUM_TOLERANCE:
            return f"{start}has scores outside [0, 1], which are clipped; for logits use CrossEntropyCriterion"
        return None


class _BinaryScores(Check):
    """Logits that all lie in [0, 1] would mean that the model never says no."""

    def __init__(self, column: str) -> None:
        super().__init__(2)
        self._column = column

    def add(self, samples: Samples) -> None:
        if not (self.maxima[0] > 1 or self.maxima[1] > 0) and (scores := values_of(samples.input)).size:
            extremes = [np.fmax.reduce(scores, None), -float(np.fmin.reduce(scores, None))]
            self.merge(np.nan_to_num(extremes, nan=-np.inf))

    def warning(self) -> str | None:
        highest, minus_lowest = self.maxima
        if not 0 <= -minus_lowest < highest <= 1:
            return None
        return (
            f"evaluate: {self._column} looks like probabilities, since all its values lie in [0, 1], but the criterion "
            "reads logits; for probabilities use BCECriterion"
        )


def of_scores(criterion: Criterion, column: object) -> Check:
    """The check of stored predictions. A criterion with weights reads no scores, but makes its own."""
    if not isinstance(column, str) or criterion._parameters():
        return Check()
    if (score_format := criterion._score_format()) and score_format.scores != "margins":
        return _ClassScores(criterion, score_format, column)
    return _BinaryScores(column) if criterion._reads_binary_logits() else Check()
