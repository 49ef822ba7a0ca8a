"""The metric contract: counts that add up over any parts of the data, and one value at the end."""

import abc
import dataclasses
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.configurable import Configurable, config_repr
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.core.tables import ActivityLike, converted, leaves
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.criteria.engine.batch import weighted
from sparkdl_criteria.criteria.engine.predictions import Predictions, Unaligned
from sparkdl_criteria.metrics.no_loss import criterion_or_shapes

#: What a user may pass as `metrics`.
Metrics: TypeAlias = "Mapping[str, Metric] | Sequence[Metric] | Metric | None"
_SMALL, _MAX_PARTS = 1 << 10, 64


class Metric(Configurable, abc.ABC):
    """A measure of predictions that no batching or partitioning changes. Call it on arrays, or pass it as `metrics=`.

    To write your own, subclass this with `count` and `value`, and set `higher_is_better`.

    Attributes
    ----------
    higher_is_better : bool or None, default True
        The direction in which `monitor` and the Spark ML evaluator look. None if the value is not one number.

    Examples
    --------
    >>> class Bias(sdc.Metric):
    ...     higher_is_better = False
    ...     def count(self, predictions):
    ...         errors = predictions.scores - predictions.targets
    ...         return [predictions.weights @ errors, predictions.weights.sum()]
    ...     def value(self, counts):
    ...         return float(abs(counts[0] / counts[1]))
    >>> (Bias().totals([3.0], [0.0]) + Bias().totals([1.0, 2.0], [1.0, 2.0])).value
    1.0
    """

    higher_is_better: bool | None = True

    __repr__ = config_repr

    @abc.abstractmethod
    def count(self, predictions: Predictions) -> ArrayLike:
        """Sums over one batch, as an array of any shape. Smaller arrays are padded with zeros when they are added.

        Parameters
        ----------
        predictions : Predictions
            The targets that count. There is at least one, or a decoded label, and no input is NaN.
        """

    @abc.abstractmethod
    def value(self, counts: np.ndarray) -> Any:
        """The result, usually a float.

        Parameters
        ----------
        counts : float64 array
            The sum of what `count` gave for all batches.
        """

    def totals(
        self,
        input: ActivityLike,
        target: ActivityLike,
        *,
        sample_weights: ArrayLike | None = None,
        criterion: Criterion | None = None,
        index_base: int = 1,
        padding_value: float | None = None,
    ) -> "MetricTotals":
        """The counts of one batch, which add exactly to those of others. Calling the metric gives their `value`.

        Parameters
        ----------
        input, target : array-like or Sequences
            Without a criterion, the input is numbers or labels in the shape of the target, or else a score for each
            class: [batch, classes], [batch, time, classes] or [batch, classes, height, width, ...].
        sample_weights : array-like of shape [batch], optional
            A sample of weight 2 counts as that sample twice, and one of weight 0 is absent.
        criterion : Criterion, optional
            The batch is then read as this criterion reads it, with its shapes, mask, label base and decoding.
        index_base : {0, 1}, default 1
            Without a criterion, the label of the first class. Metrics of classes skip the label -1.
        padding_value : float, optional
            Without a criterion, a target that does not count.
        """
        info = weighted(self._name, sample_weights)
        read = criterion_or_shapes(self._name, criterion, index_base, padding_value)._predictions(input, target, info)
        first = leaves(converted(self._name, "input", input, checks.numeric))[0]
        is_one_sample = not isinstance(first, Sequences) and first.ndim <= read._has_classes
        return self._totals(read._weighted(info.for_samples(self._name, 1 if is_one_sample else len(first)).weights))

    def __call__(self, input: ActivityLike, target: ActivityLike, **options: Any) -> Any:
        """The value of one batch. The arguments are those of `totals`."""
        return self.totals(input, target, **options).value

    def _totals(self, predictions: Predictions) -> "MetricTotals":
        has_nan = len(predictions._nan_rows) > 0
        if has_nan or not (len(predictions.targets) or (predictions._decoded and len(predictions._decoded[0]))):
            return MetricTotals._of(self, [], has_nan)
        is_all_padding = predictions._inputs is not None and not len(predictions.targets)
        try:
            counted = self.count(dataclasses.replace(predictions, _inputs=None) if is_all_padding else predictions)
        except Unaligned:
            if is_all_padding:  # Only a metric that reads the decoded labels has anything to count.
                return MetricTotals(self)
            raise ValueError(
                f"{self._name}: the predicted sequences are not as long as their targets, expected a prediction for "
                "each target; use TokenErrorRate for such sequences, as a CTCCriterion decodes them"
            ) from None
        return MetricTotals._of(
            self, [checks.floats(self._name, "the result of count", counted, checks.FLOAT64)], False
        )

    def _merge(self, parts: list[np.ndarray]) -> np.ndarray:
        """The counts of several batches as one."""
        if len(ranks := sorted({part.ndim for part in parts})) > 1:
            raise ValueError(f"{self._name}: count gave arrays with {ranks} axes, expected the same number each time")
        total = np.zeros(tuple(map(max, zip(*(part.shape for part in parts), strict=True))))
        for part in parts:
            total[tuple(map(slice, part.shape))] += part
        return total


