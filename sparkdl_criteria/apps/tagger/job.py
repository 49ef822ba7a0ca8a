"""The job that trains a tagger."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import example_text, holding_out, metric_text, report
from sparkdl_criteria.apps.data import tagged_text
from sparkdl_criteria.apps.results import ResultFolder
from sparkdl_criteria.apps.tag_counts import NO_TAG, TagCounts
from sparkdl_criteria.apps.tagger import networks, schemes, scores, training
from sparkdl_criteria.apps.tagger.folder import optional_files
from sparkdl_criteria.apps.tagger.model import Tagger
from sparkdl_criteria.apps.tagger.networks import Network
from sparkdl_criteria.apps.tagger.scores import ENTITY_F1, OWNER
from sparkdl_criteria.apps.vocabulary import UNKNOWN_TAG, AnyVocabulary, PieceVocabulary, Vocabulary, clitics_in
from sparkdl_criteria.spark import fit
from sparkdl_criteria.spark.cluster.slots import check_slots

_MAX_PRINTED_TYPES = 30
# Each task that scores takes two Python workers. A new one needs longer to start than our networks for so many words.
_WORDS_PER_TASK = 1 << 18


class Settings(NamedTuple):
    """The command's flags."""

    epochs: int | None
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
    encoder: str | None = None
    crf: bool = False
    learning_rate: float | None = None
    metric: Sequence[str] = ()
    monitor: str | None = None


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
    encoder = None if settings.encoder is None else networks.load_encoder(OWNER, settings.encoder)
    sentences, held_out, both = _sentences(spark, train, valid, settings)
    _check_counts(counts := TagCounts.of_sentences(OWNER, both), train, valid)
    lengths, tags = counts.lengths, counts.tags
    corpus = training.Corpus(sum(lengths.values()), sum(map(math.prod, lengths.items())), max(lengths))
    chosen = settings.batch_size, settings.epochs, settings.learning_rate
    vocabulary: AnyVocabulary = (
        Vocabulary(counts.words, counts.shapes, tags)
        if encoder is None
        else PieceVocabulary(encoder.pieces, tags, clitics_in(counts.words))
    )
    schemes.warn_of_strays(OWNER, tags)
    if isinstance(vocabulary, Vocabulary):
        recipe, known = training.from_scratch(corpus, *chosen), f"{vocabulary.size:,} word ids"
        model = networks.new_model(vocabulary, settings.seed, settings.model)
    else:
        assert encoder
        recipe, known = training.fine_tuning(corpus, encoder.width, *chosen), str(settings.encoder)
        model = training.prepare_encoder(encoder, len(tags), corpus, recipe, settings.workers, settings.seed)
    criterion = _new_crf(sentences, tags, recipe) if settings.crf else scores.cross_entropy()
    metrics, monitor = _watched(settings, tags, criterion)
    print(f"Training on {corpus.sentences:,} sentences with {known} and {len(tags)} tags", flush=True)
    started = time.perf_counter()
    trained = fit(
        vocabulary.encode(sentences),
        model,
        criterion,
        num_workers=settings.workers,
        min_workers=settings.min_workers,
        virtual_workers=settings.virtual_workers,
        start_timeout=settings.start_timeout,
        seed=settings.seed,
        validation=vocabulary.encode(held_out),
        metrics=metrics,
        monitor=monitor,
        keep_best=settings.monitor is not None,
        **recipe._asdict(),
        **folders,
    )
    seconds, last = time.perf_counter() - started, trained.history[-1]
    # One small file is one partition, which is too little work to share unless the model is large.
    few = math.ceil(counts.held_out_tags.total() / _WORDS_PER_TASK)
    spread = held_out.coalesce(few) if encoder is None else held_out.repartition(last["workers"])
    used = {"batch_size": recipe.batch_size, "epochs": recipe.epochs, "learning_rate": recipe.optimizer.learning_rate}
    figures = scores.score(spread, trained.model, vocabulary, trained.criterion, settings.metric, counts.held_out_tags)
    figures |= {
        "baseline_accuracy": counts.baseline_hits / figures["valid_tokens"],
        "tokens_per_second": last["targets_per_second"],
        "fit_seconds": seconds,
        "train_tokens": int(last["targets"]),
        **({} if settings.monitor is None else {"best_epoch": trained.best_epoch}),
        "settings": {"train": train, "valid": valid}
        | settings._asdict()
        | used
        | {"model": None if encoder else settings.model.value},
        "history": trained.history,
    }
    crf = trained.criterion if isinstance(trained.criterion, sdc.CRFCriterion) else None
    tagger = Tagger(trained.model, vocabulary, crf=crf)
    folder.write(lambda path: tagger._save(path, encoder), figures, stale=optional_files(folder.path))
    print(_summary(figures, folder.path), flush=True)


