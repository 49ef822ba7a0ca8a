"""The tagger: an embedding, a convolution over three words or a bidirectional LSTM, and a linear layer."""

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
from sparkdl_criteria.apps import example_text, report
from sparkdl_criteria.apps.data import tagged_text
from sparkdl_criteria.apps.data.output import classes_column
from sparkdl_criteria.apps.results import ResultFolder
from sparkdl_criteria.apps.vocabulary import NO_TAG, UNKNOWN_TAG, Vocabulary
from sparkdl_criteria.core.context import SCORING
from sparkdl_criteria.core.files import local_path
from sparkdl_criteria.spark import evaluate, fit, predict
from sparkdl_criteria.spark.cluster.sessions import cached
from sparkdl_criteria.spark.cluster.slots import check_slots
from sparkdl_criteria.spark.data import arrow, columns
from sparkdl_criteria.spark.data.append import with_columns
from sparkdl_criteria.spark.predictions import count_classes
from sparkdl_criteria.training.samples import Roles, Samples

FILES = _MODEL, _VOCABULARY = "model.safetensors", "vocabulary.json"
EMBEDDING_WIDTH, WINDOW, HIDDEN_WIDTH, LEARNING_RATE = 64, 3, 128, 3e-3
# A rare word's embedding gets few updates, so its random initial values must be small beside them.
EMBEDDING_INIT_SCALE = 0.02
_OWNER, _CHUNK_WORDS = "train_tagger", 1 << 12


class Network(str, enum.Enum):
    """The layer that gives each word its context."""

    CONVOLUTION = "convolution"
    LSTM = "lstm"


class Settings(NamedTuple):
    """The command's flags."""

    epochs: int
    workers: int
    batch_size: int | None
    seed: int
    model: Network = Network.CONVOLUTION
    words_col: str | None = None
    tags_col: str | None = None
    sentence_col: str | None = None
    encoding: str | None = None
    min_workers: int | None = None
    virtual_workers: int | None = None
    start_timeout: float | None = None


class Tagger:
    """A trained sequence tagger, which gives each word of a sentence a tag. It needs no Spark session.

    Get one with `Tagger.load` from the folder that ``sparkdl-criteria train-tagger`` wrote.

    Parameters
    ----------
    model : Layer
        Maps word ids of shape [words] to logits of shape [words, tags]. Kept as the attribute `model`.
    vocabulary : Vocabulary
        The words and tags that the model was trained with.

    Examples
    --------
    After ``sparkdl-criteria train-tagger --out demo``, which learns to restore capitals and punctuation:

    >>> from sparkdl_criteria.apps.tagger import Tagger
    >>> tagger = Tagger.load("demo")  # doctest: +SKIP
    >>> len(tagger.tag(["if", "it", "is", "true", "the", "loop", "ends"]))  # doctest: +SKIP
    7
    """

    def __init__(self, model: sdc.Layer, vocabulary: Vocabulary) -> None:
        self.model, self._vocabulary = model, vocabulary

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Tagger":
        """Read a tagger that the training job saved.

        Parameters
        ----------
        folder : str or path-like
            The job's ``--out``, with model.safetensors and vocabulary.json.
        """
        path = local_path("Tagger", folder)
        model, vocabulary = sdc.load(path / _MODEL), Vocabulary.load(path / _VOCABULARY)
        n_tags = len(vocabulary.tags)
        match model.layers if isinstance(model, sdc.Sequential) else []:
            case [sdc.LookupTable(n_index=vocabulary.size), *_, sdc.Linear(output_size=outputs)] if outputs == n_tags:
                return cls(model, vocabulary)
        raise ValueError(f"Tagger: {_MODEL} and {_VOCABULARY} in {path} do not match; copy both from one run")

    def tag(self, words: Iterable[str]) -> list[str]:
        """Tag one sentence.

        Parameters
        ----------
        words : iterable of str
            The sentence, already split into words. An unknown word is tagged by its case, its ending and its context.

        Returns
        -------
        list of str
            The likeliest tag of each word.
        """
        words = words if isinstance(words, str) else list(words)
        if isinstance(words, str) or not all(isinstance(word, str) for word in words):
            raise TypeError(f"Tagger: words is {words!r:.60}, expected a list of strings; split the sentence first")
        ids = self._vocabulary.word_ids(pa.array(words, pa.string())).to_numpy()
        return [self._vocabulary.tags[best] for best in self.model.forward(ids).argmax(axis=1)]

    def _transform(self, owner: str, df: DataFrame, words: Column, with_words: bool, with_scores: bool) -> DataFrame:
        """`df` with `predicted_tags`, optionally after `predicted_words` and before the logits as `prediction`.

        The order of the logits' classes gets a column too, since JSON and CSV lose a column's metadata.
        """
        texts, tags = types.ArrayType(types.StringType()), self._vocabulary.tags
        logits = types.StructField("prediction", columns.nested(types.FloatType(), 2), metadata={"classes": tags})
        fields = [types.StructField("predicted_words", texts), types.StructField("predicted_tags", texts), logits]
        included = with_words, True, with_scores

        def tag_rows(_: int, arrays: list[pa.Array]) -> Iterator[list[pa.Array]]:
            flat = arrow.with_offsets(arrays[0].flatten()).cast(pa.string())
            names, done = pa.array(tags, pa.string()), 0
            ids = sdc.Sequences(self._vocabulary.word_ids(flat).to_numpy(), arrays[0].value_lengths().to_numpy())
            for chunk in Samples(Roles("ids"), [ids], np.arange(len(ids))).chunks(lambda: _CHUNK_WORDS):
                scores = self.model._call(chunk.columns[0], SCORING)[0]
                offsets, count = pa.array(scores._offsets, pa.int32()), len(scores.values)
                inner = flat.slice(done, count), names.take(scores.values.argmax(axis=1)), arrow.to_arrow(scores.values)
                yield [pa.ListArray.from_arrays(offsets, array) for array in itertools.compress(inner, included)]
                done += count

        tagged = with_columns(owner, df, [words], list(itertools.compress(fields, included)), tag_rows)
        return tagged.withColumn(classes_column("prediction"), sql.lit(tags)) if with_scores else tagged

    def _save(self, folder: Path) -> None:
        self.model.save(folder / _MODEL)
        self._vocabulary.save(folder / _VOCABULARY)


