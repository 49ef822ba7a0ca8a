"""Entities: the spans that tags mark, and how many of them are found."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparkdl_criteria.core.tags import split_tag
from sparkdl_criteria.criteria.engine.predictions import Predictions
from sparkdl_criteria.metrics import labels as by_label
from sparkdl_criteria.metrics.base import Metric, MetricTotals, checked_choice, require_sequences
from sparkdl_criteria.metrics.labels import AVERAGES, Average, Figures, labelled


class Spans(NamedTuple):
    """Entities in the order of their positions among the words of all rows. An end is the position after the last."""

    starts: np.ndarray
    ends: np.ndarray
    #: Indices into `entity_types`.
    types: np.ndarray


def entity_types(tags: Sequence[str]) -> list[str]:
    """The types of some tags, in the order in which they first come."""
    return list(dict.fromkeys(name for prefix, name in map(split_tag, tags) if prefix != "O"))


def spans(tags: Sequence[str], classes: np.ndarray, rows: np.ndarray) -> Spans:
    """The entities that the CoNLL scorer finds, given each word's index into `tags` and its sentence.

    Any tag other than O opens an entity unless it can continue the one before, so IOB1 and ill-formed tags work.
    """
    split, numbers = list(map(split_tag, tags)), {name: k for k, name in enumerate(entity_types(tags))}
    types = np.array([-1 if prefix == "O" else numbers[name] for prefix, name in split])[classes]
    continues, goes_on = (np.array([prefix in wanted for prefix, _ in split])[classes] for wanted in ("IE", "BI"))
    joined = continues[1:] & goes_on[:-1] & (types[1:] == types[:-1]) & (rows[1:] == rows[:-1])
    starts, lasts = (np.flatnonzero((types >= 0) & ~np.pad(joined, sides)[: len(types)]) for sides in ((1, 0), (0, 1)))
    return Spans(starts, lasts + 1, types[starts])


class EntityF1(Metric):
    """The F1 of entities, as a fraction. An entity is correct if its first word, its last word and its type are.

    Each row is a sentence. Spans are read as the CoNLL scorer reads them, so an I tag that continues nothing opens an
    entity. Skipped and padded steps, such as the later pieces of a word, are left out first.

    Parameters
    ----------
    tags : list of str
        The tag of each class, in order, in BIO, IOB1, BIOES or BILOU.
    average : {"micro", "macro", "weighted", None}, default "micro"
        As in `F1`, over the types of entity. With None, a dict by type.

    Examples
    --------
    >>> metric = sdc.EntityF1(["O", "B-PER", "I-PER"])
    >>> metric([[2, 3, 1, 2, 1]], [[2, 3, 1, 2, 3]])
    0.5
    """

    def __init__(self, tags: Sequence[str], average: Average = "micro") -> None:
        self.average = checked_choice(self._name, "average", average, AVERAGES)
        self.higher_is_better = None if average is None else True
        if not isinstance(tags, list | tuple | np.ndarray) or not len(tags):
            raise TypeError(f"{self._name}: tags is {tags!r:.60}, expected a list in the order of the classes")
        try:
            self._types = entity_types(list(tags))
        except ValueError as error:
            raise ValueError(f"{self._name}: {error}; for other tags use F1") from None
        self.tags = list(map(str, tags))

    def count(self, predictions: Predictions) -> np.ndarray:
        require_sequences(self._name, predictions)
        base = predictions.index_base
        if predictions._has_classes and (classes := predictions._n_classes) > len(self.tags):
            raise ValueError(
                f"{self._name}: there are {len(self.tags)} tags, expected one for each of {classes} classes"
            )
        predicted, true, weights, rows = labelled(self._name, predictions, base, base + len(self.tags) - 1)
        found, wanted = spans(self.tags, predicted - base, rows), spans(self.tags, true - base, rows)
        _, i, j = np.intersect1d(found.starts, wanted.starts, assume_unique=True, return_indices=True)
        right = i[(found.ends[i] == wanted.ends[j]) & (found.types[i] == wanted.types[j])]
        correct = Spans(*(column[right] for column in found))
        sums = (np.bincount(part.types, weights[part.starts]) for part in (found, wanted, correct))
        return by_label.counts_by_class(*sums)

    def value(self, counts: np.ndarray) -> float | dict[str, float]:
        if self.average is None:
            return {self._types[k]: figures.f1 or 0.0 for k, figures in by_label.figures(counts).items()}
        counts = counts[counts.any(axis=1)]
        return by_label.averaged(by_label.f1(counts), float(by_label.f1(counts.sum(axis=0))), counts, self.average)

    def by_type(self, totals: MetricTotals) -> dict[str, Figures]:
        """Count, precision, recall and F1 of each type that is true or predicted at least once.

        Parameters
        ----------
        totals : MetricTotals
            From this metric's `totals`, or from the `metric_totals` of `evaluate`.
        """
        by_number = by_label.figures((MetricTotals(self) + totals).counts)
        return {self._types[k]: figures for k, figures in by_number.items()}

    def overall(self, totals: MetricTotals) -> Figures:
        """The same for the entities of all types together.

        Parameters
        ----------
        totals : MetricTotals
            As for `by_type`.
        """
        counts = (MetricTotals(self) + totals).counts
        pooled = by_label.figures(None if counts is None else counts.sum(axis=0, keepdims=True))
        return pooled.get(0, Figures(0.0, None, None, None))
