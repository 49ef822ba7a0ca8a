"""Dice scores of whole held-out images, counted on the executors."""

import collections
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sparkdl_criteria.apps.segmenter.cases import OWNER, UNLABELLED, Cases
from sparkdl_criteria.apps.segmenter.network import Segmenter
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.predictions import ClassCounts


def score(cases: Cases, segmenter: Segmenter, names: dict[int, str]) -> dict[str, Any]:
    """Scores over the labelled pixels of all cases together. A class neither present nor predicted has no score."""
    reader = cases.reader

    def count(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        counters: list[collections.Counter[str]] = [collections.Counter() for _ in range(3)]
        for case in reader(batches, segmenter._scaling):
            labelled = case.label != UNLABELLED
            truth, predicted = case.label[labelled], segmenter._labels(case.image)[labelled]
            for counter, labels in zip(counters, (truth, predicted, truth[truth == predicted]), strict=True):
                counter.update(
                    {names[label]: int(n) for label, n in zip(*np.unique(labels, return_counts=True), strict=True)}
                )
        yield json.dumps(counters).encode()

    parts = zip(*map(json.loads, tasks.collect(OWNER, cases.rows, count)), strict=True)
    true, predicted, correct = (sum(map(collections.Counter, part), collections.Counter[str]()) for part in parts)
    dice = {name: 2 * correct[name] / both for name in names.values() if (both := true[name] + predicted[name])}
    return {
        "dice": dice,
        "accuracy": correct.total() / true.total(),
        "valid_cells": {name: true[name] for name in dice},
        "classes": [
            {"class": name, **ClassCounts(true[name], predicted[name], correct[name]).figures()} for name in dice
        ],
    }
