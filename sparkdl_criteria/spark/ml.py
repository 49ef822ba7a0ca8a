"""Spark ML stages around `fit`, `predict` and `evaluate`. Saved pipelines name this module."""

import math
from typing import Any

from pyspark.ml import Estimator, Model
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.param import TypeConverters
from pyspark.sql import Column, DataFrame

from sparkdl_criteria.core import remedies
from sparkdl_criteria.core.remedies import Remedy
from sparkdl_criteria.core.sequences import Batch
from sparkdl_criteria.core.tables import leaves
from sparkdl_criteria.criteria.engine.base import Criterion, checked_criterion
from sparkdl_criteria.layers.base import Layer
from sparkdl_criteria.layers.containers import Sequential
from sparkdl_criteria.metrics.base import named
from sparkdl_criteria.metrics.no_loss import NoLoss
from sparkdl_criteria.spark import binary_scores
from sparkdl_criteria.spark._evaluate import evaluate
from sparkdl_criteria.spark._fit import fit
from sparkdl_criteria.spark.cluster.shipping import ship
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.append import NewColumns, append
from sparkdl_criteria.spark.data.chunks import Chunks
from sparkdl_criteria.spark.data.outputs import form_of
from sparkdl_criteria.spark.data.selection import Selection, select
from sparkdl_criteria.spark.data.step_shapes import with_step_shapes
from sparkdl_criteria.spark.ml_files import Held, loading_like
from sparkdl_criteria.spark.ml_invalid import Invalid, SeenIds
from sparkdl_criteria.spark.ml_outputs import OutputMeaning, check_threshold, sequence_decoder
from sparkdl_criteria.spark.ml_params import LossParams, NetworkParams, TrainingParams, getter, names, param, setter
from sparkdl_criteria.training.diagnosis import NOTHING_COUNTS
from sparkdl_criteria.training.samples import Samples

__all__ = ["CriterionEvaluator", "NetworkEstimator", "NetworkModel", "loading_like"]

