"""What the tasks of `evaluate` add up and send to the driver, and the result that the driver makes of it."""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from sparkdl_criteria.criteria.engine.totals import StepLoss, Totals
from sparkdl_criteria.metrics.base import Metric, MetricTotals
from sparkdl_criteria.spark.data.chunks import Chunks
from sparkdl_criteria.spark.scorer import Scorer
from sparkdl_criteria.training.samples import Samples

_MAX_GROUPS = 100_000


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes
    ----------
    loss : float
        What the criterion's `forward` would give for all rows in one batch, or NaN without a criterion.
    rows : int
        The number of rows.
    per_step : list of StepLoss
        The loss and the count of each time step. Empty unless the criterion is time-distributed.
    totals : Totals
        The sums and divisors behind `loss`. Add the totals of other data to get the loss of both.
    groups : dict
        With `by`, an `Evaluation` for each value of that column, the highest loss first.
    metrics : dict
        The value of each metric, by its name.
    metric_totals : dict of MetricTotals
        The counts behind `metrics`, to add to those of other data or to pass to a metric's `by_class`.

    Examples
    --------
    >>> from sparkdl_criteria.spark import evaluate
    >>> df = spark.createDataFrame([(1.0, 1.0), (3.0, 1.0)], ["prediction", "label"])
    >>> (result := evaluate(df, sdc.MSECriterion()))
    Evaluation(loss=2.0, rows=2)
    >>> (result.totals + sdc.MSECriterion().totals([6.0], [1.0])).loss == (0 + 4 + 25) / 3
    True
    """

    loss: float
    rows: int
    per_step: list[StepLoss]
    totals: Totals = dataclasses.field(compare=False)
    groups: dict[Any, "Evaluation"] = dataclasses.field(default_factory=dict)
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    metric_totals: dict[str, MetricTotals] = dataclasses.field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        return f"Evaluation(loss={self.loss!r}, rows={self.rows!r}{f', metrics={self.metrics}' * bool(self.metrics)})"


class _Sums(NamedTuple):
    """Of some rows."""

    rows: int
    totals: Totals
    metrics: list[MetricTotals]

    def plus(self, other: "_Sums") -> "_Sums":
        metrics = list(map(operator.add, self.metrics, other.metrics))
        return _Sums(self.rows + other.rows, self.totals + other.totals, metrics)


class Tally:
    """The sums for each value of the grouping column. Without one, the only key is None."""

    def __init__(self, by: str | None, metrics: dict[str, Metric]) -> None:
        self._by, self._metrics = by, metrics
        self._nothing = _Sums(0, Totals(), list(map(MetricTotals, metrics.values())))
        self._groups: dict[Hashable, _Sums] = {}

    def score(
        self, scorer: Scorer, samples: Samples, keys: pa.Array | None, chunks: Chunks, gpu: int | None = None
    ) -> None:
        """Add one batch. `keys` has each row's value of the grouping column."""
        values, groups, sizes = [None], None, [len(samples.origins)]
        if keys is not None:
            encoded = keys.dictionary_encode(null_encoding="encode")
            values, groups = encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.int64)
            sizes = np.bincount(groups).tolist()
        totals, counts = [Totals()] * len(values), [self._nothing.metrics] * len(values)
        if not samples.is_blank:
            x, bound = scorer.run(samples, groups, chunks, gpu)
            offsets = bound.group_offsets()
            totals = [bound.totals._group(number, offsets) for number in range(len(values))]
            if self._metrics:
                with samples.naming_rows(after_model=scorer.model is not None):
                    read = samples.predictions(scorer.criterion.value, x)
                    parts = [read] if groups is None else read._by_group(groups, len(values))
                    counts = [[metric._totals(part) for metric in self._metrics.values()] for part in parts]
        for key, sums in zip(values, map(_Sums, sizes, totals, counts), strict=True):
            self._add(key, sums)

    def encode(self) -> bytes:
        """As an Arrow stream, which keeps the type of the keys. A histogram of scores shrinks to a quarter in it."""
        vectors = [
            [
                np.append(sums.totals._encode(), sums.rows).tobytes(),
                *(part._encode().tobytes() for part in sums.metrics),
            ]
            for sums in self._groups.values()
        ]
        table, sink = pa.table({"key": list(self._groups), "sums": vectors}), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table)
        return sink.getvalue().to_pybytes()

    def add_encoded(self, data: bytes) -> None:
        """Add what another tally has."""
        for entry in pa.ipc.open_stream(data).read_all().to_pylist():
            first, *others = map(np.frombuffer, entry["sums"])
            metrics = list(map(MetricTotals._decode, self._metrics.values(), others))
            self._add(entry["key"], _Sums(int(first[-1]), Totals._decode(first[:-1]), metrics))

    def result(self, has_loss: bool) -> Evaluation:
        """The values of all rows, and of each group."""

        def evaluation(sums: _Sums, groups: dict[Any, Evaluation]) -> Evaluation:
            counts = dict(zip(self._metrics, sums.metrics, strict=True))
            values, loss = (
                {name: part.value for name, part in counts.items()},
                sums.totals.loss if has_loss else math.nan,
            )
            return Evaluation(loss, sums.rows, sums.totals.per_step, sums.totals, groups, values, counts)

        groups = {key: evaluation(sums, {}) for key, sums in self._groups.items() if self._by}
        worst_first = sorted(groups, key=lambda key: (-np.nan_to_num(groups[key].loss, nan=np.inf), repr(key)))
        whole = functools.reduce(_Sums.plus, self._groups.values(), self._nothing)
        return evaluation(whole, {key: groups[key] for key in worst_first})

    def _add(self, key: Hashable, sums: _Sums) -> None:
        key = math.nan if key != key else key  # One NaN object, so that all NaNs are one key.
        self._groups[key] = self._groups.get(key, self._nothing).plus(sums)
        if len(self._groups) > _MAX_GROUPS:
            raise ValueError(
                f"evaluate: {self._by} has more than {_MAX_GROUPS:,} different values; "
                "group by a coarser column, or use with_loss for a loss per row"
            )
