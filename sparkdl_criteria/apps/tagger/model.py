"""A trained tagger, on one sentence and on a DataFrame."""

import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.data.output import classes_column
from sparkdl_criteria.apps.tagger import folder as files
from sparkdl_criteria.apps.tagger import schemes
from sparkdl_criteria.apps.vocabulary import AnyVocabulary, PieceVocabulary
from sparkdl_criteria.core.context import SCORING
from sparkdl_criteria.core.files import local_path
from sparkdl_criteria.core.sequences import offsets_of, values_of
from sparkdl_criteria.metrics import entities
from sparkdl_criteria.spark.cluster.shipping import ship
from sparkdl_criteria.spark.data import arrow, columns
from sparkdl_criteria.spark.data.append import with_columns
from sparkdl_criteria.training.samples import Roles, Samples

if TYPE_CHECKING:
    from sparkdl_criteria.interop.word_encoder.checkpoint import Checkpoint

WORDS, TAGS, SPANS, SCORES = "predicted_words", "predicted_tags", "predicted_spans", "prediction"
_CHUNK_WORDS = 1 << 12
_TEXT, _NUMBER = types.StringType(), types.IntegerType()


class Span(NamedTuple):
    """An entity. Its words are `words[start:end]`, and `text` has them with spaces between."""

    type: str
    start: int
    end: int
    text: str


