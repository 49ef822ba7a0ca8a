"""The job that scores any model's stored predictions."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame, Row, SparkSession, types
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import criterion_text, metric_text, report
from sparkdl_criteria.apps.advice import EVALUATE_FLAGS
from sparkdl_criteria.apps.data import datasets, output, totals_row, values
from sparkdl_criteria.apps.data.messages import printable
from sparkdl_criteria.apps.data.numbers import NumberFormat
from sparkdl_criteria.apps.data.sources import FileFormat
from sparkdl_criteria.apps.results import ResultFolder
from sparkdl_criteria.core import remedies
from sparkdl_criteria.criteria.engine.base import Decoder
from sparkdl_criteria.criteria.engine.scores import ScoreFormat
from sparkdl_criteria.spark._evaluate import evaluated
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.worst_rows import WorstRows

_OWNER = "evaluate"
_PRINTED_ROWS = 10
# The names of the job's own metrics. None from the command line starts with a space.
_CLASSES, _FIRST_LABEL = " classes", " first label"
_CLASS_NAMES = "for names pass --classes, in the order of the scores, as in --classes no,yes"
_TWO_NAMES = "for two names pass --classes with the negative one first, as in --classes no,yes"


class Settings(NamedTuple):
    """The command's flags."""

    input: str
    criterion: str
    option: Sequence[str] = ()
    per_step: bool = False
    padding_value: float | None = None
    prediction_col: Sequence[str] = ("prediction",)
    label_col: Sequence[str] = ("label",)
    weight_col: str | None = None
    classes: list[str] | None = None
    by: str | None = None
    worst: int = 10
    id_col: Sequence[str] = ()
    decimal_comma: bool = False
    thousands: bool = False
    percent: bool = False
    ignore_label: float | None = None
    encoding: str | None = None
    metric: Sequence[str] = ()
    batch_size: int | None = None

    def make_criterion(self) -> sdc.Criterion:
        """Build the criterion that the flags describe. This needs no Spark."""
        criterion = criterion_text.parse(_OWNER, self.criterion, self.option)
        if self.ignore_label is not None and not (_label_format(criterion) and self.padding_value in (None, -1)):
            raise ValueError(
                f"{_OWNER}: --ignore-label is for a criterion over class labels, without --padding-value; "
                "pass the value as --padding-value alone"
            )
        if criterion._not_over_time and self.padding_value is not None:
            raise ValueError(
                f"{_OWNER}: {criterion._name} takes no --padding-value; leave it out, and pass a label that marks "
                "padding as --ignore-label"
            )
        if self.padding_value is None and (not self.per_step or _decodes_sequences(criterion)):
            return criterion
        # BigDL's default of 0 would silently drop real targets. The label -1 is skipped in any case.
        default_padding = -1 if criterion._score_format() else -math.inf
        padding = default_padding if self.padding_value is None else self.padding_value
        return sdc.TimeDistributedMaskCriterion(criterion, padding)


class _UnweightedCounts(sdc.F1):
    """The accuracy and the table of classes count each label once, whatever the weight of its row."""

    def count(self, predictions: sdc.Predictions) -> np.ndarray:
        return super().count(dataclasses.replace(predictions, _row_weights=None))


class _FirstLabel(sdc.Metric):
    """The label with which a confusion matrix starts. Only the criterion's reading of a batch tells it."""

    def count(self, predictions: sdc.Predictions) -> np.ndarray:
        return np.array([predictions.index_base, 1])

    def value(self, counts: np.ndarray) -> float:
        return counts[0] / counts[1]


