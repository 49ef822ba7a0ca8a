"""The LSTM language model, and its perplexity for each line."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, types

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.language_model.corpus import text_column
from sparkdl_criteria.apps.language_model.words import UNKNOWN, WINDOW, Lexicon
from sparkdl_criteria.core.context import SCORING
from sparkdl_criteria.core.files import local_path
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.append import with_columns
from sparkdl_criteria.training.samples import Roles, Samples

FILES = _MODEL, _VOCABULARY = "model.safetensors", "vocabulary.json"
# A rare word's embedding gets few updates, so its random initial values must be small beside them.
_EMBEDDING_INIT_SCALE = 0.1
_CHUNK_STEPS = 1 << 13
# Few tasks, since each returns two numbers for every word of the vocabulary.
_MAX_TASKS = 32
_SCORES = [types.LongType(), types.LongType(), types.DoubleType(), types.DoubleType()]


class LineScore(NamedTuple):
    """The score of one line.

    Attributes
    ----------
    words : int
        The number of words.
    unknown_words : int
        How many of them are outside the vocabulary.
    perplexity : float or None
        exp of the mean loss over the words and the line's end, or None for a line without words. All unknown words
        share one id, which is common, so gibberish gets a low value.
    adjusted_perplexity : float or None
        The same, but the probability of an unknown word is divided by the number of rare words in the training text.
        Use this one to filter a corpus.
    """

    words: int
    unknown_words: int
    perplexity: float | None
    adjusted_perplexity: float | None


class _WindowLosses(NamedTuple):
    #: The target ids of each window.
    labels: sdc.Sequences
    #: The index of each window's line.
    lines: np.ndarray
    #: The loss of each target.
    losses: np.ndarray


def unigram(counts: np.ndarray) -> np.ndarray:
    """The log-probability of each id from its count, with add-one smoothing."""
    return np.log((counts + 1) / (counts + 1).sum())


def new_network(
    counts: np.ndarray, width: int, layers: int, dropout: float, seed: int
) -> tuple[sdc.Sequential, sdc.LinearCrossEntropyCriterion]:
    """The untrained body and head, given the count of each id. The head's bias starts as the unigram model."""
    embedding, head = sdc.LookupTable(len(counts), width), sdc.LinearCrossEntropyCriterion(width, len(counts))
    body = sdc.Sequential().add(embedding).add(sdc.Dropout(dropout))
    for _ in range(layers):
        body.add(sdc.Recurrent().add(sdc.LSTM(width, width))).add(sdc.Dropout(dropout))
    sdc.Sequential().add(body).add(head.linear).reset(seed=seed)
    embedding.weight[...] *= _EMBEDDING_INIT_SCALE
    head.set_weights([head.linear.weight, unigram(counts).astype(np.float32)])
    return body, head


