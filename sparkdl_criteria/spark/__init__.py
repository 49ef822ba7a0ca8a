"""Scoring and training on DataFrames.

The public calls are in `_evaluate`, `_predict`, `_fit`, `ml` and `ml_tokenizer`. They build on three sub-packages:
`cluster` runs tasks, `data` turns columns into arrays and back, and `transport` connects the workers of `fit`.
`cluster` is the lowest and imports nothing else from here; `data` and `transport` import it, and not each other.
"""

from typing import TYPE_CHECKING, Any

from sparkdl_criteria.spark._evaluate import evaluate
from sparkdl_criteria.spark._fit import Run, fit
from sparkdl_criteria.spark._perplexity import corpus_perplexity, with_perplexity
from sparkdl_criteria.spark._predict import predict, with_loss
from sparkdl_criteria.spark.cluster import tasks
from sparkdl_criteria.spark.tally import Evaluation
from sparkdl_criteria.spark.transport import kernel_sharing

if TYPE_CHECKING:
    from sparkdl_criteria.spark.ml import CriterionEvaluator, NetworkEstimator, NetworkModel, loading_like
    from sparkdl_criteria.spark.ml_tokenizer import HuggingFaceTokenizer

__all__ = [
    "CriterionEvaluator",
    "Evaluation",
    "HuggingFaceTokenizer",
    "NetworkEstimator",
    "NetworkModel",
    "Run",
    "corpus_perplexity",
    "evaluate",
    "fit",
    "loading_like",
    "predict",
    "with_loss",
    "with_perplexity",
]

tasks.register_setup(kernel_sharing.setup_for)


def __getattr__(name: str) -> Any:
    """Import the Spark ML stages on first use: pyspark.ml is slow to import, and the other calls never need it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sparkdl_criteria.spark import ml, ml_tokenizer

    return getattr(ml if name in ml.__all__ else ml_tokenizer, name)
