"""The network, and how surprising it finds each line."""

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
from sparkdl_criteria.core.files import local_path
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.append import with_columns
from sparkdl_criteria.training.loop import SCORING
from sparkdl_criteria.training.samples import Roles, Samples

FILES = _MODEL, _VOCABULARY = "model.safetensors", "vocabulary.json"
# A rare word's row takes few steps, so its random start must be small beside them.
_TABLE_SPREAD = 0.1
_STEPS_AT_ONCE = 1 << 13
# Each returns two numbers for every word of the vocabulary.
_MOST_TASKS = 32
_SCORES = [types.LongType(), types.LongType(), types.DoubleType(), types.DoubleType()]


class LineScore(NamedTuple):
    """A line's perplexity is over its words and its end. A line without words has None."""

    words: int
    unknown_words: int
    #: All unknown words count as one, which is common. So gibberish has a low value.
    perplexity: float | None
    #: An unknown word gets only one rare training word's share of that probability. Filter by this.
    adjusted_perplexity: float | None


def unigram(counts: np.ndarray) -> np.ndarray:
    """The log-probability of each id by its count alone, each raised by one."""
    return np.log((counts + 1) / (counts + 1).sum())


def new_network(
    counts: np.ndarray, width: int, layers: int, dropout: float, seed: int
) -> tuple[sdc.Sequential, sdc.LinearCrossEntropyCriterion]:
    """Untrained, for ids that occur so often. It starts out as the unigram model."""
    table, head = sdc.LookupTable(len(counts), width), sdc.LinearCrossEntropyCriterion(width, len(counts))
    body = sdc.Sequential().add(table).add(sdc.Dropout(dropout))
    for _ in range(layers):
        body.add(sdc.Recurrent().add(sdc.LSTM(width, width))).add(sdc.Dropout(dropout))
    sdc.Sequential().add(body).add(head.linear).reset(seed=seed)
    table.weight[...] *= _TABLE_SPREAD
    head.set_weights([head.linear.weight, unigram(counts).astype(np.float32)])
    return body, head


class LanguageModel:
    """`LanguageModel.load(folder)` reads what the job wrote. `score` starts no Spark; `transform` is for DataFrames."""

    def __init__(self, body: sdc.Layer, head: sdc.LinearCrossEntropyCriterion, lexicon: Lexicon) -> None:
        self._body, self._head, self._lexicon = body, head, lexicon

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "LanguageModel":
        """Read the folder that was the job's `--out`."""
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
        """A score for each line, which does not depend on the others."""
        lines = lines if isinstance(lines, str) else list(lines)
        if isinstance(lines, str) or not all(isinstance(line, str) for line in lines):
            raise TypeError(f"LanguageModel: lines is {lines!r:.60}, expected a list of strings")
        return list(map(LineScore, *(own.to_pylist() for own in self._scores(pa.array(lines, pa.large_string())))))

    def transform(self, df: DataFrame, text_col: str = "text") -> DataFrame:
        """`df` with the four columns of a `LineScore`. A null text has no words."""
        text = text_column("LanguageModel", columns.checked_frame("LanguageModel", "df", df), text_col, "text_col")
        fields = list(map(types.StructField, LineScore._fields, _SCORES))
        return with_columns("LanguageModel", df, [text], fields, lambda _, given: [self._scores(given[0])])

    def _breakdown(self, lines: DataFrame) -> np.ndarray:
        """The summed loss and the count, of each id and then of each step of a window, for the column `text`."""
        size = self._lexicon.size

        def add_up(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
            sums = np.zeros((2, size + WINDOW))
            for batch in filter(len, batches):
                labels, _, losses = self._losses(batch.column(0))
                keys = np.concatenate([labels.values - 1, size + labels._steps()])
                sums += [np.bincount(keys, own, size + WINDOW) for own in (np.tile(losses, 2), None)]
            yield sums.tobytes()

        parts = tasks.collect("LanguageModel", lines.select("text").coalesce(_MOST_TASKS), add_up)
        return sum(map(np.frombuffer, parts), np.zeros(2 * (size + WINDOW))).reshape(2, -1)

    def _losses(self, lines: pa.Array) -> tuple[sdc.Sequences, np.ndarray, np.ndarray]:
        """The labels of the windows, the line of each window, and the loss of each label."""
        features, labels, owners = self._lexicon.windows(lines)
        losses = [np.empty(0)]
        for piece in Samples(Roles("x", "y"), [features, labels], owners).pieces(lambda: _STEPS_AT_ONCE):
            states = self._body._call(piece.columns[0], SCORING)[0]
            losses.append(self._head.sample_losses(states.values, values_of(piece.columns[1])))
        return labels, owners, np.concatenate(losses)

    def _scores(self, lines: pa.Array) -> list[pa.Array]:
        labels, owners, losses = self._losses(lines)
        line_of_step = np.repeat(owners, labels.lengths)
        steps, unknown, total = (
            np.bincount(line_of_step, own, len(lines)) for own in (None, labels.values == UNKNOWN, losses)
        )
        totals = total, total + unknown * math.log(max(self._lexicon.rare_words, 1))
        perplexities = (pa.array(np.exp(own / np.maximum(steps, 1)), mask=steps == 0) for own in totals)
        return [pa.array(np.maximum(steps - 1, 0)), pa.array(unknown.astype(np.int64)), *perplexities]

    def _save(self, folder: Path) -> None:
        sdc.Sequential().add(self._body).add(self._head.linear).save(folder / _MODEL)
        self._lexicon.save(folder / _VOCABULARY)