def new_model(vocabulary: Vocabulary, seed: int, network: Network = Network.CONVOLUTION) -> sdc.Sequential:
    """The untrained network."""
    embedding = sdc.LookupTable(vocabulary.size, EMBEDDING_WIDTH)
    model = sdc.Sequential().add(embedding)
    if network == Network.LSTM:
        model.add(sdc.BiRecurrent(sdc.JoinTable(-1)).add(sdc.LSTM(EMBEDDING_WIDTH, HIDDEN_WIDTH // 2)))
    else:
        model.add(sdc.TemporalConvolution(EMBEDDING_WIDTH, HIDDEN_WIDTH, WINDOW, same_length=True)).add(sdc.ReLU())
    model.add(sdc.Linear(HIDDEN_WIDTH, len(vocabulary.tags))).reset(seed=seed)
    embedding.weight[...] *= EMBEDDING_INIT_SCALE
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
    check_slots(spark, settings.workers, settings.min_workers)
    training, held_out = _sentences(spark, train, valid, settings)
    sentences = training.count()
    # A small corpus needs smaller batches to take enough steps.
    batch_size = settings.batch_size or min(max(sentences // 80, 4), 128)
    pairs = cached(count_pairs(training))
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
        min_workers=settings.min_workers,
        virtual_workers=settings.virtual_workers,
        start_timeout=settings.start_timeout,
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
    """Accuracy and loss. A tag that does not occur in training counts as wrong, and is left out of the loss."""
    scored = predict(vocabulary.encode(sentences), model)
    result, counts = evaluate(scored, criterion), count_classes(scored, criterion, "prediction", "label")
    total = sentences.agg(sql.sum(sql.size(sql.array_remove("tags", NO_TAG)))).collect()[0][0]
    return {
        "accuracy": sum(count.correct for count in counts.values()) / total,
        "loss": result.loss,
        "valid_tokens": total,
        "unseen_tag_tokens": total - int(result.totals.count),
        "classes": [{"class": vocabulary.tags[label - 1], **count.figures()} for label, count in counts.items()],
        "per_step": report.step_records(result.per_step),
    }


def _sentences(
    spark: SparkSession, train: str | None, valid: str | None, settings: Settings
) -> tuple[DataFrame, DataFrame]:
    names = settings.words_col, settings.tags_col, settings.sentence_col, settings.encoding
    if train is None:
        print("No --train given: restoring capitals and punctuation in Python's documentation", flush=True)
        everything = cached(
            spark.createDataFrame(list(example_text.paragraphs()), "words array<string>, tags array<string>")
        )
    else:
        everything = tagged_text.read(spark, _OWNER, train, *names)
    if valid is not None:
        return everything, tagged_text.read(spark, _OWNER, valid, *names)
    # Split by a hash of the words, so that duplicates of a sentence are never on both sides.
    is_held_out = sql.pmod(sql.xxhash64("words"), sql.lit(10)) == 0
    if everything.where(sql.size("words") > 0).select(is_held_out).distinct().count() < 2:
        raise ValueError(f"{_OWNER}: {train} has too few different sentences to hold out a tenth; pass --valid")
    return everything.where(~is_held_out), everything.where(is_held_out)


def _check_tags(tags: list[str], held_out: DataFrame, train: str | None, valid: str | None) -> None:
    """Reject data on which the accuracy would be meaningless."""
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
    predictions = training.groupBy("word").agg(sql.max(sql.struct("count", "tag"))["tag"].alias("predicted"))
    is_correct = sql.coalesce("predicted", sql.lit(commonest)) == sql.col("tag")
    accuracy = sql.sum(sql.when(is_correct, sql.col("count")).otherwise(0)) / sql.sum("count")
    return held_out.join(predictions, "word", "left").agg(accuracy).collect()[0][0]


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
