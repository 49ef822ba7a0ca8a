"""Dice scores of whole held-out images, counted on the executors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import report
from sparkdl_criteria.apps.segmenter.cases import OWNER, UNLABELLED, Cases
from sparkdl_criteria.apps.segmenter.network import Segmenter
from sparkdl_criteria.spark.cluster import tasks

_PIXELS_AT_ONCE = 1 << 20


def score(cases: Cases, segmenter: Segmenter, names: dict[int, str]) -> dict[str, Any]:
    """Scores over the labelled pixels of all cases together. A class neither present nor predicted has no score."""
    reader, dice, labels = cases.reader, sdc.Dice("micro"), sorted(names)

    def count(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
        totals = sdc.MetricTotals(dice)
        for case in reader(batches, segmenter._scaling):
            labelled = case.label != UNLABELLED
            pixels = segmenter._labels(case.image)[labelled], case.label[labelled]
            # A mask's labels may be any numbers, such as colours, so each counts as its place among them.
            for start in range(0, len(pixels[0]), _PIXELS_AT_ONCE):
                totals += dice.totals(*(np.searchsorted(labels, side[start:][:_PIXELS_AT_ONCE]) for side in pixels))
        yield totals._encode().tobytes()

    parts = (sdc.MetricTotals._decode(dice, np.frombuffer(data)) for data in tasks.collect(OWNER, cases.rows, count))
    totals = sum(parts, sdc.MetricTotals(dice))
    by_class = {names[labels[k]]: figures for k, figures in dice.by_class(totals).items()}
    return {
        "dice": {name: figures.f1 for name, figures in by_class.items()},
        "accuracy": totals.value,  # Over all classes together, Dice is the accuracy.
        "valid_cells": {name: int(figures.count) for name, figures in by_class.items()},
        "classes": report.class_records(by_class),
    }