class LanguageModel:
    """A trained word-level LSTM language model, which scores lines of text by their perplexity.

    Get one with `LanguageModel.load` from the folder that ``sparkdl-criteria train-language-model`` wrote. `score`
    needs no Spark session, and `transform` does the same for a DataFrame.

    Parameters
    ----------
    body : Layer
        Maps sequences of word ids to sequences of hidden states.
    head : LinearCrossEntropyCriterion
        Gives the loss of the next word from a hidden state.
    lexicon : Lexicon
        The vocabulary and the tokenizer that the model was trained with.

    Examples
    --------
    After ``sparkdl-criteria train-language-model --out demo``, which learns from Python's documentation:

    >>> from sparkdl_criteria.apps.language_model import LanguageModel
    >>> model = LanguageModel.load("demo")  # doctest: +SKIP
    >>> model.score([""])  # doctest: +SKIP
    [LineScore(words=0, unknown_words=0, perplexity=None, adjusted_perplexity=None)]
    >>> [score.words for score in model.score(["The loop ends.", "It returns"])]  # doctest: +SKIP
    [4, 2]
    """

    def __init__(self, body: sdc.Layer, head: sdc.LinearCrossEntropyCriterion, lexicon: Lexicon) -> None:
        self._body, self._head, self._lexicon = body, head, lexicon

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "LanguageModel":
        """Read a model that the training job saved.

        Parameters
        ----------
        folder : str or path-like
            The job's ``--out``, with model.safetensors and vocabulary.json.
        """
        path = local_path("LanguageModel", folder)
        if missing := [name for name in FILES if not (path / name).is_file()]:
            raise FileNotFoundError(
                f"LanguageModel: {path} has no {missing[0]}; pass the --out of train_language_model"
            )
        lexicon, model = Lexicon.load(path / _VOCABULARY), sdc.load(path / _MODEL)
        match model.layers if isinstance(model, sdc.Sequential) else []:
            case [body, sdc.Linear(input_size=width, output_size=lexicon.size) as last]:
                head = sdc.LinearCrossEntropyCriterion(
                    width, lexicon.size, init_weight=last.weight, init_bias=last.bias
                )
                return cls(body, head, lexicon)
        raise ValueError(f"LanguageModel: {_MODEL} and {_VOCABULARY} in {path} do not match; copy both from one run")

    def score(self, lines: Iterable[str]) -> list[LineScore]:
        """Score each line independently of the others.

        Parameters
        ----------
        lines : iterable of str
            Sentences or paragraphs. They are split into words as the training text was.

        Returns
        -------
        list of LineScore
        """
        lines = lines if isinstance(lines, str) else list(lines)
        if isinstance(lines, str) or not all(isinstance(line, str) for line in lines):
            raise TypeError(f"LanguageModel: lines is {lines!r:.60}, expected a list of strings")
        scores = self._scores(pa.array(lines, pa.large_string()))
        return list(map(LineScore, *(column.to_pylist() for column in scores)))

    def transform(self, df: DataFrame, text_col: str = "text") -> DataFrame:
        """Score each row of a DataFrame, lazily and on the executors.

        Parameters
        ----------
        df : DataFrame
            Has one line of text per row.
        text_col : str
            The column of strings to score. A null counts as a line without words.

        Returns
        -------
        DataFrame
            `df` with the four fields of `LineScore` as new columns.
        """
        text = text_column("LanguageModel", columns.checked_frame("LanguageModel", "df", df), text_col, "text_col")
        fields = list(map(types.StructField, LineScore._fields, _SCORES))
        return with_columns("LanguageModel", df, [text], fields, lambda _, given: [self._scores(given[0])])

    def _breakdown(self, lines: DataFrame) -> np.ndarray:
        """The summed loss and the count for each id and then for each position in a window, over the column `text`."""
        size = self._lexicon.size

        def add_up(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
            sums = np.zeros((2, size + WINDOW))
            for batch in filter(len, batches):
                labels, _, losses = self._losses(batch.column(0))
                keys = np.concatenate([labels.values - 1, size + labels._steps()])
                sums += [np.bincount(keys, weights, size + WINDOW) for weights in (np.tile(losses, 2), None)]
            yield sums.tobytes()

        parts = tasks.collect("LanguageModel", lines.select("text").coalesce(_MAX_TASKS), add_up)
        return sum(map(np.frombuffer, parts), np.zeros(2 * (size + WINDOW))).reshape(2, -1)

    def _losses(self, lines: pa.Array) -> _WindowLosses:
        features, labels, line_indices = self._lexicon.windows(lines)
        losses = [np.empty(0)]
        for chunk in Samples(Roles("x", "y"), [features, labels], line_indices).chunks(lambda: _CHUNK_STEPS):
            states = self._body._call(chunk.columns[0], SCORING)[0]
            losses.append(self._head.sample_losses(states.values, values_of(chunk.columns[1])))
        return _WindowLosses(labels, line_indices, np.concatenate(losses))

    def _scores(self, lines: pa.Array) -> list[pa.Array]:
        labels, line_indices, losses = self._losses(lines)
        line_of_step = np.repeat(line_indices, labels.lengths)
        steps, unknown, total = (
            np.bincount(line_of_step, weights, len(lines)) for weights in (None, labels.values == UNKNOWN, losses)
        )
        totals = total, total + unknown * math.log(max(self._lexicon.rare_words, 1))
        perplexities = (pa.array(np.exp(loss / np.maximum(steps, 1)), mask=steps == 0) for loss in totals)
        return [pa.array(np.maximum(steps - 1, 0)), pa.array(unknown.astype(np.int64)), *perplexities]

    def _save(self, folder: Path) -> None:
        sdc.Sequential().add(self._body).add(self._head.linear).save(folder / _MODEL)
        self._lexicon.save(folder / _VOCABULARY)
