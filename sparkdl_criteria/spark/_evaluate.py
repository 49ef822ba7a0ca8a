"""The loss of a whole DataFrame, and of groups of its rows."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion
from sparkdl_criteria.criteria.engine.bound_loss import BoundLoss
from sparkdl_criteria.criteria.engine.totals import StepLoss, Totals
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.spark import data_checks
from sparkdl_criteria.spark.cluster import cancelling, gpus, tasks
from sparkdl_criteria.spark.cluster.worker_warnings import Relay
from sparkdl_criteria.spark.data import arrow, batch_size, columns
from sparkdl_criteria.spark.data.chunks import Chunks
from sparkdl_criteria.spark.scorer import Scorer
from sparkdl_criteria.training.diagnosis import NOTHING_COUNTS
from sparkdl_criteria.training.samples import Samples

_MAX_GROUPS = 100_000


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes
    ----------
    loss : float
        What the criterion's `forward` would give for all rows in one batch.
    rows : int
        The number of rows.
    per_step : list of StepLoss
        The loss and the count of each time step. Empty unless the criterion is time-distributed.
    totals : Totals
        The sums and divisors behind `loss`. Add the totals of other data to get the loss of both.
    groups : dict
        With `by`, an `Evaluation` for each value of that column, the highest loss first.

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
    per_step: list[StepLoss] = dataclasses.field(repr=False)
    totals: Totals = dataclasses.field(repr=False, compare=False)
    groups: dict[Any, "Evaluation"] = dataclasses.field(repr=False, default_factory=dict)


class _Tally:
    """Totals and rows for each value of the grouping column. Without one, the only key is None."""

    def __init__(self, by: str | None) -> None:
        self._by = by
        self._groups: dict[Hashable, tuple[Totals, int]] = {}

    def add(self, key: Hashable, totals: Totals, rows: int) -> None:
        key = math.nan if key != key else key  # One NaN object, so that all NaNs are one key.
        before, rows_before = self._groups.get(key, (Totals(), 0))
        self._groups[key] = before + totals, rows_before + rows
        if len(self._groups) > _MAX_GROUPS:
            raise ValueError(
                f"evaluate: {self._by} has more than {_MAX_GROUPS:,} different values; "
                "group by a coarser column, or use with_loss for a loss per row"
            )

    def score(
        self, samples: Samples, run: Callable[[Samples, np.ndarray | None], BoundLoss], keys: pa.Array | None
    ) -> None:
        """Add the loss of one batch. `keys` has each row's value of the grouping column."""
        values, groups, sizes = [None], None, [len(samples.origins)]
        if keys is not None:
            encoded = keys.dictionary_encode(null_encoding="encode")
            values, groups = encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.int64)
            sizes = np.bincount(groups).tolist()
        totals = [Totals()] * len(values)
        if not samples.is_blank:
            bound = run(samples, groups)
            offsets = bound.group_offsets()
            totals = [bound.totals._group(number, offsets) for number in range(len(values))]
        for entry in zip(values, totals, sizes, strict=True):
            self.add(*entry)

    def encode(self) -> bytes:
        """As an Arrow stream, which keeps the type of the keys."""
        vectors = [np.append(totals._encode(), rows).tobytes() for totals, rows in self._groups.values()]
        table, sink = pa.table({"key": list(self._groups), "totals": vectors}), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return sink.getvalue().to_pybytes()

    def add_encoded(self, data: bytes) -> None:
        for entry in pa.ipc.open_stream(data).read_all().to_pylist():
            vector = np.frombuffer(entry["totals"])
            self.add(entry["key"], Totals._decode(vector[:-1]), int(vector[-1]))

    def result(self) -> Evaluation:
        groups = {key: Evaluation(sums.loss, rows, sums.per_step, sums) for key, (sums, rows) in self._groups.items()}
        totals = sum((group.totals for group in groups.values()), Totals())
        rows = sum(group.rows for group in groups.values())
        worst_first = sorted(groups, key=lambda key: (-np.nan_to_num(groups[key].loss, nan=np.inf), repr(key)))
        return Evaluation(
            totals.loss, rows, totals.per_step, totals, {key: groups[key] for key in worst_first if self._by}
        )


