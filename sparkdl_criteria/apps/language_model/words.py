"""Tokenizing lines of text, and cutting them into windows of ids."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.core.sequences import Sequences, offsets_of
from sparkdl_criteria.io import checksums
from sparkdl_criteria.spark.cluster.sessions import cached, uncache
from sparkdl_criteria.spark.data.arrow import to_arrow

FORMAT_VERSION = 1
#: The id before a line's first word and after its last, and that of every word outside the vocabulary.
BOUNDARY, UNKNOWN = 1, 2
#: A longer line is cut into windows of this many steps, each of which starts from a state of zeros.
WINDOW = 256
_NOT_OF_A_WORD = r"[^\pL\pN\pM\s_]"


class Tokenizer(NamedTuple):
    """How a line becomes words."""

    lowercase: bool
    pretokenized: bool

    def split(self, lines: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """All words, and how many each line has. Unicode is normalized, so that an accented word has one form."""
        lines = pc.utf8_normalize(lines.cast(pa.large_string()).fill_null(""), "NFD")
        lines = pc.utf8_lower(lines) if self.lowercase else lines
        lines = lines if self.pretokenized else pc.replace_substring_regex(lines, _NOT_OF_A_WORD, r" \0 ")
        parts = pc.utf8_split_whitespace(lines)
        filled = pc.not_equal(parts.flatten(), "")
        line_indices = parts.value_parent_indices().filter(filled)
        return parts.flatten().filter(filled), np.bincount(line_indices.to_numpy(), minlength=len(lines))

    def count_words(self, lines: DataFrame) -> DataFrame:
        """The `count` of each `word` in the column `text`. The empty word stands for the end of a line."""

        def count_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in filter(len, batches):
                words, lengths = self.split(batch.column(0))
                found, counts = pc.value_counts(words).flatten()
                yield pa.RecordBatch.from_pydict({"word": found.cast(pa.string()), "count": counts})
                yield pa.RecordBatch.from_pydict({"word": [""], "count": [np.count_nonzero(lengths)]})

        counts = lines.select("text").mapInArrow(count_batches, "word string, count long")
        return counts.groupBy("word").agg(sql.sum("count").alias("count"))


class Windows(NamedTuple):
    """The input ids, the target ids and the line's index, for each window. A line without words has no window."""

    features: Sequences
    labels: Sequences
    lines: np.ndarray


@dataclasses.dataclass(frozen=True)
class Lexicon:
    """The language model's vocabulary.

    `words` have the ids after `UNKNOWN`. `rare_words` is how many different training words were mapped to `UNKNOWN`.
    """

    words: list[str]
    rare_words: int
    tokenizer: Tokenizer

    @classmethod
    def build(
        cls, lines: DataFrame, tokenizer: Tokenizer, max_words: int, min_count: int
    ) -> tuple["Lexicon", np.ndarray]:
        """The most frequent words, with ties in alphabetical order, and how often each id is a target in `lines`."""
        counts, is_end = cached(tokenizer.count_words(lines)), sql.col("word") == ""
        sums = sql.sum("count"), sql.sum(sql.when(is_end, sql.col("count"))), sql.count_if(~is_end)
        targets, ends, different = (value or 0 for value in counts.agg(*sums).collect()[0])
        common = counts.where(~is_end & (sql.col("count") >= min_count)).orderBy(sql.desc("count"), "word")
        rows = common.limit(max_words).collect()
        uncache(counts)
        known = [row["count"] for row in rows]
        lexicon = cls([row.word for row in rows], different - len(rows), tokenizer)
        return lexicon, np.array([ends, targets - ends - sum(known), *known], np.int64)

    @classmethod
    def load(cls, path: Path) -> "Lexicon":
        """Read what `save` wrote."""
        stored = checksums.read_json("LanguageModel", path, FORMAT_VERSION, "train_language_model")
        expected = {"words": list, "rare_words": int, "lowercase": bool, "pretokenized": bool}
        is_complete = all(isinstance(stored.get(name), field_type) for name, field_type in expected.items())
        if not is_complete or not all(isinstance(word, str) for word in stored["words"]):
            raise checksums.damaged("LanguageModel", path, "train_language_model")
        return cls(stored["words"], stored["rare_words"], Tokenizer(stored["lowercase"], stored["pretokenized"]))

    def save(self, path: Path) -> None:
        """Write JSON."""
        stored = {"format_version": FORMAT_VERSION, **self.tokenizer._asdict(), "rare_words": self.rare_words}
        checksums.write_json(path, stored | {"words": self.words})

    @property
    def size(self) -> int:
        """The number of ids."""
        return UNKNOWN + len(self.words)

    def windows(self, lines: pa.Array) -> Windows:
        """A line of n words has n + 1 steps."""
        words, lengths = self.tokenizer.split(lines)
        ids = pc.add(pc.index_in(words, self._array), UNKNOWN + 1).fill_null(UNKNOWN).to_numpy().astype(np.int32)
        filled, offsets = np.flatnonzero(lengths), offsets_of(lengths)
        features, labels = np.insert(ids, offsets[filled], BOUNDARY), np.insert(ids, offsets[filled + 1], BOUNDARY)
        starts = np.flatnonzero(Sequences(features, lengths[filled] + 1)._steps() % WINDOW == 0)
        cuts, line_indices = np.append(starts, len(features)), np.repeat(filled, lengths[filled] // WINDOW + 1)
        return Windows(Sequences._trusted(features, cuts), Sequences._trusted(labels, cuts), line_indices)

    def encode(self, lines: DataFrame) -> DataFrame:
        """The column `text` as a row of `features` and `label` for each window."""

        def encode_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in filter(len, batches):
                features, labels, _ = self.windows(batch.column(0))
                yield pa.RecordBatch.from_pydict({"features": to_arrow(features), "label": to_arrow(labels)})

        return lines.select("text").mapInArrow(encode_batches, "features array<int>, label array<int>")

    @functools.cached_property
    def _array(self) -> pa.Array:
        return pa.array(self.words, pa.large_string())
