"""Metrics of predicted numbers and probabilities."""

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.criteria.engine.predictions import Predictions
from sparkdl_criteria.criteria.engine.scores import to_probabilities
from sparkdl_criteria.metrics.base import Metric, bad_target, require_scores


def _errors(owner: str, predictions: Predictions) -> np.ndarray:
    if predictions._has_classes:
        raise ValueError(
            f"{owner}: the input has a score for each class, expected a number for each target; use a metric of "
            "classes, such as Top1Accuracy"
        )
    values = predictions.probabilities if predictions._kind == "logits" else predictions.scores
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64) - predictions.targets


class MAE(Metric):
    """The mean absolute error over all elements. A criterion's logits count as probabilities.

    Examples
    --------
    >>> sdc.MAE()([1.0, 5.0], [2.0, 2.0])
    2.0
    """

    higher_is_better = False

    def count(self, predictions: Predictions) -> np.ndarray:
        return np.array([predictions.weights @ np.abs(_errors(self._name, predictions)), predictions.weights.sum()])

    def value(self, counts: np.ndarray) -> float:
        return counts[0] / counts[1]


class RMSE(Metric):
    """The root of the mean squared error over all elements. A criterion's logits count as probabilities.

    Examples
    --------
    >>> sdc.RMSE()([1.0, 7.0], [0.0, 0.0])
    5.0
    """

    higher_is_better = False

    def count(self, predictions: Predictions) -> np.ndarray:
        return np.array([predictions.weights @ _errors(self._name, predictions) ** 2, predictions.weights.sum()])

    def value(self, counts: np.ndarray) -> float:
        return np.sqrt(counts[0] / counts[1])


class CalibrationError(Metric):
    """The expected calibration error: how far probabilities lie from the frequencies that they predict.

    Probabilities fall into bins of equal width, and the distances between each bin's mean probability and its
    frequency are averaged by the bins' sizes. With a score for each class, this compares the probability of the
    predicted class with the accuracy. With one score, it compares the probability of a 1 with the share of 1s.

    Parameters
    ----------
    n_bins : int, default 15
        A bin holds its lower edge, and the last holds 1 too.

    Examples
    --------
    >>> sdc.CalibrationError()([0.75, 0.75], [1, 0])
    0.25
    """

    higher_is_better = False

    def __init__(self, n_bins: int = 15) -> None:
        self.n_bins = checks.whole_number(self._name, "n_bins", n_bins, 1, 10_000)

    def count(self, predictions: Predictions) -> np.ndarray:
        require_scores(self._name, predictions)
        if predictions._has_classes:
            extremes = predictions._from_scores(
                lambda scores, _: _extremes(to_probabilities(scores, predictions._kind))
            )
            lowest, confidence = extremes.T
            outcomes = predictions.labels == predictions.targets
            if np.isnan(confidence).any():  # A row of infinite logits has no softmax.
                return np.full((2, self.n_bins), np.nan)
        else:
            lowest = confidence = predictions.probabilities
            if (wrong := ~(((outcomes := predictions.targets) >= 0) & (outcomes <= 1))).any():
                raise bad_target(self._name, predictions, wrong, "0 or 1 for a single probability")
        if predictions._kind == "margins" or lowest.min() < 0 or confidence.max() > 1 + 1e-6:
            raise ValueError(
                f"{self._name}: the scores are no probabilities; pass probabilities, or a criterion that defines "
                "them, such as CrossEntropyCriterion or BCEWithLogitsCriterion"
            )
        bins, weights = np.minimum(confidence * self.n_bins, self.n_bins - 1).astype(np.int64), predictions.weights
        return np.array([np.bincount(bins, sums, self.n_bins) for sums in (weights * (confidence - outcomes), weights)])

    def value(self, counts: np.ndarray) -> float:
        return np.abs(counts[0]).sum() / counts[1].sum()


def _extremes(probabilities: np.ndarray) -> np.ndarray:
    return np.column_stack([probabilities.min(axis=1), probabilities.max(axis=1)])
