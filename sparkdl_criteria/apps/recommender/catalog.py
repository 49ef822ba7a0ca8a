"""What a recommender knows beside its weights: the users, the items, and who has seen what."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparkdl_criteria.apps.recommender import ids
from sparkdl_criteria.apps.recommender.top_k import Seen
from sparkdl_criteria.core.sequences import offsets_of
from sparkdl_criteria.spark.cluster import tasks

OWNER = "train_recommender"
# The events that share one list of their distinct ids on the way to the driver.
_CHUNK_ROWS = 1 << 20
# The baseline takes each item to have this many more ratings, all at the mean of the data.
_PRIOR_RATINGS = 10


class Scale(NamedTuple):
    """Of the training ratings. The network learns (rating - mean) / deviation, so that one recipe suits any scale."""

    mean: float
    deviation: float
    lowest: float
    highest: float

    def ratings(self, scores: np.ndarray) -> np.ndarray:
        """The network's scores as ratings."""
        return np.clip(self.mean + self.deviation * scores.astype(np.float64), self.lowest, self.highest)


class Catalog(NamedTuple):
    """The ids of the training events, sorted, and the events by their numbers."""

    users: pa.Array
    items: pa.Array
    seen: Seen
    #: The training events of each item.
    counts: np.ndarray
    #: None if there are no ratings, or all are equal.
    scale: Scale | None


class Survey(NamedTuple):
    """All that the job learns from one pass over the events."""

    catalog: Catalog
    #: As in the catalog, but with the held-out events.
    all_seen: Seen
    #: Each item's mean rating, drawn towards that of all. The last entry is for an unknown item.
    item_means: np.ndarray | None
    held_out: int
    #: The held-out events whose user and item both occur in training.
    known_held_out: int
    #: The rows of the files that repeated a pair.
    repeats: int


def survey(events: DataFrame) -> Survey:
    """Bring a result of `events.split` to the driver, at about 8 bytes for each event, or 12 with ratings."""
    wanted = [name for name in ("user", "item", "held_out", "repeats", "rating") if name in events.columns]
    chunks = [pa.ipc.open_stream(data).read_all() for data in tasks.collect(OWNER, events.select(*wanted), _encoded)]
    repeats = sum(int(chunk.schema.metadata[b"repeats"]) for chunk in chunks)
    table = pa.concat_tables(chunks).unify_dictionaries().combine_chunks()
    is_training = ~table["held_out"].to_numpy()
    (user_ids, users), (item_ids, items) = (_numbered(table[name].chunk(0), is_training) for name in ("user", "item"))
    # In this order the sums below have the same bits for any partitions.
    known = np.flatnonzero((users != ids.UNKNOWN) & (items != ids.UNKNOWN))
    known = known[np.argsort(users[known] * len(item_ids) + items[known])]
    training = known[is_training[known]]
    seen, all_seen = (
        Seen(offsets_of(np.bincount(users[rows], minlength=len(user_ids))), items[rows].astype(np.int32))
        for rows in (training, known)
    )
    counts, scale, item_means = np.bincount(seen.items), None, None
    if "rating" in wanted and np.ptp(ratings := table["rating"].to_numpy()[training].astype(np.float64)):
        scale = Scale(*map(float, (ratings.mean(), ratings.std(), ratings.min(), ratings.max())))
        above = np.bincount(seen.items, ratings - scale.mean) / (counts + _PRIOR_RATINGS)
        item_means = scale.mean + np.append(above, 0)
    catalog = Catalog(user_ids, item_ids, seen, counts, scale)
    return Survey(catalog, all_seen, item_means, len(table) - len(training), len(known) - len(training), repeats)


def _numbered(column: pa.DictionaryArray, is_training: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """The ids that occur in training, and the number of each event's id among them."""
    indices = column.indices.to_numpy()
    known = ids.distinct(column.dictionary.take(np.flatnonzero(np.bincount(indices[is_training]))))
    return known, ids.numbers(known, column.dictionary)[indices]


def _encoded(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    waiting, rows = [], 0
    for batch in filter(len, batches):
        waiting.append(batch)
        if (rows := rows + len(batch)) >= _CHUNK_ROWS:
            yield _serialized(waiting)
            waiting, rows = [], 0
    if waiting:
        yield _serialized(waiting)


def _serialized(batches: list[pa.RecordBatch]) -> bytes:
    table = pa.Table.from_batches(batches)
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    repeats = columns.pop("repeats").to_numpy().sum()
    columns |= {name: columns[name].cast(pa.large_string()).dictionary_encode() for name in ("user", "item")}
    chunk, sink = pa.table(columns, metadata={"repeats": str(repeats)}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, chunk.schema) as writer:
        writer.write_table(chunk)
    return sink.getvalue().to_pybytes()