def run(spark: SparkSession, settings: Settings, folder: ResultFolder | None) -> dict[str, Any]:
    """Read, score, print, and write if there is a folder. Returns the metrics."""
    criterion, targets = settings.make_criterion(), list(filter(None, settings.label_col))
    named = [*settings.prediction_col, *targets, settings.weight_col or "", settings.by or "", *settings.id_col]
    wanted = [part.strip() for name in filter(None, named) for part in (name, *name.split(","))]
    dataset = datasets.read(spark, _OWNER, settings.input, FileFormat.CSV, wanted, settings.encoding)
    selected, names = _columns(dataset, settings, _label_format(criterion))
    asked = metric_text.parse(_OWNER, settings.metric, list(names.values()))
    by_class = _UnweightedCounts("micro")
    counted = asked | ({_CLASSES: by_class} if criterion._score_format() else {})
    if any(isinstance(metric, sdc.ConfusionMatrix) for metric in asked.values()):
        counted[_FIRST_LABEL] = _FirstLabel()
    totals_row.warn(dataset, selected)
    if is_flat := _masks_whole_rows(dataset.rows.select(*selected), settings):
        selected = _as_one_step(dataset.rows.select(*selected).columns, selected, settings.weight_col)
    roles = _one_or_list(settings.prediction_col), _one_or_list(targets)
    by = settings.by and f"--by {settings.by}"
    key = [columns.key(_OWNER, dataset.rows, "--by", settings.by).alias(by)] if by else []
    shown = _shown_columns(dataset, settings) if settings.worst and not criterion._needs_batches() else {}
    worst = WorstRows(settings.worst, list(shown)) if shown else None
    with dataset.naming_files(), remedies.worded(EVALUATE_FLAGS):
        rows = (dataset.located if shown else dataset.rows).select(
            *selected, *key, *(column.alias(name) for name, column in shown.items())
        )
        scan = dataset.scan(rows, _unchanged_arrays(dataset, selected))
        result = evaluated(scan, criterion, *roles, settings.weight_col, by, counted, settings.batch_size, worst=worst)
    if result.totals._counts_nothing():
        raise ValueError(
            f"{_OWNER}: no label of {settings.input} counts, so there is no loss; "
            "check --label-col, --padding-value and --weight-col"
        )
    counts = by_class.by_class(result.metric_totals[_CLASSES]) if _CLASSES in counted else {}
    if settings.classes and any(label not in names for label in counts):
        raise ValueError(f"{_OWNER}: --classes has {len(names)} names, but the label {max(counts)} occurs; add one")
    metrics = {
        "loss": result.loss,
        "rows": result.rows,
        "per_step": report.step_records([] if is_flat else result.per_step),
        "metrics": report.metric_values(result.metrics, asked, names),
        "groups": [
            {"group": key, "loss": group.loss, "rows": group.rows}
            | ({"metrics": report.metric_values(group.metrics, asked, names)} if asked else {})
            for key, group in result.groups.items()
        ],
        "classes": report.class_records({names.get(label, label): figures for label, figures in counts.items()}),
        "worst_rows": _worst_records(dataset, worst, settings.id_col) if worst else [],
        "settings": settings._replace(criterion=repr(criterion))._asdict(),
    }
    if _FIRST_LABEL in counted and not math.isnan(first := result.metrics[_FIRST_LABEL]):
        metrics |= report.matrix_classes(report.metric_values(result.metrics, asked, names), names, int(first))
    if counts:
        metrics["accuracy"] = result.metrics[_CLASSES]  # Over all classes together, F1 is the accuracy.
    if folder:
        folder.write(lambda _: None, metrics)
    print(_summary(metrics, folder), flush=True)
    return metrics


def _decodes_sequences(criterion: sdc.Criterion) -> bool:
    return isinstance(criterion, Decoder) and bool(criterion._not_over_time)


def _label_format(criterion: sdc.Criterion) -> ScoreFormat | None:
    """How the labels are laid out, if the target has labels."""
    if _decodes_sequences(criterion):
        return ScoreFormat("margins", getattr(criterion, "index_base", 1), over_time=True, flat=True)
    return criterion._score_format()


def _masks_whole_rows(df: DataFrame, settings: Settings) -> bool:
    """Whether there is a padding value for labels that are single numbers."""
    label_types = [field.dataType for field in df.schema if field.name in settings.label_col]
    is_masked = settings.padding_value is not None and not settings.per_step
    return is_masked and bool(label_types) and all(isinstance(dtype, types.AtomicType) for dtype in label_types)


def _as_one_step(names: list[str], selected: list[Column], weight_col: str | None) -> list[Column]:
    """Each row as a sequence of one step, so that a mask over steps can leave out whole rows."""
    pairs = zip(names, selected, strict=True)
    return [column if name == weight_col else sql.array(column).alias(name) for name, column in pairs]


def _unchanged_arrays(dataset: datasets.Dataset, selected: list[Column]) -> dict[str, str]:
    """The selected columns that are arrays as Parquet stores them, in the form that `Dataset.scan` takes."""
    if dataset.parquet is None:
        return {}
    rows = dataset.rows
    return {
        name: name
        for name, column in zip(rows.select(*selected).columns, selected, strict=True)
        if dataset.parquet.reads(name)
        and rows.select(column).sameSemantics(rows.select(sql.col(columns.quoted(name)).alias(name)))
    }


def _one_or_list(names: Sequence[str]) -> Any:
    return list(names) if len(names) > 1 else next(iter(names), None)


def _columns(
    dataset: datasets.Dataset, settings: Settings, score_format: ScoreFormat | None
) -> tuple[list[Column], dict[int, str]]:
    """The numeric input, target and weight columns under the user's names for them, and the name of each label."""
    number_format = NumberFormat(settings.decimal_comma, settings.thousands, settings.percent)
    classes = settings.classes or (_stored_classes(dataset, settings.prediction_col[0]) if score_format else None) or []
    numbers = _class_numbers(classes, settings.make_criterion(), score_format)
    skipped = [label for label in (settings.padding_value, settings.ignore_label) if label is not None]
    names_advice = _CLASS_NAMES if score_format else _TWO_NAMES

    def column(flag: str, name: str, may_be_named: bool) -> Column:
        if numbers and may_be_named and ("," not in name or dataset.has(name)):
            field = dataset.field(flag, name)
            if (
                score_format
                and score_format.over_time
                and score_format.flat
                and isinstance(field.type, types.StringType)
            ):
                field = field._replace(column=values.words(dataset, field, True), type=types.ArrayType(field.type))
            if (named := values.labels(dataset, field, numbers, skipped)) is not None:
                return named
        return values.joined_numbers(dataset, flag, name, number_format, names_advice * may_be_named)

    selected = {name: column("--prediction-col", name, not score_format) for name in settings.prediction_col}
    for name in filter(None, settings.label_col):
        selected[name] = _ignoring(dataset, column("--label-col", name, True), settings.ignore_label)
    if settings.weight_col:
        selected[settings.weight_col] = column("--weight-col", settings.weight_col, False)
    names = dict(enumerate(classes, score_format.index_base)) if score_format else {}
    return [column.alias(name) for name, column in selected.items()], names


