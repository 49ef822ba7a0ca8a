"""The tagger: a lookup table, a convolution over three words or an LSTM each way, and a linear layer to the tags."""

import enum
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import report, restoration
from sparkdl_criteria.apps.data import tagged_text
from sparkdl_criteria.apps.data.output import classes_column
from sparkdl_criteria.apps.results import ResultFolder
from sparkdl_criteria.apps.vocabulary import NO_TAG, UNKNOWN_TAG, Vocabulary
from sparkdl_criteria.core.files import local_path
from sparkdl_criteria.spark import evaluate, fit, predict
from sparkdl_criteria.spark.cluster.slots import check_slots
from sparkdl_criteria.spark.data import arrow, columns
from sparkdl_criteria.spark.data.append import with_columns
from sparkdl_criteria.spark.predictions import count_classes
from sparkdl_criteria.training.loop import SCORING
from sparkdl_criteria.training.samples import Roles, Samples

FILES = _MODEL, _VOCABULARY = "model.safetensors", "vocabulary.json"
TABLE_WIDTH, WINDOW, HIDDEN_WIDTH, LEARNING_RATE = 64, 3, 128, 3e-3
# A rare word's row takes few steps, so its random start must be small beside them.
TABLE_SPREAD = 0.02
_OWNER, _WORDS_AT_ONCE = "train_tagger", 1 << 12


class Network(str, enum.Enum):
    """What reads a word's neighbours."""

    CONVOLUTION = "convolution"
    LSTM = "lstm"


class Settings(NamedTuple):
    """What the command line can change."""

    epochs: int
    workers: int
    batch_size: int | None
    seed: int
    model: Network = Network.CONVOLUTION
    words_col: str | None = None
    tags_col: str | None = None
    sentence_col: str | None = None
    encoding: str | None = None


class Tagger:
    """A model with its vocabulary. `Tagger.load(folder).tag(words)` uses what the job wrote, and starts no Spark."""

    def __init__(self, model: sdc.Layer, vocabulary: Vocabulary) -> None:
        self.model, self._vocabulary = model, vocabulary

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Tagger":
        """Read the folder that was the job's `--out`."""
        path = local_path("Tagger", folder)
        model, vocabulary = sdc.load(path / _MODEL), Vocabulary.load(path / _VOCABULARY)
        match model.layers if isinstance(model, sdc.Sequential) else []:
            case [sdc.LookupTable(n_index=vocabulary.size), *_, sdc.Linear(output_size=tags)] if tags == len(
                vocabulary.tags
            ):
                return cls(model, vocabulary)
        raise ValueError(f"Tagger: {_MODEL} and {_VOCABULARY} in {path} do not match; copy both from one run")

    def tag(self, words: Iterable[str]) -> list[str]:
        """The likeliest tag for each word of one sentence."""
        words = words if isinstance(words, str) else list(words)
        if isinstance(words, str) or not all(isinstance(word, str) for word in words):
            raise TypeError(f"Tagger: words is {words!r:.60}, expected a list of strings; split the sentence first")
        ids = self._vocabulary.word_ids(pa.array(words, pa.string())).to_numpy()
        return [self._vocabulary.tags[best] for best in self.model.forward(ids).argmax(axis=1)]

    def _transform(self, owner: str, df: DataFrame, words: Column, shows_words: bool, shows_scores: bool) -> DataFrame:
        """`df` with `predicted_tags`, perhaps after `predicted_words` and before the logits as `prediction`.

        The logits come with the order of their classes, which JSON and CSV would lose as a column's metadata.
        """
        texts, tags = types.ArrayType(types.StringType()), self._vocabulary.tags
        logits = types.StructField("prediction", columns.nested(types.FloatType(), 2), metadata={"classes": tags})
        fields = [types.StructField("predicted_words", texts), types.StructField("predicted_tags", texts), logits]
        shown = shows_words, True, shows_scores

        def tag_rows(_: int, given: list[pa.Array]) -> Iterator[list[pa.Array]]:
            flat, names, done = arrow.sound(given[0].flatten()).cast(pa.string()), pa.array(tags, pa.string()), 0
            ids = sdc.Sequences(self._vocabulary.word_ids(flat).to_numpy(), given[0].value_lengths().to_numpy())
            for piece in Samples(Roles("ids"), [ids], np.arange(len(ids))).pieces(lambda: _WORDS_AT_ONCE):
                scores = self.model._call(piece.columns[0], SCORING)[0]
                offsets, count = pa.array(scores._offsets, pa.int32()), len(scores.values)
                inner = flat.slice(done, count), names.take(scores.values.argmax(axis=1)), arrow.to_arrow(scores.values)
                yield [pa.ListArray.from_arrays(offsets, own) for own in itertools.compress(inner, shown)]
                done += count

        tagged = with_columns(owner, df, [words], list(itertools.compress(fields, shown)), tag_rows)
        return tagged.withColumn(classes_column("prediction"), sql.lit(tags)) if shows_scores else tagged

    def _save(self, folder: Path) -> None:
        self.model.save(folder / _MODEL)
        self._vocabulary.save(folder / _VOCABULARY)


