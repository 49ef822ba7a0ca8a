"""Scoring a tagger on held-out sentences."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import metric_text, report
from sparkdl_criteria.apps.tag_counts import NO_TAG
from sparkdl_criteria.apps.tagger import schemes
from sparkdl_criteria.apps.tagger.model import best_classes
from sparkdl_criteria.apps.vocabulary import UNKNOWN_TAG, AnyVocabulary
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import Batch, as_sequences
from sparkdl_criteria.spark import Evaluation, evaluate, predict
from sparkdl_criteria.spark.cluster.sessions import cached

OWNER, ENTITY_F1 = "train_tagger", "entity_f1"
# With a space, so that no --metric has these names.
_CLASSES, _ACCURACY, _ENTITIES = "by class", "of words", "by type"
# A score whose probability is 0, and whose loss is still finite.
_NEVER = -1e30


def cross_entropy() -> sdc.Criterion:
    """The loss of a tagger without a CRF."""
    return sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion(), UNKNOWN_TAG)


def score(
    sentences: DataFrame,
    model: sdc.Layer,
    vocabulary: AnyVocabulary,
    criterion: sdc.Criterion,
    metric_texts: Sequence[str] = (),
    tag_counts: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """The figures of metrics.json. The model runs once.

    A tag that does not occur in training counts as wrong and its entity as missed, but it has no loss.
    `tag_counts` saves a pass, if the caller knows how many of the words have each tag.
    """
    if tag_counts is None:
        by_tag = sentences.select(sql.explode("tags").alias("tag")).groupBy("tag").count()
        tag_counts = {row["tag"]: row["count"] for row in by_tag.collect()}
    counts = {tag: count for tag, count in tag_counts.items() if tag != NO_TAG}
    known, unseen = vocabulary.tags, sorted(counts.keys() - set(vocabulary.tags))
    tags, has_spans = [*known, *unseen], schemes.marks_spans(known)
    # A word whose tag is of no scheme is surely not one outside all entities.
    spelt = [tag if not has_spans or schemes.prefix_of(tag) else f"B-{tag or '?'}" for tag in tags]
    asked = metric_text.parse(OWNER, metric_texts, tags=spelt)
    of_known: dict[str, sdc.Metric] = {_CLASSES: (by_class := sdc.F1())}
    of_all = {_ACCURACY: sdc.Top1Accuracy(), **asked}
    if has_spans:
        of_all[_ENTITIES] = by_type = sdc.EntityF1(spelt)
    rows = dataclasses.replace(vocabulary, tags=tags).encode(sentences)
    if unseen:
        result, overall = _with_unseen_tags(rows, model, criterion, len(known), len(tags), of_known, of_all)
    else:
        result = overall = evaluate(rows, criterion, model=model, metrics=of_known | of_all)
    classes = by_class.by_class(result.metric_totals[_CLASSES])
    figures = {
        "accuracy": overall.metrics[_ACCURACY],
        "loss": result.loss,
        "valid_tokens": sum(counts.values()),
        "unseen_tag_tokens": sum(counts[tag] for tag in unseen),
        "classes": report.class_records({known[label - 1]: of_tag for label, of_tag in classes.items()}),
        "per_step": [] if isinstance(criterion, sdc.CRFCriterion) else report.step_records(result.per_step),
    }
    if has_spans:
        figures |= _entity_figures(by_type, overall.metric_totals[_ENTITIES])
    if asked:
        figures["metrics"] = report.metric_values(overall.metrics, asked, names := dict(enumerate(tags, 1)))
        figures |= report.matrix_classes(figures["metrics"], names, 1)
    return figures


def _entity_figures(metric: sdc.EntityF1, totals: sdc.MetricTotals) -> dict[str, Any]:
    """A ratio without a divisor is 0 for all entities together, as in the CoNLL scorer, and None for one type."""
    overall, by_type = metric.overall(totals), metric.by_type(totals)
    return {
        ENTITY_F1: overall.f1 or 0.0,
        "entity_precision": overall.precision or 0.0,
        "entity_recall": overall.recall or 0.0,
        "entities": [{"type": name, **one._asdict(), "count": int(one.count)} for name, one in sorted(by_type.items())],
    }


def _with_unseen_tags(
    rows: DataFrame,
    model: sdc.Layer,
    criterion: sdc.Criterion,
    n_known: int,
    n_tags: int,
    of_known: dict[str, sdc.Metric],
    of_all: dict[str, sdc.Metric],
) -> tuple[Evaluation, Evaluation]:
    """The results for the words with known tags, and for all. A metric would skip whatever the loss leaves out."""
    scored = cached(predict(rows, model).select("prediction", "label"))
    masked = sql.transform("label", lambda label: sql.when(label <= n_known, label).otherwise(UNKNOWN_TAG))
    widening = _MoreTags(n_tags, criterion if isinstance(criterion, sdc.CRFCriterion) else None)
    return (
        evaluate(scored.withColumn("label", masked), criterion, metrics=of_known),
        evaluate(scored, cross_entropy(), "prediction", model=widening, metrics=of_all),
    )


class _MoreTags(sdc.Layer):
    """Adds scores for tags that are never predicted. With a CRF, only the tag on its best path keeps a chance."""

    def __init__(self, n_tags: int, crf: sdc.CRFCriterion | None) -> None:
        super().__init__()
        self.n_tags, self.crf = n_tags, crf

    def compute_output(self, input: Batch, context: Context) -> tuple[Batch, None]:
        scores = as_sequences(input)
        wider = np.full((len(scores.values), self.n_tags), _NEVER)
        if self.crf is None:
            wider[:, : scores.values.shape[1]] = scores.values
        else:
            wider[np.arange(len(wider)), best_classes(scores, self.crf)] = 0
        return scores._with(wider), None
