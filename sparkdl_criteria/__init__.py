"""BigDL-style criteria and layers as numba kernels. `sparkdl_criteria.spark` runs them on DataFrames."""

from sparkdl_criteria.backend.parallel import get_num_threads, set_num_threads
from sparkdl_criteria.core.parameter import Buffer, Parameter
from sparkdl_criteria.core.regularizers import L1L2Regularizer, L1Regularizer, L2Regularizer
from sparkdl_criteria.core.sequences import Sequences
from sparkdl_criteria.criteria.binary import (
    BCECriterion,
    BCEWithLogitsCriterion,
    MultiLabelSoftMarginCriterion,
    SoftMarginCriterion,
)
from sparkdl_criteria.criteria.classification import (
    ClassNLLCriterion,
    ClassSimplexCriterion,
    CrossEntropyCriterion,
    FocalCriterion,
    SoftmaxWithCriterion,
    SpatialClassNLLCriterion,
    SpatialCrossEntropyCriterion,
    VolumetricCrossEntropyCriterion,
)
from sparkdl_criteria.criteria.containers import MultiCriterion, ParallelCriterion, TransformerCriterion
from sparkdl_criteria.criteria.contrastive import InfoNCECriterion
from sparkdl_criteria.criteria.crf import CRFCriterion
from sparkdl_criteria.criteria.ctc import CTCCriterion
from sparkdl_criteria.criteria.distillation import DistillationCriterion
from sparkdl_criteria.criteria.distributions import (
    GaussianNLLCriterion,
    NegativeBinomialCriterion,
    PoissonNLLCriterion,
    TweedieCriterion,
)
from sparkdl_criteria.criteria.divergence import (
    CategoricalCrossEntropy,
    DistKLDivCriterion,
    GaussianCriterion,
    KLDCriterion,
    KullbackLeiblerDivergenceCriterion,
    PGCriterion,
)
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.criteria.engine.pointwise import PointwiseCriterion
from sparkdl_criteria.criteria.engine.predictions import Predictions
from sparkdl_criteria.criteria.engine.totals import StepLoss, Totals
from sparkdl_criteria.criteria.gradient_check import check_gradient
from sparkdl_criteria.criteria.linear import LinearCrossEntropyCriterion
from sparkdl_criteria.criteria.margin import (
    HingeEmbeddingCriterion,
    L1HingeEmbeddingCriterion,
    MarginCriterion,
    MarginRankingCriterion,
    MultiLabelMarginCriterion,
    MultiMarginCriterion,
)
from sparkdl_criteria.criteria.overlap import SoftDiceCriterion, TverskyCriterion
from sparkdl_criteria.criteria.ranking import BPRCriterion, TripletMarginCriterion
from sparkdl_criteria.criteria.regression import (
    AbsCriterion,
    L1Cost,
    MeanAbsolutePercentageCriterion,
    MeanSquaredLogarithmicCriterion,
    MSECriterion,
    PoissonCriterion,
    SmoothL1Criterion,
    SmoothL1CriterionWithWeights,
)
from sparkdl_criteria.criteria.robust import HuberCriterion, QuantileCriterion
from sparkdl_criteria.criteria.similarity import (
    CosineDistanceCriterion,
    CosineEmbeddingCriterion,
    CosineProximityCriterion,
    DiceCoefficientCriterion,
    DotProductCriterion,
)
from sparkdl_criteria.criteria.time_distributed import TimeDistributedCriterion, TimeDistributedMaskCriterion
from sparkdl_criteria.interop.api import as_torch_loss
from sparkdl_criteria.interop.module.layer import TorchModule
from sparkdl_criteria.io.config import register as _register
from sparkdl_criteria.layers.activations import (
    ELU,
    GELU,
    Exp,
    LeakyReLU,
    Log,
    LogSoftMax,
    ReLU,
    Sigmoid,
    SoftPlus,
    Tanh,
)
from sparkdl_criteria.layers.bags import LookupTableSparse
from sparkdl_criteria.layers.base import Layer, load
from sparkdl_criteria.layers.bilinear import ResizeBilinear
from sparkdl_criteria.layers.branches import ConcatTable, Identity, ParallelTable, SelectTable
from sparkdl_criteria.layers.containers import Sequential
from sparkdl_criteria.layers.convolution.spatial import SpatialConvolution, VolumetricConvolution
from sparkdl_criteria.layers.convolution.temporal import TemporalConvolution
from sparkdl_criteria.layers.dropout import Dropout
from sparkdl_criteria.layers.linear import Linear, SparseLinear
from sparkdl_criteria.layers.lookup import LookupTable
from sparkdl_criteria.layers.merge import CAddTable, CSubTable, JoinTable
from sparkdl_criteria.layers.normalization.batch import (
    BatchNormalization,
    SpatialBatchNormalization,
    VolumetricBatchNormalization,
)
from sparkdl_criteria.layers.normalization.layer import LayerNormalization
from sparkdl_criteria.layers.normalization.unit import Normalize
from sparkdl_criteria.layers.pooling.average import (
    SpatialAdaptiveAveragePooling,
    SpatialAveragePooling,
    VolumetricAdaptiveAveragePooling,
    VolumetricAveragePooling,
)
from sparkdl_criteria.layers.pooling.maximum import (
    SpatialAdaptiveMaxPooling,
    SpatialDilatedMaxPooling,
    SpatialMaxPooling,
    TemporalMaxPooling,
    VolumetricAdaptiveMaxPooling,
    VolumetricDilatedMaxPooling,
    VolumetricMaxPooling,
)
from sparkdl_criteria.layers.pooling.unpooling import SpatialMaxUnpooling, VolumetricMaxUnpooling
from sparkdl_criteria.layers.products import CMulTable, CosineDistance, DotProduct
from sparkdl_criteria.layers.recurrent.cells import GRU, LSTM
from sparkdl_criteria.layers.recurrent.containers import BiRecurrent, Recurrent
from sparkdl_criteria.layers.reductions import Max, Mean, Sum
from sparkdl_criteria.layers.repeat import RepeatOverTime
from sparkdl_criteria.layers.reshape import Reshape, Squeeze, Unsqueeze
from sparkdl_criteria.layers.row_gradient import RowGradient
from sparkdl_criteria.layers.slices import Narrow, Select
from sparkdl_criteria.layers.softmax import SoftMax
from sparkdl_criteria.layers.time_distributed import TimeDistributed
from sparkdl_criteria.layers.transpose import Transpose
from sparkdl_criteria.layers.upsampling import UpSampling1D, UpSampling2D, UpSampling3D
from sparkdl_criteria.metrics.base import Metric, MetricTotals
from sparkdl_criteria.metrics.classification import (
    F1,
    ConfusionMatrix,
    Dice,
    IoU,
    Precision,
    Recall,
    Top1Accuracy,
    Top5Accuracy,
    TopKAccuracy,
)
from sparkdl_criteria.metrics.curves import AUC, AveragePrecision, PrecisionRecallAUC
from sparkdl_criteria.metrics.edit_distance import TokenErrorRate
from sparkdl_criteria.metrics.entities import EntityF1
from sparkdl_criteria.metrics.labels import Figures
from sparkdl_criteria.metrics.ranking import NDCG, HitRatio
from sparkdl_criteria.metrics.regression import MAE, RMSE, CalibrationError
from sparkdl_criteria.training.adaptive import Adagrad, Ftrl, RMSprop
from sparkdl_criteria.training.optimizers import SGD, Adam, AdamW, Optimizer, clip_gradient_norm
from sparkdl_criteria.training.schedules import Cosine, LearningRateSchedule, SequentialSchedule, Step, Warmup

