"""Spark ML stages around `fit`, `predict` and `evaluate`. Saved pipelines name this module."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pyspark.ml import Estimator, Model
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.core.checks import FLOAT64
from sparkdl_criteria.core.sequences import Batch, values_of
from sparkdl_criteria.core.tables import leaves
from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion
from sparkdl_criteria.criteria.engine.scores import ScoreFormat
from sparkdl_criteria.layers.activations import ReLU, Sigmoid, Tanh
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.branches import Identity
from sparkdl_criteria.layers.containers import Sequential
from sparkdl_criteria.layers.dropout import Dropout
from sparkdl_criteria.layers.linear import Linear
from sparkdl_criteria.spark._evaluate import evaluate
from sparkdl_criteria.spark._fit import fit
from sparkdl_criteria.spark.cluster.shipping import ship
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.append import NewColumns, append
from sparkdl_criteria.spark.data.chunks import Chunks
from sparkdl_criteria.spark.data.outputs import OutputForm, form_of
from sparkdl_criteria.spark.ml_files import loading_like
from sparkdl_criteria.spark.ml_params import LossParams, NetworkParams, TrainingParams, getter, names, param, setter
from sparkdl_criteria.training.diagnosis import NOTHING_COUNTS
from sparkdl_criteria.training.samples import Samples

__all__ = ["CriterionEvaluator", "NetworkEstimator", "NetworkModel", "loading_like"]


class NetworkEstimator(Estimator, NetworkParams, LossParams, TrainingParams):
    """A Spark ML estimator that trains a copy of a network with `fit`, and returns a `NetworkModel`.

    Every argument is a Param, with the usual `get` and `set` methods, and may be tuned in a grid.

    Parameters
    ----------
    model : Layer or torch.nn.Module
        The network, with the weights to start from.
    criterion : Criterion, optional
        The loss. By default `CrossEntropyCriterion(index_base=0)`, for labels from `StringIndexer`. A criterion that
        you pass counts labels from 1 unless it has `index_base=0` too. If it holds the last layer, as
        `LinearCrossEntropyCriterion` does, that layer becomes part of the fitted model.
    **params : dict
        Any of the Params below.

    Other Parameters
    ----------------
    featuresCol : str or list of str, default "features"
        The network's input. A network that takes a table takes a list of columns.
    labelCol : str or list of str, default "label"
        The target, or "" for a criterion without one.
    weightCol : str, optional
        A weight for each row.
    validationIndicatorCol : str, optional
        A boolean column. Rows in which it is true are held out for validation.
    rawPredictionCol, probabilityCol, predictionCol : str
        Passed on to the `NetworkModel`.
    optimizer : Optimizer, default Adam()
        How the weights are updated.
    learningRate : float, optional
        Replaces the optimizer's learning rate.
    batchSize, epochs, numWorkers, seed, patience : int
        As `batch_size`, `epochs`, `num_workers`, `seed` and `patience` of `fit`, with the same defaults.
    minWorkers, virtualWorkers : int, optional
        As `min_workers` and `virtual_workers`.
    minDelta, maxGradNorm, startTimeout : float
        As `min_delta`, `max_grad_norm` and `start_timeout`.
    keepBest, progress : bool
        As `keep_best` and `progress`.
    checkpointDir, tensorboardDir : str, optional
        As `checkpoint_dir` and `tensorboard_dir`.

    Examples
    --------
    >>> from sparkdl_criteria.spark import NetworkEstimator
    >>> df = spark.createDataFrame([([-1.0], 0), ([1.0], 1)], ["features", "label"])
    >>> estimator = NetworkEstimator(sdc.Linear(1, 2).reset(seed=0), learningRate=0.5, epochs=10, progress=False)
    >>> [row.prediction for row in estimator.fit(df).transform(df).collect()]
    [0.0, 1.0]
    """

    def __init__(self, model: Layer | None = None, criterion: Criterion | None = None, **params: object) -> None:
        super().__init__()
        self.setParams(model=model, criterion=criterion, **params)

    def _fit(self, dataset: DataFrame) -> "NetworkModel":
        model, criterion, optimizer = _network(self), self.getCriterion(), self.getOptimizer()._fresh()
        if (rate := self.getLearningRate()) is not None:
            optimizer.learning_rate = optimizer._checked("learning_rate", rate)
        if criterion._parameters():
            _output_layer(criterion)  # If this raises, it should do so before the training.
        training, validation = self._split(columns.checked_frame("NetworkEstimator", "dataset", dataset))
        run = fit(
            training,
            model,
            criterion,
            self.getFeaturesCol(),
            self.getLabelCol() or None,
            optimizer,
            self.getBatchSize(),
            self.getEpochs(),
            self.getNumWorkers(),
            self.getSeed(),
            validation,
            self.getCheckpointDir() or None,
            weight_col=self._value("weightCol") or None,
            max_grad_norm=self.getMaxGradNorm(),
            patience=self.getPatience(),
            min_delta=self.getMinDelta(),
            keep_best=self.getKeepBest(),
            progress=self.getProgress(),
            tensorboard_dir=self.getTensorboardDir() or None,
            min_workers=self.getMinWorkers(),
            virtual_workers=self.getVirtualWorkers(),
            start_timeout=self.getStartTimeout(),
        )
        trained = run.model
        if criterion._parameters():
            trained = Sequential().add(trained).add(_output_layer(run.criterion)).evaluate()
        fitted = self._copyValues(NetworkModel(criterion=criterion)).setModel(trained)
        fitted.history = run.history
        if (
            fitted._score_format
            and fitted._score_format.index_base == 0
            and isinstance(label := self.getLabelCol(), str)
        ):
            attribute = columns.find("NetworkEstimator", dataset, "labelCol", label)[1].metadata.get("ml_attr", {})
            fitted._label_names = attribute.get("vals")
        return fitted

    def _split(self, df: DataFrame) -> tuple[DataFrame, DataFrame | None]:
        if not (name := self.getValidationIndicatorCol()):
            return df, None
        chosen = columns.key("NetworkEstimator", df, "validationIndicatorCol", name)
        if df.select(chosen).dtypes[0][1] != "boolean" or not df.where(chosen.isNull()).isEmpty():
            raise ValueError(
                f"NetworkEstimator: validationIndicatorCol {name!r} is not true or false in every row; "
                "cast it to boolean and fill its nulls"
            )
        return df.where(~chosen), df.where(chosen)


class NetworkModel(Model, NetworkParams):
    """A Spark ML model that adds a network's output, and the predictions that follow from it, as columns.

    `NetworkEstimator.fit` returns one. Create one yourself for a network that was trained elsewhere.

    Parameters
    ----------
    model : Layer or torch.nn.Module
        The trained network.
    criterion : Criterion, optional
        The loss that the network was trained with. It tells whether the output is a score for each class, and of which
        sort. It is not a Param, and is not kept.
    **params : dict
        Any of the Params below. An output column whose name is "" is left out.

    Other Parameters
    ----------------
    featuresCol : str or list of str, default "features"
        The network's input. A network that takes a table takes a list of columns.
    rawPredictionCol : str or list of str, default "rawPrediction"
        The network's output, as a Spark ML vector if it is flat. Two logits are shifted to -m and m, as
        `BinaryClassificationEvaluator` needs. A network with several outputs needs a list, and adds only those.
    probabilityCol : str, default "probability"
        The probability of each class, if the criterion defines one.
    predictionCol : str, default "prediction"
        The likeliest label. Without classes it is the output as an array, or as one number if the network ends in
        one output.

    Attributes
    ----------
    history : list of dict
        The record of each epoch, as from `fit`.

    Examples
    --------
    >>> from sparkdl_criteria.spark import NetworkModel
    >>> network = sdc.Linear(1, 2, init_weight=[[-1], [1]], init_bias=[0, 0])
    >>> model = NetworkModel(network, sdc.CrossEntropyCriterion(index_base=0))
    >>> row = model.transform(spark.createDataFrame([([0.5],)], ["features"])).first()
    >>> row.rawPrediction, row.probability, row.prediction
    (DenseVector([-0.5, 0.5]), DenseVector([0.2689, 0.7311]), 1.0)
    """

    def __init__(self, model: Layer | None = None, criterion: Criterion | None = None, **params: object) -> None:
        super().__init__()
        self._score_format = None if criterion is None else checked_criterion("NetworkModel", criterion)._score_format()
        self._label_names: list[str] | None = None
        self.history: list[dict[str, float]] = []
        self.setParams(model=model, **params)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        df, model = columns.checked_frame("NetworkModel", "dataset", dataset), _network(self)
        roles, sources = columns.select_roles("NetworkModel", df, self.getFeaturesCol(), None, None)
        form = form_of("NetworkModel", df, model, roles, sources)
        outputs = [output for output in self._outputs(form) if output.name]
        new_names = [output.name for output in outputs]
        if taken := [name for name in new_names if name.lower() in map(str.lower, df.columns)]:
            raise ValueError(
                f"NetworkModel: there is already a column {taken[0]!r}; drop it, or change rawPredictionCol, "
                "probabilityCol or predictionCol"
            )

        shipped = ship(df, model)

        def compute(samples: Samples, chunks: Chunks) -> list[Batch]:
            y = chunks.output(shipped, samples)
            return [output.compute(y) for output in outputs]

        new = NewColumns(new_names, [output.spec for output in outputs], compute, keeps_empty=form.keeps_empty)
        vectors = [output.name for output in outputs if output.spec.rank == 2 and output.is_vector]
        scored = append("NetworkModel", df, roles, sources, new)
        if self._label_names and (name := self.getPredictionCol()):  # For IndexToString.
            nominal = {"ml_attr": {"type": "nominal", "vals": self._label_names}}
            scored = scored.withColumn(name, sql.col(columns.quoted(name)).alias(name, metadata=nominal))
        return scored.withColumns({name: array_to_vector(sql.col(columns.quoted(name))) for name in vectors})

    def _outputs(self, form: OutputForm) -> list["_Output"]:
        specs, raw, score_format = form.specs, self.getRawPredictionCol(), self._score_format
        if len(leaves(raw)) != len(leaves(specs)):
            raise ValueError(
                f"NetworkModel: rawPredictionCol is {raw!r}, expected a name for each of the network's "
                f"{len(leaves(specs))} outputs"
            )
        outputs = [
            _Output(name, spec, lambda y, k=k: leaves(y)[k], True)
            for k, (name, spec) in enumerate(zip(leaves(raw), leaves(specs), strict=True))
        ]
        if isinstance(specs, list):
            return outputs
        if score_format is None:
            if specs.rank == 2 and (form.width or _last_size(_network(self))) == 1:
                return [*outputs, _Output(self.getPredictionCol(), ArraySpec(1, FLOAT64), _only_number, False)]
            return [*outputs, _Output(self.getPredictionCol(), ArraySpec(specs.rank, FLOAT64), lambda y: y, False)]
        outputs[0] = outputs[0]._replace(compute=score_format.centred)
        if score_format.scores != "margins":
            outputs.append(
                _Output(self.getProbabilityCol(), ArraySpec(specs.rank, FLOAT64), score_format.probabilities, True)
            )
        labels = ArraySpec(score_format.label_rank(specs.rank), FLOAT64)
        return [*outputs, _Output(self.getPredictionCol(), labels, score_format.labels, False)]

    def _state(self) -> dict[str, Any]:
        return {
            "reading": self._score_format and self._score_format._asdict(),
            "history": self.history,
            "labels": self._label_names,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._score_format, self.history = state["reading"] and ScoreFormat(**state["reading"]), state["history"]
        self._label_names = state.get("labels")
        if self.isSet("model"):
            self.getModel().evaluate()


class CriterionEvaluator(Evaluator, LossParams):
    """A Spark ML evaluator whose metric is the loss that `evaluate` gives. Lower is better.

    Parameters
    ----------
    criterion : Criterion, optional
        The loss, which must have no weights to train. By default `CrossEntropyCriterion(index_base=0)`.
    **params : dict
        Any of the Params below.

    Other Parameters
    ----------------
    predictionCol : str or list of str, default "rawPrediction"
        The criterion's input. A criterion that takes a table takes a list of columns.
    labelCol : str or list of str, default "label"
        The target, or "" for a criterion without one.
    weightCol : str, optional
        A weight for each row.

    Examples
    --------
    >>> from sparkdl_criteria.spark import CriterionEvaluator
    >>> df = spark.createDataFrame([(1.0, 1.0), (3.0, 1.0)], ["prediction", "label"])
    >>> CriterionEvaluator(sdc.MSECriterion(), predictionCol="prediction").evaluate(df)
    2.0
    """

    predictionCol = param("predictionCol", "the criterion's input column, or a list of them for a table", names)
    getPredictionCol, setPredictionCol = getter("predictionCol"), setter("predictionCol")

    def __init__(self, criterion: Criterion | None = None, **params: object) -> None:
        super().__init__()
        self._setDefault(predictionCol="rawPrediction")
        self.setParams(criterion=criterion, **params)

    def isLargerBetter(self) -> bool:
        """False, since this is a loss."""
        return False

    def _evaluate(self, dataset: DataFrame) -> float:
        if (criterion := self.getCriterion())._parameters():
            raise ValueError(
                "CriterionEvaluator: the criterion holds a last layer, which a NetworkModel has already applied; "
                "use CrossEntropyCriterion in the place of LinearCrossEntropyCriterion"
            )
        roles = self.getPredictionCol(), self.getLabelCol() or None, self._value("weightCol") or None
        # A loss of 0 would be the best in a CrossValidator.
        if not (result := evaluate(dataset, criterion, *roles)).rows:
            raise ValueError("CriterionEvaluator: the DataFrame has no rows; check its filters, or use fewer folds")
        if result.totals._counts_nothing():
            raise ValueError(f"CriterionEvaluator: no target counts, so there is no loss; {NOTHING_COUNTS}")
        return result.loss


def _output_layer(criterion: Criterion) -> Layer:
    """The layer that carries the weights of a criterion into the fitted model."""
    layer = criterion._only_decoder("NetworkEstimator")._output_layer()
    if layer is None:
        raise ValueError(
            f"NetworkEstimator: the weights of this {criterion._name} cannot become a layer of the fitted model; "
            "use fit, and predict with criterion="
        )
    return layer


class _Output(NamedTuple):
    """A new column, and how to compute it from the network's output."""

    name: str
    spec: ArraySpec
    compute: Callable[..., Batch]
    #: Whether a flat array becomes a Spark ML vector.
    is_vector: bool


def _network(stage: NetworkParams) -> Layer:
    if (model := stage.getModel()) is None:
        raise ValueError(f"{type(stage).__name__}: there is no model; pass model=, such as Linear(4, 3)")
    return model


def _last_size(model: Layer) -> int | None:
    """The width of the output, if a `Linear` layer decides it. Spark must know a column's type before any row."""
    for layer in reversed(model.layers if isinstance(model, Sequential) else [model]):
        if isinstance(layer, Sequential):
            return _last_size(layer)
        if not isinstance(layer, Sigmoid | Tanh | ReLU | Dropout | Identity):
            return layer.output_size if isinstance(layer, Linear) else None
    return None


def _only_number(y: Batch) -> Batch:
    return values_of(y).reshape(len(y))