def evaluate(
    df: DataFrame,
    criterion: Criterion,
    input_col: str | Sequence[str] | None = None,
    target_col: str | Sequence[str] | None = "label",
    weight_col: str | None = None,
    *,
    by: str | None = None,
    device: str = "cpu",
    model: Layer | None = None,
) -> Evaluation:
    """Compute the loss of a DataFrame, with one sample in each row.

    The result is the loss of all rows as one batch, and does not depend on the partitions. A column may hold numbers,
    nested arrays of numbers or Spark ML vectors. The outermost array may differ in length from row to row.

    Parameters
    ----------
    df : DataFrame
        The predictions and targets.
    criterion : Criterion
        The loss.
    input_col : str or list of str, optional
        The criterion's input, by default "prediction". With `model` it is the model's input, by default "features".
        A table is a list of columns.
    target_col : str, list of str or None
        The target, in the same form. None for a criterion without one.
    weight_col : str, optional
        A weight for each row. A row of weight 2 counts as that row twice.
    by : str, optional
        A column to group by, with at most 100,000 different values. The result's `groups` has the loss of each.
    device : {"cpu", "cuda"}
        With "cuda", each task computes on the GPU that Spark assigned to it. A model still runs on the CPU.
    model : Layer or torch.nn.Module, optional
        A model whose output is the criterion's input. A copy runs in evaluation mode, in the same pass as the loss, so
        its output never leaves the worker.

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> from sparkdl_criteria.spark import evaluate
    >>> rows = [(1.0, 1.0, "north"), (3.0, 1.0, "north"), (5.0, 1.0, "south"), (2.0, 0.0, "south")]
    >>> df = spark.createDataFrame(rows, ["prediction", "label", "region"])
    >>> result = evaluate(df, sdc.MSECriterion(), by="region")
    >>> result.loss
    6.0
    >>> result.groups
    {'south': Evaluation(loss=10.0, rows=2), 'north': Evaluation(loss=2.0, rows=2)}
    """
    columns.checked_frame("evaluate", "df", df)
    checked_criterion("evaluate", criterion)._require_additive("evaluate")
    task_gpu = gpus.chooser("evaluate", df.sparkSession, criterion, device)
    scorer, selected = Scorer.of("evaluate", df, criterion, model, input_col, target_col, weight_col, lazy=False)
    roles, chosen, width = scorer.roles, [source.column for source in selected], len(selected)
    if by is not None:
        chosen.append(columns.key("evaluate", df, "by", by))

    def new_checks(criterion: Criterion) -> list[data_checks.Check]:
        scores = roles.input if scorer.model is None else None
        return [data_checks.TrueZeros(criterion), data_checks.of_scores(criterion, scores)]

    def add_up(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        """Yields the state of each check, and then the partition's totals."""
        criterion, chunks, gpu = scorer.criterion.value, Chunks(), task_gpu()
        tally, checks, rows = _Tally(by), new_checks(criterion), 0
        for batch in batches:
            origins, start = arrow.origins(tasks.context().partitionId(), rows, len(batch)), 0
            samples = arrow.to_samples("evaluate", roles, batch.columns[:width], origins, scorer.bind, criterion)
            for chunk in [samples] if scorer.model is None else chunks.of(samples):
                keys = None if by is None else batch.column(width).slice(start, len(chunk.origins))
                tally.score(chunk, functools.partial(scorer.run, chunks=chunks, gpu=gpu), keys)
                start += len(chunk.origins)
            for check in [] if samples.is_blank else checks:
                check.add(samples)
            rows += len(batch)
        for check in checks:
            yield check.maxima.tobytes()
        yield tally.encode()

    joined, checks, relay = _Tally(by), new_checks(criterion), Relay()
    narrowed = df.select(*(column.alias(f"c{k}") for k, column in enumerate(chosen)))
    with batch_size.by_bytes(df.sparkSession, (df, selected)), cancelling.cancellable(df.sparkSession):
        results = iter(tasks.collect("evaluate", narrowed, add_up, relay=relay))
    for *maxima, tally in zip(*[results] * (len(checks) + 1), strict=True):
        joined.add_encoded(tally)
        for check, data in zip(checks, maxima, strict=True):
            check.merge(np.frombuffer(data))
    result = joined.result()
    for warning in filter(None, (check.warning() for check in checks)):
        relay.warn(warning)
    if result.rows and result.totals._counts_nothing():
        relay.warn(f"evaluate: no target counts, so the loss of 0 says nothing; {NOTHING_COUNTS}")
    return result
