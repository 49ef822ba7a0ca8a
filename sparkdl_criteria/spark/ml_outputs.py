"""The columns that a `NetworkModel` adds, which depend on the criterion that trained its network."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkdl_criteria.core.checks import FLOAT64
from sparkdl_criteria.core.sequences import Batch, values_of
from sparkdl_criteria.core.tables import leaves, map_arrays
from sparkdl_criteria.criteria.engine.base import Criterion, Decoder
from sparkdl_criteria.criteria.engine.scores import BinaryKind, ScoreFormat
from sparkdl_criteria.layers.activations import _Activation
from sparkdl_criteria.layers.base import ArraySpec, Layer
from sparkdl_criteria.layers.branches import Identity
from sparkdl_criteria.layers.containers import Sequential
from sparkdl_criteria.layers.dropout import Dropout
from sparkdl_criteria.layers.linear import Linear
from sparkdl_criteria.spark import binary_scores
from sparkdl_criteria.spark.data.outputs import OutputForm
from sparkdl_criteria.spark.ml_files import Held
from sparkdl_criteria.spark.ml_params import NetworkParams


class OutputColumn(NamedTuple):
    """A new column, and how to compute it from the network's output."""

    name: str
    spec: ArraySpec
    compute: Callable[..., Batch]
    #: Whether a flat array becomes a Spark ML vector.
    is_vector: bool
    #: What its second number is, if it holds the two scores of a binary network.
    binary: BinaryKind | None = None


class OutputMeaning(NamedTuple):
    """What a network's output stands for. The default is plain numbers."""

    score_format: ScoreFormat | None = None
    decoder: Decoder | None = None
    binary: BinaryKind | None = None
    #: Whether training had one target for each row, so that a binary network has one output.
    has_one_output: bool = False
    #: The names of the classes, from a `StringIndexer`.
    label_names: list[str] | None = None

    @classmethod
    def of(cls, criterion: Criterion) -> "OutputMeaning":
        """As far as the criterion tells."""
        return cls(criterion._score_format(), copy.deepcopy(sequence_decoder(criterion)), criterion._binary_kind())

    def to_state(self) -> dict[str, Any]:
        """The entries of a stored stage. The file format fixes their names."""
        return (
            {"reading": self.score_format and self.score_format._asdict(), "labels": self.label_names}
            | ({} if self.decoder is None else {"decoder": Held(self.decoder)})
            | ({} if self.binary is None else {"binary": self.binary, "one_output": self.has_one_output})
        )

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "OutputMeaning":
        """The inverse of `to_state`."""
        score_format = state["reading"] and ScoreFormat(**state["reading"])
        decoder = state["decoder"].value if "decoder" in state else None
        return cls(score_format, decoder, state.get("binary"), state.get("one_output", False), state.get("labels"))

    def columns(self, stage: NetworkParams, form: OutputForm, existing: list[str]) -> list[OutputColumn]:
        """Those that the stage adds to the `existing` ones."""
        taken = {name.lower() for name in existing}
        outputs = [output for output in self._columns(stage, form, taken) if output.name]
        for output in outputs:
            if output.name.lower() in taken:
                raise ValueError(
                    f"NetworkModel: there is already a column {output.name!r}; drop it, or change rawPredictionCol, "
                    "probabilityCol or predictionCol"
                )
        return outputs

    def for_spark_ml(self, scored: DataFrame, outputs: list[OutputColumn], prediction_col: str) -> DataFrame:
        """Turn arrays into vectors, and add the metadata that `IndexToString` and `evaluate` read."""
        # Columns go by position, since names may repeat. Under Spark Connect, `withColumn` would drop the metadata.
        names = scored.columns
        places = [f"c{k}" for k in range(len(names))]
        cells = [sql.col(place) for place in places]
        for k, output in enumerate(outputs, len(names) - len(outputs)):
            metadata: dict[str, Any] = {binary_scores.METADATA_KEY: output.binary} if output.binary else {}
            if output.is_vector and output.spec.rank == 2:
                cells[k] = sql.when(cells[k].isNotNull(), array_to_vector(cells[k]))
            elif self.label_names and output.name == prediction_col:
                metadata = {"ml_attr": {"type": "nominal", "vals": self.label_names}}
            cells[k] = cells[k].alias(places[k], metadata=metadata)
        return scored.toDF(*places).select(cells).toDF(*names)

    def _columns(self, stage: NetworkParams, form: OutputForm, taken: set[str]) -> list[OutputColumn]:
        specs, raw_names, name = form.specs, stage.getRawPredictionCol(), stage.getPredictionCol()
        if len(leaves(raw_names)) != len(leaves(specs)):
            raise ValueError(
                f"NetworkModel: rawPredictionCol is {raw_names!r}, expected a name for each of the network's "
                f"{len(leaves(specs))} outputs"
            )
        raw = [
            OutputColumn(raw_name, spec, lambda y, k=k: leaves(y)[k], True)
            for k, (raw_name, spec) in enumerate(zip(leaves(raw_names), leaves(specs), strict=True))
        ]
        width = form.width or _last_size(stage.getModel())
        # Where nothing else tells the width, a threshold says that it is 1. The workers check that.
        binary = self._binary_kind(specs, width or (1 if self.has_one_output or stage.isSet("threshold") else None))
        check_threshold(stage, binary)
        if isinstance(specs, list):
            return raw
        if self.decoder is not None:
            decode = functools.partial(_decoded, self.decoder)
            return [*raw, OutputColumn(name, ArraySpec(max(specs.rank - 1, 1), FLOAT64), decode, False)]
        if self.score_format is not None:
            return _class_columns(self.score_format, stage, raw[0])
        if specs.rank == 2 and width == 1:
            prediction = OutputColumn(name, ArraySpec(1, FLOAT64), _only_number, False)
        else:
            prediction = OutputColumn(name, ArraySpec(specs.rank, FLOAT64), lambda y: y, False)
        return [*raw, prediction] if binary is None else _binary_columns(binary, stage, prediction, taken)

    def _binary_kind(self, specs: ArraySpec | list[Any], width: int | None) -> BinaryKind | None:
        """None unless there is one score for each row."""
        if isinstance(specs, list):
            return None
        return self.binary if specs.rank == 1 or (specs.rank == 2 and width == 1) else None