_SEEN = "seen_ids_"  # Fixed by the file format.
_KEPT = "an unknown or null id gets the mean vector, and any other null or NaN gives null outputs"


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
    threshold : float, optional
        Passed on too.
    handleInvalid : {"error", "skip", "keep"}, default "error"
        Passed on too. With "skip" or "keep", training leaves out the rows that have a null, NaN or an id outside its
        table, and a warning counts them.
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
        check_threshold(self, criterion._binary_kind())
        if (metrics := named("NetworkEstimator", self.getMetric())) and not self.getValidationIndicatorCol():
            raise ValueError("NetworkEstimator: metric is counted on held-out rows; set validationIndicatorCol")
        df = self._without_invalid(columns.checked_frame("NetworkEstimator", "dataset", dataset), model, criterion)
        training, validation = self._split(df)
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
        fitted.history, chosen = run.history, self._selection(training, model)
        fitted._seen_ids = trained, Invalid(trained, chosen, {}).seen_in(_with_weight(training, chosen))
        if isinstance(label := chosen.roles.target, str):
            scores, label_names = fitted._meaning.score_format, None
            if scores and scores.index_base == 0:
                field = columns.find("NetworkEstimator", dataset, "labelCol", label)[1]
                label_names = field.metadata.get("ml_attr", {}).get("vals")
            is_scalar = not chosen.sources[len(leaves(chosen.roles.input))].depth
            fitted._meaning = fitted._meaning._replace(has_one_output=is_scalar, label_names=label_names)
        return fitted

    def _selection(self, df: DataFrame, model: Layer) -> Selection:
        names = self.getFeaturesCol(), self.getLabelCol() or None, self._value("weightCol") or None
        return select("NetworkEstimator", df, model, *names)

    def _without_invalid(self, df: DataFrame, model: Layer, criterion: Criterion) -> DataFrame:
        if (mode := self.getHandleInvalid()) == "error":  # `fit` finds such a row, and names it.
            return df
        invalid = Invalid(model, self._selection(df, model), {}, criterion._nan_is_padding())
        invalid.report("NetworkEstimator", df, mode, "training leaves them out")
        return df.where(~invalid.rows)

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
        `BinaryClassificationEvaluator` needs. For the same reason, the one score of a binary cross entropy becomes
        [-z, z] or [1 - p, p]. A network with several outputs needs a list, and adds only those.
    probabilityCol : str, default "probability"
        The probability of each class, if the criterion defines one.
    predictionCol : str, default "prediction"
        The likeliest label, or the labels that the criterion decodes. Without classes it is the output as an array, or
        as one number if the network ends in one output.
    threshold : float, optional
        For one output and a binary cross entropy: the prediction is then the label, 1 where the probability exceeds
        this and else 0.
    handleInvalid : {"error", "skip", "keep"}, default "error"
        What to do with a row that has a null, NaN, or an id unseen in training. "skip" drops it. "keep" gives a null
        or unseen id the mean of the seen ids' vectors, and a row with another null or NaN null outputs. If this is set,
        `transform` counts such rows at once, and warns or raises. Unset, it is lazy, and refuses only nulls and ids
        outside their table.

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
        self._meaning = OutputMeaning()
        if criterion is not None:
            self._meaning = OutputMeaning.of(checked_criterion("NetworkModel", criterion))
        #: With the network that they belong to, since `setModel` may replace it.
        self._seen_ids: tuple[Layer | None, SeenIds] = None, {}
        self.history: list[dict[str, float]] = []
        self.setParams(model=model, **params)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        df, model = columns.checked_frame("NetworkModel", "dataset", dataset), _network(self)
        df, model, chosen, where = self._handle_invalid(df, model)
        form = form_of("NetworkModel", df if where is None else df.where(where), model, chosen)
        outputs = self._meaning.columns(self, form, df.columns)
        shipped = ship(df, with_step_shapes(df, model, chosen))

        def compute(samples: Samples, chunks: Chunks) -> list[Batch]:
            y = chunks.output(shipped, samples)
            return [output.compute(y) for output in outputs]

        new_names, specs = [output.name for output in outputs], [output.spec for output in outputs]
        new = NewColumns(new_names, specs, compute, keeps_empty=form.keeps_empty)
        scored = append("NetworkModel", df, *chosen, new, where)
        return self._meaning.for_spark_ml(scored, outputs, self.getPredictionCol())

    def _handle_invalid(self, df: DataFrame, model: Layer) -> tuple[DataFrame, Layer, Selection, Column | None]:
        """The rows to keep, the network and its input, and the rows to score if those are not all."""
        chosen = select("NetworkModel", df, model, self.getFeaturesCol())
        if not self.isSet("handleInvalid"):
            return df, model, chosen, None
        invalid, mode = Invalid(model, chosen, self._current_seen_ids()), self.getHandleInvalid()
        if not df.isStreaming:
            invalid.report("NetworkModel", df, mode, "they are dropped" if mode == "skip" else _KEPT)
        elif mode == "error":
            df = invalid.refused("NetworkModel", df)
        if mode == "keep":
            return df, *invalid.with_stand_ins()
        return df.where(~invalid.rows) if mode == "skip" else df, model, chosen, None

    def _current_seen_ids(self) -> SeenIds:
        return self._seen_ids[1] if self._seen_ids[0] is self.getModel() else {}

    def _state(self) -> dict[str, Any]:
        seen = {f"{_SEEN}{number}": Held(bits) for number, bits in self._current_seen_ids().items()}
        return self._meaning.to_state() | {"history": self.history} | seen

    def _restore(self, state: dict[str, Any]) -> None:
        self._meaning, self.history = OutputMeaning.from_state(state), state["history"]
        seen = {int(name.removeprefix(_SEEN)): held.value for name, held in state.items() if name.startswith(_SEEN)}
        self._seen_ids = self.getModel(), seen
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
        columns.checked_frame("CriterionEvaluator", "dataset", dataset)
        metrics, (criterion, scores) = named("CriterionEvaluator", self.getMetric()), self._reading(dataset)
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

    def _reading(self, df: DataFrame) -> tuple[Criterion, Any]:
        """The criterion to evaluate, and the column of its input."""
        criterion, scores, has_metric = self.getCriterion(), self.getPredictionCol(), self.getMetric() is not None
        if not self.isSet("criterion") and (kind := binary_scores.kind_of(df, scores)):
            return binary_scores.CRITERIA[kind](), scores
        if has_metric and not self.isSet("criterion"):
            return NoLoss("CriterionEvaluator", index_base=0), scores
        if not criterion._parameters():
            return criterion, scores
        if (decoder := sequence_decoder(criterion)) is None:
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


def _with_weight(df: DataFrame, chosen: Selection) -> DataFrame:
    """The rows that training does not leave out for their weight of 0."""
    return df if chosen.roles.weight is None else df.where(chosen.sources[-1].column.cast("double") != 0)


def _network(stage: NetworkParams) -> Layer:
    if (model := stage.getModel()) is None:
        raise ValueError(f"{type(stage).__name__}: there is no model; pass model=, such as Linear(4, 3)")
    return model
