"""The job that scores any model's stored predictions."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as sql

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import criterion_text, report
from sparkdl_criteria.apps.advice import EVALUATE_FLAGS
from sparkdl_criteria.apps.data import output, tables, totals_row, values
from sparkdl_criteria.apps.data.numbers import Spelling
from sparkdl_criteria.apps.data.sources import Kind, reading
from sparkdl_criteria.apps.results import ResultFolder
from sparkdl_criteria.core import remedies
from sparkdl_criteria.spark import evaluate, with_loss
from sparkdl_criteria.spark.data import columns
from sparkdl_criteria.spark.predictions import Reading, count_classes

_OWNER = "evaluate"
_PRINTED_ROWS = 10
_CLASS_NAMES = "for names pass --classes, in the order of the scores, as in --classes no,yes"
_TWO_NAMES = "for two names pass --classes with the negative one first, as in --classes no,yes"
_SIGNED = (
    sdc.MarginCriterion, sdc.SoftMarginCriterion, sdc.MarginRankingCriterion, sdc.HingeEmbeddingCriterion,
    sdc.L1HingeEmbeddingCriterion, sdc.CosineEmbeddingCriterion,
)  # fmt: skip


class Settings(NamedTuple):
    """What the command line can change."""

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

    def make_criterion(self) -> sdc.Criterion:
        """It needs no Spark, so a mistake shows at once."""
        criterion = criterion_text.parse(_OWNER, self.criterion, self.option)
        if self.ignore_label is not None and not (Reading.of(criterion) and self.padding_value in (None, -1)):
            raise ValueError(
                f"{_OWNER}: --ignore-label is for a criterion over class labels, without --padding-value; "
                "pass the value as --padding-value alone"
            )
        if not self.per_step and self.padding_value is None:
            return criterion
        # BigDL's default of 0 would silently drop real targets. The label -1 is skipped in any case.
        unstated = -1 if Reading.of(criterion) else -math.inf
        padding = unstated if self.padding_value is None else self.padding_value
        return sdc.TimeDistributedMaskCriterion(criterion, padding)


def run(spark: SparkSession, settings: Settings, folder: ResultFolder | None) -> dict[str, Any]:
    """Read, score, print, and write if there is a folder. Returns the metrics."""
    criterion, targets = settings.make_criterion(), list(filter(None, settings.label_col))
    named = [*settings.prediction_col, *targets, settings.weight_col or "", settings.by or "", *settings.id_col]
    wanted = [part.strip() for name in filter(None, named) for part in (name, *name.split(","))]
    table = tables.read(spark, _OWNER, settings.input, Kind.CSV, wanted, settings.encoding)
    chosen, names = _columns(table, settings, Reading.of(criterion))
    totals_row.warn(table, chosen)
    if is_flat := _masks_whole_rows(table.rows.select(*chosen), settings):
        chosen = _as_one_step(table.rows.select(*chosen).columns, chosen, settings.weight_col)
    roles = _role(settings.prediction_col), _role(targets)
    by = settings.by and f"--by {settings.by}"
    key = [columns.key(_OWNER, table.rows, "--by", settings.by).alias(by)] if by else []
    with table.naming_files(), remedies.worded(EVALUATE_FLAGS):
        result = evaluate(table.rows.select(*chosen, *key), criterion, *roles, settings.weight_col, by=by)
    if result.totals._counts_nothing():
        raise ValueError(
            f"{_OWNER}: no label of {settings.input} counts, so there is no loss; "
            "check --label-col, --padding-value and --weight-col"
        )
    with reading(_OWNER, settings.input):
        counts = {}
        if all(isinstance(role, str) for role in roles):
            counts = count_classes(_weighty(table.rows.select(*chosen), settings), criterion, *roles)
        worst = _worst(table, chosen, criterion, roles, settings)
    if settings.classes and any(label not in names for label in counts):
        raise ValueError(f"{_OWNER}: --classes has {len(names)} names, but the label {max(counts)} occurs; add one")
    metrics = {
        "loss": result.loss,
        "rows": result.rows,
        "per_step": report.step_records([] if is_flat else result.per_step),
        "groups": [{"group": key, "loss": own.loss, "rows": own.rows} for key, own in result.groups.items()],
        "classes": [{"class": names.get(label, label), **own.figures()} for label, own in counts.items()],
        "worst_rows": worst,
        "settings": settings._replace(criterion=repr(criterion))._asdict(),
    }
    if counts:
        metrics["accuracy"] = sum(own.right for own in counts.values()) / sum(own.true for own in counts.values())
    if folder:
        folder.write(lambda _: None, metrics)
    print(_summary(metrics, folder), flush=True)
    return metrics


def _masks_whole_rows(df: DataFrame, settings: Settings) -> bool:
    """Whether there is a padding value for labels that are single numbers."""
    kinds = [field.dataType for field in df.schema if field.name in settings.label_col]
    is_masked = settings.padding_value is not None and not settings.per_step
    return is_masked and bool(kinds) and all(isinstance(kind, types.AtomicType) for kind in kinds)


def _as_one_step(names: list[str], chosen: list[Column], weight_col: str | None) -> list[Column]:
    pairs = zip(names, chosen, strict=True)
    return [column if name == weight_col else sql.array(column).alias(name) for name, column in pairs]


def _role(names: Sequence[str]) -> Any:
    return list(names) if len(names) > 1 else next(iter(names), None)


def _columns(table: tables.Table, settings: Settings, reading: Reading | None) -> tuple[list[Column], dict[int, str]]:
    """The numbers of every role under the names that the user gave, and the name of each label."""
    spelling = Spelling(settings.decimal_comma, settings.thousands, settings.percent)
    classes = settings.classes or (_stored_classes(table, settings.prediction_col[0]) if reading else None) or []
    numbers = _class_numbers(classes, settings.make_criterion(), reading)
    skipped = [label for label in (settings.padding_value, settings.ignore_label) if label is not None]
    for_names = _CLASS_NAMES if reading else _TWO_NAMES

    def column(flag: str, name: str, may_be_named: bool) -> Column:
        if numbers and may_be_named and ("," not in name or table.has(name)):
            field = table.field(flag, name)
            if reading and reading.over_time and reading.flat and isinstance(field.type, types.StringType):
                field = field._replace(column=values.words(table, field, True), type=types.ArrayType(field.type))
            if (named := values.labels(table, field, numbers, skipped)) is not None:
                return named
        return values.joined_numbers(table, flag, name, spelling, for_names * may_be_named)

    chosen = {name: column("--prediction-col", name, not reading) for name in settings.prediction_col}
    for name in filter(None, settings.label_col):
        chosen[name] = _ignoring(table, column("--label-col", name, True), settings.ignore_label)
    if settings.weight_col:
        chosen[settings.weight_col] = column("--weight-col", settings.weight_col, False)
    names = dict(enumerate(classes, reading.index_base)) if reading else {}
    return [column.alias(name) for name, column in chosen.items()], names


def _class_numbers(classes: list[str], criterion: sdc.Criterion, reading: Reading | None) -> dict[str, float]:
    """The label of each name. A criterion without classes takes two names for its no and its yes."""
    if len(set(classes)) < len(classes):
        raise ValueError(f"{_OWNER}: --classes is {classes!r:.200}, expected a different name for each class")
    if reading:
        return {name: label for label, name in enumerate(classes, reading.index_base)}
    if len(classes) != 2 or any(re.match(Spelling().pattern, name) for name in classes):
        return {}
    return {classes[0]: -1 if any(isinstance(own, _SIGNED) for own in criterion._members()) else 0, classes[1]: 1}


def _stored_classes(table: tables.Table, scores: str) -> list[str] | None:
    """The order of the classes, as the tagger's `predict` has stored it with its scores."""
    if not table.has(name := output.classes_column(scores)):
        classes = table.field("--prediction-col", scores).metadata.get("classes") if table.has(scores) else None
        if classes is None and scores == "prediction" and table.has("predicted_tags"):
            raise ValueError(
                f"{_OWNER}: {table.source.path} has a tagger's scores but not the order of their classes; pass the "
                "tags of its vocabulary.json as --classes, or run predict again"
            )
        return classes
    orders = table.rows.select(values.words(table, table.field("--classes", name), True)).distinct().take(2)
    if len(orders) > 1:
        raise ValueError(
            f"{_OWNER}: the rows of {table.source.path} differ in {name}, so several models made them; "
            "score the files of one model at a time"
        )
    return orders[0][0]