def check_threshold(stage: NetworkParams, binary: BinaryKind | None) -> None:
    """Refuse a threshold for a network that is not binary."""
    if stage.isSet("threshold") and binary is None:
        raise ValueError(
            f"{type(stage).__name__}: threshold needs a network with one output, and BCEWithLogitsCriterion or "
            "BCECriterion; leave it out"
        )


def sequence_decoder(criterion: Criterion) -> Decoder | None:
    """The one member that decodes and cannot become a layer of the model, if there is one."""
    found = [member for member in criterion._members() if isinstance(member, Decoder) and not member._output_layer()]
    return found[0] if len(found) == 1 else None


def _class_columns(scores: ScoreFormat, stage: NetworkParams, raw: OutputColumn) -> list[OutputColumn]:
    rank, probability_name = raw.spec.rank, "" if scores.scores == "margins" else stage.getProbabilityCol()
    return [
        raw._replace(compute=scores.centred),
        OutputColumn(probability_name, ArraySpec(rank, FLOAT64), scores.probabilities, True),
        OutputColumn(stage.getPredictionCol(), ArraySpec(scores.label_rank(rank), FLOAT64), scores.labels, False),
    ]


def _binary_columns(
    kind: BinaryKind, stage: NetworkParams, prediction: OutputColumn, taken: set[str]
) -> list[OutputColumn]:
    pairs, raw_name, name = ArraySpec(2, FLOAT64), leaves(stage.getRawPredictionCol())[0], stage.getProbabilityCol()
    if not stage.isSet("probabilityCol") and name in taken:  # As after another classifier.
        name = ""
    if (threshold := stage.getThreshold()) is not None:
        labels = functools.partial(binary_scores.labels, kind, threshold)
        prediction = prediction._replace(spec=ArraySpec(1, FLOAT64), compute=labels)
    return [
        OutputColumn(raw_name, pairs, functools.partial(binary_scores.raw, kind), True, kind),
        OutputColumn(name, pairs, functools.partial(binary_scores.probabilities, kind), True, "probabilities"),
        prediction,
    ]


def _last_size(model: Layer) -> int | None:
    """The width of the output, if a `Linear` layer decides it. Spark must know a column's type before any row."""
    for layer in reversed(model.layers if isinstance(model, Sequential) else [model]):
        if isinstance(layer, Sequential):
            return _last_size(layer)
        if not isinstance(layer, _Activation | Dropout | Identity):
            return layer.output_size if isinstance(layer, Linear) else None
    return None


def _decoded(decoder: Decoder, y: Batch) -> Batch:
    return map_arrays(lambda labels: labels.astype(FLOAT64), decoder.decode(y))


def _only_number(y: Batch) -> Batch:
    return values_of(y).reshape(len(y))
