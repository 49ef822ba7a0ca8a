"""Scoring and training on DataFrames."""

from sparkdl_criteria.spark._evaluate import Evaluation, evaluate
from sparkdl_criteria.spark._fit import Run, fit
from sparkdl_criteria.spark._predict import predict, with_loss

__all__ = ["Evaluation", "Run", "evaluate", "fit", "predict", "with_loss"]
