"""The loss of a whole DataFrame, and of groups of its rows."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion
from sparkdl_criteria.criteria.engine.totals import StepLoss, Totals
from sparkdl_criteria.spark import survey
from sparkdl_criteria.spark.cluster import cancelling, gpus, tasks
from sparkdl_criteria.spark.cluster.worker_warnings import Relay
from sparkdl_criteria.spark.data import arrow, batch_size, columns
from sparkdl_criteria.training.diagnosis import NOTHING_COUNTS
from sparkdl_criteria.training.samples import Samples

MOST_GROUPS = 100_000


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found."""

    #: The criterion's `forward` on all rows at once.
    loss: float
    rows: int
    #: Loss and count of each time step; empty unless the criterion is time-distributed.
    per_step: list[StepLoss] = dataclasses.field(repr=False)
    #: Adds to the totals of other data.
    totals: Totals = dataclasses.field(repr=False, compare=False)
    #: With `by`, the same for each value of that column, the highest loss first.
    groups: dict[Any, "Evaluation"] = dataclasses.field(repr=False, default_factory=dict)


class _Tally:
    """Totals and rows for each value of the grouping column. Without one, the only key is None."""

    def __init__(self, by: str | None) -> None:
        self._by = by
        self._groups: dict[Any, tuple[Totals, int]] = {}

    def add(self, key: Any, totals: Totals, rows: int) -> None:
        key = math.nan if key != key else key  # One NaN object, so that all NaNs are one key.
        before, rows_before = self._groups.get(key, (Totals(), 0))
        self._groups[key] = before + totals, rows_before + rows
        if len(self._groups) > MOST_GROUPS:
            raise ValueError(
                f"evaluate: {self._by} has more than {MOST_GROUPS:,} different values; "
                "group by a coarser column, or use with_loss for a loss per row"
            )

    def score(self, samples: Samples, criterion: Criterion, keys: pa.Array | None, gpu: int | None) -> None:
        values, groups, sizes = [None], None, [len(samples.origins)]
        if keys is not None:
            encoded = keys.dictionary_encode(null_encoding="encode")
            values, groups = encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.int64)
            sizes = np.bincount(groups).tolist()
        totals = [Totals()] * len(values)
        if not samples.is_blank:
            with samples.naming_rows():
                work = samples.bind(criterion, samples.input, groups, gpu)
                work.run()
            offsets = work.group_offsets()
            totals = [work.totals._group(number, offsets) for number in range(len(values))]
        for entry in zip(values, totals, sizes, strict=True):
            self.add(*entry)

    def encode(self) -> bytes:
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
        groups = {key: Evaluation(own.loss, rows, own.per_step, own) for key, (own, rows) in self._groups.items()}
        totals, rows = sum((own.totals for own in groups.values()), Totals()), sum(own.rows for own in groups.values())
        worst_first = sorted(groups, key=lambda key: (-np.nan_to_num(groups[key].loss, nan=np.inf), repr(key)))
        return Evaluation(
            totals.loss, rows, totals.per_step, totals, {key: groups[key] for key in worst_first if self._by}
        )


def evaluate(
    df: DataFrame,
    criterion: Criterion,
    input_col: str | Sequence[str] = "prediction",
    target_col: str | Sequence[str] | None = "label",
    weight_col: str | None = None,
    *,
    by: str | None = None,
    device: str = "cpu",
) -> Evaluation:
    """Score `input_col` against `target_col`, a sample to a row. The result does not depend on the partitions.

    A row of weight 2 in `weight_col` counts as that row twice. A criterion that takes a table takes a list of columns.
    With `by`, the result's `groups` also scores the rows of each value of that column. With `device="cuda"`,
    each task computes on the GPU that Spark assigned to it.
    """
    columns.checked_frame("evaluate", "df", df)
    checked_criterion("evaluate", criterion)._require_additive("evaluate")
    own_gpu = gpus.chooser("evaluate", df.sparkSession, criterion, device)
    roles, selected = columns.select_roles("evaluate", df, input_col, target_col, weight_col)
    chosen, width = [own.column for own in selected], len(selected)
    if by is not None:
        chosen.append(columns.key("evaluate", df, "by", by))

    def new_checks() -> list[survey.Check]:
        return [survey.of_targets(criterion), survey.of_scores(criterion, roles.input)]

    def add_up(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        tally, checks, rows, gpu = _Tally(by), new_checks(), 0, own_gpu()
        for batch in batches:
            origins = arrow.origins(tasks.context().partitionId(), rows, len(batch))
            samples = arrow.to_samples(
                "evaluate", roles, batch.columns[:width], origins, lambda own: own.bind(criterion, own.input), criterion
            )
            tally.score(samples, criterion, None if by is None else batch.column(width), gpu)
            for check in [] if samples.is_blank else checks:
                check.add(samples)
            rows += len(batch)
        for check in checks:
            yield check.maxima.tobytes()
        yield tally.encode()

    joined, checks, relay = _Tally(by), new_checks(), Relay()
    narrowed = df.select(*(own.alias(f"c{k}") for k, own in enumerate(chosen)))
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
