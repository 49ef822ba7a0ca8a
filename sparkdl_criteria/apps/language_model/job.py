"""Training a language model, and scoring a corpus with it."""

import math
import time
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import example_text, holding_out, report
from sparkdl_criteria.apps.data import output
from sparkdl_criteria.apps.data.spark_errors import reading
from sparkdl_criteria.apps.language_model import corpus
from sparkdl_criteria.apps.language_model.model import LanguageModel, LineScore, new_network, unigram
from sparkdl_criteria.apps.language_model.words import BOUNDARY, UNKNOWN, WINDOW, Lexicon, Tokenizer
from sparkdl_criteria.apps.results import ResultFolder
from sparkdl_criteria.spark import fit
from sparkdl_criteria.spark.cluster.slots import check_slots

WARM_UP_STEPS, MAX_GRAD_NORM = 50, 1.0
_WORDS_PER_STEP, _MIN_STEPS = 1024, 100
_OWNER, _SHOWN_WORDS = "train_language_model", 30


class Settings(NamedTuple):
    """The flags of the training command."""

    epochs: int
    patience: int
    workers: int
    batch_size: int | None
    learning_rate: float
    width: int
    layers: int
    dropout: float
    max_words: int
    min_count: int
    lowercase: bool
    pretokenized: bool
    text_col: str
    seed: int
    encoding: str | None = None
    min_workers: int | None = None
    virtual_workers: int | None = None
    start_timeout: float | None = None


def train(
    spark: SparkSession,
    train: str | None,
    valid: str | None,
    folder: ResultFolder,
    settings: Settings,
    **folders: Any,
) -> None:
    """Read, train, score and write. `folders` are the `checkpoint_dir` and `tensorboard_dir` of `fit`."""
    check_slots(spark, settings.workers, settings.min_workers)
    training, held_out, both = _lines(spark, train, valid, settings)
    tokenizer = Tokenizer(settings.lowercase, settings.pretokenized)
    lexicon, counts, held_out_counts = Lexicon.with_counts(both, tokenizer, settings.max_words, settings.min_count)
    if not lexicon.words:
        raise ValueError(
            f"{_OWNER}: no word occurs {settings.min_count} times in the {counts[UNKNOWN - 1]:,} words to train on; "
            "give more text or lower --min-count"
        )
    if len(lexicon.words) + lexicon.rare_words < 2:
        raise ValueError(
            f"{_OWNER}: every word to train on in {train} is {lexicon.words[0]!r:.60}, expected a text; "
            "choose its column with --text-col"
        )
    if not held_out_counts.any():
        cause = f"{valid} holds no words" if valid else f"{train} has too few different lines to hold out a tenth"
        raise ValueError(f"{_OWNER}: {cause}; pass some held-out text as --valid")
    print(f"Training on {counts[BOUNDARY - 1]:,} lines with a vocabulary of {len(lexicon.words):,} words", flush=True)
    settings = settings._replace(batch_size=(batch_size := settings.batch_size or _batch_size(counts)))
    body, head = new_network(counts, settings.width, settings.layers, settings.dropout, settings.seed)
    started = time.perf_counter()
    trained = fit(
        lexicon.encode(training),
        body,
        sdc.TimeDistributedMaskCriterion(head),
        optimizer=sdc.Adam(settings.learning_rate, learning_rate_schedule=sdc.Warmup(steps=WARM_UP_STEPS)),
        batch_size=batch_size,
        epochs=settings.epochs,
        num_workers=settings.workers,
        min_workers=settings.min_workers,
        virtual_workers=settings.virtual_workers,
        start_timeout=settings.start_timeout,
        seed=settings.seed,
        validation=lexicon.encode(held_out),
        max_grad_norm=MAX_GRAD_NORM,
        patience=settings.patience,
        **folders,
    )
    seconds = time.perf_counter() - started
    model = LanguageModel(
        trained.model, cast(sdc.LinearCrossEntropyCriterion, trained.criterion._only_decoder(_OWNER)), lexicon
    )
    best = trained.history[(trained.best_epoch or 0) - 1]
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(best["validation_loss"]))
    metrics = {
        "perplexity": perplexity,
        "unigram_perplexity": math.exp(-np.average(unigram(counts), weights=held_out_counts)),
        "best_epoch": best["epoch"],
        "valid_tokens": int(held_out_counts.sum()),
        "valid_unknown_tokens": int(held_out_counts[UNKNOWN - 1]),
        "train_tokens": int(counts.sum()),
        "vocabulary_words": len(lexicon.words),
        "tokens_per_second": trained.history[-1]["targets_per_second"],
        "fit_seconds": seconds,
        **_breakdown(model, held_out),
        "settings": {"train": train, "valid": valid} | settings._asdict(),
        "history": trained.history,
    }
    folder.write(model._save, metrics)
    print(_summary(metrics, folder.path), flush=True)


