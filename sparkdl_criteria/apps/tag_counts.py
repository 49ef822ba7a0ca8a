"""What the tagger needs to know about its corpus before it trains: words, tags, sizes and the baseline."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.apps import word_counts
from sparkdl_criteria.apps.word_counts import COUNTS, Summary, added_up, commonest, totals_by
from sparkdl_criteria.spark.data.arrow import with_offsets

MAX_WORDS, MAX_SHAPES, MAX_TAGS = 1_000_000, 100_000, 10_000
#: What Hugging Face's data sets give to a word without a tag. It is neither learnt nor scored.
NO_TAG = "-100"


class TagCounts(NamedTuple):
    """Of the training sentences, unless the name says otherwise. Lists have the commonest first."""

    #: Those that occur more than once.
    words: list[str]
    #: The `shapes` of the others.
    shapes: list[str]
    #: Without `NO_TAG`.
    tags: list[str]
    #: The number of sentences of each length.
    lengths: dict[int, int]
    #: The number of words with each tag, `NO_TAG` included.
    held_out_tags: Counter[str]
    #: The held-out words that have their commonest tag in training, or if they are unseen the commonest of all.
    baseline_hits: int

    @classmethod
    def of_sentences(cls, owner: str, sentences: DataFrame) -> "TagCounts":
        """Count the columns `words` and `tags`. The boolean `held_out` says on which side a sentence is."""
        schema = "word string, tag string, count long, held_out long"
        return cls._of(owner, sentences.select("words", "tags", "held_out").mapInArrow(_count_batches, schema))

    @classmethod
    def of_pairs(cls, owner: str, pairs: DataFrame) -> "TagCounts":
        """From the `count` of each `word` and `tag` in training. These tell no `lengths`."""
        return cls._of(owner, pairs.select("word", "tag", "count", sql.lit(0).cast("long").alias("held_out")))

    @classmethod
    def _of(cls, owner: str, counts: DataFrame) -> "TagCounts":
        words, totals = word_counts.summary(owner, counts, functools.partial(_summarize, owner), MAX_WORDS)
        tags, rare, lengths, held_out, hits, unseen = (
            totals.get(name, Counter()) for name in ("tags", "shapes", "lengths", "held_out", "hits", "unseen")
        )
        ordered = commonest(_checked(owner, tags), MAX_TAGS)
        return cls(
            words["word"].to_pylist(),
            commonest(rare, MAX_SHAPES),
            ordered,
            {int(length): count for length, count in lengths.items()},
            held_out,
            hits.total() + sum(unseen[tag] for tag in ordered[:1]),
        )


def shapes(words: pa.Array) -> pa.Array:
    """For each word "A" or "a" for the case of its first letter, followed by its last two letters in lower case."""
    case = pc.if_else(pc.utf8_is_upper(pc.utf8_slice_codeunits(words, 0, 1)), "A", "a")
    return pc.binary_join_element_wise(case, pc.utf8_lower(pc.utf8_slice_codeunits(words, -2)), "")


def _count_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """A row without a word counts sentences, and has their length in place of a tag."""
    for batch in filter(len, batches):
        words, tags = (with_offsets(batch[name].flatten()) for name in ("words", "tags"))
        lengths, is_held_out = batch["words"].value_lengths(), batch["held_out"].to_numpy(zero_copy_only=False)
        for keys, sides in (
            ((words, tags), is_held_out.repeat(lengths.to_numpy())),
            ((pa.nulls(len(batch)), lengths), is_held_out),
        ):
            columns = [*(key.cast(pa.string()) for key in keys), (~sides).astype(np.int64), sides.astype(np.int64)]
            yield from added_up(pa.table(columns, ["word", "tag", *COUNTS])).to_batches()


def _summarize(owner: str, counts: pa.Table) -> Summary:
    pairs = counts.filter(counts["word"].is_valid())
    words, tagged = added_up(pairs.drop_columns("tag")), pairs.filter(pc.not_equal(pairs["tag"], NO_TAG))
    rare = words.filter(pc.equal(words["count"], 1))
    totals = {
        "tags": _checked(owner, totals_by(tagged, "tag", "count")),
        "shapes": totals_by(rare.append_column("shape", shapes(rare["word"].cast(pa.string()))), "shape", "count"),
        "lengths": totals_by(counts.filter(counts["word"].is_null()), "tag", "count"),
        "held_out": totals_by(pairs, "tag", "held_out"),
    }
    return Summary(words.filter(pc.greater(words["count"], 1)), totals | _baseline(tagged))


def _baseline(pairs: pa.Table) -> dict[str, Counter[str]]:
    """By tag, the held-out words that have their commonest tag in training, and those that training lacks."""
    seen = pairs.filter(pc.greater(pairs["count"], 0)).sort_by([("count", "descending"), ("tag", "descending")])
    best = seen.take(pc.index_in(seen["word"].unique(), seen["word"]))
    unseen = pairs.filter(pc.invert(pc.is_in(pairs["word"], best["word"])))
    return {"hits": totals_by(best, "tag", "held_out"), "unseen": totals_by(unseen, "tag", "held_out")}


def _checked(owner: str, tags: Counter[str]) -> Counter[str]:
    if len(tags) > MAX_TAGS:
        raise ValueError(f"{owner}: there are more than {MAX_TAGS:,} different tags; are words and tags swapped?")
    return tags
