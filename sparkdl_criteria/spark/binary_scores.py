"""A network's one score for yes or no, as the two numbers that Spark's evaluators read, and back.

A column of such pairs says so in its metadata, so that the criterion that trained the network can still score it.
"""

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.core.sequences import Batch, values_of
from sparkdl_criteria.core.tables import shapes_of
from sparkdl_criteria.criteria.binary import BCECriterion, BCEWithLogitsCriterion
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.criteria.engine.scores import BinaryKind, to_probabilities
from sparkdl_criteria.metrics.no_loss import NoLoss
from sparkdl_criteria.spark.data import columns

CRITERIA: dict[BinaryKind, type[BCECriterion | BCEWithLogitsCriterion]] = {
    "logits": BCEWithLogitsCriterion,
    "probabilities": BCECriterion,
}
METADATA_KEY = "sparkdl_criteria.binary"


def raw(kind: BinaryKind, output: Batch) -> np.ndarray:
    """[-z, z] of a logit, as from Spark's logistic regression, and [1 - p, p] of a probability."""
    score = _one_score(output)
    return np.column_stack([(kind == "probabilities") - score, score])


def probabilities(kind: BinaryKind, output: Batch) -> np.ndarray:
    """Those of no and of yes."""
    return to_probabilities(raw(kind, output).ravel(), kind).reshape(-1, 2)


def labels(kind: BinaryKind, threshold: float, output: Batch) -> np.ndarray:
    """1 where the probability of yes exceeds the threshold, else 0, and NaN for NaN."""
    positive = probabilities(kind, output)[:, 1]
    return np.where(np.isnan(positive), np.nan, positive > threshold)


def kind_of(df: DataFrame, name: columns.Names) -> BinaryKind | None:
    """What the second number of a column is, if the column holds results of `raw` or `probabilities`."""
    fields = (field for field in df.schema if isinstance(name, str) and field.name.lower() == name.lower())
    return next((kind for field in fields if (kind := field.metadata.get(METADATA_KEY)) in CRITERIA), None)


def as_input_of(criterion: Criterion, kind: BinaryKind, pairs: columns.Numeric) -> columns.Numeric:
    """The network's own output, or a score for each class if the criterion wants that."""
    if not ((scores := criterion._score_format()) or isinstance(criterion, NoLoss)):
        return pairs._replace(column=sql.slice(pairs.column, 2, 1))
    if scores and scores.scores == kind == "logits":  # The softmax of [-z, z] would be the sigmoid of 2z.
        return pairs._replace(column=sql.transform(pairs.column, lambda score: score / 2))
    return pairs


def _one_score(output: Batch) -> np.ndarray:
    if not isinstance(output, np.ndarray) or output.size != len(output):
        raise ValueError(f"NetworkModel: the output has shape {shapes_of(output)}, expected one score for each row")
    return values_of(output).ravel().astype(np.float64)
