"""The error rate of predicted sequences, as for speech and handwriting."""

import numpy as np

from sparkdl_criteria.backend.jit import kernel
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED
from sparkdl_criteria.criteria.engine.predictions import Predictions
from sparkdl_criteria.metrics.base import Metric, require_sequences


@kernel
def _edit_distances(
    predicted: np.ndarray, true: np.ndarray, bounds: np.ndarray, costs: np.ndarray, out: np.ndarray
) -> None:
    """Levenshtein's distance of each pair of sequences. `bounds` has their starts and ends, `costs` is a buffer."""
    for row in range(len(out)):
        first, second = predicted[bounds[0, row] : bounds[1, row]], true[bounds[2, row] : bounds[3, row]]
        for j in range(len(second) + 1):
            costs[j] = j
        for i in range(len(first)):
            diagonal, left = costs[0], i + 1
            costs[0] = left
            for j in range(len(second)):
                above = costs[j + 1]
                left = min(min(above, left) + 1, diagonal + (first[i] != second[j]))
                diagonal, costs[j + 1] = above, left
        out[row] = costs[len(second)]


class TokenErrorRate(Metric):
    """The edit distance between predicted and true sequences, summed and divided by the number of true labels.

    An insertion, a deletion and a substitution each cost 1, so the rate may be above 1. With characters as labels it
    is the character error rate, and with words the word error rate. Each row is a sequence, and -1 is skipped in both.

    Examples
    --------
    >>> sdc.TokenErrorRate()(sdc.Sequences.from_list([[1, 3], [5]]), sdc.Sequences.from_list([[1, 2, 3], [5]]))
    0.25
    """

    higher_is_better = False

    def count(self, predictions: Predictions) -> np.ndarray:
        require_sequences(self._name, predictions)
        sides = predictions.decoded, (predictions.targets, predictions.rows)
        (predicted, predicted_rows), (true, true_rows) = (
            (labels[labels != SKIPPED].astype(np.float64), rows[labels != SKIPPED]) for labels, rows in sides
        )
        rows = np.union1d(predicted_rows, true_rows)
        bounds = np.array([side.searchsorted(rows + end) for side in (predicted_rows, true_rows) for end in (0, 1)])
        lengths, distances = bounds[3] - bounds[2], np.empty(len(rows))
        _edit_distances(predicted, true, bounds, np.empty(lengths.max(initial=0) + 1, np.int64), distances)
        return np.array([distances, lengths]) @ predictions.weights_of(rows)

    def value(self, counts: np.ndarray) -> float:
        return counts[0] / counts[1]
