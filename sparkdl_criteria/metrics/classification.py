"""Metrics of predicted classes: accuracy, precision and recall, overlap, and the confusion matrix."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.criteria.engine.predictions import Predictions
from sparkdl_criteria.metrics import labels as by_label
from sparkdl_criteria.metrics.base import Metric, MetricTotals, checked_choice
from sparkdl_criteria.metrics.labels import AVERAGES, Average, Figures, labelled

_MAX_MATRIX_CLASSES = 4096


class TopKAccuracy(Metric):
    """The fraction of targets whose label is among the `k` highest scores. Among equal scores the lower label leads.

    Parameters
    ----------
    k : int
        For more than 1, the input must have a score for each class.

    Examples
    --------
    >>> sdc.TopKAccuracy(2)([[0.1, 0.6, 0.3], [0.1, 0.6, 0.3]], [3, 1])
    0.5
    """

    def __init__(self, k: int) -> None:
        self.k = checks.whole_number(self._name, "k", k)

    def count(self, predictions: Predictions) -> np.ndarray:
        if self.k == 1:
            predicted, true, weights, _ = labelled(self._name, predictions)
            return np.array([weights[predicted == true].sum(), weights.sum()])
        if not predictions._has_classes:
            raise ValueError(
                f"{self._name}: there is one prediction for each target, expected a score for each class to find the "
                f"best {self.k}; use Top1Accuracy"
            )

        def classes_ahead(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
            classes = labels[:, None] - predictions.index_base
            of_label, is_lower = np.take_along_axis(scores, classes, 1), np.arange(scores.shape[1]) < classes
            return np.count_nonzero((scores > of_label) | ((scores == of_label) & is_lower), axis=1)

        weights = predictions.weights
        return np.array([weights[predictions._from_scores(classes_ahead) < self.k].sum(), weights.sum()])

    def value(self, counts: np.ndarray) -> float:
        return counts[0] / counts[1]


class Top1Accuracy(TopKAccuracy):
    """The fraction of targets whose label is the predicted one.

    That is the class of the highest score, or what the criterion decodes. A single probability predicts 1 from 0.5 on.

    Examples
    --------
    >>> sdc.Top1Accuracy()([[0.1, 0.9], [0.8, 0.2]], [2, 2])
    0.5
    """

    def __init__(self) -> None:
        super().__init__(1)


class Top5Accuracy(TopKAccuracy):
    """`TopKAccuracy(5)`, under BigDL's name.

    Examples
    --------
    >>> sdc.Top5Accuracy()([[6, 5, 4, 3, 2, 1]] * 2, [5, 6])
    0.5
    """

    def __init__(self) -> None:
        super().__init__(5)


class _ByClass(Metric):
    """A ratio of how often a class is predicted, true and both, averaged over the classes."""

    _ratio: ClassVar[Callable[[np.ndarray], np.ndarray]]

    def __init__(self, average: Average = "macro", *, labels: Sequence[int] | None = None) -> None:
        self.average = checked_choice(self._name, "average", average, AVERAGES)
        self.labels = None
        if labels is not None:
            self.labels = [checks.whole_number(self._name, "a label", label, 0) for label in np.ravel(labels).tolist()]
            if not 0 < len(self.labels) == len(set(self.labels)):
                raise ValueError(f"{self._name}: labels is {labels!r:.60}, expected one or more different labels")
        self.higher_is_better = None if average is None else True

    def count(self, predictions: Predictions) -> np.ndarray:
        predicted, true, weights, _ = labelled(self._name, predictions)
        correct = np.bincount(true, weights * (predicted == true))
        return by_label.counts_by_class(np.bincount(predicted, weights), np.bincount(true, weights), correct)

    def value(self, counts: np.ndarray) -> float | dict[int, float]:
        if not counts.any():
            return np.nan
        labels, ratio = self.labels or np.flatnonzero(counts.any(axis=1)).tolist(), type(self)._ratio
        counts = np.vstack([counts, np.zeros(3)])[[min(label, len(counts)) for label in labels]]
        if self.average is None:
            return dict(zip(labels, np.nan_to_num(ratio(counts)).tolist(), strict=True))
        return by_label.averaged(ratio(counts), float(ratio(counts.sum(axis=0))), counts, self.average)

    def by_class(self, totals: MetricTotals) -> dict[int, Figures]:
        """Count, precision, recall and F1 of each label that is true or predicted at least once.

        Parameters
        ----------
        totals : MetricTotals
            From this metric's `totals`, or from the `metric_totals` of `evaluate`.
        """
        return by_label.figures((MetricTotals(self) + totals).counts)


class F1(_ByClass):
    """The harmonic mean of precision and recall: 2 correct / (predicted + true).

    Parameters
    ----------
    average : {"macro", "micro", "weighted", None}, default "macro"
        The mean over the classes, the ratio of their summed counts, the mean weighted by how often each is true, or
        with None a dict by label. A class whose ratio has no divisor counts as 0.
    labels : list of int, optional
        The classes to take, by default all that are true or predicted at least once. For the labels 0 and 1,
        `labels=[1]` gives the usual binary figure.

    Examples
    --------
    >>> sdc.F1(None)([1, 1, 1, 2], [1, 2, 2, 2])
    {1: 0.5, 2: 0.5}
    """

    _ratio = by_label.f1


class Precision(_ByClass):
    """Of the targets for which a class is predicted, the fraction that have it.

    Parameters
    ----------
    average : {"macro", "micro", "weighted", None}, default "macro"
    labels : list of int, optional
        Both as in `F1`.

    Examples
    --------
    >>> sdc.Precision(labels=[1])([0.9, 0.7, 0.2], [1, 0, 1])
    0.5
    """

    _ratio = by_label.precision


class Recall(_ByClass):
    """Of the targets that have a class, the fraction for which it is predicted.

    Parameters
    ----------
    average : {"macro", "micro", "weighted", None}, default "macro"
    labels : list of int, optional
        Both as in `F1`.

    Examples
    --------
    >>> sdc.Recall()([1, 1, 2], [1, 2, 2])
    0.75
    """

    _ratio = by_label.recall


class IoU(_ByClass):
    """Intersection over union of the predicted and the true pixels of a class, over all images together.

    Parameters
    ----------
    average : {"macro", "micro", "weighted", None}, default "macro"
    labels : list of int, optional
        Both as in `F1`.

    Examples
    --------
    >>> sdc.IoU(labels=[2])([[[1, 2], [2, 2]]], [[[1, 1], [2, 1]]])
    0.333...
    """

    _ratio = by_label.intersection_over_union


class Dice(_ByClass):
    """Twice the intersection over the summed sizes, over all images together. It is `F1` by its name in imaging.

    Parameters
    ----------
    average : {"macro", "micro", "weighted", None}, default "macro"
    labels : list of int, optional
        Both as in `F1`.

    Examples
    --------
    >>> sdc.Dice(labels=[2])([[[1, 2], [2, 2]]], [[[1, 1], [2, 1]]])
    0.5
    """

    _ratio = by_label.f1


class ConfusionMatrix(Metric):
    """An array whose entry [i, j] is how often class j is predicted for a target of class i, the first class being 0.

    It has a row for each score, or else up to the highest label, for at most 4,096 classes.

    Examples
    --------
    >>> sdc.ConfusionMatrix()([1, 1, 2], [1, 2, 2])
    array([[1., 0.],
           [1., 1.]])
    """

    higher_is_better = None

    def count(self, predictions: Predictions) -> np.ndarray:
        base, size = predictions.index_base, predictions._n_classes if predictions._has_classes else 2
        if size > _MAX_MATRIX_CLASSES:
            raise ValueError(
                f"{self._name}: there are {size:,} classes, expected at most {_MAX_MATRIX_CLASSES:,}; use F1(None)"
            )
        predicted, true, weights, _ = labelled(self._name, predictions, base, base + _MAX_MATRIX_CLASSES - 1)
        size = max(size, predicted.max(initial=0) + 1 - base, true.max(initial=0) + 1 - base)
        return np.bincount((true - base) * size + predicted - base, weights, size * size).reshape(size, size)

    def value(self, counts: np.ndarray) -> np.ndarray:
        return counts