def _new_crf(sentences: DataFrame, tags: list[str], recipe: training.Recipe) -> sdc.CRFCriterion:
    """An IOB1 corpus gets no constraints: those of BIO would have the tagger spell its tags differently."""
    is_constrained = schemes.marks_spans(tags) and not schemes.opens_with_inside(sentences)
    crf = sdc.CRFCriterion(len(tags), tags=tags if is_constrained else None, padding_value=UNKNOWN_TAG)
    training.speed_up(crf, recipe)
    return crf


def _watched(settings: Settings, tags: list[str], criterion: sdc.Criterion) -> tuple[dict[str, sdc.Metric], str]:
    """The `metrics` and the `monitor` of `fit`."""
    metrics: dict[str, sdc.Metric] = {ENTITY_F1: sdc.EntityF1(tags)} if schemes.marks_spans(tags) else {}
    metrics |= metric_text.parse(OWNER, settings.metric, tags=tags)
    monitor = settings.monitor or "loss"
    if monitor not in ("loss", *metrics):
        ((name, metric),) = metric_text.parse(OWNER, [monitor], tags=tags).items()
        monitor = next((other for other in metrics if repr(metrics[other]) == repr(metric)), name)
        metrics[monitor] = metric
    # A metric that does not suit the tagger would otherwise fail only after the first epoch.
    for metric in metrics.values():
        metric(np.zeros((1, 1, len(tags)), np.float32), [[1]], criterion=criterion)
    return metrics, monitor


def _sentences(spark: SparkSession, train: str | None, valid: str | None, settings: Settings) -> holding_out.Split:
    names = settings.words_col, settings.tags_col, settings.sentence_col, settings.encoding
    if train is None:
        print("No --train given: restoring capitals and punctuation in Python's documentation", flush=True)
        everything = example_text.sentences(spark)
    else:
        everything = tagged_text.read(spark, OWNER, train, *names)
    if valid is not None:
        return holding_out.given(everything, tagged_text.read(spark, OWNER, valid, *names))
    return holding_out.tenth(everything, "words")


def _check_counts(counts: TagCounts, train: str | None, valid: str | None) -> None:
    """Reject data on which the accuracy would be meaningless."""
    if valid is None and not (any(counts.lengths) and counts.held_out_tags):
        raise ValueError(f"{OWNER}: {train} has too few different sentences to hold out a tenth; pass --valid")
    if len(tags := counts.tags) < 2:
        raise ValueError(
            f"{OWNER}: every word to train on in {train} has the tag {[*tags, NO_TAG][0]!r:.60}, "
            "expected two or more tags; choose their column with --tags-col"
        )
    if counts.held_out_tags.keys().isdisjoint(tags):
        raise ValueError(
            f"{OWNER}: {valid or 'the held-out tenth'} has none of the tags of training, such as {tags[:5]!r:.200}; "
            "pass a --valid whose tags are in the same column and spelt alike"
        )


def _summary(metrics: dict[str, Any], folder: Path) -> str:
    lines = _entity_lines(metrics) if "entities" in metrics else []
    lines += [
        f"Accuracy  {metrics['accuracy']:.1%} of {metrics['valid_tokens']:,} held-out words "
        f"(each word's commonest tag: {metrics['baseline_accuracy']:.1%})",
        f"Loss      {metrics['loss']:.4f}",
        *report.metric_lines(metrics.get("metrics", {})),
        *([f"Kept      epoch {metrics['best_epoch']}"] if "best_epoch" in metrics else []),
        f"Speed     {metrics['tokens_per_second']:,.0f} words a second",
        f"Result    {folder}",
    ]
    if metrics["unseen_tag_tokens"]:
        lines.append(
            f"{metrics['unseen_tag_tokens']:,} held-out words have tags that training lacks, and count as wrong"
        )
    return "\n".join(lines)


def _entity_lines(metrics: dict[str, Any]) -> list[str]:
    by_type = sorted(metrics["entities"], key=lambda record: -record["count"])
    shown, width = by_type[:_MAX_PRINTED_TYPES], max((len(record["type"]) for record in by_type), default=0)
    return [
        f"Entity F1 {metrics[ENTITY_F1]:.2%} of {sum(record['count'] for record in by_type):,} held-out entities "
        f"(precision {metrics['entity_precision']:.2%}, recall {metrics['entity_recall']:.2%})",
        *(
            f"  {record['type']:{width}}  F1 {record['f1'] or 0:6.1%}  precision {record['precision'] or 0:6.1%}  "
            f"recall {record['recall'] or 0:6.1%}  of {record['count']:,}"
            for record in shown
        ),
        *([f"  metrics.json has all {len(by_type):,} types"] if len(shown) < len(by_type) else []),
    ]
