"""BigDL-style criteria and layers as numba kernels. `sparkdl_criteria.spark` runs them on DataFrames."""

from sparkdl_criteria.criteria.base import Criterion
from sparkdl_criteria.criteria.classification import ClassNLLCriterion, CrossEntropyCriterion
from sparkdl_criteria.criteria.regression import MSECriterion
from sparkdl_criteria.criteria.time_distributed import TimeDistributedCriterion, TimeDistributedMaskCriterion
from sparkdl_criteria.criteria.totals import StepLoss, Totals
from sparkdl_criteria.runtime.sequences import Sequences
from sparkdl_criteria.runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"
