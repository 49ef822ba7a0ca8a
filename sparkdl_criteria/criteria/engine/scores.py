"""From the scores that a criterion reads to probabilities and the likeliest label."""

import math
from typing import Literal, NamedTuple

import numpy as np

from sparkdl_criteria.core.sequences import Batch, as_sequences, values_of

#: What an input holds. "values" are plain numbers, which may be labels, probabilities or scores of an unknown sort.
ScoreKind = Literal["logits", "log_probabilities", "probabilities", "margins", "values"]
BinaryKind = Literal["logits", "probabilities"]


class ScoreFormat(NamedTuple):
    """How a criterion over labels reads its input. Saved Spark ML models store the fields by name."""

    #: "logits", "log_probabilities", "probabilities", or "margins", which give no probabilities.
    scores: ScoreKind
    index_base: int
    over_time: bool
    #: Whether a sample or step has one label, and not one for each pixel.
    flat: bool

    def label_rank(self, rank: int) -> int:
        """The number of axes of `labels`, for scores with `rank` axes."""
        return 1 + self.over_time if self.flat else rank - 1

    def labels(self, scores: Batch) -> Batch:
        """The likeliest label as a float, the lowest among equals, and NaN where a score is NaN."""
        values = self.by_class(scores)
        best = np.where(np.isnan(values).any(axis=1), np.nan, values.argmax(axis=1) + self.index_base)
        return as_sequences(scores)._with(best) if self.over_time else best

    def probabilities(self, scores: Batch) -> Batch:
        """In the shape of `scores`, as float64."""
        values = to_probabilities(self.by_class(scores), self.scores).reshape(values_of(scores).shape)
        return values if isinstance(scores, np.ndarray) else scores._with(values)

    def centred(self, scores: Batch) -> Batch:
        """Two scores whose difference alone counts, as -m and m. Spark's binary evaluator ranks by the second alone."""
        if self.scores not in ("logits", "margins") or not isinstance(scores, np.ndarray) or scores.shape[1:] != (2,):
            return scores
        with np.errstate(all="ignore"):
            return scores - np.nan_to_num(scores.mean(axis=1, keepdims=True), nan=0, posinf=0, neginf=0)

    def by_class(self, scores: Batch) -> np.ndarray:
        """The scores as [samples or steps, classes, ...]."""
        if not (self.over_time or isinstance(scores, np.ndarray)):
            raise ValueError("predict: the rows' scores differ in length, expected one shape; pad or cut the rows")
        values = as_sequences(scores).values if self.over_time else values_of(scores)
        return values.reshape(len(values), math.prod(values.shape[1:])) if self.flat else values


def to_probabilities(scores: np.ndarray, kind: ScoreKind) -> np.ndarray:
    """As float64. Classes are on the second axis, and a vector of logits has one for each yes or no."""
    values = scores.astype(np.float64)
    with np.errstate(all="ignore"):
        if kind == "logits" and values.ndim == 1:
            return 1 / (1 + np.exp(-values))
        if kind == "logits":
            values = np.exp(values - values.max(axis=1, keepdims=True))
            return values / values.sum(axis=1, keepdims=True)
        return np.exp(values) if kind == "log_probabilities" else values
