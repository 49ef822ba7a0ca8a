"""BigDL-style criteria and layers as numba kernels. `sparkdl_criteria.spark` runs them on DataFrames."""

from sparkdl_criteria.criteria.base import Criterion
from sparkdl_criteria.criteria.classification import ClassNLLCriterion, CrossEntropyCriterion
from sparkdl_criteria.criteria.regression import MSECriterion
from sparkdl_criteria.criteria.time_distributed import TimeDistributedCriterion, TimeDistributedMaskCriterion
from sparkdl_criteria.criteria.totals import StepLoss, Totals
from sparkdl_criteria.layers.activations import LogSoftMax, ReLU, Sigmoid, Tanh
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.containers import Sequential, TimeDistributed
from sparkdl_criteria.layers.convolution import TemporalConvolution
from sparkdl_criteria.layers.dropout import Dropout
from sparkdl_criteria.layers.linear import Linear
from sparkdl_criteria.layers.lookup import LookupTable
from sparkdl_criteria.layers.model_file import load
from sparkdl_criteria.layers.parameters import RowGradient
from sparkdl_criteria.runtime.sequences import Sequences
from sparkdl_criteria.runtime.threads import get_num_threads, set_num_threads
from sparkdl_criteria.training.optimizers import SGD, Adam, Optimizer, clip_gradient_norm

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Adam",
    "ClassNLLCriterion",
    "Criterion",
    "CrossEntropyCriterion",
    "Dropout",
    "Layer",
    "Linear",
    "LogSoftMax",
    "LookupTable",
    "MSECriterion",
    "Optimizer",
    "ReLU",
    "RowGradient",
    "Sequences",
    "Sequential",
    "Sigmoid",
    "StepLoss",
    "Tanh",
    "TemporalConvolution",
    "TimeDistributed",
    "TimeDistributedCriterion",
    "TimeDistributedMaskCriterion",
    "Totals",
    "clip_gradient_norm",
    "get_num_threads",
    "load",
    "set_num_threads",
]