__version__ = "0.1.0"

__all__ = [
    "AUC",
    "ELU",
    "F1",
    "GELU",
    "GRU",
    "LSTM",
    "MAE",
    "NDCG",
    "RMSE",
    "SGD",
    "AbsCriterion",
    "Adagrad",
    "Adam",
    "AdamW",
    "AveragePrecision",
    "BCECriterion",
    "BCEWithLogitsCriterion",
    "BPRCriterion",
    "BatchNormalization",
    "BiRecurrent",
    "Buffer",
    "CAddTable",
    "CMulTable",
    "CRFCriterion",
    "CSubTable",
    "CTCCriterion",
    "CalibrationError",
    "CategoricalCrossEntropy",
    "ClassNLLCriterion",
    "ClassSimplexCriterion",
    "ConcatTable",
    "ConfusionMatrix",
    "Cosine",
    "CosineDistance",
    "CosineDistanceCriterion",
    "CosineEmbeddingCriterion",
    "CosineProximityCriterion",
    "Criterion",
    "CrossEntropyCriterion",
    "Dice",
    "DiceCoefficientCriterion",
    "DistKLDivCriterion",
    "DistillationCriterion",
    "DotProduct",
    "DotProductCriterion",
    "Dropout",
    "EntityF1",
    "Exp",
    "Figures",
    "FocalCriterion",
    "Ftrl",
    "GaussianCriterion",
    "GaussianNLLCriterion",
    "HingeEmbeddingCriterion",
    "HitRatio",
    "HuberCriterion",
    "Identity",
    "InfoNCECriterion",
    "IoU",
    "JoinTable",
    "KLDCriterion",
    "KullbackLeiblerDivergenceCriterion",
    "L1Cost",
    "L1HingeEmbeddingCriterion",
    "L1L2Regularizer",
    "L1Regularizer",
    "L2Regularizer",
    "Layer",
    "LayerNormalization",
    "LeakyReLU",
    "LearningRateSchedule",
    "Linear",
    "LinearCrossEntropyCriterion",
    "Log",
    "LogSoftMax",
    "LookupTable",
    "LookupTableSparse",
    "MSECriterion",
    "MarginCriterion",
    "MarginRankingCriterion",
    "Max",
    "Mean",
    "MeanAbsolutePercentageCriterion",
    "MeanSquaredLogarithmicCriterion",
    "Metric",
    "MetricTotals",
    "MultiCriterion",
    "MultiLabelMarginCriterion",
    "MultiLabelSoftMarginCriterion",
    "MultiMarginCriterion",
    "Narrow",
    "NegativeBinomialCriterion",
    "Normalize",
    "Optimizer",
    "PGCriterion",
    "ParallelCriterion",
    "ParallelTable",
    "Parameter",
    "PointwiseCriterion",
    "PoissonCriterion",
    "PoissonNLLCriterion",
    "Precision",
    "PrecisionRecallAUC",
    "Predictions",
    "QuantileCriterion",
    "RMSprop",
    "ReLU",
    "Recall",
    "Recurrent",
    "RepeatOverTime",
    "Reshape",
    "ResizeBilinear",
    "RowGradient",
    "Select",
    "SelectTable",
    "Sequences",
    "Sequential",
    "SequentialSchedule",
    "Sigmoid",
    "SmoothL1Criterion",
    "SmoothL1CriterionWithWeights",
    "SoftDiceCriterion",
    "SoftMarginCriterion",
    "SoftMax",
    "SoftPlus",
    "SoftmaxWithCriterion",
    "SparseLinear",
    "SpatialAdaptiveAveragePooling",
    "SpatialAdaptiveMaxPooling",
    "SpatialAveragePooling",
    "SpatialBatchNormalization",
    "SpatialClassNLLCriterion",
    "SpatialConvolution",
    "SpatialCrossEntropyCriterion",
    "SpatialDilatedMaxPooling",
    "SpatialMaxPooling",
    "SpatialMaxUnpooling",
    "Squeeze",
    "Step",
    "StepLoss",
    "Sum",
    "Tanh",
    "TemporalConvolution",
    "TemporalMaxPooling",
    "TimeDistributed",
    "TimeDistributedCriterion",
    "TimeDistributedMaskCriterion",
    "TokenErrorRate",
    "Top1Accuracy",
    "Top5Accuracy",
    "TopKAccuracy",
    "TorchModule",
    "Totals",
    "TransformerCriterion",
    "Transpose",
    "TripletMarginCriterion",
    "TverskyCriterion",
    "TweedieCriterion",
    "Unsqueeze",
    "UpSampling1D",
    "UpSampling2D",
    "UpSampling3D",
    "VolumetricAdaptiveAveragePooling",
    "VolumetricAdaptiveMaxPooling",
    "VolumetricAveragePooling",
    "VolumetricBatchNormalization",
    "VolumetricConvolution",
    "VolumetricCrossEntropyCriterion",
    "VolumetricDilatedMaxPooling",
    "VolumetricMaxPooling",
    "VolumetricMaxUnpooling",
    "Warmup",
    "as_torch_loss",
    "check_gradient",
    "clip_gradient_norm",
    "get_num_threads",
    "load",
    "set_num_threads",
]

# Every public layer, criterion, metric, optimizer and schedule can be saved and loaded, unless its code is the user's.
_register(globals()[name] for name in __all__ if name not in ("Layer", "TorchModule"))
