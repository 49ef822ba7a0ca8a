"""Reading an input and a target by their shapes, for metrics that have no criterion to tell them how."""

import dataclasses
import math

import numpy as np

from sparkdl_criteria.core import checks
from sparkdl_criteria.core.sequences import Batch, Sequences, as_sequences, values_of
from sparkdl_criteria.core.tables import ActivityLike, shapes_of
from sparkdl_criteria.criteria.engine import predictions
from sparkdl_criteria.criteria.engine.batch import BatchInfo
from sparkdl_criteria.criteria.engine.label_kernels import SKIPPED
from sparkdl_criteria.criteria.engine.operands import one_array
from sparkdl_criteria.criteria.engine.predictions import Predictions


def read(
    owner: str, input: ActivityLike, target: "ActivityLike | None", info: BatchInfo, base: int, masks_elements: bool
) -> Predictions:
    """An input with one axis more than the target has a score for each class. Any other has numbers or labels."""
    x = one_array(owner, "input", input, checks.floats, True)
    y = one_array(owner, "target", target, checks.targets, True)
    if _rank(x) == _rank(y) + 1 and not predictions.are_aligned(x, y):
        return _class_scores(owner, x, y, info, base)
    aligned = predictions.are_aligned(x, y)
    if not (aligned or (_rank(x) == _rank(y) == 2 and len(x) == len(y))):
        raise _bad_shapes(owner, x, y)
    # Sequences of labels, each side with its own padding, may also be compared without being aligned.
    decoded = _without_padding(x, info) if _rank(x) == 2 else None
    if aligned:
        read = predictions.of_elements(owner, x, y, info, "values", masks_elements)
        return dataclasses.replace(read, index_base=base, _decoded=decoded)
    assert decoded is not None
    return Predictions(None, *_without_padding(y, info), base, "values", decoded, predictions.rows_with_nan(*decoded))


def _class_scores(owner: str, x: Batch, y: Batch, info: BatchInfo, base: int) -> Predictions:
    """The classes of sequences are on the last axis, and those of images on the second."""
    scores, labels, rows = values_of(x), values_of(y), None
    if isinstance(x, Sequences) and _rank(y) == 1:
        advice = "pad the scores with -inf, or for HitRatio and NDCG pass a relevance for each score"
        raise checks.BadShapes(owner, shapes_of(x), shapes_of(y), "equally many scores for each label", advice)
    if _rank(x) == 3 or isinstance(x, Sequences):
        steps, targets = as_sequences(x), as_sequences(y)
        if not np.array_equal(steps.lengths, targets.lengths):
            raise _bad_shapes(owner, x, y)
        scores, labels, rows = steps.values, targets.values, np.repeat(np.arange(len(steps)), steps.lengths)
    elif scores.ndim == 1:
        scores, labels = scores[None], labels[None]
    if (len(scores), *scores.shape[2:]) != labels.shape:
        raise _bad_shapes(owner, x, y)
    flat, classes = labels.ravel(), scores.shape[1]
    skipped = (flat == SKIPPED) | (info.padding is not None and info.is_padding(flat))
    if len(wrong := np.flatnonzero(~(skipped | ((flat >= base) & (flat < base + classes) & (flat == np.floor(flat)))))):
        error = checks.bad_index(owner, "target", values_of(y), wrong[0], "a label", base, classes)
        raise y._reindex_error(error) if isinstance(y, Sequences) else error
    by_class = scores.reshape(len(scores), classes, math.prod(scores.shape[2:]))
    read = predictions.of_class_scores(by_class, flat, skipped, base, "values")
    return dataclasses.replace(read, _scalar_targets=_rank(y) < 2) if rows is None else read._in_rows(rows)


def _without_padding(batch: Batch, info: BatchInfo) -> tuple[np.ndarray, np.ndarray]:
    values, rows = values_of(batch).ravel(), predictions.rows_of(batch)
    kept = slice(None) if info.padding is None else ~info.is_padding(values)
    return values[kept], rows[kept]


def _rank(batch: Batch) -> int:
    return values_of(batch).ndim + isinstance(batch, Sequences)


def _bad_shapes(owner: str, x: Batch, y: Batch) -> checks.BadShapes:
    expected = (
        "equal shapes, or a score for each class as [batch, classes], [batch, time, classes] or "
        "[batch, classes, height, width]"
    )
    return checks.BadShapes(owner, shapes_of(x), shapes_of(y), expected, "for any other layout, pass its criterion")
