"""Metrics of ranked lists, as a recommender or a search engine gives them."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tables import ActivityLike, is_table
from sparkdl_criteria.criteria.engine.predictions import Predictions
from sparkdl_criteria.metrics.base import Metric, MetricTotals, bad_target, require_scores


class _Ties(NamedTuple):
    """The runs of equal scores that hold a relevant candidate."""

    #: The list of each run, the candidates ahead of it, its size, and its relevant candidates and summed relevance.
    lists: np.ndarray
    ahead: np.ndarray
    sizes: np.ndarray
    relevant: np.ndarray
    relevance: np.ndarray


class _Ranking(Metric):
    """The mean of a figure over lists. Equal scores count as if they were in random order."""

    def __init__(self, k: int = 10, neg_num: int = 100) -> None:
        self.k = checks.whole_number(self._name, "k", k)
        self.neg_num = checks.whole_number(self._name, "neg_num", neg_num)

    def totals(self, input: ActivityLike, target: ActivityLike, **options: Any) -> MetricTotals:
        """The counts of one batch.

        Parameters
        ----------
        input, target : array-like or Sequences
            As for `Metric.totals`. Two flat vectors are cut into lists of `neg_num` + 1, as BigDL has them.
        **options : dict
            As for `Metric.totals`.
        """
        if not any(isinstance(side, Sequences) or is_table(side) for side in (input, target)):
            x, y = checks.numeric(self._name, "input", input), checks.numeric(self._name, "target", target)
            if x.shape[1:] in ((), (1,)) and x.size == y.size:
                if x.size % (self.neg_num + 1):
                    raise ValueError(
                        f"{self._name}: input is a vector of {x.size} scores, expected lists of neg_num + 1, which is "
                        f"{self.neg_num + 1}; set neg_num, or pass a row for each list"
                    )
                input, target = x.reshape(-1, self.neg_num + 1), y.reshape(-1, self.neg_num + 1)
        return super().totals(input, target, **options)

    def value(self, counts: np.ndarray) -> float:
        return counts[0] / counts[1]

    def count(self, predictions: Predictions) -> np.ndarray:
        require_scores(self._name, predictions)
        if predictions._scalar_targets and not predictions._has_classes:
            raise ValueError(
                f"{self._name}: each row has one score, expected the candidates of a list in each row; gather them "
                "into arrays, as with groupBy and collect_list"
            )
        if predictions._has_classes:

            def place(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
                of_label = np.take_along_axis(scores, labels[:, None] - predictions.index_base, 1)
                return np.column_stack([(scores > of_label).sum(axis=1), (scores == of_label).sum(axis=1)])

            (ahead, sizes), ones = predictions._from_scores(place).T, np.ones(len(predictions.targets))
            lists, weights = np.arange(len(ones)), predictions.weights
            ties, best = _Ties(lists, ahead, sizes, ones, ones), _Ties(lists, 0 * ahead, 1 + 0 * sizes, ones, ones)
        else:
            if (wrong := ~(np.isfinite(predictions.targets) & (predictions.targets >= 0))).any():
                raise bad_target(self._name, predictions, wrong, "a relevance of at least 0")
            ties, best = _ties(predictions), _ties(dataclasses.replace(predictions, _inputs=predictions.targets))
            weights = predictions.weights_of(np.unique(predictions.rows))
        return np.array([weights @ self._of_lists(ties, best, len(weights)), weights.sum()])

    def _of_lists(self, ties: _Ties, best: _Ties, n_lists: int) -> np.ndarray:
        """The figure of each list, given its ranking and the best possible one."""
        raise NotImplementedError


def _ties(predictions: Predictions) -> _Ties:
    """Each row is a list, and its targets say how relevant the candidates are."""
    order = np.lexsort((-predictions.scores.astype(np.float64), predictions.rows))
    scores, relevance = predictions.scores[order], predictions.targets[order].astype(np.float64)
    starts_list = np.diff(predictions.rows, prepend=-1) > 0
    starts = np.flatnonzero(starts_list | np.append(True, scores[1:] != scores[:-1]))
    lists = starts_list.cumsum()[starts] - 1
    ahead, sizes = starts - np.flatnonzero(starts_list)[lists], np.diff(starts, append=len(scores))
    relevant, summed = np.add.reduceat([relevance > 0, relevance], starts, axis=1)
    return _Ties(*(column[relevant > 0] for column in (lists, ahead, sizes, relevant, summed)))


class HitRatio(_Ranking):
    """The fraction of lists with a relevant candidate among their `k` highest scores.

    Each row is a list of scores. Its target is the label of the one relevant candidate, or a relevance for each
    candidate, with 0 for none. Equal scores count as if in random order, where BigDL puts the relevant one first.

    Parameters
    ----------
    k : int, default 10
    neg_num : int, default 100
        Only for a call on flat vectors, as in BigDL: each list there has this many negatives and one positive.

    Examples
    --------
    >>> sdc.HitRatio(2)([[0.9, 0.5, 0.1], [0.9, 0.5, 0.1]], [[0, 1, 0], [0, 0, 1]])
    0.5
    """

    def _of_lists(self, ties: _Ties, best: _Ties, n_lists: int) -> np.ndarray:
        # A run misses if its places within the first k all go to its irrelevant candidates.
        places, irrelevant = np.clip(self.k - ties.ahead, 0, ties.sizes), (ties.sizes - ties.relevant).astype(np.int64)
        log_factorials = np.append(0, np.log(np.arange(1, ties.sizes.max(initial=0) + 1)).cumsum())
        drawn = np.minimum(places, irrelevant)
        of_irrelevant, of_all = (log_factorials[n] - log_factorials[n - drawn] for n in (irrelevant, ties.sizes))
        misses = np.ones(n_lists)
        np.multiply.at(misses, ties.lists, np.where(places > irrelevant, 0, np.exp(of_irrelevant - of_all)))
        return 1 - misses


class NDCG(_Ranking):
    """The normalised discounted cumulative gain of the `k` highest scores, as a mean over lists.

    A candidate at place p gains its relevance / log2(p + 1). A list's gain is divided by that of its best order, and
    is 0 if nothing in it is relevant. Rows are as for `HitRatio`, and equal scores share their places.

    Parameters
    ----------
    k : int, default 10
    neg_num : int, default 100
        As in `HitRatio`.

    Examples
    --------
    >>> round(sdc.NDCG()([[0.9, 0.5, 0.1]], [3]), 6)  # 1 / log2(4)
    0.5
    """

    def _of_lists(self, ties: _Ties, best: _Ties, n_lists: int) -> np.ndarray:
        gains, ideal = self._gains(ties, n_lists), self._gains(best, n_lists)
        return gains / np.where(ideal > 0, ideal, 1)

    def _gains(self, ties: _Ties, n_lists: int) -> np.ndarray:
        ends = ties.ahead + ties.sizes
        places = min(self.k, ends.max(initial=0))
        discounts = np.append(0, (1 / np.log2(np.arange(places) + 2)).cumsum())
        shared = discounts[np.minimum(ends, places)] - discounts[np.minimum(ties.ahead, places)]
        return np.bincount(ties.lists, ties.relevance / ties.sizes * shared, n_lists)
