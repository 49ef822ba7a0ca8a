"""Spark ML stages around `fit`, `predict` and `evaluate`. Saved pipelines name this module."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from pyspark.ml import Estimator, Model
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.core.checks import FLOAT64
from sparkdl_criteria.core.sequences import values_of
from sparkdl_criteria.core.tables import leaves
from sparkdl_criteria.criteria.engine.base import checked_criterion
from sparkdl_criteria.layers.base import ArraySpec
from sparkdl_criteria.spark._evaluate import evaluate
from sparkdl_criteria.spark._fit import fit
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.data.append import NewColumns, append
from sparkdl_criteria.spark.ml_params import LossParams, NetworkParams, TrainingParams, getter, names, param, setter
from sparkdl_criteria.spark.predictions import Reading
from sparkdl_criteria.training.diagnosis import NOTHING_COUNTS
from sparkdl_criteria.training.loop import SCORING
from sparkdl_criteria.training.samples import Samples

__all__ = ["CriterionEvaluator", "NetworkEstimator", "NetworkModel"]


class NetworkEstimator(Estimator, NetworkParams, LossParams, TrainingParams):
    """Trains a copy of `model` under `criterion`. All other Params are keywords; `explainParams()` lists them."""

    def __init__(self, model: sdc.Layer | None = None, criterion: sdc.Criterion | None = None, **params: Any) -> None:
        super().__init__()
        self.setParams(model=model, criterion=criterion, **params)

    def _fit(self, dataset: DataFrame) -> "NetworkModel":
        model, criterion, optimizer = _network(self), self.getCriterion(), self.getOptimizer()._fresh()
        if (rate := self.getLearningRate()) is not None:
            optimizer.learning_rate = optimizer._checked("learning_rate", rate)
        if criterion._parameters():
            _output_layer(criterion)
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
        )
        trained = run.model
        if criterion._parameters():
            trained = sdc.Sequential().add(trained).add(_output_layer(run.criterion)).evaluate()
        fitted = self._copyValues(NetworkModel(criterion=criterion)).setModel(trained)
        fitted.history = run.history
        if fitted._reading and fitted._reading.index_base == 0 and isinstance(label := self.getLabelCol(), str):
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
    """Adds a network's output as `rawPrediction`, and what follows from it as `prediction` and `probability`.

    `criterion` is what the network was trained under. It tells whether the output scores classes, and is not kept.
    """

    def __init__(self, model: sdc.Layer | None = None, criterion: sdc.Criterion | None = None, **params: Any) -> None:
        super().__init__()
        self._reading = None if criterion is None else Reading.of(checked_criterion("NetworkModel", criterion))
        self._label_names: list[str] | None = None
        #: The record of each epoch, as from `fit`.
        self.history: list[dict[str, float]] = []
        self.setParams(model=model, **params)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        df, model = columns.checked_frame("NetworkModel", "dataset", dataset), copy.deepcopy(_network(self)).evaluate()
        roles, sources = columns.select_roles("NetworkModel", df, self.getFeaturesCol(), None, None)
        outputs = [own for own in self._outputs(model._output_spec(columns.input_specs(roles, sources))) if own.name]
        if taken := [own.name for own in outputs if own.name.lower() in map(str.lower, df.columns)]:
            raise ValueError(
                f"NetworkModel: there is already a column {taken[0]!r}; drop it, or change rawPredictionCol, "
                "probabilityCol or predictionCol"
            )

        def compute(samples: Samples) -> list[Any]:
            y = model._call(samples.input, SCORING)[0]
            return [own.compute(y) for own in outputs]

        new = NewColumns(
            [own.name for own in outputs], [own.kind for own in outputs], compute, keeps_empty=not model._pools_steps
        )
        vectors = [own.name for own in outputs if own.kind.rank == 2 and own.is_vector]
        scored = append("NetworkModel", df, roles, sources, new)
        if self._label_names and (name := self.getPredictionCol()):  # For IndexToString.
            nominal = {"ml_attr": {"type": "nominal", "vals": self._label_names}}
            scored = scored.withColumn(name, sql.col(columns.quoted(name)).alias(name, metadata=nominal))
        return scored.withColumns({name: array_to_vector(sql.col(columns.quoted(name))) for name in vectors})

    def _outputs(self, kinds: Any) -> list["_Output"]:
        raw, reading = self.getRawPredictionCol(), self._reading
        if len(leaves(raw)) != len(leaves(kinds)):
            raise ValueError(
                f"NetworkModel: rawPredictionCol is {raw!r}, expected a name for each of the network's "
                f"{len(leaves(kinds))} outputs"
            )
        outputs = [
            _Output(name, kind, lambda y, k=k: leaves(y)[k], True)
            for k, (name, kind) in enumerate(zip(leaves(raw), leaves(kinds), strict=True))
        ]
        if isinstance(kinds, list):
            return outputs
        if reading is None:
            if kinds.rank == 2 and _last_size(_network(self)) == 1:
                return [*outputs, _Output(self.getPredictionCol(), ArraySpec(1, FLOAT64), _only_number, False)]
            return [*outputs, _Output(self.getPredictionCol(), ArraySpec(kinds.rank, FLOAT64), lambda y: y, False)]
        outputs[0] = outputs[0]._replace(compute=reading.centred)
        if reading.scores != "margins":
            outputs.append(
                _Output(self.getProbabilityCol(), ArraySpec(kinds.rank, FLOAT64), reading.probabilities, True)
            )
        labels = ArraySpec(reading.label_rank(kinds.rank), FLOAT64)
        return [*outputs, _Output(self.getPredictionCol(), labels, reading.labels, False)]

    def _state(self) -> dict[str, Any]:
        return {
            "reading": self._reading and self._reading._asdict(),
            "history": self.history,
            "labels": self._label_names,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._reading, self.history = state["reading"] and Reading(**state["reading"]), state["history"]
        self._label_names = state.get("labels")
        if self.isSet("model"):
            self.getModel().evaluate()


class CriterionEvaluator(Evaluator, LossParams):
    """The loss of a DataFrame under `criterion`, as `evaluate` gives it. Lower is better."""

    predictionCol = param("predictionCol", "the criterion's input column, or a list of them for a table", names)
    getPredictionCol, setPredictionCol = getter("predictionCol"), setter("predictionCol")

    def __init__(self, criterion: sdc.Criterion | None = None, **params: Any) -> None:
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


def _output_layer(criterion: sdc.Criterion) -> sdc.Layer:
    """The layer by which the weights of a criterion become part of the fitted model."""
    layer = criterion._decoder("NetworkEstimator")._output_layer()
    if layer is None:
        raise ValueError(
            f"NetworkEstimator: the weights of this {criterion._name} cannot become a layer of the fitted model; "
            "use fit, and predict with criterion="
        )
    return layer


class _Output(NamedTuple):
    """A new column, and how it follows from the network's output. A flat array may become a Spark ML vector."""

    name: str
    kind: ArraySpec
    compute: Callable[..., Any]
    is_vector: bool


def _network(stage: NetworkParams) -> sdc.Layer:
    if (model := stage.getModel()) is None:
        raise ValueError(f"{type(stage).__name__}: there is no model; pass model=, such as Linear(4, 3)")
    return model


def _last_size(model: sdc.Layer) -> int | None:
    """The width of the output, if a `Linear` layer decides it. Spark must know a column's type before any row."""
    for layer in reversed(model.layers if isinstance(model, sdc.Sequential) else [model]):
        if isinstance(layer, sdc.Sequential):
            return _last_size(layer)
        if not isinstance(layer, sdc.Sigmoid | sdc.Tanh | sdc.ReLU | sdc.Dropout | sdc.Identity):
            return layer.output_size if isinstance(layer, sdc.Linear) else None
    return None


def _only_number(y: Any) -> Any:
    return values_of(y).reshape(len(y))