def score(
    spark: SparkSession,
    model: LanguageModel,
    path: str,
    out: str,
    text_col: str,
    owner: str = "score_text",
    encoding: str | None = None,
) -> None:
    """Write the rows of a corpus with their scores."""
    output.check_free(spark, owner, out)
    rows, text_col = corpus.read(spark, owner, path, text_col, encoding)
    rows = rows.select("*", corpus.text_column(owner, rows, text_col, corpus.text_flag(owner)).alias("--text"))
    scored = model.transform(output.rename_clashing(rows, LineScore._fields), "--text").drop("--text")
    written = output.write(owner, scored, out)
    scores = sql.percentile_approx("adjusted_perplexity", [0.1, 0.5, 0.9])
    with reading(owner, out):
        count, filled, tenths = written.agg(sql.count("*"), sql.count("perplexity"), scores).collect()[0]
    print(f"Lines     {count:,}, of which {count - filled:,} have no words and no score")
    if filled:
        print(
            "Adjusted perplexity: a tenth are under {:,.1f}, half under {:,.1f}, a tenth over {:,.1f}".format(*tenths)
        )
    print(f"Result    {out}", flush=True)


def _lines(spark: SparkSession, train: str | None, valid: str | None, settings: Settings) -> holding_out.Split:
    if train is None:
        print("No --train given: learning from Python's documentation", flush=True)
        everything = example_text.lines(spark)
    else:
        everything = corpus.read(spark, _OWNER, train, settings.text_col, settings.encoding).lines
    if valid is not None:
        held_out = corpus.read(spark, _OWNER, valid, settings.text_col, settings.encoding).lines
        return holding_out.given(everything, held_out)
    return holding_out.tenth(everything, "text")


def _breakdown(model: LanguageModel, lines: DataFrame) -> dict[str, Any]:
    """The held-out loss by position in the line, and by target word."""
    (sums, counts), words = model._breakdown(lines), ["(end of line)", "(unknown word)", *model._lexicon.words]
    losses = list(map(sdc.StepLoss, (sums / np.maximum(counts, 1)).tolist(), counts.astype(int).tolist()))
    commonest = [k for k in np.argsort(-counts[: len(words)], kind="stable")[:_SHOWN_WORDS] if counts[k]]
    return {
        "per_step": report.step_records(losses[len(words) :]),
        "commonest_words": [{"word": words[k], "count": losses[k].count, "loss": losses[k].loss} for k in commonest],
    }


def _batch_size(counts: np.ndarray) -> int:
    """A small corpus needs smaller batches to take enough steps."""
    targets = int(counts.sum())
    return max(round(min(_WORDS_PER_STEP, targets / _MIN_STEPS) / min(targets / counts[BOUNDARY - 1], WINDOW)), 1)


def _summary(metrics: dict[str, Any], folder: Path) -> str:
    unknown = metrics["valid_unknown_tokens"] / metrics["valid_tokens"]
    return "\n".join(
        [
            f"Perplexity  {metrics['perplexity']:,.1f} after epoch {metrics['best_epoch']} "
            f"(unigram baseline: {metrics['unigram_perplexity']:,.1f})",
            f"Held out    {metrics['valid_tokens']:,} words and line ends, {unknown:.1%} outside the vocabulary",
            f"Speed       {metrics['tokens_per_second']:,.0f} words a second",
            f"Result      {folder}",
        ]
    )
