"""`report.html`: a job's metrics as one page that needs no other file, no network and no script."""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from typing import Any, NamedTuple

import jinja2

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.data.messages import printable
from sparkdl_criteria.apps.report import charts
from sparkdl_criteria.metrics.base import as_json

FILE = "report.html"
_MAX_ROWS, _MAX_COLUMNS = 200, 50
_HEADLINES = {
    "entity_f1": ("Entity F1", "{:.2%}"),
    "entity_precision": ("Entity precision", "{:.2%}"),
    "entity_recall": ("Entity recall", "{:.2%}"),
    "accuracy": ("Accuracy", "{:.1%}"),
    "baseline_accuracy": ("Each word's commonest tag", "{:.1%}"),
    "perplexity": ("Perplexity", "{:,.1f}"),
    "unigram_perplexity": ("Word counts alone", "{:,.1f}"),
    "rmse": ("RMSE", "{:#.4g}"),
    "baseline_rmse": ("RMSE of each item's mean", "{:#.4g}"),
    "hit_ratio": ("Hit ratio", "{:.2%}"),
    "baseline_hit_ratio": ("Hit ratio of popular items", "{:.2%}"),
    "ndcg": ("NDCG", "{:.4f}"),
    "baseline_ndcg": ("NDCG of popular items", "{:.4f}"),
    "loss": ("Loss", "{:.4g}"),
    "rows": ("Rows", "{:,}"),
    "valid_tokens": ("Held-out tokens", "{:,}"),
    "valid_events": ("Held-out events", "{:,}"),
    "events_per_second": ("Events a second", "{:,.0f}"),
    "tokens_per_second": ("Tokens a second", "{:,.0f}"),
    "cells_per_second": ("Cells a second", "{:,.0f}"),
    "fit_seconds": ("Seconds of training", "{:,.1f}"),
}
_TABLES = {
    "entities": "By type of entity",
    "classes": "By class",
    "commonest_words": "The commonest words",
    "popular_items": "The most popular items, which a new user gets",
    "groups": "By group, the highest loss first",
    "worst_rows": "The worst rows",
}


class _Section(NamedTuple):
    title: str
    #: A data URI.
    picture: str = ""
    #: Names and values, a dictionary for each row.
    records: list[dict[str, Any]] = []  # noqa: RUF012
    note: str = ""


def step_records(per_step: list[sdc.StepLoss]) -> list[dict[str, float]]:
    """The `per_step` of the metrics. Steps count from 1, and those without a target are left out."""
    return [{"step": k, "loss": step.loss, "count": step.count} for k, step in enumerate(per_step, 1) if step.count]


def class_records(by_class: Mapping[Any, sdc.Figures]) -> list[dict[str, Any]]:
    """The `classes` of the metrics, given the unweighted figures of each name or label."""
    return [{"class": name, **figures._asdict(), "count": int(figures.count)} for name, figures in by_class.items()]


def metric_values(values: Mapping[str, Any], wanted: Iterable[str], names: Mapping[int, str]) -> dict[str, Any]:
    """The `metrics` of the metrics, from those of an `Evaluation`. Labels become the `names` that they have."""

    def named(value: Any) -> Any:
        return {names.get(key, key): item for key, item in value.items()} if isinstance(value, dict) else value

    return {name: as_json(named(values[name])) for name in wanted}


def matrix_classes(values: Mapping[str, Any], names: Mapping[int, str], first: int) -> dict[str, list[int | str]]:
    """If `metric_values` has a confusion matrix, the entry that names its rows. `first` is the label of the first."""
    size = max((len(value) for value in values.values() if isinstance(value, list)), default=0)
    return {"matrix_classes": [names.get(label, label) for label in range(first, first + size)]} if size else {}


def numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Those of `metric_values` that are one number."""
    return {name: value for name, value in values.items() if isinstance(value, float)}


def metric_lines(values: Mapping[str, Any]) -> list[str]:
    """A line to print for each of `metric_values`."""
    texts = {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}
    texts = {name: text if len(text) <= 200 else "too long to print; --out keeps it" for name, text in texts.items()}
    texts |= {name: f"{value:.6g}" for name, value in numbers(values).items()}
    return [f"{printable(name):<9} {printable(text)}" for name, text in texts.items()]


def render(title: str, metrics: dict[str, Any], slices: bytes | None) -> bytes:
    """The page for whichever keys the metrics have."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["cell"] = _cell
    page = environment.from_string(resources.files(__name__).joinpath("page.html").read_text("utf-8"))
    headlines = [
        (name, form.format(metrics[key])) for key, (name, form) in _HEADLINES.items() if metrics.get(key) is not None
    ]
    headlines[:0] = [(name, _cell(value)) for name, value in numbers(metrics.get("metrics", {})).items()]
    # Epochs that came from a checkpoint of the first release do not say how many workers they had.
    if workers := sorted({record["workers"] for record in metrics.get("history", ()) if "workers" in record}):
        headlines.append(("Workers", f"{workers[0]} to {workers[-1]}" if workers[1:] else str(workers[0])))
    text = page.render(title=title, headlines=headlines, sections=_sections(metrics, slices), version=sdc.__version__)
    return text.encode(errors="replace")


def _sections(metrics: dict[str, Any], slices: bytes | None) -> Iterator[_Section]:
    if history := metrics.get("history"):
        note = "The training loss is a mean over the epoch, with any dropout on. The held-out loss is taken at its end."
        validates = "validation_loss" in history[0]
        yield _Section("Loss by epoch", _uri("svg+xml", charts.epochs(history)), note=note * validates)
    if steps := metrics.get("per_step"):
        note = "The loss of a step with few targets is uncertain, and may leave the chart."
        note *= steps[-1]["count"] < charts.FEW_TARGETS
        yield _Section("Loss by time step", _uri("svg+xml", charts.steps(steps)), note=note)
    if slices:
        yield _Section("Held-out slices", _uri("png", slices))
    classes = metrics.get("matrix_classes", [])
    tables = [(name, _records_of(value, classes)) for name, value in metrics.get("metrics", {}).items()]
    for title, records in [*tables, *((title, metrics.get(key)) for key, title in _TABLES.items())]:
        if records:
            note = f"The first {_MAX_ROWS} of {len(records):,}; metrics.json has all." * (len(records) > _MAX_ROWS)
            yield _Section(title, records=list(map(_flat, records[:_MAX_ROWS])), note=note)
    settings = [(name.replace("_", "-"), value) for name, value in metrics.get("settings", {}).items()]
    given = [(name, ", ".join(value) if isinstance(value, list | tuple) else value) for name, value in settings]
    records = [{"name": name, "value": str(value)} for name, value in given if value not in (None, "")]
    yield _Section("Settings", records=records)


def _records_of(value: object, classes: list[int | str]) -> list[dict[str, Any]]:
    """The table of a metric whose value is a figure for each class, or a confusion matrix."""
    if isinstance(value, dict):
        return [{"class": name, "figure": figure} for name, figure in value.items()]
    if not (isinstance(value, list) and all(isinstance(row, list) for row in value)):
        return []
    return [
        {"class": f"true {true}"}
        | {
            f"predicted {name}": round(n, 2) if n % 1 else int(n)
            for name, n in zip(classes, row[:_MAX_COLUMNS], strict=False)
        }
        for true, row in zip(classes, value, strict=False)
    ]


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    ours = {name: value for name, value in record.items() if name not in ("columns", "metrics")}
    # The spaces keep a user's column or metric called "rows" apart from ours.
    ours |= {f"{name} ": value for name, value in numbers(record.get("metrics", {})).items()}
    return ours | {f" {name}": value for name, value in record.get("columns", {}).items()}


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:#.4g}"
    return "\N{EN DASH}" if value is None else f"{value:,}" if type(value) is int else str(value)


def _uri(subtype: str, data: bytes) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(data).decode()}"
