"""Areas under the curves of a binary classifier."""

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED
from sparkdl_criteria.criteria.engine.predictions import Predictions
from sparkdl_criteria.metrics import score_histogram
from sparkdl_criteria.metrics.base import Metric, bad_target, require_scores
from sparkdl_criteria.metrics.score_histogram import DROPPED, MAX_BINS, NEGATIVES, POSITIVES

_TOLERANCE = 1e-4


class _Curve(Metric):
    """Its counts are a `score_histogram`."""

    def __init__(self, *, positive_label: int | None = None) -> None:
        self.positive_label = positive_label
        if positive_label is not None:
            self.positive_label = checks.whole_number(self._name, "positive_label", positive_label, 0)

    def count(self, predictions: Predictions) -> np.ndarray:
        require_scores(self._name, predictions)
        if predictions._has_classes:
            scores, is_positive = self._one_against_the_rest(predictions)
        elif self.positive_label is not None and predictions._kind == "values":
            if self.positive_label != 1:  # Only beside 1 is -1 a class.
                predictions = predictions._take(predictions.targets != SKIPPED)
            scores, is_positive = predictions.scores, predictions.targets == self.positive_label
        else:
            scores, is_positive = self._yes_or_no(predictions)
        positives = predictions.weights * is_positive
        return score_histogram.unsorted(scores, positives, predictions.weights - positives)

    def _yes_or_no(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """The scores are those of the label 1, so they rank the label 0 in reverse."""
        if self.positive_label not in (None, 0, 1):
            raise ValueError(
                f"{self._name}: positive_label is {self.positive_label}, expected 1 or 0, the labels of a binary "
                "criterion"
            )
        targets = predictions.targets
        if (wrong := ~(((targets >= 0) & (targets <= 1)) | (targets == -1))).any():
            raise bad_target(self._name, predictions, wrong, "1, and 0 or -1; for other labels pass positive_label")
        scores, is_one = predictions.scores, np.maximum(targets, 0).astype(np.float64)
        return (-scores, 1 - is_one) if self.positive_label == 0 else (scores, is_one)

    def _one_against_the_rest(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Log-odds take the place of probabilities, which round to 1 long before the logits are equal."""
        base = predictions.index_base
        label = base + 1 if self.positive_label is None else self.positive_label

        def score(scores: np.ndarray, _: np.ndarray) -> np.ndarray:
            classes, k = scores.shape[1], label - base
            if not 0 <= k < classes or (self.positive_label is None and classes > 2):
                raise ValueError(
                    f"{self._name}: positive_label is {self.positive_label} and there are {classes} classes; pass the "
                    f"label in {base}..{base + classes - 1} to score against all others"
                )
            chosen = scores[:, k].astype(np.float64)
            if predictions._kind == "probabilities" or (predictions._kind == "values" and classes != 2):
                return chosen
            others = scores[:, 1 - k] if classes == 2 else np.delete(scores, k, axis=1).astype(np.float64)
            with np.errstate(invalid="ignore"):
                if predictions._kind == "values":
                    # This has the order of the difference, as two logits need. Of two probabilities it is the chosen
                    # one, even if that is too small to change the other.
                    odds = (chosen + (1 - others.astype(np.float64))) / 2
                    return np.where(np.isnan(odds), 0.5, odds)
                odds = chosen - (others if classes == 2 else np.logaddexp.reduce(others, axis=1))
            return np.where(np.isnan(odds), 0, odds)  # Both were infinite.

        return predictions._from_scores(score), predictions.targets == label

    def _merge(self, parts: list[np.ndarray]) -> np.ndarray:
        return score_histogram.merged(parts)


class AUC(_Curve):
    """The area under the ROC curve: the chance that a positive scores above a negative, with a tie as one half.

    The input is one score for each target, of any range, or a score for each class. The value is NaN unless there are
    positives and negatives. It is exact for up to 131,072 different scores. Beyond that the closest ones count as
    ties, and a warning tells if that could have moved the value by more than 1e-4.

    Parameters
    ----------
    positive_label : int, optional
        The label that is scored against all others. By default the second of two classes, or with one score 1. Beside
        one score for the label 1, a target of -1 is a negative. In any other case it is skipped.

    Examples
    --------
    >>> sdc.AUC()([0.00011, 0.00014, 0.00012, 0.00013], [0, 1, 1, 0])
    0.75
    """

    def value(self, counts: np.ndarray) -> float:
        positives, negatives = counts[POSITIVES] / counts[POSITIVES].sum(), counts[NEGATIVES] / counts[NEGATIVES].sum()
        if (bound := (positives * negatives)[counts[DROPPED] > 0].sum() / 2) > _TOLERANCE:
            warn(
                f"{self._name}: the value may be off by up to {bound:.2g}, since there are more than {MAX_BINS:,} "
                "different scores and many lie far closer together than the rest; score such rows apart"
            )
        return (positives * (negatives.cumsum() - negatives / 2)).sum()


def _precision_and_gain(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At each threshold from the highest down: the precision, and what the recall gains there."""
    positives, negatives = counts[POSITIVES, ::-1], counts[NEGATIVES, ::-1]
    found = positives.cumsum()
    return found / (found + negatives.cumsum()), positives / found[-1]


class PrecisionRecallAUC(_Curve):
    """The area under the curve of precision over recall, by trapezoids from a precision of 1, as in BigDL.

    It reads its input as `AUC` does, and is NaN without positives. Where many scores are equal, trapezoids flatter a
    model, and `AveragePrecision` does not.

    Parameters
    ----------
    positive_label : int, optional
        As in `AUC`.

    Examples
    --------
    >>> sdc.PrecisionRecallAUC()([0.2, 0.9], [1, 0])
    0.25
    """

    def value(self, counts: np.ndarray) -> float:
        precision, gain = _precision_and_gain(counts)
        return (gain * (precision + np.append(1, precision[:-1]))).sum() / 2


class AveragePrecision(_Curve):
    """The area under the curve of precision over recall, by steps: the mean over the positives of the precision there.

    It reads its input as `AUC` does, and is NaN without positives.

    Parameters
    ----------
    positive_label : int, optional
        As in `AUC`.

    Examples
    --------
    >>> sdc.AveragePrecision()([0.2, 0.9], [1, 0])
    0.5
    """

    def value(self, counts: np.ndarray) -> float:
        precision, gain = _precision_and_gain(counts)
        return (gain * precision).sum()
