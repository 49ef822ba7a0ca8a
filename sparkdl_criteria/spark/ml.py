"""Spark ML stages around `fit`, `predict` and `evaluate`. Saved pipelines name this module."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from pyspark.ml import Estimator, Model
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.functions import array_to_vector
from pyspark.ml.param import TypeConverters
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.core import remedies
from sparkdl_criteria.core.checks import FLOAT64
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.sequences import Batch, values_of
from sparkdl_criteria.core.tables import leaves, map_arrays
from sparkdl_criteria.criteria.engine.base import Criterion, Decoder, checked_criterion
from sparkdl_criteria.criteria.engine.scores import ScoreFormat
from sparkdl_criteria.layers.activations import ReLU, Sigmoid, Tanh
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.branches import Identity
from sparkdl_criteria.layers.containers import Sequential
from sparkdl_criteria.layers.dropout import Dropout
from sparkdl_criteria.layers.linear import Linear
from sparkdl_criteria.metrics.base import named
from sparkdl_criteria.metrics.no_loss import NoLoss
from sparkdl_criteria.spark._evaluate import evaluate
from sparkdl_criteria.spark._fit import fit
from sparkdl_criteria.spark.cluster.shipping import ship
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.append import NewColumns, append
from sparkdl_criteria.spark.data.chunks import Chunks
from sparkdl_criteria.spark.data.outputs import OutputForm, form_of
from sparkdl_criteria.spark.ml_files import Held, loading_like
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
        `LinearCrossEntropyCriterion` does, that layer becomes part of the fitted model. One that decodes sequences,
        as `CRFCriterion` does, stays with the fitted model and makes its predictions.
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
    metric : Metric, optional
        Counted on those rows after each epoch. `patience` and `keepBest` then go by it, and not by the loss.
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
            criterion._only_decoder("NetworkEstimator")  # If this raises, it should do so before the training.
        if (metrics := named("NetworkEstimator", self.getMetric())) and not self.getValidationIndicatorCol():
            raise ValueError("NetworkEstimator: metric is counted on held-out rows; set validationIndicatorCol")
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
            metrics=metrics,
            monitor=next(iter(metrics), None),
        )
        trained = run.model
        if criterion._parameters() and (layer := run.criterion._only_decoder("NetworkEstimator")._output_layer()):
            trained = Sequential().add(trained).add(layer).evaluate()
        fitted = self._copyValues(NetworkModel(criterion=run.criterion)).setModel(trained)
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
        sort. It is not a Param, and is kept only if it decodes sequences, as `CRFCriterion` and `CTCCriterion` do.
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
        The likeliest label, or the labels that the criterion decodes. Without classes it is the output as an array, or
        as one number if the network ends in one output.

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
        self._decoder = None if criterion is None else copy.deepcopy(_sequence_decoder(criterion))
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
        if (decoder := self._decoder) is not None:

            def decode(y: Batch) -> Batch:
                return map_arrays(lambda labels: labels.astype(FLOAT64), decoder.decode(y))

            return [
                *outputs,
                _Output(self.getPredictionCol(), ArraySpec(max(specs.rank - 1, 1), FLOAT64), decode, False),
            ]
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
        } | ({} if self._decoder is None else {"decoder": Held(self._decoder)})

    def _restore(self, state: dict[str, Any]) -> None:
        self._score_format, self.history = state["reading"] and ScoreFormat(**state["reading"]), state["history"]
        self._label_names = state.get("labels")
        self._decoder = state["decoder"].value if "decoder" in state else None
        if self.isSet("model"):
            self.getModel().evaluate()


class CriterionEvaluator(Evaluator, LossParams):
    """A Spark ML evaluator that gives the loss of `evaluate`, or one of its metrics.

    Parameters
    ----------
    criterion : Criterion, optional
        The loss, by default `CrossEntropyCriterion(index_base=0)`. It has weights of its own only if it is a
        `CRFCriterion` beside a `metric`, which then reads the labels that the fitted model has decoded.
    **params : dict
        Any of the Params below.

    Other Parameters
    ----------------
    metric : Metric, optional
        What to give in place of the loss. It reads the columns as the criterion does. If none is set, it reads them by
        their shapes, with labels from 0.
    predictionCol : str or list of str, default "rawPrediction"
        The criterion's input, or for a CRF by default "prediction". A criterion that takes a table takes a list.
    labelCol : str or list of str, default "label"
        The target, or "" for a criterion without one.
    weightCol : str, optional
        A weight for each row.
    batchSize : int, optional
        For a criterion that compares the rows of a batch, as `InfoNCECriterion` does.

    Examples
    --------
    >>> from sparkdl_criteria.spark import CriterionEvaluator
    >>> df = spark.createDataFrame([(1.0, 1.0), (3.0, 1.0)], ["prediction", "label"])
    >>> CriterionEvaluator(sdc.MSECriterion(), predictionCol="prediction").evaluate(df)
    2.0
    >>> CriterionEvaluator(metric=sdc.MAE(), predictionCol="prediction").evaluate(df)
    1.0
    """

    predictionCol = param("predictionCol", "the criterion's input column, or a list of them for a table", names)
    batchSize = param("batchSize", "rows of a batch, for a criterion that compares them", TypeConverters.toInt)
    getPredictionCol, setPredictionCol = getter("predictionCol"), setter("predictionCol")
    getBatchSize, setBatchSize = getter("batchSize"), setter("batchSize")

    def __init__(self, criterion: Criterion | None = None, **params: object) -> None:
        super().__init__()
        self._setDefault(predictionCol="rawPrediction")
        self.setParams(criterion=criterion, **params)

    def isLargerBetter(self) -> bool:
        """False for a loss, and otherwise what the metric says."""
        return bool((metric := self.getMetric()) and metric.higher_is_better)

    def _evaluate(self, dataset: DataFrame) -> float:
        metrics, (criterion, scores) = named("CriterionEvaluator", self.getMetric()), self._reading()
        if any(metric.higher_is_better is None for metric in metrics.values()):
            raise ValueError(f"CriterionEvaluator: {self.getMetric()!r:.60} is not one number; use evaluate for it")
        roles = scores, self.getLabelCol() or None, self._value("weightCol") or None
        wording = {Remedy.INDEX_BASE: "set a criterion with index_base={}", Remedy.BATCH_SIZE: "set batchSize"}
        with remedies.worded(wording):
            result = evaluate(dataset, criterion, *roles, metrics=metrics, batch_size=self.getBatchSize())
        # A CrossValidator would take a loss of 0 for the best, and NaN too.
        if not result.rows:
            raise ValueError("CriterionEvaluator: the DataFrame has no rows; check its filters, or use fewer folds")
        for value in result.metrics.values():
            if math.isnan(value):
                raise ValueError(
                    f"CriterionEvaluator: {self.getMetric()!r:.60} has no value, since a score is NaN or the rows lack "
                    "what it needs, such as both classes for AUC; check the scores, or use fewer folds"
                )
            return float(value)
        if result.totals._counts_nothing():
            raise ValueError(f"CriterionEvaluator: no target counts, so there is no loss; {NOTHING_COUNTS}")
        return result.loss

    def _reading(self) -> tuple[Criterion, Any]:
        """The criterion to evaluate, and the column of its input."""
        criterion, scores, has_metric = self.getCriterion(), self.getPredictionCol(), self.getMetric() is not None
        if has_metric and not self.isSet("criterion"):
            return NoLoss("CriterionEvaluator", index_base=0), scores
        if not criterion._parameters():
            return criterion, scores
        if (decoder := _sequence_decoder(criterion)) is None:
            raise ValueError(
                "CriterionEvaluator: the criterion holds a last layer, which a NetworkModel has already applied; "
                "use CrossEntropyCriterion in the place of LinearCrossEntropyCriterion"
            )
        if not has_metric:
            raise ValueError(
                f"CriterionEvaluator: the loss of a {decoder._name} needs its trained weights, which are in the fitted "
                "model; pass a metric, such as metric=EntityF1(tags), to judge the labels that the model decodes"
            )
        base, padding = getattr(decoder, "index_base", 1), getattr(decoder, "padding_value", None)
        reading = NoLoss("CriterionEvaluator", base, base - 1 if padding is None else padding)
        return reading, scores if self.isSet("predictionCol") else "prediction"


def _sequence_decoder(criterion: Criterion) -> Decoder | None:
    """The one member that decodes and cannot become a layer of the model, if there is one."""
    found = [member for member in criterion._members() if isinstance(member, Decoder) and not member._output_layer()]
    return found[0] if len(found) == 1 else None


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