class MetricTotals:
    """What a metric has counted in some samples. Add the totals of any parts of the data, then read `value`.

    `sum(list_of_totals)` works.

    Parameters
    ----------
    metric : Metric
        The metric of these totals, which start as those of nothing.

    Examples
    --------
    >>> accuracy = sdc.Top1Accuracy()
    >>> (accuracy.totals([1], [2]) + accuracy.totals([1, 2, 3], [1, 2, 3])).value
    0.75
    """

    __slots__ = ("_has_nan", "_parts", "metric")

    def __init__(self, metric: Metric) -> None:
        self.metric, self._has_nan = metric, False
        self._parts: list[np.ndarray] = []

    @property
    def counts(self) -> np.ndarray | None:
        """The summed counts, or None if no target counts or an input was NaN."""
        return None if self._has_nan or not self._parts else self.metric._merge(self._parts)

    @property
    def value(self) -> Any:
        """The metric of all the samples at once. It is NaN if no target counts, or if an input was NaN."""
        if (counts := self.counts) is None:
            return math.nan
        with np.errstate(divide="ignore", invalid="ignore"):
            value = self.metric.value(counts)
        return float(value) if isinstance(value, np.number | np.ndarray) and not value.ndim else value

    def __add__(self, other: "MetricTotals") -> "MetricTotals":
        if not isinstance(other, MetricTotals):
            return NotImplemented
        if self.metric is not other.metric and repr(self.metric) != repr(other.metric):
            raise ValueError(f"MetricTotals: these are of {self.metric} and of {other.metric}; add those of one metric")
        parts = self._parts + other._parts
        # Merging reads all parts, so a large first one waits until the others are a few times as large, or many.
        if len(parts) > _MAX_PARTS or (parts[1:] and parts[0].size <= _SMALL + sum(p.size for p in parts[1:]) // 3):
            parts = [self.metric._merge(parts)]
        return MetricTotals._of(self.metric, parts, self._has_nan or other._has_nan)

    def __radd__(self, other: int) -> "MetricTotals":
        return self if other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"MetricTotals({self.metric!r}, value={self.value!r})"

    @classmethod
    def _of(cls, metric: Metric, parts: list[np.ndarray], has_nan: bool) -> "MetricTotals":
        totals = cls(metric)
        totals._parts, totals._has_nan = parts, has_nan
        return totals

    def _encode(self) -> np.ndarray:
        """A float64 vector for the network: whether there was NaN, and then any counts after their rank and shape."""
        counts = self.counts
        return np.hstack(
            [float(self._has_nan), *(() if counts is None else (counts.ndim, counts.shape, counts.ravel()))]
        )

    @classmethod
    def _decode(cls, metric: Metric, vector: np.ndarray) -> "MetricTotals":
        if len(vector) == 1:
            return cls._of(metric, [], bool(vector[0]))
        end = 2 + int(vector[1])
        return cls._of(metric, [vector[end:].reshape(vector[2:end].astype(int))], False)


def named(owner: str, metrics: Metrics) -> dict[str, Metric]:
    """A user's `metrics`, by name. Without names they get those of their classes, as in "top1_accuracy"."""
    pairs: list[tuple[Any, Any]]
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        listed = metrics if isinstance(metrics, list | tuple) else [] if metrics is None else [metrics]
        pairs = [(default_name(metric) if isinstance(metric, Metric) else "", metric) for metric in listed]
    for name, metric in pairs:
        if not isinstance(metric, Metric):
            raise TypeError(
                f"{owner}: metrics holds {metric!r:.60}, expected instances of Metric, as in {{'auc': AUC()}}"
            )
        if not isinstance(name, str) or name in ("", "loss"):
            raise ValueError(f"{owner}: a metric has the name {name!r:.60}, expected a text other than 'loss'")
    if len(by_name := dict(pairs)) < len(pairs):
        raise ValueError(f"{owner}: two metrics are of one class; name them in a dict, as in {{'f1': F1()}}")
    return by_name


def default_name(metric: Metric) -> str:
    """The name of its class in snake case."""
    return re.sub(r"(?<=[a-z\d])(?=[A-Z]\w)", "_", metric._name).lower()


def as_json(value: object) -> Any:
    """A metric's value as it comes back from a JSON file: arrays are lists, and keys are texts."""

    def with_plain_keys(part: object) -> object:
        if isinstance(part, Mapping):
            return {k.item() if isinstance(k, np.generic) else k: with_plain_keys(item) for k, item in part.items()}
        return list(map(with_plain_keys, part)) if isinstance(part, list | tuple) else part

    return json.loads(json.dumps(with_plain_keys(value), default=lambda array: np.asarray(array, float).tolist()))


def checked_choice(owner: str, name: str, value: Any, choices: tuple[str | None, ...]) -> Any:
    """A setting that must be one of a few."""
    if not (isinstance(value, str | None) and value in choices):
        raise ValueError(f"{owner}: {name} is {value!r:.60}, expected one of {', '.join(map(repr, choices))}")
    return value


def require_sequences(owner: str, predictions: Predictions) -> None:
    """Flattened sequences would count as sequences of one step each, and give another figure without a word."""
    if predictions._scalar_targets:
        raise ValueError(
            f"{owner}: each row has one label, expected a sequence in each row, as in [batch, time] or Sequences; "
            "do not flatten them, or gather them into arrays"
        )


def require_scores(owner: str, predictions: Predictions) -> None:
    """For a metric that ranks the predictions, or reads them as probabilities."""
    if predictions._are_labels:
        raise ValueError(
            f"{owner}: the criterion decodes labels, expected scores; use a metric of labels, such as Top1Accuracy, F1 "
            "or EntityF1"
        )


def bad_target(owner: str, predictions: Predictions, wrong: np.ndarray, expected: str) -> checks.BadElement:
    """The error about the first target that the mask `wrong` marks. It names the row."""
    first = wrong.argmax()
    return checks.BadElement(owner, "target", (int(predictions.rows[first]),), predictions.targets[first], expected)


def bad_input(owner: str, predictions: Predictions, wrong: np.ndarray, expected: str) -> checks.BadElement:
    """The same for the scores, which are one number for each target."""
    first = wrong.argmax()
    return checks.BadElement(owner, "input", (int(predictions.rows[first]),), predictions.scores[first], expected)
