"""The Params of the Spark ML stages."""

from collections.abc import Callable
from typing import Any, TypeVar

from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import HasWeightCol

from sparkdl_criteria.criteria.classification import CrossEntropyCriterion
from sparkdl_criteria.criteria.engine.base import Criterion
from sparkdl_criteria.layers.base import Layer, as_layer
from sparkdl_criteria.metrics.base import Metric
from sparkdl_criteria.spark.data.columns import Names
from sparkdl_criteria.spark.ml_files import Held, Storable
from sparkdl_criteria.spark.ml_invalid import MODES
from sparkdl_criteria.training.optimizers import Adam, Optimizer

AnyStage = TypeVar("AnyStage", bound="Stage")


def param(name: str, doc: str, convert: Callable[[object], object]) -> "Param[Any]":
    """A Param for the body of a class."""
    return Param(Params._dummy(), name, doc, convert)


def holding(cls: type, example: str) -> Callable[[object], Held]:
    """The type converter of a Param whose value is an object of this package."""

    def convert(value: object) -> Held:
        value = value.value if isinstance(value, Held) else value
        if not isinstance(value := as_layer(value) or value, cls):
            raise TypeError(f"{value!r:.60} is no {cls.__name__}; pass an instance such as {example}")
        return Held(value)

    return convert


def names(value: object) -> Names:
    """The type converter for a column's name, or a list of them that stands for a table."""
    return list(map(names, value)) if isinstance(value, list | tuple) else TypeConverters.toString(value)


def _invalid_mode(value: object) -> str:
    if not (isinstance(value, str) and value.lower() in MODES):
        raise TypeError(f"it is {value!r:.60}, expected 'error', 'skip' or 'keep'")
    return value.lower()


def _probability(value: object) -> float:
    if not 0 <= (number := TypeConverters.toFloat(value)) <= 1:
        raise TypeError(f"it is {value!r:.60}, expected a probability in [0, 1]")
    return number


class Stage(Storable):
    """The base of the three stages. Getters unwrap `Held`, and give None for a Param without a value."""

    def getOrDefault(self, param: "str | Param[Any]") -> Any:
        """The value of a Param, or else its default.

        Parameters
        ----------
        param : str or Param
        """
        value = super().getOrDefault(param)
        return value.value if isinstance(value, Held) else value

    def setParams(self: AnyStage, **params: object) -> AnyStage:
        """Set Params, and return the stage.

        Parameters
        ----------
        **params : dict
            Values by the names of their Params. None clears a Param.
        """
        for name, value in params.items():
            if not isinstance(getattr(type(self), name, None), Param):
                known = ", ".join(param.name for param in self.params)
                raise TypeError(f"{type(self).__name__}: there is no Param {name!r}, expected one of {known}")
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._set(**{name: value})
        return self

    def _value(self, name: str) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None


def getter(name: str) -> Callable[[Stage], Any]:
    """The `get` method of a Param."""

    def method(self: Stage) -> Any:
        return self._value(name)

    method.__doc__ = f"The value of the Param `{name}`, or else its default, or else None."
    return method


def setter(name: str) -> Callable[[AnyStage, object], AnyStage]:
    """The `set` method of a Param."""

    def method(self: AnyStage, value: object) -> AnyStage:
        return self.setParams(**{name: value})

    method.__doc__ = f"""Set the Param `{name}`, and return the stage.

    Parameters
    ----------
    value : object
        The new value. None clears the Param.
    """
    return method


class NetworkParams(Stage):
    """Shared by the estimator and its model."""

    model = param("model", "the network, a layer such as Sequential()", holding(Layer, "Linear(4, 3)"))
    featuresCol = param("featuresCol", "input column, or a list of them for a network that takes a table", names)
    rawPredictionCol = param("rawPredictionCol", "column for the network's output, or '' for none", names)
    probabilityCol = param(
        "probabilityCol", "column for the probabilities of classes, or '' for none", TypeConverters.toString
    )
    predictionCol = param(
        "predictionCol",
        "column for the likeliest label, or without classes the output as numbers, or '' for none",
        TypeConverters.toString,
    )
    threshold = param(
        "threshold", "makes the prediction of a binary network 1 above this probability, and else 0", _probability
    )
    handleInvalid = param(
        "handleInvalid", "what to do with nulls and with ids unseen in training: error, skip or keep", _invalid_mode
    )

    getThreshold, setThreshold = getter("threshold"), setter("threshold")
    getHandleInvalid, setHandleInvalid = getter("handleInvalid"), setter("handleInvalid")
    getModel, setModel = getter("model"), setter("model")
    getFeaturesCol, setFeaturesCol = getter("featuresCol"), setter("featuresCol")
    getRawPredictionCol, setRawPredictionCol = getter("rawPredictionCol"), setter("rawPredictionCol")
    getProbabilityCol, setProbabilityCol = getter("probabilityCol"), setter("probabilityCol")
    getPredictionCol, setPredictionCol = getter("predictionCol"), setter("predictionCol")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(
            featuresCol="features",
            rawPredictionCol="rawPrediction",
            probabilityCol="probability",
            predictionCol="prediction",
            handleInvalid="error",
        )