def new_model(vocabulary: Vocabulary, seed: int, network: Network = Network.CONVOLUTION) -> sdc.Sequential:
    """The network, untrained."""
    table = sdc.LookupTable(vocabulary.size, TABLE_WIDTH)
    model = sdc.Sequential().add(table)
    if network == Network.LSTM:
        model.add(sdc.BiRecurrent(sdc.JoinTable(-1)).add(sdc.LSTM(TABLE_WIDTH, HIDDEN_WIDTH // 2)))
    else:
        model.add(sdc.TemporalConvolution(TABLE_WIDTH, HIDDEN_WIDTH, WINDOW, same_length=True)).add(sdc.ReLU())
    model.add(sdc.Linear(HIDDEN_WIDTH, len(vocabulary.tags))).reset(seed=seed)
    table.weight[...] *= TABLE_SPREAD
    return model


def count_pairs(sentences: DataFrame) -> DataFrame:
    """The `count` of each `word` with each `tag`."""
    return (
        sentences.select(sql.inline(sql.arrays_zip("words", "tags"))).toDF("word", "tag").groupBy("word", "tag").count()
    )


def run(
    spark: SparkSession,
    train: str | None,
    valid: str | None,
    folder: ResultFolder,
    settings: Settings,
    **folders: Any,
) -> None:
    """Read, train, score and write. `folders` are the `checkpoint_dir` and `tensorboard_dir` of `fit`."""
    check_slots(spark, settings.workers)
    training, held_out = _sentences(spark, train, valid, settings)
    sentences = training.count()
    # A small corpus needs smaller batches to take enough steps.
    batch_size = settings.batch_size or min(max(sentences // 80, 4), 128)
    pairs = count_pairs(training).cache()
    vocabulary = Vocabulary.build(_OWNER, pairs)
    _check_tags(vocabulary.tags, held_out, train, valid)
    print(
        f"Training on {sentences:,} sentences with {vocabulary.size:,} word ids and {len(vocabulary.tags)} tags",
        flush=True,
    )
    criterion, started = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(), UNKNOWN_TAG), time.perf_counter()
    trained = fit(
        vocabulary.encode(training),
        new_model(vocabulary, settings.seed, settings.model),
        criterion,
        optimizer=sdc.Adam(LEARNING_RATE),
        batch_size=batch_size,
        epochs=settings.epochs,
        num_workers=settings.workers,
        seed=settings.seed,
        validation=vocabulary.encode(held_out),
        **folders,
    )
    seconds, last = time.perf_counter() - started, trained.history[-1]
    metrics = score(held_out, trained.model, vocabulary, criterion) | {
        "baseline_accuracy": _baseline(pairs, count_pairs(held_out), vocabulary.tags[0]),
        "tokens_per_second": last["targets_per_second"],
        "fit_seconds": seconds,
        "train_tokens": int(last["targets"]),
        "settings": {"train": train, "valid": valid}
        | settings._asdict()
        | {"batch_size": batch_size, "model": settings.model.value},
        "history": trained.history,
    }
    folder.write(Tagger(trained.model, vocabulary)._save, metrics)
    print(_summary(metrics, folder.path), flush=True)


def score(sentences: DataFrame, model: sdc.Layer, vocabulary: Vocabulary, criterion: sdc.Criterion) -> dict[str, Any]:
    """Accuracy and loss. A tag that training never saw counts as wrong, and has no loss."""
    scored = predict(vocabulary.encode(sentences), model)
    result, counts = evaluate(scored, criterion), count_classes(scored, criterion, "prediction", "label")
    total = sentences.agg(sql.sum(sql.size(sql.array_remove("tags", NO_TAG)))).collect()[0][0]
    return {
        "accuracy": sum(own.right for own in counts.values()) / total,
        "loss": result.loss,
        "valid_tokens": total,
        "unseen_tag_tokens": total - int(result.totals.count),
        "classes": [{"class": vocabulary.tags[label - 1], **own.figures()} for label, own in counts.items()],
        "per_step": report.step_records(result.per_step),
    }


def _sentences(
    spark: SparkSession, train: str | None, valid: str | None, settings: Settings
) -> tuple[DataFrame, DataFrame]:
    names = settings.words_col, settings.tags_col, settings.sentence_col, settings.encoding
    if train is None:
        print("No --train given: restoring capitals and punctuation in Python's documentation", flush=True)
        everything = spark.createDataFrame(
            list(restoration.paragraphs()), "words array<string>, tags array<string>"
        ).cache()
    else:
        everything = tagged_text.read(spark, _OWNER, train, *names)
    if valid is not None:
        return everything, tagged_text.read(spark, _OWNER, valid, *names)
    # By content, so that a sentence that occurs twice is not on both sides.
    chosen = sql.pmod(sql.xxhash64("words"), sql.lit(10)) == 0
    if everything.where(sql.size("words") > 0).select(chosen).distinct().count() < 2:
        raise ValueError(f"{_OWNER}: {train} has too few different sentences to hold out a tenth; pass --valid")
    return everything.where(~chosen), everything.where(chosen)


def _check_tags(tags: list[str], held_out: DataFrame, train: str | None, valid: str | None) -> None:
    """Either fault would give a figure that says nothing."""
    if len(tags) < 2:
        raise ValueError(
            f"{_OWNER}: every word to train on in {train} has the tag {[*tags, NO_TAG][0]!r:.60}, "
            "expected two or more tags; choose their column with --tags-col"
        )
    if held_out.where(sql.arrays_overlap("tags", sql.lit(tags))).isEmpty():
        raise ValueError(
            f"{_OWNER}: {valid or 'the held-out tenth'} has none of the tags of training, such as {tags[:5]!r:.200}; "
            "pass a --valid whose tags are in the same column and spelt alike"
        )


def _baseline(training: DataFrame, held_out: DataFrame, commonest: str) -> float:
    """The accuracy of giving each word its commonest tag in training, and an unseen word the commonest of all."""
    training, held_out = (pairs.where(pairs.tag != NO_TAG) for pairs in (training, held_out))
    guesses = training.groupBy("word").agg(sql.max(sql.struct("count", "tag"))["tag"].alias("guess"))
    right = sql.coalesce("guess", sql.lit(commonest)) == sql.col("tag")
    accuracy = sql.sum(sql.when(right, sql.col("count")).otherwise(0)) / sql.sum("count")
    return held_out.join(guesses, "word", "left").agg(accuracy).collect()[0][0]


def _summary(metrics: dict[str, Any], folder: Path) -> str:
    lines = [
        f"Accuracy  {metrics['accuracy']:.1%} of {metrics['valid_tokens']:,} held-out words "
        f"(each word's commonest tag: {metrics['baseline_accuracy']:.1%})",
        f"Loss      {metrics['loss']:.4f}",
        f"Speed     {metrics['tokens_per_second']:,.0f} words a second",
        f"Result    {folder}",
    ]
    if metrics["unseen_tag_tokens"]:
        lines.append(
            f"{metrics['unseen_tag_tokens']:,} held-out words have tags that training lacks, and count as wrong"
        )
    return "\n".join(lines)
