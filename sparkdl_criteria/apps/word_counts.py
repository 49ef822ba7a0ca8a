"""All that a job needs to know about the words of a corpus, from one pass over it and one shuffle.

Each query costs Spark a plan, generated code and a job, which on a small corpus is far more than the counting. So
Spark only brings the counts of each word together, and the tasks after the shuffle work out all figures at once.
"""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from sparkdl_criteria.spark.cluster import tasks

#: How often something occurs in the training data, and in the held-out data.
COUNTS = ["count", "held_out"]
_WORDS = pa.schema({"word": pa.string(), "count": pa.int64(), "held_out": pa.int64()})
# A task holds about this many rows of counts at once.
_PIECE_ROWS = 1 << 18


class Summary(NamedTuple):
    """Of some words. Those of different words add up."""

    #: The candidates for a vocabulary: `word` and its `COUNTS`.
    words: pa.Table
    #: Any other sums, by a name and a key.
    totals: dict[str, Counter[str]]


def summary(owner: str, counts: DataFrame, summarize: Callable[[pa.Table], Summary], max_words: int) -> Summary:
    """The sum of `summarize` over tables that each hold all rows of their words, with equal rows added up.

    `counts` has a `word`, perhaps other strings, and the `COUNTS`. The result has the `max_words` commonest words in
    order. Ties are sorted alphabetically, so that ids do not depend on the partitioning.
    """

    def plus(first: Summary, second: Summary) -> Summary:
        words = pa.concat_tables([first.words, second.words.cast(_WORDS)])
        for name, totals in second.totals.items():
            first.totals.setdefault(name, Counter()).update(totals)
        return Summary(words.sort_by([("count", "descending"), ("word", "ascending")])[:max_words], first.totals)

    def total(parts: Iterable[Summary]) -> Summary:
        return functools.reduce(plus, parts, Summary(_WORDS.empty_table(), {}))

    def task(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        words, totals = total(summarize(added_up(piece)) for piece in _whole_words(batches))
        yield json.dumps([words.to_pydict(), totals]).encode()

    parts = map(json.loads, tasks.collect(owner, counts.repartition("word").sortWithinPartitions("word"), task))
    return total(Summary(pa.table(words, _WORDS), totals) for words, totals in parts)


def added_up(counts: pa.Table) -> pa.Table:
    """One row for all that differ only in their `COUNTS`, which are the last columns."""
    keys = counts.column_names[: -len(COUNTS)]
    sums = counts.group_by(keys, use_threads=False).aggregate([(name, "sum") for name in COUNTS])
    return sums.select([*keys, *(f"{name}_sum" for name in COUNTS)]).rename_columns(counts.column_names)


def totals_by(counts: pa.Table, key: str, column: str) -> Counter[str]:
    """The sum of one of the `COUNTS` for each value of `key`, unless it is 0."""
    sums = added_up(counts.select([key, *COUNTS]))
    return +Counter(dict(zip(sums[key].to_pylist(), sums[column].to_pylist(), strict=True)))


def commonest(totals: Counter[str], limit: int) -> list[str]:
    """The keys by falling count, with ties in alphabetical order."""
    return sorted(totals, key=lambda key: (-totals[key], key))[:limit]


def _whole_words(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Rows that are sorted by word, cut only between two words."""
    waiting: list[pa.RecordBatch] = []
    rows = 0
    for batch in filter(len, batches):
        if rows >= _PIECE_ROWS:
            words, last = batch["word"], waiting[-1]["word"][-1]
            if (same := pc.equal(words, last).true_count if last.is_valid else words.null_count) < len(batch):
                yield pa.Table.from_batches([*waiting, batch[:same]])
                waiting, rows, batch = [], 0, batch[same:]
        waiting.append(batch)
        rows += len(batch)
    if waiting:
        yield pa.Table.from_batches(waiting)
