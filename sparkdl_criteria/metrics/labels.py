"""What the metrics over class labels share: checked labels, and counts by class with their averages."""

import math
from typing import Literal, NamedTuple

import numpy as np

from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED
from sparkdl_criteria.criteria.engine.predictions import Predictions
from sparkdl_criteria.metrics.base import bad_input, bad_target

Average = Literal["micro", "macro", "weighted"] | None
AVERAGES = ("micro", "macro", "weighted", None)
# Counts are indexed by label, so a larger number would ask for much memory, and is hardly a label.
_MAX_LABEL = 1 << 24


class Labelled(NamedTuple):
    """The predicted and the true label of each target as int64, with its weight and its row."""

    predicted: np.ndarray
    true: np.ndarray
    weights: np.ndarray
    rows: np.ndarray


def labelled(owner: str, predictions: Predictions, lowest: int = 0, highest: int = _MAX_LABEL) -> Labelled:
    """The labels of `predictions`, without the skipped ones, and checked to lie in `lowest..highest`."""
    if predictions._kind == "values" and (skipped := predictions.targets == SKIPPED).any():
        predictions = predictions._take(~skipped)
    true, predicted = predictions.targets, predictions.labels
    if predictions._kind != "values" and not predictions._has_classes:  # A binary criterion takes soft targets.
        true = true >= 0.5
    for labels, error in ((true, bad_target), (predicted, bad_input)):
        is_whole = labels.dtype.kind != "f" or np.array_equal(labels, np.floor(labels))
        if not (is_whole and lowest <= labels.min(initial=lowest) and labels.max(initial=lowest) <= highest):
            wrong = ~((labels >= lowest) & (labels <= highest) & (labels == np.floor(labels.astype(float))))
            advice = _advice(labels[wrong.argmax()], lowest, highest)
            raise error(owner, predictions, wrong, f"a label in {lowest}..{highest}{advice}")
    return Labelled(predicted.astype(np.int64), true.astype(np.int64), predictions.weights, predictions.rows)


def _advice(label: float, lowest: int, highest: int) -> str:
    if (lowest, label) in ((1, 0), (0, highest + 1)):
        return f"; if yours count from {1 - lowest}, {Remedy.INDEX_BASE.text(1 - lowest)}"
    return "; for labels 1 and -1, pass their criterion, such as MarginCriterion" if label == -1 else ""


def counts_by_class(predicted: np.ndarray, true: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Three results of `bincount` as the columns of one array."""
    counts = np.zeros((max(len(predicted), len(true)), 3))
    for column, values in zip(counts.T, (predicted, true, correct), strict=True):
        column[: len(values)] = values
    return counts


def precision(counts: np.ndarray) -> np.ndarray:
    """For each row of `counts_by_class`, as are the next three. A ratio without a divisor is NaN."""
    return counts[..., 2] / counts[..., 0]


def recall(counts: np.ndarray) -> np.ndarray:
    """Correct over true."""
    return counts[..., 2] / counts[..., 1]


def f1(counts: np.ndarray) -> np.ndarray:
    """Also the Dice score."""
    return 2 * counts[..., 2] / (counts[..., 0] + counts[..., 1])


def intersection_over_union(counts: np.ndarray) -> np.ndarray:
    """Also the Jaccard index."""
    return counts[..., 2] / (counts[..., 0] + counts[..., 1] - counts[..., 2])


def averaged(by_class: np.ndarray, pooled: float, counts: np.ndarray, average: str) -> float:
    """One figure for the classes of `counts`. A ratio without a divisor counts as 0, as in scikit-learn."""
    if average == "micro":
        return float(np.nan_to_num(pooled))
    weights = counts[:, 1] if average == "weighted" else np.ones(len(counts))
    return float(np.nan_to_num(np.nan_to_num(by_class) @ weights / weights.sum()))


class Figures(NamedTuple):
    """The results of one class, or of one type of entity. A ratio without a divisor is None.

    Parameters
    ----------
    count : float
        How often it is the true one.
    precision, recall, f1 : float or None

    Examples
    --------
    >>> metric = sdc.F1()
    >>> metric.by_class(metric.totals([1, 1], [1, 2]))[2]
    Figures(count=1.0, precision=None, recall=0.0, f1=0.0)
    """

    count: float  # type: ignore[assignment]
    precision: float | None
    recall: float | None
    f1: float | None


def figures(counts: np.ndarray | None) -> dict[int, Figures]:
    """Those of each class that is true or predicted at least once."""
    if counts is None:
        return {}
    present = np.flatnonzero(counts.any(axis=1))
    with np.errstate(invalid="ignore"):
        columns = [ratio(counts[present]).tolist() for ratio in (precision, recall, f1)]
    return {
        int(k): Figures(float(counts[k, 1]), *(None if math.isnan(ratio) else ratio for ratio in ratios))
        for k, *ratios in zip(present, *columns, strict=True)
    }