def _ignoring(table: tables.Table, labels: Column, ignored: float | None) -> Column:
    """With -1, which every criterion over labels skips, in place of the `ignored` label."""
    if ignored is None:
        return labels
    depth = columns.element_of(table.rows.select(labels).schema[0].dataType)[1]
    return values.each(labels, depth, lambda label: sql.when(label.cast("double") == ignored, -1).otherwise(label))


def _weighty(df: DataFrame, settings: Settings) -> DataFrame:
    """A row of weight 0 counts as absent."""
    return df.where(sql.col(columns.quoted(settings.weight_col)).cast("double") != 0) if settings.weight_col else df


def _worst(
    table: tables.Table, chosen: list[Column], criterion: sdc.Criterion, roles: tuple[Any, Any], settings: Settings
) -> list[dict[str, Any]]:
    if not settings.worst:
        return []
    shown = [table.field("--id-col", name).column.cast("string").substr(1, 200) for name in settings.id_col]
    rows = _weighty(table.placed.select(*chosen, tables.PLACE, sql.array(sql.lit(""), *shown).alias("--id")), settings)
    scored = with_loss(rows, criterion, *roles, "--loss").select("--loss", tables.PLACE, "--id")
    return [
        {"loss": loss, "place": table.describe(place), "columns": dict(zip(settings.id_col, ids[1:], strict=True))}
        for loss, place, ids in scored.orderBy(sql.desc("--loss"), tables.PLACE).take(settings.worst)
    ]


