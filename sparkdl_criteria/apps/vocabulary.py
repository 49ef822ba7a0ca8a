"""The tagger's mapping from words and tags to ids."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from sparkdl_criteria.apps import tag_counts
from sparkdl_criteria.apps.tag_counts import TagCounts
from sparkdl_criteria.interop.word_encoder.pieces import WordPieces
from sparkdl_criteria.spark.cluster.shipping import ship
from sparkdl_criteria.spark.data.arrow import to_arrow, with_offsets

#: The id of a tag that does not occur in training. It is also the criterion's padding value.
UNKNOWN_TAG = 0
_CLITIC, _MAX_CLITICS = r"n?['\u2019][a-z]{1,2}", 50


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Ids count from 1: first `words`, then `shapes` for rarer words, then one id for all the rest.

    A word's shape is "A" or "a" for the case of its first letter, followed by its last two letters in lower case.
    """

    words: list[str]
    shapes: list[str]
    tags: list[str]

    @classmethod
    def build(cls, owner: str, pairs: DataFrame) -> "Vocabulary":
        """Build it from the `count` of each `word` and `tag`.

        Words that occur once get only their shape's id, which trains the ids that unseen words will have.
        """
        counts = TagCounts.of_pairs(owner, pairs)
        return cls(counts.words, counts.shapes, counts.tags)

    @property
    def size(self) -> int:
        """The number of word ids."""
        return len(self.words) + len(self.shapes) + 1

    def word_ids(self, words: pa.Array) -> pa.Array:
        """The id of each word."""
        known, shapes, decomposed = self._arrays
        # An accented letter may be one code point, or a letter followed by a combining mark.
        by_decomposed = pc.index_in(pc.utf8_normalize(words, "NFD"), decomposed)
        by_shape = pc.add(pc.index_in(tag_counts.shapes(words), shapes), len(known))
        return pc.add(pc.coalesce(pc.index_in(words, known), by_decomposed, by_shape, self.size - 1), 1).cast(
            pa.int32()
        )

    def features(self, words: pa.Array) -> np.ndarray:
        """The model's input, with a step for each word."""
        return self.word_ids(words).to_numpy()

    def encode(self, sentences: DataFrame) -> DataFrame:
        """`words` and `tags` as arrays of ids called `features` and `label`."""
        return _encode(self, sentences, "array<int>")

    @functools.cached_property
    def _arrays(self) -> list[pa.Array]:
        words, shapes = (pa.array(texts, pa.string()) for texts in (self.words, self.shapes))
        return [words, shapes, pc.utf8_normalize(words, "NFD")]


@dataclasses.dataclass(frozen=True)
class PieceVocabulary:
    """For a pretrained encoder: a word is a row of the ids of its pieces."""

    pieces: WordPieces
    tags: list[str]
    #: Only the clitics among the words of training, by which `predict` splits a text as the corpus was split.
    words: list[str]

    def features(self, words: pa.Array) -> np.ndarray:
        """The model's input, with a step for each word."""
        return self.pieces.ids(words)

    def encode(self, sentences: DataFrame) -> DataFrame:
        """`words` and `tags` as arrays of ids called `features` and `label`."""
        return _encode(self, sentences, "array<array<int>>")


AnyVocabulary = Vocabulary | PieceVocabulary


def clitics_in(words: list[str]) -> list[str]:
    """The first of some words that are endings such as "n't" or "'s"."""
    return [*filter(re.compile(_CLITIC).fullmatch, words)][:_MAX_CLITICS]


def _encode(vocabulary: AnyVocabulary, sentences: DataFrame, features_type: str) -> DataFrame:
    shipped = ship(sentences, vocabulary)

    def encode_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        known = pa.array(shipped.value.tags, pa.string())
        for batch in batches:
            words, tags = (with_offsets(column.flatten()).cast(pa.string()) for column in batch.columns)
            labels = pc.add(pc.index_in(tags, known), 1).fill_null(UNKNOWN_TAG).cast(pa.int32())
            offsets = pc.subtract(batch.column(0).offsets, batch.column(0).offsets[0])
            features = to_arrow(shipped.value.features(words))
            columns = [pa.ListArray.from_arrays(offsets, ids) for ids in (features, labels)]
            yield pa.RecordBatch.from_arrays(columns, ["features", "label"])

    return sentences.select("words", "tags").mapInArrow(encode_batches, f"features {features_type}, label array<int>")
