"""The flags of `evaluate`."""

from typing import Annotated

import typer

from sparkdl_criteria.apps import flags, metric_text, scoring, settings_file
from sparkdl_criteria.apps.commands.shared import listed_names, spark_session, values_of
from sparkdl_criteria.apps.results import ResultFolder


def evaluate(
    context: typer.Context,
    input: Annotated[
        str, typer.Option(metavar="PATH", help=f"Predictions and labels as {flags.TABULAR}. {flags.ANYWHERE}")
    ],
    criterion: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="Such as cross-entropy, mse or BCECriterion, or a call: 'FocalCriterion(gamma=1)'."
        ),
    ],
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="An argument of the criterion, such as index_base=0. May be repeated."),
    ] = None,
    metric: flags.Metrics = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="The rows of a batch, for a criterion that compares them, as InfoNCE does."
        ),
    ] = None,
    per_step: Annotated[
        bool, typer.Option("--per-step", help="Rows are sequences: apply the criterion at each time step.")
    ] = False,
    padding_value: Annotated[
        float | None,
        typer.Option(metavar="X", help="The label that marks padding. With arrays of labels it implies --per-step."),
    ] = None,
    ignore_label: Annotated[
        float | None, typer.Option(metavar="X", help="A class label that is skipped, as -1 always is; such as -100.")
    ] = None,
    prediction_col: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            show_default="prediction",
            help="The criterion's input. A,B,C joins columns into one array; repeat the flag for a table of inputs.",
        ),
    ] = None,
    label_col: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", show_default="label", help="The same for the target, or '' for none."),
    ] = None,
    weight_col: Annotated[str | None, typer.Option(metavar="NAME", help="A row of weight 2 counts twice.")] = None,
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...",
            help="The classes in the order of the scores, or the no and the yes of a binary criterion. "
            "Labels may then be these names.",
        ),
    ] = None,
    by: Annotated[str | None, typer.Option(metavar="NAME", help="Also score each value of this column.")] = None,
    worst: Annotated[
        int, typer.Option(min=0, max=10_000, metavar="N", help="Show so many rows of the highest loss.")
    ] = 10,
    id_col: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A column to show with those rows. May be repeated.")
    ] = None,
    encoding: flags.Encoding = None,
    decimal_comma: flags.DecimalComma = False,
    thousands: flags.Thousands = False,
    percent: flags.Percent = False,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Folder for metrics.json and report.html.")] = None,
    overwrite: flags.Overwrite = False,
    config: flags.Config = None,
    master: flags.Master = None,
    conf: flags.Conf = None,
) -> None:
    """Score any model's stored predictions.

    It gives the loss and any metrics in total, by time step and by group, figures for each class, and the worst rows.
    """
    given = values_of(context, scoring.Settings._fields)
    given |= {"option": settings_file.pairs(context, "option"), "classes": listed_names(classes)}
    given |= {"id_col": id_col or (), "metric": metric or ()}
    given |= {"prediction_col": prediction_col or ["prediction"], "label_col": label_col or ["label"]}
    settings = scoring.Settings(**given)
    # Report a wrong criterion or metric before Spark starts. The tags may be in the file.
    settings.make_criterion()
    metric_text.parse("evaluate", metric, ["O"])
    folder = None if out is None else ResultFolder("evaluate", out, [], overwrite)
    with spark_session(context) as spark:
        scoring.run(spark, settings, folder)