def _summary(metrics: dict[str, Any], folder: ResultFolder | None) -> str:
    lines = [f"Loss      {metrics['loss']:.6g} over {metrics['rows']:,} rows, by {metrics['settings']['criterion']}"]
    if "accuracy" in metrics:
        labels = sum(own["count"] for own in metrics["classes"])
        left_out = "weights, " * bool(metrics["settings"]["weight_col"]) + "padding and the label -1"
        lines.append(f"Accuracy  {metrics['accuracy']:.1%} of {labels:,} labels, without {left_out}")
    steps = [f"{own['loss']:<10.4g}step {own['step']} ({own['count']:,.0f} targets)" for own in metrics["per_step"]]
    groups = [f"{own['loss']:<10.4g}{_printable(own['group'])} ({own['rows']:,} rows)" for own in metrics["groups"]]
    worst = [
        f"{own['loss']:<10.4g}" + "  ".join(map(_printable, [own["place"], *own["columns"].values()]))
        for own in metrics["worst_rows"]
    ]
    for title, entries, most in (
        ("By time step", steps, _PRINTED_ROWS),
        (f"By {metrics['settings']['by']}, the highest loss first", groups, _PRINTED_ROWS),
        ("The worst rows", worst, len(worst)),
    ):
        rest = [f"and {len(entries) - most:,} more, which --out keeps"] if len(entries) > most else []
        lines += ["", title, *entries[:most], *rest] if entries else []
    return "\n".join([*lines, *(["", f"Result    {folder.path}"] if folder else [])])


def _printable(value: object) -> str:
    """A line break or an escape sequence in the data must not act on the terminal."""
    return str(value) if str(value).isprintable() else repr(value)
