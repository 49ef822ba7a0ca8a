"""The rows of the highest loss, found in the same pass as the totals."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparkdl_criteria.spark.data import arrow
from sparkdl_criteria.spark.data.chunks import Chunks
from sparkdl_criteria.spark.scorer import Scorer


class WorstRows:
    """Keeps `count` rows, with the loss that each would have alone and with its values of the columns `shown`.

    NaN is the highest loss. Rows of equal loss go by the shown columns, so the partitions do not matter.
    """

    def __init__(self, count: int, shown: list[str]) -> None:
        self.count, self.shown = count, shown
        self._table: pa.Table | None = None

    def score(self, scorer: Scorer, numbers: list[pa.Array], shown: list[pa.Array], origins: np.ndarray) -> None:
        """Add one batch, whose `numbers` are the columns of the scorer's roles. A row of weight 0 counts as absent."""
        if scorer.roles.weight is not None:
            *numbers, weights = numbers
            if not (counts := weights.to_numpy(zero_copy_only=False) != 0).all():
                numbers, shown = ([column.filter(counts) for column in part] for part in (numbers, shown))
                origins = origins[counts]
        if not len(origins):
            return
        roles, losses = scorer.roles._replace(weight=None), np.zeros(len(origins))
        samples = arrow.to_samples("evaluate", roles, numbers, origins, scorer.bind, scorer.criterion.value)
        if not samples.is_blank:
            _, bound = scorer.run(samples, np.arange(len(origins)), Chunks())
            losses = bound.totals._group_losses(bound.group_offsets())
        rank = np.nan_to_num(losses, nan=np.inf)
        lowest = max(len(rank) - self.count, 0)
        table = pa.table([rank, losses, *shown], ["rank", "loss", *self.shown])
        self._add(table.filter(rank >= np.partition(rank, lowest)[lowest]))

    def encode(self) -> bytes:
        """As an Arrow stream, or empty if there was no row."""
        if self._table is None:
            return b""
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), self._table.schema) as writer:
            writer.write_table(self._table)
        return sink.getvalue().to_pybytes()

    def add_encoded(self, data: bytes) -> None:
        """Add what another has."""
        if data:
            self._add(pa.ipc.open_stream(data).read_all())

    def result(self) -> list[tuple[Any, ...]]:
        """The loss and the shown values of each row, the worst first."""
        return [] if self._table is None else list(zip(*map(_values, self._table.columns[1:]), strict=True))

    def _add(self, table: pa.Table) -> None:
        table = table if self._table is None else pa.concat_tables([self._table, table])
        order = pc.sort_indices(table, [("rank", "descending"), *((name, "ascending") for name in self.shown)])
        self._table = table.take(order[: self.count])


def _values(column: pa.ChunkedArray) -> list[Any]:
    """A string of Spark's need not be valid UTF-8, as when it is cast from a binary id."""
    if column.type not in (pa.string(), pa.large_string()):
        return column.to_pylist()
    return [None if data is None else data.decode(errors="replace") for data in column.cast("large_binary").to_pylist()]