class Tagger:
    """A trained sequence tagger, which gives each word of a sentence a tag. It needs no Spark session.

    Get one with `Tagger.load` from the folder that ``sparkdl-criteria train-tagger`` wrote.

    Parameters
    ----------
    model : Layer
        Maps the ids of words to logits of shape [words, tags]. Kept as the attribute `model`.
    vocabulary : Vocabulary
        The words and tags that the model was trained with.
    crf : CRFCriterion, optional
        Chooses a sentence's tags together. Kept as the attribute `crf`.

    Examples
    --------
    After ``sparkdl-criteria train-tagger --out demo``, which learns to restore capitals and punctuation:

    >>> from sparkdl_criteria.apps.tagger import Tagger
    >>> tagger = Tagger.load("demo")  # doctest: +SKIP
    >>> len(tagger.tag(["if", "it", "is", "true", "the", "loop", "ends"]))  # doctest: +SKIP
    7
    """

    def __init__(self, model: sdc.Layer, vocabulary: AnyVocabulary, *, crf: sdc.CRFCriterion | None = None) -> None:
        self.model, self._vocabulary, self.crf = model, vocabulary, crf

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Tagger":
        """Read a tagger that the training job saved. Nothing is downloaded.

        Parameters
        ----------
        folder : str or path-like
            The job's ``--out``.
        """
        model, vocabulary, crf = files.load(local_path("Tagger", folder))
        return cls(model, vocabulary, crf=crf)

    def tag(self, words: Iterable[str]) -> list[str]:
        """Tag one sentence.

        Parameters
        ----------
        words : iterable of str
            The sentence, already split into words, and of any length. Without an encoder, an unknown word is tagged by
            its case, its ending and its context.

        Returns
        -------
        list of str
            The likeliest tag of each word, or with a CRF the likeliest sequence of tags.
        """
        return self._columns_of(words, TAGS)

    def spans(self, words: Iterable[str]) -> list[Span]:
        """Find the entities of one sentence. The tags must be in BIO, IOB1, BIOES or BILOU.

        Parameters
        ----------
        words : iterable of str
            As for `tag`.

        Returns
        -------
        list of Span
            Named tuples of `type`, `start`, `end` and `text`, in order. The entity is `words[start:end]`.
        """
        if not self._has_spans:
            raise ValueError(
                f"Tagger: its tags, such as {self._vocabulary.tags[:5]!r:.200}, mark no spans, expected ones like "
                "'B-PER', 'I-PER' and 'O'; call tag"
            )
        return [Span(**span) for span in self._columns_of(words, SPANS)]

    @functools.cached_property
    def _has_spans(self) -> bool:
        return schemes.marks_spans(self._vocabulary.tags)

    @property
    def _has_encoder(self) -> bool:
        return isinstance(self._vocabulary, PieceVocabulary)

    def _columns_of(self, words: Iterable[str], name: str) -> list:
        """One sentence's value of the column `name`."""
        words = words if isinstance(words, str) else list(words)
        if isinstance(words, str) or not all(isinstance(word, str) for word in words):
            raise TypeError(f"Tagger: words is {words!r:.60}, expected a list of strings; split the sentence first")
        ((column,),) = self._columns(pa.array([words], pa.list_(pa.string())), [name])
        return column[0].as_py()

    def _columns(self, sentences: pa.Array, names: list[str]) -> Iterator[list[pa.Array]]:
        """The columns `names` for consecutive chunks of the sentences."""
        flat, lengths = arrow.with_offsets(sentences.flatten()).cast(pa.string()), sentences.value_lengths().to_numpy()
        tags, done = pa.array(self._vocabulary.tags, pa.string()), 0
        features = sdc.Sequences(self._vocabulary.features(flat), lengths)
        size = _CHUNK_WORDS * max(features.values[:1].size, 1)
        for chunk in Samples(Roles("ids"), [features], np.arange(len(features))).chunks(lambda: size):
            scores = self.model._call(chunk.columns[0], SCORING)[0]
            classes, words = best_classes(scores, self.crf), flat.slice(done, len(scores.values))
            by_word = {WORDS: words, TAGS: tags.take(classes), SCORES: arrow.to_arrow(scores.values)}
            offsets = pa.array(scores._offsets, pa.int32())
            yield [
                self._spans(words, classes, scores.lengths)
                if name == SPANS
                else pa.ListArray.from_arrays(offsets, by_word[name])
                for name in names
            ]
            done += len(words)

    def _spans(self, words: pa.Array, classes: np.ndarray, lengths: np.ndarray) -> pa.Array:
        """A list of spans for each sentence."""
        tags, rows = self._vocabulary.tags, np.repeat(np.arange(len(lengths)), lengths)
        found = entities.spans(tags, classes, rows)
        sizes, first_words = found.ends - found.starts, offsets_of(lengths)[rows[found.starts]]
        bounds = offsets_of(sizes)
        inside = words.take(np.repeat(found.starts - bounds[:-1], sizes) + np.arange(bounds[-1]))
        fields = [
            pa.array(entities.entity_types(tags), pa.string()).take(found.types),
            *(pa.array(places - first_words, pa.int32()) for places in (found.starts, found.ends)),
            pc.binary_join(pa.ListArray.from_arrays(pa.array(bounds, pa.int32()), inside), " "),
        ]
        offsets = pa.array(offsets_of(np.bincount(rows[found.starts], minlength=len(lengths))), pa.int32())
        return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, Span._fields))

    def _added_columns(self, with_words: bool) -> list[str]:
        """What `_transform` adds before any scores."""
        return [WORDS] * with_words + [TAGS] + [SPANS] * self._has_spans

    def _transform(self, owner: str, df: DataFrame, words: Column, with_words: bool, with_scores: bool) -> DataFrame:
        """`df` with the `_added_columns`, optionally before the logits as `prediction`.

        The order of the logits' classes gets a column too, since JSON and CSV lose a column's metadata.
        """
        tags, names = self._vocabulary.tags, self._added_columns(with_words) + [SCORES] * with_scores
        span = types.StructType(list(map(types.StructField, Span._fields, (_TEXT, _NUMBER, _NUMBER, _TEXT))))
        members = {WORDS: _TEXT, TAGS: _TEXT, SPANS: span, SCORES: columns.nested(types.FloatType(), 1)}
        fields = [
            types.StructField(
                name, types.ArrayType(members[name]), metadata={"classes": tags} if name == SCORES else {}
            )
            for name in names
        ]
        shipped = ship(df, self)
        tagged = with_columns(owner, df, [words], fields, lambda _, given: shipped.value._columns(given[0], names))
        return tagged.withColumn(classes_column(SCORES), sql.lit(tags)) if with_scores else tagged

    def _save(self, folder: Path, encoder: "Checkpoint | None" = None) -> None:
        files.save(folder, self.model, self._vocabulary, self.crf, encoder)


def best_classes(scores: sdc.Sequences, crf: sdc.CRFCriterion | None) -> np.ndarray:
    """For each word of all sentences, the index of its tag."""
    if crf is None or not len(scores.values):
        return scores.values.argmax(axis=1)
    return values_of(crf.decode(scores)) - crf.index_base