class LossParams(Stage, HasWeightCol):
    """Shared by the estimator and the evaluator."""

    criterion = param(
        "criterion",
        "the loss; by default CrossEntropyCriterion(index_base=0), for labels from StringIndexer",
        holding(Criterion, "MSECriterion()"),
    )
    labelCol = param("labelCol", "target column, a list of them for a table, or '' for a criterion without", names)
    metric = param("metric", "what judges a model in place of the loss", holding(Metric, "AUC()"))

    getCriterion, setCriterion = getter("criterion"), setter("criterion")
    getLabelCol, setLabelCol = getter("labelCol"), setter("labelCol")
    getMetric, setMetric = getter("metric"), setter("metric")
    setWeightCol = setter("weightCol")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(labelCol="label", criterion=CrossEntropyCriterion(index_base=0))


class TrainingParams(Stage):
    """The arguments of `fit`."""

    optimizer = param("optimizer", "how the weights are updated", holding(Optimizer, "Adam(0.01)"))
    learningRate = param("learningRate", "replaces the optimizer's learning rate", TypeConverters.toFloat)
    batchSize = param("batchSize", "rows per step, over all workers", TypeConverters.toInt)
    epochs = param("epochs", "passes over the rows", TypeConverters.toInt)
    numWorkers = param("numWorkers", "Spark tasks that train together", TypeConverters.toInt)
    minWorkers = param("minWorkers", "the fewest workers to go on with; by default all", TypeConverters.toInt)
    virtualWorkers = param(
        "virtualWorkers", "gives the same bits for any numWorkers up to this many", TypeConverters.toInt
    )
    startTimeout = param("startTimeout", "seconds to wait for the workers' task slots", TypeConverters.toFloat)
    seed = param("seed", "fixes the batches and dropout; the first weights are the model's", TypeConverters.toInt)
    validationIndicatorCol = param(
        "validationIndicatorCol", "boolean column; true marks a row for validation", TypeConverters.toString
    )
    patience = param(
        "patience", "stop after so many epochs without a better validation loss or metric", TypeConverters.toInt
    )
    minDelta = param("minDelta", "a smaller gain in validation does not count", TypeConverters.toFloat)
    keepBest = param("keepBest", "return the weights of the best epoch; on with patience", TypeConverters.toBoolean)
    maxGradNorm = param("maxGradNorm", "clips the norm of each step's gradient", TypeConverters.toFloat)
    checkpointDir = param("checkpointDir", "path or URI from which the same fit continues", TypeConverters.toString)
    tensorboardDir = param("tensorboardDir", "folder on the driver for TensorBoard logs", TypeConverters.toString)
    progress = param("progress", "whether to show progress on standard error", TypeConverters.toBoolean)

    getOptimizer, setOptimizer = getter("optimizer"), setter("optimizer")
    getLearningRate, setLearningRate = getter("learningRate"), setter("learningRate")
    getBatchSize, setBatchSize = getter("batchSize"), setter("batchSize")
    getEpochs, setEpochs = getter("epochs"), setter("epochs")
    getNumWorkers, setNumWorkers = getter("numWorkers"), setter("numWorkers")
    getMinWorkers, setMinWorkers = getter("minWorkers"), setter("minWorkers")
    getVirtualWorkers, setVirtualWorkers = getter("virtualWorkers"), setter("virtualWorkers")
    getStartTimeout, setStartTimeout = getter("startTimeout"), setter("startTimeout")
    getSeed, setSeed = getter("seed"), setter("seed")
    getValidationIndicatorCol = getter("validationIndicatorCol")
    setValidationIndicatorCol = setter("validationIndicatorCol")
    getPatience, setPatience = getter("patience"), setter("patience")
    getMinDelta, setMinDelta = getter("minDelta"), setter("minDelta")
    getKeepBest, setKeepBest = getter("keepBest"), setter("keepBest")
    getMaxGradNorm, setMaxGradNorm = getter("maxGradNorm"), setter("maxGradNorm")
    getCheckpointDir, setCheckpointDir = getter("checkpointDir"), setter("checkpointDir")
    getTensorboardDir, setTensorboardDir = getter("tensorboardDir"), setter("tensorboardDir")
    getProgress, setProgress = getter("progress"), setter("progress")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(optimizer=Adam(), batchSize=128, epochs=4, numWorkers=1, seed=0, minDelta=0.0, progress=True)