def _class_numbers(classes: list[str], criterion: sdc.Criterion, score_format: ScoreFormat | None) -> dict[str, float]:
    """The label of each class name. A binary criterion takes two names, the negative one first."""
    if len(set(classes)) < len(classes):
        raise ValueError(f"{_OWNER}: --classes is {classes!r:.200}, expected a different name for each class")
    if score_format:
        return {name: label for label, name in enumerate(classes, score_format.index_base)}
    if len(classes) != 2 or any(re.match(NumberFormat().pattern, name) for name in classes):
        return {}
    return {classes[0]: -1 if any(member._signed_labels for member in criterion._members()) else 0, classes[1]: 1}


def _stored_classes(dataset: datasets.Dataset, scores: str) -> list[str] | None:
    """The order of the classes, as the tagger's `predict` has stored it with its scores."""
    if not dataset.has(name := output.classes_column(scores)):
        classes = dataset.field("--prediction-col", scores).metadata.get("classes") if dataset.has(scores) else None
        if classes is None and scores == "prediction" and dataset.has("predicted_tags"):
            raise ValueError(
                f"{_OWNER}: {dataset.source.path} has a tagger's scores but not the order of their classes; pass the "
                "tags of its vocabulary.json as --classes, or run predict again"
            )
        return classes
    orders = dataset.rows.select(values.words(dataset, dataset.field("--classes", name), True)).distinct().take(2)
    if len(orders) > 1:
        raise ValueError(
            f"{_OWNER}: the rows of {dataset.source.path} differ in {name}, so several models made them; "
            "score the files of one model at a time"
        )
    return orders[0][0]


def _ignoring(dataset: datasets.Dataset, labels: Column, ignored: float | None) -> Column:
    """`labels` with the `ignored` one replaced by -1, which every criterion over labels skips."""
    if ignored is None:
        return labels
    depth = columns.element_of(dataset.rows.select(labels).schema[0].dataType)[1]
    return values.map_elements(
        labels, depth, lambda label: sql.when(label.cast("double") == ignored, -1).otherwise(label)
    )


def _shown_columns(dataset: datasets.Dataset, settings: Settings) -> dict[str, Column]:
    """What is shown of the worst rows: the file, the number there, and then each --id-col."""
    location = sql.col(datasets.LOCATION)
    ids = (dataset.field("--id-col", name).column.cast("string").substr(1, 200) for name in settings.id_col)
    return {f"--shown {k}": column for k, column in enumerate([location["file"], location["row"], *ids])}


def _worst_records(dataset: datasets.Dataset, worst: WorstRows, id_col: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {
            "loss": loss,
            "place": dataset.describe(Row(file=file, row=row)),
            "columns": dict(zip(id_col, ids, strict=True)),
        }
        for loss, file, row, *ids in worst.result()
    ]


def _summary(metrics: dict[str, Any], folder: ResultFolder | None) -> str:
    lines = [f"Loss      {metrics['loss']:.6g} over {metrics['rows']:,} rows, by {metrics['settings']['criterion']}"]
    if "accuracy" in metrics:
        labels = sum(record["count"] for record in metrics["classes"])
        left_out = "weights, " * bool(metrics["settings"]["weight_col"]) + "padding and the label -1"
        lines.append(f"Accuracy  {metrics['accuracy']:.1%} of {labels:,} labels, without {left_out}")
    lines += report.metric_lines(metrics["metrics"])
    steps = [f"{step['loss']:<10.4g}step {step['step']} ({step['count']:,.0f} targets)" for step in metrics["per_step"]]
    groups = [
        f"{group['loss']:<10.4g}{printable(group['group'])} ({group['rows']:,} rows)"
        + "".join(
            f"  {printable(name)} {value:.4g}" for name, value in report.numbers(group.get("metrics", {})).items()
        )
        for group in metrics["groups"]
    ]
    worst = [
        f"{row['loss']:<10.4g}" + "  ".join(map(printable, [row["place"], *row["columns"].values()]))
        for row in metrics["worst_rows"]
    ]
    for title, entries, limit in (
        ("By time step", steps, _PRINTED_ROWS),
        (f"By {metrics['settings']['by']}, the highest loss first", groups, _PRINTED_ROWS),
        ("The worst rows", worst, len(worst)),
    ):
        rest = [f"and {len(entries) - limit:,} more, which --out keeps"] if len(entries) > limit else []
        lines += ["", title, *entries[:limit], *rest] if entries else []
    return "\n".join([*lines, *(["", f"Result    {folder.path}"] if folder else [])])
