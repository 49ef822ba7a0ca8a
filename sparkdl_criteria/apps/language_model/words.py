"""Tokenizing lines of text, and cutting them into windows of ids."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.apps import word_counts
from sparkdl_criteria.core.sequences import Sequences, offsets_of
from sparkdl_criteria.io import checksums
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

    def count_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """The `COUNTS` of each `word`, from `text` and the boolean `held_out`. The empty word is the end of a line."""
        for batch in filter(len, batches):
            words, lengths = self.split(batch["text"])
            is_held_out, ends = batch["held_out"].to_numpy(zero_copy_only=False), np.count_nonzero(lengths)
            sides = np.concatenate([is_held_out.repeat(lengths), is_held_out[lengths > 0]]).astype(np.int64)
            targets = pa.concat_arrays([words.cast(pa.string()), pa.repeat("", ends)])
            counts = pa.table([targets, 1 - sides, sides], ["word", *word_counts.COUNTS])
            yield from word_counts.added_up(counts).to_batches()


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
        return cls.with_counts(lines.withColumn("held_out", sql.lit(False)), tokenizer, max_words, min_count)[:2]

    @classmethod
    def with_counts(
        cls, lines: DataFrame, tokenizer: Tokenizer, max_words: int, min_count: int
    ) -> tuple["Lexicon", np.ndarray, np.ndarray]:
        """`build` for the lines that are not `held_out`, and from the same pass the targets of those that are."""

        def summarize(counts: pa.Table) -> word_counts.Summary:
            is_end = pc.equal(counts["word"], "")
            ends, words = counts.filter(is_end), counts.filter(pc.invert(is_end))
            totals = {
                name: Counter({side: int(part[side].to_numpy().sum()) for side in word_counts.COUNTS})
                for name, part in (("ends", ends), ("words", words))
            }
            totals["words"]["different"] = int(np.count_nonzero(words["count"].to_numpy()))
            return word_counts.Summary(words.filter(pc.greater_equal(words["count"], max(min_count, 1))), totals)

        schema = "word string, count long, held_out long"
        counts = lines.select("text", "held_out").mapInArrow(tokenizer.count_batches, schema)
        known, totals = word_counts.summary("train_language_model", counts, summarize, max_words)
        ends, words = (totals.get(name, Counter()) for name in ("ends", "words"))
        training, held_out = (
            np.append([ends[side], words[side] - known[side].to_numpy().sum()], known[side].to_numpy())
            for side in word_counts.COUNTS
        )
        return cls(known["word"].to_pylist(), words["different"] - len(known), tokenizer), training, held_out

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
